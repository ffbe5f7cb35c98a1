"""Options that arrive as tensors or NumPy values, which FlashAttention's operators take for plain numbers."""

from numbers import Integral, Real
from typing import Any

import numpy
import torch
from torch import Tensor

SHARPNESS = 2.0**24
"""With the scores times this, the LSE over this is a row's largest score, plus at most log(keys) / 2^24."""

_ARRAYS = (Tensor, numpy.ndarray, numpy.generic)


def number(name: str, value: Any) -> Any:
    """The value of a tensor or an array of one element. Anything else is left for the operation to check."""
    if not isinstance(value, _ARRAYS):
        return value
    if any(size != 1 for size in value.shape):
        raise TypeError(f"{name} must be one number, got an array of shape {list(value.shape)}")
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            f"{name} requires a gradient, but is read as a constant and would get none; detach it, or "
            "multiply q by a scale that is to be learnt"
        )
    return value.item()


def flag(name: str, value: Any) -> Any:
    value = number(name, value)
    return bool(value) if value is None or isinstance(value, Real) else value


def window_sides(window_size: Any) -> tuple[Any, Any]:
    """The two integers or Nones in a tuple, a list, a tensor or an array."""
    if window_size is None:
        return None, None
    if isinstance(window_size, _ARRAYS):
        window_size = window_size.tolist()
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    left, right = (number("each side of window_size", side) for side in window_size)
    if not all(side is None or isinstance(side, (int, Integral, torch.SymInt)) for side in (left, right)):
        raise TypeError(f"window_size must hold integers or None, got {window_size!r}")
    return left, right


def without_negative_sides(sides: tuple[Any, Any]) -> tuple[Any, Any]:
    """Reads each negative side as no limit."""
    left, right = (None if side is None or side < 0 else side for side in sides)
    return left, right


def splits(num_splits: Any) -> int:
    """FlashAttention's `num_splits`, where anything below 1 leaves the choice to the library."""
    if not isinstance(num_splits, (int, Integral, torch.SymInt)):
        raise TypeError(f"num_splits must be an integer, got {torch.typename(num_splits)}")
    return min(max(int(num_splits), 0), 2**20)
