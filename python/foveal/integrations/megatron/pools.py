"""The indexer of `dsa_indexer_kpool`, which selects pools of consecutive keys. It has no loss."""

from typing import Any

import torch
from torch import Tensor, nn

from foveal.blocks import Blocks, key_blocks
from foveal.indexer import indexer_topk
from foveal.layers import Batch, IndexerOperands, MLAConfig, check_recipe, expand_blocks, quantized
from foveal.layers.mla.module import Indexer
from foveal.parallel.ranks import Ranks


class PooledIndexer(Indexer):
    """A pool's key is a mean of its tokens' keys, under a softmax of gates for each channel."""

    def __init__(self, own: MLAConfig, config: Any, recipe: str | None, tp: Ranks) -> None:
        super().__init__(own, tp=tp, device="meta", dtype=config.params_dtype)
        self.size = config.dsa_indexer_kpool
        self.blocks = Blocks(self.size, pooled=True, tail=bool(config.dsa_indexer_kpool_always_select_tail))
        self.recipe = recipe or ("fp8" if config.dsa_indexer_kpool_use_quantization else None)
        check_recipe("index_quantize", self.recipe, "dsa_indexer_head_dim", self.width)
        if config.dsa_indexer_loss_coeff:
            raise ValueError(
                "with dsa_indexer_kpool > 1 the indexer has no loss; set dsa_indexer_loss_coeff=0"
            )
        bias = torch.empty(self.size, self.width, device="meta", dtype=torch.float32)
        gate = torch.empty(self.width, own.hidden_size, device="meta", dtype=config.params_dtype)
        self.index_kpool_compress_ape, self.index_kpool_compress_gate = nn.Parameter(bias), nn.Parameter(gate)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.index_kpool_compress_ape)
        nn.init.normal_(self.index_kpool_compress_gate, std=0.01)

    @torch.no_grad()
    def select(self, operands: IndexerOperands, batch: Batch, topk: int) -> Tensor:
        """The tokens of each query's best pools, and then those of its unfinished one."""
        queries, keys, weights, relu = operands
        scores = quantized(IndexerOperands(queries, self._pooled(keys, batch), weights, relu), self.recipe)
        pools = indexer_topk(
            *scores[:3],
            topk // self.size,
            starts=batch.starts,
            ends=batch.ends,
            relu=relu,
            quantize=self.recipe,
            prequantized=True,
            blocks=self.blocks,
        )
        return expand_blocks(pools, self.size, batch.starts[:, None], batch.ends[:, None])

    def _pooled(self, keys: Tensor, batch: Batch) -> Tensor:
        gates = nn.functional.linear(batch.hidden, self.index_kpool_compress_gate)
        gates = batch.all_index_keys(batch.layout.join(gates))
        gates, members = (key_blocks(x, self.size, batch.sequences.cu_seqlens_q) for x in (gates, keys))
        shares = (gates.float() + self.index_kpool_compress_ape).softmax(1)
        return (shares * members).sum(1).bfloat16().to(keys.dtype)  # Megatron always rounds them so.
