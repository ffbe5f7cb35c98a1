"""Masks, biases, score functions and dropout under PyTorch's compiler, checkpointing, autocast and modes."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import foveal
from harness import BF16, FP32, random, usual_dtype
from variant_cases import kept_weights, variant


class Block(nn.Module):
    """It learns a value for each head, each token and each distance, and a bias for each key."""

    def __init__(self, device, dropout_p=0.0):
        super().__init__()
        self.project = nn.Linear(8, 2 * (3 * 16 + 2), device=device, dtype=usual_dtype(device))
        self.temperature = nn.Parameter(torch.randn(2, device=device))
        self.relative = nn.Parameter(torch.randn(2, 16, device=device))
        self.dropout_p, self.cap = dropout_p, 5.0

    def forward(self, x, documents, mask=None):
        q, k, v, gate, bias = self.project(x).unflatten(2, (2, -1)).split([16, 16, 16, 1, 1], 3)
        batch, length = documents.shape
        if mask is None:
            mask = foveal.Mask.from_function(
                lambda b, h, q, k: documents[b, q] == documents[b, k],
                length,
                length,
                batch=batch,
                device=x.device,
            )

        def score_mod(score, b, h, q, k):
            score = score * self.temperature[h].exp() * gate[b, q, h, 0].float().sigmoid()
            return self.cap * torch.tanh(score / self.cap) + self.relative[h, (q - k).clamp(-8, 7)]

        options = {"mask": mask, "bias": bias.permute(0, 2, 3, 1), "score_mod": score_mod}
        out, largest = foveal.flash_attn_func(q, k, v, self.dropout_p, return_max_logits=True, **options)
        return out * out, largest


def batch(device, length=40, size=7):
    documents = torch.arange(length, device=device) // torch.tensor([[size], [2 * size]], device=device)
    return random(2, length, 8, device=device).clone(), documents


def step(block, run, *inputs):
    torch.manual_seed(1)
    out, largest = run(*inputs)
    return out, largest, *torch.autograd.grad(out.float().sum(), list(block.parameters()))


def assert_same_step(actual, expected):
    tolerance = 1e-4 if expected[0].dtype == FP32 else 3e-2
    for one, other in zip(actual, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=tolerance * other.abs().max().item())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_one_graph_builds_the_mask_and_takes_new_lengths(device, compiler, backend):
    block = Block(device)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for length, size in ((130, 7), (200, 90), (300, 9)):
        inputs = batch(device, length, size)
        with torch.compiler.set_stance("default" if length == 130 else "fail_on_recompile"):
            assert_same_step(step(block, compiled, *inputs), step(block, block, *inputs))


def test_a_compiled_checkpoint_with_dropout(device, compiler):
    block, (x, documents) = Block(device, 0.3), batch(device)
    mask = foveal.Mask.from_dense((documents[:, :, None] == documents[:, None])[:, None])
    compiled = torch.compile(
        lambda *inputs: checkpoint(block, *inputs, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    # On a GPU, the compiler would give the checkpoint a generator of its own, and so another seed.
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        assert_same_step(step(block, compiled, x, documents, mask), step(block, block, x, documents, mask))


def test_a_compiled_checkpoint_recomputes_its_own_pattern(device, compiler):
    """With the identity as V, the output is the weights, and so is the transpose of dV."""
    q = random(1, 32, 1, 32, device=device)
    v = torch.eye(32, device=device, dtype=q.dtype)[None, :, None].requires_grad_()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def attend(v):
        return checkpoint(foveal.flash_attn_func, q, q, v, 0.5, use_reentrant=False)

    for _ in range(2):
        out = attend(v)
        (dv,) = torch.autograd.grad(out, v, v.detach())
        assert torch.equal(dv.transpose(1, 3) == 0, out == 0) and 400 < (out == 0).sum() < 620


def test_a_compiled_function_takes_new_numbers(device, compiler):
    inputs, counter = variant(device, 9, 9).inputs, CompileCounterWithBackend("aot_eager")

    def attend(factor, reach):
        return foveal.flash_attn_func(**inputs, score_mod=lambda s, b, h, q, k: s * factor + (q - k < reach))

    compiled = torch.compile(attend, fullgraph=True, backend=counter)
    for numbers in ((0.5, 2), (1.5, 3), (2.5, 4), (-1.5, 5)):
        assert torch.equal(compiled(*numbers), attend(*numbers))
    assert counter.frame_count == 2  # Dynamo takes a number for a constant until it changes.


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_compiled_dropout_draws_anew_for_each_call(device, compiler, backend):
    def two():
        return [kept_weights(1, 20, 1, 32, device, dropout_p=0.5) for _ in range(2)]

    compiled = torch.compile(two, fullgraph=True, backend=backend)
    torch.manual_seed(1)
    patterns = compiled() + compiled()
    assert len({tuple(each.flatten().tolist()) for each in patterns}) == 4
    torch.manual_seed(1)
    assert torch.equal(compiled()[0], patterns[0])


def test_checkpointing_under_autocast(device):
    block, (x, documents) = Block(device, 0.3).float(), batch(device)

    def run(wrap):
        with torch.autocast(device, BF16):
            return wrap(block, x.float(), documents)

    expected = step(block, run, lambda function, *inputs: function(*inputs))
    assert expected[0].dtype == BF16 and all(grad.dtype == FP32 and grad.any() for grad in expected[2:])
    assert_same_step(step(block, run, lambda *call: checkpoint(*call, use_reentrant=False)), expected)


def test_export(compiler):
    block, inputs = Block("cpu"), batch("cpu")
    mask = foveal.Mask.from_dense(torch.ones(1, 1, 40, 40).tril().bool())
    exported = torch.export.export(block, (*inputs, mask)).module()
    assert_same_step(step(exported, exported, *inputs, mask), step(block, block, *inputs, mask))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        if "flash_attn" in function.name():
            self.seen[function] = args, results
        return results


FORWARD = torch.ops.foveal.flash_attn_variant_forward.default
BACKWARD = torch.ops.foveal.flash_attn_variant_backward.default


@pytest.mark.parametrize("trained", ["temperature", "relative"])
def test_only_the_gradients_that_are_needed_are_computed(trained):
    block = Block("cpu").requires_grad_(False)
    getattr(block, trained).requires_grad_()
    with Calls() as calls:
        block(*batch("cpu"))[0].sum().backward()
    wanted = [False, trained == "temperature", False, False, trained == "relative"]
    assert [grad is not None for grad in calls.seen[BACKWARD][1][4:]] == wanted


def test_opcheck(device, compiler):
    block = Block(device, 0.3)
    with Calls() as calls:
        step(block, block, *batch(device))
    arguments = [x.detach() if isinstance(x, torch.Tensor) else x for x in calls.seen[BACKWARD][0]]
    torch.library.opcheck(BACKWARD, arguments, test_utils=("test_schema", "test_faketensor"))
    forward = [
        x.requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments[4:-1]
    ]
    torch.library.opcheck(FORWARD, [*forward, False], atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_values(kind):
    with FakeTensorMode() if kind == "fake" else torch.device("meta"):
        where = "cpu" if kind == "fake" else "meta"
        block = Block(where, 0.3)
        results = step(
            block,
            block,
            torch.empty(2, 40, 8, dtype=usual_dtype(where)),
            torch.empty(2, 40, dtype=torch.int64),
        )
    assert [x.shape for x in results] == [(2, 40, 2, 16), (2,), *(each.shape for each in block.parameters())]


def test_flops_count_the_visible_pairs():
    def count(**options):
        case = variant("cpu", 128, 256, **options)
        with FlopCounterMode(display=False) as counter:
            case.run()
        return counter.get_total_flops()

    assert count(causal=True, dropout_p=0.1, bias=torch.zeros(256)) == count(causal=True) > 0
    assert (
        count(mask=foveal.Mask.from_function(lambda b, h, q, k: k % 4 == 0, 128, 256, device="cpu"))
        == count() // 4
    )
