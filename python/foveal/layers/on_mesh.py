"""Turns a layer into a tensor-parallel one whose parameters are DTensors."""

import functools
import zlib
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from foveal.delay.linear import Linear
from foveal.layers import tensor_parallel
from foveal.layers.checks import check_choice
from foveal.layers.module import Layer
from foveal.ops.sharding import is_dtensor
from foveal.parallel.ranks import ALONE

_Layer = TypeVar("_Layer", bound=Layer)

# What each parameter has become. It is still alive if another layer shares it, and the tie is then kept.
_REPLACEMENTS = WeakTensorKeyDictionary()


def parallelize(layer: _Layer, device_mesh: Any, *, sequence_parallel: bool = False) -> _Layer:
    """Divides a layer's heads among the ranks of a mesh, in place, and makes every parameter a DTensor.

    All ranks of the mesh call it together, before `fully_shard` and before they build an optimizer. The
    weights are those of the first rank. Each gradient is complete and placed as its weight, so optimizers,
    `clip_grad_norm_` and `torch.distributed.checkpoint` need nothing else.

    The layer then takes `hidden` as a plain tensor or a DTensor, and returns `out` in the same form. Its
    other arguments and results, the indexer's loss among them, are those of all tokens on every rank.

    Args:
        layer: An `AbsorbedMLA` or a `CompressedSparseAttention`, on any device or on "meta".
        device_mesh: A `DeviceMesh` of one dimension, such as `mesh["tp"]`. Its size divides
            `num_attention_heads`, and in `CompressedSparseAttention` also `o_groups`.
        sequence_parallel: `hidden` and `out` are each rank's contiguous slice of the sequence, which may be
            empty. Otherwise all ranks have the whole of both.

    Returns:
        The layer.

    Example:
        ```python
        import torch
        from torch.distributed.device_mesh import init_device_mesh

        import foveal

        alone = {"store": torch.distributed.HashStore(), "rank": 0, "world_size": 1}  # not under torchrun
        torch.distributed.init_process_group("gloo", **alone)
        mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))

        config = foveal.MLAConfig(hidden_size=64, num_attention_heads=4, q_lora_rank=32, kv_lora_rank=32)
        layer = foveal.parallelize(foveal.AbsorbedMLA(config), mesh, sequence_parallel=True)
        hidden = torch.randn(2, 16, 64).chunk(mesh.size(), dim=1)[mesh.get_local_rank()]
        out, indexer_loss = layer(hidden)
        out.square().sum().backward()
        torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        torch.distributed.destroy_process_group()
        ```
    """
    from torch.distributed.device_mesh import DeviceMesh

    from foveal.parallel.mesh import LayerMesh

    if not isinstance(device_mesh, DeviceMesh):
        raise TypeError(f"device_mesh must be a DeviceMesh, got {type(device_mesh).__name__}")
    if device_mesh.ndim != 1:
        raise ValueError(f"device_mesh has {device_mesh.ndim} dimensions; expected one, such as mesh['tp']")
    if device_mesh.get_coordinate() is None:
        raise ValueError("device_mesh does not hold this rank")
    on = LayerMesh(device_mesh, sequence_parallel)
    try:
        check_choice("sequence_parallel", sequence_parallel, (True, False))
        _check_layer(layer)
        tensor_parallel.check_division(layer, on.ranks, "device_mesh")
    except (TypeError, ValueError):
        _compare(on, 0)
        raise
    _compare(on, 1 + zlib.crc32(_describe(layer, bool(sequence_parallel)).encode()))
    _distribute(layer, on)
    _watch_optimizers()
    return layer


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced_weights)


def _refuse_replaced_weights(optimizer: Optimizer, *_: Any) -> None:
    """A replaced weight that another module still uses has a gradient, and may be stepped."""
    if torch.compiler.is_compiling() or not _REPLACEMENTS:
        return
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if any(w in _REPLACEMENTS and w.requires_grad and w.grad is None for w in weights):
        raise RuntimeError(
            "the optimizer holds weights that foveal.parallelize has replaced, so it would not train the "
            "layer; build it after foveal.parallelize"
        )


def _check_layer(layer: Any) -> None:
    if not isinstance(layer, Layer):
        raise TypeError(
            f"layer is a {type(layer).__name__}; expected a foveal.AbsorbedMLA or CompressedSparseAttention"
        )
    if layer._mesh is not None or layer.tp.size > 1:
        raise ValueError("the layer's heads are divided already, by foveal.parallelize or by a tp_group")
    if layer.weight_grads.waiting:
        raise ValueError("the layer has delayed weight gradients waiting; flush or discard them first")
    for name, weight in layer.named_parameters():
        if is_dtensor(weight):
            raise ValueError(f"{name} is a DTensor already; call foveal.parallelize before fully_shard")
    for name, module in _projections(layer):
        if type(module) is not Linear:
            raise TypeError(
                f"{name} is a {type(module).__name__}; foveal.parallelize can divide only the layer's own "
                "projections, not wrapped or replaced ones"
            )


def _projections(layer: nn.Module) -> list[tuple[str, Any]]:
    return [(name, each) for name, each in layer.named_modules() if name.split(".")[-1].startswith("linear_")]


def _describe(layer: Layer, sequence_parallel: bool) -> str:
    """What the ranks must agree on."""
    weights = [(name, w.shape, w.dtype, w.requires_grad, w.is_meta) for name, w in layer.named_parameters()]
    return repr((layer.config, layer.indexer_mode, weights, sequence_parallel))


def _compare(on: Any, digest: int) -> None:
    """A rank that is about to raise sends 0, so that the others raise too."""
    digests = {each for (each,) in on.ranks.exchange([digest])} if on.ranks.number else {digest}
    if digest and 0 in digests:
        raise ValueError("foveal.parallelize failed on another rank of device_mesh; see that rank's error")
    if digest and len(digests) > 1:
        raise ValueError(
            "the ranks of device_mesh differ in sequence_parallel, or in their layers' configuration, dtype "
            "or frozen weights; give all of them the same"
        )


def _distribute(layer: Any, on: Any) -> None:
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    from foveal.parallel.mesh import MeshLinear

    axes = layer._head_axes()
    for name, weight in list(layer.named_parameters(remove_duplicate=False)):
        placement = Shard(axes[name]) if name in axes else Replicate()
        on.note(name, placement)
        new = _REPLACEMENTS.get(weight)
        if new is None or (new.device_mesh, new.placements) != (on.mesh, (placement,)):
            # The broadcast of a replica writes in place, and the old parameter is not ours to change.
            whole = weight.detach() if name in axes else weight.detach().clone()
            new = nn.Parameter(distribute_tensor(whole, on.mesh, [placement]), weight.requires_grad)
            _REPLACEMENTS[weight] = new
        path, _, attribute = name.rpartition(".")
        setattr(layer.get_submodule(path), attribute, new)
    for name, module in _projections(layer):
        # The indexer's queries, like the attention's, are projected from a latent of all tokens.
        reads_hidden = f"{name}.weight" not in axes and not name.endswith("linear_wq_b")
        module.__class__ = MeshLinear
        module.sum_over(on.ranks if on.sequence_parallel and reads_hidden else ALONE)
    layer._mesh = on
    for module in layer.modules():  # The layer and its indexer.
        if hasattr(module, "tp"):
            module.tp = on.ranks
