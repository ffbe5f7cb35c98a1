"""Parallelized layers with FSDP2, clipping, optimizers and checkpoints, in real processes."""

import copy
import tempfile
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import foveal
from dtensor_cases import BOTH, LAYERS, SUMS, by_name, compare, grid, line, own, pair, whole, wholes
from harness import BF16, FP32, assert_identical, int32, usual_dtype
from layer_cases import assert_near, gradients, normal
from parallel_cases import stacked
from ranks import run_on_ranks


class Model(nn.Module):
    def __init__(self, device, dtype=None, **changes):
        super().__init__()
        self.layers = nn.ModuleList(LAYERS[name](device, dtype, **SUMS, **changes) for name in BOTH)

    def forward(self, hidden, dout, cu_seqlens=None):
        """In 16 bits, the layers stand side by side. On so few tokens, the first one's rounding would move
        the gradients of the second one's indexer by up to a fifth."""
        first, total = hidden, 0
        for layer in self.layers:
            given = hidden if hidden.dtype == FP32 else first
            out, loss = checkpoint(layer, given, cu_seqlens, use_reentrant=False)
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


def an_optimizer_of_the_old_weights_is_refused(device):
    layer = LAYERS["sparse"](device)
    early = torch.optim.SGD(layer.parameters(), 1.0)
    foveal.parallelize(layer, line(device))
    layer(normal(2, 21, device=device)[0])[0].sum().backward()
    with pytest.raises(RuntimeError, match=r"build it after foveal\.parallelize"):
        early.step()
    torch.optim.SGD(layer.parameters(), 1.0).step()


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


ANY_RANKS = (
    clipping_and_steps_without_fsdp,
    an_optimizer_of_the_old_weights_is_refused,
    whole_weights_go_in_and_out,
    partial(fsdp_and_clipping, 2),
    partial(new_weights_are_the_first_ranks, 2),
)


def test_two_ranks(device):
    run_on_ranks(
        by_name(*ANY_RANKS, partial(checkpoints_change_their_layout, [2, 0, 2])), 2, device, seconds=400
    )


@pytest.mark.long
def test_four_ranks(device):
    cases = by_name(
        *ANY_RANKS,
        partial(fsdp_in_mixed_precision, 2),
        partial(checkpoints_change_their_layout, [2, 4, 0, 1, 2]),
    )
    run_on_ranks(cases, 4, device, seconds=600)
