"""`ContextPlan`: which rank has which tokens of a sequence, and which keys it needs from the others."""

import os
import warnings
from functools import cache
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, distributed

from foveal.flash_attention import WindowSize
from foveal.key_selection import causal_ranges
from foveal.ops import sparse
from foveal.ops._operator import check_count
from foveal.ops.sharding import is_dtensor
from foveal.parallel import gathering, staged_sparse
from foveal.parallel.agreement import agree, sharing_refusals
from foveal.parallel.orders import ORDERS
from foveal.parallel.plan_operator import call_on_all_ranks, handle_of
from foveal.parallel.ranks import Ranks, token_axis
from foveal.parallel.stages import Schedule
from foveal.parallel.visibility import Visibility
from foveal.torch_internals import is_in_forward_ad
from foveal.variants.mask import Mask

_LEAST_DEFAULT_BUDGET = 16384


class ContextPlan:
    """Divides the tokens of a sequence among the ranks of a group, for attention under a given mask.

    All ranks build it together, from the same arguments, which describe the whole sequence. One plan serves
    any number of calls and layers, and every row of a batch. It never pads: the ranks may have different
    numbers of tokens, or none. A query sees the keys that `causal`, `window_size`, its document and `mask`
    all allow.

    Args:
        group: The process group. None does not mean the world: this rank alone then has all the tokens.
        length: The number of tokens on all ranks together.
        causal: Hides the keys after a query's own.
        window_size: How many keys before and after its own a query sees; None or -1 is unlimited.
        cu_seqlens: int32 [documents + 1], the offsets of packed documents. A token outside them is padding.
        mask: A `Mask` of shape [B or 1, H or 1, length, length].
        order: "balanced" gives the ranks equal numbers of tokens and about equal numbers of visible pairs.
            "zigzag" is Megatron's order, by document. "contiguous" gives each rank one piece, and "striped"
            gives rank r of P the tokens r, r + P, and so on.
        max_remote_keys: How many tokens' keys and values of other ranks a rank holds at once. By default
            that is four times a rank's share of the tokens, and at least 16,384. A layer that needs all the
            narrow keys that it sees at once raises an error if it cannot keep a number given here.
        device: Where `positions` is. By default that is where `mask` or `cu_seqlens` is, if that is a GPU,
            or the current GPU if the group takes no CPU tensors.

    Attributes:
        positions: int64 [S_local], the positions of this rank's tokens in the whole sequence, ascending.
        length: As given.
        cu_seqlens: A copy of the offsets in int32, where `positions` is, or None.

    Example:
        ```python
        import torch, foveal

        cu_seqlens = torch.tensor([0, 30, 100], dtype=torch.int32)
        plan = foveal.ContextPlan(None, 100, causal=True, cu_seqlens=cu_seqlens)  # Pass your group for None.
        input_ids = torch.randint(1000, (1, 100))
        own_ids = plan.shard(input_ids, 1)
        assert torch.equal(own_ids, input_ids[:, plan.positions])
        assert torch.equal(plan.gather(own_ids, 1), input_ids)
        ```
    """

    def __init__(
        self,
        group: Any,
        length: int,
        *,
        causal: bool = False,
        window_size: WindowSize = (None, None),
        cu_seqlens: Tensor | None = None,
        mask: Mask | None = None,
        order: str = "balanced",
        max_remote_keys: int | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        self.ranks = ranks = Ranks(group)
        ranks.enlist()
        if group is None and (processes := _processes()) > 1:
            _warn_of_no_group(processes)
        with sharing_refusals(ranks), torch.inference_mode(False):
            self.length = length = _integer("length", length)
            check_count("length", length)
            if not isinstance(order, str) or order not in ORDERS:
                raise ValueError(f"order is {order!r}; expected one of {list(ORDERS)}")
            self.order, self.max_remote_keys = order, _budget(max_remote_keys, length, ranks)
            self.given_budget = None if max_remote_keys is None else self.max_remote_keys
            visibility = Visibility(length, causal, window_size, cu_seqlens, mask)
            owners = ORDERS[order](visibility, ranks.size)
            # One stage is in use while the next arrives.
            self.schedule = schedule = Schedule(ranks, visibility, owners, self.max_remote_keys // 2)
            self.handle = handle_of(schedule)

            device = _default_device(ranks, mask, cu_seqlens) if device is None else device
            self.positions = torch.tensor(schedule.positions[ranks.rank], device=device)
            offsets = torch.tensor(visibility.offsets, dtype=torch.int32, device=device)
            self.cu_seqlens = None if cu_seqlens is None else offsets
            facts = {"length": length, "order": order, "max_remote_keys": self.given_budget}
            facts |= visibility.checksums()
        agree(ranks, "ContextPlan", facts)
        schedule.identity = repr(facts).encode()
        schedule.divide()

    @property
    def check_ranks(self) -> bool:
        """Whether each call compares its input among the ranks, from host to host. Set it on all ranks."""
        return self.schedule.checks

    @check_ranks.setter
    def check_ranks(self, checks: bool) -> None:
        self.schedule.checks = checks

    def shard(self, x: Tensor, dim: int) -> Tensor:
        """Returns this rank's tokens of `x`, which has all `length` of them along `dim`. It sends nothing."""
        dim = token_axis(x, dim)
        if x.shape[dim] != self.length:
            raise ValueError(
                f"x has shape {list(x.shape)}; expected the plan's {self.length} tokens along axis {dim}"
            )
        return x.index_select(dim, self.positions.to(x.device))

    def gather(self, x: Tensor, dim: int) -> Tensor:
        """The inverse of `shard`, which all ranks call together. The backward sums over the ranks."""
        with sharing_refusals(self.schedule.checked_ranks):
            dim = token_axis(x, dim)
        arguments = x, self.handle, dim, self.length, x.requires_grad and torch.is_grad_enabled()
        return call_on_all_ranks(self.schedule, gathering.gather, *arguments)

    def attend_to_blocks(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        indices: Tensor,
        starts: Tensor | None,
        ends: Tensor | None,
        sink: Tensor | None,
        *options: Any,
    ) -> tuple[Tensor, Tensor]:
        """The output and the LSE of `sparse_attention` with this plan as its `context`."""
        with sharing_refusals(self.schedule.checked_ranks):
            self._check_sparse(q=q, k=k, v=v, indices=indices, starts=starts, ends=ends, learnable_sink=sink)
            sparse.forward.check(q, k, v, indices, starts, ends, sink, *options)
        whole = torch.arange(2, dtype=torch.int32, device=q.device) * self.length
        offsets = whole if self.cu_seqlens is None else self.cu_seqlens.to(q.device)
        first, last = (self.shard(each, 0) for each in causal_ranges(offsets, self.length))
        ranges = first if starts is None else starts, last if ends is None else ends
        arguments = q, k, v, indices, *ranges, sink, *options
        if self.ranks.size == 1:
            return sparse.forward(*arguments)
        any_key = starts is not None or ends is not None
        learns = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sink))
        own = self.handle, self.length, self.max_remote_keys, any_key, learns
        return call_on_all_ranks(self.schedule, staged_sparse.forward, *arguments, *own)

    def _check_sparse(self, **tensors: Any) -> None:
        if not self.schedule.visibility.is_causal:
            raise ValueError("sparse_attention needs a plan with causal=True, and without a window or a mask")
        if not torch.compiler.is_compiling() and is_in_forward_ad():  # PyTorch would drop the tangents.
            raise NotImplementedError("sparse_attention does not support forward-mode AD")
        tokens = self.positions.shape[0]
        for name, x in tensors.items():
            if not isinstance(x, Tensor):
                continue
            if type(x) is not Tensor and is_dtensor(x):
                raise TypeError(f"{name} is a DTensor; expected a plain tensor, such as its to_local()")
            if name != "learnable_sink" and (x.dim() == 0 or x.shape[0] != tokens):
                raise ValueError(
                    f"{name} has shape {list(x.shape)}; expected this rank's {tokens} tokens along axis 0, "
                    "as plan.shard takes them"
                )

    def __repr__(self) -> str:
        return (
            f"ContextPlan(length={self.length}, order={self.order!r}, rank {self.ranks.rank} of "
            f"{self.ranks.size} with {len(self.positions)} tokens)"
        )


def _processes() -> int:
    """Those of the job. Before the default group exists, `distributed.group.WORLD` is None too."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size()
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() else 1


@cache
def _warn_of_no_group(processes: int) -> None:
    warnings.warn(
        f"ContextPlan got None for its group in a job of {processes} processes, and so leaves all the tokens "
        "on this one. To divide them among all, pass torch.distributed.group.WORLD after init_process_group. "
        "To keep them here without this warning, pass a group of this rank alone",
        stacklevel=3,
    )


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {torch.typename(value)}")
    return int(value)


def _budget(given: Any, length: int, ranks: Ranks) -> int:
    if given is None:
        return max(4 * -(-length // ranks.size), _LEAST_DEFAULT_BUDGET)
    if _integer("max_remote_keys", given) < 2:
        raise ValueError(f"max_remote_keys is {given}; expected at least 2, for two stages of one key")
    return int(given)


def _default_device(ranks: Ranks, *given: Mask | Tensor | None) -> torch.device:
    for each in given:
        if each is not None and each.device.type != "cpu":
            return each.device
    if ranks.size > 1 and "cpu:" not in distributed.get_backend_config(ranks.group):
        return torch.device("cuda")
    return torch.get_default_device()
