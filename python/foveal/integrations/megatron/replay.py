"""Records and replays the selections of Megatron's `DSAttention`.

Megatron passes a layer nothing that names its micro-batch, and a pipeline runs other forwards before a
backward. So each call of the model leaves its selections on its output, and the gradient that arrives there
hands them to the layers for their recomputation.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn

from foveal.integrations.megatron.indexer import BACKENDS, Choice, IndexerCall
from foveal.integrations.selections import Chooser, Recorder, Replayer
from foveal.torch_internals import backward_pass, call_after_backward


@contextmanager
def record_selections(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Records the keys that a model's indexers select. A recomputation does not select again.

    Put it around the forward of one micro-batch. The backward may run after the `with` block.

    Args:
        model: The module that is called, such as a model chunk. Its layers run on foveal (see `enable`
            and `convert_spec`).

    Yields:
        A dictionary, which each call of the model fills anew. By the name of each attention module with an
        indexer, it has int32 [B, S, K]: for each of this rank's queries, its keys counted from the start of
        its document, and then -1.

    Example:
        `with foveal.megatron.record_selections(model) as selections: output = model(tokens, positions, mask)`
    """
    selections: dict[str, Tensor] = {}
    with _choosing(model, _indexers(model), partial(Recorder, selections)):
        yield selections


@contextmanager
def replay_selections(model: nn.Module, selections: Mapping[str, Tensor]) -> Iterator[None]:
    """Makes a model attend to the given keys, and take its sparse losses on them.

    Args:
        model: As in `record_selections`.
        selections: As `record_selections` yields them, in int32 or int64, in any order and on any device. A
            key that its query may not see is ignored.

    Example:
        `with foveal.megatron.replay_selections(model, selections): output = model(tokens, positions, mask)`
    """
    indexers = _indexers(model)
    replayer = Replayer(selections, indexers)
    with _choosing(model, indexers, lambda: replayer):
        yield


def _indexers(model: Any) -> dict[str, Choice]:
    """There may be none: a pipeline stage need not have a `DSAttention`."""
    from foveal.integrations.megatron import internals

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module, got {type(model).__name__}")
    indexers: dict[str, Choice] = {}
    layer: Any
    for name, layer in model.named_modules():
        if isinstance(layer, internals.DSAttention) and layer.indexer is not None:
            if layer.config.dsa_kernel_backend not in BACKENDS:
                raise ValueError(
                    f"{name or 'model'} does not run on foveal; call foveal.megatron.enable first"
                )
            indexers[name] = IndexerCall.install(layer, layer.indexer)
        elif isinstance(getattr(layer, "choice", None), Choice) and layer.indexer is not None:
            indexers[name] = layer.choice
    return indexers


@contextmanager
def _choosing(model: nn.Module, indexers: dict[str, Choice], make: Callable[[], Chooser]) -> Iterator[None]:
    if any(indexer.is_watched for indexer in indexers.values()):
        raise ValueError("the model's selections are being recorded or replayed already")
    running: list[_ModelCall] = []

    def enter(*_: Any) -> None:
        running[:] = [_ModelCall(indexers, make())]
        running[0].begin_forward()

    def leave(_: Any, __: Any, outputs: Any) -> None:
        if running:
            running.pop().end_forward(outputs)

    def watch(is_watched: bool) -> None:
        for indexer in indexers.values():
            indexer.is_watched = is_watched

    with ExitStack() as stack:
        stack.enter_context(model.register_forward_pre_hook(enter))
        stack.enter_context(model.register_forward_hook(leave, always_call=True))
        stack.callback(watch, False)
        watch(True)
        yield


class _ModelCall:
    """One forward of the model. The graph of its output keeps it alive."""

    def __init__(self, indexers: dict[str, Choice], chooser: Chooser) -> None:
        self._indexers, self._chooser = indexers, chooser
        self._backward = -1

    def begin_forward(self) -> None:
        for name, indexer in self._indexers.items():
            indexer.choose = partial(self._chooser.choose, name)

    def end_forward(self, outputs: Any) -> None:
        self._withdraw()
        for tensor in _tensors(outputs):
            if tensor.requires_grad:
                tensor.register_hook(self._begin_backward)

    def _begin_backward(self, _: Tensor) -> None:
        if self._backward != backward_pass():
            self._backward = backward_pass()
            for name, indexer in self._indexers.items():
                indexer.choose_again = partial(self._choose_again, name)
            call_after_backward(self._withdraw)

    def _choose_again(self, name: str, *arguments: Any) -> Tensor:
        self._indexers[name].choose_again = partial(_refuse_another, name)
        return self._chooser.choose(name, *arguments)

    def _withdraw(self) -> None:
        for indexer in self._indexers.values():
            indexer.choose = indexer.choose_again = None


def _refuse_another(name: str, *_: Any) -> NoReturn:
    raise RuntimeError(
        f"{name} is recomputed twice in one backward, and foveal cannot tell for which forward; record or "
        "replay the selections of every forward that this backward covers, and do not nest checkpoints"
    )


def _tensors(outputs: Any) -> Iterator[Tensor]:
    if isinstance(outputs, Tensor):
        yield outputs
    elif isinstance(outputs, (Mapping, list, tuple)):
        for each in outputs.values() if isinstance(outputs, Mapping) else outputs:
            yield from _tensors(each)
    elif hasattr(outputs, "__dataclass_fields__"):
        yield from _tensors([getattr(outputs, name) for name in outputs.__dataclass_fields__])
