"""The attention classes of `transformers` that `patch` takes over.

A sparse model is described by a kind of heads and a kind of indexer, each with the names of the model's
modules and its options. A new model that combines what exists needs only an entry here.
"""

from collections.abc import Callable
from typing import Any

from foveal.integrations.hf.csa import PatchedCSA
from foveal.integrations.hf.heads import Grouped, Latent
from foveal.integrations.hf.indexers import BlockMaxima, GatePooled, Lightning, MeanPooled, TwoLevel
from foveal.integrations.hf.mla import PatchedMLA, SharingPatchedMLA
from foveal.integrations.hf.patched import PatchedAttention
from foveal.integrations.hf.sparse import Sparse

_DOTS3 = Latent(
    query_factor="q_lora_scale",
    latent_factor="kv_lora_scale",
    rotary_norm="k_rope_only_layernorm",
    gate="g_proj",
)
_HY4 = Latent(gate="gate_proj", sink="sinks"), Lightning(rotates_last=True)
_KOLIBRI = Grouped(rotates=False, rounding="nvfp4_fake_quantize"), TwoLevel(rounding="nvfp4_fake_quantize")
_MISTRAL = (
    Latent(query_proj="q_proj", query_scaling="softmax_scaling"),
    Lightning(input_norm="q_input_norm", query_scaling="softmax_scaling"),
)
_QWEN4 = Sparse(Grouped(gated=True), MeanPooled(), hides_positions=True)

Patch = Callable[[Any, str], PatchedAttention | None]
"""Checks the module at a path. None leaves it to the registered attention, as for a sliding window."""

# By the model's folder under `transformers.models` and the class's name, so that no model need be imported.
MODELS: dict[tuple[str, str], Patch] = {
    ("axk2", "AXK2Attention"): Sparse(Latent(fused_gate="q_gate_proj"), Lightning(interleaved=False)),
    ("deepseek_v3", "DeepseekV3Attention"): PatchedMLA,
    ("deepseek_v32", "DeepseekV32Attention"): PatchedMLA,
    ("deepseek_v4", "DeepseekV4Attention"): PatchedCSA,
    ("dots3_note", "Dots3NoteTextAttention"): Sparse(_DOTS3, Lightning()),
    ("glm5_next", "Glm5NextTextAttention"): Sparse(Latent(), GatePooled(), hands_on=True),
    ("glm_moe_dsa", "GlmMoeDsaAttention"): SharingPatchedMLA,
    ("hy_v4", "HYV4Attention"): Sparse(*_HY4, hands_on=True),
    ("hy_v4_vl", "HYV4VLAttention"): Sparse(*_HY4, hands_on=True, hides_positions=True),
    ("kolibri1_1", "Kolibri1_1Attention"): Sparse(*_KOLIBRI, hands_on=True),
    ("minimax_m3_vl", "MiniMaxM3VLAttention"): Sparse(Grouped(), BlockMaxima()),
    ("mistral_large4", "MistralLarge4TextAttention"): Sparse(*_MISTRAL, hands_on=True),
    ("qwen4", "Qwen4TextAttention"): _QWEN4,
    ("qwen4_exp", "Qwen4ExpTextAttention"): _QWEN4,
    ("qwen4_moe", "Qwen4MoeTextAttention"): _QWEN4,
}


def patch_for(kind: type) -> Patch | None:
    package, _, folder = kind.__module__.rpartition(".")[0].rpartition(".")
    return MODELS.get((folder, kind.__name__)) if package == "transformers.models" else None
