"""Latent attention against float64, and the kinds of input that have broken other libraries."""

import itertools
import math

import pytest
import torch

import formulas
import foveal
from harness import BF16, FP16, FP32, NAN, assert_identical, assert_zero, int32, no_kernel_work, scratch_bytes
from kernel_variants import MLA_ATTENTION, variant_id
from latent_cases import RANGES, key_ranges, mla, overlapping_indices, random_indices

both_forms = pytest.mark.parametrize("slots", [None, 150], ids=["dense", "sparse"])
both_orders = pytest.mark.parametrize("deterministic", [False, True], ids=["any_order", "deterministic"])
SMALL = (160, 128)


@both_forms
@both_orders
@pytest.mark.parametrize(("dtype", "widths", "heads"), MLA_ATTENTION, ids=variant_id)
def test_widths_and_heads(device, dtype, widths, heads, slots, deterministic):
    settings = {"dtype": dtype, "widths": widths, "heads": heads, "deterministic": deterministic}
    mla(device, 7, 200, slots, sink=True, dlse=True, **settings).check()


@both_forms
@pytest.mark.parametrize("heads", [1, 3, 8, 16, 24, 32, 65, 96, 128, 130])
def test_any_head_count(device, heads, slots):
    mla(device, 5, 170, slots, heads=heads, sink=True).check()


@both_forms
@pytest.mark.parametrize("widths", [(1, 1), (7, 3), (33, 33), (100, 1), (700, 650)], ids=variant_id)
def test_the_cpu_takes_any_width(dirty_memory, widths, slots):
    torch.manual_seed(0)
    mla("cpu", 9, 100, slots, heads=5, widths=widths, sink=True, dlse=True).check()


@both_orders
@pytest.mark.parametrize("slots", [1, 2, 31, 63, 64, 65, 127, 128, 129, 193, 600])
def test_slots_around_tile_edges(device, slots, deterministic):
    mla(device, 6, 300, slots, heads=64, deterministic=deterministic).check()


@pytest.mark.parametrize("ranges", RANGES)
@pytest.mark.parametrize("lengths", [(1, 1), (65, 65), (130, 260), (200, 63), (3, 513)], ids=variant_id)
def test_ranges(device, lengths, ranges):
    mla(device, *lengths, ranges=ranges, widths=SMALL).check()


@both_orders
@pytest.mark.parametrize("ranges", RANGES)
@pytest.mark.parametrize("heads", [64, 128])
def test_ranges_at_full_width(device, heads, ranges, deterministic):
    mla(device, 12, 200, ranges=ranges, heads=heads, deterministic=deterministic).check()


@both_forms
def test_option_combinations(device, slots):
    for sink, dlse, deterministic in itertools.product([False, True], repeat=3):
        print(settings := {"sink": sink, "dlse": dlse, "deterministic": deterministic})
        mla(device, 40, 30, slots, widths=SMALL, **settings).check()


@both_forms
@pytest.mark.parametrize("scale", [0.0, -0.05, 0.5])
def test_scales(device, scale, slots):
    mla(device, 9, 200, slots, softmax_scale=scale, sink=True).check()


@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float64], ids=variant_id)
def test_sink_of_any_float_dtype(device, dtype):
    case = mla(device, 9, 50, 20, dtype=BF16, sink=True)
    case.inputs["learnable_sink"] = case.inputs["learnable_sink"].to(dtype)
    assert case.check()["dlearnable_sink"].dtype == dtype


@both_forms
def test_gradient_of_the_lse_alone(device, slots):
    case = mla(device, 9, 50, slots, sink=True, dlse=True, deterministic=True)
    case.upstream["out"].zero_()
    expected = case.check()
    case.upstream["out"] = None
    assert_identical(case.run(), expected)


def test_indices_override_ranges(device):
    case = mla(device, 9, 50, 20, deterministic=True)
    expected = case.run()
    case.options |= key_ranges(device, 9, 50, "random")
    assert_identical(case.run(), expected)


@both_orders
@pytest.mark.parametrize("heads", [64, 128])
@pytest.mark.parametrize("ascending", [False, True], ids=["unsorted", "ascending"])
def test_full_size_selections(gpu, heads, ascending, deterministic):
    indices = torch.rand(150, 8192, device=gpu).argsort(1)[:, :2048].int()
    indices = indices.sort().values if ascending else indices
    mla(gpu, 150, 8192, indices=indices, heads=heads, sink=True, deterministic=deterministic).check()


@both_orders
@pytest.mark.parametrize("heads", [16, 64, 128])
def test_many_more_queries_than_multiprocessors(gpu, heads, deterministic):
    mla(gpu, 1100, 900, 130, heads=heads, sink=True, deterministic=deterministic).check()
    mla(gpu, 600, 1500, heads=heads, deterministic=deterministic).check()
    mla(gpu, 700, 700, ranges="documents", heads=heads, deterministic=deterministic).check()


def enough_to_unite(device):
    """Queries share a work item only if that leaves no SM idle. The last group is not full."""
    return 603 if device == "cuda" else 35


@both_orders
@pytest.mark.parametrize("heads", [3, 16, 24])
def test_few_heads_with_overlapping_selections(device, heads, deterministic):
    queries = enough_to_unite(device)
    indices = overlapping_indices(device, queries, 300, 100)
    indices[9, 30:] = indices[17] = indices[26, ::3] = -1
    indices[1, 5] = indices[1, 6]
    settings = {"heads": heads, "widths": SMALL, "dtype": BF16, "deterministic": deterministic}
    mla(device, queries, 300, indices=indices, sink=True, dlse=True, **settings).check()


@pytest.mark.parametrize("ranges", [None, "window", "documents", "random"])
@pytest.mark.parametrize("heads", [8, 32])
def test_few_heads_with_overlapping_ranges(device, heads, ranges):
    queries = enough_to_unite(device)
    mla(
        device, queries, queries + 80, ranges=ranges, heads=heads, widths=SMALL, dtype=BF16, sink=True
    ).check()


@both_forms
@both_orders
def test_few_heads_keep_nan_within_its_sequence(device, slots, deterministic):
    tokens = enough_to_unite(device)
    starts, ends = foveal.causal_ranges(int32([0, 10, 21, tokens - 2], device), tokens)
    keys = {"starts": starts, "ends": ends}
    if slots is not None:
        latest = ends[:, None] - 1 - torch.arange(slots, dtype=torch.int32, device=device)
        keys = {"indices": latest.where(latest >= starts[:, None], -1)}
    case = mla(device, tokens, tokens, widths=SMALL, dtype=BF16, deterministic=deterministic, **keys)
    expected = case.check()
    for tensor in (*case.inputs.values(), case.upstream["out"]):
        tensor[10:21] = tensor[-2:] = NAN
    for name, result in case.run().items():
        for rows in (slice(10), slice(21, None)):
            torch.testing.assert_close(result[rows], expected[name][rows], rtol=2**-6, atol=1e-3)


@pytest.mark.parametrize(("heads", "slots", "repeats"), [(8, 90, False), (64, 2100, True)])
def test_unsorted_selections_among_many_keys(device, heads, slots, repeats):
    """The keys span several windows of the bitmap that unites lists, and a list two segments of the sort."""
    queries, keys = 8 if heads == 8 else 2, 70_000
    chosen = torch.randperm(keys, device=device)[:slots].int()
    indices = chosen[torch.rand(queries, slots, device=device).argsort(1)]
    if repeats:
        indices[:, ::7] = indices[:, 1::7]
        indices[0, ::50] = -1
    case = mla(device, queries, keys, indices=indices, heads=heads, widths=SMALL, deterministic=True)
    assert_identical(case.run(), case.check())


@both_forms
@both_orders
@pytest.mark.parametrize("heads", [64, 128])
def test_a_table_larger_than_l2_is_added_to_in_waves(gpu, heads, slots, deterministic):
    queries, keys = 1100 if slots is None else 300, 30_000
    case = mla(gpu, queries, keys, 100, heads=heads, sink=True, deterministic=deterministic)
    if slots is None:
        starts = torch.randint(keys - 100, (queries, 1), dtype=torch.int32, device=gpu)
        case.options["indices"] = starts + torch.arange(100, dtype=torch.int32, device=gpu)
        selection = {"indices": None, "starts": starts[:, 0], "ends": starts[:, 0] + 100}
    else:
        selection = {"indices": torch.nn.functional.pad(case.options["indices"], (0, 8192), value=-1)}
    expected = case.check()
    case.options |= selection
    torch.testing.assert_close(case.run(), expected, rtol=2**-6, atol=1e-3)

    graph = torch.cuda.CUDAGraph()  # The waves overlap, which a graph must record.
    with torch.cuda.graph(graph):
        results = case.run()
    graph.replay()
    torch.testing.assert_close(results, expected, rtol=2**-6, atol=1e-3)


@both_orders
def test_so_many_slots_that_the_queries_go_in_chunks(gpu, deterministic):
    case = mla(gpu, 1000, 500, 70, widths=SMALL, sink=True, dlse=True, deterministic=deterministic)
    expected = case.check()
    case.options["indices"] = torch.nn.functional.pad(case.options["indices"], (150_000, 0), value=-1)
    torch.testing.assert_close(case.run(), expected, rtol=2**-6, atol=1e-3)


def test_65536_queries(gpu):
    mla(gpu, 65_536 + 3, 1000, 5, heads=2, widths=SMALL).check()


@both_orders
def test_a_query_tensor_of_over_2_to_the_31_elements(gpu, deterministic):
    if torch.cuda.get_device_properties(gpu).total_memory < 30 * 2**30:
        pytest.skip("holds 17 GB, beside the tests of other workers")
    queries, heads = 30_000, 128
    tail = mla(gpu, 4, 64, 3, heads=heads, deterministic=deterministic)
    expected = tail.check()

    def lengthened(x, filler):
        whole = x.new_full((queries, *x.shape[1:]), filler)
        whole[-4:] = x
        return whole

    tail.inputs["q"] = lengthened(tail.inputs["q"], 0)
    tail.upstream["out"] = lengthened(tail.upstream["out"], 0)
    tail.options["indices"] = lengthened(tail.options["indices"], -1)
    before = foveal.kernel_stats().scratch_bytes
    results = tail.run()
    assert foveal.kernel_stats().scratch_bytes - before < 2**31
    last = {name: x if name == "dkv" else x[-4:] for name, x in results.items()}
    torch.testing.assert_close(last, expected, rtol=2**-6, atol=1e-3)


@both_orders
def test_unselected_rows_may_hold_nan(device, deterministic):
    # A row of NaN lies just before kv, where an index of -1 would point.
    case = mla(device, 3, 90, heads=64, dtype=BF16, deterministic=deterministic)
    case.options["indices"] = torch.full((3, 70), -1, dtype=torch.int32, device=device)
    case.options["indices"][:, 0] = int32([0, 0, 89], device)
    case.inputs["kv"][1:89] = NAN
    assert_zero(dkv=case.check()["dkv"][1:89])


def test_unused_slots_do_not_read_the_first_row(device):
    case = mla(device, 3, 90, heads=64, dtype=BF16, indices=int32([[5, -1, 90]] * 3, device))
    case.inputs["kv"][[0, 89]] = NAN
    case.check()


@both_orders
def test_padding_tokens_may_hold_nan(device, deterministic):
    starts, ends = foveal.causal_ranges(int32([0, 40, 75], device), 100)
    case = mla(device, 100, 100, starts=starts, ends=ends, widths=SMALL, deterministic=deterministic)
    expected = case.check()
    for tensor in (*case.inputs.values(), case.upstream["out"]):
        tensor[75:] = NAN
    torch.testing.assert_close(case.run(), expected, rtol=2**-6, atol=1e-3)


@pytest.mark.parametrize("sink", [False, True])
@both_orders
def test_rows_and_whole_tiles_of_unused_slots(device, sink, deterministic):
    indices = random_indices(device, 6, 100, 400)
    indices[0] = indices[5] = -1
    indices[1, :256] = indices[2, 64:320] = indices[3, 64:] = indices[4, :399] = -1
    settings = {"heads": 64, "dtype": BF16, "sink": sink, "dlse": True, "deterministic": deterministic}
    results = mla(device, 6, 100, indices=indices, **settings).check()
    assert_zero(out=results["out"][[0, 5]], dq=results["dq"][[0, 5]])


def test_one_key_beside_an_equal_sink(device):
    case = mla(device, 1, 1, indices=int32([[0]], device), heads=64, dtype=BF16, sink=True)
    case.inputs["q"].zero_()
    case.inputs["learnable_sink"].zero_()
    results = case.check()
    value = case.inputs["kv"][0, :512]
    assert_identical({"out": results["out"]}, {"out": (value / 2).expand(1, 64, 512)})
    expected = -(case.upstream["out"][0].float() * value).sum(1) / 4
    torch.testing.assert_close(results["dlearnable_sink"], expected, rtol=1e-3, atol=1e-3)


@both_orders
def test_dkv_sums_over_queries_and_slots(device, deterministic):
    settings = {"heads": 64, "dtype": BF16, "deterministic": deterministic}
    mla(device, 128, 70, indices=int32([list(range(64))] * 128, device), **settings).check()
    mla(device, 1, 8, indices=int32([[3, 3, 5]], device), **settings).check()
    mla(device, 2, 8, indices=int32([[3] * 130] * 2, device), **settings).check()


@both_forms
def test_every_score_far_below_zero(device, slots):
    case = mla(device, 4, 100, slots, dtype=BF16, softmax_scale=1 / 16)
    case.inputs["q"][..., -1] = 1024
    case.inputs["kv"][..., -1] = -1024
    results = case.run()
    out, _ = formulas.mla(*(x[..., :-1].double() for x in case.inputs.values()), **case.options)
    torch.testing.assert_close(results["out"].double(), out, rtol=0, atol=0.1)
    assert [name for name, tensor in results.items() if not tensor.isfinite().all()] == []


@both_forms
@both_orders
@pytest.mark.parametrize("value", [math.inf, NAN])
def test_an_overflowed_gradient_propagates(device, value, slots, deterministic):
    case = mla(device, 4, 100, slots, dtype=FP16, heads=64, deterministic=deterministic)
    case.upstream["out"][2, 5, 7] = value
    results = case.run()
    assert results["dq"][:2].isfinite().all()
    assert not results["dq"][2].isfinite().all()
    assert not results["dkv"].isfinite().all()


def test_a_huge_but_finite_gradient_is_summed_deterministically(device):
    case = mla(device, 4, 100, 70, dtype=BF16, heads=128, deterministic=True)
    expected = case.run()["dkv"]
    case.upstream["out"] *= 2.0**115
    torch.testing.assert_close(case.run()["dkv"] * 2.0**-115, expected, rtol=2**-6, atol=2**-10)


@both_forms
def test_deterministic_runs_agree(device, slots):
    queries = 600 if device == "cuda" else 40
    case = mla(
        device, queries, queries, slots, heads=128 if device == "cuda" else 8, sink=True, deterministic=True
    )
    expected = case.run()
    for _ in range(10):
        assert_identical(case.run(), expected)


def test_selected_keys_are_not_gathered_into_memory(device):
    case = mla(device, 256, 64, 512, heads=4, dtype=BF16)
    assert scratch_bytes(case.run) < 256 * 512 * 576 * 2 / 2


def test_the_qv_form_is_a_concatenation(device):
    case = mla(device, 30, 30, heads=4, widths=SMALL, sink=True)
    q, kv, sink = case.inputs.values()
    out, lse = case.forward()
    keys = kv.to(FP32)[None, :, None]
    expected = formulas.attention(
        q.to(FP32)[None], keys, keys[..., :128], sink, case.options["softmax_scale"], causal=True
    )
    torch.testing.assert_close((out.float(), lse), (expected[0][0], expected[1][0].T), rtol=0, atol=0.03)


@pytest.mark.parametrize(
    ("cu_seqlens", "tokens"),
    [
        ([0, 3, 3, 7], 7),
        ([0, 300, 301, 1500], 1600),
        ([2, 4], 6),
        ([-3, 5, 2, 2**31 - 1], 9),
        (list(range(0, 3000, 2)), 3000),
        (list(range(0, 160_001, 2)), 160_003),
        ([0, 700, *range(0, 3000, 3), 100, 2**31 - 1, 5], 3100),
        ([0], 4),
        ([0, 0], 0),
    ],
    ids=["plain", "padded", "late_start", "wild", "many", "very_many", "many_wild", "no_batch", "no_tokens"],
)
def test_causal_ranges(device, cu_seqlens, tokens):
    cu_seqlens = int32(cu_seqlens, device)
    starts, ends = [0] * tokens, [0] * tokens
    for span in formulas.sequences(cu_seqlens, tokens):
        for token in range(span.start, span.stop):
            starts[token], ends[token] = span.start, token + 1
    expected = {"starts": int32(starts, device), "ends": int32(ends, device)}
    assert_identical(dict(zip(expected, foveal.causal_ranges(cu_seqlens, tokens), strict=True)), expected)


def test_causal_ranges_of_nothing_is_no_work(device):
    with no_kernel_work():
        assert [x.shape for x in foveal.causal_ranges(int32([0], device), 0)] == [(0,), (0,)]


def test_causal_ranges_as_an_operator(device):
    cu_seqlens = int32([0, 3, 7], device)
    torch.library.opcheck(torch.ops.foveal.causal_ranges.default, (cu_seqlens, None, 9))
    with pytest.raises(TypeError, match="cu_seqlens"):
        foveal.causal_ranges(cu_seqlens.long(), 9)
    with pytest.raises(ValueError, match="total_tokens"):
        foveal.causal_ranges(cu_seqlens, -1)
