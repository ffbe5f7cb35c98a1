"""`AbsorbedMLA` against its float64 formula, on every form of input."""

import pytest
import torch

import csa_cases
import foveal
from harness import BF16, FP32, assert_identical, assert_zero, int32, no_kernel_work, spaced, usual_dtype
from layer_cases import (
    CONFIG,
    KINDS,
    TOPK,
    WIDTH,
    assert_near,
    exact_step,
    full_step,
    gradients,
    make_layer,
    normal,
    padded_batch,
    sequence_formula,
)

VARIANTS = KINDS | {
    "frozen": {"mode": "frozen"},
    "absorbed_warmup": {"mode": "warmup", "absorb": True, "indexer_loss_reduction": "sum"},
    "other_pairs": {"rope_interleave": False, "indexer_rope_interleave": True, "rms_norm_eps": 0.1},
}


def check(layer, hidden, dout, **options):
    __tracebackhide__ = True
    actual = full_step(layer, hidden, dout, return_indices=True, **options)
    indices = actual.pop("indices", None)
    options["indices"] = None if layer.indexer_mode == "warmup" else indices
    assert_near(actual, exact_step(layer, hidden, dout, **options), actual["out"].dtype)
    return actual


@pytest.mark.parametrize("variant", VARIANTS)
def test_padded_input_against_the_formula(device, variant):
    hidden, dout, options = padded_batch(device)
    actual = check(make_layer(device, **VARIANTS[variant]), hidden, dout, **options)
    padding = hidden[:, 0].isnan()
    assert_zero(out=actual["out"][padding], dhidden=actual["dhidden"][padding])
    assert actual["loss"].dtype == FP32


@pytest.mark.parametrize("kind", ["sparse", "warmup"])
def test_autocast_with_float32_weights(device, kind):
    layer = make_layer(device, FP32, **KINDS[kind])
    hidden, dout, options = padded_batch(device, FP32)
    with torch.autocast(device, BF16):
        actual = check(layer, hidden, dout, **options)
    assert {name for name, tensor in actual.items() if tensor.dtype != FP32} == {"out"}


def test_an_indexer_without_relu():
    hidden, dout, options = padded_batch("cpu")
    check(make_layer("cpu", indexer_relu=False), hidden, dout, **options)


def test_position_ids(device):
    hidden, dout, options = padded_batch(device)
    check(make_layer(device), hidden, dout, position_ids=torch.randint(200, (80,), device=device), **options)


@pytest.mark.parametrize("kind", ["sparse", "expanded"])
@pytest.mark.parametrize("seqused", [None, [30, 0, 19]])
def test_a_batch_equals_its_packed_form(device, kind, seqused):
    hidden, dout = normal(2, 3, 30, device=device)
    options = {"seqused": seqused and int32(seqused, device), "return_indices": True}
    ids = torch.arange(0, 60, 2, device=device)
    batched = full_step(
        make_layer(device, **KINDS[kind]), spaced(hidden, 0), dout, position_ids=ids[None], **options
    )
    options |= {"cu_seqlens": int32([0, 30, 60, 90], device), "position_ids": ids.repeat(3)}
    packed = full_step(make_layer(device, **KINDS[kind]), hidden.flatten(0, 1), dout.flatten(0, 1), **options)
    if kind == "sparse":
        packed["indices"] = packed["indices"].where(packed["indices"] < 0, packed["indices"] % 30)
    for name in packed.keys() & {"out", "dhidden", "indices"}:
        packed[name] = packed[name].unflatten(0, (3, 30))
    assert_identical(batched, packed)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize(("shape", "offsets"), [((0,), [0]), ((0,), [0, 0]), ((0, 99), None), ((2, 0), None)])
def test_no_tokens_give_zero_gradients(device, kind, delay, shape, offsets):
    layer = make_layer(device, delay_wgrad_compute=delay, **KINDS[kind])
    hidden = normal(*shape, device=device)
    with no_kernel_work():
        results = full_step(layer, hidden, hidden, cu_seqlens=offsets and int32(offsets, device))
    assert results["out"].shape == results["dhidden"].shape == hidden.shape
    assert gradients(layer).keys() == layer.state_dict().keys()
    assert_zero(**results)


@pytest.mark.parametrize("kind", KINDS)
def test_padding_alone_gives_zero_gradients(device, kind):
    layer = make_layer(device, **KINDS[kind])
    hidden = normal(9, device=device) * torch.nan
    assert_zero(**full_step(layer, hidden, hidden, cu_seqlens=int32([0, 0], device)))
    assert gradients(layer).keys() == layer.state_dict().keys()


@pytest.mark.parametrize("make", [make_layer, csa_cases.make_layer])
def test_a_warmup_without_a_loss_warns(make, recwarn):
    layer, hidden = make("cpu", mode="warmup", indexer_loss_coeff=0.0), normal(9, device="cpu")
    for call in layer, torch.compile(layer, backend="eager", fullgraph=True):
        with pytest.warns(UserWarning, match="the indexer learns nothing"):
            call(hidden)
    recwarn.clear()
    with torch.no_grad():
        layer(hidden)
    layer.eval()(hidden)
    make("cpu", mode="warmup")(hidden)
    make("cpu", indexer_loss_coeff=0.0)(hidden)
    assert not recwarn


@pytest.mark.filterwarnings("ignore:indexer_mode is 'warmup'")
@pytest.mark.parametrize("mode", ["sparse", "warmup"])
def test_a_coefficient_of_zero_gives_the_indexer_zeros(device, mode):
    layer = make_layer(device, mode=mode, indexer_loss_coeff=0.0)
    results = full_step(layer, *normal(2, 30, device=device))
    assert gradients(layer).keys() == layer.state_dict().keys()
    assert_zero(loss=results["loss"], **gradients(layer.indexer))


def test_a_dense_checkpoint_continues_as_sparse(device):
    dense, layer = (
        make_layer(device, index_topk=None),
        make_layer(device, mode="warmup", initializer_range=0.2),
    )
    missing, unexpected = layer.load_state_dict(dense.state_dict(), strict=False)
    assert (missing, unexpected) == ([f"indexer.{name}" for name in layer.indexer.state_dict()], [])
    layer.requires_grad_(False).indexer.requires_grad_(True)

    hidden = normal(2, 40, device=device)
    out, first_loss = layer(hidden)
    assert_identical({"out": out}, {"out": dense(hidden)[0].detach()})
    assert not out.requires_grad  # So the attention has no backward to run.
    before = layer.captured_mass(hidden).mean()
    optimizer = torch.optim.Adam(layer.indexer.parameters(), 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        loss = layer(hidden)[1]
        loss.backward()
        optimizer.step()
    assert loss < first_loss / 2
    assert layer.captured_mass(hidden).mean() > before + 0.05
    layer.indexer_mode = "sparse"
    assert not torch.equal(layer(hidden)[0][:, TOPK:], out[:, TOPK:])


def test_captured_mass(device):
    layer, hidden = make_layer(device), normal(40, device=device)
    keys = torch.arange(40, device=device)
    weights = {name: weight.double() for name, weight in layer.state_dict().items()}
    probabilities = sequence_formula(CONFIG, weights, hidden.double(), keys <= keys[:, None], keys)[1]
    chosen = (layer(hidden, return_indices=True)[2][..., None] == keys).any(1)
    exact = (probabilities.mean(0) * chosen).sum(1)
    assert_near({"mass": layer.captured_mass(hidden)}, {"mass": exact}, usual_dtype(device))


@pytest.mark.parametrize(
    "options", [{"indexer_type": "shared"}, {"index_topk": None}, {"mode": "frozen"}, {}]
)
def test_a_given_selection_is_used_and_kept_causal(device, options):
    hidden, dout = normal(2, 2, 30, device=device)
    indices = make_layer(device)(normal(2, 30, device=device), return_indices=True)[2]
    layer = make_layer(device, **options)
    # Where a row has too few keys, `transformers` fills it with later ones.
    given = indices.where(indices >= 0, torch.randint_like(indices, TOPK, 70)).long()
    actual = full_step(layer, hidden, dout, indices=given, return_indices=True)
    assert torch.equal(actual.pop("indices"), indices)

    packed = torch.cat([indices[0], indices[1].where(indices[1] < 0, indices[1] + 30)])
    exact = exact_step(
        layer, hidden.flatten(0, 1), dout.flatten(0, 1), int32([0, 30, 60], device), None, packed
    )
    actual |= {name: actual[name].flatten(0, 1) for name in ("out", "dhidden")}
    assert_near(actual, exact, usual_dtype(device))


def test_attach_loss(device):
    hidden, dout = normal(2, 30, device=device)
    summed = make_layer(device)
    out, loss = summed(hidden)
    torch.autograd.backward([out, 0.25 * loss], [dout, None])
    for scale in (0.25, torch.tensor([0.25], device=device)):
        layer = make_layer(device)
        attached = foveal.attach_loss(*layer(hidden), scale)
        assert torch.equal(attached, out)
        attached.add_(hidden).backward(dout)
        assert_identical(gradients(layer), gradients(summed))
    assert foveal.attach_loss(out, loss.detach(), 1.0) is out
    with pytest.raises(ValueError, match="indexer_loss has shape"):
        foveal.attach_loss(out, out, 1.0)
    with pytest.raises(TypeError, match="scale must be"):
        foveal.attach_loss(out, loss, "1")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"hidden": [1.0]}, TypeError, "hidden must be a tensor"),
        ({"hidden": torch.ones(WIDTH)}, ValueError, "hidden has shape"),
        ({"hidden": torch.ones(2, 5, 8)}, ValueError, "hidden has shape"),
        ({"hidden": torch.ones(2, 5, WIDTH, dtype=BF16)}, TypeError, "bfloat16 on cpu, but the weight"),
        ({"hidden": torch.ones(2, 5, WIDTH).double()}, TypeError, "hidden is torch.float64 on cpu; expected"),
        ({"cu_seqlens": int32([0, 10], "cpu")}, ValueError, "with cu_seqlens"),
        ({"hidden": torch.ones(5, WIDTH), "cu_seqlens": [0, 5]}, TypeError, "cu_seqlens must be a tensor"),
        ({"hidden": torch.ones(5, WIDTH), "cu_seqlens": torch.tensor([0.0, 5])}, TypeError, "cu_seqlens"),
        ({"seqused": int32([1, 2, 3], "cpu")}, ValueError, "seqused"),
        ({"seqused": int32([1, 2], "meta")}, ValueError, "seqused is on meta"),
        ({"position_ids": torch.arange(10)}, ValueError, "position_ids has shape"),
        ({"position_ids": torch.ones(5)}, TypeError, "position_ids"),
        ({"indices": torch.zeros(10, 4, dtype=torch.int32)}, ValueError, "indices has shape"),
        ({"indices": torch.zeros(2, 5, 4)}, TypeError, "indices is torch.float32"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        make_layer("cpu")(**{"hidden": torch.ones(2, 5, WIDTH), **arguments})


def test_bad_uses_are_named():
    for group in ("cp_group", "tp_group"):
        with pytest.raises(TypeError, match=f"{group} must be a ProcessGroup"):
            foveal.AbsorbedMLA(CONFIG, **{group: object()})
    with pytest.raises(TypeError, match=r"expected foveal\.MLAConfig"):
        foveal.AbsorbedMLA({})
    with pytest.raises(ValueError, match="indexer_mode is 'dense'"):
        make_layer("cpu", mode="dense")
    with pytest.raises(ValueError, match="indices is None"):
        make_layer("cpu", indexer_type="shared")(torch.ones(5, WIDTH))
    layer = make_layer("cpu")
    layer.linear_kv_up_proj = torch.nn.Sequential(layer.linear_kv_up_proj)
    with pytest.raises(TypeError, match="linear_kv_up_proj is a Sequential"):
        layer(torch.ones(5, WIDTH))
