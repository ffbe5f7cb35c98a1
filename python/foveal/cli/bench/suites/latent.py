"""What the `mla` and `indexer` suites share: selections, and the keys that a chunk of queries sees."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import embedding

from foveal.cli.bench.case import Tensors

CHUNK_QUERIES = 256


def random_selection(
    queries: int, keys: int, slots: int, device: torch.device, ascending: bool = True
) -> torch.Tensor:
    """Distinct random keys for each query, as int32 [queries, slots]."""
    parts = []
    for rows in chunks(queries):
        chosen = torch.rand(rows.stop - rows.start, keys, device=device).topk(slots).indices.int()
        parts.append(chosen.sort().values if ascending else chosen)
    return torch.cat(parts)


def correlated_selection(queries: int, keys: int, slots: int, device: torch.device) -> torch.Tensor:
    """The best keys by a shared score plus a quarter as much noise: a model of a trained indexer."""
    shared = torch.randn(keys, device=device)
    noises = (torch.randn(rows.stop - rows.start, keys, device=device) for rows in chunks(queries))
    return torch.cat([(shared + 0.25 * noise).topk(slots).indices.int().sort().values for noise in noises])


def count_pairs(queries: int, keys: int, slots: int | None) -> int:
    """Without slots, the queries are causal and aligned to the last key."""
    return queries * slots if slots else queries * keys - queries * (queries - 1) // 2


def chunks(queries: int) -> list[slice]:
    return [slice(start, min(start + CHUNK_QUERIES, queries)) for start in range(0, queries, CHUNK_QUERIES)]


@dataclass(frozen=True)
class Visible:
    """The keys that a chunk of queries sees: those selected, or else all up to its own position."""

    indices: torch.Tensor | None
    rows: slice
    queries: int

    def keys(self, table: torch.Tensor) -> torch.Tensor:
        """[queries, slots, width] when selected; otherwise [keys, width], shared by the chunk."""
        if self.indices is None:
            return table[: len(table) - self.queries + self.rows.stop]
        return embedding(self.indices[self.rows], table)

    def mask(self, scores: torch.Tensor, fill: float = -math.inf) -> torch.Tensor:
        """Hides what lies after each query, in scores of shape [queries, heads, keys]."""
        if self.indices is not None:
            return scores
        queries, _, keys = scores.shape
        later = scores.new_ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
        return scores.masked_fill(later[:, None], fill)


def walk(
    indices: torch.Tensor | None, *per_query: torch.Tensor
) -> Iterator[tuple[Visible, Sequence[torch.Tensor]]]:
    """Each chunk, with its rows of the given tensors. `split` has a far cheaper backward than slicing."""
    queries = len(per_query[0])
    for rows, *parts in zip(
        chunks(queries), *(tensor.split(CHUNK_QUERIES) for tensor in per_query), strict=True
    ):
        yield Visible(indices, rows, queries), parts


def float_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().float().requires_grad_()


def concatenate(parts: Sequence[Tensors]) -> Tensors:
    return {name: torch.cat([part[name].detach() for part in parts]) for name in parts[0]}
