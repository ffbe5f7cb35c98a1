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
from torch.nn.functional import pad
from torch.utils.flop_counter import register_flop_formula

from foveal.ops import flash_attention, variant_attention
from foveal.ops._operator import empty_like, floats
from foveal.ops._pairs import attention_flops, has_values
from foveal.parallel.agreement import agree, sharing_refusals
from foveal.parallel.plan_operator import collective, schedule_of
from foveal.parallel.ranks import ALONE
from foveal.parallel.stages import Schedule, Stage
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
_MERGED_WIDTH = 8  # `merge_attention` takes multiples of it


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    whole = Call(*arguments)
    schedule = schedule_of(whole.plan)
    with sharing_refusals(schedule.checked_ranks):
        _check(whole, schedule)
        stages = schedule.stages(whole.q.device)
    agree(schedule.checked_ranks, "context_parallel_attention", _facts(whole, schedule))

    call = _of_tokens(whole, schedule.real)
    out, lse, max_logits = _allocate(*whole)
    (batch, tokens, heads, _), width = call.q.shape, call.v.shape[3]
    missing, rows = -width % _MERGED_WIDTH, (batch * tokens, heads)
    total, total_lse = lse.new_zeros(*rows, width + missing), lse.new_full(rows, -math.inf)
    max_logits.fill_(-math.inf)
    # Nothing is sent back here, so both stages of this rank's own keys can hide the first transfer.
    for stage, keys in _arriving(sorted(stages, key=lambda stage: stage.ranks.size), call):
        if stage.number == 0 or len(stage.keys):
            part, part_lse, largest = _attend(call, schedule, stage, *keys)
            part = pad(part, (0, missing)) if missing else part
            flash_attention.merge_attention(total, total_lse, part.flatten(0, 1), part_lse.mT.reshape(rows))
            if largest is not None:
                torch.maximum(max_logits, largest, out=max_logits)
    if call.return_max_logits and schedule.ranks.size > 1:
        distributed.all_reduce(max_logits, distributed.ReduceOp.MAX, schedule.ranks.group)
    _fill(out, 1, schedule.real, 0).copy_(total[..., :width].unflatten(0, (batch, tokens)))
    _fill(lse, 2, schedule.real, -math.inf).copy_(total_lse.unflatten(0, (batch, tokens)).mT)
    return out, lse, max_logits


def _run_backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, wanted: int, *arguments: Any
) -> list[Tensor]:
    """Given the output and the LSE of the whole, each stage's backward is its part of the whole's."""
    whole = Call(*arguments)
    schedule = schedule_of(whole.plan)
    agree(schedule.checked_ranks, "the backward of context_parallel_attention", _facts(whole, schedule))
    real, names = schedule.real, _gradient_names(whole, wanted)
    call = _of_tokens(whole, real)
    results = out[:, real], lse[..., real], dout[:, real], None if dlse is None else dlse[..., real]
    totals: dict[str, Any] = {name: _float_zeros(getattr(whole, name)) for name in names if name != "q"}
    sums, dq = _of_tokens(whole._replace(**totals), real), _Sum()

    def differentiate(stage: Stage, k: Tensor, v: Tensor) -> Any:
        if stage.number > 0 and len(stage.keys) == 0:
            return stage.give_back(k, v)  # which are empty
        found = variant_attention.backward.call((*results, *_inputs(call, schedule, stage, k, v), wanted))
        dq.add(found[0])
        for name, grad in zip(_LEARNED, found, strict=True):
            if grad is None or name in ("q", "k", "v"):
                continue
            total = getattr(sums, name)
            if _spans_keys(name, total):
                total.index_add_(3, stage.keys, grad.float())
            else:
                total.add_(grad)
        return stage.give_back(*found[1:3])

    earlier = None
    for stage, keys in _arriving(schedule.stages(out.device), call):
        returning = differentiate(stage, *keys)
        if earlier is not None:
            earlier()
        earlier = partial(stage.add_returned, returning, sums.k, sums.v)
    assert earlier is not None
    earlier()
    totals["q"] = empty_like(whole.q)
    dq.write(_fill(totals["q"], 1, real, 0))
    return [totals.pop(name).to(getattr(whole, name).dtype) for name in names]


class _Sum:
    """A sum in float32, whose first addition needs no zeros and whose last also converts."""

    total: Tensor | None = None
    latest: Tensor

    def add(self, part: Tensor) -> None:
        if hasattr(self, "latest"):
            self.total = self.latest.float() if self.total is None else self.total.add_(self.latest)
        self.latest = part

    def write(self, result: Tensor) -> None:
        if self.total is None:
            result.copy_(self.latest)
        else:
            torch.add(self.total, self.latest, out=result)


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
    spanning = [name for name in _TENSORS if _spans_keys(name, getattr(call, name))]
    call = call._replace(**{name: getattr(call, name).index_select(3, stage.keys) for name in spanning})
    seed = call.dropout_seed
    if seed is not None:  # Each stage counts its pairs from 0, so it needs draws of its own.
        seed = seed ^ (stage.number * schedule.ranks.size + schedule.ranks.rank) * 0x9E3779B97F4A7C15 % 2**63
    sink = call.learnable_sink if stage.number == 0 else None
    packing, band = (None, None, None, None), (False, -1, -1)
    options = call.softmax_scale, *band, call.softcap, call.deterministic, None
    mask = variant_attention.NO_MASK if stage.mask is None else stage.mask.arguments
    traced = [getattr(call, name) for name in Traced._fields]
    return call.q, k, v, sink, *packing, *options, *mask, call.bias, *traced, call.dropout_p, seed


def _spans_keys(name: str, tensor: Tensor | None) -> bool:
    return tensor is not None and (name.startswith("key_") or (name == "bias" and tensor.shape[3] != 1))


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
    _attend(empty, schedule, Stage(0, ALONE, nothing, [0], nothing, [0]), empty.k, empty.v)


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
        stages = schedule.stages(call.q.device)
        keys = sum(len(stage.keys) * (1 if stage.mask is None else stage.mask.density) for stage in stages)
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
