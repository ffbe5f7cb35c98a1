"""foveal in the released Megatron-Core, and Megatron's conventions for weight gradients."""

from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch

from harness import FP32
from layer_cases import assert_near, full_step, make_layer, normal, step
from ranks import run_on_ranks

needs_the_newest = pytest.mark.skipif(
    find_spec("megatron") is None or version("megatron-core") < "0.21", reason="needs megatron-core 0.21"
)


@pytest.mark.skipif(find_spec("megatron") is None, reason="needs megatron-core")
def test_the_back_end_and_data_parallelism(device):
    run_on_ranks("megatron_cases", 2, device)


@pytest.mark.skipif(find_spec("megatron") is None, reason="needs megatron-core")
def test_deferred_gradients_of_megatrons_own_layer(device):
    run_on_ranks("megatron_delay_cases", 2, device)


@needs_the_newest
@pytest.mark.parametrize("cases", ["CASES", pytest.param("MORE_CASES", marks=pytest.mark.long)])
def test_whole_models_from_the_module_specs(device, cases):
    run_on_ranks(f"megatron_model_cases:{cases}", 2, device, seconds=600)


@needs_the_newest
def test_whole_models_on_one_rank_of_nccl(gpu):
    run_on_ranks("megatron_model_cases:ON_ONE_RANK", 1, gpu, seconds=600, backend="nccl")


@pytest.mark.long
@needs_the_newest
def test_whole_models_on_four_ranks():
    run_on_ranks("megatron_model_cases:ON_FOUR_RANKS", 4, "cpu", seconds=600)


@pytest.mark.long
@needs_the_newest
def test_the_layer_of_deepseek_v4():
    run_on_ranks("megatron_csa_cases", 1, "cpu")


@pytest.mark.parametrize("delay", [False, True])
def test_a_marked_weight_gets_a_stand_in_gradient(device, delay):
    layer, batch = make_layer(device, delay_wgrad_compute=delay), normal(2, 20, device=device)
    expected = full_step(make_layer(device), *batch)["linear_proj.weight"]
    weight, seen = layer.linear_proj.weight, []
    weight.main_grad = torch.zeros_like(weight, dtype=FP32)
    weight.grad_added_to_main_grad, weight.zero_out_wgrad = False, True
    layer.linear_proj.register_wgrad_accumulation_and_reduce_hooks(lambda: seen.append(weight.grad))
    step(layer, *batch)
    assert layer.need_backward_dw() == delay != weight.grad_added_to_main_grad == bool(seen)
    layer.backward_dw()
    assert weight.grad_added_to_main_grad
    assert [grad.count_nonzero() for grad in seen] == [0]
    assert_near({"grad": weight.main_grad}, {"grad": expected}, weight.dtype)


def test_main_grad_is_left_alone_by_a_backward_for_chosen_inputs(device):
    layer, (hidden, dout) = make_layer(device), normal(2, 20, device=device)
    expected = full_step(make_layer(device), hidden, dout, use_loss=False)
    weight = layer.linear_proj.weight
    weight.main_grad = torch.zeros_like(weight, dtype=FP32)
    out, _ = layer(hidden.requires_grad_())
    for name, tensor in (("dhidden", hidden), ("linear_proj.weight", weight)):
        assert torch.equal(torch.autograd.grad(out, tensor, dout, retain_graph=True)[0], expected[name])
    assert not weight.main_grad.any()
