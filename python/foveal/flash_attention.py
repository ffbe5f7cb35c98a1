"""Softmax attention on dense and packed batches. See docs/reference/attention.md."""

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor

from foveal.ops import flash_attention, variant_attention
from foveal.ops._operator import autocast, empty_like
from foveal.variants.mask import Mask
from foveal.variants.tracing import ScoreMod, Traced, trace_score

if TYPE_CHECKING:
    from typing_extensions import Unpack

WindowSize = Sequence[int | None] | None
Results = Tensor | tuple[Tensor, ...]


class _Keywords(TypedDict, total=False):
    """With its subclasses, the keywords that have no bearing on the type of the result."""

    learnable_sink: Tensor | None
    alibi_slopes: Tensor | None
    deterministic: bool
    dropout_seed: Tensor | int | None
    num_splits: int


class _Dense(_Keywords, total=False):
    mask: Mask | None
    bias: Tensor | None
    score_mod: ScoreMod | None


class _Packed(_Keywords, total=False):
    seqused_q: Tensor | None
    seqused_k: Tensor | None


def _window_side(side: int, window_size: WindowSize) -> int:
    if not isinstance(side, (int, Integral, torch.SymInt)):
        raise TypeError(f"window_size must hold integers or None, got {window_size!r}")
    if not -1 <= side < 2**63:
        raise ValueError(
            f"window_size must hold 64-bit counts, or None or -1 for no limit, got {window_size!r}"
        )
    return side


def window_sides(window_size: WindowSize) -> tuple[int, int]:
    """(left, right), with -1 for no limit."""
    if window_size is None:
        return -1, -1
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right) or None, got {window_size!r}")
    left, right = window_size
    left = -1 if left is None else _window_side(left, window_size)
    right = -1 if right is None else _window_side(right, window_size)
    return left, right


def as_bias(bias: Tensor | None, q: Tensor) -> Tensor | None:
    """A bias as the operators take it. What is no tensor is left for them to refuse."""
    if isinstance(bias, Tensor):
        if bias.dtype == torch.bool:
            raise TypeError("bias has dtype bool; expected floats. Pass mask=Mask.from_dense(...) instead")
        if bias.dtype != torch.float32:
            (bias,) = autocast(bias, dtype=q.dtype)
        if bias.dim() < 4:
            bias = bias[(None,) * (4 - bias.dim())]
    return bias


def as_seed(seed: Tensor | int | None, q: Tensor) -> Tensor | None:
    """Likewise for a `dropout_seed`."""
    if isinstance(seed, int):
        return torch.full((1,), seed, device=q.device)
    return seed[None] if isinstance(seed, Tensor) and seed.dim() == 0 else seed


def _options(
    softmax_scale: float | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float,
    deterministic: bool,
    alibi_slopes: Tensor | None,
) -> tuple:
    """The operators' options, in their order."""
    if alibi_slopes is not None and torch.is_grad_enabled():
        flash_attention.refuse_learned_slopes(alibi_slopes)
    left, right = window_sides(window_size)
    return softmax_scale, causal, left, right, softcap, deterministic, alibi_slopes


def _variant(
    q: Tensor,
    k: Tensor,
    mask: Mask | None,
    bias: Tensor | None,
    score_mod: ScoreMod | None,
    dropout_p: float,
    dropout_seed: Tensor | int | None,
) -> tuple:
    """What the operators of the variants take after the options, in their order."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor)):
        raise TypeError(f"q and k must be tensors, got {torch.typename(q)} and {torch.typename(k)}")
    if mask is not None and not isinstance(mask, Mask):
        raise TypeError(
            f"mask must be a foveal.Mask or None, got {torch.typename(mask)}; make one with Mask.from_dense, "
            "Mask.from_function or Mask.from_block_mask"
        )
    traced = Traced()
    if score_mod is not None:
        if q.dim() != 4 or k.dim() != 4:
            raise ValueError(
                f"score_mod needs a dense batch [B, S, H, D], but q has shape {list(q.shape)} and k has "
                f"{list(k.shape)}"
            )
        traced = trace_score(score_mod, q.shape[1], k.shape[1], q.shape[0], q.shape[2], q.device)
    if mask is not None and q.dim() == k.dim() == 4:  # The library sees only the axes along which it varies.
        mask.check_fits(q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if mask is not None and mask.device != q.device:
        raise ValueError(
            f"mask is on device {mask.device}, but q is on {q.device}; plan it there, or move it with mask.to"
        )
    planned = variant_attention.NO_MASK if mask is None else mask.arguments
    return *planned, as_bias(bias, q), *traced, dropout_p, as_seed(dropout_seed, q)


def _run_variant(plain: tuple, variant: tuple, return_lse: bool, return_max_logits: bool) -> Results:
    """`plain` are the arguments of the plain operator, and `variant` those of `_variant` after q and k."""
    *scores, dropout_p, seed = _variant(plain[0], plain[1], *variant)
    if dropout_p != 0 and seed is None:
        seed = torch.randint(2**62, (1,), device=plain[0].device)
    out, lse, max_logits = variant_attention.forward.call(
        (*plain, *scores, dropout_p, seed, return_max_logits)
    )
    if return_max_logits:
        return (out, lse, max_logits.detach()) if return_lse else (out, max_logits.detach())
    return (out, lse) if return_lse else out


# fmt: off
@overload
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: WindowSize = ..., softcap: float = ..., *,
    return_lse: Literal[False] = ..., return_max_logits: Literal[False] = ..., **options: "Unpack[_Dense]",
) -> Tensor: ...
@overload
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: WindowSize = ..., softcap: float = ..., *,
    return_lse: Literal[True], return_max_logits: Literal[False] = ..., **options: "Unpack[_Dense]",
) -> tuple[Tensor, Tensor]: ...
@overload
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: WindowSize = ..., softcap: float = ..., *,
    return_lse: bool = ..., return_max_logits: Literal[True], **options: "Unpack[_Dense]",
) -> tuple[Tensor, ...]: ...
@overload
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: WindowSize = ..., softcap: float = ..., *,
    return_lse: bool = ..., return_max_logits: bool = ..., **options: "Unpack[_Dense]",
) -> Any: ...
# fmt: on
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (None, None),
    softcap: float = 0.0,
    *,
    learnable_sink: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    mask: Mask | None = None,
    bias: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    dropout_seed: Tensor | int | None = None,
    return_max_logits: bool = False,
    num_splits: int = 1,
) -> Results:
    """Attention on a dense batch.

    The order is: scale, softcap, ALiBi, `bias`, `score_mod`, the masks, the softmax with its sink, dropout.

    Args:
        q: [B, Sq, H, D].
        k: [B, Sk, Hk, D], where Hk divides H.
        v: [B, Sk, Hk, Dv]. D and Dv are from 1 to 512.
        dropout_p: The probability that a weight becomes 0. The others are divided by 1 - dropout_p.
        softmax_scale: The factor on q·k; by default 1/√D.
        causal: Hides the keys after a query's own. The last query is aligned to the last key.
        window_size: How many keys before and after its own a query sees; None or -1 is unlimited.
        softcap: If positive, a scaled score z becomes softcap·tanh(z / softcap).
        learnable_sink: [H], a logit that joins each softmax and has no value.
        alibi_slopes: [H] or [B, H]; a score falls by slope·|distance of the key from the query's own|.
        deterministic: Gives the same bits from every run of the backward.
        return_lse: Also returns each softmax's log-sum-exp, which is differentiable.
        mask: A query sees the keys that this, `causal` and `window_size` all allow.
        bias: Broadcasts to [B, H, Sq, Sk], and is added to the scores; -inf hides a key. It has the dtype of
            `q`, or float32, and is differentiable.
        score_mod: `score_mod(score, b, h, q, k)` replaces a score, as in FlexAttention. The tensors that it
            captures get gradients.
        dropout_seed: An integer or an int64 [1] tensor, which decides the weights that are dropped. By
            default it is drawn from PyTorch's generator for the device.
        return_max_logits: Also returns each head's largest visible score, or -inf, without a gradient.
        num_splits: For decoding on a GPU, the most CTAs that may divide a query's keys; 0 chooses for speed.
            Only with 1 are the bits those of the same query in any other call.

    Returns:
        out [B, Sq, H, Dv] alone, or a tuple of it and, as asked for, lse [B, H, Sq] and max_logits [H], both
        in float32.

    Example:
        ```python
        import torch, foveal

        q, k, v = torch.randn(3, 2, 16, 4, 32).unbind()
        table = torch.zeros(4, 16, requires_grad=True)

        def relative(score, b, h, q, k):
            return score + table[h, (q - k).abs()]

        out = foveal.flash_attn_func(q, k, v, dropout_p=0.1, causal=True, score_mod=relative)
        out.square().sum().backward()
        assert out.shape == q.shape and table.grad.any()
        ```
    """
    options = _options(softmax_scale, causal, window_size, softcap, deterministic, alibi_slopes)
    others = learnable_sink, None, None, None, None
    plain = autocast(q, k, v) + others + options
    if dropout_p != 0 or mask is not None or bias is not None or score_mod is not None or return_max_logits:
        variant = mask, bias, score_mod, dropout_p, dropout_seed
        return _run_variant(plain, variant, return_lse, return_max_logits)
    out, lse = flash_attention.forward.call((*plain, num_splits))
    return (out, lse) if return_lse else out


# fmt: off
@overload
def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None = ..., max_seqlen_k: int | Tensor | None = ..., dropout_p: float = ...,
    softmax_scale: float | None = ..., causal: bool = ..., window_size: WindowSize = ...,
    softcap: float = ..., *,
    return_lse: Literal[False] = ..., return_max_logits: Literal[False] = ..., **options: "Unpack[_Packed]",
) -> Tensor: ...
@overload
def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None = ..., max_seqlen_k: int | Tensor | None = ..., dropout_p: float = ...,
    softmax_scale: float | None = ..., causal: bool = ..., window_size: WindowSize = ...,
    softcap: float = ..., *,
    return_lse: Literal[True], return_max_logits: Literal[False] = ..., **options: "Unpack[_Packed]",
) -> tuple[Tensor, Tensor]: ...
@overload
def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None = ..., max_seqlen_k: int | Tensor | None = ..., dropout_p: float = ...,
    softmax_scale: float | None = ..., causal: bool = ..., window_size: WindowSize = ...,
    softcap: float = ..., *,
    return_lse: bool = ..., return_max_logits: Literal[True], **options: "Unpack[_Packed]",
) -> tuple[Tensor, ...]: ...
@overload
def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None = ..., max_seqlen_k: int | Tensor | None = ..., dropout_p: float = ...,
    softmax_scale: float | None = ..., causal: bool = ..., window_size: WindowSize = ...,
    softcap: float = ..., *,
    return_lse: bool = ..., return_max_logits: bool = ..., **options: "Unpack[_Packed]",
) -> Any: ...
# fmt: on
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (None, None),
    softcap: float = 0.0,
    *,
    learnable_sink: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    dropout_seed: Tensor | int | None = None,
    return_max_logits: bool = False,
    num_splits: int = 1,
) -> Results:
    """Attention on sequences packed end to end. The other options are those of `flash_attn_func`.

    For a mask, a bias or a `score_mod`, give `flash_attn_func` one sequence, with its documents in the mask.

    Args:
        q: [Tq, H, D].
        k: [Tk, Hk, D].
        v: [Tk, Hk, Dv].
        cu_seqlens_q, cu_seqlens_k: int32 [B + 1]; sequence b spans the tokens from offset b to offset b + 1.
        max_seqlen_q, max_seqlen_k: Hints, which are not needed and change nothing.
        seqused_q, seqused_k: int32 [B]; only so many leading tokens of each sequence count.

    Returns:
        out [Tq, H, Dv] alone, or a tuple of it and, as asked for, lse [H, Tq] and max_logits [H]. Tokens
        outside every sequence get 0 and -inf.

    Example:
        ```python
        import torch, foveal

        q, k, v = torch.randn(3, 10, 4, 32).unbind()
        offsets = torch.tensor([0, 3, 10], dtype=torch.int32)
        out = foveal.flash_attn_varlen_func(q, k, v, offsets, offsets, causal=True)
        assert torch.allclose(out[3], v[3])  # The first token of a sequence sees only itself.
        ```
    """
    if cu_seqlens_q is None and cu_seqlens_k is None:
        raise TypeError("cu_seqlens_q and cu_seqlens_k must be tensors, got None")
    options = _options(softmax_scale, causal, window_size, softcap, deterministic, alibi_slopes)
    packing = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k
    plain = *autocast(q, k, v), learnable_sink, *packing, *options
    if dropout_p != 0 or return_max_logits:
        return _run_variant(plain, (None, None, None, dropout_p, dropout_seed), return_lse, return_max_logits)
    out, lse = flash_attention.forward.call((*plain, num_splits))
    return (out, lse) if return_lse else out


def flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    dlse: Tensor | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (None, None),
    softcap: float = 0.0,
    learnable_sink: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    mask: Mask | None = None,
    bias: Tensor | None = None,
    dbias: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    dropout_seed: Tensor | int | None = None,
    return_max_logits: bool = False,
    num_splits: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The backward of `flash_attn_func` or, given offsets, of `flash_attn_varlen_func`, outside autograd.

    The options must be those of the forward that gave `out` and `lse`; `return_lse`, `return_max_logits`
    and `num_splits` change nothing. Only autograd gives gradients to what a `score_mod` captures.

    Args:
        dout, dlse: The gradients of `out` and `lse`.
        dq, dk, dv: Buffers to overwrite and return; each is allocated if absent.
        dbias: A buffer like `bias`, to overwrite with its gradient. Without it, none is computed.
        dropout_seed: With dropout, the seed that the forward was given.

    Returns:
        (dq, dk, dv, dsink); dsink is None without a sink.

    Example:
        ```python
        import torch, foveal

        q, k, v, dout = torch.randn(4, 2, 16, 4, 32).unbind()
        options = {"causal": True, "dropout_p": 0.1, "dropout_seed": 7}
        out, lse = foveal.flash_attn_func(q, k, v, return_lse=True, **options)
        dq, dk, dv, _ = foveal.flash_attn_backward(dout, q, k, v, out, lse, **options)
        assert dq.shape == q.shape
        ```
    """
    with torch.no_grad():
        options = _options(softmax_scale, causal, window_size, softcap, deterministic, alibi_slopes)
        # The forward may have run outside this autocast region.
        dout, q, k, v = autocast(dout, q, k, v, dtype=getattr(out, "dtype", None))
        packing = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k
        tensors = out, lse, dout, dlse, q, k, v, learnable_sink, *packing
        is_plain = dropout_p == 0 and mask is None and bias is None and dbias is None and score_mod is None
        if is_plain and dq is None and dk is None and dv is None:
            return flash_attention.backward(*tensors, *options)
        grads = (
            empty_like(q) if dq is None else dq,
            empty_like(k) if dk is None else dk,
            empty_like(v) if dv is None else dv,
            empty_like(learnable_sink),
        )
        if is_plain:
            flash_attention.backward_into(*grads, *tensors, *options)
        else:
            if isinstance(dbias, Tensor) and dbias.dim() < 4:
                dbias = dbias[(None,) * (4 - dbias.dim())]
            with torch.enable_grad():  # Only then does the trace notice a backward that it would ignore.
                variant = _variant(q, k, mask, bias, score_mod, dropout_p, dropout_seed)
            variant_attention.backward_into(*grads, dbias, *tensors, *options, *variant)
    return grads
