"""Makes a `ModelMask` of a model's mask function, of a tensor, or of a layer's options."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal.integrations.hf.calls import ModelCall, running_call
from foveal.integrations.hf.layout import find_layout
from foveal.integrations.hf.mask import ALL, ModelMask
from foveal.integrations.hf.offsets import encodes_media
from foveal.integrations.hf.refusals import refuse, refuse_model
from foveal.integrations.hf.rule import Rule, recognise
from foveal.torch_internals import version_of

ATTENDS_ITSELF = "foveal_attends_itself"  # an attribute of a model
IS_PATCHED = "foveal_is_patched"  # another
_DESCRIBED = "foveal_mask"  # an attribute of a tensor of counts, through which the layers share one mask
# The kinds of layer that carry a state from token to token, as configurations list them.
_RECURRENT = ("conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba", "recurrent")
# Those in which the states of the padding bear on real tokens. MiniMax-M3's indexer scores them.
_READ_PADDING = ("minimax_m3_sparse",)

exact_padding = False
"""The option of `register`."""


class MaskAsTensor(ModelMask):
    """It passes for eager attention's additive [B, 1, Sq, Sk] mask, which it builds if a model computes."""

    ndim = 4

    def __init__(
        self, batch: int, queries: int, keys: int, window: Any, dtype: torch.dtype, device: Any
    ) -> None:
        super().__init__(batch, queries, keys, window)
        self.dtype, self.device = dtype, device

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.batch, 1, self.queries, self.keys))

    def dim(self) -> int:
        return 4

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *targets: Any, **options: Any) -> Any:
        """`accelerate` moves each layer's arguments. The layout is made where it is needed."""
        is_move = len(targets) == 1 and isinstance(targets[0], (torch.device, str, int))
        return self if is_move and "dtype" not in options else self.tensor().to(*targets, **options)

    def is_broadcast_to(self, batch: int, queries: int) -> bool:
        return not self.hides_nothing and (self.batch == 1 != batch or self.queries == 1 != queries)

    def tensor(self) -> Tensor:
        begins = None if self.prepared is None else self.prepared.begins
        hidden = ~self.once(ModelMask.dense, begins, self.device)
        return torch.zeros_like(hidden, dtype=self.dtype).masked_fill(hidden, torch.finfo(self.dtype).min)

    def __getattr__(self, name: str) -> Any:
        # A change in place would be lost, so those methods are missing.
        if name.startswith("_") or name.endswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f'the mask of attn_implementation="foveal" has no {name!r}')
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return function(*_as_tensors(args), **{name: _as_tensors(x) for name, x in (kwargs or {}).items()})

    __hash__ = object.__hash__


def _as_tensors(item: Any) -> Any:
    if type(item) in (tuple, list):
        return type(item)([_as_tensors(each) for each in item])
    return item.tensor() if isinstance(item, MaskAsTensor) else item


def _on_tensor(function: Callable, reflected: bool = False) -> Callable:
    if reflected:
        return lambda self, other: function(other, self.tensor())
    return lambda self, *others: function(self.tensor(), *_as_tensors(others))


for _name in ("getitem", "neg", "eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv"):
    setattr(MaskAsTensor, f"__{_name}__", _on_tensor(getattr(operator, _name)))
for _name in ("add", "sub", "mul"):
    setattr(MaskAsTensor, f"__r{_name}__", _on_tensor(getattr(operator, _name), reflected=True))


def describe_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Any = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    use_vmap: bool = False,
    config: Any = None,
    **_: Any,
) -> ModelMask:
    """The entry for `AttentionMaskInterface`. Its other arguments only say how to store a mask."""
    if isinstance(
        attention_mask, ModelMask
    ):  # For a static cache, `generate` makes it before the model runs.
        return attention_mask
    call = running_call()
    if call is not None and hasattr(call.model, ATTENDS_ITSELF):
        refuse_model(call.model)
    rule, device = recognise(mask_function), torch.empty(0, device=device).device
    mask = MaskAsTensor(batch_size, q_length, kv_length, _window(rule), dtype, device)
    mask.causal, mask.needs_vmap = rule.is_causal, use_vmap
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # The cache counts on in place.
    _align(mask, q_offset - kv_offset)
    _take_padding(mask, attention_mask, kv_offset)
    if mask.window is not None and rule.documents is not None:
        if _are_runs(mask, rule.documents):
            mask.documents = rule.documents
        else:
            mask.window = None
    if mask.window is None:
        mask.function = _shifted(mask_function, q_offset, kv_offset)
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if call is not None and hasattr(call.model, IS_PATCHED):  # It has blocks of real tokens, by document.
        kinds = [kind for kind in kinds if kind not in _READ_PADDING]
    mask.recurrent = [kind for kind in _RECURRENT if kind in kinds]
    if "chunked_attention" in kinds:
        mask.blocks = "chunked_attention", getattr(config, "attention_chunk_size", None) or 0
    elif "minimax_m3_sparse" in kinds:
        mask.blocks = "minimax_m3_sparse", 0
    mask.as_eager = exact_padding or any(kind in kinds for kind in _READ_PADDING)
    mask.position_ids = rule.positions
    _prepare(mask, call, config)
    return mask


def _window(rule: Rule) -> Any:
    """Gemma 3 and others describe the spans of their images also for a batch that has none."""
    if rule.spans is not None and (torch.compiler.is_compiling() or (rule.spans >= 0).any()):
        return None
    return rule.window


def _align(mask: ModelMask, first_query: int | Tensor) -> None:
    """The plain kernels align the last query to the last key. A static cache has unused keys beyond that."""
    if mask.window == ALL or (
        not isinstance(first_query, Tensor) and first_query == mask.keys - mask.queries
    ):
        if mask.window != ALL and mask.queries > mask.keys:
            mask.window = None
    elif isinstance(first_query, Tensor) or 0 <= first_query < mask.keys - mask.queries:
        mask.first_query, mask.is_static = first_query, True
        if mask.window is not None and mask.window[1] != 0:
            mask.window = None
    else:
        mask.window = None


def _take_padding(mask: MaskAsTensor, attention_mask: Tensor | None, kv_offset: int) -> None:
    end, real = kv_offset + mask.keys, None
    if attention_mask is not None:
        missing = end - attention_mask.shape[-1]
        if attention_mask.dim() != 2 or (missing > 0 and not mask.is_static):
            refuse(f"an attention_mask of shape {list(attention_mask.shape)}: it must be [batch, {end}]")
        real = attention_mask.to(mask.device, torch.bool)
        real = (pad(real, (0, missing)) if mask.is_static else real)[:, kv_offset:end]
    if mask.first_query is not None and mask.window is not None:
        used = torch.arange(mask.keys, device=mask.device) < mask.first_query + mask.queries
        real = used if real is None else real & used
    if real is not None and (mask.is_static or torch.compiler.is_compiling() or not real.all()):
        mask.real = real.expand(mask.batch, -1)


def _are_runs(mask: ModelMask, documents: Tensor) -> bool:
    """Whether the numbers of a mask's documents divide each row into sequences."""
    if mask.queries != mask.keys or mask.real is not None or documents.shape != (mask.batch, mask.keys):
        return False
    return mask.causal if torch.compiler.is_compiling() else bool((documents.long().diff() >= 0).all())


def _shifted(function: Callable, q_offset: int | Tensor, kv_offset: int) -> Callable:
    if not isinstance(q_offset, Tensor) and q_offset == 0 and kv_offset == 0:
        return function
    return lambda b, h, q, k: function(b, h, q + q_offset, k + kv_offset)


def _prepare(mask: MaskAsTensor, call: ModelCall | None, config: Any) -> None:
    """Finds the layout outside the layers, where a compiled model does so once, and outside checkpoints."""
    offsets: tuple = (None, None)
    mask.call = call
    mask.is_static |= torch.compiler.is_compiling()
    if call is None:
        if mask.first_query is None and mask.queries >= mask.keys:
            mask.is_unwatched = True
            return
        mask.is_static = True  # `generate` is making it, perhaps for a CUDA graph.
    else:
        is_own = mask.causal or (call.model.config is config and not call.has_encoder_states)
        if is_own and mask.position_ids is None and isinstance(call.position_ids, Tensor):
            mask.position_ids = call.position_ids
        if is_own and not encodes_media(config, is_encoder=not mask.causal):
            offsets = call.offsets
    mask.prepared = find_layout(mask, mask.device, None, *offsets)


def of_tensor(given: Tensor, batch: int, queries: int, keys: int) -> tuple[ModelMask, Tensor | None]:
    """A ready-made mask, boolean or additive, as the keys that it hides and the bias on the others."""
    call = running_call()
    if call is None or torch.compiler.is_compiling():
        return _read_tensor(given, batch, queries, keys)
    state = (0 if given.is_inference() else version_of(given)), batch, queries, keys, torch.is_grad_enabled()
    for tensor, its_state, result in call.tensor_masks:
        if tensor is given and its_state == state:
            return result
    result = _read_tensor(given, batch, queries, keys)
    if result[1] is None or not given.requires_grad:  # A checkpoint must find the operations on it again.
        call.tensor_masks = [(given, state, result), *call.tensor_masks[:2]]
    return result


def _read_tensor(given: Tensor, batch: int, queries: int, keys: int) -> tuple[ModelMask, Tensor | None]:
    given = given[(None,) * (4 - given.dim())]
    sizes = zip(given.shape, (batch, given.shape[1], queries, keys), strict=False)
    if given.dim() != 4 or not all(size in (1, wanted) for size, wanted in sizes):
        refuse(f"a mask of shape {list(given.shape)} for {batch} rows of {queries} queries and {keys} keys")
    if given.dtype != torch.bool and not given.is_floating_point():
        refuse(f"a ready-made mask of {given.dtype}; it must be boolean, or a float to add to the scores")
    mask, bias, visible = ModelMask(batch, queries, keys, ALL), None, given
    mask.is_ready_made, mask.as_eager = True, exact_padding
    is_compiling = torch.compiler.is_compiling()
    if given.is_floating_point():
        # Models hide a key with the lowest number of their dtype, or of the one that they had before a cast.
        visible = ~(given <= torch.finfo(given.dtype).min / 2)
        if given.requires_grad or given.shape[1] > 1 or is_compiling or (visible & (given != 0)).any():
            mask.as_eager, bias = True, given.masked_fill(~visible, -torch.inf)
            if given.requires_grad or given.shape[1] > 1:  # It is a layer's own, and so not worth planning.
                return mask, bias
    if visible.shape[1] == 1 and visible.shape[2] == 1:
        if is_compiling or not visible.all():
            mask.real = visible[:, 0, 0].expand(batch, keys)
    elif is_compiling or not visible.all():
        mask.window, mask.given = None, visible.expand(-1, -1, queries, keys)
        mask.as_eager |= given.is_floating_point()
    return mask, bias


def describe_before_layers(model: Any, _: tuple) -> None:
    """A forward pre-hook for models that make counts in place of a mask. Their compiled layers, which can
    share nothing among themselves, would each count the documents."""
    call = running_call()
    if not torch.compiler.is_compiling() or call is None or not isinstance(call.tokens, Tensor):
        return
    padding = call.attention_mask if call.offsets[0] is None else None  # The model ignores it then.
    if call.cache is None and (padding is None or (isinstance(padding, Tensor) and padding.dim() == 2)):
        rows, length = call.tokens.shape[:2]
        call.causal_mask = describe_mask(
            batch_size=rows,
            q_length=length,
            kv_length=length,
            mask_function=lambda b, h, q, k: k <= q,
            attention_mask=padding,
            device=call.tokens.device,
            config=model.config,
        )


def of_patched_layer(given: object, batch: int, queries: int, keys: int) -> object:
    """Since 5.26, DeepSeek's models hand their layers more than a mask, or counts in its place."""
    if isinstance(given, dict):  # DeepSeek-V4's. The counts beside the window's mask add nothing to it.
        return given.get("sliding_attention", given)
    if not isinstance(given, Tensor) or given.dtype != torch.int64:
        return given
    padded = given.dim() == 2 and given.shape[1] == keys + 1  # the real tokens before each place
    packed = given.dim() == 1  # made from `cu_seq_lens_q`, which the layer gets too
    if not (padded or packed):
        return given
    is_compiling, call = torch.compiler.is_compiling(), running_call()
    if is_compiling and call is not None and call.causal_mask is not None:
        return call.causal_mask
    if not is_compiling and hasattr(given, _DESCRIBED):
        return getattr(given, _DESCRIBED)
    mask = ModelMask(batch, queries, keys, (None, 0))
    if padded:
        real = given.diff() > 0
        mask.real = real.expand(batch, -1) if is_compiling or not real.all() else None
    if not is_compiling:
        setattr(given, _DESCRIBED, mask)
    return mask
