"""Records and replays the selections of a patched model.

Each call of the model hands its layers a keyword. Activation checkpointing keeps that, so a recomputation
finds the selections of its own forward, even after the `with` block has ended.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn

from foveal.integrations.hf.internals import forward_slot
from foveal.integrations.hf.patched import Call, PatchedAttention
from foveal.integrations.hf.wrapping import WrappedForward
from foveal.integrations.selections import Chooser, Queries, Recorder, Replayer
from foveal.layers import Keys
from foveal.torch_internals import disable_compile


@contextmanager
def record_selections(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Records the keys that a patched model's indexers select. A recomputation does not select again.

    A call that continues a cache extends the record, as in `generate`. Any other call replaces it.

    Args:
        model: A model that `patch` has taken over, or a module that holds one.

    Yields:
        A dictionary, which the model's calls fill. By the name of each attention module with an indexer, it
        has int32 [B, S, K]: the keys of each token, counted from the start of its document without the
        padding, and then -1. They are blocks where a model selects those, and for DeepSeek-V4 compressed
        entries. MiniMax-M3 has a selection for each key head, [B, S, Hk, K].

    Example:
        ```python
        import torch, foveal
        from transformers import AutoModel, DeepseekV32Config

        sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 100, "q_lora_rank": 32}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "index_n_heads": 4}
        config = DeepseekV32Config(num_hidden_layers=1, index_topk=4, **sizes, **heads)
        model, tokens = foveal.hf.patch(AutoModel.from_config(config)), torch.randint(100, (2, 12))

        with torch.no_grad(), foveal.hf.record_selections(model) as selections:
            model(tokens)
        assert selections["layers.0.self_attn"].shape == (2, 12, 4)
        with foveal.hf.replay_selections(model, selections):
            model(tokens).last_hidden_state.sum().backward()
        ```
    """
    selections: dict[str, Tensor] = {}
    with _ForwardWithChoosers(model).installed(partial(Recorder, selections)):
        yield selections


@contextmanager
def replay_selections(model: nn.Module, selections: Mapping[str, Tensor]) -> Iterator[None]:
    """Makes a patched model attend to the given keys, and take its indexers' losses on them.

    The backward may run after the `with` block. `record_selections` has an example.

    Args:
        model: As in `record_selections`.
        selections: As `record_selections` yields them, in int32 or int64, in any order and on any device. B
            and S are those of the model's input. A key that its token may not see is ignored.
    """
    forward = _ForwardWithChoosers(model)
    with forward.installed(Replayer(selections, forward.paths)):
        yield


class _ForwardWithChoosers(WrappedForward):
    """Wraps the `forward` of the innermost model that has all the indexers, which every call goes through."""

    def __init__(self, model: Any) -> None:
        from transformers import PreTrainedModel

        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
        layers = _selecting_layers(model)
        if not layers:
            raise ValueError(f"{type(model).__name__} has no indexer that foveal.hf.patch has taken over")
        if any(layer.indexer_mode == "warmup" for layer in layers):
            raise ValueError("indexer_mode is 'warmup', in which the attention selects nothing")
        parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
        parts = [part for part in parts if _selecting_layers(part) == layers]
        if not parts:
            raise ValueError(f"{type(model).__name__} is not one whole patched model, nor holds just one")
        super().__init__(parts[-1])
        self.paths = [layer.path for layer in layers]
        if isinstance(self.replaced, _ForwardWithChoosers) and self.replaced.source is not None:
            raise ValueError("the model's selections are being recorded or replayed already")
        self.source: Replayer | Callable[[], Recorder] | None = None
        self._refusals = ExitStack()

    @contextmanager
    def installed(self, source: Replayer | Callable[[], Recorder]) -> Iterator[None]:
        self.source, self.model.forward = source, self
        try:
            yield
        finally:
            self.source = None  # If another wrapper has been put around this one, it stays, and does nothing.
            self._refusals.close()
            if vars(self.model).get("forward") is self:
                del self.model.forward
                if self.replaced is not None:
                    self.model.forward = self.replaced

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model is outside the `with` block."""
        return vars(self) | {"source": None, "_refusals": None}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        forward = self.inner()
        if self.source is None:
            return forward(*arguments, **keywords)
        if isinstance(self.source, Replayer):
            choosers = {path: partial(_choose, self.source, path) for path in self.paths}
        else:
            recorder = self.source()
            choosers = {path: partial(self._record, recorder, path) for path in self.paths}
        return forward(*arguments, **keywords, foveal_choosers=choosers)

    @disable_compile
    def _record(self, recorder: Recorder, path: str, call: Call, *rest: Any) -> Tensor:
        cache = call.cache
        if cache is not None and self.source is not None and "reorder_cache" not in vars(cache):
            cache.reorder_cache = _refuse_beams
            self._refusals.callback(delattr, cache, "reorder_cache")
        return _choose(recorder, path, call, *rest)


class _RealQueries(Queries):
    """A patched layer leaves the padding out."""

    def __init__(self, call: Call, visible: Keys) -> None:
        super().__init__((call.hidden.shape[0], call.hidden.shape[1]), visible, call.cached)
        self._sequences = call.queries

    def gather(self, rows: Tensor) -> Tensor:
        return self._sequences.gather(rows)

    def scatter(self, selection: Tensor) -> Tensor:
        return self._sequences.scatter(selection + 1, self.shape) - 1


def _choose(chooser: Chooser, path: str, call: Call, select: Callable[[], Tensor], visible: Keys) -> Tensor:
    return chooser.choose(path, select, _RealQueries(call, visible))


def _selecting_layers(model: nn.Module) -> list[PatchedAttention]:
    forwards = (vars(module).get(forward_slot(module)) for module in model.modules())
    return [each for each in forwards if isinstance(each, PatchedAttention) and each.selects]


def _refuse_beams(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "beam search reorders the rows whose selections are being recorded; record a forward over its result"
    )
