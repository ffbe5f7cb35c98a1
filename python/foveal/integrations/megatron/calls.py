"""Reads what Megatron passes to an attention module: packed sequences, a mask, and this rank's tokens."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from foveal.delay.reducer import is_capturing
from foveal.integrations.megatron import model_internals as megatron
from foveal.parallel.agreement import sharing_refusals
from foveal.parallel.context_plan import ContextPlan
from foveal.parallel.ranks import ALONE
from foveal.torch_internals import version_of

# What has been worked out from a micro-batch's offsets or mask. All layers share it, until the tensor dies.
_DERIVED = WeakTensorKeyDictionary()


def derived_from(tensor: Tensor, make: Any, *arguments: Any) -> Any:
    """`make(tensor, *arguments)`, once for each state of the tensor."""
    if is_capturing(tensor):
        raise RuntimeError(
            "a CUDA graph would repeat what foveal has read from one micro-batch's attention_mask or packed "
            "sequences; leave the attention out of the graph, or pass no mask and divide no packed sequences"
        )
    now = 0 if tensor.is_inference() else version_of(tensor)
    version, results = _DERIVED.get(tensor, (now, {}))
    _DERIVED[tensor] = now, (results := results if version == now else {})
    key = make, *arguments
    if key not in results:
        results[key] = make(tensor, *arguments)
    return results[key]


def offsets_of(packing: Any, side: str = "q") -> tuple[Tensor | None, Tensor | None]:
    """Where the packed sequences lie, and if they are padded, how many tokens of each are real."""
    if packing is None:
        return None, None
    if packing.qkv_format != "thd":
        raise ValueError(f"packed_seq_params has qkv_format={packing.qkv_format!r}; foveal expects 'thd'")
    real, padded = getattr(packing, f"cu_seqlens_{side}"), getattr(packing, f"cu_seqlens_{side}_padded")
    return (real, None) if padded is None or padded is real else (padded, real.diff())


def is_real(packing: Any, starts: Tensor, ends: Tensor) -> Tensor:
    """Whether the tokens with these causal ranges are no padding, between the sequences or after them."""
    offsets, lengths = offsets_of(packing)
    if offsets is None or lengths is None:
        return ends > 0
    sequences = (torch.searchsorted(offsets, starts, right=True) - 1).clamp(0, len(lengths) - 1)
    return (ends > 0) & (ends - starts <= lengths[sequences])


def refuse_unless_packed_alike(packing: Any) -> None:
    """It waits for the GPU only if the queries' offsets and the keys' are different tensors."""
    queries, keys = (offsets_of(packing, side)[0] for side in ("q", "kv"))
    if queries is None or keys is None or queries is keys:
        return
    if derived_from(queries, Tensor.tolist) != derived_from(keys, Tensor.tolist):
        raise ValueError(
            "in sparse attention and under context parallelism, queries and keys need the same packed "
            "sequences"
        )


def plan_of(
    config: Any,
    groups: Any,
    packing: Any,
    tokens: Tensor,
    count: int,
    causal: bool = True,
    window: Any = (-1, -1),
) -> ContextPlan | None:
    """The plan by which Megatron has dealt this rank `count` tokens a row, or None if it has all."""
    group = megatron.resolve_cp_group(getattr(groups, "cp", None), packing)
    if group is None or group.size() == 1:
        return None
    arguments = group, count, config.attention_cp_layout, causal, tuple(window), tokens.device
    offsets, _ = offsets_of(packing)
    return _unpacked_plan(*arguments) if offsets is None else derived_from(offsets, _plan, *arguments)


def is_causal_mask(mask: Tensor, plan: ContextPlan | None) -> bool:
    """Whether Megatron's mask [B, 1, Sq, Sk], which is True on hidden keys, hides just the later ones."""
    queries, keys = (torch.arange(size, device=mask.device) for size in mask.shape[-2:])
    if plan is not None and len(queries) == len(plan.positions):
        queries = plan.positions
    else:
        queries = queries + len(keys) - len(queries)
    return bool((mask.bool() == (keys > queries[:, None])).all())


def refuse_unless_causal(mask: Tensor | None, packing: Any, plan: ContextPlan | None) -> None:
    """As everywhere in Megatron, packed sequences take the place of a mask.

    A rank may have only its own rows of the mask, so it tells the others of a refusal.
    """
    with sharing_refusals(ALONE if plan is None else plan.schedule.checked_ranks):
        if mask is not None and packing is None and not derived_from(mask, is_causal_mask, plan):
            raise ValueError(
                "attention_mask is not the causal one, and foveal cannot apply it here; describe documents "
                "by packed_seq_params, or pass attention_mask=None"
            )


def attach_indexer_loss(
    out: Tensor, loss: Tensor, coefficient: float, config: Any, layer_number: int, **groups: Any
) -> Tensor:
    """Logs the loss, and has the backward of `out` differentiate it under the schedule's loss scale."""
    if coefficient:
        is_v4 = config.experimental_attention_variant == "dsv4_hybrid"
        layers = config.num_layers + ((config.mtp_num_layers or 0) if is_v4 else 0)
        raw_loss = None if is_v4 else loss.detach() / coefficient
        megatron.log_indexer_loss(loss, layer_number, layers, raw_loss=raw_loss, **groups)
    return megatron.IndexerLossScaler.apply(out, loss)


def _plan(offsets: Tensor | None, group: Any, count: int, order: str, *band: Any) -> ContextPlan:
    causal, window, device = band
    length = count * group.size()
    plan = ContextPlan(
        group, length, causal=causal, window_size=window, cu_seqlens=offsets, order=order, device=device
    )
    edges = [0, *([] if offsets is None else offsets.tolist()), length]
    if order == "zigzag" and any(edge % (2 * group.size()) for edge in edges):
        raise ValueError(
            f"the sequences end at {sorted(set(edges))[1:]}, but zigzag context parallelism on "
            f"{group.size()} ranks needs each to be a multiple of {2 * group.size()} tokens long; pad them"
        )
    return plan


@lru_cache(maxsize=16)
def _unpacked_plan(*arguments: Any) -> ContextPlan:
    return _plan(None, *arguments)
