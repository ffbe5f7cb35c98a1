"""How the attention operators take DTensors: each rank runs the operator on its own share.

A rule names the axes of an operator's tensors, as an einsum does:

    b  the batch                  h  the query heads      .  an axis that is never divided
    t  the packed queries         g  the key heads        s  the packed keys, which every rank needs whole

An axis with a capital letter may also have a size of 1, and is then shared.

The placements of the queries decide which axis each dimension of the mesh divides, and the other tensors are
redistributed to match. A tensor that lacks the axis is replicated, and its gradient is a partial sum. Every
check reads only global shapes and placements, so all ranks raise together.
"""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A plain tensor stands for the whole of its values. For these, nothing would show that a shard was meant.
_NEVER_PLAIN = ("q", "k", "v", "kv", "index_q", "index_k")


class Rule(NamedTuple):
    queries: str
    axes: Mapping[str, str]  # by argument
    results: tuple[str, ...]  # Where one lacks a divided axis, it is a partial sum, or `_MAXIMA`.
    packed: "Rule | None" = None  # for queries without a batch axis
    divides_queries: bool = False  # on all ranks, even on those that have the same queries


_MAXIMA = "h^"
# By name and rank, the arguments that may leave out an axis.
_SHARED_FORMS = {("alibi_slopes", 1): "h", ("indices", 2): "t."}
_VARIANT = {
    "mask_cells": "BH...",
    "mask_bits": "..",
    "bias": "BH..",
    **{
        f"{features}_{kind}": axes
        for features, axes in (("head", "BH."), ("query", "BH.."), ("key", "BH.."), ("table", "."))
        for kind in ("ints", "floats")
    },
}


def _flash_rules(b: str) -> tuple[Rule, ...]:
    rows, keys, lse = f"{b}.h.", f"{b}.g.", f"{b}h."
    axes = {"q": rows, "k": keys, "v": keys, "learnable_sink": "h", "alibi_slopes": f"{b or '.'}h"}
    axes |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k"), ".")
    results = {"out": rows, "dout": rows, "lse": lse, "dlse": lse}
    return (
        Rule("q", axes, (rows, lse)),
        Rule("q", axes | _VARIANT, (rows, lse, _MAXIMA)),
        Rule("q", axes | results, (rows, keys, keys, "h")),
    )


_FLASH, _FLASH_VARIANT, _FLASH_BACKWARD = (
    dense._replace(packed=packed) for dense, packed in zip(_flash_rules("b"), _flash_rules(""), strict=True)
)
_KEYS = {"indices": "t.", "starts": "t", "ends": "t"}
_INDEXER = {"index_q": "t..", "index_k": "s.", "weights": "t."} | _KEYS

_LATENT = {"q": "th.", "kv": "s.", "learnable_sink": "h"} | _KEYS

RULES = {
    "flash_attention_forward": _FLASH,
    "flash_attn_variant_forward": _FLASH_VARIANT,
    "flash_attention_backward": _FLASH_BACKWARD,
    "mla_attention_forward": Rule("q", _LATENT, ("th.", "th")),
    "mla_attention_forward_with_max": Rule("q", _LATENT, ("th.", "th", _MAXIMA)),
    "sparse_attention_forward": Rule(
        "q",
        {"q": "th.", "k": "sg.", "v": "sg.", "learnable_sink": "h"} | _KEYS | {"indices": "tg."},
        ("th.", "th"),
    ),
    # The indexer sums over its heads before it selects or normalises, so a rank needs all of a query's.
    "indexer_topk": Rule("index_q", _INDEXER, ("t.",), divides_queries=True),
    "indexer_loss_forward": Rule(
        "index_q", _INDEXER | {"q": "t..", "kv": "s.", "lse": "t."}, ("t", "t."), divides_queries=True
    ),
}


def is_dtensor(value: Any) -> bool:
    """It does not import DTensor, which takes half a second."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor. Anything else stays as it is."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def gathered(value: Any) -> Any:
    """The whole of a DTensor. Anything else stays as it is."""
    return value.full_tensor() if is_dtensor(value) else value


def from_shard(shard: Tensor, mesh: Any, placements: Any, shape: Any) -> Any:
    """A contiguous DTensor of this global shape, whose shards may be unequal."""
    from torch.distributed.tensor import DTensor

    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return DTensor.from_local(shard, mesh, placements, shape=torch.Size(shape), stride=tuple(strides))


def call_on_shards(rule: Rule, call: Callable[[tuple], Any], arguments: dict[str, Any]) -> Any:
    """Runs an operator, of whose `arguments` some are DTensors. Its results are DTensors."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    if rule.packed is not None and arguments["cu_seqlens_q"] is not None:
        rule = rule.packed
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    sizes = _sizes(rule, tensors)
    queries: Any = arguments[rule.queries]
    mesh, divided = queries.device_mesh, _divided_axes(rule, queries)
    if "t" in divided and "ends" not in tensors:  # The default counts from a rank's own last query.
        last = sizes["s"] + 1
        tensors["ends"] = torch.arange(last - sizes["t"], last, dtype=torch.int32, device=queries.device)
    shared_head: Any = _shared_key_head(rule, sizes, mesh, divided) if "g" in sizes else None

    shards = {}
    for name, tensor in tensors.items():
        axes = _axes(rule, name, tensor)
        own_axes = axes.replace("g", "h") if shared_head is None else axes
        whole: Any = tensor
        if not is_dtensor(tensor):
            whole = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        shard = whole.redistribute(mesh, _placements(own_axes, divided, Replicate())).to_local(
            grad_placements=_placements(own_axes, divided, Partial())
        )
        shard = _awaited(shard)
        shards[name] = shard.narrow(own_axes.index("g"), shared_head, 1) if "g" in own_axes else shard

    results = call(tuple((arguments | shards).values()))
    wrapped = []
    for axes, shard in zip(rule.results, (results,) if len(rule.results) == 1 else results, strict=True):
        if shard is not None:
            partial, axes = Partial("max" if axes == _MAXIMA else "sum"), axes.rstrip("^")
            shape = [sizes.get(axis, size) for axis, size in zip(axes, shard.shape, strict=True)]
            shard = from_shard(shard, mesh, _placements(axes.replace("g", "h"), divided, partial), shape)
            if partial.reduce_op == "max":
                shard = shard.redistribute(mesh, _placements(axes, divided, Replicate()))
            if rule.divides_queries and axes == rule.results[0]:
                kept = [each if each.is_shard(0) else Replicate() for each in queries.placements]
                shard = shard.redistribute(mesh, kept)
        wrapped.append(shard)
    return wrapped[0] if len(wrapped) == 1 else tuple(wrapped)


def _awaited(shard: Any) -> Tensor:
    """A redistribution returns a subclass, which would take the operator through the dispatcher."""
    return shard.wait() if not torch.compiler.is_compiling() and hasattr(shard, "wait") else shard


def _axes(rule: Rule, name: str, tensor: Tensor) -> str:
    axes = _SHARED_FORMS.get((name, tensor.dim()), rule.axes[name])
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {len(axes)} axes")
    pairs = zip(axes, tensor.shape, strict=True)
    return "".join(["." if axis.isupper() and size == 1 else axis.lower() for axis, size in pairs])


def _sizes(rule: Rule, tensors: dict[str, Any]) -> dict[str, int]:
    """The global size of each named axis. It checks what the shapes of the shards could not show."""
    for name in _NEVER_PLAIN:
        if name in rule.axes and not is_dtensor(tensors.get(name)):
            raise TypeError(f"{name} must be a DTensor, because another argument is one")
    sizes: dict[str, int] = {}
    mesh = tensors[rule.queries].device_mesh
    for name, tensor in tensors.items():
        if name not in rule.axes:
            option = "dropout" if name == "dropout_seed" else name  # The ranks would drop the same weights.
            raise ValueError(
                f"{option} cannot be used with DTensors; pass each rank's tensors, by to_local()"
            )
        if is_dtensor(tensor) and tensor.device_mesh != mesh:
            raise ValueError(f"{name} is on another device mesh than {rule.queries}")
        for axis, size in zip(_axes(rule, name, tensor), tensor.shape, strict=True):
            if axis != "." and axis not in sizes:
                sizes[axis] = size
            elif axis != "." and sizes[axis] != size:
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}; expected {sizes[axis]} in place of {size}, "
                    "as beside DTensors every shape is that of all ranks together"
                )
    return sizes


def _divided_axes(rule: Rule, queries: Any) -> list[str | None]:
    """For each dimension of the mesh, the axis that it divides, or None if its ranks do the same work."""
    from torch.distributed.tensor import Shard

    if rule.divides_queries:
        return ["t"] * len(queries.placements)
    divided: list[str | None] = []
    for placement in queries.placements:
        axis = rule.axes[rule.queries][placement.dim] if type(placement) is Shard else None
        if axis == "." or (axis is None and not placement.is_replicate() and not placement.is_partial()):
            raise ValueError(
                f"{rule.queries} is placed as {placement!r}, but attention can be divided only by batch or "
                "by heads; redistribute it, or use context parallelism to divide a sequence"
            )
        divided.append(axis)
    return divided


def _shared_key_head(rule: Rule, sizes: dict[str, int], mesh: Any, divided: list[str | None]) -> Any:
    """With fewer key heads than ranks, the one that this rank's queries share. Otherwise None."""
    dims = [dim for dim, axis in enumerate(divided) if axis == "h"]
    heads, key_heads, ranks = sizes["h"], sizes["g"], math.prod([mesh.size(dim) for dim in dims])
    if ranks == 1 or (key_heads > 0 and heads % key_heads == 0 and key_heads % ranks == 0):
        return None
    is_forward = "dout" not in rule.axes
    if not (is_forward and key_heads > 0 and heads % ranks == 0 and ranks % key_heads == 0):
        raise ValueError(
            f"{heads} heads with {key_heads} key heads cannot be divided among {ranks} ranks; each rank must "
            "get as many whole groups of heads" + (", or an equal part of one" if is_forward else "")
        )
    rank = 0
    for dim in dims:
        rank = rank * mesh.size(dim) + mesh.get_local_rank(dim)
    return rank // (ranks // key_heads)


def _placements(axes: str, divided: list[str | None], if_absent: Any) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    return [
        Replicate() if axis is None else Shard(axes.index(axis)) if axis in axes else if_absent
        for axis in divided
    ]
