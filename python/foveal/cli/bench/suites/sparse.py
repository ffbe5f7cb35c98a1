"""Grouped-query attention on selected blocks, at the shapes of Qwen's QSA and MiniMax's MSA."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch

import foveal
from foveal.cli.bench import timing
from foveal.cli.bench.accuracy import relative_error
from foveal.cli.bench.case import Case, Checker, Implementation, Passes, Tensors, autograd_passes, normal
from foveal.cli.bench.suites.latent import float_leaf

TITLE = "Block-sparse attention"
LEAVES = ("q", "k", "v")
CHECKED_TOKENS = 64
DRAWN_SCORES = 1 << 26  # at a time
LONG_TOKENS = 1 << 16
LONG_STEPS = 3


@dataclass(frozen=True)
class BlockSparse(Case):
    """Causal. For each key head, a query takes its own block and random earlier ones."""

    tokens: int
    heads: int
    key_heads: int
    width: int
    slots: int
    block_size: int

    def description(self) -> str:
        heads = f"{self.heads}:{self.key_heads} heads of {self.width}"
        return f"{self.tokens:,} causal tokens, {heads}, {self.slots} blocks of {self.block_size}"

    def operations(self) -> dict[str, float]:
        tokens, size = torch.arange(self.tokens), self.block_size
        keys = (tokens // size).clamp_max(self.slots - 1) * size + tokens % size + 1
        pairs = self.heads * int(keys.sum())
        return {"forward": 4 * pairs * self.width, "backward": 10 * pairs * self.width}

    def inputs(self, device: torch.device) -> Tensors:
        heads = {"q": self.heads, "k": self.key_heads, "v": self.key_heads, "dout": self.heads}
        inputs = {name: normal(device, self.tokens, count, self.width) for name, count in heads.items()}
        blocks = torch.arange(max(math.ceil(self.tokens / self.block_size), self.slots), device=device)
        own_blocks = torch.arange(self.tokens, device=device)[:, None, None] // self.block_size
        parts = []
        for own in own_blocks.split(max(DRAWN_SCORES // (len(blocks) * self.key_heads), 1)):
            scores = torch.rand(len(own), self.key_heads, len(blocks), device=device)
            scores.masked_fill_(blocks == own, 2).masked_fill_(blocks > own, -1)
            parts.append(scores.topk(self.slots, sorted=False).indices.int())
        return inputs | {"indices": torch.cat(parts)}

    def implementations(self, device_type: str) -> list[Implementation]:
        return [
            Implementation("foveal", self.bind_foveal),
            Implementation("foveal-det", partial(self.bind_foveal, deterministic=True), timed=["backward"]),
        ]

    def bind_foveal(self, inputs: Tensors, deterministic: bool = False) -> Passes:
        options = {
            "indices": inputs["indices"],
            "block_size": self.block_size,
            "deterministic": deterministic,
        }
        return autograd_passes(partial(foveal.sparse_attention, **options), inputs, LEAVES)

    def checker(self, inputs: Tensors) -> Checker:
        """Checks the last tokens of one key head in float32. No earlier query adds to their gradients."""
        last, group = slice(-CHECKED_TOKENS, None), self.heads // self.key_heads
        q = float_leaf(inputs["q"][last, -group:])
        k, v = (float_leaf(inputs[name][:, -1]) for name in ("k", "v"))
        keys = torch.arange(self.tokens, device=q.device)
        chosen = torch.zeros(len(q), max(self.tokens, self.slots), dtype=torch.bool, device=q.device)
        chosen.scatter_(1, inputs["indices"][last, -1].long(), True)
        hidden = ~chosen[:, keys // self.block_size] | (keys > keys[last, None])
        out = (q * self.width**-0.5 @ k.T).masked_fill_(hidden[:, None], -math.inf).softmax(-1) @ v
        dq, dk, dv = torch.autograd.grad(out, (q, k, v), inputs["dout"][last, -group:].float())
        exact = {"out": out.detach(), "dq": dq, "dk": dk[last, None], "dv": dv[last, None]}
        return lambda results: {
            name: relative_error(result[last, -exact[name].shape[1] :], exact[name])
            for name, result in results.items()
        }

    def time(self, passes: Passes, device: torch.device) -> dict[str, float]:
        if self.tokens > LONG_TOKENS:
            return timing.step_ms(passes, LONG_STEPS, device)
        return super().time(passes, device)


QSA = BlockSparse("qsa", 32768, 12, 1, 256, slots=512, block_size=4)
MSA = BlockSparse("msa", 32768, 64, 4, 128, slots=16, block_size=128)

CASES = [
    QSA,
    replace(QSA, name="qsa-128k", tokens=1 << 17),
    replace(QSA, name="qsa-1m", tokens=1 << 20),
    MSA,
    replace(MSA, name="msa-128k", tokens=1 << 17),
    # A quarter of the heads, as under tensor parallelism. All of them would not fit in 80 GB.
    replace(MSA, name="msa-1m", tokens=1 << 20, heads=16, key_heads=1),
]
