"""What a suite is made of: cases, and the implementations that run them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, ClassVar

import torch

from foveal.cli.bench import timing
from foveal.cli.bench.results import PASSES

Tensors = dict[str, torch.Tensor]
# The calls of one implementation on given inputs, the forward first. Each returns its results by name.
Passes = dict[str, Callable[[], Tensors]]
# Gives the relative error of each result.
Checker = Callable[[Tensors], dict[str, float]]


@dataclass(frozen=True)
class Implementation:
    name: str
    bind: Callable[[Tensors], Passes]
    timed: Sequence[str] = PASSES
    package: str = "torch"
    is_quick: bool = True  # whether `--quick` runs it

    def is_installed(self) -> bool:
        # `find_spec` raises an error for a module whose package is missing.
        return all(find_spec(name) is not None for name in (self.package.partition(".")[0], self.package))


@dataclass(frozen=True)
class Case(ABC):
    name: str
    # The case is timed again while another kernel holds each of these numbers of SMs.
    held_sms: ClassVar[Sequence[int]] = ()

    @property
    def device_type(self) -> str:
        """The kind of device that the case is sized for."""
        return "cuda"

    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def operations(self) -> dict[str, float]:
        """Floating-point operations by pass, on visible (query, key) pairs alone."""

    @abstractmethod
    def inputs(self, device: torch.device) -> Tensors: ...

    @abstractmethod
    def implementations(self, device_type: str) -> list[Implementation]:
        """foveal first, then its peers."""

    @abstractmethod
    def checker(self, inputs: Tensors) -> Checker:
        """Works out the exact results, once for all implementations."""

    def compile(self, device: torch.device) -> None:  # noqa: B027
        """May get foveal's kernels compiled early. The cases of a suite do this in parallel."""

    def time(self, passes: Passes, device: torch.device) -> dict[str, float]:
        """Milliseconds by pass."""
        return {direction: timing.steady_ms(call, device) for direction, call in passes.items()}


def working_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def normal(device: torch.device, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=working_dtype(device), device=device)


def autograd_passes(function: Callable[..., Any], inputs: Tensors, leaves: Sequence[str]) -> Passes:
    """`out = function(*leaves)`, and the whole `torch.autograd.grad` call for `inputs["dout"]`."""
    arguments = [inputs[name].detach().requires_grad_() for name in leaves]
    names = [f"d{name}" for name in leaves]
    latest: Tensors = {}

    def forward() -> Tensors:
        latest.clear()
        latest["out"] = function(*arguments)
        return latest

    def backward() -> Tensors:
        gradients = torch.autograd.grad(latest["out"], arguments, inputs["dout"], retain_graph=True)
        return dict(zip(names, gradients, strict=True))

    return {"forward": forward, "backward": backward}
