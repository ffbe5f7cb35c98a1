"""Grouped-query attention on selected blocks."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import foveal
from harness import BF16, FP16, LAYOUTS, NAN, assert_identical, assert_zero, in_float64, int32, no_kernel_work
from latent_cases import RANGES
from sparse_cases import selected_keys, sparse


@pytest.mark.parametrize(("block_size", "slots"), [(1, 90), (3, 20), (4, 32), (16, 5), (50, 3), (128, 2)])
@pytest.mark.parametrize("by_head", [False, True])
def test_block_sizes(device, block_size, slots, by_head):
    sparse(device, 70, 300, slots, block_size, by_head=by_head).check()


@pytest.mark.parametrize("ranges", RANGES)
@pytest.mark.parametrize(("block_size", "slots"), [(4, 12), (64, 2)])
def test_ranges_and_sinks(device, ranges, block_size, slots):
    sparse(device, 150, 220, slots, block_size, ranges=ranges, by_head=True, sink=True, dlse=True).check()


@pytest.mark.parametrize("heads", [(1, 1), (3, 3), (12, 1), (40, 2)])
@pytest.mark.parametrize(("block_size", "slots"), [(4, 12), (64, 2)])
def test_heads(device, heads, block_size, slots):
    sparse(device, 40, 150, slots, block_size, heads=heads, by_head=True).check()


@pytest.mark.parametrize(("widths", "dtype"), [((256, 256), BF16), ((128, 128), FP16), ((40, 24), BF16)])
@pytest.mark.parametrize(("block_size", "slots"), [(4, 20), (128, 2)])
def test_widths_and_dtypes(device, widths, dtype, block_size, slots):
    sparse(device, 30, 260, slots, block_size, heads=(12, 1), widths=widths, dtype=dtype).check()


@pytest.mark.parametrize("scale", [0.0, -0.3, 2.0])
@pytest.mark.parametrize(("block_size", "slots"), [(4, 10), (64, 2)])
def test_scales(device, scale, block_size, slots):
    sparse(device, 30, 100, slots, block_size, softmax_scale=scale).check()


@pytest.mark.parametrize("block_size", [4, 128])
def test_scores_too_large_for_their_logarithm_to_show(device, block_size):
    results = sparse(device, 30, 200, 3, block_size, softmax_scale=1e9).run()
    assert all(results[name].isfinite().all() for name in ("out", "dq", "dk", "dv"))


@pytest.mark.parametrize("shifted", ["k", "v", "kv"])
@pytest.mark.parametrize(("block_size", "slots"), [(4, 60), (64, 8)])
def test_keys_and_values_with_large_means(device, shifted, block_size, slots):
    case = sparse(device, 20, 600, slots, block_size, dtype=BF16)
    for name in shifted:
        case.inputs[name].add_(8)
    case.check()


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 1e-20), (BF16, 1.0), (BF16, 1e20), (FP16, 1.0)])
def test_the_blocks_outputs_are_rounded_once(device, dtype, size):
    """A second rounding would add a tenth to the error, and to that of dO·O."""
    case = sparse(device, 20, 600, 8, 64, dtype=dtype)
    case.inputs["v"].add_(8).mul_(size)
    exact = case.formula(**in_float64(case.inputs), **case.options)[0]
    assert (case.forward()[0] - exact).norm() < 1.05 * (exact.to(dtype) - exact).norm()


@pytest.mark.parametrize("size", [2e-5, 2000.0])
@pytest.mark.parametrize(("block_size", "slots"), [(4, 40), (128, 2)])
def test_float16_gradients_at_both_ends_of_the_range(device, size, block_size, slots):
    case = sparse(device, 30, 260, slots, block_size, heads=(12, 1), widths=(128, 128), dtype=FP16)
    case.inputs["v"].mul_(8)
    case.inputs["k"].div_(8)
    case.inputs["q"].div_(8)
    case.upstream["out"].mul_(size)
    case.check()


@pytest.mark.parametrize("block_size", [8, 64])
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_block_that_every_query_selects(device, block_size, deterministic):
    """On a GPU, its visits are split among several items, and the queries among several chunks."""
    case = sparse(device, 1100, 130, 2, block_size, heads=(2, 1), ranges="full", deterministic=deterministic)
    case.options["indices"][:, 0] = 0
    case.check()


def test_more_blocks_than_a_gpu_sorts_at_once(device):
    sparse(device, 3, 70_000, 50, heads=(2, 1), widths=(8, 8)).check()


@pytest.mark.parametrize("block_size", [4, 64])
def test_another_document_may_hold_anything(device, block_size):
    case = sparse(device, 300, 300, 8, block_size, ranges="documents", deterministic=True)
    expected = case.run()
    for tensor in [*case.inputs.values(), case.upstream["out"]]:
        tensor[100:200] = NAN
    others = torch.arange(300, device=device) // 100 != 1
    assert_identical(*({name: x[others] for name, x in each.items()} for each in (case.run(), expected)))


def test_more_queries_than_keys(device):
    sparse(device, 90, 40, 6, 4, sink=True, dlse=True).check()


@pytest.mark.parametrize("block_size", [4, 64])
def test_an_infinite_sink_takes_everything(device, block_size):
    case = sparse(device, 20, 60, 8, block_size, sink=True)
    case.inputs["learnable_sink"][:2] = torch.tensor([math.inf, -math.inf])
    assert_zero(out=case.check()["out"][:, 0])


@pytest.mark.parametrize("block_size", [4, 64])
def test_keys_that_no_query_sees_may_hold_anything(device, block_size):
    case = sparse(device, 4, 300, 2, block_size, ranges="random", deterministic=True)
    expected = case.run()
    options = {name: case.options[name] for name in ("block_size", "starts", "ends")}
    unseen = ~selected_keys(case.options["indices"], 300, **options)[0].any(0)
    case.inputs["k"][unseen] = case.inputs["v"][unseen] = NAN
    assert_identical(case.run(), expected)


@pytest.mark.parametrize(("block_size", "slots"), [(4, 30), (64, 3)])
def test_a_row_depends_only_on_its_own_keys(device, block_size, slots):
    """Not on the other queries, on the packing, or on the order and the repeats of its indices."""
    case = sparse(device, 200, 200, slots, block_size, by_head=True)
    whole = case.forward()
    q, k, v = case.inputs.values()
    rows = slice(150, 153)
    indices = case.options["indices"][rows]
    part = case.function(
        q[rows],
        *(torch.cat([x[:7], x]) for x in (k, v)),
        torch.cat([indices.flip(2), indices], 2),
        block_size=block_size,
        starts=int32([7] * 3, device),
        ends=int32([158, 159, 160], device),
    )
    assert all(torch.equal(found, expected[rows]) for found, expected in zip(part, whole, strict=True))


@pytest.mark.parametrize(("block_size", "slots"), [(4, 12), (64, 2)])
def test_deterministic(device, block_size, slots):
    case = sparse(device, 200, 200, slots, block_size, sink=True, deterministic=True)
    assert_identical(case.run(), case.check())


@pytest.mark.parametrize(
    ("heads", "width", "block_size", "slots"), [((12, 1), 256, 4, 512), ((16, 2), 128, 128, 16)]
)
def test_real_sizes(gpu, heads, width, block_size, slots):
    """Documents, in several chunks. Two runs give the same bits, and the last rows are the formula's."""
    tokens, rows = 20_000, slice(-40, None)
    starts, ends = foveal.causal_ranges(int32([0, 3001, 3050, tokens], gpu), tokens)
    case = sparse(
        gpu, tokens, tokens, slots, block_size, heads, (width, width), True, starts=starts, ends=ends
    )
    case.options["deterministic"] = True
    first, second = case.run(), case.run()
    assert all(torch.equal(first[name], second[name]) for name in first)

    case.options["deterministic"] = False
    case.upstream["out"][: rows.start] = 0
    results = {name: x if name in ("dk", "dv") else x[rows] for name, x in case.run().items()}
    case.inputs["q"], case.upstream["out"] = case.inputs["q"][rows], case.upstream["out"][rows]
    case.options |= {name: case.options[name][rows] for name in ("indices", "starts", "ends")}
    case.check(results)


@pytest.mark.parametrize("block_size", [4, 128])
def test_a_cuda_graph_reads_new_indices(gpu, block_size):
    case = sparse(gpu, 200, 300, 3, block_size, deterministic=True)
    case.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = case.run()
    case.options["indices"].copy_(case.options["indices"].flip(0))
    graph.replay()
    assert_identical(replayed, case.run())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    case = sparse(device, 20, 50, 6, 4, by_head=True, ranges="random", deterministic=True)
    assert_identical(case.map(LAYOUTS[layout]).run(), case.run())


@pytest.mark.parametrize("sizes", [(0, 9, 3), (5, 0, 3), (5, 9, 0), (0, 0, 0)])
def test_empty_work(device, sizes):
    case = sparse(device, *sizes, 4, sink=True, dlse=True)
    with no_kernel_work():
        results = case.run()
    assert_zero(**{name: results[name] for name in ("out", "dq", "dk", "dv")})
    assert torch.equal(results["lse"], case.inputs["learnable_sink"].expand(sizes[0], -1))
    torch.testing.assert_close(results["dlearnable_sink"], case.upstream["lse"].sum(0))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"block_size": 0}, ValueError, "block_size"),
        ({"block_size": 129}, ValueError, "block_size"),
        ({"softmax_scale": math.inf}, ValueError, "softmax_scale"),
        ({"indices": torch.zeros(5, 3, dtype=torch.int64)}, TypeError, "indices"),
        ({"indices": torch.zeros(4, 3, dtype=torch.int32)}, ValueError, "indices"),
        ({"indices": torch.zeros(5, 8, 3, dtype=torch.int32)}, ValueError, "indices"),
        ({"k": torch.zeros(9, 3, 64), "v": torch.zeros(9, 3, 64)}, ValueError, "divisor"),
        ({"v": torch.zeros(8, 2, 64)}, ValueError, "v has shape"),
        ({"ends": torch.zeros(4, dtype=torch.int32)}, ValueError, "ends"),
    ],
)
def test_bad_arguments(change, error, message):
    case = sparse("cpu", 5, 9, 3)
    with pytest.raises(error, match=message):
        foveal.sparse_attention(**case.inputs | case.options | change)


def test_compiles_as_one_graph(device, compiler):
    case = sparse(device, 20, 50, 6, 4, ranges="random", sink=True, dlse=True, deterministic=True)
    compiled = torch.compile(case.function, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_identical(case.run(compiled), case.run())


def test_opcheck():
    case = sparse("cpu", 6, 9, 3, 2, by_head=True)
    inputs = [x.clone().requires_grad_() for x in case.inputs.values()]
    arguments = *inputs, case.options["indices"], None, None, None, 2, None, False
    torch.library.opcheck(torch.ops.foveal.sparse_attention_forward, arguments)


@pytest.mark.parametrize("by_head", [False, True])
def test_flops_count_the_visible_pairs(by_head):
    case = sparse("cpu", 20, 50, 6, 4, widths=(16, 8), by_head=by_head, ranges="wild")
    visible = selected_keys(keys=50, **case.options)
    with FlopCounterMode(display=False) as counter:
        case.run()
    assert counter.get_total_flops() == visible.sum() * 8 // len(visible) * 2 * (4 * 16 + 3 * 8)


def test_flops_without_values():
    case = sparse("cpu", 20, 20, 2, 4, widths=(16, 8)).map(lambda x: x.to("meta"))
    with FlopCounterMode(display=False) as counter:
        case.forward()
    assert counter.get_total_flops() == sum(min(t + 1, 8) for t in range(20)) * 8 * 2 * (16 + 8)
