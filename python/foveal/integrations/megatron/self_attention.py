"""What makes one of foveal's layers the `self_attention` of a Megatron layer: its weights and its call."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, distributed, nn

from foveal.integrations.megatron import calls, checkpoints
from foveal.integrations.megatron import model_internals as megatron
from foveal.integrations.megatron.indexer import Choice
from foveal.integrations.selections import Queries
from foveal.layers import Batch, Keys
from foveal.layers.module import Layer
from foveal.parallel.layout import Slices

# Under sequence parallelism these project a rank's own tokens, and Megatron sums their gradients.
_READ_HIDDEN = ("q_down_proj", "kv_down_proj", "linear_wk", "linear_weights_proj", "kpool_compress_gate")
_IN_CORE = ("attn_sink", "compressor", "indexer")


def names_in_core(kind: Any) -> tuple[dict[str, dict[str, str]], dict[str, str]]:
    """The `NAMINGS` and `ALIASES` of a kind of layer, once it has Megatron's names as its own."""

    def moved(name: str) -> str:
        return f"core_attention.{name}" if name.partition(".")[0] in _IN_CORE else name

    hf = {moved(own): other for own, other in kind.NAMINGS["hf"].items()}
    hf[moved("indexer.k_norm")] = "indexer.k_norm"
    aliases = {other: moved(own) for other, own in kind.ALIASES.items()}
    return {"hf": hf, "megatron": {}}, aliases | {name: moved(name) for name in _IN_CORE}


class _Rows(Queries):
    def gather(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1)

    def scatter(self, selection: Tensor) -> Tensor:
        return selection.view(*self.shape, selection.shape[1])

    def absolute(self, selection: Tensor) -> Tensor:
        """With the unused slots last, as an indexer leaves them. A repeat may have left one inside a pool."""
        return super().absolute(selection.gather(1, (selection < 0).byte().argsort(dim=1, stable=True)))


def _choose(choose: Any, shape: tuple[int, int], select: Any, visible: Keys) -> Tensor:
    """`Batch.choose`, while selections are recorded or replayed."""
    return choose(select, _Rows(shape, visible))


class SelfAttention(Layer):
    """A subclass builds its layer on the meta device, and then calls `_settle`.

    Attributes:
        config: The layer's own configuration.
        transformer_config: Megatron's. The options of the indexer's loss are read from it at each call.
        original: Describes the module that the layer replaces.
    """

    _THEIRS: ClassVar[Any]  # the class of Megatron's that it stands for

    @property
    def loss_coeff(self) -> float:
        """The factor of the indexer's loss."""
        return self.transformer_config.dsa_indexer_loss_coeff or 0.0

    def __getattr__(self, name: str) -> Any:
        if name in _IN_CORE and hasattr(self, "core_attention"):
            return getattr(self.core_attention, name)
        return super().__getattr__(name)

    @classmethod
    def estimate_flops(cls, config: Any, **sizes: float) -> float:
        return cls._THEIRS.estimate_flops(config, **sizes)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *,
        packed_seq_params: Any = None,
        sequence_len_offset: Any = None,
        **unsupported: Any,
    ) -> tuple[Tensor, None]:
        """Attends within [S, B, hidden_size], and returns the output and no bias."""
        if given := [name for name, value in unsupported.items() if value is not None]:
            raise ValueError(
                f"foveal's {type(self).__name__} is for training, and takes no {' or '.join(given)}"
            )
        batch = self._batch(hidden_states, attention_mask, packed_seq_params)
        if self.indexer is not None and (choose := self.choice.chooser()) is not None:
            vars(batch)["choose"] = partial(_choose, choose, (batch.rows, batch.shape[-1]))
        self._prepare_frameworks()
        if self.config.delay_wgrad_compute:
            self._begin_delay(batch)
        out, loss = self._steps(batch, attention_mask, packed_seq_params)
        if batch.handle is not None:
            self._end_delay(batch, out, loss)
        out = out.transpose(0, 1).contiguous()
        if loss.requires_grad:
            config, groups = self.transformer_config, self._logging_groups(batch.ranks.group)
            out = calls.attach_indexer_loss(out, loss, self.loss_coeff, config, self.layer_number, **groups)
        return out, None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None
    ) -> dict[str, Any]:
        return checkpoints.sharded_state_dict(self, self._head_axes(), prefix, sharded_offsets, metadata)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialises the weights by the methods of Megatron's configuration, from its generators."""
        config, axes = self.transformer_config, self._head_axes()
        for name, weight in self.named_parameters():
            method = config.output_layer_init_method if name == "linear_proj.weight" else config.init_method
            if weight.dim() == 1:
                weight.fill_(name.endswith("weight"))
            elif name not in axes or self.tp.size == 1:
                method(weight)
            elif weight.is_cpu:  # The ranks have one seed, so each takes its part of one draw.
                whole = torch.cat([weight.float()] * self.tp.size, axes[name])
                method(whole)
                weight.copy_(whole.chunk(self.tp.size, axes[name])[self.tp.rank])
            else:
                with megatron.tensor_parallel.get_cuda_rng_tracker().fork():
                    method(weight)

    def _settle(
        self, config: Any, layer_number: int, groups: Any, attn_mask_type: Any, original: checkpoints.Original
    ) -> None:
        """Gives the weights Megatron's names, their memory and their values, and the marks that it reads."""
        if attn_mask_type is not None and attn_mask_type.name != "causal":
            raise ValueError(f"attn_mask_type is {attn_mask_type.name}, but foveal's layers are causal")
        self.transformer_config, self.layer_number, self.pg_collection = config, layer_number, groups
        self.original, self.choice, core = original, Choice(), nn.Module()
        for name in _IN_CORE:
            if hasattr(self, name):
                setattr(core, name, getattr(self, name))
                delattr(self, name)
        self.core_attention = core
        checkpoints.put_in_order(self, original)
        self.to_empty(device="cpu" if config.use_cpu_initialization else torch.cuda.current_device())
        if config.perform_initialization:
            self.reset_parameters()

        axes = self._head_axes() if self.tp.size > 1 else {}
        for name, weight in self.named_parameters():
            vars(weight)["allreduce"] = True
            if name in axes:
                megatron.tensor_parallel.set_tensor_model_parallel_attributes(weight, True, axes[name], 1)
            elif config.sequence_parallel and name.removesuffix(".weight").endswith(_READ_HIDDEN):
                vars(weight)["sequence_parallel"] = True
            else:  # Each rank has the whole gradient. Without this, Megatron would sum that of q_layernorm.
                vars(weight)["average_gradients_across_tp_domain"] = True
            if name.endswith(("ape", "attn_sink")):
                megatron.mark_keep_in_fp32(weight)

    def _batch(self, hidden_states: Tensor, mask: Tensor | None, packing: Any) -> Batch:
        if hidden_states.dim() != 3:
            raise ValueError(
                f"hidden_states has shape {list(hidden_states.shape)}; expected [S, B, hidden_size]"
            )
        config, (count, rows, _) = self.transformer_config, hidden_states.shape
        layout = None
        if config.sequence_parallel and self.tp.size > 1:
            layout, count = Slices(self.tp, rows, [count] * self.tp.size), count * self.tp.size
        plan = calls.plan_of(config, self.pg_collection, packing, hidden_states, count)
        calls.refuse_unless_causal(mask, packing, plan)
        hidden, rest = hidden_states.transpose(0, 1), (None, None, self.config.hidden_size, self.rope, layout)
        if plan is None:  # Padding between sequences follows their tokens, and so changes none of those.
            return Batch(hidden, calls.offsets_of(packing)[0], *rest)
        return self._PLANNED_BATCH(plan, hidden, None, *rest)

    def _ranks_of_one_replica(self) -> int:
        """Megatron's schedule flushes before it reduces, so a delayed gradient needs no known reducer."""
        return distributed.get_world_size()

    def _steps(self, batch: Batch, mask: Tensor | None, packing: Any) -> tuple[Tensor, Tensor]:
        """The output [B, S, hidden_size] and the indexer's loss."""
        raise NotImplementedError

    def _logging_groups(self, cp_group: Any) -> dict[str, Any]:
        """Whether Megatron's log is to sum the ranks' losses, or to average them."""
        return {"reduce_group": cp_group}
