"""The indexer's loss on Megatron's tensors, whose heads may be spread over ranks."""

from typing import Any

import torch
from torch import Tensor, distributed

from foveal.indexer import indexer_loss
from foveal.integrations.megatron.layout import by_entry, rows_of
from foveal.layers import IndexerOperands, Keys, indexer_target, target_loss
from foveal.mla import mla_attention


class Loss:
    """The indexer's loss for each token, [S, B]."""

    def __init__(self, config: Any, softmax_scale: float, head_group: Any, v_dim: int) -> None:
        self.v_dim, self.deterministic = v_dim, config.deterministic_mode
        self.scale, self.head_group = softmax_scale, head_group

    def on_selection(
        self, indexer: IndexerOperands, query: Tensor, key: Tensor, lse: Tensor, selection: Tensor
    ) -> Tensor:
        index_q, index_k, weights = (operand.flatten(0, 1) for operand in indexer[:3])
        rows = IndexerOperands(index_q, index_k, weights, indexer.relu)
        losses = self._of_rows(rows, query.flatten(0, 1), key.flatten(0, 2), lse, Keys(rows_of(selection)))
        return losses.view(query.shape[:2])

    def on_ranges(self, indexer: IndexerOperands, query: Tensor, key: Tensor, ranges: Keys) -> Tensor:
        """The target is that of dense attention, which runs for its LSE alone."""
        losses = []
        for index_q, index_k, weights, q, kv in by_entry(*indexer[:3], query.detach(), key.detach()[:, :, 0]):
            _, lse = mla_attention(
                q,
                kv,
                softmax_scale=self.scale,
                v_dim=self.v_dim,
                starts=ranges.starts,
                ends=ranges.ends,
                return_lse=True,
            )
            losses.append(
                self._of_rows(IndexerOperands(index_q, index_k, weights, indexer.relu), q, kv, lse, ranges)
            )
        return torch.stack(losses, 1)

    def _of_rows(self, indexer: IndexerOperands, q: Tensor, kv: Tensor, lse: Tensor, keys: Keys) -> Tensor:
        if self.head_group.size() == 1:
            return indexer_loss(
                *indexer[:3],
                q,
                kv,
                lse,
                keys.indices,
                softmax_scale=self.scale,
                starts=keys.starts,
                ends=keys.ends,
                relu=indexer.relu,
                deterministic=self.deterministic,
            )
        target = indexer_target(q, kv, lse, keys, softmax_scale=self.scale)
        distributed.all_reduce(target, group=self.head_group)
        return target_loss(indexer, target, keys, deterministic=self.deterministic)
