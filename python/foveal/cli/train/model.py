"""A small transformer over bytes."""

import torch
from torch import nn

import foveal
from foveal.cli.train.attention import LayerAttention, new_attention
from foveal.cli.train.batches import Batch
from foveal.cli.train.settings import Settings
from foveal.cli.train.team import ONE_PROCESS, Team

VOCABULARY = 256


class Block(nn.Module):
    def __init__(self, width: int, attention: nn.Module) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = attention
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.ReLU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, hidden: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        attended, loss = self.attention(self.norm(hidden), batch)
        hidden = hidden + attended
        return hidden + self.feed_forward(hidden), loss


class ByteModel(nn.Module):
    def __init__(self, settings: Settings, team: Team = ONE_PROCESS) -> None:
        super().__init__()
        width = settings.width
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(
            Block(width, new_attention(settings, team, depth)) for depth in range(settings.layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False))

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The float32 logits of each next byte, and the indexers' loss. A GPU multiplies in bf16."""
        indexer_loss = torch.zeros((), device=batch.tokens.device)
        with torch.autocast(batch.tokens.device.type, torch.bfloat16, enabled=batch.tokens.is_cuda):
            hidden = self.embedding(batch.tokens)
            for block in self.blocks:
                hidden, loss = block(hidden, batch)
                indexer_loss = indexer_loss + loss
            return self.head(hidden).float(), indexer_loss

    def latent_layers(self) -> list[foveal.AbsorbedMLA]:
        return [module for module in self.modules() if isinstance(module, foveal.AbsorbedMLA)]

    def indexed(self) -> list[LayerAttention]:
        """The attentions that have an indexer."""
        return [each for each in self.modules() if isinstance(each, LayerAttention) and each.layer.indexer]

    def set_indexer_mode(self, mode: str) -> None:
        for attention in self.indexed():
            attention.layer.indexer_mode = mode
