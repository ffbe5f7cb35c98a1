"""The indexer on blocks, at the shapes of Qwen's QSA, MiniMax's MSA and Kolibri's two levels."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

import foveal
from foveal.cli.bench.accuracy import relative_error
from foveal.cli.bench.case import Case, Checker, Implementation, Passes, Tensors, autograd_passes, normal
from foveal.cli.bench.suites.latent import float_leaf

TITLE = "Indexer on blocks"
LEAVES = ("index_q", "index_k")


@dataclass(frozen=True)
class BlockCase(Case):
    """Causal. Its check is of the last query, in float32."""

    tokens: int
    blocks: foveal.Blocks
    topk: int
    index_shape: tuple[int, int, int]  # groups, heads and width
    relu: bool = True

    def description(self) -> str:
        groups, heads, width = self.index_shape
        return (
            f"{self.topk:,} blocks of {self.blocks.size} in {self.tokens:,} causal tokens, "
            f"{groups} x {heads} index heads of {width}"
        )

    def operations(self) -> dict[str, float]:
        return {}

    def inputs(self, device: torch.device) -> Tensors:
        groups, heads, width = self.index_shape
        return {
            "index_q": normal(device, self.tokens, *self.index_shape),
            "index_k": normal(device, self.tokens // (self.blocks.size if self.blocks.pooled else 1), width),
            "weights": torch.full((self.tokens, groups, heads), (heads * width) ** -0.5, device=device),
        }

    def implementations(self, device_type: str) -> list[Implementation]:
        return [Implementation("foveal", self.bind)]

    def bind(self, inputs: Tensors) -> Passes:
        raise NotImplementedError

    def select(self, inputs: Tensors) -> torch.Tensor:
        scores = inputs["index_q"], inputs["index_k"], inputs["weights"]
        options: dict[str, Any] = {"blocks": self.blocks, "candidates": inputs.get("candidates")}
        return foveal.indexer_topk(*scores, self.topk, relu=self.relu, **options)

    def last_scores(self, index_q: torch.Tensor, inputs: Tensors) -> torch.Tensor:
        """[groups, rows of index_k], given the last query."""
        dots = index_q @ inputs["index_k"].float().T
        return (inputs["weights"][-1, :, None] @ (dots.relu() if self.relu else dots))[:, 0]


@dataclass(frozen=True)
class Selection(BlockCase):
    """The tokens fill whole blocks."""

    candidates: int = 0  # Each query's are evenly spaced.

    def description(self) -> str:
        among = f", among {self.candidates:,} blocks of {self.blocks.candidate_size}"
        return super().description() + (among if self.candidates else "")

    def inputs(self, device: torch.device) -> Tensors:
        inputs = super().inputs(device)
        if self.candidates:
            visible = torch.arange(self.tokens, device=device) // (self.blocks.candidate_size or 1) + 1
            steps = torch.arange(self.candidates, device=device)
            inputs["candidates"] = (
                steps * visible.clamp_min(self.candidates)[:, None] // self.candidates
            ).int()
        return inputs

    def bind(self, inputs: Tensors) -> Passes:
        return {"forward": lambda: {"indices": self.select(inputs)}}

    def checker(self, inputs: Tensors) -> Checker:
        """Compares the chosen blocks' scores with the best, since near-ties may fall either way."""
        blocks, scores = self.blocks, self.last_scores(inputs["index_q"][-1].float(), inputs)
        scores = scores if blocks.pooled else scores.unflatten(1, (-1, blocks.size)).amax(2)
        places, top = torch.arange(scores.shape[1], device=scores.device), scores.max()
        if self.candidates:
            owners = places * blocks.size // (blocks.candidate_size or 1)
            scores = scores.where(torch.isin(owners, inputs["candidates"][-1]), -math.inf)
        scores = scores.where((places >= blocks.first) & (places < len(places) - blocks.last), 2 * top)

        def errors(results: Tensors) -> dict[str, float]:
            chosen = scores.gather(1, results["indices"][-1, :, : self.topk].long())
            return {
                "indices": relative_error(chosen.sort(descending=True).values, scores.topk(self.topk).values)
            }

        return errors


@dataclass(frozen=True)
class Loss(BlockCase):
    """Over the indexer's own selection."""

    heads: tuple[int, int, int] = (16, 2, 256)  # of the attention: query heads, key heads and width

    def description(self) -> str:
        return "loss on {}, {}:{} heads of {}".format(super().description(), *self.heads)

    def inputs(self, device: torch.device) -> Tensors:
        inputs, (heads, key_heads, width) = super().inputs(device), self.heads
        inputs["indices"] = self.select(inputs)
        inputs["q"], inputs["kv"] = (normal(device, self.tokens, n, width) for n in (heads, key_heads))
        inputs["lse"] = math.log(self.topk * self.blocks.size) + torch.rand(self.tokens, heads, device=device)
        inputs["dout"] = torch.rand(self.tokens, self.index_shape[0], device=device) + 0.5
        return inputs

    def bind(self, inputs: Tensors) -> Passes:
        options: dict[str, Any] = {name: inputs[name] for name in ("weights", "q", "kv", "lse", "indices")}
        options |= {"softmax_scale": self.heads[2] ** -0.5, "relu": self.relu, "blocks": self.blocks}
        return autograd_passes(partial(foveal.indexer_loss, **options), inputs, LEAVES)

    def checker(self, inputs: Tensors) -> Checker:
        (_, key_heads, width), size = self.heads, self.blocks.size
        index_q, chosen = float_leaf(inputs["index_q"][-1]), inputs["indices"][-1, :, : self.topk].long()
        dots = inputs["q"][-1].float().unflatten(0, (key_heads, -1)) @ inputs["kv"].float().permute(1, 2, 0)
        mass = (dots.flatten(0, 1) * width**-0.5 - inputs["lse"][-1, :, None]).exp()
        mass = mass.unflatten(0, (len(chosen), -1)).sum(1)
        if self.blocks.pooled:
            mass = mass.unflatten(1, (-1, size)).amax(2)
        else:
            chosen = (chosen[..., None] * size + torch.arange(size, device=chosen.device)).flatten(1)
        target = mass.gather(1, chosen) / mass.gather(1, chosen).sum(1, keepdim=True)
        predicted = self.last_scores(index_q, inputs).gather(1, chosen).log_softmax(1)
        out = (target.xlogy(target) - target * predicted).sum(1)
        exact = {"out": out.detach(), "dindex_q": torch.autograd.grad(out, index_q, inputs["dout"][-1])[0]}
        return lambda results: {name: relative_error(results[name][-1], exact[name]) for name in exact}


_QSA = foveal.Blocks(4, pooled=True, tail=True), 512, (1, 16, 256)
_MSA = foveal.Blocks(128, last=1), 16, (4, 1, 128), False
_ONE_LEVEL = Selection(
    "one-level", 32768, foveal.Blocks(first=8, last=128, candidate_size=16), 2184, (1, 12, 128)
)

CASES = [
    Selection("qsa-topk", 32768, *_QSA),
    Selection("msa-topk", 32768, *_MSA),
    _ONE_LEVEL,
    replace(_ONE_LEVEL, name="two-level", candidates=1024),
    replace(_ONE_LEVEL, name="one-level-256k", tokens=1 << 18),
    replace(_ONE_LEVEL, name="two-level-256k", tokens=1 << 18, candidates=1024),
    Loss("qsa-loss", 32768, *_QSA),
    Loss("msa-loss", 32768, *_MSA, heads=(64, 4, 128)),
]
