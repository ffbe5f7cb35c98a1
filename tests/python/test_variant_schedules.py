"""What the GPU kernels' lists, counters and scales must get right under a mask or a score function."""

import random as python_random

import pytest
import torch

import foveal
from harness import BF16, FP16, FP32, assert_identical, random
from test_variant_properties import Variant, random_mask

_DEFAULTS = {
    "visible": None,
    "kind": None,
    "dropout_p": 0,
    "causal": False,
    "window_size": (None, None),
    "softmax_scale": None,
    "softcap": 0,
    "alibi_slopes": None,
}


def variant(device, queries, keys, heads=(2, 1), width=32, dtype=BF16, dout=1.0, more=(), **options):
    def new(tokens, count, std=1.0):
        return random(1, tokens, count, width, device=device, dtype=dtype, std=std)

    inputs = {"q": new(queries, heads[0]), "k": new(keys, heads[1]), "v": new(keys, heads[1]), **dict(more)}
    return Variant(inputs, {"out": new(queries, heads[0], dout), "lse": None}, _DEFAULTS | options)


@pytest.mark.parametrize("seed", range(8))
def test_a_mask_with_holes_neither_hangs_nor_reorders_the_sums(device, seed):
    """A row of cells spans two words of the plan, and a tile of keys serves a whole group of heads."""
    draw = python_random.Random(seed)
    torch.manual_seed(seed)
    queries, keys = draw.choice([(300, 4500), (1100, 1600), (2200, 700)])
    case = variant(
        device,
        queries,
        keys,
        width=256 if seed == 7 else 32,
        visible=random_mask(draw, (1, 1, queries, keys)).to(device),
        causal=seed % 2 == 0,
        window_size=(draw.choice([None, 500]), None),
    )
    case.check()
    case.options["deterministic"] = True
    assert_identical(case.check(), case.run())


@pytest.mark.parametrize("dout", [1e-4, 1, 300])
def test_a_steep_score_function_stays_in_the_range_of_float16(device, dout):
    def new(*shape):
        return random(*shape, device=device, dtype=FP32)

    captured = {"head": new(2), "query": new(1, 150) + 3, "key": new(2, 200)}
    variant(device, 150, 200, dtype=FP16, dout=dout, more=captured, kind="gates").check()


def test_a_huge_bias_keeps_its_gradients(device):
    bias = random(1, 2, 150, 200, device=device, dtype=FP32) + 2000
    bias[..., 7] = bias[:, :, 9] = -torch.inf
    results = variant(device, 150, 200, more={"bias": bias}).check()
    assert not results["dbias"][..., 7].any() and not results["out"][:, 9].any()


@pytest.mark.parametrize("width", [32, 320])
def test_a_row_that_a_finite_bias_masks_is_spread_evenly(device, width):
    """Such a bias swallows the scores in float32, and the LSE loses the logarithm of the keys' count."""
    bias = random(1, 2, 150, 200, device=device, dtype=FP32)
    bias[:, :, 3], bias[:, :, 140] = -1e9, torch.finfo(FP32).min
    case = variant(device, 150, 200, width=width, more={"bias": bias})
    case.inputs["q"][:, [3, 140]] = 0
    results = case.run()
    bias[:, :, [3, 140]] = 0
    case.check(results | {"lse": case.run()["lse"]})


_BIASED = {
    "shared by the batch": ((1, 4, 200, 408), {}),
    "shared by the heads": ((2, 1, 200, 408), {"causal": True}),
    "its own, under a window": ((2, 4, 200, 408), {"window_size": (70, 9)}),
    "for each key": ((2, 1, 1, 408), {}),
    "under a mask and dropout": ((1, 4, 200, 408), {"dropout_p": 0.2, "is_masked": True}),
}


def biased(device, name, width):
    """Its bias has rows that TMA can read."""
    shape, options = _BIASED[name]

    def new(*shape):
        return random(*shape, device=device, dtype=BF16)

    inputs = {"q": new(2, 200, 4, width), "k": new(2, 408, 2, width), "v": new(2, 408, 2, width)}
    options = _DEFAULTS | options
    if options.pop("is_masked", False):
        options["visible"] = random_mask(python_random.Random(1), (2, 1, 200, 408)).to(device)
    return Variant(inputs | {"bias": new(*shape)}, {"out": new(2, 200, 4, width), "lse": None}, options)


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("name", _BIASED)
def test_a_bias_with_aligned_rows(device, name, width):
    case = biased(device, name, width)
    case.inputs["bias"][..., 130:150] = -torch.inf
    case.check()


def test_the_layout_of_a_bias_changes_no_bit(device):
    case = biased(device, "shared by the batch", 64)
    case.options["deterministic"] = True

    def with_odd_rows(bias, **others):
        return case.function(bias=torch.nn.functional.pad(bias, (1, 0))[..., 1:], **others)

    assert_identical(case.run(with_odd_rows), case.run())


def test_queries_past_the_end_may_have_any_score(device):
    """They are zeros in the kernels, of which this function makes NaN."""
    case = variant(device, 70, 100)
    options = {"score_mod": lambda score, b, h, q, k: score * (score / score)}
    case.check(case.run(lambda q, k, v, **_: foveal.flash_attn_func(q, k, v, return_lse=True, **options)))


def test_a_small_bias_that_many_sequences_share(device):
    def new(*shape):
        return random(*shape, device=device, dtype=BF16)

    inputs = {name: new(300, 9, 2, 32) for name in "qkv"} | {"bias": new(1, 2, 9, 9)}
    Variant(inputs, {"out": new(300, 9, 2, 32), "lse": None}, _DEFAULTS).check()
