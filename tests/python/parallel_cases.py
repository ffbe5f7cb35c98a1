"""Layers that are divided among ranks, and their results put together again."""

import contextlib
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import torch
from torch import distributed

import foveal
from harness import FP32
from layer_cases import (
    CONFIG,
    KINDS,
    assert_near,
    full_step,
    gradients,
    normal,
    step,
)

# A sum, unlike a mean on each rank, adds up over the ranks. A GPU's backward is the unordered one.
SUMMED = replace(CONFIG, indexer_loss_reduction="sum", deterministic=False)
WAYS = KINDS | {
    "frozen": {"mode": "frozen"},
    "warmup": {"mode": "warmup", "absorb": False},
    "absorbed warmup": {"mode": "warmup", "absorb": True},
    "no loss": {"indexer_loss_coeff": 0.0},
}


@cache
def groups(cp, tp):
    """This rank's (cp_group, tp_group), where the world is as many copies of cp by tp ranks as fit."""
    grid = torch.arange(distributed.get_world_size()).view(-1, cp, tp)
    lists = grid.mT.reshape(-1, cp).tolist(), grid.reshape(-1, tp).tolist()
    return tuple(distributed.new_subgroups_by_enumeration(ranks)[0] for ranks in lists)


def divided(whole, cp, tp, **changes):
    """A layer on this rank with the weights of `whole`."""
    cp_group, tp_group = groups(cp, tp)
    weight = whole.linear_proj.weight
    layer = foveal.AbsorbedMLA(
        replace(whole.config, **changes),
        cp_group=cp_group,
        tp_group=tp_group,
        device=weight.device,
        dtype=weight.dtype,
    )
    layer.load_state_dict(whole.state_dict())
    layer.indexer_mode = whole.indexer_mode
    return layer


def stacked(tensor, group):
    if group.size() == 1:
        return tensor[None]
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    distributed.all_gather(parts, tensor.contiguous(), group)
    return torch.stack(parts)


def own_part(layer, hidden, dout, options):
    take = partial(foveal.shard_tokens, cp_group=layer.cp.group, dim=hidden.dim() - 2)
    own = {name: take(options[name]) for name in ("position_ids", "indices") if name in options}
    return take(hidden), take(dout), options | own


def assembled(layer, results):
    """The results of all ranks as those of one process. What the ranks of `tp_group` share has equal bits."""
    whole, dim = {}, results["out"].dim() - 2 if "out" in results else None
    for name, value in results.items():
        parts = stacked(value, layer.tp.group)
        if name in layer.sharded_weights:
            value = torch.cat(parts.unbind(), layer.sharded_weights[name])
        else:
            assert all(torch.equal(part, value) for part in parts), f"{name} differs between the ranks"
        if name in ("out", "dhidden", "indices"):
            whole[name] = foveal.gather_tokens(value, layer.cp.group, dim)
        else:
            whole[name] = stacked(value, layer.cp.group).float().sum(0)
    return whole


def assert_same_step(actual, expected, dtype):
    if "indices" in expected:
        same = actual.pop("indices") == expected.pop("indices")
        assert same.all() if dtype == FP32 else same.sum() >= 0.98 * same.numel()
    assert_near(actual, expected, dtype)


def compare(whole, layer, hidden, dout, options, call=None):
    whole.zero_grad()
    layer.zero_grad()
    expected = full_step(whole, hidden, dout, **options)
    own_hidden, own_dout, own_options = own_part(layer, hidden, dout, options)
    results = step(layer if call is None else call, own_hidden, own_dout, **own_options)
    foveal.flush_weight_grads(layer)
    assert_same_step(assembled(layer, results | gradients(layer)), expected, expected["out"].dtype)


def rows(batch, length, device, **options):
    return *normal(2, batch, length, device=device), options


@contextlib.contextmanager
def sizes_sent():
    """Lists each collective with this rank's tensor: what it gives, or what a reduce-scatter gives it."""
    sent = []

    def record(name, function, position, *tensors, **options):
        sent.append((name, tensors[position]))
        return function(*tensors, **options)

    with contextlib.ExitStack() as patches:
        for name, position in (
            ("all_reduce", 0),
            ("all_gather_into_tensor", 1),
            ("reduce_scatter_tensor", 0),
        ):
            spy = partial(record, name, getattr(distributed, name), position)
            patches.enter_context(mock.patch.object(distributed, name, spy))
        yield sent
