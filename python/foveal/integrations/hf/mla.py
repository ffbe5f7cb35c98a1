"""Latent attention over the modules of DeepSeek-V3, DeepSeek-V3.2 or GLM-5."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal.integrations.hf.borrowed import ContinuedBatch, borrow, in_own_dtype, with_options
from foveal.integrations.hf.patched import Call, PatchedAttention
from foveal.integrations.hf.refusals import refuse
from foveal.integrations.hf.weights import check_linear, linear_weight, plain_norm
from foveal.layers import IndexerWeights, MLAConfig, MLAWeights, indexer_steps, mla_steps

# Biases are the projections' business, rotations come from the model, and dropout is checked at each call.
_NOT_OURS = {"attention_bias": False, "rope_parameters": None, "rope_scaling": None, "attention_dropout": 0.0}


class PatchedMLA(PatchedAttention):
    def __init__(self, module: Any, path: str) -> None:
        super().__init__(module, path)
        self.config = MLAConfig.from_hf(module.config.to_dict() | _NOT_OURS, module.layer_idx)
        check_linear(module.kv_b_proj, f"{path}.kv_b_proj")
        self._weights(kv_up=())  # which checks the other modules

    @property
    def has_indexer(self) -> bool:
        return self.config.has_indexer

    def attend(self, call: Call) -> tuple[Tensor, Tensor, Tensor | None]:
        module, config = self.module, with_options(self.config, deterministic=call.deterministic)
        if self.has_indexer:
            config.index_topk = module.indexer.index_topk
        if call.continues:  # Expanding the whole cache would cost more than attending to it.
            config.absorb, config.expanded_tokens = True, 0
        kv_up = linear_weight(module.kv_b_proj, f"{self.path}.kv_b_proj")
        kv_up = kv_up.unflatten(0, (config.num_attention_heads, -1))
        out, loss, selection = mla_steps(
            self._weights(kv_up.split([config.qk_nope_head_dim, config.v_head_dim], 1)),
            _CachedBatch(call, config, module.layer_idx),
            config,
            indexer_mode=call.indexer_mode,
            selection=None if self.has_indexer else call.selection,
            may_repeat=False,
            loss_weights=call.loss_weights,
        )
        return out.flatten(0, -2), loss, selection

    def _weights(self, kv_up: Sequence[Tensor]) -> MLAWeights:
        module, path = self.module, self.path
        q_names = ("q_a_proj", "q_a_layernorm", "q_proj" if self.config.q_lora_rank is None else "q_b_proj")
        q_down, q_norm, q_up = borrow(module, path, *q_names)
        kv_down, kv_norm, _ = borrow(module, path, "kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj")
        (proj,) = borrow(module, path, "o_proj")
        indexer = partial(indexer_steps, self._indexer_weights()) if self.has_indexer else None
        return MLAWeights(q_down, q_norm, q_up, kv_down, kv_norm, kv_up, proj, indexer, module.scaling)

    def _indexer_weights(self) -> IndexerWeights:
        module, path, config = self.module.indexer, f"{self.path}.indexer", self.config
        wq_b, wk = borrow(module, path, "wq_b", "wk")
        return IndexerWeights(
            config.index_n_heads,
            config.index_head_dim,
            wq_b,
            in_own_dtype(module.weights_proj, f"{path}.weights_proj"),
            wk,
            plain_norm(module.k_norm, f"{path}.k_norm", "LayerNorm"),
            interleaved=config.indexer_rope_interleave,
            relu=config.indexer_relu,
        )


class SharingPatchedMLA(PatchedMLA):
    """Each layer hands its selection to the next: int32 [T,K], among the real tokens of all rows."""

    shares = True

    def results(self, out: Tensor, selection: Tensor | None) -> tuple:
        return out, None, selection


class _CachedBatch(ContinuedBatch):
    """Its keys go through the model's cache."""

    def __init__(self, call: Call, config: MLAConfig, layer_idx: int) -> None:
        super().__init__(call, config.qk_rope_head_dim, call.position_embeddings)
        self._layer_idx = layer_idx

    def all_latent_rows(self, kv: Tensor) -> Tensor:
        """They are the cache's keys, of one head. Its values have no channels."""
        call = self._call
        if call.cache is None:
            return kv
        if call.continues and call.cache.layers[self._layer_idx].values.shape[-1]:
            refuse("a cache that was not filled by a patched model, such as that of prefix tuning")
        rows = call.queries.scatter(kv, self.padded_shape)[:, None]
        cached, _ = call.cache.update(rows, rows[..., :0], self._layer_idx)
        return call.keys.gather(cached[:, 0]) if call.continues else kv

    def all_index_keys(self, keys: Tensor) -> Tensor:
        call = self._call
        if call.cache is None:
            return keys
        rows = call.queries.scatter(keys, self.padded_shape)
        if hasattr(call.cache, "update_compressed_states"):  # since 5.26
            # It puts keys where the counts of real tokens say. These count the padding too.
            length = self.padded_shape[1]
            counts = torch.arange(call.cached + length + 1, device=keys.device).expand(len(rows), -1)
            cached = call.cache.update_compressed_states(rows, self._layer_idx, counts, length)
        else:
            cached = call.cache.update_indexer(rows, self._layer_idx)
        return call.keys.gather(cached) if call.continues else keys
