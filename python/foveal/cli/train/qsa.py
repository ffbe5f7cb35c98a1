"""A layer of Qwen Sparse Attention, built from foveal's functions: grouped queries on selected blocks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

import foveal

BLOCKS = foveal.Blocks(4, pooled=True, tail=True)
KEY_HEADS = 2

Operands = tuple[Tensor, Tensor, Tensor]


def rotate(heads: Tensor, positions: Tensor, base: float) -> Tensor:
    """RoPE on all the channels of [tokens, heads, width]."""
    pairs = heads.shape[2] // 2
    angles = positions[:, None, None] * base ** -(torch.arange(pairs, device=heads.device) / pairs)
    numbers = torch.view_as_complex(heads.float().unflatten(-1, (pairs, 2)))
    return torch.view_as_real(numbers * torch.complex(angles.cos(), angles.sin())).flatten(-2).to(heads.dtype)


class QSALayer(nn.Module):
    """It has the call and the `indexer_mode` of foveal's own layers. A query keeps `topk` complete blocks."""

    def __init__(
        self, width: int, heads: int, index_width: int, topk: int, loss_coeff: float, rope_base: float
    ) -> None:
        super().__init__()
        self.heads, self.topk, self.loss_coeff, self.rope_base = heads, topk, loss_coeff, rope_base
        self.indexer_mode = "sparse"
        self.qkv = nn.Linear(width, (heads + 2 * KEY_HEADS) * (width // heads), bias=False)
        self.output = nn.Linear(width, width, bias=False)
        self.indexer = nn.Linear(width, (heads + 1) * index_width, bias=False)

    def forward(self, hidden: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
        ranges, (q, k, v), scores = self._project(hidden, cu_seqlens)
        indices = None
        if self.indexer_mode == "warmup":
            heads, lse = _dense(q, k, v, cu_seqlens)
        else:
            indices, heads, lse = self._sparse(q, k, v, scores, ranges)
        out = self.output(heads.flatten(1))
        if self.indexer_mode == "frozen":
            return out, out.new_zeros((), dtype=torch.float32)
        losses = foveal.indexer_loss(
            *scores, q, k, lse, indices, softmax_scale=q.shape[2] ** -0.5, blocks=BLOCKS, **ranges
        )
        return out, self.loss_coeff * losses.mean()

    def captured_mass(self, hidden: Tensor, cu_seqlens: Tensor) -> Tensor:
        """For each token, the share of dense attention's probability that falls on its selected keys."""
        ranges, (q, k, v), scores = self._project(hidden, cu_seqlens)
        kept, whole = self._sparse(q, k, v, scores, ranges)[2], _dense(q, k, v, cu_seqlens)[1]
        return (kept - whole).exp().mean(1)

    def _project(self, hidden: Tensor, cu_seqlens: Tensor) -> tuple[dict[str, Any], Operands, Operands]:
        """The ranges, the attention's operands, and the indexer's."""
        starts, ends = foveal.causal_ranges(cu_seqlens, len(hidden))
        positions, sizes = ends - starts - 1, [self.heads, KEY_HEADS, KEY_HEADS]
        q, k, v = self.qkv(hidden).unflatten(1, (sum(sizes), -1)).split(sizes, 1)
        q, k = (rotate(x, positions, self.rope_base) for x in (q, k))

        index_q, keys = self.indexer(hidden.detach()).unflatten(1, (self.heads + 1, -1)).split(self.heads, 1)
        means = foveal.key_blocks(keys, BLOCKS.size, cu_seqlens).mean(1)
        firsts = foveal.key_blocks(positions, BLOCKS.size, cu_seqlens)[:, 0]
        index_q, index_k = (
            rotate(rms_norm(x, x.shape[2:], eps=1e-6), at, self.rope_base)
            for x, at in ((index_q, positions), (means, firsts))
        )
        weights = torch.full(index_q.shape[:2], index_q.shape[2] ** -0.5, device=hidden.device)
        return {"starts": starts, "ends": ends}, (q, k, v), (index_q, index_k[:, 0], weights)

    def _sparse(self, q: Tensor, k: Tensor, v: Tensor, scores: Operands, ranges: dict[str, Any]) -> tuple:
        """The selection, the heads and their LSE."""
        indices = foveal.indexer_topk(*scores, self.topk, blocks=BLOCKS, **ranges)
        return indices, *foveal.sparse_attention(
            q, k, v, indices, block_size=BLOCKS.size, return_lse=True, **ranges
        )


def _dense(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    heads, lse = foveal.flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, causal=True, return_lse=True)
    return heads, lse.T
