"""The attention functions on DTensors, in real processes, against one process."""

from functools import partial

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import foveal
from dtensor_cases import by_name, grid, line, whole, wholes
from harness import differentiate, int32, usual_dtype
from layer_cases import assert_near
from ranks import run_on_ranks


def same_on_dtensors(function, inputs, placements, mesh, upstream, **options):
    """Inputs without placements stay plain. Returns the placements of the first result."""
    results = function(**inputs, **options)
    results = results if isinstance(results, tuple) else (results,)
    grads = {name: torch.randn_like(result) for name, result in zip(upstream, results, strict=True)}
    expected, found = differentiate(function, inputs, grads, **options), []

    def on_shards(**named):
        results = function(**named)
        results = results if isinstance(results, tuple) else (results,)
        found.append(results[0].placements)
        return tuple(map(whole, results))

    placed = {name: distribute_tensor(inputs[name], mesh, where) for name, where in placements.items()}
    actual = differentiate(on_shards, inputs | placed, grads, **options)
    assert_near(wholes(actual), expected, next(iter(inputs.values())).dtype)
    return list(found[0])


def randn(device, **shapes):
    return {
        name: torch.randn(shape, device=device, dtype=usual_dtype(device)) for name, shape in shapes.items()
    }


def flash_attention(tp, device):
    mesh = line(device) if tp is None else grid(device, tp)
    ranks, copies = mesh.size(), [Replicate()] * mesh.ndim
    options = {"causal": True, "return_lse": True}
    heads = [Shard(2)] * mesh.ndim
    for batch, key_heads, of_q, of_keys in (
        (3, 4, [Shard(0)] * mesh.ndim, None),
        (1, 4, [Shard(0), Shard(2)][: mesh.ndim], None),
        (2, 4, heads, None),
        (2, 4, heads, copies),
        (2, ranks // 2, heads, copies),
        (2, 4, copies, None),
    ):
        keys = batch, 13, key_heads, 16
        inputs = randn(device, q=(batch, 11, 8, 16), k=keys, v=keys, learnable_sink=(8,))
        placements = {"q": of_q, "k": of_keys or of_q, "v": of_keys or of_q}
        slopes = torch.rand((batch, 8) if batch == 2 else (8,), device=device)
        arguments = foveal.flash_attn_func, inputs, placements, mesh, ("out", "lse")
        assert same_on_dtensors(*arguments, alibi_slopes=slopes, **options) == of_q

    offsets, by_head = int32([0, 4, 4, 11], device), [Shard(1)] * mesh.ndim
    options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    inputs = randn(device, q=(11, 8, 16), k=(11, 4, 16), v=(11, 4, 16), learnable_sink=(8,))
    placements = dict.fromkeys("qkv", by_head) | {"learnable_sink": [Shard(0)] * mesh.ndim}
    same_on_dtensors(foveal.flash_attn_varlen_func, inputs, placements, mesh, ("out", "lse"), **options)

    results = []
    placed = {name: distribute_tensor(inputs[name], mesh, where) for name, where in placements.items()}
    for each in (placed, inputs):
        out, lse = foveal.flash_attn_varlen_func(**each, **options)
        grads = foveal.flash_attn_backward(out, **each, out=out, lse=lse, **options)
        results.append(wholes(dict(zip(inputs, grads, strict=True))))
    assert_near(*results, usual_dtype(device))

    q = torch.randn(2, 8, 4, 16, device=device, dtype=usual_dtype(device))
    by_heads, by_tokens = distribute_tensor(q, mesh, heads), distribute_tensor(q, mesh, by_head)
    odd = distribute_tensor(q[:, :, :3].contiguous(), mesh, heads)
    for arguments, options, reason in (
        ([by_tokens] * 3, {}, "only by batch or by heads"),
        ([by_heads, q, q], {}, "k must be a DTensor"),
        ([odd] * 3, {}, "3 heads with 3 key heads"),
        ([by_heads] * 3, {"dropout_p": 0.1}, "dropout cannot be used with DTensors"),
        ([by_heads] * 3, {"learnable_sink": q.new_zeros(2)}, "expected 4 in place of 2"),
    ):
        with pytest.raises((TypeError, ValueError), match=reason):
            foveal.flash_attn_func(*arguments, **options)


def masks_biases_and_score_functions(tp, device):
    mesh = line(device) if tp is None else grid(device, tp)

    def attend(table, mask, **named):
        def score_mod(score, b, h, q, k):
            return score * (1 + b / 4) + table[h, (q - k).abs()]

        options = {"score_mod": score_mod, "mask": mask, "return_max_logits": True}
        out, max_logits = foveal.flash_attn_func(**named, **options)
        maxima.append(whole(max_logits))
        return out

    for placements, shared in (([Shard(0), Shard(2)], (1, 4)), ([Shard(2), Shard(2)], (3, 1))):
        inputs = randn(device, q=(3, 70, 4, 16), k=(3, 40, 4, 16), v=(3, 40, 4, 16), bias=(*shared, 1, 40))
        inputs["table"] = torch.randn(4, 70, device=device)
        mask, maxima = foveal.Mask.from_dense(torch.rand(3, 4, 70, 40, device=device) < 0.5), []
        same_on_dtensors(
            attend, inputs, dict.fromkeys("qkv", placements[: mesh.ndim]), mesh, ("out",), mask=mask
        )
        assert torch.equal(maxima[0], maxima[-1])


def sparse_attention(tp, device):
    mesh = line(device) if tp is None else grid(device, tp)
    tokens, heads, copies = ([each] * mesh.ndim for each in (Shard(0), Shard(1), Replicate()))
    for key_heads, of_q, of_keys in ((4, tokens, tokens), (4, heads, heads), (1, heads, copies)):
        keys = (17, key_heads, 16)
        inputs = randn(device, q=(13, 8, 16), k=keys, v=keys, learnable_sink=(8,))
        placements = {"q": of_q, "k": of_keys, "v": of_keys}
        for shape in ((13, 3), (13, key_heads, 3)):
            options = {"indices": torch.randint(5, shape, dtype=torch.int32, device=device), "block_size": 4}
            assert (
                same_on_dtensors(foveal.sparse_attention, inputs, placements, mesh, ("out",), **options)
                == of_q
            )


def latent_attention_and_the_indexer(tp, device):
    mesh = line(device) if tp is None else grid(device, tp)
    tokens, heads, copies = ([each] * mesh.ndim for each in (Shard(0), Shard(1), Replicate()))
    both = [Shard(0), Shard(1)][-mesh.ndim :]
    for count, of_q, of_kv in (
        (13, tokens, tokens),
        (1, tokens, copies),
        (13, heads, copies),
        (13, both, copies),
    ):
        inputs = randn(device, q=(count, 4, 192), kv=(17, 192), learnable_sink=(4,))
        indexer = randn(device, index_q=(count, 8, 64), index_k=(17, 64))
        indexer["weights"] = torch.randn(count, 8, device=device)
        of_indexer = {"index_q": of_q, "index_k": of_kv, "weights": of_q}
        placed = {name: distribute_tensor(indexer[name], mesh, where) for name, where in of_indexer.items()}
        indices = foveal.indexer_topk(**indexer, topk=5)
        assert torch.equal(whole(foveal.indexer_topk(**placed, topk=5)), indices)
        for keys in ({}, {"indices": indices}):
            options = {"softmax_scale": 0.1, "v_dim": 128, "return_lse": True} | keys
            arguments = foveal.mla_attention, inputs, {"q": of_q, "kv": of_kv}, mesh, ("out", "lse")
            assert same_on_dtensors(*arguments, **options) == of_q
            lse = foveal.mla_attention(**inputs, **options)[1]
            placed = distribute_tensor(inputs["q"], mesh, of_q), distribute_tensor(inputs["kv"], mesh, of_kv)
            actual, expected = (
                foveal.mla_attention(*each, **options, return_max_logits=True)[2]
                for each in (placed, (inputs["q"], inputs["kv"]))
            )
            torch.testing.assert_close(actual.full_tensor(), expected)

            def loss(index_q, **named):
                target = inputs["q"], inputs["kv"], lse  # noqa: B023
                if isinstance(index_q, DTensor):
                    target = map(distribute_tensor, target, [mesh] * 3, (of_q, of_kv, of_q))  # noqa: B023
                target = dict(zip(("q", "kv", "lse"), target, strict=True))
                return foveal.indexer_loss(index_q, **target, **named)

            same_on_dtensors(loss, indexer, of_indexer, mesh, ("loss",), softmax_scale=0.1, **keys)


def the_operators_compile(device):
    mesh, heads = line(device), [Shard(2)]
    inputs = randn(device, q=(2, 11, 4, 16), k=(2, 11, 1, 16), v=(2, 11, 1, 16), learnable_sink=(4,))
    compiled = torch.compile(foveal.flash_attn_func, backend="aot_eager", fullgraph=True)
    placements = {"q": heads, "k": [Replicate()], "v": [Replicate()]}
    assert same_on_dtensors(compiled, inputs, placements, mesh, ("out",), causal=True) == heads
    compiled = torch.compile(foveal.mla_attention, backend="aot_eager", fullgraph=True)
    inputs, placements = randn(device, q=(13, 4, 192), kv=(13, 192)), {"q": [Shard(0)], "kv": [Shard(0)]}
    same_on_dtensors(compiled, inputs, placements, mesh, ("out",), softmax_scale=0.1, v_dim=128)


CASES = flash_attention, masks_biases_and_score_functions, sparse_attention, latent_attention_and_the_indexer


def test_two_ranks(device):
    run_on_ranks(by_name(*(partial(case, None) for case in CASES)), 2, device, seconds=400)


@pytest.mark.long
def test_four_ranks(device):
    run_on_ranks(by_name(*(partial(case, tp) for tp in (None, 2) for case in CASES)), 4, device, seconds=600)


@pytest.mark.long
def test_compilation(device):
    run_on_ranks(by_name(the_operators_compile), 2, device, seconds=600)
