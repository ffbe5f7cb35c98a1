"""Finds the documents of a packed batch, from its offsets, its positions and its mask."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal.integrations.hf.calls import PACKED, running_call
from foveal.integrations.hf.mask import ModelMask
from foveal.integrations.hf.positions import as_axes, document_starts
from foveal.integrations.hf.refusals import refuse, refuse_if, warn

_AFTER_A_CACHE = "cu_seq_lens_q after a cache or in cross-attention"


def real_queries(mask: ModelMask, real: Tensor) -> Tensor:
    """Of `real` (bool [B, Sk]), the queries' own keys."""
    if mask.first_query is None:
        return real[:, mask.keys - mask.queries :]
    return real[:, torch.arange(mask.queries, device=real.device) + mask.first_query]


def find_documents(
    mask: ModelMask,
    device: torch.device,
    position_ids: Tensor | None,
    cu_seq_lens_q: Tensor | None,
    cu_seq_lens_k: Tensor | None,
) -> Tensor | None:
    """Marks (bool [B, S]) each token that begins a document, other than the first of its row.

    It is None if there is no such token. A compiled graph knows that only if nothing could mark one.
    """
    is_compiling = torch.compiler.is_compiling()
    continues = mask.causal and mask.queries < mask.keys
    if continues:
        _check_cache(mask)
    real = None if mask.real is None else mask.real.to(device)
    if real is not None and (mask.causal or mask.queries == mask.keys) and mask.queries <= mask.keys:
        real = real_queries(mask, real)
    positions = as_axes(position_ids, mask.batch, mask.queries)
    if positions is None or (len(positions) > 1 and mask.position_ids is not None):
        positions = as_axes(mask.position_ids, mask.batch, mask.queries)
    if positions is not None:
        positions = None if mask.is_ready_made or mask.queries > mask.keys else positions.to(device)

    begins = None
    has_offsets = cu_seq_lens_q is not None or cu_seq_lens_k is not None
    if not all(each is None or isinstance(each, Tensor) for each in (cu_seq_lens_q, cu_seq_lens_k)):
        refuse("cu_seq_lens_q or cu_seq_lens_k that is not a tensor")
    if has_offsets and continues:  # `generate` repeats the prompt's. That is harmless if they divide no row.
        for offsets in (cu_seq_lens_q, cu_seq_lens_k):
            _check_whole_rows(offsets, mask)
    if has_offsets and not continues:
        begins = _from_offsets(mask, device, cu_seq_lens_q, cu_seq_lens_k)
        if positions is not None and len(positions) == 1 and mask.causal:
            begins = begins | _from_positions(mask, positions, None)
    elif positions is not None and mask.causal:
        # The mask misses these documents if a cache exists, or if the model does not show it the positions.
        begins = _from_positions(mask, positions, real, continues)
        # Bamba numbers the tokens of every call from 0, if it is given no positions.
        if continues and len(positions) == 1 and _has_callers_positions(mask):
            begins = begins | _restarts_after_cache(mask, positions[0])
    elif positions is not None and mask.queries == mask.keys:
        several_axes = len(positions) > 1  # Those of a vision tower restart within one sequence.
        if not several_axes and mask.documents is None and mask.window is not None:
            refuse_if(
                document_starts(positions, real),
                "bidirectional attention packed by position_ids alone; pass cu_seq_lens_q and cu_seq_lens_k",
            )
    if mask.documents is not None and mask.window is not None:
        begins = _with_those_of_mask(mask, mask.documents.to(device), positions, begins)

    if begins is not None and mask.queries != mask.keys:
        refuse_if(
            begins, "a packed batch whose keys are not its queries, as after a cache or in cross-attention"
        )
        begins = None
    if begins is not None and not is_compiling and not begins.any():
        begins = None
    if begins is not None and mask.blocks is not None and mask.keys > mask.blocks[1]:
        refuse_if(
            begins,
            f"this packed batch, because the model's {mask.blocks[0]} layers count their blocks from the "
            "start of the row, and not of each document; give each document a row of its own",
        )
    if mask.causal and mask.queries == mask.keys:
        _record(mask, begins, sees_positions=positions is not None or has_offsets)
    if begins is not None and mask.recurrent and (torch.is_grad_enabled() or not is_compiling):
        warn(
            f"this batch {'may be' if is_compiling else 'is'} packed, but foveal separates its documents "
            f"only in attention. The model's {' and '.join(mask.recurrent)} layers carry their state from "
            "one document into the next, unless they run on kernels that take seq_idx and cu_seq_lens_q and "
            "you pass those. Otherwise, give each document a row of its own"
        )
    return begins


def check_own_mask(mask: ModelMask, bias: Tensor | None) -> None:
    """A model that builds a tensor for its causal mask may know nothing of the documents in its positions."""
    call = running_call()
    if call is None or call.offsets[0] is not None or mask.queries > mask.keys:
        return
    positions, real = as_axes(call.position_ids, mask.batch, mask.queries), call.attention_mask
    if positions is None or not (real is None or (isinstance(real, Tensor) and real.dim() == 2)):
        return  # The mask is the caller's.
    real = None if real is None else real[:, real.shape[1] - mask.queries :].to(positions.device, torch.bool)
    if real is not None and real.shape != (mask.batch, mask.queries):
        return
    leaks = begins = document_starts(positions, real, continues=mask.queries < mask.keys)
    if not torch.compiler.is_compiling() and not begins.any():
        return
    visible = mask.given if bias is None else ~bias.isneginf()
    if visible is not None and mask.queries == mask.keys:
        documents = begins.to(visible.device).cumsum(1)[:, None]
        leaks = (visible & (documents[..., None] != documents[:, :, None])).any(3)
        leaks = leaks if real is None else leaks & real.to(visible.device)[:, None]
    refuse_if(
        leaks,
        f"packing by position_ids in {type(call.model).__name__}, whose own mask lets the documents see each "
        "other; give each a row of its own, or for DeepSeek's models use foveal.hf.patch",
    )


def _has_callers_positions(mask: ModelMask) -> bool:
    return mask.call is not None and mask.call.outermost.position_ids is not None


def _from_positions(
    mask: ModelMask, positions: Tensor, real: Tensor | None, continues: bool = False
) -> Tensor:
    """Positions that are all equal say nothing: so Decision Transformer turns their embedding off."""
    begins = document_starts(positions, real, continues)
    if begins.numel() == 0:
        return begins
    highest = (positions if real is None else positions.where(real, positions.min())).max()
    lowest = (positions if real is None else positions.where(real, highest)).min()
    may_differ = _has_callers_positions(mask) and mask.documents is None and not torch.compiler.is_compiling()
    if may_differ and begins.any() & (lowest == highest):
        warn(
            "position_ids are all equal, so they divide no row, as in eager attention. If each token is a "
            "document, pass cu_seq_lens_q and cu_seq_lens_k"
        )
    return begins & (lowest != highest)


def _from_offsets(
    mask: ModelMask, device: torch.device, offsets: Tensor | None, of_keys: Tensor | None
) -> Tensor:
    differ = "cu_seq_lens_q and cu_seq_lens_k that differ"
    if offsets is None or of_keys is None or offsets.shape != of_keys.shape:
        refuse(differ)
    if offsets is not of_keys:
        refuse_if(offsets != of_keys, differ)
    if mask.queries != mask.keys:
        refuse(_AFTER_A_CACHE)
    if mask.real is not None:
        refuse_if(~mask.real, "cu_seq_lens_q together with padding in attention_mask")
    offsets, count = offsets.to(device, torch.int64), mask.batch * mask.queries
    invalid = torch.cat([(offsets < 0) | (offsets > count), offsets[1:] < offsets[:-1]])
    refuse_if(invalid, "cu_seq_lens_q that falls, or leaves the batch's tokens")
    if _may_have_grown(mask):  # Otherwise the tokens after the last offset are a collator's padding.
        refuse_if(
            offsets[-1:] < count,
            "cu_seq_lens_q that ends before the last token of a batch with neither its input_ids nor "
            "position_ids, because tokens may have been inserted, as by prompt tuning. Give each document a "
            "row of its own, or if the rest is padding, add an offset for its end",
        )
    marks = torch.zeros(count + 1, dtype=torch.bool, device=device).index_fill(
        0, offsets.clamp(0, count), True
    )
    return marks[:-1].view(mask.batch, mask.queries) & (torch.arange(mask.queries, device=device) > 0)


def _may_have_grown(mask: ModelMask) -> bool:
    """Adapters that insert tokens call the model with embeddings, and drop the positions."""
    if mask.call is None or mask.call.position_ids is not None:
        return False
    return mask.call.outermost.shape_of_ids != (mask.batch, mask.queries)


def _restarts_after_cache(mask: ModelMask, positions: Tensor) -> Tensor:
    """Marks (bool [B, S]) each new token that has position 0, although a real one precedes it."""
    device = positions.device
    real = (
        torch.ones(1, mask.keys, dtype=torch.bool, device=device)
        if mask.real is None
        else mask.real.to(device)
    )
    is_first = real_queries(mask, real & (real.cumsum(1) == 1))
    return real_queries(mask, real) & ~is_first & (positions == 0)


def _check_whole_rows(offsets: Tensor | None, mask: ModelMask) -> None:
    if offsets is None or offsets.shape != (mask.batch + 1,) or mask.batch == 0:
        refuse(_AFTER_A_CACHE)
    rows = torch.arange(mask.batch + 1, device=offsets.device) * offsets[1]
    refuse_if((offsets != rows) | (offsets[1] < mask.queries), _AFTER_A_CACHE)


def _with_those_of_mask(
    mask: ModelMask, documents: Tensor, positions: Tensor | None, begins: Tensor | None
) -> Tensor | None:
    """Redoes the documents that `transformers` has derived from positions, and adds a model's own.

    It begins one at every repeat and gap, but only if there is neither a cache nor an `attention_mask`. Those
    two must not change what the positions mean.
    """
    steps = pad(documents.diff(), (1, 0))
    if torch.compiler.is_compiling():
        refuse_if(steps < 0, "a compiled mask whose documents are interleaved")
        # A graph gets documents from `transformers` even if the model has numbered the tokens itself.
        if positions is None and mask.call is not None and mask.causal:
            refuse_if(steps != 0, "compiling a model that packs its batch itself; pass it the position_ids")
            return begins
    theirs = steps != 0
    if positions is not None:
        ours = document_starts(positions[:1])
        are_derived = (theirs == pad(positions[0].diff() != 1, (1, 0))).all()
        if not torch.compiler.is_compiling() and are_derived & (ours != theirs).any():
            warn(
                "position_ids has repeats or gaps. Without a cache or an attention_mask, eager attention "
                "begins a document at each; foveal does so only where the position falls or repeats the "
                "row's lowest. To divide a row elsewhere, pass cu_seq_lens_q and cu_seq_lens_k"
            )
        theirs = ours.where(are_derived, theirs)
    return theirs if begins is None else begins | theirs


def _check_cache(mask: ModelMask) -> None:
    cache = mask.call.cache if mask.cache is None and mask.call is not None else mask.cache
    what = "continuing from the cache of a packed batch, which does not record where documents begin"
    is_packed = getattr(cache, PACKED, False)
    if isinstance(is_packed, Tensor):
        refuse_if(is_packed, what)
    elif is_packed:
        refuse(what)


def _record(mask: ModelMask, begins: Tensor | None, sees_positions: bool) -> None:
    """Leaves word on the cache that these tokens begin."""
    if not torch.compiler.is_compiling():
        if mask.cache is not None:
            setattr(mask.cache, PACKED, begins is not None)
        if mask.call is not None:
            mask.call.is_packed = begins is not None
    elif mask.call is not None and mask.prepared is None:  # This is outside the layers.
        mask.call.is_packed = False if begins is None else begins.any()
    if mask.is_unwatched and mask.cache is None and (begins is not None or not sees_positions):
        warn(
            "foveal cannot see this model's position_ids and cache, and so cannot be sure to keep packed "
            "documents apart. Choose the attention with model.set_attn_implementation('foveal') rather than "
            "in the configuration, and call the model rather than its forward"
        )
