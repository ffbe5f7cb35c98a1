"""Gives a layer the checkpoint of the module that it replaces: the keys, and the order of the weights."""

from dataclasses import replace
from functools import partial
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foveal.integrations.megatron import model_internals as megatron

_UP = "linear_kv_up_proj"
_UP_PARTS = "linear_k_up_proj", "linear_v_up_proj"
_Q, _KV = ("linear_q_down_proj", "linear_q_up_proj"), ("linear_kv_down_proj", _UP, *_UP_PARTS)
_V4_ORDER = *_Q, "linear_kv_proj", "kv_layernorm", "q_layernorm"
_FUSED_ORDER = _Q[0], "q_layernorm", _Q[1], _KV[0], "kv_layernorm", *_KV[1:]
_LATENT_ORDER = *_Q, *_KV, "q_layernorm", "kv_layernorm"
# The formats in which the distributed optimizer stores its state under each weight's key.
_BY_KEY = (None, "fully_reshardable", "fully_sharded_model_space", "fsdp_dtensor")


class Original(NamedTuple):
    """What differs among the modules of Megatron's that one of foveal's layers can stand for."""

    # "plain" norms, Transformer Engine's "separate" ones, or the latent norms "fused" into the up-projections
    norms: str
    reads_softmax_scale: bool = False  # `MLASelfAttention` does, and the others do not.
    has_batched_linear: bool = False  # DeepSeek-V4's grouped projection is a module, and so comes later.


def put_in_order(layer: nn.Module, original: Original) -> None:
    """The distributed optimizer saves flat buffers by default, in which a weight is known by its place."""
    order: tuple[str, ...] = _FUSED_ORDER if original.norms == "fused" else _LATENT_ORDER
    children = dict(layer.named_children())
    for name in "core_attention", "linear_proj", *(_V4_ORDER if "linear_kv_proj" in children else order):
        if name in children:
            delattr(layer, name)
            setattr(layer, name, children[name])


def sharded_state_dict(
    layer: Any, axes: dict[str, int], prefix: str, offsets: tuple, metadata: dict | None
) -> dict[str, Any]:
    """Megatron's linears and Transformer Engine's norms want to find an `_extra_state`, if only None."""
    original, is_split = layer.original, hasattr(layer, _UP_PARTS[0])
    stateful = (nn.Linear, nn.RMSNorm, nn.LayerNorm) if original.norms == "separate" else nn.Linear
    names = (name for name, module in layer.named_modules() if isinstance(module, stateful))
    state = layer.state_dict(keep_vars=True)
    state |= {f"{_UP if name in _UP_PARTS else name}._extra_state": None for name in names}
    sharded = shard(layer, state, axes, prefix, offsets, metadata)
    for latent in ("q", "kv") if original.norms == "fused" else ():
        fused = f"{prefix}linear_{latent}_up_proj.layer_norm_weight"
        sharded[f"{prefix}{latent}_layernorm.weight"].key = fused
    if is_split:
        plain, value = layer.config.qk_nope_head_dim, layer.config.v_head_dim
        for name, rows in zip(_UP_PARTS, (range(plain), range(plain, plain + value)), strict=True):
            part = sharded[f"{prefix}{name}.weight"]
            build = partial(_pieces, part.without_data(), rows, plain + value)
            sharded[f"{prefix}{name}.weight"] = megatron.ShardedTensorFactory(
                f"{prefix}{_UP}.weight", part.data, build, torch.cat, part.replica_id
            )
    is_flat = (metadata or {}).get("distrib_optim_sharding_type") not in _BY_KEY
    if is_flat and (is_split or original.has_batched_linear):
        # The two layers' flat buffers have one size and two orders. The optimizer would mix up the weights,
        # and asks no module, so this makes each layer miss a key in the other's checkpoint.
        sharded[f"{prefix}linear_proj._extra_state"].key += "_needs_a_fully_reshardable_optimizer_to_move"
    return sharded


def shard(
    module: Any, state: dict[str, Any], axes: dict[str, int], prefix: str, offsets: tuple, metadata: Any
) -> dict[str, Any]:
    """`axes` has the weights that tensor parallelism divides."""
    groups = {
        "tp_group": module.pg_collection.tp,
        "dp_cp_group": megatron.utils.ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"],
    }
    return megatron.utils.make_sharded_tensors_for_checkpoint(state, prefix, axes, offsets, **groups)


def _pieces(part: Any, rows: range, head: int, key: str, data: Tensor, replica: Any, _: Any) -> list[Any]:
    """A split up-projection, or the optimizer's state of it, as shards of the combined one.

    There each head has `head` rows, of which this part has `rows`. A checkpoint wants shards of one shape.
    """
    axis, size = part.prepend_axis_num, gcd(len(rows), head)

    def along_rows(values: tuple[int, ...], value: int) -> tuple[int, ...]:
        return *values[:axis], value, *values[axis + 1 :]

    whole, pieces = part.global_shape[axis] // len(rows) * head, []
    for number, piece in enumerate(data.detach().split(size)):
        heads_before, row = divmod(part.global_offset[axis] + number * size, len(rows))
        place = {
            "global_shape": along_rows(part.global_shape, whole),
            "global_offset": along_rows(part.global_offset, heads_before * head + rows[row]),
            "axis_fragmentations": along_rows(part.axis_fragmentations, whole // size),
        }
        own = {"key": key, "data": piece, "dtype": piece.dtype, "local_shape": tuple(piece.shape)}
        pieces.append(replace(part, replica_id=replica, **own, **place))
    return pieces
