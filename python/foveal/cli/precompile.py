"""`foveal precompile`."""

from __future__ import annotations

import argparse
import itertools
import os
import re
import sys
import uuid
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from foveal.cli.common import Table, UserError, count, positive_int, try_writing, whole_number, writing

if TYPE_CHECKING:
    import torch

    from foveal.runtime import KernelReport

    # Compiles the kernels of one variant.
    Job = Callable[[], list[KernelReport]]

SUMMARY = "fill the kernel cache ahead of time; needs no GPU"

DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
SWITCH = {"off": [False], "on": [True], "both": [False, True]}
VARIANT_OPTIONS = ("mask", "bias", "dropout", "max_logits")


def flash_attention_jobs(arguments: argparse.Namespace, dtype: torch.dtype) -> list[Job]:
    from foveal import runtime

    variants: list[Job] = [
        partial(runtime.precompile_variant_attention, dtype, head_dim, value_dim, arguments.arch, **options)
        for (head_dim, value_dim), options in itertools.product(arguments.head_dims, arguments.variants)
    ]
    return variants + [
        partial(
            runtime.precompile_flash_attention,
            dtype,
            head_dim,
            value_dim,
            softcap,
            arguments.arch,
            alibi=alibi,
        )
        for (head_dim, value_dim), softcap, alibi in itertools.product(
            arguments.head_dims, SWITCH[arguments.softcap], SWITCH[arguments.alibi]
        )
    ]


def sparse_attention_jobs(arguments: argparse.Namespace, dtype: torch.dtype) -> list[Job]:
    from foveal import runtime

    return [
        partial(runtime.precompile_sparse_attention, dtype, head_dim, value_dim, arguments.arch)
        for head_dim, value_dim in arguments.sparse_dims
    ]


def mla_attention_jobs(arguments: argparse.Namespace, dtype: torch.dtype) -> list[Job]:
    from foveal import runtime

    return [
        partial(runtime.precompile_mla_attention, dtype, key_dim, value_dim, arguments.arch)
        for key_dim, value_dim in arguments.latent_dims
    ]


def indexer_jobs(arguments: argparse.Namespace, dtype: torch.dtype) -> list[Job]:
    from foveal import runtime

    return [
        partial(runtime.precompile_indexer, dtype, index_heads, index_dim, heads, key_dim, arguments.arch)
        for (index_heads, index_dim), (heads, key_dim) in itertools.product(
            arguments.index_heads, arguments.target_heads
        )
    ]


def layer_jobs(arguments: argparse.Namespace, dtype: torch.dtype) -> list[Job]:
    from foveal import runtime

    return [
        partial(runtime.precompile_norm_rope, dtype, arguments.arch),
        *(
            partial(runtime.precompile_selected_attention, dtype, head_dim, value_dim, arguments.arch)
            for head_dim, value_dim in arguments.expanded_dims
        ),
    ]


def mask_planning_jobs(arguments: argparse.Namespace, _: torch.dtype) -> list[Job]:
    from foveal import runtime

    return [partial(runtime.precompile_mask_planning, arguments.arch)]


FAMILIES = {
    "flash_attention": flash_attention_jobs,
    "sparse_attention": sparse_attention_jobs,
    "mla_attention": mla_attention_jobs,
    "indexer": indexer_jobs,
    "mask_planning": mask_planning_jobs,
    "layer": layer_jobs,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--families", nargs="+", choices=FAMILIES, default=list(FAMILIES), help="default: all"
    )
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["bf16"], help="default: bf16")
    parser.add_argument(
        "--head-dims",
        nargs="+",
        type=width_pair,
        default=[(64, 64), (128, 128), (192, 128), (256, 256)],
        metavar="D[/DV]",
        help="head sizes of flash attention (default: 64 128 192/128 256)",
    )
    parser.add_argument(
        "--sparse-dims",
        nargs="+",
        type=width_pair,
        default=[(128, 128), (256, 256)],
        metavar="D[/DV]",
        help="head sizes of block-sparse attention (default: 128 256)",
    )
    parser.add_argument(
        "--latent-dims",
        nargs="+",
        type=width_pair,
        default=[(576, 512), (512, 512)],
        metavar="D[/DV]",
        help="widths of latent attention (default: 576/512 512)",
    )
    parser.add_argument("--softcap", choices=SWITCH, default="off", help="default: %(default)s")
    parser.add_argument("--alibi", choices=SWITCH, default="off", help="default: %(default)s")
    parser.add_argument(
        "--variants",
        nargs="+",
        type=variant,
        default=[],
        metavar="OPTION[+OPTION]",
        help=f"also flash attention with these of {', '.join(VARIANT_OPTIONS)}, as in: mask mask+dropout",
    )
    parser.add_argument(
        "--index-heads",
        nargs="+",
        type=head_shape,
        default=[(64, 128)],
        metavar="JxE",
        help="number and width of the indexer's heads (default: 64x128)",
    )
    parser.add_argument(
        "--target-heads",
        nargs="+",
        type=head_shape,
        default=[(128, 576), (64, 512)],
        metavar="HxD",
        help="the same of the attention that its loss imitates (default: 128x576 64x512)",
    )
    parser.add_argument(
        "--expanded-dims",
        nargs="+",
        type=width_pair,
        default=[(192, 128)],
        metavar="D[/DV]",
        help="head sizes of a sparse layer, for the tokens that it expands (default: 192/128)",
    )
    parser.add_argument(
        "--arch",
        type=architecture,
        default="sm_90a",
        help="such as sm_80, sm_89 or sm_120 (default: %(default)s, Hopper)",
    )
    parser.add_argument(
        "-j", "--jobs", type=positive_int, help="compilations at once (default: one for each core)"
    )
    parser.add_argument(
        "--check", action="store_true", help="fail if a kernel spills registers or its wgmma is serialised"
    )
    parser.add_argument(
        "--spill-limit",
        type=whole_number,
        default=0,
        metavar="BYTES",
        help="spills that --check allows a kernel",
    )


def width_pair(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,4})(?:/(\d{1,4}))?", text)):
        raise argparse.ArgumentTypeError(f"expected a size such as 128 or 192/128, got {text!r}")
    return int(match[1]), int(match[2] or match[1])


def variant(text: str) -> dict[str, bool]:
    options = text.split("+")
    if not set(options) <= set(VARIANT_OPTIONS):
        raise argparse.ArgumentTypeError(
            f"expected some of {', '.join(VARIANT_OPTIONS)}, joined by +, got {text!r}"
        )
    return dict.fromkeys(options, True)


def head_shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,3})x(\d{1,4})", text)):
        raise argparse.ArgumentTypeError(f"expected heads and their width, such as 64x128, got {text!r}")
    return int(match[1]), int(match[2])


def architecture(text: str) -> str:
    if not re.fullmatch(r"sm_(90a|8\d|[1-9]\d\d)", text):
        raise argparse.ArgumentTypeError(
            f"expected a name such as sm_90a for Hopper, or sm_80, sm_89 or sm_120, got {text!r}"
        )
    return text


def check_sizes(arguments: argparse.Namespace) -> None:
    """Has the library check each size in a call on GPU tensors without memory, which compiles nothing."""
    import torch

    import foveal
    from foveal.torch_internals import FakeTensorMode

    def new(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cuda")

    def dense(width: int, value_width: int) -> None:
        foveal.flash_attn_func(new(1, 1, 1, width), new(1, 1, 1, width), new(1, 1, 1, value_width))

    def sparse(width: int, value_width: int) -> None:
        indices = new(1, 1, dtype=torch.int32)
        foveal.sparse_attention(new(1, 1, width), new(1, 1, width), new(1, 1, value_width), indices)

    def latent(width: int, value_width: int) -> None:
        foveal.mla_attention(new(1, 1, width), new(1, width), softmax_scale=1, v_dim=value_width)

    def index(heads: int, width: int) -> None:
        foveal.indexer_topk(new(1, heads, width), new(1, width), new(1, heads, dtype=torch.float32), 1)

    def target(heads: int, width: int) -> None:
        indexer = new(1, 1, 8), new(1, 8), new(1, 1, dtype=torch.float32)
        lse = new(1, heads, dtype=torch.float32)
        foveal.indexer_loss(*indexer, new(1, heads, width), new(1, width), lse, softmax_scale=1)

    options = [
        ("--head-dims", arguments.head_dims, "/", dense),
        ("--expanded-dims", arguments.expanded_dims, "/", dense),
        ("--sparse-dims", arguments.sparse_dims, "/", sparse),
        ("--latent-dims", arguments.latent_dims, "/", latent),
        ("--index-heads", arguments.index_heads, "x", index),
        ("--target-heads", arguments.target_heads, "x", target),
    ]
    with FakeTensorMode():
        for option, values, separator, call in options:
            for first, second in values:
                try:
                    call(first, second)
                except ValueError as error:
                    raise UserError(
                        f"no kernel takes {option} {first}{separator}{second}: {error}"
                    ) from error


def run(arguments: argparse.Namespace) -> int:
    import torch

    from foveal import runtime

    check_sizes(arguments)
    info = runtime.info()
    cache = info.cache_directory
    if not info.cached_kernels:  # A cache that has them all already may be read-only.
        with writing("FOVEAL_CACHE_DIR", cache):
            cache.mkdir(parents=True, exist_ok=True)
            try_writing(cache / f"{uuid.uuid4()}.tmp")
    jobs = [
        job
        for family, dtype in itertools.product(arguments.families, arguments.dtypes)
        for job in FAMILIES[family](arguments, getattr(torch, DTYPES[dtype]))
    ]
    try:
        kernels = _compile(jobs, arguments.jobs or len(os.sched_getaffinity(0)))
    except (ValueError, RuntimeError) as error:  # No NVRTC, one that lacks the architecture, or its log.
        raise UserError(f"with --arch {arguments.arch}: {error}") from error

    cached = sum(kernel.cached for kernel in kernels)
    print(
        f"\n{count(len(kernels), 'kernel')} for {arguments.arch}, {cached} of them cached already, in",
        end=" ",
    )
    print(cache, flush=True)
    faults = (
        [fault for kernel in kernels for fault in _faults(kernel, arguments.spill_limit)]
        if arguments.check
        else []
    )
    for fault in faults:
        print(f"foveal precompile: {fault}", file=sys.stderr)
    return 1 if faults else 0


def _compile(jobs: list[Job], threads: int) -> list[KernelReport]:
    """Prints a row for each kernel, once, though variants share some."""
    from concurrent.futures import ThreadPoolExecutor

    columns = [("Kernel", 64), ("Registers", 0), ("Spills", 7), ("Stack", 7), ("wgmma", 10), ("Time", 7)]
    table = Table(columns)
    kernels: dict[str, KernelReport] = {}
    with ThreadPoolExecutor(threads) as pool:
        for kernel in itertools.chain.from_iterable(pool.map(lambda job: job(), jobs)):
            if not kernels:
                print(table.head())
            if kernel.name not in kernels:
                kernels[kernel.name] = kernel
                print(table.row(_cells(kernel)), flush=True)
    return list(kernels.values())


def _cells(kernel: KernelReport) -> list[str]:
    return [
        kernel.name,
        str(kernel.registers),
        f"{kernel.spill_bytes} B",
        f"{kernel.stack_bytes} B",
        "serialised" if kernel.serialized_wgmma else "ok",
        "cached" if kernel.cached else f"{kernel.seconds:.1f} s",
    ]


def _faults(kernel: KernelReport, spill_limit: int) -> list[str]:
    spills = (
        [f"{kernel.name} spills {kernel.spill_bytes} bytes of registers"]
        if kernel.spill_bytes > spill_limit
        else []
    )
    return spills + ([f"{kernel.name} has serialised wgmma"] if kernel.serialized_wgmma else [])
