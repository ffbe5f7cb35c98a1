"""The steps that all described sparse models share, whichever heads and indexer they have."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foveal.integrations.hf.heads import Grouped, Latent, Queries
from foveal.integrations.hf.indexers import Indexer, Projected
from foveal.integrations.hf.patched import Call, PatchedAttention
from foveal.integrations.hf.refusals import refuse
from foveal.integrations.hf.tokens import Tokens
from foveal.integrations.hf.weights import check_tokenwise
from foveal.layers import IndexerOperands, Keys, check_recipe, quantized

_LARGEST_BLOCK = 128  # of `sparse_attention`


@dataclass(frozen=True)
class Sparse:
    """A model's sparse attention."""

    heads: Latent | Grouped
    indexer: Indexer
    hands_on: bool = False  # A layer returns its selection or its candidates, for the next.
    hides_positions: bool = False  # The model does not show its layers where a packed document begins.

    def __call__(self, module: Any, path: str) -> "PatchedSparse | None":
        is_sparse = module.indexer is not None or getattr(module, "skip_topk", False)
        return PatchedSparse(module, path, self) if is_sparse else None


class PatchedSparse(PatchedAttention):
    def __init__(self, module: Any, path: str, model: Sparse) -> None:
        super().__init__(module, path)
        self.model, self.shares, self.hides_positions = model, model.hands_on, model.hides_positions
        self.index_quantize: str | None = None
        self.config = model.heads.sizes(module, path)
        if self.selects:
            rule = model.indexer.rule(module)
            if isinstance(model.heads, Grouped) and rule.blocks.size > _LARGEST_BLOCK:
                raise ValueError(
                    f"{path} selects blocks of {rule.blocks.size} keys; expected at most {_LARGEST_BLOCK}"
                )
            self.config.has_indexer = True
            self.config.index_n_heads, self.config.index_head_dim = rule.heads, rule.width
        self.key_layer = _key_layer(module)
        self._check_adapters()

    @property
    def selects(self) -> bool:
        return self.module.indexer is not None

    @property
    def has_indexer(self) -> bool:
        return self.selects and self.model.indexer.learns

    def set_index_precision(self, recipe: Any) -> None:
        if self.has_indexer:
            check_recipe(
                "index_quantize", recipe, "the width of the indexer's heads", self.config.index_head_dim
            )
        self.index_quantize = recipe

    def cached_tokens(self, cache: Any, length: int) -> int:
        """The layer whose keys this one shares has stored the call's already."""
        shares = self.key_layer != self.module.layer_idx
        return cache.get_seq_length(self.key_layer) - (length if shares else 0)

    def results(self, out: Tensor, selection: Tensor | None) -> tuple:
        return (out, None, selection) if self.model.hands_on else (out, None)

    def attend(self, call: Call) -> tuple[Tensor, Tensor, Tensor | None]:
        module, heads, indexer = self.module, self.model.heads, self.model.indexer
        self._check_adapters()
        tokens = Tokens(call, heads.rotated(module, call.position_embeddings))
        queries = heads.queries(module, tokens)
        rows, operands = self._keys(tokens, queries)

        selection = keys = handed = None
        blocks: Any = indexer.rule(module).blocks if self.selects else None
        if call.indexer_mode != "warmup" and operands is not None:
            selection, candidates = self._select(tokens, operands, rows)
            keys = heads.keys_of(selection, blocks, tokens)
            handed = keys if indexer.learns else candidates
        elif call.indexer_mode != "warmup":
            if call.selection is None:
                raise ValueError(f"{self.path} shares the selection of an earlier layer, but was given none")
            keys = handed = call.selection

        seen = heads.attend(module, self.path, tokens, queries.heads, rows, keys, blocks)
        loss = rows.new_zeros((), dtype=torch.float32)
        if call.loss_weights is not None and operands is not None:
            loss = (heads.losses(tokens, seen, operands, selection, blocks) * call.loss_weights).sum()
        out = seen.heads if queries.gate is None else seen.heads * queries.gate.sigmoid()
        return tokens.unpack(module.o_proj(out.flatten(1))).flatten(0, -2), loss, handed

    def _keys(self, tokens: Tokens, queries: Queries) -> tuple[Tensor, IndexerOperands | None]:
        """The attention's rows and the indexer's operands, with those of the cached tokens."""
        module, indexer, call = self.module, self.model.indexer, tokens.call
        learns = torch.is_grad_enabled() and call.loss_weights is not None
        rows = self.model.heads.rows(module, tokens) if self.key_layer == module.layer_idx else None
        projected: Projected | None = None
        if self.selects:
            with torch.set_grad_enabled(learns):
                projected = indexer.project(module, tokens, queries)
        rows, states = tokens.with_cached(module.layer_idx, rows, projected and projected.states)
        rows = self._share(call, rows)
        if projected is None:
            return rows, None
        with torch.set_grad_enabled(learns):
            index_k = indexer.keys(module, tokens, states, rows)
            operands = IndexerOperands(projected.queries, index_k, projected.weights, indexer.relu)
            return rows, quantized(operands, self.index_quantize)

    def _share(self, call: Call, rows: Tensor | None) -> Tensor:
        """Leaves the rows for the layers that have none, or takes those of such an earlier layer."""
        name = f"foveal {self.key_layer}"
        if rows is not None:
            if getattr(self.module, "store_full_length_kv", False):
                # The second tensor only notes whether autograd is recording.
                call.shared[name] = rows, rows.new_empty(int(torch.is_grad_enabled()))
            return rows
        rows, recorded = call.shared[name]
        if torch.is_grad_enabled() and not len(recorded):
            refuse(
                "reentrant checkpointing of layers that share their keys, whose gradient it would lose; "
                "pass use_reentrant=False"
            )
        kept, (count, length) = call.keys.tokens, call.hidden.shape[:2]
        if len(rows) != (count * (call.cached + length) if kept is None else len(kept)):
            refuse("compiling only some of the layers that share their keys, in a batch with padding")
        return rows.to(call.hidden.device)

    def _select(
        self, tokens: Tokens, operands: IndexerOperands, rows: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """A selection that is replayed makes no candidates, and needs none."""
        module, indexer, candidates = self.module, self.model.indexer, []

        def select() -> Tensor:
            selection, made = indexer.select(module, tokens, operands, rows, self.index_quantize)
            candidates.append(made)
            return selection

        blocks = indexer.rule(module).blocks
        unfinished = blocks.size - 1 if blocks.tail or not blocks.pooled else 0
        counts = (tokens.ends - tokens.starts + unfinished) // blocks.size
        if operands.weights.dim() == 3:
            counts = counts[:, None].expand(operands.weights.shape[:2])
        selection = tokens.choose(select, Keys(None, torch.zeros_like(counts), counts))
        return selection, candidates[0] if candidates else None

    def _check_adapters(self) -> None:
        for name, part in self.module.named_modules():
            check_tokenwise(part, f"{self.path}.{name}")


def _key_layer(module: Any) -> int:
    """The layer that makes this one's keys. Mistral's take the latest that rotate as their queries do."""
    if not getattr(module, "is_kv_shared_layer", False):
        return module.layer_idx
    sources = module.config.kv_source_layers
    rotates = getattr(module.config, "no_rope_layers", None)
    if rotates is None:
        return sources[module.layer_idx]
    stored = [i for i in range(module.layer_idx) if i in sources[i + 1 :] and rotates[i] == module.use_rope]
    if not stored:
        raise ValueError(
            f"by kv_source_layers, layer {module.layer_idx} shares the keys of a layer that differs from it "
            "in no_rope_layers"
        )
    return stored[-1]
