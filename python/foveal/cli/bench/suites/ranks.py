"""One rank's work under a `ContextPlan`, on one GPU. Nothing is sent, and a link's time is a model."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

import foveal
from foveal.cli.bench import timing
from foveal.cli.bench.accuracy import relative_error
from foveal.cli.bench.case import (
    Case,
    Checker,
    Implementation,
    Passes,
    Tensors,
    autograd_passes,
    normal,
    working_dtype,
)
from foveal.cli.bench.suites.csa import KINDS
from foveal.cli.bench.suites.step import step_passes

TITLE = "One rank of many"
LINK_GB_PER_S = 50  # InfiniBand of 400 Gbit/s for each GPU
MODELLED = f"link-modelled is not measured, but is the first rank's bytes at {LINK_GB_PER_S} GB/s"
CHECKED_TOKENS = 256
STEPS = 3


class LoneRank(distributed.ProcessGroup):
    """A rank whose peers do not exist. It counts the bytes of each all-to-all, and receives noise."""

    def __init__(self, rank: int, size: int, noise: Tensor) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.noise, self.link_bytes = noise, 0

    def getBackendName(self) -> str:
        return "fake"

    def alltoall_base(
        self, target: Tensor, source: Tensor, received: list[int], sent: list[int], *_: Any
    ) -> Any:
        rank, row_bytes = self.rank(), target.shape[1:].numel() * target.itemsize
        self.link_bytes += row_bytes * max(sum(rows) - rows[rank] for rows in (received, sent))
        for part in target.view(-1).split(len(self.noise)):
            part.copy_(self.noise[: len(part)])
        target.split(received)[rank].copy_(source.split(sent)[rank])
        return self

    def wait(self) -> None:
        """It is its own finished work."""


@dataclass
class Timed:
    """A forward whose implementation has its own way to time both passes."""

    forward: Callable[[], Tensors]
    time: Callable[[], dict[str, float]]

    def __call__(self) -> Tensors:
        return self.forward()


def timed(passes: Passes, time: Callable[[], dict[str, float]]) -> Passes:
    return passes | {"forward": Timed(passes["forward"], time)}


def _steady_ms(calls: Passes, device: torch.device) -> dict[str, float]:
    return {name: timing.steady_ms(call, device) for name, call in calls.items()}


def _wall_ms(calls: Passes, device: torch.device) -> dict[str, float]:
    return timing.step_ms(calls, STEPS, device)


@dataclass(frozen=True)
class RankCase(Case):
    ranks: int
    tokens: int  # of each

    @abstractmethod
    def bind_rank(self, inputs: Tensors, plan: foveal.ContextPlan) -> Passes: ...

    def plan(self, inputs: Tensors, rank: int) -> foveal.ContextPlan:
        group = LoneRank(rank, self.ranks, inputs["noise"])
        return foveal.ContextPlan(group, self.ranks * self.tokens, causal=True, device=inputs["noise"].device)

    def time(self, passes: Passes, device: torch.device) -> dict[str, float]:
        forward = passes["forward"]
        return forward.time() if isinstance(forward, Timed) else _wall_ms(passes, device)

    def link(self, plan_of: Callable[[Tensors], foveal.ContextPlan]) -> Implementation:
        """The time of the counted bytes, in the busier direction of the link."""

        def bind(inputs: Tensors) -> Passes:
            plan = plan_of(inputs)
            passes, group = self.bind_rank(inputs, plan), plan.ranks.group

            def modelled_ms(call: Callable[[], Tensors]) -> float:
                before = group.link_bytes
                call()
                return (group.link_bytes - before) / LINK_GB_PER_S / 1e6

            return timed(passes, lambda: {direction: modelled_ms(call) for direction, call in passes.items()})

        return Implementation("link-modelled", bind)


@dataclass(frozen=True)
class RankAttention(RankCase):
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128

    def description(self) -> str:
        return (
            f"the slowest of {self.ranks} ranks of {self.tokens:,} tokens, {self.heads}:{self.kv_heads} "
            f"heads of {self.head_dim}, causal; one-gpu-share is the whole attention's time over "
            f"{self.ranks}; foveal-wall includes the host's time before the first kernel; {MODELLED}"
        )

    def operations(self) -> dict[str, float]:
        return {}

    def inputs(self, device: torch.device) -> Tensors:
        counts = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads, "dout": self.heads}
        shapes = {name: (1, self.ranks * self.tokens, heads, self.head_dim) for name, heads in counts.items()}
        tensors = {name: normal(device, *shape) for name, shape in shapes.items()}
        return tensors | {"noise": normal(device, tensors["k"].numel())}

    def implementations(self, device_type: str) -> list[Implementation]:
        return [
            Implementation("foveal", partial(self.bind_slowest, _steady_ms)),
            Implementation("one-gpu-share", self.bind_whole),
            self.link(partial(self.plan, rank=0)),
            Implementation("foveal-wall", partial(self.bind_slowest, _wall_ms)),
        ]

    def bind_rank(self, inputs: Tensors, plan: foveal.ContextPlan) -> Passes:
        own = {name: plan.shard(inputs[name], 1) for name in ("q", "k", "v", "dout")}
        return autograd_passes(partial(foveal.context_parallel_attention, plan=plan), own, ("q", "k", "v"))

    def bind_slowest(
        self, method: Callable[[Passes, torch.device], dict[str, float]], inputs: Tensors
    ) -> Passes:
        """The first rank's results are checked."""

        def slowest() -> dict[str, float]:
            ranks = [self.bind_rank(inputs, self.plan(inputs, rank)) for rank in range(self.ranks)]
            calls = {f"{rank} {name}": call for rank, each in enumerate(ranks) for name, call in each.items()}
            for call in calls.values():  # The first call plans the stages' masks.
                call()
            ms = method(calls, inputs["q"].device)
            by_rank = [{name: ms[f"{rank} {name}"] for name in each} for rank, each in enumerate(ranks)]
            return max(by_rank, key=lambda times: sum(times.values()))

        return timed(self.bind_rank(inputs, self.plan(inputs, 0)), slowest)

    def bind_whole(self, inputs: Tensors) -> Passes:
        passes = autograd_passes(partial(foveal.flash_attn_func, causal=True), inputs, ("q", "k", "v"))

        def share() -> dict[str, float]:
            return {name: ms / self.ranks for name, ms in _steady_ms(passes, inputs["q"].device).items()}

        return timed(passes, share)

    def checker(self, inputs: Tensors) -> Checker:
        """Checks one head of the last queries. A rank's remote keys and values are the noise that it got."""
        q, k, v = (inputs[name][0, :, 0].float() for name in ("q", "k", "v"))
        plan, everything = self.plan(inputs, 0), torch.arange(len(q), device=q.device)

        def exact(queries: Tensor, k: Tensor, v: Tensor) -> Tensor:
            queries = queries[-CHECKED_TOKENS:]
            scores = (q[queries] @ k.T * self.head_dim**-0.5).where(
                everything <= queries[:, None], -torch.inf
            )
            return scores.softmax(1) @ v

        by_length = {len(q): exact(everything, k, v)}
        groups = plan.schedule.head_groups(inputs["q"], inputs["k"])
        k, v = k.clone(), v.clone()
        noise = inputs["noise"].view(-1, self.kv_heads // groups, self.head_dim)[:, 0]
        for stage in plan.schedule.stages(q.device, groups):
            if stage.ranks.size > 1:
                k[stage.keys] = v[stage.keys] = noise[: len(stage.keys)].float()
        by_length[self.tokens] = exact(plan.positions, k, v)

        def check(results: Tensors) -> dict[str, float]:
            out = results["out"][0, :, 0]
            return {"out": relative_error(out[-CHECKED_TOKENS:], by_length[len(out)])}

        return check


@dataclass(frozen=True)
class RankLayer(RankCase):
    """The rank with the first tokens. In the balanced order it also has the last, which see all entries."""

    config: foveal.CSAConfig = field(compare=False)

    def description(self) -> str:
        return (
            f"a training step of DeepSeek-V4's {self.config.layer_type} layer, on one of {self.ranks} "
            f"ranks with {self.ranks * self.tokens:,} tokens together; {MODELLED}"
        )

    def operations(self) -> dict[str, float]:
        return {}

    def inputs(self, device: torch.device) -> Tensors:
        layer = foveal.CompressedSparseAttention(self.config, device=device, dtype=working_dtype(device))
        own = {name: normal(device, 1, self.tokens, self.config.hidden_size) for name in ("hidden", "dout")}
        return {**layer.state_dict(), **own, "noise": normal(device, self.tokens * self.config.head_dim)}

    def implementations(self, device_type: str) -> list[Implementation]:
        ours = Implementation("foveal", lambda inputs: self.bind_rank(inputs, self._first_plan(inputs)))
        return [ours, self.link(self._first_plan)]

    def bind_rank(self, inputs: Tensors, plan: foveal.ContextPlan) -> Passes:
        layer = self._layer(inputs)
        return step_passes(
            layer, lambda x: dict(zip(("out", "loss"), layer(x, context=plan), strict=True)), inputs
        )

    def checker(self, inputs: Tensors) -> Checker:
        """The first tokens need nothing from another rank, so they are those of the layer on them alone."""
        count = min(CHECKED_TOKENS, self.tokens // 4)
        with torch.no_grad():
            alone, _ = self._layer(inputs)(inputs["hidden"][:, :count])
        return lambda results: {"out": relative_error(results["out"][:, :count], alone)}

    def _first_plan(self, inputs: Tensors) -> foveal.ContextPlan:
        plans = (self.plan(inputs, rank) for rank in range(self.ranks))
        return next(plan for plan in plans if plan.positions[0] == 0)

    def _layer(self, inputs: Tensors) -> Any:
        layer = foveal.CompressedSparseAttention(self.config, device="meta")
        layer.load_state_dict({name: inputs[name] for name in layer.state_dict()}, assign=True)
        return layer


CASES = [
    RankAttention("causal-8x8k", 8, 8192),
    *(
        RankLayer(f"{name}-32x32k", 32, 32768, foveal.CSAConfig(layer_type=kind, indexer_loss_coeff=0.01))
        for name, kind in KINDS.items()
    ),
]
