"""The functions between a layer's linears, each against its formula."""

import math
from functools import partial

import pytest
import torch

import formulas
import foveal
from foveal.delay._products import matmul_into
from foveal.ops import core, rowwise
from harness import (
    BF16,
    FP16,
    FP32,
    LAYOUTS,
    NAN,
    assert_accurate,
    assert_identical,
    assert_zero,
    differentiate,
    in_float64,
    int32,
    no_kernel_work,
    random,
    usual_dtype,
)

YARN = core.Rope(64, theta=10000, factor=40, original_length=4096, amplitude=1.25)


def check(function, formula, inputs, upstream, dtype):
    __tracebackhide__ = True
    actual = differentiate(function, inputs, upstream)
    exact = differentiate(formula, in_float64(inputs), upstream)
    assert_accurate(actual, exact, differentiate(formula, inputs, upstream), dtype)
    return actual


def rotation_of(tokens, dim, device):
    ranges = foveal.causal_ranges(int32([0, tokens], device), tokens)
    return core.rope_table(*ranges, None, core.Rope(dim, amplitude=1.25))


def rotate(x, rotation, start=0, interleaved=True, inverse=False):
    cos, sin = rotation.to(x.dtype).view(len(x), *[1] * (x.dim() - 2), -1).chunk(2, -1)
    sin = -sin if inverse else sin
    end = start + rotation.shape[1]
    part = x[..., start:end]
    a, b = (part[..., ::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([x[..., :start], turned.flatten(-2), x[..., end:]], -1)


def normalise(x, weight=None, bias=None, *, eps, centered=False, width=None, rotation=None, **options):
    keep = (options["mask"] != 0).view(-1, *[1] * (x.dim() - 1))
    x = x.where(keep, 0)
    part = x[..., :width]
    part = part - part.mean(-1, keepdim=True) if centered else part
    part = part * (part.square().mean(-1, keepdim=True) + eps).rsqrt()
    part = part if weight is None else part * weight.to(x.dtype)
    part = part if bias is None else part + bias.to(x.dtype)
    y = torch.cat([part, x[..., part.shape[-1] :]], -1)
    if rotation is not None:
        y = rotate(y, rotation, options.get("rope_start", 0), options.get("interleaved", True))
    return y.where(keep, 0)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("layout", [None, *LAYOUTS])
def test_matmul(device, dtype, layout):
    place = LAYOUTS.get(layout, lambda tensor: tensor)
    a, b, start = (
        random(3, *shape, device=device, dtype=dtype) for shape in [(70, 200), (200, 136), (70, 136)]
    )
    exact = a.double() @ b.double()
    out, total = place(torch.empty_like(start)), place(start.to(FP32, copy=True))
    matmul_into(out, place(a), b)
    matmul_into(total, a, place(b), add=True)
    torch.testing.assert_close(out, exact.to(dtype), rtol=2 * torch.finfo(dtype).eps, atol=2e-4)
    torch.testing.assert_close(total, (exact + start).float(), rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 300, 1), (5, 1, 7), (3, 9001, 17), (4, 0, 4), (0, 4, 4)])
def test_matmul_of_thin_matrices(device, sizes):
    rows, depth, columns = sizes
    a, b = random(depth, rows, device=device).T, random(depth, columns, device=device)
    out = a.new_empty(rows, columns, dtype=FP32)
    matmul_into(out, a, b)
    torch.testing.assert_close(out, (a.double() @ b.double()).float(), rtol=1e-5, atol=3e-3)


def test_rope_table_follows_yarn_at_any_position(device):
    positions = torch.tensor([0, 1, -3, 4095, 163839, 2**31 + 5], device=device)
    pair = torch.arange(32, device=device, dtype=torch.float64)
    ramp = ((pair - 10) / (23 - 10)).clamp(0, 1)  # DeepSeek-V3 slows its pairs from the 10th to the 23rd
    angles = positions[:, None] * 10000 ** (-pair / 32) * (1 - ramp + ramp / 40)
    ranges = foveal.causal_ranges(int32([0, 6], device), 6)
    expected = 1.25 * torch.cat([angles.cos(), angles.sin()], 1)
    torch.testing.assert_close(core.rope_table(*ranges, positions, YARN), expected.float(), rtol=0, atol=2e-6)


def test_positions_restart_and_padding_has_no_weight(device):
    starts, ends = foveal.causal_ranges(int32([0, 3, 3, 7], device), 8, seqused=int32([2, 0, 4], device))
    assert ends.tolist() == [1, 2, 0, 4, 5, 6, 7, 0]
    given = core.rope_table(starts, ends, int32([0, 1, -1, 0, 1, 2, 3, -1], device), YARN)
    assert torch.equal(core.rope_table(starts, ends, None, YARN), given)
    assert core.loss_weights(ends, 3.0, True).tolist() == [0.5, 0.5, 0, 0.5, 0.5, 0.5, 0.5, 0]
    assert core.loss_weights(ends.repeat(512), 3.0, True).max() == 0.5 / 512
    assert core.loss_weights(ends, 3.0, False).tolist() == [3, 3, 0, 3, 3, 3, 3, 0]
    assert_zero(weights=core.loss_weights(ends * 0, 3.0, True))


# The shape of a row, the parameters, the width of the rotation, and the options.
NORMS = {
    "query_latent": ((1536,), ["weight"], None, {}),
    "latent_row": ((576,), ["weight"], 64, {"width": 512, "rope_start": 512}),
    "indexer_key": ((128,), ["weight", "bias"], 64, {"centered": True, "interleaved": False}),
    "per_head": ((3, 512), [], 64, {"rope_start": 448}),
    "odd_interleaved": ((2, 45), ["weight"], 6, {"width": 41, "rope_start": 37}),
    "odd_half_split": (
        (20,),
        ["weight", "bias"],
        10,
        {"centered": True, "rope_start": 3, "interleaved": False},
    ),
}


def norm_case(name, device, dtype, tokens=131):
    row, parameters, dim, options = NORMS[name]
    mask = (torch.arange(tokens, device=device) % 7).int()
    x, dy = (random(tokens, *row, device=device, dtype=dtype) + 0.5 for _ in range(2))
    x[mask == 0] = dy[mask == 0] = NAN
    inputs = {"x": x} | {
        p: random(options.get("width", row[-1]), device=device, dtype=FP32) for p in parameters
    }
    options = options | {"eps": 1e-3, "mask": mask, "rotation": dim and rotation_of(tokens, dim, device)}
    return inputs, {"y": dy}, options


def norm(x, weight=None, bias=None, **options):
    return core.norm(x, weight, bias, **options)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("name", NORMS)
def test_norm(device, name, dtype):
    inputs, upstream, options = norm_case(name, device, dtype)
    actual = check(partial(norm, **options), partial(normalise, **options), inputs, upstream, dtype)
    assert_zero(y=actual["y"][::7], dx=actual["dx"][::7])


def test_norm_sums_its_weights_gradients_over_many_rows(device):
    inputs, upstream, options = norm_case("indexer_key", device, usual_dtype(device), tokens=4500)
    actual = check(
        partial(norm, **options), partial(normalise, **options), inputs, upstream, inputs["x"].dtype
    )
    assert_identical(differentiate(norm, inputs, upstream, **options), actual)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_norm_gives_the_same_bits_in_any_layout(device, layout):
    case = norm_case("latent_row", device, usual_dtype(device))
    moved = [{k: LAYOUTS[layout](v) if torch.is_tensor(v) else v for k, v in group.items()} for group in case]
    assert_identical(differentiate(norm, *moved[:2], **moved[2]), differentiate(norm, *case[:2], **case[2]))


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("heads", [5, 23])
def test_rope(device, heads, interleaved, inverse):
    x, dy = (random(50, heads, 192, device=device) for _ in range(2))
    options = {
        "rotation": rotation_of(50, 64, device),
        "start": 128,
        "interleaved": interleaved,
        "inverse": inverse,
    }
    check(partial(core.rope, **options), partial(rotate, **options), {"x": x}, {"y": dy}, x.dtype)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_gives_the_same_bits_in_place_and_for_any_number_of_heads(device, interleaved):
    x, rotation = random(9, 35, 64, device=device), rotation_of(9, 64, device)
    expected = torch.cat([core.rope(part, rotation, interleaved=interleaved) for part in x.split(5, 1)], 1)
    rowwise.rope_into(x, x, rotation, interleaved)
    assert torch.equal(x, expected)


def test_padding_in_wide_rows_becomes_zeros(device):
    x = random(3, 2056, device=device)
    x[1] = torch.nan
    assert torch.equal(core.zero_padding(x, int32([1, 0, 3], device)), x.nan_to_num())


class Attention:
    """Two documents and some padding, at DeepSeek's widths."""

    scale = 0.07

    def __init__(self, device, interleaved=True, tokens=150, heads=4):
        self.interleaved = interleaved
        self.dtype = usual_dtype(device)
        offsets = int32([0, tokens // 3, tokens * 9 // 10], device)
        self.sequences = core.Sequences(offsets, offsets)
        self.causal = core.Keys(None, *foveal.causal_ranges(offsets, tokens))
        self.rotation = core.rope_table(*self.causal[1:], None, core.Rope(64))
        self.inputs = {
            "q": random(tokens, heads, 192, device=device),
            "kv": random(tokens, 576, device=device),
            "up": random(heads, 256, 512, device=device, std=0.05),
        }
        self.upstream = {"heads": random(tokens, heads, 128, device=device), "lse": None}
        self.indexer = {
            "index_q": random(tokens, 32, 128, device=device, std=0.2),
            "index_k": random(tokens, 128, device=device),
            "weights": random(tokens, 32, device=device, dtype=FP32, std=0.1),
        }
        self.sparse = core.Keys(
            foveal.indexer_topk(**self.indexer, topk=32, starts=self.causal.starts, ends=self.causal.ends)
        )

    def scores(self, q, kv, up):
        return core.Scores(q, kv, up[:, :128], self.rotation, self.scale, self.interleaved)

    def run(self, kind, q, kv, up):
        if kind == "expanded":
            return core.expanded_attention(self.scores(q, kv, up), up[:, 128:], self.sequences)
        return core.absorbed_attention(self.scores(q, kv, up), up[:, 128:], self.keys(kind))

    def keys(self, kind):
        return self.sparse if kind == "sparse" else self.causal

    def absorb(self, q, up):
        latent = formulas.product(q[..., :128].transpose(0, 1), up[:, :128]).transpose(0, 1)
        return torch.cat([latent, rotate(q[..., 128:], self.rotation, 0, self.interleaved)], -1)

    def formula(self, kind, q, kv, up):
        out, lse = formulas.mla(self.absorb(q, up), kv, softmax_scale=self.scale, **self.keys(kind)._asdict())
        return formulas.product(out.transpose(0, 1), up[:, 128:].mT).transpose(0, 1), lse

    def loss(self, kind, index_q, index_k, weights):
        lse = self.run(kind, **self.inputs)[1]
        indexer = core.Indexer(index_q, index_k, weights)
        return core.indexer_loss(indexer, self.scores(**self.inputs), lse, self.keys(kind))

    def loss_formula(self, kind, index_q, index_k, weights):
        q, kv, up = (tensor.to(index_q.dtype) for tensor in self.inputs.values())
        target = self.absorb(q, up), kv, self.formula(kind, q, kv, up)[1]
        keys = self.keys(kind)._asdict()
        return formulas.indexer_loss(index_q, index_k, weights, *target, softmax_scale=self.scale, **keys)


KINDS = ["sparse", "absorbed", "expanded"]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_attention(device, kind, interleaved):
    case = Attention(device, interleaved)
    # The LSE has the rounding of the absorbed queries or of the expanded keys, so the loss tests it.
    upstream = {"heads": case.upstream["heads"]}
    run, formula = (lambda f=f, **x: f(kind, **x)[0] for f in (case.run, case.formula))
    actual = check(run, formula, case.inputs, upstream, case.dtype)
    assert_zero(**{name: actual[name][135:] for name in ("heads", "dq", "dkv")})


@pytest.mark.parametrize("kind", KINDS)
def test_indexer_loss(device, kind):
    case = Attention(device)
    upstream = {"loss": random(150, device=device, dtype=FP32)}
    check(partial(case.loss, kind), partial(case.loss_formula, kind), case.indexer, upstream, case.dtype)


@pytest.mark.parametrize(("early", "heads"), [(0, 4), (0, 72), (40, 4)])
def test_the_target_that_comes_with_the_attention(device, early, heads):
    case = Attention(device, heads=heads)
    q, kv, up = case.inputs.values()
    # Later keys score higher, so that the softmax rescales what it has summed.
    scores = case.scores(q, kv * torch.linspace(0.1, 6, 150, device=device)[:, None].to(kv.dtype), up)
    indices = foveal.indexer_topk(**case.indexer, topk=140, starts=case.causal.starts, ends=case.causal.ends)
    indices[::3, 1::5] = -1
    tokens = core.EarlyTokens(case.sequences, early, early) if early else None
    out, target = core.attention_and_target(scores, up[:, 128:], indices, tokens)
    if tokens:
        expected, lse = core.mixed_attention(scores, up[:, 128:], indices, tokens)
    else:
        expected, lse = core.absorbed_attention(scores, up[:, 128:], core.Keys(indices))
    assert torch.equal(out, expected) and not target[indices < 0].any()
    apart = core.mla_indexer_target(scores, lse, core.Keys(indices))
    if early and case.dtype != FP32:  # The two routes round their operands differently.
        assert (target - apart).norm() < 0.03 * apart.norm()
    else:
        torch.testing.assert_close(target, apart, rtol=1e-5 if case.dtype == FP32 else 2**-8, atol=1e-9)
    torch.testing.assert_close(target.sum(1), heads * (indices >= 0).any(1).float(), rtol=2**-8, atol=0)


@pytest.mark.parametrize("topk", [20, 200])
def test_a_loss_on_the_selections_own_scores(device, topk):
    case = Attention(device)
    indexer = core.Indexer(**case.indexer)
    indices, scores = core.select_with_scores(indexer, case.causal, topk)
    ranges = {"starts": case.causal.starts, "ends": case.causal.ends}
    assert torch.equal(indices, foveal.indexer_topk(**case.indexer, topk=topk, **ranges))
    assert not scores[indices < 0].any()
    loss = partial(core.target_loss, indexer, torch.rand_like(scores), core.Keys(indices))
    assert torch.equal(loss(scores=scores), loss()) and not torch.equal(loss(scores=2 * scores), loss())


@pytest.mark.parametrize("kind", KINDS)
def test_no_tokens_is_no_work(device, kind):
    with no_kernel_work():
        case = Attention(device, tokens=0)
        grads = differentiate(partial(case.run, kind), case.inputs, case.upstream)
        differentiate(partial(case.loss, kind), case.indexer, {"loss": case.rotation[:, 0]})
        x, weight = case.inputs["kv"], random(576, device=device)
        grads |= differentiate(norm, {"x": x, "weight": weight}, {"y": x}, eps=1e-6)
    assert_zero(dup=grads["dup"], dweight=grads["dweight"])


def test_bad_arguments_are_named(device):
    case = Attention(device, tokens=9)
    q, kv, up = case.inputs.values()
    scores = case.scores(q, kv, up)
    with pytest.raises(ValueError, match=r"kv has shape \[9, 512\]"):
        core.absorbed_attention(scores._replace(kv=kv[:, :512]), up[:, 128:], case.causal)
    with pytest.raises(TypeError, match="v_up has dtype float16"):
        core.expanded_attention(scores, up[:, 128:].half(), case.sequences)
    with pytest.raises(ValueError, match="neither indices nor ends"):
        core.absorbed_attention(scores, up[:, 128:], core.Keys())
    with pytest.raises(ValueError, match="first rotated channel is 129"):
        core.rope(q, case.rotation, start=129)
    with pytest.raises(ValueError, match=r"weight has shape \[576\]"):
        core.norm(kv, kv[0], eps=1e-6, width=512)
    with pytest.raises(ValueError, match="epsilon is -1"):
        core.norm(kv, None, eps=-1.0)
    with pytest.raises(ValueError, match="theta is nan"):
        core.rope_table(*case.causal[1:], None, core.Rope(64, math.nan))
    with pytest.raises(ValueError, match="overlaps a"):
        matmul_into(kv[:, :9], kv, kv.T)


def test_two_chunks_give_what_one_does(gpu):
    """128 heads of 5,000 queries take two chunks, and 4 heads take one."""
    case = Attention(gpu, tokens=5000, heads=128)
    whole = differentiate(partial(case.run, "sparse"), case.inputs, case.upstream)
    q, kv, up = case.inputs.values()
    upstream = {"heads": case.upstream["heads"][:, -4:], "lse": None}
    part = differentiate(partial(case.run, "sparse"), {"q": q[:, -4:], "kv": kv, "up": up[-4:]}, upstream)
    for name, last_heads in {
        "heads": whole["heads"][:, -4:],
        "dq": whole["dq"][:, -4:],
        "dup": whole["dup"][-4:],
    }.items():
        assert (last_heads - part[name]).float().norm() < 0.01 * part[name].float().norm(), name
