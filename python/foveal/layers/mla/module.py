"""DeepSeek's latent attention as a layer, dense or sparse."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, overload

import torch
from torch import Tensor, nn

from foveal.delay.linear import Linear
from foveal.layers import tensor_parallel
from foveal.layers.batch import Batch
from foveal.layers.checkpoint import Weights, join_heads, split_heads
from foveal.layers.context_parallel import PlannedBatch
from foveal.layers.mla.config import MLAConfig
from foveal.layers.mla.route import EXPANDED, choose_route
from foveal.layers.mla.steps import MLAWeights, captured_mass, mla_steps
from foveal.layers.module import Layer
from foveal.layers.rotary import read_rope
from foveal.layers.steps import IndexerWeights, indexer_steps, uncalled_weight
from foveal.ops import core
from foveal.parallel import checkpoints
from foveal.parallel.context_plan import ContextPlan
from foveal.parallel.ranks import ALONE, Ranks


class Indexer(nn.Module):
    """The weights with which a sparse layer chooses each query's keys."""

    def __init__(
        self, config: MLAConfig, *, tp: Ranks = ALONE, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.tp = tp
        self.heads, self.width = config.index_n_heads, config.index_head_dim
        self.interleaved, self.relu = config.indexer_rope_interleave, config.indexer_relu
        linear = partial(Linear, std=config.initializer_range, device=device, dtype=dtype)
        self.linear_wq_b = linear(config.q_lora_rank or config.hidden_size, self.heads * self.width)
        self.linear_wk = linear(config.hidden_size, self.width)
        self.k_norm = nn.LayerNorm(self.width, config.index_norm_eps, device=device, dtype=dtype)
        self.linear_weights_proj = linear(config.hidden_size, self.heads)

    def forward(self, batch: Batch, query_latent: Tensor) -> core.Indexer:
        modules = self.linear_wq_b, self.linear_weights_proj, self.linear_wk, self.k_norm
        weights = IndexerWeights(self.heads, self.width, *modules, None, self.interleaved, self.relu)
        return indexer_steps(weights, batch, query_latent, self.tp)


class AbsorbedMLA(Layer):
    """Causal multi-head latent attention with its projections. With an indexer, DeepSeek Sparse Attention.

    The layer keeps a copy of the configuration. Its `indexer_loss_coeff`, `indexer_loss_reduction`,
    `index_topk`, `index_quantize`, `absorb`, `expanded_tokens`, `delay_wgrad_compute` and `deterministic`
    are read at each call.

    Args:
        config: The layer's sizes and options.
        cp_group: A process group for context parallelism. Each rank is given its own tokens (see
            `shard_tokens`), and its weights' gradients are those of these tokens.
        tp_group: A process group for tensor parallelism. Each rank has some of the heads, and all are given
            the same tokens. They must build the layer together.
        device: Where the weights are made.
        dtype: The weights' dtype. On a GPU, float32 weights need autocast.

    Attributes:
        indexer: The indexer's module, or None if the layer is dense or shares a selection.
        weight_grads: The `WeightGradQueue` of micro-batches whose weight gradients are deferred.
        check_ranks: Whether each call checks that the ranks' inputs fit together. Change it on all ranks.

    Example:
        ```python
        import torch, foveal

        config = foveal.MLAConfig(hidden_size=64, num_attention_heads=2, q_lora_rank=32, index_topk=8)
        out, indexer_loss = foveal.AbsorbedMLA(config)(torch.randn(2, 20, 64))
        ```
    """

    NAMINGS: ClassVar[Mapping[str, Mapping[str, str]]] = {
        "hf": {
            "linear_q_proj": "q_proj",
            "linear_q_down_proj": "q_a_proj",
            "q_layernorm": "q_a_layernorm",
            "linear_q_up_proj": "q_b_proj",
            "linear_kv_down_proj": "kv_a_proj_with_mqa",
            "kv_layernorm": "kv_a_layernorm",
            "linear_kv_up_proj": "kv_b_proj",
            "linear_proj": "o_proj",
            "indexer.linear_wq_b": "indexer.wq_b",
            "indexer.linear_wk": "indexer.wk",
            "indexer.linear_weights_proj": "indexer.weights_proj",
        },
        "megatron": {"indexer": "core_attention.indexer"},
    }
    ALIASES: ClassVar[Mapping[str, str]] = {
        # Transformer Engine fuses a norm into the projection that follows it.
        "linear_q_up_proj.layer_norm_weight": "q_layernorm.weight",
        "linear_kv_up_proj.layer_norm_weight": "kv_layernorm.weight",
        # DeepSeek's own inference code, for V3 and V3.2.
        "wq": "linear_q_proj",
        "wq_a": "linear_q_down_proj",
        "q_norm": "q_layernorm",
        "wq_b": "linear_q_up_proj",
        "wkv_a": "linear_kv_down_proj",
        "kv_norm": "kv_layernorm",
        "wkv_b": "linear_kv_up_proj",
        "wo": "linear_proj",
    }

    config: MLAConfig

    def __init__(
        self,
        config: MLAConfig,
        *,
        cp_group: Any = None,
        tp_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(config, MLAConfig, device)
        config = self.config
        self.cp, self.tp = Ranks(cp_group, "cp_group"), Ranks(tp_group, "tp_group")
        tensor_parallel.check_division(self, self.tp, "tp_group")
        self.cp.enlist()
        self.tp.enlist()
        if self.tp.size > 1:
            self.register_state_dict_post_hook(checkpoints.mark_weights)
            checkpoints.follow(self)

        width, heads, latent = config.hidden_size, self._heads, config.kv_lora_rank
        plain, rotated, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.rope, yarn_factor = read_rope(config.rope_parameters, rotated)
        self.softmax_scale = yarn_factor * (plain + rotated) ** -0.5

        linear = partial(Linear, std=config.initializer_range, device=device, dtype=dtype)
        norm = partial(nn.RMSNorm, eps=config.rms_norm_eps, device=device, dtype=dtype)
        if config.q_lora_rank is None:
            self.linear_q_proj = linear(width, heads * (plain + rotated))
        else:
            self.linear_q_down_proj = linear(width, config.q_lora_rank)
            self.q_layernorm = norm(config.q_lora_rank)
            self.linear_q_up_proj = linear(config.q_lora_rank, heads * (plain + rotated))
        self.linear_kv_down_proj = linear(width, latent + rotated)
        self.kv_layernorm = norm(latent)
        if config.split_kv_up_proj:
            self.linear_k_up_proj = linear(latent, heads * plain)
            self.linear_v_up_proj = linear(latent, heads * value)
        else:
            self.linear_kv_up_proj = linear(latent, heads * (plain + value))
        self.linear_proj = linear(heads * value, width)
        self.indexer = Indexer(config, tp=self.tp, device=device, dtype=dtype) if config.has_indexer else None
        tensor_parallel.align_new_weights(self.tp, self._shards, self, self.config.initializer_range)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._shards:
            checkpoints.follow(self)

    @property
    def sharded_state_dict(self) -> Callable[..., dict[str, Any]]:
        """The method that Megatron's distributed checkpoint looks for. Only a layer with a `tp_group` has
        it: Megatron's own default is right for the others."""
        if not self._shards:
            raise AttributeError("sharded_state_dict")
        return partial(checkpoints.megatron_state_dict, self)

    @property
    def sharded_weights(self) -> dict[str, int]:
        """The weights that are divided among the ranks of `tp_group`, by name, and the axis of each."""
        return {name: self._shards[name][0] for name, _ in self.named_parameters() if name in self._shards}

    def reset_parameters(self) -> None:
        """Initialises every weight anew, as is needed after `to_empty`."""
        super().reset_parameters()
        self._loaded = 0
        tensor_parallel.align_new_weights(self.tp, self._shards, self, self.config.initializer_range)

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

        Args:
            hidden: [B, S, hidden_size], or packed as [T, hidden_size] or [1, T, hidden_size].
            cu_seqlens: int32 [B + 1], the offsets of the packed sequences. Without it, each row is one.
            seqused: int32 [B]; how many leading tokens of each sequence are real. The rest are padding.
            position_ids: [B, S], [S] or [T]. They are used only for RoPE, and do not mark document
                boundaries. By default they restart in each sequence.
            indices: [B, S, K] or [T, K], a selection to use instead of the indexer's.
            return_indices: Also returns the selection.
            global_length: With a `cp_group` or sequence parallelism, S or T of all ranks together. Without
                it, the ranks exchange their shapes. `cu_seqlens`, `seqused` and the values of `indices`
                describe the whole batch.
            context: A causal `ContextPlan`, for context parallelism in its order. `hidden`, `position_ids`
                and the rows of `indices` are then this rank's, and the documents are the plan's. The ranks'
                losses and weight gradients add up to those of one process.

        Returns:
            The output, shaped like `hidden` and zero on padding, and the indexer's loss, a float32 scalar.
            With `return_indices`, the selection follows: int32 [B, S, K] or [T, K], or None if there is
            none. The indexer's selection is in ascending order, and padded with -1.
        """
        inputs = hidden, cu_seqlens, seqused, position_ids, indices
        batch, selection = self._read(global_length, *inputs, context)
        self._check_warmup()
        self._prepare_frameworks()
        if self.config.delay_wgrad_compute:
            self._begin_delay(batch)
        out, loss, selection = mla_steps(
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
        return out, loss, None if selection is None else batch.unpack_indices(selection)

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
        """The fraction of dense attention's probability that falls on the indexer's selection.

        The arguments are those of `forward`.

        Returns:
            float32 [B, S] or [T]: each token's mean over the heads, and 0 on padding.
        """
        batch, _ = self._read(global_length, hidden, cu_seqlens, seqused, position_ids, None, context)
        return captured_mass(self._weights(batch), batch, self.config, self.tp)

    @property
    def _shards(self) -> tensor_parallel.Shards:
        return _shards_of(self.config) if self.tp.size > 1 and self._mesh is None else {}

    def _head_axes(self) -> dict[str, int]:
        return {name: axis for name, (axis, _) in _shards_of(self.config).items()}

    def _selection(self, batch: Batch, indices: Tensor) -> Tensor:
        return batch.pack_indices(indices)

    def _read(self, *arguments: Any, **named: Any) -> tuple[Batch, Tensor | None]:
        batch, selection = super()._read(*arguments, **named)
        is_dense = self.config.index_topk is None and self.indexer is None and selection is None
        if isinstance(batch, PlannedBatch) and is_dense:
            on_gpu, ranks = batch.hidden.is_cuda, batch.ranks.size
            route, _, shortest_row = choose_route(self.config, sparse=False, on_gpu=on_gpu, ranks=ranks)
            batch.keeps_latent_rows = route == EXPANDED and batch.length >= shortest_row
        return batch, selection

    def _weights(self, batch: Batch) -> MLAWeights:
        """They are looked up at each call, because a user may replace any module between two calls."""
        config = self.config
        kv_up: Sequence[Tensor]
        if config.split_kv_up_proj:
            kv_up = self._absorbed(batch, "linear_k_up_proj"), self._absorbed(batch, "linear_v_up_proj")
        else:
            widths = [config.qk_nope_head_dim, config.v_head_dim]
            kv_up = self._absorbed(batch, "linear_kv_up_proj").split_with_sizes(widths, 1)
        has_latent = config.q_lora_rank is not None
        return MLAWeights(
            q_down=self.linear_q_down_proj if has_latent else None,
            q_norm=self.q_layernorm if has_latent else None,
            q_up=self.linear_q_up_proj if has_latent else self.linear_q_proj,
            kv_down=self.linear_kv_down_proj,
            kv_norm=self.kv_layernorm,
            kv_up=kv_up,
            proj=self.linear_proj,
            indexer=self.indexer,
            softmax_scale=self.softmax_scale,
        )

    def _absorbed(self, batch: Batch, name: str) -> Tensor:
        """The weight of an up-projection, by head."""
        module = getattr(self, name)
        if not isinstance(module, nn.Linear) or module.bias is not None:
            raise TypeError(
                f"{name} is a {type(module).__name__}; expected a plain Linear without a bias, because the "
                "attention reads its weight and never calls it"
            )
        return torch.unflatten(uncalled_weight(module, batch), 0, (self._heads, -1))

    @property
    def _heads(self) -> int:
        return self.config.num_attention_heads // self.tp.size

    @property
    def _up_parts(self) -> dict[str, int]:
        return {
            "linear_k_up_proj.weight": self.config.qk_nope_head_dim,
            "linear_v_up_proj.weight": self.config.v_head_dim,
        }

    def _to_own_layout(self, weights: Weights) -> None:
        checkpoints.check_weights(self, weights)
        tensor_parallel.keep_own_shards(self.tp, self._shards, weights)
        convert = split_heads if self.config.split_kv_up_proj else join_heads
        heads = self._heads if self._shards else self.config.num_attention_heads
        convert(weights, heads, "linear_kv_up_proj.weight", self._up_parts)

    def _to_layout_of(self, naming: str, weights: Weights) -> None:
        tensor_parallel.gather_shards(self.tp, self._shards, weights)
        if naming == "hf":
            join_heads(weights, self.config.num_attention_heads, "linear_kv_up_proj.weight", self._up_parts)


def _shards_of(config: MLAConfig) -> tensor_parallel.Shards:
    """Of both layouts of the up-projection, since either can be loaded."""
    heads, plain, value = config.num_attention_heads, config.qk_nope_head_dim, config.v_head_dim
    query = "linear_q_proj" if config.q_lora_rank is None else "linear_q_up_proj"
    return {
        f"{query}.weight": (0, heads * (plain + config.qk_rope_head_dim)),
        "linear_kv_up_proj.weight": (0, heads * (plain + value)),
        "linear_k_up_proj.weight": (0, heads * plain),
        "linear_v_up_proj.weight": (0, heads * value),
        "linear_proj.weight": (1, heads * value),
    }
