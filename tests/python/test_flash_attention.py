"""Dense and packed attention against float64, over shapes and options."""

import itertools
import random

import pytest
import torch

from flash_cases import dense, offsets, packed
from harness import BF16, FP16, FP32, assert_identical, scratch_bytes
from kernel_variants import FLASH_ATTENTION, variant_id

MASKS = {
    "full": {},
    "causal": {"causal": True},
    "window": {"window_size": (70, 33)},
    "causal_window": {"causal": True, "window_size": (64, None)},
}
every_mask = pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
every_variant = pytest.mark.parametrize(("dtype", "widths", "softcap"), FLASH_ATTENTION, ids=variant_id)
main_widths = pytest.mark.parametrize(
    "widths", [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512)], ids=variant_id
)


@every_variant
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_head_sizes(device, dtype, widths, softcap, causal):
    dense(device, 200, 333, dtype=dtype, widths=widths, softcap=2.0 * softcap, causal=causal).check()


@every_variant
@pytest.mark.parametrize("deterministic", [False, True], ids=["any_order", "deterministic"])
def test_head_sizes_packed_with_every_option(device, dtype, widths, softcap, deterministic):
    packed(
        device,
        offsets([130, 0, 1, 260, 7]),
        offsets([200, 5, 0, 150, 66]),
        tokens=(410, 430),
        used_q=[129, 0, 1, 260, 3],
        used_k=[193, 5, 0, 131, 66],
        dtype=dtype,
        widths=widths,
        softcap=2.0 * softcap,
        window_size=(140, 9),
        sink=True,
        dlse=True,
        deterministic=deterministic,
    ).check()


@pytest.mark.parametrize("widths", [(200, 200), (208, 136), (224, 224)], ids=variant_id)
def test_head_sizes_with_room_for_one_tile_of_queries(device, widths):
    """The backward loads the next dO early, and at 208 channels has registers left that it must not use."""
    dense(device, 300, 200, batch=1, widths=widths).check()


@pytest.mark.parametrize("widths", sorted({widths for _, widths, _ in FLASH_ATTENTION}), ids=variant_id)
def test_head_sizes_in_float32(dirty_memory, widths):
    torch.manual_seed(0)
    dense("cpu", 150, 210, dtype=FP32, widths=widths, causal=True, sink=True, dlse=True).check()


@pytest.mark.parametrize(("widths", "heads"), [((128, 128), (16, 2)), ((256, 256), (6, 2))], ids=variant_id)
def test_a_wide_window_with_grouped_heads(gpu, widths, heads):
    """There are enough tiles of keys to fill the GPU, so only the window divides the groups."""
    dense(gpu, 1100, 1100, batch=16, heads=heads, widths=widths, causal=True, window_size=(500, 0)).check()


@pytest.mark.parametrize("window", [(127, 0), (200, 33), (450, 0)], ids=variant_id)
@pytest.mark.parametrize(("width", "heads"), [(64, (12, 4)), (128, (8, 4)), (256, (4, 4))], ids=variant_id)
def test_a_window_whose_items_begin_in_the_middle(gpu, width, heads, window):
    """With this many sequences and heads, the backward aligns its visits."""
    settings = {"heads": heads, "widths": (width, width), "window_size": window, "deterministic": True}
    case = dense(gpu, 600, 681, batch=20, **settings)
    assert_identical(case.check(), case.run())


@pytest.mark.parametrize("width", [64, 128])
def test_many_more_short_items_than_multiprocessors(gpu, width):
    """The forward draws them in batches, and most leave some of its warpgroups without queries."""
    dense(gpu, 197, 197, batch=301, heads=(4, 2), widths=(width, width)).check()
    packed(
        gpu, offsets([197, 0, 1, 65, 300, 30] * 21), heads=(17, 1), widths=(width, width), causal=True
    ).check()


@every_mask
@pytest.mark.parametrize("lengths", [(257, 257), (500, 512), (1100, 77), (330, 150)], ids=variant_id)
def test_many_heads_whose_keys_all_fit_in_shared_memory(gpu, lengths, mask):
    """The forward's items then have up to 512 queries."""
    dense(gpu, *lengths, batch=40, heads=(15, 5), sink=True, **mask).check()


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("widths", [(192, 128), (256, 64), (256, 256)], ids=variant_id)
def test_pairs_of_ctas_on_sequences_that_are_mostly_padding(device, widths, causal):
    """Pairs are chosen by the shapes. Here one of a pair often has no query, and most items have no key.
    Values of 64 channels are loaded by one CTA alone."""
    used = {"used_q": [385, 70], "used_k": [300, 0]}
    settings = {"heads": (2, 1), "widths": widths, "causal": causal, "sink": True}
    packed(device, offsets([12200, 100]), **used, **settings).check()


@every_mask
@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 127, 128, 129, 191, 192, 193, 256, 257, 385])
def test_lengths_around_tile_edges(device, length, mask):
    for width in (64, 128):
        dense(device, length, length, widths=(width, width), **mask).check()


@every_mask
@pytest.mark.parametrize(
    "lengths",
    [(1, 300), (300, 1), (64, 193), (193, 64), (127, 128), (129, 128), (5, 700), (700, 5)],
    ids=variant_id,
)
def test_unequal_lengths(device, lengths, mask):
    for width in (64, 128):
        dense(device, *lengths, widths=(width, width), **mask).check()


@main_widths
@every_mask
@pytest.mark.parametrize("lengths", [(2048, 2048), (1531, 3100), (2700, 1025)], ids=variant_id)
def test_long_sequences(gpu, lengths, mask, widths):
    dense(gpu, *lengths, batch=1, heads=(6, 2), widths=widths, **mask).check()


@main_widths
@pytest.mark.parametrize("deterministic", [False, True], ids=["any_order", "deterministic"])
def test_many_more_tiles_than_multiprocessors(gpu, widths, deterministic):
    settings = {"heads": (16, 4), "widths": widths, "causal": True, "deterministic": deterministic}
    dense(gpu, 700, 700, batch=9, sink=True, **settings).check()
    packed(gpu, offsets([1500, 3, 0, 640, 129, 1, 900, 77] * 2), **settings).check()


@pytest.mark.parametrize(
    "heads", [(1, 1), (3, 3), (2, 1), (3, 1), (8, 1), (6, 2), (14, 2), (33, 11)], ids=variant_id
)
@pytest.mark.parametrize("deterministic", [False, True], ids=["any_order", "deterministic"])
def test_grouped_heads(device, heads, deterministic):
    settings = {"heads": heads, "causal": True, "deterministic": deterministic}
    dense(device, 270, 270, batch=1, **settings).check()
    packed(device, offsets([140, 9, 65]), widths=(128, 128), **settings).check()


key_grad_kernels = pytest.mark.parametrize(
    ("dtype", "widths"),
    [(BF16, (64, 64)), (FP16, (128, 128)), (BF16, (72, 72)), (BF16, (192, 128)), (BF16, (256, 256))],
    ids=variant_id,
)


def check_in_both_orders(case):
    case.check()
    case.options["deterministic"] = True
    assert_identical(case.check(), case.run())


@key_grad_kernels
def test_items_that_share_their_keys(device, dtype, widths):
    """There are too few tiles of keys for one item each, and the last is not full."""
    settings = {"heads": (6, 1), "dtype": dtype, "widths": widths, "causal": True}
    check_in_both_orders(dense(device, 300, 370, batch=1, **settings))


def test_packed_items_that_share_their_keys(gpu):
    case = packed(gpu, offsets([3000, 0, 1900]), tokens=(5000, 5000), heads=(8, 2), causal=True)
    check_in_both_orders(case)


@pytest.mark.parametrize("heads", [(28, 4), (40, 8)], ids=variant_id)
def test_a_prime_group_is_not_split_at_any_cost(gpu, heads):
    """It can only be split into single heads, whose parts of dK and dV would take more than 384 MiB."""
    case = dense(gpu, 16384, 16384, batch=1, heads=heads, widths=(128, 128), causal=True)
    assert scratch_bytes(case.run) <= 4 * case.inputs["q"].numel() + (384 << 20)


@key_grad_kernels
def test_few_items_with_many_queries(device, dtype, widths):
    """The backward cuts each item into runs of visits, of unequal lengths."""
    check_in_both_orders(dense(device, 1580, 200, batch=1, heads=(1, 1), dtype=dtype, widths=widths))


@pytest.mark.parametrize(
    ("lengths", "batch", "heads"),
    [((2100, 2200), 1, (8, 8)), ((2100, 2200), 1, (8, 2)), ((700, 1100), 15, (9, 3))],
    ids=variant_id,
)
def test_a_last_wave_with_few_items(gpu, lengths, batch, heads):
    """It is cut whether an item has one head, a part of a group, or a group whose visits a cut divides."""
    case = dense(gpu, *lengths, batch=batch, heads=heads, widths=(128, 128), sink=True)
    check_in_both_orders(case)


@pytest.mark.parametrize(
    "window",
    [(0, 0), (1, 0), (0, 1), (63, 0), (128, 128), (None, 5), (5, None), (-1, 0), (0, -1), (2**31, 2**62)],
    ids=variant_id,
)
@pytest.mark.parametrize("lengths", [(300, 300), (90, 400), (400, 90)], ids=variant_id)
def test_windows(device, window, lengths):
    dense(device, *lengths, batch=1, window_size=window).check()


def test_causal_overrides_the_right_window(device):
    dense(device, 150, 170, causal=True, window_size=(20, 30)).check()


@pytest.mark.parametrize("scale", [0.0, -0.2, 1e-4, 1])
@pytest.mark.parametrize("softcap", [0.0, 5.0])
def test_scales(device, scale, softcap):
    dense(device, 140, 200, softmax_scale=scale, softcap=softcap, causal=True, sink=True, dlse=True).check()
    dense(device, 140, 100, softmax_scale=scale, softcap=softcap, window_size=(30, 2)).check()


@pytest.mark.parametrize("softcap", [0.25, 30, 1e4])
def test_softcaps(device, softcap):
    dense(device, 140, 200, softcap=softcap, softmax_scale=0.4, causal=True).check()


@every_mask
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_option_combinations(device, layout, mask):
    for sink, dlse, softcap, deterministic in itertools.product([False, True], repeat=4):
        settings = {"sink": sink, "dlse": dlse, "softcap": 3.0 * softcap, "deterministic": deterministic}
        print(settings)
        if layout == "dense":
            dense(device, 170, 140, batch=1, **settings, **mask).check()
        else:
            packed(device, offsets([131, 40]), offsets([70, 140]), **settings, **mask).check()


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, torch.float64], ids=variant_id)
def test_sink_of_any_float_dtype(device, dtype):
    case = dense(device, 70, 70, dtype=BF16, sink=True, causal=True)
    case.inputs["learnable_sink"] = case.inputs["learnable_sink"].to(dtype)
    assert case.check()["dlearnable_sink"].dtype == dtype


def test_one_head_is_accurate_on_every_seed(dirty_memory):
    """In a tensor of few elements, the plain formula's error is at times near 0 and excuses nothing."""
    for seed in range(150):
        torch.manual_seed(seed)
        dense("cpu", 70, 70, batch=1, heads=(1, 1), sink=True, causal=True).check()
        torch.manual_seed(seed)
        dense("cpu", 1, 2, batch=1, heads=(1, 1), widths=(128, 128), sink=True).check()


def test_extreme_sinks(device):
    case = dense(device, 100, 70, sink=True, causal=True)
    case.inputs["learnable_sink"].copy_(torch.tensor([-torch.inf, -200, 60, 0]))
    case.check()


def test_gradient_of_the_lse_alone(device):
    case = dense(device, 100, 130, sink=True, dlse=True, causal=True)
    case.upstream["out"].zero_()
    case.options["deterministic"] = True
    expected = case.check()
    case.upstream["out"] = None
    assert_identical(case.run(), expected)


@pytest.mark.parametrize("seed", range(16))
def test_random_packings(device, seed):
    rng = random.Random(seed)
    count = rng.choice([1, 3, 9, 40])
    choices = [0, 1, 2, 17, 63, 64, 65, 128, 129, 200, 300][: 11 if count < 40 else 7]
    lengths_q, lengths_k = (rng.choices(choices, k=count) for _ in "qk")
    used_q, used_k = ([rng.randint(0, n) for n in side] for side in (lengths_q, lengths_k))
    packed(
        device,
        offsets(lengths_q),
        offsets(lengths_k),
        tokens=(sum(lengths_q) + rng.choice([0, 1, 150]), sum(lengths_k) + rng.choice([0, 1, 150])),
        used_q=rng.choice([None, used_q]),
        used_k=rng.choice([None, used_k]),
        widths=rng.choice([(64, 64), (128, 128), (192, 128)]),
        sink=rng.random() < 0.5,
        dlse=True,
        deterministic=rng.random() < 0.5,
        **rng.choice(list(MASKS.values())),
    ).check()


@pytest.mark.parametrize(
    ("cu_q", "cu_k", "used"),
    [
        ([30, 100, 180], [7, 150, 160], None),
        ([-5, 90, 2**31 - 1], [-(2**31), 10, 5000], None),
        ([0, 150, 40, 190], [0, 60, 130, 100], None),
        ([200, 100, 0], [0, 100, 200], None),
        ([0, 0, 0], [0, 0, 0], None),
        ([0, 70, 140, 200], [0, 70, 140, 200], [2**31 - 1, -(2**31), 61]),
    ],
    ids=["late_start", "out_of_range", "unordered", "falling", "all_empty", "wild_seqused"],
)
@pytest.mark.parametrize("deterministic", [False, True], ids=["any_order", "deterministic"])
def test_wild_offsets_are_clamped(device, cu_q, cu_k, used, deterministic):
    settings = {"causal": True, "sink": True, "dlse": True, "deterministic": deterministic}
    packed(device, cu_q, cu_k, tokens=(200, 200), used_q=used, used_k=used, **settings).check()


@pytest.mark.parametrize("hint", [0, 1, 10**6, torch.tensor(3)], ids=["0", "1", "large", "tensor"])
def test_length_hints_change_nothing(device, hint):
    case = packed(device, offsets([150, 20]), deterministic=True)
    expected = case.run()
    case.options |= {"max_seqlen_q": hint, "max_seqlen_k": hint}
    assert_identical(case.run(), expected)
