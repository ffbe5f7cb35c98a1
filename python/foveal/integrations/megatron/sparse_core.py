"""The core attention of DSA over grouped queries, around Megatron's own projections and indexer."""

from typing import Any

import torch
from torch import Tensor

from foveal.integrations.megatron import calls
from foveal.integrations.megatron import model_internals as megatron
from foveal.integrations.megatron.hooks import best_keys
from foveal.integrations.megatron.layout import rows_of
from foveal.integrations.megatron.loss import Loss
from foveal.key_selection import causal_ranges
from foveal.layers import IndexerOperands, Keys
from foveal.parallel.context_plan import ContextPlan
from foveal.sparse import sparse_attention


class SparseCoreAttention(megatron.DSGQACoreAttention):
    """It keeps Megatron's indexer and inference. In training, it replaces every `dsa_kernel_backend`."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        hidden_states: Tensor,
        use_indexer_rope: bool = False,
        indexer_input_norm: Any = None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """Takes [S, B, heads, width] and returns [S, B, H·Dv]. Packed tokens have no axis B."""
        config, packing, groups = self.config, packed_seq_params, self.indexer.pg_collection
        for refused, name in (
            (attention_bias is not None, "attention_bias"),
            (attn_mask_type is None or attn_mask_type.name != "causal", "attn_mask_type other than causal"),
            (key.shape[-2] != 1, "num_query_groups > 1"),
            (len(key) != len(query), "cached keys"),
        ):
            if refused:
                raise ValueError(f"as in Megatron, DSA over grouped queries takes no {name}")
        plan = calls.plan_of(config, groups, packing, query, len(query))
        calls.refuse_unless_causal(attention_mask, packing, plan)
        calls.refuse_unless_packed_alike(packing)
        is_dense = config.dsa_fwd_use_dense_attn
        learns = bool(config.dsa_indexer_loss_coeff) and self.training and torch.is_grad_enabled()
        if is_dense:
            out = self.dense_core_attention(query, key, value, None, attn_mask_type, None, packing)
            if not learns:
                return out

        q, k, v = (x if packing is None else x[:, None] for x in (query, key, value))
        length = len(q) if plan is None else plan.length
        starts, ends, is_real = _sequences(packing, length, q.device)
        real_tokens = is_real.sum().clamp_min(1) * max(q.shape[1], 1)
        if plan is not None:
            starts, ends, is_real = (plan.shard(x, 0) for x in (starts, ends, is_real))
            k, v = plan.gather(k, 0), v if is_dense else plan.gather(v, 0)
        with torch.set_grad_enabled(learns):
            hidden = megatron.normalized_indexer_input(hidden_states, indexer_input_norm)
            positions = (ends - starts - 1).clamp_min(0) if use_indexer_rope else None
            indexer = self._index(hidden, positions, length, plan)

        ranges = Keys(starts=starts, ends=ends)
        if not is_dense:
            selection = best_keys(indexer, self.indexer.index_topk, ranges)
            out, lse = self._attend(q, k, v, selection, ends)
            out = out.view(*query.shape[:-2], out.shape[1:].numel())
        if not learns:
            return out
        loss = Loss(config, self.softmax_scale, groups.tp, k.shape[3])
        if config.dsa_indexer_use_sparse_loss and not is_dense:
            losses = loss.on_selection(indexer, q, k, lse, selection)
        else:
            losses = loss.on_ranges(indexer, q, k, ranges)
        # As in Megatron it is always a mean. The ranks' parts of it add up.
        coefficient, cp_group = config.dsa_indexer_loss_coeff, None if plan is None else plan.ranks.group
        mean = losses.where(is_real[:, None], 0).sum() * coefficient / real_tokens
        return calls.attach_indexer_loss(
            out, mean, coefficient, config, self.layer_number, reduce_group=cp_group
        )

    def _index(
        self, hidden: Tensor, positions: Tensor | None, length: int, plan: ContextPlan | None
    ) -> IndexerOperands:
        """The indexer's own RoPE knows neither packed sequences nor sequence parallelism."""
        indexer = self.indexer
        index_q, index_k = indexer.forward_qk(hidden, use_rope=False)
        if positions is not None and indexer.rotary_pos_emb is not None:
            angles = indexer.rotary_pos_emb(length, packed_seq=True)
            angles, amplitude = angles if isinstance(angles, tuple) else (angles, 1.0)
            plain, turned = torch.cat([index_q, index_k], 2).tensor_split([-indexer.index_rotary_dim], 3)
            turned = megatron.apply_rotary_pos_emb(
                turned, angles[positions], self.config, mscale=amplitude, cp_group=indexer.pg_collection.cp
            )
            index_q, index_k = torch.cat([plain, turned], 3).chunk(2, 2)
        index_k = index_k[:, :, 0] if plan is None else plan.gather(index_k[:, :, 0], 0)
        weights = index_q.new_full(index_q.shape[:3], indexer.softmax_scale, dtype=torch.float32)
        return IndexerOperands(index_q, index_k, weights, False)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, selection: Tensor, ends: Tensor) -> Any:
        """The rows of all batch entries lie interleaved, and the selection alone keeps them apart."""
        ends = (ends[:, None] * q.shape[1]).expand(q.shape[:2]).flatten()
        return sparse_attention(
            q.flatten(0, 1),
            k.flatten(0, 1),
            v.flatten(0, 1),
            rows_of(selection),
            starts=torch.zeros_like(ends),
            ends=ends,
            softmax_scale=self.softmax_scale,
            deterministic=self.config.deterministic_mode,
            return_lse=True,
        )


def _sequences(packing: Any, length: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For each token of a whole row, the range of its keys and whether it is no padding."""
    offsets, _ = calls.offsets_of(packing)
    if offsets is None:
        offsets = torch.arange(2, dtype=torch.int32, device=device) * length
    starts, ends = causal_ranges(offsets, length)
    return starts, ends, calls.is_real(packing, starts, ends)
