"""The bits of a query's output and LSE depend only on that query and on the keys that it sees."""

import itertools
from functools import partial

import pytest
import torch

import foveal
from harness import BF16, FP16, assert_identical, int32, random, usual_dtype

LENGTH = 640
# At this deviation, the largest score of a row keeps rising, at other keys in each row.
STD = 2.5
SETTINGS = {
    "causal": {"causal": True},
    "window": {"causal": True, "window_size": (200, 0)},
    "narrow_window": {"window_size": (37, 0)},
    "softcap": {"causal": True, "softcap": 30.0},
    "sink": {"causal": True, "sink": True},
    "huge_scores": {"causal": True, "softmax_scale": 8.0},
}


def tokens(device, length, width, dtype):
    """q, k and v of one sequence, with grouped heads."""
    return [random(1, length, heads, width, device=device, dtype=dtype, std=STD) for heads in (4, 2, 2)]


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize(("dtype", "width"), [(None, 64), (BF16, 128), (FP16, 64), (BF16, 256), (BF16, 512)])
def test_dense_attention(device, settings, dtype, width):
    settings = dict(settings)
    if settings.pop("sink", False):
        settings["learnable_sink"] = torch.randn(4, device=device)
    dtype = dtype or usual_dtype(device)
    q, k, v = whole = tokens(device, LENGTH, width, dtype)

    def rows(q, k, v, batch=0, part=slice(None)):
        out, lse = foveal.flash_attn_func(q, k, v, return_lse=True, **settings)
        return {"out": out[batch, part], "lse": lse[batch].T[part]}

    expected = rows(q, k, v)

    def assert_rows(actual, part):
        assert_identical(actual, {name: tensor[part] for name, tensor in expected.items()})

    others = tokens(device, LENGTH, width, dtype)
    changed = [torch.cat([own[:, :390], other[:, 390:]], 1) for own, other in zip(whole, others, strict=True)]
    assert_rows(rows(*changed, part=slice(390)), slice(390))

    other_queries = others[0].clone()
    other_queries[:, ::5] = q[:, ::5]
    assert_rows(rows(other_queries, k, v, part=slice(0, None, 5)), slice(0, None, 5))

    batch = [torch.cat(pair) for pair in zip(others, whole, strict=True)]
    assert_rows(rows(*batch, batch=1), slice(None))

    # Decoding, and prefill in chunks.
    for begin, end in [(0, 1), (0, 333), (333, 334), (639, 640), (101, 420), (420, 640)]:
        assert_rows(rows(q[:, begin:end], k[:, :end], v[:, :end]), slice(begin, end))

    packed = [torch.cat([other[0, :77], own[0], other[0]]) for own, other in zip(whole, others, strict=True)]
    offsets = int32([0, 77, 77 + LENGTH, 77 + 2 * LENGTH], device)
    out, lse = foveal.flash_attn_varlen_func(
        *packed, cu_seqlens_q=offsets, cu_seqlens_k=offsets, return_lse=True, **settings
    )
    assert_rows({"out": out[77 : 77 + LENGTH], "lse": lse.T[77 : 77 + LENGTH]}, slice(None))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("batch", "length", "width"), [(300, 197, 64), (2, 8300, 256), (2, 6500, 192)])
def test_larger_work_items(gpu, batch, length, width, causal):
    """On Hopper, many short sequences get items of more queries, and long ones of wide heads pairs of CTAs.
    A few rows of one sequence get neither."""
    whole = q, k, v = [
        random(batch, length, heads, width, device=gpu, dtype=BF16, std=STD) for heads in (4, 2, 2)
    ]
    attend = partial(foveal.flash_attn_func, causal=causal, return_lse=True)
    out, lse = attend(*whole)
    for begin in range(0, length, 1000):
        rows = slice(begin, begin + 1000)
        keys = slice(rows.stop if causal else None)
        own_out, own_lse = attend(q[-1:, rows], k[-1:, keys], v[-1:, keys])
        assert_identical({"out": own_out, "lse": own_lse}, {"out": out[-1:, rows], "lse": lse[-1:, :, rows]})

    offsets = int32(list(range(0, batch * length + 1, length)), gpu)
    packed = foveal.flash_attn_varlen_func(
        *(x.flatten(0, 1) for x in whole), cu_seqlens_q=offsets, cu_seqlens_k=offsets, causal=causal
    )
    assert_identical({"out": packed}, {"out": out.flatten(0, 1)})


@pytest.mark.parametrize(("keys", "heads"), list(itertools.product(["causal", "window", "indices"], [3, 64])))
def test_latent_attention(device, keys, heads):
    length = 200
    q, kv = random(length, heads, 160, device=device, std=STD), random(length, 160, device=device, std=STD)
    ends = torch.arange(1, length + 1, device=device, dtype=torch.int32)
    chosen = torch.rand(length, length, device=device).topk(150).indices.sort().values.int()
    chosen = chosen.where(chosen < ends[:, None], -1)

    def rows(q, kv, queries=slice(None), shift=0):
        """`shift` other tokens come before the keys."""
        if keys == "indices":
            visible = {"indices": (chosen + shift).where(chosen >= 0, -1)[queries]}
        else:
            starts = (ends - (90 if keys == "window" else length)).clamp_min(0)
            visible = {"starts": (starts + shift)[queries], "ends": (ends + shift)[queries]}
        out, lse = foveal.mla_attention(
            q[queries], kv, softmax_scale=0.1, v_dim=128, return_lse=True, **visible
        )
        return {"out": out, "lse": lse}

    def part(results, *index):
        return {name: tensor[index] for name, tensor in results.items()}

    expected = rows(q, kv)
    for queries in (slice(150, 151), slice(77, 190), slice(1, None, 3)):
        assert_identical(rows(q, kv, queries), part(expected, queries))

    before = random(45, 160, device=device, std=STD)
    assert_identical(rows(q, torch.cat([before, kv]), shift=45), expected)

    later = torch.cat([kv[:130], random(length - 130, 160, device=device, std=STD)])
    assert_identical(part(rows(q, later), slice(130)), part(expected, slice(130)))

    # A rank of a tensor-parallel group has some of the heads.
    assert_identical(rows(q[:, 1::2], kv), part(expected, slice(None), slice(1, None, 2)))
