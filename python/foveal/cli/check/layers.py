"""The checks of whole layers: in one process, and in each parallel layout against the same formulas."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

import foveal
from foveal.cli.check import formulas, operations, selections
from foveal.cli.check.trial import Check, Shares, Tensors, Trial, as_mask

_LENGTHS = 101, 0, 1, 49  # Their sum is a prime, which no number of ranks divides.
_WIDTH, _MOST_TENSOR_RANKS = 128, 8
_COMMON: dict[str, Any] = {
    "hidden_size": _WIDTH,
    "q_lora_rank": 64,
    "index_topk": 16,
    "index_n_heads": 32,
    "indexer_loss_coeff": 1.0,
    "indexer_loss_reduction": "sum",
}


class Layout(NamedTuple):
    """A layer on this rank, and how to put its results together again."""

    layer: Any
    call: Callable[..., Any]  # the layer, or a wrapper around it
    tokens: slice | Tensor = slice(None)  # this rank's
    token_group: Any = None  # the ranks that have the others
    is_striped: bool = False  # The loss, the weights' gradients and the selection are of `tokens` too.
    factor: float | None = None  # on the gradients of a data-parallel rank. The mean is 1.


Build = Callable[..., Any]
"""Makes the layer under test, with the groups that it is given."""


def _alone(build: Build, device: torch.device) -> Layout:
    layer = build()
    return Layout(layer, layer)


def _check_layer(
    trial: Trial, is_v4: bool, arrange: Callable[..., Layout] = _alone, mode: str = "sparse", **options: Any
) -> Shares:
    groups = max(_tensor_ranks(), 2) if arrange is not _alone else 2
    # The largest error among very few sinks would be a matter of luck.
    options = _COMMON | {"num_attention_heads": groups * max(8 // groups if is_v4 else 0, 2)} | options
    config: Any = (
        foveal.CSAConfig(**options, o_groups=groups, o_lora_rank=32, sliding_window=24)
        if is_v4
        else foveal.MLAConfig(**options)
    )
    kind = foveal.CompressedSparseAttention if is_v4 else foveal.AbsorbedMLA
    weights = {
        name: _weight(trial, name, x.shape) for name, x in kind(config, device="meta").state_dict().items()
    }

    def build(**groups: Any) -> Any:
        layer = kind(config, **groups, device=trial.device, dtype=trial.dtype)
        layer.load_state_dict(weights)
        layer.indexer_mode = mode
        return layer

    hidden, dout = trial.normal(2, sum(_LENGTHS), _WIDTH)
    layout = arrange(build, trial.device)
    actual, indices = _step(layout, hidden, dout, trial.offsets(0, *_LENGTHS).cumsum(0, dtype=torch.int32))

    documents, chosen = formulas.Documents(_LENGTHS, trial.device), None
    if indices is not None:
        keys = documents.block_ends(config.compress_ratio) if is_v4 else torch.arange(len(hidden))
        if is_v4:  # The layer counts the entries of each document from 0.
            indices = indices.where(
                indices < 0, indices + torch.searchsorted(keys, documents.starts)[:, None]
            )
        chosen = as_mask(indices, len(keys)) if mode == "sparse" else None
    formula = partial(formulas.csa_layer if is_v4 else formulas.mla_layer, config, documents, chosen)
    upstream = {"out": dout} | ({"loss": dout.new_ones(())} if config.has_indexer else {})
    expected = trial.expect(formula, weights | {"hidden": hidden}, upstream)
    shares = expected.shares(actual, but=("scores",) if layout.factor is None else ("scores", "dhidden"))
    if config.has_indexer:
        shares |= {"the selection": math.inf} if indices is None else expected.selection(indices)
    return shares


def _weight(trial: Trial, name: str, shape: torch.Size) -> Tensor:
    """Of such sizes that the scores are about 1, so that attention is far from uniform."""
    if name.endswith("norm.weight"):
        return 1 + trial.normal(*shape, std=0.2)
    return trial.normal(*shape, std=shape[1] ** -0.5 if "linear" in name else 0.5)


def _step(layout: Layout, hidden: Tensor, dout: Tensor, offsets: Tensor) -> tuple[Tensors, Tensor | None]:
    """The results and gradients of a training step, and its selection, as one process would have them."""
    layer, own = layout.layer, hidden[layout.tokens].clone().requires_grad_()
    out, loss, indices = layout.call(own, offsets, return_indices=True)
    total = (out.float() * dout[layout.tokens]).sum() + loss
    (total if layout.factor is None else total * layout.factor).backward()
    foveal.flush_weight_grads(layer)

    def summed(part: Tensor, group: Any) -> Tensor:
        total = part.detach().float().clone(memory_format=torch.contiguous_format)
        if group is not None:
            distributed.all_reduce(total, group=group)
        return total

    def of_all_tokens(rows: Any) -> Tensor:
        whole = rows.new_zeros(len(hidden), rows.shape[1])
        whole[layout.tokens] = rows.detach()
        return summed(whole, layout.token_group)

    stripes = layout.token_group if layout.is_striped else None
    results = {"out": of_all_tokens(out), "dhidden": of_all_tokens(own.grad), "loss": summed(loss, stripes)}
    for name, weight in layer.named_parameters():
        if (grad := weight.grad) is None:
            continue
        grad = grad.full_tensor() if hasattr(grad, "full_tensor") else grad
        if name in getattr(layer, "sharded_weights", ()):
            parts = [
                grad if rank == layer.tp.rank else torch.zeros_like(grad) for rank in range(layer.tp.size)
            ]
            grad = summed(torch.cat(parts, layer.sharded_weights[name]), layer.tp.group)
        results[f"d{name}"] = summed(grad, stripes)
    return results, of_all_tokens(indices).int() if layout.is_striped and indices is not None else indices


def _tensor_ranks() -> int:
    """If it can, it leaves several ranks for the mesh's other dimension."""
    ranks = distributed.get_world_size()
    sizes = [size for size in range(2, _MOST_TENSOR_RANKS + 1) if ranks % size == 0]
    return max([size for size in sizes if size < ranks] or sizes or [1])


@functools.lru_cache(1)
def _mesh_of(world: Any, device_type: str) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    shape = world.size() // _tensor_ranks(), _tensor_ranks()
    return init_device_mesh(device_type, shape, mesh_dim_names=("dp", "tp"))


def _mesh(device: torch.device) -> Any:
    return _mesh_of(distributed.group.WORLD, device.type)


def _factor(rank: int, ranks: int) -> float:
    """The gradients are right only if they are averaged, and yet no rank's are rounded."""
    return 1.0 if ranks == 1 or rank > 1 else 2.0 * rank


def _striped(build: Build, device: torch.device) -> Layout:
    world: Any = distributed.group.WORLD
    layer = build(cp_group=world)
    return Layout(layer, layer, slice(world.rank(), None, world.size()), world, is_striped=True)


def _striped_with_tp_group(build: Build, device: torch.device) -> Layout:
    cp, tp = (_mesh(device)[name].get_group() for name in ("dp", "tp"))
    layer = build(cp_group=cp, tp_group=tp)
    return Layout(layer, layer, slice(cp.rank(), None, cp.size()), cp, is_striped=True)


def _planned(build: Build, device: torch.device, parallelized: bool = False) -> Layout:
    group, layer = distributed.group.WORLD, build()
    if parallelized:
        group, layer = _mesh(device)["dp"].get_group(), foveal.parallelize(layer, _mesh(device)["tp"])
    offsets = torch.tensor([0, *_LENGTHS], device=device).cumsum(0)
    plan = foveal.ContextPlan(group, sum(_LENGTHS), causal=True, cu_seqlens=offsets, device=device)

    def call(own: Tensor, _: Tensor, **options: Any) -> Any:
        return layer(own, context=plan, **options)

    return Layout(layer, call, plan.positions, group, is_striped=True)


def _by_tp_group(build: Build, device: torch.device) -> Layout:
    layer = build(tp_group=_mesh(device)["tp"].get_group())
    return Layout(layer, layer)


def _replicated(build: Build, device: torch.device) -> Layout:
    layer, factor = build(), _factor(distributed.get_rank(), distributed.get_world_size())
    return Layout(layer, torch.nn.parallel.DistributedDataParallel(layer), factor=factor)


def _parallelized(build: Build, device: torch.device) -> Layout:
    layer = foveal.parallelize(build(), _mesh(device)["tp"])
    return Layout(layer, layer)


def _sliced_and_sharded(build: Build, device: torch.device) -> Layout:
    from torch.distributed.fsdp import fully_shard

    dp, tp = _mesh(device)["dp"], _mesh(device)["tp"]
    layer: Any = fully_shard(foveal.parallelize(build(), tp, sequence_parallel=True), mesh=dp)
    first, last = (
        sum(_LENGTHS) * rank // tp.size() for rank in (tp.get_local_rank(), tp.get_local_rank() + 1)
    )
    factor = _factor(dp.get_local_rank(), dp.size()) if dp.size() > 1 else None
    return Layout(layer, layer, slice(first, last), tp.get_group(), factor=factor)


def _sharded(build: Build, device: torch.device) -> Layout:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    world: Any = distributed.group.WORLD
    layer: Any = fully_shard(build(), mesh=DeviceMesh.from_group(world, device.type))
    return Layout(layer, layer, factor=_factor(world.rank(), world.size()))


def _flash_on_dtensors(trial: Trial) -> Shares:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh = _mesh(trial.device)

    def function(**inputs: Tensor) -> Tensors:
        whole = [DTensor.from_local(x, mesh, [Replicate()] * 2) for x in inputs.values()]
        q, k, v = [x.redistribute(mesh, [Shard(0), Shard(2)]) for x in whole]
        results: Any = foveal.flash_attn_func(q, k, v, causal=True, return_lse=True)
        return {"out": results[0].full_tensor(), "lse": results[1].full_tensor()}

    formula = partial(operations.flash_formula, visible=operations.ahead(trial) <= 0)
    return trial.compare(function, formula, operations.flash_inputs(trial, heads=2 * _tensor_ranks()))


def _own(plan: foveal.ContextPlan, x: Tensor) -> Tensor:
    """This rank's tokens of [B, S, ...], which gets the gradients of all ranks."""
    return plan.shard(plan.ranks.fan_out(x), 1)


def _whole(plan: foveal.ContextPlan, own: Tensor, dim: int) -> Tensor:
    zeros = own.new_zeros(*own.shape[:dim], plan.length, *own.shape[dim + 1 :])
    return plan.ranks.sum(zeros.index_copy(dim, plan.positions, own))


def _flash_in_stages(trial: Trial, order: str, masked: bool = False, by_heads: bool = False) -> Shares:
    inputs = operations.flash_inputs(trial)
    sink = {"learnable_sink": 3 + trial.normal(inputs["q"].shape[2])} if by_heads else {}
    length = min(x.shape[1] for x in inputs.values())
    visible = torch.ones(length, length, dtype=torch.bool, device=trial.device).tril()
    options: dict[str, Any] = {"causal": True, "max_remote_keys": length // 2, "device": trial.device}
    if masked:
        visible = trial.integers(2, 1, 1, length, length) > 0
        options |= {"causal": False, "mask": foveal.Mask.from_dense(visible)}
    plan = foveal.ContextPlan(distributed.group.WORLD, length, order=order, **options)
    if by_heads:  # as a call of a real size does
        plan.schedule.least_rows = 1

    def function(learnable_sink: Tensor | None = None, **inputs: Tensor) -> Tensors:
        q, k, v = (_own(plan, x) for x in inputs.values())
        shared = None if learnable_sink is None else plan.ranks.fan_out(learnable_sink.float())
        out, lse = foveal.context_parallel_attention(q, k, v, plan, learnable_sink=shared, return_lse=True)
        return {"out": _whole(plan, out, 1), "lse": _whole(plan, lse, 2)}

    formula = partial(operations.flash_formula, visible=visible)
    return trial.compare(function, formula, {name: x[:, :length] for name, x in inputs.items()} | sink)


def _sparse_in_stages(trial: Trial) -> Shares:
    inputs, offsets, indices, formula = selections.sparse_case(trial, 4, 12)
    options: dict[str, Any] = {"cu_seqlens": offsets, "max_remote_keys": len(indices), "device": trial.device}
    plan = foveal.ContextPlan(distributed.group.WORLD, len(indices), causal=True, **options)

    def function(learnable_sink: Tensor, **inputs: Tensor) -> Tensors:
        q, k, v = (_own(plan, x)[0] for x in inputs.values())
        sink, own = plan.ranks.fan_out(learnable_sink.float()), plan.shard(indices, 0)
        out, lse = foveal.sparse_attention(
            q, k, v, own, block_size=4, learnable_sink=sink, return_lse=True, context=plan
        )
        return {"out": _whole(plan, out[None], 1), "lse": _whole(plan, lse.T[None], 2)}

    return trial.compare(function, formula, inputs)


_MLA, _V4 = partial(_check_layer, is_v4=False), partial(_check_layer, is_v4=True)
_HEAVY = "heavily_compressed_attention"

CHECKS: dict[str, Check] = {
    "MLA layer: dense, expanded": partial(_MLA, index_topk=None, absorb=False),
    "MLA layer: dense, absorbed": partial(_MLA, index_topk=None, absorb=True),
    "MLA layer: sparse, both routes": partial(_MLA, expanded_tokens=64),
    "MLA layer: indexer warm-up": partial(_MLA, mode="warmup"),
    "V4 layer: window": partial(_V4, layer_type="sliding_attention"),
    "V4 layer: heavily compressed": partial(_V4, layer_type=_HEAVY, compress_rates={_HEAVY: 32}),
    "V4 layer: sparse": _V4,
    "V4 layer: indexer warm-up": partial(_V4, mode="warmup"),
}
_OF_GROUPS: dict[str, Check] = {
    "parallel: DDP, delayed gradients": partial(_MLA, arrange=_replicated, delay_wgrad_compute=True),
    "parallel: cp_group, sparse": partial(_MLA, arrange=_striped),
    "parallel: cp_group, expanded": partial(_MLA, arrange=_striped, index_topk=None, absorb=False),
    "parallel: ContextPlan, attention": partial(_flash_in_stages, order="balanced"),
    "parallel: ContextPlan, mask, zigzag": partial(_flash_in_stages, order="zigzag", masked=True),
    "parallel: ContextPlan, by heads, sink": partial(_flash_in_stages, order="balanced", by_heads=True),
    "parallel: ContextPlan, sparse attention": _sparse_in_stages,
    "parallel: ContextPlan, MLA": partial(_MLA, arrange=_planned),
    "parallel: ContextPlan, V4": partial(_V4, arrange=_planned),
    "parallel: tp_group": partial(_MLA, arrange=_by_tp_group),
    "parallel: cp_group and tp_group": partial(_MLA, arrange=_striped_with_tp_group),
}
_OF_DTENSORS: dict[str, Check] = {
    "parallel: FSDP2, delayed gradients": partial(_V4, arrange=_sharded, delay_wgrad_compute=True),
    "parallel: parallelize, MLA warm-up": partial(_MLA, arrange=_parallelized, mode="warmup"),
    "parallel: sequence and FSDP2, MLA": partial(_MLA, arrange=_sliced_and_sharded, delay_wgrad_compute=True),
    "parallel: sequence and FSDP2, V4": partial(_V4, arrange=_sliced_and_sharded),
    "parallel: ContextPlan and parallelize, V4": partial(_V4, arrange=partial(_planned, parallelized=True)),
    "parallel: flash attention on DTensors": _flash_on_dtensors,
}


def parallel_checks(device: torch.device, ranks: int) -> tuple[dict[str, Check], str | None]:
    """Those that can run on these ranks, and a phrase about those that cannot."""
    if ranks == 1:
        return {}, "the parallel layouts, which need: torchrun --nproc-per-node 2 -m foveal check"
    if device.type == "cuda" and distributed.get_backend() == "gloo":  # It crashes in DTensor's collectives.
        return _OF_GROUPS, "the layouts with DTensors, which need a GPU for each process"
    return _OF_GROUPS | _OF_DTENSORS, None
