"""Grouped-query attention on selected blocks of keys. See docs/reference/sparse.md."""

from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from torch import Tensor

from foveal.ops import sparse
from foveal.ops._operator import autocast

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Options(TypedDict, total=False):
    block_size: int
    starts: Tensor | None
    ends: Tensor | None
    softmax_scale: float | None
    learnable_sink: Tensor | None
    deterministic: bool
    context: Any


# fmt: off
@overload
def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *, return_lse: Literal[False] = ...,
    **options: "Unpack[_Options]",
) -> Tensor: ...
@overload
def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *, return_lse: Literal[True],
    **options: "Unpack[_Options]",
) -> tuple[Tensor, Tensor]: ...
@overload
def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *, return_lse: bool, **options: "Unpack[_Options]",
) -> Any: ...
# fmt: on
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    *,
    block_size: int = 1,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    softmax_scale: float | None = None,
    learnable_sink: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    context: Any = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Grouped-query attention in which each query sees only the blocks of keys that it selects.

    Args:
        q: [T, H, D].
        k: [S, Hk, D], where Hk divides H.
        v: [S, Hk, Dv].
        indices: int32 [T, K], or [T, Hk, K] with a selection for each key head, in any order. Index i selects
            `block_size` keys from `starts[t] + i * block_size`, cut at `ends[t]`. A negative index is unused,
            and a repeated one counts once.
        block_size: The keys in a block, from 1 to 128.
        starts, ends: int32 [T], clamped to [0, S]; query t sees no key outside `starts[t] <= s < ends[t]`.
            The default is causal, with the last query aligned to the last key.
        softmax_scale: The factor on q·k; by default 1/√D.
        learnable_sink: [H], a logit that joins each softmax and has no value.
        deterministic: Gives the same bits from every run of the backward.
        return_lse: Also returns each softmax's log-sum-exp, which is differentiable.
        context: A `ContextPlan`, whose ranks call this together. All tensors then have this rank's tokens,
            and `starts` and `ends` count those of all ranks. Their default is the plan's causal documents,
            whose keys alone a rank then receives. If either is given, it receives all keys.

    Returns:
        out [T, H, Dv] alone, or a tuple of it and lse, float32 [T, H].

    Example:
        ```python
        import torch, foveal

        q, k, v = torch.randn(100, 8, 64), torch.randn(100, 2, 64), torch.randn(100, 2, 64)
        own_block = torch.arange(100, dtype=torch.int32) // 16
        indices = torch.stack([torch.zeros_like(own_block), own_block], 1)
        out = foveal.sparse_attention(q, k, v, indices, block_size=16)
        assert out.shape == (100, 8, 64)
        ```
    """
    if context is not None and not hasattr(context, "attend_to_blocks"):
        raise TypeError(f"context must be a foveal.ContextPlan or None, got {type(context).__name__}")
    attend = sparse.forward if context is None else context.attend_to_blocks
    options = learnable_sink, block_size, softmax_scale, deterministic
    out, lse = attend(*autocast(q, k, v), indices, starts, ends, *options)
    return (out, lse) if return_lse else out
