"""Translates a `TransformerConfig` for foveal's layers, and refuses the options that they do not have."""

import math
from typing import Any

from foveal.layers import CSAConfig, MLAConfig
from foveal.layers.csa.config import HEAVY, SPARSE, WINDOW

# The only values that the layers follow. Most of the others are taken by Megatron's layer around foveal's
# core attention, or around its DSA back end.
_REQUIRED = {
    "add_bias_linear": False,
    "cache_mla_latents": False,
    "cuda_graph_impl": "none",
    "fp4": None,
    "fp8": None,
    "gtp_weight_remat_size": 1,
    "init_model_with_meta_device": False,
    "layernorm_zero_centered_gamma": False,
    "log_max_attention_logit": False,
    "multi_latent_attention": True,
    "normalization": "RMSNorm",
    "qk_clip": False,
    "qk_l2_norm": False,
    "qk_layernorm": True,
    "quant_recipe": None,
    "rotary_interleaved": False,
    "rotary_percent": 1.0,
    "use_kitchen": False,
}
# Megatron's sparse layers do not read these.
_REQUIRED_IF_DENSE = {
    "attention_dropout": 0,
    "attn_logit_softcapping": None,
    "softmax_type": "vanilla",
    "window_size": None,
}
_OFFLOADED = ("qkv_linear", "core_attn", "attn_proj")
_LAYER_TYPES = {0: WINDOW, 4: SPARSE, 128: HEAVY}


def mla_config(config: Any, sparse: bool, **fields: Any) -> MLAConfig:
    _refuse_others(config, _REQUIRED if sparse else _REQUIRED | _REQUIRED_IF_DENSE)
    if config.rope_type not in ("rope", "yarn"):
        raise ValueError(f"rope_type is {config.rope_type!r}; expected 'rope' or 'yarn'")
    rope = {"rope_type": "default", "rope_theta": config.rotary_base}
    if config.rope_type == "yarn":
        amplitude = _magnitude(config, config.mscale) / _magnitude(config, config.mscale_all_dim)
        rope = _yarn(config, config.rotary_base, amplitude)
    if sparse:
        epsilon = config.dsa_indexer_k_norm_epsilon
        fields |= _indexer_sizes(config) | {
            "index_norm_eps": config.layernorm_epsilon if epsilon is None else epsilon,
            "indexer_rope_interleave": config.dsa_indexer_rope_interleaved,
            "indexer_relu": config.dsa_indexer_scoring_relu,
        }
    return MLAConfig(
        kv_lora_rank=config.kv_lora_rank,
        qk_nope_head_dim=config.qk_head_dim,
        v_head_dim=config.v_head_dim,
        rope_parameters=rope,
        **_shared(config),
        **fields,
    )


def mla_softmax_scale(config: Any, reads_softmax_scale: bool) -> float:
    """Megatron applies YaRN's factor whatever the `rope_type`."""
    scale = config.softmax_scale if reads_softmax_scale else None
    scale = (config.qk_head_dim + config.qk_pos_emb_head_dim) ** -0.5 if scale is None else scale
    return _magnitude(config, config.mscale_all_dim) ** 2 * scale


def csa_config(config: Any, ratio: int, **fields: Any) -> CSAConfig:
    _refuse_others(config, _REQUIRED | {"tensor_model_parallel_size": 1})
    if ratio not in _LAYER_TYPES:
        raise ValueError(f"the compression ratio is {ratio}; expected one of {list(_LAYER_TYPES)}")
    plain = {"rope_type": "default", "rope_theta": config.rotary_base}
    return CSAConfig(
        head_dim=config.v_head_dim,
        o_groups=config.output_projection_groups,
        o_lora_rank=config.output_projection_lora_rank,
        sliding_window=config.csa_window_size,
        layer_type=_LAYER_TYPES[ratio],
        rope_parameters=_yarn(config, config.csa_compress_rotary_base, 1.0) if ratio else plain,
        biases_in_float32=True,
        **_shared(config),
        **(_indexer_sizes(config) if ratio == 4 and not config.csa_dense_mode else {}),
        **fields,
    )


def _refuse_others(config: Any, required: dict[str, Any]) -> None:
    faults = [
        f"{name}={getattr(config, name)!r}"
        for name, value in required.items()
        if getattr(config, name, value) != value
    ]
    if config.q_lora_rank is None:
        faults.append("q_lora_rank=None")
    if config.fine_grained_activation_offloading:
        faults += [f"{name!r} in offload_modules" for name in _OFFLOADED if name in config.offload_modules]
    if faults:
        raise ValueError(
            f"foveal's layers cannot follow {', '.join(faults)}. Change that, or keep Megatron's layer: with "
            "convert_spec(spec, keep_projections=True) for dense MLA, or foveal.megatron.enable for DSA"
        )


def _shared(config: Any) -> dict[str, Any]:
    return {
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "q_lora_rank": config.q_lora_rank,
        "qk_rope_head_dim": config.qk_pos_emb_head_dim,
        "rms_norm_eps": config.layernorm_epsilon,
        "delay_wgrad_compute": config.delay_wgrad_compute,
        "deterministic": config.deterministic_mode,
    }


def _indexer_sizes(config: Any) -> dict[str, Any]:
    names = {"index_topk": "topk", "index_n_heads": "n_heads", "index_head_dim": "head_dim"}
    sizes = {own: getattr(config, f"dsa_indexer_{theirs}") for own, theirs in names.items()}
    if missing := [f"dsa_indexer_{names[own]}" for own, size in sizes.items() if size is None]:
        raise ValueError(f"a layer with an indexer needs {' and '.join(missing)}")
    return sizes


def _yarn(config: Any, theta: float, amplitude: float) -> dict[str, Any]:
    return {
        "rope_type": "yarn",
        "rope_theta": theta,
        "factor": config.rotary_scaling_factor,
        "original_max_position_embeddings": config.original_max_position_embeddings,
        "beta_fast": config.beta_fast,
        "beta_slow": config.beta_slow,
        "attention_factor": amplitude,
    }


def _magnitude(config: Any, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(config.rotary_scaling_factor, 1))
