"""foveal as the inner attention of torchtitan's decoders. See docs/guides/torchtitan.md."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torchtitan.distributed import context_parallel
from torchtitan.distributed.parallelism_context import MeshAxisName
from torchtitan.distributed.spmd_types import spmd_mesh_group
from torchtitan.models.common import attention
from torchtitan.models.common.attention.cp_attention import CPInnerAttention

from foveal.flash_attention import flash_attn_varlen_func
from foveal.parallel.context_attention import context_parallel_attention
from foveal.parallel.context_plan import ContextPlan

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer

__all__ = ["with_foveal"]

Window = tuple[int, int]
_CAUSAL = (-1, 0)


class PackedAttention(attention.VarlenInnerAttention):
    """Attention within each document of a rank's tokens. It takes torchtitan's own offsets."""

    @dataclass(kw_only=True, slots=True)
    class Config(attention.VarlenInnerAttention.Config):
        pass

    def __init__(self, config: Config) -> None:
        attention.InnerAttention.__init__(self)  # The parent's would load FlashAttention-3.
        self.window = tuple(config.window_size)

    def forward(
        self,
        q_THK: Tensor,  # torchtitan's sharding rules go by these names.
        k_THK: Tensor,
        v_THV: Tensor,
        *,
        attention_metadata: Any,
        scale: float | None = None,
        enable_gqa: bool = False,
        out_transform: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        q, k = q_THK.to(v_THV.dtype), k_THK.to(v_THV.dtype)  # A norm or RoPE may leave them in float32.
        out, lse = self.attend(q, k, v_THV, attention_metadata, scale)
        out = out.to(q_THK.dtype)
        return out if out_transform is None else out_transform(out, lse.T)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, metadata: Any, scale: float | None) -> Any:
        if not isinstance(metadata, attention.VarlenAttentionMetadata):
            raise TypeError(
                f"the model has made a {type(metadata).__name__} of its own, which foveal cannot use"
            )
        offsets = metadata.cu_seq_q, metadata.cu_seq_k
        band = _band(self.window)
        return flash_attn_varlen_func(q, k, v, *offsets, softmax_scale=scale, **band, return_lse=True)


class _Plans:
    """A batch's plan for each window of the model. They all deal the tokens alike."""

    def __init__(self, offsets: Tensor, length: int, windows: tuple[Window, ...], order: str) -> None:
        group = spmd_mesh_group(MeshAxisName.CP)
        self.of_window = {
            window: ContextPlan(group, length, cu_seqlens=offsets, order=order, **_band(window))
            for window in windows
        }
        positions = np.concatenate(self.of_window[windows[0]].schedule.positions)
        self.permutation = torch.tensor(positions, device=offsets.device)[None]


class ContextAttention(CPInnerAttention, PackedAttention):
    """The same on tokens that a `ContextPlan` has dealt to the ranks."""

    @dataclass(kw_only=True, slots=True)
    class Config(CPInnerAttention.Config, PackedAttention.Config):
        windows: tuple[Window, ...]  # Those of all layers, since torchtitan asks only one for the metadata.
        order: str

        def build_attention_metadata(self, positions: Tensor, **_: Any) -> _Plans:
            is_first = (positions == 0).index_fill(0, positions.new_zeros(1, dtype=torch.int64), True)
            offsets = torch.nn.functional.pad(is_first.nonzero()[:, 0], (0, 1), value=len(positions))
            return _Plans(offsets.int(), len(positions), self.windows, self.order)

    @staticmethod
    def prepare_cp_metadata(attention_metadata: _Plans, *, permutation: Tensor | None) -> _Plans:
        planned = attention_metadata.permutation
        if permutation is not planned and (permutation is not None or (planned.diff() != 1).any()):
            raise ValueError(
                "the tokens are not dealt as foveal planned; keep the load balancer of with_foveal"
            )
        return attention_metadata

    def attend(self, q: Tensor, k: Tensor, v: Tensor, metadata: Any, scale: float | None) -> Any:
        if not isinstance(metadata, _Plans):
            raise TypeError(
                f"the model has made a {type(metadata).__name__} of its own, which foveal cannot use"
            )
        if q.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph would repeat one batch's plan; set training.disable_cuda_graphs")
        plan = metadata.of_window[self.window]
        out, lse = context_parallel_attention(
            q[None], k[None], v[None], plan, softmax_scale=scale, return_lse=True
        )
        return out[0], lse[0]


class PlanBalancer(context_parallel.ContextParallelLoadBalancer):
    """Has torchtitan deal the tokens, the labels and the positions as the plans do."""

    @dataclass(kw_only=True, slots=True)
    class Config(context_parallel.ContextParallelLoadBalancer.Config):
        pass

    def __init__(self, config: Config, *, seq_len: int, attention_metadata: _Plans) -> None:
        self.plans = attention_metadata

    def generate_permutation(self) -> Tensor:
        return self.plans.permutation


def _supports(
    balancer: Any, inner: type, theirs: Callable = context_parallel.supports_cp_inner_attention
) -> bool:
    return (
        issubclass(inner, ContextAttention)
        if isinstance(balancer, PlanBalancer.Config)
        else theirs(balancer, inner)
    )


# torchtitan's table of which balancer suits which attention has no way to add to it.
context_parallel.supports_cp_inner_attention = _supports


def with_foveal(config: "Trainer.Config", *, context_parallel_degree: int | None = None) -> "Trainer.Config":
    """Returns a copy of a torchtitan recipe whose decoder layers attend with foveal.

    Under context parallelism, the copy deals each batch by a `ContextPlan`, and uses no CUDA graphs.

    Args:
        config: A `Trainer.Config` whose attention is torchtitan's varlen, flex or sliding-window flex.
        context_parallel_degree: Replaces the recipe's. torchtitan lets no recipe have a degree above 1 until
            its attention has been converted.

    Raises:
        ValueError: If a layer has another attention, such as MLA or a linear one.

    Example:
        `config = with_foveal(config, context_parallel_degree=2)`, as the last step of a recipe's function.
    """
    config = copy.deepcopy(config)
    parallelism = config.parallelism
    if context_parallel_degree is not None:
        parallelism.context_parallel_degree = context_parallel_degree
    layers = [*config.model.layers, *(getattr(config.model, "mtp_layers", None) or ())]
    places = [place[1:] for layer in layers for place in layer.traverse(attention.InnerAttention.Config)]
    windows = [_window(inner) for inner, _, _ in places]
    kind: Any = PackedAttention
    options: dict[str, Any] = {}
    if parallelism.context_parallel_degree > 1:
        distinct = tuple(sorted(set(windows)))
        # The balanced order depends on the window. A model without full attention gets no balancer.
        has_full = any(left == -1 and right <= 0 for left, right in distinct)
        order = "contiguous" if not has_full else "balanced" if len(distinct) == 1 else "zigzag"
        kind, options = ContextAttention, {"windows": distinct, "order": order}
        parallelism.context_parallel_load_balancer = PlanBalancer.Config()
        config.training.disable_cuda_graphs = True
    for (inner, parent, name), window in zip(places, windows, strict=True):
        kept = {each.name: getattr(inner, each.name) for each in fields(attention.InnerAttention.Config)}
        setattr(parent, name, kind.Config(**kept, window_size=window, **options))
    config.__post_init__()
    return config


def _window(config: Any) -> Window:
    """A subclass may compute something else, so only these very classes count."""
    if type(config) in (
        attention.VarlenInnerAttention.Config,
        PackedAttention.Config,
        ContextAttention.Config,
    ):
        return config.window_size[0], config.window_size[1]
    if type(config) is attention.FlexInnerAttention.Config:
        return _CAUSAL
    if type(config) is attention.SlidingWindowFlexInnerAttention.Config:
        return config.window_size - 1, 0
    raise ValueError(
        f"with_foveal cannot replace {type(config).__qualname__}; it takes VarlenInnerAttention, "
        "FlexInnerAttention and SlidingWindowFlexInnerAttention, before any ContextParallelTransform"
    )


def _band(window: tuple) -> dict[str, Any]:
    return {"causal": window[1] == 0, "window_size": (window[0], -1 if window[1] == 0 else window[1])}
