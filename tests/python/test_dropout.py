"""Attention dropout: its pattern, its gradients and its seed."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flash_cases
import foveal
from foveal.compat import flash_attn
from harness import BF16, FP16, assert_identical, assert_zero, int32
from variant_cases import kept_weights, variant

SIZES = 2, 96, 2, 160  # B, Sq, H, Sk


@pytest.mark.parametrize("dtype", [None, BF16, FP16], ids=["usual", "bf16", "fp16"])
@pytest.mark.parametrize("settings", [{}, {"causal": True, "sink": True}], ids=["full", "causal"])
def test_results_and_gradients_follow_the_pattern(device, settings, dtype):
    """The pattern comes from other q, k and v, of another head size and another type."""
    variant(device, 70, 140, dtype=dtype, **settings).with_dropout(0.3).check()


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_the_weights_are_dropped_independently(device, p):
    dropped = (~kept_weights(*SIZES, device, dropout_p=p)).float() - p
    others = [
        dropped.roll(step, axis) for axis, step in [(0, 1), (1, 1), *itertools.product((2, 3), (1, 8, 9, 16))]
    ]
    others.append((~kept_weights(*SIZES, device, dropout_p=p)).float() - p)
    variance, root = p * (1 - p), dropped.numel() ** 0.5
    assert dropped.mean().abs() < 5 * variance**0.5 / root
    assert max((dropped * other).mean().abs() for other in others) < 7 * variance / root


def test_the_generator_decides_the_pattern(device):
    def draw(seed):
        torch.manual_seed(seed)
        return [kept_weights(1, 20, 1, 32, device, dropout_p=0.5) for _ in range(2)]

    first, again, other = draw(1), draw(1), draw(2)
    assert all(map(torch.equal, first, again))
    assert not torch.equal(*first) and not torch.equal(first[0], other[0])


def test_no_number_is_drawn_without_need():
    inputs, state = variant("cpu", 5, 7).inputs, torch.get_rng_state()
    foveal.flash_attn_func(**inputs, bias=torch.zeros(7))
    seeds = [foveal.flash_attn_func(**inputs, dropout_p=0.5, dropout_seed=s) for s in (3, torch.tensor(3))]
    assert torch.equal(torch.get_rng_state(), state) and torch.equal(*seeds)


def test_a_probability_of_one_drops_everything(device):
    case = variant(device, 70, 140, dlse=False, dropout_p=1.0)
    results = case.run()
    torch.testing.assert_close(results.pop("lse"), case.with_options(dropout_p=0.0).forward()[1])
    assert_zero(**results)


def test_a_packed_batch_drops_what_a_dense_one_does(device):
    lengths, options = (37, 0, 140), {"causal": True, "dropout_p": 0.4, "dropout_seed": 9}
    packed = flash_cases.packed(device, flash_cases.offsets(lengths), widths=(32, 32), dlse=True, **options)
    results = packed.run()
    for b, span in ((0, slice(37)), (2, slice(37, 177))):
        kept = kept_weights(3, lengths[b], 4, lengths[b], device, **options)[b : b + 1]
        dense = variant(device, 1, 1, kept=kept, **options)
        dense.inputs = {name: tensor[None, span] for name, tensor in packed.inputs.items()}
        dense.upstream = {
            "out": packed.upstream["out"][None, span],
            "lse": packed.upstream["lse"][None, :, span],
        }
        dense.check(
            {name: x[None, :, span] if name == "lse" else x[None, span] for name, x in results.items()}
        )


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_recomputes_the_same_pattern(device, use_reentrant):
    case = variant(device, 70, 140)

    def block(q, k, v):
        return foveal.flash_attn_func(q, k, v, 0.5, deterministic=True).square()

    def grads(run):
        torch.manual_seed(1)
        leaves = {name: tensor.clone().requires_grad_() for name, tensor in case.inputs.items()}
        run(*leaves.values()).backward(case.upstream["out"])
        return {name: leaf.grad for name, leaf in leaves.items()}

    assert_identical(grads(lambda *qkv: checkpoint(block, *qkv, use_reentrant=use_reentrant)), grads(block))


def test_each_replay_of_a_cuda_graph_has_its_own_pattern(gpu):
    kept_weights(*SIZES, gpu, dropout_p=0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kept = kept_weights(*SIZES, gpu, dropout_p=0.5)
    torch.cuda.synchronize()  # The capture sets the generator's state on a stream of its own.
    patterns = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        graph.replay()
        patterns.append(kept.clone())
    assert torch.equal(patterns[0], patterns[2]) and not torch.equal(patterns[0], patterns[1])


def test_flash_attentions_signatures_pass_it_on(device):
    q, k, v = variant(device, 20, 20, batch=1).inputs.values()
    offsets = int32([0, 20], device)
    results = []
    for call in (
        lambda: foveal.flash_attn_func(q, k, v, 0.5)[0],
        lambda: flash_attn.flash_attn_func(q, k, v, 0.5)[0],
        lambda: flash_attn.flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 20, 20, 0.5),
    ):
        torch.manual_seed(1)
        results.append(call())
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])
    assert not torch.equal(results[0], foveal.flash_attn_func(q, k, v)[0])
