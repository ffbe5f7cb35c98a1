"""DeepSeek-V4's attention under a `ContextPlan`.

A rank pools the blocks that end in its own tokens, and shares those entries. Of the other ranks' tokens, it
receives only what its windows and its pools reach.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal.layers.context_parallel import PlannedBatch
from foveal.merge import merge_attention
from foveal.mla import mla_attention
from foveal.ops import core
from foveal.ops._operator import autocast
from foveal.parallel.halos import Halo


class HaloBatch(PlannedBatch):
    """Entries have the slots that they have in one process. Those that no token here sees hold zeros."""

    _pools: tuple[Halo, Tensor] | None = None  # with its rotation, for both compressors of a layer

    def all_index_keys(self, keys: Tensor) -> Tensor:
        return keys

    def entry_ranges(self, ratio: int) -> core.Keys:
        first = self.starts // ratio
        return core.Keys(None, first, first + (self.ends - self.starts) // ratio)

    def pool_blocks(
        self, pool: Callable[..., Tensor], inputs: tuple[Tensor, ...], ratio: int, reach: int
    ) -> Tensor:
        values, gates, rotation = inputs
        if self._pools is None:
            halo = Halo(self.plan, self.rows, reach, ratio, self.ends)
            self._pools = halo, halo.fetch(rotation)
        halo, rotation = self._pools
        members = halo.fetch(torch.cat([values, gates], 1)).chunk(2, 1)
        return halo.share_blocks(pool(*members, rotation, core.Keys(None, halo.starts, halo.ends)))


def halo_attention(
    weights: Any,
    batch: HaloBatch,
    config: Any,
    q: Tensor,
    kv: Tensor,
    entries: Tensor | None,
    selection: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`csa_attention` for this rank's queries."""
    window = min(config.sliding_window, max(batch.length, 1))
    halo = Halo(batch.plan, batch.rows, window, 1, batch.ends)
    near, ends = halo.fetch(kv), halo.own_ends
    starts = ends - (batch.ends - batch.starts).clamp_max(window)
    options = {"softmax_scale": weights.softmax_scale, "deterministic": config.deterministic}
    attend = partial(mla_attention, q, v_dim=config.head_dim, return_lse=True, **options)

    if entries is not None and selection is not None:
        recent = starts[:, None] + torch.arange(window, dtype=torch.int32, device=q.device)
        parts = recent.where(recent < ends[:, None], -1), (selection + halo.size).where(selection >= 0, -1)
        heads, lse = attend(torch.cat([near, entries]), torch.cat(parts, 1), learnable_sink=weights.sink)
    else:
        heads, lse = attend(near, starts=starts, ends=ends, learnable_sink=weights.sink)
        if entries is not None:  # As a list for each query, all the entries would take quadratic memory.
            _, first, last = batch.entry_ranges(config.compress_ratio)
            far, far_lse = attend(entries, starts=first, ends=last)
            heads, lse = merge_attention([heads, far], [lse.T, far_lse.T])
            lse = lse.T.contiguous()

    turned = core.rope(heads, batch.rotation, start=config.head_dim - config.qk_rope_head_dim, inverse=True)
    turned, by_group = autocast(turned, torch.unflatten(weights.group_proj, 0, (-1, config.o_lora_rank)))
    grouped = turned.view(q.shape[0], by_group.shape[0], by_group.shape[2])
    return torch.bmm(grouped.transpose(0, 1), by_group.mT).transpose(0, 1), lse.detach()
