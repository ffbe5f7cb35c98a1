"""Attention on a key-value cache. See docs/reference/decoding.md."""

import torch
from torch import Tensor

from foveal.flash_attention import WindowSize, window_sides
from foveal.ops import flash_attention
from foveal.ops._operator import autocast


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
