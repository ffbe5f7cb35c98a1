"""Divides the keys that a rank sees into stages, and moves a stage's keys and their gradients."""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.ops.mask import TILE_KEYS
from foveal.parallel.ranks import ALONE, Ranks
from foveal.parallel.routes import Shipment
from foveal.parallel.visibility import Visibility
from foveal.variants.mask import Mask

_MOST_RUNS = 4  # of consecutive rows for each rank, up to which a stage adds gradients by slices
_LEAST_ROWS = 65536  # of queries times heads in a stage, which give each SM about four work items


class Heads(NamedTuple):
    """Some of the `total` equal groups into which a call divides its key heads, with their query heads."""

    groups: range = range(1)
    total: int = 1

    def of(self, x: Tensor, axis: int) -> Tensor:
        """Their part of a tensor, unless all heads share it."""
        if len(self.groups) == self.total or x.shape[axis] == 1:
            return x
        size = x.shape[axis] // self.total
        return x.narrow(axis, self.groups.start * size, len(self.groups) * size)


class Run(NamedTuple):
    """Consecutive rows that go to each of some consecutive receivers."""

    first: int
    rows: int
    receivers: int


class Stage(NamedTuple):
    """The keys and heads of one attention call. For a rank's own keys, `ranks` is that rank alone."""

    number: int
    ranks: Ranks
    keys: Tensor  # their positions, in the order of their ranks
    received: list[int]  # how many come from each rank
    rows: Tensor  # which of this rank's real tokens it sends, in the order of their receivers
    sent: list[int]  # how many go to each rank
    heads: Heads = Heads()
    has_sink: bool = False  # One stage of each head has, and its forward runs even without keys.
    mask: Mask | None = None
    runs: list[Run] | None = None  # `rows` again, if that takes few runs

    def fetch(self, k: Tensor, v: Tensor) -> "Transfer":
        """Starts to bring in the stage's keys and values, given this rank's own."""
        own = [self.heads.of(x, 2).transpose(0, 1) for x in (k, v)]
        if self.ranks.size > 1 or len(self.rows) < k.shape[1]:
            # PyTorch picks contiguous rows several times as fast, and most rows are picked many times.
            own = [x.contiguous().index_select(0, self.rows) for x in own]
        return Transfer(self.ranks, own, self.sent, self.received)

    def give_back(self, dk: Tensor, dv: Tensor) -> "Transfer":
        """Starts to return the gradients of the stage's keys and values to their ranks."""
        return Transfer(self.ranks, [x.transpose(0, 1) for x in (dk, dv)], self.received, self.sent)

    def add_returned(self, returning: "Transfer", dk: Tensor, dv: Tensor) -> None:
        """No addition has a row twice, so the sums have a fixed order."""
        for whole, grads in zip((dk, dv), returning.wait(), strict=True):
            total = self.heads.of(whole, 2)
            if self.runs is not None:  # A slice is converted and added without atomics.
                parts = grads.split([run.receivers * run.rows for run in self.runs], 1)
                for (first, count, receivers), part in zip(self.runs, parts, strict=True):
                    if receivers > 1:
                        part = part.unflatten(1, (receivers, count)).sum(1, dtype=total.dtype)
                    total.narrow(1, first, count).add_(part)
                continue
            parts = grads.split(self.sent, 1)
            for rows, part in zip(self.rows.split(self.sent), parts, strict=True):
                if len(rows):
                    total.index_add_(1, rows, part.to(total.dtype))


class Transfer:
    """Tensors [tokens, B, heads, width] on their way, by an asynchronous all-to-all each."""

    def __init__(self, ranks: Ranks, tensors: list[Tensor], sent: list[int], received: list[int]) -> None:
        self._shipments = [Shipment(ranks, x, sent, received) for x in tensors]

    def wait(self) -> list[Tensor]:
        """They come as [B, tokens, heads, width], and the transfer lets go of them."""
        shipments, self._shipments = self._shipments, []
        return [each.wait().transpose(0, 1) for each in shipments]


class Schedule:
    """What one rank attends to, and sends, in which order.

    The first and the last stage have the rank's own keys, so that there is work to hide the first transfer
    behind, and in the backward the last. The stages between have the remote keys of one group of heads each,
    since results of different heads need no merging. Keys that are still too many are dealt to several stages
    a few tiles at a time, which gives a rank similar work in each of them, and uses all links in each.
    """

    def __init__(self, ranks: Ranks, visibility: Visibility, owners: np.ndarray, stage_keys: int) -> None:
        self.ranks, self.visibility, self.checks = ranks, visibility, True
        self.owners, self.least_rows = owners, _LEAST_ROWS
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
        self._stages: dict[tuple[torch.device, int], list[Stage]] = {}
        self.identity = b""  # the same for the plans of all ranks

    def divide(self) -> None:
        """All ranks call it together, to learn how many keys each needs from each."""
        ranks = self.ranks
        self._wanted = self._remote_keys(ranks.rank)
        if ranks.number:
            needs = ranks.exchange(self._counts(self._wanted))
        else:  # One of PyTorch's fake groups has no other rank to ask.
            needs = [self._counts(self._remote_keys(rank)) for rank in range(ranks.size)]
        self._needs = np.array(needs)  # [receiver, sender]
        self._most_keys = int(max(self._needs.sum(0).max(), self._needs.sum(1).max()))

    def head_groups(self, q: Tensor, k: Tensor) -> int:
        """As many as divide the key heads and still fill a GPU. All ranks find the same."""
        most = q.shape[0] * self.longest * q.shape[2] // self.least_rows if self._most_keys else 1
        return max((n for n in range(1, min(most, k.shape[2]) + 1) if k.shape[2] % n == 0), default=1)

    def stages(self, device: torch.device, head_groups: int = 1) -> list[Stage]:
        """The first call with these arguments plans the stages' masks on the device."""
        if (device, head_groups) not in self._stages:
            self._stages[device, head_groups] = self._plan_stages(device, head_groups)
        return self._stages[device, head_groups]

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

    def _plan_stages(self, device: torch.device, groups: int) -> list[Stage]:
        rows = np.arange(len(self._queries))
        if self._most_keys == 0:
            return [self._own_stage(rows, device)._replace(has_sink=True)]
        if groups == 1:
            in_last = rows // max(self._block, TILE_KEYS) % 2 == 1
            first = self._own_stage(rows[~in_last], device)._replace(has_sink=True)
            last = self._own_stage(rows[in_last], device)
        else:
            own = self._own_stage(rows, device)._replace(has_sink=True)
            halves = range(groups // 2), range(groups // 2, groups)
            first, last = (own._replace(heads=Heads(half, groups)) for half in halves)
        parts = self._remote_stages(-(-self._most_keys // (self._stage_keys * groups)), device)
        heads = [Heads(range(group, group + 1), groups) for group in range(groups)]
        between = [part._replace(heads=each) for each in heads for part in parts]
        return [stage._replace(number=number) for number, stage in enumerate([first, *between, last])]

    def _own_stage(self, rows: np.ndarray, device: torch.device) -> Stage:
        return self._stage(ALONE, self._queries[rows], [len(rows)], [rows], device)

    def _remote_stages(self, count: int, device: torch.device) -> list[Stage]:
        rank = self.ranks.rank

        def stages_of(receiver: int, first: int, keys: int) -> np.ndarray:
            """For so many keys, from the `first` of those that `receiver` needs."""
            return (np.arange(first, first + keys) // self._block + receiver) % count

        rows, row_stages = [], []
        for receiver, (theirs, needs) in enumerate(zip(self.positions, self._needs, strict=True)):
            rows.append(
                np.flatnonzero(self.visibility.keys_seen(theirs, self._queries) if needs[rank] else [])
            )
            row_stages.append(stages_of(receiver, needs[:rank].sum(), len(rows[-1])))
        key_stages, stages = stages_of(rank, 0, len(self._wanted)), []
        for stage in range(count):
            keys = self._wanted[key_stages == stage]
            sent = [each[numbers == stage] for each, numbers in zip(rows, row_stages, strict=True)]
            stages.append(self._stage(self.ranks, keys, self._counts(keys), sent, device))
        return stages

    def _stage(
        self,
        ranks: Ranks,
        keys: np.ndarray,
        received: list[int],
        sent: list[np.ndarray],
        device: torch.device,
    ) -> Stage:
        """`sent` has the rows for each receiver."""
        rows, counts = np.concatenate(sent), [len(each) for each in sent]
        incoming = torch.from_numpy(keys).to(device), received
        outgoing = torch.from_numpy(rows).to(device), counts
        mask = self.visibility.between(self._queries, keys, device)
        return Stage(0, ranks, *incoming, *outgoing, mask=mask, runs=_runs(rows, counts))


def _runs(rows: np.ndarray, sent: list[int]) -> list[Run] | None:
    begins = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
    if not 0 < len(begins) <= _MOST_RUNS * np.count_nonzero(sent):
        return None
    spans = zip(rows[begins].tolist(), np.diff(begins, append=len(rows)).tolist(), strict=True)
    return [Run(*span, len(list(repeats))) for span, repeats in groupby(spans)]
