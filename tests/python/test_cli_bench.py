"""`foveal bench`, on tiny cases."""

import json
import math
import sys
import types
from dataclasses import dataclass, replace

import pytest
import torch

import csa_cases
from foveal import Blocks
from foveal.cli import main
from foveal.cli.bench import plan, runner, table, timing
from foveal.cli.bench.accuracy import relative_error
from foveal.cli.bench.case import Implementation
from foveal.cli.bench.results import CaseResult, Measurement, SuiteResult
from foveal.cli.bench.suites import (
    architectures,
    blocks,
    csa,
    decode,
    dense,
    growth,
    indexer,
    latent,
    layer,
    mla,
    model,
    overhead,
    sparse,
)
from layer_cases import CONFIG

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TINY = dense.Attention("tiny", (70, 70), 4, 2, 64, 64, sized_for=DEVICE.type)
PACKED = dense.Attention("packed", (50, 0, 1, 33, 20), 4, 2, 64, 64, packed=True, sized_for=DEVICE.type)
LONG = dense.LongAttention("long", (300, 300), 4, 2, 64, 64, window=9, sized_for=DEVICE.type)
SPARSE = mla.LatentAttention("sparse", 16, 90, queries=40, slots=24, width=160, value_dim=128)
TOPK = indexer.Selection("topk", 70, 70, 4, 32, topk=20)
LAYER = layer.Layer("sparse-layer", 50, CONFIG, steps=1, delayed=True)
CASES = [
    TINY,
    PACKED,
    dense.Attention("full", (64,), 2, 2, 64, 64, causal=False),
    dense.Attention(
        "options", (70,), 2, 2, 64, 64, fp16=DEVICE.type == "cuda", window=9, softcap=2.0, sink=0.5
    ),
    decode.Decoding("step", 2, 200, 4, 2, 64),
    decode.Decoding("paged", 2, 192, 4, 2, 64, queries=3, page=16),
    overhead.HostTime("host", (16,), 1, 1, 64, 64),
    overhead.FirstCall("first-call", (16,), 1, 1, 64, 64),
    SPARSE,
    mla.LatentAttention("unsorted", 16, 90, queries=40, slots=24, ascending=False, width=160, value_dim=128),
    mla.LatentAttention("causal", 16, 50, queries=40, slots=None, width=160, value_dim=128),
    sparse.BlockSparse("blocks", 90, 8, 2, 64, slots=5, block_size=4),
    TOPK,
    blocks.Selection("pooled", 72, Blocks(4, pooled=True, tail=True), 5, (1, 4, 32)),
    blocks.Selection("two-level", 72, Blocks(first=1, last=2, candidate_size=4), 9, (1, 4, 32), candidates=5),
    blocks.Loss("pooled-loss", 72, Blocks(4, pooled=True, tail=True), 5, (1, 4, 32), heads=(4, 2, 160)),
    blocks.Loss("maxima-loss", 72, Blocks(8, last=1), 3, (2, 1, 32), False, heads=(4, 2, 160)),
    indexer.Selection("topk-long", 70, 70, 4, 32, long=True, topk=20),
    indexer.Selection("topk-fp8", 70, 70, 4, 64, topk=20, quantize="fp8"),
    indexer.Loss("sparse-loss", 40, 90, 4, 32, slots=24, heads=16, width=160),
    indexer.Loss("dense-loss", 40, 50, 4, 32, slots=None, heads=16, width=160),
    indexer.Loss("long-loss", 70, 70, 4, 32, long=True, slots=None, heads=16, width=160),
    growth.Brief("brief", LONG),
    dense.LongAttention("long-full", (200, 200), 4, 2, 64, 64, causal=False),
    dense.Sustained("sustained", (70,), 2, 2, 64, 64),
    *(
        csa.CSAStep(kind, 50, replace(csa_cases.CONFIG, layer_type=kind), steps=1)
        for kind in csa.KINDS.values()
    ),
    LAYER,
    layer.PackedLayer("packed-layer", 100, replace(CONFIG, expanded_tokens=50), steps=1, length=50),
    layer.Layer("dense-layer", 50, replace(CONFIG, index_topk=None), steps=1),
]


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    for name, value in {"IDLE_SECONDS": 0, "TIMED_CALLS": 2, "WARM_UP_CALLS": 1, "HOST_CALLS": 2}.items():
        monkeypatch.setattr(timing, name, value)
    monkeypatch.setattr(timing, "SUSTAINED_SECONDS", 0.01)
    monkeypatch.setattr(latent, "CHUNK_QUERIES", 16)
    torch.manual_seed(0)


def measure(case, implementation):
    inputs = case.inputs(DEVICE)
    return runner.measure(case, implementation, inputs, case.checker(inputs), DEVICE)


def tampered(bind, name, change):
    """An implementation whose result `name` has gone through `change`."""

    def spoil(call):
        return lambda: {n: change(t.detach().clone()) if n == name else t for n, t in call().items()}

    return Implementation("peer", lambda inputs: {part: spoil(call) for part, call in bind(inputs).items()})


@pytest.mark.parametrize(
    ("case", "implementation"),
    [
        pytest.param(case, each, id=f"{case.name}-{each.name}")
        for case in CASES
        for each in case.implementations(DEVICE.type)
        if each.package in ("torch", "foveal", "transformers")
    ],
)
def test_implementations_pass_the_check_and_are_timed(case, implementation):
    measurement = measure(case, implementation)
    assert (measurement.status, measurement.reason) == ("ok", "")
    assert measurement.milliseconds
    assert all(part in implementation.timed and time > 0 for part, time in measurement.milliseconds.items())


@pytest.mark.long
@pytest.mark.parametrize("given", ["tokens", "positions", "padding"])
def test_a_compiled_model_passes_the_check_and_is_timed(compiler, given):
    case = model.ModelStep("tiny", 2, 40, 2, 64, given, steps=1, backend="eager")
    for implementation in case.implementations(DEVICE.type):
        test_implementations_pass_the_check_and_are_timed(case, implementation)


@pytest.mark.parametrize("value", [0, math.nan])
@pytest.mark.parametrize(
    ("case", "bind", "name"),
    [
        *(
            (PACKED, lambda inputs: PACKED.bind_flash("foveal", inputs), name)
            for name in ("out", "dq", "dk", "dv")
        ),
        *((SPARSE, SPARSE.bind_pytorch, name) for name in ("out", "dq", "dkv")),
    ],
)
def test_one_wrong_row_is_not_timed(case, bind, name, value):
    def spoil_row(tensor):
        tensor[5] = value
        return tensor

    measurement = measure(case, tampered(bind, name, spoil_row))
    assert (measurement.status, measurement.milliseconds) == ("wrong", {})
    assert measurement.reason.startswith(f"{name} is off")


@pytest.mark.parametrize("name", ["out", "dq", "dk", "dv"])
def test_a_wrong_end_of_a_long_sequence_is_not_timed(name):
    implementation = tampered(lambda inputs: LONG.bind_flash("foveal", inputs), name, lambda x: x.roll(1, 2))
    assert measure(LONG, implementation).reason.startswith(f"{name} is off")


@pytest.mark.parametrize("row", [[0] * 20, [-1] * 20, list(range(20)), list(range(51, 71))])
def test_a_wrong_selection_is_not_timed(row):
    def spoil_last_row(indices):
        indices[-1] = torch.tensor(row)
        return indices

    assert measure(TOPK, tampered(TOPK.bind_pytorch, "indices", spoil_last_row)).status == "wrong"


@pytest.mark.parametrize("name", ["out", "dhidden", "indices"])
def test_a_wrong_layer_is_not_timed(name):
    assert (
        measure(LAYER, tampered(LAYER.bind_foveal, name, lambda tensor: tensor.roll(1, 1))).status == "wrong"
    )


def test_a_result_of_the_wrong_shape_is_wrong():
    assert relative_error(torch.ones(4, 1), torch.ones(4, 3)) == math.inf


def test_the_cudnn_front_end_gets_a_consistent_output_and_lse(monkeypatch):
    def backward(q, kv, out, dout, lse, sink, indices, softmax_scale):
        q, keys, out, dout = q.float(), kv.float()[indices], out.float(), dout.float()
        p = (q @ keys.mT * softmax_scale - torch.logaddexp(lse, sink)[..., None]).exp()
        ds = p * (dout @ keys[..., :128].mT - (out * dout).sum(-1, keepdim=True)) * softmax_scale
        rows = ds.mT @ q + torch.nn.functional.pad(p.mT @ dout, (0, 32))
        dkv = q.new_zeros(kv.shape).index_add_(0, indices.flatten(), rows.flatten(0, 1))
        return {"dq": ds @ keys, "dkv": dkv}

    namespace = types.SimpleNamespace(sparse_attention_backward_wrapper=backward)
    monkeypatch.setitem(sys.modules, "cudnn", types.SimpleNamespace(DSA=namespace))
    measurement = measure(SPARSE, Implementation("peer", SPARSE.bind_cudnn_frontend))
    assert (measurement.status, list(measurement.milliseconds)) == ("ok", ["backward"])


def test_operations_count_visible_pairs():
    assert dense.Attention("x", (3, 0, 2), 2, 1, 16, 8).operations() == {
        "forward": 18 * 48,
        "backward": 18 * 128,
    }
    assert latent.count_pairs(3, 5, None) == 3 + 4 + 5
    assert sum(dense.PACKED_LENGTHS) == sum(dense.SHORT_LENGTHS) == 32768


def test_the_ratio_compares_like_with_like():
    times = {"foveal": {"forward": 1, "backward": 3}, "foveal-det": {"backward": 6}}
    case = CaseResult("x", "", {}, [Measurement(name, milliseconds=time) for name, time in times.items()])
    assert case.our_ratio(Measurement("peer", milliseconds={"forward": 4, "backward": 4})) == 0.5
    assert case.our_ratio(Measurement("peer", milliseconds={"forward": 4})) == 0.25
    assert case.our_ratio(Measurement("peer-det", milliseconds={"backward": 4})) == 1.5


def test_the_summary_takes_the_fastest_complete_peer():
    def case(name, **times):
        passes = ("forward", "backward")
        return CaseResult(
            name,
            "",
            {},
            [Measurement(n, milliseconds=dict(zip(passes, t, strict=False))) for n, t in times.items()],
        )

    cases = [
        case("a", foveal=(1, 1), slow=(4, 4), fast=(1, 3), partial=(0.1,), refused=()),
        case("b", foveal=(1, 3), peer=(1, 1)),
        case("alone", foveal=(1, 1)),
    ]
    assert table.summary(SuiteResult("x", "", cases)).endswith(
        "2 of 3 cases: geometric mean 1.00, worst 2.00 (`b`)."
    )


def test_every_architecture_has_a_peer_in_pytorch_even_when_quick():
    (suite,) = plan.select(["architectures"], None, None, "cuda", quick=True)
    assert len({case.name for case in suite.cases}) == len(architectures.CASES)
    for case, runs in suite.cases.items():
        assert case.heads % case.kv_heads == 0
        assert [each.name for each in runs if each.package in ("foveal", "torch")] == [
            "foveal",
            "cudnn" if case.window is None else "varlen_attn",
        ]


def test_a_quick_run_says_so_and_makes_fewer_calls(monkeypatch, tmp_path):
    monkeypatch.setattr(dense, "CASES", [TINY, LONG])
    assert main(["bench", "dense", "--quick", "-o", str(tmp_path)]) == 0
    text = (tmp_path / "run-001" / "results.md").read_text()
    assert "; --quick" in text
    assert "foveal-det" not in text
    calls = []
    with timing.method(quick=True):
        timing.steady_ms(lambda: calls.append(0), DEVICE)
    assert len(calls) == 1 + timing.QUICK_CALLS


def test_the_plan_follows_the_device_and_the_patterns():
    def chosen(*arguments):
        return {
            c.name: [i.name for i in runs] for s in plan.select(*arguments) for c, runs in s.cases.items()
        }

    assert chosen([], None, None, "cpu") == {"cpu": ["foveal", "foveal-det", "sdpa"]}
    assert chosen(["dense"], ["d128c*", "short"], ["cudnn", "varlen_attn"], "cuda") == {
        "d128c": ["cudnn"],
        "d128c2k": ["cudnn"],
        "short": ["varlen_attn"],
    }
    assert "topk-32k" in plan.describe(plan.select([], None, None, "cuda"))


def test_runs_are_written_side_by_side_and_can_be_redrawn(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(dense, "CASES", [TINY])
    assert main(["bench", "dense", "-i", "foveal", "-o", str(tmp_path)]) == 0
    first = tmp_path / "run-001"
    files = {path.name: path.read_bytes() for path in first.iterdir()}
    (measurement,) = json.loads(files["results.json"])["suites"][0]["cases"][0]["measurements"]
    assert measurement["status"] == "ok"
    assert files["chart.png"].startswith(b"\x89PNG")
    (row,) = (line for line in files["results.md"].decode().splitlines() if line.startswith("| tiny"))
    assert row in capsys.readouterr().out

    assert main(["bench", "--redraw", str(first / "results.json"), "-o", str(tmp_path)]) == 0
    for folder in (first, tmp_path / "run-002"):
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == files


@dataclass(frozen=True)
class Raising(dense.Attention):
    """foveal, then an implementation that raises."""

    culprit: str = ""
    error: type = RuntimeError

    def implementations(self, device_type):
        def bind(inputs):
            raise self.error("no such kernel")

        return [super().implementations(device_type)[0], Implementation(self.culprit, bind)]


@pytest.mark.parametrize(
    ("culprit", "error", "status", "line"),
    [
        ("peer", RuntimeError, 0, "peer, refused: RuntimeError: no such kernel"),
        ("foveal-det", RuntimeError, 1, "foveal-det, failed: RuntimeError: no such kernel"),
        ("peer", KeyboardInterrupt, 130, "| tiny | foveal"),
    ],
)
def test_what_was_measured_survives_an_error(monkeypatch, tmp_path, culprit, error, status, line):
    monkeypatch.setattr(dense, "CASES", [Raising(**vars(TINY), culprit=culprit, error=error)])
    assert main(["bench", "dense", "-o", str(tmp_path)]) == status
    assert line in (tmp_path / "run-001" / "results.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nonsense"], "no suite matches 'nonsense'"),
        (["mla"], "need a GPU"),
        (["-c", "d128c"], "no cpu case matches 'd128c'; choose from cpu"),
        (["-i", "fa9"], "no installed implementation matches 'fa9'"),
        (["-o", "other.json"], "is a file"),
        (["-o", "other.json/runs"], "give --output another path"),
        (["--redraw", "missing.json"], "missing.json"),
        (["--redraw", "other.json"], "is not the results.json of a run"),
    ],
)
def test_bad_arguments_get_a_message(monkeypatch, tmp_path, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text("[1, 2]")
    assert main(["bench", "--device", "cpu", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["other.json"]
