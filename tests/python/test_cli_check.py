"""`foveal check` passes on sound kernels, and fails on each kind of injected fault."""

import contextlib
import io
import math
from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributed

import foveal
from foveal.cli import main
from foveal.cli.train import team
from foveal.layers import tensor_parallel
from foveal.ops import flash_attention
from foveal.parallel.ranks import Ranks
from harness import usual_dtype
from ranks import run_on_ranks


def check(device, *words, dtype=None):
    dtype = str(dtype or usual_dtype(device)).removeprefix("torch.")
    with contextlib.redirect_stdout(io.StringIO()) as report:
        status = main(["check", *words, "--device", device, "--dtype", dtype])
    return status, report.getvalue()


def test_every_check_passes(device):
    status, report = check(device)
    assert status == 0, report
    assert report.endswith(f"{report.count(chr(10) + '| ') - 2} checks passed.\n")
    assert "Not checked: the parallel layouts" in report


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_check_passes_in_16_bits(device, dtype):
    status, report = check(device, dtype=dtype)
    assert status == 0, report


def without(option, function):
    return lambda *arguments, **options: function(*arguments, **options | {option: None})


def one_key_fewer(function):
    return lambda *arguments, ends, **options: function(*arguments, ends=ends - 1, **options)


def not_causal(function):
    return lambda *arguments, is_causal, **options: function(*arguments, **options)


def spoiled_dk(value, function):
    def backward(arguments):
        grads = function(arguments)
        grads[1][1, 200, 0, 5] += value
        return grads

    return backward


def crash(_):
    return mock.Mock(side_effect=RuntimeError("an illegal instruction"))


@pytest.mark.parametrize(
    ("word", "owner", "name", "fault", "cause"),
    [
        ("heads of 64", flash_attention.backward, "call", partial(spoiled_dk, 0.1), "the error of dk is"),
        (
            "heads of 64",
            flash_attention.backward,
            "call",
            partial(spoiled_dk, math.nan),
            "dk is missing, mal",
        ),
        ("from_blocks", foveal, "flash_attn_func", partial(without, "mask"), "times the limit"),
        ("dropout", foveal, "flash_attn_func", partial(without, "dropout_seed"), "times the limit"),
        ("dense, packed", foveal, "mla_attention", one_key_fewer, "lse"),
        ("selection", foveal, "indexer_topk", one_key_fewer, "the selection"),
        ("to fp8", foveal, "indexer_topk", partial(without, "quantize"), "the selection"),
        ("to mxfp4", foveal, "indexer_topk", partial(without, "quantize"), "the selection"),
        ("dot_product", foveal, "scaled_dot_product_attention", not_causal, "times the limit"),
        ("V4 layer: sparse", tensor_parallel, "indexer_topk", one_key_fewer, "the selection"),
        ("blocks of 4", foveal, "sparse_attention", one_key_fewer, "times the limit"),
        ("blocks of 128", foveal, "sparse_attention", one_key_fewer, "times the limit"),
        ("best keys", foveal, "indexer_topk", one_key_fewer, "the selection"),
        ("pooled keys", foveal, "indexer_topk", one_key_fewer, "the selection"),
        ("block indexer: loss", foveal, "indexer_loss", one_key_fewer, "times the limit"),
        ("one query", foveal, "cached_attention", partial(without, "cache_seqlens"), "times the limit"),
        ("merge", foveal, "merge_attention", lambda f: lambda outs, lses: f(outs, lses[::-1]), "the limit"),
        ("ALiBi", foveal, "flash_attn_func", crash, "RuntimeError: an illegal instruction"),
    ],
)
def test_a_fault_fails(device, monkeypatch, word, owner, name, fault, cause):
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    status, report = check(device, word, dtype=torch.bfloat16)
    assert status == 1
    assert cause in report
    assert report.endswith("1 of 1 check failed.\n")


def test_an_unknown_word_is_an_error(capsys):
    assert main(["check", "cp_group", "--device", "cpu"]) == 1
    assert "no check has 'cp_group' in its name; left out: the parallel layouts" in capsys.readouterr().err


def layouts_pass_and_fail(words, device):
    ranks, is_first = distributed.get_world_size(), distributed.get_rank() == 0
    joined = contextlib.nullcontext(team.Team.of_world(1, 1))
    with mock.patch.object(team, "join", return_value=joined):
        status, report = check(device, *words)
        assert status == 0, report
        assert (
            (f"{ranks} ranks over gloo" in report and "parallel: tp_group" in report)
            if is_first
            else not report
        )

        with mock.patch.object(Ranks, "fan_out", lambda _, x: x):
            status, report = check(device, "tp_group")
        assert status == 1
        assert not is_first or "(all ranks)" in report

        faulty = without("alibi_slopes", foveal.flash_attn_func)
        with mock.patch.object(foveal, "flash_attn_func", foveal.flash_attn_func if is_first else faulty):
            status, report = check(device, "ALiBi")
        assert status == 1
        assert not is_first or f"(ranks {list(range(1, ranks))})" in report


def test_on_two_ranks(device):
    run_on_ranks(
        {"layouts": partial(layouts_pass_and_fail, ["tp_group", "cp_group, sparse", "ContextPlan,"])},
        2,
        device,
    )


@pytest.mark.long
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_every_layout(device, ranks):
    run_on_ranks({"layouts": partial(layouts_pass_and_fail, ["parallel"])}, ranks, device, seconds=600)
