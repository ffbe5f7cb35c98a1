"""The model's attention: a module from hidden states [tokens, width] and their batch to new hidden states.

Its second result is a loss of its own.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import foveal
from foveal.cli.train.batches import Batch
from foveal.cli.train.qsa import BLOCKS, QSALayer, rotate
from foveal.cli.train.settings import HEADS, Settings
from foveal.cli.train.team import Team
from foveal.layers.csa.config import HEAVY, SPARSE, WINDOW

ROPE_BASE = 10_000
LATENT_ROPE_WIDTH = 16
INDEX_WIDTH = 32
INDEXER_LOSS_COEFF = 0.1
CSA_WINDOW = 32
CSA_RATES = {SPARSE: 4, HEAVY: CSA_WINDOW}
CSA_LAYERS = (SPARSE, HEAVY, WINDOW)


def foveal_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: Batch) -> torch.Tensor:
    longest = max(batch.lengths)
    return foveal.flash_attn_varlen_func(
        q, k, v, batch.cu_seqlens, batch.cu_seqlens, longest, longest, causal=True
    )


def sdpa_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: Batch) -> torch.Tensor:
    """SDPA takes no packed batch, so each piece gets a call of its own."""
    pieces = zip(
        *(tensor.transpose(0, 1)[None].split(batch.lengths, dim=2) for tensor in (q, k, v)), strict=True
    )
    # cuDNN is left out: it would build a new plan for each length.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        outs = [scaled_dot_product_attention(q, k, v, is_causal=True) for q, k, v in pieces]
    return torch.cat(outs, dim=2)[0].transpose(0, 1)


KERNELS = {"foveal": foveal_attention, "sdpa": sdpa_attention}


class MultiHeadAttention(nn.Module):
    """Causal within each piece, with rotary positions."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.attend = KERNELS[settings.kernels]
        self.qkv = nn.Linear(settings.width, 3 * settings.width, bias=False)
        self.output = nn.Linear(settings.width, settings.width, bias=False)

    def forward(self, hidden: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, float]:
        q, k, v = self.qkv(hidden).unflatten(1, (3, HEADS, -1)).unbind(1)
        q, k = (rotate(x, batch.positions, ROPE_BASE) for x in (q, k))
        return self.output(self.attend(q, k, v, batch).flatten(1)), 0.0


class LayerAttention(nn.Module):
    """One of foveal's layers, or one that is called as they are."""

    layer: Any

    def forward(self, hidden: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        return self.layer(hidden, batch.cu_seqlens)

    def share_of_keys(self, positions: torch.Tensor) -> torch.Tensor:
        """Of the keys that the queries at these positions could see, how many the indexer leaves them."""
        return self.layer.config.index_topk / (positions + 1)


class LatentAttention(LayerAttention):
    """It has an indexer under `--attention dsa`."""

    def __init__(self, settings: Settings, team: Team) -> None:
        super().__init__()
        config = foveal.MLAConfig(
            kv_lora_rank=settings.width // 2,
            qk_nope_head_dim=settings.width // HEADS,
            v_head_dim=settings.width // HEADS,
            index_topk=min(settings.topk, settings.context) if settings.attention == "dsa" else None,
            **_shared_fields(settings),
        )
        self.layer = foveal.AbsorbedMLA(config, cp_group=team.cp_group, tp_group=team.tp_group)


class CSAAttention(LayerAttention):
    """The three kinds of layer take turns."""

    def __init__(self, settings: Settings, depth: int) -> None:
        super().__init__()
        config = foveal.CSAConfig(
            head_dim=settings.width // 2,
            o_groups=2,
            o_lora_rank=settings.width // 2,
            sliding_window=CSA_WINDOW,
            layer_type=CSA_LAYERS[depth % len(CSA_LAYERS)],
            compress_rates=CSA_RATES,
            index_topk=min(settings.topk, settings.context),
            **_shared_fields(settings),
        )
        self.layer = foveal.CompressedSparseAttention(config)

    def share_of_keys(self, positions: torch.Tensor) -> torch.Tensor:
        config, near = self.layer.config, (positions + 1).clamp_max(CSA_WINDOW)
        return (near + config.index_topk) / (near + (positions + 1) // config.compress_ratio)


class QSAAttention(LayerAttention):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        blocks = -(-min(settings.topk, settings.context) // BLOCKS.size)
        self.layer = QSALayer(settings.width, HEADS, INDEX_WIDTH, blocks, INDEXER_LOSS_COEFF, ROPE_BASE)

    def share_of_keys(self, positions: torch.Tensor) -> torch.Tensor:
        return (self.layer.topk * BLOCKS.size + (positions + 1) % BLOCKS.size) / (positions + 1)


def new_attention(settings: Settings, team: Team, depth: int) -> nn.Module:
    if settings.attention == "mha":
        return MultiHeadAttention(settings)
    if settings.attention == "qsa":
        return QSAAttention(settings)
    return CSAAttention(settings, depth) if settings.attention == "csa" else LatentAttention(settings, team)


def _shared_fields(settings: Settings) -> dict[str, Any]:
    return {
        "hidden_size": settings.width,
        "num_attention_heads": HEADS,
        "q_lora_rank": settings.width // 2,
        "qk_rope_head_dim": LATENT_ROPE_WIDTH,
        "initializer_range": (3 * settings.width) ** -0.5,
        "index_n_heads": HEADS,
        "index_head_dim": INDEX_WIDTH,
        "indexer_loss_coeff": INDEXER_LOSS_COEFF,
        "delay_wgrad_compute": True,
    }
