"""The steps of latent attention, from the hidden states to the output and the indexer's loss."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from foveal.delay.linear import Linear, project
from foveal.layers import tensor_parallel
from foveal.layers.batch import Arrival, Batch
from foveal.layers.mla.config import MLAConfig
from foveal.layers.mla.route import EXPANDED, MIXED, choose_route
from foveal.layers.steps import IndexerCall, has_losses, quantized, reduced_loss, rms_norm, run_indexer
from foveal.ops import core
from foveal.parallel.ranks import ALONE, Ranks
from foveal.torch_internals import (
    has_function_modes,
    has_global_hooks,
    has_hooks,
    has_saved_tensor_hooks,
    is_intercepted,
)

# Rotating a token's query in place costs about this fraction of copying it for the forward and the backward.
_ROTATION_COST = 0.2


class Selector(Protocol):
    """The selection and each token's loss of an indexer whose keys are not those of single tokens."""

    def select(self, operands: core.Indexer, batch: Batch, config: MLAConfig) -> Tensor:
        """int32 [T,K], the tokens that each query attends to."""

    def sparse_losses(
        self, operands: core.Indexer, batch: Batch, config: MLAConfig, selection: Tensor, target: Tensor
    ) -> Tensor:
        """`target` has the probabilities of the selected tokens, summed over this rank's heads."""

    def dense_losses(
        self, operands: core.Indexer, batch: Batch, config: MLAConfig, scores: core.Scores, lse: Tensor
    ) -> Tensor:
        """`lse` is that of dense attention."""


class MLAWeights(NamedTuple):
    """A layer's projections and norms, which `foveal.layers.steps` describes, and its softmax scale."""

    q_down: Any  # This and `q_norm` are None if there is no `q_lora_rank`.
    q_norm: Any
    q_up: Any
    kv_down: Any
    kv_norm: Any
    kv_up: Sequence[Tensor]  # the up-projections of K, [H,N,C], and of V, [H,V,C]
    proj: Any
    indexer: IndexerCall | None
    softmax_scale: float
    selector: Selector | None = None


def mla_steps(
    weights: MLAWeights,
    batch: Batch,
    config: MLAConfig,
    *,
    indexer_mode: str = "sparse",
    selection: Tensor | None = None,
    may_repeat: bool = True,
    select: bool = False,
    loss_weights: Tensor | None = None,
    dense_loss: bool = False,
    tp: Ranks = ALONE,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Runs one layer of latent attention.

    Args:
        weights: The layer's weights.
        batch: Its input.
        config: Its sizes and options.
        indexer_mode: As `AbsorbedMLA.indexer_mode`.
        selection: A selection to use instead of the indexer's, as `batch.pack_indices` returns it.
        may_repeat: False promises that `selection` has no key twice for a query, as an indexer's has not.
        select: Makes a selection even where the attention is dense.
        loss_weights: float32 [T], each token's factor in the loss, instead of the configuration's.
        dense_loss: The loss covers all keys even where the attention is sparse, which costs a dense forward.
        tp: The ranks among which the heads are divided.

    Returns:
        The output in the shape of the batch, the indexer's loss, and the selection (int32 [T,K]) or None.
    """
    dense = indexer_mode == "warmup" or (config.index_topk is None and selection is None)
    if not dense and selection is None and weights.indexer is None:
        raise ValueError("indices is None, but this layer shares the selection of an earlier one")
    is_unwatched = _is_unwatched(weights.q_up, batch)  # A hook may remove itself when it runs.
    selects = selection is None and (select or not dense)

    query_latent, make_scores = _project(weights, batch, config, tp)
    operands = run_indexer(weights.indexer, batch, query_latent, config, indexer_mode, selects)
    has_sparse_loss = not (dense or dense_loss) and has_losses(operands, config, indexer_mode, loss_weights)
    index_scores = None
    if selects and operands is not None:
        selection, index_scores = _select(weights, operands, batch, config, tp, keeps_scores=has_sparse_loss)
        may_repeat = False
    scores = make_scores()
    keys = batch.causal if dense else core.Keys(selection)
    v_up, lse, target = weights.kv_up[1], None, None
    owns_q = is_unwatched and type(scores.q) is Tensor
    if keys.indices is not None and has_sparse_loss:
        early = _early_tokens(v_up, batch, config, may_repeat)
        if owns_q and early is not None:
            scores = _rotated_for(early, scores)
        heads, target = core.attention_and_target(
            scores, v_up, keys.indices, early, deterministic=config.deterministic
        )
    else:
        owns_q = owns_q and not has_losses(operands, config, indexer_mode, loss_weights)
        heads, lse = latent_attention(scores, v_up, keys, batch, config, may_repeat, owns_q=owns_q)

    def token_losses(operands: core.Indexer) -> Tensor:
        nonlocal keys, lse
        if dense_loss and not dense:
            with torch.no_grad():
                keys, lse = (
                    batch.causal,
                    latent_attention(scores, weights.kv_up[1], batch.causal, batch, config, False)[1],
                )
        if target is not None and weights.selector is not None:
            assert selection is not None
            return weights.selector.sparse_losses(operands, batch, config, selection, target)
        if target is not None:
            return core.target_loss(
                operands, tp.sum(target), keys, deterministic=config.deterministic, scores=index_scores
            )
        assert lse is not None
        if weights.selector is not None:
            return weights.selector.dense_losses(operands, batch, config, scores, lse)
        if tp.size == 1:
            return core.indexer_loss(operands, scores, lse, keys, deterministic=config.deterministic)
        return tensor_parallel.indexer_losses(
            tp, batch, operands, _target(scores, lse), keys, config.deterministic
        )

    loss = reduced_loss(token_losses, operands, batch, config, indexer_mode, loss_weights)
    out = batch.layout.sum(tp, project(weights.proj, heads.flatten(1), batch.handle))
    return batch.unpack(out), loss, selection


def captured_mass(weights: MLAWeights, batch: Batch, config: MLAConfig, tp: Ranks) -> Tensor:
    """See `AbsorbedMLA.captured_mass`."""
    if weights.indexer is None:
        raise ValueError("captured_mass needs a layer with an indexer")
    query_latent, make_scores = _project(weights, batch, config, tp)
    scores = make_scores()
    operands = quantized(weights.indexer(batch, query_latent), config.index_quantize)
    selection, _ = _select(weights, operands, batch, config, tp, keeps_scores=False)
    _, lse = latent_attention(scores, weights.kv_up[1], batch.causal, batch, config, False)
    kept = core.mla_indexer_target(scores, lse, core.Keys(selection)).sum(1)
    return (tp.sum(kept) / config.num_attention_heads).view(batch.shape)


def _project(
    weights: MLAWeights, batch: Batch, config: MLAConfig, tp: Ranks
) -> tuple[Tensor, Callable[[], core.Scores]]:
    """What the queries are projected from, and a function that completes the operands of the scores.

    Latent rows that leave the batch come first, to travel while the queries are made. Others are left to that
    function, so that an idle GPU gets its first long kernels sooner.
    """
    arrival = None if _rows_stay(batch) else _send_latent_rows(weights, batch, config, tp)
    hidden, eps, k_up = batch.hidden, config.rms_norm_eps, weights.kv_up[0]
    if weights.q_down is None:
        query_latent = batch.layout.join(hidden)
    else:
        query_latent = rms_norm(batch.project_hidden(weights.q_down, hidden), weights.q_norm, batch, eps)
    q = project(weights.q_up, tp.fan_out(query_latent), batch.handle)
    q = torch.unflatten(q, 1, (k_up.shape[0], config.qk_nope_head_dim + config.qk_rope_head_dim))
    arrived = None if arrival is None else arrival()

    def make_scores() -> core.Scores:
        kv = _send_latent_rows(weights, batch, config, tp)() if arrived is None else arrived
        return core.Scores(q, kv, k_up, batch.rotation, weights.softmax_scale, config.rope_interleave)

    return query_latent, make_scores


def _rows_stay(batch: Batch) -> bool:
    return type(batch) is Batch


def _send_latent_rows(weights: MLAWeights, batch: Batch, config: MLAConfig, tp: Ranks) -> Arrival:
    kv = rms_norm(
        batch.project_hidden(weights.kv_down, batch.hidden),
        weights.kv_norm,
        batch,
        config.rms_norm_eps,
        width=config.kv_lora_rank,
        rotation=batch.rotation,
        rope_start=config.kv_lora_rank,
        interleaved=config.rope_interleave,
    )
    return batch.send_latent_rows(tp.fan_out(kv))


def _select(
    weights: MLAWeights,
    operands: core.Indexer,
    batch: Batch,
    config: MLAConfig,
    tp: Ranks,
    *,
    keeps_scores: bool,
) -> tuple[Tensor, Tensor | None]:
    """The selection and, where they save the loss its own, the scores of the selected keys."""
    topk, recipe, visible = config.index_topk, config.index_quantize, batch.causal
    assert topk is not None
    if weights.selector is not None:
        return batch.choose(partial(weights.selector.select, operands, batch, config), visible), None
    if not keeps_scores or tp.size > 1 or recipe == "fp8":  # Scores in FP8 are too coarse for the loss.
        select = partial(tensor_parallel.select, tp, operands, visible, topk, recipe)
        return batch.choose(select, visible), None
    made: list[Tensor] = []

    def select_and_keep() -> Tensor:
        made.extend(core.select_with_scores(operands, visible, topk))
        return made[0]

    selection = batch.choose(select_and_keep, visible)
    return selection, made[1] if made and selection is made[0] else None


def _target(scores: core.Scores, lse: Tensor) -> tensor_parallel.Target:
    options = scores[4:]

    def of(keys: core.Keys, kv: Tensor, k_up: Tensor, q: Tensor, rotation: Tensor, lse: Tensor) -> Tensor:
        return core.mla_indexer_target(core.Scores(q, kv, k_up, rotation, *options), lse, keys)

    return tensor_parallel.Target(of, scores.kv, (scores.k_up,), (scores.q, scores.rotation, lse))


def latent_attention(
    scores: core.Scores,
    v_up: Tensor,
    keys: core.Keys,
    batch: Batch,
    config: MLAConfig,
    may_repeat: bool,
    *,
    owns_q: bool = False,
) -> tuple[Tensor, Tensor]:
    """The heads [T,H,V] and their LSE, by the route that is least work. With `owns_q`, it may overwrite q."""
    deterministic, indices = config.deterministic, keys.indices
    if indices is None:
        route, _, shortest_row = choose_route(
            config, sparse=False, on_gpu=v_up.is_cuda, ranks=batch.ranks.size
        )
        if route == EXPANDED and batch.length >= shortest_row:
            scores = core.rotate_in_place(scores) if owns_q else scores
            return batch.expanded_attention(scores, v_up, deterministic)
    elif (early := _early_tokens(v_up, batch, config, may_repeat)) is not None:
        scores = _rotated_for(early, scores) if owns_q else scores
        return core.mixed_attention(scores, v_up, indices, early, deterministic=deterministic)
    return core.absorbed_attention(scores, v_up, keys, deterministic=deterministic)


def _early_tokens(v_up: Tensor, batch: Batch, config: MLAConfig, may_repeat: bool) -> core.EarlyTokens | None:
    """Those that sparse attention expands, or None if it absorbs all."""
    route, expanded_tokens, _ = choose_route(
        config, sparse=True, on_gpu=v_up.is_cuda, ranks=batch.ranks.size, may_repeat=may_repeat
    )
    return batch.early(expanded_tokens) if route == MIXED else None


def _is_unwatched(projection: Any, batch: Batch) -> bool:
    """Whether nothing but the core will see the projection's result."""
    if torch.compiler.is_compiling() or type(projection) is not Linear or type(batch) is not Batch:
        return False
    is_hooked = "forward" in vars(projection) or has_hooks(projection) or has_global_hooks()
    # A checkpoint might recompute q under other hooks or modes, for a backward that expects this one.
    return not (is_hooked or is_intercepted() or has_function_modes() or has_saved_tensor_hooks())


def _rotated_for(early: core.EarlyTokens, scores: core.Scores) -> core.Scores:
    """Rotates all queries in place, if enough of them may be early to repay that."""
    sequences = early.sequences.cu_seqlens_q.shape[0] - 1
    pays = sequences * early.tokens > _ROTATION_COST * scores.q.shape[0]
    return core.rotate_in_place(scores) if pays else scores
