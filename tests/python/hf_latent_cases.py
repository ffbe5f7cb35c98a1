"""Small DeepSeek-V3, V3.2 and GLM-5 models, in which most queries have more candidates than they select."""

import copy

import pytest
import torch
import transformers
from transformers import masking_utils

import foveal
from harness import FP32, usual_dtype
from hf_cases import VOCABULARY
from layer_cases import INDEXER_SIZES, SIZES, randomize_norms

# Since 5.26, DeepSeek's models make counts of tokens from their masks.
TAKES_COUNTS = hasattr(masking_utils, "create_compression_mask")
SHARED = SIZES | {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "num_key_value_heads": 4,
    "intermediate_size": 32,
    "first_k_dense_replace": 1,
    # Every token takes every expert, so that rounding cannot change the routing.
    "moe_intermediate_size": 16,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "experts_implementation": "eager",
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
SPARSE = INDEXER_SIZES | {"index_topk": 6}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8, "mscale_all_dim": 0.7}
MODELS = {
    "v3": ("deepseek_v3", {"rope_parameters": YARN | {"rope_theta": 1e4}}),
    "v3_unusual": (
        "deepseek_v3",
        {
            "q_lora_rank": None,
            "rope_interleave": False,
            "attention_bias": True,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0},
        },
    ),
    "v32": ("deepseek_v32", SPARSE | {"rope_parameters": YARN | {"rope_theta": 1e4}}),
    "glm": ("glm_moe_dsa", SPARSE | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}),
}


def make_model(name, device="cpu", kind=transformers.AutoModelForCausalLM, **overrides):
    family, options = MODELS[name]
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SHARED | options | overrides))
    model = kind.from_config(config, attn_implementation="eager")
    return randomize_norms(model).to(device, usual_dtype(device))


@pytest.fixture(autouse=True)
def ties_go_to_the_earliest(monkeypatch):
    """In eager attention too, whose `topk` leaves them open."""

    def topk(scores, count, dim=-1):
        ordered = scores.sort(dim=dim, descending=True, stable=True)
        return torch.return_types.topk([each.narrow(dim, 0, count) for each in ordered])

    monkeypatch.setattr(torch.Tensor, "topk", topk)


def fix_selection(model):
    """Ties all index scores. In 16 bits a near tie may fall either way, which shows much among few keys."""
    for name, weight in model.named_parameters():
        if "weights_proj" in name:
            weight.detach().zero_()
    return model


def thrice(plain, fixed=None):
    if plain.dtype != FP32 if fixed is None else fixed:
        fix_selection(plain)
    return foveal.hf.patch(copy.deepcopy(plain)), copy.deepcopy(plain).float(), plain
