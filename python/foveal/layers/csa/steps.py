"""The steps of DeepSeek-V4's attention, from the hidden states to the output and the indexer's loss.

A selection holds slots of entries, which `foveal.ops.csa_core` describes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal.delay.linear import project
from foveal.indexer import indexer_loss
from foveal.layers import tensor_parallel
from foveal.layers.batch import Batch
from foveal.layers.csa.config import CSAConfig
from foveal.layers.csa.planned import HaloBatch, halo_attention
from foveal.layers.steps import IndexerCall, norm_eps, quantized, reduced_loss, rms_norm, run_indexer
from foveal.ops import core, csa_core
from foveal.ops.rounding import quantize_keys
from foveal.parallel.ranks import ALONE, Ranks


class CompressorWeights(NamedTuple):
    """A compressor's weights. C is the width of its entries, or twice that if its pools overlap.

    Attributes:
        values: The projection of the hidden states to [T, C].
        gates: Another, to the logits by which a pool weighs its tokens' values.
        position_bias: [ratio, C], added to the logits of each position in a block.
        norm: An RMSNorm of the entries.
        eps: The epsilon for a norm that has none of its own.
    """

    values: Any
    gates: Any
    position_bias: Tensor
    norm: Any
    eps: float


class CSAWeights(NamedTuple):
    """The weights of a layer with H heads of W channels.

    Attributes:
        q_down: The projection of the hidden states to [T, q_lora_rank].
        q_norm: An RMSNorm of that.
        q_up: The projection from there to [T, H·W].
        kv_proj: That of the hidden states to [T, W], the window's keys, which are also its values.
        kv_norm: An RMSNorm of those.
        sink: [H], each head's sink logit.
        group_proj: [o_groups · o_lora_rank, H·W / o_groups], the grouped projection of the heads.
        proj: The projection of its result to [T, hidden_size].
        compressor: `compressor_steps` with its weights, or None in a layer with only a window.
        indexer: `indexer_steps` with its weights, or None in a layer that attends to all entries.
        softmax_scale: The factor on q·k.
    """

    q_down: Any
    q_norm: Any
    q_up: Any
    kv_proj: Any
    kv_norm: Any
    sink: Tensor
    group_proj: Tensor
    proj: Any
    compressor: Callable[[Batch, Tensor], Tensor] | None
    indexer: IndexerCall | None
    softmax_scale: float


def compressor_steps(
    weights: CompressorWeights, batch: Batch, hidden: Tensor, cache: Callable[..., Tensor] | None = None
) -> Tensor:
    """Pools each block of a sequence into one entry. The steps of a layer or of its indexer call it.

    Args:
        weights: The compressor's weights. Bind them with `functools.partial`.
        batch: The layer's input.
        hidden: `batch.hidden`, or a detached alias of it.
        cache: To continue earlier calls, `cache(pool, inputs, causal)` is called instead of
            `pool(*inputs, causal)`.

    Returns:
        The entries, normalised and rotated: [T // ratio, W].
    """

    def pool(values: Tensor, gates: Tensor, rotation: Tensor, causal: core.Keys) -> Tensor:
        bias, scale = batch.layout.weight(weights.position_bias), batch.layout.weight(weights.norm.weight)
        eps = norm_eps(weights.norm, weights.eps)
        return csa_core.compress(values, gates, bias, scale, rotation, causal, eps=eps)

    values, gates = batch.project_hidden(weights.values, hidden), batch.project_hidden(weights.gates, hidden)
    inputs = values, gates, batch.rotation
    if cache is not None:
        return cache(pool, inputs, batch.causal)
    ratio, channels = weights.position_bias.shape
    return batch.pool_blocks(pool, inputs, ratio, ratio * channels // weights.norm.weight.shape[0])


def csa_attention(
    weights: CSAWeights,
    batch: Batch,
    config: CSAConfig,
    q: Tensor,
    kv: Tensor,
    entries: Tensor | None,
    selection: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Attends from q [T,H,W] to the window in kv [T,W], the sink, and the selected entries (None: all).

    Returns:
        The result of the grouped projection, [T,G,O], and the LSE, [T,H].
    """
    if isinstance(batch, HaloBatch):
        return halo_attention(weights, batch, config, q, kv, entries, selection)
    return csa_core.attention(
        q,
        kv if entries is None else torch.cat([kv, entries]),
        weights.sink,
        torch.unflatten(weights.group_proj, 0, (-1, config.o_lora_rank)),
        batch.rotation,
        batch.causal,
        selection,
        softmax_scale=weights.softmax_scale,
        window=config.sliding_window,
        ratio=config.compress_ratio,
        deterministic=config.deterministic,
    )


def csa_steps(
    weights: CSAWeights,
    batch: Batch,
    config: CSAConfig,
    *,
    indexer_mode: str = "sparse",
    selection: Tensor | None = None,
    select: bool = False,
    loss_weights: Tensor | None = None,
    dense_loss: bool = False,
    visible: core.Keys | None = None,
    attend: Callable[..., tuple[Tensor, Tensor]] = csa_attention,
    tp: Ranks = ALONE,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Runs one attention layer of DeepSeek-V4.

    Args:
        weights: The layer's weights.
        batch: Its input.
        config: Its sizes and options.
        indexer_mode: As `CompressedSparseAttention.indexer_mode`.
        selection: int32 [T,K], slots of entries to use instead of the indexer's. Entry i of a sequence that
            starts at token s has the slot s // ratio + i, and -1 is unused.
        select: Makes a selection even in the warm-up.
        loss_weights: float32 [T], each token's factor in the loss, instead of the configuration's.
        dense_loss: The loss covers all entries even where the attention is sparse, which costs a dense
            forward.
        visible: The range of entries that each query may see, for a caller that keeps keys in a cache.
        attend: Such a caller's replacement for `csa_attention`.
        tp: The ranks among which the heads are divided.

    Returns:
        The output in the shape of the batch, the indexer's loss, and the selection (int32 [T,K]) or None.
    """
    dense = indexer_mode == "warmup"
    selects = selection is None and (select or not dense)

    query_latent, q, kv, entries = _project(weights, batch, config, tp)
    operands = run_indexer(weights.indexer, batch, query_latent, config, indexer_mode, selects)
    if operands is not None and visible is None and (selects or dense or dense_loss):
        visible = batch.entry_ranges(config.compress_ratio)
    if operands is not None and visible is not None and selects:
        selection = batch.choose(
            partial(tensor_parallel.select, tp, operands, visible, config.index_topk, config.index_quantize),
            visible,
        )
    groups, lse = attend(weights, batch, config, q, kv, entries, None if dense else selection)

    def token_losses(operands: core.Indexer) -> Tensor:
        """The attention's LSE puts window and sink in each head's denominator."""
        nonlocal lse
        keys = visible if dense or dense_loss else core.Keys(selection)
        if dense_loss and not dense:
            with torch.no_grad():
                _, lse = attend(weights, batch, config, q, kv, entries, None)
        assert entries is not None and keys is not None
        if tp.size > 1:
            target = _target(q, entries, lse, weights.softmax_scale, config.compress_ratio)
            return tensor_parallel.indexer_losses(tp, batch, operands, target, keys, config.deterministic)
        return indexer_loss(
            *operands[:3],
            q,
            entries,
            lse,
            keys.indices,
            softmax_scale=weights.softmax_scale,
            starts=keys.starts,
            ends=keys.ends,
            deterministic=config.deterministic,
        )

    loss = reduced_loss(token_losses, operands, batch, config, indexer_mode, loss_weights)
    out = batch.layout.sum(tp, project(weights.proj, groups.flatten(1), batch.handle))
    return batch.unpack(out), loss, selection


def captured_mass(weights: CSAWeights, batch: Batch, config: CSAConfig, tp: Ranks) -> Tensor:
    """See `CompressedSparseAttention.captured_mass`."""
    if weights.indexer is None:
        raise ValueError("captured_mass needs a layer with an indexer")
    query_latent, q, kv, entries = _project(weights, batch, config, tp)
    visible = batch.entry_ranges(config.compress_ratio)
    operands = quantized(weights.indexer(batch, query_latent), config.index_quantize)
    selection = tensor_parallel.select(tp, operands, visible, config.index_topk, config.index_quantize)
    kept, whole = (
        csa_attention(weights, batch, config, q, kv, entries, keys)[1] for keys in (selection, None)
    )
    mass = (kept - whole).exp().where(kept != whole, 1)  # An infinite sink makes both infinite.
    return (tp.sum(mass.mean(1)) / tp.size).where(batch.ends > 0, 0).view(batch.shape)


def _project(
    weights: CSAWeights, batch: Batch, config: CSAConfig, tp: Ranks
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The query latent, q, kv and the entries. The keys come first, to travel while the queries are made."""
    hidden, eps, heads = batch.hidden, config.rms_norm_eps, config.num_attention_heads // tp.size
    rope_start = config.head_dim - config.qk_rope_head_dim
    rotated: dict[str, Any] = {"rotation": batch.rotation, "rope_start": rope_start}

    def for_heads(keys: Tensor) -> Tensor:
        return tp.fan_out(
            keys if config.kv_quantize is None else quantize_keys(keys, config.qk_rope_head_dim)
        )

    compressor = weights.compressor
    entries = None if compressor is None else batch.send_entries(for_heads(compressor(batch, hidden)))
    kv = rms_norm(batch.project_hidden(weights.kv_proj, hidden), weights.kv_norm, batch, eps, **rotated)
    window = batch.send_window(for_heads(kv), config.sliding_window)

    query_latent = rms_norm(batch.project_hidden(weights.q_down, hidden), weights.q_norm, batch, eps)
    q = project(weights.q_up, tp.fan_out(query_latent), batch.handle)
    # The norm of the heads has no weight, and so no module.
    q = core.norm(torch.unflatten(q, 1, (heads, config.head_dim)), None, eps=eps, mask=batch.ends, **rotated)
    return query_latent, q, window(), None if entries is None else entries()


def _target(q: Tensor, entries: Tensor, lse: Tensor, scale: float, ratio: int) -> tensor_parallel.Target:
    def of(keys: core.Keys, entries: Tensor, q: Tensor, lse: Tensor) -> Tensor:
        return core.indexer_target(q, entries, lse, keys, softmax_scale=scale)

    return tensor_parallel.Target(of, entries, (), (q, lse), ratio)
