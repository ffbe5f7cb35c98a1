"""FlashMLA's sparse prefill, with its signature. See docs/reference/flash-attention.md."""

import torch
from torch import Tensor

from foveal.compat._scalars import SHARPNESS, number
from foveal.mla import mla_attention

__all__ = ["flash_mla_sparse_fwd"]


@torch.no_grad()
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Latent attention on selected keys. There is no backward.

    `max_logits` takes a second pass, which doubles the time. `foveal.mla_attention` needs none, and trains.

    Args:
        q: [T, H, D].
        kv: [S, 1, D]; the value is the first `d_v` channels.
        indices: int32 [T, 1, K]. An index outside [0, S) is unused.
        sm_scale: The factor on q·kv.
        attn_sink: [H], a logit that joins each softmax. It changes only the output.
        topk_length: int32 [T]; only so many leading indices of each query count.

    Returns:
        (out [T, H, d_v], max_logits [T, H], lse [T, H]). A query without keys gets 0, -inf and +inf.

    Example:
        ```python
        import torch
        from foveal.compat.flash_mla import flash_mla_sparse_fwd

        q, kv = torch.randn(4, 16, 576), torch.randn(100, 1, 576)
        indices = torch.randint(100, (4, 1, 8), dtype=torch.int32)
        out, max_logits, lse = flash_mla_sparse_fwd(q, kv, indices, 576**-0.5)
        assert (max_logits <= lse).all()
        ```
    """
    for name, tensor, axes in (("kv", kv, "[S, 1, D]"), ("indices", indices, "[T, 1, K]")):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {torch.typename(tensor)}")
        if tensor.dim() != 3 or tensor.shape[1] != 1:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {axes}")
    for name, given, shape in (
        ("topk_length", topk_length, q.shape[:1]),
        ("attn_sink", attn_sink, q.shape[1:2]),
    ):
        if given is not None and given.shape != shape:
            raise ValueError(f"{name} has shape {list(given.shape)}; expected {list(shape)}")
    kv, indices, sm_scale = kv[:, 0], indices[:, 0], number("sm_scale", sm_scale)
    if topk_length is not None:
        slot = torch.arange(indices.shape[1], device=indices.device)
        indices = indices.masked_fill(slot >= topk_length[:, None], -1)

    sharp = mla_attention(q, kv, indices, softmax_scale=sm_scale * SHARPNESS, v_dim=d_v, return_lse=True)[1]
    out, lse = mla_attention(q, kv, indices, softmax_scale=sm_scale, v_dim=d_v, return_lse=True)
    is_empty = lse.isneginf()
    if attn_sink is not None:  # An LSE that includes a large sink no longer tells that of the keys.
        out.mul_((lse.masked_fill(is_empty, 0) - attn_sink).sigmoid()[..., None])
    return out, sharp / SHARPNESS, lse.masked_fill(is_empty, torch.inf)
