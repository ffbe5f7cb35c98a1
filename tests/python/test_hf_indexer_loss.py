"""The indexers of a patched model learn from `outputs.loss`."""

import copy
import itertools
from functools import partial

import accelerate
import peft
import pytest
import torch
import transformers
from torch import distributed
from torch.distributed.fsdp import fully_shard

import foveal
from harness import FP32, usual_dtype
from hf_cases import gradients, make_batch
from hf_latent_cases import make_model
from ranks import run_on_ranks

COEFFICIENT = 0.5


def labelled(padding, device="cpu"):
    tokens, real = make_batch(padding, device)
    return {"input_ids": tokens, "attention_mask": real, "labels": tokens.masked_fill(real == 0, -100)}


def of_indexers(grads):
    return {name: grad for name, grad in grads.items() if "indexer" in name}


def assert_same(actual, expected, device="cpu"):
    assert actual.keys() == expected.keys()
    tolerance = 1e-4 if usual_dtype(device) == FP32 else 0.05
    for name, value in expected.items():
        assert value.any(), name
        assert (actual[name] - value).float().norm() <= tolerance * value.float().norm(), name


@pytest.mark.parametrize("mode", ["sparse", "warmup"])
@pytest.mark.parametrize("name", ["v32", "glm"])
def test_the_loss_is_that_of_the_layers_and_trains_nothing_else(device, name, mode):
    model = foveal.hf.patch(make_model(name, device), indexer_mode=mode)
    batch = labelled("right", device)
    language = model(**batch).loss
    expected = gradients(model, 3 * language)
    assert not of_indexers(expected)

    losses = []

    def run_a_layer(module, _, keywords):
        config = foveal.MLAConfig.from_hf(model.config, module.layer_idx, indexer_loss_coeff=COEFFICIENT)
        layer = foveal.AbsorbedMLA(config, device=device, dtype=model.dtype)
        layer.load_state_dict(module.state_dict())
        layer.indexer_mode = mode
        losses.append(
            layer(keywords["hidden_states"].detach(), seqused=batch["attention_mask"].sum(1).int())[1]
        )
        pairs = zip(module.indexer.named_parameters(), layer.indexer.parameters(), strict=True)
        for (part, _), weight in pairs:
            (grad,) = torch.autograd.grad(3 * losses[-1], weight, retain_graph=True)
            expected[f"model.layers.{module.layer_idx}.self_attn.indexer.{part}"] = grad

    for layer in model.model.layers:
        if layer.self_attn.indexer is not None:
            layer.self_attn.register_forward_pre_hook(run_a_layer, with_kwargs=True)
    outputs = foveal.hf.patch(model, COEFFICIENT, indexer_mode=mode)(**batch)
    actual = gradients(model, 3 * outputs.loss)
    assert len(losses) == 2
    assert_same({"loss": outputs.indexer_loss}, {"loss": sum(losses)}, device)
    torch.testing.assert_close(outputs.loss, language + outputs.indexer_loss)
    if usual_dtype(device) != FP32:  # The model's rotations are rounded, so near ties fall differently.
        actual, expected = (
            {"all": torch.cat([each[n].flatten() for n in actual])} for each in (actual, expected)
        )
    assert_same(actual, expected, device)


@pytest.mark.parametrize("only_indexers", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_two_forwards_before_the_backward(device, reentrant, only_indexers):
    model = foveal.hf.patch(make_model("glm", device, use_cache=False), COEFFICIENT)
    for name, weight in model.named_parameters():
        weight.requires_grad_("indexer" in name or not only_indexers)
    first, second = labelled("left", device), labelled("inner", device)
    losses = [2 * model(**first).loss, model(**second).loss / 4]
    expected = gradients(model, *losses)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss = 2 * model(**first).loss + model(**second).loss / 4
    torch.testing.assert_close(loss, sum(losses))
    assert len(of_indexers(expected)) == 10
    assert_same(gradients(model, loss), expected, device)


def test_trainer_accumulates_to_the_gradients_of_the_whole_batch(tmp_path):
    start = foveal.hf.patch(make_model("glm", use_cache=False), COEFFICIENT)
    rows = [torch.randint(1, 9, (length,)).tolist() for length in (20, 9, 14, 3)]
    data = [{"input_ids": row, "labels": [-100] * (len(row) // 3) + row[len(row) // 3 :]} for row in rows]

    def pad(examples):
        def stack(key, value):
            tensors = [torch.tensor(example[key]) for example in examples]
            return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

        tokens = stack("input_ids", 0)
        return {"input_ids": tokens, "attention_mask": tokens != 0, "labels": stack("labels", -100)}

    def update(size, collator, **options):
        model = copy.deepcopy(start)
        options |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": len(data) // size}
        options |= {"max_steps": 1, "optim": "sgd", "learning_rate": 100.0, "max_grad_norm": 0.0}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", **options)
        trainer = transformers.Trainer(model, arguments, collator, data)
        loss = torch.tensor(trainer.train().training_loss)
        assert trainer.predict(data[:1]).predictions.shape == (1, 20, model.config.vocab_size)
        return {"loss": loss} | {
            name: weight - start.get_parameter(name) for name, weight in model.named_parameters()
        }

    whole = update(4, pad)
    assert_same(update(1, pad, gradient_checkpointing=True), whole)
    assert_same(update(2, transformers.DataCollatorWithFlattening()), whole)


def test_the_count_of_items_keeps_the_scale_of_the_loss():
    model, batch = foveal.hf.patch(make_model("v32"), COEFFICIENT), labelled("none")
    with torch.no_grad():
        whole = model(**batch).loss
        torch.testing.assert_close(model(**batch, num_items_in_batch=4 * 19).loss, whole / 2)
        loss, logits, _ = model(
            batch["input_ids"], None, None, None, None, batch["labels"], return_dict=False
        )
    torch.testing.assert_close(loss, whole)
    assert logits.dim() == 3


def test_a_loss_of_the_callers_own():
    model, batch = foveal.hf.patch(make_model("v32"), COEFFICIENT), labelled("left")
    outputs = model(**batch)
    outputs.loss.backward(retain_graph=True)
    expected = of_indexers(gradients(model, model(**batch).loss))
    with pytest.warns(UserWarning, match="add outputs.indexer_loss"):
        assert not any(grad.any() for grad in of_indexers(gradients(model, outputs.logits.sum())).values())
    del batch["labels"]
    copied = accelerate.utils.convert_to_fp32(model(**batch))  # as under Trainer's mixed precision
    assert_same(of_indexers(gradients(model, copied.indexer_loss)), expected)
    with pytest.warns(UserWarning, match="not a part of it"):
        model.model(**batch)


@pytest.mark.parametrize("first", ["patch", "peft"])
def test_indexers_train_beside_lora(first):
    model, batch = make_model("glm"), labelled("left")
    whole = foveal.hf.patch(copy.deepcopy(model), COEFFICIENT)
    expected = of_indexers(gradients(whole, whole(**batch).loss))
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["kv_b_proj"], modules_to_save=["indexer"])
    if first == "patch":
        model = peft.get_peft_model(foveal.hf.patch(model, COEFFICIENT), config)
    else:
        model = foveal.hf.patch(peft.get_peft_model(model, config), COEFFICIENT)
    actual = of_indexers(gradients(model, model(**batch).loss))
    assert_same(dict(zip(expected, actual.values(), strict=True)), expected)


@pytest.mark.parametrize("items", [None, 0])
def test_a_batch_of_padding_alone_gives_every_attention_weight_a_zero_gradient(device, items):
    model, batch = foveal.hf.patch(make_model("glm", device), COEFFICIENT), labelled("none", device)
    batch["attention_mask"].zero_()
    outputs = model(**batch, num_items_in_batch=items)
    grads = gradients(model, outputs.indexer_loss + outputs.logits.sum())
    assert outputs.indexer_loss == 0
    assert not any(grads[name].any() for name, _ in model.named_parameters() if "self_attn" in name)


def data_parallel(device, sharded, only_indexers):
    """Rank 0 has nothing but padding."""
    model = foveal.hf.patch(make_model("glm", device, use_cache=False), COEFFICIENT)
    for name, weight in model.named_parameters():
        weight.requires_grad_("indexer" in name or not only_indexers)
    batch = labelled("right", device) | {"num_items_in_batch": 29}
    expected = gradients(model, model(**batch).loss / 2)
    model.zero_grad()
    rows = slice(0, 2) if distributed.get_rank() else slice(2, 3)
    if sharded:
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=distributed.init_device_mesh(device, (2,)))
    wrapped = (
        model if sharded else torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    )
    own = {key: value[rows] if torch.is_tensor(value) else value for key, value in batch.items()}
    actual = gradients(model, wrapped(**own).loss)
    assert_same({name: grad.full_tensor() if sharded else grad for name, grad in actual.items()}, expected)


def test_ddp_and_fsdp():
    options = itertools.product([False, True], repeat=2)
    cases = {
        f"sharded={a}, only_indexers={b}": partial(data_parallel, sharded=a, only_indexers=b)
        for a, b in options
    }
    run_on_ranks(cases, 2, "cpu")
