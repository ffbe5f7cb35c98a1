"""The indexer of `dsa_indexer_kpool`, which selects pools of consecutive keys. It has no loss."""

from typing import Any

import torch
from torch import Tensor, nn

from foveal.indexer import indexer_topk
from foveal.key_selection import causal_ranges
from foveal.layers import Batch, IndexerOperands, MLAConfig, check_recipe, quantize_index
from foveal.layers.mla.module import Indexer
from foveal.parallel.ranks import Ranks


class PooledIndexer(Indexer):
    """Pool i of a sequence that starts at token s has the slot s // size + i, as a compressor's block has."""

    def __init__(self, own: MLAConfig, config: Any, recipe: str | None, tp: Ranks) -> None:
        super().__init__(own, tp=tp, device="meta", dtype=config.params_dtype)
        self.size, self.takes_tail = config.dsa_indexer_kpool, config.dsa_indexer_kpool_always_select_tail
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
        size, (queries, keys, weights, relu) = self.size, operands
        keys = self._pooled(keys, batch)
        if self.recipe is not None:
            queries, keys = quantize_index(queries, self.recipe), quantize_index(keys, self.recipe)
        first, complete = batch.starts // size, (batch.ends - batch.starts) // size
        slots = indexer_topk(
            queries, keys, weights, topk // size, starts=first, ends=first + complete, relu=relu
        )

        places = torch.arange(size, dtype=torch.int32, device=slots.device)
        tokens = (slots * size + (batch.starts % size)[:, None])[..., None] + places
        tokens = tokens.where(slots[..., None] >= 0, -1).flatten(1)
        if not self.takes_tail:
            return tokens
        tail = (batch.starts + complete * size)[:, None] + places[:-1]
        return torch.cat([tokens, tail.where(tail < batch.ends[:, None], -1)], 1)

    def _pooled(self, keys: Tensor, batch: Batch) -> Tensor:
        """A slot without a pool gets the mean of some keys, and no query sees it."""
        size, count = self.size, len(keys)
        gates = nn.functional.linear(batch.hidden, self.index_kpool_compress_gate)
        gates = batch.all_index_keys(batch.layout.join(gates))
        starts, _ = causal_ranges(batch.sequences.cu_seqlens_q, count)
        inside = torch.arange(1, count // size + 1, device=keys.device) * size - 1
        firsts = inside - (inside - starts[inside]) % size
        members = (firsts[:, None] + torch.arange(size, device=keys.device)).clamp_max(count - 1)
        shares = (gates[members].float() + self.index_kpool_compress_ape).softmax(1)
        return (shares * keys[members]).sum(1).bfloat16().to(keys.dtype)  # Megatron always rounds them so.
