"""How the adapter refuses and warns, in eager mode and inside a compiled graph."""

import warnings
from typing import NoReturn

import torch
from torch import Tensor

from foveal.torch_internals import assert_on_device, constant_under_compile

# `transformers` takes any name that contains "flash" for FlashAttention's own package.
NAME = "foveal"
_PREFIX = 'attn_implementation="foveal" does not support '
_said: set[str] = set()


def refuse(what: str) -> NoReturn:
    raise ValueError(_PREFIX + what)


def refuse_model(model: object) -> NoReturn:
    refuse(
        f"{type(model).__name__}, which computes its attention itself instead of calling the attention "
        'interface of transformers. Give it "sdpa" or "eager"; for a part of a model, by a dict such as '
        'attn_implementation={"text_config": "foveal", "vision_config": "eager"}. If it has "sdpa", '
        "foveal.activate() runs that on foveal"
    )


def refuse_if(found: Tensor, what: str) -> None:
    """Refuses if any element is True. A compiled graph asserts it on the device, so as not to wait."""
    if torch.compiler.is_compiling():
        assert_on_device(~found.any(), (_PREFIX + what).replace('"', "'"))  # Inductor pastes it into C++.
    elif found.any():
        refuse(what)


@constant_under_compile
def warn(message: str) -> None:
    """Under `torch.compile` it warns while tracing, and leaves the graph whole."""
    warnings.warn(message, stacklevel=2)


@constant_under_compile
def warn_once(message: str) -> None:
    """Python's own record of warnings is lost whenever some library changes a filter."""
    if message not in _said:
        _said.add(message)
        warnings.warn(message, stacklevel=2)
