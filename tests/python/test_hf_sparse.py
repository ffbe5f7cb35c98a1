"""`foveal.hf.patch` on the described sparse models, against the eager attention of `transformers`."""

import copy
import inspect
import pickle
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch import distributed
from torch._subclasses import FakeTensorMode
from torch.distributed.fsdp import fully_shard
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import foveal
from foveal.integrations.hf import indexers
from harness import BF16, FP32, assert_identical, usual_dtype
from hf_cases import (
    LENGTH,
    PACKINGS,
    VOCABULARY,
    assert_as_eager,
    compare,
    compare_generation,
    gradients,
    make_batch,
    packed_and_apart,
    step,
)
from hf_latent_cases import TAKES_COUNTS, ties_go_to_the_earliest  # noqa: F401
from hf_sparse_cases import (
    HYBRID,
    LEARNING,
    MODELS,
    make_model,
    thrice,
    without_selection,
)
from ranks import run_on_ranks

long = pytest.mark.long
every_model = pytest.mark.parametrize("name", MODELS)
# One of each kind of heads and of indexer.
KINDS = ["glm5_next", "hy_v4", "kolibri1_1", "minimax_m3_vl", "mistral_large4", "qwen4_exp"]
every_kind = pytest.mark.parametrize("name", KINDS)


def padded_and_alone(padding, device):
    """Two forwards with the same logits: on a padded batch, and on each row without its padding."""
    tokens, real = make_batch(padding, device)
    options = {"attention_mask": real, "position_ids": (real.cumsum(1) - 1).clamp_min(0)}
    rows = [row[kept.bool()][None] for row, kept in zip(tokens, real, strict=True) if kept.any()]
    return (
        lambda model: model(tokens, **options).logits[real.bool()],
        lambda model: torch.cat([model(row).logits[0] for row in rows]),
    )


def labelled(padding="left", device="cpu"):
    tokens, real = make_batch(padding, device)
    return {"input_ids": tokens, "attention_mask": real, "labels": tokens.masked_fill(real == 0, -100)}


def trained(model, batch):
    outputs = model(**batch, use_cache=False)
    return {"loss": outputs.loss.detach()} | gradients(model, outputs.loss)


def with_loss(name, device="cpu", **options):
    return foveal.hf.patch(make_model(name, device), 0.5 if name in LEARNING else 0.0, **options)


@every_model
@pytest.mark.parametrize("padding", ["left", *(pytest.param(each, marks=long) for each in ("none", "right"))])
def test_as_eager(device, name, padding):
    compare(thrice(make_model(name, device)), device, *padded_and_alone(padding, device))


@every_kind
def test_a_gpu_selects_nearly_as_the_cpu_does(gpu, name):
    """The comparisons in 16 bits tie all scores."""
    model, (tokens, real) = foveal.hf.patch(make_model(name, gpu)), make_batch("left", "cpu")
    firsts = []
    for device, dtype in ((gpu, BF16), ("cpu", FP32)):
        with foveal.hf.record_selections(model.to(device, dtype)) as selections:
            model(tokens.to(device), attention_mask=real.to(device))
        firsts.append(next(iter(selections.values())).cpu())
    assert (firsts[0] == firsts[1]).all(-1).float().mean() > 0.8


LATENT_SIZES = {"kv_lora_rank": 512, "index_n_heads": 32, "index_head_dim": 128, "index_topk": 512}
ROTATED = {"qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128}
REAL_SIZES = {
    "glm5_next": LATENT_SIZES | {"qk_nope_head_dim": 256, "v_head_dim": 256, "index_kpool": 16},
    "hy_v4": LATENT_SIZES | ROTATED,
    "kolibri1_1": {"head_dim": 128, "index_topk": 256, "index_pool_size": 512, "index_compression": 16},
    "minimax_m3_vl": {
        "head_dim": 128,
        "index_head_dim": 128,
        "index_block_size": 128,
        "index_topk_blocks": 4,
    },
    "mistral_large4": LATENT_SIZES | ROTATED,
    "qwen4_exp": {
        "head_dim": 256,
        "indexer_head_dim": 256,
        "indexer_budget": 512,
        "indexer_compress_ratio": 4,
    },
}


@long
@every_kind
def test_real_head_sizes(gpu, name):
    model = make_model(name, gpu, **REAL_SIZES[name], initializer_range=0.05)
    models = foveal.hf.patch(copy.deepcopy(model)), copy.deepcopy(model).float(), model
    tokens = torch.randint(1, VOCABULARY, (2, 1500), device=gpu)
    compare(models, gpu, lambda model: model(tokens, use_cache=False).logits)


@every_model
def test_the_selection_matters_and_warmup_makes_none(name):
    sparse, dense = make_model(name), make_model(name, **without_selection(name))
    dense.load_state_dict(sparse.state_dict())
    forward, reference = padded_and_alone("left", "cpu")
    assert (reference(sparse) - reference(dense)).abs().max() > 0.01
    if name in LEARNING:
        compare((foveal.hf.patch(sparse, indexer_mode="warmup"), dense, dense), "cpu", forward, reference)


@long
@pytest.mark.parametrize("name", ["glm5_next", "mistral_large4", "qwen4_exp"])
def test_padding_between_tokens(name):
    compare(thrice(make_model(name)), "cpu", *padded_and_alone("inner", "cpu"))


@every_model
@pytest.mark.parametrize("given", [PACKINGS[0], *(pytest.param(each, marks=long) for each in PACKINGS[1:])])
def test_packed_documents_are_kept_apart(name, given):
    compare(thrice(make_model(name)), "cpu", *packed_and_apart(given, "cpu"))


@long
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("glm5_next", {"index_kpool": 1}),
        ("kolibri1_1", {"index_pool_size": 3}),
        ("kolibri1_1", {"index_num_local_tokens": 0, "index_num_sink_tokens": 0}),
        ("minimax_m3_vl", {"index_local_blocks": 0}),
        ("minimax_m3_vl", {"index_local_blocks": 2, "index_head_dim": 8}),
        *HYBRID.items(),
    ],
)
def test_options(name, options):
    models = thrice(make_model(name, **options))
    compare(models, "cpu", *padded_and_alone("right", "cpu"))
    compare_generation(models, "cpu", "none")


@pytest.mark.parametrize("name", HYBRID)
def test_packing_in_a_hybrid_model_gets_a_warning(name):
    together, _ = packed_and_apart("positions", "cpu")
    with pytest.warns(UserWarning, match="linear_attention layers carry their state"):
        together(foveal.hf.patch(make_model(name, **HYBRID[name])))


@every_model
def test_generate(device, name):
    """Eager attention counts MiniMax-M3's blocks from the padding, and before 5.23 gives Qwen4 NaN there."""
    takes_padding = name != "minimax_m3_vl" and (TAKES_COUNTS or name != "qwen4_exp")
    compare_generation(thrice(make_model(name, device)), device, "left" if takes_padding else "none")


@long
@every_kind
@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=["beams", "lookup"]
)
def test_generate_that_reorders_or_crops_the_cache(name, options):
    if not TAKES_COUNTS and name != "hy_v4" and "num_beams" not in options:
        pytest.skip("this release cannot crop the model's cache")
    ours, eager, _ = thrice(make_model(name).eval())
    tokens = torch.randint(1, 5, (1, LENGTH))
    plain = {"num_beams": options.get("num_beams", 1), "use_cache": False}
    assert torch.equal(
        *(m.generate(tokens, max_new_tokens=5, **each) for m, each in ((ours, options), (eager, plain)))
    )


@long
@every_kind
def test_gradients_pass_through_a_cache(name):
    tokens, real = make_batch("left", "cpu")
    ours = foveal.hf.patch(make_model(name))

    def in_two(model):
        first = model(tokens[:, :10], attention_mask=real[:, :10], use_cache=True)
        second = model(tokens[:, 10:], attention_mask=real, past_key_values=first.past_key_values)
        return torch.cat([first.logits, second.logits], 1)[real.bool()]

    compare([ours] * 3, "cpu", in_two, lambda model: model(tokens, attention_mask=real).logits[real.bool()])


class Products(torch.overrides.TorchFunctionMode):
    """Keeps the last product of an eager indexer, and what its selection ranks."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.matmul:
            self.product = result
        elif function is torch.Tensor.sort:
            self.ranked = args[0]
        return result


def eager_indexer_losses(name, model, tokens):
    """By layer, the mean KL divergence from eager attention's probabilities to its own indexer's scores."""
    losses = {}

    def watch(module):
        products = Products()

        def index(*arguments, **keywords):
            with products:
                return inspect.unwrap(type(module.indexer).forward)(module.indexer, *arguments, **keywords)

        def compare_them(_, __, outputs):
            probabilities = outputs[1].detach().float()
            if name == "minimax_m3_vl":
                scores, target = products.product * 32**-0.5, probabilities.unflatten(1, (2, -1)).sum(2)
            else:
                size, scores, target = module.config.index_group_size, products.ranked, probabilities.sum(1)
                blocks = target[..., : LENGTH // size * size].unflatten(2, (-1, size))
                target = blocks.amax(3) if name.startswith("qwen4") else blocks.sum(3)
                scores = scores[..., : target.shape[2]]
            kept = (target > 0) & scores.isfinite()
            p = (target * kept / (target * kept).sum(-1, keepdim=True)).nan_to_num()
            log_softmax = scores.masked_fill(~kept, -1e30).log_softmax(-1)
            losses[module] = (torch.xlogy(p, p) - p * log_softmax).sum(-1).mean()

        module.indexer.forward = index
        module.register_forward_hook(compare_them)

    for module in model.modules():
        if getattr(module, "indexer", None) is not None:
            watch(module)
    model(tokens, use_cache=False)
    return losses


@pytest.mark.skipif(not TAKES_COUNTS, reason="the scores of earlier releases are laid out otherwise")
@pytest.mark.parametrize("name", LEARNING)
@pytest.mark.parametrize("mode", ["sparse", "warmup"])
def test_the_loss_imitates_eager_attention_and_trains_nothing_else(device, name, mode):
    ours = make_model(name, device)
    eager = make_model(name, device, **(without_selection(name) if mode == "warmup" else {})).float()
    eager.load_state_dict(ours.state_dict())
    tokens, _ = make_batch("none", device)
    losses = eager_indexer_losses(name, eager, tokens)
    names = {weight: path for path, weight in eager.named_parameters()}
    expected = {"loss": 0.5 * sum(losses.values()).detach()}
    for module, loss in losses.items():
        weights = list(module.indexer.parameters())
        grads = torch.autograd.grad(0.5 * loss, weights, retain_graph=True)
        expected |= {names[weight]: grad for weight, grad in zip(weights, grads, strict=True)}

    loss = foveal.hf.patch(ours, 0.5, indexer_mode=mode)(tokens, use_cache=False).indexer_loss
    actual = {"loss": loss.detach()} | {path: x for path, x in gradients(ours, loss).items() if x.any()}
    assert actual.keys() == expected.keys()
    if usual_dtype(device) != FP32:  # Near ties fall differently, which shows much among few keys.
        actual, expected = (
            {"all": torch.cat([x[path].flatten() for path in actual])} for x in (actual, expected)
        )
    tolerance = 1e-3 if usual_dtype(device) == FP32 else 0.3 if mode == "sparse" else 0.1
    for path, value in expected.items():
        assert (actual[path] - value).norm() <= tolerance * value.norm(), path


@long
@every_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_of_a_packed_batch(name, reentrant):
    model, batch = with_loss(name).train(), labelled("none")
    batch = batch | {"attention_mask": None, "position_ids": torch.arange(LENGTH)[None] % 13}
    expected = trained(model, batch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if reentrant and name in ("kolibri1_1", "mistral_large4"):
        with pytest.raises(ValueError, match="reentrant checkpointing of layers that share their keys"):
            trained(model, batch)
    else:
        torch.testing.assert_close(trained(model, batch), expected)


@every_model
def test_record_and_replay(name):
    model, batch = with_loss(name).train(), labelled()
    expected = trained(model, batch)
    model.gradient_checkpointing_enable()
    with foveal.hf.record_selections(model) as selections:
        loss = model(**batch, use_cache=False).loss
    with mock.patch.object(indexers, "indexer_topk", side_effect=AssertionError):
        torch.testing.assert_close({"loss": loss} | gradients(model, loss), expected)
        with foveal.hf.replay_selections(model, {path: x.flip(-1) for path, x in selections.items()}):
            torch.testing.assert_close(trained(model, batch), expected)
        with foveal.hf.replay_selections(model, {path: x[..., :1] for path, x in selections.items()}):
            assert model(**batch, use_cache=False).loss != loss


@long
@every_kind
def test_a_generation_is_recorded_as_a_forward_selects(name):
    model, (tokens, _) = foveal.hf.patch(make_model(name)).eval(), make_batch("none", "cpu")
    with foveal.hf.record_selections(model) as generated:
        text = model.generate(tokens, max_new_tokens=5, do_sample=False, suppress_tokens=[0])
    with foveal.hf.record_selections(model) as selections:
        model(text[:, :-1])
    assert_identical(generated, selections)


@pytest.mark.parametrize("name", ["glm5_next", "hy_v4", "minimax_m3_vl", "qwen4_exp"])
@pytest.mark.parametrize("recipe", ["fp8", pytest.param("mxfp4", marks=long)])
def test_index_quantize_rounds_what_selects_and_learns(name, recipe):
    model, batch = with_loss(name), labelled()
    with mock.patch.object(indexers, "indexer_topk", wraps=foveal.indexer_topk) as select:
        plain = trained(model, batch)
        exact, select.call_args_list = select.call_args_list[0], []
        served = trained(foveal.hf.patch(model, 0.5, index_quantize=recipe), batch)
    rounded = select.call_args_list[0]
    for before, after in zip(exact.args[:2], rounded.args, strict=False):
        assert torch.equal(foveal.layers.quantize_index(before, recipe), after)
    assert served["loss"] != plain["loss"]
    assert all(grad.any() for path, grad in served.items() if "indexer" in path)


@every_model
def test_lora(name):
    def adapt(model):
        targets = [p for p, m in model.named_modules() if "self_attn" in p and isinstance(m, torch.nn.Linear)]
        torch.manual_seed(2)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=targets, r=2, init_lora_weights=False)
        )

    models = [adapt(model) for model in thrice(make_model(name))]
    compare(models, "cpu", *padded_and_alone("right", "cpu"))
    if name in LEARNING:
        grads = trained(foveal.hf.patch(models[0], 0.5), labelled())
        learning = [path for path, weight in models[0].named_parameters() if weight.requires_grad]
        assert all(grads[path].any() for path in learning if "indexer" in path)


@every_model
def test_checkpoints_load_unpatched(name, tmp_path):
    ours, forward = with_loss(name), padded_and_alone("none", "cpu")[0]
    ours.save_pretrained(tmp_path)
    assert "foveal" not in (tmp_path / "config.json").read_text()
    loaded = type(ours).from_pretrained(tmp_path, attn_implementation="eager", use_kernels=False)
    assert list(loaded.state_dict()) == list(ours.state_dict())
    torch.testing.assert_close(forward(loaded), forward(pickle.loads(pickle.dumps(ours))), atol=1e-4, rtol=0)
    # In 16 bits it keeps some modules in float32.
    half, batch = type(ours).from_pretrained(tmp_path, dtype=BF16, use_kernels=False), labelled()
    foveal.hf.patch(half, 0.5 if name in LEARNING else 0.0)
    torch.testing.assert_close(trained(half, batch)["loss"], trained(ours, batch)["loss"], atol=0, rtol=0.03)


@long
@every_kind
def test_autocast(device, name):
    ours, exact, plain = (
        model.float() for model in thrice(make_model(name, device, **without_selection(name)))
    )
    (forward, alone), mixed = padded_and_alone("right", device), torch.autocast(device, BF16)
    assert_as_eager(step(ours, mixed(forward)), step(exact, alone), step(plain, mixed(alone)), BF16)
    if name in LEARNING:
        with torch.autocast(device, BF16):
            assert foveal.hf.patch(ours, 0.5)(**labelled("left", device)).indexer_loss > 0


@long
@every_kind
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compile(compiler, name, fullgraph):
    model, batch = with_loss(name).train(), labelled()
    model.set_experts_implementation("batched_mm")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
    actual = {path.removeprefix("_orig_mod."): x for path, x in trained(compiled, batch).items()}
    torch.testing.assert_close(actual, trained(model, batch))


@long
@pytest.mark.parametrize("name", ["glm5_next", "minimax_m3_vl", "qwen4_exp"])
def test_a_packed_and_checkpointed_step_compiles_into_one_graph(compiler, name):
    model, batch = with_loss(name).train(), labelled("none")
    batch = batch | {"attention_mask": None, "position_ids": torch.arange(LENGTH).repeat(2, 1) % 13}
    model.set_experts_implementation("batched_mm")
    model.gradient_checkpointing_enable()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    actual = {path.removeprefix("_orig_mod."): x for path, x in trained(compiled, batch).items()}
    torch.testing.assert_close(actual, trained(model, batch))


def sharded_step(device, name):
    """Rank 0 has nothing but padding."""
    model, batch = with_loss(name, device), labelled("right", device) | {"num_items_in_batch": 29}
    expected = {path: x / 2 for path, x in trained(model, batch).items() if path != "loss"}
    model.zero_grad()
    for part in (*model.get_decoder().layers, model):
        fully_shard(part, mesh=distributed.init_device_mesh(device, (2,)))
    rows = slice(0, 2) if distributed.get_rank() else slice(2, 3)
    actual = trained(model, {key: x[rows] if torch.is_tensor(x) else x for key, x in batch.items()})
    torch.testing.assert_close({path: actual[path].full_tensor() for path in expected}, expected)


@long
def test_fsdp():
    names = [name for name in KINDS if name in CONFIG_MAPPING_NAMES]
    run_on_ranks({name: partial(sharded_step, name=name) for name in names}, 2, "cpu")


@pytest.mark.parametrize("name", ["glm5_next", "qwen4_exp"])
def test_peft_trains_a_copy_of_the_indexer(name):
    config = peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["indexer"])
    model = peft.get_peft_model(with_loss(name), config)
    grads = trained(model, labelled())
    copies = [path for path, _ in model.named_parameters() if "modules_to_save" in path]
    assert copies and all(grads[path].any() for path in copies)


def test_images_pass_through_a_patched_multimodal_model():
    tower = {"depth": 1, "hidden_size": 16, "num_heads": 1, "intermediate_size": 16, "out_hidden_size": 32}
    tower |= {"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16}
    text = make_model("qwen4_exp").config.to_dict()
    config = transformers.AutoConfig.for_model(
        "qwen4_exp", text_config=text, vision_config=tower, image_token_id=63
    )
    eager = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    tokens = torch.randint(1, 63, (2, LENGTH)).index_fill(1, torch.arange(5, 11), 63)
    images = {"pixel_values": torch.randn(48, 12), "image_grid_thw": torch.tensor([[1, 4, 6]] * 2)}
    compare(
        thrice(eager),
        "cpu",
        lambda model: model(tokens, mm_token_type_ids=(tokens == 63).int(), **images).logits,
    )


@every_kind
def test_a_batch_of_only_padding(name):
    model, batch = with_loss(name), labelled("none")
    outputs = model(batch["input_ids"], attention_mask=batch["attention_mask"] * 0, use_cache=False)
    loss = outputs.logits.sum() + outputs.get("indexer_loss", 0)
    grads = gradients(model, loss)
    assert all(grad.isfinite().all() for grad in grads.values())
    assert all(not grads[path].any() for path, _ in model.named_parameters() if "layers.0.self_attn" in path)


@every_kind
def test_a_cache_of_an_unpatched_model_is_refused(name):
    ours, eager, _ = thrice(make_model(name).eval())
    tokens, _ = make_batch("none", "cpu")
    with pytest.raises(ValueError, match="not filled by a patched model"):
        ours(tokens, past_key_values=eager(tokens, use_cache=True).past_key_values)


@pytest.mark.parametrize(
    ("name", "config", "options", "reason"),
    [
        ("kolibri1_1", {}, {"indexer_loss_coeff": 0.1}, "no indexer that can learn"),
        ("kolibri1_1", {}, {"index_quantize": "fp8"}, "index_quantize is 'fp8'"),
        ("minimax_m3_vl", {"index_n_heads": 1}, {}, "index_n_heads is 1"),
        ("minimax_m3_vl", {"index_local_blocks": 4}, {}, "index_local_blocks is 4"),
        ("minimax_m3_vl", {"index_block_size": 256}, {}, "blocks of 256"),
        ("minimax_m3_vl", {"sparse_attention_config": None}, {}, "nothing to patch"),
        ("mistral_large4", {"kv_source_layers": [0, 0, 0, 0]}, {}, "no_rope_layers"),
        ("qwen4_exp", {"indexer_head_dim": 24}, {"index_quantize": "fp8"}, "power of two"),
        ("qwen4_exp", {}, {"kv_quantize": "fp8"}, "only DeepSeek-V4"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(name, config, options, reason):
    model = make_model(name, **config)
    with pytest.raises(ValueError, match=reason):
        foveal.hf.patch(model, **options)
    assert not any("forward" in vars(module) for module in model.modules())


def test_heads_that_are_divided_among_ranks_are_refused():
    model = foveal.hf.patch(make_model("qwen4_exp"))
    model.model.layers[0].self_attn.q_proj = torch.nn.Linear(32, 2 * 2 * 32)
    with pytest.raises(ValueError, match="tensor parallelism"):
        model(make_batch("none", "cpu")[0])


def test_heads_that_no_gpu_kernel_takes_are_refused():
    model = make_model("minimax_m3_vl", head_dim=264)
    last = model.model.layers[0].self_attn.o_proj
    with FakeTensorMode():
        last.weight = torch.nn.Parameter(torch.empty(last.weight.shape, device="cuda"))
    with pytest.raises(ValueError, match="no GPU kernel takes head_dim=264"):
        foveal.hf.patch(model)
