"""Makes foveal the kernel back end of Megatron's `DSAttention`."""

import functools
import gc
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from foveal.integrations.megatron.indexer import BACKENDS, IndexerCall, loses_channel_order
from foveal.layers import check_choice, check_recipe


def enable(target: Any, *, index_quantize: str | None = None) -> None:
    """Runs Megatron's DeepSeek Sparse Attention on foveal's kernels.

    With `delay_wgrad_compute`, it also makes the layers' `backward_dw()` flush just what they deferred.

    Args:
        target: A `TransformerConfig`, before or after a model is built from it, or a module, for all its
            `DSAttention` layers. Its `dsa_kernel_backend` becomes "foveal". A refusal changes nothing.
        index_quantize: "fp8" or "mxfp4" rounds the indexers' queries and keys as a served model does (see
            `quantize` of `indexer_topk`). The back end is then named "foveal_fp8" or "foveal_mxfp4".

    Example:
        `foveal.megatron.enable(transformer_config)`
    """
    try:
        from foveal.integrations.megatron import delay, internals
    except ImportError as error:
        raise ImportError(
            "foveal.megatron needs megatron-core 0.19 or later, and that needs Python 3.12: "
            "pip install 'foveal[megatron]'"
        ) from error

    check_choice("index_quantize", index_quantize, BACKENDS.values())
    if isinstance(target, nn.Module):
        configs = [module.config for module in target.modules() if isinstance(module, internals.DSAttention)]
        if not configs:
            raise ValueError(f"target is a {type(target).__name__} without a DSAttention layer")
    elif isinstance(target, internals.TransformerConfig):
        configs = [target]
    else:
        raise TypeError(f"target must be a TransformerConfig or a module, got {type(target).__name__}")

    layers = _built_from(configs, (internals.Attention, internals.DSAttention))
    has_dsa = any(isinstance(layer, internals.DSAttention) for layer in layers)
    for config in configs:
        _check(config, has_dsa, index_quantize)
    if layers and not has_dsa:
        raise ValueError(
            f"foveal would never run: the attention built from this configuration is "
            f"{type(layers[0]).__name__}, without a DSAttention; build the model from a DSA layer spec"
        )
    submodules = [(layer, name, child) for layer in layers for name, child in layer.named_children()]
    for submodule in submodules:
        delay.check(*submodule)

    for name, recipe in BACKENDS.items():
        internals.register_backend(name, f"{__package__}.hooks")
        for config in configs if recipe == index_quantize else ():
            config.dsa_kernel_backend = name
    for submodule in submodules:
        _adapt(*submodule)
    _adapt_future_layers()


def _adapt(parent: nn.Module, name: str, child: nn.Module) -> None:
    from foveal.integrations.megatron import delay, internals

    delay.adapt(parent, name, child)
    if isinstance(parent, internals.DSAttention) and name == "indexer":
        IndexerCall.install(parent, child)
    if isinstance(child, internals.DSAttention) and getattr(parent, "is_mtp_layer", False):
        internals.keep_selections_apart(child)


def _built_from(configs: list[Any], kinds: tuple[type, ...]) -> list[Any]:
    """The existing modules of these kinds that read one of the configurations.

    They all change their back end with it, and a configuration has no reference to them.
    """
    wanted = set(map(id, configs))
    return [
        candidate
        for candidate in gc.get_objects()
        if issubclass(type(candidate), kinds) and id(vars(candidate).get("config")) in wanted
    ]


@functools.cache
def _adapt_future_layers() -> None:
    from foveal.integrations.megatron import internals

    def adapt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if (
            child is not None
            and isinstance(parent, (internals.Attention, internals.DSAttention))
            and getattr(vars(parent).get("config"), "dsa_kernel_backend", None) in BACKENDS
        ):
            _adapt(parent, name, child)

    register_module_module_registration_hook(adapt)


def _check(config: Any, has_dsa: bool, index_quantize: str | None) -> None:
    """With any of these, Megatron would do some of the work itself without asking a hook."""
    shares = (config.dsa_indexer_topk_freq or 1) > 1
    variant = config.experimental_attention_variant
    # A hybrid model takes its kinds of layer from a pattern, and may leave the variant unset.
    hybrid_dsa = config.is_hybrid_model and config.dsa_indexer_topk is not None
    for refused, reason in (
        (
            variant not in ("dsa", None) or not config.multi_latent_attention,
            "only experimental_attention_variant='dsa' with multi_latent_attention calls the kernel hooks",
        ),
        (
            variant is None and not (has_dsa or hybrid_dsa),
            "dense MLA calls no kernel hook, so foveal would never run. Use convert_spec for it; for "
            "DSA, set experimental_attention_variant='dsa' or pass the built model",
        ),
        (
            getattr(config.attention_backend, "name", config.attention_backend) == "unfused",
            "attention_backend=unfused turns the kernel hooks off",
        ),
        (
            getattr(config, "dsa_indexer_kpool", 1) > 1,
            "dsa_indexer_kpool > 1 selects pools of keys without a hook; use convert_spec",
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
        (
            index_quantize is not None and loses_channel_order(config),
            "with dsa_indexer_rope_interleaved, Megatron's Hadamard rotation mixes the channels in another "
            "order than a served model's; for index_quantize, set dsa_indexer_rotate_activation=False",
        ),
    ):
        if refused:
            raise ValueError(f"foveal cannot be the back end of this configuration: {reason}")
    if config.dsa_indexer_head_dim is not None:
        check_recipe("index_quantize", index_quantize, "dsa_indexer_head_dim", config.dsa_indexer_head_dim)
