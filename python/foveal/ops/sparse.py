"""The operators of grouped-query attention on selected blocks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal.ops._operator import Arguments, Grads, empty_like, floats, operator
from foveal.ops._pairs import attention_flops, has_values, range_pairs

_INPUTS = "q, k, v, indices, starts, ends, learnable_sink, block_size, softmax_scale, deterministic, ..."


@operator(f"sparse_attention_forward({_INPUTS}) -> (out, lse)")
def forward(call: Arguments) -> tuple[Tensor, Tensor]:
    rows = tuple(call.q.shape)[:-1]
    return call.q.new_empty(size=rows + tuple(call.v.shape)[-1:]), floats(call.q, rows)


@operator(f"sparse_attention_backward(out, lse, dout, dlse, {_INPUTS}) -> (dq, dk, dv, dsink)")
def backward(call: Arguments) -> Grads:
    return empty_like(call.q), empty_like(call.k), empty_like(call.v), empty_like(call.learnable_sink)


@forward.gradients("q", "k", "v", "learnable_sink")
def _gradients(call: Arguments, results: tuple, result_grads: tuple) -> Grads:
    (out, lse), (dout, dlse) = results, result_grads
    return backward(out, lse, torch.zeros_like(out) if dout is None else dout, dlse, *call)


def _pairs(call: Arguments) -> Any:
    """Of all heads. Indices without values are taken to select as many keys as they can."""
    (queries, heads, _), keys, size = call.q.shape, call.k.shape[0], call.block_size
    if has_values(call.indices):
        blocks = (call.indices[:, None] if call.indices.dim() == 2 else call.indices).long().sort().values
        causal = torch.arange(keys - queries + 1, keys + 1, device=blocks.device)
        ends = (causal if call.ends is None else call.ends).clamp(0, keys)
        lengths = ends if call.starts is None else ends - call.starts.clamp(0, keys)
        is_used = blocks >= 0
        is_used[..., 1:] &= blocks[..., 1:] != blocks[..., :-1]
        total = ((lengths[:, None, None] - blocks * size).clamp(0, size) * is_used).sum()
        if has_values(total):
            return int(total) * heads // max(blocks.shape[1], 1)
    return heads * range_pairs(call, queries, keys, most=call.indices.shape[-1] * size)


def _flops(call: Arguments, _: Any, *, is_backward: bool) -> int:
    return attention_flops(_pairs(call), call.q.shape[2], call.v.shape[2], is_backward)


forward.flops(partial(_flops, is_backward=False))
backward.flops(partial(_flops, is_backward=True))
