"""DeepSeek-V4's attention over the model's own modules."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foveal.integrations.hf.borrowed import ModelBatch, borrow, in_own_dtype, with_options
from foveal.integrations.hf.patched import Call, PatchedAttention
from foveal.integrations.hf.weights import grouped_weight, plain_norm
from foveal.layers import (
    Batch,
    CompressorWeights,
    CSAConfig,
    CSAWeights,
    IndexerWeights,
    compressor_steps,
    csa_attention,
    csa_steps,
    indexer_steps,
    norm_eps,
    rope,
)
from foveal.mla import mla_attention

if TYPE_CHECKING:
    from foveal.integrations.hf.csa_cache import History


class PatchedCSA(PatchedAttention):
    def __init__(self, module: Any, path: str) -> None:
        super().__init__(module, path)
        # Rotations come from the model, and dropout is checked at each call.
        options = module.config.to_dict() | {"attention_dropout": 0.0}
        self.config = CSAConfig.from_hf(
            options, module.layer_idx, rope_parameters=CSAConfig().rope_parameters
        )
        self._weights(None)  # which checks the modules

    @property
    def has_indexer(self) -> bool:
        return self.config.has_indexer

    @property
    def window(self) -> int:
        return self.config.sliding_window

    def attend(self, call: Call) -> tuple[Tensor, Tensor, Tensor | None]:
        from foveal.integrations.hf.csa_cache import History

        turns = call.position_embeddings[self.module.rope_layer_type]
        if turns[0].shape[-1] == self.config.qk_rope_head_dim:  # Since 5.26 each comes twice.
            turns = [each[..., ::2] for each in turns]
        module, config = self.module, with_options(self.config, deterministic=call.deterministic)
        config.rms_norm_eps = norm_eps(module.q_b_norm, config.rms_norm_eps)  # The other norms are borrowed.
        if config.has_indexer:
            config.index_topk = module.compressor.indexer.index_topk
        batch = ModelBatch(call, config.qk_rope_head_dim, turns)
        history = History.of(call, batch, config, module.layer_idx)
        cached: dict[str, Any] = {}
        if history is not None:
            cached["attend"] = partial(_attend_to_cache if call.continues else _attend_and_cache, history)
            cached["visible"] = history.visible_entries() if call.continues and config.has_indexer else None
        out, loss, _ = csa_steps(
            self._weights(history),
            batch,
            config,
            indexer_mode=call.indexer_mode,
            loss_weights=call.loss_weights,
            **cached,
        )
        if history is not None:
            history.commit()
        return out.flatten(0, -2), loss, None

    def _weights(self, history: "History | None") -> CSAWeights:
        module, path, config = self.module, self.path, self.config
        q_down, q_norm, q_up = borrow(module, path, "q_a_proj", "q_a_norm", "q_b_proj")
        kv_proj, kv_norm, proj = borrow(module, path, "kv_proj", "kv_norm", "o_b_proj")
        group_proj = grouped_weight(module.o_a_proj, f"{path}.o_a_proj")
        compressor = indexer = None
        if config.compress_ratio:
            compressor = self._compressor(module.compressor, f"{path}.compressor", history)
        if config.has_indexer:
            indexer = partial(indexer_steps, self._indexer_weights(history))
        inputs = q_down, q_norm, q_up, kv_proj, kv_norm
        return CSAWeights(*inputs, module.sinks, group_proj, proj, compressor, indexer, module.scaling)

    def _indexer_weights(self, history: "History | None") -> IndexerWeights:
        module, path = self.module.compressor.indexer, f"{self.path}.compressor.indexer"
        return IndexerWeights(
            self.config.index_n_heads,
            self.config.index_head_dim,
            borrow(module, path, "q_b_proj")[0],
            in_own_dtype(module.scorer.weights_proj, f"{path}.scorer.weights_proj"),
            compressor=self._compressor(module, path, history),
        )

    def _compressor(self, module: Any, path: str, history: "History | None") -> Callable[..., Tensor]:
        values, gates = (
            in_own_dtype(getattr(module, name), f"{path}.{name}") for name in ("kv_proj", "gate_proj")
        )
        weights = CompressorWeights(
            lambda x: values(x).to(x.dtype),
            lambda x: gates(x).to(x.dtype),
            module.position_bias,
            plain_norm(module.kv_norm, f"{path}.kv_norm", "RMSNorm"),
            self.config.rms_norm_eps,
        )
        return partial(
            compressor_steps, weights, cache=None if history is None else partial(history.entries, path)
        )


def _attend_and_cache(
    history: "History",
    weights: CSAWeights,
    batch: Batch,
    config: CSAConfig,
    q: Tensor,
    kv: Tensor,
    *rest: Any,
) -> tuple[Tensor, Tensor]:
    """`csa_attention` in the call that begins a cache."""
    return csa_attention(weights, batch, config, q, history.window(kv), *rest)


def _attend_to_cache(
    history: "History",
    weights: CSAWeights,
    batch: Batch,
    config: CSAConfig,
    q: Tensor,
    kv: Tensor,
    entries: Tensor | None,
    selection: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`csa_attention` in a later call. A query's keys are in the cache, where that does not look."""
    kv = history.window(kv)
    lists = history.window_lists()
    if entries is not None:
        slots = history.entry_lists() if selection is None else selection
        lists = torch.cat([lists, (slots + len(kv)).where(slots >= 0, -1)], 1)
        kv = torch.cat([kv, entries])
    heads, lse = mla_attention(
        q,
        kv,
        lists,
        softmax_scale=weights.softmax_scale,
        v_dim=config.head_dim,
        learnable_sink=weights.sink,
        deterministic=config.deterministic,
        return_lse=True,
    )
    heads = rope(heads, batch.rotation, start=config.head_dim - config.qk_rope_head_dim, inverse=True)
    by_group = weights.group_proj.unflatten(0, (config.o_groups, -1))
    grouped = heads.view(len(q), config.o_groups, by_group.shape[2])
    return torch.einsum("tgc,goc->tgo", grouped, by_group), lse.detach()
