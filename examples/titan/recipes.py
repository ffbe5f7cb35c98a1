"""torchtitan recipes on foveal, with FSDP2, tensor and context parallelism, selective checkpointing and
compilation. From the repository's root, on 4 or 8 GPUs:

    torchrun --nproc-per-node 4 -m torchtitan.train --module examples.titan.recipes --config tiny
    torchrun --nproc-per-node 8 -m torchtitan.train --module examples.titan.recipes --config llama3_8b
"""

import itertools
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed.activation_remat import ActivationRematConfig
from torchtitan.models.llama3 import build_model_config
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

from foveal.integrations.torchtitan import with_foveal


def on_foveal(config, tensor_parallel, context_parallel):
    """FSDP2 shards over the ranks that tensor parallelism leaves. The recipe's regions stay compiled."""
    config.parallelism.tensor_parallel_degree = tensor_parallel
    # The backward recomputes all but the attention, and so sends no keys for that.
    config.activation_remat = ActivationRematConfig(save_regions=["*inner_attention"])
    return with_foveal(config, context_parallel_degree=context_parallel)


def llama3_8b():
    """torchtitan's own recipe, which needs its tokenizer and C4."""
    from torchtitan_recipes.models import llama3

    return on_foveal(llama3.llama3_8b(seq_len=65536), tensor_parallel=2, context_parallel=4)


def tiny():
    """A Llama of 6 layers on Python's documentation. It downloads nothing."""
    return on_foveal(tiny_recipe(), tensor_parallel=2, context_parallel=2)


def tiny_recipe(tokens=2048, build_model=build_model_config):
    parallelism = ParallelismConfig()
    model = build_model("debugmodel", seq_len=tokens, parallelism=parallelism)
    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=2),
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=tokens, max_context_length=tokens, steps=50
        ),
        tokenizer=Bytes.Config(),
        dataloader=Paragraphs.Config(max_num_documents=tokens),
        metrics=MetricsProcessor.Config(log_freq=5),
    )


class Bytes(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **_):
        super().__init__()

    def encode(self, text):
        return list(text.encode())

    def decode(self, tokens):
        return bytes(tokens).decode(errors="replace")

    def get_vocab_size(self):
        return 256


class Paragraphs(BaseDataLoader):
    """Packs paragraphs end to end. Each is a document, whose positions start at 0."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_world_size, dp_rank, tokenizer, num_tokens_per_microbatch, **_):
        documents = [tokenizer.encode(each) for text in topics.values() for each in text.split("\n\n")]
        self.tokens = torch.tensor([token for each in documents for token in each])
        self.begins = torch.tensor([place == 0 for each in documents for place in range(len(each))])
        self.length, self.ranks, self.next = num_tokens_per_microbatch, dp_world_size, dp_rank

    def __iter__(self):
        places = torch.arange(self.length)
        for number in itertools.count(self.next, self.ranks):
            self.next = number + self.ranks
            chosen = (places + number * self.length) % (len(self.tokens) - 1)
            yield TokenizedTrainingMicrobatch(
                input=self.tokens[chosen],
                labels=self.tokens[chosen + 1],
                positions=places - places.where(self.begins[chosen], 0).cummax(0).values,
                padding_mask=torch.zeros(self.length, dtype=torch.bool),
                loss_token_counts=torch.tensor(self.length),
                routing_token_counts=torch.tensor([self.length]),
            )

    def state_dict(self):
        return {"round": self.next // self.ranks}

    def load_state_dict(self, state):
        self.next = state["round"] * self.ranks + self.next % self.ranks
