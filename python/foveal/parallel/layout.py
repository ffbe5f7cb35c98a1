"""How the tensors of one call of a layer lie on the ranks that divide its heads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveal.parallel.ranks import Ranks


class Layout:
    """In this one, the weights are plain tensors, and each of those ranks has all the hidden states.

    `foveal.parallel.mesh` has those of `parallelize`. In every layout, the steps between the projections of
    the hidden states and the output projection see all tokens.
    """

    divides_tokens = False

    def whole_shape(self, hidden: Tensor) -> torch.Size:
        """[B, S] or [T], of these ranks together."""
        return hidden.shape[:-1]

    def own(self, values: Tensor) -> Tensor:
        """Of values [T] for all tokens, those of this rank's hidden states."""
        return values

    def join(self, own: Tensor) -> Tensor:
        """The rows [T,W] of all tokens, given those of this rank's hidden states."""
        return own

    def sum(self, tp: Ranks, part: Tensor) -> Tensor:
        """The rows of this rank's hidden states, in the sum of each rank's `part` [T,W] of the output."""
        return tp.sum(part)

    def weight(self, parameter: Any) -> Any:
        """What the kernels read of a parameter, which may be None."""
        return parameter

    def results(self, out: Tensor, loss: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's, in the form in which the caller gave the hidden states."""
        return out, loss


class Slices(Layout):
    """Each rank has a contiguous slice of every row of the hidden states and of the output."""

    divides_tokens = True

    def __init__(self, ranks: Ranks, rows: int, sizes: Sequence[int]) -> None:
        self.ranks, self.rows, self.sizes = ranks, rows, sizes

    def whole_shape(self, hidden: Tensor) -> torch.Size:
        return torch.Size((*hidden.shape[:-2], sum(self.sizes)))

    def own(self, values: Tensor) -> Tensor:
        rank, by_row = self.ranks.rank, values.view(self.rows, sum(self.sizes))
        return by_row.narrow(1, sum(self.sizes[:rank]), self.sizes[rank]).flatten()

    def join(self, own: Tensor) -> Tensor:
        by_row = own.reshape(self.rows, self.sizes[self.ranks.rank], own.shape[1])
        return self.ranks.join(by_row, self.sizes).flatten(0, 1)

    def sum(self, tp: Ranks, part: Tensor) -> Tensor:
        by_row = part.view(self.rows, sum(self.sizes), part.shape[1])
        return tp.sum_slice(by_row, self.sizes).flatten(0, 1)
