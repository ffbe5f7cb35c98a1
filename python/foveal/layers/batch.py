"""Brings batched, padded and packed input to one form, and results back to the caller's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foveal.delay.handle import MicrobatchHandle
from foveal.delay.linear import project
from foveal.key_selection import causal_ranges
from foveal.ops import core, csa_core
from foveal.ops._operator import autocast
from foveal.ops.sharding import is_dtensor
from foveal.parallel.layout import Layout
from foveal.parallel.ranks import ALONE

_HALF_DTYPES = (torch.bfloat16, torch.float16)

Arrival = Callable[[], Tensor]
"""Waits for rows that may come from other ranks. What runs before it is called hides their transfer."""


class Batch:
    """The tokens of a call along one axis: `hidden` is [T, width], with zeros for padding.

    Token t sees the keys from `starts[t]` up to `ends[t]`. A subclass brings in keys from elsewhere: from the
    other ranks under context parallelism, or from a model's cache.

    Args:
        hidden, cu_seqlens, seqused, position_ids: As `AbsorbedMLA.forward` takes them.
        width: The model's `hidden_size`.
        rope: A `Rope`, or a ready table: float32 [T,R], with each token's R/2 cosines and then its R/2 sines.
        layout: Under sequence parallelism `hidden` alone is this rank's slice of the tokens, which this
            describes.
    """

    ranks = ALONE  # among which each row is divided
    handle: MicrobatchHandle | None = None  # under which the projections defer their weight gradients
    checked_zero: Tensor | None = None  # a result of the ranks' input check, which is never empty

    def __init__(
        self,
        hidden: Tensor,
        cu_seqlens: Tensor | None,
        seqused: Tensor | None,
        position_ids: Tensor | None,
        width: int,
        rope: core.Rope | Tensor,
        layout: Layout | None = None,
    ) -> None:
        _check_tensors(hidden, cu_seqlens=cu_seqlens, seqused=seqused, position_ids=position_ids)
        if hidden.dim() not in (2, 3) or hidden.shape[-1] != width:
            raise ValueError(
                f"hidden has shape {list(hidden.shape)}; expected [B, S, {width}] or [T, {width}]"
            )
        (packed,) = autocast(hidden.flatten(0, -2))
        if packed.dtype not in _HALF_DTYPES and (packed.dtype != torch.float32 or packed.is_cuda):
            raise TypeError(
                f"hidden is {hidden.dtype} on {hidden.device}; "
                "expected bfloat16 or float16 (or float32, on the CPU or under autocast)"
            )
        self.layout = layout = Layout() if layout is None else layout
        self.shape, self._own_shape = layout.whole_shape(hidden), hidden.shape[:-1]
        self.rows = rows = self.shape[0] if hidden.dim() == 3 else 1
        self.length = length = self._whole_length()
        self.padded = cu_seqlens is not None or seqused is not None
        if cu_seqlens is None:
            cu_seqlens = torch.arange(rows + 1, dtype=torch.int32, device=hidden.device) * length
            self._row_starts = cu_seqlens[:-1, None, None] if hidden.dim() == 3 else None
        elif rows == 1:
            self._row_starts = None
        else:
            raise ValueError(
                f"hidden has shape {list(hidden.shape)}; "
                f"with cu_seqlens, expected [T, {width}] or [1, T, {width}]"
            )

        self.sequences = core.Sequences(cu_seqlens, cu_seqlens, seqused, seqused)
        self.starts, self.ends = self._own(*causal_ranges(cu_seqlens, rows * length, seqused=seqused))
        if not isinstance(rope, Tensor):
            ids = None if position_ids is None else self._positions(position_ids)
            rope = core.rope_table(self.starts, self.ends, ids, rope)
        self.rotation = rope
        self.hidden = core.zero_padding(packed, layout.own(self.ends)) if self.padded else packed

    @property
    def causal(self) -> core.Keys:
        return core.Keys(starts=self.starts, ends=self.ends)

    def early(self, limit: int) -> core.EarlyTokens:
        """As many leading tokens as the shapes show to be among the first `limit` of their sequences."""
        count, length = self.ends.shape[0], self.shape[-1]
        if length <= limit or count == 0:
            return core.EarlyTokens(self.sequences, count, length)
        return core.EarlyTokens(self.sequences, limit, limit)

    def reach(self, tokens: int) -> int:
        """A bound on the keys of a row that so many of its leading tokens here see."""
        return tokens

    def loss_weights(self, coefficient: float, mean: bool) -> Tensor:
        """float32 [T], each token's factor in the indexer's loss."""
        return core.loss_weights(self.ends, coefficient, mean)

    def project_hidden(self, projection: Any, hidden: Tensor) -> Tensor:
        """A projection of all tokens, given `self.hidden` or a detached alias of it."""
        return self.layout.join(project(projection, hidden, self.handle))

    def all_latent_rows(self, kv: Tensor) -> Tensor:
        """The rows that `starts` and `ends` count, given these tokens' own. A cache has further ones."""
        return kv

    def all_index_keys(self, keys: Tensor) -> Tensor:
        """The same for the indexer's keys."""
        return keys

    def send_latent_rows(self, kv: Tensor) -> Arrival:
        """`all_latent_rows` in two steps, between which the rows may travel."""
        return _arrived(self.all_latent_rows(kv))

    def send_index_keys(self, keys: Tensor) -> Arrival:
        """The same for `all_index_keys`."""
        return _arrived(self.all_index_keys(keys))

    def send_window(self, kv: Tensor, window: int) -> Arrival:
        """The keys that these tokens' windows reach, given their own."""
        return _arrived(kv)

    def send_entries(self, entries: Tensor) -> Arrival:
        """The entries that `entry_ranges` count, given those of `pool_blocks`."""
        return _arrived(entries)

    def entry_ranges(self, ratio: int) -> core.Keys:
        """The slots of the blocks of `ratio` tokens that are complete at each token."""
        return csa_core.entry_ranges(self.causal, ratio)

    def pool_blocks(
        self, pool: Callable[..., Tensor], inputs: tuple[Tensor, ...], ratio: int, reach: int
    ) -> Tensor:
        """The entries of these tokens' blocks. A pool has the `reach` tokens up to the end of its block."""
        return pool(*inputs, self.causal)

    def choose(self, select: Callable[[], Tensor], visible: core.Keys) -> Tensor:
        """The selection among the `visible` keys. A model may replay one, and not call `select`."""
        return select()

    def expanded_attention(
        self, scores: core.Scores, v_up: Tensor, deterministic: bool
    ) -> tuple[Tensor, Tensor]:
        return core.expanded_attention(scores, v_up, self.sequences, deterministic=deterministic)

    def unpack(self, out: Tensor) -> Tensor:
        out = core.zero_padding(out, self.layout.own(self.ends)) if self.padded else out
        return out.view(*self._own_shape, out.shape[1])

    def check_indices(self, indices: Tensor) -> None:
        _check_tensors(self.hidden, indices=indices)
        if indices.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"indices is {indices.dtype}; expected int32 or int64")
        if indices.shape[:-1] != self.shape:
            raise ValueError(
                f"indices has shape {list(indices.shape)}; expected {list(self.shape)} and then K"
            )

    def pack_indices(self, indices: Tensor) -> Tensor:
        """A caller's selection as int32 [T,K]. A key that its query may not see becomes an unused slot."""
        self.check_indices(indices)
        if self._row_starts is not None:
            indices = indices + self._row_starts
        indices = indices.flatten(0, -2)
        visible = (indices >= self.starts[:, None]) & (indices < self.ends[:, None])
        return indices.where(visible, -1).int()

    def unpack_indices(self, indices: Tensor) -> Tensor:
        """In a batch [B,S], they count from the start of each row."""
        indices = indices.view(*self.shape, indices.shape[1])
        return indices if self._row_starts is None else (indices - self._row_starts).clamp_min_(-1)

    def _whole_length(self) -> int:
        """Of a row, on all ranks together."""
        return self.shape[-1]

    def _own(self, *values: Tensor) -> tuple[Tensor, ...]:
        """Of values for each token of the whole rows, those of these tokens."""
        return values

    def _positions(self, ids: Tensor | None) -> Tensor | None:
        if ids is None:
            return None
        length = self.shape[-1]
        if ids.shape == (1, length):
            ids = ids[0]
        if ids.shape != self.shape and ids.shape != (length,):
            raise ValueError(f"position_ids has shape {list(ids.shape)}; expected {list(self.shape)}")
        return ids.expand(self.shape).flatten()


def _arrived(rows: Tensor) -> Arrival:
    return lambda: rows


def _check_tensors(hidden: Any, **optional: Any) -> None:
    if not isinstance(hidden, Tensor):
        raise TypeError(f"hidden must be a tensor, got {type(hidden).__name__}")
    if type(hidden) is not Tensor and is_dtensor(hidden):
        raise TypeError("hidden is a DTensor, which a layer takes only after foveal.parallelize(layer, mesh)")
    for name, value in optional.items():
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor or None, got {type(value).__name__}")
        if value is not None and value.device != hidden.device:
            raise ValueError(f"{name} is on {value.device}; expected the device of hidden, {hidden.device}")
