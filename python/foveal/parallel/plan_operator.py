"""What the operators of a `ContextPlan` share: how they find its schedule, and how they stay in step."""

import itertools
import secrets
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from foveal.parallel.stages import Schedule
from foveal.torch_internals import disable_compile

_Planned = TypeVar("_Planned")

_SCHEDULES: dict[int, Schedule] = {}
_NEXT_NUMBER = itertools.count(secrets.randbits(62))  # A handle from another process then names nothing.


def handle_of(schedule: Schedule) -> Tensor:
    """A tensor that names the schedule to the operators, and keeps it alive. A new one recompiles nothing."""
    number = next(_NEXT_NUMBER)
    handle, _SCHEDULES[number] = torch.tensor([number], device="cpu"), schedule
    weakref.finalize(handle.untyped_storage(), _SCHEDULES.pop, number)
    return handle


def schedule_of(handle: Tensor) -> Schedule:
    schedule = _SCHEDULES.get(handle.tolist()[0])
    if schedule is None:
        raise RuntimeError("the ContextPlan of this call no longer exists; keep it until the backward")
    return schedule


def planned_once(schedule: Schedule, kind: Callable[..., _Planned], *arguments: Any) -> _Planned:
    """`kind(schedule, *arguments)`, which the schedule keeps for later calls."""
    key = kind, *arguments
    if key not in schedule.halos:
        schedule.halos[key] = kind(schedule, *arguments)
    return schedule.halos[key]


def collective(name: str, schema: str, run: Callable, allocate: Callable) -> Any:
    """Defines an operator that all ranks call together, through `call_on_all_ranks`."""
    definition = torch.library.custom_op(f"foveal::{name}", run, mutates_args=(), schema=schema)
    definition.register_fake(allocate)
    return definition


def call_on_all_ranks(schedule: Schedule, operator: Any, *arguments: Any) -> Any:
    """On a rank without tokens no value depends on the operator, and Inductor would drop it as dead code.

    So if there is such a rank, all call it outside their graphs. Declaring an effect would keep it too, but
    not under activation checkpointing: the other ranks could not compile it, and that one would not
    repeat it.
    """
    if schedule.has_empty_rank and torch.compiler.is_compiling():
        return _outside_the_graph_since_a_rank_has_no_tokens(operator, *arguments)
    return operator(*arguments)


@disable_compile
def _outside_the_graph_since_a_rank_has_no_tokens(operator: Any, *arguments: Any) -> Any:
    """The error of `fullgraph=True` shows this name."""
    return operator(*arguments)
