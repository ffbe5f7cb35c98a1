"""The indexer on blocks, one query at a time and in float64."""

import itertools

import torch

import foveal
from harness import int32, usual_dtype


def packed_ranges(lengths, device, padding=0):
    offsets = int32([0, *itertools.accumulate(lengths)], device)
    return offsets, *foveal.causal_ranges(offsets, sum(lengths) + padding)


def whole_numbers(device, tokens, rows, shape, dtype=None):
    """`index_q`, `index_k` and `weights` whose scores are exact in any dtype, and often tied."""
    index_q, index_k, weights = (
        torch.randint(-2, 3, size, device=device)
        for size in ((tokens, *shape), (rows, shape[-1]), (tokens, *shape[:-1]))
    )
    dtype = dtype or usual_dtype(device)
    return index_q.to(dtype), index_k.to(dtype), weights.float()


def all_scores(index_q, index_k, weights, relu=True):
    """[T, G, rows of index_k]."""
    if index_q.dim() == 3:
        index_q, weights = index_q[:, None], weights[:, None]
    dots = torch.einsum("tgje,se->tgjs", index_q, index_k)
    return ((dots.relu() if relu else dots) * weights[..., None]).sum(2)


def selection(index_q, index_k, weights, topk, blocks, starts, ends, candidates=None, relu=True):
    scores = all_scores(*(x.cpu().double() for x in (index_q, index_k, weights)), relu).tolist()
    size, result = blocks.size, []
    for t, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        for group, row in enumerate(scores[t]):
            if blocks.pooled:
                of_block = row[start // size :][: (end - start) // size]
            else:
                of_block = [max(row[first : min(first + size, end)]) for first in range(start, end, size)]
            count = len(of_block)
            forced = {i for i in range(count) if i < blocks.first or i >= count - blocks.last}
            others = [i for i in range(count) if i not in forced]
            if candidates is not None:
                allowed = set((candidates[t] if candidates.dim() == 2 else candidates[t, group]).tolist())
                others = [i for i in others if i * size // (blocks.candidate_size or size) in allowed]
            others.sort(key=lambda i: -of_block[i])
            chosen = sorted([*forced, *others[: topk - len(forced)]])
            chosen += [count] if blocks.tail and (end - start) % size else []
            result.append(chosen + [-1] * (topk + blocks.tail - len(chosen)))
    return int32(result, index_q.device).view(*index_q.shape[:-2], topk + blocks.tail)


def visible(indices, size, starts, ends, keys):
    """bool [T, G, S]: the keys of the selected blocks, or with None all in the range."""
    places = torch.arange(keys, device=starts.device) - starts[:, None, None]
    seen = (places >= 0) & (places < (ends - starts)[:, None, None])
    if indices is None:
        return seen
    indices = indices if indices.dim() == 3 else indices[:, None]
    return seen & (places[..., None] // size == indices[:, :, None]).any(3)


def attention_scores(q, k, seen, scale):
    """[T, H, S]."""
    scores = torch.einsum("thd,shd->ths", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1)) * scale
    return scores.masked_fill(~seen.repeat_interleave(q.shape[1] // seen.shape[1], 1), -torch.inf)


def divergence(index_q, index_k, weights, q, k, indices, blocks, starts, ends, scale, relu=True):
    scores = all_scores(index_q, index_k, weights.to(index_q.dtype), relu)
    groups, size = scores.shape[1], blocks.size
    seen = visible(indices, size, starts, ends, len(k))
    mass = attention_scores(q.to(index_q.dtype), k.to(index_q.dtype), seen, scale).softmax(2).nan_to_num()
    mass, seen = mass.unflatten(1, (groups, -1)).sum(2), seen.expand(-1, groups, -1)
    losses = []
    for t, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        row, target, kept = scores[t], mass[t], seen[t]
        if blocks.pooled:
            count = (end - start) // size
            target, kept = (
                x[:, start : start + count * size].view(groups, count, size) for x in (target, kept)
            )
            target, kept = target.amax(2) if blocks.target == "max" else target.sum(2), kept.all(2)
            row = row[:, start // size :][:, :count]
        for group in range(groups):
            p = target[group, kept[group]]
            p = p / p.sum()
            losses.append((torch.xlogy(p, p) - p * row[group, kept[group]].log_softmax(0)).sum())
    return torch.stack(losses).view(index_q.shape[:-2])
