"""Each documented limit is accepted, and one step beyond it is refused before any work."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import foveal
from harness import BF16, FP32, no_kernel_work

MOST_TOKENS = 2**30 - 1024


def flash(new, queries=1, keys=1, width=8, value_width=8):
    foveal.flash_attn_func(new(1, queries, 1, width), new(1, keys, 1, width), new(1, keys, 1, value_width))


def packed(new, sequences=1):
    offsets = new(sequences + 1, dtype=torch.int32)
    foveal.flash_attn_varlen_func(new(1, 1, 8), new(1, 1, 8), new(1, 1, 8), offsets, offsets)


def mla(new, queries=1, keys=1, slots=1, width=576, v_dim=8):
    indices = new(queries, slots, dtype=torch.int32)
    foveal.mla_attention(new(queries, 1, width), new(keys, width), indices, softmax_scale=1, v_dim=v_dim)


def topk(new, queries=1, keys=1, heads=1, width=8, count=1):
    foveal.indexer_topk(new(queries, heads, width), new(keys, width), new(queries, heads, dtype=FP32), count)


def loss(new, width=8):
    lse = weights = new(1, 1, dtype=FP32)
    foveal.indexer_loss(
        new(1, 1, 8), new(1, 8), weights, new(1, 1, width), new(1, width), lse, softmax_scale=1
    )


def ranges(new, tokens):
    foveal.causal_ranges(new(2, dtype=torch.int32), tokens)


# (call, size, its limit, the next that could be meant)
LIMITS = [
    *[(call, size, MOST_TOKENS, 1) for call in (flash, mla, topk) for size in ("queries", "keys")],
    (flash, "width", 512, 1),
    (flash, "value_width", 512, 1),
    (packed, "sequences", MOST_TOKENS - 1, 1),
    (mla, "slots", MOST_TOKENS, 1),
    (mla, "width", 576, 8),
    (mla, "v_dim", 512, 8),
    (topk, "count", MOST_TOKENS, 1),
    (topk, "heads", 64, 1),
    (topk, "width", 256, 8),
    (loss, "width", 576, 8),
    (ranges, "tokens", MOST_TOKENS, 1),
]


@pytest.mark.parametrize(("call", "size", "limit", "step"), LIMITS)
def test_the_limits_on_a_gpu(call, size, limit, step):
    def new(*shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device="cuda")

    with FakeTensorMode(), no_kernel_work():
        call(new, **{size: limit})
        with pytest.raises(ValueError, match=rf" to {limit + (size == 'sequences')}\b"):
            call(new, **{size: limit + step})
