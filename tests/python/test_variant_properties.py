"""Seeded random combinations of masks, biases, score functions and dropout with every other option."""

import math
import random as python_random

import pytest
import torch

import foveal
from harness import BF16, FP16, FP32, Case, assert_identical, random

SEED = 0x1234_5678_9ABC
CAPTURED = "head", "query", "key", "table"


def kept_by_dropout(batch, heads, queries, keys, p):
    """The pattern that kernels/variants/dropout.hpp describes."""
    bits = SEED * 0x9E3779B97F4A7C15 % 2**64
    bits ^= bits >> 32
    stream = bits % 2**32 + torch.arange(batch * heads).view(batch, heads, 1, 1)
    q, k = torch.arange(queries)[:, None], torch.arange(keys)
    left, right = k & ~9, (q & ~8) ^ (bits >> 32)
    for number in range(7):
        product, dither = left * 0xD256D193, right
        left, right = ((product >> 32) ^ (stream + number * 0x9E3779B9) ^ right) % 2**32, product % 2**32
    whole, fraction = divmod(int(p * 2**39), 2**32)
    draws = (torch.where(k & 8 == 0, left, right) >> 16 * (k & 1) + (q & 8)) % 128
    return draws >= whole + (dither < fraction)


def score_function(kind, head, query, key, table):
    return {
        None: None,
        "distance": lambda s, b, h, q, k: s - 0.03 * head[h] * (q - k).abs(),
        "gates": lambda s, b, h, q, k: s * query[b, q].sigmoid() * 3 + key[h, k] * head[h],
        "cap": lambda s, b, h, q, k: (2 + head[h] ** 2) * torch.tanh(s / (2 + head[h] ** 2)),
        "table": lambda s, b, h, q, k: s + table[h, ((q - k) // 16).clamp(-4, 4) + 4],
    }[kind]


class Variant(Case):
    token_groups = ()

    @staticmethod
    def function(q, k, v, *, visible, kind, sink=None, **options):
        captured = {name: options.pop(name, None) for name in CAPTURED}
        return foveal.flash_attn_func(
            q, k, v,
            mask=None if visible is None else foveal.Mask.from_dense(visible),
            score_mod=score_function(kind, **captured),
            learnable_sink=sink,
            dropout_seed=torch.tensor([SEED], device=q.device) if options["dropout_p"] else None,
            return_lse=True,
            **options,
        )  # fmt: skip

    @staticmethod
    def scores(q, k, *, visible, kind, causal, window_size, softcap, alibi_slopes, bias=None, **rest):
        (batch, queries, heads, width), keys = q.shape, k.shape[1]
        b, h, i, j = (
            torch.arange(size, device=q.device).view(-1, *[1] * (3 - axis))
            for axis, size in enumerate((batch, heads, queries, keys))
        )
        ahead = j - (i + keys - queries)
        k = k.repeat_interleave(heads // k.shape[2], 2)
        z = torch.einsum("bqhd,bkhd->bhqk", q, k) * (rest["softmax_scale"] or width**-0.5)
        z = softcap * torch.tanh(z / softcap) if softcap else z
        z = z if alibi_slopes is None else z - alibi_slopes[h] * ahead.abs()
        z = z if bias is None else z + bias
        if kind:
            captured = {name: rest.get(name) for name in CAPTURED}
            z = score_function(kind, **captured)(z, b, h, i, j)
        left, right = (math.inf if side is None else side for side in window_size)
        seen = (ahead >= -left) & (ahead <= (0 if causal else right))
        return z.masked_fill(~(seen if visible is None else seen & visible), -math.inf)

    @classmethod
    def formula(cls, q, k, v, *, dropout_p, sink=None, **options):
        z = cls.scores(q, k, **options)
        extra = (
            torch.full_like(z[..., :1], -math.inf)
            if sink is None
            else sink[:, None, None].expand_as(z[..., :1])
        )
        z = torch.cat([z, extra.to(z.dtype)], -1)
        is_keyless = z.amax(-1, keepdim=True) == -math.inf
        z = z.masked_fill(is_keyless, 0)
        weights = z.softmax(-1).masked_fill(is_keyless, 0)[..., :-1].to(v.dtype)
        if dropout_p:
            weights = weights * kept_by_dropout(*weights.shape, dropout_p).to(q.device) / (1 - dropout_p)
        out = torch.einsum("bhqk,bkhd->bqhd", weights, v.repeat_interleave(q.shape[2] // v.shape[2], 2))
        return out, z.logsumexp(-1).masked_fill(is_keyless[..., 0], -math.inf)


def random_mask(draw, shape):
    """Blocks that are empty, full or speckled, so that tiles of every kind lie between holes."""
    batch, heads, queries, keys = shape
    rows, columns = draw.choice([(64, 128), (128, 128), (128, 256), (50, 70), (1000, 33)])
    grid = (draw.choice([1, batch]), draw.choice([1, heads]), -(-queries // rows), -(-keys // columns))
    density = torch.tensor([0, 0, 1, 1, 0.02, 0.5])[torch.randint(draw.choice([4, 6]), grid)]
    density = density.repeat_interleave(rows, 2).repeat_interleave(columns, 3)[..., :queries, :keys]
    return torch.rand(density.shape) < density


def draw_variant(seed, device, widths):
    draw = python_random.Random(seed)
    torch.manual_seed(seed)
    dtype = draw.choice([BF16, BF16, FP16] if device != "cpu" else [BF16, FP16, FP32])
    batch, key_heads, group = draw.choice([1, 2]), draw.choice([1, 2]), draw.choice([1, 1, 2, 3])
    queries, keys = (draw.choice([1, 17, 64, 129, 200, 256, 333, 520]) for _ in range(2))
    width, value_width = draw.choice(widths)
    heads = key_heads * group
    shape = batch, heads, queries, keys

    def new(*sizes, dtype=dtype):
        return random(*sizes, device=device, dtype=dtype)

    inputs = {
        "q": new(batch, queries, heads, width),
        "k": new(batch, keys, key_heads, width),
        "v": new(batch, keys, key_heads, value_width),
    }
    kind = draw.choice([None, None, None, None, "distance", "gates", "cap", "table"])
    if kind in ("distance", "gates", "cap"):
        inputs["head"] = new(heads, dtype=FP32)
    if kind == "gates":
        inputs |= {"query": new(batch, queries, dtype=FP32), "key": new(heads, keys, dtype=FP32)}
    if kind == "table":
        inputs["table"] = new(heads, 9, dtype=FP32)
    if draw.random() < 0.3:
        sizes = [draw.choice([1, size]) for size in shape[:2]] + [
            draw.choice([1, size, size]) for size in shape[2:]
        ]
        inputs["bias"] = new(*sizes, dtype=draw.choice([dtype, FP32]))
    if draw.random() < 0.3:
        inputs["sink"] = new(heads, dtype=FP32)
    options = {
        "visible": random_mask(draw, shape).to(device) if draw.random() < 0.7 else None,
        "kind": kind,
        "dropout_p": draw.choice([0, 0, 0.25]),
        "causal": draw.random() < 0.4,
        "window_size": (draw.choice([None, None, 0, 70, 200]), draw.choice([None, None, 130])),
        "softmax_scale": draw.choice([None] * 7 + [-0.1]),
        "softcap": draw.choice([0] * 7 + [5.0]),
        "alibi_slopes": new(heads, dtype=FP32).abs() / 50 if draw.random() < 0.1 else None,
        "deterministic": draw.random() < 0.5,
    }
    upstream = {"out": new(batch, queries, heads, value_width), "lse": new(batch, heads, queries, dtype=FP32)}
    return Variant(inputs, upstream, options)


WIDTHS = {
    "narrow": [(64, 64), (128, 128), (20, 36), (192, 128), (256, 256)],
    "wide": [(512, 512), (300, 36), (64, 440)],
}


@pytest.mark.parametrize("widths", WIDTHS.values(), ids=WIDTHS)
def test_random_variant(device, draw_seed, widths):
    case = draw_variant(draw_seed, device, widths)
    results = case.check()
    if case.options["deterministic"]:
        assert_identical(case.run(), results)

    with torch.no_grad():
        *_, max_logits = case.function(**case.inputs, **case.options, return_max_logits=True)
        inputs = {name: each.double() for name, each in case.inputs.items() if name != "v"}
        expected = case.scores(**inputs, **case.options).amax((0, 2, 3))
    torch.testing.assert_close(max_logits.double(), expected, rtol=0, atol=0.02)
