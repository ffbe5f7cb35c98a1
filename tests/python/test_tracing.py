"""Traced mask and score functions keep PyTorch's meaning, or are refused."""

import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask

import foveal
from foveal.variants.tracing import trace_mask, trace_score
from harness import usual_dtype
from variant_cases import gym_masks, gym_scores, modified, transformers_masks, visible_pairs

SIZES = B, H, Q, K = 2, 2, 19, 23
OPERATORS = [
    getattr(operator, name)
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "and_", "lshift", "rshift", "lt", "ge"]
]
MASKS = gym_masks("cpu") | transformers_masks("cpu")


def planned(mask_mod, batch, heads, queries, keys, device):
    mask = foveal.Mask.from_function(mask_mod, queries, keys, batch=batch, heads=heads, device=device)
    return mask.to_dense().expand(batch or 1, heads or 1, queries, keys)


def test_the_masks_of_other_projects(device):
    for name, mask_mod in (gym_masks(device) | transformers_masks(device)).items():
        expected = visible_pairs(mask_mod, 2, 2, 144, 144, device)
        assert torch.equal(planned(mask_mod, 2, 2, 144, 144, device), expected), name


def integer_functions(device):
    def integers(*shape, dtype=torch.int64, low=-9, high=10):
        return torch.randint(low, high, shape, device=device).to(dtype)

    a, big = integers(K), integers(K, dtype=torch.int32, low=-(2**31), high=2**31)
    odd, small = 2 * integers(K) + 1, integers(K, dtype=torch.uint8, low=0, high=256)
    signed, xy = integers(K, dtype=torch.int8, low=-128, high=128), integers(B, K, 3)
    x, flags = integers(K) / 4, integers(K) > 0
    table, grid = integers(H, 2 * K, dtype=torch.int32), integers(B, Q, K) > 0
    seven, borders = torch.tensor(7, device=device), torch.tensor([-3, 0, 4, 11], device=device)
    two, order, mix = seven - 5, torch.tensor([2, 0, 1], device=device), integers(2 * len(OPERATORS))
    square = integers(3, 3).float()
    linear = torch.nn.Linear(3, 3, device=device)
    return {
        "floor": lambda b, h, q, k: (q - k) // odd[k] + (q - k) % odd[q] * 100,
        "trunc": lambda b, h, q, k: (
            torch.div(q - k, odd[k], rounding_mode="trunc") + (q - k).fmod(odd[q]) * 99
        ),
        "reflected": lambda b, h, q, k: (
            (3 - (q + k)) + 100 // (q + k + 1) + 50 % (q + k + 1) + (1 << (q + k) % 5)
        ),
        "captured right": lambda b, h, q, k: (
            torch.stack([f(i, two) for f in OPERATORS for i in (q, q + k)]).long().mul(mix).sum()
        ),
        "captured left": lambda b, h, q, k: (
            torch.stack([f(two, i % 5 + 1) for f in OPERATORS for i in (q, q + k)]).long().mul(mix).sum()
        ),
        "captured index": lambda b, h, q, k: xy[b, q][two] * xy[b, q - k][two] + xy[b, k][order][0],
        "matrix": lambda b, h, q, k: (xy[b, q].float() @ square - square @ xy[b, k].float()).long()[0],
        "int32": lambda b, h, q, k: (big[q] + big[k]) * big[k] - 5,
        "int32 and a scalar": lambda b, h, q, k: (big[q] - big[k]).abs() + seven,
        "uint8": lambda b, h, q, k: ~(small[q] - small[k]) // 3 + 200,
        "int8": lambda b, h, q, k: -(signed[q] * signed[k]) + small[k],
        "narrowing": lambda b, h, q, k: (q * k * 999).to(torch.int16) + (q * k).byte(),
        "bits": lambda b, h, q, k: (~(q ^ k) << 2 | a[q] & a[k]) >> 1,
        "booleans": lambda b, h, q, k: (flags[q] + flags[k]) * (flags[q] ^ (q != k)),
        "counting": lambda b, h, q, k: (q > k).int() + (q >= k) + flags[q] * a[k],
        "logical": lambda b, h, q, k: torch.logical_xor(torch.logical_and(a[q], x[k]), (q - k).logical_not()),
        "clamp": lambda b, h, q, k: (q - k).clamp(-3, 8) + torch.clamp(q + k, max=9) + (k - q).clamp_min(0),
        "extremes": lambda b, h, q, k: torch.max(q, k) * torch.minimum(a[q], k) + (q - k).sign(),
        "where": lambda b, h, q, k: torch.where(q > k, a[q], 4) + q.where(k > 3, k) + seven.where(q == k, k),
        "masked_fill": lambda b, h, q, k: a[q].masked_fill(k > 4, 3) + torch.add(q, k, alpha=3),
        "powers": lambda b, h, q, k: (q - k) ** 3 + (q + k).square(),
        "to_int": lambda b, h, q, k: ((q - k) / 4).long() * 100 + (x[q] * x[k]).int(),
        "rounding": lambda b, h, q, k: (
            torch.stack([f(x[q] + x[k]) for f in (torch.round, torch.ceil)]).prod().long()
        ),
        "trunc of floats": lambda b, h, q, k: ((x[q] - k).trunc() + 9 * (x[q] - k).floor()).long(),
        "log2": lambda b, h, q, k: torch.log2((2 * torch.ones_like(q) << q + k).float()).long(),
        "special": lambda b, h, q, k: (
            (x[q] / x[k]).isnan() + 2 * (x[q] / x[k]).isinf() + 4 * (q / k).isfinite()
        ),
        "numpy": lambda b, h, q, k: np.int64(3) * (q - k) + np.int32(2) + ((q - k) > np.float32(1.5)),
        "all and any": lambda b, h, q, k: ((xy[b, q] - xy[b, k]).abs() < 9).all(-1) ^ (xy[0, q] == k).any(),
        "sum": lambda b, h, q, k: ((xy[b, q, :2] - xy[b, k][1:]) ** 2).sum(dim=-1) + (xy[1, q] - k).amax(),
        "elements": lambda b, h, q, k: (
            (xy[b, q] * k)[-1] + sum(xy[b, k] - q) + (xy[..., q, 0] * k[None]).min()
        ),
        "bucketize": lambda b, h, q, k: (
            torch.bucketize(q - k, borders) + 9 * torch.bucketize(k - q, borders, right=True)
        ),
        "negative index": lambda b, h, q, k: table[h, q - k] + table[-1, k - q],
        "chained": lambda b, h, q, k: table[h][q - k] + table.T[q + k][h] * 20 + grid[b][q][k] * 400,
        "three tables": lambda b, h, q, k: grid[b, q, k] + small[(q + k) % K] + table[a[q] % 2, a[k]],
        "a row of a table": lambda b, h, q, k: xy[b, q - k].sum(),
        "anything on one side": lambda b, h, q, k: xy[b, q].sort().values[1] + xy[b, k].flip(0).cumsum(0)[1],
        "a module on one side": lambda b, h, q, k: linear(xy[b, q].float()).argmax() * k,
        "the diagonal": lambda b, h, q, k: grid[b, q, q] + grid[1 - b, h, k] * 2,
        "no token": lambda b, h, q, k: b * 2 + h + q.new_full((), 5),
    }


@pytest.mark.parametrize("name", integer_functions("cpu"))
def test_integers_are_exactly_pytorchs(device, name):
    function, dtypes = integer_functions(device)[name], []
    expected = modified(lambda _, *pair: function(*pair), torch.zeros(SIZES, device=device))

    def agrees(*pair):
        result = function(*pair)
        dtypes.append(result.dtype)
        return result == expected[pair]

    assert planned(agrees, *SIZES, device).all()
    assert dtypes == [expected.dtype]


FLOAT_FUNCTIONS = {
    "arithmetic": lambda x, y: (2 - x) * y / (3 + x * x) - x,
    "sigmoid": lambda x, y: torch.sigmoid(x) + (x * 30).sigmoid().clamp_min(1e-30).log() / 30,
    "log_sigmoid": lambda x, y: F.logsigmoid(x * y),
    "exponentials": lambda x, y: x.exp() + torch.exp2(x * y) + torch.expm1(x / 9) + 1.5**x,
    "logarithms": lambda x, y: (x.abs() + 1).log2() + (x * x + 0.1).log10() + (x / 20).log1p(),
    "roots": lambda x, y: (x * x + 1).sqrt() + (x * x + 2).rsqrt() + (x + 9) ** 0.5 + (x + 9).reciprocal(),
    "powers": lambda x, y: x**2 + x.pow(3) / 9 + (x + 9) ** y,
    "angles": lambda x, y: x.sin() + torch.cos(x * y) + (x / 4).tan() + x.tanh() + x.erf(),
    "relu": lambda x, y: F.relu(x) + F.leaky_relu(x - 1, 0.2) + F.elu(x, 0.7),
    "gelu": lambda x, y: F.gelu(x) + F.gelu(x * y, approximate="tanh"),
    "softplus": lambda x, y: F.softplus(x) + F.softplus(x, beta=9, threshold=4) + F.silu(x),
    "ties": lambda x, y: x.clamp(-1.1, 0.6) + torch.maximum(x, y) + 2 * torch.min(x, y),
    "where": lambda x, y: torch.where(x > y, x, -y) + x.masked_fill(x < 0, 0.5),
    "vectors": lambda x, y: torch.stack((x, y + 5, x * y)).norm() + torch.stack([x, y]).mean(),
}


@pytest.mark.parametrize("name", FLOAT_FUNCTIONS)
def test_floats_and_their_slopes_are_pytorchs(device, name):
    """With one key and no product, the LSE is the function of the bias. The points include the corners."""
    function = FLOAT_FUNCTIONS[name]
    points = torch.cartesian_prod(torch.arange(-8, 9) / 4, torch.tensor([-1, 0, 0.5, 1.25])).to(device)
    x, y = (column.clone().requires_grad_() for column in points.T)
    zeros = torch.zeros(1, len(x), 1, 8, device=device, dtype=usual_dtype(device))
    _, lse = foveal.flash_attn_func(
        *(zeros, zeros[:, :1], zeros[:, :1]),
        bias=x[:, None],
        score_mod=lambda score, b, h, q, k: function(score, y[q]),
        return_lse=True,
    )
    results = lse.flatten(), torch.vmap(function)(x.double(), y.double()).float()
    actual, expected = (
        (each, *torch.autograd.grad(each.sum(), (x, y), materialize_grads=True)) for each in results
    )
    tolerance = 2e-5 if device == "cpu" else 5e-3  # A GPU's scores use its approximate functions.
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def test_a_read_outside_a_table_gives_zero_or_nan(device):
    ones = torch.ones(3, 4, device=device)
    flags = ones.bool()
    q, k = torch.arange(Q, device=device)[:, None], torch.arange(K, device=device)
    inside = (q - k >= -4) & (q - k < 4)
    assert torch.equal(
        planned(lambda b, h, q, k: flags[1, q - k] & flags[h, q - k], *SIZES, device)[1, 1], inside
    )
    assert torch.equal(planned(lambda b, h, q, k: ones[h, q - k].isnan(), *SIZES, device)[1, 1], ~inside)


def test_new_lengths_and_values_give_the_same_text():
    def texts(batch, heads, length, number):
        starts, table = torch.randint(9, (batch, length)), torch.randn(heads, 2 * length)

        def mask_mod(b, h, q, k):
            return (starts[b, q] <= k + number) & (q - k < 2 * number) | (table[h][q - k] > number / 3)

        def score_mod(score, b, h, q, k):
            return score * (number / 2) + table[h, q - k + number].clamp(-number, 1)

        sizes = length, length, batch, heads, "cpu"
        return trace_mask(mask_mod, *sizes).expression, trace_score(score_mod, *sizes).expression

    assert len({texts(*sizes) for sizes in [(1, 1, 1, 0), (2, 3, 50, 1), (1, 8, 700, 64), (0, 2, 0, 2)]}) == 1


def test_texts_are_short():
    starts = torch.zeros(9, dtype=torch.int64)

    def mask_mod(b, h, q, k):
        _ = (q * k).abs()
        return q.new_ones((), dtype=torch.bool) & (k <= q) & (starts[q] <= k) & ((starts[q] <= k) | (q >= k))

    traced = trace_mask(mask_mod, 9, 9, None, None, "cpu")
    assert traced.expression == "key;query;le 0 1;query_int 0;le 3 0;and 2 4;or 4 2;and 5 6"
    assert [name for name in traced._fields[1:] if getattr(traced, name) is not None] == ["query_ints"]


def test_nothing_is_stale(device):
    state = {"width": 3, "starts": torch.zeros(K, dtype=torch.int64, device=device)}

    def mask_mod(b, h, q, k):
        return (q - k < state["width"]) & (k >= state["starts"][q])

    for change in (
        lambda: None,
        lambda: state.update(width=7),
        lambda: state["starts"].add_(2),
        lambda: state.update(starts=torch.arange(K, device=device) // 2),
    ):
        change()
        assert torch.equal(planned(mask_mod, *SIZES, device), visible_pairs(mask_mod, *SIZES, device))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


WIDE, HALF = torch.randn(K, 200), torch.randn(K).bfloat16()


@pytest.mark.parametrize(
    ("named", "function"),
    [
        ("atan2", lambda q, k: torch.atan2(q, k)),
        ("cumsum", lambda q, k: (WIDE[q, :3] * k).cumsum(0)[1]),
        ("bool", lambda q, k: q if q > k else k),
        ("bool", lambda q, k: max(q, 3) + k),
        ("parentheses", lambda q, k: q >= k & q - k < 8),
        ("item", lambda q, k: q.item() + k),
        ("int", lambda q, k: [1, 2][q] + k),
        ("float", lambda q, k: math.exp(q) + k),
        ("add_", lambda q, k: q.add_(k)),
        ("nonzero", lambda q, k: WIDE[q].nonzero().sum() + k),
        ("remainder", lambda q, k: (q - k) % 2.5),
        ("round", lambda q, k: torch.round(q / k, decimals=1)),
        ("float64", lambda q, k: WIDE.double()[q, 0] - k),
        ("limit is 256", lambda q, k: WIDE[q] @ WIDE[k]),
        (r"shape \[2, 100\]", lambda q, k: (WIDE[q].view(2, 100) * k).sum()),
    ],
)
def test_a_refusal_names_the_operation_and_the_remedy(named, function):
    with pytest.raises(ValueError, match=f"{named}.*Mask.from_dense"):
        foveal.Mask.from_function(lambda b, h, q, k: function(q, k) > 0, Q, K, device="cpu")
    x = torch.zeros(1, Q, 1, 8)
    with pytest.raises(ValueError, match=f"{named}.*`bias`"):
        foveal.flash_attn_func(x, x, x, score_mod=lambda score, b, h, q, k: score + function(q, k))


@pytest.mark.parametrize("way", ["compiled", "backward"])
def test_a_custom_backward_is_never_ignored(compiler, way):
    x = torch.randn(1, Q, 1, 8, requires_grad=True)
    options = {"score_mod": lambda score, b, h, q, k: Reversed.apply(score)}
    with pytest.raises(Exception, match=r"autograd\.Function"):
        if way == "compiled":
            under_compile(lambda: foveal.flash_attn_func(x, x, x, **options))
        else:
            foveal.flash_attn_backward(x, x, x, x, x, torch.zeros(1, 1, Q), **options)


def test_a_mask_that_reads_b_or_h_needs_their_number():
    lengths = torch.tensor([2, 4])
    with pytest.warns(UserWarning, match="reads b.* Pass batch="):
        foveal.Mask.from_function(lambda b, h, q, k: k < lengths[b], 5, 5, heads=2)
    with pytest.warns(UserWarning, match="reads h.* Pass heads="):
        foveal.Mask.from_function(lambda b, h, q, k: q - k < 2**h, 5, 5, batch=2, device="cpu")
    shared_blocks = create_block_mask(lambda b, h, q, k: k < lengths[b], None, None, 5, 5, device="cpu")
    with pytest.warns(UserWarning, match="reads b"):
        foveal.Mask.from_block_mask(shared_blocks)
    assert foveal.Mask.from_function(lambda b, h, q, k: k < lengths[b], 5, 5, batch=1).to_dense().sum() == 10
    shared = foveal.Mask.from_function(lambda b, h, q, k: b.new_ones((), dtype=torch.bool) & (k < q), 5, 5)
    assert shared.to_dense().sum() == 10


def test_augmented_assignments_keep_their_type(compiler):
    table, xy = torch.randn(2 * K), torch.randint(9, (K, 2))

    def score_mod(score, b, h, q, k):
        distance = (q - k).to(torch.uint8)
        distance += k * 100  # It wraps around.
        place = q - k
        entry = table[place]
        place += 1
        row, near = xy[k], q - k < 3
        sees = q.new_ones((), dtype=torch.bool)
        sees &= near
        sees &= k > 1
        term = xy[q]
        term *= 2
        term = term + xy[q] + row[(q + k) % 2]
        return score + distance / 99 + entry * table[place] + sees + near + term.sum() / 9

    q, k, v = torch.randn(3, B, Q, H, 8).unbind()
    pairs = torch.cartesian_prod(*[torch.arange(size) for size in (B, H, Q, Q)]).unbind(1)
    bias = torch.vmap(score_mod)(torch.zeros(B * H * Q * Q), *pairs).view(B, H, Q, Q)
    expected = foveal.flash_attn_func(q, k, v, bias=bias)
    torch.testing.assert_close(foveal.flash_attn_func(q, k, v, score_mod=score_mod), expected)
    assert_compiles_alike(trace_score, score_mod, (Q, K, B, H))


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x[0]])
def test_another_name_of_a_changed_value_is_refused(alias):
    xy = torch.randn(K, 2)

    def score_mod(score, b, h, q, k):
        offset = xy[q] - xy[k]
        before = alias(offset)
        offset *= 2
        return score + before.sum()

    with pytest.raises(ValueError, match="under another name"):
        trace_score(score_mod, Q, K, B, H, "cpu")


def test_an_embedding_names_the_option_that_is_refused():
    embedding = torch.nn.Embedding(K, H, padding_idx=0)
    with pytest.raises(ValueError, match="padding_idx"):
        trace_score(lambda score, b, h, q, k: score + embedding((q - k).abs())[h], Q, K, B, H, "cpu")


def test_what_would_be_silently_different_is_refused():
    with pytest.raises(ValueError, match="bfloat16"):
        trace_mask(lambda b, h, q, k: HALF[q] - HALF[k] < 0.5, Q, K, None, None, "cpu")
    with pytest.raises(ValueError, match=r"autograd\.Function"):
        trace_score(lambda score, b, h, q, k: Reversed.apply(score), Q, K, B, H, "cpu")
    with pytest.raises(ValueError, match="detach"):
        trace_score(lambda score, b, h, q, k: score * score.detach(), Q, K, B, H, "cpu")


@pytest.mark.parametrize(
    ("error", "message", "mask_mod"),
    [
        (TypeError, "must be a function", "causal"),
        (TypeError, "must return a boolean, got torch.int64", lambda b, h, q, k: q - k),
        (TypeError, "must return a tensor, got NoneType", lambda b, h, q, k: None),
        (ValueError, r"must return a scalar.*\[3\]", lambda b, h, q, k: WIDE[q, :3] > k),
        (IndexError, "size 19 .* 23 keys", lambda b, h, q, k: HALF[:Q][k] > 0),
        (IndexError, "too many indices", lambda b, h, q, k: HALF[q, k] > 0),
        (ValueError, "captures a tensor on meta", lambda b, h, q, k: HALF.to("meta")[q] > 0),
    ],
)
def test_mistakes_get_a_message(error, message, mask_mod):
    with pytest.raises(error, match=message):
        trace_mask(mask_mod, Q, K, None, None, "cpu")


def under_compile(function, *arguments):
    return torch.compile(lambda: function(*arguments), fullgraph=True, backend="eager")()


def assert_compiles_alike(trace, function, sizes):
    compiled, expected = under_compile(trace, function, *sizes, "cpu"), trace(function, *sizes, "cpu")
    assert compiled[0] == expected[0]
    torch.testing.assert_close(compiled[1:], expected[1:], rtol=0, atol=0)


def mostly_long(names, *quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.long) for name in names]


@pytest.mark.parametrize("name", mostly_long(MASKS, "offsets", "vsa"))
def test_masks_are_traced_under_compile(compiler, name):
    assert_compiles_alike(trace_mask, MASKS[name], (144, 144, 2, 2))


@pytest.mark.long
@pytest.mark.parametrize("name", integer_functions("cpu"))
def test_integers_are_traced_under_compile(compiler, name):
    function = integer_functions("cpu")[name]
    expected = modified(lambda _, *pair: function(*pair), torch.zeros(SIZES))
    assert under_compile(planned, lambda *pair: function(*pair) == expected[pair], *SIZES, "cpu").all()


@pytest.mark.long
@pytest.mark.parametrize("name", FLOAT_FUNCTIONS)
def test_floats_are_traced_under_compile(compiler, name):
    function, y = FLOAT_FUNCTIONS[name], torch.randn(Q)
    assert_compiles_alike(trace_score, lambda score, b, h, q, k: function(score, y[q]), (Q, K, B, H))


@pytest.mark.long
@pytest.mark.parametrize("name", gym_scores("cpu", B, H, Q))
def test_scores_are_traced_under_compile(compiler, name):
    make, shapes = gym_scores("cpu", B, H, Q)[name]
    score_mod = make(**{name: torch.randn(shape) for name, shape in shapes.items()})
    assert_compiles_alike(trace_score, score_mod, (Q, Q, B, H))
