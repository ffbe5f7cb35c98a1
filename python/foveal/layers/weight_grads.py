"""Weight gradients that wait, so that a pipeline schedule can send input gradients first.

A layer draws a ticket from its queue at each call, and shows it to each `Linear`. In the backward those leave
their operands in the queue, under the ticket. A flush multiplies them, and hands the result to autograd.
"""

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from foveal.layers._address import Addressable
from foveal.layers._checks import check_size
from foveal.layers._data_parallel import note_delayed_forward, replica_of
from foveal.layers._products import add_weight_gradient, main_grad_of, weight_gradient


class EagerTicket(NamedTuple):
    queue: "WeightGradQueue"
    number: int
    witness: Tensor | None


Ticket = EagerTicket | Tensor
"""Names a micro-batch. In a compiled graph it is a tensor of the queue's address and the number."""

_NUMBERS = itertools.count()
_QUEUES_IN_USE: weakref.WeakSet["WeightGradQueue"] = weakref.WeakSet()


@dataclass(eq=False)
class _Product:
    """The operands of one weight gradient."""

    microbatch: tuple["WeightGradQueue", int]
    weight: Tensor
    x: Tensor
    dy: Tensor

    def __post_init__(self) -> None:
        self.arrival = next(_NUMBERS)
        self.backward_pass = torch._C._current_graph_task_id()
        self.versions = self.x._version, self.dy._version

    def check(self) -> None:
        main_grad_of(self.weight)
        if replica := replica_of(self.weight):
            replica.check(self.weight)
        names = ("input", "output's gradient")
        for name, operand, version in zip(names, (self.x, self.dy), self.versions, strict=True):
            if operand._version != version:
                raise RuntimeError(
                    f"a projection's {name} was changed in place while its weight gradient was waiting; "
                    "change it after backward_dw(), or give the step up with discard_weight_grads(model)"
                )

    def operands(self) -> tuple[Tensor, Tensor]:
        if type(self.x) is Tensor and self.x.is_cuda:  # They are freed next, and may be another stream's.
            for operand in (self.x, self.dy):
                operand.record_stream(torch.cuda.current_stream(operand.device))
        return self.x, self.dy


class WeightGradQueue(Addressable):
    """The micro-batches of one layer whose backward has run, in that order. A copy of it is empty."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: dict[int, list[_Product]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_waiting": {}}

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def ticket(self, hidden: Tensor, witness: Tensor | None = None) -> Ticket:
        """Stands for the micro-batch `hidden`. It takes no place in the queue until its backward runs.

        `witness` is a weight of the layer that does not wait, and shows whether a backward asks for weights.
        """
        if torch.compiler.is_compiling():
            return _draw_ticket(self.address.detach(), hidden.detach())
        note_delayed_forward(DelayingModule, compiled=False)
        return EagerTicket(self, next(_NUMBERS), witness)

    def put(self, number: int, weight: Tensor, x: Tensor | None, dy: Tensor) -> None:
        """A frozen weight has no `x`, and only holds the micro-batch's place."""
        guard_optimizers()
        _QUEUES_IN_USE.add(self)
        products = self._waiting.setdefault(number, [])
        if x is not None:
            products.append(_Product((self, number), weight, x.detach(), dy))
            if replica := replica_of(weight):
                replica.awaited.discard(id(weight))


class DelayingModule(nn.Module):
    """A layer whose projections can delay their weight gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.weight_grads = WeightGradQueue()

    def backward_dw(self) -> None:
        """Computes the weight gradients of the oldest waiting micro-batch, if there is one."""
        _flush([self.weight_grads], 1)


def flush_weight_grads(model: nn.Module, microbatches: int | None = None) -> None:
    """Computes the weight gradients of so many of the oldest micro-batches in every layer; by default all."""
    if microbatches is not None:
        check_size("microbatches", microbatches, least=0)
    _flush(_queues(model), microbatches)


def discard_weight_grads(model: nn.Module) -> None:
    """Drops all that waits in every layer, and leaves the gradients as they are."""
    for queue in _queues(model):
        queue._waiting.clear()


def _queues(model: nn.Module) -> list[WeightGradQueue]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return [module for module in model.modules() if isinstance(module, WeightGradQueue)]


def _flush(queues: Iterable[WeightGradQueue], microbatches: int | None) -> None:
    due = [(queue, number) for queue in queues for number in itertools.islice(queue._waiting, microbatches)]
    for queue, number in due:
        for product in queue._waiting[number]:
            product.check()

    # Autograd sums what one backward gives a tied weight before it adds that to `.grad`, and so must we.
    groups: dict[tuple[int, int], list[_Product]] = {}
    for product in sorted((p for q, n in due for p in q._waiting.pop(n)), key=lambda p: p.arrival):
        groups.setdefault((id(product.weight), product.backward_pass), []).append(product)
    replicated = any(replica_of(products[0].weight) for products in groups.values())
    to_come = Counter(weight for weight, _ in groups) + Counter(_waiting_weights() if replicated else ())
    try:
        for (weight, _), products in groups.items():
            to_come[weight] -= 1
            _accumulate(products, more_wait=to_come[weight] > 0)
    except BaseException:
        _put_back(due, itertools.chain(*groups.values()))
        raise


def _put_back(due: list[tuple[WeightGradQueue, int]], products: Iterable[_Product]) -> None:
    """Finished micro-batches take their places again too, so that the same call completes a failed flush."""
    for queue, number in reversed(due):
        queue._waiting = {number: []} | queue._waiting
    for product in products:
        queue, number = product.microbatch
        queue._waiting[number].append(product)


def _waiting_weights() -> set[int]:
    return {id(p.weight) for queue in _QUEUES_IN_USE for batch in queue._waiting.values() for p in batch}


@torch.inference_mode(False)
def _accumulate(products: list[_Product], more_wait: bool) -> None:
    """Takes each product off the list once it has been added, whatever fails afterwards."""
    weight = products[0].weight
    if not weight.requires_grad:  # It has been frozen since, and autograd would pass it over too.
        products.clear()
        return
    with torch.enable_grad():
        root = _Flush.apply(weight, products)
    replica = replica_of(weight)
    before = _grad_state(weight)
    try:
        if replica is None or not (more_wait or id(weight) in replica.awaited):
            torch.autograd.backward(root, weight.new_empty(0))
        else:  # DDP listens at the accumulator, and must hear only of the last part.
            (grad,) = torch.autograd.grad(root, weight, weight.new_empty(0))
            weight.grad = grad if weight.grad is None else weight.grad.add_(grad)
    except BaseException:
        if _grad_state(weight) != before:  # It was a hook on the finished gradient that failed.
            products.clear()
        raise
    products.clear()


def _grad_state(weight: Tensor) -> tuple[int, int] | None:
    return None if weight.grad is None else (id(weight.grad), weight.grad._version)


class _Flush(torch.autograd.Function):
    """Computes a gradient inside autograd, which then takes it without a copy and runs every kind of hook."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, products: list[_Product]) -> Tensor:
        ctx.products = products
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None]:
        products: list[_Product] = ctx.products
        weight = products[0].weight
        if (main_grad := main_grad_of(weight)) is not None:
            while products:
                add_weight_gradient(main_grad, *products[0].operands())
                del products[0]
            return None, None
        grads = (weight_gradient(*product.operands(), weight.dtype) for product in products)
        return functools.reduce(Tensor.add_, grads), None


@functools.cache
def guard_optimizers() -> None:
    """From now on, no optimizer steps while one of its weights waits."""
    register_optimizer_step_pre_hook(_guard_step)


def _guard_step(optimizer: torch.optim.Optimizer, arguments: tuple, options: dict) -> tuple[tuple, dict]:
    """A closure runs its backward inside the step, so the check is repeated after it."""
    _refuse_early_step(optimizer)

    def guarded(closure: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
        loss = closure(*inputs, **named)
        _refuse_early_step(optimizer)
        return loss

    if callable(options.get("closure")):
        options = options | {"closure": functools.partial(guarded, options["closure"])}
    elif len(arguments) == 2 and callable(arguments[1]):
        arguments = arguments[0], functools.partial(guarded, arguments[1])
    return arguments, options


def _refuse_early_step(optimizer: torch.optim.Optimizer) -> None:
    waiting = _waiting_weights()
    if waiting and any(
        id(weight) in waiting for group in optimizer.param_groups for weight in group["params"]
    ):
        raise RuntimeError(
            "the optimizer cannot step while weight gradients are waiting: call backward_dw() for each "
            "micro-batch, or foveal.flush_weight_grads(model); foveal.discard_weight_grads(model) drops them"
        )


@torch.library.custom_op("foveal::draw_ticket", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _draw_ticket(address: Tensor, hidden: Tensor) -> Tensor:
    """`hidden` keeps the compiler from merging two calls of one layer."""
    note_delayed_forward(DelayingModule, compiled=True)
    return torch.tensor([*address.tolist(), next(_NUMBERS)], dtype=address.dtype, device="cpu")


@_draw_ticket.register_fake
def _(address: Tensor, hidden: Tensor) -> Tensor:
    return address.new_empty(2)
