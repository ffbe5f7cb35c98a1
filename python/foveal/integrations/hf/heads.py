"""The two kinds of heads that a sparse model has: latent attention, and grouped queries.

A field that is a string names a submodule or an attribute of the model's attention module.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal.blocks import Blocks
from foveal.flash_attention import flash_attn_varlen_func
from foveal.indexer import indexer_loss
from foveal.integrations.hf.internals import model_function, pairs_neighbours
from foveal.integrations.hf.refusals import refuse
from foveal.integrations.hf.tokens import Tokens, rotate
from foveal.integrations.hf.weights import check_linear, linear_weight
from foveal.layers import IndexerOperands, Keys, Scores, expand_blocks, latent_attention, latent_indexer_loss
from foveal.mla import mla_attention
from foveal.sparse import sparse_attention


class Queries(NamedTuple):
    heads: Tensor  # [T,H,D]
    gate: Tensor | None  # the logits of the output's gate, [T,H,V] or [T,H,1]
    source: Tensor  # what they were projected from, [T,W]


class Attended(NamedTuple):
    """The heads' outputs [T,H,V], and what the indexer's loss needs of their attention."""

    heads: Tensor
    lse: Tensor
    scores: Any
    keys: Tensor | None


@dataclass
class Sizes:
    """Under the names that `check_gpu_sizes` and `latent_attention` read."""

    head_dim: int | None = None  # of grouped queries
    kv_lora_rank: int = 0
    qk_nope_head_dim: int = 0
    qk_rope_head_dim: int = 0
    v_head_dim: int = 0
    index_topk: int = 1
    has_indexer: bool = False
    index_n_heads: int = 0
    index_head_dim: int = 0
    absorb: bool | None = None
    expanded_tokens: int | None = None
    deterministic: bool = False


@dataclass(frozen=True)
class Latent:
    """DeepSeek's latent attention. A token's row is its latent and then its rotated channels."""

    query_proj: str | None = None  # It projects the hidden states, and there is no query latent.
    fused_gate: str | None = (
        None  # It makes each head's query and gate, of the latent after and before its norm.
    )
    gate: str | None = None  # a projection of the hidden states, for each head or for each of its channels
    query_scaling: str | None = None  # a module for `Tokens.scaled`
    query_factor: str | None = None  # a number, on the query latent
    latent_factor: str | None = None  # the same, on the latent of the keys
    rotary_norm: str | None = None  # of the keys' rotated channels
    sink: str | None = None

    def sizes(self, module: Any, path: str) -> Sizes:
        check_linear(module.kv_b_proj, f"{path}.kv_b_proj")
        names = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
        return Sizes(**{name: getattr(module, name) for name in names})

    def rotated(self, module: Any, position_embeddings: Any) -> int:
        return module.qk_rope_head_dim

    def queries(self, module: Any, tokens: Tokens) -> Queries:
        source, heads, gate = tokens.hidden, (module.num_heads, -1), None
        if self.query_proj is None:
            raw = module.q_a_proj(source)
            source = _times(tokens.through(module.q_a_layernorm, raw), module, self.query_factor)
        if self.fused_gate is None:
            q = getattr(module, self.query_proj or "q_b_proj")(source).unflatten(1, heads)
        else:
            both = getattr(module, self.fused_gate)(torch.cat([source, raw], 1)).unflatten(1, heads)
            q, gate = both.split([both.shape[2] - module.v_head_dim, module.v_head_dim], 2)
        if self.gate is not None:
            gate = getattr(module, self.gate)(tokens.hidden).unflatten(1, heads)
        if self.query_scaling is not None:
            q = tokens.scaled(getattr(module, self.query_scaling), q)
        return Queries(q, gate, source)

    def rows(self, module: Any, tokens: Tokens) -> Tensor:
        widths = [module.kv_lora_rank, module.qk_rope_head_dim]
        latent, rotary = module.kv_a_proj_with_mqa(tokens.hidden).split(widths, 1)
        latent = _times(tokens.through(module.kv_a_layernorm, latent), module, self.latent_factor)
        if self.rotary_norm is not None:
            rotary = tokens.through(getattr(module, self.rotary_norm), rotary)
        return torch.cat([latent, rotate(rotary, tokens.rotation, interleaved=pairs_neighbours(module))], 1)

    def keys_of(self, selection: Tensor, blocks: Blocks, tokens: Tokens) -> Tensor:
        """A selection as `attend` takes it: single keys, among those of all sequences."""
        return expand_blocks(selection, blocks.size, tokens.starts[:, None], tokens.ends[:, None])

    def attend(
        self, module: Any, path: str, tokens: Tokens, q: Tensor, rows: Tensor, keys: Tensor | None, _: Any
    ) -> Attended:
        call, rotation, interleaved = tokens.call, tokens.rotation, pairs_neighbours(module)
        kv_up = linear_weight(module.kv_b_proj, f"{path}.kv_b_proj").unflatten(0, (module.num_heads, -1))
        k_up, v_up = kv_up.split([module.qk_nope_head_dim, module.v_head_dim], 1)
        if rotation.requires_grad:  # The core gives it no gradient, and so is left to turn by nothing.
            q = rotate(q, rotation, start=module.qk_nope_head_dim, interleaved=interleaved)
            half = rotation.detach()[:, : rotation.shape[1] // 2]
            rotation = torch.cat([torch.ones_like(half), torch.zeros_like(half)], 1)
        scores = Scores(q, rows, k_up, rotation, module.scaling, interleaved)
        if self.sink is not None:
            latent, lse = mla_attention(
                _absorbed(scores),
                rows,
                keys,
                softmax_scale=module.scaling,
                v_dim=module.kv_lora_rank,
                starts=tokens.starts,
                ends=tokens.ends,
                learnable_sink=getattr(module, self.sink),
                deterministic=call.deterministic,
                return_lse=True,
            )
            return Attended(torch.einsum("thc,hvc->thv", latent, v_up), lse.detach(), scores, keys)
        sizes: Any = self.sizes(module, path)
        sizes.index_topk, sizes.deterministic = 1 if keys is None else keys.shape[1], call.deterministic
        if call.continues:  # Expanding the whole cache would cost more than attending to it.
            sizes.absorb, sizes.expanded_tokens = True, 0
        visible = tokens.causal if keys is None else Keys(keys)
        return Attended(*latent_attention(scores, v_up, visible, tokens, sizes, False), scores, keys)

    def losses(
        self, tokens: Tokens, seen: Attended, operands: IndexerOperands, selection: Any, blocks: Blocks
    ) -> Tensor:
        scores = seen.scores
        if blocks.size == 1:
            keys = tokens.causal if seen.keys is None else Keys(seen.keys)
            return latent_indexer_loss(
                operands, scores, seen.lse, keys, deterministic=tokens.call.deterministic
            )
        with torch.no_grad():
            target = _absorbed(scores), scores.kv, seen.lse
        return _block_losses(tokens, operands, target, scores.softmax_scale, selection, blocks)


@dataclass(frozen=True)
class Grouped:
    """Grouped-query attention with norms on its heads. A token's row is its keys and then its values."""

    gated: bool = False  # `q_proj` makes each head's query and then its gate.
    rotates: bool = True
    rounding: str | None = None  # a function beside the model, for the keys and values that are attended to

    def sizes(self, module: Any, path: str) -> Sizes:
        return Sizes(head_dim=module.head_dim)

    def rotated(self, module: Any, position_embeddings: Any) -> int:
        return position_embeddings[0].shape[-1] if self.rotates else 0

    def queries(self, module: Any, tokens: Tokens) -> Queries:
        q, gate = module.q_proj(tokens.hidden).unflatten(1, (-1, module.head_dim * (1 + self.gated))), None
        if q.shape[1] != module.config.num_attention_heads:  # The indexer would miss the other ranks' heads.
            refuse("tensor parallelism of a patched model's attention: leave it out of the tp_plan")
        if self.gated:
            q, gate = q.chunk(2, 2)
        return Queries(rotate(tokens.through(module.q_norm, q), tokens.rotation), gate, tokens.hidden)

    def rows(self, module: Any, tokens: Tokens) -> Tensor:
        k = tokens.through(module.k_norm, module.k_proj(tokens.hidden).unflatten(1, (-1, module.head_dim)))
        return torch.cat([rotate(k, tokens.rotation).flatten(1), module.v_proj(tokens.hidden)], 1)

    def keys_of(self, selection: Tensor, blocks: Blocks, tokens: Tokens) -> Tensor:
        return selection

    def attend(
        self, module: Any, _: str, tokens: Tokens, q: Tensor, rows: Tensor, keys: Tensor | None, blocks: Any
    ) -> Attended:
        if self.rounding is not None:  # Gradients pass straight through.
            rows = model_function(module, self.rounding)(rows.detach()) + (rows - rows.detach())
        k, v = rows.unflatten(1, (2, -1, module.head_dim)).unbind(1)
        options: dict[str, Any] = {
            "softmax_scale": module.scaling,
            "deterministic": tokens.call.deterministic,
        }
        if keys is None:
            offsets = tokens.sequences[:2]
            heads, lse = flash_attn_varlen_func(q, k, v, *offsets, causal=True, return_lse=True, **options)
            lse = lse.T
        else:
            options |= {"block_size": blocks.size, "starts": tokens.starts, "ends": tokens.ends}
            heads, lse = sparse_attention(q, k, v, keys, return_lse=True, **options)
        return Attended(heads, lse.detach(), (q, k, module.scaling), keys)

    def losses(
        self, tokens: Tokens, seen: Attended, operands: IndexerOperands, selection: Any, blocks: Blocks
    ) -> Tensor:
        q, k, scale = seen.scores
        return _block_losses(tokens, operands, (q, k, seen.lse), scale, selection, blocks)


def _block_losses(
    tokens: Tokens,
    operands: IndexerOperands,
    target: tuple[Tensor, Tensor, Tensor],
    scale: float,
    selection: Tensor | None,
    blocks: Blocks,
) -> Tensor:
    """Of each token, as a mean over its groups."""
    losses = indexer_loss(
        *operands[:3],
        *target,
        selection,
        softmax_scale=scale,
        starts=tokens.starts,
        ends=tokens.ends,
        relu=operands.relu,
        deterministic=tokens.call.deterministic,
        blocks=blocks,
    )
    return losses if losses.dim() == 1 else losses.mean(1)


def _absorbed(scores: Scores) -> Tensor:
    """The queries of `mla_attention`."""
    plain, rotary = scores.q.split([scores.k_up.shape[1], scores.rotation.shape[1]], 2)
    rotary = rotate(rotary, scores.rotation, interleaved=scores.interleaved)
    return torch.cat([torch.einsum("thn,hnc->thc", plain, scores.k_up), rotary], 2)


def _times(x: Tensor, module: Any, factor: str | None) -> Tensor:
    return x if factor is None else x * getattr(module, factor)
