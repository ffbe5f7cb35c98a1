"""Module specs that put foveal's attention into a Megatron model. Only a call imports Megatron."""

import dataclasses
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from foveal.integrations.megatron.indexer import BACKENDS
from foveal.layers import check_amount, check_choice

if TYPE_CHECKING:
    from megatron.core.transformer import MLATransformerConfig, ModuleSpec

_Spec = TypeVar("_Spec")


def convert_spec(
    spec: _Spec,
    *,
    keep_projections: bool = False,
    split_kv_up_proj: bool = False,
    index_quantize: str | None = None,
    kpool_loss_coeff: float = 0.0,
) -> _Spec:
    """Returns a copy of a Megatron spec in which foveal computes the attention.

    MLA, DSA and DeepSeek-V4's attention become foveal's whole layers. Other softmax attention keeps its
    projections, and gets foveal's core attention. Checkpoints move freely between the two models.

    Args:
        spec: The spec of a layer, a block, an MTP block or a hybrid stack, or a list of those.
        keep_projections: Dense MLA too gets only the core attention, so that it can use FP8 or QK-clip. DSA
            over MLA and DeepSeek-V4 are then refused.
        split_kv_up_proj: As in `MLAConfig`. A distributed checkpoint still has Megatron's one weight.
        index_quantize: As in `MLAConfig` and `CSAConfig`.
        kpool_loss_coeff: Trains the indexers of `dsa_indexer_kpool > 1`, as `dsa_indexer_loss_coeff` trains
            others. Megatron has no loss for them, and refuses its own option there.

    Example:
        `GPTModel(config, foveal.megatron.convert_spec(get_gpt_decoder_block_spec(config, True)), ...)`
    """
    converter = _Converter(keep_projections, split_kv_up_proj, index_quantize, kpool_loss_coeff)
    converted = converter.convert(spec)
    if converted is spec:
        raise ValueError(f"spec is a {type(spec).__name__} with none of Megatron's attention modules in it")
    converter.check_use()
    return converted


def attention_spec(
    config: "MLATransformerConfig",
    *,
    split_kv_up_proj: bool = False,
    index_quantize: str | None = None,
    kpool_loss_coeff: float = 0.0,
) -> "ModuleSpec":
    """Returns the `ModuleSpec` of foveal's layer, for the `self_attention` of a layer that you put together.

    Unlike Megatron's own specs of DSA and DeepSeek-V4, it needs no Transformer Engine.

    Args:
        config: An `MLATransformerConfig`, whose `experimental_attention_variant` is None, "dsa" or
            "dsv4_hybrid".
        split_kv_up_proj, index_quantize, kpool_loss_coeff: As in `convert_spec`.

    Example:
        `layer_spec.submodules.self_attention = foveal.megatron.attention_spec(config)`
    """
    converter = _Converter(False, split_kv_up_proj, index_quantize, kpool_loss_coeff)
    if not config.multi_latent_attention:
        raise ValueError(
            f"config is a {type(config).__name__} without multi_latent_attention; expected an "
            "MLATransformerConfig. For other attention, pass the layer's spec to convert_spec"
        )
    variant = config.experimental_attention_variant
    check_choice("experimental_attention_variant", variant, (None, "dsa", "dsv4_hybrid"))
    megatron, norms = converter.megatron, "plain"
    if megatron.HAVE_TE and config.transformer_impl != "local":  # as in Megatron's own specs
        norms = "fused" if variant is None else "separate"
    is_batched = variant == "dsv4_hybrid" and megatron.get_dsv4_o_group_proj_spec() is not None
    spec = converter.layer(variant, converter.original(norms, variant is None, is_batched), {})
    converter.check_use()
    return spec


class _Refused:
    """A hybrid stack has a spec for every kind of layer, so one is refused only when it is built."""

    def __new__(cls, *_: Any, reason: str, **__: Any) -> NoReturn:
        raise ValueError(reason)


class _Converter:
    def __init__(
        self,
        keep_projections: bool,
        split_kv_up_proj: bool,
        index_quantize: str | None,
        kpool_loss_coeff: float,
    ) -> None:
        check_choice("index_quantize", index_quantize, BACKENDS.values())
        check_amount("kpool_loss_coeff", kpool_loss_coeff)
        try:
            from foveal.integrations.megatron import (
                checkpoints,
                core_attention,
                layers,
                model_internals,
                sparse_core,
            )
        except ImportError as error:
            raise ImportError(
                "foveal's module specs need megatron-core 0.21: pip install 'foveal[megatron]'"
            ) from error
        self.megatron: Any = model_internals
        self.cores, self.layers, self.original = core_attention, layers, checkpoints.Original
        self.sparse_core = sparse_core.SparseCoreAttention
        self.keep_projections, self.split = keep_projections, split_kv_up_proj
        self.index_quantize, self.kpool_loss_coeff = index_quantize, kpool_loss_coeff
        self.has_dsa = False

    def check_use(self) -> None:
        if self.kpool_loss_coeff and not self.has_dsa:
            raise ValueError("kpool_loss_coeff is set, but the spec has no DSA over latent attention")

    def convert(self, spec: Any) -> Any:
        """What holds no attention is returned itself."""
        if isinstance(spec, (list, tuple)):
            items = [self.convert(each) for each in spec]
            return (
                spec if all(new is old for new, old in zip(items, spec, strict=True)) else type(spec)(items)
            )
        if not hasattr(type(spec), "__dataclass_fields__"):
            return spec
        if self._builds(spec, self.megatron.Attention):
            return self._attention(spec)
        fields = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
        changes = {name: new for name, old in fields.items() if (new := self.convert(old)) is not old}
        return dataclasses.replace(spec, **changes) if changes else spec

    def layer(self, variant: str | None, original: Any, params: dict[str, Any]) -> "ModuleSpec":
        module: Any = self.layers.CompressedSelfAttention
        params = params | {"original": original, "index_quantize": self.index_quantize}
        if variant != "dsv4_hybrid":
            module = self.layers.LatentSelfAttention
            params |= {"sparse": variant == "dsa", "split_kv_up_proj": self.split}
        if variant == "dsa":
            params, self.has_dsa = params | {"kpool_loss_coeff": self.kpool_loss_coeff}, True
        return self.megatron.ModuleSpec(module, params, metainfo={"fuse_input_layernorm": False})

    def _attention(self, spec: "ModuleSpec") -> "ModuleSpec":
        megatron, parts = self.megatron, spec.submodules
        core, name = parts.core_attention, spec.module.__name__
        if self._builds(core, megatron.DSGQACoreAttention):
            dense = self._dense_core(core.submodules.dense_core_attention)
            inner = dataclasses.replace(core.submodules, dense_core_attention=dense)
            return self._with_core(spec, dataclasses.replace(core, module=self.sparse_core, submodules=inner))

        variant = "dsa" if self._builds(core, megatron.DSAttention) else None
        variant = "dsv4_hybrid" if self._builds(spec, megatron.DSv4HybridSelfAttention) else variant
        is_absorbed = self._builds(spec, megatron.AbsorbedMLASelfAttention)
        is_latent = is_absorbed or variant is not None or self._builds(spec, megatron.MultiLatentAttention)
        if not is_latent or (self.keep_projections and variant is None and not is_absorbed):
            return self._with_core(spec, self._dense_core(core))
        known = megatron.MLASelfAttention, megatron.AbsorbedMLASelfAttention, megatron.DSv4HybridSelfAttention
        if self.keep_projections:
            reason = f"foveal cannot keep the projections of this {name}; for DSA, use foveal.megatron.enable"
        elif spec.module not in known:
            reason = f"foveal has no layer that stands for {name}; for dense MLA, pass keep_projections=True"
        else:
            return self.layer(variant, self._original(spec, variant), spec.params)
        return megatron.ModuleSpec(_Refused, {"reason": reason}, metainfo=spec.metainfo)

    def _original(self, spec: Any, variant: str | None) -> Any:
        megatron, parts = self.megatron, spec.submodules
        norms = "separate" if _name_of(parts.kv_layernorm) == "TENorm" else "plain"
        if parts.kv_layernorm in (None, megatron.IdentityOp):  # Megatron then chooses the norms itself.
            norms = "fused" if variant is None else "separate"
        is_batched = getattr(parts, "linear_o_group_proj", None) is not None
        return self.original(norms, spec.module is megatron.MLASelfAttention, is_batched)

    def _dense_core(self, core: Any) -> Any:
        if _name_of(core) != "TEDotProductAttention":
            return self.cores.CoreAttention
        return self.megatron.ModuleSpec(self.cores.CoreAttention, {"has_extra_state": True})

    def _builds(self, spec: Any, kind: type) -> bool:
        return (
            isinstance(spec, self.megatron.ModuleSpec)
            and isinstance(spec.module, type)
            and issubclass(spec.module, kind)
        )

    @staticmethod
    def _with_core(spec: Any, core: Any) -> Any:
        return dataclasses.replace(spec, submodules=dataclasses.replace(spec.submodules, core_attention=core))


def _name_of(builder: Any) -> str:
    """Of the class that a spec builds. Transformer Engine's are mocks where it is not installed."""
    return getattr(getattr(builder, "module", builder), "__name__", "")
