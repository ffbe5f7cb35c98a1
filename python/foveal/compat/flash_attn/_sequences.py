"""The two layouts of FlashAttention's tensors, [B, S, ...] and packed [T, ...], as packed sequences."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Sequences:
    """Where the sequences of the queries, or those of the keys, lie once their tensors are packed."""

    axes: tuple[int, ...]  # (B, S) or (T,), as the caller has the tokens
    offsets: Tensor  # int32 [B + 1]
    used: Tensor | None  # int32 [B]: only so many leading tokens of each sequence count

    @staticmethod
    def check(side: str, tensor: Tensor, cu_seqlens: Tensor | None, seqused: Tensor | None) -> None:
        """`side` is "q" or "k", and `tensor` one of that side's."""
        if tensor.dim() != (4 if cu_seqlens is None else 3):
            raise ValueError(
                f"the tensors of {'the queries' if side == 'q' else 'the keys'} must be [T, H, D] with "
                f"cu_seqlens_{side} and [B, S, H, D] without, got {list(tensor.shape)}"
            )
        for name, given in ((f"cu_seqlens_{side}", cu_seqlens), (f"seqused_{side}", seqused)):
            if given is None:
                continue
            if not isinstance(given, Tensor) or given.dtype != torch.int32 or given.dim() != 1:
                raise TypeError(f"{name} must be an int32 tensor of one dimension")
            if given.device != tensor.device:
                raise ValueError(f"{name} is on {given.device}, but must be on {tensor.device}")

    @classmethod
    def of(cls, side: str, tensor: Tensor, cu_seqlens: Tensor | None, seqused: Tensor | None) -> "Sequences":
        cls.check(side, tensor, cu_seqlens, seqused)
        axes = tuple(tensor.shape[:-2])
        if cu_seqlens is None:
            cu_seqlens = torch.arange(axes[0] + 1, dtype=torch.int32, device=tensor.device) * axes[1]
        if seqused is not None and seqused.shape[0] != cu_seqlens.shape[0] - 1:
            raise ValueError(
                f"seqused_{side} has {seqused.shape[0]} lengths for {cu_seqlens.shape[0] - 1} sequences"
            )
        return cls(axes, cu_seqlens, seqused)

    @property
    def tokens(self) -> int:
        return self.axes[0] * self.axes[1] if len(self.axes) == 2 else self.axes[0]

    def places(self) -> tuple[Tensor, Tensor]:
        """Each token's sequence and its index in it, of shape `axes`. One outside every sequence has 0, 0."""
        device = self.offsets.device
        if len(self.axes) == 2:
            rows, columns = (torch.arange(size, device=device) for size in self.axes)
            return rows[:, None].expand(self.axes), columns.expand(self.axes)
        token = torch.arange(self.tokens, device=device)
        entry = torch.searchsorted(self.offsets.contiguous(), token, right=True)
        is_inside = (entry > 0) & (entry < self.offsets.shape[0])
        sequence = (entry - 1) * is_inside
        return sequence, (token - self.offsets[sequence]) * is_inside

    def pack(self, name: str, tensor: Tensor, rank: int = 2) -> Tensor:
        """`rank` axes follow those of the tokens."""
        if tuple(tensor.shape[:-rank]) != self.axes:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; expected {list(self.axes)} and {rank} more sizes"
            )
        return tensor.flatten(0, len(self.axes) - 1)

    def unpack(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(*self.axes, *tensor.shape[1:])

    def spans(self) -> tuple[Tensor, Tensor]:
        """The first token and the length of each sequence. Offsets are clamped as the kernels clamp them."""
        offsets = self.offsets.clamp(0, self.tokens).cummax(0).values
        lengths = offsets.diff()
        return offsets[:-1], lengths if self.used is None else lengths.minimum(self.used.clamp_min(0))

    def without_last(self, count: int) -> "Sequences":
        return replace(self, used=(self.spans()[1] - min(count, 2**31 - 1)).clamp_min(0))


def visible_ranges(queries: Sequences, keys: Sequences, tokens: int, causal: bool) -> tuple[Tensor, Tensor]:
    """The keys `starts[t] <= s < ends[t]` of each packed query. One outside every sequence has none."""
    query_starts, query_lengths = queries.spans()
    token = torch.arange(tokens, dtype=torch.int32, device=query_starts.device)
    # Sequence b has the entry b + 1, after an empty one for the tokens before the first offset.
    entry = torch.searchsorted(query_starts.contiguous(), token, right=True)
    query_ends, starts, lengths = (
        pad(table, (1, 0))[entry] for table in (query_starts + query_lengths, *keys.spans())
    )
    later_queries = query_ends - 1 - token
    if causal:
        lengths = (lengths - later_queries).clamp_min(0)
    return starts, starts + lengths.where(later_queries >= 0, 0)


def in_chunks(queries: Sequences, keys: Sequences, size: int) -> tuple[Sequences, Sequences]:
    """Makes a sequence of each `size` keys, and of the queries whose own keys those are.

    Its last query is still aligned to its last key, so `causal` and windows keep their meaning.
    """
    (query_starts, query_lengths), (key_starts, key_lengths) = queries.spans(), keys.spans()
    size, count = min(size, 2**30), key_starts.shape[0]
    if count == 0:
        return queries, keys
    counts = (key_lengths + (size - 1)) // size
    ends = counts.cumsum(0)
    # The host knows only a bound on the number of chunks. The spare ones are empty, and so is the last.
    chunk = torch.arange(keys.tokens // size + count + 1, device=ends.device)
    sequence = torch.searchsorted(ends, chunk, right=True).clamp_max(count - 1)
    first = (chunk - (ends - counts)[sequence]) * size
    edges = torch.stack([first, first + size]).minimum(key_lengths[sequence])
    query_edges = (edges + (query_lengths - key_lengths)[sequence]).clamp_min(0)

    def cut(whole: Sequences, starts: Tensor, edges: Tensor) -> Sequences:
        return Sequences(whole.axes, (starts[sequence] + edges[0]).int(), (edges[1] - edges[0]).int()[:-1])

    return cut(queries, query_starts, query_edges), cut(keys, key_starts, edges)


def split_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """Views of [B, S, 3, H, D], or of [B, S, H + 2 Hk, D]."""
    if not isinstance(qkv, Tensor):
        raise TypeError(f"qkv must be a tensor, got {torch.typename(qkv)}")
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        return qkv.unbind(2)
    if qkv.dim() == 4 and num_heads_q is not None:
        key_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if key_heads > 0 and not odd:
            return qkv.split([num_heads_q, key_heads, key_heads], 2)
    raise ValueError(
        f"qkv must be [B, S, 3, H, D], or [B, S, H + 2 Hk, D] with H as num_heads_q, got {list(qkv.shape)} "
        f"and num_heads_q={num_heads_q}"
    )
