"""foveal's two layers, with the constructors and the loss conventions of Megatron's."""

from typing import Any

import torch
from torch import Tensor

from foveal.integrations.megatron import calls, configs
from foveal.integrations.megatron import model_internals as megatron
from foveal.integrations.megatron.checkpoints import Original
from foveal.integrations.megatron.pools import PooledIndexer
from foveal.integrations.megatron.self_attention import SelfAttention, names_in_core
from foveal.integrations.megatron.sharing import as_in_the_forward
from foveal.layers import AbsorbedMLA, Batch, CompressedSparseAttention, csa_steps, mla_steps


class LatentSelfAttention(SelfAttention, AbsorbedMLA):  # type: ignore[misc]
    """Stands for `MLASelfAttention`, or with `sparse` for `AbsorbedMLASelfAttention` with `DSAttention`."""

    NAMINGS, ALIASES = names_in_core(AbsorbedMLA)
    _THEIRS = megatron.AbsorbedMLASelfAttention

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any = None,
        *,
        sparse: bool,
        original: Original,
        split_kv_up_proj: bool = False,
        index_quantize: str | None = None,
        kpool_loss_coeff: float = 0.0,
        is_mtp_layer: bool = False,
        pg_collection: Any = None,
        **_: Any,
    ) -> None:
        groups = megatron.groups_or_default(pg_collection)
        self._source = megatron.selecting_layer(config, layer_number) if sparse else layer_number
        # MTP's layers count from 1 again. They must not replace a selection that a recomputation will read.
        self._shared_as = self._source + config.num_layers * is_mtp_layer
        selects, pools = sparse and self._source == layer_number, sparse and config.dsa_indexer_kpool > 1
        if pools and config.dsa_indexer_loss_coeff:
            raise ValueError(
                "Megatron allows no dsa_indexer_loss_coeff with dsa_indexer_kpool > 1; set it to 0, and pass "
                "kpool_loss_coeff to convert_spec or attention_spec"
            )
        if sparse and kpool_loss_coeff and not pools:
            raise ValueError(
                "kpool_loss_coeff needs dsa_indexer_kpool > 1; set dsa_indexer_loss_coeff instead"
            )
        if pools and config.dsa_indexer_kpool_use_quantization:
            index_quantize = index_quantize or "fp8"
        own = configs.mla_config(
            config,
            sparse,
            indexer_type="shared" if sparse and not selects else "full",
            split_kv_up_proj=split_kv_up_proj,
            index_quantize=index_quantize if selects else None,
        )
        AbsorbedMLA.__init__(self, own, tp_group=groups.tp, device="meta", dtype=config.params_dtype)
        self.softmax_scale = configs.mla_softmax_scale(config, original.reads_softmax_scale)
        self.kpool_loss_coeff = kpool_loss_coeff
        if selects and pools:
            self.indexer = PooledIndexer(own, config, self.tp)
        self._settle(config, layer_number, groups, attn_mask_type, original)
        if selects and not self.loss_coeff:
            self.core_attention.requires_grad_(False)

    @property
    def loss_coeff(self) -> float:
        return self.kpool_loss_coeff or super().loss_coeff

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if isinstance(self.indexer, PooledIndexer):
            self.indexer.reset_parameters()

    def _steps(self, batch: Batch, mask: Tensor | None, packing: Any) -> tuple[Tensor, Tensor]:
        config, weights = self.transformer_config, self._weights(batch)
        shares = self.config.index_topk is not None and (config.dsa_indexer_topk_freq or 1) > 1
        selections = megatron.shared_selections(config, packing, mask) if shares else {}
        # A hybrid model's MTP may have no layer that selects, and then reads the decoder's selection.
        source = self._shared_as if self._shared_as in selections else self._source
        if self._source != self.layer_number and source not in selections:
            raise RuntimeError(
                f"layer {self.layer_number} shares the selection of layer {self._source}, which has not run; "
                "begin each pipeline stage with a layer that selects"
            )
        shared = None if self._source == self.layer_number else selections[source]
        if shared is not None and self._shared_as != self._source:
            shared = as_in_the_forward(shared, id(self), config, packing)
        learns = self.indexer is not None and self.loss_coeff and self.training and torch.is_grad_enabled()
        if isinstance(self.indexer, PooledIndexer):
            weights = weights._replace(selector=self.indexer)
        out, loss, selection = mla_steps(
            weights,
            batch,
            self.config,
            indexer_mode=self.indexer_mode if learns or self.indexer_mode == "warmup" else "frozen",
            selection=shared,
            may_repeat=False,
            select=shares,
            loss_weights=self._loss_weights(batch, packing) if learns else None,
            dense_loss=not config.dsa_indexer_use_sparse_loss,
            tp=self.tp,
        )
        if self._source == self.layer_number:
            selections[self._shared_as] = selection
        return out, loss if learns else loss.detach()

    def _loss_weights(self, batch: Batch, packing: Any) -> Tensor:
        """As in `DSAttention`, a mean is over this rank's own tokens."""
        config, counts = self.transformer_config, batch.ends > 0
        if (real := getattr(packing, "real_token_mask_q", None)) is not None:
            counts = counts & real.to(counts.device).bool().reshape(counts.shape)
        weights = counts.float() * self.loss_coeff
        return weights if config.calculate_per_token_loss else weights / counts.sum().clamp_min(1)

    def _logging_groups(self, cp_group: Any) -> dict[str, Any]:
        return {"reduce_group" if self.transformer_config.calculate_per_token_loss else "avg_group": cp_group}


class CompressedSelfAttention(SelfAttention, CompressedSparseAttention):  # type: ignore[misc]
    """Stands for `DSv4HybridSelfAttention`."""

    NAMINGS, ALIASES = names_in_core(CompressedSparseAttention)
    _THEIRS = megatron.DSv4HybridSelfAttention

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any = None,
        *,
        original: Original,
        compress_ratio: int | None = None,
        is_mtp_layer: bool = False,
        index_quantize: str | None = None,
        pg_collection: Any = None,
        **_: Any,
    ) -> None:
        number = layer_number + config.num_layers * is_mtp_layer
        ratio = getattr(config, "compress_ratio", None) if compress_ratio is None else compress_ratio
        ratio = config.csa_compress_ratios[number - 1] if ratio is None else ratio
        own = configs.csa_config(config, ratio, index_quantize=index_quantize)
        CompressedSparseAttention.__init__(self, own, device="meta", dtype=config.params_dtype)
        if config.csa_dense_mode:
            self.indexer = None
        for norm in self.q_layernorm, self.kv_layernorm:
            norm.eps = config.attention_latent_norm_epsilon
        self._settle(config, number, megatron.groups_or_default(pg_collection), attn_mask_type, original)

    def _head_axes(self) -> dict[str, int]:
        return {}

    def _steps(self, batch: Batch, mask: Tensor | None, packing: Any) -> tuple[Tensor, Tensor]:
        config = self.transformer_config
        learns = self.indexer is not None and self.training and torch.is_grad_enabled()
        out, loss, _ = csa_steps(
            self._weights(batch),
            batch,
            self.config,
            indexer_mode=self.indexer_mode if learns or self.indexer_mode == "warmup" else "frozen",
            loss_weights=self._loss_weights(batch, packing)
            if learns and config.dsa_indexer_loss_coeff
            else None,
            dense_loss=not config.dsa_indexer_use_sparse_loss,
        )
        return out, loss if learns else loss.detach()

    def _loss_weights(self, batch: Batch, packing: Any) -> Tensor:
        """As in Megatron's layer, a mean is over the real tokens of all ranks."""
        config = self.transformer_config
        mean = not config.calculate_per_token_loss
        _, lengths = calls.offsets_of(packing)
        if lengths is None:
            return batch.loss_weights(config.dsa_indexer_loss_coeff, mean)
        counts = calls.is_real(packing, batch.starts, batch.ends)
        return counts.float() * config.dsa_indexer_loss_coeff / (lengths.sum().clamp_min(1) if mean else 1)
