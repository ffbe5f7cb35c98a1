"""What the ranks of test_megatron.py run. Only they import Megatron, which takes seconds."""

import copy
import sys
import typing
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import typing_extensions
from torch import distributed, nn

import formulas
import foveal
from distributed_cases import FLUSHES, Model, by_name, check_steps, own_batch, train
from foveal.integrations.megatron import hooks
from harness import BF16, int32, usual_dtype
from layer_cases import WIDTH, assert_near, gradients, make_layer, normal

if sys.version_info < (3, 12):  # It is all that Megatron uses of Python 3.12.
    typing.override = typing_extensions.override

from megatron.core import parallel_state
from megatron.core.dist_checkpointing import validation
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer import MLATransformerConfig, ModuleSpec
from megatron.core.transformer.enums import AttnBackend, AttnMaskType
from megatron.core.transformer.experimental_attention_variant import dsa
from megatron.core.transformer.module import MegatronModule

HEADS, LATENT, ROTATED, VALUE, QUERY_RANK, TOKENS = 8, 128, 32, 24, 40, 56


def sum_each(group, tensors, _):
    """Gloo coalesces only tensors on the host."""
    for tensor in tensors:
        work = group.allreduce([tensor])
        work.wait()
    return work


def gather_each(group, wholes, parts, *_):
    for whole, part in zip(wholes, parts, strict=True):
        on_host = torch.empty_like(whole, device="cpu")
        (work := group.allgather(list(on_host.chunk(group.size())), part.detach().cpu())).wait()
        whole.data.copy_(on_host)
    return work


def scatter_each_sum(group, parts, wholes, *_):
    for part, whole in zip(parts, wholes, strict=True):
        (work := group.allreduce([total := whole.to("cpu", copy=True)])).wait()
        part.copy_(total.chunk(group.size())[group.rank()])
    return work


def send_from_the_host(operations):
    """Gloo sends no GPU's tensors from one rank to another."""
    on_host = [each.tensor.detach().to("cpu", copy=True) for each in operations]
    for work in [each.op(x, each.peer, each.group) for each, x in zip(operations, on_host, strict=True)]:
        work.wait()
    for each, x in zip(operations, on_host, strict=True):
        if each.op is distributed.irecv:
            each.tensor.data.copy_(x)
    return []


@contextmanager
def megatron_on(device, **sizes):
    """Megatron asks for the current GPU wherever it allocates. Without one, it is told "cpu"."""
    with ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(mock.patch("torch.cuda.current_device", lambda: "cpu"))
            stack.enter_context(mock.patch("torch.cuda.current_stream"))
        elif distributed.get_backend() == "gloo":
            coalesced = {
                "allreduce_coalesced": sum_each,
                "allgather_into_tensor_coalesced": gather_each,
                "reduce_scatter_tensor_coalesced": scatter_each_sum,
            }
            stack.enter_context(mock.patch.multiple(distributed.ProcessGroup, **coalesced))
            stack.enter_context(mock.patch("torch.distributed.batch_isend_irecv", send_from_the_host))
        parallel_state.initialize_model_parallel(**sizes)
        stack.callback(parallel_state.destroy_model_parallel)
        yield ProcessGroupCollection.use_mpu_process_groups()


def make_config(device, **changes):
    config = MLATransformerConfig(
        num_layers=2,
        hidden_size=WIDTH,
        num_attention_heads=HEADS,
        q_lora_rank=QUERY_RANK,
        kv_lora_rank=LATENT,
        qk_pos_emb_head_dim=ROTATED,
        v_head_dim=VALUE,
        rope_type="rope",
        add_bias_linear=False,
        use_cpu_initialization=True,
        params_dtype=usual_dtype(device),
        experimental_attention_variant="dsa",
        dsa_indexer_n_heads=24,
        dsa_indexer_head_dim=64,
        dsa_indexer_topk=16,
        dsa_indexer_loss_coeff=0.5,
        dsa_indexer_rotate_activation=False,
    )
    vars(config).update(changes)  # Megatron's own checks of some of them want Transformer Engine.
    return config


class Projection(nn.Linear):
    """Stands in for Transformer Engine's."""

    def __init__(self, inputs, outputs, **_):
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x):
        return super().forward(x), None


class Norm(nn.LayerNorm):
    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)


def make_attention(device, config, groups):
    """Two layers, so that the second can share the selection of the first."""
    torch.manual_seed(1)
    indexer = dsa.DSAIndexerSubmodules(Projection, Projection, ModuleSpec(Norm), Projection)
    submodules = dsa.DSAttentionSubmodules(ModuleSpec(dsa.DSAIndexer, submodules=indexer))
    options = {"softmax_scale": 0.1, "cp_comm_type": "allgather", "pg_collection": groups}
    layers = nn.ModuleList(
        dsa.DSAttention(config, submodules, number, AttnMaskType.causal, "self", **options)
        for number in (1, 2)
    )
    for layer in layers:
        if layer.indexer is not None:
            layer.indexer.use_rope = device == "cuda"  # Megatron's RoPE runs only there.
    return layers.to(device, usual_dtype(device))


def attention_step(device, layers, batch=1, packed=None, **call):
    """The outputs, the losses that Megatron logs, and every gradient."""
    groups, like = layers[0].pg_collection, {"device": device, "dtype": usual_dtype(device)}
    rows, heads = (TOKENS,) if packed else (TOKENS, batch), HEADS // groups.tp.size()
    torch.manual_seed(2 + groups.cp.rank())
    x, qr, key = (
        torch.randn(*rows, *shape, **like) for shape in ([WIDTH], [QUERY_RANK], [1, LATENT + ROTATED])
    )
    torch.manual_seed(10 + distributed.get_rank())
    query, up = torch.randn(*rows, heads, LATENT + ROTATED, **like), torch.randn(heads, VALUE, LATENT, **like)
    inputs = {
        "query": query.requires_grad_(),
        "key": key.requires_grad_(),
        "up_v_weight": up.requires_grad_(),
    }
    call = {"value": None, "attention_mask": None, "attn_mask_type": AttnMaskType.causal} | inputs | call
    if packed:
        x, qr, total = x[:, None], qr[:, None], TOKENS * groups.cp.size()
        offsets = int32([0, 24, 24, 28, total], device)
        call["packed_seq_params"] = PackedSeqParams(
            "thd", offsets, offsets, max_seqlen_q=total, max_seqlen_kv=total
        )
    if layers[0].config.sequence_parallel:
        x, qr = (whole.chunk(groups.tp.size())[groups.tp.rank()] for whole in (x, qr))
    if packed == "padded":
        call["packed_seq_params"].real_token_mask_q = torch.arange(TOKENS, device=device) % 24 < 20

    dsa.DSAIndexerLossLoggingHelper.tracker.clear()
    dsa.DSAIndexerLossAutoScaler.set_loss_scale(torch.tensor(0.25))
    out = torch.stack([layer(x=x, qr=qr, **call) for layer in layers])
    out.backward(torch.randn_like(out))
    results = {"out": out.detach()} | {name: tensor.grad for name, tensor in inputs.items()}
    if "values" in dsa.DSAIndexerLossLoggingHelper.tracker:
        results["loss"] = dsa.DSAIndexerLossLoggingHelper.tracker["values"]
    return results | {f"indexer {name}": grad for name, grad in gradients(layers).items()}


@contextmanager
def without_unfused_code():
    with ExitStack() as stack:
        for name in ("_unfused_absorbed_dsa_fn", "unfused_dsa_fn", "_compute_index_scores"):
            stack.enter_context(mock.patch.object(dsa, name, side_effect=AssertionError(name)))
        yield


def matches_unfused(device, batch=1, packed=None, sizes=None, **changes):
    changes |= sizes or {}
    with megatron_on(device, **(sizes or {})) as groups:
        theirs, ours = (make_attention(device, make_config(device, **changes), groups) for _ in range(2))
        foveal.megatron.enable(ours)
        expected = attention_step(device, theirs, batch, packed)
        with without_unfused_code():
            actual = attention_step(device, ours, batch, packed)
    assert ("loss" in expected) == (len(expected) > 5) == (changes.get("dsa_indexer_loss_coeff") != 0)
    if (
        "dsa_indexer_scoring_relu" in changes
    ):  # A bias then shifts all scores alike, and its gradient is noise.
        actual, expected = ({n: t for n, t in each.items() if "bias" not in n} for each in (actual, expected))
    # On the CPU too, Megatron rounds the weights of the indexer's heads, and so their gradient, to bfloat16.
    rounded = [name for name in expected if "weights_proj" in name]
    assert_near({n: actual.pop(n) for n in rounded}, {n: expected.pop(n) for n in rounded}, BF16)
    assert_near(actual, expected, usual_dtype(device))


def at_the_served_precision(device, recipe, packed=None, sizes=None, **changes):
    """Megatron's own code is given operands that a formula has rounded. Its RoPE and its Hadamard kernel need
    a GPU, so stand-ins reorder the channels and rotate them as those do."""
    changes |= sizes or {}

    def evens_first(x, *_, **__):
        return torch.cat([x[..., :ROTATED:2], x[..., 1:ROTATED:2], x[..., ROTATED:]], -1)

    def rounded(own, *arguments):
        q, k, weights = own(*arguments)
        return formulas.served(q, recipe), formulas.served(k, recipe), weights

    with megatron_on(device, **(sizes or {})) as groups:
        plain = changes | {"dsa_indexer_rotate_activation": False}
        theirs = make_attention(device, make_config(device, **plain), groups)
        foveal.megatron.enable(config := make_config(device, **changes), index_quantize=recipe)
        ours = make_attention(device, copy.copy(config), groups)
        for their, our in zip(theirs, ours, strict=True):
            if their.indexer is not None:
                their.indexer.use_rope = our.indexer.use_rope = False
                their.indexer.forward_before_topk = partial(rounded, their.indexer.forward_before_topk)
                if config.dsa_indexer_rope_interleaved:
                    our.indexer._apply_rope = evens_first
        expected = attention_step(device, theirs, packed=packed)
        with without_unfused_code(), mock.patch.object(dsa, "rotate_activation", formulas.hadamard):
            actual = attention_step(device, ours, packed=packed)
        foveal.megatron.enable(ours)
        with mock.patch.object(dsa, "rotate_activation", formulas.hadamard):
            assert not torch.equal(attention_step(device, ours, packed=packed)["out"], actual["out"])
    assert_near({"out": actual.pop("out")}, {"out": expected.pop("out")}, usual_dtype(device))
    assert_near(actual, expected, BF16)


class Stage(nn.Module):
    """Its layers are recomputed by Megatron's checkpoint."""

    def __init__(self, layers):
        super().__init__()
        self.layers, self.recomputes = layers, False

    def forward(self, x, qr, query, key, up, packing):
        def run(x, qr, query, key, up):
            options = {"attn_mask_type": AttnMaskType.causal, "packed_seq_params": packing, "up_v_weight": up}
            return sum(layer(query, key, None, None, x, qr, **options) for layer in self.layers)

        inputs = x, qr, query, key, up
        return megatron_random.checkpoint(run, False, *inputs) if self.recomputes else run(*inputs)


def micro_batch(device, packed):
    like = {"device": device, "dtype": usual_dtype(device), "requires_grad": True}
    rows, offsets = (TOKENS, 1 if packed else 2), int32([0, 30, TOKENS], device)
    shapes = [WIDTH], [QUERY_RANK], [HEADS, LATENT + ROTATED], [1, LATENT + ROTATED]
    packing = PackedSeqParams("thd", offsets, offsets, max_seqlen_q=30, max_seqlen_kv=30) if packed else None
    return (
        *(torch.randn(*rows, *shape, **like) for shape in shapes),
        torch.randn(HEADS, VALUE, LATENT, **like),
        packing,
    )


def selections_are_replayed(device, packed=False, **changes):
    """Three forwards come before their backwards, as in a pipeline."""
    record, replay = foveal.megatron.record_selections, foveal.megatron.replay_selections

    def finish(out, batch):
        stage.zero_grad()
        batch[2].grad = None
        out.square().sum().backward()
        return {"out": out.detach(), "dquery": batch[2].grad} | gradients(stage)

    with megatron_on(device) as groups, ExitStack() as stack:
        if device == "cpu":
            for name in ("_get_all_rng_states", "_set_all_rng_states"):
                stack.enter_context(mock.patch.object(megatron_random, name, return_value=()))
        stage = Stage(make_attention(device, make_config(device, **changes), groups))
        with pytest.raises(ValueError, match="enable first"), record(stage):
            pass
        foveal.megatron.enable(stage)
        batches = [micro_batch(device, packed) for _ in range(2)]
        expected = [finish(stage(*batch), batch) for batch in batches]
        stage.recomputes = True
        with record(stage) as selections:
            first = stage(*batches[0])
        with record(stage):
            second = stage(*batches[1])
        assert all(rows[0, 30 if packed else 0].tolist() == [0] + [-1] * 15 for rows in selections.values())
        with mock.patch.object(hooks, "indexer_topk", side_effect=AssertionError("it selected again")):
            with replay(stage, selections):  # Its indexers see other tokens than the recorded ones.
                third = stage(*batches[1][:2], *batches[0][2:])
            for out, batch, wanted in zip((first, second), batches, expected, strict=True):
                assert_near(finish(out, batch), wanted, usual_dtype(device))
            replayed = finish(third, batches[0])
        for name in ("out", "dquery"):
            assert_near({name: replayed[name]}, {name: expected[0][name]}, usual_dtype(device))
        assert_near(finish(stage(*batches[1]), batches[1]), expected[1], usual_dtype(device))

        with record(stage):  # Two forwards share a backward.
            finish(torch.stack([stage(*batch) for batch in batches]), batches[0])
        assert_near({"dquery": batches[0][2].grad}, {"dquery": expected[0]["dquery"]}, usual_dtype(device))

        unrecorded = stage(*batches[0])
        with record(stage):
            both = unrecorded + stage(*batches[1])
            with pytest.raises(ValueError, match="outside a call"):
                stage.forward(*batches[0])
        with pytest.raises(RuntimeError, match="recomputed twice"):
            both.sum().backward()
        assert_near(finish(stage(*batches[1]), batches[1]), expected[1], usual_dtype(device))


def a_configuration_is_enabled_or_refused(device):
    for changes, reason in (
        ({"attention_backend": AttnBackend.unfused}, "turns the kernel hooks off"),
        ({"experimental_attention_variant": "dsv4_hybrid"}, "only experimental_attention_variant"),
        ({"dsa_indexer_kpool": 4}, "pools of keys"),
        ({"dsa_indexer_topk_freq": 2}, "dense loss has no hook"),
    ):
        config = make_config(device, **changes)
        with pytest.raises(ValueError, match=reason):
            foveal.megatron.enable(config)
        assert config.dsa_kernel_backend == "none"
    for changes, reason in (
        ({"dsa_indexer_rotate_activation": True, "dsa_indexer_rope_interleaved": True}, "another order"),
        ({"dsa_indexer_head_dim": 96}, "a power of two"),
    ):
        with pytest.raises(ValueError, match=reason):
            foveal.megatron.enable(make_config(device, **changes), index_quantize="fp8")
    with pytest.raises(ValueError, match="without a DSAttention"):
        foveal.megatron.enable(nn.Identity())
    with pytest.raises(TypeError, match="got str"):
        foveal.megatron.enable("foveal")

    config = make_config(device)
    foveal.megatron.enable(config)
    if device == "cuda":  # A copy is checked again, and then any back end needs a GPU.
        config = replace(config)
    with megatron_on(device) as groups, without_unfused_code():
        layers = make_attention(device, config, groups)
        assert attention_step(device, layers)["loss"].all()
        mask = torch.zeros(1, 1, TOKENS, TOKENS, dtype=torch.bool, device=device)
        with pytest.raises(ValueError, match="explicit attention mask"):
            attention_step(device, layers, attention_mask=mask, attn_mask_type=None)
        with pytest.raises(ValueError, match="absorbed form"):
            attention_step(device, layers, up_v_weight=None)


def wrap(device, model, **options):
    options = DistributedDataParallelConfig(grad_reduce_in_fp32=True, bucket_size=60_000, **options)
    return DistributedDataParallel(make_config(device), options, model)


def main_grads(model):
    assert not gradients(model)
    return {name: weight.main_grad for name, weight in model.named_parameters()}


def data_parallel(device, flushes=(None, None), overlap=True, skip_hooks=False, **options):
    """The two steps may differ in when they flush, though Megatron takes the first for the pattern of all."""
    model, flushes = Model(device, flushes[0] is not None, **options), list(flushes)
    model.layers[0].linear_proj.weight.skip_backward_post_hook = skip_hooks
    with megatron_on(device):
        wrapped = wrap(device, model, overlap_grad_reduce=overlap, delay_wgrad_compute=skip_hooks)

        def run(batches):
            wrapped.zero_grad_buffer()
            train(model, wrapped, wrapped.no_sync, flushes.pop(0), batches)
            wrapped.finish_grad_sync()

        check_steps(device, model, Model(device, False, **options), run, main_grads)


def an_early_reduction_is_refused(device):
    for overlap in (False, True):
        with megatron_on(device):
            wrapped = wrap(device, Model(device, True), overlap_grad_reduce=overlap)
            wrapped(*own_batch(device)).backward()
            with pytest.raises(RuntimeError, match="cannot reduce while weight gradients are waiting"):
                wrapped.finish_grad_sync()
            foveal.discard_weight_grads(wrapped)


def a_skipped_batch_is_reported(device):
    """The layer runs outside the wrapper's forward, and knows the wrapper only through `attach`."""
    with megatron_on(device):
        wrapped = foveal.attach(wrap(device, Model(device, True)))
        wrapped.module(*own_batch(device)).backward()
        wrapped.zero_grad_buffer()
        with pytest.warns(UserWarning, match="discard_weight_grads"):
            foveal.flush_weight_grads(wrapped)


def weights_that_are_only_read_are_gathered(device):
    """Each rank has stepped its own share of the weights, and the others' shares are out of date."""
    if device == "cuda":  # Gloo's coalesced all-gather crashes there.
        return
    model, batch = Model(device, False), normal(2, 20, device=device)
    expected = model(*batch)
    with megatron_on(device):
        options = DistributedDataParallelConfig(
            use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True, bucket_size=1
        )
        wrapped = DistributedDataParallel(make_config(device), options, model)
        for bucket in wrapped.buffers[0].buckets:
            bucket.param_data.view(2, -1)[1 - distributed.get_rank()] = torch.nan
        assert torch.equal(wrapped(*batch), expected)


def shards_are_described_to_the_checkpoint(device):
    """Megatron's own validation checks that the ranks' pieces cover each weight exactly once."""
    whole = make_layer(device)
    with megatron_on(device, **TENSOR) as groups:
        model = MegatronModule(make_config(device))
        model.attention = foveal.AbsorbedMLA(whole.config, tp_group=groups.tp, device=device)
        model.attention.load_state_dict(whole.state_dict())
        model.undivided = whole
        options = {"sharded_offsets": ((0, 0, 1),), "metadata": {"dp_cp_group": groups.dp_cp}}
        described = model.sharded_state_dict(**options)
        validation.validate_sharding_integrity(validation.determine_global_metadata(described)[1])
        for name, weight in whole.named_parameters():
            piece = described[f"attention.{name}"]
            assert piece.data is model.attention.get_parameter(name)
            assert piece.global_shape == described[f"undivided.{name}"].global_shape == (1, *weight.shape)
            bounds = zip(piece.global_offset[1:], piece.local_shape, strict=True)
            place = tuple(slice(start, start + size) for start, size in bounds)
            assert torch.equal(piece.data, weight[place].to(piece.data))

        model.attention = nn.ModuleList([model.attention])
        with pytest.raises(ValueError, match="Megatron would save it as a replica"):
            model.sharded_state_dict(**options)


SPARSE = {"dsa_indexer_use_sparse_loss": True}
SHARING = {"dsa_indexer_topk_freq": 2}
TENSOR, CONTEXT = {"tensor_model_parallel_size": 2}, {"context_parallel_size": 2}
ATTENTION = {
    "dense loss": {},
    "dense loss, a batch": {"batch": 3, "calculate_per_token_loss": True},
    "dense loss, packed": {"packed": "padded"},
    "sparse loss": SPARSE | {"dsa_indexer_scoring_relu": False},
    "sparse loss, a batch": SPARSE | {"batch": 3},
    "sparse loss, packed": SPARSE | {"packed": "padded", "calculate_per_token_loss": True},
    "no loss, all keys": {"dsa_indexer_loss_coeff": 0, "dsa_indexer_topk": 64, "batch": 2},
    "sharing": SHARING | SPARSE | {"batch": 2},
    "sharing, no loss, packed": SHARING | {"dsa_indexer_loss_coeff": 0, "packed": True},
    "tensor parallel, dense loss": {"sizes": TENSOR, "batch": 2},
    "tensor parallel, sparse loss": SPARSE | {"sizes": TENSOR, "batch": 2},
    "sequence parallel": SPARSE | SHARING | {"sizes": TENSOR, "sequence_parallel": True},
    "context parallel": {"sizes": CONTEXT, "batch": 2},
    "context parallel, packed": SPARSE | {"sizes": CONTEXT, "packed": True},
}
DATA_PARALLEL = {
    "no delay": {},
    "no delay or overlap": {"overlap": False},
    "no overlap": {"overlap": False, "flushes": FLUSHES[1:3]},
    "flushed late, then early": {"flushes": ["at the end", "before the next backward"]},
    "flushed early, then late": {"flushes": ["before the next backward", "one by one"]},
    "a layer used twice": {"flushes": ["at once", "one by one"], "shared": True},
    "hooks on the module": {"flushes": FLUSHES[:2], "skip_hooks": True},
}
CASES = {
    **{name: partial(matches_unfused, **options) for name, options in ATTENTION.items()},
    **{name: partial(data_parallel, **options) for name, options in DATA_PARALLEL.items()},
    "fp8": partial(at_the_served_precision, recipe="fp8", dsa_indexer_rope_interleaved=True),
    "mxfp4": partial(at_the_served_precision, recipe="mxfp4", packed=True, sizes=CONTEXT, **SPARSE),
    "fp8, sharing": partial(
        at_the_served_precision, recipe="fp8", dsa_indexer_rotate_activation=True, **SPARSE, **SHARING
    ),
    "replay": selections_are_replayed,
    "replay, sharing": partial(selections_are_replayed, packed=True, **SPARSE, **SHARING),
    **by_name(
        a_configuration_is_enabled_or_refused,
        an_early_reduction_is_refused,
        shards_are_described_to_the_checkpoint,
        a_skipped_batch_is_reported,
        weights_that_are_only_read_are_gathered,
    ),
}
