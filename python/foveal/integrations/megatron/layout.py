"""Megatron's tensors are [S, B, ...], and its selections [B, S, K]. The operations take rows of tokens."""

from typing import Any

import torch
from torch import Tensor


def rows_of(selection: Tensor) -> Tensor:
    """The selection [S·B, K] of the tokens as they lie, which saves transposing them. -1 stays negative."""
    batch = len(selection)
    if batch > 1:
        selection = (
            selection * batch + torch.arange(batch, dtype=torch.int32, device=selection.device)[:, None, None]
        )
    return selection.int().transpose(0, 1).flatten(0, 1)


def by_entry(*tensors: Tensor) -> Any:
    return zip(*(tensor.unbind(1) for tensor in tensors), strict=True)
