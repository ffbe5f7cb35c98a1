"""The indexer's selection and losses, beside the same formulas in PyTorch."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad

import foveal
from foveal.cli.bench import timing
from foveal.cli.bench.accuracy import relative_error
from foveal.cli.bench.case import Case, Checker, Implementation, Passes, Tensors, autograd_passes, normal
from foveal.cli.bench.results import BOTH
from foveal.cli.bench.suites.latent import (
    Visible,
    chunks,
    concatenate,
    count_pairs,
    float_leaf,
    random_selection,
    walk,
)
from foveal.layers import quantize_index

TITLE = "Indexer"
LEAVES = ("index_q", "index_k", "weights")


def index_scores(
    seen: Visible, index_q: torch.Tensor, index_k: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """[queries, 1, keys], not yet masked."""
    return weights[:, None].to(index_q.dtype) @ (index_q @ seen.keys(index_k).mT).relu()


def sampled_chunks(queries: int) -> list[slice]:
    every = chunks(queries)
    return [every[i] for i in sorted({0, len(every) // 2, len(every) - 1})]


@dataclass(frozen=True)
class IndexerCase(Case):
    queries: int
    keys: int
    index_heads: int = 64
    index_dim: int = 128
    long: bool = False  # There to show the scratch: timed by one call, and without the baseline.

    def inputs(self, device: torch.device) -> Tensors:
        weights = torch.randn(self.queries, self.index_heads, device=device)
        return {
            "index_q": normal(device, self.queries, self.index_heads, self.index_dim),
            "index_k": normal(device, self.keys, self.index_dim),
            "weights": weights / math.sqrt(self.index_heads * self.index_dim),
        }

    def time(self, passes: Passes, device: torch.device) -> dict[str, float]:
        if self.long:
            return {direction: timing.wall_ms(call, device) for direction, call in passes.items()}
        return super().time(passes, device)


@dataclass(frozen=True)
class Selection(IndexerCase):
    topk: int = 2048
    quantize: str | None = None

    def description(self) -> str:
        heads = f"{self.index_heads} heads of {self.index_dim}"
        rounding = f", with the rounding to {self.quantize}" if self.quantize else ""
        return f"top {self.topk:,} of {self.keys:,} causal tokens, {heads}{rounding}"

    def operations(self) -> dict[str, float]:
        return {"forward": 2 * count_pairs(self.queries, self.keys, None) * self.index_heads * self.index_dim}

    def implementations(self, device_type: str) -> list[Implementation]:
        ours = Implementation("foveal", self.bind_foveal)
        return [ours] if self.long or self.quantize else [ours, Implementation("pytorch", self.bind_pytorch)]

    def bind_foveal(self, inputs: Tensors) -> Passes:
        index_q, index_k, weights = (inputs[name] for name in LEAVES)
        select = partial(foveal.indexer_topk, index_q, index_k, weights, self.topk, quantize=self.quantize)
        return {"forward": lambda: {"indices": select()}}

    def bind_pytorch(self, inputs: Tensors) -> Passes:
        def forward() -> Tensors:
            parts = []
            for seen, (index_q, weights) in walk(None, inputs["index_q"], inputs["weights"]):
                scores = seen.mask(index_scores(seen, index_q, inputs["index_k"], weights))[:, 0]
                best, indices = scores.topk(min(self.topk, scores.shape[1]), sorted=False)
                indices = indices.int().masked_fill(best == -math.inf, -1)
                parts.append(pad(indices, (0, self.topk - indices.shape[1]), value=-1))
            return {"indices": torch.cat(parts)}

        return {"forward": forward}

    def checker(self, inputs: Tensors) -> Checker:
        """Judges the chosen keys by their float32 scores, since near-ties may fall either way."""
        index_q, index_k, weights = (inputs[name] for name in LEAVES)
        index_q, index_k = (quantize_index(x, self.quantize) for x in (index_q, index_k))
        samples = []
        for rows in sampled_chunks(self.queries):
            seen = Visible(None, rows, self.queries)
            scores = index_scores(seen, index_q[rows].float(), index_k.float(), weights[rows])
            samples.append((rows, seen.mask(scores)[:, 0]))
        return lambda results: {
            "indices": max(self._shortfall(results["indices"][rows], s) for rows, s in samples)
        }

    def _shortfall(self, indices: torch.Tensor, scores: torch.Tensor) -> float:
        """By how much a key passed over beats a chosen one, relative to the row's largest score."""
        keys = scores.shape[1]
        slots = indices.long().masked_fill((indices < 0) | (indices >= keys), keys)
        chosen = scores.new_zeros(len(scores), keys + 1, dtype=torch.bool).scatter_(1, slots, True)[:, :keys]
        visible = scores.isfinite()
        due = visible.sum(1).clamp_max(self.topk)
        if not (torch.equal((chosen & visible).sum(1), due) and torch.equal((indices != -1).sum(1), due)):
            return math.inf
        gap = scores.masked_fill(chosen, -math.inf).amax(1) - scores.masked_fill(~chosen, math.inf).amin(1)
        return (gap / scores.masked_fill(~visible, 0).abs().amax(1)).clamp_min(0).max().item()


@dataclass(frozen=True)
class Loss(IndexerCase):
    slots: int | None = 2048  # None: causal ranges
    heads: int = 128
    width: int = 576

    @property
    def scale(self) -> float:
        return float(self.width**-0.5)

    def description(self) -> str:
        seen = f"{self.slots:,} of {self.keys:,} keys" if self.slots else f"causal on {self.keys:,} keys"
        heads = f"{self.heads} heads of {self.width}, {self.index_heads} index heads of {self.index_dim}"
        return f"loss of {self.queries:,} queries, {seen}, {heads}"

    def operations(self) -> dict[str, float]:
        """Implementations divide the work between the passes as they like, so only totals compare."""
        per_pair = 2 * (self.heads * self.width + 3 * self.index_heads * self.index_dim)
        return {BOTH: per_pair * count_pairs(self.queries, self.keys, self.slots)}

    def inputs(self, device: torch.device) -> Tensors:
        inputs = super().inputs(device)
        inputs["q"] = normal(device, self.queries, self.heads, self.width)
        inputs["kv"] = normal(device, self.keys, self.width)
        inputs["dout"] = torch.rand(self.queries, device=device) + 0.5
        seen = torch.arange(self.keys - self.queries, self.keys, device=device) + 1
        if self.slots:
            inputs["indices"] = random_selection(self.queries, self.keys, self.slots, device)
            seen.fill_(self.slots)
        # The loss takes the LSE as given. Near log(keys) + 1/2 is where standard normal scores put it.
        inputs["lse"] = seen.log()[:, None] + 0.4 + 0.2 * torch.rand(self.queries, self.heads, device=device)
        return inputs

    def implementations(self, device_type: str) -> list[Implementation]:
        ours = Implementation("foveal", self.bind_foveal)
        if self.long:
            return [ours]
        deterministic = Implementation(
            "foveal-det", lambda inputs: self.bind_foveal(inputs, deterministic=True)
        )
        return [ours, deterministic, Implementation("pytorch", self.bind_pytorch)]

    def bind_foveal(self, inputs: Tensors, deterministic: bool = False) -> Passes:
        attention: Tensors = {name: inputs[name] for name in ("q", "kv", "lse", "indices") if name in inputs}
        options: dict[str, Any] = {"softmax_scale": self.scale, "deterministic": deterministic, **attention}
        return autograd_passes(partial(foveal.indexer_loss, **options), inputs, LEAVES)

    def bind_pytorch(self, inputs: Tensors) -> Passes:
        def loss(index_q: torch.Tensor, index_k: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            parts = walk(inputs.get("indices"), index_q, weights)
            return torch.cat(
                [self._formula(seen, inputs, queries, index_k, w) for seen, (queries, w) in parts]
            )

        return autograd_passes(loss, inputs, LEAVES)

    def _formula(
        self,
        seen: Visible,
        inputs: Tensors,
        index_q: torch.Tensor,
        index_k: torch.Tensor,
        weights: torch.Tensor,
    ) -> torch.Tensor:
        """The loss of one chunk, with the products in the dtype of `index_q`."""
        q, kv = inputs["q"][seen.rows].to(index_q.dtype), inputs["kv"].to(index_q.dtype)
        scores = (q @ seen.keys(kv).mT) * self.scale - inputs["lse"][seen.rows, :, None]
        mass = seen.mask(scores.exp().sum(1, keepdim=True), 0)
        target = mass / mass.sum(-1, keepdim=True)
        predicted = seen.mask(index_scores(seen, index_q, index_k, weights).float()).log_softmax(-1)
        return (target.xlogy(target) - target * seen.mask(predicted, 0)).sum((1, 2))

    def checker(self, inputs: Tensors) -> Checker:
        """Compares with float32. A long case samples its queries, and so leaves out the keys' gradient."""
        sampled = sampled_chunks(self.queries) if self.long else chunks(self.queries)
        index_k = float_leaf(inputs["index_k"])
        dindex_k = torch.zeros_like(index_k)
        parts = []
        for rows in sampled:
            leaves = (float_leaf(inputs["index_q"][rows]), index_k, float_leaf(inputs["weights"][rows]))
            out = self._formula(Visible(inputs.get("indices"), rows, self.queries), inputs, *leaves)
            gradients = torch.autograd.grad(out, leaves, inputs["dout"][rows])
            dindex_k += gradients[1]
            parts.append({"out": out, "dindex_q": gradients[0], "dweights": gradients[2]})
        exact = concatenate(parts)

        def errors(results: Tensors) -> dict[str, float]:
            found = {
                n: relative_error(torch.cat([results[n][rows] for rows in sampled]), exact[n]) for n in exact
            }
            return (
                found if self.long else {**found, "dindex_k": relative_error(results["dindex_k"], dindex_k)}
            )

        return errors


CASES = [
    Selection("topk-8k", 8192, 8192),
    Selection("topk-32k", 32768, 32768),
    Selection("topk-32k-fp8", 32768, 32768, quantize="fp8"),
    Selection("topk-128k", 131072, 131072, long=True),
    Loss("sparse-loss", 4096, 8192),
    Loss("sparse-loss-128k", 131072, 131072, long=True),
    Loss("dense-loss", 4096, 4096, slots=None),
    Loss("dense-loss-128k", 131072, 131072, slots=None, heads=16, long=True),
]
