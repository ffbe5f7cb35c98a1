"""Works out on the host which rows the tables of `foveal.parallel.halos` hold, and who sends them."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from foveal.parallel.routes import Route
from foveal.parallel.stages import Schedule

HALO, BLOCKS, TOKENS = "a halo", "the entries", "the latent rows"
"""The kinds of table. `BLOCKS` is filled from the blocks of a halo, and the others from the ranks' tokens."""


class HaloLayout:
    """Each part takes time in proportion to the tokens of all ranks, and is made on first use."""

    def __init__(self, schedule: Schedule, rows: int, reach: int, stride: int, device: torch.device) -> None:
        visibility, self.ranks, self.device = schedule.visibility, schedule.ranks, device
        self.rows, self.reach, self.stride = rows, reach, stride
        row_starts = np.arange(rows)[:, None] * visibility.length
        self.starts = (visibility.starts + row_starts).ravel()
        self.owners = np.tile(schedule.owners, rows)
        self.tokens = [(positions + row_starts).ravel() for positions in schedule.positions]
        self.own = self.tokens[self.ranks.rank]
        self.seen = np.tile(visibility.ends - visibility.starts, rows)  # It is 0 on padding.
        self.ends_block = (self.seen > 0) & (self.seen % stride == 0)
        self.lasts = [tokens[self.ends_block[tokens]] for tokens in self.tokens]

    def route(self, kind: str) -> Route:
        return self._of_halo if kind == HALO else self._of_blocks if kind == BLOCKS else self._of_tokens

    def most_remote(self, kind: str) -> int:
        """The most room that any rank's table has for others' rows, in each row of the batch."""
        if kind == HALO:
            most = self._most_in_a_halo
        else:
            most = len(self.seen) // self.stride - min(
                map(len, self.lasts if kind == BLOCKS else self.tokens)
            )
        return -(-most // self.rows) if self.rows and self.ranks.size > 1 else 0

    @cached_property
    def tables(self) -> list[Tensor]:
        """The attributes of a `Halo`."""
        halo, places = self._halo, np.arange(len(self._halo))
        begins = (np.diff(halo, prepend=-2) > 1) | (self.seen[halo] == 1)
        own_ends = np.where(self.ends_block[self.own], np.searchsorted(halo, self.own) + 1, 0)
        tables = np.maximum.accumulate(places * begins), places + 1, own_ends
        return [torch.from_numpy(table.astype(np.int32)).to(self.device) for table in tables]

    @cached_property
    def _halo(self) -> np.ndarray:
        everything = np.arange(len(self.seen))
        return np.flatnonzero(self._reaches(self.lasts[self.ranks.rank], self.reach, everything))

    @cached_property
    def _most_in_a_halo(self) -> int:
        return max(
            np.minimum(np.diff(lasts, prepend=-1), self.seen[lasts]).clip(max=self.reach).sum().item()
            - np.count_nonzero(self._reaches(lasts, self.reach, tokens))
            for lasts, tokens in zip(self.lasts, self.tokens, strict=True)
        )

    @cached_property
    def _of_halo(self) -> Route:
        sent = [np.flatnonzero(self._reaches(theirs, self.reach, self.own)) for theirs in self.lasts]
        return Route.of(self.ranks, sent, self.owners[self._halo], np.arange(len(self._halo)), self.device)

    @cached_property
    def _of_blocks(self) -> Route:
        return self._to_all_that_see(np.searchsorted(self._halo, self.lasts[self.ranks.rank]) // self.stride)

    @cached_property
    def _of_tokens(self) -> Route:
        return self._to_all_that_see(np.flatnonzero(self.ends_block[self.own]))

    def _to_all_that_see(self, rows: np.ndarray) -> Route:
        """`rows` has the row of each of this rank's blocks."""
        lasts, everything, rank = np.flatnonzero(self.ends_block), len(self.seen), self.ranks.rank
        real = [tokens[self.seen[tokens] > 0] for tokens in self.tokens]
        sent = [rows[self._reaches(theirs, everything, self.lasts[rank])] for theirs in real]
        wanted = lasts[self._reaches(real[rank], everything, lasts)]
        places = self.starts[wanted] // self.stride + self.seen[wanted] // self.stride - 1
        return Route.of(self.ranks, sent, self.owners[wanted], places, self.device)

    def _reaches(self, queries: np.ndarray, reach: int, keys: np.ndarray) -> np.ndarray:
        """For each key, whether it is among the `reach` tokens of a document up to one of `queries`."""
        firsts = np.maximum(self.starts[queries], queries + 1 - reach)
        return np.append(firsts, len(self.seen))[np.searchsorted(queries, keys)] <= keys
