"""Brings a rank of a causal `ContextPlan` the rows of the tokens just before its own, or those of blocks.

Tokens are counted through all rows of the batch, end to end. A *block* is `stride` tokens of a document, and
belongs to the rank that has the last of them. A rank's *halo* has the `reach` tokens up to the end of each of
its blocks, as far as they lie in that document, in ascending order. Its own tokens are among them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.parallel.agreement import agree
from foveal.parallel.context_plan import ContextPlan
from foveal.parallel.plan_operator import call_on_all_ranks, collective, schedule_of
from foveal.parallel.stages import Schedule, Transfer


class Halo:
    """A table whose size follows from the plan's shapes alone, so that it compiles. It ends in zeros.

    Attributes:
        starts, ends: int32, the causal range of each of the table's rows. A gap begins a new sequence, so the
            blocks of the table are those of the documents.
        own_ends: int32, one more than the row of each of this rank's tokens, or 0 if it ends no block.
    """

    def __init__(self, plan: ContextPlan, rows: int, reach: int, stride: int, like: Tensor) -> None:
        own = plan.positions.shape[0]
        most = rows * min(plan.length, own + plan.schedule.most_runs * (reach - 1))
        self.plan, self.size = plan, (most // stride + 1) * stride
        self._shape = rows, reach, stride
        self.starts, self.ends, self.own_ends = _tables(
            like, plan.handle, *self._shape, self.size, rows * own
        )

    def fetch(self, own: Tensor) -> Tensor:
        """The table [size, W], given the rows [T, W] of this rank's tokens."""
        return self._move(own, False, self.size)

    def share_blocks(self, blocks: Tensor) -> Tensor:
        """Given a row for each block of the table, those of all ranks' blocks that this rank's tokens see.

        Block i of a document that starts at token s gets the row s // stride + i. The others are zeros.
        """
        rows, _, stride = self._shape
        return self._move(blocks, True, rows * self.plan.length // stride)

    def _move(self, x: Tensor, of_blocks: bool, size: int) -> Tensor:
        differentiates = x.requires_grad and torch.is_grad_enabled()
        arguments = x, self.plan.handle, *self._shape, of_blocks, size, differentiates
        return call_on_all_ranks(self.plan.schedule, _send, *arguments)


class _Route(NamedTuple):
    rows: Tensor  # of this rank's input, in the order of their receivers
    sent: list[int]  # how many go to each rank
    places: Tensor  # in its result, in the order of their senders
    received: list[int]


class _Layout:
    """What the host works out for a halo, in time proportional to the tokens of all ranks."""

    def __init__(self, schedule: Schedule, rows: int, reach: int, stride: int, device: torch.device) -> None:
        visibility, self.ranks, self.stride, self.device = schedule.visibility, schedule.ranks, stride, device
        row_starts = np.arange(rows)[:, None] * visibility.length
        self.starts = (visibility.starts + row_starts).ravel()
        self.owners = np.tile(schedule.owners, rows)
        self.tokens = [(positions + row_starts).ravel() for positions in schedule.positions]
        self.seen = np.tile(visibility.ends - visibility.starts, rows)  # It is 0 on padding.
        self.ends_block = (self.seen > 0) & (self.seen % stride == 0)

        lasts = [tokens[self.ends_block[tokens]] for tokens in self.tokens]
        own = self.tokens[self.ranks.rank]
        self.halo = np.flatnonzero(self._reaches(lasts[self.ranks.rank], reach, np.arange(len(self.seen))))
        sent = [np.flatnonzero(self._reaches(theirs, reach, own)) for theirs in lasts]
        self.of_tokens = self._route(sent, self.halo, np.arange(len(self.halo)))
        self._of_blocks: _Route | None = None

        places = np.arange(len(self.halo))
        begins = (np.diff(self.halo, prepend=-2) > 1) | (self.seen[self.halo] == 1)
        own_ends = np.where(self.ends_block[own], np.searchsorted(self.halo, own) + 1, 0)
        tables = np.maximum.accumulate(places * begins), places + 1, own_ends
        self.tables = [torch.from_numpy(table.astype(np.int32)).to(device) for table in tables]

    def route(self, of_blocks: bool) -> _Route:
        if not of_blocks:
            return self.of_tokens
        if self._of_blocks is None:
            own, everything = self.tokens[self.ranks.rank], len(self.seen)
            lasts, own_lasts = np.flatnonzero(self.ends_block), own[self.ends_block[own]]
            rows = np.searchsorted(self.halo, own_lasts) // self.stride
            real = [tokens[self.seen[tokens] > 0] for tokens in self.tokens]
            sent = [rows[self._reaches(theirs, everything, own_lasts)] for theirs in real]
            wanted = lasts[self._reaches(real[self.ranks.rank], everything, lasts)]
            places = self.starts[wanted] // self.stride + self.seen[wanted] // self.stride - 1
            self._of_blocks = self._route(sent, wanted, places)
        return self._of_blocks

    def _reaches(self, queries: np.ndarray, reach: int, keys: np.ndarray) -> np.ndarray:
        """For each key, whether it is among the `reach` tokens of a document up to one of `queries`."""
        firsts = np.maximum(self.starts[queries], queries + 1 - reach)
        return np.append(firsts, len(self.seen))[np.searchsorted(queries, keys)] <= keys

    def _route(self, sent: list[np.ndarray], wanted: np.ndarray, places: np.ndarray) -> _Route:
        senders = self.owners[wanted]
        return _Route(
            torch.from_numpy(np.concatenate(sent)).to(self.device),
            [len(rows) for rows in sent],
            torch.from_numpy(places[np.argsort(senders, kind="stable")]).to(self.device),
            np.bincount(senders, minlength=self.ranks.size).tolist(),
        )


def _layout(schedule: Schedule, *key: Any) -> _Layout:
    if key not in schedule.halos:
        with torch.inference_mode(False):
            schedule.halos[key] = _Layout(schedule, *key)
    return schedule.halos[key]


def _allocate_tables(like: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    size, tokens = arguments[-2:]
    return tuple(like.new_zeros(count, dtype=torch.int32) for count in (size, size, tokens))


def _fill_tables(like: Tensor, plan: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    results = _allocate_tables(like, *sizes)
    for result, table in zip(
        results, _layout(schedule_of(plan), *sizes[:3], like.device).tables, strict=True
    ):
        result[: len(table)] = table
    return results


def _begin(call: str, x: Tensor, plan: Tensor, *shape: Any, differentiates: bool) -> tuple[Schedule, _Route]:
    schedule = schedule_of(plan)
    facts = {
        "its plan": schedule.identity,
        "the axes before and after the tokens": (shape[0], x.shape[1]),
        "the window or the block": shape[1:],
        "dtype and device": (x.dtype, x.device.type),
        "whether it requires a gradient": differentiates,
    }
    agree(schedule.checked_ranks, call, facts)
    return schedule, _layout(schedule, *shape[:3], x.device).route(shape[3])


def _run_send(x: Tensor, plan: Tensor, *options: Any) -> Tensor:
    *shape, size, differentiates = options
    schedule, route = _begin("the exchange of a halo", x, plan, *shape, differentiates=differentiates)
    (arrived,) = Transfer(schedule.ranks, [x.index_select(0, route.rows)], route.sent, route.received).wait()
    return x.new_zeros(size, x.shape[1]).index_copy_(0, route.places, arrived.T)


def _run_return(grad: Tensor, plan: Tensor, *options: Any) -> Tensor:
    """One rank's gradients at a time: no row then repeats, so the sums have a fixed order."""
    *shape, size = options
    schedule, route = _begin("the backward of a halo", grad, plan, *shape, differentiates=True)
    leaving = [grad.index_select(0, route.places)]
    (arrived,) = Transfer(schedule.ranks, leaving, route.received, route.sent).wait()
    total = grad.new_zeros(size, grad.shape[1], dtype=torch.float32)
    for rows, part in zip(route.rows.split(route.sent), arrived.T.split(route.sent), strict=True):
        if len(rows):
            total.index_add_(0, rows, part.float())
    return total.to(grad.dtype)


def _allocate(x: Tensor, _: Tensor, *options: Any) -> Tensor:
    return x.new_empty(options[4], x.shape[1])


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.arguments = *inputs[1:6], inputs[0].shape[0]


_HALO = "Tensor x, Tensor plan, SymInt rows, SymInt reach, SymInt stride"
_MOVE = f"{_HALO}, bool of_blocks, SymInt size"
_tables = collective(
    "halo_tables",
    f"({_HALO}, SymInt size, SymInt tokens) -> (Tensor, Tensor, Tensor)",
    _fill_tables,
    _allocate_tables,
)
_send = collective("send_halo", f"({_MOVE}, bool differentiates) -> Tensor", _run_send, _allocate)
_return = collective("return_halo", f"({_MOVE}) -> Tensor", _run_return, _allocate)
_send.register_autograd(lambda ctx, grad: (_return(grad, *ctx.arguments), *[None] * 7), setup_context=_save)
