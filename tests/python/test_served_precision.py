"""Quantised indexers and DeepSeek-V4's FP8 keys, against tables of the formats and a Hadamard matrix."""

import copy
import math
import pickle

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import csa_cases
import formulas
import foveal
import layer_cases
from foveal.layers import quantize_index
from foveal.ops import rounding
from harness import BF16, FP32, assert_identical, usual_dtype
from layer_cases import assert_near, full_step, normal, padded_batch
from ranks import run_on_ranks

RECIPES = ["fp8", "mxfp4"]
LAYERS = {
    "mla": (layer_cases, {"index_quantize": "fp8"}),
    "mla warmup": (layer_cases, {"index_quantize": "mxfp4", "mode": "warmup"}),
    "csa": (csa_cases, {"index_quantize": "mxfp4", "kv_quantize": "fp8"}),
    "hca": (csa_cases, {"kv_quantize": "fp8", "layer_type": csa_cases.HEAVY}),
}


def make_layer(kind, device):
    cases, options = LAYERS[kind]
    return cases.make_layer(device, **options)


def coarse(*shape, device, dtype):
    """Their Hadamard sums are exact in float32, so that no rounding hangs on the order of a sum."""
    return (torch.randn(shape, device=device) * 32).round().div(32).to(dtype)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("width", [16, 128, 256])
def test_the_values_are_those_of_the_recipe(device, recipe, dtype, width, monkeypatch):
    monkeypatch.setattr(rounding, "_CHUNK_ELEMENTS", 1000)
    magnitudes = 2.0 ** torch.arange(-24, 9, device=device)[:, None, None]
    x = (coarse(33, 3, width, device=device, dtype=FP32) * magnitudes).to(dtype).transpose(0, 1)
    x[0, 0] = 0
    assert torch.equal(quantize_index(x, recipe), formulas.served(x, recipe))


@pytest.mark.parametrize("recipe", RECIPES)
def test_ties_and_the_steps_of_the_scale(device, recipe):
    table, block = (formulas.E4M3, 128) if recipe == "fp8" else (formulas.E2M1, 32)
    every = torch.arange(0x3800, 0x4400, dtype=torch.int16, device=device).view(BF16)
    x = torch.stack([every, -every, torch.full_like(every, table[-1]), 0 * every], 1)
    assert torch.equal(quantize_index(x, recipe, rotate=False), formulas.rounded(x, table, block, 1e-4))


@pytest.mark.parametrize("recipe", RECIPES)
def test_what_is_not_finite_stays_in_its_row(device, recipe):
    x = torch.randn(4, 64, device=device).half()
    x[0, 3], x[1, 5], x[2, 0] = math.inf, math.nan, 65504
    out = quantize_index(x, recipe)
    assert out[:2].isnan().all() and torch.equal(out[2:], quantize_index(x[2:], recipe))
    assert quantize_index(x[2:], recipe, rotate=False).isfinite().all()


def operands(tokens, keys, device):
    like = {"device": device, "dtype": usual_dtype(device)}
    return coarse(tokens, 8, 64, **like), coarse(keys, 64, **like), torch.randn(tokens, 8, device=device) / 16


def select_and_learn(index_q, index_k, weights, q, kv, recipe, rounds=lambda x, _: x):
    leaves = [x.detach().requires_grad_() for x in (index_q, index_k, weights)]
    given = rounds(leaves[0], recipe), rounds(leaves[1], recipe), leaves[2]
    options = {} if rounds is formulas.served else {"quantize": recipe}
    indices = foveal.indexer_topk(*given, 7, **options)
    _, lse = foveal.mla_attention(q, kv, indices, softmax_scale=0.1, v_dim=64, return_lse=True)
    loss = foveal.indexer_loss(*given, q, kv, lse, indices, softmax_scale=0.1, deterministic=True, **options)
    grads = torch.autograd.grad(loss.sum(), leaves)
    return {"indices": indices, "loss": loss, **dict(zip(("dq", "dk", "dweights"), grads, strict=True))}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("tokens", "keys"), [(60, 90), (0, 9), (9, 0), (0, 0)])
def test_the_selection_and_the_loss(device, recipe, tokens, keys):
    index_q, index_k, _ = inputs = operands(tokens, keys, device)
    actual = select_and_learn(*inputs, index_q, index_k, recipe)
    expected = select_and_learn(*inputs, index_q, index_k, recipe, formulas.served)
    assert torch.equal(actual["indices"], expected["indices"]) and torch.equal(
        actual["loss"], expected["loss"]
    )
    assert_near(actual, expected, index_q.dtype)
    assert torch.equal(actual["indices"], foveal.indexer_topk(*inputs, 7)) == (tokens * keys == 0)


@pytest.mark.parametrize(
    ("heads", "width", "dtype"), [(64, 128, BF16), (24, 64, torch.float16), (4, 32, BF16)]
)
def test_a_selection_in_fp8(device, heads, width, dtype):
    """Hopper's FP8 tensor cores keep about 13 bits of a sum, so near-ties may fall either way."""
    torch.manual_seed(0)
    index_q, index_k = (
        (torch.randn(*rows, width) * 2.0 ** torch.randint(-3, 3, (*rows, 1))).to(device, dtype)
        for rows in ((70, heads), (333,))
    )
    index_k[200:260] = index_k[100:160]
    weights = torch.randn(70, heads, device=device)
    indices = foveal.indexer_topk(index_q, index_k, weights, 100, quantize="fp8").long()
    q, k = (quantize_index(x, "fp8").double() for x in (index_q, index_k))
    scores = formulas.index_scores(q, k, weights.double(), True)
    visible = torch.ones_like(scores, dtype=torch.bool).tril(333 - 70)
    chosen = torch.zeros_like(visible).scatter(1, indices, True)
    assert (chosen & visible).sum(1).eq(100).all()
    assert (chosen[:, 100:160] >= chosen[:, 200:260]).all(), "a tie went to the higher index"
    gap = scores.where(visible & ~chosen, -math.inf).amax(1) - scores.where(chosen, math.inf).amin(1)
    assert (gap <= 2**-10 * scores.abs().amax(1)).all()
    last = q[-3:].to(dtype), k.to(dtype), weights[-3:]
    alone = foveal.indexer_topk(*last, 100, quantize="fp8", prequantized=True)
    assert torch.equal(alone, indices[-3:].int())


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("width", "dtype"), [(128, BF16), (32, torch.float16)])
def test_a_gpu_rounds_to_the_same_bits_as_the_cpu(gpu, recipe, width, dtype):
    every = torch.randint(-(2**15), 2**15, (999, width), dtype=torch.int16).view(dtype)
    exponents = torch.linspace(-140, 127, 3000)[:, None]
    x = torch.cat([every, every.nan_to_num(), (torch.randn(3000, width) * 2**exponents).to(dtype)])
    for rotate in (True, False):
        actual, expected = (quantize_index(each, recipe, rotate=rotate) for each in (x.to(gpu), x))
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_autocast_comes_before_the_rotation(device):
    index_q, index_k, weights = torch.randn(40, 8, 64), torch.randn(40, 64), torch.randn(40, 8)
    index_q, index_k, weights = (x.to(device) for x in (index_q, index_k, weights))
    with torch.autocast(index_q.device.type, BF16):
        actual = foveal.indexer_topk(index_q, index_k, weights, 5, quantize="mxfp4")
    assert torch.equal(
        actual, foveal.indexer_topk(index_q.to(BF16), index_k.to(BF16), weights, 5, quantize="mxfp4")
    )


def test_bad_options_are_refused():
    index_q, index_k, weights = operands(4, 4, "cpu")
    with pytest.raises(ValueError, match="quantize is 'int8'"):
        foveal.indexer_topk(index_q, index_k, weights, 2, quantize="int8")
    with pytest.raises(ValueError, match=r"is 48;.*a power of two"):
        foveal.indexer_topk(index_q[..., :48], index_k[:, :48], weights, 2, quantize="fp8")
    with pytest.raises(TypeError, match="got list"):
        foveal.indexer_topk(index_q, [], weights, 2, quantize="fp8")
    with pytest.raises(ValueError, match="index_head_dim is 96"):
        foveal.MLAConfig(index_topk=8, index_head_dim=96, index_quantize="fp8")
    with pytest.raises(ValueError, match="kv_quantize is 'mxfp4'"):
        foveal.CSAConfig(kv_quantize="mxfp4")


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_against_the_formula(kind):
    """Only in float32. A last bit can still change a rounding, but then of one value in many thousands."""
    torch.manual_seed(0)
    cases, layer, (hidden, dout, options) = LAYERS[kind][0], make_layer(kind, "cpu"), padded_batch("cpu")
    actual = full_step(layer, hidden, dout, return_indices=True, **options)
    indices = actual.pop("indices", None)
    given = None if layer.indexer_mode == "warmup" else indices
    exact = cases.exact_step(layer, hidden, dout, indices=given, **options)
    layer.config.index_quantize = None
    assert indices is None or not torch.equal(indices, layer(hidden, return_indices=True, **options)[2])
    if cases is csa_cases:
        layer.config.kv_quantize = None
    unrounded = cases.exact_step(layer, hidden, dout, indices=given, **options)
    assert actual.keys() == exact.keys()
    for name, value in exact.items():
        assert (actual[name] - value).norm() <= 2e-5 * value.norm() + 0.1 * (
            unrounded[name] - value
        ).norm(), name


@pytest.mark.parametrize("kind", [pytest.param("mla", marks=pytest.mark.long), "csa"])
def test_checkpointing_compilation_and_empty_work(device, kind, compiler):
    layer, (hidden, dout, options) = make_layer(kind, device), padded_batch(device)
    expected = full_step(layer, hidden, dout, **options)

    def recomputed(hidden, **options):
        return checkpoint(layer, hidden, use_reentrant=False, **options)

    for run in (recomputed, torch.compile(recomputed, fullgraph=True, backend="aot_eager", dynamic=True)):
        layer.zero_grad()
        actual = layer_cases.step(run, hidden, dout, **options) | layer_cases.gradients(layer)
        assert_near(actual, expected, hidden.dtype)
    layer.zero_grad()
    empty = full_step(layer, hidden[:0], dout[:0])
    assert empty.keys() == expected.keys() and not any(value.any() for value in empty.values())
    assert layer.captured_mass(hidden, **options).isfinite().all()


@pytest.mark.parametrize("cases", [layer_cases, csa_cases])
def test_a_layer_pickled_before_these_fields_opens(cases):
    layer, hidden = cases.make_layer("cpu"), normal(2, 20, device="cpu")
    old = copy.deepcopy(layer)
    for name in ("index_quantize", "kv_quantize"):
        vars(old.config).pop(name, None)
    old = pickle.loads(pickle.dumps(old))
    assert old.config == layer.config
    old.config.index_quantize = layer.config.index_quantize = "fp8"
    assert_identical(full_step(old, hidden, hidden), full_step(layer, hidden, hidden))


def on_a_mesh(device):
    mesh, inputs = init_device_mesh(device, (2,)), operands(20, 20, device)
    expected = foveal.indexer_topk(*inputs, 5, quantize="mxfp4")
    for place in (Replicate(), Shard(0), Shard(2)):
        spread = distribute_tensor(inputs[0], mesh, [place])
        assert torch.equal(quantize_index(spread, "fp8").full_tensor(), quantize_index(inputs[0], "fp8"))
    spread = [distribute_tensor(x, mesh, [Replicate()]) for x in inputs]
    assert torch.equal(foveal.indexer_topk(*spread, 5, quantize="mxfp4").full_tensor(), expected)
    for kind in ("mla", "csa"):
        batch = normal(2, 1, 40, device=device)
        expected = full_step(make_layer(kind, device), *batch)
        actual = full_step(foveal.parallelize(make_layer(kind, device), mesh), *batch)
        whole = {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in actual.items()}
        assert_near(whole, expected, batch.dtype)


def test_tensor_parallelism():
    """DTensor's own collectives are coalesced ones, in which Gloo crashes on a GPU's tensors."""
    run_on_ranks({"on a mesh": on_a_mesh}, 2, "cpu")
