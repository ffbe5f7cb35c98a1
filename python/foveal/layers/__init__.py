"""Whole attention layers, and the steps that they are made of.

A layer's arithmetic is one function, `mla_steps` or `csa_steps`, of its weights, a `Batch` and a
configuration. The modules own weights and pass them to that function; `foveal.hf.patch` passes a model's.
"""

from foveal.delay.linear import Linear
from foveal.delay.queue import WeightGradQueue, discard_weight_grads, flush_weight_grads
from foveal.layers.batch import Batch
from foveal.layers.checkpoint import export_state_dict
from foveal.layers.checks import check_amount, check_choice
from foveal.layers.context_parallel import gather_tokens, shard_tokens
from foveal.layers.csa import CompressedSparseAttention, CSAConfig
from foveal.layers.csa.steps import CompressorWeights, CSAWeights, compressor_steps, csa_attention, csa_steps
from foveal.layers.gpu_sizes import check_gpu_sizes
from foveal.layers.loss import attach_loss
from foveal.layers.mla import AbsorbedMLA, MLAConfig
from foveal.layers.mla.steps import MLAWeights, Selector, latent_attention, mla_steps
from foveal.layers.on_mesh import parallelize
from foveal.layers.steps import IndexerWeights, indexer_steps, norm_eps, quantized
from foveal.ops.core import Indexer as IndexerOperands
from foveal.ops.core import Keys, Rope, Scores, Sequences, indexer_target, rope, target_loss
from foveal.ops.core import indexer_loss as latent_indexer_loss
from foveal.ops.core import mla_indexer_target as latent_indexer_target
from foveal.ops.indexer_blocks import expand as expand_blocks
from foveal.ops.rounding import check_recipe, quantize_index

__all__ = [
    "AbsorbedMLA",
    "Batch",
    "CSAConfig",
    "CSAWeights",
    "CompressedSparseAttention",
    "CompressorWeights",
    "IndexerOperands",
    "IndexerWeights",
    "Keys",
    "Linear",
    "MLAConfig",
    "MLAWeights",
    "Rope",
    "Scores",
    "Selector",
    "Sequences",
    "WeightGradQueue",
    "attach_loss",
    "check_amount",
    "check_choice",
    "check_gpu_sizes",
    "check_recipe",
    "compressor_steps",
    "csa_attention",
    "csa_steps",
    "discard_weight_grads",
    "expand_blocks",
    "export_state_dict",
    "flush_weight_grads",
    "gather_tokens",
    "indexer_steps",
    "indexer_target",
    "latent_attention",
    "latent_indexer_loss",
    "latent_indexer_target",
    "mla_steps",
    "norm_eps",
    "parallelize",
    "quantize_index",
    "quantized",
    "rope",
    "shard_tokens",
    "target_loss",
]
