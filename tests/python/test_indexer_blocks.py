"""The indexer on blocks: pooled keys, block maxima, groups, forced blocks and two levels."""

import dataclasses

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import foveal
from block_cases import attention_scores, divergence, packed_ranges, selection, visible, whole_numbers
from foveal import Blocks, indexer
from foveal.ops import indexer_blocks
from harness import assert_accurate, assert_identical, differentiate, in_float64, int32, random

LENGTHS, TOKENS = [45, 0, 3, 1, 38], 90  # and three tokens of padding
# The rule, and the shape of a token's index queries.
RULES = {
    "tokens": (Blocks(first=2, last=1), (4, 64)),
    "mean": (Blocks(4, pooled=True, tail=True), (4, 64)),
    "kpool": (Blocks(3, pooled=True, target="sum", first=1, last=1), (4, 64)),
    "pooled groups": (Blocks(2, pooled=True, tail=True, last=2), (2, 4, 64)),
    "maxima": (Blocks(5, last=1), (2, 1, 64)),
    "shared maxima": (Blocks(7, first=1), (4, 64)),
}
every_rule = pytest.mark.parametrize("rule", RULES)


def rows_of(blocks, tokens=TOKENS):
    return tokens // blocks.size if blocks.pooled else tokens


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(
        indexer_blocks, "_chunks", lambda queries, _: (slice(at, at + 32) for at in range(0, queries, 32))
    )


@every_rule
@pytest.mark.parametrize("topk", [3, 4, 50])
def test_selection(device, rule, topk):
    blocks, shape = RULES[rule]
    _, starts, ends = packed_ranges(LENGTHS, device, 3)
    scores, relu = whole_numbers(device, TOKENS, rows_of(blocks), shape), rule != "maxima"
    chosen = foveal.indexer_topk(*scores, topk, starts=starts, ends=ends, relu=relu, blocks=blocks)
    assert torch.equal(chosen, selection(*scores, topk, blocks, starts, ends, relu=relu))


@every_rule
@pytest.mark.parametrize("for_each_group", [False, True])
def test_selection_among_candidates(device, small_chunks, rule, for_each_group):
    blocks, shape = RULES[rule]
    blocks = dataclasses.replace(blocks, candidate_size=2 * blocks.size)
    _, starts, ends = packed_ranges(LENGTHS, device, 3)
    scores = whole_numbers(device, TOKENS, rows_of(blocks), shape)
    groups = shape[:-2] if for_each_group else ()
    candidates = torch.randint(-1, 50 // blocks.candidate_size, (TOKENS, *groups, 4), device=device).int()
    candidates[::7, ..., 0] = 2**31 - 1
    chosen = foveal.indexer_topk(*scores, 4, starts=starts, ends=ends, blocks=blocks, candidates=candidates)
    assert torch.equal(chosen, selection(*scores, 4, blocks, starts, ends, candidates))


@pytest.mark.parametrize("size", [2, 16, 128, 200])
def test_block_maxima_of_long_rows(device, size):
    index_q, index_k, weights = whole_numbers(device, 5, 3000, (4, 64))
    starts, ends = int32([0, 1, 77, 2999, 0], device), int32([3000, 2999, 2500, 3000, 9 * size + 1], device)
    options = {"starts": starts, "ends": ends, "blocks": Blocks(size)}
    assert torch.equal(
        foveal.indexer_topk(index_q, index_k, weights, 9, **options),
        selection(index_q, index_k, weights, 9, **options),
    )
    index_k[2400] = torch.nan  # ranks above every number
    assert 2400 // size in foveal.indexer_topk(index_q, index_k, weights, 9, **options)[0]


@pytest.mark.parametrize(("rule", "queries"), [("maxima", 11), ("tokens", TOKENS), ("mean", TOKENS)])
def test_the_default_is_causal(device, rule, queries):
    blocks, shape = RULES[rule]
    scores = whole_numbers(device, queries, rows_of(blocks), shape)
    ends = torch.arange(TOKENS - queries + 1, TOKENS + 1, device=device).int()
    expected = selection(*scores, 4, blocks, ends * 0, ends)
    assert torch.equal(foveal.indexer_topk(*scores, 4, blocks=blocks), expected)


def test_key_blocks(device):
    offsets = int32([2, 13, 13, 15, 16, 29], device)
    x = torch.arange(1.0, 34.0, device=device, requires_grad=True)
    rows = foveal.key_blocks(x[:, None], 4, offsets)[..., 0]
    assert rows[:, 0].tolist() == [3, 7, 0, 0, 17, 21, 25, 0]
    assert (rows.diff()[rows[:, 0] > 0] == 1).all()
    rows.sum().backward()
    assert x.grad.tolist() == [float(2 <= at < 10 or 16 <= at < 28) for at in range(33)]
    assert torch.equal(foveal.key_blocks(x, 4), x[:32].view(8, 4))
    assert foveal.key_blocks(x[:3], 4, offsets).shape == (0, 4)


class Loss:
    def __init__(self, device, rule, sparse, shape=None, lengths=LENGTHS, padding=3):
        self.blocks, shape = RULES[rule][0], shape or RULES[rule][1]
        _, starts, ends = packed_ranges(lengths, device, padding)
        tokens = len(starts)
        self.inputs = {
            "index_q": random(tokens, *shape, device=device, std=0.5),
            "index_k": random(rows_of(self.blocks, tokens), shape[-1], device=device, std=0.5),
            "weights": torch.randn(tokens, *shape[:-1], device=device) / 3,
        }
        self.q, self.k = random(tokens, 4, 160, device=device), random(tokens, 2, 160, device=device)
        self.ranges, self.indices = {"starts": starts, "ends": ends}, None
        if sparse:  # in any order, with repeats and with blocks that are out of reach
            self.indices = torch.randint(
                -1, 48 // self.blocks.size, (tokens, *shape[:-2], 6), device=device
            ).int()
        seen = visible(self.indices, self.blocks.size, starts, ends, tokens)
        self.lse = attention_scores(self.q.float(), self.k.float(), seen, 0.1).logsumexp(2)
        self.upstream = {"loss": torch.randn(tokens, *shape[:-2], device=device)}

    def ours(self, index_q, index_k, weights, **options):
        attention = self.q, self.k, self.lse, self.indices
        options |= {"softmax_scale": 0.1, "blocks": self.blocks, **self.ranges}
        return foveal.indexer_loss(index_q, index_k, weights, *attention, **options)

    def formula(self, index_q, index_k, weights):
        keys = self.indices, self.blocks, *self.ranges.values()
        return divergence(index_q, index_k, weights, self.q, self.k, *keys, 0.1)

    def run(self, function=None, **options):
        return differentiate(function or self.ours, self.inputs, self.upstream, **options)

    def check(self, **options):
        exact = differentiate(self.formula, in_float64(self.inputs), self.upstream)
        assert_accurate(self.run(**options), exact, self.run(self.formula), self.q.dtype)


@every_rule
@pytest.mark.parametrize("form", ["dense", "sparse", "recomputed"])
def test_loss(device, small_chunks, monkeypatch, rule, form):
    if form == "recomputed":
        monkeypatch.setattr(indexer, "_MAX_KEPT_SLOTS", 0)
    Loss(device, rule, form != "dense").check()


@pytest.mark.parametrize(("width", "deterministic"), [(256, False), (256, True), (168, False)])
def test_wide_index_heads(device, width, deterministic):
    case = Loss(device, "tokens", sparse=False, shape=(16, width), lengths=[300])
    case.check(deterministic=deterministic)
    scores = whole_numbers(device, 303, 303, (16, width))
    chosen = foveal.indexer_topk(*scores, 9, blocks=case.blocks, **case.ranges)
    assert torch.equal(chosen, selection(*scores, 9, case.blocks, **case.ranges))


def test_a_deterministic_loss_repeats(device):
    case = Loss(device, "maxima", sparse=True)
    assert_identical(case.run(deterministic=True), case.run(deterministic=True))


@pytest.mark.parametrize("rule", ["mean", "maxima"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("lengths", "padding"), [([], 0), ([], 5), ([1, 1], 0)])
def test_empty_work(device, rule, sparse, lengths, padding):
    case = Loss(device, rule, sparse, lengths=lengths, padding=padding)
    assert not any(result.any() for result in case.run().values())
    scores = *case.inputs.values(), 2
    nothing = int32([[]], device).expand(len(case.q), 0)
    for candidates in (None, nothing):
        chosen = foveal.indexer_topk(*scores, blocks=case.blocks, candidates=candidates, **case.ranges)
        assert torch.equal(chosen, selection(*scores, case.blocks, **case.ranges, candidates=candidates))


@pytest.mark.parametrize("width", [128, 256])
def test_pooled_keys_in_fp8(device, width):
    """The FP8 tensor cores add with fewer bits, so a near tie may fall either way."""
    blocks, (_, starts, ends) = RULES["mean"][0], packed_ranges([200, 101], device)
    index_q, index_k = random(301, 16, width, device=device), random(75, width, device=device)
    weights, options = torch.rand(301, 16, device=device), {"blocks": blocks, "starts": starts, "ends": ends}
    chosen = foveal.indexer_topk(index_q, index_k, weights, 9, quantize="fp8", **options)
    rounded = (foveal.layers.quantize_index(x, "fp8") for x in (index_q, index_k))
    assert (chosen == selection(*rounded, weights, 9, **options)).all(1).float().mean() > 0.95


def test_quantize_rounds_both_operands():
    case = Loss("cpu", "pooled groups", sparse=True)
    index_q, index_k, weights = case.inputs.values()
    rounded = *(foveal.layers.quantize_index(x, "mxfp4") for x in (index_q, index_k)), weights
    assert torch.equal(case.ours(index_q, index_k, weights, quantize="mxfp4"), case.ours(*rounded))
    assert torch.equal(
        foveal.indexer_topk(index_q, index_k, weights, 3, blocks=case.blocks, quantize="mxfp4"),
        foveal.indexer_topk(*rounded, 3, blocks=case.blocks),
    )


@pytest.mark.parametrize("rule", ["mean", "maxima"])
def test_compiled_in_one_graph(compiler, rule):
    case = Loss("cpu", rule, sparse=True)

    def select(*scores):
        pool = foveal.indexer_topk(*scores, 5, blocks=case.blocks, **case.ranges)
        return foveal.indexer_topk(*scores, 2, blocks=case.blocks, candidates=pool, **case.ranges)

    compile_ = torch.compile(backend="aot_eager", fullgraph=True)
    assert torch.equal(compile_(select)(*case.inputs.values()), select(*case.inputs.values()))
    assert_identical(case.run(compile_(case.ours)), case.run())


@pytest.mark.parametrize("blocks", [foveal.Blocks(4, last=1), foveal.Blocks(4, pooled=True, tail=True)])
def test_a_selection_compiles_with_symbolic_sizes(compiler, blocks):
    def select(index_q, keys, weights, topk, blocks):
        index_k = foveal.key_blocks(keys, blocks.size).mean(1) if blocks.pooled else keys
        return foveal.indexer_topk(index_q, index_k, weights, topk, blocks=blocks)

    compiled = torch.compile(select, backend="eager", fullgraph=True, dynamic=True)
    for tokens in 21, 30:
        arguments = torch.randn(tokens, 2, 16), torch.randn(tokens, 16), torch.rand(tokens, 2), 3, blocks
        assert torch.equal(compiled(*arguments), select(*arguments))


@pytest.mark.long
@pytest.mark.parametrize("keep", [False, True])
def test_the_operators_pass_opcheck(keep):
    case = Loss("cpu", "maxima", sparse=True)
    index_q, index_k, weights = (x.clone().requires_grad_() for x in case.inputs.values())
    starts, ends = case.ranges.values()
    attention = case.q.clone(), case.k.clone(), case.lse, case.indices, starts, ends
    options = 0.1, 5, "", True, False
    torch.library.opcheck(indexer_blocks.block_loss, (keep, index_q, index_k, weights, *attention, *options))
    scores = index_q.detach()[:, 0], index_k.detach(), weights.detach()[:, 0]
    among = case.indices[:, 0], starts, starts, ends, 4, 2, True, 3
    torch.library.opcheck(indexer_blocks.select_among, (*scores, *among))


def test_flops():
    case = Loss("cpu", "maxima", sparse=False)
    with FlopCounterMode(display=False) as counter:
        case.run()
    pairs = sum(length * (length + 1) // 2 for length in LENGTHS)
    assert counter.get_total_flops() == 2 * pairs * (2 * 4 * 160 + 5 * 2 * 64)


def test_memory_is_linear():
    def largest(tokens):
        return max(rows.stop - rows.start for rows in indexer_blocks._chunks(tokens, tokens)) * tokens

    assert largest(2**17) <= 2**25
    assert largest(2**20) <= 256 * 2**20


def test_bad_arguments():
    case = Loss("cpu", "mean", sparse=True)
    index_q, index_k, weights = scores = list(case.inputs.values())
    options = {"blocks": case.blocks, **case.ranges}
    for reason, call in {
        "size is 0": lambda: Blocks(0),
        "size must be an integer": lambda: Blocks(2.0),
        "tail needs pooled": lambda: Blocks(4, tail=True),
        "'max' or 'sum'": lambda: Blocks(4, target="mean"),
        "a multiple of size": lambda: Blocks(4, candidate_size=6),
        "must be a foveal.Blocks": lambda: foveal.indexer_topk(*scores, 2, blocks=4),
        "topk is 2; expected at least 3": lambda: foveal.indexer_topk(*scores, 2, blocks=Blocks(first=3)),
        "need blocks": lambda: foveal.indexer_topk(*scores, 2, candidates=case.indices),
        "candidates is torch.int64": lambda: foveal.indexer_topk(
            *scores, 2, candidates=case.indices.long(), **options
        ),
        "weights is": lambda: foveal.indexer_topk(index_q, index_k, weights[1:], 2, **options),
        "index_k has 21 rows; expected 22": lambda: case.ours(index_q, index_k[1:], weights),
        "expected 22": lambda: foveal.indexer_topk(index_q, index_k[1:], weights, 2, blocks=case.blocks),
        "4 groups": lambda: case.ours(index_q[:, :, None], index_k, weights[:, :, None]),
        "cu_seqlens is": lambda: foveal.key_blocks(index_k, 2, torch.tensor([0, 2])),
    }.items():
        with pytest.raises((TypeError, ValueError), match=reason):
            call()
