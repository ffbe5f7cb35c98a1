"""The names of Megatron-Core that the module specs rely on, and that the back end does not need.

Importing this module checks that the installed release has them. What they must do is tested in
tests/python/megatron_model_cases.py.
"""

from types import SimpleNamespace
from typing import Any

from megatron.core import __version__

from foveal.integrations.megatron.internals import private_names_of_the_specs

try:
    from megatron.core import tensor_parallel
    from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
    from megatron.core.extensions.transformer_engine import HAVE_TE
    from megatron.core.models.common.embeddings import apply_rotary_pos_emb
    from megatron.core.packed_seq_params import resolve_cp_group
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import ModuleSpec, attention, multi_latent_attention, utils
    from megatron.core.transformer.experimental_attention_variant import absorbed_mla, dsa, dsa_gqa
    from megatron.core.transformer.experimental_attention_variant import deepseek_v4_hybrid_attention as v4
    from megatron.core.transformer.experimental_attention_variant.deepseek_v4_hybrid_attention_module_specs import (  # noqa: E501
        get_dsv4_o_group_proj_spec,
    )
    from megatron.core.transformer.identity_op import IdentityOp
    from megatron.core.transformer.module import MegatronModule, mark_keep_in_fp32

    _carrier_of, _HOLDER, normalized_indexer_input = private_names_of_the_specs()
except (ImportError, AttributeError) as error:
    raise RuntimeError(f"foveal's module specs need megatron-core 0.21, not {__version__}: {error}") from None

__all__ = [
    "HAVE_TE",
    "IdentityOp",
    "MegatronModule",
    "ModuleSpec",
    "ShardedTensorFactory",
    "apply_rotary_pos_emb",
    "get_dsv4_o_group_proj_spec",
    "mark_keep_in_fp32",
    "resolve_cp_group",
    "tensor_parallel",
    "utils",
]

AbsorbedMLASelfAttention = absorbed_mla.AbsorbedMLASelfAttention
Attention = attention.Attention
DSAttention = dsa.DSAttention
DSGQACoreAttention = dsa_gqa.DSGQACoreAttention
DSv4HybridSelfAttention = v4.DSv4HybridSelfAttention
IndexerLossScaler = dsa.DSAIndexerLossAutoScaler
MLASelfAttention = multi_latent_attention.MLASelfAttention
MultiLatentAttention = multi_latent_attention.MultiLatentAttention
log_indexer_loss = dsa.DSAIndexerLossLoggingHelper.save_loss_to_tracker


def groups_or_default(groups: Any) -> Any:
    return ProcessGroupCollection.use_mpu_process_groups(["tp", "cp"]) if groups is None else groups


def selecting_layer(config: Any, layer_number: int) -> int:
    """The layer whose selection this one uses, which may be itself."""
    offset, frequency = config.dsa_indexer_skip_topk_offset or 0, config.dsa_indexer_topk_freq or 1
    return dsa.source_dsa_compute_layer(layer_number, offset, frequency)


def shared_selections(config: Any, packing: Any, mask: Any) -> dict[int, Any]:
    """By layer, on the object that Megatron keeps with a micro-batch through its recomputation."""
    return vars(_carrier_of(SimpleNamespace(config=config), packing, mask)).setdefault(_HOLDER, {})
