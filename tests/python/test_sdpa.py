"""`scaled_dot_product_attention`, and `activate`, against PyTorch's own."""

import contextlib
import functools
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import formulas
import foveal
from foveal.compat import _activation, _sdpa
from harness import assert_matches, int32, no_kernel_work, random, usual_dtype

aten = torch.ops.aten


def math_sdpa(query, key, value, attn_mask=None, **options):
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.to(query.dtype)
    with sdpa_kernel(SDPBackend.MATH):
        return pytorch_sdpa(query, key, value, attn_mask, **options)


def tensors(device, query, key, value=None):
    shapes = {"query": query, "key": key, "value": value or key}
    return {name: random(*shape, device=device) for name, shape in shapes.items()}


def launches(function):
    before = foveal.kernel_stats().launched
    function()
    return foveal.kernel_stats().launched - before


@pytest.fixture
def activated():
    foveal.activate()
    yield
    foveal.deactivate()


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 3, 70, 16), (2, 3, 70, 16)], {}),
        ([(2, 3, 9, 16), (2, 3, 140, 16), (2, 3, 140, 24)], {"scale": 0.4}),
        ([(1, 2, 140, 16), (1, 2, 9, 16)], {}),
        ([(7, 16), (9, 16)], {}),
        ([(3, 7, 16), (3, 9, 16)], {}),
        ([(2, 3, 2, 7, 16), (1, 3, 1, 9, 16), (2, 9, 8)], {}),
        ([(1, 1, 7, 16), (2, 3, 9, 16)], {}),
        ([(2, 6, 7, 16), (2, 2, 9, 16)], {"enable_gqa": True}),
        ([(2, 6, 7, 16), (2, 2, 9, 16), (2, 3, 9, 16)], {"enable_gqa": True}),
    ],
)
def test_shapes(device, shapes, options, is_causal):
    inputs = tensors(device, *shapes)
    assert_matches(foveal.scaled_dot_product_attention, math_sdpa, inputs, is_causal=is_causal, **options)
    assert foveal.scaled_dot_product_attention(**inputs, **options).is_contiguous()


def test_tokens_before_heads_stay_so(device):
    q, k, v = (x.transpose(1, 2) for x in random(2, 20, 3, 2, 16, device=device).unbind(2))
    assert foveal.scaled_dot_product_attention(q, k, v).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("shape", [(0, 2, 5, 7), (2, 2, 0, 7), (2, 2, 5, 0)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_empty(device, shape, is_causal):
    inputs = tensors(device, (*shape[:3], 16), (*shape[:2], shape[3], 16))
    mask = torch.ones(shape, dtype=torch.bool, device=device)
    out = foveal.scaled_dot_product_attention(**inputs, attn_mask=mask, is_causal=is_causal)
    assert out.shape == (*shape[:3], 16)
    assert not out.any()


@pytest.mark.parametrize("kind", ["planned", "hiding bias", "learnt"])
@pytest.mark.parametrize("shape", [(70, 130), (2, 1, 1, 1, 130), (3, 2, 70, 1), (2, 3, 2, 70, 130)])
def test_masks(device, shape, kind, monkeypatch):
    inputs = tensors(device, (2, 3, 2, 70, 16), (2, 3, 2, 130, 16))
    visible = torch.rand(shape, device=device) < 0.6
    if kind == "learnt":
        inputs["attn_mask"] = random(*shape, device=device).masked_fill(~visible, -torch.inf)
    elif kind == "hiding bias":
        monkeypatch.setattr(_sdpa, "affordable_tiles", lambda *_: None)
    constants = {} if kind == "learnt" else {"attn_mask": visible}
    # A term that a whole row shares has a gradient of zero, which leaves the bound without a scale.
    skipped = ["dattn_mask"] if kind == "learnt" and shape[-1] == 1 else []
    assert_matches(foveal.scaled_dot_product_attention, math_sdpa, inputs, skipped=skipped, **constants)


@pytest.mark.parametrize(("queries", "keys"), [(9, 20), (20, 9)])
def test_causal_alignments(device, queries, keys):
    inputs = tensors(device, (1, 2, queries, 16), (1, 2, keys, 16))
    ones = torch.ones(queries, keys, dtype=torch.bool, device=device)
    some = torch.rand(queries, keys, device=device) < 0.7
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch's own kernels give NaN for a row without keys.
        lower_right = causal_lower_right(queries, keys)
    for options, visible in [
        ({"attn_mask": causal_upper_left(queries, keys)}, ones.tril()),
        ({"attn_mask": lower_right}, ones.tril(keys - queries)),
        ({"attn_mask": some, "is_causal": True}, some.tril()),
        ({"attn_mask": foveal.Mask.from_dense(some[None, None])}, some),
    ]:
        ours = partial(foveal.scaled_dot_product_attention, **options)
        assert_matches(ours, partial(math_sdpa, attn_mask=visible), inputs)


def test_lowest_float_hides_a_key_unless_it_hides_all(device):
    """Many models mask so. A row that is hidden whole then averages its values, in PyTorch too."""
    inputs = tensors(device, (1, 2, 9, 16), (1, 2, 20, 16))
    mask = torch.zeros(9, 20, dtype=usual_dtype(device), device=device)
    mask[:, :5] = mask[3] = -3e38
    out = foveal.scaled_dot_product_attention(**inputs, attn_mask=mask)
    torch.testing.assert_close(out, math_sdpa(**inputs, attn_mask=mask), atol=2e-2, rtol=0)


def test_dropout_follows_the_seed(device):
    q, eye = random(2, 2, 64, 16, device=device), torch.eye(64, dtype=usual_dtype(device), device=device)
    weights = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        weights.append(foveal.scaled_dot_product_attention(q * 0, q, eye.repeat(2, 2, 1, 1), dropout_p=0.25))
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])
    assert not torch.equal(weights[0][0, 0], weights[0][0, 1])
    assert (weights[0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert weights[0].max().item() == pytest.approx(1 / 64 / 0.75, rel=1e-2)


Q = torch.zeros(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": None}, TypeError, "query must be an ordinary tensor"),
        ({"key": Q[0, 0, 0]}, ValueError, "key has shape"),
        ({"value": Q[:, :, :4]}, ValueError, "key has 5 tokens, but value has 4"),
        ({"key": Q[:, :2], "value": Q[:, :2]}, ValueError, "unless enable_gqa"),
        ({"key": Q[:, :3], "value": Q[:, :3], "enable_gqa": True}, ValueError, "must divide"),
        ({"key": torch.zeros(3, 4, 5, 8)}, ValueError, "do not broadcast"),
        ({"attn_mask": torch.ones(5, 5).int()}, TypeError, "booleans or floats"),
        ({"attn_mask": torch.ones(2, 5, 5)}, ValueError, "does not broadcast"),
        ({"attn_mask": causal_lower_right(4, 5)}, ValueError, "CausalBias for 4 queries"),
        ({"attn_mask": causal_upper_left(5, 5), "is_causal": True}, ValueError, "is_causal must be False"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        foveal.scaled_dot_product_attention(**{"query": Q, "key": Q, "value": Q} | change)


def test_compiles_whole(device, compiler):
    inputs = tensors(device, (2, 4, 9, 16), (2, 2, 20, 16))
    mask = torch.rand(2, 1, 9, 20, device=device) < 0.7
    compiled = torch.compile(foveal.scaled_dot_product_attention, backend="aot_eager", fullgraph=True)
    assert_matches(compiled, math_sdpa, inputs, attn_mask=mask, enable_gqa=True)


def by_name(ctx, operator, *arguments, **named):
    """As TRL's policy decides."""
    return CheckpointPolicy.MUST_SAVE if "flash_attn" in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
@pytest.mark.parametrize("policy", [by_name, foveal.attention_operators()], ids=["name", "list"])
def test_selective_checkpointing_keeps_the_results(device, policy, dropout_p):
    q = random(1, 2, 9, 16, device=device).requires_grad_()

    def step(wrap):
        torch.manual_seed(0)
        out = wrap(lambda x: foveal.scaled_dot_product_attention(2 * x, x, x, dropout_p=dropout_p).sin())(q)
        grads.append(torch.autograd.grad(out.sum(), q)[0])

    grads, contexts = [], partial(create_selective_checkpoint_contexts, policy)
    checkpointed = partial(partial, checkpoint, use_reentrant=False)
    plain = launches(lambda: step(lambda function: function))
    assert launches(lambda: step(partial(checkpointed, context_fn=contexts))) == plain
    assert launches(lambda: step(checkpointed)) > plain
    torch.testing.assert_close(grads[0], grads[1])


def test_released_operator_still_differentiates():
    q = torch.randn(1, 9, 2, 16, requires_grad=True)
    arguments = q, q, q, *[None] * 5, None, True, -1, -1, 0.0, False
    packet = torch.ops.foveal.flash_attention_forward
    outs = [operator(*arguments)[0] for operator in (packet, packet.default, packet.flash_attn)]
    grads = [torch.autograd.grad(out.square().sum(), q)[0] for out in outs]
    assert all(torch.equal(grad, grads[0]) and grad.any() for grad in grads)


# activate


def global_state():
    cudnn, tag = torch.backends.cuda.cudnn_sdp_enabled(), torch.compiler.config.cache_key_tag
    return attention.current_flash_attention_impl(), cudnn, tag


def test_activate_and_deactivate(device):
    call, before = partial(pytorch_sdpa, **tensors(device, (1, 2, 9, 16), (1, 2, 9, 16))), global_state()
    foveal.deactivate()
    assert launches(call) == 0
    try:
        foveal.activate()
        active = global_state()
        foveal.activate()
        assert global_state() == active
        assert active[0] == "foveal"
        assert launches(call) > 0
        with torch.inference_mode():
            assert launches(call) > 0
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            assert launches(call) > 0
        with sdpa_kernel(SDPBackend.MATH):
            assert launches(call) == 0
    finally:
        foveal.deactivate()
    assert global_state() == before
    assert launches(call) == 0


def test_another_implementation_comes_back():
    class Handle:
        def remove(self):
            pass

    attention.register_flash_attention_impl("other", register_fn=Handle)
    attention.activate_flash_attention_impl("other")
    foveal.activate()
    foveal.deactivate()
    assert attention.current_flash_attention_impl() == "other"
    attention.restore_flash_attention_impl()


def encoder(device):
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).to(device)


def training_step(model, *arguments, device, **named):
    """On a GPU under autocast, as such a model is trained."""
    with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=device != "cpu"):
        out = model(*arguments, **named)
    out = out[0] if isinstance(out, tuple) else out
    loss = (out * torch.arange(out.numel(), device=device).sin().view(out.shape)).sum()
    return out, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def assert_same_when_activated(
    model, *arguments, device, wrap=lambda model: model, reference=contextlib.nullcontext, **named
):
    with no_kernel_work(), reference():
        expected = training_step(model, *arguments, device=device, **named)
    assert all(each.isfinite().all() for each in expected), "PyTorch's own results are not finite"
    foveal.activate()
    try:
        before = foveal.kernel_stats().launched
        actual = training_step(wrap(model), *arguments, device=device, **named)
        assert foveal.kernel_stats().launched > before
    finally:
        foveal.deactivate()
    scale = max(each.abs().max().item() for each in expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=(1e-5 if device == "cpu" else 3e-2) * scale)


@pytest.mark.parametrize("masking", ["none", "causal", "padding"])
def test_unmodified_encoder(device, masking):
    named = {
        "none": {},
        "causal": {"mask": nn.Transformer.generate_square_subsequent_mask(12, device), "is_causal": True},
        "padding": {"src_key_padding_mask": torch.arange(12, device=device) >= int32([[12], [5]], device)},
    }[masking]
    assert_same_when_activated(encoder(device), torch.randn(2, 12, 32, device=device), device=device, **named)


class Block(nn.Module):
    """Attention as vision transformers write it."""

    def __init__(self):
        super().__init__()
        self.qkv, self.projection = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind()
        return self.projection(pytorch_sdpa(q, k, v).transpose(1, 2).reshape(x.shape))


def test_unmodified_model_compiled(device, compiler):
    wrap = partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=True)
    x = torch.randn(2, 12, 32, device=device)
    assert_same_when_activated(Block().to(device), x, device=device, wrap=wrap)


@pytest.mark.long
def test_unmodified_model_with_inductor(device, compiler):
    wrap = partial(torch.compile, fullgraph=True)
    x, padding = torch.randn(2, 12, 32, device=device), torch.rand(2, 12, device=device) < 0.2
    assert_same_when_activated(encoder(device), x, device=device, wrap=wrap, src_key_padding_mask=padding)


@pytest.mark.long
def test_export_keeps_pytorch_s_operator(activated):
    model, x = Block(), torch.randn(2, 12, 32)
    program = torch.export.export(model, (x,))
    for each in (program, program.run_decompositions()):
        assert "foveal" not in each.graph_module.code
        torch.testing.assert_close(each.module()(x), model(x))


@pytest.mark.long
def test_diffusers_transformer(device):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    widths = {"in_channels": 4, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    model = diffusers.FluxTransformer2DModel(**sizes, **widths, axes_dims_rope=(4, 4, 8)).to(device)
    shapes = {"hidden_states": (2, 16, 4), "encoder_hidden_states": (2, 7, 32), "pooled_projections": (2, 32)}
    shapes |= {"timestep": (2,), "img_ids": (16, 3), "txt_ids": (7, 3)}
    inputs = {name: torch.rand(shape, device=device) for name, shape in shapes.items()}
    # PyTorch's default on Hopper, cuDNN, gives this model NaN gradients when fresh memory holds NaN.
    reference = functools.partial(sdpa_kernel, SDPBackend.MATH)
    assert_same_when_activated(model, device=device, reference=reference, return_dict=False, **inputs)


def test_what_foveal_cannot_run_goes_to_pytorch_with_one_warning(device, activated, monkeypatch):
    monkeypatch.setattr(_activation, "_reported", set())
    q = random(3, 2, 9, 16, device=device)
    for reason, call in [
        ("float64", lambda: pytorch_sdpa(*[q.double()] * 3)),
        ("head sizes", lambda: pytorch_sdpa(*[q.repeat(1, 1, 1, 40)] * 3)),
        ("torch.func", lambda: torch.func.grad(lambda x: pytorch_sdpa(x, x, x).sum())(q[0])),
    ]:
        with warnings.catch_warnings(record=True) as caught, no_kernel_work():
            warnings.simplefilter("always")
            assert torch.equal(call(), call())
        assert sum(reason in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 1)])
def test_varlen_attn(device, activated, window):
    inputs = tensors(device, (30, 2, 16), (40, 2, 16))
    offsets = int32([0, 9, 9, 30], device), int32([0, 5, 12, 40], device)

    def ours(query, key, value):
        return varlen_attn(query, key, value, *offsets, 21, 28, window_size=window, scale=0.3)

    def formula(query, key, value):
        return formulas.packed_attention(query, key, value, *offsets, window_size=window, softmax_scale=0.3)[
            0
        ]

    assert_matches(ours, formula, inputs)
    lse = varlen_attn(*inputs.values(), *offsets, 21, 28, window_size=window, return_aux=AuxRequest(True))[1]
    exact = formulas.packed_attention(*(x.float() for x in inputs.values()), *offsets, window_size=window)[1]
    torch.testing.assert_close(lse, exact.nan_to_num(neginf=torch.inf), atol=1e-2, rtol=0)


def test_flash_operator_aligns_the_last_query_and_keeps_its_dropout(device, activated):
    inputs = tensors(device, (2, 4, 9, 16), (2, 2, 16, 16))
    visible = torch.ones(9, 16, dtype=torch.bool, device=device).tril(7)

    def ours(query, key, value, dropout_p=0.0):
        torch.manual_seed(0)
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, True)[0]

    assert_matches(ours, partial(math_sdpa, attn_mask=visible, enable_gqa=True), inputs)
    kept = ours(inputs["query"], inputs["key"], torch.eye(16).to(inputs["key"]).repeat(2, 2, 1, 1), 0.5) != 0
    assert 0.4 < kept[..., visible].float().mean() < 0.6

    def dropped(query, key, value):
        scores = (query @ key.repeat_interleave(2, 1).mT / 4).masked_fill(~visible, -torch.inf)
        return (2 * scores.softmax(-1) * kept) @ value.repeat_interleave(2, 1)

    assert_matches(partial(ours, dropout_p=0.5), dropped, inputs)


def describe(results):
    """The stride of an axis of one element means nothing."""
    return [
        (x.shape, x.dtype, [step * (size > 1) for step, size in zip(x.stride(), x.shape, strict=True)])
        if isinstance(x, torch.Tensor)
        else x
        for x in results
    ]


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "fused", "one head"])
@pytest.mark.parametrize("kind", ["sdpa", "dense", "packed"])
def test_kernels_keep_the_promises_of_pytorch_s_meta_kernels(kind, layout):
    """Compiled code trusts those. Fake CUDA tensors take the paths of a GPU, but for the launch."""

    def results(device, forward, backward):
        shape = [3, 2, 16] if kind == "packed" else [2, 3, 5, 16]
        shape[1] = 1 if layout == "one head" else shape[1]
        make = partial(torch.zeros, dtype=torch.bfloat16, device=device)
        q = make(shape)
        if layout == "fused":
            q = make(*shape[:-1], 48).narrow(-1, 0, 16)
        elif layout != "contiguous":
            q = make(*shape[:-3], shape[-2], shape[-3], 16).transpose(-2, -3)
        offsets = torch.arange(0, 4, 3, dtype=torch.int32, device=device) if kind == "packed" else None
        packing = offsets, offsets, 3, 3
        found = forward(q, q, q, *(() if kind == "sdpa" else packing), 0.1, True, False)
        grads = backward(q, q, q, q, *found[:2], *packing, 0.1, True, *found[-3:-1])
        return describe([*found, *grads])

    if kind == "sdpa":
        ours = _activation.sdpa_flash_forward, _activation.sdpa_flash_backward
        theirs = aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_flash_attention_backward
    else:
        ours = _activation.flash_forward, _activation.flash_backward
        theirs = aten._flash_attention_forward, aten._flash_attention_backward
    expected = results("meta", *theirs)
    assert results("cpu", *ours) == expected
    with FakeTensorMode():
        assert results("cuda", *ours) == expected


def test_fake_cuda_calls_reach_foveal(activated, monkeypatch):
    monkeypatch.setattr(_activation, "_reported", set())
    with FakeTensorMode(), foveal.torch_internals.Recording() as recording:
        q = torch.empty(2, 4, 128, 64, dtype=torch.bfloat16, device="cuda")
        assert pytorch_sdpa(q, q, q, is_causal=True).shape == q.shape
        with pytest.warns(UserWarning, match="float32 on cuda"):
            pytorch_sdpa(*[q.float()] * 3)
    assert [call[0] for call in recording.calls].count(
        torch.ops.foveal.flash_attention_forward.flash_attn
    ) == 1


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_foveal_comes_before_cudnn(gpu, compiler, backend):
    q = random(2, 4, 512, 128, device=gpu).requires_grad_()

    def operators():
        torch.compiler.reset()
        attend = partial(pytorch_sdpa, is_causal=True)
        attend = attend if backend is None else torch.compile(attend, backend=backend, fullgraph=True)
        attend(q, q, q).sum().backward()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            attend(q, q, q).sum().backward()
        return " ".join(event.key for event in profile.key_averages())

    if "cudnn" not in operators():
        pytest.skip("PyTorch does not prefer cuDNN on this GPU")
    foveal.activate()
    try:
        assert launches(operators) > 0
        assert "cudnn" not in operators()
    finally:
        foveal.deactivate()
    assert "cudnn" in operators()


def test_callers_of_the_flash_operators_on_a_gpu(gpu, activated):
    inputs = tensors(gpu, (2, 2, 40, 60), (2, 2, 200, 60))
    visible = torch.ones(40, 200, dtype=torch.bool, device=gpu).tril(160)
    ours = partial(pytorch_sdpa, attn_mask=causal_lower_right(40, 200))
    assert launches(lambda: assert_matches(ours, partial(math_sdpa, attn_mask=visible), inputs)) > 0

    rows = [random(length, 2, 64, device=gpu) for length in (5, 130)]
    nested = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    assert launches(lambda: pytorch_sdpa(nested, nested, nested)) > 0
    for out, row in zip(pytorch_sdpa(nested, nested, nested).unbind(), rows, strict=True):
        torch.testing.assert_close(out, math_sdpa(*[row.transpose(0, 1)] * 3), atol=3e-2, rtol=0)
