"""Records the selections of a model's indexers, or replays them, whichever framework the model is of.

A recorded selection is int32 [B, S, K], and counts from the first key of the query's own sequence. So it
stays valid when the sequences are padded or packed in another way.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal.layers import Keys
from foveal.torch_internals import backward_pass, disable_compile

_UNUSED = 2**31 - 1  # sorts last


class Queries:
    """Those of one call of a layer: the last S columns of B rows, after `earlier` that are in a cache."""

    def __init__(self, shape: tuple[int, int], visible: Keys, earlier: int = 0) -> None:
        assert visible.starts is not None and visible.ends is not None
        self.shape, self.earlier = shape, earlier
        self.starts, self.counts = visible.starts[..., None], (visible.ends - visible.starts)[..., None]

    def gather(self, rows: Tensor) -> Tensor:
        """From [B, S, K] to the layout in which the layer takes a selection."""
        return rows

    def scatter(self, selection: Tensor) -> Tensor:
        """The inverse of `gather`."""
        return selection

    def absolute(self, selection: Tensor) -> Tensor:
        return (selection + self.starts).where(selection >= 0, -1)


class Recorder:
    """Serves one call of a model, and its recomputation, which gets the same selections again."""

    def __init__(self, selections: dict[str, Tensor]) -> None:
        self._selections = selections
        self._made: dict[str, Tensor] = {}

    @disable_compile
    def choose(self, name: str, select: Callable[[], Tensor], queries: Queries) -> Tensor:
        if name in self._made:
            if backward_pass() < 0:
                raise ValueError(f"{name} selects twice in one call of the model, but has one record")
            return queries.absolute(queries.gather(self._made[name]))
        selection = select()
        self._made[name] = rows = queries.scatter((selection - queries.starts).clamp_min_(-1))
        if queries.earlier:
            before = self._selections.get(name)
            if before is None or len(before) != len(rows) or before.shape[1] < queries.earlier:
                raise ValueError(
                    f"the cache has {len(rows)} rows of {queries.earlier} tokens, whose selections were not "
                    "all recorded; fill the cache inside record_selections"
                )
            rows = torch.cat([before[:, : queries.earlier], rows], 1)
        self._selections[name] = rows
        return selection


class Replayer:
    """Gives each layer its recorded selection, after checking that there is one for each of `names`."""

    def __init__(self, selections: Any, names: Collection[str]) -> None:
        if not isinstance(selections, Mapping):
            raise TypeError(f"selections must be a dictionary of tensors, got {type(selections).__name__}")
        if set(selections) != set(names):
            raise ValueError(f"selections has the layers {list(selections)}; expected {list(names)}")
        for name, rows in selections.items():
            if not isinstance(rows, Tensor) or rows.dtype not in (torch.int32, torch.int64):
                found = rows.dtype if isinstance(rows, Tensor) else f"a {type(rows).__name__}"
                raise TypeError(f"the selection of {name} is {found}; expected a tensor of int32 or int64")
        self._selections = dict(selections)

    def choose(self, name: str, select: Callable[[], Tensor], queries: Queries) -> Tensor:
        """A key that its query may not see, or that it has twice, becomes an unused slot."""
        rows, shape = self._selections[name], [queries.shape[0], queries.earlier + queries.shape[1]]
        shape += queries.starts.shape[1:-1]  # the groups, where each has a selection
        if list(rows.shape[:-1]) != shape:
            raise ValueError(
                f"the selection of {name} has shape {list(rows.shape)}; expected {shape} and then K, as the "
                "model's tokens are"
            )
        given = queries.gather(rows[:, queries.earlier :].to(queries.starts.device))
        ordered = given.where((given >= 0) & (given < queries.counts), _UNUSED).int().sort(-1).values
        repeats = pad(ordered[..., 1:] == ordered[..., :-1], (1, 0))
        return queries.absolute(ordered.masked_fill(repeats | (ordered == _UNUSED), -1))


Chooser = Recorder | Replayer
