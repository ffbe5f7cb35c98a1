"""The attention functions behind `attn_implementation="foveal"`."""

from typing import Any

import torch
from torch import Tensor

from foveal.flash_attention import flash_attn_func, flash_attn_varlen_func
from foveal.integrations.hf.describing import MaskAsTensor, of_tensor
from foveal.integrations.hf.documents import check_own_mask
from foveal.integrations.hf.fallback import by_pytorch, is_for_pytorch
from foveal.integrations.hf.internals import is_quantized, paged_window
from foveal.integrations.hf.layout import Layout, in_rows, layout_of
from foveal.integrations.hf.mask import ALL, ModelMask
from foveal.integrations.hf.offsets import is_of_transformers, offsets_apply
from foveal.integrations.hf.refusals import refuse

_HALF_DTYPES = (torch.bfloat16, torch.float16)

# Models pass their keywords down to every layer. These have no bearing on attention; others are refused.
_UNRELATED = frozenset(
    {
        "audio_feature_lengths",
        "cache_position",
        "decoder_input_ids",
        "encoder_hidden_states",
        "encoder_outputs",
        "foveal_choosers",
        "foveal_losses",
        "generation_step",
        "generation_steps",
        "grid_thw",
        "image_grid_thw",
        "image_sizes",
        "input_features",
        "input_ids",
        "inputs_embeds",
        "interpolate_pos_encoding",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "max_seqlen_k",
        "max_seqlen_q",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "pixel_values",
        "return_dict",
        "return_loss",
        "rope_deltas",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
        "use_cache",
        "video_grid_thw",
    }
)
_UNSUPPORTED = {
    "cache": "a paged cache outside continuous batching",
    "head_mask": "head masks",
    "output_attentions": "returning the probabilities, which are never stored",
}
_OF_PAGES = ("logits_indices", "logits_processor_args")


def check_options(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    """Refuses whichever of the remaining `keywords` might bear on attention."""
    configured = {"output_attentions": getattr(getattr(module, "config", None), "output_attentions", None)}
    for name, given in {**configured, **keywords}.items():
        if name not in _UNRELATED and given is not None and given is not False:
            what = _UNSUPPORTED.get(name, "options that it does not know")
            refuse(f"{what} (got `{name}` in {type(module).__name__})")


def _is_cross_attention(module: torch.nn.Module, queries: int, keys: int) -> bool:
    """Some such modules say that they are causal, as does the one with which Kosmos-2 pools its image.

    A decoder's self-attention may have more keys than queries too. It finds their cache by its `layer_idx`.
    """
    if getattr(module, "is_cross_attention", False):
        return True
    has_encoder = getattr(getattr(module, "config", None), "add_cross_attention", False)
    follows_cache = queries < keys and getattr(module, "layer_idx", None) is not None and not has_encoder
    return queries not in (1, keys) and not follows_cache


def checked_mask(
    mask: object,
    module: torch.nn.Module,
    sizes: tuple[int, int, int],
    causal: bool | None,
    window: int | None,
) -> ModelMask:
    """The model's mask, if the layer's options agree with it; without one, the mask that they describe.

    `sizes` are the numbers of rows, queries and keys.
    """
    name, reach = type(module).__name__, None if window is None else window - 1
    if reach is not None and reach < 0:
        refuse("a sliding window without keys")
    if mask is None:
        # In the models of transformers, eager attention hides nothing then. Only a decoder's may differ.
        is_theirs = is_of_transformers(module)
        if causal is None:
            is_cross = is_theirs and _is_cross_attention(module, *sizes[1:])
            causal = not is_cross and getattr(module, "is_causal", not is_theirs)
        reach = None if is_theirs and not causal else reach
        return ModelMask(*sizes, (reach, 0 if causal else reach))
    if not isinstance(mask, ModelMask):
        refuse(f"a {type(mask).__name__} as the mask of {name}")
    if (mask.batch, mask.queries, mask.keys) != sizes and mask.hides_nothing:  # Eager attention gets None.
        return ModelMask(*sizes, ALL)
    if (mask.queries, mask.keys) != sizes[1:]:
        refuse(
            f"a mask for {mask.queries} queries and {mask.keys} keys in {name}, which has {sizes[1]} and "
            f"{sizes[2]}; for DeepSeek-V4's compressed keys there is foveal.hf.patch"
        )
    if mask.batch != sizes[0]:
        refuse(f"a mask for {mask.batch} rows in {name}, which has {sizes[0]}")
    # Eager attention follows the mask alone. Some layers say is_causal=False whenever there is one, and the
    # bidirectional ones each have their own way to count a window.
    counts_window = reach is not None and getattr(module, "is_causal", True)
    if mask.window is not None and (
        (causal and not mask.causal) or (counts_window and reach != mask.window[0])
    ):
        refuse(f"is_causal={causal} and sliding_window={window} in {name}, whose mask says otherwise")
    return mask


def _in_one_dtype(module: torch.nn.Module, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Norms that are kept in float32 leave q, k or v in float32 in a 16-bit model. This casts them back."""
    if all(x.dtype != torch.float32 for x in tensors) or torch.is_autocast_enabled(tensors[0].device.type):
        return tensors
    dtype = next((x.dtype for x in tensors if x.dtype in _HALF_DTYPES), None)
    config: Any = getattr(module, "config", None)
    if dtype is None and is_quantized(config):
        dtype = config.dtype
    elif dtype is None:
        dtype = next((weight.dtype for weight in module.parameters() if weight.dim() == 2), None)
    return tuple(x.to(dtype) if x.dtype == torch.float32 and dtype in _HALF_DTYPES else x for x in tensors)


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    deterministic: bool | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    foveal_tower_offsets: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The entry for `AttentionInterface`: takes [B, H, S, D] and returns [B, Sq, H, Dv]."""
    check_options(module, others)
    q, k, v = (tensor.transpose(1, 2) for tensor in _in_one_dtype(module, query, key, value))
    sizes = q.shape[0], q.shape[1], k.shape[1]
    options = _options(scaling, softcap, s_aux, deterministic, dropout)
    if foveal_tower_offsets is not None:
        offsets = foveal_tower_offsets.to(q.device, torch.int32)
        rows = [_packed(q[row], k[row], v[row], offsets, offsets, ALL, options) for row in range(len(q))]
        return rows[0][None] if len(rows) == 1 else torch.stack(rows), None

    if indices is not None:
        attention_mask = _selected(attention_mask, indices, sizes)
    if block_indices is not None:
        attention_mask = _selected_blocks(module, attention_mask, block_indices, q.dtype, sizes[2])
    if isinstance(attention_mask, MaskAsTensor) and attention_mask.is_broadcast_to(*sizes[:2]):
        attention_mask = attention_mask.tensor()
    if isinstance(attention_mask, Tensor):  # As in eager attention, it is all that counts.
        mask, bias = of_tensor(attention_mask, *sizes)
        if getattr(module, "is_causal", False):
            check_own_mask(mask, bias)
    else:
        mask, bias = checked_mask(attention_mask, module, sizes, is_causal, sliding_window), None
    if position_bias is not None:
        bias = position_bias if bias is None else bias + position_bias
    if not offsets_apply(module, mask, cu_seq_lens_q):
        cu_seq_lens_q = cu_seq_lens_k = None
    layout = layout_of(mask, q.device, position_ids, cu_seq_lens_q, cu_seq_lens_k)
    return _attend(q, k, v, mask, layout, bias, options), None


def _options(
    scaling: float | None,
    softcap: float | None,
    sink: Tensor | None,
    deterministic: bool | None,
    dropout: float,
) -> dict[str, Any]:
    return {
        "softmax_scale": scaling,
        "softcap": softcap or 0.0,
        "learnable_sink": sink,
        "deterministic": bool(deterministic),
        "dropout_p": dropout or 0.0,
    }


def _selected(mask: Any, indices: Tensor, sizes: tuple[int, int, int]) -> Tensor:
    """The mask of DeepSeek's sparse attention, as a tensor. `foveal.hf.patch` is the fast way to run that."""
    if indices.dim() != 3 or indices.shape[:2] != sizes[:2] or not isinstance(mask, (Tensor, MaskAsTensor)):
        refuse(
            "sparse attention whose `indices` are not [batch, queries, selected keys], or that has no mask"
        )
    unused = torch.ones(*sizes[:2], sizes[2] + 1, dtype=torch.bool, device=indices.device)
    unused = unused.scatter(2, indices.long().where(indices >= 0, sizes[2]), False)[:, None, :, :-1]
    return mask.masked_fill(unused, False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min)


def _selected_blocks(module: Any, mask: Any, blocks: Tensor, dtype: torch.dtype, keys: int) -> Tensor:
    """MiniMax-M3's mask, as its layer builds it for eager attention."""
    build = getattr(getattr(module, "indexer", None), "build_block_mask", None)
    if build is None or not isinstance(mask, (Tensor, MaskAsTensor)):
        refuse(f"the block-sparse attention of {type(module).__name__}; call foveal.hf.patch(model)")
    return build(
        blocks, mask if isinstance(mask, Tensor) else mask.tensor(), keys, dtype, blocks.device, None
    )


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: ModelMask,
    layout: Layout,
    bias: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    if is_for_pytorch(q, v):
        return _by_pytorch(q, k, v, mask, layout, bias, options)
    if layout.sequences is not None:
        if bias is None:
            assert mask.window is not None
            queries, keys = layout.sequences
            tokens = queries.gather(q), keys.gather(k), keys.gather(v)
            out = _packed(*tokens, queries.offsets, keys.offsets, mask.window, options)
            return queries.scatter(out, (mask.batch, mask.queries))
        layout = mask.once(in_rows, layout)
    if bias is not None and bias.dtype != q.dtype:
        bias = bias.float()
    window = mask.window if layout.planned is None and mask.window is not None else ALL
    out, lse = flash_attn_func(
        q, k, v, **_band(window), mask=layout.planned, bias=bias, return_lse=True, **options
    )
    if mask.as_eager and (layout.planned is not None or bias is not None):
        return _with_blind_rows(out, v, lse.isneginf())
    return out


def _band(window: tuple) -> dict[str, Any]:
    return {"causal": window[1] == 0, "window_size": (window[0], window[1] or None)}


def _with_blind_rows(out: Tensor, v: Tensor, blind: Tensor) -> Tensor:
    """Eager attention's mask is finite, so a query that sees no key (bool [B, H, Sq]) averages all values."""
    mean = v.mean(1, keepdim=True).repeat_interleave(out.shape[2] // v.shape[2], 2)
    return torch.where(blind.transpose(1, 2)[..., None], mean.to(out.dtype), out).contiguous()


def _by_pytorch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: ModelMask,
    layout: Layout,
    bias: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    if layout.sequences is None and layout.planned is None:
        if mask.window == ALL or (mask.window == (None, 0) and mask.queries == 1):
            return by_pytorch(q, k, v, None, bias=bias, **options)
        if mask.window == (None, 0) and mask.queries == mask.keys and bias is None:
            return by_pytorch(q, k, v, None, causal=True, **options)
    visible = mask.once(ModelMask.dense, layout.begins, q.device)
    out = by_pytorch(q, k, v, visible, bias=bias, **options)
    if mask.as_eager and options["learnable_sink"] is None:
        return _with_blind_rows(out, v, ~visible.any(3))
    return out


def _packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    window: tuple,
    options: dict[str, Any],
) -> Tensor:
    """On [T, H, D]."""
    if not is_for_pytorch(q, v):
        return flash_attn_varlen_func(q, k, v, q_offsets, k_offsets, **_band(window), **options)
    outs = [q.new_zeros(0, q.shape[1], v.shape[2])]
    q_bounds, k_bounds = q_offsets.tolist(), k_offsets.tolist()
    for first, end, first_key, end_key in zip(q_bounds, q_bounds[1:], k_bounds, k_bounds[1:], strict=False):
        if end > first:
            mask = ModelMask(1, end - first, end_key - first_key, window)
            parts = q[None, first:end], k[None, first_key:end_key], v[None, first_key:end_key]
            outs.append(_by_pytorch(*parts, mask, Layout(q.device, None, None), None, options)[0])
    return torch.cat([*outs, q.new_zeros(len(q) - q_bounds[-1], q.shape[1], v.shape[2])])


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    cache: Any = None,
    read_index: Any = None,
    write_index: Any = None,
    cu_seq_lens_q: Any = None,
    cu_seq_lens_k: Any = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The entry for continuous batching, whose one row holds the new tokens of all requests."""
    if cache is None or attention_mask is not None:
        refuse('"paged|foveal" outside continuous batching')
    check_options(module, {name: given for name, given in others.items() if name not in _OF_PAGES})
    k, v = cache.update(
        key_states=key,
        value_states=value,
        layer_idx=module.layer_idx,
        read_index=read_index,
        write_index=write_index,
    )
    window = paged_window(cache, module.layer_idx)
    if isinstance(cu_seq_lens_k, dict):
        cu_seq_lens_k = cu_seq_lens_k["full_attention" if window is None else "sliding_attention"]
    q, k, v = _in_one_dtype(module, query[0].transpose(0, 1), k, v)
    band = None if window is None else window - 1, 0
    options = _options(scaling, softcap, s_aux, None, dropout)
    return _packed(q, k, v, cu_seq_lens_q.int(), cu_seq_lens_k.int(), band, options)[None], None
