"""Defers weight gradients, so that a pipeline schedule can send input gradients first.

A layer gets a handle from its queue at each call, and shows it to each `Linear`. In the backward those leave
their operands in the queue, under the handle. A flush multiplies them, and hands the result to autograd.
"""

import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from foveal.delay import guards, megatron, pipelining, wrappers
from foveal.delay._address import Addressable, find
from foveal.delay.flush import Microbatch, Product, discard, flush
from foveal.delay.handle import EagerHandle, MicrobatchHandle, TracedHandle
from foveal.torch_internals import backward_pass, call_after_backward, check_release, forward_pre_hooks

_NUMBERS = itertools.count()


class WeightGradQueue(Addressable):
    """A layer's micro-batches whose backward has run but whose flush has not. A copy of it is empty.

    It is a layer's `weight_grads`. `foveal.flush_weight_grads` has an example.
    """

    _waiting: dict[int, Microbatch]
    _layer: "weakref.ref[DelayingModule] | None"
    _snapshots: list[guards.Snapshot]  # of the layer's weights, while a micro-batch waits
    _backward_pass: int | None  # the latest that has reached the queue
    _in_stage: bool  # whether a pipeline stage flushes it

    def __init__(self) -> None:
        super().__init__()
        self._reset()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_waiting": {}, "_layer": None, "_snapshots": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset()

    @property
    def waiting(self) -> int:
        """How many micro-batches are in the queue."""
        return len(self._waiting)

    def new_handle(self, hidden: Tensor) -> MicrobatchHandle | None:
        """Stands for the micro-batch `hidden`, which takes no place in the queue until its backward runs.

        Returns:
            None if the gradients cannot wait in this call.
        """
        if torch.compiler.is_compiling():
            return TracedHandle(_new_handle(self.address.detach(), hidden.detach()))
        return EagerHandle(self, next(_NUMBERS)) if self._note_forward(compiled=False) else None

    def put(
        self,
        number: int,
        weight: Tensor,
        x: Tensor | None,
        dy: Tensor,
        slot: int | None,
        copy_dy: bool,
        as_gradient: Callable[[Tensor, Tensor], Tensor] | None = None,
        turn: int = 0,
    ) -> None:
        """Takes a projection's operands. A frozen weight has no `x`, and only holds the micro-batch's place.

        With a `slot`, the queue keeps a copy of `x`, which the micro-batch's projections of that slot share.
        """
        reducer = wrappers.reducer_of(weight)
        if self._backward_pass != (running := backward_pass()):
            self._begin_backward(number)
            self._backward_pass = running
        if x is not None and reducer is wrappers.NO_REDUCER and not self._in_stage:
            layer = self._owner()
            wrappers.warn_of_unknown_reducer(1 if layer is None else layer._ranks_of_one_replica())
        if (microbatch := self._waiting.get(number)) is None:
            microbatch = self._waiting[number] = Microbatch(self._waiting, number)
        if x is None:
            return
        x, dy = x.detach(), dy.detach()
        if slot is not None:
            copy = microbatch.input_copies.get(slot)
            x = microbatch.input_copies[slot] = x.clone() if copy is None else copy
        microbatch.products.append(
            Product(weight, reducer, x, dy.clone() if copy_dy else dy, as_gradient, turn)
        )

    def _reset(self) -> None:
        self._waiting, self._layer, self._snapshots = {}, None, []
        self._backward_pass, self._in_stage = None, False

    def _owner(self) -> "DelayingModule | None":
        return None if self._layer is None else self._layer()

    def _note_forward(self, compiled: bool) -> bool:
        """Makes the wrappers around the layer wait for the queue. Returns whether the gradients can wait."""
        check_release()
        enclosing = wrappers.enclosing(self)
        if any(caller is torch.cuda.make_graphed_callables for caller in enclosing):
            if compiled:
                raise RuntimeError(
                    "make_graphed_callables cannot take a compiled layer with delay_wgrad_compute, because "
                    "it asks autograd for every weight's gradient; turn delay_wgrad_compute off"
                )
            warnings.warn(
                "make_graphed_callables puts every weight's gradient in its one backward graph, so the "
                "graphed layer does not delay them, and backward_dw() has nothing to do",
                stacklevel=1,
            )
            return False
        self._compare_snapshots()
        wrappers.follow(enclosing, DelayingModule, compiled)
        for stage in pipelining.stages_among(enclosing):
            pipelining.flush_in_schedule(stage, _microbatches_in, _flush_in)
            self._in_stage = True
        return True

    def _begin_backward(self, number: int) -> None:
        guards.guard_optimizers()
        self._warn_if_stale(self._waiting.values())
        if len(self._waiting) >= guards.MOST_WAITING and number not in self._waiting:
            guards.warn_of_long_queue()
        call_after_backward(self._take_snapshots)

    def _take_snapshots(self) -> None:
        layer = self._owner() if self._waiting else None
        self._snapshots = [] if layer is None else guards.snapshots(layer)

    def _compare_snapshots(self) -> None:
        if guards.has_moved_on(self._snapshots):
            for product in _products(self._waiting.values()):
                product.stale = True

    def _warn_if_stale(self, microbatches: Iterable[Microbatch]) -> None:
        """Called as a backward or a flush begins, which will change the gradients."""
        self._compare_snapshots()
        self._snapshots = []
        if any(product.stale for product in _products(microbatches)):
            guards.warn_of_stale_microbatches()

    def _oldest(self, count: int | None) -> list[Microbatch]:
        return [each for each in list(self._waiting.values()) if not each.is_claimed()][:count]


class DelayingModule(nn.Module):
    """A layer whose projections can delay their weight gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.weight_grads = WeightGradQueue()
        self.weight_grads._layer = weakref.ref(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.weight_grads._owner() is None:  # A shallow copy shares the queue of its original.
            self.weight_grads._layer = weakref.ref(self)
        # Some pickles have these two as hooks, for which `make_graphed_callables` would refuse the layer.
        for key, hook in list(forward_pre_hooks(self).items()):
            if hook is megatron.await_weights or hook is pipelining.prepare_stages:
                del forward_pre_hooks(self)[key]

    def need_backward_dw(self) -> bool:
        """Whether the layer delays its gradients. The name is Transformer Engine's."""
        return getattr(getattr(self, "config", None), "delay_wgrad_compute", False)

    def backward_dw(self) -> None:
        """Computes the deferred weight gradients of the oldest queued micro-batch, if there is one."""
        _flush({self.weight_grads: self.weight_grads._oldest(1)})

    def _ranks_of_one_replica(self) -> int:
        """How many ranks hold the layer between them, and need no reduction of its gradients."""
        return 1

    def _prepare_frameworks(self) -> None:
        """Each forward needs this before it reads a weight, with or without the delay."""
        megatron.await_weights(self)
        if not torch.compiler.is_compiling() and pipelining.is_in_use():
            pipelining.prepare_stages(wrappers.enclosing(self.weight_grads))


def flush_weight_grads(model: nn.Module, microbatches: int | None = None) -> None:
    """Computes the deferred weight gradients of every layer, and adds them to `.grad` or `main_grad`.

    Call it before you clip, unscale or step.

    Args:
        model: A layer, or a model that holds some.
        microbatches: How many of each layer's oldest micro-batches to flush. The default is all.

    Example:
        ```python
        import torch, foveal

        config = foveal.MLAConfig(hidden_size=64, num_attention_heads=2, q_lora_rank=32)
        config.delay_wgrad_compute = True
        layer = foveal.AbsorbedMLA(config)
        layer(torch.randn(8, 64))[0].sum().backward()
        foveal.flush_weight_grads(layer)
        assert layer.linear_proj.weight.grad is not None
        ```
    """
    if microbatches is not None:
        if not isinstance(microbatches, Integral) or isinstance(microbatches, bool):
            raise TypeError(f"microbatches must be an integer, got {microbatches!r}")
        if microbatches < 0:
            raise ValueError(f"microbatches is {microbatches}; expected at least 0")
    _flush({queue: queue._oldest(microbatches) for queue in _queues(model)})


def discard_weight_grads(model: nn.Module) -> None:
    """Drops the deferred weight gradients of every layer, after an abandoned step. It leaves `.grad` alone.

    Args:
        model: A layer, or a model that holds some.

    Example:
        ```python
        import torch, foveal

        config = foveal.MLAConfig(hidden_size=64, num_attention_heads=2, q_lora_rank=32)
        config.delay_wgrad_compute = True
        layer = foveal.AbsorbedMLA(config)
        layer(torch.randn(8, 64))[0].sum().backward()
        foveal.discard_weight_grads(layer)
        assert layer.weight_grads.waiting == 0
        ```
    """
    microbatches = _microbatches_in(model)
    discard(microbatches)
    for queue in _queues(model):
        queue._take_snapshots()
    if any(product.captured for product in _products(microbatches)):
        guards.warn_of_captured_microbatches()


def _flush(due: dict[WeightGradQueue, list[Microbatch]]) -> None:
    for queue, microbatches in due.items():
        queue._warn_if_stale(microbatches)
        if any(product.missed_scaling for product in _products(microbatches)):
            guards.warn_of_missed_scaling()
    flush(itertools.chain(*due.values()))
    for queue in due:
        queue._take_snapshots()


def _flush_in(model: nn.Module, chosen: list[Microbatch]) -> None:
    due = set(chosen)
    _flush({queue: [each for each in queue._oldest(None) if each in due] for queue in _queues(model)})


def _queues(model: nn.Module) -> list[WeightGradQueue]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return [module for module in model.modules() if isinstance(module, WeightGradQueue)]


def _microbatches_in(model: nn.Module) -> list[Microbatch]:
    return [microbatch for queue in _queues(model) for microbatch in queue._oldest(None)]


def _products(microbatches: Iterable[Microbatch]) -> list[Product]:
    return [product for microbatch in list(microbatches) for product in microbatch.products]


@torch.library.custom_op("foveal::draw_ticket", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _new_handle(address: Tensor, hidden: Tensor) -> Tensor:
    """`hidden` keeps the compiler from merging two calls of one layer."""
    if (queue := find(address)) is not None:
        queue._note_forward(compiled=True)
    return torch.tensor([*address.tolist(), next(_NUMBERS)], dtype=address.dtype, device="cpu")


@_new_handle.register_fake
def _(address: Tensor, hidden: Tensor) -> Tensor:
    return address.new_empty(2)


@torch.library.custom_op("foveal::after_ticket", mutates_args=())
def after_handle(tensor: Tensor, ticket: Tensor) -> Tensor:
    """A copy for which a compiled graph needs the handle.

    A handle that no output needs is made by each backward instead, out of sight of the layer's callers.
    """
    return tensor.clone()


after_handle.register_fake(lambda tensor, ticket: torch.empty_like(tensor))
