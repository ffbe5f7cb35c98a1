"""`ContextPlan` and `context_parallel_attention`: the planning alone, and then real processes."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

import foveal
from context_cases import CASES, ORDERS, compiles_whole, inductor_keeps_the_ranks_in_step
from context_layer_cases import (
    LAYER_CASES,
    alone_on_nccl,
    exchanges_span_graphs,
    layers_compile_whole,
    layers_with_tensor_parallelism,
)
from context_sparse_cases import SPARSE_CASES
from foveal.parallel import context_plan, orders
from foveal.parallel.visibility import Visibility
from harness import int32
from ranks import run_on_ranks


def documents(length, seed):
    """Offsets, with lengths from a few tokens to a good part of the sequence."""
    sizes = np.random.default_rng(seed).lognormal(np.log(length / 60), 1.5, 400).astype(int)
    return np.unique(np.minimum(np.cumsum([0, *sizes, length]), length))


def tree(length, seed):
    """Rollouts that share prefixes, in preorder: a token sees its ancestors, and its own node up to itself.

    Returns the mask, and how many keys each token sees.
    """
    generator, subtree_ends, seen = np.random.default_rng(seed), np.empty(length, int), np.empty(length, int)

    def grow(start, end, above, depth):
        own = end if depth == 0 else start + int((end - start) * generator.uniform(0.02, 0.3))
        subtree_ends[start:own], seen[start:own] = end, above + 1 + np.arange(own - start)
        if depth > 0:
            cuts = np.sort(generator.integers(own, end + 1, generator.integers(1, 5)))
            for first, last in zip([own, *cuts], [*cuts, end], strict=True):
                grow(first, last, above + own - start, depth - 1)

    grow(0, length, 0, 3)
    ends = torch.from_numpy(subtree_ends)
    return foveal.Mask.from_function(
        lambda b, h, q, k: (k <= q) & (q < ends[k]), length, length, device="cpu"
    ), seen


def assert_balanced(visibility, work, ranks):
    owners = orders.balanced(visibility, ranks)
    assert np.ptp(np.bincount(owners, minlength=ranks)) <= 1
    assert np.bincount(owners, work).max() <= 1.05 * work.sum() / ranks


@pytest.mark.parametrize("ranks", [8, 13, 32, 64])
@pytest.mark.parametrize("share", [100, 1000, 8192])
def test_documents_are_balanced(ranks, share):
    for seed in range(3):
        length = ranks * share + seed
        offsets = documents(length, seed)
        work = np.arange(length) + 1 - np.repeat(offsets[:-1], np.diff(offsets))
        assert_balanced(Visibility(length, True, None, torch.from_numpy(offsets), None), work, ranks)


@pytest.mark.parametrize("length", [5000, 32768, pytest.param(2**18, marks=pytest.mark.long)])
def test_trees_are_balanced(length):
    for seed in range(2):
        mask, work = tree(length, seed)
        for ranks in (8, 24, 64):
            assert_balanced(Visibility(length, False, None, None, mask), work, ranks)


def test_balanced_chunks_are_no_shorter_than_needed():
    def chunks(*band):
        return 1 + np.count_nonzero(np.diff(orders.balanced(Visibility(2**16, *band, None, None), 8)))

    assert (chunks(False, None), chunks(True, (512, 0)), chunks(True, None)) == (8, 8, 15)


def test_the_fixed_orders():
    def dealt(order, length, offsets=None):
        cu_seqlens = None if offsets is None else int32(offsets, "cpu")
        owners = orders.ORDERS[order](Visibility(length, True, None, cu_seqlens, None), 2)
        return "".join(map(str, owners))

    assert dealt("contiguous", 7) == "0000111"
    assert dealt("striped", 7) == "0101010"
    assert dealt("zigzag", 8) == "00111100"
    assert dealt("zigzag", 12, [0, 4, 4, 12]) == "011000111100"
    assert dealt("zigzag", 8, range(9)) == "01100110"


def test_a_part_of_a_mask_is_exact(device):
    """The keys span two words of tiles, and some rows have more than 16 partial tiles."""
    length, generator = 4500, np.random.default_rng(0)
    kinds = torch.randint(3, (2, 1, 71, 36), device=device)
    kinds[:, :, :8] = 1
    kinds = kinds.repeat_interleave(64, 2).repeat_interleave(128, 3)[..., :length, :length]
    dense = (kinds == 2) | ((kinds == 1) & (torch.rand(length, length, device=device) < 0.5))
    visibility = Visibility(length, False, None, None, foveal.Mask.from_dense(dense))
    aligned = np.r_[0:128, 2048:2176, 4096:length]
    for queries, keys in (
        (aligned, aligned),
        (generator.permutation(length)[:100], generator.permutation(length)),
    ):
        part = visibility.between(queries, keys, torch.device(device))
        assert torch.equal(part.to_dense(), dense[:, :, queries][..., keys])


@pytest.mark.parametrize("order", ORDERS)
def test_a_plan_needs_no_other_process_on_a_fake_group(order):
    distributed.init_process_group("fake", store=FakeStore(), rank=5, world_size=16)
    try:
        plan = foveal.ContextPlan(
            distributed.group.WORLD, 1600, causal=True, order=order, max_remote_keys=256
        )
        keys = [stage.keys for stage in plan.schedule.stages(torch.device("cpu"))]
    finally:
        distributed.destroy_process_group()
    assert len(plan.positions) == 100 and max(map(len, keys)) <= 128
    assert torch.equal(torch.cat(keys).sort().values, torch.arange(plan.positions[-1] + 1))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"group": 3}, TypeError, "group must be a ProcessGroup"),
        ({"length": -1}, ValueError, "length is -1"),
        ({"length": 2.0}, TypeError, "length must be an integer"),
        ({"causal": "yes"}, TypeError, "causal must be True or False"),
        ({"window_size": 3}, TypeError, "window_size must be a pair"),
        ({"cu_seqlens": [0, 8]}, TypeError, "cu_seqlens must be a tensor"),
        ({"cu_seqlens": torch.tensor([0, 5, 3])}, ValueError, "offsets that never fall"),
        ({"mask": torch.ones(8, 8)}, TypeError, "mask must be a foveal.Mask"),
        ({"max_remote_keys": 1}, ValueError, "max_remote_keys is 1"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        foveal.ContextPlan(**{"group": None, "length": 8} | arguments)


def test_no_group_among_several_processes_warns_once(monkeypatch, recwarn):
    foveal.ContextPlan(None, 8)
    assert not recwarn
    context_plan._warn_of_no_group.cache_clear()
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.warns(UserWarning, match=r"job of 3 processes.*group\.WORLD"):
        foveal.ContextPlan(distributed.group.WORLD, 8)  # which is None so early
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    try:
        for group in None, None, distributed.new_group([0]):
            assert len(foveal.ContextPlan(group, 8).positions) == 8
    finally:
        distributed.destroy_process_group()
    assert [("job of 4" in str(each.message), each.filename) for each in recwarn] == [(True, __file__)]


def test_refusals_on_one_rank():
    mask = foveal.Mask.from_dense(torch.ones(2, 1, 8, 8, dtype=torch.bool))
    plan, x = foveal.ContextPlan(None, 8, mask=mask), torch.randn(2, 8, 1, 8, requires_grad=True)
    with pytest.raises(ValueError, match="expected the plan's 8 tokens along axis 0"):
        plan.shard(x, 0)
    with pytest.raises(ValueError, match=r"mask has shape \[2, 1, 8, 8\]"):
        foveal.context_parallel_attention(x[:1], x[:1], x[:1], plan)
    (dx,) = torch.autograd.grad(foveal.context_parallel_attention(x, x, x, plan).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        dx.sum().backward()


@pytest.mark.parametrize("ranks", [2, 3, pytest.param(4, marks=pytest.mark.long)])
def test_against_one_process(device, ranks):
    more = {2: LAYER_CASES, 3: [], 4: [*LAYER_CASES, layers_with_tensor_parallelism]}[ranks]
    run_on_ranks(CASES | {case.__name__: case for case in (*SPARSE_CASES, *more)}, ranks, device, seconds=400)


def test_one_rank_on_nccl(gpu):
    run_on_ranks({"alone": alone_on_nccl}, 1, gpu, backend="nccl")


@pytest.mark.long
def test_under_inductor(device):
    cases = {
        "attention": partial(compiles_whole, backend="inductor"),
        "in step": inductor_keeps_the_ranks_in_step,
        "layers": layers_compile_whole,
        "exchanges": exchanges_span_graphs,
    }
    run_on_ranks(cases, 2, device, seconds=900)
