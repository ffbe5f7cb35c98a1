"""How an indexer selects blocks of keys, as `sparse_attention` takes them. See docs/reference/blocks.md."""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal.ops import indexer, indexer_blocks
from foveal.ops._operator import check_count

Scores = tuple[Tensor, ...]
"""`index_q`, `index_k` and `weights`."""


@dataclass(frozen=True)
class Blocks:
    """Makes `indexer_topk` select blocks of keys, and `indexer_loss` train that selection.

    Block i of query t holds the keys from `starts[t] + i * size`, as in `sparse_attention`.

    Args:
        size: The keys in a block.
        pooled: False gives a block the highest score of its visible keys. With True, `index_k` has one key
            for each complete block, in the rows of `key_blocks`, and only those blocks compete.
        first: So many leading blocks are always selected, within `topk`.
        last: The same for the last blocks that compete.
        tail: With `pooled`, the unfinished block is selected too, in a further column.
        target: With `pooled`, whether the loss takes the "max" or the "sum" of a block's probabilities.
        candidate_size: The keys in each block of `candidates`, a multiple of `size`. None means `size`.

    Example:
        ```python
        import torch, foveal

        index_q, index_k, weights = torch.randn(20, 1, 64), torch.randn(20, 64), torch.ones(20, 1)
        blocks = foveal.indexer_topk(index_q, index_k, weights, 2, blocks=foveal.Blocks(4, last=1))
        assert blocks[3].tolist() == [0, -1] and blocks[19, 1] == 4  # A query's own block is always there.
        ```
    """

    size: int = 1
    _: KW_ONLY
    pooled: bool = False
    first: int = 0
    last: int = 0
    tail: bool = False
    target: str = "max"
    candidate_size: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("size", 1), ("first", 0), ("last", 0)):
            _check_integer(name, getattr(self, name), least)
        if self.candidate_size is not None:
            _check_integer("candidate_size", self.candidate_size, 1)
            if self.candidate_size % self.size:
                raise ValueError(
                    f"candidate_size is {self.candidate_size}; expected a multiple of size, {self.size}"
                )
        if self.target not in ("max", "sum"):
            raise ValueError(f"target is {self.target!r}; expected 'max' or 'sum'")
        if self.tail and not self.pooled:
            raise ValueError("tail needs pooled=True; otherwise last=1 selects a query's own block")


def key_blocks(x: Tensor, size: int, cu_seqlens: Tensor | None = None) -> Tensor:
    """The tokens of each complete block, from which to pool the keys for `Blocks(size, pooled=True)`.

    Args:
        x: [S, ...], a value for each token.
        size: The tokens in a block.
        cu_seqlens: int32 [B + 1], the offsets of packed sequences. None means one sequence.

    Returns:
        [S // size, size, ...]. Block i of a sequence that begins at token s is in row `s // size + i`. The
        rows of no block are zero.

    Example:
        ```python
        import torch, foveal

        offsets = torch.tensor([0, 3, 8], dtype=torch.int32)
        blocks = foveal.key_blocks(torch.arange(8.0), 2, offsets)
        assert blocks.tolist() == [[0, 1], [3, 4], [5, 6], [0, 0]]
        ```
    """
    _check_integer("size", size, 1)
    if not isinstance(x, Tensor) or x.dim() == 0:
        raise TypeError(f"x must be a tensor with an axis of tokens, got {_describe(x)}")
    count = x.shape[0] // size
    if cu_seqlens is None:
        return x[: count * size].unflatten(0, (count, size))
    _check_tensor("cu_seqlens", cu_seqlens, x, "[B + 1]", _is_tensor(cu_seqlens, 1) and len(cu_seqlens) > 0)
    offsets = pad(cu_seqlens.long().clamp(0, x.shape[0]).cummax(0).values, (1, 1))
    rows = torch.arange(count, device=x.device)
    # A row is of the last sequence that begins in it or before. The padding stands for the tokens of none.
    sequence = torch.searchsorted(offsets[1:-1] // size, rows, right=True)
    firsts = rows * size + offsets[sequence] % size
    used = (sequence > 0) & (firsts + size <= offsets[sequence + 1])
    tokens = firsts.where(used, 0)[:, None] + torch.arange(size, device=x.device)
    members = x.index_select(0, tokens.flatten()).unflatten(0, (count, size))
    return members.where(used[(..., *[None] * x.dim())], 0)


def select_blocks(
    scores: Scores,
    topk: int,
    blocks: Blocks,
    candidates: Tensor | None,
    starts: Tensor | None,
    ends: Tensor | None,
    relu: bool,
    is_fp8: bool,
) -> Tensor:
    """`indexer_topk` with `blocks`. Each group of a token becomes a query of its own."""
    index_q, index_k, weights = _in_groups(scores, blocks)
    _check_integer("topk", topk, blocks.first + blocks.last)
    (tokens, groups), unit = index_q.shape[:2], blocks.size if blocks.pooled else 1
    if ends is None and unit > 1:  # The pooled keys do not tell how many tokens there are.
        _check_pooled(index_k, tokens, blocks)
    keys = tokens if ends is None and unit > 1 else (index_k.shape[0] + 1) * unit - 1
    starts, ends = (x[:, None].expand(-1, groups).flatten() for x in _ranges(index_q, keys, starts, ends))

    # Rows of `index_k` are counted from here on. The forced blocks are left out of the competition.
    span, free = blocks.size // unit, topk - blocks.first - blocks.last
    origins, rows = starts // unit, (ends - starts) // unit
    count = (rows + span - 1) // span
    first = count.clamp_max(blocks.first)
    last = (count - first).clamp_max(blocks.last)
    low, high = origins + rows.minimum(first * span), origins + rows.minimum((count - last) * span)
    operands = index_q.detach().flatten(0, 1), index_k.detach(), weights.detach().flatten(0, 1)
    if candidates is not None:
        listed = _for_groups("candidates", candidates, index_q).flatten(0, 1)
        sizes = (blocks.candidate_size or blocks.size) // unit, span
        best = indexer_blocks.select_among(*operands, listed, origins, low, high, *sizes, relu, free)
    elif span == 1:
        best = (indexer.select(*operands, low, high, relu, free, is_fp8) - origins[:, None]).clamp_min(-1)
    else:
        best = indexer.select_blocks(*operands, None, low, high, relu, span, free)
        best = (best + blocks.first).where(best >= 0, -1)

    if blocks.first:
        best = torch.cat([_run(0, first, blocks.first), best], 1)
    tail = 1 if blocks.tail else 0  # PyTorch cannot add a bool to a symbolic integer.
    if trailing := blocks.last + tail:
        places = (best >= 0).sum(1, keepdim=True) + torch.arange(trailing, device=best.device)
        length = last + ((ends - starts) % unit > 0) if blocks.tail else last
        best = pad(best, (0, trailing), value=-1).scatter(1, places, _run(count - last, length, trailing))
    return best.view(*scores[0].shape[:-2], topk + tail)


def block_loss(
    scores: Scores,
    attention: tuple[Tensor, ...],
    indices: Tensor | None,
    blocks: Blocks,
    starts: Tensor | None,
    ends: Tensor | None,
    options: tuple[float, bool, bool],
    most_kept: int,
) -> Tensor:
    """`indexer_loss` with `blocks`. `options` are its `softmax_scale`, `relu` and `deterministic`."""
    index_q, index_k, weights = _in_groups(scores, blocks)
    (q, k, lse), (tokens, groups) = attention, index_q.shape[:2]
    if not (_is_tensor(q, 3) and q.shape[0] == tokens and _is_tensor(k, 2, 3)):
        raise ValueError(
            f"q is {_describe(q)} and kv {_describe(k)}; expected [{tokens}, H, D] and [S, Hk, D] or [S, D]"
        )
    k = k if k.dim() == 3 else k[:, None]
    if k.shape[1] == 0 or q.shape[1] % k.shape[1] or groups not in (1, k.shape[1]):
        raise ValueError(
            f"q has {q.shape[1]} heads, kv {k.shape[1]}, and index_q {groups} groups; expected the key heads "
            "to divide the former, and one group for each of them or for all"
        )
    _check_tensor("lse", lse, q, "[T, H]", _is_tensor(lse, 2) and lse.shape == q.shape[:2], torch.float32)
    _check_pooled(index_k, k.shape[0], blocks)
    keep = False
    if indices is not None:
        indices = _for_groups("indices", indices, index_q)
        keep = bool(indices.numel() * (1 if blocks.pooled else blocks.size) <= most_kept)
    keys = indices, *_ranges(index_q, k.shape[0], starts, ends)
    rule = options[0], blocks.size, blocks.target if blocks.pooled else "", *options[1:]
    losses, _ = indexer_blocks.block_loss(keep, index_q, index_k, weights, q, k, lse, *keys, *rule)
    return losses.view(scores[0].shape[:-2])


def _run(begin: Tensor | int, length: Tensor, columns: int) -> Tensor:
    """For each query, `length` numbers from `begin` on, and then -1."""
    steps = torch.arange(columns, dtype=torch.int32, device=length.device)[:, None]
    return (begin + steps).where(steps < length, -1).T


def _in_groups(scores: Scores, blocks: Blocks) -> Scores:
    """With `index_q` as [T, G, J, E] and `weights` as [T, G, J]."""
    index_q, index_k, weights = scores
    if not isinstance(blocks, Blocks):
        raise TypeError(f"blocks must be a foveal.Blocks, got {type(blocks).__name__}")
    if not (_is_tensor(index_q, 3, 4) and _is_tensor(index_k, 2)):
        raise ValueError(
            f"index_q is {_describe(index_q)} and index_k {_describe(index_k)}; "
            "expected [T, J, E] or [T, G, J, E], and [S, E]"
        )
    fits = isinstance(weights, Tensor) and weights.shape == index_q.shape[:-1]
    _check_tensor("weights", weights, index_q, "of the leading sizes of index_q", fits, torch.float32)
    return scores if index_q.dim() == 4 else (index_q[:, None], index_k, weights[:, None])


def _for_groups(name: str, blocks: Tensor, index_q: Tensor) -> Tensor:
    """[T, K] or [T, G, K] as the latter."""
    tokens, groups = index_q.shape[:2]
    fits = _is_tensor(blocks, 2, 3) and blocks.shape[:-1] in ((tokens,), (tokens, groups))
    _check_tensor(name, blocks, index_q, f"[{tokens}, K] or [{tokens}, {groups}, K]", fits)
    return blocks if blocks.dim() == 3 else blocks[:, None].expand(-1, groups, -1)


def _ranges(queries: Tensor, keys: int, starts: Tensor | None, ends: Tensor | None) -> tuple[Tensor, Tensor]:
    """With their defaults, and clamped as the kernels clamp them."""
    tokens = queries.shape[0]
    for name, given in (("starts", starts), ("ends", ends)):
        if given is not None:
            _check_tensor(name, given, queries, f"[{tokens}]", _is_tensor(given, 1) and len(given) == tokens)
    if ends is None:
        ends = torch.arange(keys - tokens + 1, keys + 1, dtype=torch.int32, device=queries.device)
    starts = torch.zeros_like(ends) if starts is None else starts.clamp(0, keys)
    return starts, ends.clamp_max(keys).maximum(starts)


def _check_pooled(index_k: Tensor, keys: int, blocks: Blocks) -> None:
    rows = keys // blocks.size if blocks.pooled else keys
    if index_k.shape[0] != rows:
        each = f"complete block of {blocks.size} " if blocks.pooled else ""
        raise ValueError(
            f"index_k has {len(index_k)} rows; expected {rows}, one for each {each}of {keys} keys"
        )


def _check_integer(name: str, value: Any, least: int) -> None:
    if type(value) is bool or not issubclass(type(value), (Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} is {value}; expected at least {least}")
    check_count(name, value)


def _check_tensor(
    name: str, given: Any, like: Tensor, shape: str, fits: bool, dtype: torch.dtype = torch.int32
) -> None:
    if not isinstance(given, Tensor) or given.dtype != dtype:
        raise TypeError(f"{name} is {_describe(given)}; expected a tensor of {dtype}")
    if not fits or given.device != like.device:
        raise ValueError(f"{name} is {_describe(given)} on {given.device}; expected {shape} on {like.device}")


def _is_tensor(value: Any, *ranks: int) -> bool:
    return isinstance(value, Tensor) and value.dim() in ranks


def _describe(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
