"""What the suites of whole layers share: a training step, beside the same layer in `transformers`."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn

import foveal
from foveal.cli.bench import timing
from foveal.cli.bench.accuracy import relative_error
from foveal.cli.bench.case import Case, Checker, Implementation, Passes, Tensors, normal, working_dtype
from foveal.cli.bench.suites.latent import float_leaf

CHECKED_TOKENS = 32


@dataclass(frozen=True)
class LayerStep(Case):
    kind: ClassVar[type[nn.Module]]

    tokens: int
    config: Any = field(compare=False)
    mode: str = "sparse"
    steps: int = 7
    delayed: bool = False  # whether to time the delay too
    peer: bool = True

    @property
    def selects(self) -> bool:
        return self.config.has_indexer and self.mode != "warmup"

    def operations(self) -> dict[str, float]:
        return {}

    def inputs(self, device: torch.device) -> Tensors:
        weights = self.kind(self.config, device=device, dtype=working_dtype(device)).state_dict()
        shape = 1, self.tokens, self.config.hidden_size
        return {**weights, "hidden": normal(device, *shape), "dout": normal(device, *shape)}

    def implementations(self, device_type: str) -> list[Implementation]:
        chosen = [Implementation("foveal", self.bind_foveal)]
        if self.delayed:
            for name, finish in (("delayed", foveal.flush_weight_grads), ("dx", foveal.discard_weight_grads)):
                chosen.append(Implementation(f"foveal-{name}", partial(self.bind_foveal, finish=finish)))
        if self.peer:
            chosen.append(Implementation("transformers", self.bind_transformers, package="transformers"))
        return chosen

    def bind_foveal(self, inputs: Tensors, finish: Callable[[nn.Module], None] | None = None) -> Passes:
        """With `finish`, the weight gradients are delayed, and it ends each backward."""
        layer = self._layer(inputs, delay=finish is not None)

        def forward(hidden: torch.Tensor) -> Tensors:
            return dict(
                zip(("out", "loss", "indices"), layer(hidden, return_indices=self.selects), strict=False)
            )

        return step_passes(layer, forward, inputs, finish)

    @abstractmethod
    def bind_transformers(self, inputs: Tensors) -> Passes: ...

    def time(self, passes: Passes, device: torch.device) -> dict[str, float]:
        return timing.step_ms(passes, self.steps, device)

    def checker(self, inputs: Tensors) -> Checker:
        """Checks the last tokens, on the result's own selection. No earlier query adds to their gradients."""

        def check(results: Tensors) -> dict[str, float]:
            last = slice(-CHECKED_TOKENS, None)
            tail = float_leaf(inputs["hidden"][0, last])
            indices = results["indices"][0, last] if self.selects else None
            out = self._formula(inputs, tail, indices)
            exact = {
                "out": out.detach(),
                "dhidden": torch.autograd.grad(out, tail, inputs["dout"][0, last].float())[0],
            }
            return {name: relative_error(results[name][0, last], exact[name]) for name in exact}

        return check

    def _layer(self, inputs: Tensors, delay: bool = False) -> Any:
        layer: Any = self.kind(replace(self.config, delay_wgrad_compute=delay), device="meta")
        layer.load_state_dict({name: inputs[name] for name in layer.state_dict()}, assign=True)
        layer.indexer_mode = self.mode
        return layer

    @abstractmethod
    def _formula(self, inputs: Tensors, tail: torch.Tensor, indices: torch.Tensor | None) -> torch.Tensor:
        """The output for the last tokens, `tail`, in float32."""


def token_counts(hidden: torch.Tensor) -> torch.Tensor | None:
    """What indexers and compressors take for a mask since `transformers` 5.26; None before that."""
    from transformers import masking_utils

    if not hasattr(masking_utils, "create_compression_mask"):
        return None
    return torch.arange(hidden.shape[1] + 1, device=hidden.device).repeat(len(hidden), 1)


def turns_of(positions: torch.Tensor, config: Any) -> torch.Tensor:
    """Complex, with a last axis for the pairs of channels."""
    rotated = config.qk_rope_head_dim
    pairs = torch.arange(0, rotated, 2, dtype=torch.float64, device=positions.device)
    return torch.exp(1j * positions[..., None] * config.rope_parameters["rope_theta"] ** (-pairs / rotated))


def rotate(x: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turn).flatten(-2).float()


def step_passes(
    layer: nn.Module,
    call: Callable[[torch.Tensor], Tensors],
    inputs: Tensors,
    finish: Callable[[nn.Module], None] | None = None,
) -> Passes:
    """Each backward needs a forward of its own: it frees the graph as it goes, as in training."""
    hidden = inputs["hidden"].detach().requires_grad_()
    latest: Tensors = {}

    def forward() -> Tensors:
        latest.clear()
        layer.zero_grad()
        hidden.grad = None
        latest.update(call(hidden))
        return latest

    def backward() -> Tensors:
        roots = [latest[name] for name in ("out", "loss") if name in latest and latest[name].requires_grad]
        torch.autograd.backward(roots, [inputs["dout"], None][: len(roots)])
        if finish:
            finish(layer)
        leaves = {"hidden": hidden, **dict(layer.named_parameters())}
        return {f"d{name}": leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}

    return {"forward": forward, "backward": backward}
