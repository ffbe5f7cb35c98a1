"""Small layers, their inputs, and the layer as a float64 formula that shares no code with foveal."""

import math
from dataclasses import replace

import torch
from torch.nn import functional

import formulas
import foveal
from harness import FP32, assert_identical, int32, report, usual_dtype

WIDTH, TOPK = 80, 16
SIZES = {
    "hidden_size": WIDTH,
    "num_attention_heads": 4,
    "q_lora_rank": 40,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 96,
    "initializer_range": 0.12,
}
INDEXER_SIZES = {"index_topk": TOPK, "index_n_heads": 24, "index_head_dim": 64}
CONFIG = foveal.MLAConfig(**SIZES, **INDEXER_SIZES, indexer_loss_coeff=0.5, deterministic=True)

# The options of `make_layer` that take each way through the layer.
KINDS = {
    "sparse": {},
    "mixed": {"expanded_tokens": 50},
    "warmup": {"mode": "warmup"},
    "absorbed": {"index_topk": None, "absorb": True},
    "expanded": {"index_topk": None, "absorb": False},
    "split": {"split_kv_up_proj": True, "q_lora_rank": None},
}


def make_layer(device, dtype=None, mode="sparse", config=CONFIG, **changes):
    """Layers of the same sizes get the same weights."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(1)
        layer = randomize_norms(foveal.AbsorbedMLA(replace(config, **changes)))
    layer.indexer_mode = mode
    return layer.to(device, dtype or usual_dtype(device))


@torch.no_grad()
def randomize_norms(module):
    for parameter in module.parameters():
        if parameter.dim() == 1:
            parameter.add_(0.3 * torch.randn_like(parameter))
    return module


def normal(*shape, device, dtype=None):
    return torch.randn(*shape, WIDTH, device=device, dtype=dtype or usual_dtype(device))


def padded_batch(device, dtype=None):
    """(hidden, dout, options): four packed sequences, with NaN in the gaps and after the last."""
    options = {"cu_seqlens": int32([0, 40, 40, 43, 75], device), "seqused": int32([37, 0, 1, 32], device)}
    hidden, dout = normal(2, 80, device=device, dtype=dtype)
    for gap in (slice(37, 40), slice(41, 43), slice(75, 80)):
        hidden[gap] = dout[gap] = math.nan
    return hidden, dout, options


def step(layer, hidden, dout, use_loss=True, **options):
    """A forward and a backward. Returns all but the weights' gradients."""
    hidden = hidden.detach().requires_grad_()
    out, loss, *indices = layer(hidden, **options)
    roots = [out, loss] if use_loss and loss.requires_grad else [out]
    torch.autograd.backward(roots, [dout.to(out.dtype), None][: len(roots)])
    results = {"out": out.detach(), "loss": loss.detach(), "dhidden": hidden.grad}
    return results | ({"indices": indices[0]} if indices and indices[0] is not None else {})


def gradients(module):
    return {
        name: weight.grad.clone() for name, weight in module.named_parameters() if weight.grad is not None
    }


def waiting_operands(layer):
    microbatches = layer.weight_grads._waiting.values()
    return [operand for each in microbatches for product in each.products for operand in product.operands]


def full_step(layer, *arguments, **options):
    results = step(layer, *arguments, **options)
    foveal.flush_weight_grads(layer)
    return results | gradients(layer)


def assert_same_gradients(module, other):
    __tracebackhide__ = True
    assert gradients(other)
    assert_identical(gradients(module), gradients(other))


def assert_near(actual, exact, dtype, plain=None):
    """Holds each tensor to a relative error in the 2-norm.

    `plain` is what PyTorch's formula gives in `dtype`. In 16 bits its error then sets the limit, as sums
    whose terms nearly cancel need: a sink's gradient is a few of them.
    """
    __tracebackhide__ = True
    assert actual.keys() == exact.keys()

    def fault(name):
        assert actual[name].shape == exact[name].shape, name
        value = exact[name].double()
        error, size = (actual[name].double() - value).norm(), value.norm()
        if dtype == FP32:
            limit = 2e-5 * size
        elif name.startswith("indexer"):  # Rounding takes some of its products to the other side of the ReLU.
            limit = 0.12 * size
        else:
            limit = 0.03 * size if plain is None else 2 * (plain[name].double() - value).norm() + 0.01 * size
        return None if error <= limit else f"{name} is off by {error / size:.3g} > {limit / size:.3g}"

    report(map(fault, exact))


def rotate(x, positions, config, interleaved):
    """x [T, heads, R]"""
    half = x.shape[-1] // 2
    pairs = torch.arange(half, dtype=x.dtype, device=x.device)
    angles = positions[:, None, None] * config.rope_parameters["rope_theta"] ** (-pairs / half)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.split(half, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def sequence_formula(config, weights, x, visible, positions):
    """One sequence, unabsorbed: its output, its probabilities [H,T,T] and the indexer's scores [T,T]."""
    plain, rotated, heads = config.qk_nope_head_dim, config.qk_rope_head_dim, config.num_attention_heads

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T

    def norm(name, x):
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], config.rms_norm_eps)

    def by_head(x):
        return x.unflatten(1, (heads, -1))

    u = norm("q_layernorm", linear("linear_q_down_proj", x)) if config.q_lora_rank else x
    q = by_head(linear("linear_q_up_proj" if config.q_lora_rank else "linear_q_proj", u))
    latent, k_rotated = linear("linear_kv_down_proj", x).split([config.kv_lora_rank, rotated], 1)
    latent = norm("kv_layernorm", latent)
    if config.split_kv_up_proj:
        k, v = by_head(linear("linear_k_up_proj", latent)), by_head(linear("linear_v_up_proj", latent))
    else:
        k, v = by_head(linear("linear_kv_up_proj", latent)).split([plain, config.v_head_dim], 2)
    q = torch.cat([q[..., :plain], rotate(q[..., plain:], positions, config, config.rope_interleave)], 2)
    k = torch.cat(
        [k, rotate(k_rotated[:, None], positions, config, config.rope_interleave).expand(-1, heads, -1)], 2
    )
    scores = torch.einsum("thd,shd->hts", q, k) / math.sqrt(plain + rotated)
    probabilities = scores.masked_fill(~visible, -math.inf).softmax(2)
    out = linear("linear_proj", torch.einsum("hts,shv->thv", probabilities, v).flatten(1))
    if not config.has_indexer:
        return out, probabilities, None

    def rotate_front(x):
        front = rotate(x[..., :rotated], positions, config, config.indexer_rope_interleave)
        return torch.cat([front, x[..., rotated:]], 2)

    shape = config.index_n_heads, config.index_head_dim
    index_q = rotate_front(linear("indexer.linear_wq_b", u.detach()).unflatten(1, shape))
    affine = weights["indexer.k_norm.weight"], weights["indexer.k_norm.bias"]
    index_k = functional.layer_norm(
        linear("indexer.linear_wk", x.detach()), shape[1:], *affine, config.index_norm_eps
    )
    factors = linear("indexer.linear_weights_proj", x.detach()) / math.sqrt(math.prod(shape))
    operands = (
        formulas.served(x, config.index_quantize) for x in (index_q, rotate_front(index_k[:, None])[:, 0])
    )
    return out, probabilities, formulas.index_scores(*operands, factors, config.indexer_relu)


def exact_step(layer, hidden, dout, cu_seqlens, seqused=None, indices=None, position_ids=None):
    """What `full_step` should give for packed input, attending to `indices` or else to all keys."""
    config = layer.config
    weights = {name: weight.detach().double().requires_grad_() for name, weight in layer.named_parameters()}
    hidden = hidden.detach().double().requires_grad_()
    out, losses = torch.zeros_like(hidden), []
    for span in formulas.sequences(cu_seqlens, len(hidden), seqused):
        keys = torch.arange(span.start, span.stop, device=hidden.device)
        visible = keys <= keys[:, None] if indices is None else (indices[span, :, None] == keys).any(1)
        positions = keys - span.start if position_ids is None else position_ids[span]
        out[span], probabilities, scores = sequence_formula(config, weights, hidden[span], visible, positions)
        if scores is not None and layer.indexer_mode != "frozen":
            target = probabilities.detach().mean(0)
            logarithms = scores.masked_fill(~visible, -math.inf).log_softmax(1).where(visible, 0)
            losses.append((torch.xlogy(target, target) - target * logarithms).sum(1))
    loss = out.new_zeros(())
    if losses:
        loss = config.indexer_loss_coeff * getattr(torch, config.indexer_loss_reduction)(torch.cat(losses))
    ((out * dout.double().nan_to_num(0)).sum() + loss).backward()
    grads = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
    return {"out": out.detach(), "loss": loss.detach(), "dhidden": hidden.grad, **grads}
