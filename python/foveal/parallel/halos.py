"""Brings a rank of a causal `ContextPlan` the rows of the tokens just before its own, or all that it sees.

Tokens are counted through all rows of the batch, end to end. A *block* is `stride` tokens of a document, and
belongs to the rank that has the last of them. A rank's *halo* has the `reach` tokens up to the end of each of
its blocks, as far as they lie in that document, in ascending order. Its own tokens are among them.

An exchange is two operators: one starts it, and one waits. Each is the other's backward, so the gradients
travel during the backward of whatever ran between the two. Between them passes a *ticket*, a tensor of one
element whose storage keeps the rows alive. So either may be saved or recomputed without the other.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from foveal.parallel.agreement import agree
from foveal.parallel.context_plan import ContextPlan
from foveal.parallel.halo_layout import BLOCKS, HALO, TOKENS, HaloLayout
from foveal.parallel.plan_operator import call_on_all_ranks, collective, planned_once, schedule_of
from foveal.parallel.routes import Route, Shipment

_SHIPMENTS: WeakKeyDictionary[Any, tuple[Route, Shipment]] = WeakKeyDictionary()  # by the tickets' storages


class Halo:
    """A table whose size follows from the plan's shapes alone, so that it compiles. It ends in zeros.

    Its methods start an exchange, and return the function that waits for the result.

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

    def fetch(self, own: Tensor) -> Callable[[], Tensor]:
        """The table [size, W], given the rows [T, W] of this rank's tokens."""
        return _exchange(own, self.plan, HALO, *self._shape, self.size)

    def share_blocks(self, blocks: Tensor, selecting: int = 0) -> Callable[[], Tensor]:
        """Given a row for each block of the table, those of all ranks' blocks that this rank's tokens see.

        Block i of a document that starts at token s gets the row s // stride + i. The others are zeros.
        With an indexer's keys, `selecting` stands for its settings, on which the ranks must agree.
        """
        rows, _, stride = self._shape
        size = rows * self.plan.length // stride
        return _exchange(blocks, self.plan, BLOCKS, *self._shape, size, selecting=selecting)


def share_tokens(plan: ContextPlan, rows: int, own: Tensor, selecting: int = 0) -> Callable[[], Tensor]:
    """`Halo.share_blocks` for blocks of one token, given the rows [T, W] of this rank's."""
    return _exchange(own, plan, TOKENS, rows, 1, 1, rows * plan.length, selecting=selecting)


class _Exchange(NamedTuple):
    """What the operators take after their tensor."""

    plan: Tensor
    kind: str
    rows: int
    reach: int
    stride: int
    size: int  # of the table
    own_size: int
    width: int
    budget: int | None
    differentiates: bool
    selecting: int


def _exchange(x: Tensor, plan: ContextPlan, *table: Any, selecting: int = 0) -> Callable[[], Tensor]:
    differentiates = x.requires_grad and torch.is_grad_enabled()
    arguments = plan.handle, *table, x.shape[0], x.shape[1], plan.given_budget, differentiates, selecting
    ticket = call_on_all_ranks(plan.schedule, _send, x, *arguments)
    return partial(call_on_all_ranks, plan.schedule, _receive, ticket, *arguments)


def _allocate_tables(like: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    size, tokens = arguments[-2:]
    return tuple(like.new_zeros(count, dtype=torch.int32) for count in (size, size, tokens))


def _fill_tables(like: Tensor, plan: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    results = _allocate_tables(like, *sizes)
    layout = planned_once(schedule_of(plan), HaloLayout, *sizes[:3], like.device)
    for result, table in zip(results, layout.tables, strict=True):
        result[: len(table)] = table
    return results


def _start(call: str, start: Callable[[Route, Tensor], Shipment], x: Tensor, *arguments: Any) -> Tensor:
    exchange = _Exchange(*arguments)
    schedule, kind = schedule_of(exchange.plan), exchange.kind
    facts = {
        "its plan": schedule.identity,
        "the batch size": exchange.rows,
        "the window or the block": (exchange.reach, exchange.stride),
        "dtype and device": (x.dtype, x.device.type),
        "whether it requires a gradient": exchange.differentiates,
        "index_topk or indexer_mode": str(exchange.selecting).encode(),
    }
    agree(schedule.checked_ranks, f"{call} {kind}, {exchange.width} channels wide", facts)
    layout = planned_once(schedule, HaloLayout, exchange.rows, exchange.reach, exchange.stride, x.device)
    if exchange.budget is not None and (needed := layout.most_remote(kind)) > exchange.budget:
        raise ValueError(
            f"max_remote_keys is {exchange.budget}, but this layer must hold {kind} of other ranks all at "
            f"once, which takes {needed} keys of {x.element_size() * exchange.width} bytes on the fullest "
            "rank; build the plan with at least that many, or without max_remote_keys"
        )
    ticket, route = _ticket(x), layout.route(kind)
    _SHIPMENTS[ticket.untyped_storage()] = route, start(route, x)
    return ticket


def _redeem(ticket: Tensor) -> tuple[Route, Shipment]:
    if ticket.untyped_storage() not in _SHIPMENTS:
        raise RuntimeError(
            "a tensor that stands for a transfer of keys was copied before the transfer was awaited; do not "
            "offload or copy the results of foveal::send_rows and foveal::return_rows"
        )
    return _SHIPMENTS[ticket.untyped_storage()]


def _run_receive(ticket: Tensor, *arguments: Any) -> Tensor:
    route, fetched = _redeem(ticket)
    return route.table(fetched, _Exchange(*arguments).size)


def _run_sum(ticket: Tensor, *arguments: Any) -> Tensor:
    route, returned = _redeem(ticket)
    total = torch.zeros_like(_own_rows(ticket, *arguments), dtype=torch.float32)
    route.add_returned(returned, total)
    return total.to(ticket.dtype)


def _ticket(x: Tensor, *_: Any) -> Tensor:
    return x.new_zeros(1)


def _table(ticket: Tensor, *arguments: Any) -> Tensor:
    exchange = _Exchange(*arguments)
    return ticket.new_empty(exchange.size, exchange.width)


def _own_rows(ticket: Tensor, *arguments: Any) -> Tensor:
    exchange = _Exchange(*arguments)
    return ticket.new_empty(exchange.own_size, exchange.width)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.arguments = inputs[1:]


def _gradients(operator: Any, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return operator(grad, *ctx.arguments), *[None] * len(ctx.arguments)


_SHAPE = "SymInt rows, SymInt reach, SymInt stride, SymInt size"
_tables = collective(
    "halo_tables",
    f"(Tensor like, Tensor plan, {_SHAPE}, SymInt tokens) -> (Tensor, Tensor, Tensor)",
    _fill_tables,
    _allocate_tables,
)
_SCHEMA = (
    f"(Tensor x, Tensor plan, str kind, {_SHAPE}, SymInt own_size, SymInt width, SymInt? budget, "
    "bool differentiates, SymInt selecting) -> Tensor"
)
_send = collective("send_rows", _SCHEMA, partial(_start, "the exchange of", Route.fetch), _ticket)
_receive = collective("receive_rows", _SCHEMA, _run_receive, _table)
_return = collective("return_rows", _SCHEMA, partial(_start, "the backward of", Route.give_back), _ticket)
_sum = collective("sum_returned_rows", _SCHEMA, _run_sum, _own_rows)
_receive.register_autograd(partial(_gradients, _return), setup_context=_save)
_send.register_autograd(partial(_gradients, _sum), setup_context=_save)
