"""All that foveal takes from PyTorch beyond its public interface: private names, frames, replaced methods.

No other module may use such a name. `make lint` checks that, and tests/python/test_torch_internals.py tests
what each one is assumed to do. Names that only the delay or a parallel layer needs are looked up on use, so
that a release without them still runs plain attention.
"""

import functools
import inspect
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["FakeTensor", "FakeTensorMode"]

TESTED_RELEASES = ("2.11", "2.16")  # by `make test` and `make newest-pytorch`

_REPLICATE = "torch.distributed._composable.replicate"
_STATES = "torch.distributed._composable_state"
_FSDP_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup"
_STAGE = "torch.distributed.pipelining:PipelineStage"
# If one of these were renamed, a wrapper could go unnoticed, or a method be replaced that nothing calls.
_REQUIRED = (
    "torch:_C._current_graph_task_id",
    "torch:_C._will_engine_execute_node",
    "torch:_C._autograd._top_saved_tensors_default_hooks",
    "torch.autograd:_is_checkpoint_valid",
    "torch.autograd.graph:_engine_run_backward",
    "torch.nn:Module._call_impl",
    "torch.nn.modules.module:_has_any_global_hook",
    "torch.nn.utils.clip_grad:_clip_grads_with_norm_",
    "torch.nn.parallel:DistributedDataParallel._active_ddp_module",
    f"{_REPLICATE}:DDP",
    f"{_STATES}:_module_state_mapping",
    "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
    f"{_FSDP_GROUP}.post_backward",
    f"{_FSDP_GROUP}._wait_for_post_backward",
    f"{_STAGE}.forward_one_chunk",
    f"{_STAGE}.backward_maybe_with_nosync",
    f"{_STAGE}.backward_weight_one_chunk",
)


def self_test() -> None:
    """Raises if this PyTorch lacks something that the delay relies on."""
    for name in _REQUIRED:
        if "distributed" in name and not torch.distributed.is_available():
            continue
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise RuntimeError(
                f"foveal needs {name.replace(':', '.')}, which PyTorch {torch.__version__} does not have; "
                f"install PyTorch {' or '.join(TESTED_RELEASES)}, or set delay_wgrad_compute=False"
            ) from error


@functools.cache
def check_release() -> None:
    """Called before a fragile hook is used. On an untested release it runs the self-test, and warns once."""
    if ".".join(torch.__version__.split(".")[:2]) not in TESTED_RELEASES:
        self_test()
        warnings.warn(
            "foveal's delayed weight gradients and pipeline support rely on internals of PyTorch that are "
            f"tested with {' and '.join(TESTED_RELEASES)}, and this is {torch.__version__}: before training, "
            "compare the gradients of a step with those of one process without the delay",
            stacklevel=1,
        )


def replace_method(owner: Any, name: str, replacement: Callable) -> Any:
    """Replaces a method for which PyTorch has no hook, and returns the original."""
    check_release()
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    return original


# Operators and tracing

# The public `torch.compiler.disable` imports Dynamo when it decorates, which would add seconds to our import.
disable_compile = torch._disable_dynamo
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
count_dispatch_modes = torch._C._len_torch_dispatch_stack
increment_versions = torch._C._increment_version  # Unlike the public function, it runs no Python.
is_lazy_zero = Tensor._is_zerotensor
schema_of = attrgetter("_schema")
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_intercepted() -> bool:
    """Whether a mode, a transform or a tracer has to see a call."""
    return bool(
        count_dispatch_modes()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or (
            torch._C._is_torch_function_mode_enabled()
            and torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        )
    )


def has_function_modes() -> bool:
    """The mode that sets the default device does not count."""
    return any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())


def is_in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_exporting() -> bool:
    """In PyTorch 2.11, Dynamo answers the public function with True under `torch.compile` too."""
    return getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting())


def constant_under_compile(function: Any) -> Any:
    """All that the public `torch.compiler.assume_constant_result` does, but for importing Dynamo."""
    function._dynamo_marked_constant = True
    return function


_PROXY_TYPES: set[type] = set()
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


@constant_under_compile
def let_dynamo_trace_proxies(kind: type) -> bool:
    """Has Dynamo treat instances of `kind`, which has a `__torch_function__`, as Python and PyTorch do.

    By itself it traces no `~x`, compares `x` with no symbolic number, swaps the operands of `x @ tensor`, and
    overlooks `x` in a tuple, as in `table[h, x]`. Nothing changes for other objects. A `TorchFunctionMode`
    would see the tuples, but cannot be entered inside a checkpoint. Dynamo also inlines the forward of an
    `autograd.Function` without turning gradients off, so `x.enter_autograd_function()` is now called first.
    """
    from torch._dynamo import variables
    from torch._dynamo.variables import torch_function

    if kind in _PROXY_TYPES:
        return True
    _PROXY_TYPES.add(kind)
    builtin: Any = variables.BuiltinVariable
    make_handler, flatten = builtin._make_handler, torch_function._get_all_args

    def is_proxy(variable: Any) -> bool:
        return type(variable) is variables.UserDefinedObjectVariable and isinstance(variable.value, kind)

    def make_handler_for_proxies(function: Any, types: list[type], has_kwargs: bool) -> Any:
        usual, name = make_handler(function, types, has_kwargs), function.__name__
        if variables.UserDefinedObjectVariable not in types or name not in ("invert", "matmul", *_MIRRORED):
            return usual

        def handle(tx: Any, operands: Any, named: Any) -> Any:
            if is_proxy(operands[0]):
                return operands[0].call_method(tx, f"__{name}__", list(operands[1:]), {})
            if name in _MIRRORED and is_proxy(operands[1]):
                return operands[1].call_method(tx, f"__{_MIRRORED[name]}__", [operands[0]], {})
            return usual(tx, operands, named)

        return handle

    def with_proxies_in_tuples(*arguments: Any) -> list:
        found = list(flatten(*arguments))
        tuples = [each for each in found if type(each) is variables.TupleVariable]
        return found + [item for each in tuples for item in each.items if is_proxy(item)]

    def apply_with_notice(self: Any, tx: Any, operands: Any, named: Any) -> Any:
        for proxy in filter(is_proxy, operands):
            proxy.call_method(tx, "enter_autograd_function", [], {})
        return call_apply(self, tx, operands, named)

    function_variable: Any = variables.AutogradFunctionVariable
    call_apply, function_variable.call_apply = function_variable.call_apply, apply_with_notice
    builtin._make_handler = staticmethod(make_handler_for_proxies)
    builtin.call_function_handler_cache.clear()
    torch_function._get_all_args = with_proxies_in_tuples  # type: ignore[assignment]
    return True


@constant_under_compile
def is_full_graph() -> bool:
    """While Dynamo is tracing, whether `fullgraph=True` forbids it to break the graph."""
    tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    return bool(tracer.one_graph)


def mark_length_dynamic(tensor: Tensor) -> None:
    """What `torch._dynamo.maybe_mark_dynamic(tensor, 0)` does, but for importing Dynamo."""
    tensor._dynamo_weak_dynamic_indices = {0}  # type: ignore[attr-defined]


def assert_on_device(condition: Tensor, message: str) -> None:
    """The host does not wait for a GPU's answer."""
    torch._assert_async(condition, message)


# PyTorch's own attention

ATEN_FLASH_OPERATORS = (
    "_flash_attention_forward",
    "_flash_attention_backward",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_backward",
)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is at work."""
    return torch._C._are_functorch_transforms_active() or is_in_forward_ad()


def is_ordinary(tensor: Tensor) -> bool:
    """Whether this is a plain tensor, or what compilation puts in the place of one."""
    return type(tensor) in (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)


def forget_dispatch(operator: Any) -> None:
    """While tracing, PyTorch remembers which kernel serves each dispatch key, even once that has changed."""
    operator._dispatch_cache.clear()


class Recording(TorchDispatchMode):
    """Lists the operators that run, each with its arguments, flattened, and its results."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, list, list]] = []

    def __torch_dispatch__(self, function: Any, _: Any, args: tuple = (), kwargs: Any = None) -> Any:
        results = function(*args, **(kwargs or {}))
        self.calls.append((function, tree_leaves((args, kwargs)), tree_leaves(results)))
        return results


# Autograd

version_of = attrgetter("_version")  # It rises with each write to the tensor, or to a view of its memory.
base_of = attrgetter("_base")  # The tensor of which this one is a view, or None.
# `clip_grad_norm_` looks this name up at each call, however it was itself imported, and gives it a list.
CLIP_BY_NORM = nn.utils.clip_grad, "_clip_grads_with_norm_"


def backward_pass() -> int:
    """A number for the running backward, or -1 outside any."""
    return torch._C._current_graph_task_id()


def backward_will_run(node: Any) -> bool:
    """It raises an error for the accumulator of a leaf whose gradient `autograd.grad` is to return."""
    return torch._C._will_engine_execute_node(node)


def backward_has_inputs() -> bool:
    """Whether the running backward was asked for the gradients of certain tensors alone."""
    return not torch.autograd._is_checkpoint_valid()


def run_backward(root: Tensor, grad: Tensor) -> None:
    """`root.backward(grad)` without the checks in Python, which a flush would repeat for every weight."""
    torch.autograd.graph._engine_run_backward(
        (root,), (grad,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def call_after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_saved_tensor_hooks() -> bool:
    """A checkpoint that is not reentrant has them both in its forward and while it recomputes."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def saved_tensors_are_moved() -> bool:
    """Offloading brings a saved tensor back in a buffer of its own. Checkpointing only recomputes it."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint"


# Modules. These read a module's dictionaries directly where the public generators would cost too much time.

own_parameters_of = attrgetter("_parameters")


def descendants(module: nn.Module) -> list[nn.Module]:
    """All modules below this one."""
    found = [module]
    for each in found:
        if each._modules:
            found += [child for child in each._modules.values() if child is not None and child not in found]
    return found[1:]


def forward_pre_hooks(module: nn.Module) -> dict[int, Callable]:
    return module._forward_pre_hooks


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def has_output_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


# The Python stack


@functools.cache
def _watched_code() -> tuple[frozenset[int], Any]:
    calls = nn.Module._call_impl.__code__, DistributedDataParallel.forward.__code__
    return frozenset(map(id, calls)), inspect.unwrap(torch.cuda.make_graphed_callables).__code__


def callers() -> Iterator[Any]:
    """The modules and pipeline stages whose forward is running, innermost first. Some may repeat.

    Wrappers and stages leave no mark on what they hold, so only the stack tells of them. Inside
    `torch.cuda.make_graphed_callables`, that function is among the callers.
    """
    calls, graphing = _watched_code()
    frame = inspect.currentframe()
    while frame is not None:
        if id(frame.f_code) in calls or frame.f_code.co_name == "forward_one_chunk":
            caller = frame.f_locals.get("self")
            yield getattr(caller, "_modules", {}).get("_orig_mod", caller)  # What torch.compile was given.
        elif frame.f_code is graphing:
            yield torch.cuda.make_graphed_callables
        frame = frame.f_back


def caller_of_state_dict() -> str | None:
    """Inside a `state_dict` hook, the name of the function that asked for the outermost `state_dict`."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "state_dict":
        frame = frame.f_back
    while frame is not None and frame.f_code.co_name == "state_dict":
        frame = frame.f_back
    return None if frame is None else frame.f_code.co_name


# DistributedDataParallel and replicate


def is_replicated(module: Any) -> bool:
    return _REPLICATE in sys.modules and isinstance(module, sys.modules[_REPLICATE].DDP)


def ddp_of(module: Any) -> DistributedDataParallel | None:
    """The module itself, or the DDP that `replicate` has made for it."""
    if isinstance(module, DistributedDataParallel):
        return module
    state = sys.modules[_REPLICATE].replicate.state(module) if is_replicated(module) else None
    return getattr(state, "_ddp", None)


def is_in_ddp_forward() -> bool:
    """Dynamo can trace this, unlike `callers`. It misses a DDP with the Python reducer."""
    return DistributedDataParallel._active_ddp_module is not None


ddp_bucketed_weights = attrgetter("_module_parameters")
ddp_late_weights = attrgetter("_delay_all_reduce_params")
ddp_uses_python_reducer = attrgetter("_use_python_reducer")


# FSDP2. A group is an `FSDPParamGroup`, and a shard is one of its `fsdp_params`.


def is_sharded(module: Any) -> bool:
    return hasattr(module, "_get_fsdp_state")


def fsdp_groups_of(module: Any) -> list[Any]:
    return _groups(module._get_fsdp_state()) if is_sharded(module) else []


def all_fsdp_groups() -> list[Any]:
    states = sys.modules[_STATES]._module_state_mapping if _STATES in sys.modules else None
    return [group for reference in states.values() for group in _groups(reference())] if states else []


def _groups(state: Any) -> list[Any]:
    """PyTorch 2.11 has at most one in a module."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [group] if (group := getattr(state, "_fsdp_param_group", None)) else []


def gathered_weight(shard: Any) -> Any:
    """None before the first gather."""
    return getattr(shard, "_unsharded_param", None)


def fsdp_phase(group: Any) -> dict[str, Any]:
    """The attribute that says where the group is in its step, which `post_backward` overwrites."""
    return {"_training_state": group._training_state}


def finish_fsdp_reduction(group: Any) -> None:
    """Waits for the reduce-scatter and frees its input, as FSDP does only at the end of a backward."""
    group._wait_for_post_backward()
    context = group.comm_ctx
    states = getattr(context, "reduce_scatter_states", None)  # PyTorch 2.11 has one, and not a list.
    for state in [context.reduce_scatter_state] if states is None else states:
        if state is not None and state.event is not None:
            group.device_handle.current_stream().wait_event(state.event)
    if states is None:
        context.reduce_scatter_state = None
    else:
        states.clear()
