"""The steps that both layers take: the indexer's projections, and its loss.

Wherever weights are passed to a step, a projection is anything that can be called on [T, in], so it may be
wrapped, as for LoRA. A norm is a module that is never called: the kernels read its weights and its epsilon.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from foveal.delay.handle import detach
from foveal.delay.linear import project
from foveal.layers.batch import Batch
from foveal.layers.checks import check_choice
from foveal.ops import core
from foveal.ops._operator import autocast
from foveal.ops.rounding import quantize_index
from foveal.parallel.ranks import ALONE, Ranks
from foveal.torch_internals import constant_under_compile, has_output_hooks

INDEXER_MODES = ("sparse", "warmup", "frozen")

IndexerCall = Callable[[Batch, Tensor], core.Indexer]
"""`indexer_steps` with its weights. It can be a module, so that FSDP can wrap the indexer on its own."""


class IndexerWeights(NamedTuple):
    """An indexer of `heads` heads of `width` channels.

    In latent attention, `wk` and the LayerNorm `k_norm` make a key of each token, and the leading channels
    rotate. In DeepSeek-V4 a `compressor` makes a key of each block, and the trailing channels rotate.

    Attributes:
        heads: The number of heads, J.
        width: The channels of each, E.
        wq_b: The projection of the query latent to [T, J·E].
        weights_proj: That of the hidden states to [T, J], the heads' weights.
        wk: That of the hidden states to [T, E]. With a `compressor` it is None, as is `k_norm`.
        k_norm: A LayerNorm of E channels.
        compressor: `compressor_steps` with its weights, for entries of E channels.
        interleaved: RoPE turns pairs of neighbouring channels, rather than the two halves.
        relu: False leaves the ReLU out of the score.
    """

    heads: int
    width: int
    wq_b: Any
    weights_proj: Any
    wk: Any = None
    k_norm: Any = None
    compressor: Callable[[Batch, Tensor], Tensor] | None = None
    interleaved: bool = True
    relu: bool = True


def norm_eps(norm: Any, default: float) -> float:
    """The epsilon of an RMSNorm module, or `default` if it has none. It refuses other kinds of norm."""
    if type(norm) is not nn.RMSNorm and (
        isinstance(norm, nn.LayerNorm)
        or isinstance(getattr(norm, "bias", None), Tensor)
        or getattr(norm, "zero_centered_gamma", False)
    ):
        _refuse_norm(norm, "an RMSNorm without a bias or a zero-centered weight")
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", default))
    return torch.finfo(torch.float32).eps if eps is None else eps  # as `nn.RMSNorm` reads None


def uncalled_weight(module: Any, batch: Batch) -> Tensor:
    """The weight of a module that the kernels stand in for."""
    if isinstance(module, nn.Module) and has_output_hooks(module):
        _warn_of_skipped_hooks(type(module).__name__)
    return batch.layout.weight(module.weight)


@constant_under_compile
def _warn_of_skipped_hooks(kind: str) -> None:
    warnings.warn(
        f"the forward hooks of a {kind} in the layer do not run, because the kernels read the weights of the "
        "norms and of the K/V up-projection and never call them; hook the layer or another projection",
        stacklevel=1,
    )


def rms_norm(x: Tensor, norm: Any, batch: Batch, default_eps: float, **options: Any) -> Tensor:
    """`core.norm` with the weight and the epsilon of a module, and zeros for the batch's padding."""
    weight, eps = uncalled_weight(norm, batch), norm_eps(norm, default_eps)
    return core.norm(x, weight, eps=eps, mask=batch.ends, **options)


def _refuse_norm(norm: Any, expected: str) -> NoReturn:
    raise TypeError(
        f"a norm of the layer was replaced with a {type(norm).__name__}; expected {expected}, because the "
        "kernels read its weights and never call it"
    )


def indexer_steps(
    weights: IndexerWeights, batch: Batch, query_latent: Tensor, tp: Ranks = ALONE
) -> core.Indexer:
    """Projects the indexer's queries, keys and head weights. The steps of a layer call it.

    The inputs are detached: the indexer learns from its own loss alone, and that loss trains nothing else.

    Args:
        weights: The indexer's weights. Bind them with `functools.partial`.
        batch: The layer's input.
        query_latent: [T, q_lora_rank], what the layer projects its own queries from.
        tp: Ranks that each have this indexer, and the same tokens.

    Returns:
        The operands of `indexer_topk`: `index_q` [T,J,E], `index_k` [S,E], `weights` [T,J] and `relu`.
    """
    heads, width, handle, rotation = weights.heads, weights.width, batch.handle, batch.rotation
    hidden = detach(batch.hidden, handle)
    if weights.compressor is None:
        norm, rope_start = weights.k_norm, 0
        if isinstance(norm, nn.RMSNorm) or not hasattr(norm, "bias"):
            _refuse_norm(norm, "a LayerNorm as the indexer's k_norm")
        keys = core.norm(
            batch.project_hidden(weights.wk, hidden),
            uncalled_weight(norm, batch),
            batch.layout.weight(norm.bias),
            eps=norm.eps,
            centered=True,
            rotation=rotation,
            interleaved=weights.interleaved,
            mask=batch.ends,
        )
    else:
        keys, rope_start = weights.compressor(batch, hidden), width - rotation.shape[1]
    all_keys = batch.send_index_keys(tp.keep_equal(keys))  # A GPU sums their gradient in no fixed order.
    queries = torch.unflatten(project(weights.wq_b, detach(query_latent, handle), handle), 1, (heads, width))
    head_weights = batch.project_hidden(weights.weights_proj, hidden).float() * (heads * width) ** -0.5
    queries = core.rope(queries, rotation, start=rope_start, interleaved=weights.interleaved)
    return core.Indexer(queries, all_keys(), head_weights, weights.relu)


def quantized(operands: core.Indexer, recipe: str | None) -> core.Indexer:
    """The operands as a served model rounds them: once, for both the selection and the loss."""
    if recipe is None:
        return operands
    index_q, index_k = (quantize_index(x, recipe) for x in autocast(operands.index_q, operands.index_k))
    return core.Indexer(index_q, index_k, operands.weights, operands.relu)


def run_indexer(
    indexer: IndexerCall | None, batch: Batch, query_latent: Tensor, config: Any, mode: str, selects: bool
) -> core.Indexer | None:
    """The indexer's operands, or None if neither a loss nor a selection needs them."""
    if mode not in INDEXER_MODES:
        check_choice("indexer_mode", mode, INDEXER_MODES)
    if indexer is None or (mode == "frozen" and not selects):
        return None
    if mode != "frozen":
        return quantized(indexer(batch, query_latent), config.index_quantize)
    with torch.no_grad():
        return quantized(indexer(batch, query_latent), config.index_quantize)


def has_losses(operands: core.Indexer | None, config: Any, mode: str, weights: Tensor | None) -> bool:
    """Whether the tokens' losses count."""
    return (
        operands is not None and mode != "frozen" and (weights is not None or config.indexer_loss_coeff != 0)
    )


def reduced_loss(
    token_losses: Callable[[core.Indexer], Tensor],
    operands: core.Indexer | None,
    batch: Batch,
    config: Any,
    mode: str,
    weights: Tensor | None,
) -> Tensor:
    """The layer's loss, a float32 scalar. `token_losses` is called only if the losses count."""
    if operands is None or mode == "frozen":
        return batch.hidden.new_zeros((), dtype=torch.float32)
    if not has_losses(operands, config, mode, weights):  # Empty sums give the indexer zero gradients.
        return torch.cat([operand[:0].flatten().float() for operand in operands[:3]]).sum()
    losses = token_losses(operands)
    if weights is None:
        mean = config.indexer_loss_reduction == "mean"
        weights = batch.loss_weights(config.indexer_loss_coeff, mean)
    return (losses * weights).sum()
