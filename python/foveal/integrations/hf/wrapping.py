"""Wraps the `forward` of a model, to hand its layers a keyword.

A hook would not do, as some wrappers call `forward` directly. Activation checkpointing keeps the keyword, so
a recomputation gets it too.
"""

import inspect
from functools import partial
from types import MethodType
from typing import Any

from foveal.torch_internals import constant_under_compile


class WrappedForward:
    def __init__(self, model: Any) -> None:
        self.model, self.replaced = model, vars(model).get("forward")

    @property
    def __wrapped__(self) -> Any:
        """`generate` and `Trainer` read the signature through this."""
        return self.replaced or MethodType(type(self.model).forward, self.model)

    def inner(self) -> Any:
        """The same for a call. Dynamo makes no methods."""
        return self.replaced or partial(type(self.model).forward, self.model)

    def by_name(self, arguments: tuple, keywords: dict[str, Any]) -> dict[str, Any]:
        innermost = self
        while isinstance(innermost.replaced, WrappedForward):
            innermost = innermost.replaced
        foreign = innermost.replaced
        names = inspect.signature(foreign).parameters if foreign else _names(type(self.model))
        return {**dict(zip(names, arguments, strict=False)), **keywords}


class ForwardWithPositions(WrappedForward):
    """For a model that does not pass its `position_ids` on, which may be all that parts its documents."""

    _ATTRIBUTE = "_foveal_positions"  # Others may wrap `forward` in turn.

    @classmethod
    def install(cls, model: Any) -> None:
        if cls._ATTRIBUTE not in vars(model):
            model.forward = cls(model)
            setattr(model, cls._ATTRIBUTE, model.forward)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        positions = self.by_name(arguments, keywords).get("position_ids")
        return self.inner()(*arguments, **keywords, foveal_positions=positions)


@constant_under_compile
def _names(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]
