"""The operators that work on each token by itself: norms, rotations and the loss's weights."""

from torch import Tensor

from foveal.ops._operator import Arguments, Grads, check_count, empty_like, floats, operator, zeros_like

_NORM = "x, weight, bias, rotation, mask, int kind, width, eps, rope_start, interleaved"


@operator(
    "rope_table(position_ids, Tensor starts, Tensor ends, int dim, "
    "theta, factor, original_length, beta_fast, beta_slow, amplitude, ...) -> rotation"
)
def rope_table(call: Arguments) -> Tensor:
    check_count("dim", call.dim)
    return floats(call.ends, call.ends.shape, [call.dim])


@operator("loss_weights(mask, coefficient, mean, ...) -> weights")
def loss_weights(call: Arguments) -> Tensor:
    return floats(call.mask, call.mask.shape)


@operator(
    "rope(x, rotation, mask, start, interleaved, inverse) -> y",
    function="norm_rope_forward",
    renamed={"start": "rope_start"},
    unsaved=("x", 0),
)
def rope(call: Arguments) -> Tensor:
    return empty_like(call.x)


@rope.gradients("x")
def _rope_gradients(call: Arguments, _: tuple, result_grads: tuple) -> Grads:
    return [rope.given(call, x=result_grads[0], inverse=not call.inverse)]


@operator("rope_into(y, x, rotation, interleaved) -> ()", function="norm_rope_forward")
def rope_into(_: Arguments) -> None:
    """`y` may be `x`."""


@operator(f"norm_rope_forward({_NORM}) -> y", unsaved=(0,))
def norm(call: Arguments) -> Tensor:
    return empty_like(call.x)


@operator(f"norm_rope_backward(dy, {_NORM}) -> (dx, dweight, dbias)")
def _norm_backward(call: Arguments) -> Grads:
    return empty_like(call.x), zeros_like(call.weight), zeros_like(call.bias)


@norm.gradients("x", "weight", "bias")
def _norm_gradients(call: Arguments, _: tuple, result_grads: tuple) -> Grads:
    return _norm_backward(*result_grads, *call)
