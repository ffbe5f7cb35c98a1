"""Puts the results of a call's stages together."""

import torch
from torch import Tensor, distributed
from torch.nn.functional import pad

from foveal.ops import flash_attention
from foveal.parallel.ranks import Ranks
from foveal.torch_internals import assert_on_device

_MERGED_WIDTH = 8  # `merge_attention` takes multiples of it
_COARSE_LSE = 2.0**17  # from which float32 rounds a stage's share of a row by a hundredth or more
_TOO_COARSE = (
    "context_parallel_attention cannot differentiate a row whose largest score is 131072 or more in "
    "magnitude, as under a bias of -1e9 on all of its keys; hide keys with -inf or the plan's mask, or leave "
    "such rows out of the loss"
)


class Merged:
    """The attention on the keys of all stages so far, in float32.

    Outputs are [..., heads, width], and LSEs [..., heads].
    """

    total: Tensor | None = None
    lse: Tensor

    def add(self, part: Tensor, lse: Tensor) -> None:
        missing = -part.shape[-1] % _MERGED_WIDTH
        part, lse = (pad(part, (0, missing)) if missing else part).flatten(0, -3), lse.flatten(0, -2)
        if self.total is None:
            # A view of one head's LSEs may be contiguous, and yet not aligned as the kernel needs it.
            self.total, self.lse = part.float().contiguous(), lse.clone(memory_format=torch.contiguous_format)
        else:
            flash_attention.merge_attention(self.total, self.lse, part, lse)

    def write(self, out: Tensor, lse: Tensor) -> None:
        if self.total is None:
            out.zero_()
            lse.fill_(-torch.inf)
        else:
            out.copy_(self.total[..., : out.shape[-1]].unflatten(0, out.shape[:-2]))
            lse.copy_(self.lse.view(lse.shape))


class Sum:
    """A sum in float32, whose first addition needs no zeros and whose last also converts."""

    total: Tensor | None = None
    latest: Tensor | None = None

    def add(self, part: Tensor) -> None:
        if self.total is None:
            self.total = part
            return
        if self.latest is not None:
            self.total = self.total.float().add_(self.latest)
        self.latest = part

    def write(self, result: Tensor) -> None:
        if self.total is None:
            result.zero_()
        elif self.latest is None:
            result.copy_(self.total)
        else:
            torch.add(self.total, self.latest, out=result)


def sink_gradient(sink: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None) -> Tensor:
    """From the results of the whole, since the stage that had the sink may have no keys to run on."""
    has_all = lse == sink.float()
    delta = out.to(torch.float32, copy=True).mul_(dout).sum(-1).masked_fill_(has_all, 0)
    shares = (sink.float() - lse).exp_().masked_fill_(has_all, 1)
    return (shares * (-delta if dlse is None else dlse - delta)).flatten(0, -2).sum(0).to(sink.dtype)


def refuse_coarse_rows(
    ranks: Ranks, sink: Tensor | None, lse: Tensor, dout: Tensor, dlse: Tensor | None
) -> None:
    """Raises on all ranks if a row has a gradient, and an LSE that has lost the logarithm of its keys' count.

    Each stage's backward would take such a row's keys for all that it has, and give them its whole gradient.
    """
    is_coarse = lse.isfinite() & (lse.abs() >= _COARSE_LSE)
    if sink is not None:
        is_coarse &= lse != sink.float()
    matters = dout.any(-1) if dlse is None else dout.any(-1) | (dlse != 0)
    found = (is_coarse & matters).any().int()
    distributed.all_reduce(found, distributed.ReduceOp.MAX, ranks.group)
    if not found.is_cpu:
        assert_on_device(found == 0, _TOO_COARSE)
    elif found:
        raise ValueError(_TOO_COARSE)
