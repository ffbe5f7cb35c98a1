"""Whole `GPTModel`s with foveal's module specs, as the two ranks of test_megatron.py run them."""

import os
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributed

import foveal
from foveal.layers.module import Layer
from harness import int32, usual_dtype
from layer_cases import assert_near
from megatron_cases import AttnBackend, AttnMaskType, ModuleSpec, PackedSeqParams, ProcessGroupCollection, dsa
from megatron_checkpoint_cases import (
    checkpoints_move_both_ways,
    flat_state_of_split_weights_stays_home,
    keys_of_transformer_engine,
    other_forms_of_the_weights,
    training_resumes_in_the_other_layer,
    trains_with_megatrons_optimizer,
)
from megatron_models import (
    CP,
    EP,
    PP,
    SPLIT,
    TP,
    VOCABULARY,
    assert_same_step,
    combined_schedule_on,
    compare,
    load,
    make_config,
    make_model,
    micro_batches,
    models_on,
    their_specs,
    train_step,
    whole_tensors,
)

# isort: split
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.multi_latent_attention import FusedMLASelfAttention

PACKED = (24, 8, 40)
SP = {"sizes": TP, "sequence_parallel": True}
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
NORM_RECOMPUTED = {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "layernorm"]}
INTERLEAVED = PP | {"virtual_pipeline_model_parallel_size": 2}
SCALED = {"grad_scale_func": lambda loss: 8 * loss}
DENSE_WARMUP = {"dsa_fwd_use_dense_attn": True, "dsa_indexer_topk": 2}
SHARED = {"dsa_indexer_topk_freq": 2}
DENSE_LOSS = {"dsa_indexer_use_sparse_loss": False}
POOLS = {"dsa_indexer_kpool": 4, "dsa_indexer_loss_coeff": 0.0}
POOL_LOSS = {"convert": {"kpool_loss_coeff": 0.5}} | POOLS
EXPERTS = {"num_moe_experts": 2, "moe_router_topk": 2, "moe_token_dispatcher_type": "alltoall"}
SCORES = {
    "softmax_type": "learnable",
    "window_size": (9, 0),
    "window_attn_skip_freq": 2,
    "attn_logit_softcapping": 2.0,
}


def delayed_in_the_combined_schedule(device, kind, lengths=PACKED, sizes=EP, **options):
    """Megatron's checks tie the schedule to Transformer Engine. Its own linears never delay."""
    waiting, flush = [], Layer.backward_dw

    def watched(layer):
        waiting.append(layer.weight_grads.waiting)
        flush(layer)

    schedule = {"overlap_moe_expert_parallel_comm": True, "delay_wgrad_compute": True}
    with combined_schedule_on(device), mock.patch.object(Layer, "backward_dw", watched):
        compare(device, kind, lengths, ours=schedule, sizes=sizes, **EXPERTS, **options)
    assert len(waiting) >= 4 and set(waiting) == {1}


def replayed_pools_have_their_loss(device):
    """Whatever their order and repeats. A part of a pool is attended to, but is not in the loss."""
    with models_on(device):
        config = make_config("dsa", usual_dtype(device), **POOLS, num_layers=1)
        model = make_model(config, device, POOL_LOSS["convert"])
        tokens, labels, _ = next(micro_batches(device, (30,), 2, False))

        def logged(context):
            dsa.DSAIndexerLossLoggingHelper.tracker.clear()
            with context as selections:
                model(tokens, None, None, labels=labels).sum().backward()
            return dsa.DSAIndexerLossLoggingHelper.tracker["values"], selections

        def replayed(keys):
            return logged(foveal.megatron.replay_selections(model, {name: keys}))[0]

        expected, selections = logged(foveal.megatron.record_selections(model))
        ((name, keys),) = selections.items()
        assert expected > 0.01, expected
        assert_near(
            {"loss": replayed(torch.cat([keys.flip(2), keys[..., 1::3]], 2))},
            {"loss": expected},
            config.params_dtype,
        )
        for parts in keys[..., :3], keys.where(keys % 4 != 1, -1), keys[..., 1:10]:  # At most one is whole.
            assert replayed(parts).abs() < 1e-4


def pools_are_rounded_after_the_pooling(device):
    """And the gradients pass through the rounding."""
    with models_on(device):
        config = make_config("dsa", usual_dtype(device), **POOLS, dsa_indexer_kpool_use_quantization=True)
        layer = foveal.megatron.attention_spec(config, kpool_loss_coeff=1.0)(config=config, layer_number=1)
        hidden, operands = torch.randn(200, 1, 64, device=device, dtype=config.params_dtype), []
        layer.to(device).indexer.register_forward_hook(lambda _, __, result: operands.extend(result[:3]))
        with foveal.megatron.record_selections(layer) as selections:
            layer(hidden)[0].sum().backward()
        blocks = foveal.Blocks(4, pooled=True, tail=True)
        rounded, exact = (foveal.indexer_topk(*operands, 3, blocks=blocks, quantize=x) for x in ("fp8", None))
        assert torch.equal(selections[""][0, :, ::4] // 4, rounded) and not torch.equal(rounded, exact)
        assert all(weight.grad.any() for weight in layer.indexer.parameters())


def dense_loss_of_pools_in_chunks(device):
    """The second row begins within a pool's row."""
    with mock.patch("foveal.layers.tensor_parallel._TARGET_ELEMENTS", 200):
        compare(device, "dsa", (50,), **SP, **POOL_LOSS, **DENSE_LOSS, **MEAN)


def padding_counts_for_nothing(device):
    """The first of two packed sequences has 5 tokens of padding."""
    dtype, real, padded = usual_dtype(device), int32([0, 19, 49], device), int32([0, 24, 54], device)
    is_real = (torch.arange(54, device=device) - 19) // 5 != 0
    with models_on(device):
        for kind in ("gqa", "sparse gqa", "dsa", "v4"):
            config = make_config(kind, dtype, calculate_per_token_loss=False)
            layer, results = make_model(config, device, {}).decoder.layers[0].self_attention, []
            hidden, dout = torch.randn(2, 54, 1, 64, device=device, dtype=dtype)
            with_gap = PackedSeqParams("thd", real, real, padded, padded, 30, 30)
            with_gap.real_token_mask_q = is_real
            for packing, rows in (with_gap, slice(None)), (PackedSeqParams("thd", real, real), is_real):
                layer.zero_grad()
                out = layer(hidden[rows], None, packed_seq_params=packing)[0][is_real[rows]]
                out.backward(dout[is_real])
                results.append({"out": out.detach()} | {n: w.grad for n, w in layer.named_parameters()})
            assert_near(*results, dtype)


def masks_logits_and_dropout(device):
    dtype, causal = usual_dtype(device), torch.ones(2, 1, 20, 20, dtype=torch.bool, device=device).triu(1)
    documents = causal.clone()
    documents[0, :, 8:, :8] = True
    q, k, v = (torch.randn(20, 2, heads, 64, device=device, dtype=dtype) for heads in (4, 2, 2))
    with models_on(device):
        config = make_config(
            "gqa", dtype, {"qk_clip": True}, attention_dropout=0.5, masked_softmax_fusion=False
        )
        theirs, ours = (
            make_model(config, device, x).decoder.layers[0].self_attention.core_attention.eval()
            for x in (None, {})
        )
        for mask in causal, documents, causal:
            assert_near({"out": ours(q, k, v, mask)}, {"out": theirs(q, k, v, mask)}, dtype)
        scores = torch.einsum("qbhd,kbhd->bhqk", q.float(), k.float().repeat_interleave(2, 2)) / 8
        torch.testing.assert_close(
            ours.current_max_attn_logits, scores.masked_fill(causal, -torch.inf).amax((0, 2, 3))
        )
        causal.copy_(documents)
        assert_near({"out": ours(q, k, v, causal)}, {"out": theirs(q, k, v, documents)}, dtype)
        keys = documents[:, :, -1:]
        expected = ours(q[:, :1], k[8:, :1], v[8:, :1], None, AttnMaskType.no_mask)
        assert_near({"out": ours(q, k, v, keys, AttnMaskType.padding)[:, :1]}, {"out": expected}, dtype)
        firsts = ours.train()(*(x.repeat(1, 50, 1, 1) for x in (q, k, v)), None)[0]  # Each sees one key.
        assert 0.4 < (firsts == 0).float().mean() < 0.6


def refusals(device):
    dtype = usual_dtype(device)
    hidden = torch.randn(20, 1, 64, device=device, dtype=dtype)
    with models_on(device):
        for kind, name, value in (
            ("mla", "attention_dropout", 0.1),
            ("mla", "q_lora_rank", None),
            ("dsa", "fp8", "hybrid"),
            ("dsa", "qk_layernorm", False),
            ("dsa", "layernorm_zero_centered_gamma", True),
            ("v4", "rotary_interleaved", True),
        ):
            config = make_config(kind, dtype, {name: value})
            with pytest.raises(ValueError, match=f"cannot follow {name}={value!r}"):
                foveal.megatron.attention_spec(config)(config=config, layer_number=1)
        for kind, unchecked, message in (
            ("dsa", {"dsa_indexer_kpool": 4}, "set it to 0, and pass kpool_loss_coeff"),
            ("dsa", {}, "kpool_loss_coeff needs dsa_indexer_kpool > 1"),
            ("v4", {}, "the spec has no DSA"),
        ):
            with pytest.raises(ValueError, match=message):
                make_model(make_config(kind, dtype, unchecked), device, POOL_LOSS["convert"])
        with pytest.raises(ValueError, match="without multi_latent_attention"):
            foveal.megatron.attention_spec(make_config("gqa", dtype))
        with pytest.raises(ValueError, match="none of Megatron's attention"):
            foveal.megatron.convert_spec(their_specs(make_config("gqa", dtype))[0].layer_norm)
        with pytest.raises(ValueError, match=r"use foveal\.megatron\.enable"):
            make_model(make_config("dsa", dtype), device, {"keep_projections": True})
        spec = their_specs(config := make_config("mla", dtype))[0].layer_specs[0].submodules.self_attention
        spec.module = FusedMLASelfAttention
        with pytest.raises(ValueError, match="no layer that stands for FusedMLASelfAttention"):
            foveal.megatron.convert_spec(spec)(config=config, layer_number=1)

        first, second = (
            x.self_attention
            for x in make_model(make_config("dsa", dtype, **SHARED), device, {}).decoder.layers
        )
        mask = torch.ones(1, 1, 20, 20, dtype=torch.bool, device=device).triu(1)
        with pytest.raises(RuntimeError, match="shares the selection of layer 1, which has not run"):
            second(hidden, mask)
        with pytest.raises(ValueError, match="attention_mask is not the causal one"):
            first(hidden, mask.mT)
        with pytest.raises(ValueError, match="takes no inference_context"):
            first(hidden, mask, inference_context=object())
    with models_on(device, **CP):
        layer = make_model(make_config("dsa", dtype, **CP), device, {}).decoder.layers[0].self_attention
        offsets = int32([0, 18, 40], device)
        with pytest.raises(ValueError, match="a multiple of 4 tokens long"):
            layer(hidden, None, packed_seq_params=PackedSeqParams("thd", offsets, offsets))


def contiguous_context_parallelism(device):
    """Megatron deals DeepSeek-V4's tokens so, whatever the sequences, in its `HybridModel`."""
    dtype, offsets = usual_dtype(device), int32([0, 13, 40], device)
    hidden = torch.randn(40, 1, 64, device=device, dtype=dtype)
    packing, outs = PackedSeqParams("thd", offsets, offsets), []
    for sizes in {}, CP:
        with models_on(device, **sizes):
            config = make_config("v4", dtype, **sizes, attention_cp_layout="contiguous")
            torch.manual_seed(0)
            layer = foveal.megatron.attention_spec(config)(config=config, layer_number=2, compress_ratio=4)
            own = hidden.chunk(2)[distributed.get_rank()] if sizes else hidden
            outs.append(layer.to(device)(own, None, packed_seq_params=packing)[0])
    assert_near({"out": outs[1]}, {"out": outs[0].chunk(2)[distributed.get_rank()]}, dtype)


def one_ranks_refusal_reaches_all(device):
    """A document begins at token 12, which hides keys from the second rank and none from the first."""
    dtype, rank = usual_dtype(device), distributed.get_rank()
    mask = torch.ones(1, 1, 16, 16, dtype=torch.bool, device=device).triu(1)
    mask[..., 12:, :12] = True
    mask, hidden = mask.chunk(2, 2)[rank], torch.randn(8, 1, 64, device=device, dtype=dtype)
    q = torch.randn(8, 1, 4, 64, device=device, dtype=dtype)
    with models_on(device, **CP):
        models = [make_model(make_config(kind, dtype, **CP), device, {}) for kind in ("mla", "gqa")]
        for each in models:
            each.config.attention_cp_layout = "contiguous"
        latent, grouped = (each.decoder.layers[0].self_attention for each in models)
        for call in partial(latent, hidden), partial(grouped.core_attention, q, q, q):
            with pytest.raises(ValueError, match=("rank 1 .* refused", "is not the causal one")[rank]):
                call(mask)
        crossed = PackedSeqParams("thd", int32([0, 4, 16], device), int32([0, 12, 16], device))
        with pytest.raises(ValueError, match="the same packed sequences"):
            grouped.core_attention(*[q[:, 0]] * 3, None, AttnMaskType.padding, packed_seq_params=crossed)


def a_graph_keeps_no_mask(device):
    """Megatron warms up on the very tensor that it then captures, and refills before each replay."""
    q = torch.randn(8, 1, 4, 64, device=device, dtype=usual_dtype(device))
    mask = torch.ones(1, 1, 8, 8, dtype=torch.bool, device=device).triu(1)
    with models_on(device):
        core = (
            make_model(make_config("gqa", q.dtype), device, {})
            .decoder.layers[0]
            .self_attention.core_attention
        )
        core(q, q, q, mask)
        with (
            mock.patch("foveal.integrations.megatron.calls.is_capturing", return_value=True),
            pytest.raises(RuntimeError, match="a CUDA graph would repeat"),
        ):
            core(q, q, q, mask)


def mtp_leaves_the_decoders_selection(device):
    """Under the back end. Both first layers have the number 1, and packed sequences carry the selections."""
    dtype, steps, options = usual_dtype(device), [], SHARED | {"attention_backend": AttnBackend.auto}
    # Megatron keeps the `attention_backend` of a process in the environment.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NVTE_")}
    with models_on(device), mock.patch.dict(os.environ, environment, clear=True):
        for recomputed in {}, RECOMPUTED:
            foveal.megatron.enable(
                config := make_config("dsa", dtype, options | recomputed, mtp_num_layers=1)
            )
            steps.append(train_step(make_model(config, device), micro_batches(device, PACKED, 1, True)))
    assert_same_step(*steps, dtype, "mla")


def hybrid_mtp_is_recomputed(device, pattern, specs=False, **options):
    """The gradients are those without recomputation. In "-D", MTP's layer reads the decoder's selection."""
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.transformer.multi_token_prediction import (
        MTPLossLoggingHelper,
        MultiTokenPredictionBlock,
    )

    dtype, steps = usual_dtype(device), []
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NVTE_")}
    options |= {"mtp_num_layers": pattern.count("/")}
    log = mock.patch.dict(MTPLossLoggingHelper.tracker, clear=True)  # The first model fixes its depths.
    with models_on(device), log, mock.patch.dict(os.environ, environment, clear=True):
        for recomputed in {}, RECOMPUTED:
            unchecked = SHARED | recomputed | {"attention_backend": AttnBackend.auto}
            config = make_config("dsa", dtype, unchecked, **options)
            block, mtp = their_specs(config)
            layer = block.layer_specs[0]
            mlp = replace(layer, submodules=replace(layer.submodules, self_attention=IdentityOp))
            mlp.submodules.self_attn_bda = IdentityFuncOp
            mtp = ModuleSpec(
                MultiTokenPredictionBlock, submodules=replace(mtp, layer_specs=mtp.layer_specs[:1])
            )
            parts = HybridStackSubmodules(dsa_layer=layer, mlp_layer=mlp, mtp_block_spec=mtp)
            stack = ModuleSpec(HybridStack, {"post_layer_norm": False}, parts)
            if specs:
                stack = foveal.megatron.convert_spec(stack)
            else:
                foveal.megatron.enable(config)
            torch.manual_seed(1)
            groups = ProcessGroupCollection.use_mpu_process_groups()
            hybrid = HybridModel(config, stack, VOCABULARY, 1024, pattern, pg_collection=groups).to(device)
            tokens, labels, packing = next(micro_batches(device, PACKED, 1, True))
            hybrid(
                tokens, torch.zeros_like(tokens), None, labels=labels, packed_seq_params=packing
            ).sum().backward()
            steps.append({name: x.grad for name, x in hybrid.named_parameters() if x.grad is not None})
    assert steps[0].keys() == steps[1].keys()
    assert_near(*steps, dtype)


def a_dense_spec_stays_dense(device):
    """Under a DSA configuration, in Megatron as with foveal."""
    dtype = usual_dtype(device)
    with models_on(device):
        with mock.patch("megatron_models.their_specs", return_value=their_specs(make_config("mla", dtype))):
            theirs, ours = (make_model(make_config("dsa", dtype), device, each) for each in (None, {}))
        assert not any("indexer" in name for name in (*theirs.state_dict(), *ours.state_dict()))
        load(ours, whole_tensors(theirs))
        steps = [train_step(each, micro_batches(device, (48,), 1, False)) for each in (ours, theirs)]
    assert_same_step(*steps, dtype, "mla")


def selections_are_replayed(device):
    """Through a recomputation, after the indexers have changed their minds."""
    with models_on(device):
        for kind in ("dsa", "v4"):
            model = make_model(make_config(kind, usual_dtype(device), **RECOMPUTED), device, {})
            tokens, labels, _ = next(micro_batches(device, (48,), 2, False))
            call = partial(model, tokens, None, None, labels=labels)
            with foveal.megatron.record_selections(model) as selections:
                expected = call()
            assert selections["decoder.layers.0.self_attention"].shape[:2] == (2, 48)
            weight = model.decoder.layers[0].self_attention.linear_q_up_proj.weight
            expected.sum().backward()
            grad, weight.grad = weight.grad, None
            model.decoder.layers[0].self_attention.indexer.linear_weights_proj.weight.data.neg_()
            assert not torch.equal(call(), expected)
            with foveal.megatron.replay_selections(model, selections):
                actual = call()
            actual.sum().backward()
            assert_near(
                {"out": actual, "grad": weight.grad}, {"out": expected, "grad": grad}, usual_dtype(device)
            )


def a_hybrid_stack_is_converted(_):
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec

    before, after = hybrid_stack_spec.submodules, foveal.megatron.convert_spec(hybrid_stack_spec).submodules
    assert after.mamba_layer is before.mamba_layer
    for layer, kind in (after.dsa_layer, "LatentSelfAttention"), (after.csa_layer, "CompressedSelfAttention"):
        assert layer.submodules.self_attention.module.__name__ == kind
    assert before.dsa_layer.submodules.self_attention.module.__name__ == "AbsorbedMLASelfAttention"


def model(kind, lengths=(48,), **options):
    return partial(compare, kind=kind, lengths=lengths, **options)


MEAN = {"calculate_per_token_loss": False}
CASES = {
    "gqa_packed_cp": model("gqa", PACKED, sizes=CP, **SCORES),
    "sparse_gqa": model("sparse gqa", **MEAN),
    "sparse_gqa_packed_cp": model("sparse gqa", PACKED, sizes=CP),
    "mla_mtp": model("mla", mtp_num_layers=1, softmax_scale=0.3),
    "dsa_shared_recomputed_pp": model("dsa", (24,), sizes=PP, num_layers=4, **SHARED, **RECOMPUTED),
    "dsa_mtp_mean": model("dsa", mtp_num_layers=1, softmax_scale=0.3, **SCALED, **MEAN, **DENSE_LOSS),
    "kpool_loss_sp": model("dsa", (50,), **SP, **POOL_LOSS, **SHARED, **SCALED),
    "kpool_dense_loss_packed_cp": model("dsa", PACKED, sizes=CP, **POOL_LOSS, **DENSE_LOSS),
    "delay_dsa": partial(delayed_in_the_combined_schedule, kind="dsa"),
    "delay_interleaved": partial(
        delayed_in_the_combined_schedule, kind="dsa", sizes=INTERLEAVED, num_layers=4
    ),
    "checkpoints_split": partial(checkpoints_move_both_ways, kind="dsa", **SPLIT),
    "resumes_dsa": partial(training_resumes_in_the_other_layer, kind="dsa"),
    "keys": keys_of_transformer_engine,
    "dsa_packed_shared_sp": model("dsa", PACKED, **SP, **SHARED, **DENSE_LOSS),
    "v4_packed_cp": model("v4", PACKED, sizes=CP, **DENSE_LOSS, ours=RECOMPUTED),
    "kpool_packed_cp": model("dsa", PACKED, sizes=CP, **POOLS),
    "v4_mtp": model("v4", (140,), mtp_num_layers=1, csa_compress_ratios=[128, 0, 4], **MEAN),
    "v4_dense_pp": model("v4", sizes=PP, csa_dense_mode=True),
    "delay_v4": partial(delayed_in_the_combined_schedule, kind="v4"),
    "refusals": refusals,
    "one_refusal": one_ranks_refusal_reaches_all,
    "graph": a_graph_keeps_no_mask,
}
MORE_CASES = {
    "gqa": model("gqa"),
    "gqa_packed_tp": model("gqa", PACKED, sizes=TP, **SCORES),
    "gqa_cp_recomputed": model(
        "gqa", sizes=CP, softmax_type="off-by-one", ours={"recompute_granularity": "selective"}
    ),
    "sparse_gqa_dense_loss_tp": model("sparse gqa", sizes=TP, **MEAN, **DENSE_LOSS),
    "sparse_gqa_packed_sp": model("sparse gqa", (23, 7, 40), **SP, **DENSE_LOSS),
    "sparse_gqa_sp_mtp": model("sparse gqa", **SP, **MEAN, mtp_num_layers=1),
    "sparse_gqa_mean_cp": model("sparse gqa", sizes=CP, **MEAN, **DENSE_LOSS, ours=NORM_RECOMPUTED),
    "sparse_gqa_warmup_cp": model(
        "sparse gqa", PACKED, sizes=CP, **DENSE_LOSS, dsa_indexer_topk=40, ours=DENSE_WARMUP
    ),
    "mla_packed_tp": model("mla", PACKED, sizes=TP, rope_type="rope"),
    "mla_cp": model("mla", sizes=CP),
    "mla_core": model("mla", PACKED, sizes=CP, convert={"keep_projections": True}),
    "dsa_sp": model("dsa", **SP, dsa_indexer_rope_interleaved=True),
    "dsa_packed_cp": model("dsa", PACKED, sizes=CP, ours=RECOMPUTED),
    "dsa_mean_cp": model("dsa", PACKED, sizes=CP, same_layout=True, **MEAN),
    "dsa_norm_recomputed": model("dsa", PACKED, ours=NORM_RECOMPUTED),
    "v4_norm_recomputed": model("v4", ours=NORM_RECOMPUTED),
    "dsa_mtp_pp": model("dsa", sizes=PP, mtp_num_layers=1),
    "dsa_shared_recomputed_mtp": model(
        "dsa", PACKED, same_layout=True, mtp_num_layers=1, **SHARED, ours=RECOMPUTED
    ),
    "kpool_loss_packed_cp": model("dsa", PACKED, sizes=CP, ours=RECOMPUTED, **POOL_LOSS),
    "kpool_loss_odd": model("dsa", (23, 3, 30), **POOL_LOSS),
    "kpool_dense_loss_odd": model("dsa", (23, 3, 30), **POOL_LOSS, **DENSE_LOSS),
    "kpool_dense_loss_sp_mean": dense_loss_of_pools_in_chunks,
    "kpool_fp8": pools_are_rounded_after_the_pooling,
    "kpool_loss_no_pool": model("dsa", (3,), **POOL_LOSS),
    "kpool_dense_loss_no_pool": model("dsa", (1,), **POOL_LOSS, **DENSE_LOSS),
    "kpool_loss_replayed": replayed_pools_have_their_loss,
    "kpool_loss_delayed": partial(delayed_in_the_combined_schedule, kind="dsa", sizes=CP, **POOL_LOSS),
    "kpool_sp": model("dsa", (50,), **SP, **POOLS, **SHARED),
    "kpool_nope": model("dsa", qk_pos_emb_head_dim=0, dsa_indexer_kpool_always_select_tail=False, **POOLS),
    "v4_mean_cp": model("v4", sizes=CP, **MEAN),
    "v4_contiguous": contiguous_context_parallelism,
    "checkpoints_dsa": partial(checkpoints_move_both_ways, kind="dsa"),
    "checkpoints_mla": partial(checkpoints_move_both_ways, kind="mla"),
    "resumes_v4": partial(training_resumes_in_the_other_layer, kind="v4"),
    "resumes_split": partial(
        training_resumes_in_the_other_layer, kind="dsa", storage="fully_reshardable", **SPLIT
    ),
    "flat_split": flat_state_of_split_weights_stays_home,
    "checkpoints_v4": partial(checkpoints_move_both_ways, kind="v4"),
    "forms": other_forms_of_the_weights,
    "optimizer_dsa_sp": partial(trains_with_megatrons_optimizer, kind="dsa", sizes=TP),
    "optimizer_v4": partial(trains_with_megatrons_optimizer, kind="v4", sizes={}),
    "delay_shared_mtp": partial(
        delayed_in_the_combined_schedule, kind="dsa", lengths=(48,), mtp_num_layers=1, **SHARED
    ),
    "delay_mla_sp": partial(delayed_in_the_combined_schedule, kind="mla", **SP),
    "padding": padding_counts_for_nothing,
    "masks": masks_logits_and_dropout,
    "mtp_back_end": mtp_leaves_the_decoders_selection,
    "hybrid_mtp_borrows": partial(hybrid_mtp_is_recomputed, pattern="DD/-D"),
    "hybrid_mtp_repeated": partial(hybrid_mtp_is_recomputed, pattern="DD/DD/DD", mtp_use_repeated_layer=True),
    "hybrid_mtp_specs": partial(hybrid_mtp_is_recomputed, pattern="DD/DD/DD", specs=True),
    "hybrid_mtp": partial(hybrid_mtp_is_recomputed, pattern="DD/DD/DD"),
    "dense_spec": a_dense_spec_stays_dense,
    "replay": selections_are_replayed,
    "hybrid": a_hybrid_stack_is_converted,
}
ON_FOUR_RANKS = {
    "gqa_sp_cp": model("gqa", PACKED, sizes=TP | CP, sequence_parallel=True, **SCORES),
    "dsa_sp_cp": model("dsa", PACKED, sizes=TP | CP, sequence_parallel=True, **SHARED, **DENSE_LOSS),
    "sparse_gqa_sp_cp": model("sparse gqa", PACKED, sizes=TP | CP, sequence_parallel=True),
    "mla_sp_cp": model("mla", sizes=TP | CP, sequence_parallel=True),
    "kpool_cp_pp": model("dsa", sizes=CP | PP, **POOLS),
}
ON_ONE_RANK = {
    name: (CASES | MORE_CASES)[name]
    for name in ("resumes_dsa", "dsa_mtp_mean", "kpool_loss_odd", "mla_mtp", "optimizer_v4", "v4_mtp")
}
