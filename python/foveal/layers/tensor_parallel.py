"""Tensor parallelism: each rank has some of the heads, and all have the same tokens and the same indexer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.utils.checkpoint import checkpoint

from foveal.delay.wrappers import reducing_groups
from foveal.indexer import indexer_topk
from foveal.layers.batch import Batch
from foveal.layers.checkpoint import Weights
from foveal.ops import core
from foveal.ops.sharding import gathered, local
from foveal.parallel.ranks import Ranks

_TARGET_ELEMENTS = 64 << 20  # of the dense loss's target that exist at once

Shards = Mapping[str, tuple[int, int]]
"""By the name of a weight, the axis along which it is divided, and its whole size there."""


def check_division(layer: Any, tp: Ranks, name: str) -> None:
    """`name` is the caller's for the ranks of `tp`."""
    for field in layer._DIVIDED_SIZES:
        if (count := getattr(layer.config, field)) % tp.size:
            raise ValueError(f"{field} is {count}; expected a multiple of the size of {name}, {tp.size}")
    cp = layer.cp
    if tp.size > 1 and cp.size > 1:
        check_apart(tp, cp.group, "cp_group")


def check_wrappers(layer: Any) -> None:
    """A wrapper over ranks with different heads would take those for copies."""
    if not torch.compiler.is_compiling():
        for group in reducing_groups(layer, next(layer.linear_proj.parameters())):
            check_apart(layer.tp, group, "the DDP or FSDP around the layer")


def check_apart(tp: Ranks, group: Any, name: str) -> None:
    of_tp, others = map(distributed.get_process_group_ranks, (tp.group, group))
    if len({*of_tp} & {*others}) > 1:
        raise ValueError(
            f"the heads are divided among the ranks {of_tp}, by tp_group or foveal.parallelize, and {name} "
            f"has {others}; expected them to share only this one"
        )


def keep_own_shards(ranks: Ranks, shards: Shards, weights: Weights) -> None:
    """Cuts the whole weights among them down to this rank's heads."""
    for name, (axis, size) in shards.items():
        if name in weights and weights[name].dim() == 2 and weights[name].shape[axis] == size:
            own = weights[name].chunk(ranks.size, axis)[ranks.rank]
            weights[name] = own.clone(memory_format=torch.contiguous_format)


def gather_shards(ranks: Ranks, shards: Shards, weights: Weights) -> None:
    for name, (axis, _) in shards.items():
        if name in weights:
            shard = gathered(weights[name])  # FSDP may hold it.
            weights[name] = torch.cat(ranks.stack(shard).unbind(), axis)


@torch.no_grad()
def align_new_weights(ranks: Ranks, shards: Shards, layer: nn.Module, std: float) -> None:
    """Whatever the ranks' seeds, makes their shards differ and their other weights agree."""
    if not shards:
        return
    for name, weight in layer.named_parameters():
        if weight.is_meta:
            continue
        if name not in shards:
            ranks.copy_first(local(weight).detach())
            continue
        for rank in range(ranks.size):  # All draw as much, so generators that were in step stay so.
            nn.init.normal_(weight if rank == ranks.rank else torch.empty_like(weight), std=std)


def select(
    ranks: Ranks, indexer: core.Indexer, visible: core.Keys, topk: int, recipe: str | None = None
) -> Tensor:
    """Each rank selects for a stripe of the queries. That divides the work, and all get the same keys.

    The operands have already been rounded by `recipe`.
    """
    index_q, index_k, weights, relu = indexer
    starts, ends = visible.starts, visible.ends
    best = partial(indexer_topk, topk=topk, relu=relu, quantize=recipe, prequantized=True)
    if ranks.size == 1:
        return best(index_q, index_k, weights, starts=starts, ends=ends)
    assert starts is not None and ends is not None
    per_query = index_q.detach(), weights.detach(), starts, ends
    index_q, weights, starts, ends = (ranks.stripe(x, 0) for x in per_query)
    own = best(index_q, index_k, weights, starts=starts, ends=ends)
    return ranks.join_stripes(own[None], indexer.index_q.shape[0])[0].contiguous()


class Target(NamedTuple):
    """This rank's part of the indexer's target is `of(keys, kv, *shared, *per_query)`."""

    of: Callable[..., Tensor]  # It holds no tensor, which a checkpoint around the layer could then not free.
    kv: Tensor
    shared: tuple[Tensor, ...]
    per_query: tuple[Tensor, ...]
    ratio: int = 1  # of tokens to rows of `kv`


def indexer_losses(
    ranks: Ranks, batch: Batch, indexer: core.Indexer, target: Target, keys: core.Keys, deterministic: bool
) -> Tensor:
    """The indexer's loss for each token, against the heads of all ranks."""
    target_of, relu, ratio = target.of, indexer.relu, target.ratio

    def losses(indexer: core.Indexer, keys: core.Keys, *operands: Tensor) -> Tensor:
        whole = ranks.sum(target_of(keys, *operands))
        return core.target_loss(indexer, whole, keys, deterministic=deterministic)

    if keys.indices is not None:
        return losses(indexer, keys, target.kv, *target.shared, *target.per_query)

    # The dense target is made for a chunk of one row's queries at a time, and again in the backward.
    assert keys.starts is not None and keys.ends is not None
    own = batch.shape[-1]
    chunk = max(_TARGET_ELEMENTS // max(batch.length // ratio, 1), 1)
    spans = [(row, at, min(at + chunk, own)) for row in range(batch.rows) for at in range(0, own, chunk)]
    spans = spans or [(0, 0, 0)]
    sizes = [end - start for _, start, end in spans]
    per_query = indexer.index_q, indexer.weights, keys.starts, keys.ends, *target.per_query
    all_index_k = indexer.index_k.float()  # Autograd sums its gradient in float32.

    def chunk_losses(first: int, last: int, *tensors: Tensor) -> Tensor:
        index_k, index_q, weights, starts, ends, kv, *operands = tensors
        return losses(
            core.Indexer(index_q, index_k[first:last].to(index_q.dtype), weights, relu),
            core.Keys(starts=starts - first, ends=ends - first),
            kv[first:last],
            *operands,
        )

    recomputed = partial(checkpoint, chunk_losses, use_reentrant=False, preserve_rng_state=False)
    chunks = []
    for (row, _, end), *parts in zip(spans, *(x.split(sizes) for x in per_query), strict=True):
        first = row * batch.length
        last = first + batch.reach(end)
        tensors = all_index_k, *parts[:4], target.kv, *target.shared, *parts[4:]
        chunks.append(recomputed(first // ratio, last // ratio, *tensors))
    return torch.cat(chunks)
