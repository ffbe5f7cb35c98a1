"""Divides the keys that a rank sees into stages, and moves a stage's keys and their gradients."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from foveal.ops.mask import TILE_KEYS
from foveal.parallel.ranks import ALONE, Ranks
from foveal.parallel.visibility import Visibility
from foveal.variants.mask import Mask

_MOST_RUNS = 4  # of consecutive rows for each rank, up to which a stage adds gradients by slices


class Stage(NamedTuple):
    """The keys of one flash attention call. For a stage of a rank's own keys, `ranks` is that rank alone."""

    number: int
    ranks: Ranks
    keys: Tensor  # their positions, in the order of their ranks
    received: list[int]  # how many come from each rank
    rows: Tensor  # which of this rank's real tokens it sends, in the order of their receivers
    sent: list[int]  # how many go to each rank
    mask: Mask | None = None
    runs: list[tuple[int, int]] | None = None  # `rows` as (first, count), if they are few

    def fetch(self, k: Tensor, v: Tensor) -> "Transfer":
        """Starts to bring in the stage's keys and values, given this rank's own."""
        own = [x.transpose(0, 1).index_select(0, self.rows) for x in (k, v)]
        return Transfer(self.ranks, own, self.sent, self.received)

    def give_back(self, dk: Tensor, dv: Tensor) -> "Transfer":
        """Starts to return the gradients of the stage's keys and values to their ranks."""
        return Transfer(self.ranks, [x.transpose(0, 1) for x in (dk, dv)], self.received, self.sent)

    def add_returned(self, returning: "Transfer", dk: Tensor, dv: Tensor) -> None:
        """One rank's gradients at a time: no row then repeats, so the sums have a fixed order."""
        for total, grads in zip((dk, dv), returning.wait(), strict=True):
            if self.runs is not None:  # A slice is converted and added in one pass, without atomics.
                parts = grads.split([count for _, count in self.runs], 1)
                for (first, count), part in zip(self.runs, parts, strict=True):
                    total.narrow(1, first, count).add_(part)
                continue
            parts = grads.split(self.sent, 1)
            for rows, part in zip(self.rows.split(self.sent), parts, strict=True):
                if len(rows):
                    total.index_add_(1, rows, part.to(total.dtype))


class Transfer:
    """Tensors [tokens, B, heads, width] on their way, by an asynchronous all-to-all each."""

    def __init__(self, ranks: Ranks, tensors: list[Tensor], sent: list[int], received: list[int]) -> None:
        self._arriving = tensors
        self._works: list[Any] = []
        if ranks.size > 1:
            self._arriving = [x.new_empty(sum(received), *x.shape[1:]) for x in tensors]
            for target, source in zip(self._arriving, tensors, strict=True):
                arguments = target, source.contiguous(), received, sent, ranks.group
                self._works.append(distributed.all_to_all_single(*arguments, async_op=True))

    def wait(self) -> list[Tensor]:
        """They come as [B, tokens, heads, width], and the transfer lets go of them."""
        while self._works:
            self._works.pop(0).wait()
        arrived, self._arriving = self._arriving, []
        return [x.transpose(0, 1) for x in arrived]


class Schedule:
    """What one rank attends to, and sends, in which order.

    The first and the last stage have the rank's own keys, so that there is work to hide the first transfer
    behind, and in the backward the last. The remote keys are dealt to the stages between a few tiles at a
    time, which gives a rank similar work in each of them, and uses all links in each.
    """

    def __init__(self, ranks: Ranks, visibility: Visibility, owners: np.ndarray, stage_keys: int) -> None:
        self.ranks, self.visibility, self.checks = ranks, visibility, True
        self.owners = owners
        by_rank = np.argsort(owners, kind="stable")
        self.positions = np.split(by_rank, np.cumsum(np.bincount(owners, minlength=ranks.size))[:-1])
        self.longest = max(map(len, self.positions))
        self.has_empty_rank = ranks.size > 1 and min(map(len, self.positions)) == 0
        # Of consecutive tokens on this rank. It is rounded up, so that few new plans recompile a graph.
        self.most_runs = 1 << int(np.count_nonzero(np.diff(self.positions[ranks.rank]) > 1)).bit_length()
        self.halos: dict[tuple, Any] = {}  # which `foveal.parallel.halos` plans on first use
        self._places: dict[torch.device, Tensor] = {}
        self.real = visibility.real(self.positions[ranks.rank])
        self._queries = self.positions[ranks.rank][self.real]
        tiles = min(stage_keys // (2 * ranks.size), self.longest // (2 * _MOST_RUNS)) // TILE_KEYS
        self._block = min(stage_keys, max(tiles, 1) * TILE_KEYS)
        self._stage_keys = stage_keys // self._block * self._block
        self._stages: dict[torch.device, list[Stage]] = {}
        self._on_host: list[Stage] = []
        self.identity = b""  # the same for the plans of all ranks

    def divide(self) -> None:
        """Makes the stages. All ranks call it together, to learn how many keys each needs from each."""
        ranks, queries = self.ranks, self._queries
        wanted = self._remote_keys(ranks.rank)
        if ranks.number:
            counts = np.array(ranks.exchange(self._counts(wanted)))
        else:  # One of PyTorch's fake groups has no other rank to ask.
            counts = np.array([self._counts(self._remote_keys(rank)) for rank in range(ranks.size)])
        count = -(-int(max(counts.sum(0).max(), counts.sum(1).max())) // self._stage_keys)

        halves = np.arange(len(queries)) // max(self._block, TILE_KEYS) % (2 if count else 1)
        self._on_host = [self._own_stage(0, halves == 0)]
        if count == 0:
            return

        def stages_of(receiver: int, first: int, keys: int) -> np.ndarray:
            """For so many keys, from the `first` of those that `receiver` needs."""
            return (np.arange(first, first + keys) // self._block + receiver) % count

        rows, row_stages = [], []
        for receiver, theirs in enumerate(self.positions):
            needs = counts[receiver, ranks.rank] > 0
            rows.append(np.flatnonzero(self.visibility.keys_seen(theirs, queries) if needs else []))
            row_stages.append(stages_of(receiver, counts[receiver, : ranks.rank].sum(), len(rows[-1])))
        key_stages = stages_of(ranks.rank, 0, len(wanted))
        for stage in range(count):
            keys = wanted[key_stages == stage]
            sent = [each[stages == stage] for each, stages in zip(rows, row_stages, strict=True)]
            incoming = torch.from_numpy(keys), self._counts(keys)
            outgoing = torch.from_numpy(np.concatenate(sent)), [len(each) for each in sent]
            self._on_host.append(Stage(1 + stage, ranks, *incoming, *outgoing))
        self._on_host.append(self._own_stage(1 + count, halves == 1))

    def stages(self, device: torch.device) -> list[Stage]:
        """The first call for a device plans their masks there."""
        if device not in self._stages:
            self._stages[device] = [
                stage._replace(
                    keys=stage.keys.to(device),
                    rows=stage.rows.to(device),
                    runs=_runs(stage.rows.numpy(), stage.sent),
                    mask=self.visibility.between(self._queries, stage.keys.numpy(), device),
                )
                for stage in self._on_host
            ]
        return self._stages[device]

    def places(self, device: torch.device) -> Tensor:
        """Where each token is if the ranks' shares are padded to the longest, and put end to end."""
        if device not in self._places:
            places = np.empty(len(self.owners), np.int64)
            for rank, positions in enumerate(self.positions):
                places[positions] = rank * self.longest + np.arange(len(positions))
            self._places[device] = torch.from_numpy(places).to(device)
        return self._places[device]

    @property
    def checked_ranks(self) -> Ranks:
        """Those with which a call compares its input."""
        return self.ranks if self.checks else ALONE

    def _remote_keys(self, rank: int) -> np.ndarray:
        """The keys of other ranks that `rank` sees, in the order of their ranks."""
        seen = self.visibility.keys_seen(self.positions[rank], np.arange(len(self.owners)))
        keys = np.flatnonzero(seen & (self.owners != rank))
        return keys[np.argsort(self.owners[keys], kind="stable")]

    def _counts(self, keys: np.ndarray) -> list[int]:
        return np.bincount(self.owners[keys], minlength=self.ranks.size).tolist()

    def _own_stage(self, number: int, is_chosen: np.ndarray) -> Stage:
        rows = np.flatnonzero(is_chosen)
        keys = torch.from_numpy(self._queries[rows])
        return Stage(number, ALONE, keys, [len(rows)], torch.from_numpy(rows), [len(rows)])


def _runs(rows: np.ndarray, sent: list[int]) -> list[tuple[int, int]] | None:
    begins = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
    if not 0 < len(begins) <= _MOST_RUNS * np.count_nonzero(sent):
        return None
    return list(zip(rows[begins].tolist(), np.diff(begins, append=len(rows)).tolist(), strict=True))
