"""What a mask or score function gets in place of its scalar tensors.

An operation whose operands depend on the query alone, or on the key alone, runs at once in PyTorch, for all
tokens together. Any other is recorded as instructions. Nothing is kept between traces, so none can be stale.
Under `torch.compile`, Dynamo runs this code as it does the function's, so it must stay plain Python.
"""

import builtins
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from foveal.variants import tracing_rules as rules
from foveal.variants.tracing_nodes import HEAD, KEY, MOST_INSTRUCTIONS, PAIR, QUERY, Node, literal, refuse
from foveal.variants.tracing_rules import Term

_CASTS = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}
_FILLS = {"new_zeros": 0, "new_ones": 1, "new_full": None, "zeros_like": 0, "ones_like": 1, "full_like": None}
_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul"
_REFLECTED = {f"__r{name}__": (f"__{name}__", getattr(operator, f"__{name}__")) for name in _BINARY.split()}
_ON_VALUES = "the function does not see single values; use torch.where, &, | and ~, and index only tensors"


class OtherDeviceError(ValueError):
    """A function captures a tensor that is not on the device of its trace."""

    device: torch.device


class Trace:
    """One run of a function, on `sizes` = (sequences, heads, queries, keys)."""

    def __init__(self, sizes: Sequence[int], device: torch.device, is_score: bool) -> None:
        self.sizes, self.device, self.is_score = sizes, device, is_score
        self.has_gradients = is_score and torch.is_grad_enabled()
        self.indices = [Index(self, axis, size) for axis, size in enumerate(sizes)]
        self.slices: list[tuple[Tensor, list[int], Value]] = []

    def refuse(self, reason: str) -> NoReturn:
        refuse(self.is_score, reason)

    def on_device(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device or tensor.device.type == self.device.type == "cpu":
            return tensor
        if tensor.dim() > 0:
            kind = "score_mod" if self.is_score else "the mask function"
            error = OtherDeviceError(
                f"{kind} captures a tensor on {tensor.device}; expected one on {self.device}"
            )
            error.device = tensor.device
            raise error
        return tensor.to(self.device)

    def value_of(self, tensor: Any) -> "Value":
        if isinstance(tensor, Value):
            return tensor
        return one_sided(self, HEAD, self.on_device(tensor)[None, None, None])

    def term_of(self, operand: Any) -> Any:
        operand = _plain(operand)
        if isinstance(operand, (Value, Tensor)):
            value = self.value_of(operand)
            value.check_readable()
            return value.term()
        if isinstance(operand, list):
            return [self.term_of(each) for each in operand]
        if isinstance(operand, tuple):
            return tuple([self.term_of(each) for each in operand])
        return operand


def _operator(name: str, function: Callable, reflected: bool = False) -> Callable:
    if reflected:
        return lambda self, other: _apply(self.trace, name, function, (other, self), {})
    return lambda self, *other: _apply(self.trace, name, function, (self, *other), {})


def _augmented(name: str, function: Callable) -> Callable:
    """`x += y` keeps the type of `x`. PyTorch would also change its other names and views; we refuse them."""

    def operate(self: "Value", other: Any) -> "Value":
        result = _apply(self.trace, name, function, (self, other), {})
        if self.dtype.is_floating_point or not result.dtype.is_floating_point:
            result = result.to(self.dtype)
        result = _renewed(result)
        for value in (self, *self.views):
            value.objection = (
                "the function changes a value in place, as with +=, and then reads it under another name; "
                "write x = x + y instead"
            )
        return result

    return operate


class Value:
    """A tensor of the function. Only its `side` knows of the axes that `torch.vmap` would hide."""

    def __init__(self, trace: Trace, side: int, dtype: torch.dtype, shape: tuple) -> None:
        self.trace, self.side, self.dtype, self.shape = trace, side, dtype, shape
        self.held: Tensor | None = None
        self.lowered: Term | None = None
        self.views: list[Value] = []  # what is a part of it, or what it is a part of
        self.objection: str | None = None  # why the function must not read it
        self.was_read = False

    def check_readable(self) -> None:
        if self.objection is not None:
            raise ValueError(self.objection)
        self.was_read = True

    def tensor(self) -> Tensor:
        """[B or 1, H or 1, tokens or 1, *shape], unless the side is PAIR."""
        if self.held is None:
            self.held = self.make_tensor()
        return self.held

    def term(self) -> Term:
        if self.lowered is None:
            self.lowered = self.make_term()
        return self.lowered

    def make_tensor(self) -> Tensor:
        raise NotImplementedError

    def make_term(self) -> Term:
        self.check_shape()
        columns = self.tensor().unbind(3) if self.shape else [self.tensor()]
        is_float = self.dtype.is_floating_point
        return self.term_from([Node("feature", is_float, (), (self.side, column)) for column in columns])

    def check_shape(self) -> None:
        if len(self.shape) > 1 or (self.shape and self.shape[0] > MOST_INSTRUCTIONS) or self.dtype.is_complex:
            self.trace.refuse(
                f"it combines a query and a key in a {self.dtype} tensor of shape {list(self.shape)}, and "
                "only real scalars and short vectors can be"
            )

    def term_from(self, nodes: list[Node]) -> Term:
        if self.dtype == torch.float64:
            nodes = [Node("rounded", True, (node,), self.dtype) for node in nodes]
        return Term(self.dtype, nodes, len(self.shape) == 1)

    @property
    def device(self) -> torch.device:
        return self.trace.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def to(self, *targets: Any, dtype: torch.dtype | None = None, **_: Any) -> "Value":
        """Every value stays on the trace's device."""
        for target in targets:
            if isinstance(target, (torch.dtype, Tensor, Value)):
                dtype = target if isinstance(target, torch.dtype) else target.dtype
        if dtype is None or dtype == self.dtype:
            return self
        return _apply(self.trace, "to", Tensor.to, (self, dtype), {})

    def enter_autograd_function(self) -> None:
        if self.trace.has_gradients:
            self.trace.refuse("it calls an autograd.Function, whose backward would be ignored")

    def type_as(self, other: Any) -> "Value":
        return self.to(other.dtype)

    def where(self, condition: Any, other: Any) -> "Value":
        return _apply(self.trace, "where", torch.where, (condition, self, other), {})

    def __getattr__(self, name: str) -> Any:
        if name in _CASTS:
            return lambda: self.to(_CASTS[name])
        if name in ("item", "tolist", "numpy"):
            self.trace.refuse(f"it calls {name}(), but {_ON_VALUES}")
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute '{name}'")
        if not callable(getattr(Tensor, name)):
            return _apply(self.trace, name, lambda tensor: getattr(tensor, name), (self,), {})

        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            return getattr(tensor, name)(*args, **kwargs)

        return lambda *args, **kwargs: _apply(self.trace, name, method, (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        trace, name = _values_in([args, list(kwargs.values())])[0].trace, function.__name__
        if name == "where" and function is not torch.where and len(args) > 1:
            function, args = torch.where, (args[1], args[0], *args[2:])
        name = "__rtruediv__" if name == "__rdiv__" else name
        if name in _REFLECTED:
            (name, function), args = _REFLECTED[name], (args[1], args[0])
        return _apply(trace, rules.ALIASES.get(name, name), function, args, kwargs)

    def __bool__(self) -> bool:
        self.trace.refuse(
            "it takes bool() of a tensor, as `if`, `and`, `or`, `not`, `min`, `max` and a chain of "
            f"comparisons do, but {_ON_VALUES}. Put each comparison in parentheses: (k <= q) & (q - k < 8)"
        )

    def __index__(self) -> int:
        self.trace.refuse(
            f"it takes int() or float() of a tensor, or indexes a list with one, but {_ON_VALUES}"
        )

    def __iter__(self) -> Iterator["Value"]:
        if not self.shape:
            raise TypeError("iteration over a 0-d tensor")
        return iter([self[i] for i in range(self.shape[0])])

    def __setitem__(self, *_: Any) -> None:
        self.trace.refuse("__setitem__ works in place")

    def __pos__(self) -> "Value":
        return self

    __hash__ = object.__hash__
    __array_ufunc__ = None  # NumPy's scalars then leave their operators to ours.
    __getitem__ = _operator("__getitem__", operator.getitem)
    __neg__ = _operator("neg", operator.neg)
    __abs__ = _operator("abs", builtins.abs)
    __invert__ = _operator("bitwise_not", operator.invert)
    __lt__ = _operator("lt", operator.lt)
    __le__ = _operator("le", operator.le)
    __gt__ = _operator("gt", operator.gt)
    __ge__ = _operator("ge", operator.ge)
    __eq__ = _operator("eq", operator.eq)
    __ne__ = _operator("ne", operator.ne)


for _reflected, (_name, _function) in _REFLECTED.items():
    setattr(Value, _name, _operator(rules.ALIASES[_name], _function))
    setattr(Value, _reflected, _operator(rules.ALIASES[_name], _function, reflected=True))
    if _name != "__matmul__":
        setattr(Value, f"__i{_name[2:]}", _augmented(rules.ALIASES[_name], _function))


def one_sided(trace: Trace, side: int, tensor: Tensor) -> Value:
    value = Value(trace, side, tensor.dtype, tuple(tensor.shape)[3:])
    value.held = tensor
    return value


def of_pair(trace: Trace, term: Term) -> Value:
    value = Value(trace, PAIR, term.dtype, (len(term.nodes),) if term.is_vector else ())
    value.lowered = term
    return value


def _renewed(value: Value) -> Value:
    """An equal value, which no change in place has touched."""
    if value.side == PAIR:
        return of_pair(value.trace, value.term())
    if isinstance(value, Index):
        return Index(value.trace, value.axis, value.count)
    return one_sided(value.trace, value.side, value.tensor())


class Index(Value):
    """One of the function's arguments b, h, q and k, which runs from 0 to `count`."""

    def __init__(self, trace: Trace, axis: int, count: int) -> None:
        super().__init__(trace, (HEAD, HEAD, QUERY, KEY)[axis], torch.int64, ())
        self.axis, self.count = axis, count

    def make_tensor(self) -> Tensor:
        shape = [self.count if place == min(self.axis, 2) else 1 for place in range(3)]
        return torch.arange(self.count, device=self.device).view(*shape)

    def make_term(self) -> Term:
        if self.side == HEAD:
            return super().make_term()
        return Term(torch.int64, [Node("query" if self.side == QUERY else "key", False)])


class Truth(Value):
    """The True or False from which `and_masks` and `or_masks` start, and which costs no instruction."""

    def __init__(self, trace: Trace, holds: bool) -> None:
        super().__init__(trace, HEAD, torch.bool, ())
        self.holds = holds

    def leaves(self, operation: str, other: Any) -> bool:
        """Whether `operation` on this and `other` gives `other`."""
        is_neutral = operation == ("bitwise_and" if self.holds else "bitwise_or")
        return is_neutral and isinstance(other, Value) and other.dtype == torch.bool

    def make_tensor(self) -> Tensor:
        return torch.full((1, 1, 1), self.holds, dtype=torch.bool, device=self.device)


class Entry(Value):
    """`table[indices]` for a pair. It is read only when used, since more indices may follow."""

    def __init__(self, trace: Trace, table: Tensor, indices: list) -> None:
        shape = tuple([size for size, index in zip(table.shape, indices, strict=True) if index is None])
        super().__init__(trace, PAIR, table.dtype, shape)
        self.table, self.indices = table, indices

    def make_term(self) -> Term:
        self.check_shape()
        if not self.shape:
            return self.term_from([_read_table(self.trace, self.table, self.indices)])
        return self.term_from([self[i].term().nodes[0] for i in range(self.shape[0])])


def _plain(operand: Any) -> Any:
    """NumPy's scalars as Python's, or as tensors where Dynamo holds them so."""
    if type(operand).__module__ != "numpy" or operand.ndim != 0:
        return operand
    if not torch.compiler.is_dynamo_compiling():
        return operand.item()
    tensor = torch.as_tensor(operand)
    return tensor.float() if tensor.is_floating_point() else tensor


def _values_in(items: Sequence) -> list[Value]:
    found = []
    for item in items:
        if isinstance(item, Value):
            found.append(item)
        elif isinstance(item, (tuple, list)):
            found.extend(_values_in(item))
    return found


def _apply(trace: Trace, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
    if trace.has_gradients and not torch.is_grad_enabled():
        trace.refuse(f"it calls {name} in an autograd.Function or under no_grad, which would be ignored")
    if name in _FILLS:
        return _filled(trace, name, *args, **kwargs)
    operands = (*args, *kwargs.values()) if kwargs else args
    side = HEAD
    for value in _values_in(operands):
        value.check_readable()
        side |= value.side

    if name == "__getitem__":
        found = _index(trace, args[0], args[1])
        if found is not None:
            if isinstance(args[0], Value) and not _values_in(args[1:]):
                args[0].views.append(found)
                found.views.append(args[0])
            return found
    elif name.startswith("__i") or name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        trace.refuse(f"{name} works in place")
    elif len(args) == 2 and isinstance(args[0], Truth) and args[0].leaves(name, args[1]):
        return args[1]

    if side == PAIR:
        return _record(trace, name, args, kwargs)
    if (name in rules.POINTWISE or name == "to") and _have_one_rank(operands):
        named = {key: _spread(trace, each) for key, each in kwargs.items()}
        return one_sided(trace, side, function(*[_spread(trace, each) for each in args], **named))
    return _run_mapped(trace, side, name, function, args, kwargs)


def _have_one_rank(operands: tuple) -> bool:
    """If so, the hidden axes change neither how they broadcast nor how their types are promoted."""
    ranks = [len(each.shape) for each in operands if isinstance(each, (Value, Tensor))]
    return len(ranks) == 1 or min(ranks) == max(ranks)


def _spread(trace: Trace, operand: Any) -> Any:
    return trace.value_of(operand).tensor() if isinstance(operand, (Value, Tensor)) else operand


def _filled(trace: Trace, name: str, like: Value, *args: Any, **options: Any) -> Any:
    shape, rest = (args[0], args[1:]) if name.startswith("new") and args else (like.shape, args)
    fill = _FILLS[name]
    if fill is None:
        fill = rest[0] if rest else options["fill_value"]
    elif isinstance(shape, int):
        shape = args
    shape, dtype = tuple(options.get("size", shape)), options.get("dtype") or like.dtype
    if dtype == torch.bool and not shape:
        return Truth(trace, bool(fill))
    return trace.value_of(torch.full(shape, fill, dtype=dtype, device=trace.device))


def _record(trace: Trace, name: str, args: tuple, kwargs: dict) -> Value:
    if name == "detach" and not (trace.is_score and args[0].dtype.is_floating_point):
        return args[0]
    if name == "embedding":
        if kwargs.get("padding_idx") is not None or kwargs.get("max_norm") is not None:
            trace.refuse("an embedding of a pair takes no padding_idx or max_norm; index its weight instead")
        return _apply(trace, "__getitem__", operator.getitem, (args[1], args[0]), {})
    rule = rules.convert if name == "to" else rules.RULES.get(name)
    what = f"{name} of the score, or of values of both a query and a key, is not supported"
    if rule is None:
        trace.refuse(what)
    terms = [trace.term_of(each) for each in args]
    named = {key: trace.term_of(each) for key, each in kwargs.items()}
    try:
        return of_pair(trace, rule(*terms, **named))
    except NotImplementedError as error:
        trace.refuse(f"{what} here: {error}")
    except TypeError:
        trace.refuse(f"{what} with these arguments")


def _replace(item: Any, tensors: list[Tensor]) -> Any:
    """`item`, with its values replaced in order by `tensors`, which it uses up."""
    if isinstance(item, Value):
        return tensors.pop(0)
    if isinstance(item, (tuple, list)):
        items = [_replace(each, tensors) for each in item]
        return items if isinstance(item, list) else tuple(items)
    return item


def _run_mapped(trace: Trace, side: int, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
    """Any operation on one side, under `torch.vmap`."""

    def mapped(*tensors: Tensor) -> Any:
        positional, named = _replace([args, list(kwargs.values())], list(tensors))
        return function(*positional, **dict(zip(kwargs, named, strict=True)))

    tensors = [value.tensor() for value in _values_in([args, list(kwargs.values())])]
    run: Callable = mapped
    for axis in (2, 1, 0):
        shared = [tensor.shape[axis] == 1 for tensor in tensors]
        dims = tuple([None if is_shared and not all(shared) else 0 for is_shared in shared])
        tensors = [x.squeeze(axis) if dim is None else x for x, dim in zip(tensors, dims, strict=True)]
        run = torch.vmap(run, dims)
    try:
        results = run(*tensors)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        trace.refuse(f"{name} fails under torch.vmap ({error})")
    if isinstance(results, Tensor):
        return one_sided(trace, side, results)
    return type(results)([one_sided(trace, side, each) for each in results])


# Indexing


def _index(trace: Trace, source: Any, key: Any) -> Value | None:
    """`source[key]` for scalar indices and slices, or None for any other."""
    keys = [_plain(each) for each in (key if isinstance(key, tuple) else (key,))]
    keys = [trace.value_of(each) if isinstance(each, Tensor) else each for each in keys]
    if keys and keys[-1] is None:
        found = _index(trace, source, tuple(keys[:-1]))
        return found.unsqueeze(0) if found is not None and not found.shape else None
    rank = len(source.shape)
    expanded: list[Any] = []
    for each in keys:
        if each is Ellipsis:
            expanded.extend([slice(None)] * (rank + 1 - len(keys)))
        elif isinstance(each, Value):
            if each.shape or each.dtype not in (torch.int32, torch.int64):
                return None
            expanded.append(each)
        elif isinstance(each, (int, torch.SymInt, slice)) and not isinstance(each, bool):
            expanded.append(each)
        else:
            return None
    if len(expanded) > rank:
        raise IndexError(f"too many indices for tensor of dimension {rank}")
    keys = expanded + [slice(None)] * (rank - len(expanded))

    if isinstance(source, Entry):
        table, keys = source.table, [keys.pop(0) if each is None else each for each in source.indices]
    elif isinstance(source, Value) and source.side == PAIR:
        if _values_in(keys):
            return None
        nodes = source.term().nodes[keys[0]] if keys else source.term().nodes[0]
        if isinstance(nodes, list):
            return of_pair(trace, Term(source.dtype, nodes, True))
        return of_pair(trace, Term(source.dtype, [nodes]))
    elif isinstance(source, Value):
        table = source.tensor()
        hidden = [Index(trace, axis, table.shape[axis]) for axis in range(2)]
        keys = [*hidden, 0 if source.side == HEAD else _renewed(trace.indices[1 + source.side]), *keys]
    else:
        table = trace.on_device(source)
    return _select(trace, table, keys)


def _select(trace: Trace, table: Tensor, keys: list) -> Value:
    """There is a key for each axis. In `indices`, None stands for an axis that remains."""
    is_whole = [isinstance(k, slice) and k.start is None and k.stop is None and k.step is None for k in keys]
    if not all(whole or isinstance(key, Value) for key, whole in zip(keys, is_whole, strict=True)):
        table = table[tuple([slice(None) if isinstance(key, Value) else key for key in keys])]
    indices = [key if isinstance(key, Value) else None for key in keys if isinstance(key, (Value, slice))]
    given = [index for index in indices if index is not None]
    side = HEAD
    for axis, index in enumerate(indices):
        if index is not None:
            side |= index.side
        if isinstance(index, Index) and table.shape[axis] < index.count:
            count, what = index.count, ("sequences", "heads", "queries", "keys")[index.axis]
            raise IndexError(
                f"a tensor of size {table.shape[axis]} along an axis is indexed by {count} {what}"
            )
    if side == PAIR:
        return Entry(trace, table, indices)

    axes = [index.axis if isinstance(index, Index) else -1 for index in given]
    if -1 not in axes and len(set(axes)) == len(axes):
        return _slice(trace, side, table, [-1 if index is None else index.axis for index in indices])
    places = [axis for axis, index in enumerate(indices) if index is not None]
    if places[-1] >= len(places):
        table = table.permute(places + [axis for axis, index in enumerate(indices) if index is None])
    return one_sided(trace, side, table[tuple([index.tensor() for index in given])])


def _slice(trace: Trace, side: int, table: Tensor, axes: list[int]) -> Value:
    """What the function's own arguments select is a view. `axes` has theirs, and -1 for one that remains."""
    for other, other_axes, value in trace.slices:
        if other is table and other_axes == axes and value.objection is None:
            return value
    wanted = [0, 1, 3 if side == KEY else 2]
    order = [axes.index(axis) for axis in wanted if axis in axes]
    order += [place for place, axis in enumerate(axes) if axis < 0]
    view = table if order == list(range(len(axes))) else table.permute(order)
    view = view[tuple([slice(trace.sizes[axis]) if axis in axes else None for axis in wanted])]
    trace.slices.append((table, axes, one_sided(trace, side, view)))
    return trace.slices[-1][2]


def _read_table(trace: Trace, table: Tensor, indices: list) -> Node:
    """An index wraps around if it is negative. Outside its axis it reads at -1, which gives 0 or NaN."""
    parts: list[Any] = [None] * 4  # of the flat index, by side
    inside: Any = None
    stride = None
    for axis in range(len(indices) - 1, -1, -1):
        index, size = indices[axis], table.shape[axis]
        if index.objection is not None:  # It was changed after it had indexed the table.
            index = _renewed(index)
        if not isinstance(index, Index):
            index, fits = _wrap_index(trace, index.to(torch.int64), size)
            inside = fits if inside is None else inside & fits
        part = index if stride is None else index * stride
        parts[part.side] = part if parts[part.side] is None else parts[part.side] + part
        stride = size if stride is None else stride * size
    place = Node("offset", False, (), table)
    for part in parts:
        if part is not None:
            place = place + part.term().nodes[0]
    if inside is not None:
        place = inside.term().nodes[0].choose(place, literal(-1, False))
    is_float = table.is_floating_point()
    return Node("table_float" if is_float else "table_int", is_float, (place,))


def _wrap_index(trace: Trace, index: Any, size: int) -> tuple[Any, Any]:
    """The index from the front, and whether it is inside the axis."""
    if index.side != PAIR:
        index = torch.where(index < 0, index + size, index)
        return index, (index >= 0) & (index < size)
    node, count = index.term().nodes[0], rules.nodes_of(size, torch.int64)[0]
    node = node.below(0).choose(node + count, node)
    fits = literal(0, False).at_most(node) & node.below(count)
    return of_pair(trace, Term(torch.int64, [node])), of_pair(trace, Term(torch.bool, [fits]))
