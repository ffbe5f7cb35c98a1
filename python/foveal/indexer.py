"""DeepSeek Sparse Attention's indexer: its selection and its loss. See docs/reference/indexer.md."""

import torch
from torch import Tensor

from foveal.blocks import Blocks, block_loss, select_blocks
from foveal.ops import indexer
from foveal.ops._operator import autocast
from foveal.ops.rounding import check_recipe, quantize_index

_MAX_KEPT_SLOTS = indexer.MOST_KEPT_SLOTS


def indexer_topk(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    topk: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    relu: bool = True,
    quantize: str | None = None,
    blocks: Blocks | None = None,
    candidates: Tensor | None = None,
    prequantized: bool = False,
) -> Tensor:
    """Each query's best keys by the score Σ_j weights[t, j] · relu(index_q[t, j] · index_k[s]).

    Args:
        index_q: [T, J, E], the indexer's queries: J heads of width E for each of T tokens.
        index_k: [S, E], its keys, which all heads share.
        weights: float32 [T, J], each head's weight, with any scale applied. They may be negative.
        topk: How many keys to select for each query. It may exceed S.
        starts, ends: int32 [T]; query t chooses among the keys `starts[t] <= s < ends[t]`. The default is
            causal, with the last query aligned to the last key.
        relu: False leaves the ReLU out of the score.
        quantize: Scores as a served model does. `index_q` and `index_k` get the Hadamard rotation, and are
            rounded to "fp8" (DeepSeek-V3.2) or "mxfp4" (DeepSeek-V4). E must be a power of two.
        blocks: Selects blocks of keys for `sparse_attention`. Then `index_q` may be [T, G, J, E] and
            `weights` [T, G, J], for one selection for each of G key heads.
        candidates: With `blocks`, int32 [T, C] or [T, G, C]: only the keys in these blocks of
            `blocks.candidate_size` compete. A negative one is unused.
        prequantized: `foveal.layers.quantize_index` has already applied that recipe to both, as when they
            also serve a loss. `quantize` then only lets Hopper use its FP8 tensor cores.

    Returns:
        int32 [T, topk]: the selected keys in ascending order, then -1. Ties go to the lower index. With
        `blocks` they are blocks that count from `starts[t]`, and [T, G, topk] if there are groups.

    Example:
        ```python
        import torch, foveal

        indices = foveal.indexer_topk(torch.randn(9, 4, 64), torch.randn(9, 64), torch.rand(9, 4), topk=3)
        assert indices[1].tolist() == [0, 1, -1]  # The second query sees only two keys.
        ```
    """
    check_recipe("quantize", quantize, "", 1)
    scores = _operands(index_q, index_k, weights, None if prequantized else quantize)
    if blocks is not None:
        return select_blocks(scores, topk, blocks, candidates, starts, ends, relu, quantize == "fp8")
    if candidates is not None:
        raise ValueError("candidates count from the start of each range, and so need blocks=foveal.Blocks()")
    return indexer.select(*scores, starts, ends, relu, topk, quantize == "fp8")


def indexer_loss(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    kv: Tensor,
    lse: Tensor,
    indices: Tensor | None = None,
    *,
    softmax_scale: float,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    relu: bool = True,
    deterministic: bool = False,
    quantize: str | None = None,
    blocks: Blocks | None = None,
) -> Tensor:
    """The KL divergence from the attention's probabilities, summed over heads, to the indexer's softmax.

    Args:
        index_q, index_k, weights, relu: As in `indexer_topk`. Only these three tensors get gradients.
        q, kv, softmax_scale: The arguments of `mla_attention`.
        lse: float32 [T, H], the log-sum-exp that `mla_attention` returned.
        indices, starts, ends: The keys over which both distributions are taken, as in `mla_attention`.
        deterministic: Gives the same bits from every run of the backward.
        quantize: As in `indexer_topk`. The gradients pass straight through the rounding.
        blocks: As in `indexer_topk`. Then `q`, `kv`, `lse`, `indices`, `starts` and `ends` are as in
            `sparse_attention`, whose `k` [S, Hk, D] is `kv`. Without `indices`, all visible blocks count.

    Returns:
        float32 [T], or [T, G] if `index_q` has groups; 0 for a query without keys.

    Example:
        ```python
        import torch, foveal

        q, kv = torch.randn(9, 2, 576), torch.randn(9, 576)
        index_q, index_k, weights = torch.randn(9, 4, 64), torch.randn(9, 64), torch.rand(9, 4)
        _, lse = foveal.mla_attention(q, kv, softmax_scale=0.1, return_lse=True)
        loss = foveal.indexer_loss(index_q.requires_grad_(), index_k, weights, q, kv, lse, softmax_scale=0.1)
        loss.mean().backward()
        ```
    """
    scores = _operands(index_q, index_k, weights, quantize)
    target = [x.detach() if isinstance(x, Tensor) else x for x in (*autocast(q, kv), lse)]
    if blocks is not None:
        settings = softmax_scale, relu, deterministic
        return block_loss(scores, tuple(target), indices, blocks, starts, ends, settings, _MAX_KEPT_SLOTS)
    keep_dscores = indexer.keeps_dscores(q, kv, indices, _MAX_KEPT_SLOTS)
    options = softmax_scale, relu, deterministic, keep_dscores
    return indexer.loss_forward(*scores, *target, indices, starts, ends, *options)[0]


def _operands(index_q: Tensor, index_k: Tensor, weights: Tensor, quantize: str | None) -> tuple[Tensor, ...]:
    index_q, index_k = autocast(index_q, index_k)
    if quantize is not None:
        index_q, index_k = quantize_index(index_q, quantize), quantize_index(index_k, quantize)
    return index_q, index_k, *autocast(weights, dtype=torch.float32)
