"""Context parallelism of a layer, in the order of a `ContextPlan` or in the stripes of a `cp_group`.

Of P ranks, rank r's stripe is the tokens r, r + P, r + 2P, ... of every row. Stripes balance causal work
whatever the lengths of the packed sequences, and depend on shapes alone.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal.key_selection import causal_ranges
from foveal.layers.batch import Arrival, Batch
from foveal.layers.checks import check_size
from foveal.layers.striped_attention import striped_attention
from foveal.ops import core
from foveal.ops._operator import autocast
from foveal.parallel.context_attention import context_parallel_attention
from foveal.parallel.context_plan import ContextPlan
from foveal.parallel.halos import share_tokens
from foveal.parallel.ranks import Ranks, stripe_length, token_axis


def shard_tokens(x: Tensor, cp_group: Any, dim: int) -> Tensor:
    """Returns this rank's tokens of `x`, as a contiguous tensor that may be empty.

    Of P ranks, rank r gets the tokens r, r + P, r + 2P, and so on.

    Args:
        x: A tensor with an entry for each token of the whole batch, such as ids, labels or positions.
        cp_group: The layer's process group. With None, the one rank has all the tokens.
        dim: The axis of the tokens: 1 of a batch [B, S, ...], and 0 of packed ones.

    Example:
        ```python
        import torch, foveal

        input_ids = torch.randint(100, (2, 16))
        own_ids = foveal.shard_tokens(input_ids, None, dim=1)  # Pass the layer's cp_group for None.
        ```
    """
    return Ranks(cp_group, "cp_group").stripe(x, token_axis(x, dim)).contiguous()


def gather_tokens(x: Tensor, cp_group: Any, dim: int, *, global_length: int | None = None) -> Tensor:
    """The inverse of `shard_tokens`, which all ranks call together. The backward sums over the ranks.

    Args:
        x: This rank's tokens.
        cp_group: The layer's process group, or None for one rank.
        dim: The axis of the tokens.
        global_length: The result's size along `dim`. Without it, the ranks exchange their shapes.

    Example:
        ```python
        import torch, foveal

        x = torch.randn(2, 16, 8)
        assert torch.equal(foveal.gather_tokens(foveal.shard_tokens(x, None, 1), None, 1), x)
        ```
    """
    ranks, dim = Ranks(cp_group, "cp_group"), token_axis(x, dim)
    rows = x.shape[:dim].numel()
    length = whole_length(ranks, rows, x.shape[dim], global_length)
    whole = ranks.join_stripes(x.reshape(rows, x.shape[dim], x.shape[dim + 1 :].numel()), length)
    return whole.reshape(*x.shape[:dim], length, *x.shape[dim + 1 :])


class DividedBatch(Batch):
    """This rank's tokens. Their ranges, their sequences and any indices count those of all ranks."""

    def all_index_keys(self, keys: Tensor) -> Tensor:
        return self.all_latent_rows(keys)

    def _own(self, *values: Tensor) -> tuple[Tensor, ...]:
        rows = (torch.unflatten(x, 0, (self.rows, self.length)) for x in values)
        return tuple(self._take(x).flatten(0, 1).contiguous() for x in rows)

    def _take(self, whole: Tensor) -> Tensor:
        """This rank's tokens of [B, S, ...]."""
        raise NotImplementedError


class StripedBatch(DividedBatch):
    def __init__(self, ranks: Ranks, global_length: int | None, *arguments: Any) -> None:
        self.ranks, self._given_length = ranks, global_length
        super().__init__(*arguments)

    def all_latent_rows(self, kv: Tensor) -> Tensor:
        own = kv.view(self.rows, self.shape[-1], kv.shape[1])
        if self.checked_zero is not None and own.shape[1] == 0 and self.length > 0:
            # Unless the padding that this rank sends depends on the check, Inductor drops the check here.
            own = pad(own, (0, 0, 0, 1)) + self.checked_zero
        return self.ranks.join_stripes(own, self.length).flatten(0, 1)

    def reach(self, tokens: int) -> int:
        return min(tokens * self.ranks.size, self.length)

    def expanded_attention(
        self, scores: core.Scores, v_up: Tensor, deterministic: bool
    ) -> tuple[Tensor, Tensor]:
        layout = self.rows, self.length, self.ranks.rank, self.ranks.size
        return striped_attention(scores, v_up, self.sequences, *layout, deterministic=deterministic)

    def _whole_length(self) -> int:
        return whole_length(self.ranks, self.rows, self.shape[-1], self._given_length)

    def _take(self, whole: Tensor) -> Tensor:
        return self.ranks.stripe(whole, 1)


class PlannedBatch(DividedBatch):
    """The arguments after `plan` are those of `Batch`. The documents are the plan's.

    Of the other ranks' keys it receives those that its tokens see. The rest of their rows are zeros.
    """

    keeps_latent_rows = False  # Only `expanded_attention` will read them, and it takes this rank's own.
    selecting = 0  # stands for the indexer's settings, which the ranks compare

    def __init__(
        self, plan: ContextPlan, hidden: Tensor, cu_seqlens: Any, seqused: Any, *arguments: Any
    ) -> None:
        if cu_seqlens is not None or seqused is not None:
            raise ValueError(
                "with context, the documents are those of the plan; leave cu_seqlens and seqused out"
            )
        if not plan.schedule.visibility.is_causal:
            raise ValueError(
                "the layer attends causally within each document, which the plan does not describe; build it "
                "with causal=True, and without a window or a mask"
            )
        self.plan, self.ranks = plan, plan.ranks
        if plan.cu_seqlens is not None and isinstance(hidden, Tensor):
            cu_seqlens = plan.cu_seqlens.to(hidden.device)
        super().__init__(hidden, cu_seqlens, None, *arguments)

    def all_latent_rows(self, kv: Tensor) -> Tensor:
        return self.send_latent_rows(kv)()

    def all_index_keys(self, keys: Tensor) -> Tensor:
        return self.send_index_keys(keys)()

    def send_latent_rows(self, kv: Tensor) -> Arrival:
        return (lambda: kv) if self.keeps_latent_rows else share_tokens(self.plan, self.rows, kv)

    def send_index_keys(self, keys: Tensor) -> Arrival:
        return share_tokens(self.plan, self.rows, keys, self.selecting)

    def reach(self, tokens: int) -> int:
        return self.length

    def loss_weights(self, coefficient: float, mean: bool) -> Tensor:
        """A mean is over the tokens of all ranks, so that their losses add up to that of one process."""
        _, ends = causal_ranges(self.sequences.cu_seqlens_q, self.rows * self.length)
        return self._own(core.loss_weights(ends, coefficient, mean))[0]

    def expanded_attention(
        self, scores: core.Scores, v_up: Tensor, deterministic: bool
    ) -> tuple[Tensor, Tensor]:
        """Each rank expands its own tokens, and sends those keys and values to the ranks that see them."""
        (kv,) = (scores.kv,) if self.keeps_latent_rows else self._own(scores.kv)
        q, kv, k_up, v_up = autocast(scores.q, kv, scores.k_up, v_up)
        heads, plain, width = k_up.shape
        q = core.rope(q, scores.rotation, start=plain, interleaved=scores.interleaved)
        k, v = (torch.einsum("tc,hnc->thn", kv[:, :width], up) for up in (k_up, v_up))
        k = torch.cat([k, kv[:, None, width:].expand(-1, heads, -1)], 2)
        q, k, v = (torch.unflatten(x, 0, (self.rows, self.shape[-1])) for x in (q, k, v))
        options: dict[str, Any] = {"softmax_scale": scores.softmax_scale, "deterministic": deterministic}
        out, lse = context_parallel_attention(q, k, v, self.plan, return_lse=True, **options)
        return out.flatten(0, 1), lse.detach().mT.flatten(0, 1).contiguous()

    def warn_of_local_positions(self, ids: Tensor) -> None:
        """Positions may be anything, but a count of this rank's tokens is hardly ever meant. It waits."""
        count = torch.arange(self.shape[-1], device=ids.device)
        if (ids != count).any():
            return
        in_documents = (self.ends - self.starts - 1).view(self.shape)
        in_rows = self.plan.positions.to(ids.device)
        if (in_rows != count).any() and ((in_documents != count) & (in_documents >= 0)).any():
            warnings.warn(
                f"position_ids count the tokens of rank {self.ranks.rank} from 0, but the plan gives it "
                "others; take its share of the whole batch's positions with plan.shard, or leave them out",
                stacklevel=1,
            )

    def _positions(self, ids: Tensor | None) -> Tensor | None:
        if ids is not None and ids.dim() > 0 and self.shape[-1] != ids.shape[-1] == self.length:
            raise ValueError(
                f"position_ids has all {self.length} tokens, but rank {self.ranks.rank} has "
                f"{self.shape[-1]}; take its share with plan.shard"
            )
        return super()._positions(ids)

    def _whole_length(self) -> int:
        if self.shape[-1] != self.plan.positions.shape[0]:
            raise ValueError(
                f"hidden has {self.shape[-1]} tokens in a row, but rank {self.ranks.rank} has "
                f"{self.plan.positions.shape[0]} of the plan's {self.plan.length}; take them with plan.shard"
            )
        return self.plan.length

    def _take(self, whole: Tensor) -> Tensor:
        return self.plan.shard(whole, 1)


def whole_length(ranks: Ranks, rows: int, own: int, given: int | None) -> int:
    """The tokens of a row on all ranks together, of which this rank has `own`."""
    if given is not None:
        if not isinstance(given, torch.SymInt):
            check_size("global_length", given, least=0)
        if own != (expected := stripe_length(given, ranks.rank, ranks.size)):
            raise ValueError(
                f"global_length is {given}, of which rank {ranks.rank} of {ranks.size} should have "
                f"{expected} tokens, but it has {own}; take them with foveal.shard_tokens"
            )
        return given
    if ranks.size == 1:
        return own
    shapes = ranks.exchange([rows, own])
    length = sum(count for _, count in shapes)
    stripes = [[shapes[0][0], stripe_length(length, rank, ranks.size)] for rank in range(ranks.size)]
    if shapes != stripes:
        raise ValueError(
            f"the ranks of cp_group have {shapes} rows and tokens; expected {stripes}, as "
            "foveal.shard_tokens deals them"
        )
    return length
