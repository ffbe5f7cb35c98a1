"""What the modules of the attention layers have in common."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from foveal.delay.guards import guard_optimizers
from foveal.delay.handle import EagerHandle, TracedHandle
from foveal.delay.linear import refuse_named_weights
from foveal.delay.queue import DelayingModule, after_handle
from foveal.layers import tensor_parallel
from foveal.layers.batch import Batch
from foveal.layers.checkpoint import Weights, translate_state_dict
from foveal.layers.checks import check_choice, check_size
from foveal.layers.config import CheckedFields
from foveal.layers.context_parallel import PlannedBatch, StripedBatch, whole_length
from foveal.layers.gpu_sizes import check_gpu_sizes
from foveal.layers.steps import INDEXER_MODES
from foveal.ops._operator import is_exporting
from foveal.ops.sharding import gathered
from foveal.parallel import checkpoints, input_check
from foveal.parallel.agreement import sharing_refusals
from foveal.parallel.context_plan import ContextPlan
from foveal.parallel.layout import Layout
from foveal.parallel.ranks import ALONE, stripe_length
from foveal.torch_internals import constant_under_compile


class Layer(DelayingModule):
    """Owns a layer's weights, a copy of its configuration, and the queue of its delayed gradients.

    Its `load_state_dict` also takes other frameworks' names and layouts, wherever it stands in a model.
    """

    # For each naming, the other name of a submodule or a parameter, by our name. The rest keep theirs.
    NAMINGS: ClassVar[Mapping[str, Mapping[str, str]]]
    # Our name by further names that are loaded, but never exported.
    ALIASES: ClassVar[Mapping[str, str]]

    # The fields of the configuration that tensor parallelism divides.
    _DIVIDED_SIZES: ClassVar[tuple[str, ...]] = ("num_attention_heads",)

    _PLANNED_BATCH: ClassVar[type[PlannedBatch]] = PlannedBatch

    config: Any
    indexer: Any
    linear_proj: Any
    rope: Any
    tp = ALONE  # the ranks among which the heads are divided
    cp = ALONE  # the ranks among which the tokens are divided
    check_ranks = True
    _mesh: Any = None  # the `LayerMesh` of `parallelize`
    _fp8_scales: Mapping[str, Any] = {}  # of a loaded FP8 checkpoint, which an export reuses
    _has_checked = False  # Only the first check waits for a GPU.
    _has_seen_positions = False  # likewise, under a plan
    _loaded = _loaded_state = 0  # digests of loaded shards, which the next check compares among the ranks
    _may_be_filled = False  # A load may have written into a state_dict in place, which calls no hook.

    def __init__(self, config: Any, kind: type[CheckedFields], device: Any) -> None:
        super().__init__()
        if not isinstance(config, kind):
            name, given = kind.__name__, type(config).__name__
            raise TypeError(f"config is a {given}; expected foveal.{name} (see {name}.from_hf)")
        self.config = config._copy_for_layer()
        check_gpu_sizes(self.config, device)
        self.indexer_mode = "sparse"
        if self.config.delay_wgrad_compute:  # The first backward may already be inside an optimizer's step.
            guard_optimizers()

    @property
    def indexer_mode(self) -> str:
        """Which keys the attention and the indexer's loss cover. It can change between any two calls.

        In "sparse", the default, both cover the selected keys. In "warmup", both cover all keys. In "frozen",
        the attention covers the selected keys, and there is no loss.
        """
        return self._indexer_mode

    @indexer_mode.setter
    def indexer_mode(self, mode: str) -> None:
        check_choice("indexer_mode", mode, INDEXER_MODES)
        self._indexer_mode = mode

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "config" and "config" in vars(self):
            self.config._check_replacement(value)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable, recurse: bool = True) -> Any:
        """`to`, `cuda` and `to_empty` all move a module through this method."""
        super()._apply(fn, recurse)
        for device in {weight.device for weight in self.parameters()}:
            check_gpu_sizes(self.config, device)
        return self

    def reset_parameters(self) -> None:
        """Initialises every weight anew, as is needed after `to_empty`."""
        for module in self.modules():
            if isinstance(module, (torch.nn.Linear, torch.nn.RMSNorm, torch.nn.LayerNorm)):
                module.reset_parameters()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        translate_state_dict(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _to_own_layout(self, weights: Weights) -> None:
        """Rearranges a checkpoint's weights, which have our names by now."""

    def _to_layout_of(self, naming: str, weights: Weights) -> None:
        """Rearranges our weights for export, before they are renamed."""

    def _ranks_of_one_replica(self) -> int:
        return self.tp.size

    @property
    def _shards(self) -> tensor_parallel.Shards:
        """The weights that are plain shards of a `tp_group`."""
        return {}

    def _head_axes(self) -> dict[str, int]:
        """The weights that tensor parallelism divides, by name, and the axis of each that has the heads."""
        raise NotImplementedError

    def _selection(self, batch: Batch, indices: Tensor) -> Tensor:
        """A caller's indices, as the layer's steps take them."""
        raise NotImplementedError

    def _read(
        self,
        global_length: int | None,
        hidden: Tensor,
        cu_seqlens: Tensor | None,
        seqused: Tensor | None,
        position_ids: Tensor | None,
        indices: Tensor | None,
        plan: ContextPlan | None = None,
    ) -> tuple[Batch, Tensor | None]:
        """A call's tokens and its selection, checked against those of the other ranks."""
        arguments = global_length, hidden, cu_seqlens, seqused, position_ids, indices
        if plan is None:
            return self._read_in_groups(*arguments, None)
        if not isinstance(plan, ContextPlan):
            raise TypeError(f"context must be a foveal.ContextPlan or None, got {torch.typename(plan)}")
        # The other ranks of the plan compare their inputs, and learn of a refusal, when they gather the keys.
        with sharing_refusals(plan.schedule.checked_ranks):
            return self._read_in_groups(*arguments, plan)

    def _check_plan(self, plan: ContextPlan, global_length: int | None) -> None:
        if self.cp.size > 1:
            raise ValueError(
                "the layer has a cp_group, which deals stripes; for context, build it without one"
            )
        if global_length is not None and global_length != plan.length:
            raise ValueError(f"global_length is {global_length}, but the plan has {plan.length} tokens")
        if self.tp.size > 1 and plan.ranks.size > 1 and not torch.compiler.is_compiling():
            tensor_parallel.check_apart(self.tp, plan.ranks.group, "the plan's group")

    def _read_in_groups(
        self,
        global_length: int | None,
        hidden: Tensor,
        cu_seqlens: Tensor | None,
        seqused: Tensor | None,
        position_ids: Tensor | None,
        indices: Tensor | None,
        plan: ContextPlan | None,
    ) -> tuple[Batch, Tensor | None]:
        """`_read`, checked against the ranks of the layer's own groups."""
        if self.tp.size > 1:
            tensor_parallel.check_wrappers(self)
        checks = bool(self.tp.number or self.cp.number) and self.check_ranks and not is_exporting()
        eager = checks and not torch.compiler.is_compiling()
        try:
            layout = None
            if plan is not None:
                self._check_plan(plan, global_length)
                global_length = plan.positions.shape[0]  # The layer's own groups have just this rank's share.
            if self._mesh is not None:
                hidden, layout = self._read_on_mesh(hidden, global_length, eager)
                whole = [gathered(x) for x in (cu_seqlens, seqused, position_ids, indices)]
                cu_seqlens, seqused, position_ids, indices = whole
            arguments = hidden, cu_seqlens, seqused, position_ids, self.config.hidden_size, self.rope, layout
            batch: Batch
            if plan is not None:
                batch = self._planned_batch(plan, position_ids, arguments)
            elif self.cp.size > 1:
                batch = StripedBatch(self.cp, global_length, *arguments)
            else:
                batch = Batch(*arguments)
                if global_length is not None:
                    whole_length(self.cp, batch.rows, batch.length, global_length)  # which checks it
            selection = None if indices is None else self._selection(batch, indices)
            if self._mesh is not None:
                self._mesh.check_weights(self)
        except (TypeError, ValueError):
            if eager and isinstance(hidden, Tensor):
                input_check.report_refusal(self.tp, self.cp, hidden.device)
            elif eager and self._mesh is not None:
                input_check.report_refusal(self.tp, self.cp, self.linear_proj.weight.device)
            raise
        if checks:
            loaded = checkpoints.digests(self) if eager else [0, 0, 0]
            wait = eager and (any(loaded) or not self._has_checked)
            call = batch, hidden, position_ids, selection
            input_check.check_input(self.tp, self.cp, *call, wait=wait, loaded=loaded)
            if wait:
                self._has_checked, self._loaded, self._loaded_state = True, 0, 0
                self._may_be_filled = False
        return batch, selection

    def _planned_batch(self, plan: ContextPlan, position_ids: Tensor | None, arguments: tuple) -> Batch:
        batch = self._PLANNED_BATCH(plan, *arguments)
        topk, mode = self.config.index_topk or 0, INDEXER_MODES.index(self._indexer_mode)
        batch.selecting = topk * len(INDEXER_MODES) + mode
        is_eager = not torch.compiler.is_compiling() and not is_exporting()
        if position_ids is not None and plan.schedule.checked_ranks.number and is_eager:
            on_gpu = position_ids.is_cuda
            if not (on_gpu and (self._has_seen_positions or torch.cuda.is_current_stream_capturing())):
                self._has_seen_positions = True
                batch.warn_of_local_positions(position_ids)
        return batch

    def _read_on_mesh(self, hidden: Tensor, global_length: Any, compare: bool) -> tuple[Tensor, Layout]:
        if global_length is None:
            try:
                return self._mesh.read(hidden, None, compare)
            except (TypeError, ValueError):
                if compare and self.cp.size > 1:  # The others of `cp_group` are about to ask for a shape.
                    self.cp.exchange([-1, -1])
                raise
        if not isinstance(global_length, torch.SymInt):
            check_size("global_length", global_length, least=0)
        return self._mesh.read(hidden, stripe_length(global_length, self.cp.rank, self.cp.size), compare)

    def _check_warmup(self) -> None:
        warms_up = self._indexer_mode == "warmup" and self.indexer is not None
        if warms_up and self.config.indexer_loss_coeff == 0 and self.training and torch.is_grad_enabled():
            _warn_of_idle_warmup()

    def _begin_delay(self, batch: Batch) -> None:
        """Gives the batch the handle under which its projections queue their weight gradients."""
        batch.handle = handle = self.weight_grads.new_handle(batch.hidden)
        if isinstance(handle, TracedHandle):  # Of all that the output depends on, this is the smallest.
            batch.ends = after_handle(batch.ends, handle.name)
        elif isinstance(handle, EagerHandle) and batch.padded:
            handle.trust(self, None, None)  # Zeroing the padding copies the input and the output's gradient.
        elif isinstance(handle, EagerHandle):
            handle.trust(self, batch.hidden, self.linear_proj)

    def _end_delay(self, batch: Batch, *results: Tensor) -> None:
        """Keeps a backward through the call's results from passing over the delayed gradients."""
        if isinstance(batch.handle, EagerHandle) and batch.handle.delays:
            refuse_named_weights(self, results)


@constant_under_compile
def _warn_of_idle_warmup() -> None:
    """A compiled call warns while it is traced."""
    warnings.warn(
        "indexer_mode is 'warmup', but indexer_loss_coeff is 0, so the indexer learns nothing; set "
        "layer.config.indexer_loss_coeff, such as to 1.0",
        stacklevel=1,
    )
