"""Attention, the indexer and both layers in plain PyTorch, on whole matrices of scores.

They compute in the dtype of their inputs, and call nothing of foveal.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from foveal.cli.check.trial import Tensors, epsilon


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, summed in at least float32. Most CPUs multiply 16-bit matrices very slowly."""
    return (a.float() @ b.float()).to(a.dtype) if a.element_size() == 2 else a @ b


def attend(
    scores: Tensor, values: Tensor, sink: Tensor | None, rounded: Any, dropout: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The output [..., H, Q, V], the LSE [..., H, Q] and the probabilities.

    Args:
        scores: [..., H, Q, K], with -inf on hidden keys.
        values: [..., H or 1, K, V].
        sink: [H].
        rounded: A dtype, to differentiate as a flash algorithm does that rounds its output to it, or None.
        dropout: A factor on each probability.
    """
    extra = scores.new_tensor(-math.inf) if sink is None else sink[:, None, None].to(scores.dtype)
    logits = torch.cat([scores, extra.expand(*scores.shape[:-1], 1)], -1)
    is_empty = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(is_empty, 0)
    probabilities, lse = logits.softmax(-1).masked_fill(is_empty, 0)[..., :-1], logits.logsumexp(-1, True)
    out = product(probabilities if dropout is None else (probabilities * dropout).to(values.dtype), values)
    if rounded is not None:  # An error in dO·O acts like a gradient of the LSE.
        out = out + (lse - lse.detach()) * (out - out.to(rounded)).detach()
    return out, lse.masked_fill(is_empty, -math.inf)[..., 0], probabilities


def hide(scores: Tensor, visible: Tensor) -> Tensor:
    return scores.masked_fill(~visible, -math.inf)


def index_scores(index_q: Tensor, index_k: Tensor, weights: Tensor, rounded: Any = None) -> Tensor:
    """If the operands were `rounded` to a dtype, a product that close to 0 may fall on either side of the
    ReLU. The gradient then takes the wrong side, which shows how large an error rounding can explain."""
    products = product(index_q, index_k.T)
    active = products.relu()
    if rounded is not None:
        passes = (products > 0) ^ (products.abs() < epsilon(rounded) * products.std())
        active = active.detach() + (products - products.detach()) * passes
    return (active * weights[..., None]).sum(1)


def served(x: Tensor, recipe: str) -> Tensor:
    """An indexer's operand [..., 128] after the Hadamard rotation and the rounding to "fp8" or "mxfp4"."""
    hadamard = torch.ones(1, 1)
    while len(hadamard) < x.shape[-1]:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    rotated = (x.float() @ hadamard.to(x.device) * x.shape[-1] ** -0.5).to(x.dtype)
    channels, largest, mantissa_bits, least_exponent = {"fp8": (128, 448, 3, -6), "mxfp4": (32, 6, 1, 0)}[
        recipe
    ]
    blocks = torch.unflatten(rotated.cpu().double(), -1, (-1, channels))
    scales = 2 ** (blocks.abs().amax(-1, keepdim=True) / largest).log2().ceil()
    steps = scales * 2 ** ((blocks / scales).abs().log2().floor().clamp_min(least_exponent) - mantissa_bits)
    return ((blocks / steps).round() * steps).flatten(-2).to(x)


def divergence(scores: Tensor, probabilities: Tensor, visible: Tensor) -> Tensor:
    """The indexer's loss [T], from its `scores` [T,S] and the attention's `probabilities` [H,T,S]."""
    limits = torch.finfo(scores.dtype)
    mass = probabilities.detach().to(scores.dtype).sum(0).where(visible, 0)
    target = mass / mass.sum(1, keepdim=True).clamp_min(limits.tiny)
    logarithms = scores.masked_fill(~visible, limits.min / 2).log_softmax(1).where(visible, 0)
    return (torch.xlogy(target, target) - target * logarithms).sum(1)


class Documents:
    """The tokens of a packed batch."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.positions = torch.cat([torch.arange(length, device=device) for length in lengths])
        tokens = torch.arange(sum(lengths), device=device)
        self.starts, self.distances = tokens - self.positions, tokens[:, None] - tokens
        self.causal = (self.distances >= 0) & (self.starts[:, None] == self.starts)

    def block_ends(self, ratio: int) -> Tensor:
        """The last token of each whole block of a document."""
        return ((self.positions + 1) % ratio == 0).nonzero()[:, 0]


class _LayerFormula:
    def __init__(self, config: Any, documents: Documents, weights: Tensors) -> None:
        self.config, self.documents, self.weights = config, documents, weights

    def linear(self, name: str, x: Tensor) -> Tensor:
        return product(x, self.weights[f"{name}.weight"].T)

    def norm(self, name: str | None, x: Tensor) -> Tensor:
        weight = None if name is None else self.weights[f"{name}.weight"]
        return functional.rms_norm(x, x.shape[-1:], weight, self.config.rms_norm_eps)

    def rope(self, x: Tensor, positions: Tensor, *, leading_halves: bool = False) -> Tensor:
        """x is [..., T, W]. By default its last channels rotate, in neighbouring pairs."""
        width = self.config.qk_rope_head_dim
        exponents = torch.arange(0, width, 2, dtype=torch.float64, device=x.device) / -width
        angles = positions[:, None] * self.config.rope_parameters["rope_theta"] ** exponents
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        if leading_halves:
            a, b = x[..., :width].chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., width:]], -1)
        a, b = x[..., -width::2], x[..., 1 - width :: 2]
        return torch.cat(
            [x[..., :-width], torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)], -1
        )

    def heads(self, name: str, x: Tensor, count: int) -> Tensor:
        """A projection, as [H,T,W]."""
        return self.linear(name, x).unflatten(1, (count, -1)).transpose(0, 1)

    def indexer(self, hidden: Tensor, queries: Tensor, keys: Tensor, rounded: Any) -> Tensor:
        factors = self.linear("indexer.linear_weights_proj", hidden)
        factors = factors.to(torch.promote_types(factors.dtype, torch.float32))
        return index_scores(
            queries.transpose(0, 1), keys, factors * (len(queries) * keys.shape[1]) ** -0.5, rounded
        )

    def entries(self, path: str, hidden: Tensor) -> Tensor:
        """Each pools its block and, where pools overlap, the first half of the previous block's channels."""
        ratio, width = self.config.compress_ratio, len(self.weights[f"{path}.norm.weight"])
        members = self.documents.block_ends(ratio)[:, None] + torch.arange(1 - ratio, 1, device=hidden.device)
        positions = self.documents.positions[members[:, 0]]
        values = self.linear(f"{path}.linear_wkv", hidden)[members]
        gates = self.linear(f"{path}.linear_wgate", hidden)[members] + self.weights[f"{path}.ape"]
        if values.shape[2] > width:
            earlier_gates = hide(gates.roll(1, 0), (positions > 0)[:, None, None])
            gates = torch.cat([earlier_gates[..., :width], gates[..., width:]], 1)
            values = torch.cat([values.roll(1, 0)[..., :width], values[..., width:]], 1)
        return self.rope(self.norm(f"{path}.norm", (gates.softmax(1) * values).sum(1)), positions)


def mla_layer(
    config: Any,
    documents: Documents,
    chosen: Tensor | None,
    hidden: Tensor,
    rounded: Any = None,
    **weights: Tensor,
) -> Tensors:
    """`AbsorbedMLA` on the `chosen` keys, bool [T,T], or on all. The loss is the sum over the tokens."""
    layer, positions, heads = (
        _LayerFormula(config, documents, weights),
        documents.positions,
        config.num_attention_heads,
    )
    latent = layer.norm("q_layernorm", layer.linear("linear_q_down_proj", hidden))
    q = layer.rope(layer.heads("linear_q_up_proj", latent, heads), positions)
    kv, rotated = layer.linear("linear_kv_down_proj", hidden).tensor_split([config.kv_lora_rank], 1)
    kv = layer.heads("linear_kv_up_proj", layer.norm("kv_layernorm", kv), heads)
    k, v = kv.tensor_split([config.qk_nope_head_dim], 2)
    k = torch.cat([k, layer.rope(rotated, positions).expand(heads, -1, -1)], 2)
    visible = documents.causal if chosen is None else documents.causal & chosen
    out, _, probabilities = attend(hide(product(q, k.mT) * q.shape[2] ** -0.5, visible), v, None, rounded)
    results = {"out": layer.linear("linear_proj", out.transpose(0, 1).flatten(1))}
    if not config.has_indexer:
        return results

    hidden, norm = hidden.detach(), (weights["indexer.k_norm.weight"], weights["indexer.k_norm.bias"])
    queries = layer.heads("indexer.linear_wq_b", latent.detach(), config.index_n_heads)
    keys = layer.linear("indexer.linear_wk", hidden)
    keys = functional.layer_norm(keys, keys.shape[1:], *norm, config.index_norm_eps)
    queries, keys = (layer.rope(x, positions, leading_halves=True) for x in (queries, keys))
    scores = layer.indexer(hidden, queries, keys, rounded)
    loss = divergence(scores, probabilities, visible).sum()
    return results | {"loss": loss, "scores": hide(scores, documents.causal)}


def csa_layer(
    config: Any,
    documents: Documents,
    chosen: Tensor | None,
    hidden: Tensor,
    rounded: Any = None,
    **weights: Tensor,
) -> Tensors:
    """The same for `CompressedSparseAttention`. `chosen` counts the entries of all documents in a row."""
    layer, positions = _LayerFormula(config, documents, weights), documents.positions
    latent = layer.norm("q_layernorm", layer.linear("linear_q_down_proj", hidden))
    q = layer.rope(
        layer.norm(None, layer.heads("linear_q_up_proj", latent, config.num_attention_heads)), positions
    )
    rows = layer.rope(layer.norm("kv_layernorm", layer.linear("linear_kv_proj", hidden)), positions)
    visible = documents.causal & (documents.distances < config.sliding_window)
    if config.compress_ratio:
        complete = documents.causal[:, documents.block_ends(config.compress_ratio)]
        seen = complete if chosen is None else complete & chosen
        rows, visible = torch.cat([rows, layer.entries("compressor", hidden)]), torch.cat([visible, seen], 1)
    scores = hide(product(q, rows.T) * config.head_dim**-0.5, visible)
    out, _, probabilities = attend(scores, rows, weights["attn_sink"], rounded)
    groups = layer.rope(out, -positions).transpose(0, 1).reshape(len(hidden), config.o_groups, -1)
    groups = product(
        groups.transpose(0, 1), weights["linear_o_group_proj"].unflatten(0, (config.o_groups, -1)).mT
    )
    results = {"out": layer.linear("linear_proj", groups.transpose(0, 1).flatten(1))}
    if not config.has_indexer:
        return results

    hidden = hidden.detach()
    queries = layer.rope(layer.heads("indexer.linear_wq_b", latent.detach(), config.index_n_heads), positions)
    scores = layer.indexer(hidden, queries, layer.entries("indexer.compressor", hidden), rounded)
    loss = divergence(scores, probabilities[..., len(hidden) :], seen).sum()
    return results | {"loss": loss, "scores": hide(scores, complete)}
