"""Attention kernels for training, exact on every edge case."""

from foveal import runtime
from foveal._library import CompileError, library
from foveal.blocks import Blocks, key_blocks
from foveal.compat._activation import activate, deactivate
from foveal.compat._sdpa import scaled_dot_product_attention
from foveal.decoding import cached_attention
from foveal.delay import attach
from foveal.flash_attention import flash_attn_backward, flash_attn_func, flash_attn_varlen_func
from foveal.indexer import indexer_loss, indexer_topk
from foveal.integrations import hf, megatron
from foveal.key_selection import causal_ranges
from foveal.layers import (
    AbsorbedMLA,
    CompressedSparseAttention,
    CSAConfig,
    MLAConfig,
    attach_loss,
    discard_weight_grads,
    export_state_dict,
    flush_weight_grads,
    gather_tokens,
    parallelize,
    shard_tokens,
)
from foveal.merge import merge_attention
from foveal.mla import mla_attention
from foveal.ops._operator import attention_operators
from foveal.parallel.context_attention import context_parallel_attention
from foveal.parallel.context_plan import ContextPlan
from foveal.runtime import kernel_stats
from foveal.sparse import sparse_attention
from foveal.variants.mask import Mask

from foveal import _released  # noqa: F401  # isort: skip (it adds names to the modules above)

__version__: str = library.version()

__all__ = [
    "AbsorbedMLA",
    "Blocks",
    "CSAConfig",
    "CompileError",
    "CompressedSparseAttention",
    "ContextPlan",
    "MLAConfig",
    "Mask",
    "activate",
    "attach",
    "attach_loss",
    "attention_operators",
    "cached_attention",
    "causal_ranges",
    "context_parallel_attention",
    "deactivate",
    "discard_weight_grads",
    "export_state_dict",
    "flash_attn_backward",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flush_weight_grads",
    "gather_tokens",
    "hf",
    "indexer_loss",
    "indexer_topk",
    "kernel_stats",
    "key_blocks",
    "megatron",
    "merge_attention",
    "mla_attention",
    "parallelize",
    "runtime",
    "scaled_dot_product_attention",
    "shard_tokens",
    "sparse_attention",
]
