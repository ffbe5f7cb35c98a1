"""`AbsorbedMLA` under PyTorch's machinery."""

import copy
import io
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import foveal
from harness import BF16, FP32, assert_identical, no_kernel_work
from layer_cases import (
    CONFIG,
    KINDS,
    assert_near,
    assert_same_gradients,
    full_step,
    gradients,
    make_layer,
    normal,
    padded_batch,
    step,
)

either_timing = pytest.mark.parametrize("delay", [False, True])


def keep_what_foveal_computes():
    return create_selective_checkpoint_contexts(
        lambda _, operator, *__, **___: operator.namespace == "foveal"
    )


@either_timing
@pytest.mark.parametrize(
    "form",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": keep_what_foveal_computes},
    ],
    ids=["reentrant", "plain", "selective"],
)
def test_activation_checkpointing(device, delay, form):
    plain, layer = make_layer(device), make_layer(device, delay_wgrad_compute=delay)
    hidden, dout, options = padded_batch(device)
    for _ in range(2):
        results = step(lambda x: checkpoint(lambda x: layer(x, **options), x, **form), hidden, dout)
        assert_identical(results, step(plain, hidden, dout, **options))
    assert layer.weight_grads.waiting == 2 * delay
    foveal.flush_weight_grads(layer)
    assert_same_gradients(layer, plain)


@pytest.mark.parametrize(("kind", "delay"), [("sparse", True), ("warmup", False)])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compilation_serves_all_layers_and_lengths(device, compiler, kind, delay):
    compiled = torch.compile(
        lambda layer, hidden: layer(hidden), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    plain = make_layer(device, **KINDS[kind])
    layers = [make_layer(device, delay_wgrad_compute=delay, **KINDS[kind]) for _ in range(2)]
    for length in (23, 35):
        batch = normal(3, length, device=device), normal(3, length, device=device)
        expected = step(plain, *batch)
        for layer in layers:
            assert_identical(step(lambda hidden, layer=layer: compiled(layer, hidden), *batch), expected)
    for layer in layers:
        assert layer.weight_grads.waiting == 2 * delay
        foveal.flush_weight_grads(layer)
        assert_same_gradients(layer, plain)


def test_inductor_leaves_what_waits_intact(device, compiler):
    """Two projections in a row, whose buffers Inductor would reuse. The graph holds no generated code."""

    class Chain(foveal.layers.weight_grads.DelayingModule):
        def __init__(self):
            super().__init__()
            self.linears = torch.nn.ModuleList(foveal.layers.Linear(80, 80, std=0.1) for _ in range(4))

        def forward(self, hidden):
            ticket = self.weight_grads.ticket(hidden)
            for linear in self.linears:
                hidden = linear(hidden, ticket)
            return hidden, None

    batches = [(normal(16, device=device), normal(16, device=device)) for _ in range(2)]
    plain = Chain().to(batches[0][0])
    chain = copy.deepcopy(plain)
    compiled = torch.compile(chain, fullgraph=True)
    for hidden, dout in batches:
        for model in (plain, compiled):
            model(hidden)[0].backward(dout)
    assert (gradients(chain), chain.weight_grads.waiting) == ({}, 2)
    foveal.flush_weight_grads(torch.nn.ModuleList([plain, chain]))
    assert_same_gradients(chain, plain)


@either_timing
def test_compiled_with_autocast_checkpointing_and_main_grad(device, compiler, delay):
    def run(layer, hidden):
        with torch.autocast(device, BF16):
            out, loss = checkpoint(layer, hidden, use_reentrant=False, **options)
        return foveal.attach_loss(out, loss, 0.5), loss.detach()

    hidden, dout, options = padded_batch(device, FP32)
    results = []
    for function in (run, torch.compile(run, fullgraph=True, backend="aot_eager")):
        layer = make_layer(device, FP32, delay_wgrad_compute=delay)
        layer.linear_q_up_proj.requires_grad_(False)
        main_grad = layer.linear_proj.weight.main_grad = torch.ones_like(layer.linear_proj.weight)
        outputs = step(lambda hidden, layer=layer, function=function: function(layer, hidden), hidden, dout)
        layer.backward_dw()
        results.append(outputs | gradients(layer) | {"main_grad": main_grad})
    assert_identical(*results)


def test_two_compiled_backwards_are_one_microbatch(device, compiler):
    hidden, dout = normal(2, 20, device=device)
    plain, layer = (make_layer(device, delay_wgrad_compute=delay, index_topk=None) for delay in (False, True))
    for function in (plain, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        out, _ = function(hidden)
        for _ in range(2):
            out.backward(dout, retain_graph=True)
    layer.backward_dw()
    assert_same_gradients(layer, plain)


class SeedLoss(torch.autograd.Function):
    """Attaches a loss as Megatron does."""

    @staticmethod
    def forward(ctx, out, loss):
        return out.clone()

    @staticmethod
    def backward(ctx, dout):
        return dout, torch.full((), 0.5, device=dout.device)


@pytest.mark.parametrize(
    ("attach", "coefficient"), [(foveal.attach_loss, 0.5), (foveal.attach_loss, 0), (SeedLoss.apply, 0.5)]
)
def test_a_constant_gradient_is_not_queued_by_the_compiled_forward(device, compiler, attach, coefficient):
    """A reentrant checkpoint runs the forward inside a backward, where that would raise nothing."""

    def run(layer, hidden):
        return attach(*layer(hidden))

    hidden, dout = normal(2, 20, device=device)
    layers = [make_layer(device, delay_wgrad_compute=True, indexer_loss_coeff=coefficient) for _ in range(2)]
    for function, layer in zip((run, torch.compile(run, backend="aot_eager")), layers, strict=True):
        checkpoint(function, layer, hidden.detach().requires_grad_(), use_reentrant=True).backward(dout)
        layer.backward_dw()
    assert_same_gradients(*layers)


@either_timing
@pytest.mark.parametrize("kind", ["sparse", "warmup"])
def test_meta_and_fake_tensors(device, delay, kind):
    def shapes(device):
        layer = foveal.AbsorbedMLA(config, device=device, dtype=BF16)
        layer.indexer_mode = kind
        results = full_step(layer, *normal(2, 2, 20, device=device, dtype=BF16), return_indices=True)
        return {name: (tensor.shape, tensor.dtype) for name, tensor in results.items()}

    config = make_layer("cpu", delay_wgrad_compute=delay).config
    expected = shapes(device)
    with no_kernel_work():
        assert shapes("meta") == expected
        with FakeTensorMode():
            assert shapes(device) == expected


def test_a_layer_made_on_the_meta_device_comes_to_life(device):
    source = make_layer(device, delay_wgrad_compute=True)
    with torch.device("meta"):
        assigned, initialised = foveal.AbsorbedMLA(source.config), foveal.AbsorbedMLA(source.config)
    assigned.load_state_dict(copy.deepcopy(foveal.export_state_dict(source, "hf")), assign=True)
    batch = normal(2, 20, device=device)
    assert_identical(full_step(assigned, *batch), full_step(source, *batch))

    initialised.to_empty(device=device).reset_parameters()
    assert all(weight.isfinite().all() for weight in initialised.parameters())
    assert initialised.linear_proj.weight.std().item() == pytest.approx(CONFIG.initializer_range, rel=0.05)


def pickled(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_has_an_empty_queue_of_its_own(device, duplicate):
    layer = make_layer(device, mode="warmup", delay_wgrad_compute=True)
    batch = normal(2, 20, device=device)
    step(layer, *batch)
    twin = duplicate(layer)
    assert twin.weight_grads.waiting == 0
    step(twin, *batch)
    assert layer.weight_grads.waiting == twin.weight_grads.waiting == 1
    foveal.flush_weight_grads(torch.nn.ModuleList([layer, twin]))
    assert_same_gradients(twin, layer)


def test_a_pickle_may_name_the_paths_under_layers_and_hooks():
    layer, batch = make_layer("cpu", delay_wgrad_compute=True), normal(2, 20, device="cpu")
    expected = full_step(copy.deepcopy(layer), *batch)
    layer.register_forward_pre_hook(foveal.delay.megatron.await_weights)
    layer.register_forward_pre_hook(foveal.delay.pipelining.prepare_stages)
    saved = pickle.dumps(layer, protocol=2)
    paths = {
        "linear": "linear",
        "queue": "weight_grads",
        "pipelining": "_stages",
        "megatron": "_reducers.megatron",
    }
    for own, alias in paths.items():
        assert f"foveal.delay.{own}\n".encode() in saved
        saved = saved.replace(f"foveal.delay.{own}\n".encode(), f"foveal.layers.{alias}\n".encode())
    loaded = pickle.loads(saved)
    assert not loaded._forward_pre_hooks
    assert_identical(full_step(loaded, *batch), expected)


def test_a_double_backward_is_refused(device):
    hidden = normal(20, device=device).requires_grad_()
    (dhidden,) = torch.autograd.grad(make_layer(device)(hidden)[0].sum(), hidden, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        dhidden.sum().backward()


def test_inference_mode(device):
    hidden = normal(20, device=device)
    with torch.inference_mode():
        results = make_layer(device, delay_wgrad_compute=True)(hidden)
    assert all(map(torch.equal, results, make_layer(device)(hidden)))


def test_a_whole_step_in_a_cuda_graph(gpu):
    layer = make_layer(gpu, delay_wgrad_compute=True)
    hidden, dout, options = padded_batch(gpu)
    full_step(make_layer(gpu), hidden, dout, **options)  # It loads the kernels.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = full_step(layer, hidden, dout, **options)
    hidden.mul_(0.5)
    options["seqused"][0] = 25
    graph.replay()
    assert_near(results, full_step(make_layer(gpu), hidden, dout, **options), BF16)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["linear_kv_up_proj", "kv_layernorm", "indexer.k_norm"])
def test_a_forward_hook_that_cannot_run_gets_a_warning(name, compiled, compiler):
    layer = make_layer("cpu")
    layer.get_submodule(name).register_forward_hook(lambda _, __, out: out * 0)
    call = torch.compile(layer, fullgraph=True, backend="eager") if compiled else layer
    with pytest.warns(UserWarning, match="forward hooks of a .* do not run"):
        call(torch.randn(1, 9, CONFIG.hidden_size))
