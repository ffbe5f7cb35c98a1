"""Block-scaled FP8 checkpoints, against a quantiser that goes block by block."""

import itertools
import math
import pickle

import pytest
import torch
from safetensors.torch import load, save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import csa_cases
import foveal
import layer_cases
from harness import BF16, FP32, assert_identical
from ranks import run_on_ranks

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
LAYERS = {
    "mla": layer_cases.make_layer,
    "split": lambda *arguments: layer_cases.make_layer(*arguments, split_kv_up_proj=True),
    "csa": csa_cases.make_layer,
}


def blocks(weight):
    for i, j in itertools.product(*(range(math.ceil(size / 128)) for size in weight.shape)):
        yield (i, j), (slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128))


def publish(state, powers=False, dtype=FP32, room=1.0):
    """The checkpoint, and what it means. With `room`, no block reaches 448, which hides its scale."""
    published, meant = dict(state), dict(state)
    for name, weight in state.items():
        pools = "compressor" in name and "q_b_proj" not in name
        if weight.dim() != 2 or pools or "weights_proj" in name:
            continue
        values, scales = (
            torch.empty_like(weight, dtype=FP8),
            torch.empty([math.ceil(n / 128) for n in weight.shape]),
        )
        meant[name] = torch.empty_like(weight, dtype=FP32)
        for at, block in blocks(weight):
            scale = room * weight[block].float().abs().max() / 448
            scales[at] = (
                torch.tensor(2.0 ** math.ceil(math.log2(scale))) if powers else scale.to(dtype).float()
            )
            values[block] = (weight[block].float() / scales[at]).to(FP8)
            meant[name][block] = values[block].float() * scales[at]
        scales = scales.to(E8M0).view(dtype) if dtype.itemsize == 1 else scales.to(dtype)
        published |= {name: values, f"{name}_scale_inv": scales}
    return published, meant


def uneven(layer):
    """Its weights, with another magnitude in each block. All are exact in bfloat16."""
    state = {
        name: weight.to("cpu", FP32, copy=True)
        for name, weight in foveal.export_state_dict(layer, "hf").items()
    }
    for weight in state.values():
        for (i, j), block in blocks(weight) if weight.dim() == 2 else ():
            weight[block] *= 0.3 ** (i + 2 * j)
    return {name: weight.bfloat16().to(next(layer.parameters()).dtype) for name, weight in state.items()}


def assert_same_bytes(actual, expected):
    assert {n: (t.dtype, t.shape) for n, t in actual.items()} == {
        n: (t.dtype, t.shape) for n, t in expected.items()
    }
    for name, tensor in expected.items():
        assert torch.equal(actual[name].cpu().view(torch.uint8), tensor.view(torch.uint8)), name


def assert_round_trip(layer, published, meant):
    layer.load_state_dict(published)
    loaded = foveal.export_state_dict(layer, "hf")
    assert_identical(loaded, {name: meant[name].to(weight) for name, weight in loaded.items()})
    assert_same_bytes(foveal.export_state_dict(layer, "hf", quantize="fp8"), published)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    ("powers", "dtype"), [(False, FP32), (False, BF16), (True, FP32), (True, E8M0), (True, torch.uint8)]
)
def test_a_load_and_an_export_give_the_same_bytes(device, kind, powers, dtype):
    layer = LAYERS[kind](device, BF16)
    published, meant = publish(uneven(layer), powers, dtype, room=2.7)
    assert_round_trip(layer, load(save(published)) if dtype != E8M0 else published, meant)
    assert_same_bytes(
        foveal.export_state_dict(pickle.loads(pickle.dumps(layer)), "hf", quantize="fp8"), published
    )


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("scale_fmt", [None, "ue8m0"])
def test_a_new_export_follows_the_recipe(kind, scale_fmt):
    layer = LAYERS[kind]("cpu")
    layer.load_state_dict(state := uneven(layer))
    model = torch.nn.ModuleDict({"attention": layer, "head": torch.nn.Linear(3, 3)})
    exported = foveal.export_state_dict(model, "hf", quantize="fp8", scale_fmt=scale_fmt)
    expected = {f"attention.{name}": x for name, x in publish(state, bool(scale_fmt))[0].items()}
    assert_same_bytes(exported, expected | model.head.state_dict(prefix="head."))
    for naming in ("hf", "megatron"):
        model.load_state_dict(foveal.export_state_dict(model, naming, quantize="fp8"))
    torch.testing.assert_close(foveal.export_state_dict(layer, "hf"), state, rtol=0.14, atol=1e-4)


def test_only_changed_blocks_get_new_scales():
    layer = LAYERS["mla"]("cpu")
    published, _ = publish(uneven(layer), True, E8M0, room=4)
    layer.load_state_dict(published)
    layer.linear_proj.weight.data[:, :128] *= 100
    layer.linear_proj.weight.data[:, 128:256] *= 0
    exported = foveal.export_state_dict(layer, "hf", quantize="fp8")
    fresh, _ = publish({"w": layer.linear_proj.weight.data[:, :128]}, True, E8M0)
    published["o_proj.weight"][:, :128] = fresh["w"]
    published["o_proj.weight"][:, 128:256] = layer.linear_proj.weight.data[:, 128:256]
    published["o_proj.weight_scale_inv"][:, :1] = fresh["w_scale_inv"]
    assert_same_bytes(exported, published)

    layer.linear_proj.weight.data[0, 0] = math.inf
    with pytest.raises(ValueError, match=r"linear_proj\.weight has a value that is not finite"):
        foveal.export_state_dict(layer, "hf", quantize="fp8")
    with pytest.raises(ValueError, match="without quantize"):
        foveal.export_state_dict(layer, "hf", scale_fmt="ue8m0")


def test_the_names_of_deepseek_v4s_files_fill_a_layer_on_meta():
    published, meant = publish(uneven(LAYERS["csa"]("cpu", BF16)), True, E8M0)
    for part in ("weight", "weight_scale_inv"):  # This checkpoint leaves one projection in 16 bits.
        del published[f"kv_proj.{part}"]
    published["kv_proj.weight"] = meant["kv_proj.weight"].bfloat16()
    files = {
        n.replace("o_a_proj", "wo_a").replace("weight_scale_inv", "scale"): x for n, x in published.items()
    }
    layer = foveal.CompressedSparseAttention(csa_cases.CONFIG, device="meta", dtype=BF16)
    layer.load_state_dict(files, assign=True)
    assert {weight.dtype for weight in layer.parameters()} == {BF16}
    assert_same_bytes(foveal.export_state_dict(layer, "hf", quantize="fp8"), published)


SCALE = "o_proj.weight_scale_inv"


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({SCALE: None}, ValueError, f"{SCALE} is missing"),
        ({"o_proj.weight": None}, ValueError, "no tensor o_proj.weight"),
        ({SCALE: torch.ones(3, 1)}, ValueError, r"has shape \[3, 1\]; expected \[1, 3\]"),
        ({SCALE: torch.ones(())}, ValueError, r"has shape \[\]"),
        ({SCALE: torch.ones(1, 3).int()}, TypeError, "is torch.int32"),
        ({SCALE: 1.0}, TypeError, "is a float"),
        ({SCALE: torch.tensor([[1, math.nan, 1]])}, ValueError, "not finite"),
        ({"o_proj.scale": torch.ones(1, 3)}, ValueError, "two scales"),
        ({"o_proj.weight": torch.ones(80, 384)}, ValueError, "dequantised already"),
        ({"o_proj.weight": torch.ones(80, 384).to(torch.int8)}, ValueError, "is torch.int8"),
        ({"o_proj.weight": torch.ones(80, 380).to(FP8)}, ValueError, r"expected \[80, 384\]"),
    ],
)
def test_a_bad_scale_is_refused_before_anything_changes(changes, error, message):
    layer = LAYERS["mla"]("cpu")
    before = foveal.export_state_dict(layer, "hf", quantize="fp8")
    published = publish(uneven(layer), True, E8M0)[0] | changes
    with pytest.raises(error, match=message):
        layer.load_state_dict({name: x for name, x in published.items() if x is not None}, strict=False)
    assert_identical(layer.state_dict(), LAYERS["mla"]("cpu").state_dict())
    assert_same_bytes(foveal.export_state_dict(layer, "hf", quantize="fp8"), before)


def divided_layers(device):
    """The ranks' shards of 192 and 320 rows cut blocks in two."""
    mesh = init_device_mesh(device, (2,))
    for make in LAYERS.values():
        whole = make(device, BF16)
        published, meant = publish(uneven(whole), room=1.3)
        assert_round_trip(foveal.parallelize(make(device, BF16), mesh), published, meant)
        if isinstance(whole, foveal.AbsorbedMLA):
            layer = foveal.AbsorbedMLA(whole.config, tp_group=mesh.get_group(), device=device, dtype=BF16)
            assert_round_trip(layer, published, meant)
            shard = {"o_proj.weight": published["o_proj.weight"][:, :192], SCALE: published[SCALE][:, :2]}
            with pytest.raises(ValueError, match="a shard of whole blocks"):
                layer.load_state_dict(shard, strict=False)
        whole.load_state_dict(published)
        fully_shard(whole, mesh=mesh)
        name = "q_b_proj.weight"
        spread = distribute_tensor(published[name].to(device), mesh, [Shard(0)], src_data_rank=None)
        whole.linear_q_up_proj.weight.data.zero_()
        whole.load_state_dict(
            {name: spread, f"{name}_scale_inv": published[f"{name}_scale_inv"]}, strict=False
        )
        assert_same_bytes(foveal.export_state_dict(whole, "hf", quantize="fp8"), published)


def test_divided_layers():
    """Gloo cannot gather a DTensor on a GPU."""
    run_on_ranks({"divided layers": divided_layers}, 2, "cpu")
