"""The operators of the indexer."""

from typing import Any

import torch
from torch import Tensor

from foveal.ops._operator import Arguments, Grads, check_count, empty_like, floats, operator
from foveal.ops._pairs import assumed, key_pairs

_LOSS_INPUTS = (
    "index_q, index_k, weights, q, kv, lse, indices, starts, ends, softmax_scale, relu, deterministic"
)
MOST_KEPT_SLOTS = 2**26  # 256 MiB


def keeps_dscores(q: Any, kv: Any, indices: Any, most: int = MOST_KEPT_SLOTS) -> bool:
    """Whether a loss's forward keeps the scores' gradients, which its backward must otherwise recompute.

    Those of a dense loss may take a quarter as much as the attention's queries, so that memory stays linear.
    """
    if isinstance(indices, Tensor):
        return bool(indices.numel() <= most)
    if not (isinstance(q, Tensor) and isinstance(kv, Tensor)) or q.dim() != 3 or kv.dim() != 2:
        return False
    (queries, heads, width), keys = q.shape, kv.shape[0]
    return bool(8 * keys <= heads * width) and bool(queries * keys <= most)


def score_flops(queries: Tensor, pairs: Any) -> Any:
    """Of the products of `queries` [T,heads,width] with keys that all heads share."""
    return 2 * queries.shape[1] * queries.shape[2] * pairs


def allocate_grads(call: Arguments) -> Grads:
    return empty_like(call.index_q), empty_like(call.index_k), empty_like(call.weights)


@operator("indexer_topk(index_q, index_k, weights, starts, ends, relu, SymInt topk, ...) -> indices")
def select(call: Arguments) -> Tensor:
    check_count("topk", call.topk)
    return call.index_q.new_empty((*call.index_q.shape[:1], call.topk), dtype=torch.int32)


@select.flops
def _select_flops(call: Arguments, indices: Any) -> int:
    if indices is not None and call.ends is not None and call.ends in assumed:
        assumed[indices] = assumed[call.ends]._replace(most=call.topk)
    return score_flops(call.index_q, key_pairs(call, call.index_q, call.index_k))


@operator(
    "indexer_block_topk(index_q, index_k, weights, indices, starts, ends, relu, block_size, SymInt topk, ...)"
    " -> blocks"
)
def select_blocks(call: Arguments) -> Tensor:
    check_count("topk", call.topk)
    return call.index_q.new_empty((*call.index_q.shape[:1], call.topk), dtype=torch.int32)


select_blocks.flops(lambda call, _: score_flops(call.index_q, key_pairs(call, call.index_q, call.index_k)))


@operator(
    "indexer_topk_with_scores(index_q, index_k, weights, starts, ends, relu, SymInt topk, ...)"
    " -> (indices, Tensor scores)",
    function="indexer_topk",
)
def select_with_scores(call: Arguments) -> tuple[Tensor, Tensor]:
    check_count("topk", call.topk)
    scores = floats(call.index_q, call.index_q.shape[:1], [call.topk])
    return torch.empty_like(scores, dtype=torch.int32), scores


select_with_scores.flops(lambda call, results: _select_flops(call, results and results[0]))


@operator(f"indexer_loss_forward({_LOSS_INPUTS}, bool keep_dscores, ...) -> (loss, dscores)")
def loss_forward(call: Arguments) -> tuple[Tensor, Tensor | None]:
    dscores = _pair_floats(call) if call.keep_dscores else None
    return floats(call.index_q, call.index_q.shape[:1]), dscores


_loss_backward = operator(
    f"indexer_loss_backward(dscores, dloss, {_LOSS_INPUTS}, ...) -> (dindex_q, dindex_k, dweights)"
)(allocate_grads)


@loss_forward.gradients("index_q", "index_k", "weights")
def _loss_gradients(call: Arguments, results: tuple, result_grads: tuple) -> Grads:
    (_, dscores), (dloss, _) = results, result_grads
    return () if dloss is None else _loss_backward.given(call, dscores=dscores, dloss=dloss)


@loss_forward.flops
def _loss_flops(call: Arguments, _: Any) -> int:
    pairs = key_pairs(call, call.q, call.kv)
    return score_flops(call.q, pairs) + score_flops(call.index_q, pairs)


@_loss_backward.flops
def _loss_backward_flops(call: Arguments, _: Any) -> int:
    recomputed = _loss_flops(call, None) if call.dscores is None else 0
    return recomputed + 3 * score_flops(call.index_q, key_pairs(call, call.q, call.kv))


@operator(
    "indexer_head_sum(q, kv, lse, indices, starts, ends, softmax_scale, ...) -> target",
    function="indexer_target",
)
def target(call: Arguments) -> Tensor:
    """The target before it is normalised: float32 [T,K], or [T,S] without indices."""
    return _pair_floats(call)


def _pair_floats(call: Arguments) -> Tensor:
    return floats(
        call.q, call.q.shape[:1], call.kv.shape[:1] if call.indices is None else call.indices.shape[1:]
    )


@target.flops
def _target_flops(call: Arguments, _: Any) -> int:
    return score_flops(call.q, key_pairs(call, call.q, call.kv))
