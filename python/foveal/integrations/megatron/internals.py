"""The names of Megatron-Core that the back end relies on, most of which are not a public interface.

Importing this module checks that the installed release still has them. What they must do is tested in
tests/python/megatron_delay_cases.py and megatron_cases.py.
"""

from functools import partial, reduce
from typing import Any

from megatron.core import __version__, utils
from megatron.core.transformer import TransformerConfig, attention
from megatron.core.transformer.experimental_attention_variant import absorbed_mla, dsa, dsa_kernels

from foveal.integrations.megatron.sharing import store_of_mtp

__all__ = ["AbsorbedMLASelfAttention", "Attention", "DSAttention", "TransformerConfig", "register_backend"]

_REQUIRED = (
    (attention, "Attention"),
    (absorbed_mla, "AbsorbedMLASelfAttention.backward_dw"),
    (absorbed_mla, "AbsorbedMLASelfAttention._get_v_up_weight"),  # It reads the weight, and calls no module.
    (dsa, "DSAttention"),
    (dsa, "DSAIndexer.forward_before_topk"),
    (dsa_kernels, "_BACKEND_MODULE_NAME_BY_BACKEND"),
    # Megatron runs its own code if a back end lacks a hook, so a renamed hook would go unnoticed.
    (dsa_kernels, "run_fused_dsa_attention"),
    (dsa_kernels, "run_fused_qk_topk"),
    (dsa_kernels, "run_fused_qk_topk_with_loss"),
    (dsa_kernels, "run_fused_absorbed_sparse_attention"),
    (utils, "_VALID_DSA_KERNEL_BACKENDS"),
)


def check_release() -> None:
    for module, name in _REQUIRED:
        try:
            reduce(getattr, name.split("."), module)
        except AttributeError:
            raise RuntimeError(
                f"foveal.megatron needs {module.__name__}.{name}, which megatron-core {__version__} does not "
                "have; install a release from 0.19 to 0.21"
            ) from None


check_release()
Attention = attention.Attention
AbsorbedMLASelfAttention = absorbed_mla.AbsorbedMLASelfAttention
DSAttention = dsa.DSAttention


def private_names_of_the_specs() -> tuple[Any, str, Any]:
    """They came with megatron-core 0.21. `model_internals` reports a missing one."""
    from megatron.core.transformer.experimental_attention_variant import dsa_gqa

    return DSAttention._get_index_share_carrier, DSAttention._HOLDER_ATTR, dsa_gqa._normalized_indexer_input


def keep_selections_apart(layer: Any) -> None:
    """A `DSAttention` of MTP then gets its stores of selections and lengths from `store_of_mtp`."""
    for attribute, getter in (
        ("_HOLDER_ATTR", "_get_index_share_topk_holder"),
        ("_LENGTH_HOLDER_ATTR", "_get_index_share_topk_length_holder"),
    ):
        if hasattr(DSAttention, attribute) and hasattr(DSAttention, "_get_index_share_carrier"):
            setattr(layer, getter, partial(_store, layer, getattr(DSAttention, attribute)))


def _store(layer: Any, name: str, packing: Any, mask: Any = None) -> Any:
    carrier = layer._get_index_share_carrier(packing, mask)
    own = getattr(carrier, f"{name}_apart", {})
    setattr(carrier, f"{name}_apart", own)
    return store_of_mtp(layer, name, own, getattr(carrier, name, {}), packing)


def register_backend(name: str, module: str) -> None:
    """Megatron has no registry of back ends, only these two lists."""
    dsa_kernels._BACKEND_MODULE_NAME_BY_BACKEND[name] = module
    if name not in utils._VALID_DSA_KERNEL_BACKENDS:
        utils._VALID_DSA_KERNEL_BACKENDS += (name,)
