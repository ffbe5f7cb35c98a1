"""The operators that attend to the stages of a `Schedule` in turn, while the next stage's keys arrive.

To the compiler and to selective checkpointing, a whole call with its communication is one operator. It is
named as the other attention operators are, since their policies go by the name.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.utils.flop_counter import register_flop_formula

from foveal.ops import flash_attention, variant_attention
from foveal.ops._operator import empty_like, floats
from foveal.ops._pairs import attention_flops, has_values
from foveal.parallel.agreement import agree, sharing_refusals
from foveal.parallel.plan_operator import collective, schedule_of
from foveal.parallel.ranks import ALONE
from foveal.parallel.stage_sums import Merged, Sum, refuse_coarse_rows, sink_gradient
from foveal.parallel.stages import Heads, Schedule, Stage
from foveal.variants.tracing import Traced


class Call(NamedTuple):
    """The queries' axes are those of this rank. The keys' axes of `bias` and the features span all ranks."""

    q: Tensor
    k: Tensor
    v: Tensor
    learnable_sink: Tensor | None
    bias: Tensor | None
    head_floats: Tensor | None
    query_floats: Tensor | None
    key_floats: Tensor | None
    table_floats: Tensor | None
    head_ints: Tensor | None
    query_ints: Tensor | None
    key_ints: Tensor | None
    table_ints: Tensor | None
    dropout_seed: Tensor | None
    plan: Tensor
    length: int
    expression: str
    softmax_scale: float | None
    softcap: float
    dropout_p: float
    deterministic: bool
    return_max_logits: bool
    differentiates: bool


_LEARNED = Call._fields[: Call._fields.index("head_ints")]  # as `variant_attention.backward` has them
_TENSORS = Call._fields[: Call._fields.index("plan")]
_INPUTS = ", ".join([f"Tensor? {name}" for name in _TENSORS]) + (
    ", Tensor plan, SymInt length, str expression, float? softmax_scale, float softcap, float dropout_p, "
    "bool deterministic, bool return_max_logits, bool differentiates"
)

# The axis of this rank's tokens.
_TOKEN_AXES = {"q": 1, "k": 1, "v": 1, "bias": 2, "query_ints": 3, "query_floats": 3}
# The axis of the heads, in the inputs other than k and v.
_HEAD_AXES = {"q": 2, "learnable_sink": 0, "bias": 1} | {
    f"{side}_{kind}": 1 for side in ("head", "query", "key") for kind in ("ints", "floats")
}


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    whole = Call(*arguments)
    schedule = schedule_of(whole.plan)
    with sharing_refusals(schedule.checked_ranks):
        _check(whole, schedule)
        stages = _stages(whole, schedule)
    agree(schedule.checked_ranks, "context_parallel_attention", _facts(whole, schedule))

    call = _of_tokens(whole, schedule.real)
    out, lse, max_logits = _allocate(*whole)
    merged = [Merged() for _ in range(stages[0].heads.total)]
    max_logits.fill_(-math.inf)
    # Nothing is sent back here, so both stages of this rank's own keys can hide the first transfer.
    for stage, keys in _arriving(sorted(stages, key=lambda stage: stage.ranks.size), call):
        if stage.has_sink or len(stage.keys):
            part, part_lse, largest = _attend(call, schedule, stage, *keys)
            for group, heads in _groups(stage.heads):
                merged[group].add(heads.of(part, 2), heads.of(part_lse, 1).mT)
            if largest is not None:
                so_far = stage.heads.of(max_logits, 0)
                torch.maximum(so_far, largest, out=so_far)
    if call.return_max_logits and schedule.ranks.size > 1:
        distributed.all_reduce(max_logits, distributed.ReduceOp.MAX, schedule.ranks.group)
    real_out, real_lse = _fill(out, 1, schedule.real, 0), _fill(lse, 2, schedule.real, -math.inf)
    for group, heads in _groups(Heads(range(len(merged)), len(merged))):
        merged[group].write(heads.of(real_out, 2), heads.of(real_lse, 1).mT)
    return out, lse, max_logits


def _run_backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, wanted: int, *arguments: Any
) -> list[Tensor]:
    """Given the output and the LSE of the whole, each stage's backward is its part of the whole's."""
    whole = Call(*arguments)
    schedule = schedule_of(whole.plan)
    agree(schedule.checked_ranks, "the backward of context_parallel_attention", _facts(whole, schedule))
    real, names = schedule.real, _gradient_names(whole, wanted)
    call = _of_tokens(whole, real)._replace(learnable_sink=None)
    out, lse, dout, dlse = (
        out[:, real],
        lse[..., real],
        dout[:, real],
        None if dlse is None else dlse[..., real],
    )
    summed = [name for name in names if name not in ("q", "learnable_sink")]
    totals: dict[str, Any] = {name: _float_zeros(getattr(whole, name)) for name in summed}
    sums, stages = _of_tokens(whole._replace(**totals), real), _stages(whole, schedule)
    dq = [Sum() for _ in range(stages[0].heads.total)]

    def differentiate(stage: Stage, k: Tensor, v: Tensor) -> Any:
        if len(stage.keys) == 0:
            return stage.give_back(k, v)  # which are empty
        given = [
            x if x is None else stage.heads.of(x, axis)
            for x, axis in zip((out, lse, dout, dlse), (2, 1, 2, 1), strict=True)
        ]
        found = variant_attention.backward.call((*given, *_inputs(call, schedule, stage, k, v), wanted))
        for group, heads in _groups(stage.heads):
            dq[group].add(heads.of(found[0], 2))
        for name, grad in zip(_LEARNED, found, strict=True):
            if grad is None or name in ("q", "k", "v"):
                continue
            total = getattr(_of_heads(sums, stage.heads), name)
            if _spans_keys(name, total):
                total.index_add_(3, stage.keys, grad.float())
            else:
                total.add_(grad)
        return stage.give_back(*found[1:3])

    earlier = None
    for stage, keys in _arriving(stages, call):
        returning = differentiate(stage, *keys)
        if earlier is not None:
            earlier()
        earlier = partial(stage.add_returned, returning, sums.k, sums.v)
    assert earlier is not None
    earlier()
    by_token = None if dlse is None else dlse.mT
    if len(stages) > 1 and (whole.bias is not None or whole.expression):
        refuse_coarse_rows(schedule.ranks, whole.learnable_sink, lse.mT, dout, by_token)
    if whole.learnable_sink is not None:
        totals["learnable_sink"] = sink_gradient(whole.learnable_sink, out, lse.mT, dout, by_token)
    totals["q"] = empty_like(whole.q)
    real_dq = _fill(totals["q"], 1, real, 0)
    for group, heads in _groups(Heads(range(len(dq)), len(dq))):
        dq[group].write(heads.of(real_dq, 2))
    return [totals.pop(name).to(getattr(whole, name).dtype) for name in names]


def _stages(call: Call, schedule: Schedule) -> list[Stage]:
    return schedule.stages(call.q.device, schedule.head_groups(call.q, call.k))


def _groups(heads: Heads) -> list[tuple[int, Heads]]:
    """The number of each of their groups, and its place in a tensor that has only these heads."""
    return [(group, Heads(range(i, i + 1), len(heads.groups))) for i, group in enumerate(heads.groups)]


def _arriving(stages: list[Stage], call: Call) -> Iterator[tuple[Stage, list[Tensor]]]:
    """Each stage with its keys and values, which last until the next is asked for.

    Meanwhile the next remote stage is on its way, so no more than two are ever held.
    """
    transfers = (stage.fetch(call.k, call.v) for stage in stages if stage.ranks.size > 1)
    coming: Any = next(transfers, None)
    for stage in stages:
        if stage.ranks.size > 1:
            keys = coming.wait()
            coming = next(transfers, None)
        else:
            keys = stage.fetch(call.k, call.v).wait()
        yield stage, keys
        keys.clear()


def _attend(call: Call, schedule: Schedule, stage: Stage, k: Tensor, v: Tensor) -> tuple:
    inputs = _inputs(call, schedule, stage, k, v)
    return variant_attention.forward.call((*inputs, call.return_max_logits))


def _inputs(call: Call, schedule: Schedule, stage: Stage, k: Tensor, v: Tensor) -> tuple:
    """The arguments that the forward and the backward of one stage share."""
    call = _of_heads(call, stage.heads)
    spanning = [name for name in _TENSORS if _spans_keys(name, getattr(call, name))]
    call = call._replace(**{name: getattr(call, name).index_select(3, stage.keys) for name in spanning})
    seed = call.dropout_seed
    if seed is not None:  # Each stage counts its pairs from 0, so it needs draws of its own.
        seed = seed ^ (stage.number * schedule.ranks.size + schedule.ranks.rank) * 0x9E3779B97F4A7C15 % 2**63
    sink = call.learnable_sink if stage.has_sink else None
    packing, band = (None, None, None, None), (False, -1, -1)
    options = call.softmax_scale, *band, call.softcap, call.deterministic, None
    mask: tuple = variant_attention.NO_MASK
    if stage.mask is not None:
        cells, *others = stage.mask.arguments
        mask = stage.heads.of(cells, 1), *others
    traced = [getattr(call, name) for name in Traced._fields]
    return call.q, k, v, sink, *packing, *options, *mask, call.bias, *traced, call.dropout_p, seed


def _spans_keys(name: str, tensor: Tensor | None) -> bool:
    return tensor is not None and (name.startswith("key_") or (name == "bias" and tensor.shape[3] != 1))


def _of_heads(call: Call, heads: Heads) -> Call:
    """The call with views of some query heads. A stage fetches their k and v itself."""
    given = {name: getattr(call, name) for name in _HEAD_AXES}
    views: dict[str, Any] = {
        name: heads.of(x, _HEAD_AXES[name]) for name, x in given.items() if x is not None
    }
    return call._replace(**views)


def _of_tokens(call: Call, tokens: slice) -> Call:
    """The call with views of some of this rank's tokens."""
    views = {}
    for name, axis in _TOKEN_AXES.items():
        tensor = getattr(call, name)
        if tensor is not None and not (name == "bias" and tensor.shape[axis] == 1):
            views[name] = tensor.narrow(axis, tokens.start, tokens.stop - tokens.start)
    return call._replace(**views)


def _fill(result: Tensor, axis: int, real: slice, padding: float) -> Tensor:
    """Fills the padding, and returns the view of the real tokens."""
    before, between, after = result.tensor_split((real.start, real.stop), axis)
    before.fill_(padding)
    after.fill_(padding)
    return between


def _float_zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _check(call: Call, schedule: Schedule) -> None:
    """Raises whatever a stage would, before any rank waits for this one's keys."""
    tokens, length, mask = len(schedule.positions[schedule.ranks.rank]), call.length, schedule.visibility.mask
    for name, tensor in ("q", call.q), ("k", call.k), ("v", call.v):
        if tensor.shape[1] != tokens:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; expected [B, {tokens}, heads, width], since rank "
                f"{schedule.ranks.rank} has {tokens} of the plan's {length} tokens. Take them with plan.shard"
            )
    bias = call.bias
    if bias is not None and (
        bias.dim() > 4 or bias.shape[2] not in (1, tokens) or bias.shape[3] not in (1, length)
    ):
        raise ValueError(
            f"bias has shape {list(bias.shape)}; expected one that broadcasts to [B, H, {length}, {length}], "
            f"or this rank's rows of it, [B, H, {tokens}, {length}]"
        )
    if mask is not None:
        mask.check_fits(call.q.shape[0], call.q.shape[2], length, length)
    nothing = call.q.new_empty(0, dtype=torch.int64)
    empty = _of_tokens(call, slice(0, 0))
    _attend(empty, schedule, Stage(0, ALONE, nothing, [0], nothing, [0], has_sink=True), empty.k, empty.v)


def _facts(call: Call, schedule: Schedule) -> dict[str, Any]:
    given = [name for name in ("learnable_sink", "bias") if getattr(call, name) is not None]
    return {
        "its plan": schedule.identity,
        "[B, heads, width] of q, k and v": [[x.shape[0], *x.shape[2:]] for x in (call.q, call.k, call.v)],
        "dtype and device": (call.q.dtype, call.q.device.type),
        "softmax_scale, softcap and dropout_p": (call.softmax_scale, call.softcap, call.dropout_p),
        "the optional tensors given": given,
        "the use of score_mod or alibi_slopes": bool(call.expression),
        "return_max_logits": call.return_max_logits,
        "whether an input requires a gradient": call.differentiates,
    }


def _allocate(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = Call(*arguments)
    return *flash_attention.allocate_results(call), floats(call.q, call.q.shape[2:3])


def _gradient_names(call: Call, wanted: int) -> list[str]:
    """A bit of `wanted` asks for each of those after the sink."""
    names = [*_LEARNED[:4], *[name for i, name in enumerate(_LEARNED[4:]) if wanted >> i & 1]]
    return [name for name in names if getattr(call, name) is not None]


def _allocate_gradients(*arguments: Any) -> list[Tensor]:
    call = Call(*arguments[5:])
    return [empty_like(getattr(call, name)) for name in _gradient_names(call, arguments[4])]


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*output[:2], *inputs[: len(_TENSORS)])
    ctx.options = inputs[len(_TENSORS) :]  # The plan's handle is among them, since a saved one may be copied.
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    call = Call(*tensors, *ctx.options)
    wanted = sum(is_needed << i for i, is_needed in enumerate(ctx.needs_input_grad[4 : len(_LEARNED)]))
    found = _backward(out, lse, torch.zeros_like(out) if dout is None else dout, dlse, wanted, *call)
    grads = dict(zip(_gradient_names(call, wanted), found, strict=True))
    return tuple([grads.get(name) for name in Call._fields])


def _refuse_second_derivative(*_: Any) -> None:
    raise RuntimeError(
        "context_parallel_attention has no second derivative: foveal does not support double backward"
    )


def _flops(*arguments: Any, out_val: Any = None, is_backward: bool) -> int:
    """Those of this rank. A plan without values counts as if it hid nothing."""
    call = Call(*arguments[-len(Call._fields) :])
    batch, tokens, heads, width = call.q.shape
    pairs = batch * heads * tokens * call.length
    if has_values(call.plan):
        schedule = schedule_of(call.plan)
        keys = 0.0  # that a query sees, as the mean over the heads
        for stage in _stages(call, schedule):
            density = 1 if stage.mask is None else stage.mask.density
            keys += len(stage.keys) * density * len(stage.heads.groups) / stage.heads.total
        pairs = round(batch * heads * (schedule.real.stop - schedule.real.start) * keys)
    return attention_flops(pairs, width, call.v.shape[3], is_backward)


forward = collective(
    "flash_attn_staged_forward", f"({_INPUTS}) -> (Tensor, Tensor, Tensor)", _run_forward, _allocate
)
_backward = collective(
    "flash_attn_staged_backward",
    f"(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, int wanted, {_INPUTS}) -> Tensor[]",
    _run_backward,
    _allocate_gradients,
)
forward.register_autograd(_gradients, setup_context=_save)
_backward.register_autograd(_refuse_second_derivative)
register_flop_formula(torch.ops.foveal.flash_attn_staged_forward, get_raw=True)(
    partial(_flops, is_backward=False)
)
register_flop_formula(torch.ops.foveal.flash_attn_staged_backward, get_raw=True)(
    partial(_flops, is_backward=True)
)
