"""torchtitan's trainer on the example's recipe, on the CPU. Only the ranks import this."""

import sys
import tempfile
import zlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.tools import utils

# torchtitan expects an accelerator, whose memory it reports. Its other modules read these two when imported.
utils.device_type = "cpu"
utils.device_module = mock.Mock(
    device_count=lambda: 1,
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: SimpleNamespace(total_memory=2**30),
    memory_stats=lambda _: {},
)
sys.path.append(str(Path(__file__).parents[2] / "examples" / "titan"))

import recipes  # noqa: E402
from torchtitan.config import ConfigLoader  # noqa: E402
from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer  # noqa: E402
from torchtitan.models import qwen3  # noqa: E402
from torchtitan.models.common.attention import InnerAttention, VarlenInnerAttention  # noqa: E402
from torchtitan.models.common.linear import Linear  # noqa: E402
from torchtitan.models.gpt_oss.model import apply_attention_sink_rescale  # noqa: E402

import foveal  # noqa: E402
from foveal.integrations.torchtitan import with_foveal  # noqa: E402

TOKENS, STEPS, WINDOW = 192, 2, (9, 0)


class Formula(InnerAttention):
    """torchtitan's own kernels have no backward on the CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(VarlenInnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()
        self.reach = TOKENS if config.window_size[0] == -1 else config.window_size[0]

    def forward(self, q_THK, k_THK, v_THV, *, attention_metadata, scale, enable_gqa):
        places = torch.arange(len(q_THK))
        documents = torch.bucketize(places, attention_metadata.cu_seq_q, right=True)
        distance = places[:, None] - places
        visible = (documents[:, None] == documents) & (distance >= 0) & (distance <= self.reach)
        q, k, v = (x.transpose(0, 1)[None] for x in (q_THK, k_THK, v_THV))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
        return out[0].transpose(0, 1)


def recipe(windows=((-1, 0),) * 2, compiled=False, **options):
    config = recipes.tiny_recipe(TOKENS, **options)
    model = config.model
    model.layers = model.layers[: len(windows)]
    for layer, window in zip(model.layers, windows, strict=True):
        kept = layer.attention.inner_attention.sharding_config
        layer.attention.inner_attention = VarlenInnerAttention.Config(
            window_size=window, sharding_config=kept
        )
    model.local_compile_regions = model.local_compile_regions if compiled else []
    config.training = replace(config.training, mixed_precision_param="float32", steps=STEPS)
    config.training.num_tokens_per_train_step = 4 * TOKENS
    config.metrics.log_freq = 1
    return config


def train(config, compile_layers=False):
    """The losses, and the gradients of the first step."""
    for _, linear, _, _ in config.model.traverse(Linear.Config) if compile_layers else ():
        linear.inplace_wgrad_accum = False  # torchtitan cannot compile that.
    _clear_sharding_prop_cache()  # It would hand this trainer the equal meshes of the last.
    with tempfile.TemporaryDirectory() as config.dump_folder, mock.patch.dict("os.environ", LOCAL_RANK="0"):
        trainer = config.build()
    (model,), results = trainer.engine.model_parts, {}
    for name, weight in model.named_parameters():  # The same under any layout, and attention is sharp.
        whole = torch.randn(weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        whole = 1 + whole / 4 if weight.dim() == 1 else 1.5 * whole * weight.shape[-1] ** -0.5
        with torch.no_grad():
            weight.copy_(distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None))
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # Gloo cannot scale while it sums.
    for layer in model.layers.values() if compile_layers else ():
        layer.forward = torch.compile(layer.forward, backend="aot_eager", fullgraph=True)

    def log(step, loss, _, norm, **__):
        results[f"step {step}"] = torch.tensor([loss, norm])

    trainer.metrics_processor.log = log
    batches = trainer.microbatch_generator(trainer.dataloader)
    for step in range(STEPS):
        trainer.train_step(batches)
        if step == 0:
            results |= {name: weight.grad.full_tensor() for name, weight in model.named_parameters()}
    trainer.close()
    return results


def matches_the_formula(_, tensor_parallel, context_parallel, compile_layers=False, **options):
    """The reference is data parallel alone, and recomputes nothing."""
    plain = recipe(**options | {"compiled": False})
    plain.activation_remat = None
    for layer in plain.model.layers:
        inner = layer.attention.inner_attention
        layer.attention.inner_attention = Formula.Config(
            window_size=inner.window_size, sharding_config=inner.sharding_config
        )
    expected, launched = train(plain), foveal.kernel_stats().launched
    actual = train(recipes.on_foveal(recipe(**options), tensor_parallel, context_parallel), compile_layers)
    assert foveal.kernel_stats().launched > launched
    assert actual.keys() == expected.keys() and f"step {STEPS}" in actual
    for name, value in expected.items():
        assert (actual[name] - value).norm() <= 1e-3 * value.norm() > 0, name


def attention_is_not_recomputed(_):
    def launches(save_regions):
        config, before = recipes.on_foveal(recipe(), 1, 2), foveal.kernel_stats().launched
        config.activation_remat.save_regions = save_regions or config.activation_remat.save_regions
        train(config)
        return foveal.kernel_stats().launched - before

    assert launches(["*"]) == launches(None) < launches(["nothing"])


def sinks_get_the_log_sum_exp(_):
    """GPT-OSS applies its sinks so."""
    config = with_foveal(recipe()).model.layers[0].attention.inner_attention
    (q, k, v), sinks = torch.randn(3, 7, 2, 16), torch.randn(2)
    metadata = config.build_attention_metadata(torch.arange(7))
    rescale = partial(apply_attention_sink_rescale, sinks=sinks)
    out = config.build()(q, k, v, attention_metadata=metadata, out_transform=rescale)
    expected = foveal.flash_attn_func(q[None], k[None], v[None], causal=True, learnable_sink=sinks)
    torch.testing.assert_close(out, expected[0])


def mistakes_are_refused(_):
    config = recipe()
    config.model.layers[1].attention.inner_attention = Formula.Config()
    with pytest.raises(ValueError, match=r"cannot replace Formula\.Config"):
        with_foveal(config)
    config = with_foveal(recipe(), context_parallel_degree=2)
    config.parallelism.context_parallel_load_balancer = HeadTailCPLoadBalancer.Config()
    with pytest.raises(ValueError, match="does not support"):
        train(config)
    config.parallelism.context_parallel_load_balancer = None
    with pytest.raises(ValueError, match="keep the load balancer"):
        train(config)


def the_examples_are_valid(_):
    for name in ("tiny", "llama3_8b"):
        config = ConfigLoader().load(["--module", "recipes", "--config", name])
        assert config.parallelism.context_parallel_degree > 1 and config.model.local_compile_regions


ON_4 = {
    "FSDP2, TP, CP and compiled regions": partial(
        matches_the_formula, tensor_parallel=2, context_parallel=2, compiled=True
    ),
    "with data parallelism": partial(matches_the_formula, tensor_parallel=1, context_parallel=2),
}
ON_2 = {
    "the examples": the_examples_are_valid,
    "sinks": sinks_get_the_log_sum_exp,
    "mistakes": mistakes_are_refused,
    "no CP": partial(matches_the_formula, tensor_parallel=2, context_parallel=1, windows=[WINDOW, (-1, 0)]),
    "Qwen3 with two windows": partial(
        matches_the_formula,
        tensor_parallel=1,
        context_parallel=2,
        windows=[WINDOW, (-1, 0)],
        build_model=qwen3.build_model_config,
    ),
    "only windows": partial(matches_the_formula, tensor_parallel=1, context_parallel=2, windows=[WINDOW]),
    "whole layers compiled": partial(
        matches_the_formula, tensor_parallel=1, context_parallel=2, compile_layers=True
    ),
    "selective checkpointing": attention_is_not_recomputed,
}
CASES = {2: ON_2, 4: ON_4}[distributed.get_world_size()]
