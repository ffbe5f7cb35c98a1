"""Stands between a `DSAttention` and its indexer. The kernel hooks are not told which layer calls them."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foveal.layers import quantize_index
from foveal.torch_internals import backward_pass

# The indexer's precision is part of the back end's name, so that every copy of a configuration keeps it.
BACKENDS = {"foveal": None, "foveal_fp8": "fp8", "foveal_mxfp4": "mxfp4"}


class _Latest(threading.local):
    def __init__(self) -> None:
        self.choose: Callable[..., Tensor] | None = None
        self.recipe: str | None = None


_latest = _Latest()


def take_chooser() -> Callable[..., Tensor] | None:
    """What records or replays the selection of the indexer that has just run, if anything does."""
    choose, _latest.choose = _latest.choose, None
    return choose


def take_recipe() -> str | None:
    """By which the indexer that has just run rounded its queries and keys."""
    recipe, _latest.recipe = _latest.recipe, None
    return recipe


def loses_channel_order(config: Any) -> bool:
    """Whether Megatron applies the Hadamard rotation to channels in another order than a served model's."""
    return bool(config.dsa_indexer_rotate_activation and config.dsa_indexer_rope_interleaved)


class Choice:
    """Says who records or replays the selections of one layer, if anyone does."""

    is_watched = False  # inside `record_selections` or `replay_selections`
    choose: Callable[..., Tensor] | None = None  # during a call of the model in there
    choose_again: Callable[..., Tensor] | None = None  # during the backward of such a call

    def chooser(self) -> Callable[..., Tensor] | None:
        if self.choose is not None or not (self.is_watched or self.choose_again):
            return self.choose
        if backward_pass() >= 0:
            return self.choose_again
        self.choose_again = None  # A backward that raised has left it.
        if self.is_watched:
            raise ValueError(
                "a layer selects outside a call of the module whose selections are recorded or replayed; "
                "pass the module that you call, and call it as model(...)"
            )
        return None


class IndexerCall(Choice):
    """Replaces an indexer's `forward_before_topk`, which its layer calls just before it selects."""

    def __init__(self, layer: Any, indexer: Any) -> None:
        self.layer, self.indexer = layer, indexer
        self.replaced = vars(indexer).get("forward_before_topk")

    @classmethod
    def install(cls, layer: Any, indexer: Any) -> "IndexerCall":
        if not isinstance(vars(indexer).get("forward_before_topk"), cls):
            indexer.forward_before_topk = cls(layer, indexer)
        return indexer.forward_before_topk

    def __call__(self, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor, Tensor]:
        own = self.replaced or type(self.indexer).forward_before_topk.__get__(self.indexer)
        q, k, weights = own(*arguments, **keywords)
        _latest.choose = self.chooser()
        _latest.recipe = BACKENDS.get(self.layer.config.dsa_kernel_backend)
        return self._served(q), self._served(k), weights

    def _served(self, x: Tensor) -> Tensor:
        config = self.layer.config
        recipe = BACKENDS.get(config.dsa_kernel_backend)
        if recipe is None:
            return x
        if config.dsa_indexer_rope_interleaved and config.qk_pos_emb_head_dim:
            # Megatron's RoPE puts the even channels first. No score notices, but the rounding would.
            turned, rest = x.tensor_split([config.qk_pos_emb_head_dim], -1)
            x = torch.cat([torch.stack(turned.chunk(2, -1), -1).flatten(-2), rest], -1)
        return quantize_index(x, recipe, rotate=not config.dsa_indexer_rotate_activation)
