"""`foveal.parallelize` and the operators on DTensors, in real processes, against one process."""

import copy
import tempfile
from functools import cache, partial
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import csa_cases
import foveal
from foveal.layers import tensor_parallel
from harness import BF16, assert_identical, differentiate, int32, usual_dtype
from layer_cases import assert_near, full_step, gradients, make_layer, normal, padded_batch
from parallel_cases import WAYS, assert_same_step, stacked
from ranks import run_on_ranks

SUMS = {"indexer_loss_reduction": "sum"}
LAYERS = {name: partial(make_layer, **way) for name, way in WAYS.items()} | {
    f"V4 {name}": partial(csa_cases.make_layer, o_groups=4, **way)
    for name, way in (csa_cases.KINDS | {"frozen": {"mode": "frozen"}}).items()
}
BOTH = "sparse", "V4 sparse"


@cache
def grid(device, tp):
    shape = distributed.get_world_size() // tp, tp
    return init_device_mesh(device, shape, mesh_dim_names=("dp", "tp"))


def line(device):
    return grid(device, distributed.get_world_size())["tp"]


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def wholes(values):
    return {name: whole(value).detach().clone() for name, value in values.items()}


def pair(name, device, sliced, **changes):
    reference = LAYERS[name](device, **changes)
    return reference, foveal.parallelize(copy.deepcopy(reference), line(device), sequence_parallel=sliced)


def own(x, mesh, sizes=None):
    """This rank's slice of [B, S, W] or [T, W]."""
    if sizes is None:
        return distribute_tensor(x.detach(), mesh, [Shard(x.dim() - 2)], src_data_rank=None).to_local()
    return x.split(sizes, -2)[mesh.get_local_rank()]


def assert_placed_as_weights(layer):
    for name, weight in layer.named_parameters():
        if weight.grad is not None:
            assert weight.grad.placements == weight.placements, name
            if weight.placements[-1].is_replicate():
                parts = stacked(weight.grad.to_local(), layer.tp.group)
                assert (parts == parts[0]).all(), f"the gradient of {name} differs between the ranks"


def compare(reference, layer, hidden, dout, options, form="plain", call=None, sizes=None):
    """Each rank checks its own slice of the results."""
    reference.zero_grad()
    layer.zero_grad()
    mesh, sliced = layer._mesh.mesh, layer._mesh.sequence_parallel
    expected = full_step(reference, hidden, dout, **options)
    if form == "DTensor":
        placement = Shard(hidden.dim() - 2) if sliced else Replicate()
        hidden, dout = (distribute_tensor(x, mesh, [placement], src_data_rank=None) for x in (hidden, dout))
    elif sliced:
        hidden, dout = own(hidden, mesh, sizes), own(dout, mesh, sizes)
        expected |= {name: own(expected[name], mesh, sizes) for name in ("out", "dhidden")}
    hidden = hidden.detach().requires_grad_()
    out, loss, *indices = (layer if call is None else call)(hidden, **options)
    assert type(out) is type(hidden)
    roots = [out, loss] if loss.requires_grad else [out]
    torch.autograd.backward(roots, [dout.to(out.dtype), None][: len(roots)])
    foveal.flush_weight_grads(layer)
    assert_placed_as_weights(layer)
    actual = {"out": out, "loss": loss, "dhidden": hidden.grad} | gradients(layer)
    if indices and indices[0] is not None:
        actual["indices"] = indices[0]
    assert_same_step(wholes(actual), expected, out.dtype)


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


class Model(nn.Module):
    def __init__(self, device, dtype=None, **changes):
        super().__init__()
        self.layers = nn.ModuleList(LAYERS[name](device, dtype, **SUMS, **changes) for name in BOTH)

    def forward(self, hidden, dout, cu_seqlens=None):
        total = 0
        for layer in self.layers:
            out, loss = checkpoint(layer, hidden, cu_seqlens, use_reentrant=False)
            hidden, total = hidden + out, total + loss
        return total + (hidden * dout).sum()


def divided_model(device, tp, delay=False, where=None, **options):
    """With FSDP over the other ranks. Without a `tp` it has that alone."""
    model, mesh = (
        Model(where or device, usual_dtype(device), delay_wgrad_compute=delay),
        grid(device, tp or 1),
    )
    for layer in model.layers:
        if tp:
            foveal.parallelize(layer, mesh["tp"], sequence_parallel=True)
        fully_shard(layer, mesh=mesh["dp"], **options)
    return fully_shard(model, mesh=mesh["dp"], **options), mesh


def backward(model, mesh, device, reference=None):
    """Two micro-batches on each replica, with equal numbers of tokens on no two ranks."""
    replicas = mesh["dp"].size()
    for number in range(2 * replicas):
        batch, offsets = normal(2, 21 + number, device=device), int32([0, 9, 21 + number], device)
        if reference is not None:
            (reference(*batch, offsets) / replicas).backward()
        if number % replicas == mesh["dp"].get_local_rank():
            hidden, dout = (own(x, mesh["tp"]) for x in batch)
            model(hidden.requires_grad_(), dout, offsets).backward()
    foveal.flush_weight_grads(model)


def fsdp_and_clipping(tp, device):
    for delay in (False, True):
        reference, (model, mesh) = Model(device), divided_model(device, tp, delay)
        backward(model, mesh, device, reference)
        norms = [{"norm": whole(nn.utils.clip_grad_norm_(m.parameters(), 0.5))} for m in (model, reference)]
        assert norms[1]["norm"] > 1
        assert_near(*norms, usual_dtype(device))
        assert_near(wholes(gradients(model)), gradients(reference), usual_dtype(device))


def fsdp_in_mixed_precision(tp, device):
    policy, results = MixedPrecisionPolicy(BF16, torch.float32), []
    for delay in (False, True):
        torch.manual_seed(0)
        model, mesh = divided_model(device, tp, delay, mp_policy=policy)
        backward(model, mesh, device)
        results.append(wholes(gradients(model)))
    assert_near(*results, BF16)


def clipping_and_steps_without_fsdp(device):
    for options in ({"foreach": False}, {"foreach": True}):
        reference, layer = pair("V4 sparse", device, True)
        compare(reference, layer, *normal(2, 21, device=device), {})
        results = []
        for model in (layer, reference):
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5, **options)
            torch.optim.SGD(model.parameters(), 1.0, **options).step()
            results.append(wholes({"norm": norm} | gradients(model) | model.state_dict()))
        assert_near(*results, usual_dtype(device))


def training_state(model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    flat = {
        f"{name} {key}": value for name, state in moments["state"].items() for key, value in state.items()
    }
    return wholes(weights | flat)


def checkpoints_change_their_layout(tps, device):
    """Each layout resumes from the one before, trains, and saves. The last is a single process's."""
    with tempfile.TemporaryDirectory() as own_folder:
        folder = [own_folder]
        distributed.broadcast_object_list(folder)
        saved = None
        for number, tp in enumerate([*tps, None]):
            model, mesh = (Model(device), None) if tp is None else divided_model(device, tp)
            optimizer = torch.optim.AdamW(model.parameters(), 0.01)
            if saved is not None:
                state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
                dcp.load(state, checkpoint_id=f"{folder[0]}/{number - 1}")
                set_state_dict(
                    model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
                )
                assert_identical(training_state(model, optimizer), saved)
            if mesh is not None:
                backward(model, mesh, device)
                optimizer.step()
                saved = training_state(model, optimizer)
                state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
                dcp.save(state, checkpoint_id=f"{folder[0]}/{number}")
        distributed.barrier()


def whole_weights_go_in_and_out(device):
    for name, changes in (("sparse", {}), ("sparse", {"split_kv_up_proj": True}), ("V4 sparse", {})):
        expected = foveal.export_state_dict(LAYERS[name](device), "hf")
        _, layer = pair(name, device, False, **changes)
        layer.reset_parameters()
        layer.load_state_dict(expected)
        twin = copy.deepcopy(layer)
        twin.reset_parameters()
        twin.load_state_dict(layer.state_dict())
        assert_identical(foveal.export_state_dict(twin, "hf"), expected)


def new_weights_are_the_first_ranks(tp, device):
    torch.manual_seed(0)
    reference, (model, _) = Model(device), divided_model(device, tp, where="meta")
    model.to_empty(device=device)
    for each, seed in ((reference, 0), (model, distributed.get_rank())):
        torch.manual_seed(seed)
        for layer in each.layers:
            layer.reset_parameters()
    assert_identical(wholes(model.state_dict()), reference.state_dict())

    torch.manual_seed(distributed.get_rank())
    first, second = (foveal.AbsorbedMLA(reference.layers[0].config, device=device) for _ in range(2))
    second.linear_proj.weight = first.linear_proj.weight
    expected = {
        name: stacked(weight, line(device).get_group())[0] for name, weight in first.state_dict().items()
    }
    for layer in (first, second):
        foveal.parallelize(layer, line(device))
    assert_identical(wholes(first.state_dict()), expected)
    assert first.linear_proj.weight is second.linear_proj.weight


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


def same_on_dtensors(function, inputs, placements, mesh, upstream, **options):
    """Inputs without placements stay plain. Returns the placements of the first result."""
    results = function(**inputs, **options)
    results = results if isinstance(results, tuple) else (results,)
    grads = {name: torch.randn_like(result) for name, result in zip(upstream, results, strict=True)}
    expected, found = differentiate(function, inputs, grads, **options), []

    def on_shards(**named):
        results = function(**named)
        results = results if isinstance(results, tuple) else (results,)
        found.append(results[0].placements)
        return tuple(map(whole, results))

    placed = {name: distribute_tensor(inputs[name], mesh, where) for name, where in placements.items()}
    actual = differentiate(on_shards, inputs | placed, grads, **options)
    assert_near(wholes(actual), expected, next(iter(inputs.values())).dtype)
    return list(found[0])


def randn(device, **shapes):
    return {
        name: torch.randn(shape, device=device, dtype=usual_dtype(device)) for name, shape in shapes.items()
    }


def flash_attention(tp, device):
    mesh = line(device) if tp is None else grid(device, tp)
    ranks, copies = mesh.size(), [Replicate()] * mesh.ndim
    options = {"causal": True, "return_lse": True}
    heads = [Shard(2)] * mesh.ndim
    for batch, key_heads, of_q, of_keys in (
        (3, 4, [Shard(0)] * mesh.ndim, None),
        (1, 4, [Shard(0), Shard(2)][: mesh.ndim], None),
        (2, 4, heads, None),
        (2, 4, heads, copies),
        (2, ranks // 2, heads, copies),
        (2, 4, copies, None),
    ):
        keys = batch, 13, key_heads, 16
        inputs = randn(device, q=(batch, 11, 8, 16), k=keys, v=keys, learnable_sink=(8,))
        placements = {"q": of_q, "k": of_keys or of_q, "v": of_keys or of_q}
        slopes = torch.rand((batch, 8) if batch == 2 else (8,), device=device)
        arguments = foveal.flash_attn_func, inputs, placements, mesh, ("out", "lse")
        assert same_on_dtensors(*arguments, alibi_slopes=slopes, **options) == of_q

    offsets, by_head = int32([0, 4, 4, 11], device), [Shard(1)] * mesh.ndim
    options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    inputs = randn(device, q=(11, 8, 16), k=(11, 4, 16), v=(11, 4, 16), learnable_sink=(8,))
    placements = dict.fromkeys("qkv", by_head) | {"learnable_sink": [Shard(0)] * mesh.ndim}
    same_on_dtensors(foveal.flash_attn_varlen_func, inputs, placements, mesh, ("out", "lse"), **options)

    results = []
    placed = {name: distribute_tensor(inputs[name], mesh, where) for name, where in placements.items()}
    for each in (placed, inputs):
        out, lse = foveal.flash_attn_varlen_func(**each, **options)
        grads = foveal.flash_attn_backward(out, **each, out=out, lse=lse, **options)
        results.append(wholes(dict(zip(inputs, grads, strict=True))))
    assert_near(*results, usual_dtype(device))

    q = torch.randn(2, 8, 4, 16, device=device, dtype=usual_dtype(device))
    by_heads, by_tokens = distribute_tensor(q, mesh, heads), distribute_tensor(q, mesh, by_head)
    odd = distribute_tensor(q[:, :, :3].contiguous(), mesh, heads)
    for arguments, options, reason in (
        ([by_tokens] * 3, {}, "only by batch or by heads"),
        ([by_heads, q, q], {}, "k must be a DTensor"),
        ([odd] * 3, {}, "3 heads with 3 key heads"),
        ([by_heads] * 3, {"dropout_p": 0.1}, "dropout cannot be used with DTensors"),
        ([by_heads] * 3, {"learnable_sink": q.new_zeros(2)}, "expected 4 in place of 2"),
    ):
        with pytest.raises((TypeError, ValueError), match=reason):
            foveal.flash_attn_func(*arguments, **options)


def masks_biases_and_score_functions(tp, device):
    mesh = line(device) if tp is None else grid(device, tp)

    def attend(table, mask, **named):
        def score_mod(score, b, h, q, k):
            return score * (1 + b / 4) + table[h, (q - k).abs()]

        options = {"score_mod": score_mod, "mask": mask, "return_max_logits": True}
        out, max_logits = foveal.flash_attn_func(**named, **options)
        maxima.append(whole(max_logits))
        return out

    for placements, shared in (([Shard(0), Shard(2)], (1, 4)), ([Shard(2), Shard(2)], (3, 1))):
        inputs = randn(device, q=(3, 70, 4, 16), k=(3, 40, 4, 16), v=(3, 40, 4, 16), bias=(*shared, 1, 40))
        inputs["table"] = torch.randn(4, 70, device=device)
        mask, maxima = foveal.Mask.from_dense(torch.rand(3, 4, 70, 40, device=device) < 0.5), []
        same_on_dtensors(
            attend, inputs, dict.fromkeys("qkv", placements[: mesh.ndim]), mesh, ("out",), mask=mask
        )
        assert torch.equal(maxima[0], maxima[-1])


def sparse_attention(tp, device):
    mesh = line(device) if tp is None else grid(device, tp)
    tokens, heads, copies = ([each] * mesh.ndim for each in (Shard(0), Shard(1), Replicate()))
    for key_heads, of_q, of_keys in ((4, tokens, tokens), (4, heads, heads), (1, heads, copies)):
        keys = (17, key_heads, 16)
        inputs = randn(device, q=(13, 8, 16), k=keys, v=keys, learnable_sink=(8,))
        placements = {"q": of_q, "k": of_keys, "v": of_keys}
        for shape in ((13, 3), (13, key_heads, 3)):
            options = {"indices": torch.randint(5, shape, dtype=torch.int32, device=device), "block_size": 4}
            assert (
                same_on_dtensors(foveal.sparse_attention, inputs, placements, mesh, ("out",), **options)
                == of_q
            )


def latent_attention_and_the_indexer(tp, device):
    mesh = line(device) if tp is None else grid(device, tp)
    tokens, heads, copies = ([each] * mesh.ndim for each in (Shard(0), Shard(1), Replicate()))
    both = [Shard(0), Shard(1)][-mesh.ndim :]
    for count, of_q, of_kv in (
        (13, tokens, tokens),
        (1, tokens, copies),
        (13, heads, copies),
        (13, both, copies),
    ):
        inputs = randn(device, q=(count, 4, 192), kv=(17, 192), learnable_sink=(4,))
        indexer = randn(device, index_q=(count, 8, 64), index_k=(17, 64))
        indexer["weights"] = torch.randn(count, 8, device=device)
        of_indexer = {"index_q": of_q, "index_k": of_kv, "weights": of_q}
        placed = {name: distribute_tensor(indexer[name], mesh, where) for name, where in of_indexer.items()}
        indices = foveal.indexer_topk(**indexer, topk=5)
        assert torch.equal(whole(foveal.indexer_topk(**placed, topk=5)), indices)
        for keys in ({}, {"indices": indices}):
            options = {"softmax_scale": 0.1, "v_dim": 128, "return_lse": True} | keys
            arguments = foveal.mla_attention, inputs, {"q": of_q, "kv": of_kv}, mesh, ("out", "lse")
            assert same_on_dtensors(*arguments, **options) == of_q
            lse = foveal.mla_attention(**inputs, **options)[1]
            placed = distribute_tensor(inputs["q"], mesh, of_q), distribute_tensor(inputs["kv"], mesh, of_kv)
            actual, expected = (
                foveal.mla_attention(*each, **options, return_max_logits=True)[2]
                for each in (placed, (inputs["q"], inputs["kv"]))
            )
            torch.testing.assert_close(actual.full_tensor(), expected)

            def loss(index_q, **named):
                target = inputs["q"], inputs["kv"], lse  # noqa: B023
                if isinstance(index_q, DTensor):
                    target = map(distribute_tensor, target, [mesh] * 3, (of_q, of_kv, of_q))  # noqa: B023
                target = dict(zip(("q", "kv", "lse"), target, strict=True))
                return foveal.indexer_loss(index_q, **target, **named)

            same_on_dtensors(loss, indexer, of_indexer, mesh, ("loss",), softmax_scale=0.1, **keys)


def the_operators_compile(device):
    mesh, heads = line(device), [Shard(2)]
    inputs = randn(device, q=(2, 11, 4, 16), k=(2, 11, 1, 16), v=(2, 11, 1, 16), learnable_sink=(4,))
    compiled = torch.compile(foveal.flash_attn_func, backend="aot_eager", fullgraph=True)
    placements = {"q": heads, "k": [Replicate()], "v": [Replicate()]}
    assert same_on_dtensors(compiled, inputs, placements, mesh, ("out",), causal=True) == heads
    compiled = torch.compile(foveal.mla_attention, backend="aot_eager", fullgraph=True)
    inputs, placements = randn(device, q=(13, 4, 192), kv=(13, 192)), {"q": [Shard(0)], "kv": [Shard(0)]}
    same_on_dtensors(compiled, inputs, placements, mesh, ("out",), softmax_scale=0.1, v_dim=128)


def by_name(*cases):
    return {f"{number} {getattr(case, 'func', case).__name__}": case for number, case in enumerate(cases)}


ANY_RANKS = (
    every_way,
    slices_of_any_size,
    further_arguments,
    modes_of_pytorch,
    the_dense_target_comes_in_chunks,
    a_selection_is_computed_once,
    the_loss_adds_to_a_dtensor,
    clipping_and_steps_without_fsdp,
    whole_weights_go_in_and_out,
    wrong_inputs_raise_on_every_rank,
    wrong_layers_raise_on_every_rank,
    partial(fsdp_and_clipping, 2),
    partial(new_weights_are_the_first_ranks, 2),
    partial(flash_attention, None),
    partial(masks_biases_and_score_functions, None),
    partial(sparse_attention, None),
    partial(latent_attention_and_the_indexer, None),
)
TWO_RANKS = by_name(*ANY_RANKS, partial(checkpoints_change_their_layout, [2, 0, 2]))
FOUR_RANKS = by_name(
    *ANY_RANKS,
    with_context_parallelism,
    partial(fsdp_in_mixed_precision, 2),
    partial(checkpoints_change_their_layout, [2, 4, 0, 1, 2]),
    partial(flash_attention, 2),
    partial(masks_biases_and_score_functions, 2),
    partial(sparse_attention, 2),
    partial(latent_attention_and_the_indexer, 2),
)
COMPILED = by_name(compiles_whole, compiles_for_any_length, the_operators_compile)


def test_two_ranks_on_the_cpu():
    """DTensor's own collectives are coalesced ones, in which Gloo crashes on a GPU's tensors."""
    run_on_ranks(TWO_RANKS, 2, "cpu", seconds=400)


@pytest.mark.long
def test_four_ranks_on_the_cpu():
    run_on_ranks(FOUR_RANKS, 4, "cpu", seconds=600)


@pytest.mark.long
def test_compilation_on_the_cpu():
    run_on_ranks(COMPILED, 2, "cpu", seconds=600)
