"""Few queries on many keys: the kernels that pack a group's heads, split keys, and caches read in place."""

from functools import partial

import pytest
import torch

import foveal
from flash_cases import dense, packed
from foveal.compat import flash_attn
from harness import BF16, FP16, NAN, assert_accurate, assert_identical, int32, no_kernel_work, random

STD = 2.5  # The largest score of a row then keeps rising.
KEYS = 530


def named(results):
    return dict(zip(("out", "lse"), results, strict=True))


def check_forward(case, num_splits):
    """The formula has no splits."""
    split = type(case)(case.inputs, case.upstream, case.options | {"num_splits": num_splits})
    return case.check(split.run())


SHAPES = [
    # queries, heads, widths, dtype, options
    (1, (8, 2), (128, 128), BF16, {}),
    (3, (10, 2), (128, 128), BF16, {"window_size": (200, 0), "sink": True}),
    (7, (14, 2), (128, 128), BF16, {"window_size": (37, 0)}),
    (2, (3, 3), (64, 64), FP16, {"softcap": 30.0, "alibi": True}),
    pytest.param(2, (4, 1), (256, 256), BF16, {"softmax_scale": 8.0}, marks=pytest.mark.long),
    pytest.param(9, (4, 1), (256, 256), FP16, {}, marks=pytest.mark.long),
    pytest.param(1, (40, 1), (192, 128), BF16, {"alibi": True}, marks=pytest.mark.long),
    pytest.param(1, (4, 2), (80, 80), BF16, {"softmax_scale": -0.3}, marks=pytest.mark.long),
    pytest.param(2, (4, 2), (96, 96), FP16, {}, marks=pytest.mark.long),
    pytest.param(4, (4, 2), (20, 152), BF16, {}, marks=pytest.mark.long),
]


def settings_of(options, heads, device):
    options = {"causal": True} | options
    if options.pop("alibi", False):
        options["alibi_slopes"] = torch.rand(2, heads[0], device=device) / 8
    return options


@pytest.mark.parametrize(("queries", "heads", "widths", "dtype", "options"), SHAPES)
def test_unsplit_keys_give_the_bits_of_training(device, queries, heads, widths, dtype, options):
    options = settings_of(options, heads, device)
    if options.pop("sink", False):
        options["learnable_sink"] = torch.randn(heads[0], device=device)
    q, k, v = (
        random(2, tokens, count, width, device=device, dtype=dtype, std=STD)
        for tokens, count, width in ((80, heads[0], widths[0]), *((KEYS, heads[1], each) for each in widths))
    )
    out, lse = foveal.flash_attn_func(q, k, v, return_lse=True, **options)
    for later in (0, 19):
        rows, keys = slice(80 - later - queries, 80 - later), slice(KEYS - later)
        # The first may choose the kernels of training for so small a batch.
        for attend in (partial(foveal.flash_attn_func, return_lse=True), foveal.cached_attention):
            step = attend(q[:, rows], k[:, keys], v[:, keys], **options)
            assert_identical(named(step), {"out": out[:, rows], "lse": lse[..., rows]})


@pytest.mark.parametrize(("queries", "heads", "widths", "dtype", "options"), SHAPES)
def test_split_keys_are_accurate(device, queries, heads, widths, dtype, options):
    case = dense(
        device, queries, KEYS, heads=heads, widths=widths, dtype=dtype, **settings_of(options, heads, device)
    )
    for num_splits in (0, 3):
        results = named(case.function(**case.inputs, **case.options, num_splits=num_splits))
        exact = case.map(lambda x: x.double() if x.is_floating_point() else x)
        assert_accurate(
            results,
            named(exact.formula(**exact.inputs, **exact.options)),
            case.run(case.formula),
            dtype,
            case.flash,
        )


@pytest.mark.parametrize("num_splits", [1, 4])
def test_packed_sequences_with_padding(device, num_splits):
    """One has no queries, one no keys, and one more queries than keys."""
    offsets = [1, 2, 2, 4, 9, 11], [3, 900, 950, 950, 953, 1400]
    used = {"used_q": [1, 0, 2, 5, 1], "used_k": [890, 50, 0, 3, 447]}
    case = packed(device, *offsets, (13, 1410), **used, widths=(128, 128), dtype=BF16, sink=True, causal=True)
    check_forward(case, num_splits)


def test_splits_keep_apart_what_an_lse_cannot(device):
    """Two scores of 2^30 tie, one in each split. Their sum of 2 vanishes in an LSE."""
    q, k, v = (torch.zeros(1, tokens, 1, 128, dtype=BF16, device=device) for tokens in (1, KEYS, KEYS))
    q[..., 0], k[0, [5, 6, 500], 0, 0], v[0, 500] = 2**15, 2**15, 3
    out = foveal.flash_attn_func(q, k, v, softmax_scale=1.0, num_splits=2)
    assert torch.equal(out, torch.ones_like(out))


def test_only_num_splits_changes_bits(gpu):
    q, (k, v) = random(1, 1, 8, 128, device=gpu), random(2, 1, 8192, 2, 128, device=gpu)
    whole = foveal.flash_attn_func(q.expand(-1, 2000, -1, -1), k, v)[:, :1]
    assert torch.equal(foveal.flash_attn_func(q, k, v), whole)
    assert torch.equal(flash_attn.flash_attn_with_kvcache(q, k, v, num_splits=1), whole)
    split = flash_attn.flash_attn_with_kvcache(q, k, v)
    assert not torch.equal(split, whole)
    assert torch.equal(split, foveal.flash_attn_func(q, k, v, num_splits=0))


def paged_cache(device, page, ends, starts):
    """The caches and their table, and the same as rows. All that no sequence has is NaN."""
    pages = -(-max(ends) // page)
    rows = random(2, len(ends), pages * page, 2, 128, device=device, dtype=BF16, std=STD)
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        rows[:, row, :start] = rows[:, row, end:] = NAN
    order = torch.randperm(len(ends) * pages, device=device)
    return rows.view(2, -1, page, 2, 128)[:, order.argsort()], order.view(len(ends), -1).int(), rows


@pytest.mark.parametrize("page", [1, 48, None])
@pytest.mark.parametrize("counts", [[2, 2, 2], [1, 0, 70]], ids=["dense", "packed"])
def test_a_cache_gives_the_bits_of_training(device, page, counts):
    ends, starts, order = [300, 0, 431], [0, 0, 77], [2, 1, 0]
    caches, table, rows = paged_cache(device, page or 16, ends, starts)
    tables = {"cache_seqlens": ends[::-1], "cache_leftpad": starts[::-1], "cache_batch_idx": order}
    tables = {name: int32(values, device) for name, values in tables.items()}
    q = random(sum(counts), 8, 128, device=device, dtype=BF16, std=STD)
    is_packed = counts[0] != counts[1]
    if is_packed:
        tables["cu_seqlens_q"] = int32([0, *counts], device).cumsum(0).int()
    options = {"window_size": (250, 0), "learnable_sink": torch.randn(8, device=device)}

    def attend(**more):
        given = q if is_packed else q.view(3, -1, 8, 128)
        more |= tables | options | {"block_table": table if page else None}
        out, lse = foveal.cached_attention(given, *(caches if page else rows), **more)
        return {"out": out.view(q.shape), "lse": lse.mT.reshape(-1, 8)}

    parts = [
        foveal.flash_attn_func(
            own[None], *rows[:, row, None, starts[row] : ends[row]], **options, return_lse=True
        )
        for own, row in zip(q.split(counts), order, strict=True)
    ]
    expected = {"out": torch.cat([x[0][0] for x in parts]), "lse": torch.cat([x[1][0].T for x in parts])}
    assert_identical(attend(), expected)
    torch.testing.assert_close(attend(num_splits=3), expected, rtol=2**-7, atol=2**-5)


def test_wild_tables_are_clamped(device):
    q, (k, v) = random(3, 1, 8, 128, device=device), random(2, 4, 16, 2, 128, device=device)
    huge = 2**31 - 1

    def attend(*tables):
        names = "cache_seqlens", "cache_leftpad", "cache_batch_idx", "block_table"
        return named(
            foveal.cached_attention(
                q, k, v, **{n: int32(x, device) for n, x in zip(names, tables, strict=True)}
            )
        )

    wild = attend([huge, -huge, 20], [-huge, huge, 3], [huge, 0, -1], [[-1, huge], [huge, 1]])
    assert_identical(wild, attend([32, 0, 20], [0, 0, 3], [1, 0, 0], [[0, 3], [3, 1]]))


@pytest.mark.parametrize("missing", ["queries", "pages", "table"])
def test_empty_work(device, missing):
    q = random(2, int(missing != "queries"), 4, 32, device=device)
    k = random(3 * (missing != "pages"), 16, 2, 32, device=device)
    table = torch.zeros(2, int(missing != "table"), dtype=torch.int32, device=device)
    with no_kernel_work():
        out, lse = foveal.cached_attention(q, k, k, block_table=table)
    assert out.shape == q.shape
    assert not out.any()
    assert lse.isneginf().all()


@pytest.mark.parametrize("way", ["block_table", "cache_batch_idx", "cache_leftpad"])
def test_a_step_copies_no_cache(gpu, way):
    q, (k, v) = random(4, 1, 8, 128, device=gpu), random(2, 4, 2, 8192, 128, device=gpu).transpose(2, 3)
    rows = int32([3, 1, 0, 2], gpu)
    given = {way: rows[:, None] if way == "block_table" else rows, "cache_seqlens": 8000 + rows}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    flash_attn.flash_attn_with_kvcache(q, k, v, k[:, :1].clone(), v[:, :1].clone(), **given)
    assert torch.cuda.max_memory_allocated() - before < k.nbytes / 8


def test_compiles_and_takes_fake_tensors(compiler):
    q, (k, v), lengths = torch.randn(2, 1, 4, 32), torch.randn(2, 2, 16, 2, 32), int32([3, 16], "cpu")
    compiled = torch.compile(foveal.cached_attention, fullgraph=True, backend="aot_eager")
    assert_identical(*(named(f(q, k, v, cache_seqlens=lengths)) for f in (compiled, foveal.cached_attention)))
    torch.library.opcheck(torch.ops.foveal.cached_attention.default, (q, k, v), {"cache_seqlens": lengths})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_splits": -1}, ValueError, "num_splits"),
        ({"cache_seqlens": torch.tensor([1, 2])}, TypeError, "cache_seqlens"),
        ({"cache_leftpad": int32([1], "cpu")}, ValueError, "cache_leftpad"),
        ({"block_table": int32([[0]], "cpu")}, ValueError, "at most the 1 rows"),
        ({"v_cache": torch.ones(2, 16, 2, 264)}, ValueError, "head size of v_cache"),
        ({"q": torch.ones(2, 1, 3, 32)}, ValueError, "a divisor of the 3 heads"),
        ({"q": torch.ones(2, 1, 4, 32, requires_grad=True)}, ValueError, "has no backward"),
    ],
)
def test_bad_arguments(change, error, message):
    given = {
        "q": torch.ones(2, 1, 4, 32),
        "k_cache": torch.ones(2, 16, 2, 32),
        "v_cache": torch.ones(2, 16, 2, 32),
    }
    with pytest.raises(error, match=message):
        foveal.cached_attention(**given | change)
