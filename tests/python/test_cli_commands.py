"""The command line itself, `foveal precompile` and `foveal info`."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import foveal
from foveal import runtime
from foveal.cli import COMMANDS, main
from foveal.cli import info as info_command

CLEAN = runtime.KernelReport(
    name="example",
    seconds=1.5,
    cached=False,
    registers=168,
    spill_bytes=0,
    stack_bytes=0,
    serialized_wgmma=False,
)


def command(*arguments, python_options=(), **environment):
    line = [sys.executable, *python_options, "-m", "foveal", *arguments]
    return subprocess.run(line, env={**os.environ, **environment}, capture_output=True, text=True, check=True)


def test_help_names_every_command_without_loading_one():
    done = command("--help", python_options=["-X", "importtime"])
    assert all(name in done.stdout for name in COMMANDS)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "foveal.cli" in imported
    assert not imported & {
        "matplotlib",
        "chardet",
        "foveal.cli.bench.case",
        "foveal.cli.train.loop",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "COMMAND"),
        (["train", "--steps", "0"], "positive whole number"),
        (["train", "--microbatches", str(2**63)], "below 2^63"),
        (["train", "--encoding", "klingon"], "unknown encoding"),
        (["precompile", "--head-dims", "128x64"], "such as 128 or 192/128"),
        (["precompile", "--index-heads", "64"], "such as 64x128"),
        (["precompile", "--arch", "hopper"], "such as sm_90a"),
        *((["precompile", "--arch", arch], "--arch") for arch in ("sm_75", "sm_90", "sm_100a")),
        (["precompile", "--target-heads", "0x576"], "--target-heads"),
        (["precompile", "--spill-limit", "-1"], "--spill-limit"),
        (["train", "--encoding", "base64"], "not a text encoding"),
    ],
)
def test_usage_errors_say_what_is_accepted(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


def test_asking_for_a_missing_gpu_gets_a_message(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "--device", "cuda"]) == 1
    assert "finds no GPU" in capsys.readouterr().err


def test_precompile_fills_the_cache_that_info_shows(tmp_path):
    cache = {"FOVEAL_CACHE_DIR": str(tmp_path)}
    table = command("precompile", "--families", "flash_attention", "--head-dims", "64", **cache).stdout
    kernels = table.count(" s |")
    assert kernels > 0
    assert f"{kernels} kernels for sm_90a, 0 of them cached already, in {tmp_path}" in table
    info = command("info", "--kernels", **cache).stdout
    assert foveal.__version__ in info
    assert f"{tmp_path} ({kernels} kernels for sm_90a" in info


def test_a_kernel_that_does_not_compile_raises_with_the_log(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FOVEAL_NVRTC_FLAGS", "--pre-include=absent.cuh")
    with pytest.raises(foveal.CompileError, match=r"(?s)cannot compile \S.* for sm_90a.*absent\.cuh"):
        runtime.precompile_flash_attention(torch.bfloat16, 64, 64)
    assert main(["precompile", "--families", "flash_attention", "--head-dims", "64"]) == 1
    assert "absent.cuh" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_precompile_refuses_a_head_size_that_has_no_kernel(capsys):
    assert main(["precompile", "--families", "flash_attention", "--head-dims", "520"]) == 1
    assert "520" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        "--head-dims 64 513",
        "--head-dims 128/0",
        "--expanded-dims 520",
        "--latent-dims 128/256",
        "--latent-dims 576",
        "--latent-dims 576/100",
        "--index-heads 64x264",
        "--target-heads 128x580",
        "--arch sm_85",
    ],
)
def test_precompile_names_a_bad_option_before_it_compiles_anything(monkeypatch, tmp_path, capsys, options):
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path))
    before = runtime.kernel_stats().compiled
    assert main(["precompile", *options.split()]) == 1
    assert options.split()[0] in capsys.readouterr().err
    assert runtime.kernel_stats().compiled == before


def test_precompile_checks_the_cache_before_it_compiles_anything(monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path / "file" / "cache"))
    before = runtime.kernel_stats().compiled
    assert main(["precompile"]) == 1
    assert "give FOVEAL_CACHE_DIR another path" in capsys.readouterr().err
    assert runtime.kernel_stats().compiled == before


def test_precompile_takes_the_indexers_heads(monkeypatch, capsys):
    assert main(["precompile", "--families", "indexer", "--index-heads", "65x128"]) == 1
    assert "65" in capsys.readouterr().err
    calls = []
    monkeypatch.setattr(runtime, "precompile_indexer", lambda *call: calls.append(call) or [CLEAN])
    assert main(["precompile", "--families", "indexer", "--target-heads", "16x160"]) == 0
    assert calls == [(torch.bfloat16, 64, 128, 16, 160, "sm_90a")]


@pytest.mark.parametrize(("option", "alibis"), [([], [False]), (["--alibi", "both"], [False, True])])
def test_precompile_covers_every_combination_and_lists_a_kernel_once(monkeypatch, capsys, option, alibis):
    calls = []
    monkeypatch.setattr(
        runtime, "precompile_flash_attention", lambda *call, alibi: calls.append((*call, alibi)) or [CLEAN]
    )
    options = ["--dtypes", "bf16", "fp16", "--head-dims", "64", "192/128", "--softcap", "both", "--check"]
    assert main(["precompile", "--families", "flash_attention", *options, *option]) == 0
    assert len(set(calls)) == len(calls) == 8 * len(alibis)
    assert all((torch.float16, 192, 128, True, "sm_90a", alibi) in calls for alibi in alibis)
    assert capsys.readouterr().out.count("| example") == 1


@pytest.mark.parametrize(
    ("fault", "message"), [({"spill_bytes": 8}, "spills 8 bytes"), ({"serialized_wgmma": True}, "serialised")]
)
def test_check_fails_on_a_slow_kernel(monkeypatch, capsys, fault, message):
    monkeypatch.setattr(runtime, "precompile_flash_attention", lambda *_, alibi: [replace(CLEAN, **fault)])
    assert main(["precompile", "--families", "flash_attention"]) == 0
    assert main(["precompile", "--families", "flash_attention", "--check"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("limit", "status"), [("0", 1), ("7", 1), ("8", 0)])
def test_check_allows_spills_up_to_a_limit(monkeypatch, limit, status):
    monkeypatch.setattr(
        runtime, "precompile_flash_attention", lambda *_, alibi: [replace(CLEAN, spill_bytes=8)]
    )
    assert main(["precompile", "--families", "flash_attention", "--check", "--spill-limit", limit]) == status


HOPPER = runtime.DeviceProperties("H100", 90, 132, 2**36, 2**25, 2**17)
CUDA_12 = {"cuda_driver_version": "12.8", "torch": "12.8", "nvrtc_version": "12.8.93"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, None),
        ({"devices": [], "cuda_driver_version": None, "card": "0x8086", "torch": None}, None),
        ({"devices": [], "cuda_driver_version": None}, "docker run --gpus all"),
        ({"devices": [], "cuda_driver_version": None, "visible": ""}, "unset CUDA_VISIBLE_DEVICES"),
        ({"cuda_driver_version": "12.6"}, "apt install nvidia-driver-580"),
        ({"cuda_driver_version": "12.8"}, "whl/cu128`, or install NVIDIA's driver"),
        (CUDA_12, None),
        (CUDA_12 | {"cuda_driver_version": "13.0"}, None),
        (CUDA_12 | {"nvrtc_version": "13.0.88"}, 'pip install "nvidia-cuda-nvrtc-cu12==12.8.*"'),
        (CUDA_12 | {"cublas_version": None}, 'pip install "nvidia-cublas-cu12"'),
        ({"devices": [replace(HOPPER, compute_capability=75)]}, "Ampere"),
        ({"torch": None}, 'pip install --force-reinstall "torch'),
        ({"torch": "12.6", "nvrtc_version": None}, "built for CUDA 12.6"),
        ({"nvrtc_version": None}, 'pip install "nvidia-cuda-nvrtc==13.0.*"'),
        ({"cache_directory": Path(__file__, "cache")}, "export FOVEAL_CACHE_DIR="),
    ],
)
def test_info_names_what_is_missing(change, expected, tmp_path, monkeypatch, capsys):
    change, card = dict(change), tmp_path / "devices" / "0000:01:00.0"
    card.mkdir(parents=True)
    (card / "vendor").write_text(change.pop("card", "0x10de") + "\n")
    (card / "class").write_text("0x030200\n")
    monkeypatch.setattr(info_command, "_PCI_DEVICES", card.parent)
    monkeypatch.setattr(torch.version, "cuda", change.pop("torch", "13.0"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if "visible" in change:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", change.pop("visible"))
    healthy = runtime.Info("0.1.0", "13.0.88", "13.0", tmp_path / "new" / "cache", [], [HOPPER], "13.1.0")
    monkeypatch.setattr(runtime, "info", lambda: replace(healthy, **change))
    assert main(["info"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("Problem") == shown.count("to mend it") == (expected is not None)
    assert expected is None or expected in shown


@pytest.mark.parametrize(
    ("found", "chosen", "is_problem"),
    [("cudnn", "", False), ("portable", "", True), ("portable", "portable", False)],
)
def test_info_names_a_missing_cudnn_on_blackwell(found, chosen, is_problem, tmp_path, monkeypatch, capsys):
    gpus = [replace(HOPPER, compute_capability=100)]
    monkeypatch.setattr(
        runtime, "info", lambda: runtime.Info("0.1.0", "13.0.88", "13.0", tmp_path, [], gpus, "13.1.0")
    )
    monkeypatch.setattr(runtime, "gpu_backend", lambda _: found)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("FOVEAL_GPU_BACKEND", chosen)
    assert main(["info"]) == 0
    assert ('pip install "nvidia-cudnn-cu13>=9.19' in capsys.readouterr().out) == is_problem


def test_info_says_how_to_install_an_optional_package(monkeypatch, capsys):
    monkeypatch.setitem(info_command._OPTIONAL, "not-a-package", "foveal.example")
    main(["info"])
    assert 'not installed; for foveal.example, `pip install "not-a-package"`' in capsys.readouterr().out
