"""A tiny configuration, and inputs, for any model type of `transformers`, found from its defaults."""

import contextlib
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from hf_particulars import HEADS, IMAGE, INPUTS, LAYERS, LENGTH, PAIRS, SPECIAL, VOCABULARY, WIDTH

MOST_WEIGHTS = 30_000_000
MAPPINGS = ["MODEL", "MODEL_FOR_IMAGE_TEXT_TO_TEXT", "MODEL_FOR_CAUSAL_LM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM"]
MAPPINGS += ["MODEL_FOR_SPEECH_SEQ_2_SEQ", "MODEL_FOR_MASKED_LM", "MODEL_FOR_PRETRAINING"]

# The first pattern that matches the name of an integer gives its value.
SIZES = {
    r".*vocab_size.*|num_text_tokens": VOCABULARY,
    r"(.*_)?(sliding_window(_size)?|attention_chunk_size|local_attention|attention_window_size)": 4,
    r"index_topk|index_block_size": 4,
    r"index_topk_blocks": 2,
    r"(.*_)?(num_experts_per_tok|moe_topk|moe_k|top_k_experts|num_selected_experts)": 2,
    r"(.*_)?(num_experts|num_local_experts|n_routed_experts)": 2,
    r"n_group|topk_group|first_k_dense_replace|(mamba_)?n_groups|num_groups|o_groups|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers|zero_expert_num": 0,
    r"(.*_)?(n_?heads?|num_heads|attention_heads|key_value_heads|kv_heads|key_heads|value_heads)": HEADS,
    r"(.*_)?(n_layers?|num_layers|hidden_layers|encoder_layers|decoder_layers|depth)": LAYERS,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": WIDTH // HEADS // 2,
    r"(.*_)?(head_dim|d_kv|d_head|kv_channels|head_size)": WIDTH // HEADS,
    r".*_lora_rank|(.*_)?(d_state|state_size)|(mamba_)?chunk_size": 16,
    r"(.*_)?(hidden_size|d_model|n_embd|embedding_size|(embed|embedding|hidden|projection)_dim)": WIDTH,
    r".*intermediate.*size.*|.*((ffn?|mlp)_dim|d_?ff|[nd]_inner|dim_feedforward)|(emb_)?dim": WIDTH,
    r"hidden_size_per_layer_input": 8,
    r"(.*_)?(image_size|img_size)": IMAGE,
    r"patch_size": 8,
    r"num_queries|num_query_tokens|mm_tokens_per_image": 4,
}
MISSING = {
    "head_dim": WIDTH // HEADS,
    "num_key_value_heads": HEADS,
    "vocab_size": VOCABULARY,
    "num_experts_per_tok": 2,
}
MISSING |= {"num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": WIDTH, "prediction_length": 4}


def model_types():
    """Each type with the name of its base model's class, or else of another."""
    found = {}
    for mapping in MAPPINGS:
        for name, kind in getattr(modeling_auto, f"{mapping}_MAPPING_NAMES").items():
            found.setdefault(name, kind if isinstance(kind, str) else kind[0])
    return dict(sorted(found.items()))


def _shrunk(config, narrow):
    """The arguments for a small configuration of the same class. Unless `narrow`, it keeps its widths."""
    fields, small = vars(config), {}
    layers = next(
        (value for name, value in fields.items() if re.fullmatch("num_(hidden_)?layers|depth", name)), 0
    )
    for name, value in fields.items():
        if name.startswith("_") or isinstance(value, bool):
            continue
        is_part = isinstance(value, transformers.PreTrainedConfig)
        is_list = isinstance(value, (list, tuple)) and len(value) == layers
        if not (narrow or is_part or is_list or re.search("vocab|token_i|layers?$|depths?$|experts", name)):
            continue
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if is_part:
            small[name] = _shrunk(value, narrow) | {"model_type": value.model_type}
        elif isinstance(value, int) and re.search("token_(id|index)$", name):
            is_media = re.search("image|video|audio|vision|bo[ia]_|eo[ia]_", name)
            small[name] = VOCABULARY - 1 - len(small) % 100 if is_media or value >= 100 else value
        elif isinstance(value, list) and re.search("token_id$", name):
            small[name] = 2
        elif isinstance(value, int) and size is not None and value > 0:
            small[name] = size if "width" in name or size == WIDTH else min(size, value)
        elif (
            isinstance(value, int) and value >= 256 and re.search("(dim|size|channels|width|filters)$", name)
        ):
            small[name] = (
                value if re.search("window|chunk|block|codebook|hop|frame|patch|cache", name) else WIDTH
            )
        elif value is None and name in MISSING:
            small[name] = MISSING[name]
        elif isinstance(value, (list, tuple)) and layers and len(value) == layers and "depths" not in fields:
            small[name] = [value[0], next((each for each in value if each != value[0]), value[-1])]
        elif isinstance(value, (list, tuple)) and name in ("depths", "conv_dim", "deepstack_visual_indexes"):
            small[name] = {"depths": [min(each, 2) for each in value], "conv_dim": [16] * len(value)}.get(
                name, [0]
            )
        elif isinstance(value, (list, tuple)) and name in ("num_heads", "num_attention_heads"):
            small[name] = [HEADS] * len(value)
        elif isinstance(value, (list, tuple)) and name in ("hidden_sizes", "embed_dims"):
            small[name] = [WIDTH] * len(value)
        elif name == "rope_parameters" and isinstance(value, dict) and "rope_type" in value:
            rotated = int(WIDTH // HEADS * value.get("partial_rotary_factor", 1.0)) // 2
            if (
                "mrope_section" in value
                or re.search("vl|glm4v|omni|qwen3_5|glm_(ocr|image)", config.model_type)
            ) and "vision" not in config.model_type:
                small[name] = value | {"mrope_section": [rotated // 4, rotated // 4, rotated // 2]}
        elif name == "per_layer_config":
            small[name] = None
    if "depths" in fields and "embed_dim" in small:  # Each stage doubles the width.
        small |= {"embed_dim": 16, "patch_size": 4, "image_size": 64} | (
            {"window_size": 2} if "window_size" in fields else {}
        )
        small = {name: value for name, value in small.items() if name not in ("num_layers", "hidden_size")}
    if "qk_rope_head_dim" in small:
        small.pop("head_dim", None), small.pop("qk_head_dim", None)
    return _merged(small, SPECIAL.get(config.model_type, {}))


def _merged(base, changes):
    inner = {name: _merged(base.get(name) or {}, x) for name, x in changes.items() if isinstance(x, dict)}
    if "backbone_config" in changes:
        inner["backbone_config"] = dict(changes["backbone_config"])
    return base | changes | inner


def tiny_config(model_type, narrow=True):
    kind = transformers.CONFIG_MAPPING[model_type]
    if model_type.startswith("musicgen"):  # The base model is the decoder alone.
        kind = kind.sub_configs["decoder"]
    special = SPECIAL.get(model_type, {})
    parts = {name: dict(part) for name, part in special.items() if name in kind.sub_configs}
    if model_type in PAIRS:
        parts = {
            name: _shrunk(transformers.CONFIG_MAPPING[part](), True) | {"model_type": part}
            for name, part in PAIRS[model_type].items()
        }
        if "decoder" in parts:
            parts["decoder"] |= {"is_decoder": True, "add_cross_attention": True}
        return kind(**parts)
    return kind(**_shrunk(kind(**parts), narrow))


@contextlib.contextmanager
def _few_weights():
    total = 0

    def count(_, __, weight):
        nonlocal total
        total += weight.numel()
        if total > MOST_WEIGHTS:
            raise MemoryError("the configuration could not be made small")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def tiny_model(model_type, attention, narrow=True):
    """The same weights for each attention. They are large enough to make it sharp, and leave no gate shut."""
    kind = getattr(transformers, model_types()[model_type])
    torch.manual_seed(0)
    with _few_weights():
        model = kind._from_config(tiny_config(model_type, narrow), attn_implementation=attention)
    torch.manual_seed(0)
    for weight in model.float().parameters():
        if weight.dim() > 1 and weight.is_floating_point():
            weight.data.normal_(std=(weight.shape[-1] if weight.dim() < 4 else weight[0].numel()) ** -0.5)
        elif weight.is_floating_point():
            weight.data += 0.2 * torch.rand_like(weight)
    return model.eval()


def _field(config, *names, default=None):
    parts = [
        getattr(config, name, None) for name in ("vision_config", "audio_config", "encoder_config", "encoder")
    ]
    values = (getattr(part, name, None) for part in (*parts, config) for name in names)
    return next((value for value in values if value is not None), default)


def _images(config, takes):
    """Three images, in each of the forms that some model takes."""
    size, patch = _field(config, "image_size", default=IMAGE), _field(config, "patch_size", default=8)
    size = [size] * 2 if isinstance(size, int) else list(size)[-2:]
    patch = patch if isinstance(patch, int) else patch[-1]
    pixels = torch.randn(3, _field(config, "num_channels", default=3), *size)
    grids = torch.tensor([[1, 4, 4], [1, 2, 4], [1, 4, 6]])
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(3, -1, -1)
    patches = torch.randn(3, 16, 3 * patch**2)
    for name in takes & {"image_grid_thw", "grid_thw"}:
        frames = _field(config, "temporal_patch_size", default=1)
        for shape in ((3 * frames * patch**2,), (3 * patch**2,), (3, patch, patch)):
            yield {
                "pixel_values" if "pixel_values" in takes else "hidden_states": torch.randn(48, *shape),
                name: grids,
            }
    for name in takes & {"image_position_ids", "pixel_position_ids"}:
        yield {"pixel_values": patches.sigmoid(), name: places}
    if "aspect_ratio_ids" in takes:  # Mllama's text looks at its images by cross-attention.
        tiles = _field(config, "max_num_tiles")
        seen = (torch.arange(LENGTH) >= 5).long()[None, :, None, None].expand(3, -1, 1, tiles)
        yield {
            "pixel_values": pixels[:, None, None].repeat(1, 1, tiles, 1, 1, 1),
            "aspect_ratio_ids": torch.ones(3, 1, dtype=torch.int64),
            "aspect_ratio_mask": (torch.arange(tiles) < 2).long().expand(3, 1, -1),
            "cross_attention_mask": seen,
        }
    if "flattened_patches" in takes:
        width = _field(config, "patch_embed_hidden_size")
        yield {"flattened_patches": torch.cat([places + 1.0, torch.randn(3, 16, width)], 2)}
    if "spatial_shapes" in takes:
        shapes = torch.tensor([[4, 4], [2, 4], [4, 2]])
        real = (torch.arange(16) < shapes.prod(1, keepdim=True)).int()
        yield {"pixel_values": patches, "spatial_shapes": shapes, "pixel_attention_mask": real}
    sizes = {"image_sizes": torch.tensor([size] * 3)} if "image_sizes" in takes else {}
    for name in takes & {"pixel_values", "pixel_values_videos"}:
        yield {name: pixels}
        yield {name: pixels} | sizes
        for frames in (_field(config, "num_frames", default=1), 2):
            yield {name: pixels[:, None].repeat(1, frames, 1, 1, 1)} | sizes


def _sounds(config, takes):
    bins = _field(
        config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80
    )
    if "input_values" in takes:
        yield {"input_values": torch.randn(3, 4000)}
        yield {"input_values": torch.randn(3, 1, 4000)}
        yield {"input_values": torch.randn(3, _field(config, "max_length", default=64), bins)}
    if "input_features" in takes:
        yield from ({"input_features": torch.randn(3, 32, width)} for width in (128, 160, WIDTH))
        yield {
            "input_features": torch.randn(
                3, bins, 2 * min(_field(config, "max_source_positions", default=16), 1500)
            )
        }
        yield {"input_features": torch.randn(3, 32, bins)}


def _text(config, takes, media_tokens=(0, 0, 0)):
    """Three rows: padded on the left, on the right, and not at all. Each may hold the tokens of an image."""
    length = LENGTH + max(media_tokens)
    tokens, real = torch.randint(3, 100, (3, length)), torch.ones(3, length, dtype=torch.int64)
    real[0, :3] = real[1, -2:] = 0
    end = getattr(config.get_text_config(), "eos_token_id", None)  # CLIP pools it, or else the largest token.
    tokens[:, -4], tokens[:, -3] = 100, end if isinstance(end, int) else 100
    is_image = torch.zeros_like(real)
    for row, count in enumerate(media_tokens):
        is_image[row, 5 : 5 + count] = 1
    inputs = {"input_ids": tokens, "attention_mask": real}
    if any(media_tokens):
        tokens[is_image.bool()] = _field(config, "image_token_id", "image_token_index")
        inputs |= {"mm_token_type_ids": is_image, "token_type_ids": is_image}
        if "mm_token_type_ids" in takes:
            del inputs["token_type_ids"]
        if config.model_type == "paligemma":  # It marks the suffix, and the prefix is bidirectional.
            inputs["token_type_ids"] = (torch.arange(length) >= length - 4).long().expand(3, -1)
    return {name: value for name, value in inputs.items() if name in takes}


def _image_tokens(model, images):
    if model.config.model_type == "llama4":
        return [4] * 3
    with torch.no_grad():
        features = model.get_image_features(**images, return_dict=True).pooler_output
    if isinstance(features, torch.Tensor):
        return [features[..., 0].numel() // 3] * 3
    return [each[..., 0].numel() for each in features]


def candidate_inputs(model):
    """Pairs of what the inputs hold and a function that makes them, the fullest first. Few suit a model."""
    config, takes = model.config, set(inspect.signature(model.forward).parameters)
    if config.model_type in INPUTS:
        holds, make = INPUTS[config.model_type]
        yield holds, lambda: make(config)
        return
    decoder = {"decoder_input_ids": torch.randint(3, 100, (3, 7))} if "decoder_input_ids" in takes else {}
    if config.model_type == "diffusion_gemma":  # Its decoder would otherwise look at the encoder's padding.
        real = _text(config, takes)["attention_mask"]
        decoder["decoder_attention_mask"] = torch.nn.functional.pad(real, (0, 7), value=1)
    if "qformer_input_ids" in takes:
        decoder |= {"qformer_input_ids": torch.randint(3, 100, (3, 5))}
    has_text = "input_ids" in takes
    for images in _images(config, takes):
        if (
            has_text
            and hasattr(model, "get_image_features")
            and _field(config, "image_token_id", "image_token_index")
        ):
            yield "text, images", lambda x=images: x | _text(config, takes, _image_tokens(model, x)) | decoder
        elif has_text:
            yield "text, images", lambda x=images: x | _text(config, takes) | decoder
        else:
            yield "images", lambda x=images: x | decoder
    for sound in _sounds(config, takes) if not has_text else ():
        frames = next(iter(sound.values()))
        if "attention_mask" in takes:
            real = torch.ones(3, frames.shape[1], dtype=torch.int64)
            real[1, frames.shape[1] // 2 :] = 0
            yield "audio", lambda x=sound, real=real: x | decoder | {"attention_mask": real}
        yield "audio", lambda x=sound: x | decoder
    if "past_values" in takes:
        shape = 3, _field(config, "context_length", default=64)
        yield (
            "series",
            lambda: {"past_values": torch.randn(*shape, _field(config, "num_input_channels", default=1))},
        )
        yield "series", lambda: {"past_values": torch.randn(3, 64)}
    if has_text:
        yield "text", lambda: _text(config, takes) | decoder
