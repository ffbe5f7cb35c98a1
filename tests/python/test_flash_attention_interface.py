"""The explicit backward, given buffers, and what is particular to attention under PyTorch."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import foveal
from examples import EXAMPLES
from flash_cases import dense, offsets, packed
from harness import BF16, LAYOUTS, NAN, assert_identical, int32

GRADS = ("dq", "dk", "dv", "dlearnable_sink")


@pytest.fixture(params=["dense", "packed"])
def case(request, device):
    return EXAMPLES[request.param](device)


def assert_gradients_of(case, grads):
    expected = case.run()
    assert_identical(dict(zip(GRADS, grads, strict=True)), {name: expected[name] for name in GRADS})


@pytest.mark.parametrize("given", [(), ("dk",), ("dq", "dv"), ("dq", "dk", "dv")], ids="-".join)
def test_explicit_backward(case, given):
    buffers = {name: buffer for name, buffer in case.buffers().items() if name in given}
    versions = {name: buffer._version for name, buffer in buffers.items()}
    case.inputs["q"].requires_grad_()
    grads = foveal.flash_attn_backward(**case.backward_arguments(), **buffers)
    assert_gradients_of(case, grads)
    assert not any(grad.requires_grad for grad in grads)
    for name, buffer in buffers.items():
        assert grads[GRADS.index(name)] is buffer
        assert buffer._version > versions[name]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_explicit_backward_with_any_strides(case, layout):
    arguments = case.backward_arguments() | case.buffers()
    arguments = {name: layout(x) if torch.is_tensor(x) else x for name, x in arguments.items()}
    assert_gradients_of(case, foveal.flash_attn_backward(**arguments))


def test_buffers_cut_from_one_tensor(device):
    case = dense(device, 70, 70, heads=(2, 2), dtype=BF16, sink=True, deterministic=True)
    fused = torch.full((2, 70, 4, 2, 64), NAN, dtype=BF16, device=device)
    dq, dk, untouched, dv = fused.unbind(2)
    assert_gradients_of(case, foveal.flash_attn_backward(**case.backward_arguments(), dq=dq, dk=dk, dv=dv))
    assert untouched.isnan().all()


def test_explicit_backward_takes_every_option_of_the_forward(case):
    grads = foveal.flash_attn_backward(**case.backward_arguments(), window_size=None, return_lse=True)
    assert_gradients_of(case, grads)


def test_explicit_backward_under_autocast_keeps_the_forwards_dtype(case, device):
    arguments = case.backward_arguments()
    with torch.autocast(device, torch.float16):
        grads = foveal.flash_attn_backward(**arguments)
    assert_gradients_of(case, grads)


def test_explicit_backward_on_some_of_the_keys(device):
    """As in ring attention. Each part gives the whole of dsink."""
    case = dense(device, 70, 140, sink=True, dlse=True)
    whole = case.backward_arguments()
    expected = dict(zip(GRADS, foveal.flash_attn_backward(**whole), strict=True))
    part = whole | {name: whole[name][:, :64] for name in "kv"}
    _, dk, dv, dsink = foveal.flash_attn_backward(**part)
    torch.testing.assert_close(
        (dk, dv), (expected["dk"][:, :64], expected["dv"][:, :64]), atol=1e-3, rtol=1e-2
    )
    torch.testing.assert_close(dsink, expected["dlearnable_sink"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dlse", [False, True])
@pytest.mark.parametrize("part", ["causal", "mask", "empty", "packed", "packed and empty"])
def test_dsink_counts_the_rows_whose_keys_are_in_other_calls(device, part, dlse):
    """The first 20 rows have no keys in any call, so their `dout` is not read."""
    settings = {"sink": True, "dlse": dlse, "causal": True}
    if part.startswith("packed"):
        case = packed(device, [0, 20, 150, 300], [0, 0, 130, 280], (310, 280), **settings)
    else:
        case = dense(device, 300, 280, **settings)
    whole = case.backward_arguments()
    expected = foveal.flash_attn_backward(**whole)[3]
    whole["dout"][..., :20, :, :] = NAN

    keys = 0 if part.endswith("empty") else 40
    some = {name: whole[name][..., 280 - keys :, :, :] for name in "kv"}
    if part.startswith("packed"):
        some["cu_seqlens_k"] = int32([0, 0, 0, keys], device)
    if part == "mask":
        seen = torch.ones(1, 1, 300, keys, dtype=torch.bool, device=device).tril(-260)
        some |= {"mask": foveal.Mask.from_dense(seen), "causal": False}
    dsink = foveal.flash_attn_backward(**whole | some)[3]
    torch.testing.assert_close(dsink, expected, atol=1e-3, rtol=1e-4)


def test_buffers_in_inference_mode(case):
    with torch.inference_mode():
        grads = foveal.flash_attn_backward(**case.backward_arguments(), **case.buffers())
    assert_gradients_of(case, grads)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_buffers_under_compile(case, backend, compiler):
    buffers = case.buffers()
    compiled = torch.compile(foveal.flash_attn_backward, fullgraph=True, backend=backend)
    grads = compiled(**case.backward_arguments(), **buffers)
    assert all(grad is buffer for grad, buffer in zip(grads[:3], buffers.values(), strict=True))
    assert_gradients_of(case, grads)


def test_opcheck_of_the_backward_into_buffers(device):
    case = EXAMPLES["dense"](device)
    q, k, v, _ = case.inputs.values()
    out, lse = foveal.flash_attn_func(q, k, v, return_lse=True)
    tensors = *case.buffers().values(), None, out, lse, case.upstream["out"], None, q, k, v, *[None] * 5
    options = None, False, -1, -1, 0.0, True
    torch.library.opcheck(torch.ops.foveal.flash_attention_backward_into.default, (*tensors, *options))


def test_fake_gpu_backward_needs_no_gpu():
    case = EXAMPLES["packed"]("cpu")
    with FakeTensorMode():
        fake = case.map(lambda x: torch.empty(x.shape, dtype=x.dtype, device="cuda"))
        grads = foveal.flash_attn_backward(**fake.backward_arguments())
    assert [(x.shape, x.is_cuda) for x in grads] == [(x.shape, True) for x in case.inputs.values()]


def test_an_unused_lse_gets_no_gradient_tensor(case):
    case.inputs["q"].requires_grad_()
    out, _ = case.forward()
    seen = []
    out.grad_fn.register_prehook(seen.append)
    out.backward(case.upstream["out"])
    assert seen[0][1] is None


@pytest.mark.parametrize("hint", [int, torch.tensor], ids=["int", "tensor"])
def test_changing_lengths_compile_once(device, hint, compiler):
    compiled = torch.compile(foveal.flash_attn_varlen_func, backend="aot_eager", fullgraph=True, dynamic=True)
    for lengths in ([30, 41], [100, 3, 9, 17], [5, 200, 8, 1, 1]):
        case = packed(device, offsets(lengths), causal=True, deterministic=True).map(torch.clone)
        case.options |= {"max_seqlen_q": hint(max(lengths)), "max_seqlen_k": hint(max(lengths))}
        expected = case.run()
        case.options["return_lse"] = True
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_identical(case.run(compiled), expected)


def test_sliced_keys_under_compile(device, compiler):
    def function(q, k, v):
        return foveal.flash_attn_func(q, k[:, 3:, ::2], v[:, 3:, 2:], causal=True, deterministic=True)

    case = dense(device, 40, 90, heads=(4, 4), dtype=BF16)
    del case.upstream["lse"]
    expected = case.run(function)
    assert_identical(case.run(torch.compile(function, fullgraph=True, backend="aot_eager")), expected)
    # Inductor asserts that the real strides are the fake ones.
    assert torch.equal(torch.compile(function, fullgraph=True)(**case.inputs), expected["out"])


def test_autocast_under_compile(device, compiler):
    case = dense(device, 40, 90, dtype=torch.float32, deterministic=True, return_lse=True)
    with torch.autocast(device, BF16):
        results = case.run(torch.compile(foveal.flash_attn_func, fullgraph=True, backend="aot_eager"))
        assert_identical(results, case.run())
    assert results["out"].dtype == BF16


def test_the_counters_move_with_real_work(device):
    before = foveal.kernel_stats()
    dense(device, 40, 90).run()
    after = foveal.kernel_stats()
    assert after.launched >= before.launched + 2
    assert after.scratch_bytes > before.scratch_bytes
    assert (after.compiled + after.loaded > 0) or device == "cpu"


def test_running_out_of_scratch_is_pytorchs_error(device):
    # Keys with a last stride of 2 have to be copied, which would take 32 TiB.
    q = torch.zeros(1, 1, 4096, 256, dtype=BF16, device=device)
    k = q.new_zeros(2**24 + 2**13).as_strided((1, 2**24, 4096, 256), (0, 1, 1, 2))
    with pytest.raises(torch.OutOfMemoryError):
        foveal.flash_attn_func(q, k, k)
