"""FlashAttention-4's `flash_attn.cute`, with its signatures. See docs/reference/flash-attention.md.

Example:
    ```python
    import torch
    from foveal.compat.flash_attn import cute

    q, k, v = torch.randn(3, 2, 16, 4, 32)
    out, lse = cute.flash_attn_func(q, k, v, return_lse=True)

    offsets = torch.tensor([0, 16, 32], dtype=torch.int32)
    packed, _ = cute.flash_attn_varlen_func(q.flatten(0, 1), k, v, cu_seqlens_q=offsets)
    assert torch.equal(packed, out.flatten(0, 1))
    torch.testing.assert_close(cute.flash_attn_combine(out[None], lse.mT[None])[0], out)
    ```
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from foveal.compat._scalars import flag, number, splits, window_sides, without_negative_sides
from foveal.compat.flash_attn._attend import combine, latent, ordinary
from foveal.compat.flash_attn._cache import attend_to_pages, gather_pages

__all__ = ["flash_attn_combine", "flash_attn_func", "flash_attn_varlen_func"]

_LATENT_WIDTH = 512  # One tensor of this width, given as both k and v, selects latent attention.
_LACKING = {
    "score_mod": "foveal runs no CuTe DSL; write it in PyTorch, and pass it to foveal.flash_attn_func",
    "score_mod_bwd": "foveal.flash_attn_func differentiates a score_mod in PyTorch by itself",
    "mask_mod": "foveal runs no CuTe DSL; write it in PyTorch, and pass it to foveal.Mask.from_function",
    "block_sparse_tensors": "pass foveal.Mask.from_blocks to foveal.flash_attn_func instead",
    "block_sparse_tensors_bwd": "one foveal.Mask serves both directions of foveal.flash_attn_func",
    "scales": "foveal has no FP8 attention",
}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    block_sparse_tensors: Any = None,
    block_sparse_tensors_bwd: Any = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention on q [B, Sq, H, D], k [B, Sk, Hk, D] and v [B, Sk, Hk, Dv]. Returns (out, lse).

    Args:
        qv: [B, Sq, H, Dv]. With it, the scores are q·k + qv·v, and the heads are the last axis of `lse`.
        gather_kv_indices: [B, Sq, K], each query's keys within its sequence. It needs `qv`.
        softmax_scale, causal, learnable_sink, softcap, num_splits, deterministic: As in
            `foveal.flash_attn_func`.
        window_size: (left, right), with None for no limit. A negative side is an offset, with a warning.
        return_lse: Without it, `lse` [B, H, Sq] is None, unless an input requires a gradient.
        score_mod, score_mod_bwd, mask_mod, block_sparse_tensors, block_sparse_tensors_bwd, scales: They must
            be None.
        pack_gqa, aux_tensors, aux_scalars, gather_bwd_recompute_p, gather_bwd_token_chunk, config: They
            change nothing.
    """
    _refuse(score_mod_bwd=score_mod_bwd, block_sparse_tensors_bwd=block_sparse_tensors_bwd)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        qv,
        gather_kv_indices=gather_kv_indices,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        learnable_sink=learnable_sink,
        softcap=softcap,
        num_splits=num_splits,
        deterministic=deterministic,
        score_mod=score_mod,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        return_lse=return_lse,
        scales=scales,
    )


def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    return_lse: bool = False,
    scheduler_metadata: Any = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention on sequences of any lengths, with the options of `flash_attn_func`. Returns (out, lse).

    The queries are [Tq, H, D] with `cu_seqlens_q` and [B, Sq, H, D] without, and the keys likewise. `lse` is
    None unless `return_lse` is set or an input requires a gradient. With `page_table`, the keys are
    [pages, page size, Hk, D]. Few queries without gradients read them in place; other calls copy them.
    `seqused_q` and `seqused_k`, int32 [B], say how many leading tokens of each sequence are real. The bounds
    on the lengths and the scheduler's arguments change nothing.
    """
    _refuse(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod)
    _refuse(block_sparse_tensors=block_sparse_tensors, scales=scales)
    if k is v and isinstance(v, Tensor) and v.shape[-1:] == (_LATENT_WIDTH,):
        q, k, qv = None, None, q if qv is None else qv
    tensors: dict[str, Any] = {"q": q, "k": k, "v": v} if qv is None else {"qv": qv, "v": v}
    if q is not None or k is not None:
        tensors |= {"q": q, "k": k}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")

    causal, softcap = flag("causal", causal), number("softcap", softcap) or 0.0
    window = _window(window_size, causal)
    packing = cu_seqlens_q, seqused_q, cu_seqlens_k, seqused_k
    options = {
        "softmax_scale": number("softmax_scale", softmax_scale),
        "learnable_sink": learnable_sink,
        "deterministic": flag("deterministic", deterministic),
        "return_lse": True,
    }
    if qv is None:
        if gather_kv_indices is not None:
            raise ValueError("gather_kv_indices needs qv: only latent attention takes selected keys")
        options |= {"softcap": softcap, "num_splits": splits(num_splits)}

    found = None
    if page_table is not None:
        if cu_seqlens_k is not None:
            raise ValueError("with page_table, cu_seqlens_k must be None; seqused_k gives the lengths")
        if qv is None and seqused_q is None and window == without_negative_sides(window):
            qkv = tensors["q"], tensors["k"], v
            found = attend_to_pages(qkv, page_table, seqused_k, cu_seqlens_q, window, options)
        if found is None:
            pages = gather_pages("page_table", page_table, tensors.get("k", v), v, seqused_k)
            tensors |= {name: x for name, x in zip("kv", pages, strict=True) if name in tensors}

    if qv is None:
        out, lse = found or ordinary(tensors, packing, window, options)
    else:
        if softcap or window not in ((None, None), (None, 0)):
            raise ValueError("with qv there is no softcap and no window_size, as in FlashAttention-4")
        out, lse = latent(tensors, packing, gather_kv_indices, window[1] == 0, options)
    trains = any(x is not None and x.requires_grad for x in (*tensors.values(), learnable_sink))
    return out, lse if return_lse or trains else None


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    virtual_batch_idx: Tensor | None = None,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Merges the results on separate keys: [splits, B, S, H, D] or [splits, T, H, D], and their LSEs.

    It merges every token, so `cu_seqlens`, `seqused` and `virtual_batch_idx` change nothing.
    """
    out, lse = combine(out_partial, lse_partial, out, out_dtype)
    return out, lse if return_lse else None


def _refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} must be None: {_LACKING[name]}")


def _window(window_size: Any, causal: bool) -> tuple[Any, Any]:
    """The sides with `causal` applied. A side that is still negative ends the window short of the own key."""
    left, right = window_sides(window_size)
    right = 0 if causal else right
    if left is not None and right is not None and left + right < 0:  # As offsets they would leave no key.
        return without_negative_sides((left, right))
    if any(side is not None and side < 0 for side in (left, right)):
        warnings.warn(
            f"window_size={(left, right)} hides each query's own key: a negative side is an offset, as in "
            "FlashAttention-4 up to 4.0.0b40. Its release 4.0.0b43 reads it as no limit; for that, pass None",
            stacklevel=3,
        )
    return left, right
