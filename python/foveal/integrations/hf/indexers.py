"""The kinds of indexer that a sparse model has. Each makes `indexer_topk`'s operands of the modules.

A field that is a string names a submodule of the indexer. What an indexer reads is detached: it learns from
its own loss alone, and that loss trains nothing else.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from foveal.blocks import Blocks, key_blocks
from foveal.indexer import indexer_topk
from foveal.integrations.hf.heads import Queries
from foveal.integrations.hf.internals import model_function, pairs_neighbours
from foveal.integrations.hf.tokens import Tokens, rotate
from foveal.layers import IndexerOperands


class Rule(NamedTuple):
    """A query selects `topk` blocks, with `heads` index heads of `width` channels for each selection."""

    blocks: Blocks
    topk: int
    heads: int
    width: int


class Projected(NamedTuple):
    """What an indexer makes of each token by itself."""

    queries: Tensor
    weights: Tensor
    states: Tensor | None  # [T,W], from which the keys are made. A cache keeps them.


class Indexer:
    """`module` is always the attention module, whose `indexer` this describes."""

    learns = True
    relu = True

    def rule(self, module: Any) -> Rule:
        """It is read at each call, and raises an error for options that cannot be run."""
        raise NotImplementedError

    def project(self, module: Any, tokens: Tokens, queries: Queries) -> Projected:
        raise NotImplementedError

    def keys(self, module: Any, tokens: Tokens, states: Tensor, rows: Tensor) -> Tensor:
        """`index_k`, from the states and the attention's rows of all tokens, the cached ones too."""
        return states

    def select(
        self, module: Any, tokens: Tokens, operands: IndexerOperands, rows: Tensor, recipe: str | None
    ) -> tuple[Tensor, Tensor | None]:
        """The selection, and any candidates for later layers. `recipe` has rounded the operands."""
        rule = self.rule(module)
        return _topk(tokens, operands, rule.topk, rule.blocks, quantize=recipe, prequantized=True), None


@dataclass(frozen=True)
class Lightning(Indexer):
    """DeepSeek-V3.2's: a key for each token, and a learnt weight for each head."""

    interleaved: bool | None = None  # None: as in the attention
    rotates_last: bool = False  # Otherwise the leading channels rotate.
    input_norm: str | None = None  # before the projection of the queries
    query_scaling: str | None = None  # a module for `Tokens.scaled`

    def rule(self, module: Any) -> Rule:
        indexer = module.indexer
        return Rule(Blocks(), indexer.index_topk, indexer.n_heads, indexer.head_dim)

    def project(self, module: Any, tokens: Tokens, queries: Queries) -> Projected:
        indexer, hidden, source = module.indexer, tokens.hidden.detach(), queries.source.detach()
        if self.input_norm is not None:
            source = tokens.through(getattr(indexer, self.input_norm), source)
        q = indexer.wq_b(source).unflatten(1, (indexer.n_heads, indexer.head_dim))
        if self.query_scaling is not None:
            q = tokens.scaled(getattr(indexer, self.query_scaling), q)
        k = tokens.through(indexer.k_norm, indexer.wk(hidden))
        rotation = tokens.rotation.detach()
        start = indexer.head_dim - rotation.shape[1] if self.rotates_last else 0
        interleaved = pairs_neighbours(module) if self.interleaved is None else self.interleaved
        q, k = (rotate(x, rotation, start=start, interleaved=interleaved) for x in (q, k))
        weights = indexer.weights_proj(hidden.to(_input_dtype(indexer.weights_proj, hidden))).float()
        return Projected(q, weights * (indexer.n_heads * indexer.head_dim) ** -0.5, k)


@dataclass(frozen=True)
class GatePooled(Lightning):
    """kpool: a block's key is a mean of its tokens' keys, under a softmax of gates for each channel."""

    def rule(self, module: Any) -> Rule:
        indexer, size = module.indexer, module.indexer.index_kpool
        blocks = Blocks(size, pooled=True, tail=bool(indexer.index_kpool_always_select_tail), target="sum")
        return Rule(blocks, indexer.index_topk // size, indexer.n_heads, indexer.head_dim)

    def project(self, module: Any, tokens: Tokens, queries: Queries) -> Projected:
        q, weights, k = Lightning.project(self, module, tokens, queries)
        assert k is not None
        gates = linear(tokens.hidden.detach(), module.indexer.index_kpool_compress_gate.to(k.dtype))
        return Projected(q, weights, torch.cat([k, gates], 1))

    def keys(self, module: Any, tokens: Tokens, states: Tensor, rows: Tensor) -> Tensor:
        k, gates = _in_blocks(tokens, states, module.indexer.index_kpool).float().chunk(2, 2)
        shares = (gates + module.indexer.index_kpool_compress_ape.float()).softmax(1)
        return (shares * k).sum(1).to(states.dtype)


@dataclass(frozen=True)
class MeanPooled(Indexer):
    """QSA: a block's key is the normalised mean of its tokens' keys, rotated as its first token is."""

    def rule(self, module: Any) -> Rule:
        indexer, size = module.indexer, module.indexer.compress_ratio
        blocks = Blocks(size, pooled=True, tail=True)
        return Rule(blocks, indexer.token_budget // size, indexer.index_n_heads, indexer.index_head_dim)

    def project(self, module: Any, tokens: Tokens, queries: Queries) -> Projected:
        indexer, rotation = module.indexer, tokens.rotation.detach()
        heads = indexer.index_qk_proj(tokens.hidden.detach()).unflatten(1, (-1, indexer.index_head_dim))
        q, k = heads.split([indexer.index_n_heads, 1], 1)
        q = rotate(tokens.through(indexer.q_layernorm, q), rotation)
        # The rotation is kept in the dtype that the model made it in, which holds it exactly.
        rotation = rotation.to(tokens.call.position_embeddings[0].dtype)
        return Projected(q, _uniform(q, q.shape[2] ** -0.5), torch.cat([k[:, 0], rotation], 1))

    def keys(self, module: Any, tokens: Tokens, states: Tensor, rows: Tensor) -> Tensor:
        indexer = module.indexer
        members, width = _in_blocks(tokens, states, indexer.compress_ratio), indexer.index_head_dim
        means = members[..., :width].float().mean(1).to(rows.dtype)
        return rotate(tokens.through(indexer.k_layernorm, means), members[:, 0, width:].detach().float())


@dataclass(frozen=True)
class BlockMaxima(Indexer):
    """MSA: each key head has one index query, and a block scores as its best token does."""

    relu = False

    def rule(self, module: Any) -> Rule:
        indexer, key_heads = module.indexer, module.config.num_key_value_heads
        if indexer.num_heads != key_heads:
            raise ValueError(
                f"index_n_heads is {indexer.num_heads}; expected num_key_value_heads, {key_heads}"
            )
        if indexer.local_blocks > indexer.topk_blocks:
            raise ValueError(
                f"index_local_blocks is {indexer.local_blocks}; expected at most index_topk_blocks, "
                f"{indexer.topk_blocks}"
            )
        return Rule(
            Blocks(indexer.block_size, last=indexer.local_blocks), indexer.topk_blocks, 1, indexer.head_dim
        )

    def project(self, module: Any, tokens: Tokens, queries: Queries) -> Projected:
        indexer, hidden = module.indexer, tokens.hidden.detach()
        q = tokens.through(indexer.q_norm, indexer.q_proj(hidden).unflatten(1, (-1, indexer.head_dim)))
        k = tokens.through(indexer.k_norm, indexer.k_proj(hidden))
        q, k = (_rotate_what_fits(x, tokens.rotation.detach()) for x in (q, k[:, None]))
        q = q[:, :, None]
        return Projected(q, _uniform(q, indexer.head_dim**-0.5), k[:, 0])


@dataclass(frozen=True)
class TwoLevel(Indexer):
    """Kolibri's, which has no weights: it scores the attention's first key head with some of its queries.

    Some layers select candidate blocks by their mean keys. All select single keys among the latest ones.
    """

    rounding: str  # a function beside the model, for all operands
    learns = False

    def rule(self, module: Any) -> Rule:
        indexer = module.indexer
        first, last = indexer.num_sink_tokens, indexer.num_local_tokens
        blocks = Blocks(first=first, last=last, candidate_size=indexer.compression)
        return Rule(blocks, indexer.topk + first + last, indexer.num_heads, module.head_dim)

    def project(self, module: Any, tokens: Tokens, queries: Queries) -> Projected:
        q = model_function(module, self.rounding)(queries.heads.detach()[:, : module.indexer.num_heads])
        return Projected(q, _uniform(q, 1.0), None)

    def keys(self, module: Any, tokens: Tokens, states: Tensor, rows: Tensor) -> Tensor:
        return model_function(module, self.rounding)(rows.detach()[:, : module.head_dim])

    def select(
        self, module: Any, tokens: Tokens, operands: IndexerOperands, rows: Tensor, recipe: str | None
    ) -> tuple[Tensor, Tensor | None]:
        indexer, rule, candidates = module.indexer, self.rule(module), tokens.call.selection
        size, count = indexer.compression, indexer.pool_size // indexer.compression
        if indexer.is_pool_source and tokens.call.cached + tokens.padded_shape[1] > indexer.pool_size:
            means = _in_blocks(tokens, rows.detach()[:, : module.head_dim], size).float().mean(1)
            pooled = operands._replace(index_k=model_function(module, self.rounding)(means).to(rows.dtype))
            # The unfinished block scores zero, and so is a candidate only where there is room.
            candidates = _topk(tokens, pooled, count, Blocks(size, pooled=True, tail=True))[:, :count]
        selection = _topk(tokens, operands, rule.topk, rule.blocks, candidates=candidates)
        if candidates is not None and indexer.pool_size < rule.topk:  # A short sequence keeps all its keys.
            keys = torch.arange(rule.topk, dtype=torch.int32, device=rows.device)
            lengths = (tokens.ends - tokens.starts)[:, None]
            selection = selection.where(lengths > rule.topk, keys.where(keys < lengths, -1))
        return selection, candidates


def _topk(tokens: Tokens, operands: IndexerOperands, topk: int, blocks: Blocks, **options: Any) -> Tensor:
    options |= {"starts": tokens.starts, "ends": tokens.ends, "relu": operands.relu}
    return indexer_topk(*operands[:3], topk, blocks=blocks, **options)


def _in_blocks(tokens: Tokens, states: Tensor, size: int) -> Tensor:
    return key_blocks(states, size, tokens.sequences.cu_seqlens_k)


def _uniform(queries: Tensor, weight: float) -> Tensor:
    return queries.new_full(queries.shape[:-1], weight, dtype=torch.float32)


def _input_dtype(projection: Any, hidden: Tensor) -> torch.dtype:
    return torch.float32 if projection.weight.dtype == torch.float32 else hidden.dtype


def _rotate_what_fits(heads: Tensor, rotation: Tensor) -> Tensor:
    """For heads narrower than the rotation, MiniMax-M3 cuts its tables of cosines and sines short."""
    width = heads.shape[2]
    if width >= rotation.shape[1]:
        return rotate(heads, rotation)
    cos, sin = (each.repeat(1, 2)[:, None, :width] for each in rotation.chunk(2, 1))
    first, second = heads.chunk(2, 2)
    return (heads * cos + torch.cat([-second, first], 2) * sin).to(heads.dtype)
