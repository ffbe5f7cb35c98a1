"""Puts the results of a call's stages together."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal.ops import flash_attention

_MERGED_WIDTH = 8  # `merge_attention` takes multiples of it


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
    """No stage can give it: the kernels take a query without keys in their call to have none at all."""
    has_all = lse == sink.float()
    delta = out.to(torch.float32, copy=True).mul_(dout).sum(-1).masked_fill_(has_all, 0)
    shares = (sink.float() - lse).exp_().masked_fill_(has_all, 1)
    return (shares * (-delta if dlse is None else dlse - delta)).flatten(0, -2).sum(0).to(sink.dtype)
