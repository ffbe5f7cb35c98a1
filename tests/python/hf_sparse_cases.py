"""Small models of each described sparse type, in which most queries have more candidates than they select."""

import copy
import re

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import foveal
from harness import FP32, usual_dtype
from hf_cases import VOCABULARY

# Every token takes every expert, so that rounding cannot change the routing.
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "experts_implementation": "eager",
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "n_routed_experts": 2,
    "index_n_heads": 8,
    "index_head_dim": 32,
    "index_topk": 6,
}
SHARING = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"], "hc_mult": 2}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
ROPE = {"rope_type": "default", "rope_theta": 100.0}
QWEN = GROUPED | {
    "layer_types": ["full_attention"] * 2,
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 6,
    "indexer_compress_ratio": 3,
}
QWEN_EXPERTS = QWEN | {"num_experts": 2, "shared_expert_intermediate_size": 16}
# By the model type, the options of its text model.
MODELS = {
    "axk2": LATENT | {"attention_bias": True},
    "dots3_note": LATENT
    | {
        "num_hidden_layers": 3,
        "head_dim": 24,
        "sliding_window": 5,
        "shared_experts_intermediate_size": 16,
        **{f"swa_{name}_heads": 2 for name in ("num_attention", "num_key_value")},
        **{f"swa_{name}": 16 for name in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")},
        "swa_head_dim": 32,
    },
    "glm5_next": LATENT
    | SHARING
    | {
        "qk_rope_head_dim": 0,
        "layer_types": ["full_attention"] * 3,
        "mlp_layer_types": ["dense"] * 3,
        "index_kpool": 3,
        "hc_sinkhorn_iters": 2,
        "linear_head_dim": 8,
        "linear_num_heads": 2,
    },
    "hy_v4": LATENT | SHARING,
    "hy_v4_vl": LATENT | SHARING | {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1]}},
    "kolibri1_1": GROUPED
    | {
        "num_hidden_layers": 4,
        "layer_types": ["indexed_attention", "sliding_attention", "indexed_attention", "indexed_attention"],
        "index_layers": [0, 3],
        "kv_source_layers": [0, 1, 2, 0],
        "sliding_window": 5,
        "num_experts": 2,
        "shared_expert_intermediate_size": 16,
        "mlp_only_intermediate_size": 32,
        "index_topk": 3,
        "index_pool_size": 9,
        "index_compression": 3,
        "index_num_heads": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "minimax_m3_vl": GROUPED
    | {
        "num_hidden_layers": 3,
        "sparse_attention_config": {"sparse_attention_freq": [1, 0, 1]},
        "rope_parameters": ROPE | {"partial_rotary_factor": 0.5},
        "num_local_experts": 2,
        "shared_intermediate_size": 16,
        "index_n_heads": 2,
        "index_head_dim": 32,
        "index_block_size": 3,
        "index_topk_blocks": 3,
    },
    # Layer 1 shares a selection and keys, 2 has no RoPE, and 3 shares keys but selects for itself.
    "mistral_large4": LATENT
    | {
        "num_hidden_layers": 4,
        "indexer_types": ["full", "shared", "full", "full"],
        "no_rope_layers": [1, 1, 0, 1],
        "kv_source_layers": [0, 0, 2, 0],
        "rope_parameters": ROPE,
    },
    "qwen4": QWEN | {"attention_bias": True},
    "qwen4_exp": QWEN_EXPERTS,
    "qwen4_moe": QWEN_EXPERTS,
}
# The options that give a hybrid model its other kind of layer.
HYBRID = {
    "glm5_next": {"layer_types": ["full_attention", "full_attention", "linear_attention"]},
    "qwen4_exp": {"layer_types": ["linear_attention", "full_attention"]},
}
# These have no language model without a vision tower.
TOWERS = {
    "glm5_next": {
        "depth": 1,
        "hidden_size": 16,
        "num_heads": 1,
        "intermediate_size": 16,
        "out_hidden_size": 32,
        "projection_intermediate_size": 16,
    },
    "hy_v4_vl": {
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "num_attention_heads": 1,
        "intermediate_size": 16,
        "out_hidden_size": 32,
    },
    "mistral_large4": {
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "num_attention_heads": 1,
        "intermediate_size": 16,
        "head_dim": 16,
    },
}
LEARNING = [name for name in MODELS if name != "kolibri1_1"]


def make_model(name, device="cpu", **overrides):
    if name not in CONFIG_MAPPING_NAMES:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    options = copy.deepcopy(COMMON | MODELS[name] | overrides)
    if name in TOWERS:
        config = transformers.AutoConfig.for_model(name, text_config=options, vision_config=TOWERS[name])
        kind = transformers.AutoModelForImageTextToText
    else:
        text_type = f"{name}_text" if f"{name}_text" in CONFIG_MAPPING_NAMES else name
        config, kind = (
            transformers.AutoConfig.for_model(text_type, **options),
            transformers.AutoModelForCausalLM,
        )
    model = kind.from_config(config, attn_implementation="eager")
    for path, weight in model.named_parameters():  # Norms, sinks and gates begin as constants.
        if ("self_attn" in path or "rotary_emb" in path) and (weight == weight.flatten()[0]).all():
            weight.detach().add_(0.2 * torch.randn_like(weight))
        if re.search(
            r"hc_head|_hc\.", path
        ):  # A norm nearly cancels their gradients, which leaves only rounding.
            weight.requires_grad_(False)
    return model.to(device, usual_dtype(device))


def fix_selection(model):
    """Ties all index scores. In 16 bits a near tie may fall either way, which shows much among few keys."""
    for path, weight in model.named_parameters():
        if re.search(r"indexer\.(weights_proj|index_qk_proj|q_proj)", path):
            weight.detach().zero_()
    return model


def thrice(plain):
    if plain.dtype != FP32:
        fix_selection(plain)
    return foveal.hf.patch(copy.deepcopy(plain)), copy.deepcopy(plain).float(), plain


def without_selection(name):
    """The options under which every query selects all keys."""
    counts = "index_topk", "indexer_budget", "index_topk_blocks"
    return {option: 60 for option in counts if option in MODELS[name]}
