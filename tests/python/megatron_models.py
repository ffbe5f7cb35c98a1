"""Tiny `GPTModel`s, and a training step through Megatron's schedule and its data-parallel wrapper.

Transformer Engine is not installed. Megatron's own linears and PyTorch's norms stand in for its modules.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from unittest import mock

import torch
from torch import distributed, nn
from torch.overrides import TorchFunctionMode

import foveal
from harness import BF16, FP32, int32, usual_dtype
from megatron_cases import (
    AttnBackend,
    DistributedDataParallel,
    DistributedDataParallelConfig,
    MLATransformerConfig,
    ModuleSpec,
    PackedSeqParams,
    ProcessGroupCollection,
    dsa,
    megatron_on,
    megatron_random,
    parallel_state,
)

# isort: split
from megatron.core.activation_policy.recompute import checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensorFactory
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.models.common.embeddings.rope_utils import get_pos_emb_on_this_cp_rank
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig, multi_token_prediction
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.experimental_attention_variant import absorbed_mla, csa, dsa_gqa
from megatron.core.transformer.experimental_attention_variant import deepseek_v4_hybrid_attention as v4
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

VOCABULARY, MICROBATCHES = 64, 2
TP, CP, PP, EP = (
    {f"{name}_parallel_size": 2} for name in ("tensor_model", "context", "pipeline_model", "expert_model")
)
SPLIT = {"split_kv_up_proj": True}
_COMMON = {
    "num_layers": 2,
    "hidden_size": 64,
    "ffn_hidden_size": 64,
    "num_attention_heads": 4,
    "kv_channels": 64,
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "init_method_std": 0.1,
    "use_cpu_initialization": True,
    "transformer_impl": "local",
    "attention_backend": AttnBackend.unfused,
    "calculate_per_token_loss": True,
}
_LATENT = {
    "qk_layernorm": True,
    "q_lora_rank": 40,
    "kv_lora_rank": 128,
    "qk_head_dim": 32,
    "qk_pos_emb_head_dim": 32,
    "v_head_dim": 64,
    "rotary_scaling_factor": 4,
    "original_max_position_embeddings": 32,
    "mscale_all_dim": 0.7,
}
_INDEXER = {
    "dsa_indexer_n_heads": 24,
    "dsa_indexer_head_dim": 64,
    "dsa_indexer_topk": 12,
    "dsa_indexer_loss_coeff": 0.5,
    "dsa_indexer_use_sparse_loss": True,
    "dsa_indexer_rotate_activation": False,
    "dsa_kernel_backend": "none",
}
KINDS = {
    "gqa": {"num_query_groups": 2},
    "sparse gqa": _INDEXER
    | {
        "num_query_groups": 1,
        "experimental_attention_variant": "dsa",
        "dsa_indexer_mode": "simplified",
        "dsa_indexer_n_heads": 1,
        "dsa_kernel_backend": "reference",
    },
    "mla": _LATENT,
    "dsa": _LATENT
    | _INDEXER
    | {
        "experimental_attention_variant": "dsa",
        "cp_comm_type": "allgather",
        "dsa_indexer_weights_proj_output_dtype": "fp32",
        "dsa_indexer_weights_proj_use_quantization": False,
    },
    "v4": _LATENT
    | _INDEXER
    | {
        "experimental_attention_variant": "dsv4_hybrid",
        "transformer_impl": "transformer_engine",
        "v_head_dim": 128,
        "output_projection_groups": 2,
        "output_projection_lora_rank": 24,
        "attention_latent_norm_epsilon": 1e-3,
        "csa_window_size": 6,
        "csa_compress_ratios": [4, 0, 4],
        "dsa_indexer_topk": 5,
    },
}


class Projection(nn.Linear):
    """Transformer Engine's duplicated linear."""

    def __init__(self, inputs, outputs, *, config, init_method, **_):
        super().__init__(inputs, outputs, bias=False, dtype=config.params_dtype)
        init_method(self.weight)
        self.weight.sequence_parallel = config.sequence_parallel

    def forward(self, x):
        return super().forward(x), None

    def get_extra_state(self):
        return None

    def set_extra_state(self, _):
        pass


class Norm:
    """Megatron's wrapper of PyTorch's norms refuses sequence parallelism."""

    def __new__(cls, config, hidden_size, eps=1e-5):
        kind = nn.RMSNorm if config.normalization == "RMSNorm" else nn.LayerNorm
        norm = kind(hidden_size, eps, dtype=config.params_dtype)
        for weight in norm.parameters():
            weight.sequence_parallel = config.sequence_parallel
        return norm


class UnfusedAttention(DotProductAttention):
    """Megatron's MLA passes it two widths that it does not take."""

    def __init__(self, k_channels=None, v_channels=None, **options):
        super().__init__(**options)


class Backend(LocalSpecProvider):
    def linear(self):
        return Projection

    def layer_norm(self, *_, **__):
        return Norm


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, _, arguments=(), options=None):
        options = options or {}
        options.pop("pin_memory", None)
        if function is torch.Tensor.type and len(arguments) == 1:  # by which the optimizer knows a weight
            return function(*arguments).replace("torch.", "torch.cuda.")
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        return arguments[0] if function is torch.Tensor.cuda else function(*arguments, **options)


@contextmanager
def models_on(device, **sizes):
    """What it replaces needs Transformer Engine, a compiler, Python 3.12 or a GPU."""

    def uncached(rotary, length, offset, packed=False, group=None):
        (table, scale), group = rotary._get_emb_and_scale(length, offset), group or rotary.cp_group
        return (table if packed or group.size() == 1 else get_pos_emb_on_this_cp_rank(table, 0, group)), scale

    def refill(discarded, recomputed):
        storage = discarded.untyped_storage()
        storage.resize_(recomputed.untyped_storage().nbytes()).copy_(recomputed.untyped_storage())

    patches = [
        mock.patch.object(checkpointing, "_get_share_storage", lambda: refill),
        mock.patch.object(absorbed_mla, "TELinear", Projection),
        mock.patch.multiple(v4, TELinear=Projection, _q_rms_norm=v4._q_rms_norm_impl),
        mock.patch.object(csa, "rotate_activation", lambda x: x),
        mock.patch.object(multi_token_prediction, "is_inference_column_parallel_linear", return_value=False),
        mock.patch("megatron.core.process_groups_config.warn_process_group_deprecation"),
        mock.patch("megatron.core.transformer.multi_latent_attention.QuantizedTensor", Norm),
        torch.compiler.set_stance("force_eager"),
    ]
    if device == "cpu":
        patches += [
            OnTheCpu(),
            mock.patch("torch.cuda.synchronize"),
            mock.patch("torch.cuda.is_current_stream_capturing", return_value=False),
            mock.patch.object(RotaryEmbedding, "_get_cached_emb", uncached),
            mock.patch.object(megatron_random.CudaRNGStatesTracker, "fork", lambda *_: nullcontext()),
            mock.patch.object(megatron_random, "_get_all_rng_states", return_value=()),
            mock.patch.object(megatron_random, "_set_all_rng_states"),
        ]
    with megatron_on(device, **sizes), ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        if device == "cuda":
            megatron_random.model_parallel_cuda_manual_seed(0)
        yield


@contextmanager
def combined_schedule_on(device):
    """It has streams and events, which the CPU does not."""
    with ExitStack() as stack:
        if device == "cpu":
            for name in ("cuda.Event", "cuda.Stream", "cuda.stream", "Tensor.record_stream"):
                stack.enter_context(mock.patch(f"torch.{name}")).priority_range.return_value = 0, -1
            stack.enter_context(
                mock.patch(
                    "megatron.core.transformer.moe.token_dispatcher.maybe_move_tensor_to_cpu",
                    lambda x, as_numpy=False, **_: x.numpy() if as_numpy and x is not None else x,
                )
            )
        yield


def make_config(kind, dtype, unchecked=None, **changes):
    """`unchecked` has options that Megatron's own checks tie to Transformer Engine, or to other models."""
    fields = _COMMON | KINDS[kind] | {"params_dtype": dtype, "pipeline_dtype": dtype, "bf16": dtype == BF16}
    config = (TransformerConfig if "gqa" in kind else MLATransformerConfig)(**fields | changes)
    vars(config).update(unchecked or {})
    return config


def their_specs(config, chunk=None):
    """Of the decoder and of MTP."""
    backend, latent = Backend(), config.multi_latent_attention
    layer = gpt_layer_specs.get_gpt_layer_local_spec(
        config.num_moe_experts, qk_layernorm=latent, multi_latent_attention=latent, normalization="RMSNorm"
    )
    parts, attention = layer.submodules, layer.submodules.self_attention
    parts.input_layernorm = parts.pre_mlp_layernorm = Norm
    if config.experimental_attention_variant is None:
        if latent:
            attention.submodules.q_layernorm = attention.submodules.kv_layernorm = Norm
            attention.submodules.core_attention = UnfusedAttention
    elif latent:
        parts.self_attention = variants.get_experimental_attention_variant_module_spec(config, backend)
    else:
        projections = dsa_gqa.SimplifiedDSGQAIndexerSubmodules(Projection, Projection)
        indexer = ModuleSpec(dsa_gqa.SimplifiedDSGQAIndexer, submodules=projections)
        inner = dsa_gqa.DSGQAAttentionSubmodules(indexer, attention.submodules.core_attention)
        attention.module = dsa_gqa.DSGroupedSelfAttention
        attention.submodules.core_attention = ModuleSpec(dsa_gqa.DSGQACoreAttention, submodules=inner)
    block = TransformerBlockSubmodules([layer] * get_num_layers_to_build(config, chunk), Norm)
    return block, config.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec_for_backend(
        config, block, backend, vp_stage=chunk
    )


class Chunks(nn.ModuleList):
    """A rank's parts of the model in an interleaved pipeline."""

    def sharded_state_dict(self):
        return {
            (at, name): x for at, chunk in enumerate(self) for name, x in chunk.sharded_state_dict().items()
        }


def make_model(config, device, convert=None, chunk=None):
    """`convert` has the options of `convert_spec`. Without it, the model is Megatron's own."""
    if chunk is None and (chunks := config.virtual_pipeline_model_parallel_size):
        return Chunks(make_model(config, device, convert, chunk) for chunk in range(chunks))
    specs = their_specs(config, chunk)
    block, mtp = specs if convert is None else foveal.megatron.convert_spec(specs, **convert)
    torch.manual_seed(1)
    model = GPTModel(
        config,
        block,
        VOCABULARY,
        1024,
        pre_process=parallel_state.is_pipeline_first_stage(chunk is None, chunk),
        post_process=parallel_state.is_pipeline_last_stage(chunk is None, chunk),
        position_embedding_type="rope",
        mtp_block_spec=mtp,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        vp_stage=chunk,
    )
    return model.to(device)


def add_loss_of_pools(model, coefficient):
    """Megatron has none. This is the formula, for one document in each row and for one rank."""

    def attach(core, arguments, options, out):
        (query, key), config, indexer = arguments[:2], core.config, core.indexer
        hidden, size = options["x"].detach(), config.dsa_indexer_kpool
        index_q, index_k, weights = indexer.forward_before_topk(hidden, options["qr"].detach())
        tokens, pools = torch.arange(len(key), device=key.device), len(key) // size
        gates = hidden @ indexer.index_kpool_compress_gate.T
        gates, index_k = (x[: pools * size].unflatten(0, (pools, size)) for x in (gates, index_k))
        pooled = ((gates + indexer.index_kpool_compress_ape[:, None]).softmax(1) * index_k).sum(1)
        pooled = pooled + (pooled.bfloat16() - pooled).detach()
        scores = torch.einsum(
            "tbjp,tbj->btp", torch.einsum("tbje,pbe->tbjp", index_q, pooled).relu(), weights
        )

        counts = (tokens[:pools] < (tokens[:, None] + 1) // size).expand_as(scores)
        seen = (tokens <= tokens[:, None]).repeat(len(scores), 1, 1)
        if config.dsa_indexer_use_sparse_loss:
            ranks = scores.masked_fill(~counts, -torch.inf).argsort(2, descending=True).argsort(2)
            dropped = counts & (ranks >= config.dsa_indexer_topk // size)
            seen[..., : pools * size] &= ~dropped.repeat_interleave(size, 2)
            counts = counts & ~dropped
        logits = torch.einsum("tbhd,sbd->bhts", query, key[:, :, 0]).detach() * core.softmax_scale
        mass = logits.masked_fill(~seen[:, None], -torch.inf).softmax(3).sum(1)
        mass = mass[..., : pools * size].unflatten(2, (pools, size)).sum(3) * counts
        target = mass / mass.sum(2, keepdim=True).clamp_min(1e-30)
        losses = (target.xlogy(target) - target * scores.masked_fill(~counts, -1e30).log_softmax(2)).sum(2)
        loss = coefficient * (losses.sum() if config.calculate_per_token_loss else losses.mean())
        dsa.DSAIndexerLossLoggingHelper.save_loss_to_tracker(loss, core.layer_number, config.num_layers)
        return dsa.DSAIndexerLossAutoScaler.apply(out, loss)

    for core in model.modules():
        if isinstance(core, dsa.DSAttention) and core.indexer is not None:
            core.requires_grad_().register_forward_hook(attach, with_kwargs=True)


def shards_of(model, value=lambda weight: weight):
    """With the `value` of each weight as their data, unless that is None."""
    for shard in model.sharded_state_dict().values():
        if not isinstance(shard, ShardedObject) and (data := value(shard.data)) is not None:
            if isinstance(shard, ShardedTensorFactory):
                yield from replace(shard, data=data).build()
            else:
                yield replace(shard, data=data, dtype=data.dtype)


def place_of(shard):
    leading, rest = (
        shard.global_offset[: shard.prepend_axis_num],
        shard.global_offset[shard.prepend_axis_num :],
    )
    return (*leading, *(slice(at, at + size) for at, size in zip(rest, shard.local_shape, strict=True)))


def whole_tensors(model, value=lambda weight: weight):
    """By the keys of a distributed checkpoint, from the shards of all ranks."""
    own = [
        (shard.key, shard.global_shape, place_of(shard), shard.data.detach().to("cpu", FP32, copy=True))
        for shard in shards_of(model, value)
    ]
    everyone, wholes, seen = [None] * distributed.get_world_size(), {}, set()
    distributed.all_gather_object(everyone, own)
    for key, shape, where, part in (shard for shards in everyone for shard in shards):
        whole = wholes.setdefault(key, torch.zeros(shape))
        if (key, str(where)) in seen:
            torch.testing.assert_close(
                part, whole[where], msg=lambda text, key=key: f"replicas of {key}: {text}"
            )
        whole[where] = part
        seen.add((key, str(where)))
    return wholes


@torch.no_grad()
def load(model, weights):
    for shard in shards_of(model):
        assert weights[shard.key].shape == shard.global_shape, shard.key
        shard.data.copy_(weights[shard.key][place_of(shard)])


def micro_batches(device, lengths, rows, packed):
    """This rank's part of the same random documents, packed or each as a micro-batch of its own."""
    generator, edges = (
        torch.Generator().manual_seed(2),
        [sum(lengths[:end]) for end in range(len(lengths) + 1)],
    )
    group = parallel_state.get_context_parallel_group()
    ranks, rank = group.size(), group.rank()
    for _ in range(MICROBATCHES):
        ids = torch.randint(VOCABULARY, (2, rows, edges[-1]), generator=generator)
        documents = [ids[..., start:end] for start, end in pairwise(edges)]
        if ranks > 1:
            documents = [
                torch.cat([x.chunk(2 * ranks, 2)[at] for at in (rank, -1 - rank)], 2) for x in documents
            ]
        offsets = int32(edges, device)
        packing = PackedSeqParams(
            "thd", offsets, offsets, max_seqlen_q=max(lengths), max_seqlen_kv=max(lengths)
        )
        for tokens, labels in [torch.cat(documents, 2)] if packed else documents:
            yield tokens.to(device), labels.to(device), packing if packed else None


def wrap(model, **options):
    """A wrapper for each chunk."""
    chunks = model if isinstance(model, Chunks) else [model]
    config, options = chunks[0].config, DistributedDataParallelConfig(grad_reduce_in_fp32=True, **options)
    wrappers = [DistributedDataParallel(config, options, chunk) for chunk in chunks]
    no_syncs = [wrapper.no_sync for wrapper in wrappers]
    config.no_sync_func = (
        None if not options.overlap_grad_reduce else no_syncs if no_syncs[1:] else no_syncs[0]
    )
    config.finalize_model_grads_func = finalize_model_grads
    return wrappers


def train_step(model, batches, **wrapper_options):
    """The loss, the logged losses of the indexers, and the whole of every reduced gradient."""
    totals = run_schedule(wrap(model, **wrapper_options), batches)
    return totals | whole_tensors(model, lambda weight: getattr(weight, "main_grad", None))


def run_schedule(wrappers, batches):
    config, batches = wrappers[0].config, list(batches)
    for wrapper in wrappers:
        wrapper.zero_grad_buffer()

    def summed(losses):
        return (
            losses.sum(),
            torch.tensor(losses.numel(), dtype=torch.int32, device=losses.device),
            losses.detach().sum(),
        )

    def forward(batches, model, return_schedule_plan=False):
        tokens, labels, packing = next(batches)
        call = model.build_schedule_plan if return_schedule_plan else model
        return call(tokens, torch.zeros_like(tokens), None, labels=labels, packed_seq_params=packing), summed

    log = dsa.DSAIndexerLossLoggingHelper.tracker
    log.clear()
    multi_token_prediction.MTPLossLoggingHelper.tracker.clear()
    tokens = batches[0][0]
    losses = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[iter(batches) for _ in wrappers],
        model=wrappers,
        num_microbatches=len(batches),
        seq_length=tokens.shape[1] * config.context_parallel_size,
        micro_batch_size=len(tokens),
    )
    # Both are summed over the stages, and over the ranks that divide the tokens.
    logged = log.get("values", torch.zeros(0)).cpu() / config.context_parallel_size
    totals = torch.cat([torch.tensor([float(sum(losses))]), nn.functional.pad(logged, (0, 8 - len(logged)))])
    distributed.all_reduce(totals := totals.to(tokens.device))
    totals *= (
        config.context_parallel_size * config.pipeline_model_parallel_size / distributed.get_world_size()
    )
    return {"loss": totals[:1].cpu(), "logged": totals[1:].cpu()}


def shares_of_the_mean(tokens):
    """Sparse GQA's loss is always a mean. This makes those of single documents add up to a packed batch's."""
    mean = dsa_gqa.compute_gqa_dsa_indexer_loss
    return mock.patch.object(
        dsa_gqa,
        "compute_gqa_dsa_indexer_loss",
        lambda scores, *rest: mean(scores, *rest) * scores.shape[1] / tokens,
    )


def compare(
    device, kind, lengths=(48,), *, sizes=None, same_layout=False, convert=None, ours=None, **changes
):
    """Against Megatron's own model in float32, which by default is not divided and is not packed.

    `ours` has further options of the configuration, for foveal's model alone.
    """
    sizes, packed = sizes or {}, len(lengths) > 1
    batches = partial(micro_batches, device, lengths, 1 if packed else 2)
    layout = sizes | {"sequence_parallel": changes.pop("sequence_parallel", False)}
    with models_on(device, **(sizes if same_layout else {})):
        theirs = make_model(make_config(kind, FP32, **changes | (layout if same_layout else {})), device)
        weights = whole_tensors(theirs)
        for weight in weights.values():
            if weight.numel() <= 512:  # Norms, sinks and biases start as constants.
                weight += 0.2 * torch.randn_like(weight)
            weight.copy_(weight.to(usual_dtype(device)))
        load(theirs, weights)
        if coefficient := (convert or {}).get("kpool_loss_coeff"):
            add_loss_of_pools(theirs, coefficient)
        with shares_of_the_mean(sum(lengths)):
            expected = train_step(theirs, batches(packed and same_layout))
    with models_on(device, **sizes):
        # Megatron has V4's context parallelism only in another model than GPTModel, and none for sparse GQA.
        is_refused = kind == "v4" or (kind == "sparse gqa" and "context_parallel_size" in sizes)
        early, late = ({}, layout) if is_refused else (layout, {})
        config = make_config(kind, usual_dtype(device), late | (ours or {}), **changes | early)
        model = make_model(config, device, convert or {})
        assert whole_tensors(model).keys() == weights.keys()
        load(model, weights)
        launched = foveal.kernel_stats().launched
        actual = train_step(model, batches(packed), overlap_grad_reduce=True)
        assert foveal.kernel_stats().launched > launched
    assert_same_step(actual, expected, usual_dtype(device), kind)


def assert_same_step(actual, expected, dtype, kind):
    """In 16 bits the two models select some different keys."""
    assert actual.keys() == expected.keys()
    errors = {
        name: float((actual[name] - exact).norm() / exact.norm().clamp_min(1e-30))
        for name, exact in expected.items()
    }
    limit = 1e-4 if dtype == FP32 else 0.05 if kind in ("gqa", "mla") else 0.3
    assert not (wrong := {name: error for name, error in errors.items() if not error <= limit}), wrong
