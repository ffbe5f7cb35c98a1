"""Brings the indexers' losses from the layers of a patched model to `outputs.loss`.

Values go up, and the gradient comes down by way of each layer's output. So it does not matter that reentrant
checkpointing builds no graph in the forward, or that FSDP holds a layer's weights only during its backward.
"""

from dataclasses import make_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal.integrations.hf.layout import Sequences
from foveal.integrations.hf.refusals import warn
from foveal.integrations.hf.wrapping import WrappedForward
from foveal.layers import attach_loss
from foveal.torch_internals import call_after_backward, constant_under_compile, disable_compile, is_full_graph

_ATTRIBUTE = "_foveal_forward"  # Others may wrap `forward` in turn.


def warn_of_lost_loss(advice: str) -> None:
    warn(f"indexer_loss_coeff is positive, but the indexers learn nothing: {advice}")


class IndexerLosses:
    """Those of one call of a model. It reaches the layers as a keyword, also when they are recomputed."""

    in_one_graph = False

    def __init__(self, targets: Tensor | None, all_targets: Tensor | int | None) -> None:
        """`targets` (bool [B, S]) are this micro-batch's share of `all_targets`, the step's labels."""
        self._targets, self._all_targets = targets, all_targets
        self._values: dict[str, Tensor] = {}
        self._gradient: Tensor | None = None

    def weights(self, sequences: Sequences, shape: tuple[int, int]) -> Tensor:
        """The factor on each real token's loss, float32 [T].

        They make a mean. Under gradient accumulation, each sequence's mean counts as much as its labels do
        in the language loss, so that the sum does not depend on how the step is cut into micro-batches.
        """
        offsets = sequences.offsets.long()
        count = shape[0] * shape[1] if sequences.tokens is None else len(sequences.tokens)
        places = torch.arange(count, device=offsets.device)  # In a compiled graph, the padding comes last.
        if self._targets is None or self._all_targets is None:
            return (places < offsets[-1]).float() / offsets[-1].clamp_min(1)
        targets = sequences.gather(self._targets.to(offsets.device).view(shape))
        labels, lengths = pad(targets.cumsum(0), (1, 0))[offsets].diff(), offsets.diff()
        whole = torch.as_tensor(self._all_targets, device=offsets.device).clamp_min(1)
        sequence = places.new_zeros(count + 1).index_add(0, offsets, torch.ones_like(offsets)).cumsum(0)[:-1]
        return pad(labels.float() / lengths / whole.flatten()[0], (1, 1))[sequence]

    def add(self, layer: str, out: Tensor, loss: Tensor) -> Tensor:
        """Returns the layer's output, a backward through which also differentiates its loss."""
        self._values[layer] = loss.detach()
        if loss.requires_grad:
            loss.register_hook(self._scale)
        return attach_loss(out, loss)

    def total(self, result: Tensor) -> Tensor:
        """The sum over the layers. It hangs on a `result` of the model, so its backward precedes theirs."""
        nothing = result[None][:0].sum(dtype=torch.float32)
        total = sum((value.to(nothing.device) for value in self._values.values()), nothing)
        if total.requires_grad:
            total.register_hook(self._begin_backward)
        return total

    def _begin_backward(self, gradient: Tensor) -> None:
        self._gradient = gradient
        call_after_backward(self._end_backward)

    def _end_backward(self) -> None:
        self._gradient = None

    def _scale(self, one: Tensor) -> Tensor:
        if self._gradient is not None:
            return self._gradient.to(one)
        warn_of_lost_loss("pass labels and use outputs.loss, or add outputs.indexer_loss to your own loss")
        return torch.zeros_like(one)


class _LossesInOneGraph(IndexerLosses):
    """Under `fullgraph=True` the whole backward is one node, so the losses can simply be added.

    A checkpointed layer may change no Python object, but it may write to a tensor.
    """

    in_one_graph = True

    def __init__(
        self, targets: Tensor | None, all_targets: Tensor | int | None, device: torch.device
    ) -> None:
        super().__init__(targets, all_targets)
        self._sum = torch.zeros((), dtype=torch.float32, device=device)

    def add(self, layer: str, out: Tensor, loss: Tensor) -> Tensor:
        self._sum.add_(loss.to(self._sum.device))
        return out

    def total(self, result: Tensor) -> Tensor:
        return self._sum.to(result.device) + result[None][:0].sum(dtype=torch.float32)


class ForwardWithLoss(WrappedForward):
    """Collects the indexers' losses in each call of a model, and adds them to its outputs."""

    enabled = False

    @classmethod
    def install(cls, model: Any, enabled: bool) -> None:
        if enabled and _ATTRIBUTE not in vars(model):
            model.forward = cls(model)
            setattr(model, _ATTRIBUTE, model.forward)
        if _ATTRIBUTE in vars(model):
            getattr(model, _ATTRIBUTE).enabled = enabled

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        forward = self.inner()
        if not self.enabled:
            return forward(*arguments, **keywords)
        in_one_graph = torch.compiler.is_compiling() and is_full_graph()
        losses = (_losses if in_one_graph else _losses_between_graphs)(
            self, arguments, keywords, in_one_graph
        )
        if losses is None:
            return forward(*arguments, **keywords)
        as_dict = keywords.pop("return_dict", None)
        outputs = forward(*arguments, **keywords, return_dict=True, foveal_losses=losses)
        join = _join if in_one_graph else _join_between_graphs
        return join(outputs, losses, self.model.config.return_dict if as_dict is None else as_dict)


def _losses(
    forward: ForwardWithLoss, arguments: tuple, keywords: dict[str, Any], in_one_graph: bool
) -> IndexerLosses | None:
    given = forward.by_name(arguments, keywords)
    labels, all_targets, targets = given.get("labels"), given.get("num_items_in_batch"), None
    if labels is None and not torch.is_grad_enabled():
        return None
    # Only the loss of a language model is divided by the number of items.
    if labels is not None and all_targets is not None and _generates(type(forward.model)):
        ignored, shifted = given.get("ignore_index", -100), given.get("shift_labels")
        targets = pad(labels[..., 1:] != ignored, (1, 0)) if shifted is None else shifted != ignored
    if in_one_graph:
        return _LossesInOneGraph(targets, all_targets, next(forward.model.parameters()).device)
    return IndexerLosses(targets, all_targets)


@constant_under_compile
def _generates(kind: Any) -> bool:
    return kind.can_generate()


def _join(outputs: Any, losses: IndexerLosses, as_dict: bool) -> Any:
    total = losses.total(outputs[0])
    if outputs.get("loss") is not None:
        outputs.loss = outputs.loss + total
    if not as_dict:
        return outputs.to_tuple()
    # Only a field survives the copies that DDP and accelerate make. In evaluation it stays a mere attribute,
    # as Trainer takes every field for a prediction.
    if torch.is_grad_enabled():
        _add_field(type(outputs))
        outputs = _WITH_FIELD[type(outputs)](**outputs)
    outputs.indexer_loss = total
    return outputs


_losses_between_graphs, _join_between_graphs = disable_compile(_losses), disable_compile(_join)
_WITH_FIELD: dict[type, type] = {}


@constant_under_compile
def _add_field(kind: type) -> None:
    if kind not in _WITH_FIELD:
        _WITH_FIELD[kind] = make_dataclass(
            kind.__name__, [("indexer_loss", Tensor | None, None)], bases=(kind,)
        )
