"""Rounds activations as DeepSeek's models are served. Gradients pass straight through the rounding.

Every scale is a power of two, so the rounded values are exact in the dtype that they came in, and the
kernels need to know nothing of them. Each row is computed alone, in a fixed order: a GEMM would not be
row-invariant. It is one operator, because a compiler may skip an intermediate rounding. On a GPU, one kernel
gives the indexer's operands the same bits as the formulas here (kernels/indexer/rounding.cuh).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal._library import library
from foveal.ops.sharding import from_shard, is_dtensor

E4M3_MAX = 448.0
INDEXER_RECIPES = (None, "fp8", "mxfp4")
_CHUNK_ELEMENTS = 16 << 20  # that exist in float32 at once
_KERNEL_WIDTHS = (8, 16, 32, 64, 128, 256)
_round_rows = library.bind("round_rows", ["rows", "recipe", "rotates", "rounded"])


def _to_e4m3(x: Tensor) -> Tensor:
    return x.to(torch.float8_e4m3fn).float()


def _to_e2m1(x: Tensor) -> Tensor:
    """The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Ties go to the even mantissa."""
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0)).to(x.dtype)
    return (x / step).round() * step


class _Format(NamedTuple):
    nearest: Callable[[Tensor], Tensor]
    largest: float
    block: int  # the channels that share a scale
    least_amax: float


_FORMATS = {
    "fp8": _Format(_to_e4m3, E4M3_MAX, 128, 1e-4),
    "mxfp4": _Format(_to_e2m1, 6.0, 32, 6 * 2.0**-126),
    "fp8 keys": _Format(_to_e4m3, E4M3_MAX, 64, 1e-4),
}


def power_of_two_scale(amax: Tensor, largest: float) -> Tensor:
    """The least normal power of two that brings a positive float32 `amax` down to `largest`, exactly."""
    (mantissa, exponent), (top_mantissa, top_exponent) = torch.frexp(amax), math.frexp(largest)
    biased = exponent + (mantissa > top_mantissa) + (127 - top_exponent)
    return (biased.clamp(1, 254) << 23).view(torch.float32)


def check_recipe(name: str, recipe: Any, width_name: str, width: int) -> None:
    """Refuses an unknown recipe, or an indexer's width that it cannot take. The names are the caller's."""
    if recipe not in INDEXER_RECIPES:
        raise ValueError(f"{name} is {recipe!r}; expected None or 'fp8' or 'mxfp4'")
    if recipe is not None and (width < 1 or int(width) & (int(width) - 1)):
        raise ValueError(
            f"{width_name} is {width}; with {name}={recipe!r} expected a power of two, "
            "for the Hadamard rotation"
        )


def quantize_index(x: Tensor, recipe: str | None, *, rotate: bool = True) -> Tensor:
    """An indexer's queries or keys [..., E], after the Hadamard rotation and the rounding of a recipe.

    Args:
        x: The values after RoPE.
        recipe: "fp8" or "mxfp4". With None, `x` is returned.
        rotate: False for values that have had their Hadamard rotation.

    Example:
        ```python
        import torch, foveal

        index_q, index_k, weights = torch.randn(40, 4, 64), torch.randn(40, 64), torch.randn(40, 4)
        rounded = [foveal.layers.quantize_index(x, "fp8") for x in (index_q, index_k)]
        indices = foveal.indexer_topk(*rounded, weights, 8, quantize="fp8", prequantized=True)
        assert torch.equal(indices, foveal.indexer_topk(index_q, index_k, weights, 8, quantize="fp8"))
        ```
    """
    if recipe is None:
        return x
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.dim() == 0:
        found = f"{x.dtype} of shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"index_q and index_k must be floating-point tensors with channels, got {found}")
    check_recipe("quantize", recipe, "the width of index_q or index_k", x.shape[-1])
    if not is_dtensor(x):
        return _round(x, recipe, rotate)
    from torch.distributed.tensor import Replicate

    spread: Any = x
    places = [
        Replicate() if each.is_partial() or each.is_shard(x.dim() - 1) else each for each in spread.placements
    ]
    rows = spread.redistribute(placements=places).to_local()
    return from_shard(_round(rows, recipe, rotate), spread.device_mesh, places, x.shape)


def quantize_keys(keys: Tensor, rotated: int) -> Tensor:
    """DeepSeek-V4's keys [S,W], with all but the last `rotated` channels in FP8."""
    plain, rest = keys.split([keys.shape[1] - rotated, rotated], 1)
    return torch.cat([_round(plain, "fp8 keys", False), rest], 1)


def _hadamard(rows: Tensor) -> Tensor:
    """Sylvester's orthonormal matrix, which is its own transpose and its own inverse."""
    x, width = rows.float(), rows.shape[1]
    for level in range(width.bit_length() - 1):
        first, second = x.reshape(-1, 2, 1 << level).unbind(1)
        x = torch.stack([first + second, first - second], 1)
    return (x.reshape(rows.shape) * width**-0.5).to(rows.dtype)


def _rounded(rows: Tensor, form: _Format) -> Tensor:
    width, most = rows.shape[1], torch.finfo(rows.dtype).max
    block = min(form.block, width)
    blocks = pad(rows.float(), (0, -width % block)).unflatten(1, (-1, block))
    amax = blocks.abs().amax(2, keepdim=True)
    scale = power_of_two_scale(amax.clamp_min(form.least_amax), form.largest).where(amax.isfinite(), math.nan)
    return (form.nearest(blocks / scale) * scale).flatten(1)[:, :width].clamp(-most, most)


def _has_kernel(x: Tensor, form: str | None) -> bool:
    return x.is_cuda and x.element_size() == 2 and x.shape[-1] in _KERNEL_WIDTHS and form in INDEXER_RECIPES


@torch.library.custom_op("foveal::round_blocks", mutates_args=())
def _round(x: Tensor, form: str | None, rotate: bool) -> Tensor:
    out = x.new_empty(x.shape)
    width = x.shape[-1]
    if _has_kernel(x, form):
        _round_rows(
            x.detach().reshape(-1, width), INDEXER_RECIPES.index(form), rotate, out.view(-1, width), 1
        )
    elif x.numel():
        chunks = (each.reshape(-1, width).split(max(_CHUNK_ELEMENTS // width, 1)) for each in (x, out))
        for rows, result in zip(*chunks, strict=True):
            turned = _hadamard(rows) if rotate else rows
            result.copy_(turned if form is None else _rounded(turned, _FORMATS[form]))
    return out


_round.register_fake(lambda x, *_: x.new_empty(x.shape))
_round.register_autograd(
    lambda ctx, grad: (_round(grad, None, True) if ctx.rotate else grad, None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "rotate", inputs[2]),
)
