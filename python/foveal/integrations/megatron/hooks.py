"""The functions that Megatron looks for in a DSA back end. None of them declines, which would hand the work
to Megatron's PyTorch code without a word.

Each batch entry has the same `starts` and `ends`. They say all about packing and context parallelism, so the
hints on those are not read.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal.indexer import indexer_topk
from foveal.integrations.megatron.indexer import take_chooser, take_recipe
from foveal.integrations.megatron.layout import by_entry, rows_of
from foveal.integrations.megatron.loss import Loss
from foveal.integrations.selections import Queries
from foveal.layers import IndexerOperands, Keys
from foveal.mla import mla_attention


def run_fused_dsa_attention(
    *,
    config: Any,
    query: Tensor,
    key: Tensor,
    up_v_weight: Tensor | None,
    q_indexer: Tensor,
    k_indexer: Tensor,
    indexer_weights: Tensor,
    indexer_topk: int,
    softmax_scale: float,
    loss_coeff: float,
    sparse_loss: bool,
    calculate_per_token_loss: bool,
    varlen_starts: Tensor | None,
    varlen_ends: Tensor | None,
    key_positions: Tensor | None,
    query_valid_rows: Tensor | None,
    use_relu: bool,
    pg_collection: Any,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """A whole layer that does not share its selection: the output [S, B, H·V] and the indexer's loss."""
    if up_v_weight is None:
        raise ValueError(
            "foveal needs DSAttention in the absorbed form, as AbsorbedMLASelfAttention calls it"
        )
    if varlen_starts is None or varlen_ends is None or key_positions is not None:
        raise ValueError(
            "foveal cannot apply an explicit attention mask; pass attn_mask_type=AttnMaskType.causal"
        )
    indexer = IndexerOperands(q_indexer, k_indexer, indexer_weights.float(), use_relu)
    ranges = Keys(None, varlen_starts.int(), varlen_ends.int())
    selection = _select(indexer, indexer_topk, ranges)
    latent, lse = _attend(
        query, key, selection, softmax_scale, config.kv_lora_rank, config.deterministic_mode
    )
    output = torch.einsum("sbhc,hvc->sbhv", latent, up_v_weight).flatten(2).contiguous()
    if not loss_coeff:
        return output, lse.new_zeros(())
    loss = Loss(config, softmax_scale, pg_collection.tp, config.kv_lora_rank)
    if sparse_loss:
        losses = loss.on_selection(indexer, query, key, lse, selection)
    else:
        losses = loss.on_ranges(indexer, query, key, ranges)
    return output, loss_coeff * _reduce(losses, query_valid_rows, calculate_per_token_loss)


def run_fused_qk_topk(
    *,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    index_topk: int,
    starts: Tensor,
    ends: Tensor,
    use_relu: bool,
    **_: Any,
) -> tuple[Tensor, None]:
    """A selection that later layers share. Its unused slots are -1, so it needs no lengths."""
    indexer = IndexerOperands(q, k, weights.float(), use_relu)
    return _select(indexer, index_topk, Keys(None, starts, ends)), None


def run_fused_qk_topk_with_loss(
    *,
    config: Any,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    index_topk: int,
    starts: Tensor,
    ends: Tensor,
    query: Tensor,
    key: Tensor,
    softmax_scale: float,
    loss_coeff: float,
    pg_collection: Any,
    query_valid_rows: Tensor | None,
    calculate_per_token_loss: bool,
    use_relu: bool,
    **_: Any,
) -> tuple[Tensor, None, Tensor]:
    """The same with the sparse loss. Megatron has not attended yet, so the LSE costs a forward of its own."""
    indexer = IndexerOperands(q, k, weights.float(), use_relu)
    selection = _select(indexer, index_topk, Keys(None, starts, ends))
    lse = _attend(query, key, selection, softmax_scale, config.kv_lora_rank)[1]
    loss = Loss(config, softmax_scale, pg_collection.tp, config.kv_lora_rank)
    losses = loss.on_selection(indexer, query, key, lse, selection)
    return selection, None, loss_coeff * _reduce(losses, query_valid_rows, calculate_per_token_loss)


def run_fused_absorbed_sparse_attention(
    query: Tensor,
    key: Tensor,
    topk_indices: Tensor,
    softmax_scale: float,
    v_channels: int,
    topk_length: Tensor | None = None,
) -> Tensor:
    """Attention on a shared selection: [S, B, H, C]."""
    if topk_length is not None:
        slots = torch.arange(topk_indices.shape[2], device=topk_indices.device)
        topk_indices = topk_indices.where(slots < topk_length[..., None], -1)
    return _attend(query, key, topk_indices, softmax_scale, v_channels)[0]


def _select(indexer: IndexerOperands, topk: int, ranges: Keys) -> Tensor:
    select, choose = partial(best_keys, indexer, topk, ranges, take_recipe()), take_chooser()
    length, batch = indexer.index_q.shape[:2]
    return select() if choose is None else choose(select, Queries((batch, length), ranges))


def best_keys(indexer: IndexerOperands, topk: int, ranges: Keys, recipe: str | None = None) -> Tensor:
    topk = min(topk, max(len(indexer.index_k), 1))
    best = partial(indexer_topk, topk=topk, relu=indexer.relu, quantize=recipe, prequantized=True)
    selections = [
        best(q, k, weights, starts=ranges.starts, ends=ranges.ends)
        for q, k, weights in by_entry(*indexer[:3])
    ]
    return torch.stack(selections)


def _attend(
    query: Tensor, key: Tensor, selection: Tensor, scale: float, v_dim: int, deterministic: bool = False
) -> tuple[Tensor, Tensor]:
    """The output [S, B, H, C], and the LSE [S·B, H]."""
    if key.shape[2] != 1:
        raise ValueError(f"key has {key.shape[2]} heads; foveal needs the absorbed form, which has one")
    out, lse = mla_attention(
        query.flatten(0, 1),
        key.flatten(0, 2),
        rows_of(selection),
        softmax_scale=scale,
        v_dim=v_dim,
        deterministic=deterministic,
        return_lse=True,
    )
    return out.unflatten(0, query.shape[:2]), lse


def _reduce(losses: Tensor, valid: Tensor | None, per_token: bool) -> Tensor:
    """`losses` is [S, B], and `valid` [B, S]."""
    if valid is None:
        return losses.sum() / (1 if per_token else max(losses.numel(), 1))
    total = losses.where(valid.T, 0).sum()
    return total if per_token else total / valid.sum().clamp(min=1)
