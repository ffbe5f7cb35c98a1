"""Each operation at a usual length and at ten times that. The rate must not fall, nor the memory leap."""

from dataclasses import dataclass, field

import torch

from foveal.cli.bench import timing
from foveal.cli.bench.case import Case, Checker, Implementation, Passes, Tensors
from foveal.cli.bench.suites.dense import SHORT_LENGTHS, Attention, LongAttention
from foveal.cli.bench.suites.indexer import Loss, Selection
from foveal.cli.bench.suites.layer import SPARSE, Layer
from foveal.cli.bench.suites.mla import LatentAttention

TITLE = "Ten times the length"
STEPS = 3


@dataclass(frozen=True)
class Brief(Case):
    """Another suite's case, for foveal alone and timed by a few steps."""

    case: Case = field(compare=False)

    def description(self) -> str:
        return self.case.description()

    def operations(self) -> dict[str, float]:
        return self.case.operations()

    def inputs(self, device: torch.device) -> Tensors:
        return self.case.inputs(device)

    def implementations(self, device_type: str) -> list[Implementation]:
        ours = self.case.implementations(device_type)
        return [
            Implementation(each.name, each.bind) for each in ours if each.name in ("foveal", "foveal-det")
        ]

    def checker(self, inputs: Tensors) -> Checker:
        return self.case.checker(inputs)

    def time(self, passes: Passes, device: torch.device) -> dict[str, float]:
        return timing.step_ms(passes, STEPS, device)


def _cases(times: int) -> list[Case]:
    tokens = 4096 * times
    return [
        LongAttention("causal", (2 * tokens,), 16, 16, 128, 128),
        LongAttention("window", (2 * tokens,), 16, 16, 128, 128, window=1024),
        Attention("packed", SHORT_LENGTHS * times, 8, 2, 128, 128, packed=True),
        LatentAttention("mla-sparse", 64, tokens, tokens),
        LatentAttention("mla-causal", 16, tokens, tokens, slots=None),
        Selection("topk", tokens, tokens),
        Loss("loss-sparse", tokens, tokens, heads=64, long=True),
        Loss("loss-dense", tokens, tokens, slots=None, heads=16, long=True),
        Layer("layer", tokens, SPARSE),
    ]


CASES = [
    Brief(f"{case.name}-x{times}", case)
    for pair in zip(_cases(1), _cases(10), strict=True)
    for times, case in zip((1, 10), pair, strict=True)
]
