"""`sparse_attention` under a `ContextPlan`, as the ranks of test_context_parallel.py run it."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import foveal
from context_cases import ORDERS, assert_all_hidden, assert_same, plan_of, watched
from foveal.parallel.block_stages import BlockStages
from foveal.parallel.routes import Route
from harness import NAN, assert_identical, differentiate, int32, random


def inputs(length, device, block, key_heads=2, by_head=True):
    """What has a gradient, the gradients of the results, and the selection. All ranks have the same."""
    width = 64 if device == "cuda" else 12
    shapes = {"q": 2 * key_heads, "k": key_heads, "v": key_heads, "out": 2 * key_heads}
    qkv = {name: random(length, heads, width, device=device) for name, heads in shapes.items()}
    upstream = {"out": qkv.pop("out"), "lse": torch.randn(length, 2 * key_heads, device=device)}
    shape = (length, key_heads, 9) if by_head else (length, 9)
    indices = torch.randint(-1, length // block + 2, shape, dtype=torch.int32, device=device)
    indices[::7, ..., 0], indices[::5, ..., 1], indices[..., 2] = 2**31 - 1, -(2**31), 0
    return qkv, upstream, {"indices": indices}


def own(plan, tensors):
    return {name: plan.shard(x, 0) for name, x in tensors.items()}


def step(plan, qkv, upstream, keys, function=foveal.sparse_attention, sink=None, **options):
    learned = own(plan, qkv) | ({} if sink is None else {"learnable_sink": sink})
    options |= own(plan, keys) | {"context": plan, "return_lse": True}
    return differentiate(function, learned, own(plan, upstream), **options)


def compare(plan, qkv, upstream, keys, block, sink=None):
    offsets = int32([0, plan.length], qkv["q"].device) if plan.cu_seqlens is None else plan.cu_seqlens
    ranges = dict(zip(("starts", "ends"), foveal.causal_ranges(offsets, plan.length), strict=True))
    learned = qkv | ({} if sink is None else {"learnable_sink": sink})
    expected = differentiate(
        foveal.sparse_attention, learned, upstream, **ranges | keys, block_size=block, return_lse=True
    )
    actual = step(plan, qkv, upstream, keys, sink=sink, block_size=block)
    for name, value in actual.items():
        if name == "dlearnable_sink":
            distributed.all_reduce(value)
        else:
            actual[name] = plan.gather(value, 0)
    assert_same(actual, expected, f"{plan}, blocks of {block}, {plan.max_remote_keys} keys, {list(keys)}")


def blocks_in_every_order(device):
    """Blocks span ranks and pieces, and the padding at both ends holds NaN."""
    length, offsets = 301, int32([2, 5, 5, 120, 121, 290], device)
    sinks = torch.tensor([math.inf, -math.inf, 2, 0], device=device), None
    for number, order in enumerate(ORDERS):
        for block, budget in (1, 30), (4, 16), (7, 100), (16, None), (64, 256):
            qkv, upstream, keys = inputs(length, device, block, by_head=number % 2 == 0)
            options = {"causal": True, "order": order, "max_remote_keys": budget}
            compare(plan_of(length, **options), qkv, upstream, keys, block, sinks[block % 2])
            for x in qkv["k"], qkv["v"]:
                x[:2] = x[290:] = NAN
            compare(plan_of(length, cu_seqlens=offsets, **options), qkv, upstream, keys, block)


def stages_divide_the_heads_first(device):
    for key_heads, budget, groups in (1, 100, 1), (3, 100, 3), (6, 40, 6), (6, 4000, 1), (4, 400, 2):
        plan = plan_of(300, causal=True, order="striped" if groups == 2 else "zigzag", max_remote_keys=budget)
        sink = torch.randn(2 * key_heads, device=device)
        compare(plan, *inputs(300, device, 4, key_heads), 4, sink)
        assert BlockStages(plan.schedule, budget // 2, key_heads, 4, False, device).groups == groups


def given_ranges_reach_any_key(device):
    length = 150
    for number, order in enumerate(ORDERS):
        for block, budget in (1, 40), (5, 20), (16, 200):
            qkv, upstream, keys = inputs(length, device, block)
            edges = torch.randint(-20, length + 20, (2, length), dtype=torch.int32, device=device)
            given = list(zip(("starts", "ends"), edges.sort(0).values, strict=True))
            keys |= dict(given if number < 2 else [given[number - 2]])
            offsets = int32([3, 60, 140], device)
            plan = plan_of(length, causal=True, cu_seqlens=offsets, order=order, max_remote_keys=budget)
            compare(plan, qkv, upstream, keys, block)


def blocks_without_tokens(device):
    for length in (0, 1, 2):
        qkv, upstream, keys = inputs(length, device, 4)
        compare(plan_of(length, causal=True), qkv, upstream, keys, 4, torch.randn(4, device=device))


def only_seen_blocks_are_sent(device):
    ranks, rank = distributed.get_world_size(), distributed.get_rank()
    length = 128 * ranks
    qkv, _, keys = inputs(length, device, 4)
    for offsets, before in (
        ([0, length], 128 * rank),
        (range(0, length + 1, 64), 0),
        ([0, 118, 140, length], None),
    ):
        plan = plan_of(length, causal=True, order="contiguous", cu_seqlens=int32(offsets, device))
        with watched() as seen:
            foveal.sparse_attention(**own(plan, qkv | keys), block_size=4, context=plan)
        if before is None:
            before = [0, 10, *range(256 - 140, length, 128)][rank]
        assert sum(seen.received) == 2 * before  # of K and of V


def blocks_overlap_within_the_budget(device):
    length, budget = 300 * distributed.get_world_size(), 128
    plan = plan_of(length, causal=True, order="zigzag", max_remote_keys=budget)
    call = partial(step, plan, *inputs(length, device, 4), block_size=4, deterministic=True)
    with torch.inference_mode():  # which plans the stages
        foveal.sparse_attention(**own(plan, call.args[1] | call.args[3]), block_size=4, context=plan)
    expected, sizes, table = call(), [], Route.table

    def measured(route, fetched, size):
        if route.ranks.size > 1:
            held = [shape[0] * shape[1] / 2 for storage, shape in seen.buffers if storage() is not None]
            assert len(held) <= 4 and max(held) <= budget  # K and V, and the gradients of the last stage
        result = table(route, fetched, size)
        if route.ranks.size > 1:
            sizes.append(size * result.shape[1] / 2)  # in keys of both heads
        return result

    with watched() as seen, mock.patch.object(Route, "table", measured):
        assert_identical(call(), expected)
    assert len(sizes) >= 12 and max(sizes) <= budget / 2
    assert all(storage() is None for storage, _ in seen.buffers)
    if distributed.get_rank() == 0:  # It sees all keys, so none of its stages is empty.
        assert max(sizes) > budget / 4
        assert_all_hidden(seen.events)


def blocks_under_checkpointing(device):
    plan = plan_of(70, causal=True, max_remote_keys=32)
    call = partial(step, plan, *inputs(70, device, 4), block_size=4, deterministic=True)
    selective = partial(create_selective_checkpoint_contexts, foveal.attention_operators())
    results, transfers = [], []

    def block(q, k, v, **options):
        out, lse = foveal.sparse_attention(q, k * 2, v, **options)
        return out * 2, lse.sin()

    for function in (
        block,
        partial(checkpoint, block, use_reentrant=False, context_fn=selective),
        partial(checkpoint, block, use_reentrant=False),
    ):
        with watched() as seen:
            results.append(call(function))
        transfers.append(len(seen.transfers))
        assert_identical(results[-1], results[0])
    assert 4 * transfers[0] == 4 * transfers[1] == 3 * transfers[2]
    assert_identical(call(torch.compile(block, backend="aot_eager", fullgraph=True)), results[0])


def the_ranks_flops_add_up(device):
    plan, (qkv, upstream, keys) = plan_of(70, causal=True), inputs(70, device, 4)
    with FlopCounterMode(display=False) as whole:
        differentiate(foveal.sparse_attention, qkv, {"out": upstream["out"]}, **keys, block_size=4)
    with FlopCounterMode(display=False) as part:
        step(plan, qkv, upstream, keys, block_size=4)
    distributed.all_reduce(total := torch.tensor(part.get_total_flops()))
    assert total == whole.get_total_flops() > 0


def wrong_blocks_raise_on_every_rank(device):
    errs, plan = distributed.get_rank() == 0, plan_of(24, causal=True, max_remote_keys=16)
    qkv, upstream, keys = inputs(24, device, 4)
    right = own(plan, qkv | keys) | {"context": plan, "block_size": 4}
    for wrong, *messages in (
        (keys, "as plan.shard takes them", "refused its input"),
        ({"k": qkv["k"], "v": qkv["v"]}, "as plan.shard takes them", "refused its input"),
        ({"indices": right["indices"].long()}, "expected int32", "refused its input"),
        ({"v": None}, "v must be a tensor", "refused its input"),
        ({"context": plan_of(24)}, "needs a plan with causal=True", "refused its input"),
        ({"block_size": 2}, "differs in block_size"),
        ({"ends": plan.positions.int().to(device)}, "differs in whether starts or ends"),
        ({"q": right["q"].clone().requires_grad_()}, "requires a gradient"),
    ):
        with pytest.raises((TypeError, ValueError), match=messages[0 if errs else -1]):
            foveal.sparse_attention(**(right | wrong if errs else right))
    with pytest.raises(ValueError, match="max_remote_keys is 16; expected at least 20"):
        foveal.sparse_attention(**right | {"block_size": 5})
    compare(plan, qkv, upstream, keys, 4)


SPARSE_CASES = (
    blocks_in_every_order,
    stages_divide_the_heads_first,
    given_ranges_reach_any_key,
    blocks_without_tokens,
    only_seen_blocks_are_sent,
    blocks_overlap_within_the_budget,
    blocks_under_checkpointing,
    the_ranks_flops_add_up,
    wrong_blocks_raise_on_every_rank,
)
