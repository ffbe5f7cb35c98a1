"""A process group, and the collectives that a layer puts between its steps."""

import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, distributed
from torch.nn.functional import pad

from foveal.ops._operator import exports_gradients
from foveal.torch_internals import disable_compile

_HOST_TIMEOUT = timedelta(minutes=30)
_HOST_GROUPS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_NUMBERS: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_NEXT_NUMBER = itertools.count(1)


class Ranks:
    """The ranks of a group. Without one there is a single rank, and nothing is sent.

    A copy of a layer keeps the group of the original.
    """

    number = 0  # names a group of several ranks to an operator, which cannot be given the group itself

    def __init__(self, group: Any = None, name: str = "group") -> None:
        if group is not None and not isinstance(group, distributed.ProcessGroup):
            raise TypeError(
                f"{name} must be a ProcessGroup that holds this rank (of a DeviceMesh, its get_group()) "
                f"or None, got {type(group).__name__}"
            )
        self.group: Any = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    def enlist(self) -> None:
        """Gives the group its `number`, unless it is a fake group, which sends nothing."""
        if (
            self.size > 1
            and self.group.name() != "fake"
            and "fake" not in distributed.get_backend_config(self.group)
        ):
            self.number = _NUMBERS.setdefault(self.group, next(_NEXT_NUMBER))

    @staticmethod
    def numbered(number: int) -> "Ranks":
        return Ranks(next(group for group, its in _NUMBERS.items() if its == number)) if number else ALONE

    def __deepcopy__(self, memo: dict) -> "Ranks":
        return self

    def sum(self, part: Tensor) -> Tensor:
        """The sum over the ranks, which all go on to do the same with it: each has the whole gradient."""
        return part if self.size == 1 else self._send(_Sum, part)

    def fan_out(self, x: Tensor) -> Tensor:
        """x, which all ranks have, for work that they divide: its gradient is summed."""
        return x if self.size == 1 else self._send(_SumGradient, x, 1)

    def keep_equal(self, x: Tensor) -> Tensor:
        """x, which all ranks have, for work that each repeats: its gradient is averaged, to the same bits."""
        return x if self.size == 1 else self._send(_SumGradient, x, self.size)

    def stack(self, own: Tensor) -> Tensor:
        """Every rank's tensor, along a new first axis. Each gets the sum of the gradients of its own."""
        return own[None] if self.size == 1 else self._send(_Stack, own)

    def join(self, own: Tensor, sizes: Sequence[int]) -> Tensor:
        """[B, sum(sizes), W] from each rank's slice. All go on to do the same, and get the whole gradient."""
        return own if self.size == 1 else self._send(_Join, own, self.rank, sizes)

    def sum_slice(self, part: Tensor, sizes: Sequence[int]) -> Tensor:
        """This rank's slice of the sum of the ranks' [B, sum(sizes), W]."""
        return part if self.size == 1 else self._send(_SumSlice, part, self.rank, sizes)

    def stripe(self, x: Tensor, dim: int) -> Tensor:
        """A view of every `size`-th entry along `dim`, from that of this rank on."""
        return x[(slice(None),) * dim + (slice(self.rank, None, self.size),)]

    def join_stripes(self, own: Tensor, length: int) -> Tensor:
        """[B, length, W] from each rank's stripe of it. Collectives want equal sizes, so some are padded."""
        missing = stripe_length(length, 0, self.size) - own.shape[1]
        return self.stack(pad(own, (0, 0, 0, missing))).movedim(0, 2).flatten(1, 2)[:, :length]

    def copy_first(self, tensor: Tensor) -> None:
        """Overwrites the tensor with the first rank's."""
        group = _host_group(self.group) if tensor.is_cpu else self.group
        group.broadcast(tensor, 0).wait()

    @disable_compile
    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's numbers. They travel from host to host, so nothing waits for a device."""
        table = torch.zeros(self.size, len(numbers), dtype=torch.int64, device="cpu")
        table[self.rank] = torch.tensor(numbers, device="cpu")
        _host_group(self.group).allreduce(table).wait()
        return table.tolist()

    def _send(self, collective: Any, x: Tensor, *options: Any) -> Tensor:
        if exports_gradients():
            raise RuntimeError(
                "torch.export, and so pipelining.pipeline(), would drop the collectives in the backward of a "
                "cp_group or tp_group; give the module to PipelineStage, or export under torch.no_grad()"
            )
        return collective.apply(x, self.group, *options)


ALONE = Ranks()


def stripe_length(tokens: Any, rank: Any, ranks: int) -> Any:
    """How many of so many leading `tokens` lie in the stripe of `rank`. Either may be a tensor."""
    return (tokens + (ranks - 1 - rank)) // ranks


def token_axis(x: Tensor, dim: int) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    if not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim is {dim!r}; expected an axis of x, which has shape {list(x.shape)}")
    return dim % x.dim()


def _host_group(group: Any) -> Any:
    """The group if it takes CPU tensors, which NCCL does not, or else the same ranks over Gloo."""
    if "cpu:" in distributed.get_backend_config(group):
        return group
    if group not in _HOST_GROUPS:  # `new_group` would need the ranks outside the group too.
        store = distributed.PrefixStore("foveal", group.get_group_store())
        _HOST_GROUPS[group] = distributed.ProcessGroupGloo(store, group.rank(), group.size(), _HOST_TIMEOUT)
    return _HOST_GROUPS[group]


def _summed(part: Tensor, group: Any) -> Tensor:
    """A copy: autograd, or selective checkpointing, may still hold the original."""
    total = part.clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total, group=group)
    return total


def _padded(x: Tensor, length: int) -> Tensor:
    """Collectives want equal sizes."""
    return (x if x.shape[1] == length else pad(x, (0, 0, 0, length - x.shape[1]))).contiguous()


def _joined(own: Tensor, group: Any, sizes: Sequence[int]) -> Tensor:
    own = _padded(own, max(sizes))
    stacked = own.new_empty(len(sizes), *own.shape)
    distributed.all_gather_into_tensor(stacked.view(-1), own.view(-1), group=group)
    return torch.cat([stacked[rank, :, :size] for rank, size in enumerate(sizes)], 1)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        total = _summed(part, group)
        # Dynamo drops the gradient of a result that was written in place.
        return total.clone() if torch.compiler.is_compiling() else total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, divisor: int) -> Tensor:
        ctx.group, ctx.divisor = group, divisor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _summed(grad / ctx.divisor if ctx.divisor > 1 else grad, ctx.group), None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any, rank: int, sizes: Sequence[int]) -> Tensor:
        ctx.start, ctx.size = sum(sizes[:rank]), sizes[rank]
        return _joined(own, group, sizes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        own = grad.narrow(1, ctx.start, ctx.size)
        return own.clone(memory_format=torch.contiguous_format), None, None, None


class _SumSlice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any, rank: int, sizes: Sequence[int]) -> Tensor:
        ctx.group, ctx.sizes, longest = group, sizes, max(sizes)
        rows, length, width = part.shape
        if length == len(sizes) * longest:
            slices = part.unflatten(1, (len(sizes), longest)).movedim(1, 0).contiguous()
        else:
            slices = torch.stack([_padded(each, longest) for each in part.split_with_sizes(sizes, 1)])
        own = part.new_empty(rows, longest, width)
        distributed.reduce_scatter_tensor(own.view(-1), slices.view(-1), group=group)
        if sizes[rank] == longest and not torch.compiler.is_compiling():
            return own
        return own[:, : sizes[rank]].clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _joined(grad, ctx.group, ctx.sizes), None, None, None


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group = group
        stacked = own.new_empty(group.size(), *own.shape)
        distributed.all_gather_into_tensor(stacked.view(-1), own.contiguous().view(-1), group=group)
        return stacked

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        own = grad.new_empty(grad.shape[1:])
        distributed.reduce_scatter_tensor(own.view(-1), grad.contiguous().view(-1), group=ctx.group)
        return own, None
