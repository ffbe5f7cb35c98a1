"""Moves rows from the ranks that own them into other ranks' tables, and their gradients back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from foveal.parallel.ranks import Ranks


class Shipment:
    """Rows on their way, by an asynchronous all-to-all."""

    def __init__(self, ranks: Ranks, rows: Tensor, sent: list[int], received: list[int]) -> None:
        self._rows = rows
        self._work: Any = None
        if ranks.size > 1:
            self._rows = rows.new_empty(sum(received), *rows.shape[1:])
            arguments = self._rows, rows.contiguous(), received, sent, ranks.group
            self._work = distributed.all_to_all_single(*arguments, async_op=True)

    def wait(self) -> Tensor:
        if self._work is not None:
            self._work.wait()
            self._work = None  # which held the rows that were sent
        return self._rows


class Route(NamedTuple):
    """This rank's part in filling one table on every rank."""

    ranks: Ranks
    rows: Tensor  # of its own, in the order of their receivers
    sent: list[int]  # how many go to each rank
    places: Tensor  # in its table, in the order of their senders
    received: list[int]

    @classmethod
    def of(
        cls, ranks: Ranks, sent: Sequence[np.ndarray], senders: np.ndarray, places: np.ndarray, device: Any
    ) -> "Route":
        """`sent` has this rank's rows for each receiver, and `senders` the rank that fills each place."""
        return cls(
            ranks,
            torch.from_numpy(np.concatenate(sent)).to(device),
            [len(rows) for rows in sent],
            torch.from_numpy(places[np.argsort(senders, kind="stable")]).to(device),
            np.bincount(senders, minlength=ranks.size).tolist(),
        )

    def fetch(self, own: Tensor) -> Shipment:
        own = own.contiguous()  # Most rows are picked many times, and PyTorch picks such rows faster.
        return Shipment(self.ranks, own.index_select(0, self.rows), self.sent, self.received)

    def table(self, fetched: Shipment, size: int) -> Tensor:
        """It has zeros where nothing arrives."""
        rows = fetched.wait()
        return rows.new_zeros(size, *rows.shape[1:]).index_copy_(0, self.places, rows)

    def give_back(self, grad: Tensor) -> Shipment:
        """Starts to return the gradient of a table."""
        return Shipment(self.ranks, grad.index_select(0, self.places), self.received, self.sent)

    def add_returned(self, returned: Shipment, total: Tensor) -> None:
        """One rank's gradients at a time: no row then repeats, so the sums have a fixed order."""
        for rows, part in zip(self.rows.split(self.sent), returned.wait().split(self.sent), strict=True):
            if len(rows):
                total.index_add_(0, rows, part.to(total.dtype))
