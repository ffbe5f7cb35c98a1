"""The layer under DDP and FSDP2, in real processes."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import foveal
from harness import int32, usual_dtype
from layer_cases import KINDS, assert_near, gradients, make_layer, normal
from ranks import run_on_ranks

# The tokens of each rank, in each micro-batch of each step. In the second step, rank 0 has none at all.
STEPS = [[(20, 0, 5, 0), (3, 19, 0, 7), (18, 0, 2, 0)], [(0, 21, 0, 4), (0, 0, 0, 0), (0, 6, 9, 0)]]


class Model(nn.Module):
    def __init__(self, device, delay, kind="sparse", shared=False, reentrant=None):
        super().__init__()
        options = {"delay_wgrad_compute": delay, "indexer_loss_reduction": "sum", **KINDS[kind]}
        self.layers = nn.ModuleList(make_layer(device, **options) for _ in range(2))
        if shared:
            self.layers[1] = self.layers[0]
        self.reentrant = reentrant

    def forward(self, hidden, dout, cu_seqlens=None):
        total = 0
        for layer in self.layers:
            if self.reentrant is not None:
                layer = partial(checkpoint, layer, use_reentrant=self.reentrant)
            out, loss = layer(hidden, cu_seqlens)
            hidden, total = hidden + out, total + loss
        return total + (hidden * dout).sum()


def check_steps(device, model, reference, run):
    """`run` takes this rank's micro-batches. The reference takes those of all ranks as one packed batch."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    for step in STEPS:
        batches = [normal(2, tokens, device=device) for row in step for tokens in row[:ranks]]
        offsets = int32([0, *(batch.shape[1] for batch in batches)], device).cumsum(0, dtype=torch.int32)
        (reference(*torch.cat(batches, 1), offsets) / ranks).backward()
        run([(hidden.clone().requires_grad_(), dout) for hidden, dout in batches[rank::ranks]])
        grads = {n: g.full_tensor() if hasattr(g, "full_tensor") else g for n, g in gradients(model).items()}
        assert_near(grads, gradients(reference), usual_dtype(device))
        for each in (model, reference):
            each.zero_grad()


def ddp(device, flush=None, sync_all=False, wrapper=None, **options):
    """`flush` says when the delayed gradients are computed; without it there is no delay."""
    model = Model(device, flush is not None, **options)
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.3, **(wrapper or {}))

    def run(batches):
        for batch in batches:
            with nullcontext() if sync_all or batch is batches[-1] else wrapped.no_sync():
                loss = wrapped(*batch)
            if flush == "before the next backward":
                foveal.flush_weight_grads(model)
            loss.backward()
            if flush == "at once":
                foveal.flush_weight_grads(model)
        if flush == "after an evaluation":
            with torch.no_grad():
                wrapped(*batches[0])
        if flush == "one by one":
            for layer in [*model.layers] * len(batches):
                layer.backward_dw()
        else:
            foveal.flush_weight_grads(model)

    check_steps(device, model, Model(device, False, **options | {"reentrant": None}), run)


def shard(device, model, parts, **options):
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.init_device_mesh(device, (distributed.get_world_size(),))
    for module in (*parts, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def fsdp(device, sync_all=False, by_layer=True, **options):
    model = Model(device, False, **options)
    shard(device, model, model.layers if by_layer else [])

    def run(batches):
        for batch in batches:
            model.set_requires_gradient_sync(sync_all or batch is batches[-1])
            model(*batch).backward()

    check_steps(device, model, Model(device, False, **options | {"reentrant": None}), run)


def own_batch(device):
    return normal(2, 5 * distributed.get_rank(), device=device)


def fsdp_refuses_the_delay(device):
    for parts in (lambda model: [], lambda model: model.layers):
        model = Model(device, True)
        shard(device, model, parts(model))
        with torch.no_grad():
            assert model(*own_batch(device)).isfinite()
        with pytest.raises(RuntimeError, match="cannot be used under FSDP"):
            model(*own_batch(device))


def fsdp_refuses_a_part_that_is_never_called(device):
    for name in ("linear_kv_up_proj", "q_layernorm", "kv_layernorm", "indexer.k_norm"):
        model = Model(device, False)
        shard(device, model, [model.layers[0].get_submodule(name)])
        with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
            model(*own_batch(device))


def ddp_refuses_options(device):
    for option in ("find_unused_parameters", "static_graph"):
        with pytest.raises(RuntimeError, match=option):
            DistributedDataParallel(Model(device, True), **{option: True})(*own_batch(device))


def ddp_refuses_a_compiled_delay(device):
    layer = make_layer(device, delay_wgrad_compute=True)
    layer.compile(backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match=r"both torch\.compile and"):
        DistributedDataParallel(layer)(normal(5, device=device))


def ddp_refuses_main_grad(device):
    for delay in (False, True):
        model = Model(device, delay)
        weight = model.layers[1].linear_proj.weight
        weight.main_grad = torch.zeros_like(weight)
        with pytest.raises(RuntimeError, match="main_grad cannot be used"):
            DistributedDataParallel(model)(*own_batch(device))


def ddp_refuses_a_weight_used_elsewhere(device):
    model = Model(device, True)
    wrapped = DistributedDataParallel(model)
    (wrapped(*own_batch(device)) + model.layers[0].linear_proj.weight.square().sum()).backward()
    with pytest.raises(RuntimeError, match="has already taken the gradient"):
        foveal.flush_weight_grads(model)
    foveal.discard_weight_grads(model)


def ddp_refuses_a_forward_before_the_flush(device):
    wrapped = DistributedDataParallel(Model(device, True))
    wrapped(*own_batch(device)).backward()
    with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
        wrapped(*own_batch(device))
    foveal.flush_weight_grads(wrapped)


FLUSHES = ["at once", "at the end", "one by one", "before the next backward", "after an evaluation"]
REFUSALS = [
    fsdp_refuses_the_delay,
    fsdp_refuses_a_part_that_is_never_called,
    ddp_refuses_options,
    ddp_refuses_a_compiled_delay,
    ddp_refuses_main_grad,
    ddp_refuses_a_weight_used_elsewhere,
    ddp_refuses_a_forward_before_the_flush,
]
CASES = {
    2: {
        "ddp": ddp,
        "ddp, finding unused": partial(ddp, wrapper={"find_unused_parameters": True}, kind="expanded"),
        **{f"ddp, flushed {when}": partial(ddp, flush=when) for when in FLUSHES},
        "ddp, delayed, warmup": partial(ddp, flush="at the end", kind="warmup"),
        "ddp, delayed, always reducing": partial(ddp, flush="at once", sync_all=True),
        "ddp, delayed, bucket views": partial(
            ddp, flush="one by one", wrapper={"gradient_as_bucket_view": True}
        ),
        "ddp, delayed, a layer used twice": partial(ddp, flush="one by one", shared=True),
        "ddp, delayed, checkpointed": partial(ddp, flush="before the next backward", reentrant=False),
        "ddp, delayed, reentrant": partial(ddp, flush="before the next backward", reentrant=True),
        "fsdp": fsdp,
        "fsdp, always reducing": partial(fsdp, sync_all=True, kind="expanded"),
        "fsdp, one group": partial(fsdp, by_layer=False, kind="warmup"),
        "fsdp, checkpointed": partial(fsdp, reentrant=False),
        **{case.__name__.replace("_", " "): case for case in REFUSALS},
    },
    4: {"ddp, flushed one by one": partial(ddp, flush="one by one")},
}


@pytest.mark.parametrize("ranks", CASES)
def test_every_case_on_every_rank(ranks):
    run_on_ranks(CASES[ranks], ranks, "cpu")
