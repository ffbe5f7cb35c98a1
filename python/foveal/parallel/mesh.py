"""A layer's weights as DTensors on a device mesh, and the layouts of its calls.

DTensors are only the form in which weights, gradients and the caller's tensors are held. The layer computes
on their local tensors, with the collectives of `Ranks`. Only `parallelize` imports this module.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from foveal.delay.linear import Linear
from foveal.ops.sharding import from_shard, gathered
from foveal.parallel.layout import Layout, Slices
from foveal.parallel.ranks import Ranks

_UNKNOWN = -1
_TURNS = itertools.count(1)


class LayerMesh:
    """The mesh of a parallelized layer, with the placement of each of its weights. Copies share it."""

    def __init__(self, mesh: DeviceMesh, sequence_parallel: bool) -> None:
        self.mesh, self.sequence_parallel = mesh, sequence_parallel
        self.ranks = Ranks(mesh.get_group())
        self.ranks.enlist()
        self._placements: dict[str, Placement] = {}

    def __deepcopy__(self, memo: dict) -> "LayerMesh":
        return self

    def note(self, name: str, placement: Placement) -> None:
        self._placements[_unwrapped(name)] = placement

    def check_weights(self, layer: nn.Module) -> None:
        """FSDP may still hold some, and then its placement comes before ours."""
        for name, weight in layer.named_parameters():
            expected = self._placements.get(_unwrapped(name))
            if not isinstance(weight, DTensor) or weight.placements[-1] != expected:
                raise ValueError(
                    f"{name} is not placed as foveal.parallelize left it, so its gradient could be wrong; "
                    "a parallelized layer takes no further weights, adapters or parallel styles"
                )

    @staticmethod
    @torch.no_grad()
    def draw_normal(weight: Any, std: float) -> None:
        """Every rank draws a whole weight, and takes its shard of the first rank's. So any seeds will do."""
        whole = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
        if not whole.is_meta:
            weight.copy_(_placed_as(weight, nn.init.normal_(whole, std=std), 0))

    def distribute(self, weights: dict[str, Tensor], own: dict[str, Any]) -> None:
        """Cuts the plain tensors among a checkpoint's `weights` down to this rank's shards of `own`."""
        for name, value in weights.items():
            weight = own.get(name)
            if isinstance(weight, DTensor) and not isinstance(value, DTensor) and value.shape == weight.shape:
                weights[name] = _placed_as(weight, value.detach(), None)

    def read(self, hidden: Any, length: int | None, compare: bool) -> tuple[Tensor, Layout]:
        """This rank's hidden states and their layout. If it exchanges shapes, all ranks raise together.

        Args:
            hidden: the caller's.
            length: S or T of these ranks together, if the caller has said it.
            compare: exchanges the shapes even if the layout is known without that.
        """
        is_dtensor = isinstance(hidden, DTensor)
        fault = self._fault(hidden)
        if fault is None and is_dtensor:
            hidden, length = hidden.to_local(), hidden.shape[-2]
        shapes = None
        can_exchange = self.ranks.number and not torch.compiler.is_compiling()
        if self.sequence_parallel and can_exchange and (compare or length is None):
            own = [_UNKNOWN] * 2 if fault else [hidden.shape[:-2].numel(), hidden.shape[-2]]
            shapes = self.ranks.exchange([*own, _UNKNOWN if length is None else length])
        if fault is not None:
            raise fault
        if not self.sequence_parallel:
            return hidden, MeshLayout(self, is_dtensor)
        sizes = self._sizes(hidden, length) if shapes is None else self._exchanged_sizes(shapes)
        return hidden, SequenceLayout(self, is_dtensor, hidden.shape[:-2], sizes)

    def _fault(self, hidden: Any) -> Exception | None:
        if not isinstance(hidden, Tensor):
            return TypeError(f"hidden must be a tensor, got {type(hidden).__name__}")
        if hidden.dim() not in (2, 3):
            return ValueError(f"hidden has shape {list(hidden.shape)}; expected [B, S, width] or [T, width]")
        if not isinstance(hidden, DTensor):
            return None
        if hidden.device_mesh != self.mesh:
            return ValueError("hidden is a DTensor on another device mesh than foveal.parallelize was given")
        if hidden.placements[0] != (expected := self.placement_of(hidden)):
            return ValueError(
                f"hidden is placed as {hidden.placements[0]!r}; expected {expected!r}, because the layer was "
                f"parallelized with sequence_parallel={self.sequence_parallel}"
            )
        return None

    def placement_of(self, hidden: Tensor) -> Placement:
        return Shard(hidden.dim() - 2) if self.sequence_parallel else Replicate()

    def _sizes(self, hidden: Tensor, length: int | None) -> list[int]:
        """A graph cannot ask the other ranks. It takes them to have as many, which the input check tests."""
        own = hidden.shape[-2]
        if length is None:
            return [own] * self.ranks.size
        sizes = _chunk_sizes(length, self.ranks.size)
        if own != sizes[self.ranks.rank]:
            raise _not_chunks(length, sizes, f"rank {self.ranks.rank} has {own}")
        return sizes

    def _exchanged_sizes(self, shapes: list[list[int]]) -> list[int]:
        rows, sizes, lengths = map(list, zip(*shapes, strict=True))
        if _UNKNOWN in rows:
            raise ValueError("another rank of the device mesh refused its input; see that rank's error")
        if len(set(rows)) > 1:
            raise ValueError(
                f"the ranks of the device mesh have batches of {rows} rows; with sequence_parallel=True each "
                "has a slice of every row"
            )
        for length in lengths:
            if length != _UNKNOWN and sizes != (expected := _chunk_sizes(length, len(sizes))):
                raise _not_chunks(length, expected, f"they have {sizes}")
        return sizes


class MeshLayout(Layout):
    """The weights are DTensors, and each rank has all the hidden states."""

    def __init__(self, on: LayerMesh, is_dtensor: bool) -> None:
        self.on, self.is_dtensor = on, is_dtensor

    def weight(self, parameter: Any) -> Any:
        return None if parameter is None else _local_weight(parameter)

    def results(self, out: Tensor, loss: Tensor) -> tuple[Tensor, Tensor]:
        if not self.is_dtensor:
            return out, loss
        shape = *self.whole_shape(out), out.shape[-1]
        return from_shard(out, self.on.mesh, [self.on.placement_of(out)], shape), _PlainGradient.apply(loss)


class SequenceLayout(MeshLayout, Slices):
    """The weights are DTensors, and each rank has a slice of the hidden states."""

    def __init__(self, on: LayerMesh, is_dtensor: bool, batch: torch.Size, sizes: Sequence[int]) -> None:
        MeshLayout.__init__(self, on, is_dtensor)
        Slices.__init__(self, on.ranks, batch.numel(), sizes)


class MeshLinear(Linear):
    """A `Linear` whose weight is a DTensor. Its input and its output are this rank's plain tensors."""

    token_ranks: Ranks  # that each project other tokens, and so sum their gradients

    def sum_over(self, token_ranks: Ranks) -> None:
        """All ranks call this on their projections in the same order."""
        self.token_ranks, self._turn = token_ranks, next(_TURNS)

    def reset_parameters(self) -> None:
        LayerMesh.draw_normal(self.weight, self.std)

    def _plain(self, weight: Tensor) -> Tensor:
        if getattr(weight, "main_grad", None) is not None:
            raise RuntimeError(
                "a weight with a main_grad cannot be used in a layer of foveal.parallelize; under Megatron, "
                "build the layer with a tp_group"
            )
        return self.token_ranks.fan_out(_local_weight(weight))

    def _as_gradient(self, weight: Any, product: Tensor) -> Tensor:
        return from_shard(self.token_ranks.sum(product), weight.device_mesh, weight.placements, weight.shape)


def _unwrapped(name: str) -> str:
    """A weight's name without those of the wrappers for activation checkpointing and compilation."""
    return name.replace("_checkpoint_wrapped_module.", "").replace("_orig_mod.", "")


def _placed_as(weight: Any, whole: Tensor, source: int | None) -> Tensor:
    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=source)


def _local_weight(weight: Any) -> Tensor:
    if weight.device_mesh.ndim > 1:
        raise RuntimeError(
            "FSDP has not gathered a weight that the layer reads without calling its module; apply "
            "fully_shard to the whole layer"
        )
    return weight.to_local()


def _chunk_sizes(length: int, ranks: int) -> list[int]:
    """As `torch.chunk` and DTensor divide an axis."""
    most = (length + ranks - 1) // ranks
    return [min(length, (rank + 1) * most) - min(length, rank * most) for rank in range(ranks)]


def _not_chunks(length: int, expected: list[int], found: str) -> ValueError:
    return ValueError(
        f"a DTensor's shape or global_length says that the ranks of the device mesh have {length} tokens a "
        f"row, so expected {expected} of them, as torch.chunk divides, but {found}"
    )


class _PlainGradient(torch.autograd.Function):
    """A plain scalar can be added to a DTensor, and autograd then gives it a DTensor as its gradient."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return gathered(grad)
