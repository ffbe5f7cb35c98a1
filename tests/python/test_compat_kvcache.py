"""`flash_attn_with_kvcache` of FlashAttention-2 and 3, and their other uses of paged caches."""

import random as python_random

import pytest
import torch
from torch._subclasses import FakeTensorMode

import foveal
from foveal.compat import flash_attn
from foveal.compat.flash_attn import _passes, cute, hopper
from harness import int32, random

NAN = float("nan")
HEADS, KEY_HEADS, WIDTH, CAPACITY, PAGE = 4, 2, 32, 160, 16


def rotated(x, angles, positions, interleaved):
    """By complex numbers, for the first 16 channels of x [tokens, H, D]."""
    order = list(range(16)) if interleaved else [i // 2 + 8 * (i % 2) for i in range(16)]
    pairs = torch.view_as_complex(x[..., order].double().unflatten(-1, (8, 2)).contiguous())
    turns = torch.complex(*(table[positions, None].double() for table in angles))
    x = x.clone()
    x[..., order] = torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)
    return x


def into_pages(rows, order):
    return rows.reshape(-1, PAGE, *rows.shape[2:])[order.argsort()]


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("version", [2, 3])
def test_gives_the_bits_of_training(device, version, seed):
    draw = python_random.Random(seed)
    kind = ["plain", "rows", "paged", "one length"][seed % 4]
    is_packed = version == 3 and draw.random() < 0.5
    queries, new = draw.choice([1, 5]), draw.choice([0, 1, 5])
    query_counts, new_counts = (
        [count, 0, count // 2 + 1] if is_packed else [count] * 3 for count in (queries, new)
    )
    new_counts = new_counts if new else [0] * 3
    old = [131] * 3 if kind == "one length" else [0, 131, CAPACITY - new_counts[2]]
    pads = [0, 70, 3] if draw.random() < 0.4 else None
    rows = ([3, 0, 2] if new else [3, 0, 0]) if kind == "rows" else [0, 1, 2]
    options = draw.choice([{}, {"causal": True}, {"window_size": (20, 1), "softcap": 4.0}])
    if version == 2 and draw.random() < 0.3:
        options["alibi_slopes"] = torch.rand(HEADS, device=device)
    interleaved = draw.random() < 0.5

    qs = [random(count, HEADS, WIDTH, device=device) for count in query_counts]
    ks, vs = ([random(count, KEY_HEADS, WIDTH, device=device) for count in new_counts] for _ in range(2))
    caches = random(2, 4, CAPACITY, KEY_HEADS, WIDTH, device=device)
    for row in range(4):
        caches[:, row, max([n for n, r in zip(old, rows, strict=True) if r == row], default=0) :] = NAN
    expected = caches.clone()
    join = torch.cat if is_packed else torch.stack
    given = {"cache_seqlens": old[0] if kind == "one length" else int32(old, device)}
    given["cache_leftpad"] = pads and int32(pads, device)
    if kind == "rows":
        given["cache_batch_idx"] = int32(rows, device)
    if kind == "paged":
        order = torch.randperm(4 * CAPACITY // PAGE, device=device)
        caches = torch.stack([into_pages(cache, order) for cache in caches])
        table = order.view(4, -1)[:3].int()
        table[0, 1:] = 10**6
        if draw.random() < 0.5:
            table, given["cache_batch_idx"] = table.roll(1, 0), int32([1, 2, 0], device)
        given["block_table" if version == 2 else "page_table"] = table
    if is_packed:
        given["cu_seqlens_q"] = int32([0, *query_counts], device).cumsum(0).int()
    if new:
        given |= {"k": join(ks), "v": join(vs)}
        if is_packed:
            given["cu_seqlens_k_new"] = int32([0, *new_counts], device).cumsum(0).int()
    q = join(qs)
    if new and draw.random() < 0.7:
        # Products with these are exact, so the rotation has the same bits in any precision.
        angles = (torch.randint(-2, 3, (2, CAPACITY + 5, 8), device=device) / 2).to(q.dtype)
        given |= {"rotary_cos": angles[0], "rotary_sin": angles[1], "rotary_interleaved": interleaved}
        starts = old
        if version == 3 and draw.random() < 0.5:
            starts = [7, 2, 0]
            given["rotary_seqlens"] = int32(starts, device)
        moves = bool(options.keys() & {"causal", "window_size"})
        for b, start in enumerate(starts):
            qs[b] = rotated(qs[b], angles, start + torch.arange(len(qs[b])) * moves, interleaved)
            ks[b] = rotated(ks[b], angles, start + torch.arange(len(ks[b])), interleaved)

    function = (flash_attn if version == 2 else hopper).flash_attn_with_kvcache
    out, lse = function(q, *caches, **given, **options, num_splits=1, return_softmax_lse=True)

    outs, lses = [], []
    for b, row in enumerate(rows):
        end = old[b] + new_counts[b]
        expected[0, row, old[b] : end], expected[1, row, old[b] : end] = ks[b], vs[b]
        k, v = expected[:, row, None, pads[b] if pads else 0 : end]
        results = foveal.flash_attn_func(qs[b][None], k, v, **options, return_lse=True)
        outs.append(results[0][0])
        lses.append(results[1][0].nan_to_num(neginf=torch.inf) if version == 2 else results[1][0])
    if kind == "paged":
        expected = torch.stack([into_pages(cache, order) for cache in expected])
    torch.testing.assert_close(caches, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(out, join(outs))
    assert torch.equal(lse, torch.cat(lses, 1) if is_packed else torch.stack(lses))


def test_other_functions_take_pages(device):
    q, (k, v) = random(2, 3, HEADS, WIDTH, device=device), random(2, 2, 48, KEY_HEADS, WIDTH, device=device)
    order, lengths = torch.randperm(6, device=device), int32([20, 48], device)
    pages, table = [into_pages(x, order) for x in (k, v)], order.view(2, 3).int()
    expected = flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, causal=True)
    found = cute.flash_attn_varlen_func(q, *pages, seqused_k=lengths, page_table=table, causal=True)[0]
    assert torch.equal(found, expected)
    packed = q.flatten(0, 1), *pages, int32([0, 3, 6], device), int32([0, 20, 68], device), 3, 48
    found = flash_attn.flash_attn_varlen_func(*packed, causal=True, block_table=table)
    assert torch.equal(found, expected.flatten(0, 1))
    pads = int32([4, 9], device)
    found = _passes.varlen_forward(*packed, 0.0, None, True, block_table=table, leftpad_k=pads)[0]
    expected = flash_attn.flash_attn_with_kvcache(
        q, k, v, None, None, None, None, lengths, None, pads, causal=True
    )
    assert torch.equal(found, expected.flatten(0, 1))


def decode(device, **more):
    """A step with everything that is computed from tensors."""
    make = lambda *shape: torch.ones(shape, dtype=torch.bfloat16, device=device)  # noqa: E731
    lengths = torch.arange(2, dtype=torch.int32, device=device)
    new = [make(2, 1, KEY_HEADS, WIDTH)] * 2
    caches = [make(2, PAGE, KEY_HEADS, WIDTH) for _ in range(2)]
    tensors = make(2, 1, HEADS, WIDTH), *caches, *new, make(PAGE, 8), make(PAGE, 8), lengths
    return flash_attn.flash_attn_with_kvcache(
        *tensors, **{name: pick(lengths) for name, pick in more.items()}
    )


WAYS = [
    {"cache_batch_idx": torch.clone, "cache_leftpad": torch.clone},
    {"block_table": lambda x: x.view(2, 1)},
]


@pytest.mark.parametrize("more", WAYS)
def test_reads_no_value_on_the_host(more):
    with FakeTensorMode():
        assert decode("cpu", **more).shape == (2, 1, HEADS, WIDTH)


@pytest.mark.parametrize("more", WAYS)
def test_can_be_captured(gpu, more):
    expected, graph = decode(gpu, **more), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = decode(gpu, **more)
    graph.replay()
    assert torch.equal(out, expected)


NEW = torch.ones(2, 3, KEY_HEADS, WIDTH)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cache_seqlens": 14}, ValueError, "must fit into the cache"),
        ({"cache_seqlens": int32([0, 14], "cpu")}, RuntimeError, "must fit into the cache"),
        ({"cache_seqlens": int32([0, -1], "cpu")}, RuntimeError, "must not be negative"),
        ({"cache_seqlens": torch.tensor([0, 1])}, TypeError, "cache_seqlens must be an int32 tensor"),
        ({"cache_seqlens": int32([0], "cpu")}, ValueError, r"expected \[2\]"),
        ({"cache_seqlens": None}, ValueError, "and cache_seqlens"),
        ({"alibi_slopes": torch.ones(7)}, ValueError, "alibi_slopes has shape"),
        ({"softmax_scale": NAN}, ValueError, "softmax_scale is nan"),
        ({"softcap": torch.inf}, ValueError, "softcap is inf"),
        ({"qv": NEW[0]}, ValueError, "qv has shape"),
        ({"v": None}, ValueError, "the tensors k and v"),
        ({"v": NEW[:, :2]}, ValueError, "v has shape"),
        ({"v": NEW.half()}, TypeError, "the cache's torch.float32"),
        ({"cache_batch_idx": int32([0, -1], "cpu")}, RuntimeError, "names a row"),
        ({"cache_leftpad": int32([0, -1], "cpu")}, RuntimeError, "cache_leftpad must not be negative"),
        ({"cache_leftpad": int32([5, 0], "cpu")}, RuntimeError, "nor exceed cache_seqlens"),
        ({"block_table": int32([[0], [2]], "cpu")}, RuntimeError, "names a page"),
        ({"cache_seqlens": int32([0, 2**31 - 1], "cpu")}, RuntimeError, "must fit into the cache"),
        ({"rotary_cos": torch.ones(16, 8)}, TypeError, "cos and sin must be tensors"),
        ({"rotary_cos": torch.ones(2, 8), "rotary_sin": torch.ones(2, 8)}, RuntimeError, "out of bounds"),
    ],
)
def test_bad_arguments_leave_the_cache_alone(change, error, message):
    caches = torch.zeros(2, 2, 16, KEY_HEADS, WIDTH)
    module = hopper if "qv" in change else flash_attn
    with pytest.raises(error, match=message):
        module.flash_attn_with_kvcache(NEW, *caches, **{"k": NEW, "v": NEW, "cache_seqlens": 0} | change)
    assert not caches.any()


def test_a_step_compiles(compiler):
    q, new, angles = (
        torch.randn(2, 1, HEADS, WIDTH),
        torch.randn(2, 2, 1, KEY_HEADS, WIDTH),
        torch.randn(2, 32, 8),
    )
    tables = {"cache_seqlens": int32([3, 20], "cpu"), "block_table": int32([[2, 9], [0, 1]], "cpu")}
    pages = torch.randn(2, 3, PAGE, KEY_HEADS, WIDTH)
    eager = flash_attn.flash_attn_with_kvcache
    caches = [[x.clone() for x in pages] for _ in range(2)]
    functions = eager, torch.compile(eager, fullgraph=True, backend="aot_eager")
    outs = [f(q, *own, *new, *angles, **tables) for f, own in zip(functions, caches, strict=True)]
    assert not torch.equal(caches[0][0], pages[0])
    torch.testing.assert_close((outs[0], caches[0]), (outs[1], caches[1]), rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["interleaved", "values in the keys"])
def test_the_caches_may_share_a_tensor(device, layout):
    q, new = random(2, 1, HEADS, WIDTH, device=device), random(2, 1, 2, KEY_HEADS, WIDTH, device=device)
    whole = torch.zeros(2, PAGE, 2, KEY_HEADS, WIDTH, dtype=q.dtype, device=device)
    parts = (
        (lambda x: x.unbind(2)) if layout == "interleaved" else (lambda x: (x[:, :, 0], x[:, :, 0, :, :16]))
    )
    out = flash_attn.flash_attn_with_kvcache(
        q, *parts(whole), *parts(new), cache_seqlens=int32([0, 0], device)
    )
    assert torch.equal(out, parts(new)[1].repeat_interleave(HEADS // KEY_HEADS, 2))
    assert torch.equal(parts(whole)[0][:, :1], parts(new)[0])
