"""The operators of `sparse_attention` under a `ContextPlan`, which attend to `BlockStages` in turn.

As in `staged_attention`, a whole call with its communication is one operator.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry, register_flop_formula

from foveal.ops import sparse
from foveal.ops._operator import empty_like, floats
from foveal.parallel.agreement import agree, sharing_refusals
from foveal.parallel.block_stages import BlockStage, BlockStages, Selection, least_budget
from foveal.parallel.plan_operator import collective, planned_once, schedule_of
from foveal.parallel.stage_sums import Merged, Sum, sink_gradient
from foveal.parallel.stages import Schedule


class Call(NamedTuple):
    """The arguments of `sparse.forward` for this rank's tokens, and then the plan's."""

    q: Tensor
    k: Tensor
    v: Tensor
    indices: Tensor
    starts: Tensor
    ends: Tensor
    learnable_sink: Tensor | None
    block_size: int
    softmax_scale: float | None
    deterministic: bool
    plan: Tensor
    length: int
    budget: int
    any_key: bool  # The caller gave the ranges, so they need not be the plan's.
    differentiates: bool


_TENSORS, _PLAIN = Call._fields.index("block_size"), Call._fields.index("plan")
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor indices, Tensor starts, Tensor ends, Tensor? learnable_sink, "
    "int block_size, float? softmax_scale, bool deterministic, Tensor plan, SymInt length, SymInt budget, "
    "bool any_key, bool differentiates"
)


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    schedule = schedule_of(call.plan)
    with sharing_refusals(schedule.checked_ranks):
        sparse.forward.check(*call[:_PLAIN])
    agree(schedule.checked_ranks, "sparse_attention", _facts(call, schedule))

    planned = _planned(call, schedule)
    merged = [Merged() for _ in range(planned.groups)]
    # Nothing is sent back here, so all stages of this rank's own keys can hide the first transfer.
    for stage, inputs in _arriving(call, planned, own_first=True):
        if inputs:
            merged[stage.group].add(*sparse.forward(*inputs))
    out, lse = _allocate(*call)
    for each, *results in zip(merged, *(x.tensor_split(planned.groups, 1) for x in (out, lse)), strict=True):
        each.write(*results)
    return out, lse


def _run_backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any
) -> list[Tensor]:
    """Given the output and the LSE of the whole, each stage's backward is its part of the whole's."""
    call = Call(*arguments)
    schedule = schedule_of(call.plan)
    agree(schedule.checked_ranks, "the backward of sparse_attention", _facts(call, schedule))
    dsink = [] if call.learnable_sink is None else [sink_gradient(call.learnable_sink, out, lse, dout, dlse)]
    call = call._replace(learnable_sink=None)
    planned = _planned(call, schedule)
    dq_sums = [Sum() for _ in range(planned.groups)]
    dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (call.k, call.v))

    def differentiate(stage: BlockStage, inputs: list) -> list[partial]:
        """Returns what adds the gradients that the other ranks give back."""
        grads = stage.heads(call.k[:0]), stage.heads(call.v[:0])
        if inputs:
            results = [None if x is None else stage.heads(x) for x in (out, lse, dout, dlse)]
            found = sparse.backward(*results, *inputs)
            dq_sums[stage.group].add(found[0])
            grads = found[1:3]
        returned = zip(map(stage.route.give_back, grads), map(stage.heads, (dk, dv)), strict=True)
        return [partial(stage.route.add_returned, *each) for each in returned]

    earlier: list[partial] = []
    for stage, inputs in _arriving(call, planned, own_first=False):
        latest = differentiate(stage, inputs)
        while earlier:
            earlier.pop(0)()
        earlier = latest
    for add in earlier:
        add()
    dq = empty_like(call.q)
    for each, result in zip(dq_sums, dq.tensor_split(planned.groups, 1), strict=True):
        each.write(result)
    return [dq, dk.to(dq.dtype), dv.to(dq.dtype), *dsink]


def _planned(call: Call, schedule: Schedule) -> BlockStages:
    if call.budget < least_budget(call.block_size):
        raise ValueError(
            f"max_remote_keys is {call.budget}; expected at least {least_budget(call.block_size)}, for two "
            f"stages of sparse_attention with blocks of {call.block_size}"
        )
    sizes = call.budget // 2, max(call.k.shape[1], 1), call.block_size
    return planned_once(schedule, BlockStages, *sizes, call.any_key, call.q.device)


def _arriving(call: Call, planned: BlockStages, *, own_first: bool) -> Iterator[tuple[BlockStage, list]]:
    """Each stage with the arguments of its call, or with none if it has nothing to attend to.

    They last until the next is asked for. Meanwhile the next remote stage is on its way, so no more than two
    are ever held.
    """
    selection, stages = Selection(planned, call.indices, call.starts, call.ends), planned.stages

    def fetch(stage: BlockStage) -> list:
        return [stage.route.fetch(stage.heads(x)) for x in (call.k, call.v)]

    def is_remote(stage: BlockStage) -> bool:
        return stage.route.ranks.size > 1

    transfers = map(fetch, filter(is_remote, stages))
    coming = next(transfers, [])
    for stage in sorted(stages, key=is_remote) if own_first else stages:
        fetched = coming if is_remote(stage) else fetch(stage)
        inputs: list = [stage.heads(call.q), *(stage.route.table(fetched.pop(0), stage.size) for _ in "kv")]
        if is_remote(stage):
            coming = next(transfers, [])
        sink = (
            stage.heads(call.learnable_sink, 0)
            if stage.has_sink and call.learnable_sink is not None
            else None
        )
        if stage.size or sink is not None:
            inputs += *selection.within(stage), sink, *call[_TENSORS:_PLAIN]
        else:
            inputs.clear()
        yield stage, inputs
        inputs.clear()


def _facts(call: Call, schedule: Schedule) -> dict[str, Any]:
    return {
        "its plan": schedule.identity,
        "[heads, width] of q, k and v": [list(x.shape[1:]) for x in call[:3]],
        "dtype and device": (call.q.dtype, call.q.device.type),
        "block_size and softmax_scale": (call.block_size, call.softmax_scale),
        "whether starts or ends are given": call.any_key,
        "whether a sink is given": call.learnable_sink is not None,
        "whether an input requires a gradient": call.differentiates,
    }


def _allocate(q: Tensor, _: Tensor, v: Tensor, *__: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:-1], v.shape[-1]), floats(q, q.shape[:-1])


def _allocate_gradients(*arguments: Any) -> list[Tensor]:
    call = Call(*arguments[4:])
    return [empty_like(x) for x in (*call[:3], call.learnable_sink) if x is not None]


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:]  # The plan's handle is among them, since a saved one may be copied.
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    found = _backward(out, lse, torch.zeros_like(out) if dout is None else dout, dlse, *tensors, *ctx.options)
    grads = dict(zip(("q", "k", "v", "learnable_sink"), found, strict=False))
    return tuple([grads.get(name) for name in Call._fields])


def _refuse_second_derivative(*_: Any) -> None:
    raise RuntimeError("sparse_attention has no second derivative: foveal does not support double backward")


def _flops(plain: Any, *arguments: Any, out_val: Any = None) -> int:
    """Those of one call of this rank's queries on the keys of all ranks."""
    results, call = arguments[: -len(Call._fields)], Call(*arguments[-len(Call._fields) :])
    keys = torch.empty(call.length, *call.k.shape[1:], device="meta")
    return flop_registry[plain](*results, *call._replace(k=keys)[:_PLAIN], out_val=out_val)


forward = collective(
    "sparse_attention_staged_forward", f"({_INPUTS}) -> (Tensor, Tensor)", _run_forward, _allocate
)
_backward = collective(
    "sparse_attention_staged_backward",
    f"(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {_INPUTS}) -> Tensor[]",
    _run_backward,
    _allocate_gradients,
)
forward.register_autograd(_gradients, setup_context=_save)
_backward.register_autograd(_refuse_second_derivative)
register_flop_formula(torch.ops.foveal.sparse_attention_staged_forward, get_raw=True)(
    partial(_flops, torch.ops.foveal.sparse_attention_forward)
)
register_flop_formula(torch.ops.foveal.sparse_attention_staged_backward, get_raw=True)(
    partial(_flops, torch.ops.foveal.sparse_attention_backward)
)
