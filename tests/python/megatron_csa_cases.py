"""`CompressedSparseAttention` against Megatron's own layer of DeepSeek-V4."""

from functools import partial
from unittest import mock

from torch import nn

import foveal
from csa_cases import HEAVY, SPARSE, WINDOW, make_layer
from harness import FP32
from layer_cases import assert_near, full_step, gradients, normal
from megatron_cases import AttnBackend, AttnMaskType, Projection, make_config, megatron_on

YARN = {
    "rope_type": "yarn",
    "rope_theta": 4e4,
    "factor": 4,
    "original_max_position_embeddings": 64,
    "attention_factor": 1.0,
}


class Norm(nn.RMSNorm):
    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)


def their_config(config):
    return make_config(
        "cpu",
        experimental_attention_variant="dsv4_hybrid",
        attention_backend=AttnBackend.unfused,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_attention_heads,
        v_head_dim=config.head_dim,
        qk_head_dim=config.head_dim - config.qk_rope_head_dim,
        kv_lora_rank=config.head_dim - config.qk_rope_head_dim,
        output_projection_groups=config.o_groups,
        output_projection_lora_rank=config.o_lora_rank,
        layernorm_epsilon=config.rms_norm_eps,
        attention_latent_norm_epsilon=config.rms_norm_eps,
        csa_window_size=config.sliding_window,
        csa_compress_rotary_base=YARN["rope_theta"],
        rotary_scaling_factor=YARN["factor"],
        original_max_position_embeddings=YARN["original_max_position_embeddings"],
        dsa_indexer_topk=config.index_topk,
        dsa_indexer_use_sparse_loss=True,
    )


def matches_dsv4_hybrid(_):
    from megatron.core.models.common.embeddings import RotaryEmbedding
    from megatron.core.transformer.experimental_attention_variant import csa
    from megatron.core.transformer.experimental_attention_variant import deepseek_v4_hybrid_attention as v4

    compressor = partial(csa.Compressor, submodules=csa.CompressorSubmodules(Projection, Projection, Norm))
    indexer = partial(csa.CSAIndexer, submodules=csa.CSAIndexerSubmodules(Projection, Projection, compressor))
    parts = csa.CompressedSparseAttentionSubmodules(compressor, indexer)
    core = partial(csa.CompressedSparseAttention, submodules=parts)
    submodules = v4.DSv4HybridSelfAttentionSubmodules(Norm, Norm, *[Projection] * 3, core, None, Projection)

    def uncached(rotary, length, offset, *_):
        return rotary._get_emb_and_scale(length, offset)

    # What these replace needs a GPU, Transformer Engine or a compiler.
    with (
        megatron_on("cpu") as groups,
        mock.patch.multiple(v4, TELinear=Projection, _q_rms_norm=v4._q_rms_norm_impl),
        mock.patch.object(csa, "rotate_activation", lambda x: x),
        mock.patch.object(RotaryEmbedding, "_get_cached_emb", uncached),
    ):
        for kind in (WINDOW, SPARSE, HEAVY):
            rope = {} if kind == WINDOW else {"rope_parameters": YARN}
            layer = make_layer("cpu", layer_type=kind, **rope)
            options = {"pg_collection": groups, "compress_ratio": layer.config.compress_ratio}
            theirs = v4.DSv4HybridSelfAttention(
                their_config(layer.config), submodules, 1, AttnMaskType.causal, **options
            )
            theirs.load_state_dict(foveal.export_state_dict(layer, "megatron"))
            hidden, dout = normal(2, 2, 51, device="cpu")
            actual = full_step(layer, hidden, dout)
            del actual["loss"]  # Megatron only attaches it.
            out = theirs(hidden.requires_grad_().transpose(0, 1), None)[0].transpose(0, 1)
            out.backward(dout)
            layer.load_state_dict(gradients(theirs))  # which gives them our names
            assert_near(actual, layer.state_dict() | {"out": out.detach(), "dhidden": hidden.grad}, FP32)


CASES = {"dsv4_hybrid": matches_dsv4_hybrid}
