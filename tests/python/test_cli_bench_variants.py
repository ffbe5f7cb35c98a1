"""The suites `masks`, `scores` and `ranks` of `foveal bench`, on tiny cases."""

import sys
import types
from dataclasses import replace

import pytest
import torch

import csa_cases
import foveal
from foveal.cli.bench.case import working_dtype
from foveal.cli.bench.suites import masks, ranks, scores
from test_cli_bench import DEVICE, brief, measure, tampered  # noqa: F401

MASKS = [replace(case, length=320, heads=2, head_dim=16) for case in masks.CASES]
SCORES = [
    replace(case, lengths=(40, 40), heads=2, kv_heads=2, head_dim=16, value_dim=16) for case in scores.CASES
]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(masks, "PACKED_LENGTHS", (70, 0, 1, 150))
    monkeypatch.setattr(masks, "CHUNK_QUERIES", 200)


@pytest.mark.parametrize("case", MASKS + SCORES, ids=lambda case: case.name)
def test_results_pass_the_check_and_wrong_ones_do_not(case):
    for implementation in case.implementations("cpu"):
        measurement = measure(case, implementation)
        assert (measurement.status, measurement.reason) == ("ok", "")
        assert list(measurement.milliseconds) == (
            ["forward", "backward"] if case.operations() else ["forward"]
        )
    assert measure(case, tampered(implementation.bind, "out", lambda out: out * 1.1)).status == "wrong"


@pytest.mark.parametrize(
    "case",
    [ranks.RankAttention("attention", 2, 300, 4, 2, 16), ranks.RankLayer("layer", 4, 64, csa_cases.CONFIG)],
)
def test_one_rank_of_many(case):
    implementations = case.implementations(DEVICE.type)
    measurements = [measure(case, each) for each in implementations]
    assert [(each.status, each.reason) for each in measurements] == [("ok", "")] * len(measurements)
    assert measure(case, tampered(implementations[0].bind, "out", lambda out: out * 1.1)).status == "wrong"
    if case.name == "attention":  # The first rank has the last queries, which see all the other's keys.
        sent = 300 * 2 * (16 + 16) * working_dtype(DEVICE).itemsize / 50e6
        assert measurements[2].milliseconds == pytest.approx(
            {"forward": sent, "backward": 2 * sent}, rel=0.15
        )


def test_attention_without_dropout_is_wrong():
    case = SCORES[-1]
    unthinned = replace(case, dropout_p=0.0).implementations("cpu")[0]
    assert "share of dropped weights" in measure(case, unthinned).reason


@pytest.mark.parametrize("case", MASKS[:5], ids=lambda case: case.name)
def test_the_cudnn_front_end_gets_the_masks_intervals(monkeypatch, case):
    def create_mask_plan(borders, q, k, v, build_backward):
        assert borders.dtype == torch.int32 and borders.is_contiguous() and borders.shape[1] % 2 == 1
        passed = borders[..., None] <= torch.arange(k.shape[1], device=DEVICE)
        return foveal.Mask.from_dense(passed.sum(1)[None] % 2 == 0)

    library = types.SimpleNamespace(
        create_mask_plan=create_mask_plan,
        flex_attn_func=lambda q, k, v, mask_plan: foveal.flash_attn_func(q, k, v, mask=mask_plan),
    )
    monkeypatch.setitem(sys.modules, "cudnn.flex_attention", library)
    measurement = measure(case, case.implementations("cuda")[-1])
    assert (measurement.implementation, measurement.status) == ("cudnn-frontend", "ok")


@pytest.mark.long
@pytest.mark.parametrize("case", [MASKS[1], MASKS[4], *SCORES[:2]], ids=lambda case: case.name)
def test_flex_attention_gets_the_same_problem(monkeypatch, compiler, case):
    """Uncompiled and forward only, which is what it can do on any device."""
    compile = torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda f, **options: (
            f if "dynamic" in options and "backend" not in options else compile(f, **options)
        ),
    )
    (flex,) = (each for each in case.implementations("cuda") if each.name == "flex")
    inputs = case.inputs(DEVICE)
    checker = case.checker(inputs)
    monkeypatch.setattr(torch.Tensor, "requires_grad_", lambda tensor, *_: tensor)
    assert checker(flex.bind(inputs)["forward"]())["out"] < 0.03
