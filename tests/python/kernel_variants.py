"""The kinds of input for which the suite compiles GPU kernels. Run this file to compile them beforehand."""

import foveal
from harness import BF16, FP16

# (dtype, (D, Dv), softcap)
FLASH_ATTENTION = [
    *[(BF16, (width, width), False) for width in (8, 32, 40, 64, 80, 96, 128, 160, 192, 256)],
    *[(BF16, widths, False) for widths in ((192, 128), (64, 128), (128, 64), (256, 72), (24, 256))],
    *[(FP16, widths, False) for widths in ((40, 40), (64, 64), (128, 128), (192, 128), (256, 256))],
    *[(BF16, (width, width), True) for width in (64, 128, 256)],
    (FP16, (64, 64), True),
    *[(BF16, widths, False) for widths in ((512, 512), (264, 40), (64, 440))],
    (FP16, (320, 512), True),
]

# (dtype, (D, Dv))
SPARSE_ATTENTION = [*[(BF16, (width, width)) for width in (64, 128, 256)], (FP16, (128, 128))]

# (dtype, (D, v_dim), heads)
MLA_ATTENTION = [
    *[(BF16, widths, heads) for widths in ((576, 512), (512, 512)) for heads in (64, 128)],
    (BF16, (64, 32), 128),  # one panel, so that parts of dQ are empty
    (BF16, (128, 128), 64),
    (BF16, (160, 128), 16),
    (BF16, (288, 256), 16),
    (FP16, (576, 512), 64),
]

# (dtype, (J, E), relu)
INDEXER = [
    *[(BF16, shape, True) for shape in ((4, 64), (5, 32), (16, 32), (24, 64), (32, 128), (64, 128))],
    (BF16, (4, 64), False),
    (FP16, (4, 64), True),
]

# (heads, D) of the attention that a loss imitates, beside (16, 160)
INDEXER_TARGETS = [
    *[(heads, key_dim) for heads in (1, 24, 64, 128) for key_dim in (576, 512)],
    *[(1, 160), (2, 160), (16, 576)],
]
UNUSUAL_TARGETS = [(136, 288), (200, 72)]


def variant_id(value):
    """A test id such as "bfloat16-192x128-True"."""
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value).removeprefix("torch.")


def precompile():
    """Yields a report on each kernel."""
    for dtype, widths, softcap in FLASH_ATTENTION:
        yield from foveal.runtime.precompile_flash_attention(dtype, *widths, softcap)
    for dtype, widths in SPARSE_ATTENTION:
        yield from foveal.runtime.precompile_sparse_attention(dtype, *widths)
    for dtype, widths, _ in MLA_ATTENTION:
        yield from foveal.runtime.precompile_mla_attention(dtype, *widths)
    for dtype, index_shape, _ in INDEXER:
        yield from foveal.runtime.precompile_indexer(dtype, *index_shape, 16, 160)
    for heads, key_dim in INDEXER_TARGETS + UNUSUAL_TARGETS:
        yield from foveal.runtime.precompile_indexer(BF16, 4, 64, heads, key_dim)


if __name__ == "__main__":
    for report in precompile():
        print(report)
