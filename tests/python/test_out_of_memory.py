"""Each allocation in turn fails. The call raises, and can be made again as if nothing had happened."""

import itertools
from functools import partial

import pytest
import torch

import foveal
from allocations import runs_out_of_memory
from examples import every_operation
from harness import LAYOUTS, assert_identical, spaced
from layer_cases import KINDS, assert_same_gradients, full_step, gradients, make_layer, normal, step

ROUTES = {"absorbed": {"expanded_tokens": 0}, "mixed": {"expanded_tokens": 4}, "expanded": KINDS["expanded"]}


def failures(prepare, least):
    """Yields the state from `prepare() -> (function, state)` after each possible failure of the function."""
    for allowed in itertools.count():
        function, state = prepare()
        if not runs_out_of_memory(function, allowed):
            assert allowed >= least
            return
        yield state


@every_operation
def test_an_operation(device, make):
    case = make(device).map(LAYOUTS["last_stride_2"])
    expected = case.run()
    for _ in failures(lambda: (case.run, None), least=3):
        assert_identical(case.run(), expected)


def give_main_grads(layer):
    """Their strides make each product take scratch."""
    for weight in layer.parameters():
        weight.main_grad = spaced(torch.zeros_like(weight, dtype=torch.float32), -1)


def sums(layer):
    mains = {f"{name} (main)": x.main_grad for name, x in layer.named_parameters() if hasattr(x, "main_grad")}
    return gradients(layer) | mains


@pytest.mark.parametrize("main_grad", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_a_flush_resumes_where_it_failed(device, main_grad, tied):
    layer = make_layer(device, delay_wgrad_compute=True)
    microbatches = normal(2, 2, 9, device=device)

    def prepare():
        layer.zero_grad()
        if main_grad:
            give_main_grads(layer)
        for hidden, dout in microbatches:
            step((lambda x: layer(layer(x)[0])) if tied else layer, hidden, dout)
        return partial(foveal.flush_weight_grads, layer), None

    prepare()[0]()
    expected = sums(layer)
    for _ in failures(prepare, least=8):
        foveal.flush_weight_grads(layer)
        assert_identical(sums(layer), expected)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_flush_of_one_micro_batch_resumes_after_a_hook_fails(device, register):
    models = [torch.nn.ModuleList(make_layer(device, delay_wgrad_compute=True) for _ in "ab") for _ in "ab"]
    for data, layer in itertools.product(normal(2, 2, 9, device=device), itertools.chain(*models)):
        step(layer, *data)

    def fail(_):
        raise torch.OutOfMemoryError

    with (
        getattr(models[0][1].linear_kv_down_proj.weight, register)(fail),
        pytest.raises(torch.OutOfMemoryError),
    ):
        foveal.flush_weight_grads(models[0], 1)
    for model in models:
        foveal.flush_weight_grads(model, 1)
        assert [layer.weight_grads.waiting for layer in model] == [1, 1]
    assert_same_gradients(*models)


@pytest.mark.parametrize("kind", ROUTES)
def test_a_failed_backward_spares_what_waits(device, kind):
    """As without the delay, each weight gets the failed micro-batch's gradient once or not at all."""
    layer = make_layer(device, delay_wgrad_compute=True, **ROUTES[kind])
    first, second = normal(2, 2, 9, device=device)
    alone = full_step(layer, *first)
    both = full_step(layer, *second)

    def prepare():
        foveal.discard_weight_grads(layer)
        layer.zero_grad()
        step(layer, *first)
        out, loss = layer(second[0].detach().requires_grad_())
        return ((out * second[1]).sum() + loss).backward, None

    for _ in failures(prepare, least=20):
        foveal.flush_weight_grads(layer)
        assert gradients(layer).keys() == layer.state_dict().keys()
        for name, grad in gradients(layer).items():
            assert torch.equal(grad, alone[name]) or torch.equal(grad, both[name]), name
    foveal.flush_weight_grads(layer)
    assert_identical(gradients(layer), {name: both[name] for name in layer.state_dict()})
