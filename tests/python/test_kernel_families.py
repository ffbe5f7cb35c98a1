"""A small case of every GPU kernel, against the CPU. `make sanitize-gpu` runs these under compute-sanitizer.

Each tensor has an allocation of its own, and all that is not foveal's work is done on the CPU.
"""

from functools import partial

import pytest
import torch

import csa_cases
import foveal
from block_cases import whole_numbers
from flash_cases import dense, packed
from foveal.compat.flash_attn import flash_attn_with_kvcache
from foveal.ops.flash_attention import merge_attention
from harness import BF16, int32
from latent_cases import loss, mla, topk
from layer_cases import KINDS, assert_near, full_step, make_layer, padded_batch
from sparse_cases import sparse
from test_variant_properties import draw_variant
from test_variant_schedules import biased

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

_ATTENTION = {"dtype": BF16, "sink": True, "dlse": True}
_DENSE = partial(dense, batch=1, heads=(2, 1), **_ATTENTION)
# Enough keys that every ring of buffers comes round.
CASES = {
    "flash_64": partial(packed, cu_q=[0, 9, 9, 210], cu_k=[0, 0, 20, 420], tokens=(215, 425), **_ATTENTION),
    "flash_80": partial(_DENSE, queries=260, keys=530, widths=(80, 80), window_size=(100, 0)),
    "flash_128": partial(_DENSE, queries=260, keys=530, widths=(128, 128)),
    "flash_192": partial(_DENSE, queries=200, keys=330, widths=(192, 128), causal=True),
    "flash_256": partial(_DENSE, queries=140, keys=250, widths=(256, 256), window_size=(150, 9)),
    "flash_512": partial(_DENSE, queries=140, keys=250, widths=(512, 512), causal=True),
    "flash_keyless": partial(packed, cu_q=[0, 9], cu_k=[0, 0], **_ATTENTION),
    "sparse_gather": partial(
        sparse, queries=30, keys=300, slots=40, block_size=4, widths=(256, 256), **_ATTENTION
    ),
    "sparse_blocks": partial(
        sparse, queries=90, keys=200, slots=3, block_size=128, widths=(128, 128), **_ATTENTION
    ),
    "mla_sparse_64": partial(mla, queries=3, keys=90, slots=200, heads=40, **_ATTENTION),
    "mla_sparse_128": partial(mla, queries=3, keys=90, slots=200, heads=128, **_ATTENTION),
    # The queries share all their keys, so they are united. Among so many keys, they are sorted first.
    "mla_sparse_16": lambda device, **options: mla(
        device,
        6,
        50_000,
        widths=(160, 128),
        **_ATTENTION,
        **options,
        indices=int32([list(range(49_999, 0, -250))] * 6, device),
    ),
    "mla_dense": partial(mla, queries=9, keys=200, ranges="window", **_ATTENTION),
    "loss_sparse": partial(loss, queries=5, keys=90, slots=300, widths=(160, 128), dtype=BF16),
    "loss_wide": partial(
        loss, queries=5, keys=90, slots=300, widths=(160, 128), dtype=BF16, index_shape=(16, 256)
    ),
    "loss_ascending": lambda device, **options: loss(
        device,
        11,
        900,
        indices=int32([range(1, 900, 2)] * 11, device),
        widths=(160, 128),
        dtype=BF16,
        **options,
    ),
    "loss_dense": partial(loss, queries=9, keys=300, ranges="wild", widths=(160, 128), dtype=BF16),
}


def on_cpu(results):
    return {name: tensor.cpu().nan_to_num(neginf=0) for name, tensor in results.items()}


@pytest.mark.parametrize("deterministic", [False, True], ids=["any_order", "deterministic"])
@pytest.mark.parametrize("make", CASES.values(), ids=CASES)
def test_forward_and_backward(make, deterministic):
    torch.manual_seed(0)
    case = make("cpu", deterministic=deterministic)
    assert_near(on_cpu(case.map(torch.Tensor.cuda).run()), on_cpu(case.run()), BF16)


@pytest.mark.parametrize("seed", range(12))
def test_variant(seed):
    case = draw_variant(seed, "cuda", [(64, 64), (128, 128), (256, 256)]).map(torch.Tensor.cpu)
    assert_near(on_cpu(case.map(torch.Tensor.cuda).run()), on_cpu(case.run()), BF16)


@pytest.mark.parametrize("name", ["shared by the heads", "under a mask and dropout"])
def test_staged_bias(name):
    case = biased("cpu", name, 128)
    assert_near(on_cpu(case.map(torch.Tensor.cuda).run()), on_cpu(case.run()), BF16)


@pytest.mark.parametrize(("keys", "count"), [(300, 70), (5000, 2048)])
def test_selection(keys, count):
    torch.manual_seed(0)
    case = topk("cpu", 9, keys, count, dtype=BF16)
    assert torch.equal(case.map(torch.Tensor.cuda).forward().cpu(), case.forward())


@pytest.mark.parametrize("candidates", [False, True])
def test_block_selection(candidates):
    scores = whole_numbers("cpu", 9, 700, (4, 64), BF16)
    listed = torch.randint(-1, 20, (9, 6), dtype=torch.int32) if candidates else None
    blocks = foveal.Blocks(5, last=1, candidate_size=35)
    moved = [tensor.cuda() for tensor in scores]
    chosen = foveal.indexer_topk(*moved, 7, blocks=blocks, candidates=listed.cuda() if candidates else None)
    assert torch.equal(chosen.cpu(), foveal.indexer_topk(*scores, 7, blocks=blocks, candidates=listed))


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("queries", [1, 9])
def test_decoding(queries, num_splits):
    torch.manual_seed(0)
    q, k, v = (torch.randn(shape, dtype=BF16) for shape in [(2, queries, 4, 128), *[(20, 48, 1, 128)] * 2])
    tables = {"cache_seqlens": int32([470, 9], "cpu"), "block_table": torch.randperm(20).int().view(2, 10)}

    def run(device):
        moved = {name: x.to(device) for name, x in ({"q": q, "k_cache": k, "v_cache": v} | tables).items()}
        out, lse = foveal.cached_attention(**moved, causal=True, num_splits=num_splits)
        return on_cpu({"out": out, "lse": lse})

    assert_near(run("cuda"), run("cpu"), BF16)


def test_selection_in_fp8():
    torch.manual_seed(0)
    operands = torch.randn(11, 64, 128).to(BF16), torch.randn(700, 128).to(BF16), torch.randn(11, 64)
    moved = foveal.indexer_topk(*(x.cuda() for x in operands), 70, quantize="fp8").cpu()
    shared = (moved[:, :, None] == foveal.indexer_topk(*operands, 70, quantize="fp8")[:, None]).sum((1, 2))
    assert shared.min() >= 69  # A near-tie may fall either way.


def test_appending_to_a_cache():
    torch.manual_seed(0)
    shapes = (
        (2, 3, 4, 128),
        (4, 16, 1, 128),
        (4, 16, 1, 128),
        (2, 3, 1, 128),
        (2, 3, 1, 128),
        (32, 8),
        (32, 8),
    )
    tensors = [*(torch.randn(shape, dtype=BF16) for shape in shapes), int32([29, 0], "cpu")]
    table = int32([[3, 0], [1, 2]], "cpu")

    def run(device):
        moved = [tensor.to(device, copy=True) for tensor in tensors]
        out = flash_attn_with_kvcache(*moved, block_table=table.to(device), causal=True)
        return on_cpu({"out": out, "k_cache": moved[1], "v_cache": moved[2]})

    assert_near(run("cuda"), run("cpu"), BF16)


def test_causal_ranges():
    offsets = int32([2, 9, 9, 700, 650, 2900], "cpu")
    moved = foveal.causal_ranges(offsets.cuda(), 3000)
    torch.testing.assert_close(moved, foveal.causal_ranges(offsets, 3000), check_device=False)


def test_merge():
    torch.manual_seed(0)
    tensors = torch.randn(5, 3, 136), torch.randn(5, 3), torch.randn(5, 3, 136).to(BF16), torch.randn(5, 3)
    moved = [tensor.cuda() for tensor in tensors]
    merge_attention(*tensors)
    merge_attention(*moved)
    torch.testing.assert_close(moved, list(tensors), check_device=False)


@pytest.mark.parametrize("kind", ["mixed", "both routes", "warmup", "csa"])
def test_layer(kind):
    kinds = KINDS | {"both routes": {"expanded_tokens": 20}}
    make = csa_cases.make_layer if kind == "csa" else partial(make_layer, **kinds[kind])
    torch.manual_seed(0)
    hidden, dout, options = padded_batch("cpu", BF16)

    def run(device):
        # With every key selected, rounding cannot make the two devices choose differently.
        layer = make(device, BF16, index_topk=40)
        moved = {name: tensor.to(device) for name, tensor in options.items()}
        return on_cpu(full_step(layer, hidden.to(device), dout.to(device), **moved))

    assert_near(run("cuda"), run("cpu"), BF16)
