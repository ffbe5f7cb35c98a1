"""The operations as plain PyTorch formulas, in the dtype of their inputs. They share no code with foveal."""

import itertools
import math

import torch


def product(a, b):
    """`a @ b`. Most CPUs multiply 16-bit matrices very slowly; this rounds at the same points."""
    if a.is_cpu and a.element_size() == 2:
        return (a.float() @ b.float()).to(a.dtype)
    return a @ b


def masked_softmax(scores, visible, sink=None):
    """Probabilities and log-sum-exp over the last axis. `sink` broadcasts to `scores[..., 0]`."""
    extra = scores.new_tensor(-math.inf) if sink is None else sink.to(scores.dtype)
    logits = torch.cat(
        [scores.masked_fill(~visible, -math.inf), extra.expand(scores.shape[:-1])[..., None]], -1
    )
    dead = (logits == -math.inf).all(-1, keepdim=True)
    dead |= (extra == math.inf)[..., None]  # An infinite sink leaves the keys nothing.
    logits = logits.masked_fill(dead, 0)
    probabilities = logits.softmax(-1).masked_fill(dead, 0)
    return probabilities[..., :-1], logits.logsumexp(-1).where(~dead[..., 0], extra)


def attention(
    q,
    k,
    v,
    learnable_sink=None,
    softmax_scale=None,
    causal=False,
    window_size=(None, None),
    softcap=0.0,
    alibi_slopes=None,
    **_,
):
    queries, heads, width = q.shape[1:]
    keys = k.shape[1]
    k, v = (x.repeat_interleave(heads // x.shape[2], 2).transpose(1, 2) for x in (k, v))
    scores = product(q.transpose(1, 2), k.mT) * (width**-0.5 if softmax_scale is None else softmax_scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)

    own_key = torch.arange(queries, device=q.device)[:, None] + keys - queries
    ahead = torch.arange(keys, device=q.device) - own_key
    if alibi_slopes is not None:
        scores = (scores - alibi_slopes[..., None, None].double() * ahead.abs()).to(scores.dtype)
    left, right = (math.inf if side in (None, -1) else side for side in window_size)
    visible = (ahead >= -left) & (ahead <= (0 if causal else right))

    sink = None if learnable_sink is None else learnable_sink[:, None]
    probabilities, lse = masked_softmax(scores, visible, sink)
    return product(probabilities, v).transpose(1, 2), lse


def sequences(cu_seqlens, tokens, seqused=None):
    """The slice of each sequence. Offsets are clamped to the tokens and never go back."""
    offsets = itertools.accumulate((min(max(x, 0), tokens) for x in cu_seqlens.tolist()), max)
    counts = itertools.repeat(tokens) if seqused is None else seqused.tolist()
    return [
        slice(begin, min(end, begin + max(count, 0)))
        for (begin, end), count in zip(itertools.pairwise(offsets), counts, strict=False)
    ]


def packed_attention(
    q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q=None, seqused_k=None, alibi_slopes=None, **options
):
    out = q.new_zeros(len(q), q.shape[1], v.shape[2])
    lse = q.new_full((q.shape[1], len(q)), -math.inf)
    spans_q, spans_k = sequences(cu_seqlens_q, len(q), seqused_q), sequences(cu_seqlens_k, len(k), seqused_k)
    # The first, empty sequence ties the results to the inputs even if there is no other.
    slopes = [None] * len(spans_q) if alibi_slopes is None else alibi_slopes.expand(len(spans_q), -1)
    for rows, columns, own in [(slice(0), slice(0), None), *zip(spans_q, spans_k, slopes, strict=True)]:
        results = attention(q[None, rows], k[None, columns], v[None, columns], alibi_slopes=own, **options)
        out[rows], lse[:, rows] = results[0][0], results[1][0]
    return out, lse


def visible_keys(queries, keys, device, indices=None, starts=None, ends=None):
    """bool [T, K] over the slots if there are indices, or else [T, S] over the keys."""
    if indices is not None:
        return (indices >= 0) & (indices < keys)
    key = torch.arange(keys, device=device)
    ends = torch.arange(queries, device=device) + 1 + keys - queries if ends is None else ends
    return (key >= (0 if starts is None else starts[:, None])) & (key < ends[:, None])


def rows_for(table, indices, visible):
    """The rows that each query meets: [T, K, D] with zeros in the unused slots, or the table itself."""
    if indices is None:
        return table
    padded = torch.cat([table, table.new_zeros(1, table.shape[1])])
    return padded[indices.long().where(visible, len(table))]


def mla(q, kv, indices=None, *, softmax_scale, v_dim=512, starts=None, ends=None, learnable_sink=None, **_):
    visible = visible_keys(len(q), len(kv), q.device, indices, starts, ends)
    rows = rows_for(kv, indices, visible)
    probabilities, lse = masked_softmax(product(q, rows.mT) * softmax_scale, visible[:, None], learnable_sink)
    return product(probabilities, rows[..., :v_dim]), lse


E4M3 = [(m + 8 * (e > 0)) * 2.0 ** (max(e, 1) - 10) for e in range(16) for m in range(8)][:-1]
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def rounded(x, magnitudes, block, least):
    """To the nearest of a table times a power of two, and of two to the even code. The gradient is 1."""
    table, parts = torch.tensor(magnitudes, dtype=torch.float64, device=x.device), []
    middles = (table[1:] + table[:-1]) / 2
    for part in x.detach().double().split(block, -1):
        ratio = part.abs().amax(-1, keepdim=True).clamp_min(least) / table[-1]
        scale = (2 ** ratio.cpu().log2().ceil()).to(x.device)  # A GPU's powers of two are not exact.
        low, high = (torch.bucketize(part.abs() / scale, middles, right=right) for right in (False, True))
        parts.append(table[low.where(low % 2 == 0, high)] * scale * part.sign())
    return torch.cat(parts, -1).to(x.dtype) + (x - x.detach())


def hadamard(x):
    channels = range(x.shape[-1])
    signs = [[(-1) ** (i & j).bit_count() for j in channels] for i in channels]
    matrix = torch.tensor(signs, dtype=torch.float64, device=x.device)
    return (x.double() @ matrix / len(channels) ** 0.5).to(x.dtype)


def served(x, recipe):
    """An indexer's queries or keys."""
    if recipe is None:
        return x
    turned = hadamard(x)
    return rounded(turned, E4M3, 128, 1e-4) if recipe == "fp8" else rounded(turned, E2M1, 32, 1e-37)


def index_scores(index_q, rows, weights, relu=True):
    products = product(index_q, rows.mT)
    return ((products.relu() if relu else products) * weights[..., None]).sum(1)


def topk(index_q, index_k, weights, topk, starts=None, ends=None, relu=True):
    keys = len(index_k)
    visible = visible_keys(len(index_q), keys, index_q.device, None, starts, ends)
    scores = index_scores(index_q, index_k, weights, relu) + 0.0
    best = scores.masked_fill(~visible, -math.inf).argsort(dim=1, descending=True, stable=True)[:, :topk]
    ascending = best.where(visible.gather(1, best), keys).sort().values
    return torch.nn.functional.pad(
        ascending.where(ascending < keys, -1), (0, topk - best.shape[1]), value=-1
    ).int()


def indexer_loss(
    index_q,
    index_k,
    weights,
    q,
    kv,
    lse,
    indices=None,
    *,
    softmax_scale,
    starts=None,
    ends=None,
    relu=True,
    **_,
):
    visible = visible_keys(len(q), len(kv), q.device, indices, starts, ends)
    q, kv = q.to(index_q.dtype), kv.to(index_q.dtype)
    scores = product(q, rows_for(kv, indices, visible).mT) * softmax_scale
    counted = visible[:, None] & (lse > -math.inf)[..., None]
    head_sum = (scores - lse[..., None]).exp().where(counted, 0).sum(1)
    target = (head_sum / head_sum.sum(1, keepdim=True)).nan_to_num(0)

    logits = index_scores(index_q, rows_for(index_k, indices, visible), weights, relu)
    log_softmax = (logits - masked_softmax(logits, visible)[1][:, None]).where(visible, 0)
    return (torch.xlogy(target, target) - target * log_softmax).sum(1)
