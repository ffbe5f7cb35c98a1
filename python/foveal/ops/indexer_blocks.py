"""The indexer on blocks of keys: the operators that take their queries a chunk at a time.

Both expand blocks to keys for the kernels, and a chunk bounds the memory that this takes. Here `starts` and
`ends` are always given, in tokens, with 0 <= starts <= ends.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.flop_counter import register_flop_formula

from foveal.ops import indexer, mla_core
from foveal.ops._operator import determinism_is_required
from foveal.ops._pairs import range_pairs

_CHUNK_ELEMENTS = 32 << 20  # of a table with a column for each key of a query
_UNUSED = 2**31 - 1  # sorts last


def distinct(blocks: Tensor, count: Tensor) -> Tensor:
    """Each row in ascending order, with -1 for a repeat and for whatever is outside 0 to `count` - 1."""
    ordered = blocks.where((blocks >= 0) & (blocks < count), _UNUSED).sort(-1).values
    repeats = pad(ordered, (1, 0), value=-1)[..., :-1] == ordered
    return ordered.masked_fill(repeats | (ordered == _UNUSED), -1)


def expand(blocks: Tensor, size: int, starts: Tensor, ends: Tensor) -> Tensor:
    """The keys [..., K·size] in `blocks` [..., K], or -1. `starts` and `ends` broadcast to `blocks`."""
    firsts = (starts + blocks * size).where(blocks >= 0, ends)
    keys = firsts[..., None] + torch.arange(size, dtype=blocks.dtype, device=blocks.device)
    return keys.where(keys < ends[..., None], -1).flatten(-2)


def _chunks(queries: int, columns: int) -> Iterator[slice]:
    """There is always one, so that empty work is checked too."""
    step = max(_CHUNK_ELEMENTS // max(columns, 1), 256 * min(queries, columns) // max(columns, 1), 1)
    return (slice(first, first + step) for first in range(0, max(queries, 1), step))


@torch.library.custom_op("foveal::indexer_topk_among", mutates_args=())
def select_among(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    candidates: Tensor,
    origins: Tensor,
    starts: Tensor,
    ends: Tensor,
    candidate_size: int,
    block_size: int,
    relu: bool,
    topk: int,
) -> Tensor:
    """The best blocks of rows of `index_k` that lie in both the range and the candidates, then -1.

    Blocks and candidates count from `origins`, and each range begins with a block.
    """
    result = origins.new_full((len(origins), topk), -1)
    for rows in _chunks(len(origins), candidates.shape[1] * candidate_size):
        origin, start, end = origins[rows, None], starts[rows, None], ends[rows, None]
        listed = distinct(candidates[rows], (end - origin + candidate_size - 1) // candidate_size)
        keys = expand(listed, candidate_size, origin, end)
        keys.masked_fill_(keys < start, -1)
        scores = index_q[rows], index_k, weights[rows]
        places = indexer.select_blocks(*scores, keys, None, None, relu, block_size, topk)
        if keys.shape[1]:
            firsts = keys[:, ::block_size].gather(1, places.clamp_min(0).long())
            blocks = ((firsts - origin) // block_size).where((places >= 0) & (firsts >= 0), _UNUSED)
            blocks = blocks.sort().values
            result[rows] = blocks.where(blocks != _UNUSED, -1)
    return result


select_among.register_fake(lambda *call: call[4].new_empty(call[4].shape[0], call[-1]))


@register_flop_formula(torch.ops.foveal.indexer_topk_among, get_raw=True)
def _among_flops(index_q: Tensor, index_k: Tensor, _: Any, candidates: Tensor, *rest: Any, **__: Any) -> int:
    ranges, most = _Ranges(*rest[1:3]), candidates.shape[1] * rest[3]
    return indexer.score_flops(index_q, range_pairs(ranges, index_q.shape[0], index_k.shape[0], most=most))


class _Ranges(NamedTuple):
    starts: Tensor
    ends: Tensor


class _Loss(NamedTuple):
    """The arguments of the loss. Each of the G groups is one key head, or all of them."""

    index_q: Tensor  # [T,G,J,E]
    index_k: Tensor
    weights: Tensor  # [T,G,J]
    q: Tensor  # [T,H,D]
    k: Tensor  # [S,Hk,D]
    lse: Tensor
    blocks: Tensor | None  # [T,G,K]
    starts: Tensor
    ends: Tensor
    softmax_scale: float
    size: int
    pooling: str  # of the target: "max" or "sum", or "" where each token has its own score
    relu: bool
    deterministic: bool

    def chunks(self) -> Iterator["_Loss"]:
        columns = len(self.k) if self.blocks is None else self.blocks.shape[2] * self.size
        for rows in _chunks(len(self.q), columns * self.index_q.shape[1]):
            given = {name: getattr(self, name) for name in _PER_QUERY}
            yield self._replace(**{name: x[rows] for name, x in given.items() if x is not None})

    def keys(self) -> tuple[Tensor | None, tuple]:
        """The tokens [T,G,K·size] or None for all, and the indices, starts and ends in `index_k`."""
        size, starts, ends = self.size, self.starts[:, None, None], self.ends[:, None, None]
        count = (ends - starts + (0 if self.pooling else size - 1)) // size
        if self.blocks is None:
            bounds = (starts // size, starts // size + count) if self.pooling else (starts, ends)
            return None, (None, *(x.expand(-1, self.index_q.shape[1], -1).flatten() for x in bounds))
        blocks = distinct(self.blocks, count)
        tokens = expand(blocks, size, starts, ends)
        rows = (starts // size + blocks).where(blocks >= 0, -1) if self.pooling else tokens
        return tokens, (rows.flatten(0, 1), None, None)

    def target(self, tokens: Tensor | None) -> Tensor:
        """float32 [T·G, columns]."""
        groups, key_heads = self.index_q.shape[1], self.k.shape[1]
        q, lse = (x.unflatten(1, (key_heads, x.shape[1] // key_heads)) for x in (self.q, self.lse))
        tables: list[Tensor] = []
        for head in range(key_heads):
            keys = None if tokens is None else tokens[:, head % groups], self.starts, self.ends
            table = indexer.target(q[:, head], self.k[:, head], lse[:, head], *keys, self.softmax_scale)
            if head < groups:
                tables.append(table)
            else:
                tables[0] += table
        if self.pooling:
            tables = [self._pool(table) for table in tables]
        return tables[0] if groups == 1 else torch.stack(tables, 1).flatten(0, 1)

    def _pool(self, table: Tensor) -> Tensor:
        size, count = self.size, table.shape[1] // self.size
        if self.blocks is None and count:  # A sequence's blocks begin wherever it does.
            firsts = torch.arange(count, device=table.device) * size + self.starts[:, None] % size
            firsts = firsts.clamp_max_(table.shape[1] - size)[..., None].expand(-1, -1, size)
            members = table.unfold(1, size, 1).gather(1, firsts)
        else:
            members = table[:, : count * size].unflatten(1, (count, size))
        return members.amax(2) if self.pooling == "max" else members.sum(2)

    def scores(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.index_q.flatten(0, 1), self.index_k, self.weights.flatten(0, 1)

    def compare(self, tokens: Tensor | None, keys: tuple) -> tuple[Tensor, Tensor]:
        """The losses, and their gradients in the scores."""
        return mla_core.target_loss(*self.scores(), self.target(tokens), *keys, self.relu, False)

    def allocate(self, keep: bool) -> tuple[Tensor, Tensor]:
        """The losses, and what is kept of the scores' gradients: all of them, or no column."""
        columns = 0 if self.blocks is None or not keep else self.blocks.shape[2]
        columns *= 1 if self.pooling else self.size
        shape = self.index_q.shape[:2]
        return self.lse.new_empty(shape), self.lse.new_empty((*shape, columns))

    def pairs(self) -> tuple[Any, Any]:
        """Of one head of the attention and of the indexer, if each block that is selected is a full one."""
        most = None if self.blocks is None else self.blocks.shape[2] * self.size
        pairs = range_pairs(self, self.q.shape[0], self.k.shape[0], most=most)
        return pairs, pairs // self.size if self.pooling else pairs


_PER_QUERY = "index_q", "weights", "q", "lse", "blocks", "starts", "ends"
_LOSS = (
    "Tensor index_q, Tensor index_k, Tensor weights, Tensor q, Tensor k, Tensor lse, Tensor? blocks, "
    "Tensor starts, Tensor ends, float softmax_scale, int size, str pooling, bool relu, bool deterministic"
)


@torch.library.custom_op(
    "foveal::indexer_block_loss", mutates_args=(), schema=f"(bool keep, {_LOSS}) -> (Tensor, Tensor)"
)
def block_loss(keep: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    """The losses [T,G], and with `keep` what spares the backward from computing the target again."""
    call, first = _Loss(*arguments), 0
    losses, kept = call.allocate(keep)
    for chunk in call.chunks():
        rows, first = slice(first, first + len(chunk.q)), first + len(chunk.q)
        loss, dscores = chunk.compare(*chunk.keys())
        losses[rows] = loss.view_as(losses[rows])
        if kept.shape[2]:
            kept[rows] = dscores.view_as(kept[rows])
    return losses, kept


@torch.library.custom_op(
    "foveal::indexer_block_loss_backward",
    mutates_args=(),
    schema=f"(Tensor dloss, Tensor kept, {_LOSS}) -> (Tensor, Tensor, Tensor)",
)
def _block_loss_backward(dloss: Tensor, kept: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call, first = _Loss(*arguments), 0
    dindex_q, dweights = (x.new_empty(x.shape) for x in (call.index_q, call.weights))
    dindex_k = call.index_k.new_zeros(call.index_k.shape, dtype=torch.float32)
    options = call.relu, call.deterministic or determinism_is_required()
    for chunk in call.chunks():
        rows, first = slice(first, first + len(chunk.q)), first + len(chunk.q)
        tokens, keys = chunk.keys()
        dscores = kept[rows].flatten(0, 1) if kept.shape[2] else chunk.compare(tokens, keys)[1]
        dq, dk, dw = mla_core.target_loss_backward(
            dloss[rows].flatten(), *chunk.scores(), dscores, *keys, *options
        )
        dindex_q[rows], dweights[rows] = dq.view_as(chunk.index_q), dw.view_as(chunk.weights)
        dindex_k += dk
    return dindex_q, dindex_k.to(call.index_k.dtype), dweights


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    call, kept = _Loss(*inputs[1:]), output[1]
    if kept.shape[2]:  # The attention's operands are not read again.
        call = call._replace(**{name: _no_channels(getattr(call, name)) for name in ("q", "k", "lse")})
    ctx.mark_non_differentiable(kept)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(kept, *call[:9])
    ctx.options = call[9:]


def _no_channels(x: Tensor) -> Any:
    return x.new_empty((*x.shape[:-1], 0))


def _gradients(ctx: Any, dloss: Tensor | None, _: Any) -> tuple:
    grads = (None,) * 3 if dloss is None else _block_loss_backward(dloss, *ctx.saved_tensors, *ctx.options)
    return None, *grads, *[None] * (len(_Loss._fields) - 3)


block_loss.register_fake(lambda keep, *arguments: _Loss(*arguments).allocate(keep))
block_loss.register_autograd(_gradients, setup_context=_save)
_block_loss_backward.register_fake(lambda _, __, *call: tuple(x.new_empty(x.shape) for x in call[:3]))


def _loss_flops(call: _Loss, targets: int, scores: int) -> int:
    """Of so many passes over the attention's products and over the indexer's."""
    of_attention, of_indexer = call.pairs()
    index_flops = indexer.score_flops(call.index_q.flatten(1, 2), of_indexer)
    return targets * indexer.score_flops(call.q, of_attention) + scores * index_flops


@register_flop_formula(torch.ops.foveal.indexer_block_loss, get_raw=True)
def _forward_flops(keep: bool, *arguments: Any, **_: Any) -> int:
    return _loss_flops(_Loss(*arguments), 1, 1)


@register_flop_formula(torch.ops.foveal.indexer_block_loss_backward, get_raw=True)
def _backward_flops(dloss: Tensor, kept: Tensor, *arguments: Any, **_: Any) -> int:
    return _loss_flops(_Loss(*arguments), *((0, 3) if kept.shape[2] else (1, 4)))
