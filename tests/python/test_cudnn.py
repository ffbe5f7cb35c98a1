"""The cudnn back end, forced on whatever GPU there is."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import foveal
from flash_cases import dense, packed
from foveal import runtime
from harness import FP16, assert_identical, padded_rows, permuted

pytestmark = pytest.mark.skipif((torch.backends.cudnn.version() or 0) < 91900, reason="needs cuDNN 9.19")


@pytest.fixture
def back_ends(gpu, monkeypatch, capfd):
    """A function that tells the back ends of the calls since it was last called."""
    monkeypatch.setenv("FOVEAL_GPU_BACKEND", "cudnn")
    monkeypatch.setenv("FOVEAL_LOG", "1")

    def since():
        lines = capfd.readouterr().err.splitlines()
        print(*[line for line in lines if "runs on the portable" in line], sep="\n")
        return [line.split()[-3] for line in lines if line.endswith(" back end")]

    return since


def test_it_is_the_default_on_blackwell_for_data_centres(monkeypatch):
    monkeypatch.delenv("FOVEAL_GPU_BACKEND", raising=False)
    assert [runtime.gpu_backend(n) for n in (100, 103, 120)] == ["cudnn", "cudnn", "portable"]
    monkeypatch.setenv("FOVEAL_GPU_BACKEND", "portable")
    assert runtime.gpu_backend(100) == "portable"


TAKEN = {
    "full": {"queries": 300, "keys": 77, "heads": (3, 3)},
    "causal_gqa": {"queries": 333, "keys": 333, "widths": (128, 128), "causal": True},
    "last_queries": {"queries": 130, "keys": 515, "causal": True, "softmax_scale": 0.3},
    "window": {"queries": 500, "keys": 500, "window_size": (100, 0), "batch": 1, "heads": (4, 1)},
    "two_sides": {"queries": 200, "keys": 321, "window_size": (37, 5), "widths": (72, 72)},
    "latent": {"queries": 257, "keys": 257, "widths": (192, 128), "causal": True, "heads": (1, 1)},
}


@pytest.mark.parametrize("settings", TAKEN.values(), ids=TAKEN)
def test_is_accurate(gpu, back_ends, settings):
    dense(gpu, **settings).check()
    assert back_ends() == ["cudnn", "cudnn"]


@pytest.mark.parametrize("name", ["full", "causal_gqa"])
def test_every_score_far_below_zero(gpu, back_ends, name):
    """A key past the end of a tile has a score of 0, which would overflow unless it is masked."""
    case = dense(gpu, **TAKEN[name])
    case.inputs["q"].mul_(0.1).add_(5)
    case.inputs["k"].mul_(0.1).sub_(5)
    case.check()
    assert back_ends() == ["cudnn", "cudnn"]


def test_lengths_and_strides_do_not_share_a_plan(gpu, back_ends):
    for length in (128, 129, 640):
        case = dense(gpu, length, length, widths=(128, 128), causal=True)
        for layout in (torch.clone, lambda x: permuted(x, -3, -2), lambda x: padded_rows(x, 8)):
            case.map(layout).check()
    assert set(back_ends()) == {"cudnn"}


def test_runs_in_graphs_streams_and_threads(gpu, back_ends):
    case = dense(gpu, 200, 200, widths=(128, 128), causal=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # The shape is new, so this plans too.
        captured = case.run()
    case.inputs["q"].normal_()
    graph.replay()
    expected = case.check(captured)

    def on_a_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return case.forward()[0].cpu()

    with ThreadPoolExecutor(4) as pool:
        for out in pool.map(on_a_stream, range(16)):
            assert_identical({"out": out}, {"out": expected["out"].cpu()})
    assert set(back_ends()) == {"cudnn"}


LEFT = {
    "packed": (lambda gpu: packed(gpu, [0, 70, 200], causal=True), "portable"),
    "sink": (lambda gpu: dense(gpu, 70, 70, sink=True), "portable"),
    "keyless_rows": (lambda gpu: dense(gpu, 70, 20, causal=True), "portable"),
    "float16": (lambda gpu: dense(gpu, 70, 70, dtype=FP16), "portable"),
    "dlse": (lambda gpu: dense(gpu, 333, 333, causal=True, dlse=True), "cudnn"),
    "deterministic": (lambda gpu: dense(gpu, 333, 333, causal=True, deterministic=True), "cudnn"),
}


@pytest.mark.parametrize(("make", "forward"), LEFT.values(), ids=LEFT)
def test_leaves_what_it_cannot_promise(gpu, back_ends, make, forward):
    make(gpu).check()
    assert back_ends() == [forward, "portable"]


def test_an_expanded_tensor_is_left(gpu, back_ends):
    q, k, v = dense(gpu, 70, 70).inputs.values()
    foveal.flash_attn_func(q, k[:1].expand_as(k), v)
    assert back_ends() == ["portable"]


@pytest.mark.long
def test_each_notice_is_given_once(gpu, monkeypatch):
    monkeypatch.setenv("FOVEAL_GPU_BACKEND", "cudnn")
    program = """if True:
        import torch, foveal
        q = torch.ones(1, 70, 2, 64, device="cuda", dtype=torch.bfloat16)
        for _ in range(3):
            foveal.flash_attn_func(q, q, q, learnable_sink=q[0, 0, :, 0])
            foveal.cached_attention(q[:, :1], q, q)
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stderr.count("attention with a sink runs on the portable kernels") == 1
    assert result.stderr.count("its bits are not those of a forward that cuDNN takes") == 1
