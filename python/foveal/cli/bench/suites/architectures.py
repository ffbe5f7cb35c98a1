"""The attention layers of open models, as one rank of a training job sees them.

A name's suffix, such as `/8`, is the number of ranks that divide the heads. Sinks and softcaps are left out,
because few peers have them.
"""

from foveal.cli.bench.suites.dense import LongAttention

TITLE = "The attention of open models"


def _layer(
    name: str,
    heads: tuple[int, int],
    width: int | tuple[int, int],
    batch: tuple[int, int],
    *,
    ranks: int = 1,
    window: int | None = None,
    causal: bool = True,
) -> LongAttention:
    """`heads` are the model's query and key heads, and `window` counts a query's own key."""
    sequences, tokens = batch
    head_dim, value_dim = width if isinstance(width, tuple) else (width, width)
    return LongAttention(
        name if ranks == 1 else f"{name}/{ranks}",
        (tokens,) * sequences,
        heads[0] // ranks,
        max(heads[1] // ranks, 1),
        head_dim,
        value_dim,
        causal=causal,
        window=None if window is None else window - 1,
    )


CASES = [
    # Language
    _layer("llama-3.2-1b", (32, 8), 64, (8, 2048)),
    _layer("llama-3.1-8b", (32, 8), 128, (2, 8192)),
    _layer("llama-3.1-8b", (32, 8), 128, (1, 131072), ranks=8),
    _layer("llama-3.3-70b", (64, 8), 128, (1, 8192), ranks=8),
    _layer("qwen2.5-0.5b", (14, 2), 64, (8, 2048)),
    _layer("qwen2.5-7b", (28, 4), 128, (4, 4096)),
    _layer("qwen3-32b", (64, 8), 128, (1, 32768), ranks=4),
    _layer("qwen3-235b", (64, 4), 128, (2, 4096), ranks=4),
    _layer("qwen3-next", (16, 2), 256, (1, 16384), ranks=2),
    _layer("gemma-3-12b", (16, 8), 256, (2, 8192)),
    _layer("gpt-oss", (64, 8), 64, (2, 8192), ranks=2),
    _layer("deepseek-v3", (128, 128), (192, 128), (2, 4096), ranks=4),
    _layer("kimi-k2", (64, 64), (192, 128), (1, 32768), ranks=8),
    _layer("glm-4.5", (96, 8), 128, (1, 16384), ranks=8),
    _layer("phi-3-mini", (32, 32), 96, (4, 4096)),
    _layer("phi-4", (40, 10), 128, (1, 16384), ranks=2),
    # Language, in a sliding window
    _layer("mistral-7b", (32, 8), 128, (1, 32768), ranks=2, window=4096),
    _layer("olmo-3-local", (32, 32), 128, (2, 8192), window=4096),
    _layer("gemma-2-9b-local", (16, 8), 256, (2, 8192), window=4096),
    _layer("gemma-3-1b-local", (4, 1), 256, (4, 8192), window=512),
    _layer("gemma-3-12b-local", (16, 8), 256, (1, 32768), ranks=2, window=1024),
    _layer("gemma-3-27b-local", (32, 16), 128, (1, 131072), ranks=8, window=1024),
    _layer("gpt-oss-local", (64, 8), 64, (2, 8192), window=128),
    # Encoders of images and sound
    _layer("vit-b16", (12, 12), 64, (256, 197), causal=False),
    _layer("clip-l14-336", (16, 16), 64, (64, 577), causal=False),
    _layer("siglip-so400m", (16, 16), 72, (32, 729), causal=False),
    _layer("qwen2.5-vl-vision", (16, 16), 80, (4, 4096), causal=False),
    _layer("whisper-large", (20, 20), 64, (16, 1500), causal=False),
    # Diffusion of images and video
    _layer("flux.1", (24, 24), 128, (2, 4608), causal=False),
    _layer("cogvideox-5b", (48, 48), 64, (1, 17776), ranks=4, causal=False),
    _layer("wan2.1-14b", (40, 40), 128, (1, 75600), ranks=8, causal=False),
]
