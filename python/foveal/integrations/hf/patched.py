"""What every patched attention module does, whichever attention it is."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal.integrations.hf.attention import check_options, checked_mask
from foveal.integrations.hf.calls import running_call
from foveal.integrations.hf.describing import of_patched_layer
from foveal.integrations.hf.indexer_loss import IndexerLosses, warn_of_lost_loss
from foveal.integrations.hf.internals import attention_of, forward_slot
from foveal.integrations.hf.layout import HOLES, Sequences, layout_of
from foveal.integrations.hf.mask import ModelMask
from foveal.integrations.hf.refusals import NAME, refuse
from foveal.integrations.hf.registering import register
from foveal.torch_internals import disable_compile


@dataclass
class Call:
    """One call of an attention module. There are B rows, of S tokens with the padding."""

    hidden: Tensor  # [B, S, hidden_size]
    position_embeddings: Any
    queries: Sequences
    keys: Sequences  # among the cached tokens and these
    whole_rows: bool  # Each row is one sequence, without padding.
    cache: Any
    cached: int  # the earlier tokens of each row, with the padding
    selection: Tensor | None  # an earlier layer's, or its candidates
    shared: Any  # the dictionary through which a model's layers share their keys
    position_ids: Tensor | None
    deterministic: bool
    indexer_mode: str
    loss_weights: Tensor | None  # of each real token's indexer loss. None: no loss is wanted
    choose: Any  # records or replays the layer's selection. None: neither

    @property
    def continues(self) -> bool:
        return self.cached > 0


class PatchedAttention:
    """Stands in for the `forward` of one module. It is no module itself, so the model's tree is as before.

    A subclass checks the module in `__init__`, which changes nothing, and computes in `attend`.
    """

    config: Any
    shares = False  # with other layers, whose tokens must be laid out alike. A graph keeps the padding.
    hides_positions = False  # The model's own call must then pass them on, as `foveal_positions`.
    _recurrent: tuple[str, ...] = ()  # A model that the release pickled has none of its own.

    def __init__(self, module: Any, path: str) -> None:
        self.module, self.path = module, path
        self.loss_coeff, self.indexer_mode = 0.0, "sparse"
        kinds = getattr(module.config, "layer_types", None) or ()
        self._recurrent = ("linear_attention",) if "linear_attention" in kinds else ()
        replaced = vars(module).get(forward_slot(module))
        own = getattr(replaced, "__func__", None) is type(module).forward
        if not (replaced is None or own or isinstance(replaced, PatchedAttention)):
            raise ValueError(f"{path}.forward has been replaced already, by {replaced!r}")

    @property
    def has_indexer(self) -> bool:
        """Whether it has one that can learn."""
        raise NotImplementedError

    @property
    def selects(self) -> bool:
        return self.has_indexer

    @property
    def window(self) -> int | None:
        """The tokens in its sliding window, if it has one."""
        return None

    def attend(self, call: Call) -> tuple[Tensor, Tensor, Tensor | None]:
        """The output for the real tokens, [T, hidden_size]; the weighted loss; the selection."""
        raise NotImplementedError

    def results(self, out: Tensor, selection: Tensor | None) -> tuple:
        """As the module's own `forward` returns them."""
        return out, None

    def set_index_precision(self, recipe: Any) -> None:
        """Checks the recipe."""
        self.config.index_quantize = recipe

    def cached_tokens(self, cache: Any, length: int) -> int:
        """Those of each row before a call with `length` more."""
        return cache.get_seq_length(self.module.layer_idx)

    def install(self, loss_coeff: float, indexer_mode: str) -> None:
        self.loss_coeff, self.indexer_mode = loss_coeff, indexer_mode
        setattr(self.module, forward_slot(self.module), self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a process that has not registered the mask function, the model would drop its padding."""
        register()
        vars(self).update(state)

    def __call__(self, *arguments: Any, **keywords: Any) -> tuple:
        if torch.compiler.is_compiling() and not self._can_be_traced(arguments, keywords):
            return self._between_graphs(*arguments, **keywords)
        return self.forward(*arguments, **keywords)

    def _can_be_traced(self, arguments: tuple, keywords: dict[str, Any]) -> bool:
        """Generation counts each row's tokens on the host, and a loss may depend on autograd's hooks."""
        losses = keywords.get("foveal_losses")
        if losses is not None and (self.has_indexer or self.shares) and not losses.in_one_graph:
            return False
        cache = arguments[3] if len(arguments) > 3 else keywords.get("past_key_values", keywords.get("cache"))
        if cache is None or getattr(cache, "is_compileable", True):  # The latter is refused.
            return True
        length = (arguments[0] if arguments else keywords["hidden_states"]).shape[1]
        return self.module.training and torch.is_grad_enabled() and self.cached_tokens(cache, length) == 0

    @disable_compile
    def _between_graphs(self, *arguments: Any, **keywords: Any) -> tuple:
        return self.forward(*arguments, **keywords)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Any,
        attention_mask: object = None,
        past_key_values: Any = None,
        position_ids: Tensor | None = None,
        prev_topk_indices: Tensor | None = None,
        *,
        cache: Any = None,  # `past_key_values` since 5.24
        shared_kv_states: Any = None,
        index_pool: Tensor | None = None,
        is_causal: bool | None = None,
        deterministic: bool | None = None,
        cu_seq_lens_q: Tensor | None = None,
        cu_seq_lens_k: Tensor | None = None,
        foveal_losses: IndexerLosses | None = None,
        foveal_choosers: dict[str, Any] | None = None,
        foveal_positions: Tensor | None = None,
        **others: Any,
    ) -> tuple:
        module, device = self.module, hidden_states.device
        cache = past_key_values if cache is None else cache
        check_options(module, others)
        if module.training and module.attention_dropout:
            refuse("attention dropout in a patched model: set attention_dropout to 0 in its configuration")
        if (chosen := attention_of(module.config)) != NAME:  # Its masks may have dropped the padding.
            raise ValueError(
                f"{self.path} is patched, but the model's attn_implementation has become {chosen!r}; "
                "patch it again, or load it anew to run it unpatched"
            )
        rows, length = hidden_states.shape[:2]
        if cache is not None and getattr(cache, "is_compileable", True):
            refuse("static caches, or paged ones")
        cached = 0 if cache is None else self.cached_tokens(cache, length)
        near = cached if self.window is None else min(cached, self.window - 1)
        sizes = rows, length, near + length
        attention_mask = of_patched_layer(_as_counts(attention_mask, cached), *sizes)
        if isinstance(attention_mask, Tensor):
            refuse("ready-made masks, such as 4-D ones, in a patched model: pass a [batch, tokens] one")
        mask = checked_mask(attention_mask, module, sizes, None, self.window)
        if not mask.causal or is_causal not in (None, True):
            refuse("bidirectional attention in a patched model")
        if mask.window is None:
            refuse("a mask that is not plainly causal in a patched model")
        if mask.as_eager or (not torch.compiler.is_compiling() and (mask.is_static or mask.call is None)):
            mask = mask.once(_of_real_tokens, cache, self._recurrent)
        if foveal_positions is not None and mask.position_ids is None:
            position_ids = foveal_positions
        found = layout_of(mask, device, position_ids, cu_seq_lens_q, cu_seq_lens_k)
        if found.planned is not None:
            refuse(HOLES)
        layout = found.sequences
        queries, keys = layout or [Sequences.of_rows((rows, n), None, device) for n in (length, mask.keys)]

        losses = weights = None
        if self.loss_coeff and self.has_indexer:
            losses = foveal_losses
            if losses is not None:
                weights = self.loss_coeff * losses.weights(queries, (rows, length))
            elif module.training and torch.is_grad_enabled():
                warn_of_lost_loss("call the model that was patched, and not a part of it")
        # Without a loss the indexer gets no gradient, as in the model's own attention.
        mode = "frozen" if weights is None and self.indexer_mode == "sparse" else self.indexer_mode
        out, loss, selection = self.attend(
            Call(
                hidden_states,
                position_embeddings,
                queries,
                keys,
                whole_rows=layout is None,
                cache=cache,
                cached=cached,
                selection=index_pool if prev_topk_indices is None else prev_topk_indices,
                shared=shared_kv_states,
                position_ids=position_ids,
                deterministic=bool(deterministic),
                indexer_mode=mode,
                loss_weights=weights,
                choose=None if foveal_choosers is None else foveal_choosers.get(self.path),
            )
        )
        if losses is not None:
            out = losses.add(self.path, out, loss)
        return self.results(queries.scatter(out, (rows, length)), selection)


def _as_counts(mask: object, cached: int) -> object:
    """Before 5.26, GLM-5-Next hands its layers the padding of the call's own tokens, as booleans."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.dim() != 2:
        return mask
    if cached:
        call = running_call()
        if call is None or not isinstance(call.attention_mask, Tensor | None):
            refuse("a cache in a call that does not show its attention_mask")
        mask = (
            pad(mask, (cached, 0), value=True)
            if call.attention_mask is None
            else call.attention_mask.to(mask)
        )
    return pad(mask.cumsum(1), (1, 0))


def _of_real_tokens(mask: ModelMask, cache: Any, recurrent: tuple[str, ...]) -> ModelMask:
    """The mask with a layout that leaves the padding out, and that marks the cache even without a hook."""
    plain = ModelMask(mask.batch, mask.queries, mask.keys, mask.window)
    plain.real, plain.documents, plain.position_ids = mask.real, mask.documents, mask.position_ids
    plain.cache = None if torch.compiler.is_compiling() else cache
    plain.recurrent = list(recurrent)
    return plain
