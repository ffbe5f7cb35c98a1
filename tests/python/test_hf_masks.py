"""Masks, caches and models of `transformers` beyond the causal, padded and packed ones."""

import warnings

import pytest
import torch
import transformers
from transformers import masking_utils as masking

import foveal
import hf_sweep
from foveal.integrations.hf import attention, refusals
from foveal.integrations.hf.rule import recognise
from hf_cases import (
    LENGTH,
    VOCABULARY,
    assert_as_eager,
    compare,
    compare_generation,
    make_batch,
    packed_and_apart,
    step,
)
from hf_latent_cases import TAKES_COUNTS
from hf_tiny import tiny_model
from test_hf import WINDOW, make_models
from test_hf_packing import offsets, qwen, with_image


@pytest.fixture
def plans(monkeypatch):
    """The masks that are planned. The plain kernels need none."""
    made, post_init = [], foveal.Mask.__post_init__
    monkeypatch.setattr(foveal.Mask, "__post_init__", lambda mask: (made.append(mask), post_init(mask)))
    return made


@pytest.fixture
def exact_padding():
    foveal.hf.register(exact_padding=True)
    yield
    foveal.hf.register(exact_padding=False)


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(refusals, "_said", set())


NUMBERS = torch.tensor([[0, 0, 1, 1, 1, 2]])


@pytest.mark.parametrize(
    ("function", "window"),
    [
        (masking.causal_mask_function, (None, 0)),
        (masking.bidirectional_mask_function, (None, None)),
        (masking.sliding_window_causal_mask_function(3), (2, 0)),
        (masking.sliding_window_bidirectional_mask_function(2), (2, 2)),
        (lambda b, h, q, k: ((q - k >= 0) & (q - k < 3)) | ((q - k < 0) & (-(q - k) < 2)), (2, 1)),
        (masking.or_masks(masking.causal_mask_function, lambda *_: torch.tensor(True)), (None, None)),
        (lambda b, h, q, k: (k <= q + 1) & (NUMBERS[b, k] == NUMBERS[b, q]), (None, 1)),
        (lambda b, h, q, k: (k <= q - 3) | (k >= q), None),
        (lambda b, h, q, k: k < q, None),
        (lambda b, h, q, k: (k <= q) & (k != 3), None),
        (lambda b, h, q, k: (k <= q) & (q >= 1), None),
        (lambda b, h, q, k: (k <= q) | (NUMBERS[b, k] == NUMBERS[b, q]), None),
        (lambda b, h, q, k: NUMBERS[b, k] == NUMBERS[b, q] + 1, None),
        (lambda b, h, q, k: NUMBERS[b, k] <= NUMBERS[b, q], None),
        (lambda b, h, q, k: NUMBERS[h, k] == NUMBERS[h, q], None),
        (lambda b, h, q, k: (k <= q) & (NUMBERS[b, q] >= 0), None),
        (lambda b, h, q, k: k + k <= q, None),
        (lambda b, h, q, k: torch.div(k, 2, rounding_mode="floor") <= q, None),
        (lambda b, h, q, k: k <= q if q > 2 else k < 1, None),
        (masking.chunked_causal_mask_function(2, torch.zeros(1, dtype=torch.int64)), None),
    ],
)
def test_only_bands_are_recognised(function, window):
    rule = recognise(function)
    assert rule.window == window
    if window is not None:
        q, k = torch.arange(6)[:, None], torch.arange(6)
        same = True if rule.documents is None else rule.documents[0, q] == rule.documents[0, k]
        expected = function(0, 0, q, k).expand(6, 6)
        assert torch.equal((k - q >= rule.low) & (k - q <= rule.high) & same, expected)


def additive(visible, dtype):
    return torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill(
        ~visible, torch.finfo(dtype).min
    )


@pytest.mark.parametrize("kind", ["boolean", "additive", "biased", "of heads", "of keys"])
def test_ready_made_masks(device, plans, kind):
    """Their positions fall, as in a tree of drafts, and that divides nothing."""
    tokens, positions = make_batch("none", device)[0], torch.arange(LENGTH, device=device)[None] % 7
    shape = {"of heads": (1, 4, LENGTH, LENGTH), "of keys": (2, 1, 1, LENGTH)}.get(
        kind, (2, 1, LENGTH, LENGTH)
    )
    visible, bias = torch.rand(shape, device=device) < 0.5, torch.randn(shape, device=device)
    visible[..., 0] = True
    models = make_models("qwen3", device)

    def forward(model):
        mask = additive(visible, model.dtype) + (
            bias.to(model.dtype) if kind in ("biased", "of heads") else 0
        )
        return model(tokens, visible if kind == "boolean" and model is models[0] else mask, positions).logits

    compare(models, device, forward)
    assert len(plans) == (0 if kind.startswith("of") else 1)


@torch.no_grad()
def test_a_row_that_an_additive_mask_hides_wholly_is_as_in_eager_attention():
    ours, eager, _ = make_models("llama", "cpu")
    tokens, visible = make_batch("none", "cpu")[0], torch.ones(2, 1, LENGTH, LENGTH).tril(-2).bool()
    mask = additive(visible, torch.float32)
    torch.testing.assert_close(ours(tokens, mask).logits, eager(tokens, mask).logits, atol=1e-4, rtol=0)
    mask.zero_()  # Nothing that was found out about it may be kept.
    torch.testing.assert_close(ours(tokens, mask).logits, eager(tokens, mask).logits, atol=1e-4, rtol=0)


def test_a_window_over_padding_between_tokens(device, plans):
    tokens, real = make_batch("inner", device)
    models = make_models("qwen3", device, use_cache=False)
    models[0].gradient_checkpointing_enable()
    compare(models, device, lambda model: model(tokens, real).logits[real.bool()])
    assert len(plans) == 1


@pytest.mark.parametrize("given", ["positions and cache", "offsets"])
def test_documents_are_kept_apart_under_any_mask(device, given):
    """Chunks are longer than the rows here. Otherwise packing is refused."""
    options = {
        "attention_chunk_size": 64,
        "intermediate_size_mlp": 64,
        "moe_layers": [],
        "attn_temperature_tuning": False,
    }
    compare(make_models("llama4_text", device, **options), device, *packed_and_apart(given, device))


def test_a_mask_function_that_cannot_be_traced_is_built_as_a_tensor():
    ours, eager, _ = make_models("llama", "cpu")
    tokens = make_batch("none", "cpu")[0]

    def logits(model):
        embeddings = model.get_input_embeddings()(tokens)
        even = lambda b, h, q, k: (q.double() - k.double()) % 2 == 0  # noqa: E731
        return model(
            tokens, masking.create_causal_mask(model.config, embeddings, None, None, and_mask_function=even)
        ).logits

    with pytest.warns(UserWarning, match="builds this model's mask as a tensor"):
        torch.testing.assert_close(logits(ours), logits(eager), atol=1e-4, rtol=0)


def test_a_model_that_computes_with_its_mask_gets_eager_attentions():
    ours, eager, _ = make_models("qwen3", "cpu")
    real = make_batch("left", "cpu")[1]
    mask, expected = (
        masking.create_sliding_window_causal_mask(model.config, torch.zeros(3, LENGTH, 64), real, None)
        for model in (ours, eager)
    )
    for use in (
        lambda x: torch.ones(1) + x,
        lambda x: x[:, 0],
        lambda x: x == 0,
        lambda x: torch.cat([x, x]).exp(),
    ):
        assert torch.equal(use(mask), use(expected))
    with pytest.raises(AttributeError, match="masked_fill_"):
        mask.masked_fill_(expected == 0, 1)


def test_a_mask_that_a_model_computes_must_keep_documents_apart(monkeypatch):
    models = make_models("doge", "cpu", is_moe=False)
    together, apart = packed_and_apart("positions and cache", "cpu")
    with torch.no_grad():
        torch.testing.assert_close(together(models[0]), apart(models[1]), atol=1e-4, rtol=0)
    causal = torch.ones(1, 1, LENGTH, LENGTH).tril().bool()
    monkeypatch.setattr("transformers.models.llama.modeling_llama.create_causal_mask", lambda **_: causal)
    with pytest.raises(ValueError, match="LlamaModel, whose own mask lets the documents see each other"):
        together(make_models("llama", "cpu")[0])


def test_without_a_mask_a_bidirectional_layer_of_transformers_has_no_window():
    """DiffusionGemma's decoder names one. Other code gets what FlashAttention would give it."""
    layer, x = make_models("llama", "cpu")[0].model.layers[0].self_attn, torch.randn(1, 2, 6, 8)
    for module, window in ((layer, (None, None)), (torch.nn.Identity(), (1, 1))):
        out, _ = attention.attention(module, x, x, x, is_causal=False, sliding_window=2)
        torch.testing.assert_close(out, foveal.flash_attn_func(*[x.transpose(1, 2)] * 3, window_size=window))


def test_without_a_mask_a_decoder_layer_stays_causal_after_a_cache():
    """Programs that call the layers themselves, to verify a draft for example, pass none."""
    model, x = make_models("llama", "cpu")[0].model, torch.randn(1, 9, 64)
    angles, cache = model.rotary_emb(x, torch.arange(9)[None]), transformers.DynamicCache()

    def attend(tokens, **more):
        return model.layers[0].self_attn(x[:, tokens], [each[:, tokens] for each in angles], None, **more)[0]

    parts = [attend(tokens, past_key_values=cache) for tokens in (slice(5), slice(5, 9))]
    torch.testing.assert_close(torch.cat(parts, 1), attend(slice(9)))


@pytest.mark.parametrize(
    ("sign", "keys"), [({"is_cross_attention": True}, 6), ({"layer_idx": None}, 9), ({}, 4)]
)
def test_without_a_mask_cross_attention_hides_nothing_although_it_says_causal(sign, keys):
    layer = make_models("llama", "cpu")[0].model.layers[0].self_attn
    vars(layer).update(sign)
    q, k = torch.randn(1, 2, 6, 8), torch.randn(1, 2, keys, 8)
    out, _ = attention.attention(layer, q, k, k)
    torch.testing.assert_close(out, foveal.flash_attn_func(*(x.transpose(1, 2) for x in (q, k, k))))


@pytest.mark.parametrize("has_image", [False, True])
def test_the_spans_of_images_are_planned_once_and_only_if_there_are_any(plans, has_image):
    foveal.hf.register()
    ours, eager = (tiny_model("gemma3", name) for name in ("foveal", "eager"))
    tokens, spans = torch.randint(3, 100, (2, 12)), torch.zeros(2, 12, dtype=torch.int64)
    spans[0, 3:8] = has_image
    with torch.no_grad():
        actual, expected = (model(input_ids=tokens, token_type_ids=spans)[0] for model in (ours, eager))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert len(plans) == 2 * has_image


@pytest.mark.parametrize("padding", ["none", "left"])
def test_dropout_is_the_same_when_a_checkpoint_is_recomputed(device, padding):
    model = make_models("gpt2", device, attn_pdrop=0.3, use_cache=False)[0].train()
    tokens, real = make_batch(padding, device)

    def run(seed):
        torch.manual_seed(seed)
        return step(model, lambda model: model(tokens, attention_mask=real).logits)

    expected = run(1)
    assert not torch.equal(run(2)["logits"], expected["logits"])
    model.gradient_checkpointing_enable()
    assert_as_eager(run(1), expected, expected, model.dtype)


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "mistral"])
def test_a_static_cache_runs_on_the_plain_kernels(device, plans, name, padding):
    window = {"llama": {}, "qwen3": {}, "mistral": {"sliding_window": LENGTH + 2}}[name]
    compare_generation(make_models(name, device, **window), device, padding, cache_implementation="static")
    assert not plans


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_continuous_batching(name):
    if "paged|sdpa" not in transformers.AttentionInterface():
        pytest.skip("this release takes only its own attention for continuous batching")
    ours, eager, _ = (model.eval() for model in make_models(name, "cpu"))
    prompts = [torch.randint(1, VOCABULARY, (length,)).tolist() for length in (3, 11, 7)]
    config = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    pages = transformers.ContinuousBatchingConfig(num_blocks=32, block_size=4, max_batch_tokens=8)
    launched = foveal.kernel_stats().launched
    results = ours.generate_batch(prompts, config, continuous_batching_config=pages, progress_bar=False)
    assert len(results) == 3 and foveal.kernel_stats().launched > launched
    for result in results.values():
        expected = eager.generate(torch.tensor([result.prompt_ids]), max_new_tokens=5, do_sample=False)
        assert result.generated_tokens == expected[0, -5:].tolist()


@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.parametrize("name", ["qwen3", "gpt_oss", "modernbert"])
def test_outputs_at_padding_are_eager_attentions_on_request(device, exact_padding, name, padding):
    options = {"local_attention": WINDOW, "hidden_size": 256, "cls_token_id": None, "sep_token_id": None}
    models = make_models(name, device, transformers.AutoModel, **options if name == "modernbert" else {})
    tokens, real = make_batch(padding, device)
    with torch.no_grad():
        assert_as_eager(*({"states": model(tokens, real)[0]} for model in models), models[0].dtype)


@pytest.mark.parametrize("given", ["left", "none", "offsets"])
@pytest.mark.parametrize("name", ["qwen3", "gemma2", "gpt_oss"])
def test_a_dtype_without_a_kernel_goes_to_pytorch_with_one_warning(device, name, given):
    ours, exact, _ = make_models(name, device)
    models = ours.to(torch.float64 if device == "cpu" else torch.float32), exact, exact
    tokens, real = make_batch("none" if given == "offsets" else given, device)
    forwards = [lambda model: model(tokens, real).logits[real.bool()]]
    launched = foveal.kernel_stats().launched
    with warnings.catch_warnings(record=True, action="always") as caught:
        compare(
            models,
            device,
            *packed_and_apart(given, device) if given == "offsets" else forwards,
            dtype=torch.float32,
        )
    assert sum("run on PyTorch's" in str(each.message) for each in caught) == 1
    assert foveal.kernel_stats().launched == launched


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_a_vision_tower_attends_to_all_images_in_one_call(device, monkeypatch, name):
    calls, packed = [], attention.flash_attn_varlen_func
    monkeypatch.setattr(
        attention, "flash_attn_varlen_func", lambda *x, **y: calls.append(x[3]) or packed(*x, **y)
    )
    images = [with_image(8, device) for _ in range(3)]
    inputs = {key: torch.cat([each[key] for each in images]) for key in images[0]} | offsets(
        0, 8, 16, 24, device=device
    )
    compare(qwen(name, device), device, lambda model: model(**inputs).logits)
    assert [each.tolist() for each in calls] == [[0, 16, 32, 48]] * 2


@pytest.mark.parametrize(("name", "kind"), [("bloom", "BloomModel"), ("gpt_neo", "GPTNeoModel")])
def test_a_model_that_cannot_use_foveal_is_refused_by_name(name, kind):
    foveal.hf.register()
    with pytest.raises(ValueError, match=f"does not support {kind}, which computes its attention itself"):
        tiny_model(name, "foveal")(torch.ones(1, 4, dtype=torch.int64))


def test_a_refused_model_with_sdpa_runs_on_foveal_once_activated():
    models = [tiny_model("falcon", name) for name in ("sdpa", "eager")]
    inputs = {"input_ids": torch.arange(3, 39).view(3, 12), "attention_mask": torch.ones(3, 12).triu()}
    expected, launched = hf_sweep.step(models[1], inputs), foveal.kernel_stats().launched
    foveal.activate()
    try:
        assert not hf_sweep.difference(hf_sweep.step(models[0], inputs), expected)
    finally:
        foveal.deactivate()
    assert foveal.kernel_stats().launched > launched


def test_a_model_that_keeps_its_own_attention_says_so_by_name():
    foveal.hf.register()
    with pytest.warns(UserWarning, match="XLNetModel computes its attention itself"):
        tiny_model("xlnet", "foveal")


SAMPLE = {
    "text": ["bert", "modernbert"],
    "text, cache": ["gpt2", "t5", "doge", "minimax_m3_vl_text", "deepseek_v32"],
    "images": ["pixtral", "swin"],
    "audio": ["wav2vec2"],
    "series": ["decision_transformer"],
    "text, images": ["kosmos-2"],
    "text, images, cache": ["gemma3", "gemma4", "llama4", "paligemma"],
}


@pytest.mark.parametrize(("name", "holds"), [(name, holds) for holds in SAMPLE for name in SAMPLE[holds]])
def test_a_sample_of_the_sweep(name, holds):
    if "minimax" in name and TAKES_COUNTS:
        pytest.skip("in this release its blocks come without a mask, and are refused")
    assert hf_sweep.check(name)[:2] == (hf_sweep.MATCHES, holds)


def test_the_sweep_notices_a_mask_that_is_dropped(monkeypatch):
    monkeypatch.setattr(attention, "_band", lambda _: {})
    assert hf_sweep.check("llama")[0] == hf_sweep.WRONG
