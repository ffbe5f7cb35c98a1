"""Dense and packed attention, beside PyTorch's kernels and FlashAttention."""

import itertools
import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import cast

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

import foveal
from foveal.cli.bench import timing
from foveal.cli.bench.accuracy import relative_error
from foveal.cli.bench.case import Case, Checker, Implementation, Passes, Tensors, autograd_passes, normal

TITLE = "Dense attention"
LEAVES = ("q", "k", "v")
CHECKED_TOKENS = 128  # of a sequence whose scores would not fit in float64


@dataclass(frozen=True)
class Attention(Case):
    lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    causal: bool = True
    packed: bool = False
    sized_for: str = "cuda"
    fp16: bool = False
    window: int | None = None  # how many keys before its own a causal query sees
    softcap: float = 0.0
    sink: float | None = None
    alibi: bool = False

    @property
    def device_type(self) -> str:
        return self.sized_for

    def description(self) -> str:
        batch = f"{len(self.lengths)} x {self.lengths[0]:,} tokens"
        if self.packed:
            span = f"{min(self.lengths):,} to {max(self.lengths):,}"
            batch = f"{len(self.lengths)} packed sequences of {span} tokens"
        heads = f"{self.heads}" if self.heads == self.kv_heads else f"{self.heads}:{self.kv_heads}"
        width = f"{self.head_dim}" if self.head_dim == self.value_dim else f"{self.head_dim}/{self.value_dim}"
        options = {
            "causal": self.causal,
            "fp16": self.fp16,
            f"window of {(self.window or 0) + 1:,}": self.window is not None,
            "softcap": self.softcap,
            "sink": self.sink is not None,
            "ALiBi": self.alibi,
        }
        return ", ".join([batch, f"{heads} heads of {width}", *filter(options.get, options)])

    def operations(self) -> dict[str, float]:
        def visible(length: int) -> int:
            hidden = 0 if self.window is None else max(length - 1 - self.window, 0)
            return (length * (length + 1) - hidden * (hidden + 1)) // 2 if self.causal else length * length

        pairs = self.heads * sum(map(visible, self.lengths))
        return {
            "forward": 2 * pairs * (self.head_dim + self.value_dim),
            "backward": 2 * pairs * (3 * self.head_dim + 2 * self.value_dim),
        }

    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(self.lengths)]

    def inputs(self, device: torch.device) -> Tensors:
        tokens = (sum(self.lengths),) if self.packed else (len(self.lengths), self.lengths[0])
        tensors = {
            "q": normal(device, *tokens, self.heads, self.head_dim),
            "k": normal(device, *tokens, self.kv_heads, self.head_dim),
            "v": normal(device, *tokens, self.kv_heads, self.value_dim),
            "dout": normal(device, *tokens, self.heads, self.value_dim),
        }
        if self.fp16:
            tensors = {name: tensor.half() for name, tensor in tensors.items()}
        return tensors | {"cu_seqlens": torch.tensor(self.offsets(), dtype=torch.int32, device=device)}

    def implementations(self, device_type: str) -> list[Implementation]:
        def flash(name: str, package: str) -> list[Implementation]:
            deterministic = partial(self.bind_flash, package, deterministic=True)
            return [
                Implementation(name, partial(self.bind_flash, package), package=package),
                Implementation(f"{name}-det", deterministic, ["backward"], package, is_quick=False),
            ]

        ours = flash("foveal", "foveal")
        has_plain_scores = not (self.softcap or self.sink is not None or self.alibi)
        suits_sdpa = has_plain_scores and self.window is None and not self.packed
        if device_type == "cpu":
            return [*ours, Implementation("sdpa", self.bind_sdpa)] if suits_sdpa else ours
        cudnn = Implementation("cudnn", partial(self.bind_sdpa, backend=SDPBackend.CUDNN_ATTENTION))
        if self.head_dim > 256:  # The flash kernels refuse such heads.
            return [*ours, cudnn, Implementation("sdpa-efficient", self.bind_efficient)]
        sdpa_flash = partial(self.bind_sdpa, backend=SDPBackend.FLASH_ATTENTION)
        is_square = self.head_dim == self.value_dim
        peers = [
            (suits_sdpa, [cudnn]),
            (suits_sdpa and is_square, [Implementation("sdpa-flash", sdpa_flash, is_quick=False)]),
            (
                has_plain_scores and is_square and not suits_sdpa,
                [Implementation("varlen_attn", self.bind_varlen_attn)],
            ),
            (not self.alibi, [Implementation("fa4", self.bind_fa4, package="flash_attn.cute")]),
            (not self.alibi and self.sink is None, flash("fa3", "flash_attn_interface")),
            (self.sink is None, flash("fa2", "flash_attn")[:1]),
        ]
        return [*ours, *(each for can_run, some in peers if can_run for each in some)]

    def compile(self, device: torch.device) -> None:
        # Autograd would run every backward in one thread.
        widths = self.head_dim, self.head_dim, self.value_dim
        q, k, v = (normal(device, 1, 8, 1, width) for width in widths)
        out, lse = foveal.flash_attn_func(q, k, v, return_lse=True)
        foveal.flash_attn_backward(dout=out, q=q, k=k, v=v, out=out, lse=lse)

    def bind_flash(self, package: str, inputs: Tensors, deterministic: bool = False) -> Passes:
        """foveal and FlashAttention 2 and 3 are called alike."""
        library = import_module(package)
        function = library.flash_attn_varlen_func if self.packed else library.flash_attn_func
        batch = self._packing(inputs) if self.packed else ()
        options: dict[str, object] = {"causal": self.causal, "deterministic": deterministic}
        if self.window is not None:
            options["window_size"] = self.window, 0
        if self.softcap:
            options["softcap"] = self.softcap
        if self.sink is not None:
            options["learnable_sink"] = torch.full((self.heads,), self.sink, device=inputs["q"].device)
        if self.alibi:
            options["alibi_slopes"] = self._slopes(inputs["q"].device)
        return autograd_passes(lambda q, k, v: function(q, k, v, *batch, **options), inputs, LEAVES)

    def bind_fa4(self, inputs: Tensors) -> Passes:
        library = import_module("flash_attn.cute")
        function = library.flash_attn_varlen_func if self.packed else library.flash_attn_func
        options: dict[str, object] = {"causal": self.causal, "softcap": self.softcap}
        if self.packed:
            names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
            options.update(zip(names, self._packing(inputs), strict=True))
        if self.window is not None:
            options["window_size"] = self.window, 0
        if self.sink is not None:
            options["learnable_sink"] = inputs["q"].new_full((self.heads,), self.sink)
        return autograd_passes(lambda q, k, v: function(q, k, v, **options)[0], inputs, LEAVES)

    def bind_sdpa(self, inputs: Tensors, backend: SDPBackend | None = None) -> Passes:
        def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            with nullcontext() if backend is None else sdpa_kernel(backend):
                return scaled_dot_product_attention(q, k, v, is_causal=self.causal, enable_gqa=grouped)

        # SDPA has the heads before the tokens. The views are made here, outside the timed calls.
        grouped = self.heads != self.kv_heads
        return autograd_passes(
            attend, {name: inputs[name].transpose(1, 2) for name in (*LEAVES, "dout")}, LEAVES
        )

    def bind_efficient(self, inputs: Tensors) -> Passes:
        """It has no GQA, so its time includes repeating the keys and values."""

        def attend(*qkv: torch.Tensor) -> torch.Tensor:
            q, k, v = (x.repeat_interleave(self.heads // x.shape[2], 2).transpose(1, 2) for x in qkv)
            with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
                return scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2)

        return autograd_passes(attend, inputs, LEAVES)

    def bind_varlen_attn(self, inputs: Tensors) -> Passes:
        from torch.nn.attention.varlen import varlen_attn

        def attend(*qkv: torch.Tensor) -> torch.Tensor:
            q, k, v = (x.flatten(0, -3) for x in qkv)
            return cast("torch.Tensor", varlen_attn(q, k, v, *batch, window_size=window)).view_as(qkv[0])

        batch = self._packing(inputs)
        window = (-1 if self.window is None else self.window, 0 if self.causal else -1)
        return autograd_passes(attend, inputs, LEAVES)

    def _packing(self, inputs: Tensors) -> tuple[torch.Tensor, torch.Tensor, int, int]:
        return inputs["cu_seqlens"], inputs["cu_seqlens"], max(self.lengths), max(self.lengths)

    def _slopes(self, device: torch.device) -> torch.Tensor:
        return 2 ** (-8 * torch.arange(1, self.heads + 1, device=device) / self.heads)

    def checker(self, inputs: Tensors) -> Checker:
        """Compares whole sequences with float64, each on one key head and the query heads that share it."""
        spans = [slice(start, end) for start, end in itertools.pairwise(self.offsets()) if end > start]
        samples = [(spans[0], 0), (spans[-1], self.kv_heads - 1)]
        if self.packed:  # Lengths differ, so look at more of them.
            samples += [
                (span, i % self.kv_heads) for i, span in enumerate(spans[1 : -1 : 1 + len(spans) // 16])
            ]

        def sample(tensor: torch.Tensor, span: slice, kv_head: int) -> torch.Tensor:
            """[tokens, heads of the group, width]"""
            return tensor.flatten(0, -3)[span].unflatten(1, (self.kv_heads, -1))[:, kv_head]

        slopes = self._slopes(inputs["q"].device).view(self.kv_heads, -1, 1, 1)
        parts = [
            self._exact(
                {n: sample(inputs[n], *at).double() for n in (*LEAVES, "dout")},
                slopes[at[1]] if self.alibi else None,
            )
            for at in samples
        ]
        exact = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

        def errors(results: Tensors) -> dict[str, float]:
            return {
                name: relative_error(torch.cat([sample(result.detach(), *at) for at in samples]), exact[name])
                for name, result in _tokens_first(results, inputs).items()
            }

        return errors

    def _exact(self, inputs: Tensors, slopes: torch.Tensor | None = None) -> Tensors:
        def formula(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            scores = torch.einsum("thd,sd->hts", q / math.sqrt(self.head_dim), k[:, 0])
            if self.softcap:
                scores = self.softcap * torch.tanh(scores / self.softcap)
            if slopes is not None:
                keys = torch.arange(len(k), device=k.device)
                scores = scores - slopes * (keys[len(k) - len(q) :, None] - keys).abs()
            if self.causal:
                earlier = len(k) - len(q)
                visible = q.new_ones(len(q), len(k), dtype=torch.bool).tril(earlier)
                scores = scores.where(
                    visible if self.window is None else visible.triu(earlier - self.window), -math.inf
                )
            if self.sink is not None:
                scores = pad(scores, (0, 1), value=self.sink)
            return torch.einsum("hts,sd->thd", scores.softmax(-1)[..., : len(k)], v[:, 0])

        passes = autograd_passes(formula, inputs, LEAVES)
        return {name: result.detach() for call in passes.values() for name, result in call().items()}


@dataclass(frozen=True)
class LongAttention(Attention):
    def checker(self, inputs: Tensors) -> Checker:
        """Checks the last queries of the last sequence and key head.

        Under a causal mask no earlier query adds to their keys' gradients, so those are checked too.
        """

        def sample(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach()[-1].unflatten(1, (self.kv_heads, -1))[:, -1]

        last = slice(-CHECKED_TOKENS, None)
        rows = {"q": last, "k": slice(None), "v": slice(None), "dout": last}
        exact = self._exact({name: sample(inputs[name])[rows[name]].double() for name in rows})

        def errors(results: Tensors) -> dict[str, float]:
            return {
                name: relative_error(sample(result)[last], exact[name][last])
                for name, result in _tokens_first(results, inputs).items()
                if self.causal or name in ("out", "dq")
            }

        return errors


@dataclass(frozen=True)
class Sustained(Attention):
    def description(self) -> str:
        return f"{super().description()}, under unbroken load"

    def time(self, passes: Passes, device: torch.device) -> dict[str, float]:
        return timing.sustained_ms(passes, device)


def _tokens_first(results: Tensors, inputs: Tensors) -> Tensors:
    """SDPA's results have the heads before the tokens."""
    if results["out"].shape == inputs["dout"].shape:
        return results
    return {name: result.transpose(1, 2) for name, result in results.items()}


PACKED_LENGTHS = (8192, 0, 4096, 3000, 2048, 1500, 1024, 777, 512, 300, 128, 57, 1, 0, 6000, 5133)
SHORT_LENGTHS = tuple(64 + 97 * i % 385 for i in range(128))

CASES = [
    Attention("d64c", (8192,) * 4, 32, 32, 64, 64),
    Attention("d128", (8192,) * 4, 16, 16, 128, 128, causal=False),
    Attention("d128c", (8192,) * 4, 16, 16, 128, 128),
    Attention("d128c2k", (2048,) * 16, 16, 16, 128, 128),
    Attention("gqa", (8192,) * 2, 32, 8, 128, 128),
    Attention("mla", (8192,) * 2, 32, 32, 192, 128),
    Attention("d256c", (8192,) * 4, 8, 8, 256, 256),
    Attention("d512c", (8192,), 16, 2, 512, 512),
    Attention("packed", PACKED_LENGTHS, 32, 8, 128, 128, packed=True),
    Attention("short", SHORT_LENGTHS, 32, 8, 128, 128, packed=True),
    Attention("w1024", (8192,) * 4, 32, 8, 128, 128, window=1023),
    LongAttention("w4096", (32768,), 32, 8, 128, 128, window=4095),
    LongAttention("w4096-256", (16384,) * 2, 16, 8, 256, 256, window=4095),
    Attention("oss-w128", (8192,) * 4, 64, 8, 64, 64, window=127, sink=0.5),
    Attention("s512", (512,) * 64, 16, 16, 128, 128),
    Attention("vit80", (4096,) * 8, 16, 16, 80, 80, causal=False),
    Attention("vit64", (197,) * 256, 12, 12, 64, 64, causal=False),
    Sustained("sustained", (8192,) * 4, 16, 16, 128, 128),
    Attention("cpu", (2048,), 8, 8, 64, 64, sized_for="cpu"),
]
