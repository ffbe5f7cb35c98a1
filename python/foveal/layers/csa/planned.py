"""DeepSeek-V4's attention under a `ContextPlan`.

A rank pools the blocks that end in its own tokens, and shares those entries. Of the other ranks' tokens, it
receives only what its windows and its pools reach.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foveal.layers.batch import Arrival
from foveal.layers.context_parallel import PlannedBatch
from foveal.merge import merge_attention
from foveal.ops import core, mla
from foveal.ops._operator import autocast
from foveal.parallel.halos import Halo


class HaloBatch(PlannedBatch):
    """Entries have the slots that they have in one process. Those that no token here sees hold zeros."""

    window: Halo
    _pools: tuple[Halo, Tensor] | None = None  # with its rotation, for both compressors of a layer

    def send_window(self, kv: Tensor, window: int) -> Arrival:
        self.window = Halo(self.plan, self.rows, min(window, max(self.length, 1)), 1, self.ends)
        return self.window.fetch(kv)

    def send_entries(self, entries: Tensor) -> Arrival:
        assert self._pools is not None
        return self._pools[0].share_blocks(entries)

    def send_index_keys(self, keys: Tensor) -> Arrival:
        assert self._pools is not None
        return self._pools[0].share_blocks(keys, self.selecting)

    def entry_ranges(self, ratio: int) -> core.Keys:
        first = self.starts // ratio
        return core.Keys(None, first, first + (self.ends - self.starts) // ratio)

    def pool_blocks(
        self, pool: Callable[..., Tensor], inputs: tuple[Tensor, ...], ratio: int, reach: int
    ) -> Tensor:
        values, gates, rotation = inputs
        if self._pools is None:
            halo = Halo(self.plan, self.rows, reach, ratio, self.ends)
            self._pools = halo, halo.fetch(rotation)()
        halo, rotation = self._pools
        members = halo.fetch(torch.cat([values, gates], 1))().chunk(2, 1)
        return pool(*members, rotation, core.Keys(None, halo.starts, halo.ends))


def halo_attention(
    weights: Any,
    batch: HaloBatch,
    config: Any,
    q: Tensor,
    near: Tensor,
    entries: Tensor | None,
    selection: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`csa_attention` for this rank's queries. `near` is what `batch.send_window` has brought."""
    halo, window = batch.window, min(config.sliding_window, max(batch.length, 1))
    ends = halo.own_ends
    starts = ends - (batch.ends - batch.starts).clamp_max(window)
    q, near = autocast(q, near)
    options = weights.softmax_scale, config.head_dim, config.deterministic

    if entries is None:
        heads, lse = mla.forward(q, near, None, starts, ends, weights.sink, *options)
    elif selection is None:
        _, first, last = batch.entry_ranges(config.compress_ratio)
        operands = q, near, entries.to(q.dtype), weights.sink
        heads, lse = _TwoRanges.apply(*operands, starts, ends, first, last, options)
    else:
        recent = starts[:, None] + torch.arange(window, dtype=torch.int32, device=q.device)
        parts = recent.where(recent < ends[:, None], -1), (selection + halo.size).where(selection >= 0, -1)
        rows = torch.cat([near, entries.to(q.dtype)])
        heads, lse = mla.forward(q, rows, torch.cat(parts, 1), None, None, weights.sink, *options)

    turned = core.rope(heads, batch.rotation, start=config.head_dim - config.qk_rope_head_dim, inverse=True)
    turned, by_group = autocast(turned, torch.unflatten(weights.group_proj, 0, (-1, config.o_lora_rank)))
    grouped = turned.view(q.shape[0], by_group.shape[0], by_group.shape[2])
    return torch.bmm(grouped.transpose(0, 1), by_group.mT).transpose(0, 1), lse.detach()


class _TwoRanges(torch.autograd.Function):
    """Attends to a range of the window's rows and a range of entries, whose lists would be quadratic.

    Given the output and the LSE of the whole, each range's backward is its part of the whole's.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, near: Tensor, entries: Tensor, sink: Tensor, *rest: Any
    ) -> tuple[Tensor, Tensor]:
        starts, ends, first, last, ctx.options = rest
        recent, recent_lse = mla.forward(q, near, None, starts, ends, sink, *ctx.options)
        far, far_lse = mla.forward(q, entries, None, first, last, None, *ctx.options)
        out, lse = merge_attention([recent, far], [recent_lse.T, far_lse.T])
        lse = lse.T.contiguous()
        ctx.save_for_backward(out, lse, q, near, entries, sink, starts, ends, first, last)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, q, near, entries, sink, starts, ends, first, last = ctx.saved_tensors
        whole = out, lse, dout, None, q
        dq, dnear, dsink = mla.backward(*whole, near, None, starts, ends, sink, *ctx.options)
        far_dq, dentries, _ = mla.backward(*whole, entries, None, first, last, None, *ctx.options)
        return dq.add_(far_dq), dnear, dentries, dsink, *[None] * 5
