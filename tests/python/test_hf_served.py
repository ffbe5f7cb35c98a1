"""`foveal.hf.patch` at the served precision, and the record and replay of its selections."""

import copy
from unittest import mock

import peft
import pytest
import torch

import foveal
import hf_latent_cases
import test_hf_csa
from foveal.integrations.hf import record_selections, replay_selections
from foveal.layers import tensor_parallel
from harness import BF16, assert_identical
from hf_cases import gradients, make_batch
from layer_cases import assert_near

SERVED = {
    "v32": {"index_quantize": "fp8"},
    "glm": {"index_quantize": "fp8"},
    "v4": {"index_quantize": "mxfp4", "kv_quantize": "fp8"},
}


def make_model(name, device, coefficient=0.5, **options):
    model = test_hf_csa.make_model(device) if name == "v4" else hf_latent_cases.make_model(name, device)
    return foveal.hf.patch(model, coefficient, **options)


def train(model, tokens, real=None):
    outputs = model(tokens, real, labels=tokens, use_cache=False)
    return outputs.loss, outputs.logits


def results(model, loss, logits):
    return {"loss": loss.detach(), "logits": logits.detach()} | gradients(model, loss)


def selecting():
    return mock.patch.object(tensor_parallel, "select", wraps=tensor_parallel.select)


@torch.no_grad()
def with_other_indexers(model):
    other = copy.deepcopy(model)
    for name, weight in other.named_parameters():
        if "weights_proj" in name:
            weight.neg_()
    return other


@pytest.mark.parametrize("name", SERVED)
def test_the_served_precision_is_that_of_the_layers(device, name):
    model, (tokens, _) = make_model(name, device, **SERVED[name]), make_batch("none", device)
    module, seen = model.model.layers[0].self_attn, {}
    module.register_forward_hook(
        lambda _, given, named, out: seen.update(hidden=(*given, named.get("hidden_states"))[0], out=out[0]),
        with_kwargs=True,
    )
    kinds = (
        (foveal.CompressedSparseAttention, foveal.CSAConfig)
        if name == "v4"
        else (foveal.AbsorbedMLA, foveal.MLAConfig)
    )
    layer = kinds[0](kinds[1].from_hf(model.config, 0, **SERVED[name]), device=device, dtype=model.dtype)
    layer.load_state_dict(module.state_dict())
    with record_selections(model) as selections:
        model(tokens)
    recorded, indices = selections["model.layers.0.self_attn"], layer(seen["hidden"], return_indices=True)[2]
    # In 16 bits the model rounds its rotations and the layer does not, so a near tie may fall either way.
    assert (recorded == indices).all(-1).float().mean() >= (1 if model.dtype == torch.float32 else 0.8)
    out = layer(seen["hidden"], indices=recorded)[0]
    assert_near({"out": seen["out"]}, {"out": out}, model.dtype)
    with record_selections(foveal.hf.patch(model)) as plain:
        model(tokens)
    assert not torch.equal(plain["model.layers.0.self_attn"], recorded)


@pytest.mark.parametrize("name", SERVED)
def test_generation_is_recorded_and_replayed_in_training(device, name):
    model, (tokens, real) = make_model(name, device).eval(), make_batch("left", device)
    options = {"max_new_tokens": 6, "do_sample": True, "output_logits": True, "return_dict_in_generate": True}
    with record_selections(model) as selections:
        sampled = model.generate(tokens, attention_mask=real, **options)
    tokens, real = sampled.sequences[:, :-1], torch.nn.functional.pad(real, (0, 5), value=1)
    assert all((rows[real == 0] == -1).all() for rows in selections.values())
    expected, trainer = {"logits": torch.stack(sampled.logits, 1)}, with_other_indexers(model)
    positions = (real.cumsum(1) - 1).clamp_min(0)
    with pytest.raises(AssertionError):
        assert_near({"logits": trainer(tokens, real, positions).logits[:, -6:]}, expected, BF16)
    with replay_selections(trainer, selections):
        logits = trainer(tokens, real, positions).logits
    assert_near({"logits": logits[:, -6:]}, expected, model.dtype)

    kept = real.bool()  # The same record serves a packed batch, in any order and with repeats.
    packed = {
        path: rows[kept][None].flip(2).repeat(1, 1, 2).long().cpu() for path, rows in selections.items()
    }
    with replay_selections(trainer, packed):
        again = trainer(tokens[kept][None], position_ids=positions[kept][None], use_cache=False).logits
    assert_near({"logits": again[0]}, {"logits": logits[kept]}, model.dtype)
    assert "reorder_cache" not in vars(sampled.past_key_values) and "forward" not in vars(model.model)


@pytest.mark.parametrize(("name", "reentrant"), [("glm", True), ("v32", False), ("v4", False)])
def test_a_recomputation_gets_the_selections_of_its_own_forward(device, name, reentrant):
    model = make_model(name, device, **SERVED[name]).train()
    batches = [make_batch(padding, device) for padding in ("right", "left")]
    expected = [results(model, *train(model, *batch)) for batch in batches]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with record_selections(model) as selections:
        first = train(model, *batches[0])
    with record_selections(model):
        second = train(model, *batches[1])
    with selecting() as select:
        with replay_selections(model, selections):
            third = train(model, *batches[0])
        for outputs, wanted in zip((first, second, third), [*expected, expected[0]], strict=True):
            assert_near(results(model, *outputs), wanted, model.dtype)
    assert not select.called


@pytest.mark.long
@pytest.mark.parametrize("name", ["v32", "v4"])
def test_a_compiled_model_records_and_replays(device, name, compiler):
    model, (tokens, _) = make_model(name, device, 0.0, **SERVED[name]).train(), make_batch("none", device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    other, compiled = with_other_indexers(model), torch.compile(model, backend="aot_eager")
    own = results(model, *train(compiled, tokens))
    with record_selections(other) as theirs:
        expected = results(other, *train(other, tokens))
    with replay_selections(compiled, theirs):
        outputs = train(compiled, tokens)
    assert_near(results(model, *outputs), expected, model.dtype)
    with torch.compiler.set_stance("fail_on_recompile"), replay_selections(compiled, copy.deepcopy(theirs)):
        train(compiled, tokens)
    with record_selections(compiled) as recorded:
        outputs = train(compiled, tokens)
    assert_near(results(model, *outputs), own, model.dtype)
    with record_selections(model) as eager:
        train(model, tokens)
    assert_identical(recorded, eager)


@pytest.mark.long
def test_a_replay_compiles_into_one_graph(device, compiler):
    model = hf_latent_cases.make_model("v32", device, first_k_dense_replace=2)  # Eager experts break graphs.
    model, batch = foveal.hf.patch(model, 0.5, **SERVED["v32"]).train(), make_batch("left", device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    other, compiled = with_other_indexers(model), torch.compile(model, fullgraph=True, backend="aot_eager")
    with record_selections(other) as theirs:
        train(other, *batch)
    with replay_selections(model, theirs):
        actual, expected = (results(model, *train(each, *batch)) for each in (compiled, model))
    assert_near(actual, expected, model.dtype)
    assert_near(*(results(model, *train(each, *batch)) for each in (compiled, model)), model.dtype)


def test_adapters_are_replayed_through_their_wrapper(device):
    model, (tokens, _) = make_model("v32", device, 0.0), make_batch("none", device)
    with record_selections(model) as selections:
        expected = train(model, tokens)[1]
    trainer = peft.get_peft_model(with_other_indexers(model), peft.LoraConfig(target_modules=["q_b_proj"]))
    with replay_selections(trainer, selections):
        assert_near({"logits": train(trainer, tokens)[1]}, {"logits": expected}, model.dtype)


@pytest.mark.parametrize("name", ["v32", "v4"])
def test_a_batch_of_padding_alone(device, name):
    model, (tokens, real) = make_model(name, device), make_batch("none", device)
    with record_selections(model) as selections:
        expected = train(model, tokens, 0 * real)[1]
    assert selections and all((rows == -1).all() for rows in selections.values())
    with replay_selections(model, selections):
        assert torch.equal(train(model, tokens, 0 * real)[1], expected)


def test_mistakes_are_refused():
    model, (tokens, _) = make_model("v32", "cpu"), make_batch("none", "cpu")
    with record_selections(model) as selections:
        cache = model(tokens).past_key_values
        with pytest.raises(ValueError, match="already"), record_selections(model):
            pass
        with record_selections(copy.deepcopy(model)):
            pass
    with pytest.raises(ValueError, match="fill the cache inside"), record_selections(model):
        model(tokens[:, :1], past_key_values=cache)
    with pytest.raises(ValueError, match="beam search"), record_selections(model):
        model.generate(tokens, num_beams=2, max_new_tokens=2)
    for given, error, message in (
        ({path: rows[:, 1:] for path, rows in selections.items()}, ValueError, r"expected \[2, 20\]"),
        ({path: rows.float() for path, rows in selections.items()}, TypeError, "int32 or int64"),
        (dict(list(selections.items())[1:]), ValueError, "has the layers"),
    ):
        with pytest.raises(error, match=message), replay_selections(model, given):
            model(tokens)
    with pytest.raises(ValueError, match="only DeepSeek-V4"):
        foveal.hf.patch(model, kv_quantize="fp8")
    with pytest.raises(ValueError, match="index_quantize is 'fp4'"):
        foveal.hf.patch(model, index_quantize="fp4")
    with (
        pytest.raises(ValueError, match="warmup"),
        record_selections(foveal.hf.patch(model, indexer_mode="warmup")),
    ):
        pass
    dense = make_model("v3", "cpu", 0.0)
    with pytest.raises(ValueError, match="no indexer"):
        foveal.hf.patch(dense, index_quantize="fp8")
    with pytest.raises(ValueError, match="no indexer"), record_selections(dense):
        pass
