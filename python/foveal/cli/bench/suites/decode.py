"""A step of decoding: a few queries on a long cache, which memory bounds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import foveal
from foveal.cli.bench.accuracy import relative_error
from foveal.cli.bench.case import Case, Checker, Implementation, Passes, Tensors, normal
from foveal.compat import flash_attn

TITLE = "Decoding"
_FORWARD = ("forward",)


def _forward(call: Callable[[], Any]) -> Passes:
    return {"forward": lambda: {"out": call()}}


@dataclass(frozen=True)
class Decoding(Case):
    batch: int
    keys: int
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    queries: int = 1
    page: int | None = None  # the tokens of a page, if the cache has shuffled pages

    def description(self) -> str:
        queries = f"{self.batch} x {self.queries} {'query' if self.queries == 1 else 'queries'}"
        pages = f", pages of {self.page}" if self.page else ""
        heads = f"{self.heads}:{self.kv_heads} heads of {self.head_dim}"
        return f"{queries} on {self.keys:,} keys, {heads}{pages}"

    def operations(self) -> dict[str, float]:
        pairs = self.queries * (2 * self.keys - self.queries + 1) // 2
        return {"forward": 4 * self.batch * self.heads * pairs * self.head_dim}

    def inputs(self, device: torch.device) -> Tensors:
        page = self.page or self.keys
        pages = self.batch * self.keys // page
        order = torch.randperm(pages, device=device) if self.page else torch.arange(pages, device=device)
        return {
            "q": normal(device, self.batch, self.queries, self.heads, self.head_dim),
            "k": normal(device, pages, page, self.kv_heads, self.head_dim),
            "v": normal(device, pages, page, self.kv_heads, self.head_dim),
            "table": order.int().view(self.batch, -1),
            "lengths": torch.full((self.batch,), self.keys, dtype=torch.int32, device=device),
        }

    def implementations(self, device_type: str) -> list[Implementation]:
        def cached(name: str, package: str, **options: Any) -> Implementation:
            return Implementation(name, partial(self.bind_kvcache, package, **options), _FORWARD, package)

        found = [cached("foveal", "foveal"), cached("foveal-unsplit", "foveal", num_splits=1)]
        if not self.page:
            found.append(Implementation("foveal-func", self.bind_function, _FORWARD, "foveal"))
            found.append(Implementation("fa4", self.bind_cute, _FORWARD, "flash_attn.cute"))
        # SDPA aligns its causal mask to the first key.
        if not self.page and self.queries == 1 and device_type == "cuda":
            found.append(Implementation("cudnn", self.bind_cudnn, _FORWARD))
        return [*found, cached("fa2", "flash_attn")]

    def bind_kvcache(self, package: str, inputs: Tensors, **options: Any) -> Passes:
        if self.page:
            options |= {"block_table": inputs["table"], "cache_seqlens": inputs["lengths"]}
        function = (flash_attn if package == "foveal" else import_module(package)).flash_attn_with_kvcache
        return _forward(partial(function, *(inputs[name] for name in "qkv"), causal=True, **options))

    def bind_function(self, inputs: Tensors) -> Passes:
        q, k, v = (inputs[name] for name in "qkv")
        return _forward(lambda: foveal.flash_attn_func(q, k, v, causal=True, num_splits=0))

    def bind_cute(self, inputs: Tensors) -> Passes:
        function = import_module("flash_attn.cute").flash_attn_func
        return _forward(lambda: function(*(inputs[name] for name in "qkv"), causal=True)[0])

    def bind_cudnn(self, inputs: Tensors) -> Passes:
        q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")

        def attend() -> torch.Tensor:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2)

        return _forward(attend)

    def checker(self, inputs: Tensors) -> Checker:
        """Compares the last sequence with float64."""
        k, v = (inputs[name][inputs["table"][-1]].flatten(0, 1).double() for name in "kv")
        q = inputs["q"][-1].double().unflatten(1, (self.kv_heads, -1))
        scores = torch.einsum("tkgd,skd->kgts", q * self.head_dim**-0.5, k)
        is_later = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(self.keys - self.queries + 1)
        weights = scores.masked_fill(is_later, -torch.inf).softmax(-1)
        exact = torch.einsum("kgts,skd->tkgd", weights, v).flatten(1, 2)
        return lambda results: {"out": relative_error(results["out"][-1], exact)}


CASES = [
    Decoding("decode", 64, 8192),
    Decoding("decode1", 1, 32768),
    Decoding("decode-paged", 64, 8192, page=16),
    Decoding("decode-short", 512, 512),
    Decoding("decode-draft", 16, 8192, heads=64, queries=8),
    Decoding("decode-d64", 32, 8192, heads=64, head_dim=64),
    Decoding("decode-d256", 16, 8192, heads=16, head_dim=256),
]
