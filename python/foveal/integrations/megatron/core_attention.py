"""Core attention modules for Megatron's own projections: dense, and DSA over grouped queries."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from foveal.flash_attention import flash_attn_func, flash_attn_varlen_func
from foveal.integrations.megatron import calls
from foveal.integrations.megatron import model_internals as megatron
from foveal.integrations.megatron.hooks import best_keys
from foveal.integrations.megatron.layout import rows_of
from foveal.integrations.megatron.loss import Loss
from foveal.layers import IndexerOperands, Keys
from foveal.parallel.context_attention import context_parallel_attention
from foveal.sparse import sparse_attention
from foveal.variants.mask import Mask


class CoreAttention(megatron.MegatronModule):
    """Stands for `DotProductAttention` and `TEDotProductAttention`."""

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str = "self",
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        pg_collection: Any = None,
        **_: Any,
    ) -> None:
        super().__init__(config)
        for name in ("fp8_dot_product_attention", "fp8_multi_head_attention"):
            if getattr(config, name):
                raise ValueError(f"foveal's core attention cannot follow {name}=True; it computes in 16 bits")
        self.attn_mask_type, self.softmax_scale = attn_mask_type, softmax_scale
        self.dropout_p = config.attention_dropout if attention_dropout is None else attention_dropout
        self.pg_collection = megatron.groups_or_default(pg_collection)
        windows = config.window_size, config.window_attn_skip_freq, layer_number
        self.window = (
            tuple(config.window_size) if megatron.utils.is_layer_window_attention(*windows) else (-1, -1)
        )
        self.current_max_attn_logits: Tensor | None = None  # which Megatron's QK-clip reads and resets

        self.softmax_offset: Tensor | None = None
        if config.softmax_type == "learnable":
            heads = config.num_attention_heads // self.pg_collection.tp.size()
            device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
            self.softmax_offset = nn.Parameter(torch.empty(heads, device=device, dtype=config.params_dtype))
            if config.perform_initialization:
                config.init_method(self.softmax_offset)
            megatron.tensor_parallel.set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)
        elif config.softmax_type not in ("vanilla", "off-by-one"):
            raise ValueError(f"foveal's core attention has no softmax_type={config.softmax_type!r}")

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """Takes [S, B, heads, width] and returns [S, B, H·Dv]. Packed tokens have no axis B."""
        config, packing = self.config, packed_seq_params
        causal = "causal" in (self.attn_mask_type if attn_mask_type is None else attn_mask_type).name
        tracks_logits = config.qk_clip or config.log_max_attention_logit
        is_off_by_one = config.softmax_type == "off-by-one"
        sink = query.new_zeros(query.shape[-2]) if is_off_by_one else self.softmax_offset
        options = {
            "dropout_p": self.dropout_p if self.training else 0.0,
            "softmax_scale": self.softmax_scale,
            "softcap": config.attn_logit_softcapping or 0.0,
            "learnable_sink": sink,
            "deterministic": config.deterministic_mode,
            "return_max_logits": tracks_logits,
        }
        if attention_bias is not None:
            if packing is not None:
                raise ValueError("foveal's core attention takes no attention_bias with packed_seq_params")
            options["bias"] = attention_bias
        # Transformer Engine's cross attention has a mask for the queries, and one for the keys.
        mask = attention_mask[-1] if isinstance(attention_mask, (tuple, list)) else attention_mask

        # The ranks that divide the heads must drop different weights.
        forks = options["dropout_p"] and not config.sequence_parallel
        with megatron.tensor_parallel.get_cuda_rng_tracker().fork() if forks else nullcontext():
            out = self._attend(query, key, value, mask, packing, causal, options)
        if tracks_logits:
            (out, largest), before = out, self.current_max_attn_logits
            self.current_max_attn_logits = largest if before is None else torch.maximum(before, largest)
        if packing is not None:
            return out.view(len(query), out.shape[-2:].numel())
        return out.transpose(0, 1).flatten(2).contiguous()

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None
    ) -> dict[str, Any]:
        return megatron.utils.make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"softmax_offset": 0},
            sharded_offsets,
            tp_group=self.pg_collection.tp,
            dp_cp_group=megatron.utils.ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"],
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        state_dict.pop(f"{prefix}_extra_state", None)  # Transformer Engine's FP8 bookkeeping
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        packing: Any,
        causal: bool,
        options: dict[str, Any],
    ) -> Any:
        plan = calls.plan_of(self.config, self.pg_collection, packing, q, len(q), causal, self.window)
        (q_offsets, q_lengths), (k_offsets, k_lengths) = (
            calls.offsets_of(packing, side) for side in ("q", "kv")
        )
        band: dict[str, Any] = {"causal": causal, "window_size": self.window}
        if plan is None and q_offsets is not None and k_offsets is not None:
            lengths: dict[str, Any] = {"seqused_q": q_lengths, "seqused_k": k_lengths}
            return flash_attn_varlen_func(q, k, v, q_offsets, k_offsets, **lengths, **band, **options)

        q, k, v = (x.transpose(0, 1) if packing is None else x[None] for x in (q, k, v))
        if plan is None:
            if mask is not None and not (causal and calls.derived_from(mask, calls.is_causal_mask, None)):
                band["mask"] = calls.derived_from(mask, _as_mask, q.shape[1], k.shape[1])
            return flash_attn_func(q, k, v, **band, **options)
        if k_offsets is not None and q_offsets is not None and k_offsets is not q_offsets:
            queries, keys = (calls.derived_from(each, Tensor.tolist) for each in (q_offsets, k_offsets))
            if queries != keys:
                raise ValueError("under context parallelism, queries and keys need the same packed sequences")
        if causal:
            calls.refuse_unless_causal(mask, packing, plan)
        elif k_lengths is not None or (packing is None and mask is not None):
            raise ValueError(
                "under context parallelism, foveal takes padding or a mask only in causal attention"
            )
        if "bias" in options:
            raise ValueError("under context parallelism, foveal's core attention takes no attention_bias")
        return context_parallel_attention(q, k, v, plan, **options)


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
        config, (length, rows) = self.config, query.shape[:2]
        for refused, name in (
            (packed_seq_params is not None, "packed_seq_params"),
            (attention_bias is not None, "attention_bias"),
            (attn_mask_type is None or attn_mask_type.name != "causal", "attn_mask_type other than causal"),
            (key.shape[2] != 1, "num_query_groups > 1"),
            (config.context_parallel_size > 1, "context parallelism"),
            (len(key) != len(hidden_states), "sequence parallelism or cached keys"),
        ):
            if refused:
                raise ValueError(f"as in Megatron, DSA over grouped queries takes no {name}")
        calls.refuse_unless_causal(attention_mask, None, None)
        learns = bool(config.dsa_indexer_loss_coeff) and self.training and torch.is_grad_enabled()
        if learns or not config.dsa_fwd_use_dense_attn:
            with torch.set_grad_enabled(learns):
                hidden = megatron.normalized_indexer_input(hidden_states, indexer_input_norm)
                index_q, index_k = self.indexer.forward_qk(hidden, use_rope=use_indexer_rope)
            weights = query.new_full((length, rows, 1), self.indexer.softmax_scale, dtype=torch.float32)
            indexer = IndexerOperands(index_q, index_k[:, :, 0], weights, False)

        if config.dsa_fwd_use_dense_attn:
            out = self.dense_core_attention(query, key, value, None, attn_mask_type=attn_mask_type)
        else:
            selection = best_keys(indexer, self.indexer.index_topk, Keys())
            # The rows of all batch entries lie interleaved, and the selection alone keeps them apart.
            starts = selection.new_zeros(length * rows)
            out, lse = sparse_attention(
                query.flatten(0, 1),
                key.flatten(0, 1),
                value.flatten(0, 1),
                rows_of(selection),
                starts=starts,
                softmax_scale=self.softmax_scale,
                deterministic=config.deterministic_mode,
                return_lse=True,
            )
            out = out.view(length, rows, out.shape[1:].numel())
        if not learns:
            return out
        loss = Loss(config, self.softmax_scale, self.indexer.pg_collection.tp, key.shape[3])
        if config.dsa_indexer_use_sparse_loss and not config.dsa_fwd_use_dense_attn:
            losses = loss.on_selection(indexer, query, key, lse, selection)
        else:
            losses = loss.on_ranges(indexer, query, key, Keys())
        mean = losses.sum() * (config.dsa_indexer_loss_coeff / max(losses.numel(), 1))
        return calls.attach_indexer_loss(out, mean, config, self.layer_number)


def _as_mask(hidden: Tensor, queries: int, keys: int) -> Mask:
    """The mask may have been made for the longest sequence."""
    visible = ~hidden[..., :queries, :keys].bool()
    return Mask.from_dense(visible.expand(*visible.shape[:-2], queries, keys))
