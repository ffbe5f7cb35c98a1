"""Mistakes in a layer's configuration are refused when they are made, and not at a later call."""

import copy
import pickle
from dataclasses import asdict, dataclass, replace

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import csa_cases
import foveal
import layer_cases
from harness import BF16
from layer_cases import normal

either_layer = pytest.mark.parametrize("cases", [layer_cases, csa_cases], ids=["mla", "csa"])


def build(config, **options):
    kind = foveal.AbsorbedMLA if isinstance(config, foveal.MLAConfig) else foveal.CompressedSparseAttention
    return kind(config, **options)


@either_layer
def test_a_misspelt_field_is_refused(cases):
    layer = cases.make_layer("cpu")
    for config in (replace(cases.CONFIG), layer.config, pickle.loads(pickle.dumps(layer)).config):
        with pytest.raises(AttributeError, match="no field index_top_k; did you mean index_topk"):
            config.index_top_k = 4
        with pytest.raises(AttributeError, match="no field dropout"):
            config.dropout = 0.1
        assert vars(config).keys() - {"_fixed"} == asdict(cases.CONFIG).keys()


def test_a_subclass_may_add_attributes():
    @dataclass
    class Mine(foveal.MLAConfig):
        tag: str = ""

    config = Mine(tag="a")
    config.note = "b"
    assert (config.tag, config.note) == ("a", "b")
    with pytest.raises(AttributeError, match="index_top_k"):
        config.index_top_k = 4


@either_layer
def test_a_change_that_a_built_layer_would_ignore_is_refused(cases):
    built = cases.make_layer("cpu")
    for layer in (built, copy.deepcopy(built), pickle.loads(pickle.dumps(built))):
        with pytest.raises(ValueError, match="rope_parameters cannot change"):
            layer.config.rope_parameters["rope_theta"] = 5.0
        with pytest.raises(ValueError, match="index_n_heads cannot change"):
            layer.config = replace(layer.config, index_n_heads=3)
        assert asdict(layer.config) == asdict(cases.CONFIG)
        replace(layer.config).rope_parameters["rope_theta"] = 5.0
        layer.config = replace(layer.config, index_topk=3)
        assert layer(normal(30, device="cpu"), return_indices=True)[2].shape[1] == 3


def test_a_dense_layer_cannot_be_made_sparse():
    with pytest.raises(ValueError, match="index_topk cannot change"):
        layer_cases.make_layer("cpu", index_topk=None).config.index_topk = 4


@pytest.mark.parametrize(("eps", "meaning"), [(0.5, 0.5), (None, torch.finfo(torch.float32).eps)])
def test_a_norm_keeps_its_own_epsilon(eps, meaning):
    layer, expected = (layer_cases.make_layer("cpu", rms_norm_eps=each) for each in (0.1, meaning))
    layer.q_layernorm.eps = layer.kv_layernorm.eps = eps
    hidden = normal(30, device="cpu")
    assert layer(hidden)[0].equal(expected(hidden)[0])


@either_layer
def test_a_norm_of_another_kind_is_refused(cases):
    layer, hidden = cases.make_layer("cpu"), torch.randn(30, cases.CONFIG.hidden_size)
    expected = layer(hidden)[0]
    for name, norm in [(name, each) for name, each in layer.named_modules() if name.endswith("norm")]:
        width = norm.weight.shape
        others = [nn.LayerNorm(width, bias=False), checkpoint_wrapper(nn.LayerNorm(width))]
        for other in others if isinstance(norm, nn.RMSNorm) else [nn.RMSNorm(width)]:
            layer.set_submodule(name, other)
            with pytest.raises(TypeError, match=f"replaced with a {type(other).__name__}"):
                layer(hidden)
        layer.set_submodule(name, checkpoint_wrapper(norm))
    assert layer(hidden)[0].equal(expected)


@pytest.mark.parametrize(
    ("cases", "field", "size", "others"),
    [
        (layer_cases, "kv_lora_rank", 1024, {}),
        (layer_cases, "kv_lora_rank", 20, {"index_topk": None}),
        (layer_cases, "qk_rope_head_dim", 34, {}),
        (layer_cases, "v_head_dim", 520, {"index_topk": None, "absorb": False}),
        (layer_cases, "index_n_heads", 65, {}),
        (layer_cases, "index_head_dim", 264, {}),
        (csa_cases, "head_dim", 36, {}),
        (csa_cases, "head_dim", 520, {"layer_type": csa_cases.WINDOW}),
        (csa_cases, "index_head_dim", 36, {}),
    ],
)
def test_sizes_that_no_gpu_takes_are_refused_at_construction(cases, field, size, others):
    config = replace(cases.CONFIG, **others, **{field: size})
    refused = pytest.raises(ValueError, match=f"no GPU kernel takes.* {field}={size}")
    with refused:
        build(config, device="cuda", dtype=BF16)
    with refused, torch.device("cuda:0"):
        build(config)
    build(config, device="meta").to_empty(device="cpu")


@either_layer
def test_sizes_that_no_gpu_takes_are_refused_when_a_layer_moves_there(gpu, cases):
    config = replace(cases.CONFIG, index_n_heads=65)
    with pytest.raises(ValueError, match="index_n_heads=65"):
        torch.nn.Sequential(build(config)).to(gpu)
    with pytest.raises(ValueError, match="index_n_heads=65"):
        build(config, device="meta").to_empty(device=gpu)


@pytest.mark.parametrize(
    "config",
    [
        foveal.MLAConfig(index_topk=2048),
        foveal.CSAConfig(),
        replace(layer_cases.CONFIG, index_topk=None, kv_lora_rank=1024, index_n_heads=65),
        replace(layer_cases.CONFIG, qk_nope_head_dim=300),
        replace(csa_cases.CONFIG, layer_type=csa_cases.HEAVY, index_n_heads=65),
    ],
)
def test_sizes_that_a_layer_never_gives_to_a_kernel_are_accepted(config):
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        hidden = torch.empty(9, config.hidden_size, device="cuda", dtype=BF16)
        assert build(config, device="cuda", dtype=BF16)(hidden)[0].shape == hidden.shape
