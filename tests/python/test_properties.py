"""Random cases against the formulas, between guard bands. `--cases` says how many of each operation."""

import math

import pytest
import torch

import csa_cases
import formulas
import layer_cases
from allocations import guard_bands
from harness import BF16, FP32, NAN, assert_zero, int32, report
from layer_cases import assert_near, full_step, normal
from random_cases import OPERATIONS, Draw


@pytest.mark.parametrize("operation", OPERATIONS)
def test_operation(device, operation, draw_seed):
    draw = Draw(device, draw_seed)
    case = getattr(draw, operation)().map(draw.layout)
    with guard_bands():
        actual = case.run()
    case.check(actual)


def layer_fault(name, actual, exact, dtype):
    """A few tokens may give a weight no gradient but rounding, or one that turns on the side of a ReLU."""
    limit, least = (2e-5 if dtype == FP32 else 0.03), float(name.endswith("weight"))
    if name.startswith("indexer"):
        limit, least = (0.03 if dtype == FP32 else 0.3), 1e-5
    if name == "loss":  # With two keys or so, it is the square of a small difference.
        least = 0.01
    error = (actual.double() - exact).norm() if actual.shape == exact.shape else math.inf
    allowed = limit * max(exact.norm(), least * exact.numel() ** 0.5)
    return None if error <= allowed else f"{name} is off by {error:.3g} > {allowed:.3g}"


def draw_mla(draw, **settings):
    kinds = [*layer_cases.KINDS.values(), {"mode": "frozen"}, {"expanded_tokens": draw.length(200)}]
    settings |= draw.flags("rope_interleave") | {"index_topk": draw.length(140) + 2} | draw.choice(kinds)
    return layer_cases.make_layer(draw.device, **settings), layer_cases.exact_step


def draw_csa(draw, **settings):
    settings |= draw.choice([*csa_cases.KINDS.values(), {"mode": "frozen"}])
    settings |= {"index_topk": draw.length(70) + 2, "sliding_window": draw.length(140) + 1}
    return csa_cases.make_layer(draw.device, **settings), csa_cases.exact_step


@pytest.mark.parametrize("make", [draw_mla, draw_csa], ids=["mla", "csa"])
def test_layer(device, make, draw_seed):
    draw = Draw(device, draw_seed)
    settings = draw.flags("delay_wgrad_compute", "deterministic")
    layer, exact_step = make(draw, indexer_loss_reduction=draw.choice(["mean", "sum"]), **settings)

    offsets, tokens, used = draw.packing(*draw.choice([(1, 270), (2, 140), (5, 70)]))
    options = {"cu_seqlens": int32(offsets, device), "seqused": int32(used, device) if used else None}
    hidden, dout = both = torch.full_like(normal(2, tokens, device=device), NAN)
    for span in formulas.sequences(options["cu_seqlens"], tokens, options["seqused"]):
        both[:, span].normal_()
    if draw.chance(0.3):
        options["position_ids"] = torch.randint(200, (tokens,), device=device)
    options = {name: draw.layout(x) for name, x in options.items() if x is not None}

    hidden, dout = draw.layout(hidden), draw.layout(dout)
    with guard_bands():
        actual = full_step(layer, hidden, dout, return_indices=True, **options)
    indices = actual.pop("indices", None)
    if hidden.isnan().all():
        assert_zero(**actual)
        return
    options["indices"] = None if layer.indexer_mode == "warmup" else indices
    exact = exact_step(layer, hidden, dout, **options)
    assert actual.keys() == exact.keys()
    rounded = make is draw_csa and hidden.dtype == BF16
    plain = exact_step(layer, hidden, dout, **options, dtype=BF16) if rounded else None
    if plain:
        assert_near(*({"attn_sink": group.pop("attn_sink")} for group in (actual, exact)), BF16, plain)
    for group in (
        actual,
        exact,
    ):  # The terms of the bias's gradient nearly cancel, so it is judged with the scale's.
        if "indexer.k_norm.bias" in group:
            group["indexer.k_norm.weight"] = torch.cat(
                [group["indexer.k_norm.weight"], group.pop("indexer.k_norm.bias")]
            )
    report(layer_fault(name, actual[name], exact[name], hidden.dtype) for name in exact)


@pytest.mark.parametrize("offset", [-1, 6])
def test_the_bands_show_a_stray_write(device, offset):
    with pytest.raises(AssertionError, match=r"outside.*\[2, 3\]"), guard_bands():
        tensor = torch.empty(2, 3, device=device)
        tensor.as_strided((), (), tensor.storage_offset() + offset).zero_()
