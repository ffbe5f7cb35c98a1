"""Dense attention away from the usual shapes and options, where a cliff in speed would show."""

from functools import partial

from foveal.cli.bench.suites.dense import Attention, LongAttention

TITLE = "Dense attention on other shapes"

_usual = partial(Attention, lengths=(4096,) * 4, heads=16, kv_heads=16, head_dim=128, value_dim=128)

CASES = [
    _usual("4k"),
    _usual("odd-length", lengths=(4099,) * 4),
    _usual("512", lengths=(512,) * 64),
    _usual("16k", lengths=(16384,), heads=8, kv_heads=8),
    _usual("heads-28:4", lengths=(4096,) * 2, heads=28, kv_heads=4),
    _usual("heads-32:1", lengths=(4096,) * 2, heads=32, kv_heads=1),
    _usual("heads-5", heads=5, kv_heads=5),
    _usual("d32", heads=32, kv_heads=32, head_dim=32, value_dim=32),
    _usual("d80", head_dim=80, value_dim=80),
    _usual("d96", head_dim=96, value_dim=96),
    _usual("d160", head_dim=160, value_dim=160),
    _usual("d192", head_dim=192, value_dim=192),
    _usual("fp16", fp16=True),
    _usual("sink", sink=0.5),
    _usual("softcap", softcap=30.0),
    _usual("alibi", alibi=True),
    _usual("window-1024", window=1024),
    LongAttention("window-gqa", (16384,), 32, 4, 128, 128, window=4096),
    _usual("window-128", heads=64, kv_heads=8, head_dim=64, value_dim=64, window=128, sink=0.5),
]
