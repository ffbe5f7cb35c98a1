"""Makes foveal the kernel back end of Megatron's `DSAttention`."""

from typing import Any

import torch
from torch import nn

NAME = "foveal"


def enable(target: Any) -> None:
    """Runs Megatron's DeepSeek Sparse Attention on foveal's kernels.

    Args:
        target: A `TransformerConfig`, before or after a model is built from it, or a module, for all its
            `DSAttention` layers. Its `dsa_kernel_backend` becomes "foveal". A refusal changes nothing.
    """
    try:
        from megatron.core import utils
        from megatron.core.transformer import TransformerConfig
        from megatron.core.transformer.experimental_attention_variant import dsa, dsa_kernels
    except ImportError as error:
        raise ImportError(
            "foveal.megatron needs megatron-core 0.19 or later, and that needs Python 3.12: "
            "pip install 'foveal[megatron]'"
        ) from error

    if isinstance(target, nn.Module):
        configs = [module.config for module in target.modules() if isinstance(module, dsa.DSAttention)]
        if not configs:
            raise ValueError(f"target is a {type(target).__name__} without a DSAttention layer")
    elif isinstance(target, TransformerConfig):
        configs = [target]
    else:
        raise TypeError(f"target must be a TransformerConfig or a module, got {type(target).__name__}")
    for config in configs:
        _check(config)

    # Megatron has no registry of back ends, only these two lists.
    dsa_kernels._BACKEND_MODULE_NAME_BY_BACKEND[NAME] = f"{__package__}.hooks"
    if NAME not in utils._VALID_DSA_KERNEL_BACKENDS:
        utils._VALID_DSA_KERNEL_BACKENDS += (NAME,)
    for config in configs:
        config.dsa_kernel_backend = NAME


def _check(config: Any) -> None:
    """With any of these, Megatron would do some of the work itself without asking a hook."""
    shares = (config.dsa_indexer_topk_freq or 1) > 1
    for refused, reason in (
        (
            config.experimental_attention_variant not in ("dsa", None) or not config.multi_latent_attention,
            "only experimental_attention_variant='dsa' with multi_latent_attention calls the kernel hooks",
        ),
        (
            getattr(config.attention_backend, "name", config.attention_backend) == "unfused",
            "attention_backend=unfused turns the kernel hooks off",
        ),
        (
            getattr(config, "dsa_indexer_kpool", 1) > 1,
            "dsa_indexer_kpool > 1 selects pools of keys without a hook",
        ),
        (
            shares and config.dsa_indexer_loss_coeff and not config.dsa_indexer_use_sparse_loss,
            "with dsa_indexer_topk_freq > 1 the dense loss has no hook; set dsa_indexer_use_sparse_loss",
        ),
        (
            shares and config.deterministic_mode and not torch.are_deterministic_algorithms_enabled(),
            "with dsa_indexer_topk_freq > 1 the attention's hook is not told of deterministic_mode; call "
            "torch.use_deterministic_algorithms(True) first",
        ),
    ):
        if refused:
            raise ValueError(f"foveal cannot be the back end of this configuration: {reason}")
