"""Both layers under a `ContextPlan`, as the ranks of test_context_parallel.py run it."""

import copy
import warnings
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import csa_cases
import foveal
from context_cases import ORDERS, plan_of, watched
from foveal.layers import tensor_parallel
from foveal.ops.sharding import gathered
from foveal.parallel.routes import Shipment
from foveal.parallel.stages import Transfer
from harness import NAN, int32, random
from layer_cases import CONFIG, assert_near, full_step, gradients, make_layer, normal, step
from parallel_cases import WAYS, assert_same_step, divided, groups, stacked

MEAN = replace(CONFIG, indexer_loss_reduction="mean", deterministic=False)


def planned_step(layer, plan, hidden, dout, call=None, **options):
    """The results of all ranks as those of one process."""
    dim = hidden.dim() - 2
    own = {name: plan.shard(x, dim) if torch.is_tensor(x) else x for name, x in options.items()}
    layer.zero_grad()
    results = step(
        layer if call is None else call, plan.shard(hidden, dim), plan.shard(dout, dim), context=plan, **own
    )
    foveal.flush_weight_grads(layer)
    whole, sharded = {}, getattr(layer, "sharded_weights", {})
    for name, value in (results | gradients(layer)).items():
        if name in sharded:
            value = torch.cat(stacked(value, layer.tp.group).unbind(), sharded[name])
        is_by_token = name in ("out", "dhidden", "indices")
        whole[name] = (
            plan.gather(value, dim) if is_by_token else stacked(value, plan.ranks.group).float().sum(0)
        )
    return whole


def compare(whole, layer, plan, hidden, dout, call=None, **options):
    whole.zero_grad()
    expected = full_step(whole, hidden, dout, cu_seqlens=plan.cu_seqlens, **options)
    assert_same_step(planned_step(layer, plan, hidden, dout, call, **options), expected, hidden.dtype)


def packed(device):
    """(hidden, dout, cu_seqlens), with NaN in the padding at the end."""
    hidden, dout = normal(2, 79, device=device)
    hidden[75:] = dout[75:] = NAN
    return hidden, dout, int32([0, 40, 40, 43, 75], device)


def layers_in_every_way(device):
    hidden, dout, offsets = packed(device)
    for number, way in enumerate([*WAYS.values(), WAYS["expanded"] | {"rope_interleave": False}]):
        whole = make_layer(device, config=MEAN, **way)
        layer = copy.deepcopy(whole)
        layer.config.delay_wgrad_compute = number % 2 == 0
        plan = plan_of(79, causal=True, cu_seqlens=offsets, order=ORDERS[number % 4])
        compare(whole, layer, plan, hidden, dout, return_indices=True)
        plan = plan_of(23, causal=True, order=ORDERS[(number + 1) % 4])
        call = partial(checkpoint, layer, use_reentrant=False)
        compare(whole, layer, plan, *normal(2, 2, 23, device=device), call, return_indices=True)


def layers_with_every_argument(device):
    whole, plan = make_layer(device, config=MEAN), plan_of(30, causal=True, order="zigzag")
    hidden, dout = normal(2, 2, 30, device=device)
    positions, indices = (
        torch.randint(99, (2, 30), device=device),
        torch.randint(-1, 30, (2, 30, 7), device=device),
    )
    compare(whole, copy.deepcopy(whole), plan, hidden, dout, position_ids=positions, indices=indices)
    mass = plan.gather(whole.captured_mass(plan.shard(hidden, 1), context=plan), 1)
    torch.testing.assert_close(mass, whole.captured_mass(hidden), atol=1e-2, rtol=0)


def layers_without_tokens(device):
    latent = [
        make_layer(device, config=MEAN, **WAYS[way]) for way in ("sparse", "warmup", "absorbed", "expanded")
    ]
    for whole in (*latent, *(compressed_layer(device, kind) for kind in csa_cases.KINDS)):
        for shape in (0,), (1,), (2, 1), (0, 5):
            hidden, dout = normal(2, *shape, device=device)
            whole.zero_grad()
            expected = full_step(whole, hidden, dout)
            actual = planned_step(whole, plan_of(shape[-1], causal=True), hidden, dout)
            # With one key, some gradients are nothing but rounding, so no relative error holds them.
            tolerance = 1e-4 if device == "cpu" else 0.1
            torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


def compressed_layer(device, kind="sparse", **changes):
    options = {"indexer_loss_reduction": "mean", "deterministic": False} | csa_cases.KINDS[kind] | changes
    return csa_cases.make_layer(device, **options)


def compressed_layers_in_every_order(device):
    """Windows and blocks span several ranks, and documents end within a block."""
    hidden, dout, offsets = packed(device)
    for number, kind in enumerate(csa_cases.KINDS):
        whole = compressed_layer(device, kind)
        layer = copy.deepcopy(whole)
        layer.config.delay_wgrad_compute = number % 2 == 0
        for order in ORDERS:
            plan = plan_of(79, causal=True, cu_seqlens=offsets, order=order)
            compare(whole, layer, plan, hidden, dout, return_indices=whole.indexer is not None)
        whole.config.sliding_window = layer.config.sliding_window = 100
        plan, call = (
            plan_of(23, causal=True, order=ORDERS[number]),
            partial(checkpoint, layer, use_reentrant=False),
        )
        compare(whole, layer, plan, *normal(2, 3, 23, device=device), call)


def compressed_layers_with_every_argument(device):
    whole = compressed_layer(device, kv_quantize=None if device == "cuda" else "fp8")
    plan, (hidden, dout) = plan_of(30, causal=True, order="zigzag"), normal(2, 2, 30, device=device)
    positions = torch.randint(99, (2, 30), device=device)
    indices = torch.randint(-1, 9, (2, 30, 3), device=device)
    compare(whole, copy.deepcopy(whole), plan, hidden, dout, position_ids=positions, indices=indices)
    mass = plan.gather(whole.captured_mass(plan.shard(hidden, 1), context=plan), 1)
    torch.testing.assert_close(mass, whole.captured_mass(hidden), atol=1e-2, rtol=0)

    heavy = compressed_layer(device, "heavy")
    heavy.attn_sink.data[1] = torch.inf
    compare(heavy, copy.deepcopy(heavy), plan, hidden, dout)

    whole.config.sliding_window += distributed.get_rank()
    with pytest.raises(ValueError, match="differs in the window or the block"):
        whole(plan.shard(hidden, 1), context=plan)


def only_halos_and_visible_entries_are_sent(device):
    rank, layer = distributed.get_rank(), compressed_layer(device, "heavy")
    plan = plan_of(45 * distributed.get_world_size(), causal=True, order="contiguous")
    with mock.patch.object(distributed, "all_to_all_single", wraps=distributed.all_to_all_single) as send:
        layer(normal(45, device=device), context=plan)
    received = [sum(call.args[2]) - call.args[2][rank] for call in send.call_args_list]
    assert received == [0, 0, 5 * rank, 5 * (rank > 0)]  # Five blocks fill a share, and a window has six.


def only_visible_latent_rows_are_sent(device):
    ranks, rank = distributed.get_world_size(), distributed.get_rank()
    offsets = int32([0, 15, *range(24, 20 * ranks, 16), 20 * ranks], device)
    plan, hidden = (
        plan_of(20 * ranks, causal=True, order="contiguous", cu_seqlens=offsets),
        normal(20, device=device),
    )
    before = 20 * rank - offsets[offsets <= 20 * rank][-1].item()
    # The latent rows and the indexer's keys, the first alone, and the expanded K and V.
    for way, tensors in ("sparse", 2), ("absorbed", 1), ("expanded", 2):
        with watched() as seen:
            make_layer(device, **WAYS[way])(hidden, context=plan)
        assert sum(seen.received) == tensors * before, way


def keys_travel_while_the_queries_are_projected(device):
    """In the backward, their gradients do. Only the few tokens that a pool lacks are awaited at once."""
    plan, (hidden, dout) = plan_of(40, causal=True), normal(2, 40, device=device)
    for layer, hidden_transfers in (make_layer(device), [1, 1]), (compressed_layer(device), [2, 1]):
        in_flight = []

        def count(*_):
            in_flight.append(seen.events.count("start") - seen.events.count("wait"))  # noqa: B023

        for projection in layer.linear_q_up_proj, layer.indexer.linear_wq_b:
            projection.register_forward_hook(count)
            projection.weight.register_hook(count)
        with watched() as seen:
            step(layer, plan.shard(hidden, 0), plan.shard(dout, 0), context=plan)
        assert in_flight == hidden_transfers + hidden_transfers[::-1]
        assert all(storage() is None for storage, _ in seen.buffers)


def either_half_of_an_exchange_may_be_saved(device):
    whole, (hidden, dout, offsets) = compressed_layer(device), packed(device)
    plan, operators = plan_of(79, causal=True, cu_seqlens=offsets), torch.ops.foveal
    halves = operators.send_rows.default, operators.receive_rows.default
    for saved in halves[:1], halves[1:], halves, foveal.attention_operators():
        layer, policy = copy.deepcopy(whole), partial(create_selective_checkpoint_contexts, list(saved))
        compare(
            whole,
            layer,
            plan,
            hidden,
            dout,
            partial(checkpoint, layer, use_reentrant=False, context_fn=policy),
        )


def a_budget_is_kept_or_refused(device):
    ranks = distributed.get_world_size()
    length, others = 36 * ranks, 36 * (ranks - 1)
    hidden, dout = normal(2, 2, length, device=device)
    for whole, order, needed, what in (
        (make_layer(device, config=MEAN), "balanced", others, "the latent rows"),
        (compressed_layer(device, "heavy", sliding_window=2), "contiguous", others // 9, "the entries"),
        (compressed_layer(device, "heavy", sliding_window=30), "contiguous", 29, "a halo"),
    ):
        plan = plan_of(length, causal=True, order=order, max_remote_keys=needed - 1)
        with pytest.raises(ValueError, match=f"must hold {what} .* takes {needed} keys"):
            whole(plan.shard(hidden, 1), context=plan)
        plan = plan_of(length, causal=True, order=order, max_remote_keys=needed)
        compare(whole, copy.deepcopy(whole), plan, hidden, dout)
    whole = make_layer(device, config=MEAN, **WAYS["expanded"])
    compare(whole, copy.deepcopy(whole), plan_of(length, causal=True, max_remote_keys=16), hidden, dout)


def layers_raise_on_every_rank(device):
    errs = distributed.get_rank() == 0
    layer, plan, hidden = make_layer(device), plan_of(24, causal=True), normal(2, 24, device=device)
    right = {"hidden": plan.shard(hidden, 1), "context": plan}
    for wrong, *messages in (
        ({"hidden": hidden}, "take them with plan.shard", "refused its input"),
        ({"seqused": int32([3, 4], device)}, "documents are those of the plan", "refused its input"),
        ({"global_length": 25}, "the plan has 24 tokens", "refused its input"),
        ({"context": plan_of(24)}, "build it with causal=True", "refused its input"),
        ({"context": plan_of(24, causal=True, window_size=(5, 0))}, "without a window", "refused its input"),
        ({"context": plan_of(24, causal=True, order="striped")}, "differs in its plan"),
        ({"hidden": right["hidden"][:1]}, "differs in the batch size"),
        ({"position_ids": torch.arange(24, device=device)}, "share with plan.shard", "refused its input"),
    ):
        with pytest.raises(ValueError, match=messages[0 if errs else -1]):
            layer(**(right | wrong if errs else right))
    ranks = distributed.get_world_size()
    with pytest.raises(ValueError, match="has a cp_group"):
        divided(layer, ranks, 1)(**right)
    if CONFIG.num_attention_heads % ranks == 0:
        with pytest.raises(ValueError, match="the plan's group"):
            divided(layer, 1, ranks)(**right)


def indexers_must_agree(device):
    errs, plan, hidden = distributed.get_rank() == 0, plan_of(24, causal=True), normal(2, 24, device=device)
    for make in make_layer, compressed_layer:
        fewer, frozen, layer = make(device), make(device), make(device)
        fewer.config.index_topk -= errs
        frozen.indexer_mode = "frozen" if errs else "sparse"
        for wrong, message in (fewer, "differs in index_topk or indexer_mode"), (frozen, "differs in"):
            with pytest.raises(ValueError, match=message):
                wrong(plan.shard(hidden, 1), context=plan)
        out, loss = layer(plan.shard(hidden, 1), context=plan)
        with pytest.raises(ValueError, match="differentiate the same results"):
            (out.sum() if errs else out.sum() + loss).backward()


def positions_that_count_one_ranks_tokens_warn(device):
    plan, hidden = plan_of(24, causal=True, order="striped"), normal(2, 24, device=device)
    count = torch.arange(len(plan.positions), device=device)
    for make in make_layer, compressed_layer:
        with pytest.warns(UserWarning, match="position_ids count the tokens of rank"):
            make(device)(plan.shard(hidden, 1), position_ids=count, context=plan)
    # These documents are one for each rank, so there the count is right.
    offsets = int32(list(range(0, 25, len(count))), device)
    apart = plan_of(24, causal=True, order="contiguous", cu_seqlens=offsets)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "position_ids count")
        make_layer(device)(plan.shard(hidden, 1), position_ids=plan.positions.to(device), context=plan)
        make_layer(device)(apart.shard(hidden[:1], 1), position_ids=count, context=apart)


def layers_compile_whole(device):
    hidden, dout, offsets = packed(device)
    latent = [make_layer(device, config=MEAN, **WAYS[way]) for way in ("sparse", "expanded")]
    for whole in (*latent, compressed_layer(device), compressed_layer(device, "heavy")):
        layer = copy.deepcopy(whole)
        call = torch.compile(layer, fullgraph=True)
        order = "balanced" if isinstance(whole, foveal.AbsorbedMLA) else "contiguous"
        compare(whole, layer, plan_of(79, causal=True, cu_seqlens=offsets, order=order), hidden, dout, call)
        with torch.compiler.set_stance("fail_on_recompile"):
            plan = plan_of(79, causal=True, cu_seqlens=int32([0, 2, 9, 60, 75], device), order=order)
            compare(whole, layer, plan, hidden, dout, call)


def exchanges_span_graphs(device):
    """A transfer starts in one graph and ends in the next, is recomputed, or has a rank without tokens."""
    hidden, dout, offsets = packed(device)
    plan = plan_of(79, causal=True, cu_seqlens=offsets)
    for whole in make_layer(device, config=MEAN), compressed_layer(device):
        torch.compiler.reset()
        layer = copy.deepcopy(whole)
        recomputed = torch.compile(partial(checkpoint, layer, use_reentrant=False), fullgraph=True)
        compare(whole, layer, plan, hidden, dout, recomputed)

        for projection in layer.linear_q_up_proj, layer.indexer.linear_wq_b:
            projection.forward = torch.compiler.disable(projection.forward)
        call = torch.compile(layer, backend="aot_eager")
        compare(whole, layer, plan, hidden, dout, call)
        alone = [
            planned_step(layer, plan_of(1, causal=True), hidden[:1], dout[:1], each) for each in (call, None)
        ]
        torch.testing.assert_close(*alone, atol=1e-4 if device == "cpu" else 0.1, rtol=0)


def layers_with_tensor_parallelism(device):
    """On four ranks, two by two."""
    hidden, dout, offsets = packed(device)
    plan = foveal.ContextPlan(groups(2, 2)[0], 79, causal=True, cu_seqlens=offsets)
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("cp", "tp"))["tp"]
    for way in ("sparse", "warmup", "expanded"):
        whole = make_layer(device, config=MEAN, **WAYS[way])
        with mock.patch.object(tensor_parallel, "_TARGET_ELEMENTS", 1000):
            compare(whole, divided(whole, 1, 2), plan, hidden, dout)
        layer = foveal.parallelize(copy.deepcopy(whole), mesh, sequence_parallel=True)
        own, expected = (
            plan.shard(x, 0).chunk(2)[mesh.get_local_rank()] for x in (hidden, whole(hidden, offsets)[0])
        )
        torch.testing.assert_close(
            layer(own, context=plan)[0], expected, atol=1e-4 if device == "cpu" else 0.1, rtol=0
        )
    for kind in csa_cases.KINDS:
        compressed = compressed_layer(device, kind)
        layer = foveal.parallelize(copy.deepcopy(compressed), mesh, sequence_parallel=True)
        expected = full_step(compressed, hidden, dout, cu_seqlens=offsets)
        own = [plan.shard(x, 0).chunk(2)[mesh.get_local_rank()] for x in (hidden, dout, expected["out"])]
        assert_near({"out": step(layer, *own[:2], context=plan)["out"]}, {"out": own[2]}, hidden.dtype)
        for name, grad in gradients(layer).items():
            (placement,), exact = grad.placements, expected[name]
            exact = exact.chunk(2, placement.dim)[mesh.get_local_rank()] if placement.is_shard() else exact
            assert_near(
                {name: stacked(grad.to_local(), plan.ranks.group).sum(0)}, {name: exact}, hidden.dtype
            )
    with pytest.raises(ValueError, match=r"plan\.shard|refused its input"):
        divided(whole, 1, 2)(hidden if distributed.get_rank() == 3 else plan.shard(hidden, 0), context=plan)


def alone_on_nccl(device):
    """A group of one rank sends nothing, so the transfer and the check are also started directly."""
    plan, rows = plan_of(30, causal=True), random(30, 2, 4, 64, device=device)
    assert plan.ranks.exchange([3, 4]) == [[3, 4]]
    several = SimpleNamespace(size=2, group=plan.ranks.group)
    for count in (30, 0):
        (arrived,) = Transfer(several, [rows[:count]], [count], [count]).wait()
        assert torch.equal(arrived.transpose(0, 1), rows[:count])
        assert torch.equal(Shipment(several, rows[:count], [count], [count]).wait(), rows[:count])

    mesh, (hidden, dout) = init_device_mesh(device, (1,)), normal(2, 2, 30, device=device)
    for whole in make_layer(device, config=MEAN), compressed_layer(device):
        expected = full_step(whole, hidden, dout)
        layer = foveal.parallelize(copy.deepcopy(whole), mesh, sequence_parallel=True)
        layer.zero_grad()
        actual = full_step(layer, hidden, dout, context=plan)
        assert_same_step({name: gathered(x) for name, x in actual.items()}, expected, hidden.dtype)


LAYER_CASES = (
    layers_in_every_way,
    layers_with_every_argument,
    compressed_layers_in_every_order,
    compressed_layers_with_every_argument,
    only_halos_and_visible_entries_are_sent,
    only_visible_latent_rows_are_sent,
    keys_travel_while_the_queries_are_projected,
    either_half_of_an_exchange_may_be_saved,
    a_budget_is_kept_or_refused,
    layers_without_tokens,
    layers_raise_on_every_rank,
    indexers_must_agree,
    positions_that_count_one_ranks_tokens_warn,
)
