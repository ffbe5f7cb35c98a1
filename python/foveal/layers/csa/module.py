"""DeepSeek-V4's attention as a layer: a sliding window, alone or beside compressed entries."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Literal, overload

import torch
from torch import Tensor, nn

from foveal.delay.linear import Linear
from foveal.layers.batch import Batch
from foveal.layers.csa.config import CSAConfig
from foveal.layers.csa.planned import HaloBatch
from foveal.layers.csa.steps import CompressorWeights, CSAWeights, captured_mass, compressor_steps, csa_steps
from foveal.layers.module import Layer
from foveal.layers.rotary import read_rope
from foveal.layers.steps import IndexerWeights, indexer_steps
from foveal.ops import core
from foveal.parallel.context_plan import ContextPlan
from foveal.parallel.ranks import ALONE, Ranks

_HF_COMPRESSOR = {
    "linear_wkv": "kv_proj",
    "linear_wgate": "gate_proj",
    "ape": "position_bias",
    "norm": "kv_norm",
}


def _logit_bias(config: CSAConfig, *shape: int, device: Any, dtype: Any) -> nn.Parameter:
    dtype = torch.float32 if config.biases_in_float32 else dtype
    return nn.Parameter(torch.zeros(shape, device=device, dtype=dtype))


class Compressor(nn.Module):
    """Pools each block of a sequence into one entry. In a layer with an indexer, the pools overlap."""

    def __init__(self, config: CSAConfig, width: int, *, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        self.eps, channels = config.rms_norm_eps, 2 * width if config.has_indexer else width
        linear = partial(Linear, std=config.initializer_range, device=device, dtype=dtype)
        self.linear_wkv = linear(config.hidden_size, channels)
        self.linear_wgate = linear(config.hidden_size, channels)
        self.ape = _logit_bias(config, config.compress_ratio, channels, device=device, dtype=dtype)
        self.norm = nn.RMSNorm(width, self.eps, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.ape)

    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:
        weights = CompressorWeights(self.linear_wkv, self.linear_wgate, self.ape, self.norm, self.eps)
        return compressor_steps(weights, batch, hidden)


class EntryIndexer(nn.Module):
    """The weights with which a layer chooses each query's entries."""

    tp = ALONE

    def __init__(self, config: CSAConfig, *, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        self.heads, self.width = config.index_n_heads, config.index_head_dim
        linear = partial(Linear, std=config.initializer_range, device=device, dtype=dtype)
        self.linear_wq_b = linear(config.q_lora_rank, self.heads * self.width)
        self.linear_weights_proj = linear(config.hidden_size, self.heads)
        self.compressor = Compressor(config, self.width, device=device, dtype=dtype)

    def forward(self, batch: Batch, query_latent: Tensor) -> core.Indexer:
        projections = self.linear_wq_b, self.linear_weights_proj
        weights = IndexerWeights(self.heads, self.width, *projections, compressor=self.compressor)
        return indexer_steps(weights, batch, query_latent, self.tp)


class CompressedSparseAttention(Layer):
    """One causal attention layer of DeepSeek-V4 with its projections, of the kind in `config.layer_type`.

    The layer keeps a copy of the configuration. Its `indexer_loss_coeff`, `indexer_loss_reduction`,
    `index_topk`, `index_quantize`, `kv_quantize`, `sliding_window`, `delay_wgrad_compute` and `deterministic`
    are read at each call.

    Args:
        config: The layer's sizes and options.
        cp_group, tp_group: None, or a group of one rank. For several, see `context` and `parallelize`.
        device: Where the weights are made.
        dtype: The weights' dtype. On a GPU, float32 weights need autocast.

    Example:
        ```python
        import torch, foveal

        sizes = {"num_attention_heads": 8, "head_dim": 64, "q_lora_rank": 32, "o_lora_rank": 8}
        layer = foveal.CompressedSparseAttention(foveal.CSAConfig(hidden_size=64, **sizes))
        out, indexer_loss = layer(torch.randn(2, 20, 64))
        ```
    """

    NAMINGS: ClassVar[Mapping[str, Mapping[str, str]]] = {
        "hf": {
            "linear_q_down_proj": "q_a_proj",
            "q_layernorm": "q_a_norm",
            "linear_q_up_proj": "q_b_proj",
            "linear_kv_proj": "kv_proj",
            "kv_layernorm": "kv_norm",
            "attn_sink": "sinks",
            "linear_o_group_proj": "o_a_proj.weight",
            "linear_proj": "o_b_proj",
            **{f"compressor.{own}": f"compressor.{hf}" for own, hf in _HF_COMPRESSOR.items()},
            **{f"indexer.compressor.{own}": f"compressor.indexer.{hf}" for own, hf in _HF_COMPRESSOR.items()},
            "indexer.linear_wq_b": "compressor.indexer.q_b_proj",
            "indexer.linear_weights_proj": "compressor.indexer.scorer.weights_proj",
        },
        "megatron": {name: f"core_attention.{name}" for name in ("attn_sink", "compressor", "indexer")},
    }
    ALIASES: ClassVar[Mapping[str, str]] = {
        # Transformer Engine fuses a norm into the projection that follows it.
        "linear_q_up_proj.layer_norm_weight": "q_layernorm.weight",
        # `save_pretrained` writes other names than its model has.
        "wq_a": "linear_q_down_proj",
        "q_norm": "q_layernorm",
        "wq_b": "linear_q_up_proj",
        "wkv": "linear_kv_proj",
        "norm": "kv_layernorm",
        "wo_a.weight": "linear_o_group_proj",
        "wo_b": "linear_proj",
        **{
            f"{path}.{name}": f"{path}.linear_{name}"
            for path, names in (
                ("compressor", ("wkv", "wgate")),
                ("indexer.compressor", ("wkv", "wgate")),
                ("indexer", ("wq_b", "weights_proj")),
            )
            for name in names
        },
    }

    _DIVIDED_SIZES = ("num_attention_heads", "o_groups")
    _PLANNED_BATCH = HaloBatch

    config: CSAConfig

    def __init__(
        self,
        config: CSAConfig,
        *,
        cp_group: Any = None,
        tp_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(config, CSAConfig, device)
        if (size := Ranks(cp_group, "cp_group").size) > 1:
            raise ValueError(f"cp_group has {size} ranks, but this layer needs a ContextPlan instead")
        if (size := Ranks(tp_group, "tp_group").size) > 1:
            raise ValueError(f"tp_group has {size} ranks, but this layer needs foveal.parallelize instead")
        config = self.config
        width, head, groups = config.hidden_size, config.head_dim, config.o_groups
        channels = config.num_attention_heads * head
        self.rope, _ = read_rope(config.rope_parameters, config.qk_rope_head_dim)
        self.softmax_scale = head**-0.5

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        linear = partial(Linear, std=config.initializer_range, device=device, dtype=dtype)
        norm = partial(nn.RMSNorm, eps=config.rms_norm_eps, device=device, dtype=dtype)
        self.linear_q_down_proj = linear(width, config.q_lora_rank)
        self.q_layernorm = norm(config.q_lora_rank)
        self.linear_q_up_proj = linear(config.q_lora_rank, channels)
        self.linear_kv_proj = linear(width, head)
        self.kv_layernorm = norm(head)
        self.attn_sink = _logit_bias(config, config.num_attention_heads, **factory)
        self.linear_o_group_proj = nn.Parameter(
            torch.empty(groups * config.o_lora_rank, channels // groups, **factory)
        )
        self._reset_own_parameters()
        self.linear_proj = linear(groups * config.o_lora_rank, width)
        self.compressor = Compressor(config, head, **factory) if config.compress_ratio else None
        self.indexer = EntryIndexer(config, **factory) if config.has_indexer else None

    def reset_parameters(self) -> None:
        """Initialises every weight anew, as is needed after `to_empty`."""
        super().reset_parameters()
        self._reset_own_parameters()
        for module in self.modules():
            if isinstance(module, Compressor):
                module.reset_parameters()

    @overload
    def forward(
        self,
        hidden: Tensor,
        cu_seqlens: Tensor | None = None,
        *,
        seqused: Tensor | None = None,
        position_ids: Tensor | None = None,
        indices: Tensor | None = None,
        return_indices: Literal[False] = False,
        global_length: int | None = None,
        context: ContextPlan | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    def forward(
        self,
        hidden: Tensor,
        cu_seqlens: Tensor | None = None,
        *,
        seqused: Tensor | None = None,
        position_ids: Tensor | None = None,
        indices: Tensor | None = None,
        return_indices: Literal[True],
        global_length: int | None = None,
        context: ContextPlan | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]: ...

    def forward(
        self,
        hidden: Tensor,
        cu_seqlens: Tensor | None = None,
        *,
        seqused: Tensor | None = None,
        position_ids: Tensor | None = None,
        indices: Tensor | None = None,
        return_indices: bool = False,
        global_length: int | None = None,
        context: ContextPlan | None = None,
    ) -> tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor | None]:
        """Attends within each sequence.

        The arguments and the results are those of `AbsorbedMLA.forward`. A selection holds entries instead
        of tokens, counted from the first entry of the query's own sequence.
        """
        inputs = hidden, cu_seqlens, seqused, position_ids, indices
        batch, selection = self._read(global_length, *inputs, context)
        self._check_warmup()
        self._prepare_frameworks()
        if self.config.delay_wgrad_compute:
            self._begin_delay(batch)
        out, loss, selection = csa_steps(
            self._weights(batch),
            batch,
            self.config,
            indexer_mode=self._indexer_mode,
            selection=selection,
            select=return_indices,
            tp=self.tp,
        )
        if batch.handle is not None:
            self._end_delay(batch, out, loss)
        out, loss = batch.layout.results(out, loss)
        if not return_indices:
            return out, loss
        return out, loss, None if selection is None else self._entries(batch, selection)

    @torch.no_grad()
    def captured_mass(
        self,
        hidden: Tensor,
        cu_seqlens: Tensor | None = None,
        *,
        seqused: Tensor | None = None,
        position_ids: Tensor | None = None,
        global_length: int | None = None,
        context: ContextPlan | None = None,
    ) -> Tensor:
        """The fraction of attention to all entries that falls on the selection, the window and the sink.

        Returns:
            float32 [B, S] or [T]: each token's mean over the heads, and 0 on padding.
        """
        batch, _ = self._read(global_length, hidden, cu_seqlens, seqused, position_ids, None, context)
        return captured_mass(self._weights(batch), batch, self.config, self.tp)

    def _head_axes(self) -> dict[str, int]:
        return {
            "linear_q_up_proj.weight": 0,
            "attn_sink": 0,
            "linear_o_group_proj": 0,
            "linear_proj.weight": 1,
        }

    def _weights(self, batch: Batch) -> CSAWeights:
        """They are looked up at each call, because a user may replace any module between two calls."""
        queries = self.linear_q_down_proj, self.q_layernorm, self.linear_q_up_proj
        keys = self.linear_kv_proj, self.kv_layernorm, batch.layout.weight(self.attn_sink)
        outputs = batch.layout.weight(self.linear_o_group_proj), self.linear_proj
        return CSAWeights(*queries, *keys, *outputs, self.compressor, self.indexer, self.softmax_scale)

    def _reset_own_parameters(self) -> None:
        nn.init.zeros_(self.attn_sink)
        draw = nn.init.normal_ if self._mesh is None else self._mesh.draw_normal
        draw(self.linear_o_group_proj, std=self.config.initializer_range)

    def _selection(self, batch: Batch, indices: Tensor) -> Tensor:
        """A caller's selection as int32 [T,K]. An entry that its query may not see becomes an unused slot."""
        if self.compressor is None:
            raise ValueError("indices are given, but a sliding_attention layer has no entries to select")
        batch.check_indices(indices)
        _, starts, ends = batch.entry_ranges(self.config.compress_ratio)
        assert starts is not None and ends is not None
        indices = indices.flatten(0, -2)
        visible = (indices >= 0) & (indices < (ends - starts)[:, None])
        return (indices + starts[:, None]).where(visible, -1).int()

    def _entries(self, batch: Batch, slots: Tensor) -> Tensor:
        starts = batch.entry_ranges(self.config.compress_ratio).starts
        assert starts is not None
        return (slots - starts[:, None]).clamp_min_(-1).view(*batch.shape, slots.shape[1])
