"""The layers after `foveal.parallelize`, in real processes, against one process."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import csa_cases
import foveal
from dtensor_cases import BOTH, LAYERS, SUMS, by_name, compare, grid, line, own, pair, whole, wholes
from foveal.layers import tensor_parallel
from harness import BF16, int32, usual_dtype
from layer_cases import assert_near, full_step, gradients, make_layer, normal, padded_batch
from parallel_cases import stacked
from ranks import run_on_ranks


def every_way(device):
    """Packed and in rows, at lengths that do not divide."""
    for number, name in enumerate(LAYERS):
        hidden, dout, options = padded_batch(device)
        calls = (hidden[:79], dout[:79], options), (*normal(2, 2, 23, device=device), {})
        for sliced in (False, True):
            reference, layer = pair(name, device, sliced)
            for turn, (hidden, dout, options) in enumerate(calls if sliced else [calls[number % 2]]):
                layer.config.delay_wgrad_compute = (number + turn) % 2 == 0
                form = ("plain", "DTensor")[(number // 2 + turn) % 2]
                compare(reference, layer, hidden, dout, options | {"return_indices": True}, form)


def slices_of_any_size(device):
    ranks = distributed.get_world_size()
    for name in ("sparse", "warmup", "expanded", "split", "V4 sparse", "V4 warmup"):
        reference, layer = pair(name, device, True, delay_wgrad_compute="warmup" in name)
        for sizes in ([0] * (ranks - 1) + [19], [3, 16] + [0] * (ranks - 2)):
            compare(reference, layer, *normal(2, 2, 19, device=device), {}, sizes=sizes)
        for shape in ((0,), (1,), (2, 0), (0, 5)):
            hidden = normal(*shape, device=device)
            layer.zero_grad()
            actual = full_step(layer, *[own(hidden, line(device))] * 2)
            torch.testing.assert_close(
                actual["out"], own(reference(hidden)[0], line(device)), atol=0.02, rtol=0.02
            )
            for weight, _ in layer.named_parameters():
                assert hidden.numel() or not whole(actual[weight]).any()


def further_arguments(device):
    for name in BOTH:
        reference, layer = pair(name, device, True)
        hidden, dout = normal(2, 2, 21, device=device)
        indices = reference(hidden, return_indices=True)[2][..., :3]
        positions = torch.randint(99, (2, 21), device=device)
        options = {"indices": indices, "position_ids": positions, "global_length": 21}
        compare(reference, layer, hidden, dout, options)
        mass = layer.captured_mass(own(hidden, line(device)))
        assert_near({"mass": mass}, {"mass": reference.captured_mass(hidden)}, hidden.dtype)
        for reentrant in (False, True):
            layer.config.delay_wgrad_compute = reentrant
            compare(
                reference, layer, hidden, dout, {}, call=partial(checkpoint, layer, use_reentrant=reentrant)
            )


def modes_of_pytorch(device):
    reference, layer = pair("V4 sparse", device, True)
    hidden, dout = normal(2, 2, 21, device=device)
    products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    selective = partial(checkpoint, layer, use_reentrant=False, context_fn=products)
    compare(reference, layer, hidden, dout, {}, "DTensor", selective)
    for each in (reference, layer):
        each.linear_q_down_proj.weight.requires_grad_(False)
        each.indexer_mode = "frozen"
    with torch.autocast(device, BF16):
        compare(reference, layer, hidden, dout, {})
    with torch.inference_mode():
        outs = layer(own(hidden, line(device)))[0], own(reference(hidden)[0], line(device))
    assert_near(*({"out": out} for out in outs), hidden.dtype)
    torch.optim.AdamW(layer.parameters(), fused=True).step()
    layer.linear_proj.weight.main_grad = torch.zeros(())
    with pytest.raises(RuntimeError, match="main_grad cannot be used"):
        layer(own(hidden, line(device)))


def the_dense_target_comes_in_chunks(device):
    with mock.patch.object(tensor_parallel, "_TARGET_ELEMENTS", 7 * 6):
        compare(*pair("V4 warmup", device, True), *normal(2, 3, 27, device=device), {})


def a_selection_is_computed_once(device):
    for name in BOTH:
        _, layer = pair(name, device, True)
        with mock.patch.object(tensor_parallel, "indexer_topk", wraps=foveal.indexer_topk) as select:
            layer(own(normal(24, device=device), line(device)))
        assert [len(call.args[0]) for call in select.call_args_list] == [24 // line(device).size()]


def the_loss_adds_to_a_dtensor(device):
    reference, layer = pair("sparse", device, True)
    hidden = normal(21, device=device)
    for model, x in ((reference, hidden), (layer, distribute_tensor(hidden, line(device), [Shard(0)]))):
        out, loss = model(x)
        (foveal.attach_loss(out, loss, 2.0).float().square().sum() + loss).backward()
    assert_near(wholes(gradients(layer)), gradients(reference), hidden.dtype)


def with_context_parallelism(device):
    mesh, reference = grid(device, 2), LAYERS["warmup"](device, **SUMS)
    group = mesh["dp"].get_group()
    layer = foveal.AbsorbedMLA(reference.config, cp_group=group, device=device, dtype=usual_dtype(device))
    foveal.parallelize(layer, mesh["tp"], sequence_parallel=True).load_state_dict(reference.state_dict())
    batch = normal(2, 2, 23, device=device)

    def share(x):
        return own(foveal.shard_tokens(x, group, 1), mesh["tp"])

    for mode, length in (("warmup", None), ("sparse", 23)):
        for each in (reference, layer):
            each.indexer_mode = mode
            each.zero_grad()
        expected = full_step(reference, *batch)
        actual = wholes(full_step(layer, *map(share, batch), global_length=length))
        for name in actual:
            if name in ("out", "dhidden"):
                expected[name] = share(expected[name])
            else:
                actual[name] = stacked(actual[name], group).sum(0)
        assert_near(actual, expected, usual_dtype(device))
    with pytest.raises((TypeError, ValueError), match=r"must be a tensor|another rank|ranks of cp_group"):
        layer(share(batch[0]) if distributed.get_rank() else None)


def wrong_inputs_raise_on_every_rank(device):
    mesh, rank = line(device), distributed.get_rank()
    hidden = normal(2, 24, device=device)
    mine = own(hidden, mesh)
    for name in BOTH:
        reference, sliced = pair(name, device, True)
        _, replicated = pair(name, device, False)
        for layer, x, options, reason in (
            (reference, distribute_tensor(hidden, mesh, [Shard(1)]), {}, "only after foveal.parallelize"),
            (replicated, mine, {}, "different hidden states.*sequence_parallel=True"),
            (replicated, distribute_tensor(hidden, mesh, [Shard(1)]), {}, "expected Replicate"),
            (sliced, distribute_tensor(hidden, mesh, [Shard(0)]), {}, r"expected Shard\(dim=1\)"),
            (sliced, distribute_tensor(hidden, mesh, [Replicate()]), {}, r"expected Shard\(dim=1\)"),
            (sliced, DTensor.from_local(mine[:, rank:], mesh, [Shard(1)]), {}, "as torch.chunk divides"),
            (sliced, mine, {"global_length": 25 if rank else None}, "as torch.chunk divides"),
            (sliced, mine[: 1 + (rank > 0)], {}, "batches of"),
            (sliced, mine if rank else None, {}, "another rank" if rank else "must be a tensor"),
            (sliced, mine if rank else mine[..., 1:], {}, "another rank" if rank else "hidden has shape"),
            (sliced, mine, {"position_ids": torch.arange(mine.shape[1], device=device)}, "position_ids has"),
            (sliced, mine[0], {"cu_seqlens": int32([0, 5 + rank, 24], device)}, "different cu_seqlens"),
            (sliced, hidden[0], {"cu_seqlens": int32([0, 24], device)}, "given the whole sequence"),
        ):
            layer._has_checked = False  # so that a GPU's answer is awaited
            with pytest.raises((TypeError, ValueError), match=reason):
                layer(x, **options)
        sliced._has_checked = False
        with pytest.warns(UserWarning, match="the same hidden states"):
            sliced(hidden)
        compare(reference, sliced, hidden, hidden, {})
        if rank == 0:
            sliced.linear_proj.adapter = nn.Linear(1, 1)
        with pytest.raises(ValueError, match="another rank" if rank else "adapter.weight is not placed"):
            sliced._has_checked = False
            sliced(mine)


def wrong_layers_raise_on_every_rank(device):
    mesh, rank = line(device), distributed.get_rank()
    wrapped = make_layer(device)
    if rank == 0:
        wrapped.linear_proj = nn.Sequential(wrapped.linear_proj)
    for layer, where, reason in (
        (make_layer(device), mesh.get_group(), "must be a DeviceMesh"),
        (make_layer(device), grid(device, 2), "expected one, such as"),
        (nn.Linear(1, 1), mesh, "layer is a Linear"),
        (make_layer(device, num_attention_heads=3), mesh, "num_attention_heads is 3"),
        (csa_cases.make_layer(device, o_groups=1), mesh, "o_groups is 1"),
        (make_layer(device, index_topk=4 + rank), mesh, "configuration"),
        (wrapped, mesh, "another rank" if rank else "linear_proj is a Sequential"),
        (pair("sparse", device, False)[1], mesh, "divided already"),
        (fully_shard(make_layer(device), mesh=mesh), mesh, "before fully_shard"),
    ):
        before = list(layer.parameters())
        with pytest.raises((TypeError, ValueError), match=reason):
            foveal.parallelize(layer, where)
        assert all(old is new for old, new in zip(before, layer.parameters(), strict=True))
    with pytest.raises(ValueError, match="differ in sequence_parallel"):
        foveal.parallelize(make_layer(device), mesh, sequence_parallel=rank == 0)


def compiles_whole(device):
    for name, form, length in (("sparse", "DTensor", 23), ("V4 sparse", "plain", 24)):
        reference, layer = pair(name, device, True, delay_wgrad_compute=form == "plain")
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=False)
        compare(reference, layer, *normal(2, 2, length, device=device), {}, form, compiled)
    with pytest.raises(ValueError, match="pass global_length"):
        compiled(own(normal(2, 23, device=device), line(device)).requires_grad_())


def compiles_for_any_length(device):
    reference, layer = pair("sparse", device, True)

    def block(hidden):
        out, loss = layer(hidden)
        return foveal.attach_loss(out, loss), loss.detach()

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    for length in (22, 26, 31):
        compare(reference, layer, *normal(2, 2, length, device=device), {}, "DTensor", compiled)


ANY_RANKS = (
    every_way,
    slices_of_any_size,
    further_arguments,
    modes_of_pytorch,
    the_dense_target_comes_in_chunks,
    a_selection_is_computed_once,
    the_loss_adds_to_a_dtensor,
    wrong_inputs_raise_on_every_rank,
    wrong_layers_raise_on_every_rank,
)


def test_two_ranks(device):
    run_on_ranks(by_name(*ANY_RANKS), 2, device, seconds=400)


@pytest.mark.long
def test_four_ranks(device):
    cases = by_name(*ANY_RANKS, with_context_parallelism)
    run_on_ranks(cases, 4, device, seconds=600)


@pytest.mark.long
def test_compilation(device):
    run_on_ranks(by_name(compiles_whole, compiles_for_any_length), 2, device, seconds=600)
