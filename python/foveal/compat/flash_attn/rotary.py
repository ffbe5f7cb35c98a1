"""FlashAttention-2's `layers.rotary`, in PyTorch's own operations, which `torch.compile` fuses.

The functions that work in place do so only on a tensor that autograd does not track. Use their results.
An argument that a function does not describe is as in `apply_rotary_emb`.

Example:
    ```python
    import torch
    from foveal.compat.flash_attn import rotary

    angles = torch.arange(10.0)[:, None] * 10000 ** -(torch.arange(16) / 16)
    cos, sin, qkv = angles.cos(), angles.sin(), torch.randn(2, 10, 3, 4, 32)

    q = rotary.apply_rotary_emb(qkv[:, :, 0], cos, sin)
    torch.testing.assert_close(rotary.apply_rotary(q, cos, sin, conjugate=True), qkv[:, :, 0])
    torch.testing.assert_close(rotary.apply_rotary_emb_qkv_(qkv.clone(), cos, sin)[:, :, 0], q)
    torch.testing.assert_close(rotary.RotaryEmbedding(32)(qkv.clone())[:, :, 0], q)
    ```
"""

from typing import Any

import torch
from torch import Tensor, nn

from foveal.compat.flash_attn._sequences import Sequences, split_qkv

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def _halves(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    return (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])


def _joined(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([first, second], -1 if interleaved else -2).flatten(-2)


def check_tables(cos: Any, sin: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    if not (isinstance(cos, Tensor) and isinstance(sin, Tensor)):
        raise TypeError(f"cos and sin must be tensors, got {torch.typename(cos)} and {torch.typename(sin)}")
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin have shapes {list(cos.shape)} and {list(sin.shape)}; expected [positions, R / 2] "
            f"with R up to the head size, {x.shape[-1]}"
        )
    return cos, sin


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x is [..., H, D], and the others broadcast to [..., R / 2]. It computes in float32 and rounds once."""
    width, wide = 2 * cos.shape[-1], torch.promote_types(x.dtype, torch.float32)
    first, second = _halves(x[..., :width].to(wide), interleaved)
    cos, sin = cos.unsqueeze(-2).to(wide), sin.unsqueeze(-2).to(wide)
    rotated = _joined(first * cos - second * sin, first * sin + second * cos, interleaved).to(x.dtype)
    return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], -1)


def _is_tracked(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of channels by a right angle."""
    first, second = _halves(x, interleaved)
    return _joined(-second, first, interleaved)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates x [B, S, H, D] by `cos` and `sin`, which are [S, R / 2] or [B, S, R / 2]."""
    return rotate(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first R channels of each head.

    Args:
        x: [B, S, H, D], or [T, H, D] with `cu_seqlens`.
        cos, sin: [positions, R / 2].
        interleaved: Pairs the channels (2i, 2i + 1), and otherwise (i, i + R / 2).
        inplace: Also overwrites `x`, unless autograd tracks it.
        seqlen_offsets: The position of the first token of all sequences, or [B] for each.
        cu_seqlens: int32 [B + 1], the offsets of packed sequences. Positions restart in each.
        max_seqlen: It changes nothing.
    """
    check_tables(cos, sin, x)
    if cu_seqlens is None and x.dim() == 4 and not isinstance(seqlen_offsets, Tensor):
        at: Any = slice(seqlen_offsets, seqlen_offsets + x.shape[1])
        if at.start < 0 or at.stop > cos.shape[0]:
            raise ValueError(f"cos has {cos.shape[0]} positions, but x needs {at.start} to {at.stop - 1}")
    else:
        sequence, index = Sequences.of("q", x, cu_seqlens, None).places()
        at = index + (seqlen_offsets[sequence] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets)
    rotated = rotate(x, cos[at], sin[at], interleaved)
    return x.copy_(rotated) if inplace and not _is_tracked(x) else rotated


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """The function of `flash_attn.ops.triton.rotary`, which has no backward. `conjugate` rotates back."""
    with torch.no_grad():
        sin = -sin if conjugate else sin
        return apply_rotary_emb(x, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates the queries and keys of [B, S, 3, H, D], or of [B, S, H + 2 Hk, D] with H as `num_heads_q`.

    With `cos_k` and `sin_k`, the keys turn by those instead of `cos` and `sin`.
    """
    q, k, v = split_qkv(qkv, num_heads_q)
    options = interleaved, True, seqlen_offsets
    q = apply_rotary_emb(q, cos, sin, *options)
    k = apply_rotary_emb(k, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, *options)
    return torch.cat([q, k, v], 2).view(qkv.shape) if _is_tracked(qkv) else qkv


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates the keys of [B, S, 2, Hk, D]."""
    if kv.dim() != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv must be [B, S, 2, Hk, D], got {list(kv.shape)}")
    k = apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return torch.stack([k, kv[:, :, 1]], 2) if _is_tracked(kv) else kv


class RotaryEmbedding(nn.Module):
    """Rotary positions for the first `dim` channels, with xPos's decay if there is a `scale_base`.

    Models subclass it and read its tables, so the private attributes have FlashAttention's names too.

    Args:
        dim: How many leading channels of each head rotate.
        base: Pair i of them turns by position·base^(-2i/dim).
        interleaved: As in `apply_rotary_emb`.
        scale_base: The number of positions over which xPos's decay is measured, or None for no decay.
        device: Where the frequencies are kept.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _shares(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._shares(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        held = self._cos_cached
        is_usable = held is not None and (held.device, held.dtype) == (device, dtype)
        if is_usable and seqlen <= self._seq_len_cached and not (self.training and held.is_inference()):
            return
        is_exact = self.inv_freq.dtype == torch.float32  # Casting the module rounds the buffer.
        frequencies = self.inv_freq if is_exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        cos, sin = (positions * frequencies).cos(), (positions * frequencies).sin()
        if self.scale_base is not None:
            decay = ((self._shares(device) + 0.4) / 1.4) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / decay).to(dtype), (sin / decay).to(dtype)
            cos, sin = cos * decay, sin * decay
        self._seq_len_cached, self._cos_cached, self._sin_cached = seqlen, cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates `qkv`. With `kv`, it holds only the queries. Offsets in a tensor need `max_seqlen` once."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor, so max_seqlen must say how many positions there are")
        for_q = self._cos_cached, self._sin_cached
        for_k = for_q if self.scale_base is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset)
