"""Which GPU back end runs. The rest of the suite tests the one that FOVEAL_GPU_BACKEND selects."""

import re
from contextlib import contextmanager
from functools import partial

import pytest
import torch

import foveal
from flash_cases import dense
from foveal import runtime
from foveal.cli.bench.holder import holding
from harness import BF16, assert_identical, random
from latent_cases import mla
from sparse_cases import sparse


def test_the_compute_capability_decides(monkeypatch):
    monkeypatch.delenv("FOVEAL_GPU_BACKEND", raising=False)
    assert [runtime.gpu_backend(n) for n in (80, 89, 90, 120)] == [
        "portable",
        "portable",
        "hopper",
        "portable",
    ]
    with pytest.raises(TypeError, match="such as 90"):
        runtime.gpu_backend((9, 0))


def test_a_gpu_newer_than_the_compiler_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path))
    with pytest.raises(foveal.CompileError, match=r"for sm_990, but only for .*sm_80.* newer NVRTC"):
        runtime.precompile_norm_rope(BF16, "sm_990")


@pytest.mark.parametrize(("forced", "arch"), [("", "sm_86"), ("portable", "sm_90a")])
def test_precompile_follows_the_architecture_and_the_setting(monkeypatch, tmp_path, forced, arch):
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FOVEAL_GPU_BACKEND", forced)
    names = " ".join(report.name for report in runtime.precompile_flash_attention(BF16, 32, 32, arch=arch))
    assert "portable::flash_backward" in names and "hopper" not in names
    assert {kernel.arch for kernel in runtime.info().cached_kernels} == {arch}


def test_precompile_covers_alibi(monkeypatch, tmp_path):
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path))
    reports = runtime.precompile_flash_attention(BF16, 32, 32, arch="sm_90a", alibi=True)
    passes = [report for report in reports if "Plan{" in report.name]
    assert len(passes) == 8 and all("Alibi>" in report.name for report in passes)
    assert not any(report.spill_bytes or report.serialized_wgmma for report in passes)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_80a", "compute_80", "sm_", "sm_99999999999"])
def test_an_architecture_that_no_gpu_would_use_is_refused(arch):
    with pytest.raises(ValueError, match=f"sm_90a for Hopper.* not {arch}"):
        runtime.precompile_mla_attention(BF16, 576, 512, arch)


@pytest.mark.parametrize(
    ("forced", "message"), [("hopper", "needs sm_90, but the GPU is sm_120"), ("fast", "hopper or portable")]
)
def test_a_setting_that_cannot_be_followed_is_refused(monkeypatch, forced, message):
    monkeypatch.setenv("FOVEAL_GPU_BACKEND", forced)
    with pytest.raises(ValueError, match=f"FOVEAL_GPU_BACKEND.*{message}"):
        runtime.precompile_indexer(BF16, 4, 64, 16, 160, "sm_120")


def test_the_log_names_the_back_end_and_the_plan(device, monkeypatch, capfd):
    q = random(1, 200, 2, 64, device=device)
    monkeypatch.setenv("FOVEAL_LOG", "1")
    foveal.flash_attn_func(q, q, q)
    log = capfd.readouterr().err
    assert f"flash_attention_forward on {q.device}: the " in log
    assert "the cpu back end" in log if device == "cpu" else "FlashForwardPlan{head_dim=64, " in log


@pytest.mark.parametrize("kind", ["dense", "latent", "sparse"])
def test_a_margin_changes_no_bit(device, kind):
    case = {
        "dense": partial(dense, device, 700, 700, causal=True),
        "latent": partial(mla, device, 150, 150),
        "sparse": partial(sparse, device, 150, 220, 2, 64),
    }[kind](deterministic=True)
    expected = case.run()
    for sms in (8, 1000):
        with margin(sms):
            assert_identical(case.run(), expected)


def test_a_margin_shrinks_the_grids(device, monkeypatch, capfd):
    biased = dense(device, 150, 150, deterministic=True)
    biased.inputs["bias"] = random(2, 4, 150, 150, device=device)
    latent = mla(device, 9, 150, widths=(160, 128), deterministic=True)
    cases = biased, latent, sparse(device, 70, 220, 8, deterministic=True)
    expected = [case.run() for case in cases]
    monkeypatch.setenv("FOVEAL_LOG", "1")
    with margin(1000):
        for case, results in zip(cases, expected, strict=True):
            assert_identical(case.run(), results)
    grids = dict(re.findall(r"(\w+)<.* on (\d+) CTAs", log := capfd.readouterr().err))
    if "the hopper back end" in log:
        persistent = "flash_forward", "flash_backward", "score_sums", "key_sums_by_tma", "order_visits"
        persistent += ("mla_bound",)
        assert {name: grids[name] for name in persistent} == dict.fromkeys(persistent, "1")


def test_a_margin_is_a_count():
    for wrong, error in (-1, ValueError), (8.0, TypeError):
        with pytest.raises(error, match=str(wrong)), margin(wrong):
            pass


@contextmanager
def margin(sms):
    assert runtime.set_sm_margin(sms) == 0
    try:
        yield
    finally:
        assert runtime.set_sm_margin(0) == sms


def test_pairs_of_ctas_under_margins_held_sms_and_graphs(gpu):
    """On Hopper, this forward runs in clusters unless the margin is odd."""
    q, k, v = (random(2, 8192, 4, 256, device=gpu) for _ in range(3))

    def attend():
        return {"out": foveal.flash_attn_func(q, k, v, causal=True)}

    expected = attend()
    for sms in (7, 8):
        with margin(sms):
            assert_identical(attend(), expected)
    with holding(3, q.device, limit_seconds=20):
        beside_another = attend()
        torch.cuda.current_stream().synchronize()
    assert_identical(beside_another, expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = attend()
    for _ in range(2):
        graph.replay()
    assert_identical(replayed, expected)


def test_the_setting_is_read_at_each_call(gpu, monkeypatch):
    q = random(1, 200, 2, 64, device=gpu)

    def run(forced):
        monkeypatch.setenv("FOVEAL_GPU_BACKEND", forced)
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
        ) as profile:
            out = foveal.flash_attn_func(q, q, q)
            torch.cuda.synchronize()
        return {"out": out}, " ".join(event.key for event in profile.key_averages())

    best = "hopper" if torch.cuda.get_device_capability() == (9, 0) else "portable"
    first, kernels = run("portable")
    assert "portable::flash_forward" in kernels
    assert f"{best}::flash_forward" in run("")[1]
    assert_identical(run("portable")[0], first)
