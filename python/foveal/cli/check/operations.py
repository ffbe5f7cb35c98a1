"""The checks of dense attention. Their lengths end inside the kernels' tiles, and span several."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal.cli.check.formulas import Documents, attend, hide, product
from foveal.cli.check.trial import Check, Shares, Tensors, Trial

_BATCH, _HEADS, _QUERIES, _KEYS = 2, 4, 150, 281
LENGTHS = 131, 0, 1, 70  # of a packed batch


def flash_inputs(trial: Trial, width: int = 128, v_width: int | None = None, heads: int = _HEADS) -> Tensors:
    return {
        "q": trial.normal(_BATCH, _QUERIES, heads, width),
        "k": trial.normal(_BATCH, _KEYS, heads // 2, width),
        "v": trial.normal(_BATCH, _KEYS, heads // 2, v_width or width),
    }


def flash_formula(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    learnable_sink: Tensor | None = None,
    *,
    change: Callable[[Tensor], Tensor] | None = None,
    visible: Tensor | None = None,
    dropout: Tensor | None = None,
    with_maxima: bool = False,
    rounded: Any = None,
) -> Tensors:
    """`change` maps the scaled scores, [B,H,Q,K]."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (k, v))
    scores = product(q.transpose(1, 2), k.mT) * q.shape[3] ** -0.5
    scores = scores if change is None else change(scores).to(q.dtype)
    scores = scores if visible is None else hide(scores, visible)
    out, lse, _ = attend(scores, v, learnable_sink, rounded, dropout)
    maxima = {"max_logits": scores.amax((0, 2, 3))} if with_maxima else {}
    return {"out": out.transpose(1, 2), "lse": lse} | maxima


def ahead(trial: Trial) -> Tensor:
    """[Q,K]: how far each key lies after the query's own."""
    _, _, q, k = _coordinates(trial)
    return (k - q - (_KEYS - _QUERIES))[0, 0]


def _coordinates(trial: Trial) -> list[Tensor]:
    """b, h, q and k, which broadcast to [B,H,Q,K]."""
    sizes = _BATCH, _HEADS, _QUERIES, _KEYS
    return [
        torch.arange(size, device=trial.device).view([size if other == axis else 1 for other in range(4)])
        for axis, size in enumerate(sizes)
    ]


def _flash(**arguments: Any) -> Tensors:
    return dict(
        zip(("out", "lse", "max_logits"), foveal.flash_attn_func(**arguments, return_lse=True), strict=False)
    )


def _plain(trial: Trial) -> Shares:
    return trial.compare(_flash, flash_formula, flash_inputs(trial, 64))


def _causal(trial: Trial, widths: tuple[int, int], **options: Any) -> Shares:
    formula = partial(flash_formula, visible=ahead(trial) <= 0)
    return trial.compare(partial(_flash, causal=True, **options), formula, flash_inputs(trial, *widths))


def _window(trial: Trial) -> Shares:
    inputs = flash_inputs(trial) | {"learnable_sink": 3 + trial.normal(_HEADS)}
    visible = (ahead(trial) >= -70) & (ahead(trial) <= 9)
    formula = partial(flash_formula, visible=visible, change=lambda scores: 2 * torch.tanh(scores / 2))
    return trial.compare(partial(_flash, window_size=(70, 9), softcap=2.0), formula, inputs)


def _alibi(trial: Trial) -> Shares:
    slopes = 4.0 ** -torch.arange(1, _HEADS + 1, device=trial.device)
    formula = partial(
        flash_formula, change=lambda scores: scores - slopes[:, None, None] * ahead(trial).abs()
    )
    return trial.compare(partial(_flash, alibi_slopes=slopes), formula, flash_inputs(trial))


def packed_offsets(trial: Trial) -> Tensor:
    return trial.offsets(0, *LENGTHS).cumsum(0, dtype=torch.int32)


def _packed(trial: Trial) -> Shares:
    offsets, visible = packed_offsets(trial), Documents(LENGTHS, trial.device).causal

    def function(q: Tensor, k: Tensor, v: Tensor) -> Tensors:
        out, lse = foveal.flash_attn_varlen_func(
            q[0], k[0], v[0], offsets, offsets, causal=True, return_lse=True
        )
        return {"out": out[None], "lse": lse[None]}

    inputs = {name: trial.normal(1, sum(LENGTHS), _HEADS, 128) for name in "qkv"}
    return trial.compare(function, partial(flash_formula, visible=visible), inputs)


def _backward(trial: Trial) -> Shares:
    inputs = flash_inputs(trial)
    (q, k, v), results, dout = inputs.values(), _flash(**inputs), trial.normal(*inputs["q"].shape)
    grads = foveal.flash_attn_backward(dout, q, k, v, results["out"], results["lse"])
    results |= dict(zip(("dq", "dk", "dv"), grads[:3], strict=True))
    return trial.expect(flash_formula, inputs, {"out": dout}).shares(results)


def _merged(trial: Trial) -> Shares:
    def function(q: Tensor, k: Tensor, v: Tensor) -> Tensors:
        parts = [_flash(q=q, k=k[:, keys], v=v[:, keys]) for keys in (slice(100), slice(100, None))]
        out, lse = foveal.merge_attention([x["out"] for x in parts], [x["lse"] for x in parts])
        return {"out": out, "lse": lse}

    return trial.compare(function, flash_formula, flash_inputs(trial))


def _as_in_pytorch(trial: Trial) -> Shares:
    def function(**inputs: Tensor) -> Tensors:
        q, k, v = (x.transpose(1, 2) for x in inputs.values())
        out = foveal.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return {"out": out.transpose(1, 2)}

    def formula(**arguments: Any) -> Tensors:
        return {"out": flash_formula(**arguments, visible=ahead(trial) <= _QUERIES - _KEYS)["out"]}

    return trial.compare(function, formula, flash_inputs(trial))


def _masked(trial: Trial, build: Callable[[Trial], tuple[foveal.Mask, Tensor]]) -> Shares:
    mask, visible = build(trial)
    shares = trial.compare(
        partial(_flash, mask=mask), partial(flash_formula, visible=visible), flash_inputs(trial)
    )
    return shares | {
        "to_dense": 0.0 if torch.equal(mask.to_dense(), visible.expand(mask.shape)) else math.inf
    }


def _of_function(trial: Trial, by_flex_attention: bool = False) -> tuple[foveal.Mask, Tensor]:
    prefix, document = trial.offsets(0, 140), torch.arange(_KEYS, device=trial.device) // 100

    def mask_mod(b: Any, h: Any, q: Any, k: Any) -> Any:
        return (k < prefix[b]) | ((document[q] == document[k]) & (k + h < q))

    if by_flex_attention:
        from torch.nn.attention.flex_attention import create_block_mask

        blocks = create_block_mask(mask_mod, _BATCH, _HEADS, _QUERIES, _KEYS, device=trial.device)
        mask = foveal.Mask.from_block_mask(blocks)
    else:
        mask = foveal.Mask.from_function(
            mask_mod, _QUERIES, _KEYS, batch=_BATCH, heads=_HEADS, device=trial.device
        )
    return mask, mask_mod(*_coordinates(trial))


def _of_ranges(trial: Trial) -> tuple[foveal.Mask, Tensor]:
    starts, ends = trial.integers(_KEYS, 2, _QUERIES, 2)
    keys = torch.arange(_KEYS, device=trial.device)
    visible = ((keys >= starts[..., None]) & (keys < ends[..., None])).any(1)
    return foveal.Mask.from_ranges(starts, ends, _KEYS), visible


def _of_blocks(trial: Trial) -> tuple[foveal.Mask, Tensor]:
    blocks, (_, _, q, k) = trial.integers(3, 1, _HEADS, 3, 5) > 0, _coordinates(trial)
    return foveal.Mask.from_blocks(blocks, 64, _QUERIES, _KEYS), blocks[..., q[0, 0] // 64, k[0, 0] // 64]


def _of_pairs(trial: Trial) -> tuple[foveal.Mask, Tensor]:
    visible = trial.integers(2, _BATCH, 1, _QUERIES, _KEYS) > 0
    return foveal.Mask.from_dense(visible), visible


def _bias(trial: Trial) -> Shares:
    def formula(bias: Tensor, **inputs: Any) -> Tensors:
        return flash_formula(**inputs, change=bias.add, with_maxima=True)

    inputs = flash_inputs(trial) | {"bias": hide(trial.normal(_HEADS, _QUERIES, _KEYS), ahead(trial) % 7 > 0)}
    return trial.compare(partial(_flash, return_max_logits=True), formula, inputs)


def _score_mod(trial: Trial) -> Shares:
    def score_mod(table: Tensor, gain: Tensor, score: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        return score * gain[b, q] + table[h, (q - k).abs()]

    def function(table: Tensor, gain: Tensor, **inputs: Any) -> Tensors:
        return _flash(**inputs, score_mod=partial(score_mod, table, gain))

    def formula(table: Tensor, gain: Tensor, **inputs: Any) -> Tensors:
        return flash_formula(
            **inputs, change=lambda scores: score_mod(table, gain, scores, *_coordinates(trial))
        )

    captured = {"table": (_HEADS, _KEYS), "gain": (_BATCH, _QUERIES)}
    inputs = {name: trial.normal(*shape, dtype=torch.float32) for name, shape in captured.items()}
    return trial.compare(function, formula, flash_inputs(trial) | inputs)


def _dropout(trial: Trial) -> Shares:
    """One seed drops the same weights whatever the inputs, so values that are unit vectors reveal them."""
    inputs, rate = flash_inputs(trial), 0.25
    function = partial(_flash, dropout_p=rate, dropout_seed=trial.seed)
    (q, k, v), units = inputs.values(), torch.eye(384, dtype=trial.dtype, device=trial.device)[:_KEYS]
    outs = [
        function(q=0 * q, k=k, v=part[:, None].expand_as(v))["out"] for part in units.split(v.shape[3], 1)
    ]
    kept = torch.cat(outs, 3)[..., :_KEYS].transpose(1, 2) > 0
    deviations = abs(1 - kept.double().mean().item() - rate) / math.sqrt(rate * (1 - rate) / kept.numel())
    shares = trial.compare(function, partial(flash_formula, dropout=kept.double() / (1 - rate)), inputs)
    return shares | {"the rate of dropout": deviations / 6}


def _decoding(trial: Trial, queries: int, page: int | None = None, num_splits: int = 1) -> Shares:
    """The two sequences fill their rows of the cache to different lengths."""
    capacity, lengths = 320, trial.offsets(_KEYS, 70)
    inputs = {name: trial.normal(_BATCH, capacity, 2, 128) for name in "kv"}
    caches, table = list(inputs.values()), None
    if page is not None:
        order = torch.randperm(_BATCH * capacity // page, generator=trial.generator).to(trial.device)
        caches = [x.view(-1, page, 2, 128)[order.argsort()] for x in caches]
        table = order.view(_BATCH, -1).int()
    inputs["q"] = trial.normal(_BATCH, queries, 8, 128)
    out, lse = foveal.cached_attention(
        inputs["q"],
        caches[0],
        caches[1],
        cache_seqlens=lengths,
        block_table=table,
        causal=True,
        num_splits=num_splits,
    )
    own_keys = lengths.view(-1, 1, 1, 1) + torch.arange(-queries, 0, device=trial.device)[:, None]
    formula = partial(flash_formula, visible=torch.arange(capacity, device=trial.device) <= own_keys)
    return trial.expect(formula, inputs, {}).shares({"out": out, "lse": lse})


CHECKS: dict[str, Check] = {
    "flash attention: GQA, heads of 64": _plain,
    "flash attention: causal, heads of 128": partial(_causal, widths=(128, 128)),
    "flash attention: causal, heads of 256": partial(_causal, widths=(256, 256)),
    "flash attention: deterministic, heads of 192/128": partial(
        _causal, widths=(192, 128), deterministic=True
    ),
    "flash attention: window, softcap, sink": _window,
    "flash attention: ALiBi": _alibi,
    "flash attention: packed": _packed,
    "flash attention: flash_attn_backward": _backward,
    "flash attention: merge_attention": _merged,
    "flash attention: scaled_dot_product_attention": _as_in_pytorch,
    "flash attention: bias, maximum logits": _bias,
    "flash attention: score_mod": _score_mod,
    "flash attention: dropout": _dropout,
    "mask: from_function": partial(_masked, build=_of_function),
    "mask: from_block_mask": partial(_masked, build=partial(_of_function, by_flex_attention=True)),
    "mask: from_ranges": partial(_masked, build=_of_ranges),
    "mask: from_blocks": partial(_masked, build=_of_blocks),
    "mask: from_dense": partial(_masked, build=_of_pairs),
    "decoding: one query": partial(_decoding, queries=1),
    "decoding: paged, split keys": partial(_decoding, queries=3, page=16, num_splits=3),
}
