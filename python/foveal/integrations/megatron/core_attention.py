"""Dense core attention, for Megatron's own projections."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from foveal.flash_attention import flash_attn_func, flash_attn_varlen_func
from foveal.integrations.megatron import calls, checkpoints
from foveal.integrations.megatron import model_internals as megatron
from foveal.parallel.context_attention import context_parallel_attention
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
        has_extra_state: bool = False,
        **_: Any,
    ) -> None:
        super().__init__(config)
        for name in ("fp8_dot_product_attention", "fp8_multi_head_attention"):
            if getattr(config, name):
                raise ValueError(f"foveal's core attention cannot follow {name}=True; it computes in 16 bits")
        self.has_extra_state = has_extra_state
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
        state: dict[str, Any] = self.state_dict(keep_vars=True)
        if self.has_extra_state and self.softmax_offset is not None:  # Only then does the original want one.
            state["_extra_state"] = None
        return checkpoints.shard(self, state, {"softmax_offset": 0}, prefix, sharded_offsets, metadata)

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
        calls.refuse_unless_packed_alike(packing)
        if causal:
            calls.refuse_unless_causal(mask, packing, plan)
        elif k_lengths is not None or (packing is None and mask is not None):
            raise ValueError(
                "under context parallelism, foveal takes padding or a mask only in causal attention"
            )
        if "bias" in options:
            raise ValueError("under context parallelism, foveal's core attention takes no attention_bias")
        return context_parallel_attention(q, k, v, plan, **options)


def _as_mask(hidden: Tensor, queries: int, keys: int) -> Mask:
    """The mask may have been made for the longest sequence."""
    visible = ~hidden[..., :queries, :keys].bool()
    return Mask.from_dense(visible.expand(*visible.shape[:-2], queries, keys))
