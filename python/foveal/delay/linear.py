"""A projection whose weight gradient can be deferred."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.library import EffectType

from foveal.delay._address import Addressable, find
from foveal.delay._products import (
    add_weight_gradient,
    input_gradient,
    main_grad_of,
    output,
    stand_in_gradient,
    weight_gradient,
)
from foveal.delay.handle import EagerHandle, MicrobatchHandle, TracedHandle
from foveal.delay.wrappers import check_main_grad_is_reduced
from foveal.ops._operator import autocast, exports_gradients
from foveal.torch_internals import backward_has_inputs, backward_will_run, base_of


class Linear(Addressable, nn.Linear):
    """`nn.Linear` without a bias. Given a handle, its backward leaves the weight gradient in that queue.

    Now or later, the gradient is the same GEMM. If the weight has a `main_grad`, it is added there.
    The layers make their projections of this class, and pass the handle of each call as `ticket`.

    Args:
        in_features, out_features: The weight is [out_features, in_features].
        std: The standard deviation of the initial weights, which are normal.
        device, dtype: Those of the weight.

    Example:
        ```python
        import torch, foveal

        assert foveal.layers.Linear(8, 4, std=0.02)(torch.randn(3, 8)).shape == (3, 4)
        ```
    """

    # For a subclass whose weight is no plain tensor: makes its gradient from the weight and a plain product.
    _as_gradient: Callable[[Tensor, Tensor], Tensor] | None = None
    # If that is a collective, a flush runs it in this turn. Compiled ranks may queue in different orders.
    _turn = 0

    def __init__(
        self, in_features: int, out_features: int, *, std: float, device: Any = None, dtype: Any = None
    ) -> None:
        self.std = std
        super().__init__(in_features, out_features, bias=False, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], None]) -> None:
        """Calls `hook` when the weight has got a gradient, delayed or not. Megatron looks for this name."""
        self.weight.register_post_accumulate_grad_hook(lambda _: hook())

    def forward(self, x: Tensor, ticket: MicrobatchHandle | None = None) -> Tensor:
        weight, handle = self.weight, ticket
        plain = self._plain(weight)
        rows, operand = autocast(x.flatten(0, -2) if x.dim() > 1 else x[None], plain.detach())
        if rows.dtype != operand.dtype or rows.device != operand.device:
            raise TypeError(
                f"the input is {x.dtype} on {x.device}, but the weight is {weight.dtype} on {weight.device}"
            )
        if exports_gradients():
            return nn.functional.linear(x, plain, self.bias)
        if (
            torch.is_grad_enabled()
            and weight.requires_grad
            and getattr(weight, "main_grad", None) is not None
        ):
            check_main_grad_is_reduced()
        if not (torch.is_grad_enabled() and (weight.requires_grad or x.requires_grad)):
            y = output(rows, operand)
        elif handle is None or not weight.is_leaf:  # No reducer would wait for what a weight is made from.
            y = _Immediate.apply(rows, operand, plain, main_grad_of(weight))
        else:
            source = x if rows.dtype == x.dtype else rows  # A cast is this projection's own.
            y = self._delayed(rows, operand, weight, handle, handle.slot(source))
        return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])

    def _plain(self, weight: Tensor) -> Tensor:
        """What this rank multiplies by."""
        return weight

    def _delayed(
        self, rows: Tensor, operand: Tensor, weight: Tensor, handle: MicrobatchHandle, slot: int
    ) -> Tensor:
        if isinstance(handle, TracedHandle):
            return _DelayedInGraph.apply(rows, operand, self.address, handle.name, weight.requires_grad, slot)
        assert isinstance(handle, EagerHandle)
        handle.delays |= weight.requires_grad
        put = partial(
            handle.queue.put,
            handle.number,
            weight,
            slot=None if handle.owns_input(rows) else slot,
            copy_dy=not handle.owns_output_gradient(self),
            as_gradient=self._as_gradient,
            turn=self._turn,
        )
        return _Delayed.apply(rows, operand, self.address, self, weight.requires_grad, put)


def project(module: nn.Module, x: Tensor, handle: MicrobatchHandle | None) -> Tensor:
    """Calls a layer's projection. One that the user has wrapped or replaced, for LoRA say, does not wait."""
    return module(x, handle) if handle is not None and isinstance(module, Linear) else module(x)


def refuse_named_weights(layer: nn.Module, results: Iterable[Tensor]) -> None:
    """Makes a backward through the results raise if its `inputs` name a weight of the layer.

    The caller then means to train the layer, but autograd would pass over the delayed projections.
    """

    def check(_: Any) -> None:
        if backward_has_inputs() and any(map(_is_asked_for, layer.parameters())):
            raise RuntimeError(
                "with delay_wgrad_compute, a layer's weights cannot be named in `inputs`, as the delayed "
                "ones would get nothing; call backward() without it, and then backward_dw()"
            )

    for result in results:
        # A view that is changed in place loses its own node.
        node = (result if (base := base_of(result)) is None else base).grad_fn
        if node is not None:
            node.register_prehook(check)


class _Immediate(torch.autograd.Function):
    """`operand` is the weight, detached and in the dtype of the product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, operand: Tensor, weight: Tensor, main_grad: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, operand)
        ctx.dtype, ctx.main_grad = weight.dtype, main_grad
        ctx.weight = None if main_grad is None else weight
        return output(x, operand)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, operand = ctx.saved_tensors
        # A zero-bubble schedule runs this twice, and asks for one of the two gradients each time.
        for_x, for_weight = (_demand(ctx, index) for index in (0, 2))
        dx = input_gradient(dy, operand) if for_x != "none" else None
        if for_weight == "none":
            return dx, None, None, None
        if ctx.main_grad is None or for_weight == "returned":
            return dx, None, weight_gradient(x, dy, ctx.dtype), None
        add_weight_gradient(ctx.main_grad, x, dy)
        return dx, None, stand_in_gradient(ctx.weight), None


class _Delayed(torch.autograd.Function):
    """The weight stays out of the graph, or its hooks would take it for ready. The address stands in."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, operand: Tensor, address: Tensor, linear: Linear, trains: bool, put: Callable
    ) -> Tensor:
        ctx.linear, ctx.put = linear, put
        ctx.save_for_backward(x if trains else None, operand)
        return output(x, operand)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, operand = ctx.saved_tensors
        # A backward that is asked for certain gradients alone leaves the others as they are.
        if ctx.linear.backward_reaches_all_leaves():
            ctx.put(x, dy)
        dx = input_gradient(dy, operand) if ctx.needs_input_grad[0] else None
        return dx, None, None, None, None, None


class _DelayedInGraph(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, operand: Tensor, address: Tensor, handle: Tensor, trains: bool, slot: int
    ) -> Tensor:
        ctx.slot = slot
        ctx.save_for_backward(x if trains else None, operand, address, handle)
        return output(x, operand)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, operand, address, handle = ctx.saved_tensors
        dx = input_gradient(dy, operand) if ctx.needs_input_grad[0] else None
        return dx, None, _enqueue_copies(address, _in_backward(handle), x, dy, ctx.slot), None, None, None


def _demand(ctx: Any, index: int) -> str:
    if not ctx.needs_input_grad[index]:
        return "none"
    return "passed on" if torch.compiler.is_compiling() else _demand_at(ctx.next_functions[index][0])


def _demand_at(node: Any) -> str:
    """What the running backward does with a gradient that goes to this node."""
    try:
        return "passed on" if backward_will_run(node) else "none"
    except RuntimeError:  # It refuses to answer for a leaf whose gradient `autograd.grad` is to return.
        return "returned"


def _is_asked_for(weight: Tensor) -> bool:
    if not weight.requires_grad:
        return False
    return _demand_at(torch.autograd.graph.get_gradient_edge(weight).node) != "none"


@torch.library.custom_op("foveal::in_backward", mutates_args=())
def _in_backward(ticket: Tensor) -> Tensor:
    """The handle, which the compiler cannot have before the backward, because of the declared effect.

    It would else move an enqueue into the forward if `dy` depended on no output's gradient, as under a loss
    coefficient of 0. An effect on the enqueue itself would hide its tag from the search for CUDA graphs.
    """
    return ticket.clone()


_in_backward.register_fake(lambda ticket: torch.empty_like(ticket))
_in_backward.register_effect(EffectType.ORDERED)


@torch.library.custom_op("foveal::enqueue_weight_grad", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _enqueue_copies(
    address: Tensor, ticket: Tensor, x: Tensor | None, dy: Tensor, slot: int | None = None
) -> Tensor:
    """Returns the address's gradient. The operands are copied because a compiled graph reuses its buffers."""
    if slot is None and x is not None:  # It shares its copy with no other projection.
        x = x.clone()
    linear, queue, number = find(address), find(ticket), int(ticket[1])
    if linear is not None and queue is not None and linear.backward_reaches_all_leaves():
        queue.put(
            number,
            linear.weight,
            x,
            dy,
            slot,
            copy_dy=True,
            as_gradient=linear._as_gradient,
            turn=linear._turn,
        )
    return torch.zeros_like(address)


@_enqueue_copies.register_fake
def _(address: Tensor, ticket: Tensor, x: Tensor | None, dy: Tensor, slot: int | None = None) -> Tensor:
    return torch.empty_like(address)
