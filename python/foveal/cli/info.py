"""`foveal info`."""

import argparse
import platform
from collections import Counter

from foveal.cli.common import count, format_bytes

SUMMARY = "show versions, GPUs and the kernel cache"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kernels", action="store_true", help="list the cached kernels too")


def run(arguments: argparse.Namespace) -> int:
    import torch

    from foveal import runtime

    info = runtime.info()
    lines = [
        ("foveal", info.version),
        ("Python", platform.python_version()),
        ("PyTorch", torch.__version__),
        ("NVRTC", info.nvrtc_version or "not found"),
        ("CUDA driver", info.cuda_driver_version or "not found"),
        ("CPU", f"{platform.machine()}, {count(torch.get_num_threads(), 'thread')}"),
    ]
    for index, gpu in enumerate(info.devices):
        size = f"{gpu.multiprocessors} multiprocessors, {format_bytes(gpu.memory_bytes)}"
        capability = gpu.compute_capability
        kind = f"{runtime.gpu_backend(capability)} back end" if capability >= 80 else "too old"
        lines.append((f"GPU {index}", f"{gpu.name}, sm_{capability}, {size}, {kind}"))
    if not info.devices:
        lines.append(("GPU", "none"))

    kernels = sorted(info.cached_kernels, key=lambda kernel: (kernel.arch, kernel.name))
    held = [f"{count(n, 'kernel')} for {arch}" for arch, n in Counter(k.arch for k in kernels).items()]
    total = format_bytes(sum(kernel.bytes for kernel in kernels))
    lines.append(
        ("Kernel cache", f"{info.cache_directory} ({', '.join([*held, total]) if held else 'empty'})")
    )
    if arguments.kernels:
        lines += [
            ("", f"{kernel.arch}  {format_bytes(kernel.bytes):>10}  {kernel.name}") for kernel in kernels
        ]

    for label, value in lines:
        print(f"{label:14}{value}")
    return 0
