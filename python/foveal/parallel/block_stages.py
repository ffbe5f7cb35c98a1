"""Divides the keys of `sparse_attention` under a `ContextPlan` into stages.

The sequence is cut into *pieces* of a whole number of blocks' lengths, and a selected block belongs to the
piece in which it begins. A stage's table has some pieces in ascending order, each followed by room for the
rest of its last block. So a block's keys are consecutive rows, and move by a multiple of the block's size,
which lets a stage be one ordinary call with shifted indices.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.parallel.ranks import ALONE
from foveal.parallel.routes import Route
from foveal.parallel.stages import Schedule

_LEAST_BLOCKS = 8  # in a piece, where the budget allows: the room after it then adds an eighth at most
_ELSEWHERE = -(2**30)  # a shift that makes any index negative


class BlockStage(NamedTuple):
    """The keys and heads of one call. The tensors are int32, with an entry for each piece and the end."""

    route: Route
    size: int  # the rows of its table
    firsts: Tensor  # the rows before a piece's
    lengths: Tensor  # how many of a piece's leading keys have rows
    shifts: Tensor  # by how many blocks a piece has moved, or `_ELSEWHERE` if it is another stage's
    has_sink: bool = False  # One stage of each head has.
    group: int = 0  # which of `groups` equal parts of the key heads it takes, with their query heads
    groups: int = 1

    def heads(self, x: Tensor, axis: int = 1) -> Tensor:
        size = x.shape[axis] // self.groups
        return x.narrow(axis, self.group * size, size)


class Selection:
    """A call's indices and ranges, from which those of each stage follow."""

    def __init__(self, stages: "BlockStages", indices: Tensor, starts: Tensor, ends: Tensor) -> None:
        self.block, self.piece = stages.block, stages.piece
        starts, self.ends = (edge.clamp(0, stages.length) for edge in (starts, ends))
        self.offsets = starts % self.block
        self.starts = starts - self.offsets
        self.by_query = (-1,) + (1,) * (indices.dim() - 1)
        # Blocks now count from key 0. Unused ones lie beyond the last key.
        end = -(-stages.length // self.block)
        self.blocks = (indices.clamp_max(end) + (starts // self.block).view(self.by_query)).clamp_max_(end)
        self.blocks.masked_fill_(indices < 0, end)
        self.pieces = self.blocks // (self.piece // self.block)

    def within(self, stage: BlockStage) -> tuple[Tensor, Tensor, Tensor]:
        """The `indices`, `starts` and `ends` that count the rows of the stage's table."""
        starts, ends = self._rows_before(stage, self.starts), self._rows_before(stage, self.ends)
        blocks, pieces = (x if x.dim() == 2 else stage.heads(x) for x in (self.blocks, self.pieces))
        indices = stage.shifts.index_select(0, pieces.flatten()).view_as(blocks).add_(blocks)
        indices -= (starts // self.block).view(self.by_query)
        return indices, starts + self.offsets, ends

    def _rows_before(self, stage: BlockStage, keys: Tensor) -> Tensor:
        pieces = keys // self.piece
        first, length = (table.index_select(0, pieces) for table in (stage.firsts, stage.lengths))
        return first + torch.minimum(keys % self.piece, length)


class BlockStages:
    """What one rank attends to, and sends, in which order. Each rank works it out alone.

    The first and the last stages have the pieces for which the rank needs no other, so that there is work to
    hide the first transfer behind, and in the backward the last. The stages between have the other pieces
    that it sees. They divide the key heads first, since results of different heads need no merging. Pieces
    that are still too many are dealt to several stages in turn, which spreads the work and uses all links.

    With `any_key`, a block may begin at any key. Otherwise a query's blocks count from the start of its
    document and end at the query, and a rank receives each key that it sees exactly once.
    """

    def __init__(
        self,
        schedule: Schedule,
        stage_keys: int,
        key_heads: int,
        block: int,
        any_key: bool,
        device: torch.device,
    ) -> None:
        ranks, self.length, self.block = schedule.ranks, schedule.visibility.length, block
        self._room = block if block > 1 else 0
        blocks = max(min(stage_keys // (2 * ranks.size), schedule.longest // 8) // block, _LEAST_BLOCKS)
        self.piece = min(blocks, (stage_keys - self._room) // block) * block

        needs = _Needs(schedule, self.piece, block, any_key)
        remote, local = zip(*map(needs.pieces, range(ranks.size)), strict=True)
        sent_keys = np.bincount(schedule.owners, np.sum(remote, 0)[needs.late], ranks.size)
        needed = max(
            -(-int(np.sum(remote, 1).max()) // (stage_keys // (self.piece + self._room))),
            -(-int(sent_keys.max()) // stage_keys),
        )
        self.groups = groups = next(
            n for n in range(min(needed, key_heads) or 1, key_heads + 1) if key_heads % n == 0
        )
        count = -(-needed // groups)
        last = count + 1 if count and groups == 1 else 0  # With several groups, those share out its own keys.

        def stages_of(receiver: int) -> np.ndarray:
            """The stage of each piece, or -1."""
            between = 1 + (np.cumsum(remote[receiver]) + receiver) % max(count, 1)
            outer = (1 + np.cumsum(local[receiver])) % 2 * last
            return np.where(remote[receiver], between, np.where(local[receiver], outer, -1))

        own, stages = schedule.positions[ranks.rank], stages_of(ranks.rank)
        wanted = needs.listed(ranks.rank, np.arange(self.length), stages)
        given = [needs.listed(receiver, own, stages_of(receiver)) for receiver in range(ranks.size)]
        parts = []
        for number in range(max(count, last) + 1):
            keys, is_here = wanted.of_stage(number), np.append(stages == number, False)
            lengths = np.where(is_here, self.piece, np.roll(is_here, 1) * self._room)
            firsts = np.cumsum(lengths) - lengths
            places = firsts[keys // self.piece] + keys % self.piece
            if 0 < number <= count:
                sent = [theirs.of_stage(number) for theirs in given]
                route = Route.of(ranks, sent, schedule.owners[keys], places, device)
            else:
                route = Route.of(ALONE, [given[ranks.rank].of_stage(number)], 0 * keys, places, device)
            shifts = np.where(is_here, (firsts - np.arange(len(firsts)) * self.piece) // block, _ELSEWHERE)
            tables = torch.from_numpy(np.stack([firsts, lengths, shifts]).astype(np.int32)).to(device)
            stage = BlockStage(route, int(lengths.sum()), *tables)
            parts.append(stage._replace(has_sink=number == 0, groups=groups))
        near = [parts[0]._replace(group=group) for group in range(groups)] + parts[count + 1 :]
        far = [part._replace(group=group) for group in range(groups) for part in parts[1 : count + 1]]
        self.stages = near[: len(near) // 2] + far + near[len(near) // 2 :]


def least_budget(block: int) -> int:
    """The `max_remote_keys` of two stages, each with one block and the room after it."""
    return 4 * block if block > 1 else 2


class _Listed(NamedTuple):
    """Places in a list of keys, and the two stages that may need each."""

    places: np.ndarray
    early: np.ndarray
    late: np.ndarray

    def of_stage(self, number: int) -> np.ndarray:
        return self.places[(self.early == number) | (self.late == number)]


class _Needs:
    """Which keys each rank sees. The blocks that hold key s begin in the pieces `early[s]` and `late[s]`."""

    def __init__(self, schedule: Schedule, piece: int, block: int, any_key: bool) -> None:
        visibility, keys = schedule.visibility, np.arange(schedule.visibility.length)
        self.positions = schedule.positions
        self.runs: list[tuple[np.ndarray, np.ndarray]] = []  # of the keys that each rank sees
        if any_key:
            self.early, self.late = np.maximum(keys + 1 - block, 0) // piece, keys // piece
            for tokens in self.positions:
                self.runs.append((np.zeros(1, np.int64), np.array([len(keys) if len(tokens) else 0])))
        else:
            within = np.where(visibility.ends > 0, (keys - visibility.starts) % block, 0)
            self.early = self.late = (keys - within) // piece
            self.positions = [tokens[visibility.real(tokens)] for tokens in self.positions]
            for tokens in self.positions:
                lasts = tokens[np.diff(visibility.starts[tokens], append=-1) != 0]  # in each document
                self.runs.append((visibility.starts[lasts], lasts + 1))
        pieces = np.arange(-(-len(keys) // piece))
        self.spans = np.searchsorted(self.late, pieces), np.searchsorted(self.early, pieces, "right")

    def pieces(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """For each piece, whether `rank` sees keys of others in it, and whether it sees only its own."""
        first, end = self.spans
        seen = self._seen_before(rank, end) - self._seen_before(rank, first)
        own = np.searchsorted(self.positions[rank], end) - np.searchsorted(self.positions[rank], first)
        return seen > own, (seen == own) & (seen > 0)

    def listed(self, rank: int, keys: np.ndarray, stages: np.ndarray) -> _Listed:
        """Those of `keys` that `rank` sees, given the stage in which it takes each piece."""
        starts, ends = self.runs[rank]
        places = np.flatnonzero(
            np.append(starts, len(self.late))[np.searchsorted(ends, keys, "right")] <= keys
        )
        return _Listed(places, stages[self.early[keys[places]]], stages[self.late[keys[places]]])

    def _seen_before(self, rank: int, keys: np.ndarray) -> np.ndarray:
        starts, ends = self.runs[rank]
        run = np.searchsorted(ends, keys, "right")
        within = keys - np.append(starts, len(self.late))[run]
        return np.append(0, np.cumsum(ends - starts))[run] + within.clip(0)
