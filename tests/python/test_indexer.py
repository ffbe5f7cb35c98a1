"""The indexer's selection and loss against float64, and inputs that have broken other libraries."""

import math

import pytest
import torch

import formulas
import foveal
from foveal import indexer
from harness import BF16, FP16, NAN, assert_identical, assert_zero, in_float64, int32, random, scratch_bytes
from kernel_variants import INDEXER, UNUSUAL_TARGETS, variant_id
from latent_cases import RANGES, loss, loss_of, mla, random_indices, topk

every_variant = pytest.mark.parametrize(("dtype", "index_shape", "relu"), INDEXER, ids=variant_id)
both_forms = pytest.mark.parametrize("slots", [None, 150], ids=["dense", "sparse"])
both_orders = pytest.mark.parametrize("deterministic", [False, True], ids=["any_order", "deterministic"])
SMALL = (160, 128)


def with_scores(device, scores, count, **options):
    """A selection in which every query gives the keys these scores, which must be exact in float32."""
    case = topk(device, 3, len(scores), count, "full", dtype=BF16, relu=False, **options)
    index_q, index_k, weights = (tensor.zero_() for tensor in case.inputs.values())
    # Three bfloat16 numbers add up to any float32 one. Each takes a head.
    rest = scores.to(device)
    for head in range(3):
        index_q[:, head, head] = weights[:, head] = 1
        index_k[:, head] = rest
        rest = rest - index_k[:, head]
    return case


@every_variant
def test_selection_by_heads_and_widths(device, dtype, index_shape, relu):
    topk(device, 70, 333, 100, dtype=dtype, index_shape=index_shape, relu=relu).check()


@pytest.mark.parametrize("count", [1, 2, 31, 64, 257, 1000, 2048, 4096, 4500, 6000])
def test_any_k(device, count):
    topk(device, 9, 5000, count).check()


@pytest.mark.parametrize("ranges", RANGES)
@pytest.mark.parametrize("lengths", [(1, 1), (65, 65), (129, 700), (300, 127), (2, 3001)], ids=variant_id)
def test_selection_in_ranges(device, lengths, ranges):
    topk(device, *lengths, 40, ranges).check()


@pytest.mark.parametrize("count", [1, 64, 2048])
def test_ranges_around_k(device, count):
    lengths = int32([0, 1, count - 1, count, count + 1], device)
    starts = torch.full_like(lengths, 37)
    indices = topk(device, 5, 2200, count, starts=starts, ends=starts + lengths).check()["indices"]
    assert (indices >= 0).sum(1).tolist() == lengths.clamp(max=count).tolist()


def test_a_few_positive_scores_among_exact_zeros(device):
    scores = torch.zeros(8100)
    scores[torch.randperm(8100)[:100]] = torch.rand(100) + 0.1
    indices = with_scores(device, scores, 2048).check()["indices"]
    assert len(indices[0].unique()) == 2048


@pytest.mark.parametrize(
    "make_scores",
    [
        lambda n: torch.ones(n),
        lambda n: 1 + torch.randint(3, (n,)) * 2.0**-23,
        lambda n: -1 - torch.randperm(n) * 2.0**-23,
        lambda n: torch.arange(n).float(),
        lambda n: -torch.arange(n).float(),
        lambda n: torch.randn(n) * 10.0 ** torch.randint(-20, 20, (n,)),
        lambda n: torch.randn(n).sign() * 0.0,
    ],
    ids=[
        "equal",
        "one_ulp_apart",
        "negative_and_close",
        "rising",
        "falling",
        "any_magnitude",
        "signed_zeros",
    ],
)
@pytest.mark.parametrize("keys", [3000, 40_000])
def test_selection_is_exact(device, make_scores, keys):
    with_scores(device, make_scores(keys), 1000).check()


@pytest.mark.parametrize("distinct", [50, 2**20])
def test_a_k_too_large_for_shared_memory(device, distinct):
    with_scores(device, torch.randint(distinct, (30_000,)).float(), 9000).check()


def test_negative_zero_ties_with_zero(device):
    case = topk(device, 20, 500, 300, "full")
    case.inputs["weights"].abs_().neg_()[:, 1:] = -0.0
    case.check()


def test_nan_scores_rank_first(device):
    case = topk(device, 4, 300, 3, "full", relu=False)
    case.inputs["index_k"][[7, 100, 200, 250]] = NAN
    assert case.forward().tolist() == [[7, 100, 200]] * 4


def test_keys_outside_the_range_may_hold_nan(device):
    case = topk(device, 4, 300, 20, starts=int32([50] * 4, device), ends=int32([170] * 4, device))
    case.inputs["index_k"][:50] = case.inputs["index_k"][170:] = NAN
    case.check()


def test_selection_on_unrounded_scores(device):
    case = topk(device, 50, 2000, 256, "full", index_shape=(64, 128), dtype=BF16)
    for tensor in case.inputs.values():
        tensor.normal_()
    scores = formulas.index_scores(*in_float64(case.inputs).values())
    indices = case.forward().long()
    assert (indices.diff() > 0).all()
    best_left_out = scores.scatter(1, indices, -math.inf).amax(1)
    assert (scores.gather(1, indices).amin(1) >= best_left_out - 1e-5 * scores.abs().max()).all()


@pytest.mark.parametrize("ranges", [None, "documents", "random"])
def test_selection_at_full_size(gpu, ranges):
    topk(gpu, 500, 6000, 2048, ranges, index_shape=(64, 128)).check()


def test_4096_queries_on_262209_keys(gpu):
    case = topk(gpu, 4096, 262_209, 2048)
    indices = case.forward()
    index_q, index_k, weights = in_float64(case.inputs).values()
    for first in (0, 2040, 4080):
        rows = slice(first, first + 16)
        ends = torch.arange(first, first + 16, device=gpu) + 1 + 262_209 - 4096
        expected = formulas.topk(index_q[rows], index_k, weights[rows], 2048, ends=ends)
        assert_identical({f"rows from {first}": indices[rows]}, {f"rows from {first}": expected})


@every_variant
@both_forms
def test_loss_by_heads_and_widths(device, dtype, index_shape, relu, slots):
    loss(device, 20, 200, index_shape, relu, slots=slots, dtype=dtype, widths=SMALL).check()


@both_forms
@pytest.mark.parametrize("heads", [1, 24, 64, 128])
@pytest.mark.parametrize("widths", [(576, 512), (512, 512)], ids=variant_id)
def test_loss_by_attention_heads(device, heads, widths, slots):
    loss(device, 7, 200, slots=slots, heads=heads, widths=widths, sink=True).check()


@both_forms
@pytest.mark.parametrize(("heads", "width"), UNUSUAL_TARGETS)
def test_loss_with_heads_that_take_several_passes(device, heads, width, slots):
    loss(device, 7, 200, slots=slots, heads=heads, widths=(width, width)).check()


@both_orders
@pytest.mark.parametrize("ranges", RANGES)
@pytest.mark.parametrize("lengths", [(1, 1), (65, 65), (130, 260), (200, 63)], ids=variant_id)
def test_dense_loss_in_ranges(device, lengths, ranges, deterministic):
    loss(device, *lengths, ranges=ranges, widths=SMALL, sink=True, deterministic=deterministic).check()


@both_orders
@pytest.mark.parametrize("slots", [1, 2, 63, 64, 65, 128, 129, 600])
def test_sparse_loss_around_tile_edges(device, slots, deterministic):
    loss(device, 11, 300, slots=slots, widths=SMALL, deterministic=deterministic).check()


@both_orders
@pytest.mark.parametrize("index_shape", [(5, 32), (64, 128)], ids=variant_id)
def test_lists_of_every_order_and_density(device, index_shape, deterministic):
    """Hopper sums the keys' gradient in tiles for dense, ascending lists, and scatters it for others."""
    indices = torch.rand(140, 700).topk(400).indices.sort().values
    indices[::7, 270:] = -1  # a shorter span
    indices[1::11] = indices[1::11].flip(1)
    indices[2::13, 100] = indices[2::13, 99]
    indices[3::17, 120] = -1
    indices[4::19] = indices[4::19].where(torch.arange(400) % 50 == 0, 700).sort().values  # too few keys
    indices[5::23] = -1
    settings = {"widths": SMALL, "dtype": BF16, "deterministic": deterministic}
    loss(device, 140, 700, index_shape, indices=int32(indices, device), **settings).check()


@pytest.mark.parametrize("index_shape", [(1, 8), (33, 40), (9, 72), (63, 96), (7, 104)], ids=variant_id)
def test_long_ranges_by_heads_and_widths(device, index_shape):
    loss(device, 6, 450, index_shape, heads=1, widths=SMALL, dtype=BF16).check()


@both_forms
def test_padding_between_long_documents_may_hold_nan(device, slots):
    """It shares its tiles of queries and of keys with both."""
    starts, ends = foveal.causal_ranges(int32([0, 290, 530], device), 540, seqused=int32([270, 240], device))
    keys = {"starts": starts, "ends": ends}
    if slots:
        keys = {"indices": topk(device, 540, 540, 200, **keys).forward()}
    case = loss(device, 540, 540, heads=1, widths=SMALL, dtype=BF16, deterministic=True, **keys)
    expected = case.check()
    assert_zero(**{name: result[ends == 0] for name, result in expected.items()})
    for tensor in (*case.inputs.values(), case.options["q"], case.options["kv"], case.upstream["loss"]):
        tensor[ends == 0] = NAN
    assert_identical(case.run(), expected)


def test_short_ranges_that_lie_far_apart(device):
    """They have more tiles of keys between them than there are CTAs for them."""
    keys = 600_000 if device == "cuda" else 20_000
    starts = int32(torch.linspace(0, keys - 300, 9).long(), device)
    loss(device, 9, keys, heads=1, widths=SMALL, dtype=BF16, starts=starts, ends=starts + 300).check()


@both_forms
def test_a_target_too_large_to_keep_is_recomputed(device, slots, monkeypatch):
    case = loss(device, 20, 200, slots=slots, widths=SMALL, deterministic=True)
    expected = case.check()
    monkeypatch.setattr(indexer, "_MAX_KEPT_SLOTS", 0)
    assert_identical(case.run(), expected)


@both_forms
def test_loss_over_part_of_the_attentions_keys(device, slots):
    case = loss(device, 20, 200, ranges="full", widths=SMALL, sink=True)
    del case.options["ends"]
    if slots:
        case.options["indices"] = random_indices(device, 20, 200, slots)
    case.check()


@both_forms
@pytest.mark.parametrize("scale", [0.0, -0.1, 1.0])
def test_loss_scales(device, scale, slots):
    loss(device, 20, 200, slots=slots, widths=SMALL, softmax_scale=scale).check()


@both_forms
def test_queries_without_keys_may_hold_nan(device, slots):
    attention = mla(device, 12, 8, slots, widths=SMALL, deterministic=True)
    if slots:
        attention.options["indices"][:4] = -1
    case = loss_of(attention)
    expected = case.check()
    assert_zero(**{name: expected[name][:4] for name in ("loss", "dindex_q", "dweights")})
    for tensor in (case.inputs["index_q"], case.inputs["weights"], case.options["q"], case.upstream["loss"]):
        tensor[:4] = NAN
    assert_identical(case.run(), expected)


@both_forms
def test_keys_that_no_query_sees_may_hold_nan(device, slots):
    attention = mla(device, 12, 100, slots, ends=int32([75] * 12, device), widths=SMALL, deterministic=True)
    if slots:
        attention.options["indices"] = random_indices(device, 12, 75, slots, unused=0)
    case = loss_of(attention)
    expected = case.check()
    assert_zero(dindex_k=expected["dindex_k"][75:])
    case.inputs["index_k"][75:] = case.options["kv"][75:] = NAN
    assert_identical(case.run(), expected)


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_a_head_drowned_by_its_sink_leaves_the_target(device, sparse):
    keys = {"indices": int32([[0, 1]], device)} if sparse else {}
    attention = mla(device, 1, 2, heads=2, widths=SMALL, dtype=BF16, sink=True, softmax_scale=1.0, **keys)
    q, kv, sink = (tensor.zero_() for tensor in attention.inputs.values())
    q[0, 0, 0] = q[0, 1, 1] = 8  # head h prefers key h
    kv[0, 0] = kv[1, 1] = 1
    sink[0] = 20
    case = loss_of(attention)
    case.inputs["index_q"].zero_()[0, 0, 0] = case.inputs["weights"][0, 0] = 1
    case.inputs["index_k"].zero_()[1, 0] = 8  # the indexer agrees with head 1
    assert case.check()["loss"] < 1e-3


@both_forms
def test_a_coefficient_of_zero_gives_zeros_and_the_target_nothing(device, slots):
    case = loss(device, 20, 200, slots=slots, widths=SMALL)
    target = [case.options[name].requires_grad_() for name in ("q", "kv", "lse")]
    for tensor in case.inputs.values():
        tensor.requires_grad_()
    (0.0 * case.forward().sum()).backward()
    assert_zero(**{name: tensor.grad for name, tensor in case.inputs.items()})
    assert [tensor.grad for tensor in target] == [None] * 3


@both_forms
@both_orders
@pytest.mark.parametrize("value", [math.inf, NAN])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=variant_id)
def test_an_overflowed_gradient_propagates(device, dtype, value, slots, deterministic):
    case = loss(device, 4, 200, slots=slots, widths=SMALL, dtype=dtype, deterministic=deterministic)
    case.upstream["loss"][2] = value
    results = case.run()
    assert [name for name in case.inputs if results[f"d{name}"].isfinite().all()] == []


@both_forms
def test_deterministic_runs_agree(device, slots):
    queries = 1000 if device == "cuda" else 100
    case = loss(device, queries, queries, slots=slots, widths=SMALL, heads=2, deterministic=True)
    expected = case.run()
    for _ in range(10):
        assert_identical(case.run(), expected)


def test_selection_attention_and_loss_together(device):
    starts, ends = foveal.causal_ranges(int32([0, 50, 51, 140], device), 150)
    selection = topk(device, 150, 150, 32, starts=starts, ends=ends)
    attention = mla(device, 150, 150, indices=selection.check()["indices"], widths=SMALL, sink=True)
    case = loss_of(attention)
    case.inputs, case.options["lse"] = selection.inputs, attention.check()["lse"]
    case.check()


@both_orders
def test_loss_at_full_size(gpu, deterministic):
    settings = {"index_shape": (64, 128), "heads": 128, "deterministic": deterministic}
    loss(gpu, 140, 8192, slots=2048, **settings).check()
    loss(gpu, 300, 2500, **settings).check()


@both_orders
def test_a_backward_in_halves(gpu, deterministic):
    """The scores' gradient takes more than 128 MiB."""
    loss(gpu, 1101, 31_000, heads=1, widths=SMALL, deterministic=deterministic).check()


def test_memory_at_131072_tokens(gpu):
    tokens = 131_072
    starts, ends = foveal.causal_ranges(int32([0, tokens // 2, tokens], gpu), tokens)
    scores = topk(gpu, tokens, tokens, 0).inputs
    q, kv = random(tokens, 1, 160, device=gpu), random(tokens, 160, device=gpu)
    _, lse = foveal.mla_attention(
        q, kv, softmax_scale=0.1, v_dim=128, starts=starts, ends=ends, return_lse=True
    )

    def scratch_at_peak(function):
        torch.cuda.reset_peak_memory_stats()
        results = function()
        return results, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    def loss_gradients(**keys):
        leaves = [x.detach().requires_grad_() for x in scores.values()]
        return torch.autograd.grad(
            foveal.indexer_loss(*leaves, q, kv, lse, softmax_scale=0.1, **keys).sum(), leaves
        )

    indices, peak = scratch_at_peak(
        lambda: foveal.indexer_topk(**scores, topk=2048, starts=starts, ends=ends)
    )
    assert peak < 2**30
    for keys in ({"indices": indices}, {"starts": starts, "ends": ends}):
        grads, peak = scratch_at_peak(lambda keys=keys: loss_gradients(**keys))
        assert peak < 2**30, list(keys)
        assert all(grad.isfinite().all() for grad in grads), list(keys)


def test_selection_needs_no_matrix_of_all_heads(device):
    case = topk(device, 512, 512, 8, index_shape=(64, 128))
    assert scratch_bytes(case.forward) < 512 * 512 * 64
