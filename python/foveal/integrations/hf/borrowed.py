"""What a layer's steps need to run over the modules, the tokens and the rotations of a model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foveal.integrations.hf.patched import Call
from foveal.integrations.hf.weights import check_tokenwise, plain_norm
from foveal.layers import Batch, Keys, Sequences


def borrow(module: Any, path: str, *names: str) -> list[Any]:
    """The module's projections and RMS norms of these names, checked, with None for any that it lacks.

    They are borrowed for one call, as PEFT may replace any module between two.
    """
    parts = []
    for name in names:
        if (part := getattr(module, name, None)) is not None:
            if name.endswith("norm"):
                part = plain_norm(part, f"{path}.{name}", "RMSNorm")
            check_tokenwise(part, f"{path}.{name}")
        parts.append(part)
    return parts


def with_options(config: Any, **options: Any) -> Any:
    """A layer's configuration for one call. Dynamo cannot trace `copy.copy`."""
    changed = object.__new__(type(config))
    for name in type(config).__dataclass_fields__:
        object.__setattr__(changed, name, getattr(config, name))
    for name, value in options.items():
        setattr(changed, name, value)
    return changed


def in_own_dtype(linear: Any, path: str) -> Callable[[Tensor], Tensor]:
    """`from_pretrained` keeps some projections in float32, in a model of float16."""
    check_tokenwise(linear, path)
    return lambda x: linear(x.float() if linear.weight.dtype == torch.float32 else x)


class ModelBatch(Batch):
    """The real tokens of a call, with the model's own cosines and sines."""

    def __init__(self, call: Call, rotated: int, turns: Sequence[Tensor]) -> None:
        queries = call.queries
        self.padded_shape = call.hidden.shape[0], call.hidden.shape[1]
        hidden = call.hidden if call.whole_rows else queries.gather(call.hidden)
        offsets = None if call.whole_rows else queries.offsets
        halves = [each[..., : rotated // 2] for each in turns]
        rotation = queries.gather(torch.cat(halves, -1).float().expand(*self.padded_shape, -1))
        super().__init__(hidden, offsets, None, None, hidden.shape[-1], rotation)
        self._call = call

    def choose(self, select: Callable[[], Tensor], visible: Keys) -> Tensor:
        return select() if self._call.choose is None else self._call.choose(self._call, select, visible)


class ContinuedBatch(ModelBatch):
    """Its ranges count the cached tokens too, of which the cache has one key each."""

    def __init__(self, call: Call, rotated: int, turns: Sequence[Tensor]) -> None:
        super().__init__(call, rotated, turns)
        queries, keys = call.queries, call.keys
        if call.continues:  # Each row is one sequence then, whose last keys are its queries.
            lengths = queries.offsets.diff()
            row = torch.repeat_interleave(lengths, output_size=len(self.ends))
            self.starts, self.ends = keys.offsets[row], self.ends + (keys.offsets - queries.offsets)[row + 1]
            self.sequences = Sequences(queries.offsets, keys.offsets)
