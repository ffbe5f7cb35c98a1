"""Refuses sizes that no GPU kernel takes when a layer is put on a GPU, instead of at its first call.

The limits belong to the C++ library. It checks the arguments of a call on fake CUDA tensors without
using a GPU, so each check here is such a call, on one token.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from foveal.flash_attention import flash_attn_func
from foveal.indexer import indexer_topk
from foveal.mla import mla_attention
from foveal.ops import csa_core
from foveal.ops.core import Keys
from foveal.sparse import sparse_attention
from foveal.torch_internals import FakeTensorMode

_fake = partial(torch.empty, dtype=torch.bfloat16)


def check_gpu_sizes(config: Any, device: Any) -> None:
    """Raises a `ValueError` that names the fields at fault, if `device` (None: the default) is a GPU.

    `config` is an `MLAConfig` or a `CSAConfig`, or has their fields. With a `head_dim` but no
    `compress_ratio`, it describes grouped queries.
    """
    device = torch.device(torch.get_default_device() if device is None else device)
    if device.type != "cuda":
        return
    checks: list[tuple[Callable[..., None], tuple[str, ...]]] = []
    if hasattr(config, "compress_ratio"):
        checks.append((_shared_rows, ("head_dim",)))
    elif getattr(config, "head_dim", None) is not None:
        checks.append((_grouped_heads, ("head_dim",)))
    else:
        if config.index_topk is not None or not config.expands_dense_attention:
            checks.append((_latent_rows, ("kv_lora_rank", "qk_rope_head_dim")))
        if config.index_topk is None and config.expands_dense_attention:
            checks.append((_expanded_heads, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")))
    if config.has_indexer:
        checks.append((_indexer, ("index_n_heads", "index_head_dim")))

    for call, fields in checks:
        sizes = {name: getattr(config, name) for name in fields}
        if reason := _refusal(call, device, *sizes.values()):
            given = " with ".join(f"{name}={size}" for name, size in sizes.items())
            raise ValueError(f"no GPU kernel takes {given}: {reason}. Change the sizes, or use the CPU")


@cache
def _refusal(call: Callable[..., None], device: torch.device, *sizes: int) -> str | None:
    try:
        with FakeTensorMode(), device:
            call(*sizes)
    except ValueError as error:
        return str(error)
    return None


def _latent_rows(latent: int, rotated: int) -> None:
    mla_attention(_fake(1, 1, latent + rotated), _fake(1, latent + rotated), softmax_scale=1.0, v_dim=latent)


def _shared_rows(width: int) -> None:
    ranges = Keys(None, *_fake(2, 1, dtype=torch.int32))
    sink, rotation = _fake(1, dtype=torch.float32), _fake(1, 2, dtype=torch.float32)
    operands = _fake(1, 1, width), _fake(1, width), sink, _fake(1, 1, width), rotation, ranges, None
    csa_core.attention(*operands, softmax_scale=1.0, window=1, ratio=0)


def _grouped_heads(width: int) -> None:
    heads = _fake(1, 1, width)
    sparse_attention(heads, heads, heads, _fake(1, 1, dtype=torch.int32))


def _expanded_heads(plain: int, rotated: int, value: int) -> None:
    flash_attn_func(_fake(1, 1, 1, plain + rotated), _fake(1, 1, 1, plain + rotated), _fake(1, 1, 1, value))


def _indexer(heads: int, width: int) -> None:
    indexer_topk(_fake(1, heads, width), _fake(1, width), _fake(1, heads, dtype=torch.float32), 1)
