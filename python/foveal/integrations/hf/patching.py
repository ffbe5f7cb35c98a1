"""Finds the attention modules that foveal can run, and takes over their calls."""

import copy
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from foveal.integrations.hf.calls import watch
from foveal.integrations.hf.csa import PatchedCSA
from foveal.integrations.hf.describing import IS_PATCHED, describe_before_layers
from foveal.integrations.hf.indexer_loss import ForwardWithLoss
from foveal.integrations.hf.internals import attention_of, set_attention
from foveal.integrations.hf.models import MODELS, patch_for
from foveal.integrations.hf.patched import PatchedAttention
from foveal.integrations.hf.refusals import NAME
from foveal.integrations.hf.registering import register
from foveal.integrations.hf.wrapping import ForwardWithPositions
from foveal.layers import check_amount, check_choice, check_gpu_sizes
from foveal.torch_internals import forward_pre_hooks

_Model = TypeVar("_Model", bound=nn.Module)


def patch(
    model: _Model,
    indexer_loss_coeff: float = 0.0,
    *,
    indexer_mode: str = "sparse",
    index_quantize: str | None = None,
    kv_quantize: str | None = None,
) -> _Model:
    """Runs a model's sparse or latent attention on foveal, in place and with the model's own modules.

    Patching again only changes the options.

    Args:
        model: A model of `transformers`, or a module that holds some, as PEFT's do.
        indexer_loss_coeff: The factor with which each indexer's loss is added to `outputs.loss`.
        indexer_mode: "sparse", or "warmup" for attention and the indexer's loss on all keys.
        index_quantize: "fp8" or "mxfp4" rounds the indexers' queries and keys as a served model does. See
            `quantize` of `indexer_topk`.
        kv_quantize: "fp8" rounds DeepSeek-V4's keys as they are served. See `CSAConfig`.

    Returns:
        The model.

    Raises:
        ValueError: Part of the model cannot be run exactly. The message names it, and nothing is changed.

    Example:
        ```python
        import foveal
        from transformers import AutoModel, DeepseekV3Config

        sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 100, "q_lora_rank": 32}
        config = DeepseekV3Config(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, **sizes)
        model = foveal.hf.patch(AutoModel.from_config(config))
        ```
    """
    register()
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    check_amount("indexer_loss_coeff", indexer_loss_coeff)
    check_choice("indexer_mode", indexer_mode, ("sparse", "warmup"))
    found = {root: layers for root in _outermost_models(model) if (layers := list(_patches(root)))}
    if not found:
        known = ", ".join(folder for folder, _ in MODELS)
        raise ValueError(
            f"{type(model).__name__} has nothing to patch; expected sparse or latent attention from "
            f"transformers' own {known}. For other models there is foveal.hf.register()"
        )
    everywhere = [layer for layers in found.values() for layer in layers]
    for layer in everywhere:
        for device in {weight.device for weight in layer.module.parameters()}:
            check_gpu_sizes(layer.config, device)
    if (indexer_loss_coeff or indexer_mode != "sparse") and not any(each.has_indexer for each in everywhere):
        raise ValueError(
            f"indexer_loss_coeff is {indexer_loss_coeff} and indexer_mode {indexer_mode!r}, "
            f"but {type(model).__name__} has no indexer that can learn"
        )
    _set_precision(everywhere, index_quantize, kv_quantize)

    if any(attention_of(layer.module.config) != NAME for layer in everywhere):
        _separate_configurations(model)
    for root, layers in found.items():
        for layer in layers:
            layer.install(indexer_loss_coeff, indexer_mode)
            set_attention(layer.module.config, NAME)  # The model then describes its masks.
        watch(root)
        for decoder, own in _decoders(root, layers):
            setattr(decoder, IS_PATCHED, True)
            if any(layer.selects and not isinstance(layer, PatchedCSA) for layer in own):
                _describe_counts(decoder)
            if any(layer.hides_positions for layer in own):
                ForwardWithPositions.install(decoder)
        ForwardWithLoss.install(root, bool(indexer_loss_coeff) and any(each.has_indexer for each in layers))
    return model


def _decoders(
    root: nn.Module, layers: list[PatchedAttention]
) -> Iterator[tuple[Any, list[PatchedAttention]]]:
    """The innermost models around the layers, which make their masks, each with its own layers."""
    from transformers import PreTrainedModel

    parts = [part for part in root.modules() if isinstance(part, PreTrainedModel)]
    for part in reversed(parts):
        inside = set(part.modules())
        if own := [layer for layer in layers if layer.module in inside]:
            yield part, own
            layers = [layer for layer in layers if layer not in own]


def _describe_counts(model: Any) -> None:
    from transformers import masking_utils

    takes_counts = hasattr(masking_utils, "create_compression_mask")  # since 5.26
    if takes_counts and describe_before_layers not in forward_pre_hooks(model).values():
        model.register_forward_pre_hook(describe_before_layers)


def _set_precision(layers: list[PatchedAttention], index_quantize: Any, kv_quantize: Any) -> None:
    """The layers are not installed yet, and their configurations check the values."""
    if index_quantize is not None and not any(each.has_indexer for each in layers):
        raise ValueError(
            f"index_quantize is {index_quantize!r}, but the model has no indexer that it applies to"
        )
    if kv_quantize is not None and not all(isinstance(each, PatchedCSA) for each in layers):
        raise ValueError(f"kv_quantize is {kv_quantize!r}, but only DeepSeek-V4 has a recipe for its keys")
    for layer in layers:
        layer.set_index_precision(index_quantize)
        if kv_quantize is not None:
            layer.config.kv_quantize = kv_quantize


def _outermost_models(module: nn.Module) -> Iterator[nn.Module]:
    from transformers import PreTrainedModel

    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


def _patches(model: nn.Module) -> Iterator[PatchedAttention]:
    """A subclass counts if it leaves `forward` alone, as FSDP's do."""
    for path, module in model.named_modules():
        for kind in type(module).__mro__:
            if (make := patch_for(kind)) is not None:
                if type(module).forward is not vars(kind)["forward"]:
                    raise ValueError(f"{path} is a {type(module).__name__}, whose own forward would be lost")
                if (layer := make(module, path)) is not None:
                    yield layer


def _separate_configurations(model: nn.Module) -> None:
    """Other models may have been built from the same objects, and must keep their attention."""
    from transformers import PreTrainedConfig

    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(module.config, copies)
