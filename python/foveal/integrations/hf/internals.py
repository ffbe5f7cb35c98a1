"""All that foveal takes from `transformers` and `accelerate` beyond their public interfaces.

tests/python/test_hf_internals.py tests each assumption, also in `make transformers-matrix`.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

_CHOOSE = "get_correct_attn_implementation"


def attention_of(config: Any) -> str:
    """The configuration's `attn_implementation`, for which there is no public getter."""
    return config._attn_implementation


def set_attention(config: Any, name: str) -> None:
    """The public `set_attn_implementation` would also change the parts of a model that are not patched."""
    config._attn_implementation = name


def is_quantized(config: Any) -> bool:
    return hasattr(config, "_is_quantized")


def device_hook(module: nn.Module) -> Any:
    """What `accelerate` has put on a module for a `device_map`, or None."""
    return module.__dict__.get("_hf_hook")


def forward_slot(module: nn.Module) -> str:
    """With a `device_map`, accelerate's `forward` moves the arguments and then calls the one it replaced."""
    return "forward" if device_hook(module) is None else "_old_forward"


def model_function(module: nn.Module, name: str) -> Any:
    """What has this name in the file of an attention module's class, or None. FSDP makes subclasses."""
    kind = next(each for each in type(module).__mro__ if each.__module__.startswith("transformers.models."))
    return getattr(sys.modules[kind.__module__], name, None)


def pairs_neighbours(module: nn.Module) -> bool:
    """Whether a latent attention's RoPE is interleaved. No option tells that Hy4's has been since 5.25, and
    that of its multimodal model from the start."""
    if model_function(module, "apply_rotary_pos_emb_interleave") is not None:
        return True
    return type(module).__name__.endswith("HYV4VLAttention")


def paged_window(cache: Any, layer: int) -> int | None:
    """The tokens in a layer's sliding window, as a paged cache keeps them."""
    window = cache.sliding_windows[layer]
    return None if window == 1 else window


def on_choosing_attention(name: str, callback: Callable[[Any], None]) -> None:
    """Calls `callback(model)` whenever a model chooses this attention, for which there is no hook."""
    from transformers import PreTrainedModel

    original = getattr(PreTrainedModel, _CHOOSE)
    original = getattr(original, "before_foveal", original)

    @functools.wraps(original)
    def choose(model: Any, *arguments: Any, **keywords: Any) -> str:
        chosen = original(model, *arguments, **keywords)
        if chosen == name:
            callback(model)
        return chosen

    choose.before_foveal = original  # type: ignore[attr-defined]
    setattr(PreTrainedModel, _CHOOSE, choose)


class ModelSource:
    """What the Python module that defines a model shows of its attention. No flag of a model tells it."""

    WRAPPED = "foveal_packs_images"  # an attribute of a `forward`

    def __init__(self, kind: type) -> None:
        modules = [getattr(sys.modules.get(base.__module__), "__dict__", {}) for base in kind.__mro__]
        ours = (each for each in modules if each.get("__name__", "").startswith("transformers.models."))
        names = next(ours, modules[0])
        self.uses_interface = "ALL_ATTENTION_FUNCTIONS" in names or "ALL_ATTENTION_FUNCTIONS" in modules[0]
        self.makes_masks = any(
            re.fullmatch("create_.*_mask", name) and value.__module__ == "transformers.masking_utils"
            for name, value in names.items()
        )
        # Each maps the names of the implementations that it knows to classes.
        self.tables = [value for name, value in names.items() if name.endswith("_ATTENTION_CLASSES")]
        self.attention_classes: list[Any] = [
            value
            for name, value in names.items()
            if "Attention" in name and isinstance(value, type) and issubclass(value, nn.Module)
            if value.__module__ == names["__name__"]
        ]

    @property
    def towers(self) -> list[Any]:
        """The attention classes that use `cu_seqlens` only to split their tokens, and pass keywords on."""
        return [kind for kind in self.attention_classes if _splits_images(kind.forward)]


@functools.cache
def _splits_images(forward: Callable) -> bool:
    if hasattr(forward, ModelSource.WRAPPED) or not forward.__module__.startswith("transformers.models."):
        return False
    parameters = list(inspect.signature(forward).parameters)
    if "cu_seqlens" not in parameters or parameters[1] != "hidden_states":
        return False
    try:
        source = inspect.getsource(forward)
    except OSError:
        return False
    before, _, branches = source.partition("if is_flash_attention_requested(self.config):")
    split = branches.partition("\n        else:\n")[2]
    return (
        "cu_seqlens" not in re.sub(r'(?s)def forward\(.*?:\n|""".*?"""', "", before)
        and "lengths = cu_seqlens[1:] - cu_seqlens[:-1]" in split
        and split.count("cu_seqlens") == 2
        and all(part in split for part in ("attention_mask=None", "is_causal=False", "**kwargs"))
    )
