"""Remembers the arguments of the running model, which `transformers` gives to no mask function.

Many layers get no positions either, and no attention function gets the cache. Without them, packed documents
might see one another.
"""

import inspect
import threading
from functools import partial
from typing import Any

from torch import Tensor, nn

from foveal.integrations.hf.internals import attention_of
from foveal.integrations.hf.refusals import NAME
from foveal.torch_internals import forward_pre_hooks

PACKED = "foveal_is_packed"  # an attribute of a cache


class ModelCall:
    """One call of a `PreTrainedModel`, perhaps inside that of an `outer` one."""

    def __init__(self, model: Any, arguments: dict[str, Any], outer: "ModelCall | None") -> None:
        self.model, self.outer = model, outer
        tokens = arguments.get("input_ids")
        self.tokens = arguments.get("inputs_embeds") if tokens is None else tokens
        self.shape_of_ids = tuple(tokens.shape) if isinstance(tokens, Tensor) else None
        self.attention_mask = arguments.get("attention_mask")
        self.position_ids = arguments.get("position_ids")
        self.offsets = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
        cache = arguments.get("past_key_values")
        self.cache = arguments.get("cache") if cache is None else cache  # The latter is its name since 5.24.
        self.has_encoder_states = arguments.get("encoder_hidden_states") is not None
        self.is_packed: Tensor | bool | None = None  # for the cache that the call begins
        self.causal_mask: Any = None  # for the patched layers of a model that asks for none
        self.tensor_masks: list[tuple] = []  # the latest ones, each with what has been found out about it

    @property
    def outermost(self) -> "ModelCall":
        return self if self.outer is None else self.outer.outermost


class _Running(threading.local):
    def __init__(self) -> None:
        self.call: ModelCall | None = None


_running = _Running()


def running_call() -> ModelCall | None:
    """The innermost one. There is none while a checkpoint is recomputed."""
    return _running.call


def watch(model: nn.Module) -> None:
    """Hooks each `PreTrainedModel` in the model, once."""
    from transformers import PreTrainedModel

    for part in model.modules():
        hooks = forward_pre_hooks(part).values()
        if isinstance(part, PreTrainedModel) and all(
            getattr(hook, "func", None) is not _enter for hook in hooks
        ):
            names = tuple(inspect.signature(type(part).forward).parameters)[1:]
            part.register_forward_pre_hook(partial(_enter, names), with_kwargs=True)
            part.register_forward_hook(_leave, always_call=True)


def _enter(names: tuple[str, ...], model: Any, arguments: tuple, keywords: dict[str, Any]) -> None:
    if attention_of(model.config) == NAME:
        _running.call = ModelCall(
            model, {**dict(zip(names, arguments, strict=False)), **keywords}, _running.call
        )


def _leave(model: Any, _: tuple, outputs: Any) -> None:
    from transformers.cache_utils import Cache

    call = _running.call
    if call is None or call.model is not model:
        return
    _running.call = call.outer
    call.tensor_masks = []
    if call.is_packed is not None:
        results = (
            outputs.values() if isinstance(outputs, dict) else outputs if isinstance(outputs, tuple) else ()
        )
        for result in (call.cache, *results):
            if isinstance(result, Cache):
                setattr(result, PACKED, call.is_packed)
    call.cache = call.tokens = None  # A checkpoint keeps the call, through its mask.
