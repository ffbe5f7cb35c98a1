"""Which route a layer's attention takes, and that the routes of sparse attention give the same result."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import foveal
from foveal.layers.mla.route import ABSORBED, EXPANDED, MIXED, choose_route
from foveal.ops import core
from harness import assert_identical, int32
from layer_cases import assert_near, full_step, make_layer, normal

DEEPSEEK_HEADS = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 512}
GLM_HEADS = {"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "kv_lora_rank": 512}


def assert_routes_agree(device, expanded_tokens, hidden, dout, sizes=None, **options):
    __tracebackhide__ = True
    absorbed, mixed = (
        full_step(
            make_layer(device, expanded_tokens=count, **(sizes or {})),
            hidden,
            dout,
            return_indices=True,
            **options,
        )
        for count in (0, expanded_tokens)
    )
    assert_identical({"indices": mixed.pop("indices")}, {"indices": absorbed.pop("indices")})
    assert not torch.equal(mixed["out"], absorbed["out"]), "the other route was not taken"
    assert_near(mixed, absorbed, hidden.dtype)


@pytest.mark.parametrize("expanded_tokens", [70, 201, 333, 1000])
def test_packed_documents(device, expanded_tokens):
    hidden, dout = normal(2, 480, device=device)
    hidden[190:201] = hidden[470:] = torch.nan
    packing = {
        "cu_seqlens": int32([0, 201, 201, 202, 470], device),
        "seqused": int32([190, 0, 1, 268], device),
    }
    assert_routes_agree(device, expanded_tokens, hidden, dout, **packing)


def test_tiles_that_a_route_skips_may_hold_anything(device):
    hidden, dout = normal(2, 1400, device=device)
    if device != "cpu":  # Scratch is cut from the blocks that these leave.
        [torch.full((size,), torch.nan, device=device) for size in (1 << 24, *[1 << 17] * 64)]
    packing = {
        "cu_seqlens": int32([5, 300, 1000, 1000, 1390], device),
        "seqused": int32([295, 690, 0, 200], device),
    }
    assert_routes_agree(device, 260, hidden, dout, **packing)


@pytest.mark.parametrize("expanded_tokens", [100, 140])
def test_a_batch(device, expanded_tokens):
    assert_routes_agree(device, expanded_tokens, *normal(2, 3, 140, device=device))


@pytest.mark.parametrize("heads", [DEEPSEEK_HEADS, GLM_HEADS], ids=["deepseek", "glm"])
def test_many_tiles_of_keys(gpu, heads):
    sizes = heads | {"index_topk": 300}
    assert_routes_agree(gpu, 4500, *normal(2, 4700, device=gpu), sizes)


@pytest.mark.parametrize("expanded_tokens", [40, 100])
@pytest.mark.parametrize("mode", ["sparse", "frozen", "warmup"])
def test_queries_are_rotated_in_place_only_if_nothing_sees_them(device, mode, expanded_tokens, monkeypatch):
    hidden, dout = normal(2, 100, device=device)
    layers = [make_layer(device, expanded_tokens=expanded_tokens, deterministic=True) for _ in range(2)]
    seen, rotations, rotate = [], [], core.rotate_in_place
    monkeypatch.setattr(core, "rotate_in_place", lambda scores: rotations.append(1) or rotate(scores))
    hook = layers[1].linear_q_up_proj.register_forward_hook(
        lambda _, __, q: seen.extend([q, q.clone()]) or hook.remove()
    )
    for layer in layers:
        layer.indexer_mode = mode
    assert_identical(*(full_step(layer, hidden, dout) for layer in layers))
    assert len(rotations) == (mode != "warmup")  # The dense loss reads them afterwards.
    assert torch.equal(*seen)


def test_a_function_mode_may_keep_the_queries(device, monkeypatch):
    (hidden,), layer = normal(1, 100, device=device), make_layer(device, expanded_tokens=100)
    seen, rotations, rotate = [], [], core.rotate_in_place
    monkeypatch.setattr(core, "rotate_in_place", lambda scores: rotations.append(1) or rotate(scores))

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.mm:
                seen.append((result, result.clone()))
            return result

    with Recorder():
        layer(hidden)
    assert seen
    assert all(torch.equal(*pair) for pair in seen)
    with torch.device(device):  # This mode keeps nothing.
        layer(hidden)
    assert len(rotations) == 1


def test_a_checkpoint_may_recompute_the_queries_under_another_mode(device):
    hidden, dout = normal(2, 100, device=device)
    layer = make_layer(device, expanded_tokens=100, deterministic=True)
    hidden.requires_grad_()
    expected = torch.autograd.grad(layer(hidden)[0], hidden, dout)[0]
    out, _ = checkpoint(layer, hidden, use_reentrant=False)
    with FlopCounterMode(display=False):
        out.backward(dout)
    assert_identical({"dhidden": hidden.grad}, {"dhidden": expected})


def test_a_callers_selection_keeps_its_repeats(device):
    hidden, dout = normal(2, 40, device=device)
    indices = torch.arange(40, device=device)[:, None] // int32([1, 2, 2, 2], device)
    layers = [make_layer(device, expanded_tokens=count) for count in (0, 40)]
    assert_identical(*(full_step(layer, hidden, dout, indices=indices) for layer in layers))


@pytest.mark.parametrize(
    ("fields", "call", "expected"),
    [
        ({}, {}, (EXPANDED, 0, 0)),
        ({"absorb": True}, {}, (ABSORBED, 0, 0)),
        ({"v_head_dim": 264}, {}, (ABSORBED, 0, 0)),
        ({"v_head_dim": 100}, {}, (ABSORBED, 0, 0)),
        ({"kv_lora_rank": 64}, {}, (ABSORBED, 0, 0)),
        ({"kv_lora_rank": 64, "absorb": False}, {}, (EXPANDED, 0, 0)),
        ({}, {"ranks": 4}, (EXPANDED, 0, 6144)),
        ({"absorb": False}, {"ranks": 4}, (EXPANDED, 0, 0)),
        ({"index_topk": 2048}, {}, (MIXED, 8192, 0)),
        ({"index_topk": 2048}, {"on_gpu": False}, (ABSORBED, 0, 0)),
        ({"index_topk": 200}, {}, (ABSORBED, 0, 0)),
        ({"index_topk": 2048, "absorb": True}, {}, (ABSORBED, 0, 0)),
        ({"index_topk": 2048, "absorb": False, "v_head_dim": 264}, {}, (ABSORBED, 0, 0)),
        ({"index_topk": 2048, "expanded_tokens": 0}, {}, (ABSORBED, 0, 0)),
        ({"index_topk": 2048, "expanded_tokens": 10**30}, {"on_gpu": False}, (MIXED, 2**30, 0)),
        ({"index_topk": 2048, "expanded_tokens": 70}, {"may_repeat": True}, (ABSORBED, 0, 0)),
        ({"index_topk": 2048, "expanded_tokens": 70}, {"ranks": 2}, (ABSORBED, 0, 0)),
    ],
)
def test_the_choice_at_deepseeks_sizes(fields, call, expected):
    config = foveal.MLAConfig(**fields)
    assert choose_route(config, sparse="index_topk" in fields, **{"on_gpu": True} | call) == expected


def test_each_call_logs_its_route(device, monkeypatch, capfd):
    layer, hidden = make_layer(device, expanded_tokens=9), normal(20, device=device)
    layer(hidden)
    assert "route" not in capfd.readouterr().err
    monkeypatch.setenv("FOVEAL_LOG", "1")
    for layer.indexer_mode in ("sparse", "warmup"):
        layer(hidden)
    assert [line for line in capfd.readouterr().err.splitlines() if "MLA route" in line] == [
        "foveal: sparse MLA route: mixed, with up to 9 leading tokens expanded",
        "foveal: dense MLA route: expanded",
    ]


@pytest.mark.usefixtures("compiler")
def test_a_compiled_layer_follows_its_configuration(device):
    graphs, layer = [], make_layer(device, expanded_tokens=0)

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for layer.config.expanded_tokens in (0, 9, 15):
        for length in (23, 37):
            hidden = normal(length, device=device)
            assert_identical({"out": compiled(hidden)[0]}, {"out": layer(hidden)[0]})
    assert ["mixed_attention" in code for code in graphs] == [False, True, True]


def test_more_heads_than_are_expanded_at_once():
    """On the CPU, the expanded keys and values of these take two groups."""
    hidden, dout = normal(2, 700, device="cpu")
    packing = {"cu_seqlens": int32([0, 150, 400, 700], "cpu")}
    assert_routes_agree("cpu", 200, hidden, dout, {"num_attention_heads": 33}, **packing)
