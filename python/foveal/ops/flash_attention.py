"""The operators of flash attention, and the merge of its results on separate keys."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from foveal.ops._operator import Arguments, Grads, empty_like, operator
from foveal.ops._pairs import attention_flops, band_pairs, packed_pairs

_INPUTS = (
    "q, k, v, learnable_sink, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, "
    "softmax_scale, causal, window_left, window_right, softcap, deterministic, ..."
)


def allocate_results(call: Arguments) -> tuple[Tensor, Tensor]:
    q = call.q
    shape, v_shape = q.shape, call.v.shape
    if len(shape) == len(v_shape) == 4:  # PyTorch parses separate sizes fastest.
        batch, queries, heads, _ = shape
        out = q.new_empty(batch, queries, heads, v_shape[3])
        return out, q.new_empty(batch, heads, queries, dtype=torch.float32)
    # Slices suit any rank, which leaves it to the library to refuse a wrong one.
    sizes = tuple(shape)
    out = q.new_empty(size=sizes[:-1] + tuple(v_shape)[-1:])
    lse = q.new_empty(size=sizes[:-3] + sizes[-2:-4:-1], dtype=torch.float32)
    return out, lse


# Policies of selective checkpointing, such as TRL's, know an attention operator by "flash_attn" in its name.
# The default overload is the same operation, which released programs and exported graphs call.
_released_forward = operator(f"flash_attention_forward({_INPUTS}) -> (out, lse)")(allocate_results)
forward = operator(f"flash_attention_forward.flash_attn({_INPUTS}) -> (out, lse)")(allocate_results)


@operator(f"flash_attention_backward(out, lse, dout, dlse, {_INPUTS}) -> (dq, dk, dv, dsink)")
def backward(call: Arguments) -> Grads:
    return empty_like(call.q), empty_like(call.k), empty_like(call.v), empty_like(call.learnable_sink)


@operator(
    f"flash_attention_backward_into(dq, dk, dv, dsink, out, lse, dout, dlse, {_INPUTS}) -> ()",
    function="flash_attention_backward",
)
def backward_into(_: Arguments) -> None:
    """It overwrites the gradients that it is given."""


def refuse_learned_slopes(alibi_slopes: Tensor | None) -> None:
    if getattr(alibi_slopes, "requires_grad", False):
        raise ValueError("alibi_slopes requires a gradient, but would get none; pass alibi_slopes.detach()")


@_released_forward.gradients("q", "k", "v", "learnable_sink")
@forward.gradients("q", "k", "v", "learnable_sink")
def _gradients(call: Arguments, results: tuple, result_grads: tuple) -> Grads:
    refuse_learned_slopes(call.alibi_slopes)  # An exported graph calls the operator without the front end.
    (out, lse), (dout, dlse) = results, result_grads
    return backward.call((out, lse, torch.zeros_like(out) if dout is None else dout, dlse, *call[:-1]))


def count_pairs(call: Arguments) -> Any:
    """The pairs of all heads inside the band."""
    queries, heads, _ = call.q.shape[-3:]
    band = queries, call.k.shape[-3], call.window_left, 0 if call.causal else call.window_right
    pairs = call.q.shape[0] * band_pairs(*band) if call.cu_seqlens_q is None else packed_pairs(call, *band)
    return heads * pairs


def _flops(call: Arguments, _: Any, *, is_backward: bool) -> int:
    return attention_flops(count_pairs(call), call.q.shape[-1], call.v.shape[-1], is_backward)


forward.flops(partial(_flops, is_backward=False))
backward.flops(partial(_flops, is_backward=True))
backward_into.flops(partial(_flops, is_backward=True))


@operator("cached_attention(q, k_cache, v_cache, ...) -> (out, lse)")
def cached(call: Arguments) -> tuple[Tensor, Tensor]:
    return allocate_results(SimpleNamespace(q=call.q, v=call.v_cache))


@operator(
    "step_cache(new_seqlens, verdicts, cache_seqlens, cache_batch_idx, block_table, page_count, page_tokens, "
    "k, v, k_cache, v_cache, cu_seqlens_k_new, q, rotated_q, cu_seqlens_q, rotary_cos, rotary_sin, "
    "rotary_seqlens, interleaved, moves_queries) -> ()"
)
def step_cache(_: Arguments) -> None:
    """It writes the caches and `rotated_q` only if all `verdicts` are 1."""


@operator("merge_attention(total, total_lse, part, part_lse) -> ()")
def merge_attention(_: Arguments) -> None:
    """It updates the two totals in place."""
