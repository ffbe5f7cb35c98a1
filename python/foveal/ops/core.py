"""What lies between the linears of a layer: differentiable functions that keep no state.

Tokens are packed along one axis. There are T queries, S keys and H heads; the widths are C (latent), N (not
rotated), R (rotated) and V (value); the indexer has J heads of width E. A `mask` is int32 [T] and zero on
padding, as the `ends` of `causal_ranges` are. Padding gets zeros, in results and in gradients.
"""

from typing import NamedTuple

from torch import Tensor

from foveal.ops import indexer as indexer_ops
from foveal.ops import mla_core, rowwise
from foveal.ops._operator import autocast

_NO_NORM, _RMS_NORM, _LAYER_NORM = range(3)


class Rope(NamedTuple):
    """Pair i of `dim` channels turns by position·theta^(-2i/dim), or as YaRN says if `factor` is not 1."""

    dim: int
    theta: float = 10000.0
    factor: float = 1.0
    original_length: float = 4096.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    amplitude: float = 1.0
    """The factor on cosines and sines."""


class Keys(NamedTuple):
    """Query t sees `indices[t]` (int32 [T,K]) or, without them, the keys `starts[t] <= s < ends[t]`."""

    indices: Tensor | None = None
    starts: Tensor | None = None
    ends: Tensor | None = None


class Sequences(NamedTuple):
    """A packed batch, as `flash_attn_varlen_func` takes it."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None


class EarlyTokens(NamedTuple):
    """The leading `tokens` of a packed causal batch. No sequence has more than `longest` of them."""

    sequences: Sequences
    tokens: int
    longest: int


class Scores(NamedTuple):
    """All that the attention's scores depend on."""

    q: Tensor
    """[T,H,N+R], as projected: not yet rotated."""
    kv: Tensor
    """[S,C+R], normalised and rotated."""
    k_up: Tensor
    """[H,N,C]; a view into a combined weight is not copied."""
    rotation: Tensor
    """[T,R], of the queries."""
    softmax_scale: float
    interleaved: bool = True
    q_is_rotated: bool = False
    """Set by `rotate_in_place`."""

    def options(self, deterministic: bool) -> tuple[float, bool, bool, bool]:
        """The last arguments of the attention's operators."""
        return self.softmax_scale, self.interleaved, deterministic, self.q_is_rotated


class Indexer(NamedTuple):
    """The indexer's operands, as `indexer_topk` takes them."""

    index_q: Tensor
    index_k: Tensor
    weights: Tensor
    relu: bool = True


def rope_table(starts: Tensor, ends: Tensor, position_ids: Tensor | None, rope: Rope) -> Tensor:
    """The `rotation` of other functions: float32 [T,R], for each token R/2 cosines and then R/2 sines.

    Without `position_ids` (int32 or int64 [T]), positions restart in each document.
    """
    return rowwise.rope_table(position_ids, starts, ends, *rope)


def loss_weights(mask: Tensor, coefficient: float, mean: bool) -> Tensor:
    """The factor (float32 [T]) on each token's loss: the layer's loss is `(losses * weights).sum()`."""
    return rowwise.loss_weights(mask, coefficient, mean)


def zero_padding(x: Tensor, mask: Tensor) -> Tensor:
    """x [T,W] with zeros for padding.

    A layer applies it to its input and its output, as a NaN there would reach the gradients of its linears.
    """
    return rowwise.rope(x, None, mask, 0, True, False)


def rope(
    x: Tensor, rotation: Tensor, *, start: int = 0, interleaved: bool = True, inverse: bool = False
) -> Tensor:
    """Rotates R channels of x [T,W] or [T,H,W], from `start` on. Each channel keeps its place."""
    return rowwise.rope(x, rotation, None, start, interleaved, inverse)


def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    *,
    eps: float,
    centered: bool = False,
    width: int | None = None,
    rotation: Tensor | None = None,
    rope_start: int = 0,
    interleaved: bool = True,
    mask: Tensor | None = None,
) -> Tensor:
    """An RMS norm (a LayerNorm if `centered`) of x [T,W] or [T,H,W], and then `rope` if there is a rotation.

    The norm covers `width` leading channels, by default all. The result has the dtype of x, whatever that of
    the weight. So a latent row is `width=C, rope_start=C`, and an indexer's key `centered=True`.
    """
    kind = _LAYER_NORM if centered else _RMS_NORM
    return rowwise.norm(x, weight, bias, rotation, mask, kind, width, eps, rope_start, interleaved)


def rotate_in_place(scores: Scores) -> Scores:
    """Saves the expanded attention a copy of the queries in each direction. Only the result may be used
    afterwards, and `q` nowhere else: autograd is not told, since the attention's backward turns `dq` back."""
    # A new version would make autograd rebuild the backward of the view q, with a copy of its gradient.
    rotated = scores.q.data[..., scores.k_up.shape[1] :]
    rowwise.rope_into(rotated, rotated, scores.rotation, scores.interleaved)
    return scores._replace(q_is_rotated=True)


def absorbed_attention(
    scores: Scores, v_up: Tensor, keys: Keys, *, deterministic: bool = False
) -> tuple[Tensor, Tensor]:
    """Absorbs `k_up` into the queries, attends to the latent rows, and applies `v_up` [H,V,C].

    Returns:
        heads [T,H,V], and lse [T,H] in float32, which is detached.
    """
    q, kv, k_up, v_up = autocast(scores.q, scores.kv, scores.k_up, v_up)
    heads, lse, _ = mla_core.absorbed(
        q, kv, k_up, scores.rotation, v_up, *keys, *scores.options(deterministic)
    )
    return heads, lse.detach()


def expanded_attention(
    scores: Scores, v_up: Tensor, sequences: Sequences, *, deterministic: bool = False
) -> tuple[Tensor, Tensor]:
    """The same for dense causal attention, and faster: flash attention on each head's own keys and values.

    On a GPU, N+R and V are at most 512.
    """
    q, kv, k_up, v_up = autocast(scores.q, scores.kv, scores.k_up, v_up)
    heads, lse = mla_core.expanded(
        q, kv, k_up, scores.rotation, v_up, *sequences, *scores.options(deterministic)
    )
    return heads, lse.detach()


def mixed_attention(
    scores: Scores, v_up: Tensor, indices: Tensor, early: EarlyTokens, *, deterministic: bool = False
) -> tuple[Tensor, Tensor]:
    """Sparse self-attention: expanded under a mask for the early tokens, and absorbed for the others.

    `indices` must be causal, within each sequence and without repeats, as `indexer_topk` makes them.
    """
    q, kv, k_up, v_up = autocast(scores.q, scores.kv, scores.k_up, v_up)
    keys = indices, *early.sequences, early.tokens, early.longest
    heads, lse, _ = mla_core.mixed(q, kv, k_up, scores.rotation, v_up, *keys, *scores.options(deterministic))
    return heads, lse.detach()


def attention_and_target(
    scores: Scores, v_up: Tensor, indices: Tensor, early: EarlyTokens | None, *, deterministic: bool = False
) -> tuple[Tensor, Tensor]:
    """The heads of `mixed_attention`, or without `early` of `absorbed_attention`, and `mla_indexer_target`.

    On Hopper, the target of the absorbed tokens comes from the attention's own probabilities.
    """
    q, kv, k_up, v_up = autocast(scores.q, scores.kv, scores.k_up, v_up)
    operands = q, kv, k_up, scores.rotation, v_up, indices
    options = scores.options(deterministic)
    if early is None:
        results = mla_core.absorbed_with_target(*operands, None, None, *options)
    else:
        results = mla_core.mixed_with_target(
            *operands, *early.sequences, early.tokens, early.longest, *options
        )
    return results[0], results[3].detach()


def mla_indexer_target(scores: Scores, lse: Tensor, keys: Keys) -> Tensor:
    """The probabilities of either attention, summed over heads: float32 [T,K], or [T,S] without indices.

    It has no gradient.
    """
    return mla_core.indexer_target(*_detached(scores), lse, *keys, *scores.options(False))


def select_with_scores(indexer: Indexer, keys: Keys, topk: int) -> tuple[Tensor, Tensor]:
    """`indexer_topk` within the ranges of `keys`, and the detached scores of its choice, float32 [T,K]."""
    operands = *autocast(indexer.index_q.detach(), indexer.index_k.detach()), indexer.weights.detach()
    return indexer_ops.select_with_scores(*operands, keys.starts, keys.ends, indexer.relu, topk, False)


def indexer_target(q: Tensor, kv: Tensor, lse: Tensor, keys: Keys, *, softmax_scale: float) -> Tensor:
    """The same from the arguments of `mla_attention`, whose queries are absorbed already."""
    return indexer_ops.target(*autocast(q.detach(), kv.detach()), lse.detach(), *keys, softmax_scale)


def target_loss(
    indexer: Indexer, target: Tensor, keys: Keys, *, deterministic: bool = False, scores: Tensor | None = None
) -> Tensor:
    """The indexer's KL divergence (float32 [T]) from `mla_indexer_target`, to which other ranks may add.

    `scores` are the indexer's own on these keys, in the shape of the target, if the selection has kept them.
    """
    index_q, index_k = autocast(indexer.index_q, indexer.index_k)
    return mla_core.target_loss(
        index_q, index_k, indexer.weights, target, *keys, indexer.relu, deterministic, scores
    )[0]


def indexer_loss(
    indexer: Indexer, scores: Scores, lse: Tensor, keys: Keys, *, deterministic: bool = False
) -> Tensor:
    """`target_loss` of `mla_indexer_target`, in linear memory. Only the indexer gets gradients."""
    if keys.indices is not None or indexer_ops.keeps_dscores(scores.q, scores.kv, None):
        return target_loss(indexer, mla_indexer_target(scores, lse, keys), keys, deterministic=deterministic)
    tensors = *autocast(indexer.index_q, indexer.index_k), indexer.weights, *_detached(scores), lse
    return mla_core.dense_loss(
        *tensors,
        keys.starts,
        keys.ends,
        scores.softmax_scale,
        scores.interleaved,
        deterministic,
        indexer.relu,
        scores.q_is_rotated,
    )


def _detached(scores: Scores) -> tuple[Tensor, ...]:
    return *autocast(scores.q.detach(), scores.kv.detach(), scores.k_up.detach()), scores.rotation
