"""Inputs of `sparse_attention`, and its formula."""

from functools import partial

import torch

import formulas
import foveal
from harness import FP32, Case, flash_algorithm, int32, random
from latent_cases import key_ranges


def selected_keys(indices, keys, block_size=1, starts=None, ends=None):
    """bool [1 or Hk, T, S]."""
    indices = (indices[:, None] if indices.dim() == 2 else indices).long().transpose(0, 1)
    queries = indices.shape[1]
    starts = indices.new_zeros(queries) if starts is None else starts.long().clamp(0, keys)
    in_range = formulas.visible_keys(queries, keys, indices.device, None, starts, ends)
    chosen = torch.zeros((*indices.shape[:2], keys + 1), dtype=torch.bool, device=indices.device)
    chosen.scatter_(2, indices.where((indices >= 0) & (indices < keys), keys), True)
    blocks = (torch.arange(keys, device=indices.device) - starts[:, None]).clamp_min(0) // block_size
    return chosen.gather(2, blocks.expand(len(chosen), -1, -1)) & in_range


def formula(
    q, k, v, indices, *, block_size=1, starts=None, ends=None, softmax_scale=None, learnable_sink=None, **_
):
    heads = q.shape[1]
    visible = selected_keys(indices, len(k), block_size, starts, ends)
    k, v, visible = (
        x.repeat_interleave(heads // len(x), 0) for x in (k.movedim(1, 0), v.movedim(1, 0), visible)
    )
    scale = q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale
    sink = None if learnable_sink is None else learnable_sink[:, None]
    scores = formulas.product(q.transpose(0, 1), k.mT) * scale
    probabilities, lse = formulas.masked_softmax(scores, visible, sink)
    return formulas.product(probabilities, v).transpose(0, 1), lse.T


class SparseCase(Case):
    function = staticmethod(partial(foveal.sparse_attention, return_lse=True))
    formula = staticmethod(formula)
    token_groups = (("out", "dq"), ("dk", "dv"))

    def flash(self):
        # With `v_dim`, it takes the LSE to have the heads last.
        return flash_algorithm(formula, self.inputs, self.upstream, **self.options, v_dim=0)


def random_blocks(device, shape, blocks):
    """Unsorted and with repeats. Some are negative, and some lie past the last block."""
    outside = int32([-1, -1, -2, blocks, blocks + 1, -(2**31), 2**31 - 1, 2**30], device)
    indices = torch.randint(max(blocks, 1), shape, dtype=torch.int32, device=device)
    fillers = outside[torch.randint(len(outside), shape, device=device)]
    return indices.where(torch.rand(shape, device=device) >= 0.2, fillers)


def sparse(
    device,
    queries,
    keys,
    slots,
    block_size=1,
    heads=(8, 2),
    widths=(64, 64),
    by_head=False,
    ranges=None,
    dtype=None,
    sink=False,
    dlse=False,
    **options,
):
    kind = {"device": device, "dtype": dtype}
    inputs = {
        "q": random(queries, heads[0], widths[0], **kind),
        "k": random(keys, heads[1], widths[0], **kind),
        "v": random(keys, heads[1], widths[1], **kind),
    }
    if sink:
        inputs["learnable_sink"] = random(heads[0], device=device, dtype=FP32, std=2)
    upstream = {
        "out": random(queries, heads[0], widths[1], **kind),
        "lse": random(queries, heads[0], device=device, dtype=FP32) if dlse else None,
    }
    shape = (queries, heads[1], slots) if by_head else (queries, slots)
    reach = min(keys, 100) if ranges in ("documents", "window") else keys
    selection = {"indices": random_blocks(device, shape, -(-reach // block_size)), "block_size": block_size}
    return SparseCase(inputs, upstream, selection | key_ranges(device, queries, keys, ranges) | options)
