"""The checks of latent and block-sparse attention, and of the indexers that select their keys."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal.cli.check import formulas
from foveal.cli.check.formulas import Documents, attend, hide, product
from foveal.cli.check.operations import LENGTHS, flash_formula, packed_offsets
from foveal.cli.check.trial import Check, Formula, Shares, Tensors, Trial, as_mask

_TOPK, _SCALE = 48, 192**-0.5


def _keys(trial: Trial, sparse: bool) -> tuple[dict[str, Any], Tensor]:
    """The arguments that name each query's keys in the packed batch, and those keys as a mask."""
    visible = Documents(LENGTHS, trial.device).causal
    if not sparse:
        starts, ends = foveal.causal_ranges(packed_offsets(trial), len(visible))
        return {"starts": starts, "ends": ends}, visible
    scores, indices = hide(trial.normal(*visible.shape, dtype=torch.float32), visible).topk(_TOPK)
    indices = indices.where(scores > -math.inf, -1).int()
    return {"indices": indices}, as_mask(indices, len(visible))


def _latent_inputs(trial: Trial, width: int) -> Tensors:
    return {"q": trial.normal(sum(LENGTHS), 16, width), "kv": trial.normal(sum(LENGTHS), width, std=0.5)}


def _latent_scores(q: Tensor, kv: Tensor, visible: Tensor) -> Tensor:
    return hide(product(q.transpose(0, 1), kv.T) * _SCALE, visible)


def _latent(trial: Trial, sparse: bool, width: int, **options: Any) -> Shares:
    keys, visible = _keys(trial, sparse)

    def function(**inputs: Any) -> Tensors:
        out, lse = foveal.mla_attention(**inputs, **keys, **options, softmax_scale=_SCALE, return_lse=True)
        return {"out": out, "lse": lse}

    def formula(q: Tensor, kv: Tensor, learnable_sink: Tensor | None = None, rounded: Any = None) -> Tensors:
        out, lse, _ = attend(_latent_scores(q, kv, visible), kv[:, :512], learnable_sink, rounded)
        return {"out": out.transpose(0, 1), "lse": lse.T}

    sink = {"learnable_sink": 3 + trial.normal(16)} if width == 512 else {}  # as in DeepSeek-V4
    return trial.compare(function, formula, _latent_inputs(trial, width) | sink)


def _indexer_inputs(trial: Trial) -> Tensors:
    """Sums of multiples of 1/16 are exact, so the order of a sum cannot change a product's sign."""
    tokens = sum(LENGTHS)
    index_q, index_k = ((16 * trial.normal(tokens, *heads, 128)).round() / 16 for heads in ([64], []))
    weights = trial.normal(tokens, 64, dtype=torch.float32, std=(64 * 128) ** -0.5)
    return {"index_q": index_q, "index_k": index_k, "weights": weights}


def _topk(trial: Trial, quantize: str | None = None) -> Shares:
    inputs, (keys, visible) = _indexer_inputs(trial), _keys(trial, False)

    def formula(rounded: Any = None, **inputs: Tensor) -> Tensors:
        return {"scores": hide(formulas.index_scores(**inputs), visible)}

    index_q, index_k, weights = inputs.values()
    indices = foveal.indexer_topk(index_q, index_k, weights, _TOPK, **keys, quantize=quantize)
    if quantize is not None:
        inputs |= {name: formulas.served(inputs[name], quantize) for name in ("index_q", "index_k")}
    return trial.expect(formula, inputs, {}).selection(indices)


def _indexer_loss(trial: Trial, sparse: bool) -> Shares:
    (q, kv), (keys, visible) = _latent_inputs(trial, 576).values(), _keys(trial, sparse)
    lse = _latent_scores(q.double(), kv.double(), visible).logsumexp(2).T.float()

    def function(**inputs: Any) -> Tensors:
        return {"loss": foveal.indexer_loss(**inputs, q=q, kv=kv, lse=lse, **keys, softmax_scale=_SCALE)}

    def formula(rounded: Any = None, **inputs: Tensor) -> Tensors:
        dtype = inputs["index_q"].dtype
        probabilities = (_latent_scores(q.to(dtype), kv.to(dtype), visible) - lse.T[..., None]).exp()
        return {"loss": formulas.divergence(formulas.index_scores(**inputs), probabilities, visible)}

    return trial.compare(function, formula, _indexer_inputs(trial))


def _in_blocks(visible: Tensor, size: int) -> Tensor:
    """bool [T, blocks, S]: the visible keys of each block. Blocks count from a query's first key."""
    keys = torch.arange(len(visible), device=visible.device)
    numbers = (keys - visible.int().argmax(1, True)) // size
    return visible[:, None] & (numbers[:, None] == keys[: -(-len(keys) // size), None])


def _chosen_blocks(trial: Trial, members: Tensor, topk: int) -> tuple[Tensor, Tensor]:
    """A random selection [T, 2, topk] for each of two key heads, and its keys, bool [2,T,S]."""
    tokens, blocks, _ = members.shape
    scores, indices = hide(
        trial.normal(tokens, 2, blocks, dtype=torch.float32), members.any(2)[:, None]
    ).topk(topk)
    indices = indices.where(scores > -math.inf, -1).int()
    return indices, torch.stack([(as_mask(x, blocks)[..., None] & members).any(1) for x in indices.unbind(1)])


def sparse_case(trial: Trial, size: int, topk: int) -> tuple[Tensors, Tensor, Tensor, Formula]:
    """The inputs of `sparse_attention` as a batch of one row, its documents, a selection, and the formula."""
    lengths = (size * topk + 141, *LENGTHS[1:])
    offsets, tokens = trial.offsets(0, *lengths).cumsum(0, dtype=torch.int32), sum(lengths)
    indices, visible = _chosen_blocks(trial, _in_blocks(Documents(lengths, trial.device).causal, size), topk)
    inputs = {name: trial.normal(1, tokens, heads, 128) for name, heads in zip("qkv", (8, 2, 2), strict=True)}
    formula = partial(flash_formula, visible=visible.repeat_interleave(4, 0))
    return inputs | {"learnable_sink": 3 + trial.normal(8)}, offsets, indices, formula


def _sparse(trial: Trial, size: int, topk: int) -> Shares:
    inputs, offsets, indices, formula = sparse_case(trial, size, topk)
    starts, ends = foveal.causal_ranges(offsets, len(indices))

    def function(q: Tensor, k: Tensor, v: Tensor, learnable_sink: Tensor) -> Tensors:
        out, lse = foveal.sparse_attention(
            q[0],
            k[0],
            v[0],
            indices,
            block_size=size,
            starts=starts,
            ends=ends,
            learnable_sink=learnable_sink,
            return_lse=True,
        )
        return {"out": out[None], "lse": lse.T[None]}

    return trial.compare(function, formula, inputs)


def _block_topk(trial: Trial, pooled: bool) -> Shares:
    size, inputs, (keys, visible) = 16, _indexer_inputs(trial), _keys(trial, False)
    members = _in_blocks(visible, size)
    if pooled:
        inputs["index_k"] = inputs["index_k"][: len(visible) // size]

    def formula(rounded: Any = None, **inputs: Tensor) -> Tensors:
        scores = formulas.index_scores(**inputs)
        if not pooled:
            return {"scores": hide(scores[:, None], members).amax(2)}
        rows = keys["starts"][:, None] // size + torch.arange(members.shape[1], device=trial.device)
        return {"scores": hide(scores.gather(1, rows.clamp_max(scores.shape[1] - 1)), members.sum(2) == size)}

    index_q, index_k, weights = inputs.values()
    indices = foveal.indexer_topk(
        index_q, index_k, weights, 3, **keys, blocks=foveal.Blocks(size, pooled=pooled)
    )
    return trial.expect(formula, inputs, {}).selection(indices)


def _block_loss(trial: Trial) -> Shares:
    size, (keys, causal) = 16, _keys(trial, False)
    indices, visible = _chosen_blocks(trial, _in_blocks(causal, size), 3)
    indices, visible = indices[:, 0].contiguous(), visible[0]
    q, k = trial.normal(len(causal), 8, 128), trial.normal(len(causal), 1, 128)
    lse = _latent_scores(q.double(), k[:, 0].double(), visible).logsumexp(2).T.float()

    def function(**inputs: Any) -> Tensors:
        target: dict[str, Any] = {"q": q, "kv": k, "lse": lse, "indices": indices, "softmax_scale": _SCALE}
        return {"loss": foveal.indexer_loss(**inputs, **target, **keys, blocks=foveal.Blocks(size))}

    def formula(rounded: Any = None, **inputs: Tensor) -> Tensors:
        dtype = inputs["index_q"].dtype
        probabilities = (_latent_scores(q.to(dtype), k[:, 0].to(dtype), visible) - lse.T[..., None]).exp()
        return {"loss": formulas.divergence(formulas.index_scores(**inputs), probabilities, visible)}

    return trial.compare(function, formula, _indexer_inputs(trial))


CHECKS: dict[str, Check] = {
    "latent attention: dense, packed": partial(_latent, sparse=False, width=576),
    "latent attention: sparse": partial(_latent, sparse=True, width=576),
    "latent attention: sparse, sink, deterministic": partial(
        _latent, sparse=True, width=512, deterministic=True
    ),
    "indexer: selection": _topk,
    "indexer: quantised to fp8": partial(_topk, quantize="fp8"),
    "indexer: quantised to mxfp4": partial(_topk, quantize="mxfp4"),
    "indexer: dense loss": partial(_indexer_loss, sparse=False),
    "indexer: sparse loss": partial(_indexer_loss, sparse=True),
    "sparse attention: blocks of 4": partial(_sparse, size=4, topk=12),
    "sparse attention: blocks of 128": partial(_sparse, size=128, topk=2),
    "block indexer: best keys": partial(_block_topk, pooled=False),
    "block indexer: pooled keys": partial(_block_topk, pooled=True),
    "block indexer: loss": _block_loss,
}
