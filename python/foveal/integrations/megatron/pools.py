"""The indexer of `dsa_indexer_kpool`, which selects pools of consecutive keys, and its loss.

The loss is that of `Blocks(size, pooled=True, target="sum")`. Its target is summed over the ranks' heads.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from foveal.blocks import Blocks, key_blocks
from foveal.indexer import indexer_topk
from foveal.layers import (
    Batch,
    IndexerOperands,
    Keys,
    MLAConfig,
    Scores,
    expand_blocks,
    latent_indexer_target,
    target_loss,
)
from foveal.layers.mla.module import Indexer
from foveal.layers.tensor_parallel import Target, indexer_losses
from foveal.parallel.ranks import Ranks


class PooledIndexer(Indexer):
    """A pool's key is a mean of its tokens' keys, under a softmax of gates for each channel.

    Its operands have the rows of `key_blocks`, so it is also the layer's `Selector`.
    """

    def __init__(self, own: MLAConfig, config: Any, tp: Ranks) -> None:
        super().__init__(own, tp=tp, device="meta", dtype=config.params_dtype)
        self.size = config.dsa_indexer_kpool
        self.blocks = Blocks(self.size, pooled=True, tail=bool(config.dsa_indexer_kpool_always_select_tail))
        bias = torch.empty(self.size, self.width, device="meta", dtype=torch.float32)
        gate = torch.empty(self.width, own.hidden_size, device="meta", dtype=config.params_dtype)
        self.index_kpool_compress_ape, self.index_kpool_compress_gate = nn.Parameter(bias), nn.Parameter(gate)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.index_kpool_compress_ape)
        nn.init.normal_(self.index_kpool_compress_gate, std=0.01)

    def forward(self, batch: Batch, query_latent: Tensor) -> IndexerOperands:
        queries, keys, weights, relu = super().forward(batch, query_latent)
        gates = nn.functional.linear(batch.hidden.detach(), self.index_kpool_compress_gate)
        gates = batch.all_index_keys(batch.layout.join(gates))
        shares = (self._by_pool(gates, batch).float() + self.index_kpool_compress_ape).softmax(1)
        pooled = (shares * self._by_pool(keys, batch)).sum(1)
        pooled = pooled + (pooled.bfloat16() - pooled).detach()  # Megatron always rounds them so.
        return IndexerOperands(queries, self.tp.keep_equal(pooled.to(keys.dtype)), weights, relu)

    @torch.no_grad()
    def select(self, operands: IndexerOperands, batch: Batch, config: MLAConfig) -> Tensor:
        """The tokens of each query's best pools, and then those of its unfinished one."""
        assert config.index_topk is not None
        per_query = operands.index_q, operands.weights, batch.starts, batch.ends
        queries, weights, starts, ends = (self.tp.stripe(x, 0) for x in per_query)
        pools = indexer_topk(
            queries,
            operands.index_k,
            weights,
            config.index_topk // self.size,
            starts=starts,
            ends=ends,
            relu=operands.relu,
            quantize=config.index_quantize,
            prequantized=True,
            blocks=self.blocks,
        )
        pools = self.tp.join_stripes(pools[None], len(batch.ends))[0]
        return expand_blocks(pools, self.size, batch.starts[:, None], batch.ends[:, None])

    def sparse_losses(
        self, operands: IndexerOperands, batch: Batch, config: MLAConfig, selection: Tensor, target: Tensor
    ) -> Tensor:
        """Over the pools that a query has whole. A replayed selection may also have parts of others."""
        size, starts = self.size, batch.starts[:, None]
        if (missing := size - selection.shape[1]) > 0:
            selection, target = (nn.functional.pad(x, (0, missing), value=-1) for x in (selection, target))
        # The keys ascend. So a whole pool lies in `size` adjacent slots, one of which is a probe.
        probes = torch.arange(size - 1, selection.shape[1], size, device=selection.device)
        pools, places = (probed := selection[:, probes] - starts) // size, probed % size
        slots = (probes - places).clamp_max(selection.shape[1] - size)[..., None].expand(-1, -1, size)
        keys, mass = (x.unfold(1, size, 1).gather(1, slots) for x in (selection, target))
        members = (starts + pools * size)[..., None] + torch.arange(
            size, dtype=keys.dtype, device=keys.device
        )
        is_whole = (keys == members).all(2) & (pools >= 0)
        rows = Keys((starts // size + pools).where(is_whole, -1))
        mass = self.tp.sum(mass.sum(2).where(is_whole, 0))
        return target_loss(operands, mass, rows, deterministic=config.deterministic)

    def dense_losses(
        self, operands: IndexerOperands, batch: Batch, config: MLAConfig, scores: Scores, lse: Tensor
    ) -> Tensor:
        """Over all pools that are complete at a query."""
        firsts = batch.starts // self.size
        rows = Keys(starts=firsts, ends=firsts + (batch.ends - batch.starts) // self.size)
        kv, per_query = self._by_pool(scores.kv.detach(), batch), (scores.q, scores.rotation, lse)
        target = Target(partial(_dense_target, scores[4:]), kv, (scores.k_up,), per_query, self.size)
        return indexer_losses(self.tp, batch, operands, target, rows, config.deterministic)

    def _by_pool(self, x: Tensor, batch: Batch) -> Tensor:
        return key_blocks(x, self.size, batch.sequences.cu_seqlens_q)


def _dense_target(options: tuple, rows: Keys, kv: Tensor, k_up: Tensor, *per_query: Tensor) -> Tensor:
    """Each pool's probability, given `kv` by pool. No table of tokens is larger than the result."""
    assert rows.starts is not None and rows.ends is not None
    (pools, size, _), tables = kv.shape, []
    parts = (x.chunk(size) for x in (rows.starts * size, rows.ends * size, *per_query))
    for starts, ends, q, rotation, lse in zip(*parts, strict=True):
        scores = Scores(q, kv.flatten(0, 1), k_up, rotation, *options)
        table = latent_indexer_target(scores, lse, Keys(starts=starts, ends=ends))
        tables.append(table.unflatten(1, (pools, size)).sum(2))
    return torch.cat(tables)
