"""FlashAttention-2's functions, with its signatures. See docs/guides/flash-attention.md."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from foveal import flash_attention
from foveal.compat._scalars import flag, number, splits, window_sides, without_negative_sides
from foveal.compat.flash_attn._attend import ordinary
from foveal.compat.flash_attn._cache import Cache, attend_to_pages, gather_pages
from foveal.compat.flash_attn._install import install
from foveal.compat.flash_attn._passes import marked
from foveal.compat.flash_attn._sequences import Sequences
from foveal.decoding import Rotation
from foveal.flash_attention import WindowSize

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
]


def _unpack(name: str, packed: Tensor, *axes: str | int) -> tuple[Tensor, ...]:
    """Views of the tensors that are stacked on the third axis from the end."""
    if not isinstance(packed, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(packed).__name__}")
    if packed.dim() != len(axes) or packed.shape[-3] != axes[-3]:
        raise ValueError(f"{name} must be [{', '.join(map(str, axes))}], got {list(packed.shape)}")
    return packed.unbind(-3)


def _attend(
    qkv: Sequence[Tensor],
    packing: tuple,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
    **more: Any,
) -> Tensor | tuple[Tensor, Tensor, None]:
    softmax_scale, softcap = number("softmax_scale", softmax_scale), number("softcap", softcap)
    if isinstance(softcap, Real) and softcap < 0:  # Only a positive one is applied.
        softcap = 0.0
    window_size = without_negative_sides(window_sides(window_size))
    deterministic = flag("deterministic", deterministic)
    function: Any = flash_attention.flash_attn_varlen_func if packing else flash_attention.flash_attn_func
    options = number("dropout_p", dropout_p), softmax_scale, flag("causal", causal), window_size, softcap
    out, lse = function(
        *qkv,
        *packing,
        *options,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_lse=True,
        **more,
    )
    if not return_attn_probs:
        return out
    return out, marked(lse), None  # FlashAttention's third result, for testing dropout, is not given.


def _inference_options(
    softmax_scale: Any, causal: Any, window_size: WindowSize, softcap: Any, alibi_slopes: Tensor | None
) -> tuple[tuple[Any, Any], dict[str, Any]]:
    """The window with `causal` applied, and the rest by name."""
    left, right = without_negative_sides(window_sides(window_size))
    return (left, 0 if flag("causal", causal) else right), {
        "softmax_scale": number("softmax_scale", softmax_scale),
        "softcap": max(number("softcap", softcap), 0.0),
        "alibi_slopes": alibi_slopes,
    }


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, None]:
    """Attention on a batch of equally long sequences. The other training functions have the same options.

    Args:
        q: [B, Sq, H, D].
        k, v: [B, Sk, Hk, D], where Hk divides H.
        dropout_p: The probability of dropping an attention weight. Pass 0 in evaluation.
        softmax_scale: The factor on q·k; by default 1/√D.
        causal: Hides the keys after a query's own. The last query is aligned to the last key.
        window_size: How many keys before and after its own a query sees. A negative side is no limit.
        softcap: If it is positive, a scaled score z becomes softcap·tanh(z / softcap).
        alibi_slopes: [H] or [B, H]. A score falls by its head's slope times its distance.
        deterministic: Makes the backward give the same bits on every run.
        return_attn_probs: Returns (out, lse, None). The LSE is [B, H, Sq], and +inf for a row without keys.

    Returns:
        out [B, Sq, H, D].

    Example:
        ```python
        import torch
        from foveal.compat import flash_attn

        qkv = torch.randn(2, 16, 3, 4, 32)
        q, k, v = qkv.unbind(2)
        out = flash_attn.flash_attn_func(q, k, v, causal=True)
        assert torch.equal(flash_attn.flash_attn_kvpacked_func(q, qkv[:, :, 1:], causal=True), out)
        assert torch.equal(flash_attn.flash_attn_qkvpacked_func(qkv, causal=True), out)
        ```
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap
    return _attend((q, k, v), (), *options, alibi_slopes, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, None]:
    """As `flash_attn_func`, which has an example, on q [B, Sq, H, D] and kv [B, Sk, 2, Hk, D]."""
    k, v = _unpack("kv", kv, "B", "Sk", 2, "Hk", "D")
    options = dropout_p, softmax_scale, causal, window_size, softcap
    return _attend((q, k, v), (), *options, alibi_slopes, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, None]:
    """As `flash_attn_func`, which has an example, on qkv [B, S, 3, H, D]."""
    q, k, v = _unpack("qkv", qkv, "B", "S", 3, "H", "D")
    options = dropout_p, softmax_scale, causal, window_size, softcap
    return _attend((q, k, v), (), *options, alibi_slopes, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, None]:
    """Attention on packed sequences, with the options of `flash_attn_func`.

    Args:
        q: [Tq, H, D].
        k, v: [Tk, Hk, D], or [pages, page size, Hk, D] with `block_table`.
        cu_seqlens_q, cu_seqlens_k: int32 [B + 1], the offsets of the sequences, beginning with 0.
        max_seqlen_q, max_seqlen_k: They change nothing.
        block_table: int32 [B, n], each sequence's pages. Few queries without gradients or dropout read them
            in place, and other calls copy them.

    Returns:
        out [Tq, H, D]. With `return_attn_probs`, the LSE is [H, Tq].

    Example:
        ```python
        import torch
        from foveal.compat import flash_attn

        qkv, offsets = torch.randn(30, 3, 4, 32), torch.tensor([0, 10, 30], dtype=torch.int32)
        q, k, v = qkv.unbind(1)
        packing = offsets, offsets, 20, 20
        out = flash_attn.flash_attn_varlen_func(q, k, v, *packing)
        assert torch.equal(flash_attn.flash_attn_varlen_kvpacked_func(q, qkv[:, 1:], *packing), out)
        assert torch.equal(flash_attn.flash_attn_varlen_qkvpacked_func(qkv, offsets, 20), out)
        ```
    """
    used = None
    if block_table is not None:
        used = cu_seqlens_k.diff()
        if dropout_p == 0:
            window, scores = _inference_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
            if found := attend_to_pages((q, k, v), block_table, used, cu_seqlens_q, window, scores):
                return (found[0], marked(found[1]), None) if return_attn_probs else found[0]
        k, v = gather_pages("block_table", block_table, k, v, used)
        k, v, cu_seqlens_k = k.flatten(0, 1), v.flatten(0, 1), Sequences.of("k", k, None, None).offsets
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend((q, k, v), packing, *options, deterministic, return_attn_probs, seqused_k=used)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, None]:
    """As `flash_attn_varlen_func`, which has an example, on q [Tq, H, D] and kv [Tk, 2, Hk, D]."""
    k, v = _unpack("kv", kv, "Tk", 2, "Hk", "D")
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = dropout_p, softmax_scale, causal, window_size, softcap
    return _attend((q, k, v), packing, *options, alibi_slopes, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, None]:
    """As `flash_attn_varlen_func`, which has an example, on qkv [T, 3, H, D]."""
    q, k, v = _unpack("qkv", qkv, "T", 3, "H", "D")
    packing = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    options = dropout_p, softmax_scale, causal, window_size, softcap
    return _attend((q, k, v), packing, *options, alibi_slopes, deterministic, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Appends `k` and `v` to a cache, in place, and attends to it. There is no backward.

    It never waits for the GPU. A length, a row or a page outside the cache fails an assertion on the device.
    A step of decoding reads the cache in place. A long prompt runs on the training kernels, for which the
    rows of `cache_batch_idx` and the pages of `block_table` are copied; so do heads above 256.

    Args:
        q: [B, Sq, H, D].
        k_cache, v_cache: [B, capacity, Hk, D], with any number of rows if there is `cache_batch_idx`, or
            [pages, page size, Hk, D] with `block_table`. A page may have any size.
        k, v: [B, new tokens, Hk, D], which are written from the position `cache_seqlens` on.
        rotary_cos, rotary_sin: [positions, R / 2]. They rotate the first R channels of `k` and `q`, from the
            position `cache_seqlens` on. Without `causal` or a window, all queries are at that position.
            As that length includes the left padding, so do the rotary positions.
        cache_seqlens: An integer or int32 [B], the tokens that each cache holds before this call, with its
            left padding. It is not updated. By default the cache is full.
        cache_batch_idx: int32 [B], each sequence's row of the cache, or of `block_table`.
        cache_leftpad: int32 [B], the position of each sequence's first key.
        block_table: int32 [B, n], each sequence's pages. Entries past its length may hold anything.
        softmax_scale, causal, window_size, softcap, alibi_slopes: As in `flash_attn_func`.
        rotary_interleaved: Rotates the channels (2i, 2i + 1), and otherwise (i, i + R / 2).
        num_splits: The most CTAs that may divide a query's keys on a GPU; 0 chooses for speed. **Only with 1
            is the result bit-identical to training.**

    Returns:
        out [B, Sq, H, D], or with `return_softmax_lse` also the LSE [B, H, Sq], which is +inf without keys.

    Example:
        ```python
        import torch
        from foveal.compat.flash_attn import flash_attn_func, flash_attn_with_kvcache

        q, k, v = torch.randn(3, 2, 9, 4, 32).unbind()
        caches = torch.zeros(2, 2, 64, 4, 32).unbind()
        flash_attn_with_kvcache(q[:, :8], *caches, k[:, :8], v[:, :8], cache_seqlens=0, causal=True)
        step = flash_attn_with_kvcache(q[:, 8:], *caches, k[:, 8:], v[:, 8:], cache_seqlens=8, num_splits=1)
        assert torch.equal(step, flash_attn_func(q, k, v, causal=True)[:, 8:])
        ```
    """
    window, options = _inference_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"num_splits": splits(num_splits), "return_lse": True}
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    rotation = Rotation(rotary_cos, rotary_sin, rotary_interleaved, moves_queries=window != (None, None))
    with torch.no_grad():
        q = cache.step(q, k, v, rotation, options=options)
        if cache.suits(q, None):
            out, lse = cache.attend(q, None, window, options)
        else:
            out, lse = ordinary(*cache.as_sequences(q, None), window, options)
    return (out, marked(lse)) if return_softmax_lse else out
