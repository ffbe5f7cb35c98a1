"""Attention on a key-value cache. See docs/reference/decoding.md."""

from typing import NamedTuple

import torch
from torch import Tensor

from foveal.flash_attention import WindowSize, window_sides
from foveal.ops import flash_attention
from foveal.ops._operator import autocast
from foveal.torch_internals import assert_on_device

# In the order of CacheRule, in kernels/rowwise/cache_step.hpp.
_RULES = (
    "cu_seqlens_k_new must rise from 0 to the number of new keys",
    "cache_batch_idx names a row that the cache does not have",
    "cache_seqlens must not be negative, and with the new keys must fit into the cache",
    "the table of pages names a page that the cache does not have",
    "a position is out of bounds for rotary_cos and rotary_sin",
    "a length, an offset, a row, a page or a rotary position of flash_attn_with_kvcache is out of bounds; "
    "the same call on the CPU tells which",
)


class Rotation(NamedTuple):
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = False
    moves_queries: bool = False  # Otherwise all queries of a sequence are at its first new position.
    starts: Tensor | None = None  # By default that position is the length of the cache.


def step_cache(
    qkv: tuple[Tensor, Tensor | None, Tensor | None],
    offsets: tuple[Tensor | None, Tensor | None],
    caches: tuple[Tensor, Tensor],
    tables: tuple[Tensor, Tensor | None, Tensor | None],
    rotation: Rotation,
) -> tuple[Tensor, Tensor]:
    """Checks the tables on the device, rotates q and k, and appends k and v. Returns q and the new lengths.

    `offsets` are those of packed queries and new keys, and `tables` are `cache_seqlens`,
    `cache_batch_idx` and `block_table`. If a table is wrong, nothing is written, and an assertion fails.
    """
    q, k, v = qkv
    lengths, verdicts = torch.empty_like(tables[0]), tables[0].new_empty(len(_RULES))
    appending: tuple = (None,) * 5
    rotating: tuple = (None,) * 6
    if k is not None and v is not None:
        appending = *((k, v) if offsets[1] is None else (k[None], v[None])), *caches, offsets[1]
    if rotation.cos is not None:
        given = q if offsets[0] is None else q[None]
        rotated = torch.empty_like(given, memory_format=torch.contiguous_format)
        rotating = given, rotated, offsets[0], rotation.cos, rotation.sin, rotation.starts
    options = bool(rotation.interleaved), rotation.moves_queries
    flash_attention.step_cache.call(
        (lengths, verdicts, *tables, *caches[0].shape[:2], *appending, *rotating, *options)
    )
    # On a GPU, each assertion is a launch.
    for rule in [-1] if q.is_cuda else range(len(_RULES) - 1):
        assert_on_device(verdicts[rule], _RULES[rule])
    return q if rotation.cos is None else rotated.view(q.shape), lengths


def cached_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    cache_seqlens: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (None, None),
    softcap: float = 0.0,
    learnable_sink: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 1,
) -> tuple[Tensor, Tensor]:
    """Attention of a few queries on a cache, which is read in place. There is no backward.

    The tables are int32. They are never read on the host, and their values are clamped to what the cache
    has. The other options are those of `flash_attn_func`, whose bits it gives unless the keys are split.

    Args:
        q: [B, Sq, H, D], or [Tq, H, D] with `cu_seqlens_q` [B + 1].
        k_cache: [rows, capacity, Hk, D], or [pages, page size, Hk, D] with `block_table`. D is up to 256.
        v_cache: The same, with a head size of its own.
        cache_seqlens: [B], where the keys of each sequence end in its row. By default the rows are full.
        cache_leftpad: [B], where they begin.
        cache_batch_idx: [B], each sequence's row of the cache, or of `block_table`.
        block_table: [rows, n], the pages of each row. Only the entries for visible keys are read.

    Returns:
        (out, lse), as from `flash_attn_func` or, with `cu_seqlens_q`, from `flash_attn_varlen_func`.

    Example:
        ```python
        import torch, foveal

        q, (k, v) = torch.randn(1, 1, 8, 32), torch.randn(2, 4, 16, 2, 32)  # 4 pages of 16 tokens
        pages, length = torch.tensor([[3, 1]], dtype=torch.int32), torch.tensor([20], dtype=torch.int32)
        out, _ = foveal.cached_attention(q, k, v, cache_seqlens=length, block_table=pages)
        k, v = (x[pages].flatten(1, 2)[:, :20] for x in (k, v))
        assert torch.equal(out, foveal.flash_attn_func(q, k, v))
        ```
    """
    floats = q, k_cache, v_cache, learnable_sink, alibi_slopes
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in floats):
        raise ValueError(
            "an input requires a gradient, but cached_attention has no backward; call it under "
            "torch.no_grad(), or train with flash_attn_func"
        )
    tables = cu_seqlens_q, cache_seqlens, cache_leftpad, cache_batch_idx, block_table
    options = softmax_scale, causal, *window_sides(window_size), softcap, num_splits
    return flash_attention.cached.call(
        (*autocast(q, k_cache, v_cache), *tables, learnable_sink, alibi_slopes, *options)
    )
