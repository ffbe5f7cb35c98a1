"""Reads the mask that `transformers` asks for as a window, padding and documents, without building it."""

import inspect
from collections.abc import Callable, Iterator
from traceback import walk_stack
from typing import Any, NoReturn

import torch
from torch import Tensor

_MASKING = "transformers.masking_utils"


def refuse(what: str) -> NoReturn:
    raise ValueError(f'attn_implementation="foveal" does not support {what}')


class Mask:
    """What a model hands its layers in place of a [B, 1, Sq, Sk] tensor.

    It is no tensor, so that a model which computes with its mask fails instead of misreading it. Nor is
    it a dataclass, which FSDP would copy for each layer.
    """

    def __init__(self, queries: int, keys: int, causal: bool = False, reach: int | None = None) -> None:
        self.queries, self.keys, self.causal = queries, keys, causal
        self.reach = reach  # The greatest distance from a query to a key that it sees.
        self.real: Tensor | None = None  # bool [B, Sk], if any key is padding.
        self.documents: Tensor | None = None  # [B, Sk]; tokens see only those with the same number.
        self.cache: Any = None  # The one that these keys go into.
        self.position_ids: Tensor | None = None  # For the layers that get none.
        self._results: dict = {}

    def once(self, function: Callable, *arguments: Any) -> Any:
        """`function(self, *arguments)`, kept so that only the first layer waits for the device."""
        # Tensors hash by identity, so an entry is found only by the very tensors that made it.
        key = function, *arguments
        if key not in self._results:
            self._results[key] = function(self, *arguments)
        return self._results[key]

    def _refuse_arithmetic(self, *_: Any) -> NoReturn:
        refuse("models that compute with the mask themselves; for DeepSeek's there is foveal.hf.patch")

    __getitem__ = __add__ = __radd__ = __and__ = __rand__ = __invert__ = _refuse_arithmetic

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f'the mask of attn_implementation="foveal" is not a tensor and has no {name!r}: '
            "static caches, and models that compute with the mask themselves, are not supported"
        )


def _factors(function: Callable) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and captured values of each rule in a conjunction of mask functions."""
    name = getattr(function, "__qualname__", type(function).__name__).partition(".")[0]
    if getattr(function, "__module__", None) != _MASKING:
        refuse(f"the custom mask function {name}")
    captured = dict(inspect.getclosurevars(function).nonlocals)
    if name == "and_masks":
        for factor in captured["mask_functions"]:
            yield from _factors(factor)
    else:
        yield name, captured


def _cache_and_positions() -> tuple[Any, Tensor | None]:
    """The arguments of `create_causal_mask`, read from its frame.

    It passes on neither, and an attention function never sees the cache, nor always the positions. Without
    them, packed documents might see one another.
    """
    frames = (frame for frame, _ in walk_stack(inspect.currentframe()))
    arguments = next((frame.f_locals for frame in frames if frame.f_globals.get("__name__") == _MASKING), {})
    if not {"past_key_values", "position_ids"} <= arguments.keys():
        refuse(
            f"a causal mask that {_MASKING} does not make from past_key_values and position_ids, as in 5.17"
        )
    return arguments["past_key_values"], arguments["position_ids"]


def describe_mask(
    *,
    q_length: int,
    kv_length: int,
    mask_function: Callable,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Mask:
    """The entry for `AttentionMaskInterface`. Its other arguments only say how to store a mask."""
    mask = Mask(q_length, kv_length)
    reaches, one_sided = [], False
    for name, captured in _factors(mask_function):
        if name == "causal_mask_function":
            mask.causal = True
            mask.cache, mask.position_ids = _cache_and_positions()
        elif name == "sliding_window_overlay":
            reaches.append(captured["sliding_window"] - 1)
            one_sided = True
        elif name == "sliding_window_bidirectional_overlay":
            reaches.append(captured["sliding_window"])
        elif name == "packed_sequence_mask_function" and mask.documents is None:
            mask.documents = captured["packed_sequence_mask"]
        elif name != "bidirectional_mask_function":
            refuse(f"chunked, blockwise or custom masks, and this model's mask uses {name}")
    mask.reach = min(reaches, default=None)
    if one_sided and not mask.causal:
        refuse("a one-sided sliding window without a causal mask")

    end = kv_offset + kv_length
    if (mask.causal or reaches) and q_offset + q_length != end:
        refuse(
            f"static caches: the last query is at {q_offset + q_length - 1}, and the last key at {end - 1}"
        )
    if attention_mask is not None:
        if attention_mask.dim() != 2 or attention_mask.shape[1] < end:
            refuse(f"an attention_mask of shape {list(attention_mask.shape)}: it must be [batch, {end}]")
        real = attention_mask[:, kv_offset:end].to(torch.bool)
        mask.real = None if real.all() else real
    return mask
