"""Meshes and parallelized layers, and their comparison with one process."""

import copy
from functools import cache, partial

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import csa_cases
import foveal
from layer_cases import full_step, gradients, make_layer
from parallel_cases import WAYS, assert_same_step, stacked

SUMS = {"indexer_loss_reduction": "sum"}
LAYERS = {name: partial(make_layer, **way) for name, way in WAYS.items()} | {
    f"V4 {name}": partial(csa_cases.make_layer, o_groups=4, **way)
    for name, way in (csa_cases.KINDS | {"frozen": {"mode": "frozen"}}).items()
}
BOTH = "sparse", "V4 sparse"


@cache
def grid(device, tp):
    shape = distributed.get_world_size() // tp, tp
    return init_device_mesh(device, shape, mesh_dim_names=("dp", "tp"))


def line(device):
    return grid(device, distributed.get_world_size())["tp"]


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def wholes(values):
    return {name: whole(value).detach().clone() for name, value in values.items()}


def pair(name, device, sliced, **changes):
    reference = LAYERS[name](device, **changes)
    return reference, foveal.parallelize(copy.deepcopy(reference), line(device), sequence_parallel=sliced)


def own(x, mesh, sizes=None):
    """This rank's slice of [B, S, W] or [T, W]."""
    if sizes is None:
        return distribute_tensor(x.detach(), mesh, [Shard(x.dim() - 2)], src_data_rank=None).to_local()
    return x.split(sizes, -2)[mesh.get_local_rank()]


def assert_placed_as_weights(layer):
    for name, weight in layer.named_parameters():
        if weight.grad is not None:
            assert weight.grad.placements == weight.placements, name
            if weight.placements[-1].is_replicate():
                parts = stacked(weight.grad.to_local(), layer.tp.group)
                assert (parts == parts[0]).all(), f"the gradient of {name} differs between the ranks"


def compare(reference, layer, hidden, dout, options, form="plain", call=None, sizes=None):
    """Each rank checks its own slice of the results."""
    reference.zero_grad()
    layer.zero_grad()
    mesh, sliced = layer._mesh.mesh, layer._mesh.sequence_parallel
    expected = full_step(reference, hidden, dout, **options)
    if form == "DTensor":
        placement = Shard(hidden.dim() - 2) if sliced else Replicate()
        hidden, dout = (distribute_tensor(x, mesh, [placement], src_data_rank=None) for x in (hidden, dout))
    elif sliced:
        hidden, dout = own(hidden, mesh, sizes), own(dout, mesh, sizes)
        expected |= {name: own(expected[name], mesh, sizes) for name in ("out", "dhidden")}
    hidden = hidden.detach().requires_grad_()
    out, loss, *indices = (layer if call is None else call)(hidden, **options)
    assert type(out) is type(hidden)
    roots = [out, loss] if loss.requires_grad else [out]
    torch.autograd.backward(roots, [dout.to(out.dtype), None][: len(roots)])
    foveal.flush_weight_grads(layer)
    assert_placed_as_weights(layer)
    actual = {"out": out, "loss": loss, "dhidden": hidden.grad} | gradients(layer)
    if indices and indices[0] is not None:
        actual["indices"] = indices[0]
    assert_same_step(wholes(actual), expected, out.dtype)


def by_name(*cases):
    return {f"{number} {getattr(case, 'func', case).__name__}": case for number, case in enumerate(cases)}
