"""The sizes and inputs of single model types of `transformers`, which hf_tiny.py cannot find by itself."""

import torch

WIDTH, HEADS, LAYERS, VOCABULARY, LENGTH, IMAGE = 64, 2, 2, 256, 12, 32
BACKBONE = {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [WIDTH] * 4, "layer_type": "basic"}
BACKBONE = {"backbone_config": BACKBONE | {"out_features": ["stage2", "stage3", "stage4"]}}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32}
DETECTOR = BACKBONE | {"encoder_in_channels": [WIDTH] * 3, "decoder_in_channels": [WIDTH] * 3}
SERIES = {"prediction_length": 4, "context_length": 8, "num_time_features": 1, "feature_size": 10}
PROMPTED = {"hidden_size": WIDTH, "image_size": IMAGE, "patch_size": 8}
SAM = {
    "vision_config": {"global_attn_indexes": [1], "window_size": 2, "num_pos_feats": WIDTH // 2},
    "prompt_encoder_config": PROMPTED | {"image_embedding_size": 4},
}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 4, 8]}
# What no pattern can know. A nested dict is for that part's configuration.
SPECIAL = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "recurrent_gemma": {"lru_width": WIDTH, "block_types": ["recurrent", "attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "dots1": {"n_routed_experts": 2, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "xmod": {"default_language": "en_XX"},
    "gemma4_text": {"use_bidirectional_attention": "vision"},
    "gemma4": {"vision_config": {"pooling_kernel_size": 2}},
    "llama4": {"vision_config": {"intermediate_size": 256, "projector_input_dim": WIDTH}},
    "llama4_vision_model": {"projector_output_dim": WIDTH, "vision_output_dim": WIDTH},
    **{
        name: dict(BACKBONE)
        for name in ["detr", "conditional_detr", "dab-detr", "deformable_detr", "table-transformer"]
    },
    "diffusion_gemma": {"text_config": {}, "vision_config": {}, "canvas_length": 7},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "glm5_next_text": {"index_topk": 16},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "blip-2": {"image_token_index": VOCABULARY - 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "esmc": {"vocab_size": VOCABULARY},
    **{
        name: ({"image_token_index": 250, "video_token_index": 250})
        for name in ["instructblip", "instructblipvideo"]
    },
    **{name: ({"vision_start_token_id": 101}) for name in ["qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"]},
    "emu3": {"vocabulary_map": {"<image>": 255, "<|extra_200|>": 254, "<|visual token 000001|>": 253}},
    "chameleon_vqgan": {"base_channels": 32},
    "emu3_vqgan": {"base_channels": 32},
    "janus_vqgan": {"base_channels": 32},
    "longcat_flash": {"head_dim": 16},
    "mimo_v2_flash": {"num_attention_heads": 4, "head_dim": 48, "v_head_dim": 32},
    "step3p5": {"sliding_window": 4},
    "zamba": {
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "use_mamba_kernels": False,
        "attention_hidden_size": 2 * WIDTH,
        "attention_head_dim": WIDTH,
    },
    "zamba2": {"n_mamba_heads": 4, "use_mamba_kernels": False, "attention_hidden_size": 2 * WIDTH}
    | {"attention_head_dim": WIDTH, "mamba_headdim": 32},
    "align_vision_model": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 32},
    "align": {"projection_dim": 32},
    "audioflamingo3_encoder": {"max_source_positions": 16},
    "blt": {"encoder_hash_byte_group_vocab": 64, "patch_in_forward": False},
    **{name: {"hidden_size_global": WIDTH} for name in ["blt_local_encoder", "blt_local_decoder"]},
    "clap_audio_model": {"spec_size": 32, "num_mel_bins": 16, "window_size": 2, "patch_size": 4}
    | {"depths": [2, 1], "num_attention_heads": [2, 2], "patch_embeds_hidden_size": 32},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "csm": {"num_codebooks": 2, "depth_decoder_config": {"num_codebooks": 2}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "florence_vision": {"embed_dim": [32] * 4, "num_groups": [2] * 4, "patch_size": [7, 3, 3, 3]}
    | {"window_size": 2},
    "kosmos_2_text_model": {"layers": LAYERS},
    "kosmos-2": {"latent_query_num": 4},
    **{name: {"num_codebooks": 2} for name in ["kyutai_speech_to_text", "moshi"]},
    "lw_detr_vit": {"image_size": 128, "out_indices": [1, 2], "window_block_indices": [0]},
    "lw_detr": {"projector_scale_factors": [1.0], "group_detr": 1},
    "mimi": {"upsample_groups": WIDTH, "num_filters": 4, "upsampling_ratios": [4, 2], "num_quantizers": 2}
    | {"codebook_size": 16, "codebook_dim": WIDTH, "vector_quantization_hidden_dimension": WIDTH},
    "moonshine_streaming": {"num_key_value_heads": HEADS},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "sam": SAM,
    "sam_hq": SAM | {"mask_decoder_config": {"vit_dim": WIDTH}},
    "sam2": {"prompt_encoder_config": PROMPTED | {"image_size": 4 * IMAGE, "patch_size": 16}},
    "sam2_hiera_det_model": {"hidden_size": 16, "embed_dim_per_stage": [16, 32, 64, 128]}
    | {"image_size": [4 * IMAGE] * 2, "blocks_per_stage": [1, 1, 2, 1], "global_attention_blocks": [3]},
    "sam2_vision_model": {"backbone_channel_list": [128, 64, 32, 16]}
    | {"backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]},
    "sapiens2": {"num_key_value_heads_per_layer": [2, 1]},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "yolos": {"image_size": [IMAGE] * 2},
    **dict.fromkeys(["d_fine", "deimv2", "rt_detr", "rt_detr_v2"], DETECTOR),
    **dict.fromkeys(["informer", "time_series_transformer"], SERIES),
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 2 * WIDTH},
    "mllama_text_model": {"cross_attention_layers": [1]},
    **{
        name: ({"image_grid_pinpoints": [[IMAGE] * 2]})
        for name in ["llava_next", "llava_next_video", "llava_onevision"]
    },
    "vipllava": {"vision_feature_layers": [-1]},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"]},
    "nemotron_asr_streaming_encoder": {"num_mel_bins": 128},
    "qwen2_5_vl_vision": {"fullatt_block_indexes": [1], "window_size": 32},
}
PAIRS = {
    "encoder-decoder": {"encoder": "bert", "decoder": "bert"},
    "speech-encoder-decoder": {"encoder": "wav2vec2", "decoder": "bert"},
    "vision-encoder-decoder": {"encoder": "vit", "decoder": "gpt2"},
    "vision-text-dual-encoder": {"vision_config": "vit", "text_config": "bert"},
}


def _padded(length):
    return (torch.arange(length) < torch.tensor([[length], [length // 2], [length]])).long()


def _codes(*shape):
    return torch.randint(3, 100, (3, *shape))


def _frames(*shape, length):
    return {"input_features": torch.randn(3, *shape), "input_features_mask": _padded(length)}


def _series(config):
    past = config.context_length + max(config.lags_sequence)
    return {
        "past_values": torch.randn(3, past),
        "past_time_features": torch.randn(3, past, 1),
        "past_observed_mask": torch.ones(3, past),
        "future_values": torch.randn(3, config.prediction_length),
        "future_time_features": torch.randn(3, config.prediction_length, 1),
    }


def _points(size):
    return lambda _: {
        "pixel_values": torch.randn(3, 3, size, size),
        "input_points": size * torch.rand(3, 1, 2, 2),
    }


def _with_text(**more):
    return {"input_ids": _codes(LENGTH), "attention_mask": _padded(LENGTH), **more}


def _instructed(config, *frames):
    inputs = _with_text(pixel_values=torch.randn(3, *frames, 3, IMAGE, IMAGE))
    inputs["input_ids"][:, : config.num_query_tokens * max(frames, default=1)] = 250
    return inputs | {"qformer_input_ids": _codes(5), "qformer_attention_mask": _padded(5)}


def _trajectory(config):
    widths = {"states": config.state_dim, "actions": config.act_dim, "returns_to_go": 1}
    inputs = {name: torch.randn(3, 6, width) for name, width in widths.items()}
    return inputs | {"timesteps": _codes(6), "attention_mask": _padded(6)}


_GRIDS = torch.tensor([[1, 4, 4], [1, 2, 4], [1, 4, 6]])
# What the inputs hold, and a function of the configuration that makes them.
INPUTS = {
    "audioflamingo3_encoder": ("audio", lambda _: _frames(128, 32, length=32)),
    "blip_2_qformer": (
        "images",
        lambda _: {
            "query_embeds": torch.randn(3, 4, WIDTH),
            "encoder_hidden_states": torch.randn(3, 9, WIDTH),
        },
    ),
    "clap": ("text, audio", lambda _: _with_text(input_features=torch.randn(3, 1, 64, 16))),
    **dict.fromkeys(["csm", "qwen4_exp", "qwen4_exp_text"], ("text", lambda _: _with_text())),
    "blt": ("text", lambda _: _with_text(use_cache=False)),
    **dict.fromkeys(
        ["musicgen_decoder", "musicgen_melody_decoder"],
        (
            "audio",
            lambda config: {
                "input_ids": _codes(config.num_codebooks, LENGTH).flatten(0, 1),
                "encoder_hidden_states": torch.randn(3, 5, WIDTH),
                "encoder_attention_mask": _padded(5),
            },
        ),
    ),
    "decision_transformer": ("series", _trajectory),
    "dia": (
        "text",
        lambda config: _with_text(decoder_input_ids=_codes(7, config.decoder_config.num_channels)),
    ),
    "fun_asr_nano_encoder": ("audio", lambda _: _frames(32, 7 * 80, length=32)),
    "idefics": (
        "text, images",
        lambda _: _with_text(
            pixel_values=torch.randn(3, 2, 3, IMAGE, IMAGE),
            image_attention_mask=torch.eye(2, dtype=torch.int64)
            .repeat_interleave(LENGTH // 2, 0)
            .expand(3, -1, -1),
        ),
    ),
    "instructblip": ("text, images", _instructed),
    "instructblipvideo": ("text, images", lambda config: _instructed(config, 2)),
    "kosmos-2": (
        "text, images",
        lambda _: _with_text(
            pixel_values=torch.randn(3, 3, IMAGE, IMAGE),
            image_embeds_position_mask=(torch.arange(LENGTH) < 4).long().expand(3, -1),
        ),
    ),
    "kyutai_speech_to_text": ("audio", lambda _: _with_text(input_ids=_codes(LENGTH, 3))),
    "mimi": ("audio", lambda _: {"input_values": torch.randn(3, 1, 200)}),
    "muse_glimmer_vision": ("images", lambda _: {"pixel_values": torch.randn(48, 384), "grid_thw": _GRIDS}),
    "qwen3_asr_encoder": ("audio", lambda _: _frames(128, 200, length=200)),
    "sam": ("images", _points(IMAGE)),
    "sam_hq": ("images", _points(IMAGE)),
    "sam2": ("images", _points(4 * IMAGE)),
    "timesfm": (
        "series",
        lambda _: {
            "past_values": torch.randn(3, 128),
            "past_values_padding": 1 - _padded(128).flip(1),
            "freq": torch.zeros(3, 1, dtype=torch.int64),
        },
    ),
    "udop": (
        "text, images",
        lambda _: _with_text(
            bbox=torch.rand(3, LENGTH, 4),
            pixel_values=torch.randn(3, 3, IMAGE, IMAGE),
            decoder_input_ids=_codes(7),
        ),
    ),
    "video_llama_3_vision": (
        "images",
        lambda _: {
            "pixel_values": torch.randn(48, 192),
            "grid_thw": _GRIDS,
            "merge_sizes": torch.tensor([2] * 3),
        },
    ),
    "voxtral_realtime": (
        "text, audio",
        lambda _: _with_text(input_features=torch.randn(3, 128, 8 * LENGTH), num_delay_tokens=2),
    ),
    **dict.fromkeys(["informer", "time_series_transformer"], ("series", _series)),
    **dict.fromkeys(
        ["granite_speech5_ctc", "granite_speech5_encoder"],
        ("audio", lambda _: {"input_features": torch.randn(3, 32, 320)}),
    ),
}
