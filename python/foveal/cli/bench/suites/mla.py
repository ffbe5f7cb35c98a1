"""Sparse and causal latent attention, beside a PyTorch gather, FlashMLA and cuDNN's front end."""

from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module

import torch

import foveal
from foveal.cli.bench.accuracy import relative_error
from foveal.cli.bench.case import Case, Checker, Implementation, Passes, Tensors, autograd_passes, normal
from foveal.cli.bench.suites.latent import (
    Visible,
    concatenate,
    correlated_selection,
    count_pairs,
    float_leaf,
    random_selection,
    walk,
)

TITLE = "Latent attention"
LEAVES = ("q", "kv")


@dataclass(frozen=True)
class LatentAttention(Case):
    heads: int
    keys: int
    queries: int = 4096
    slots: int | None = 2048  # None: causal ranges
    ascending: bool = True
    correlated: bool = False
    width: int = 576
    value_dim: int = 512

    @property
    def scale(self) -> float:
        return float(self.width**-0.5)

    def description(self) -> str:
        order = "correlated" if self.correlated else "ascending" if self.ascending else "unsorted"
        seen = (
            f"{self.slots:,} {order} of {self.keys:,} keys" if self.slots else f"causal on {self.keys:,} keys"
        )
        return f"{self.queries:,} queries, {seen}, {self.heads} heads of {self.width}/{self.value_dim}"

    def operations(self) -> dict[str, float]:
        pairs = self.heads * count_pairs(self.queries, self.keys, self.slots)
        return {
            "forward": 2 * pairs * (self.width + self.value_dim),
            "backward": 2 * pairs * (3 * self.width + 2 * self.value_dim),
        }

    def inputs(self, device: torch.device) -> Tensors:
        inputs = {
            "q": normal(device, self.queries, self.heads, self.width),
            "kv": normal(device, self.keys, self.width),
            "dout": normal(device, self.queries, self.heads, self.value_dim),
        }
        if self.slots and self.correlated:
            inputs["indices"] = correlated_selection(self.queries, self.keys, self.slots, device)
        elif self.slots:
            inputs["indices"] = random_selection(self.queries, self.keys, self.slots, device, self.ascending)
        return inputs

    def implementations(self, device_type: str) -> list[Implementation]:
        chosen = [
            Implementation("foveal", self.bind_foveal),
            Implementation("foveal-det", partial(self.bind_foveal, deterministic=True), timed=["backward"]),
        ]
        if self.slots and device_type == "cuda":
            chosen.append(Implementation("flashmla", self.bind_flashmla, package="flash_mla"))
            chosen.append(Implementation("cudnn-frontend", self.bind_cudnn_frontend, package="cudnn"))
        if self.ascending and not self.correlated:  # It is slow, so it runs on one kind of selection only.
            chosen.append(Implementation("pytorch", self.bind_pytorch))
        return chosen

    def bind_foveal(self, inputs: Tensors, deterministic: bool = False) -> Passes:
        attend = partial(
            foveal.mla_attention,
            indices=inputs.get("indices"),
            softmax_scale=self.scale,
            v_dim=self.value_dim,
            deterministic=deterministic,
        )
        return autograd_passes(attend, inputs, LEAVES)

    def bind_pytorch(self, inputs: Tensors) -> Passes:
        def attend(q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
            return torch.cat(
                [self._formula(seen, part, kv)[0] for seen, (part,) in walk(inputs.get("indices"), q)]
            )

        return autograd_passes(attend, inputs, LEAVES)

    def bind_flashmla(self, inputs: Tensors) -> Passes:
        """It has no sparse backward."""
        attend = import_module("flash_mla").flash_mla_sparse_fwd
        arguments = (
            inputs["q"],
            inputs["kv"][:, None],
            inputs["indices"][:, None],
            self.scale,
            self.value_dim,
        )
        return {"forward": lambda: {"out": attend(*arguments)[0]}}

    def bind_cudnn_frontend(self, inputs: Tensors) -> Passes:
        """Its backward alone, on the formula's output and LSE. It needs a sink, and gets one of no weight."""
        differentiate = import_module("cudnn").DSA.sparse_attention_backward_wrapper
        q, kv, indices = inputs["q"], inputs["kv"], inputs["indices"]
        outs, scores = [], []
        for seen, (part,) in walk(indices, q):
            out, score = self._formula(seen, part.float(), kv.float())
            outs.append(out.to(q.dtype))
            scores.append(score.logsumexp(-1))
        sink = torch.full((self.heads,), -1e30, device=q.device)
        arguments = (q, kv, torch.cat(outs), inputs["dout"], torch.cat(scores), sink, indices)

        def backward() -> Tensors:
            gradients = differentiate(*arguments, softmax_scale=self.scale)
            return {"dq": gradients["dq"], "dkv": gradients["dkv"]}

        return {"backward": backward}

    def _formula(self, seen: Visible, q: torch.Tensor, kv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The output and the scores of one chunk."""
        keys = seen.keys(kv)
        scores = seen.mask((q * self.scale) @ keys.mT)
        return scores.softmax(-1) @ keys[..., : self.value_dim], scores

    def checker(self, inputs: Tensors) -> Checker:
        """Compares everything with float32: a single row of `dkv` can depend on most of the queries."""
        kv = float_leaf(inputs["kv"])
        parts = []
        for seen, (q, dout) in walk(inputs.get("indices"), inputs["q"], inputs["dout"]):
            leaf = float_leaf(q)
            out, _ = self._formula(seen, leaf, kv)
            out.backward(dout.float())
            assert leaf.grad is not None
            parts.append({"out": out, "dq": leaf.grad})
        assert kv.grad is not None
        exact = {**concatenate(parts), "dkv": kv.grad}
        return lambda results: {name: relative_error(result, exact[name]) for name, result in results.items()}


SPARSE_CASES = [
    LatentAttention(f"h{heads}-{keys // 1024}k", heads, keys)
    for heads, keys in ((128, 8192), (128, 32768), (128, 131072), (64, 8192), (64, 32768))
]

CASES = [
    *SPARSE_CASES,
    *(replace(case, name=f"{case.name}-unsorted", ascending=False) for case in SPARSE_CASES),
    LatentAttention("h32-8k", 32, 8192),
    LatentAttention("h16-8k", 16, 8192),
    *(LatentAttention(f"h{heads}-8k-correlated", heads, 8192, correlated=True) for heads in (64, 32, 16, 8)),
    # As many pairs as the sparse cases have, so the times compare directly.
    LatentAttention("h128-causal", 128, 4096, slots=None),
    LatentAttention("h64-causal", 64, 4096, slots=None),
    LatentAttention("h16-causal", 16, 4096, slots=None),
]
