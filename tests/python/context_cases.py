"""What the ranks of test_context_parallel.py run. Each compares its results with one process's."""

import contextlib
import gc
import math
import re
import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import foveal
from foveal.ops import sparse, variant_attention
from foveal.parallel import stages
from foveal.parallel.stages import Stage
from harness import BF16, FP32, NAN, assert_identical, differentiate, int32, usual_dtype

ORDERS = "balanced", "zigzag", "contiguous", "striped"
HEADS, KEY_HEADS = 4, 2


def plan_of(length, **options):
    return foveal.ContextPlan(distributed.group.WORLD, length, **options)


def inputs(length, device, batch=2, dtype=None, width=16, value_width=12, heads=(HEADS, KEY_HEADS)):
    """q, k and v by name, and the gradients of the output and the LSE. They are the same on all ranks."""
    normal = partial(torch.randn, batch, length, device=device, dtype=dtype or usual_dtype(device))
    heads, key_heads = heads
    qkv = {"q": normal(heads, width), "k": normal(key_heads, width), "v": normal(key_heads, value_width)}
    return qkv, {"out": normal(heads, value_width), "lse": normal(heads).mT.float()}


def visible(length, device, causal=False, window_size=(None, None), cu_seqlens=None, mask=None, **_):
    """bool [B or 1, H or 1, S, S], for the arguments of a plan."""
    q, k = torch.arange(length, device=device)[:, None], torch.arange(length, device=device)
    left, right = (length if side is None else side for side in window_size)
    seen = (k >= q - left) & (k <= q + (0 if causal else right))
    if cu_seqlens is not None:
        document = torch.bucketize(k, cu_seqlens, right=True)
        seen &= (document[q] == document[k]) & (document[q] > 0) & (document[q] < len(cu_seqlens))
    return seen[None, None] if mask is None else seen & mask.to_dense()


def assert_same(actual, expected, what):
    tolerance = 2e-5 if expected["out"].dtype == FP32 else 3e-2
    for name, value in expected.items():
        scale = value.float().nan_to_num(0, 0, 0).abs().max().item() if value.numel() else 0
        torch.testing.assert_close(
            actual[name],
            value,
            rtol=0,
            atol=tolerance * max(scale, 1),
            msg=lambda m, n=name: f"{n}, {what}: {m}",
        )


def on_ranks(plan, attend, qkv, upstream, learned):
    """The results of `differentiate` on all ranks, put together as those of one process."""
    own = {name: plan.shard(x, 1) for name, x in qkv.items()}
    own_upstream = {"out": plan.shard(upstream["out"], 1), "lse": plan.shard(upstream["lse"], 2)}
    results = differentiate(attend, own | learned, own_upstream)
    for name, value in results.items():
        if name[1:] in learned:
            distributed.all_reduce(value := value.contiguous())
            results[name] = value
        else:
            results[name] = plan.gather(value, 2 if name == "lse" else 1)
    return results


def compare(length, device, layout, learned=None, scores=dict, **sizes):
    """`scores` turns the `learned` tensors into keywords."""
    (qkv, upstream), learned, plan = inputs(length, device, **sizes), learned or {}, plan_of(length, **layout)
    mask = foveal.Mask.from_dense(visible(length, device, **layout))

    def whole(q, k, v, **tensors):
        return foveal.flash_attn_func(q, k, v, mask=mask, return_lse=True, **scores(**tensors))

    def divided(q, k, v, **tensors):
        return foveal.context_parallel_attention(q, k, v, plan, return_lse=True, **scores(**tensors))

    expected = differentiate(whole, qkv | learned, upstream)
    assert_same(on_ranks(plan, divided, qkv, upstream, learned), expected, f"{length} tokens, {layout}")


def bands_in_every_order(device):
    documents = int32([0, 3, 3, 120, 121, 301], device)
    for order, budget in zip(ORDERS, (None, 100, 256, 2000), strict=True):
        for band in (
            {},
            {"causal": True},
            {"window_size": (20, 7)},
            {"cu_seqlens": documents},
            {"causal": True, "window_size": (50, 9), "cu_seqlens": documents},
        ):
            compare(301, device, band | {"order": order, "max_remote_keys": budget})
    # Whole tiles of queries see no key of the stage that has the sink.
    short = {"causal": True, "cu_seqlens": int32([0, 128, 256, 1100], device), "order": "contiguous"}
    compare(1100, device, short, {"learnable_sink": torch.randn(HEADS, device=device)}, batch=1)
    compare(700, device, {"causal": True, "max_remote_keys": 256}, batch=1, dtype=BF16, value_width=16)


def masks_in_every_order(device):
    length = 290
    blocks = torch.rand(2, HEADS, 6, 6, device=device) < 0.3
    by_head = foveal.Mask.from_blocks(blocks, 50, length, length)
    # Many queries see no key of the stage that has the sink.
    sink = {"learnable_sink": torch.randn(HEADS, device=device)}
    scattered = foveal.Mask.from_dense(torch.rand(1, 1, length, length, device=device) < 0.1)
    for order in ORDERS:
        compare(length, device, {"mask": by_head, "order": order, "max_remote_keys": 128}, sink)
        band = {"causal": True, "cu_seqlens": int32([0, 40, length], device)}
        compare(length, device, band | {"mask": scattered, "order": order}, sink)


def scores_count_the_whole_sequence(device):
    length, normal = 150, partial(torch.randn, device=device)
    slopes, shift = torch.rand(2, HEADS, device=device) / 20, torch.randint(5, (length,), device=device)
    learned = {
        "sink": normal(HEADS),
        "bias": normal(HEADS, length, length).masked_fill(normal(length, length) > 1, -math.inf),
        "table": normal(HEADS, 2 * length),
        "gate": normal(2, length),
        "decay": normal(length),
        "gain": normal(HEADS),
    }

    def everything(sink, bias, table, gate, decay, gain):
        def score_mod(score, b, h, q, k):
            moved = (
                score + table[h, q - k + length] + gate[b, q] * decay[k] + (shift[k] + k % 3) * gain[h] / 9
            )
            return moved + torch.tanh(score) * (q % 2)

        options = {"softcap": 3.0, "softmax_scale": 0.4, "alibi_slopes": slopes}
        return options | {"learnable_sink": sink, "bias": bias, "score_mod": score_mod}

    for order in ORDERS:
        layout = {"order": order, "causal": order != "striped", "max_remote_keys": 64}
        compare(length, device, layout, learned, everything)
    for shape in (length,), (2, 1, length, 1):
        compare(length, device, {"max_remote_keys": 64}, {"bias": normal(shape)})
    compare(length, device, {"window_size": (9, 9)}, scores=partial(dict, alibi_slopes=slopes[0]))
    sinks = torch.tensor([math.inf, -math.inf, 90, 0], device=device)
    compare(length, device, {"causal": True}, {"learnable_sink": sinks})

    # A rank's own rows of a bias, and the largest logits.
    plan, (qkv, _) = plan_of(length, causal=True), inputs(length, device)
    own = [plan.shard(x, 1) for x in qkv.values()]
    attend = partial(foveal.context_parallel_attention, *own, plan, return_max_logits=True)
    out, largest = attend(bias=plan.shard(learned["bias"], 1))
    assert torch.equal(out, attend(bias=learned["bias"])[0])
    whole = foveal.flash_attn_func(**qkv, causal=True, bias=learned["bias"], return_max_logits=True)
    torch.testing.assert_close(largest, whole[1])


def rows_under_a_huge_bias(device):
    """As a padding mask leaves them: the first queries see only keys that it hides by a finite number."""
    length, padding = 60, 45
    plan, (qkv, upstream) = plan_of(length, causal=True, order="contiguous"), inputs(length, device)
    hides = torch.arange(length, device=device) < padding
    whole = partial(foveal.flash_attn_func, causal=True, return_lse=True)
    divided = partial(foveal.context_parallel_attention, plan=plan, return_lse=True)
    of_real_rows = {"out": upstream["out"] * ~hides[:, None, None], "lse": upstream["lse"] * ~hides}
    for scores in (
        {"bias": hides * -1e9},
        {"bias": hides * torch.finfo(FP32).min},
        {"score_mod": lambda score, b, h, q, k: score - 1e9 * (k < padding)},
    ):
        actual = on_ranks(plan, partial(divided, **scores), qkv, of_real_rows, {})
        expected = differentiate(partial(whole, **scores), qkv, of_real_rows)
        for results in actual, expected:
            results |= {"out": results["out"][:, padding:], "lse": results["lse"][..., padding:]}
        assert_same(actual, expected, "rows outside the loss")
        if device == "cpu":  # On a GPU it is a device-side assertion.
            of_one_row = {name: x.clone() for name, x in of_real_rows.items()}
            of_one_row["out"][0, padding - 1, 0, 0] = 1
            with pytest.raises(ValueError, match="hide keys with -inf"):
                on_ranks(plan, partial(divided, **scores), qkv, of_one_row, {})
    sinks = {"learnable_sink": torch.tensor([1e9, 0, 1, 2], device=device)}
    compare(length, device, {"causal": True}, sinks, partial(dict, bias=hides * -1e9))


def ranks_without_tokens(device):
    def scores(sink, table, bias):
        return {
            "learnable_sink": sink,
            "bias": bias,
            "score_mod": lambda s, b, h, q, k: s * table[q] + table[k],
        }

    for number, order in enumerate(ORDERS):
        for length in (0, 1, 2, 5):
            shapes = {"sink": (HEADS,), "table": (6,), "bias": (length, length)}
            learned = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
            ones = torch.ones(1, 1, length, length, dtype=torch.bool, device=device)
            mask = {"mask": foveal.Mask.from_dense(ones.triu())} if number % 2 else {"causal": True}
            compare(length, device, mask | {"order": order, "max_remote_keys": 2}, learned, scores)
    compare(9, device, {}, batch=0)


def padding_is_never_read(device):
    length, real = 60, slice(4, 25)
    for order in ORDERS:
        plan = plan_of(length, causal=True, cu_seqlens=int32([4, 11, 25], device), order=order)
        (qkv, upstream), sink = (
            inputs(length, device, batch=1),
            {"learnable_sink": torch.randn(HEADS, device=device)},
        )
        for x in (*qkv.values(), upstream["out"], upstream["lse"].mT):
            x[:, : real.start] = x[:, real.stop :] = NAN
        attend = partial(foveal.context_parallel_attention, plan=plan, return_lse=True)
        actual = on_ranks(plan, attend, qkv, upstream, sink)

        def packed(q, k, v, **options):
            offsets = int32([4, 11, 25], device)
            out, lse = foveal.flash_attn_varlen_func(
                q[0], k[0], v[0], offsets, offsets, causal=True, return_lse=True, **options
            )
            return out[None], lse[None]

        assert_same(actual, differentiate(packed, qkv | sink, upstream), order)


def dropout_is_one_pattern_in_both_passes(device):
    """With the identity for v, the output is the weights that dropout left."""
    length, p = 96, 0.25
    plan = plan_of(length, order="striped", max_remote_keys=32)
    attend = partial(foveal.context_parallel_attention, plan=plan, dropout_p=p, return_lse=True)
    qkv, upstream = inputs(length, device)
    identity = torch.eye(length, device=device, dtype=qkv["v"].dtype)[:, None].expand(2, -1, KEY_HEADS, -1)
    probe = [plan.shard(x, 1) for x in (qkv["q"] * 0, qkv["k"], identity)]

    def pattern(**options):
        return plan.gather(attend(*probe, **options)[0], 1).transpose(1, 2) != 0

    kept = pattern(dropout_seed=5)
    assert abs(kept.float().mean() - (1 - p)) < 0.01
    ranks = distributed.get_world_size()
    blocks = [kept[..., i::ranks, j::ranks] for i in range(ranks) for j in range(ranks)]
    for other in [*blocks[1:], pattern(dropout_seed=6)[..., ::ranks, ::ranks]]:
        assert abs((other == blocks[0]).float().mean() - (p * p + (1 - p) ** 2)) < 0.03
    drawn = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        drawn.append(pattern())
    assert torch.equal(drawn[0], drawn[1]) and not torch.equal(drawn[0], drawn[2])

    def formula(q, k, v):
        k, v = (x.float().repeat_interleave(HEADS // KEY_HEADS, 2) for x in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) / math.sqrt(q.shape[3])
        out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3) * kept / (1 - p), v)
        return out.to(q.dtype), scores.logsumexp(3)

    actual = on_ranks(plan, partial(attend, dropout_seed=5), qkv, upstream, {})
    assert_same(actual, differentiate(formula, qkv, upstream), "dropout")


@contextlib.contextmanager
def watched():
    """Lists the transfers, their waits and the attention calls. What is sent arrives only at its wait."""
    seen = SimpleNamespace(events=[], transfers=[], received=[], buffers=[])
    send = distributed.all_to_all_single

    def transfer(target, source, received, sent, group, async_op):
        assert async_op
        arrived = torch.empty_like(target)
        send(arrived, source.clone(), received, sent, group)
        target.fill_(NAN)
        seen.events.append("start")
        seen.transfers.append(source.nbytes)
        seen.received.append(sum(received) - received[group.rank()])
        seen.buffers.append((weakref.ref(target.untyped_storage()), target.shape))
        return SimpleNamespace(wait=lambda: (seen.events.append("wait"), target.copy_(arrived)))

    def attend(call, arguments):
        seen.events.append("attend")
        return call(arguments)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(distributed, "all_to_all_single", transfer))
        for operator in (
            variant_attention.forward,
            variant_attention.backward,
            sparse.forward,
            sparse.backward,
        ):
            patches.enter_context(mock.patch.object(operator, "call", partial(attend, operator.call)))
        yield seen


def step(plan, qkv, function=foveal.context_parallel_attention, **options):
    own = {name: plan.shard(x, 1) for name, x in qkv.items()}
    dout = own["q"][..., : qkv["v"].shape[3]]
    return differentiate(lambda q, k, v: function(q, k, v, plan, **options), own, {"out": dout})


def only_seen_keys_are_sent(device):
    ranks, rank = distributed.get_world_size(), distributed.get_rank()
    length = 256 * ranks
    qkv, _ = inputs(length, device, batch=1)
    token_bytes = qkv["k"][0, 0].nbytes + qkv["v"][0, 0].nbytes
    own_block = torch.eye(2 * ranks, dtype=torch.bool, device=device)[None, None].clone()
    own_block[..., 0] = True
    with_first_block = foveal.Mask.from_blocks(own_block, 128, length, length)
    later = ranks - 1 - rank
    # How many keys this rank sends, and how many gradients it returns.
    for layout, keys, gradients in (
        ({"order": "contiguous"}, 256 * (ranks - 1), 256 * (ranks - 1)),
        ({"order": "contiguous", "causal": True}, 256 * later, 256 * rank),
        ({"causal": True, "window_size": (10, 0)}, 10 * (later > 0), 10 * (rank > 0)),
        ({"causal": True, "cu_seqlens": int32(range(0, length + 1, 128), device)}, 0, 0),
        (
            {"order": "contiguous", "mask": with_first_block},
            128 * (ranks - 1) * (rank == 0),
            128 * (rank > 0),
        ),
    ):
        plan = plan_of(length, max_remote_keys=256, **layout)
        with watched() as seen:
            step(plan, qkv)
        assert sum(seen.transfers) == token_bytes * (2 * keys + gradients), layout


def long_shares_are_dealt_in_blocks(device):
    length = 2100 * distributed.get_world_size()
    plan, (qkv, upstream) = (
        plan_of(length, causal=True, max_remote_keys=3500),
        inputs(length, device, batch=1),
    )
    assert any(run.rows == 256 for stage in plan.schedule.stages(qkv["q"].device) for run in stage.runs or ())
    expected = differentiate(partial(foveal.flash_attn_func, causal=True, return_lse=True), qkv, upstream)
    divided = partial(foveal.context_parallel_attention, plan=plan, return_lse=True)
    assert_same(on_ranks(plan, divided, qkv, upstream, {}), expected, "long shares")


def transfers_overlap_within_the_budget(device):
    length, budget = 300 * distributed.get_world_size(), 256
    plan, (qkv, _) = plan_of(length, order="zigzag", max_remote_keys=budget), inputs(length, device, batch=1)
    expected, held = step(plan, qkv, deterministic=True), []
    fetch = Stage.fetch

    def counted_fetch(stage, k, v):
        transfer = fetch(stage, k, v)
        if stage.ranks.size > 1:
            fetched.append(seen.buffers[-1])
            rows = sum(shape[0] * shape[2] for storage, shape in fetched if storage() is not None)
            held.append(rows / KEY_HEADS)
        return transfer

    fetched = []
    with watched() as seen, mock.patch.object(Stage, "fetch", counted_fetch):
        assert_identical(step(plan, qkv, deterministic=True), expected)
    assert len(held) >= 6 and budget / 2 < max(held) <= budget
    assert all(storage() is None for storage, _ in seen.buffers)
    assert_all_hidden(seen.events)


def assert_all_hidden(events):
    """The n-th wait is for a transfer that has started, and each transfer has work to hide behind."""
    hidden = exposed = 0
    for event in events:
        if event == "start":
            exposed += 1
        elif event == "attend":
            hidden, exposed = hidden + exposed, 0
        else:
            hidden -= 1
            assert hidden >= 0, events
    assert hidden == exposed == 0


def stages_of_some_heads(device):
    """Only a call that would fill a GPU several times divides its heads, so these are made to."""
    with mock.patch.object(stages, "_LEAST_ROWS", 1):
        for key_heads, budget in (3, 50), (4, 300), (5, None):
            layout = {"causal": True, "max_remote_keys": budget}
            sink = {"learnable_sink": torch.randn(2 * key_heads, device=device)}
            compare(301, device, layout, sink, heads=(2 * key_heads, key_heads))
            qkv, _ = inputs(301, device, heads=(2 * key_heads, key_heads))
            assert plan_of(301, **layout).schedule.head_groups(qkv["q"], qkv["k"]) == key_heads
        compare(50, device, {"causal": True}, batch=1, heads=(4, 4))  # The heads' LSEs lie at odd offsets.
        for case in (
            masks_in_every_order,
            scores_count_the_whole_sequence,
            ranks_without_tokens,
            padding_is_never_read,
            dropout_is_one_pattern_in_both_passes,
            only_seen_keys_are_sent,
            transfers_overlap_within_the_budget,
            a_plan_lives_as_long_as_its_graphs,
        ):
            case(device)


def under_checkpointing(device):
    def block(q, k, v, plan):
        return foveal.context_parallel_attention(q, k * 2, v, plan, dropout_p=0.2, deterministic=True).sin()

    selective = partial(create_selective_checkpoint_contexts, foveal.attention_operators())
    for length in (70, 1):
        qkv, results, transfers = inputs(length, device)[0], [], []
        for function in (
            block,
            partial(checkpoint, block, use_reentrant=False, context_fn=selective),
            partial(checkpoint, block, use_reentrant=False),
        ):
            plan = plan_of(length, causal=True, max_remote_keys=32)
            torch.manual_seed(1)
            with watched() as seen:
                results.append(step(plan, qkv, function))
            transfers.append(len(seen.transfers))
            assert_identical(results[-1], results[0])
        assert 4 * transfers[0] == 4 * transfers[1] == 3 * transfers[2]

        q = plan.shard(qkv["q"], 1).requires_grad_()
        torch.manual_seed(1)
        out = checkpoint(block, q, plan.shard(qkv["k"], 1), plan.shard(qkv["v"], 1), plan, use_reentrant=True)
        out.backward(q.detach()[..., : out.shape[3]])
        assert torch.equal(q.grad, results[0]["dq"])


def a_plan_lives_as_long_as_its_graphs(device):
    qkv, _ = inputs(20, device)
    with torch.inference_mode():  # A plan that was made and used in validation may serve training.
        plan = plan_of(20, causal=True, device=device)
        foveal.context_parallel_attention(*(plan.shard(x, 1) for x in qkv.values()), plan)
    q, schedule = qkv["q"].requires_grad_(), weakref.ref(plan.schedule)
    with FlopCounterMode(display=False) as counter:
        out = foveal.context_parallel_attention(*(plan.shard(x, 1) for x in qkv.values()), plan)
    assert counter.get_total_flops() == 2 * 2 * HEADS * (16 + 12) * (plan.positions + 1).sum()
    whole = plan.gather(out, 1)
    del plan, out
    gc.collect()
    whole.sum().backward()  # Every rank has the whole loss, and the backward of `gather` sums over them.
    distributed.all_reduce(q.grad)
    expected = foveal.flash_attn_func(**qkv, causal=True)
    (dq,) = torch.autograd.grad(expected.sum() * distributed.get_world_size(), q)
    assert_same({"out": whole, "dq": q.grad}, {"out": expected, "dq": dq}, "without the plan")
    del whole
    gc.collect()
    assert schedule() is None


def mistakes_raise_on_every_rank(device):
    """Only the last rank makes each mistake. The group works afterwards."""
    errs, length = distributed.get_rank() == distributed.get_world_size() - 1, 24
    refused = "refused its input"

    def raises(function, right, wrong, own_message, others_message=None):
        message = own_message if errs or others_message is None else others_message
        with pytest.raises((TypeError, ValueError, IndexError), match=re.escape(message)):
            function(**(right | wrong if errs else right))

    dense = torch.ones(1, 1, length, length, dtype=torch.bool, device=device)
    right = {"length": length, "mask": foveal.Mask.from_dense(dense.tril())}
    for wrong, *messages in (
        ({"length": 25, "mask": None}, "differs in length"),
        ({"order": "zigzag"}, "differs in order"),
        ({"max_remote_keys": 64}, "differs in max_remote_keys"),
        ({"cu_seqlens": int32([0, 5, length], device)}, "differs in causal, window_size or cu_seqlens"),
        ({"mask": foveal.Mask.from_dense(dense.tril(1))}, "differs in mask"),
        ({"order": "ring"}, "order is 'ring'", refused),
        ({"cu_seqlens": int32([0, 30], device)}, "cu_seqlens is", refused),
        ({"length": 12}, "that of the whole sequence", refused),
    ):
        raises(plan_of, right, wrong, *messages)

    plan, other = plan_of(length, causal=True), plan_of(length, causal=True, order="striped")
    whole, _ = inputs(length, device)
    own = {name: plan.shard(x, 1) for name, x in whole.items()}
    short = torch.randn(3, device=device)
    for wrong, *messages in (
        (whole, "Take them with plan.shard", refused),
        ({"plan": other}, "differs in its plan"),
        ({name: x[:1] for name, x in own.items()}, "differs in [B, heads, width]"),
        ({name: x.half() for name, x in own.items()}, "differs in dtype"),
        ({"softcap": 2.0}, "differs in softmax_scale, softcap"),
        ({"q": own["q"].clone().requires_grad_()}, "requires a gradient"),
        ({"return_max_logits": True}, "differs in return_max_logits"),
        ({"k": None}, "k must be a tensor", refused),
        ({"k": own["k"][..., :8]}, "k has shape", refused),
        ({"learnable_sink": short}, "learnable_sink", refused),
        ({"alibi_slopes": short}, "alibi_slopes has shape", refused),
        ({"bias": short}, "bias has shape", refused),
        ({"dropout_p": 2.0}, "dropout_p", refused),
        ({"score_mod": lambda s, b, h, q, k: s + short[k]}, "out of bounds", refused),
    )[: None if device == "cpu" else -1]:  # On a GPU, an index out of bounds is a device-side assertion.
        raises(foveal.context_parallel_attention, own | {"plan": plan}, wrong, *messages)

    right = {"x": own["q"], "dim": 1}
    raises(plan.gather, right, {"x": whole["q"]}, "as plan.shard takes them", refused)
    raises(plan.gather, right, {"x": own["k"]}, "differs in the axes")
    out = foveal.context_parallel_attention(own["q"].requires_grad_(), own["k"], own["v"], plan)
    with pytest.raises(ValueError, match="are in different calls"):
        plan.gather(out, 1) if errs else out.sum().backward()
    torch.manual_seed(0)  # Only the last rank has drawn a seed for dropout.
    compare(length, device, {"causal": True})


def compiles_whole(device, backend="aot_eager"):
    graphs = []

    def counting(graph, example):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, example)

    def block(q, k, v, plan):
        def score_mod(score, b, h, query, key):
            return score + table[(query - key).abs()]

        return foveal.context_parallel_attention(
            q * 2, k, v, plan, score_mod=score_mod, deterministic=True
        ).sin()

    table = torch.randn(40, device=device, requires_grad=True)
    compiled = torch.compile(block, backend=counting, fullgraph=True)
    for cut in (7, 22):
        plan = plan_of(39, causal=True, cu_seqlens=int32([0, cut, 39], device))
        qkv, _ = inputs(39, device)
        assert_same(step(plan, qkv, compiled), step(plan, qkv, block), "compiled")
        assert len(graphs) == 1
    recomputed = torch.compile(
        partial(checkpoint, block, use_reentrant=False), backend=backend, fullgraph=True
    )
    assert_same(step(plan, qkv, recomputed), step(plan, qkv, block), "compiled with checkpointing")


def inductor_keeps_the_ranks_in_step(device):
    """On a rank without tokens no value depends on the calls, so it could take them for dead code."""
    dtype = usual_dtype(device)
    weight = torch.randn(8, 24, device=device, dtype=dtype, requires_grad=True)

    def loss(hidden, plan):
        q, k, v = (hidden @ weight).unflatten(2, (3, 1, 8)).unbind(2)
        out = foveal.context_parallel_attention(q, k, v, plan).flatten(2)
        return (out @ weight).square().sum() + plan.gather(hidden @ weight, 1).sum()

    for length in (7, 1):
        plan = plan_of(length, causal=True)
        hidden, results = plan.shard(torch.randn(2, length, 8, device=device, dtype=dtype), 1), []
        compiled = partial(torch.compile, fullgraph=length > 1, dynamic=False)
        for function in (loss, compiled(loss), compiled(partial(checkpoint, loss, use_reentrant=False))):
            out = function(hidden, plan)
            results.append({"out": out, "dweight": torch.autograd.grad(out, weight)[0]})
            assert_same(results[-1], results[0], f"{length} tokens")
    torch.compiler.reset()
    with pytest.raises(Exception, match="a_rank_has_no_tokens"):
        torch.compile(loss, fullgraph=True)(hidden, plan)


CASES = {
    case.__name__: case
    for case in (
        bands_in_every_order,
        masks_in_every_order,
        scores_count_the_whole_sequence,
        rows_under_a_huge_bias,
        ranks_without_tokens,
        padding_is_never_read,
        dropout_is_one_pattern_in_both_passes,
        only_seen_keys_are_sent,
        long_shares_are_dealt_in_blocks,
        transfers_overlap_within_the_budget,
        stages_of_some_heads,
        under_checkpointing,
        a_plan_lives_as_long_as_its_graphs,
        mistakes_raise_on_every_rank,
    )
}
