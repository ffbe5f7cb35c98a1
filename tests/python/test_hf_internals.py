"""What foveal assumes of the internals of `transformers`."""

import pytest
import torch

from foveal.integrations.hf import internals

transformers = pytest.importorskip("transformers")
SIZES = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}


def test_each_model_passes_its_choice_of_attention_through_one_method(monkeypatch):
    base, chosen = transformers.PreTrainedModel, []
    monkeypatch.setattr(base, "get_correct_attn_implementation", base.get_correct_attn_implementation)
    internals.on_choosing_attention("eager", chosen.append)
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    assert chosen == [model, model.model] and internals.attention_of(model.config) == "eager"
    internals.set_attention(model.config, "sdpa")
    model.set_attn_implementation("eager")
    assert chosen[2:] == [model]


def test_a_models_source_shows_how_it_attends():
    class Derived(transformers.LlamaModel):
        pass

    llama, neo, resnet = map(
        internals.ModelSource, (Derived, transformers.GPTNeoModel, transformers.ResNetModel)
    )
    assert llama.uses_interface and llama.makes_masks and not (llama.tables or llama.towers)
    assert [kind.__name__ for kind in llama.attention_classes] == ["LlamaAttention"]
    assert not neo.uses_interface and not resnet.attention_classes
    assert neo.makes_masks and neo.tables


def test_accelerate_calls_the_forward_in_the_slot():
    hooks, module = pytest.importorskip("accelerate.hooks"), torch.nn.Identity()
    assert (internals.device_hook(module), internals.forward_slot(module)) == (None, "forward")
    hooks.add_hook_to_module(module, hook := hooks.AlignDevicesHook("cpu"))
    wrapper = module.forward
    setattr(module, internals.forward_slot(module), lambda x: -x)
    assert module.forward is wrapper and module(torch.ones(())) == -1
    assert internals.device_hook(module) is hook


def test_a_models_file_shows_how_its_rope_pairs_channels():
    from transformers.models.hy_v4 import modeling_hy_v4

    module = object.__new__(type("Sharded", (modeling_hy_v4.HYV4Attention,), {}))
    interleaved = internals.pairs_neighbours(module)
    rotate = internals.model_function(module, "apply_rotary_pos_emb" + "_interleave" * interleaved)
    channels, quarter_turn = torch.arange(4.0).view(1, 1, 1, 4), (torch.zeros(1, 1, 4), torch.ones(1, 1, 4))
    partner = -rotate(channels, channels, *quarter_turn)[0].flatten()[0]
    assert partner == (1 if interleaved else 2)
