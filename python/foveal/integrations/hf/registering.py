"""Registers foveal with `transformers`, and prepares each model that chooses it."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

from foveal.integrations.hf import describing
from foveal.integrations.hf.attention import attention, paged_attention
from foveal.integrations.hf.calls import watch
from foveal.integrations.hf.internals import ModelSource, attention_of, on_choosing_attention
from foveal.integrations.hf.refusals import NAME, refuse_model, warn_once

_TESTED = [f"5.{minor}" for minor in range(17, 28)]  # by `make transformers-matrix`


def register(*, exact_padding: bool | None = None) -> None:
    """Makes `attn_implementation="foveal"` available to `transformers` models.

    Args:
        exact_padding: If True, the outputs at padding positions equal eager attention's, for models that
            read them, such as ColBERT. Padded batches then run on the masked kernels. It holds for every
            model that is not patched. None leaves it as it is, which at first is False.

    Example:
        ```python
        import foveal
        from transformers import AutoModel, GPT2Config

        foveal.hf.register()
        config = GPT2Config(n_embd=64, n_head=2, n_layer=1)
        model = AutoModel.from_config(config, attn_implementation="foveal")
        ```
    """
    try:
        import transformers
    except ImportError as error:
        raise ImportError("foveal.hf needs transformers: install foveal's `transformers` extra") from error
    if exact_padding is not None:
        if not isinstance(exact_padding, bool):
            raise TypeError(f"exact_padding must be True, False or None, got {exact_padding!r}")
        describing.exact_padding = exact_padding
    _warn_if_untested(transformers.__version__)
    transformers.AttentionInterface.register(NAME, attention)
    transformers.AttentionInterface.register(f"paged|{NAME}", paged_attention)
    transformers.AttentionMaskInterface.register(NAME, describing.describe_mask)
    on_choosing_attention(NAME, _prepare)


def _warn_if_untested(version: str) -> None:
    """A patched layer would not notice that the `forward` which it replaces has come to compute otherwise."""
    if version.split(".")[:2] not in (release.split(".") for release in _TESTED):
        warnings.warn(
            f"foveal.hf is tested with transformers {_TESTED[0]} to {_TESTED[-1]}, and this is {version}: "
            "compare a batch with eager attention before training",
            stacklevel=3,
        )


def _prepare(model: Any) -> None:
    """Runs before the model builds its layers, or when it is switched to foveal."""
    name, source = type(model).__name__, ModelSource(type(model))
    if getattr(model.config, "attention_type", None) == "prob":  # Informer's, beside layers that call us
        refuse_model(model)
    if source.attention_classes and not source.uses_interface:
        if source.tables:
            refuse_model(model)
        warn_once(
            f"{name} computes its attention itself, so attn_implementation='foveal' has no effect on it"
        )
        if source.makes_masks:  # Whether this part of it does, only a call shows.
            setattr(model, describing.ATTENDS_ITSELF, True)
            watch(model)
        return
    for table in source.tables:
        own = table.setdefault(NAME, table.get("sdpa", table["eager"]))
        warn_once(f"{own.__name__} computes its attention itself, so only the other layers run on foveal")
    for kind in source.towers:
        kind.forward = _in_one_call(kind.forward)
    watch(model)


def _in_one_call(forward: Callable) -> Callable:
    """A vision tower splits its packed images, and attends to each in a call of its own, unless it runs on
    FlashAttention. This shows it one image, and sends the true offsets past it to the attention function."""
    place = list(inspect.signature(forward).parameters).index("cu_seqlens") - 1

    @functools.wraps(forward)
    def packed(self: Any, *arguments: Any, **keywords: Any) -> Any:
        offsets = arguments[place] if place < len(arguments) else keywords.get("cu_seqlens")
        if offsets is None or attention_of(self.config) != NAME:
            return forward(self, *arguments, **keywords)
        hidden = arguments[0] if arguments else keywords["hidden_states"]
        whole = torch.tensor([0, hidden.shape[-2]], dtype=offsets.dtype, device="cpu")
        if place < len(arguments):
            arguments = (*arguments[:place], whole, *arguments[place + 1 :])
        else:
            keywords["cu_seqlens"] = whole
        return forward(self, *arguments, **keywords, foveal_tower_offsets=offsets)

    setattr(packed, ModelSource.WRAPPED, True)
    return packed
