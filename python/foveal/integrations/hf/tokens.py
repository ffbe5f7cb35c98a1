"""The tokens of one call of a described layer: how they pass through its modules, and through its cache."""

from typing import Any

import torch
from torch import Tensor

from foveal.integrations.hf.borrowed import ContinuedBatch
from foveal.integrations.hf.patched import Call
from foveal.integrations.hf.refusals import refuse
from foveal.layers import rope


class Tokens(ContinuedBatch):
    """Unlike the steps of `foveal.layers`, it calls the model's norms, of which there are many kinds."""

    def __init__(self, call: Call, rotated: int) -> None:
        turns = call.position_embeddings if rotated else [call.hidden.detach()[..., :0]] * 2
        # Before 5.26, Qwen4 passes those of the cached tokens too.
        turns = [each[:, each.shape[1] - call.hidden.shape[1] :] for each in turns]
        super().__init__(call, rotated, turns)
        self.call = call

    def through(self, module: Any, x: Tensor) -> Tensor:
        """`module(x)`. A model in 16 bits may keep some of its modules in float32."""
        return module(x.float() if module.weight.dtype == torch.float32 else x).to(x.dtype)

    def scaled(self, scaling: Any, heads: Tensor) -> Tensor:
        """`heads` [T,H,W] under a module that multiplies each by a function of the token's position."""
        if (positions := self.call.position_ids) is None:
            refuse(f"{type(scaling).__name__} without position_ids")
        positions = self.call.queries.gather(positions.expand(self.padded_shape)).where(self.ends > 0, 0)
        return scaling(heads[None], positions[None], head_dim_first=False)[0]

    def with_cached(self, layer_idx: int, *states: Tensor | None) -> list[Any]:
        """Each of two states [T,W] of these tokens, preceded in each sequence by those of the cached ones.

        They are the cache's keys and values, of one head. So whatever reorders or crops it keeps them right.
        """
        call, given = self.call, [each for each in states if each is not None]
        if call.cache is None or not given:
            return list(states)
        rows = [call.queries.scatter(each, self.padded_shape)[:, None] for each in given]
        keys, values = *rows[:1], rows[1] if len(rows) > 1 else rows[0][..., :0]
        if call.continues:
            layer = call.cache.layers[layer_idx]
            for old, new in ((layer.keys, keys), (layer.values, values)):
                if old is None or old.shape[1:] != (1, call.cached, new.shape[3]):
                    refuse("a cache that was not filled by a patched model, such as that of prefix tuning")
        cached = list(call.cache.update(keys, values, layer_idx))
        if not call.continues:
            return list(states)
        return [None if each is None else call.keys.gather(cached.pop(0)[:, 0]) for each in states]


def rotate(x: Tensor, rotation: Tensor, *, start: int = 0, interleaved: bool = False) -> Tensor:
    """`foveal.layers.rope`, also for no channels, and for frequencies that are learnt."""
    width = rotation.shape[1]
    if width == 0:
        return x
    if not rotation.requires_grad:
        return rope(x, rotation, start=start, interleaved=interleaved)
    cos, sin = (rotation if x.dim() == 2 else rotation[:, None]).chunk(2, -1)
    before, pairs, after = x.split([start, width, x.shape[-1] - start - width], -1)
    axis = -1 if interleaved else -2
    a, b = pairs.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    return torch.cat([before, turned.to(x.dtype), after], -1)
