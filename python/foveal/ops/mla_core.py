"""The operators of a latent attention layer's core. `core` has the functions that call them."""

from functools import partial
from typing import Any

from torch import Tensor

from foveal.ops._operator import Arguments, Grads, empty_like, floats, operator, zeros_like
from foveal.ops._pairs import (
    attention_flops,
    index_pairs,
    key_pairs,
    packed_pairs,
)
from foveal.ops.indexer import allocate_grads, score_flops

_SCORES = "q, kv, k_up, rotation"
_KEYS = "indices, starts, ends"
_SEQUENCES = "cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k"
_OPTIONS = "softmax_scale, interleaved, deterministic"
_ABSORBED = f"{_SCORES}, v_up, {_KEYS}, {_OPTIONS}, ..."
_EXPANDED = f"{_SCORES}, v_up, {_SEQUENCES}, {_OPTIONS}, ..."
_MIXED = f"{_SCORES}, v_up, indices, {_SEQUENCES}, early, longest, {_OPTIONS}, ..."
_GRADS = "(dq, dkv, Tensor dk_up, Tensor dv_up)"
_DIFFERENTIABLE = "q", "kv", "k_up", "v_up"


@operator(f"expanded_attention_forward({_EXPANDED}) -> (heads, lse)")
def expanded(call: Arguments) -> tuple[Tensor, Tensor]:
    return _heads_and_lse(call)


def _absorbed_results(call: Arguments) -> tuple[Tensor, ...]:
    return *_heads_and_lse(call), call.q.new_empty(tuple(call.q.shape)[:2] + tuple(call.v_up.shape)[2:3])


def _mixed_results(call: Arguments) -> tuple[Tensor, ...]:
    tokens, heads = call.q.shape[:2]
    return *_heads_and_lse(call), call.q.new_empty(tokens - call.early, heads, call.v_up.shape[2])


absorbed = operator(f"absorbed_attention_forward({_ABSORBED}) -> (heads, lse, latent_out)", unsaved=(0,))(
    _absorbed_results
)
mixed = operator(f"mixed_attention_forward({_MIXED}) -> (heads, lse, latent_out)")(_mixed_results)


@operator(
    f"absorbed_attention_and_target_forward({_ABSORBED}) -> (heads, lse, latent_out, Tensor target)",
    function="absorbed_attention_forward",
    unsaved=(0, 3),
)
def absorbed_with_target(call: Arguments) -> tuple[Tensor, ...]:
    return *_absorbed_results(call), _target_like(call)


@operator(
    f"mixed_attention_and_target_forward({_MIXED}) -> (heads, lse, latent_out, Tensor target)",
    function="mixed_attention_forward",
    unsaved=(3,),
)
def mixed_with_target(call: Arguments) -> tuple[Tensor, ...]:
    return *_mixed_results(call), _target_like(call)


def _target_like(call: Arguments) -> Tensor:
    return floats(
        call.q, call.q.shape[:1], call.kv.shape[:1] if call.indices is None else call.indices.shape[1:]
    )


def _heads_and_lse(call: Arguments) -> tuple[Tensor, Tensor]:
    rows = tuple(call.q.shape)[:2]
    return call.q.new_empty(rows + tuple(call.v_up.shape)[1:2]), floats(call.q, rows)


def _grads(call: Arguments) -> Grads:
    return empty_like(call.q), empty_like(call.kv), zeros_like(call.k_up), zeros_like(call.v_up)


expanded_backward = operator(f"expanded_attention_backward(heads, lse, dheads, {_EXPANDED}) -> {_GRADS}")(
    _grads
)
_absorbed_backward = operator(
    f"absorbed_attention_backward(latent_out, lse, dheads, {_ABSORBED}) -> {_GRADS}"
)(_grads)
_mixed_backward = operator(f"mixed_attention_backward(heads, lse, latent_out, dheads, {_MIXED}) -> {_GRADS}")(
    _grads
)


@expanded.gradients(*_DIFFERENTIABLE)
def _expanded_gradients(call: Arguments, results: tuple, result_grads: tuple) -> Grads:
    dheads, _ = result_grads
    return () if dheads is None else expanded_backward(*results, dheads, *call)


@absorbed.gradients(*_DIFFERENTIABLE)
@absorbed_with_target.gradients(*_DIFFERENTIABLE)
def _absorbed_gradients(call: Arguments, results: tuple, result_grads: tuple) -> Grads:
    (lse, latent_out), dheads = results[1:3], result_grads[0]
    return () if dheads is None else _absorbed_backward(latent_out, lse, dheads, *call)


@mixed.gradients(*_DIFFERENTIABLE)
@mixed_with_target.gradients(*_DIFFERENTIABLE)
def _mixed_gradients(call: Arguments, results: tuple, result_grads: tuple) -> Grads:
    dheads = result_grads[0]
    return () if dheads is None else _mixed_backward(*results[:3], dheads, *call)


def _expanded_route(call: Arguments, keys: int, pairs: Any, is_backward: bool) -> Any:
    """The backward expands the keys and values again."""
    _, heads, width = call.q.shape
    expansion = 2 * keys * (call.k_up.numel() + call.v_up.numel())
    attention = attention_flops(heads * pairs, width, call.v_up.shape[1], is_backward)
    return (3 if is_backward else 1) * expansion + attention


def _absorbed_route(call: Arguments, queries: int, pairs: Any, is_backward: bool) -> Any:
    """The backward absorbs the queries again."""
    heads, _, latent = call.k_up.shape
    absorption, output = 2 * queries * call.k_up.numel(), 2 * queries * call.v_up.numel()
    attention = attention_flops(heads * pairs, call.kv.shape[1], latent, is_backward)
    return (3 * absorption + 2 * output if is_backward else absorption + output) + attention


def _expanded_flops(call: Arguments, _: Any, *, is_backward: bool) -> int:
    keys = call.kv.shape[0]
    return _expanded_route(call, keys, packed_pairs(call, call.q.shape[0], keys, -1, 0), is_backward)


def _absorbed_flops(call: Arguments, _: Any, *, is_backward: bool) -> int:
    return _absorbed_route(call, call.q.shape[0], key_pairs(call, call.q, call.kv), is_backward)


def _mixed_flops(call: Arguments, _: Any, *, is_backward: bool) -> int:
    tokens = call.q.shape[0]
    early_pairs, pairs = (index_pairs(call.indices, tokens, queries) for queries in (call.early, tokens))
    early = _expanded_route(call, call.early, early_pairs, is_backward)
    return early + _absorbed_route(call, tokens - call.early, pairs - early_pairs, is_backward)


expanded.flops(partial(_expanded_flops, is_backward=False))
expanded_backward.flops(partial(_expanded_flops, is_backward=True))
absorbed.flops(partial(_absorbed_flops, is_backward=False))
_absorbed_backward.flops(partial(_absorbed_flops, is_backward=True))
mixed.flops(partial(_mixed_flops, is_backward=False))
_mixed_backward.flops(partial(_mixed_flops, is_backward=True))


@operator(
    f"attention_mass({_SCORES}, lse, {_KEYS}, {_OPTIONS}, ...) -> target", function="mla_indexer_target"
)
def indexer_target(call: Arguments) -> Tensor:
    return _target_like(call)


@indexer_target.flops
def _target_flops(call: Arguments, _: Any) -> int:
    queries, heads, _ = call.q.shape
    return 2 * queries * call.k_up.numel() + 2 * heads * call.kv.shape[1] * key_pairs(call, call.q, call.kv)


# The count is the formula's, as on the back ends that compute the scores again.
absorbed_with_target.flops(
    lambda call, _: _absorbed_flops(call, _, is_backward=False) + _target_flops(call, _)
)
mixed_with_target.flops(lambda call, _: _mixed_flops(call, _, is_backward=False) + _target_flops(call, _))


_INDEXER = "index_q", "index_k", "weights"
_INDEXER_GRADS = "(dindex_q, dindex_k, dweights)"
_TARGET_LOSS = f"index_q, index_k, weights, mass, {_KEYS}, relu, deterministic, ..."
_RENAMED = {"mass": "target"}  # The released schemas have the older word.
_DENSE_LOSS = f"index_q, index_k, weights, {_SCORES}, lse, starts, ends, {_OPTIONS}, relu, ..."


@operator(
    f"mass_loss_forward({_TARGET_LOSS}) -> (loss, dscores)",
    function="target_loss_forward",
    renamed=_RENAMED,
    unsaved=("mass", "scores", 0),
)
def target_loss(call: Arguments) -> tuple[Tensor, Tensor]:
    return floats(call.index_q, call.index_q.shape[:1]), empty_like(call.mass)


@operator(f"dense_loss_forward({_DENSE_LOSS}) -> loss", unsaved=(0,))
def dense_loss(call: Arguments) -> Tensor:
    return floats(call.index_q, call.index_q.shape[:1])


target_loss_backward = operator(
    f"mass_loss_backward(dloss, {_TARGET_LOSS}) -> {_INDEXER_GRADS}",
    function="target_loss_backward",
    renamed=_RENAMED,
)(allocate_grads)
_dense_loss_backward = operator(f"dense_loss_backward(dloss, {_DENSE_LOSS}) -> {_INDEXER_GRADS}")(
    allocate_grads
)


@target_loss.gradients(*_INDEXER)
def _target_loss_gradients(call: Arguments, results: tuple, result_grads: tuple) -> Grads:
    (_, dscores), (dloss, _) = results, result_grads
    return () if dloss is None else target_loss_backward.given(call, dloss=dloss, mass=dscores)


@dense_loss.gradients(*_INDEXER)
def _dense_loss_gradients(call: Arguments, _: tuple, result_grads: tuple) -> Grads:
    return _dense_loss_backward(*result_grads, *call)


@target_loss.flops
def _index_flops(call: Arguments, _: Any) -> int:
    return score_flops(call.index_q, key_pairs(call, call.index_q, call.index_k))


target_loss_backward.flops(lambda call, _: 3 * _index_flops(call, None))
dense_loss.flops(lambda call, _: _target_flops(call, None) + _index_flops(call, None))
_dense_loss_backward.flops(lambda call, _: _target_flops(call, None) + 4 * _index_flops(call, None))
