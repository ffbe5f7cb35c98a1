"""FlashAttention-3's `flash_attn_interface`, with its signatures. See docs/reference/flash-attention.md.

Example:
    ```python
    import torch
    from foveal.compat.flash_attn import hopper

    qkv = torch.randn(2, 16, 3, 4, 32)
    q, k, v = qkv.unbind(2)
    out = hopper.flash_attn_func(q, k, v)
    assert torch.equal(hopper.flash_attn_qkvpacked_func(qkv), out)
    torch.testing.assert_close(hopper.flash_attn_with_kvcache(q[:, -1:], k, v), out[:, -1:])

    offsets = torch.tensor([0, 16, 32], dtype=torch.int32)
    packed = hopper.flash_attn_varlen_func(*qkv.flatten(0, 1).unbind(1), offsets, offsets, 16, 16)
    assert torch.equal(packed, out.flatten(0, 1))

    halves = zip(k.chunk(2, 1), v.chunk(2, 1))
    outs, lses = zip(*(hopper.flash_attn_func(q, *half, return_attn_probs=True) for half in halves))
    torch.testing.assert_close(hopper.flash_attn_combine(torch.stack(outs), torch.stack(lses).mT)[0], out)
    ```
"""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from foveal.compat._scalars import flag, number, splits, window_sides, without_negative_sides
from foveal.compat.flash_attn._attend import combine, latent, ordinary
from foveal.compat.flash_attn._cache import Cache
from foveal.compat.flash_attn._sequences import split_qkv
from foveal.decoding import Rotation

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_WIDEST_HEAD = 512  # Beyond it, q and qv together run as latent attention.


class _Options:
    """What all the functions take, checked before a cache is written."""

    def __init__(
        self,
        descales: tuple,
        softmax_scale: Any,
        causal: Any,
        window_size: Any,
        attention_chunk: Any,
        softcap: Any,
        deterministic: Any = False,
        num_splits: Any = 1,
    ) -> None:
        if any(descale is not None for descale in descales):
            raise ValueError("q_descale, k_descale and v_descale must be None: foveal has no FP8 attention")
        self.chunk = number("attention_chunk", attention_chunk)
        if not isinstance(self.chunk, (int, Integral, torch.SymInt)):
            raise TypeError(f"attention_chunk must be an integer, got {torch.typename(self.chunk)}")
        self.chunk = max(self.chunk, 0)
        left, right = without_negative_sides(window_sides(window_size))
        self.window = left, 0 if flag("causal", causal) else right
        self.softcap = max(number("softcap", softcap), 0.0)
        self.num_splits = splits(num_splits)
        self.common = {
            "softmax_scale": number("softmax_scale", softmax_scale),
            "deterministic": flag("deterministic", deterministic),
            "return_lse": True,
        }

    def check(self, tensors: dict[str, Tensor], qv: Tensor | None) -> None:
        for name, tensor in (tensors if qv is None else tensors | {"qv": qv}).items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a tensor, got {torch.typename(tensor)}")
        if qv is None:
            return
        q, v = tensors["q"], tensors["v"]
        if qv.shape != (*q.shape[:-1], v.shape[-1]):
            raise ValueError(f"qv has shape {list(qv.shape)}; expected that of q with the width of v")
        is_plain = not self.softcap and not self.chunk and self.window in ((None, None), (None, 0))
        if q.shape[-1] + v.shape[-1] > _WIDEST_HEAD and not is_plain:
            raise ValueError(
                f"if q and qv have more than {_WIDEST_HEAD} channels together, foveal takes no softcap, "
                "window_size or attention_chunk"
            )

    def attend(self, tensors: dict[str, Tensor], qv: Tensor | None, packing: tuple) -> tuple[Tensor, Tensor]:
        self.check(tensors, qv)
        if qv is not None:
            q, k, v = (tensors[name] for name in "qkv")
            if q.shape[-1] + v.shape[-1] > _WIDEST_HEAD:
                return self._attend_latent(tensors | {"qv": qv}, packing)
            tensors = {"q": torch.cat([q, qv], -1), "k": torch.cat([k, v], -1), "v": v}
        return ordinary(tensors, packing, self.window, self.of_flash_attention(), self.chunk)

    def of_flash_attention(self) -> dict[str, Any]:
        return self.common | {"softcap": self.softcap, "num_splits": self.num_splits}

    def _attend_latent(self, tensors: dict[str, Tensor], packing: tuple) -> tuple[Tensor, Tensor]:
        out, lse = latent(tensors, packing, None, self.window[1] == 0, self.common)
        return out, lse.mT.contiguous()


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention on q [B, Sq, H, D], k [B, Sk, Hk, D] and v [B, Sk, Hk, Dv].

    Args:
        softmax_scale, causal, window_size, softcap, deterministic: As in FlashAttention-2's function.
        qv: [B, Sq, H, Dv]. With it, the scores are q·k + qv·v.
        q_descale, k_descale, v_descale: They must be None, since foveal has no FP8 attention.
        attention_chunk: If it is positive, the keys are cut into chunks of that size, and a query sees only
            the chunk of its own key.
        num_splits: As in `foveal.flash_attn_func`.
        pack_gqa, sm_margin: They change nothing.
        return_attn_probs: Adds the LSE [B, H, Sq].

    Returns:
        out [B, Sq, H, Dv], or (out, lse).
    """
    scores = softmax_scale, causal, window_size, attention_chunk, softcap
    options = _Options((q_descale, k_descale, v_descale), *scores, deterministic, num_splits)
    out, lse = options.attend({"q": q, "k": k, "v": v}, qv, (None,) * 4)
    return (out, lse) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """As `flash_attn_func`, on qkv [B, S, 3, H, D], or on [B, S, H + 2 Hk, D] with H as `num_heads_q`."""
    scores = softmax_scale, causal, window_size, attention_chunk, softcap
    options = _Options((q_descale, k_descale, v_descale), *scores, deterministic)
    tensors = dict(zip("qkv", split_qkv(qkv, num_heads_q), strict=True))
    out, lse = options.attend(tensors, None, (None,) * 4)
    return (out, lse) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """As `flash_attn_func`, on packed sequences: q [Tq, H, D] and k, v [Tk, Hk, D]. The LSE is [H, Tq].

    Args:
        cu_seqlens_q, cu_seqlens_k: int32 [B + 1], the offsets of the sequences.
        max_seqlen_q, max_seqlen_k: They change nothing.
        seqused_q, seqused_k: int32 [B], how many leading tokens of each sequence are real.
    """
    scores = softmax_scale, causal, window_size, attention_chunk, softcap
    options = _Options((q_descale, k_descale, v_descale), *scores, deterministic, num_splits)
    packing = cu_seqlens_q, seqused_q, cu_seqlens_k, seqused_k
    out, lse = options.attend({"q": q, "k": k, "v": v}, qv, packing)
    return (out, lse) if return_attn_probs else out


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges the results on separate keys, [splits, B, S, H, D], by their LSEs [splits, B, S, H].

    Returns (out, lse), without the first axis. `out` is a buffer for the former, and `out_dtype` its dtype.
    """
    return combine(out_partial, lse_partial, out, out_dtype)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """As FlashAttention-2's function of this name, whose `block_table` is `page_table` here.

    With `qv` it copies any cache, and with `attention_chunk` it runs as for a long prompt.
    With `cu_seqlens_q` the queries are packed, and with `cu_seqlens_k_new` so are `k` and `v`.
    `rotary_seqlens`, int32 [B], replaces `cache_seqlens` as the first position of the rotation.
    """
    scores = softmax_scale, causal, window_size, attention_chunk, softcap
    options = _Options((q_descale, k_descale, v_descale), *scores, num_splits=num_splits)
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table)
    moves_queries = options.window != (None, None) or options.chunk > 0
    rotation = Rotation(rotary_cos, rotary_sin, rotary_interleaved, moves_queries, rotary_seqlens)
    with torch.no_grad():
        if qv is not None:
            options.check({"q": q, "v": v_cache}, qv)
        q = cache.step(
            q, k, v, rotation, cu_seqlens_q, cu_seqlens_k_new, options=options.of_flash_attention()
        )
        if qv is None and not options.chunk and cache.suits(q, cu_seqlens_q):
            out, lse = cache.attend(q, cu_seqlens_q, options.window, options.of_flash_attention())
        else:
            tensors, packing = cache.as_sequences(q, cu_seqlens_q)
            out, lse = options.attend(tensors, qv, packing)
    return (out, lse) if return_softmax_lse else out


def get_scheduler_metadata(*arguments: Any, **named: Any) -> None:
    """foveal's kernels schedule themselves, so there is nothing to prepare."""
