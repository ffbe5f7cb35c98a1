"""Makes a function of the C++ library behave as a PyTorch operator.

Plain eager tensors go straight to the library, through an `autograd.Function` if they need gradients.
Everything else (compilation, fake and meta tensors, subclasses, dispatch modes) goes through an operator
registered as `torch.ops.foveal.<name>`, which is several times slower to call. Both ways run the same code.
DTensors are first taken apart, by the operator's rule in `sharding`.
"""

import contextlib
import re
from collections import namedtuple
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from operator import itemgetter
from typing import Any

import torch
import tvm_ffi
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from foveal.ops._schema import make_schema
from foveal.ops.sharding import RULES, call_on_shards, is_dtensor
from foveal.torch_internals import (
    FakeTensor,
    increment_versions,
    is_any_autocast_enabled,
    is_exporting,
    is_in_forward_ad,
    is_intercepted,
    is_lazy_zero,
    schema_of,
)

Arguments = Any
"""The arguments of one call of an operator, as a named tuple."""

Grads = Sequence[Tensor | None]

Gradients = Callable[[Arguments, tuple, tuple], Grads]
"""Maps (arguments, results, gradients of the results or None) to the gradients of some arguments."""

_REGISTRY = torch.library.Library("foveal", "DEF")
_LONGEST_AXIS = 2**30 - 1024  # the library's limit
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat)
_ACCEPTED_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "Tensor": ((Tensor,), "a tensor"),
    "float": ((Real, *_SYMBOLIC_TYPES), "a number"),
    "int": ((Integral, torch.SymInt), "an integer"),
    "bool": ((Integral,), "True or False"),
    "str": ((str,), "a string"),
}

determinism_is_required = torch.are_deterministic_algorithms_enabled


class _Layout:
    """Where the tensors are among a call's arguments, and which of them are saved for the backward."""

    def __init__(self, tensors: list[int], unsaved: Sequence[int]) -> None:
        self.saved = [i for i in tensors if i not in unsaved]
        self.tensors_of, self.saved_of = _picker(tensors), _picker(self.saved)


class Operator:
    """One operation, made by the decorator `operator`."""

    def __init__(
        self,
        signature: str,
        function: str | None,
        renamed: Mapping[str, str],
        unsaved: Sequence[str | int],
        allocate: Callable[[Arguments], Any],
    ) -> None:
        schema, self._result_count, self._native = make_schema(signature, function, renamed)
        _REGISTRY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        name, _, overload = signature.partition("(")[0].partition(".")
        self.registered = getattr(getattr(torch.ops.foveal, name), overload or "default")
        self._parameters = schema_of(self.registered).arguments
        self._names = [parameter.name for parameter in self._parameters]
        defaults = [each.default_value for each in self._parameters if each.has_default_value()]
        self._arguments: Any = namedtuple("Arguments", self._names, defaults=defaults)  # type: ignore[misc]
        self._tensors = [i for i, parameter in enumerate(self._parameters) if "Tensor" in str(parameter.type)]
        self._written = [i for i, parameter in enumerate(self._parameters) if parameter.is_write]
        self._can_be_deterministic = "deterministic" in self._names
        self._unsaved = [i for i in self._tensors if self._names[i] in unsaved]
        self._options = [i for i in range(len(self._names)) if i not in self._tensors]
        self._options_of = _picker(self._options)
        self._unsaved_results = [each for each in unsaved if isinstance(each, int)]
        self._allocate = allocate
        self._sharding = RULES.get(name)
        self._defaults = dict(zip(reversed(self._names), reversed(defaults), strict=False))
        self._gradients: Gradients | None = None
        self._differentiable: list[int] = []
        # By the types of a plain eager call's arguments. These layouts leave out the tensors that are None.
        self._layouts: dict[tuple[type, ...], _Layout] = {}

        # Autograd spends time on each argument, so it gets only the tensors, and the rest in one tuple.
        def forward(ctx: Any, call: tuple[_Layout, tuple], *tensors: Tensor) -> Any:
            layout, arguments = call
            results = self._run(arguments, tensors)
            self._save(layout, ctx, arguments, results)
            return results

        def backward(ctx: Any, *result_grads: Tensor | None) -> tuple[Tensor | None, ...]:
            grads, (layout, _) = self._backward(ctx, *result_grads), ctx.call
            return None, *layout.tensors_of(grads)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        node: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
        # Function.apply adds only what torch.func needs, and those calls take the registered operator.
        self._run_with_autograd = super(torch.autograd.Function, node).apply  # type: ignore[misc]

        _REGISTRY.impl(self.registered, self._run_dispatched, "CompositeExplicitAutograd")
        torch.library.register_fake(self.registered, self._run_fake, lib=_REGISTRY)
        if not self._written:
            save = partial(self._save, _Layout(self._tensors, self._unsaved))
            torch.library.register_autograd(
                self.registered, self._backward, setup_context=save, lib=_REGISTRY
            )

    def gradients(self, *names: str) -> Callable[[Gradients], Gradients]:
        """Decorates the backward formula, which returns the gradients of the arguments `names`.

        It is not called if no result has a gradient. Differentiating an operator without one raises an error.
        """

        def register(formula: Gradients) -> Gradients:
            self._gradients, self._differentiable = formula, [self._names.index(name) for name in names]
            return formula

        return register

    def flops(self, formula: Callable[[Arguments, Any], int]) -> Callable[[Arguments, Any], int]:
        """Decorates what `FlopCounterMode` counts for a call, as a function of its arguments and results."""

        def count(*arguments: Any, out_val: Any = None, **named: Any) -> int:
            return formula(self._arguments(*arguments, **named), out_val)

        register_flop_formula(self.registered.overloadpacket, get_raw=True)(count)
        return formula

    def given(self, arguments: Arguments, **more: Any) -> Any:
        """Calls this operator with `more`, and with those of another operator's `arguments` that it takes."""
        named = arguments._asdict() | more
        return self.call(tuple([named[name] for name in self._names]))

    def check(self, *arguments: Any) -> None:
        """Raises what a call would for its types, shapes and options, and computes nothing."""
        if not torch.compiler.is_compiling():
            call = self._arguments(*arguments)
            self._check_types(call)
            self._validate(self._arguments(*map(_without_memory, call)))

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if named or len(arguments) != len(self._names):
            if torch.compiler.is_dynamo_compiling():
                if named or self._sharding is None:
                    return self.registered(*arguments, **named)
                return self.call((*arguments, *[self._defaults[n] for n in self._names[len(arguments) :]]))
            arguments = self._arguments(*arguments, **named)
        return self.call(arguments)

    def call(self, arguments: tuple) -> Any:
        """The quickest way to call the operator: with all arguments in order, even those with defaults."""
        if torch.compiler.is_dynamo_compiling():
            return self._dispatch(arguments)
        if is_in_forward_ad():
            self._refuse_tangents(arguments)
        signature = tuple(map(type, arguments))
        layout = self._layouts.get(signature)
        if layout is None:
            self._check_types(arguments)
            if any(issubclass(t, (Tensor, *_SYMBOLIC_TYPES)) and t not in _PLAIN_TYPES for t in signature):
                return self._dispatch(arguments)
            present = [i for i in self._tensors if arguments[i] is not None]
            layout = self._layouts[signature] = _Layout(present, self._unsaved)
        if is_intercepted():
            return self.registered(*arguments)

        tensors, requires_grad = layout.tensors_of(arguments), False
        for tensor in tensors:
            # The dispatcher gives memory to lazy negations, and to the lazy zeros that autograd makes.
            if tensor.is_meta or tensor.is_neg() or is_lazy_zero(tensor):
                return self.registered(*arguments)
            requires_grad = requires_grad or tensor.requires_grad
        if requires_grad and torch.is_grad_enabled():
            return self._run_with_autograd((layout, arguments), *tensors)
        return self._run(arguments, tensors)

    def _dispatch(self, arguments: tuple) -> Any:
        if self._sharding is not None and any(is_dtensor(value) for value in arguments):
            return call_on_shards(self._sharding, self.call, dict(zip(self._names, arguments, strict=True)))
        return self.registered(*arguments)

    def _refuse_tangents(self, arguments: tuple) -> None:
        """PyTorch would drop them in silence, and report a derivative of zero."""
        tangents = (forward_ad.unpack_dual(x).tangent for x in arguments if isinstance(x, Tensor))
        if self._gradients is not None and any(tangent is not None for tangent in tangents):
            raise NotImplementedError(f"{self.registered.name()} does not support forward-mode AD")

    def _check_types(self, arguments: tuple) -> None:
        for parameter, value in zip(self._parameters, arguments, strict=True):
            optional = isinstance(parameter.type, torch.OptionalType)
            types, wanted = _ACCEPTED_TYPES[
                str(parameter.type.getElementType() if optional else parameter.type)
            ]
            if not (isinstance(value, types) or (optional and value is None)):
                wanted += " or None" if optional else ""
                raise TypeError(f"{parameter.name} must be {wanted}, got {torch.typename(value)}")

    def _run_dispatched(self, *given: Any) -> Any:
        arguments = self._arguments(*given)  # The dispatcher leaves out the last ones if they are defaults.
        return self._run(arguments, [arguments[i] for i in self._tensors if arguments[i] is not None])

    def _run(self, values: tuple, tensors: Iterable[Tensor]) -> Any:
        # Python unpacks the plain tuple faster than the named one.
        arguments = tuple.__new__(self._arguments, values)
        if self._can_be_deterministic and determinism_is_required():
            values = arguments = arguments._replace(deterministic=True)
        try:
            for tensor in tensors:
                if tensor.storage_offset():
                    self._refuse_if_freed(tensor, arguments)
            results = self._allocate(arguments)
            if self._written:
                self._write(arguments)
            else:
                self._launch(values, (results,) if self._result_count == 1 else results)
        except (RuntimeError, TypeError, BufferError, OverflowError) as error:
            # What fails before the library has checked the arguments does not name the one at fault.
            self._refuse_inconvertible(arguments)
            if isinstance(error, RuntimeError):  # A wrong size may have made a result too large to allocate.
                self._validate(self._arguments(*map(_without_memory, arguments)))
            raise
        return results

    def _refuse_if_freed(self, view: Tensor, arguments: tuple) -> None:
        """The library notices freed storage by a null address, which a view with an offset does not have."""
        if view.untyped_storage().nbytes() == 0 and view.numel() > 0:
            name = next(name for name, value in zip(self._names, arguments, strict=True) if value is view)
            raise ValueError(
                f"{name} has shape {list(view.shape)} but no memory; its storage must be allocated"
            )

    def _refuse_inconvertible(self, arguments: tuple) -> None:
        for name, value in zip(self._names, arguments, strict=True):
            if isinstance(value, Tensor) and (kind := _unusual_kind(value)):
                raise TypeError(f"{name} is a {kind} tensor; expected an ordinary, strided one") from None
            if isinstance(value, int) and not -(2**63) <= value < 2**63:
                raise ValueError(f"{name} is {value}; expected an integer of 64 bits") from None

    def _launch(self, arguments: Iterable, results: Iterable) -> None:
        self._native(*arguments, *results, torch.get_num_threads())

    def _write(self, arguments: tuple) -> None:
        """Launches, and advances the versions of the tensors that are written in place.

        Both steps are called from C, so no `KeyboardInterrupt` comes between them. A version then tells an
        interrupted caller whether its tensor was written.
        """
        written = [arguments[i] for i in self._written if arguments[i] is not None]
        launch = partial(self._native, *arguments, torch.get_num_threads())
        list(map(partial.__call__, (launch, partial(increment_versions, written))))

    def _run_fake(self, *given: Any) -> Any:
        arguments = self._arguments(*given)
        devices = {
            name: value.device
            for name, value in zip(self._names, arguments, strict=True)
            if isinstance(value, Tensor)
        }
        if len({device.type == "meta" for device in devices.values()}) > 1:
            found = ", ".join(f"{name} on {device}" for name, device in devices.items())
            raise ValueError(f"all tensors must be on one device, got {found}")
        return self._validate(arguments)

    def _validate(self, arguments: Arguments) -> Any:
        """Has the library check a call without memory, so that tracing raises what running would."""
        results = self._allocate(arguments)
        listed = [results] if self._result_count == 1 else results or []
        with contextlib.suppress(_UnknownSizeError):
            self._launch([*map(_describe, arguments)], [*map(_describe, listed)])
        return results

    def _save(self, layout: _Layout, ctx: Any, inputs: tuple, output: Any) -> None:
        if self._gradients is not None:
            results: Any = (output,) if self._result_count == 1 else output
            if self._unsaved_results:
                results = [None if i in self._unsaved_results else x for i, x in enumerate(results)]
            ctx.save_for_backward(*layout.saved_of(inputs), *results)
            ctx.call = layout, self._options_of(inputs)
            ctx.set_materialize_grads(False)

    def _backward(self, ctx: Any, *result_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if self._gradients is None:
            raise RuntimeError(
                f"{self.registered.name()} has no derivative: foveal does not support double backward"
            )
        saved, arguments = ctx.saved_tensors, [None] * len(self._names)
        layout, options = ctx.call
        for position, value in zip(self._options + layout.saved, options + saved, strict=False):
            arguments[position] = value
        grads: list[Tensor | None] = [None] * len(arguments)
        if any(grad is not None for grad in result_grads):
            call = tuple.__new__(self._arguments, arguments)
            found = self._gradients(call, saved[len(layout.saved) :], result_grads)
            for position, grad in zip(self._differentiable, found, strict=False):
                grads[position] = grad
        return tuple(grads)


def operator(
    signature: str,
    function: str | None = None,
    renamed: Mapping[str, str] | None = None,
    unsaved: Sequence[str | int] = (),
) -> Callable[[Callable[[Arguments], Any]], Operator]:
    """Decorates `allocate(arguments)`, which returns the results that the library's operation will fill.

    A `signature` such as "scale(x, factor, SymInt rows, ...) -> (y, lse)" gives the order of the arguments
    and results, which is frozen once it is released. A bare name is a field of the C++ description, and has
    its type from there. A name with a type is declared as it stands, and need not be a field unless it is a
    tensor. Either may end in a default, as "causal=False" does. "..." stands for every other field that the
    operation reads, each with its default, in the order of the description.

    A name such as "scale.other" is an overload, which shares the FLOP formula and sharding rule of "scale".
    `function` names the operation if the operator's name does not, and `renamed` maps arguments to fields
    that have another name. An argument named `deterministic` arrives as True under
    `torch.use_deterministic_algorithms(True)`. The backward formula gets None for the arguments (by name) and
    results (by position) in `unsaved`, whose memory is then not held.
    """
    return partial(Operator, signature, function, renamed or {}, unsaved)


def attention_operators() -> list[Any]:
    """Returns the operators that compute attention, whose results selective checkpointing should keep.

    Example:
        ```python
        from functools import partial
        import torch, foveal
        from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

        keep = partial(create_selective_checkpoint_contexts, foveal.attention_operators())
        q, k, v = torch.randn(3, 1, 16, 2, 32, requires_grad=True)
        checkpoint(foveal.flash_attn_func, q, k, v, use_reentrant=False, context_fn=keep).sum().backward()
        ```
    """
    names = [name for name in torch.ops.foveal if re.search("(attention|attn).*_forward$", name)]
    packets = [getattr(torch.ops.foveal, name) for name in sorted(names)]
    return [getattr(packet, overload) for packet in packets for overload in packet.overloads()]


def autocast(*tensors: Tensor, dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
    """Under autocast, casts tensors to `dtype`, or else as the operands of a matrix product."""
    if not is_any_autocast_enabled():
        return tensors
    return tuple(_autocast_one(tensor, dtype) for tensor in tensors)


def exports_gradients() -> bool:
    """Whether `torch.export` is making a graph that may be trained. It drops the backward of an
    `autograd.Function`, and keeps that of an operator."""
    return is_exporting() and torch.is_grad_enabled()


def empty_like(tensor: Tensor | None) -> Any:
    """A contiguous buffer for the gradient of an argument, or None if that is no tensor."""
    if not isinstance(tensor, Tensor):
        return None
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def zeros_like(weight: Tensor | None) -> Any:
    """A buffer for the gradient of a weight, to which the library adds."""
    return None if weight is None else weight.new_zeros(weight.shape)


def floats(like: Tensor, *shapes: Sequence[int]) -> Tensor:
    """An empty float32 result on the device of `like`, whose shape is all of `shapes` in a row."""
    return like.new_empty([size for shape in shapes for size in shape], dtype=torch.float32)


def check_count(name: str, count: int) -> None:
    """Checks an argument that sizes a result, which is allocated before the library can check anything."""
    if not isinstance(count, torch.SymInt) and not 0 <= count <= _LONGEST_AXIS:
        raise ValueError(f"{name} is {count}; no size is outside 0 to {_LONGEST_AXIS}")


def _picker(positions: Sequence[int]) -> Callable[[tuple], tuple]:
    """A quick function that takes these positions from a tuple."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _unusual_kind(tensor: Tensor) -> str | None:
    if tensor.is_nested or tensor.is_quantized:
        return "nested" if tensor.is_nested else "quantised"
    return None if tensor.layout == torch.strided else str(tensor.layout)


def _without_memory(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def _autocast_one(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return tensor
    device = tensor.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensor
    return tensor.to(dtype or torch.get_autocast_dtype(device))


class _UnknownSizeError(Exception):
    """A size depends on the values in a tensor."""


def _describe(value: Any) -> Any:
    """The library's form of an argument that has no memory. It adds no guard on a symbolic size."""
    if isinstance(value, _SYMBOLIC_TYPES):
        if value.node.hint is None:
            raise _UnknownSizeError
        return value.node.hint
    if not isinstance(value, Tensor):
        return value
    device = value.fake_device if isinstance(value, FakeTensor) else value.device
    # A meta tensor may become any other, so it is held to the rules of the CPU, which accepts the most.
    where = tvm_ffi.device("cpu" if device.type == "meta" else device.type, device.index or 0)
    return value.dtype, where, [_describe(n) for n in value.shape], [_describe(n) for n in value.stride()]
