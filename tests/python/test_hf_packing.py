"""What `position_ids` and `cu_seq_lens_q` mean in text, multimodal, encoder-decoder and hybrid models."""

import copy
import warnings

import pytest
import torch
import transformers

import foveal
from foveal.integrations.hf.positions import document_starts
from harness import usual_dtype
from hf_cases import LENGTH, PACKINGS, VOCABULARY, assert_as_eager, compare, packed_and_apart
from hf_latent_cases import (
    make_model,
    thrice,
    ties_go_to_the_earliest,  # noqa: F401
)
from hf_tiny import tiny_model
from test_hf import SIZES, make_models

pytestmark = pytest.mark.filterwarnings("ignore:position_ids has repeats", "ignore:cu_seq_lens_q is taken")

# The positions of each document of a row.
ROWS = {
    "image": [[0, 1, 2, 3, 4, 4, 4, 4, 5, 6]],
    "gap": [[0, 1, 2, 7, 8, 9]],
    "packed": [[0, 1, 1, 1, 2], [0], [0, 1, 5, 5], [3, 4, 4]],
    "from 2": [[2], [2, 3, 3], [2, 3]],
}
IMAGE, VIDEO, START = 60, 61, 62
TEXT = SIZES | {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 12, 12]}}
TOWER = {"depth": 2, "num_heads": 1, "patch_size": 2, "temporal_patch_size": 1, "initializer_range": 0.1}
WIDE_TOWER = TOWER | {"hidden_size": 64, "intermediate_size": 32, "out_hidden_size": 128}
QWEN_TOWERS = {
    "qwen2_vl": TOWER | {"embed_dim": 64, "hidden_size": 128},
    "qwen2_5_vl": WIDE_TOWER | {"window_size": 8, "fullatt_block_indexes": [1]},
    "qwen3_vl": WIDE_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
}
ENCODER = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}


def build(kind, config, device):
    foveal.hf.register()
    plain = kind.from_config(config, attn_implementation="eager").to(device, usual_dtype(device)).eval()
    ours = kind.from_config(copy.deepcopy(config), attn_implementation="foveal")
    ours.load_state_dict(plain.state_dict())
    return ours.to(device, usual_dtype(device)).eval(), copy.deepcopy(plain).float(), plain


def qwen(name, device):
    config = transformers.AutoConfig.for_model(
        name,
        text_config=copy.deepcopy(TEXT | MROPE),
        vision_config=dict(QWEN_TOWERS[name]),
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
    )
    return build(transformers.AutoModelForImageTextToText, config, device)


def text(length, device):
    return torch.randint(1, IMAGE, (1, length), device=device)


def with_image(length, device):
    """A document of `length` tokens, of which 4 stand for an image of 16 patches."""
    tokens = text(length, device)
    tokens[0, 1], tokens[0, 2:6] = START, IMAGE
    return {
        "input_ids": tokens,
        "mm_token_type_ids": (tokens == IMAGE).int(),
        "pixel_values": torch.randn(16, 12, device=device),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device=device),
    }


def offsets(*bounds, device="cpu"):
    return dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(bounds, device=device).int())


@pytest.mark.parametrize("given", ["cache", "mask", "neither"])
@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("name", ["llama", "qwen3", "v3"])
def test_documents_begin_where_positions_fall_or_repeat_the_lowest(device, name, row, given):
    documents = [torch.tensor([each], device=device) for each in ROWS[row]]
    tokens = [text(each.shape[1], device) for each in documents]
    joined = torch.cat(tokens, 1)
    options = {"use_cache": given == "cache", "attention_mask": joined > 0 if given == "mask" else None}

    def apart(model):
        pairs = zip(tokens, documents, strict=True)
        return torch.cat([model(each, each > 0, positions).logits for each, positions in pairs], 1)

    models = thrice(make_model(name, device)) if name == "v3" else make_models(name, device)
    positions = torch.cat(documents, 1)
    compare(models, device, lambda model: model(joined, position_ids=positions, **options).logits, apart)


def test_a_reading_of_positions_that_differs_from_eager_attention_is_warned_of():
    model, tokens = make_models("llama", "cpu")[0], text(4, "cpu")
    with pytest.warns(UserWarning, match="repeats or gaps"):
        model(tokens, position_ids=torch.tensor([[0, 1, 1, 2]]), use_cache=False)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model(tokens, position_ids=torch.tensor([[0, 1, 0, 1]]), use_cache=False)


def test_positions_that_are_all_equal_mean_what_they_do_in_eager_attention(device):
    models, tokens = make_models("llama", device), text(6, device)
    zeros = torch.zeros_like(tokens)
    with torch.no_grad():  # With one key, the gradients of q and k would be mere rounding.
        alone = ({"logits": model(tokens, None, zeros, use_cache=False).logits} for model in models)
        assert_as_eager(*alone, usual_dtype(device))
    with pytest.warns(UserWarning, match="are all equal"):
        compare(models, device, lambda model: model(tokens, tokens > 0, zeros).logits)


def test_a_cache_is_continued_by_an_image(device):
    tokens, positions = text(10, device), torch.tensor(ROWS["image"], device=device)

    def in_two(model):
        cache = model(tokens[:, :4], position_ids=positions[:, :4]).past_key_values
        return model(tokens[:, 4:], position_ids=positions[:, 4:], past_key_values=cache).logits

    compare(make_models("llama", device), device, in_two)


@pytest.mark.parametrize(
    ("axes", "real", "starts"),
    [
        ([[0, 0, 5, 5, 6, 0, 5]], [0, 0, 1, 1, 1, 0, 1], [3, 6]),  # Padding is not the row's lowest.
        ([[0, 1, 2, 3, 3], [0, 1, 2, 3, 3]], [1] * 5, []),
        ([[0, 1, 4, 2, 0, 1], [0, 1, 3, 2, 0, 1], [0, 2, 3, 2, 0, 1]], [1] * 6, [4]),  # audio inside a video
        ([[0, 1, 0, 0, 2], [0, 1, 0, 0, 2], [0, 1, 0, 1, 2]], [1] * 5, [2]),  # An image begins the second.
        ([[0, 1, 0, 1, 4], [0, 1, 0, 0, 4], [0, 1, 0, 0, 4]], [1] * 5, []),  # HunYuanVL's image
    ],
)
def test_starts_with_padding_and_several_axes(axes, real, starts):
    found = document_starts(torch.tensor(axes)[:, None], torch.tensor([real]).bool())
    assert found[0].nonzero()[:, 0].tolist() == starts


@pytest.mark.parametrize("given", ["positions", "positions and cache", "positions and padding"])
@pytest.mark.parametrize("name", QWEN_TOWERS)
def test_text_is_packed_by_positions_in_models_with_several_axes(device, name, given):
    compare(qwen(name, device), device, *packed_and_apart(given, device))


@pytest.mark.parametrize("given", ["three axes", "four axes", "offsets"])
@pytest.mark.parametrize("name", QWEN_TOWERS)
def test_documents_with_images_are_kept_apart(device, name, given):
    models, documents = qwen(name, device), [with_image(length, device) for length in (9, 7)]
    inputs = {key: torch.cat([each[key] for each in documents], int("ids" in key)) for key in documents[0]}
    axes = [
        models[0].model.get_rope_index(**{key: each[key] for key in each.keys() - {"pixel_values"}})[0]
        for each in documents
    ]
    if given == "four axes":
        axes = [torch.cat([torch.arange(x.shape[2], device=device).view(1, 1, -1), x]) for x in axes]
    inputs["position_ids"] = torch.cat(axes, 2)
    if given == "offsets":  # They end at the 16 patches of an image by coincidence.
        inputs |= offsets(0, 9, 16, device=device)

    def apart(model):
        return torch.cat([model(**each).logits for each in documents], 1)

    compare(models, device, lambda model: model(**inputs, use_cache=False).logits, apart)


@pytest.mark.parametrize("length", [10, 20])
@pytest.mark.parametrize("name", QWEN_TOWERS)
def test_the_offsets_of_the_text_do_not_cut_an_image(device, name, length):
    inputs = with_image(length, device) | offsets(0, length, device=device)
    compare(qwen(name, device), device, lambda model: model(**inputs).logits)


def test_a_compiled_model_with_several_axes_keeps_documents_apart(compiler):
    ours, *eager = qwen("qwen2_vl", "cpu")
    ours.compile(backend="eager")
    compare((ours, *eager), "cpu", *packed_and_apart("positions", "cpu"))


@pytest.mark.parametrize("tower", ["clip_vision_model", "siglip_vision_model", "voxtral_encoder"])
def test_other_towers_ignore_the_offsets_of_the_text(device, tower):
    options = {"text_config": TEXT | {"model_type": "llama"}}
    if tower == "voxtral_encoder":  # Its configuration has a vocabulary, as that of a text model does.
        audio = ENCODER | {"intermediate_size": 128, "num_mel_bins": 8, "max_source_positions": 8}
        config = transformers.VoxtralConfig(audio_config=audio, audio_token_id=IMAGE, **options)
        kind, media = transformers.AutoModelForSeq2SeqLM, {"input_features": torch.randn(1, 8, 16)}
    else:
        vision = ENCODER | {"model_type": tower, "image_size": 4, "patch_size": 2}
        options |= {"vision_feature_layer": -1, "image_token_index": IMAGE}
        options["vision_feature_select_strategy"] = "default" if "clip" in tower else "full"
        config = transformers.LlavaConfig(vision_config=vision, **options)
        kind, media = transformers.AutoModelForImageTextToText, {"pixel_values": torch.randn(1, 3, 4, 4)}
    tokens = text(9, device)
    tokens[0, 4:8] = IMAGE
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]], device=device)

    def inputs(model):
        return {name: value.to(device, model.dtype) for name, value in media.items()}

    def together(model):
        return model(
            tokens, position_ids=positions, **inputs(model), **offsets(0, 3, 9, device=device)
        ).logits

    def apart(model):
        return torch.cat([model(tokens[:, :3]).logits, model(tokens[:, 3:], **inputs(model)).logits], 1)

    models = build(kind, config, device)
    for model in models:  # A softmax does not depend on the keys' bias, so its gradient is mere rounding.
        for name, weight in model.named_parameters():
            weight.requires_grad_(not name.endswith("k_proj.bias"))
    compare(models, device, together, apart)


@pytest.mark.parametrize(("bounds", "warns"), [((0, 3, 10), True), ((0, 5, 10), False), ((0, 10), False)])
def test_ignored_offsets_that_would_divide_a_row_are_warned_of(bounds, warns):
    config = transformers.CLIPVisionConfig(image_size=4, patch_size=2, **ENCODER)
    tower = build(transformers.AutoModel, config, "cpu")[0]
    with warnings.catch_warnings(record=True, action="always") as caught:
        tower(torch.randn(2, 3, 4, 4), **offsets(*bounds))
    assert any("ignores it" in str(each.message) for each in caught) == warns


def test_a_tower_outside_transformers_keeps_offsets_of_its_own():
    foveal.hf.register()
    attention, module = transformers.AttentionInterface()["foveal"], torch.nn.Identity()
    module.config, module.is_causal = transformers.CLIPVisionConfig(), False
    x = torch.randn(1, 1, 6, 8)
    apart = [attention(module, each, each, each)[0] for each in x.split([2, 4], 2)]
    torch.testing.assert_close(attention(module, x, x, x, **offsets(0, 2, 6))[0], torch.cat(apart, 1))
    with pytest.raises(ValueError, match="may be the text's"):
        attention(module, x, x, x, **offsets(0, 2, 5))


@pytest.mark.parametrize("source", [8, 12])
def test_offsets_are_refused_in_cross_attention(source):
    parts = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in parts.items()}
    config = transformers.BartConfig(vocab_size=VOCABULARY, d_model=64, **sizes)
    model = build(transformers.AutoModelForSeq2SeqLM, config, "cpu")[0]
    with pytest.raises(ValueError, match="cu_seq_lens_q in cross-attention"):
        model(text(source, "cpu"), decoder_input_ids=text(8, "cpu"), **offsets(0, 3, 8))


@pytest.mark.parametrize("compiled", [False, True])
def test_offsets_that_a_prompt_has_shifted_are_refused(compiler, compiled):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(make_models("llama", "cpu")[0], config)
    if compiled:
        model.base_model.compile(backend="eager", fullgraph=True)
    with pytest.raises((ValueError, RuntimeError), match="as by prompt tuning"):
        model(text(9, "cpu"), **offsets(0, 4, 9))


def test_tokens_after_the_last_offset_are_a_document_if_none_can_have_been_inserted():
    model, tokens = make_models("llama", "cpu")[0], text(9, "cpu")
    expected = model(tokens, **offsets(0, 4, 7, 9)).logits
    torch.testing.assert_close(model(tokens, **offsets(0, 4, 7)).logits, expected)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("name", ["llama", "v3"])
def test_positions_also_divide_a_row_where_the_offsets_do_not(device, name, use_cache):
    tokens, positions = text(9, device), torch.tensor([[0, 1, 2, 0, 1, 0, 1, 2, 3]], device=device)

    def together(model):
        return model(tokens, None, positions, use_cache=use_cache, **offsets(0, 3, 9, device=device)).logits

    def apart(model):
        return torch.cat([model(each).logits for each in tokens.split([3, 2, 4], 1)], 1)

    models = thrice(make_model(name, device)) if name == "v3" else make_models(name, device)
    compare(models, device, together, apart)


@pytest.mark.parametrize("is_static", [False, True])
def test_a_document_that_begins_where_the_cache_ends_is_refused(is_static):
    model, tokens, positions = make_models("llama", "cpu")[0], text(4, "cpu"), torch.arange(4)[None]

    def second_call(first_is_real):
        cache = transformers.StaticCache(model.config, 12) if is_static else None
        real = torch.tensor([[first_is_real] * 4 + [1] * 4])
        cache = model(tokens, real[:, :4], positions, cache, use_cache=True).past_key_values
        return model(tokens, real, positions, cache).logits

    with torch.no_grad():
        torch.testing.assert_close(second_call(first_is_real=0), model(tokens).logits)
        with pytest.raises(ValueError, match="as after a cache"):
            second_call(first_is_real=1)


def test_offsets_in_a_list_are_refused():
    with pytest.raises(ValueError, match="not a tensor"):
        make_models("llama", "cpu")[0](text(9, "cpu"), cu_seq_lens_q=[0, 4, 9], cu_seq_lens_k=[0, 4, 9])


@pytest.mark.parametrize("name", ["llama4_text", "minimax_m3_vl_text"])
def test_packing_is_refused_where_blocks_count_from_the_start_of_the_row(name):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the model")
    foveal.hf.register()
    model = tiny_model(name, "foveal", True)
    for given in PACKINGS:
        # In 5.27, MiniMax-M3's sparse layers are refused altogether.
        with pytest.raises(ValueError, match=r"count their blocks from the start of the row|MiniMax"):
            packed_and_apart(given, "cpu")[0](model)


def test_an_encoder_of_text_is_packed_by_offsets(device):
    options = {"hidden_size": 256, "cls_token_id": None, "sep_token_id": None}
    models = make_models("modernbert", device, transformers.AutoModelForMaskedLM, **options)
    compare(models, device, *packed_and_apart("offsets", device))


@pytest.mark.parametrize("name", ["bert", "distilbert"])
def test_an_encoder_is_not_packed_by_positions_alone(name):
    """DistilBERT gives its positions to the embeddings, and not to its attention."""
    config = transformers.AutoConfig.for_model(name, vocab_size=VOCABULARY, **ENCODER)
    ours, exact, _ = build(transformers.AutoModel, config, "cpu")
    tokens, positions = text(8, "cpu"), torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
    apart = torch.cat([exact(part)[0] for part in tokens.split([3, 5], 1)], 1)
    if torch.allclose(exact(tokens, position_ids=positions)[0], apart, atol=1e-5):  # BERT, in later releases
        torch.testing.assert_close(ours(tokens, position_ids=positions)[0], apart)
    else:
        with pytest.raises(ValueError, match="packed by position_ids alone"):
            ours(tokens, position_ids=positions)
    torch.testing.assert_close(ours(tokens, position_ids=positions, **offsets(0, 3, 8))[0], apart)
    padded = ours(tokens, position_ids=positions, attention_mask=(torch.arange(8) >= 3)[None])[0]
    torch.testing.assert_close(padded[:, 3:], apart[:, 3:])


def test_offsets_that_divide_no_row_may_follow_a_cache(device):
    tokens, whole = text(LENGTH, device), offsets(0, LENGTH - 1, device=device)

    def in_two(model):
        cache = model(tokens[:, :-1], **whole).past_key_values
        return model(tokens[:, -1:], past_key_values=cache, **whole).logits

    models = make_models("qwen3", device)
    compare(models, device, in_two)
    with pytest.raises(ValueError, match="after a cache"):
        models[0](tokens, past_key_values=models[0](tokens).past_key_values, **offsets(0, 5, LENGTH))


@pytest.mark.parametrize(
    ("name", "given"),
    [("qwen3_next", "positions"), ("qwen3_next", "positions and cache"), ("lfm2", "offsets")],
)
def test_packing_in_a_hybrid_model_is_warned_of(name, given):
    """Given offsets, Qwen3-Next in transformers 5.27 raises an error of its own before any attention runs."""
    options = {"layer_types": ["conv" if name == "lfm2" else "linear_attention", "full_attention"]}
    if name == "qwen3_next":
        options |= {"mlp_only_layers": [0, 1], "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    model = make_models(name, "cpu", **options)[0]
    together, apart = packed_and_apart(given, "cpu")
    with pytest.warns(UserWarning, match="layers carry their state from one document into the next"):
        together(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "this batch is packed")
        apart(model)
