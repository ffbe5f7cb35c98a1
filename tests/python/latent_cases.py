"""Inputs of latent attention and its indexer."""

from functools import partial

import torch

import formulas
import foveal
from harness import FP32, Case, assert_identical, in_float32, in_float64, int32, random


class MlaCase(Case):
    function = staticmethod(partial(foveal.mla_attention, return_lse=True))
    formula = staticmethod(formulas.mla)
    token_groups = (("out", "dq"), ("dkv",))


class LossCase(Case):
    function = staticmethod(foveal.indexer_loss)
    formula = staticmethod(formulas.indexer_loss)
    token_groups = ()

    def flash(self):
        return in_float32(self.formula, self.inputs, self.upstream, **self.options)


class TopkCase(Case):
    function = staticmethod(foveal.indexer_topk)

    def check(self, actual=None):
        """Demands the very indices of the formula, so the scores must be exact in float32."""
        __tracebackhide__ = True
        actual = actual or self.run()
        assert_identical(actual, {"indices": formulas.topk(**in_float64(self.inputs), **self.options)})
        return actual


def random_indices(device, queries, keys, slots, unused=0.2):
    """Unsorted and with repeats; the unused slots hold all kinds of values outside [0, keys)."""
    outside = int32([-1, -1, -2, keys, keys + 1, -(2**31), 2**31 - 1], device)
    indices = torch.randint(max(keys, 1), (queries, slots), dtype=torch.int32, device=device)
    fillers = outside[torch.randint(len(outside), indices.shape, device=device)]
    return indices.where(torch.rand(indices.shape, device=device) >= unused, fillers)


def overlapping_indices(device, queries, keys, slots):
    """Unsorted and without repeats. All queries prefer the same keys."""
    scores = torch.randn(keys, device=device) + 0.5 * torch.randn(queries, keys, device=device)
    return scores.topk(slots).indices.int()


def key_ranges(device, queries, keys, kind):
    """The keywords `starts` and `ends`; None gives neither."""
    own_end = torch.arange(queries) + 1 + keys - queries
    bounds = torch.randint(keys + 1, (2, queries)).sort(0).values
    wild = torch.tensor([-(2**31), -1, 0, 1, keys // 2, keys, keys + 1, 2**31 - 1])[
        torch.randint(8, (2, queries))
    ]
    ranges = {
        None: {},
        "full": {"ends": torch.full((queries,), keys)},
        "window": {"starts": own_end - 70},
        "documents": {"starts": (own_end - 1) // 100 * 100, "ends": own_end},
        "random": {"starts": bounds[0], "ends": bounds[1]},
        "wild": {"starts": wild[0], "ends": wild[1]},
    }[kind]
    return {name: int32(values, device) for name, values in ranges.items()}


RANGES = [None, "full", "window", "documents", "random", "wild"]


def mla(
    device,
    queries,
    keys,
    slots=None,
    ranges=None,
    heads=16,
    widths=(576, 512),
    dtype=None,
    sink=False,
    dlse=False,
    **options,
):
    kind = {"device": device, "dtype": dtype}
    inputs = {"q": random(queries, heads, widths[0], **kind), "kv": random(keys, widths[0], **kind)}
    if sink:
        inputs["learnable_sink"] = random(heads, device=device, dtype=FP32, std=2)
    upstream = {
        "out": random(queries, heads, widths[1], **kind),
        "lse": random(queries, heads, device=device, dtype=FP32) if dlse else None,
    }
    defaults = {"softmax_scale": 1.5 * widths[0] ** -0.5, "v_dim": widths[1]}
    if slots is not None:
        defaults["indices"] = random_indices(device, queries, keys, slots)
    return MlaCase(inputs, upstream, defaults | key_ranges(device, queries, keys, ranges) | options)


def indexer_inputs(device, queries, keys, index_shape, dtype):
    """Multiples of small powers of two: every score is exact in float32, and ties and zeros occur."""
    heads, width = index_shape
    inputs = {
        "index_q": random(queries, heads, width, device=device, dtype=dtype),
        "index_k": random(keys, width, device=device, dtype=dtype),
        "weights": random(queries, heads, device=device, dtype=FP32),
    }
    for tensor in inputs.values():
        tensor.mul_(4).round_().div_(4)
    inputs["weights"].mul_(2.0 ** -((heads * width).bit_length() // 2 - 1))
    return inputs


def topk(device, queries, keys, count, ranges=None, index_shape=(4, 64), dtype=None, **options):
    inputs = indexer_inputs(device, queries, keys, index_shape, dtype)
    return TopkCase(
        inputs, {"indices": None}, {"topk": count} | key_ranges(device, queries, keys, ranges) | options
    )


def loss_of(attention, index_shape=(4, 64), **options):
    """The loss whose target is the given case of latent attention."""
    q, kv = attention.inputs["q"], attention.inputs["kv"]
    _, lse = formulas.mla(**{name: x.float() for name, x in attention.inputs.items()}, **attention.options)
    shared = {name: value for name, value in attention.options.items() if name != "v_dim"}
    return LossCase(
        indexer_inputs(q.device.type, len(q), len(kv), index_shape, q.dtype),
        {"loss": random(len(q), device=q.device.type, dtype=FP32, std=64)},
        {"q": q, "kv": kv, "lse": lse} | shared | options,
    )


def loss(device, queries, keys, index_shape=(4, 64), relu=True, **attention):
    return loss_of(mla(device, queries, keys, **attention), index_shape, relu=relu)
