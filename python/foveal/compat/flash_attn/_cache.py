"""FlashAttention's key-value caches. Nothing here waits for the GPU.

Few queries read a cache in place. Many are faster on the kernels of training, even if those need a copy.
"""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal.compat.flash_attn._sequences import Sequences
from foveal.compat.flash_attn.rotary import check_tables
from foveal.decoding import Rotation, cached_attention, step_cache
from foveal.flash_attention import flash_attn_func
from foveal.torch_internals import assert_on_device

_WIDEST_HEAD = 256  # of `cached_attention`
_FEW_QUERIES = 32  # in an average sequence
_ROWS_WORTH_A_COPY = 512  # pairs of a query and a head, for each key head


def _check_ints(name: str, tensor: Any, rank: int, batch: int | None, device: torch.device) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype != torch.int32:
        kind = tensor.dtype if isinstance(tensor, Tensor) else torch.typename(tensor)
        raise TypeError(f"{name} must be an int32 tensor, got {kind}")
    if tensor.dim() != rank or (batch is not None and tensor.shape[0] != batch):
        expected = f"{'B' if batch is None else batch}{', pages' * (rank - 1)}"
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{expected}]")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device}")


def _check_caches(k: Any, v: Any) -> None:
    if not (isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise TypeError(f"the caches must be tensors, got {torch.typename(k)} and {torch.typename(v)}")
    if k.dim() != 4 or k.shape[:3] != v.shape[:-1]:
        raise ValueError(
            f"the caches have shapes {list(k.shape)} and {list(v.shape)}; expected [rows or pages, tokens, "
            "Hk, D] and the same but for D"
        )


def _check_pages(name: str, table: Tensor, k: Tensor, lengths: Tensor | None) -> None:
    """The entries past a sequence's length may hold anything."""
    is_wrong = (table < 0) | (table >= k.shape[0])
    if lengths is not None:
        is_wrong &= torch.arange(table.shape[1], device=table.device) * k.shape[1] < lengths[:, None]
        assert_on_device((lengths <= table.shape[1] * k.shape[1]).all(), f"{name} has too few pages")
    assert_on_device(~is_wrong.any(), f"{name} names a page that the cache does not have")


def _check_padding(padding: Tensor, appended_at: Any) -> None:
    is_right = padding >= 0
    if appended_at is not None:  # Keys that land in the padding would be hidden.
        is_right &= padding <= appended_at
    assert_on_device(
        is_right.all(), "cache_leftpad must not be negative, nor exceed cache_seqlens when keys are appended"
    )


def _gather(table: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    pages = table.clamp(0, k.shape[0] - 1)
    keys = k[pages].flatten(1, 2)
    return keys, keys if v is k else v[pages].flatten(1, 2)


def gather_pages(
    name: str, table: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Copies the pages of each sequence into a row of [B, pages * page size, Hk, D]."""
    _check_caches(k, v)
    if lengths is not None:
        _check_ints("the keys' lengths", lengths, 1, None, k.device)
    _check_ints(name, table, 2, None if lengths is None else lengths.shape[0], k.device)
    _check_pages(name, table, k, lengths)
    return _gather(table, k, v)


def _batch_of(q: Tensor, cu_seqlens_q: Tensor | None) -> int:
    return q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1


def attend_to_pages(
    qkv: tuple[Tensor, Tensor, Tensor],
    table: Tensor,
    lengths: Tensor | None,
    cu_seqlens_q: Tensor | None,
    window: tuple[Any, Any],
    options: dict[str, Any],
) -> tuple[Tensor, Tensor] | None:
    """For the functions of training. It returns None if the call needs `gather_pages` instead."""
    q, k, v = qkv
    floats = *qkv, *options.values()
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in floats):
        return None
    _check_caches(k, v)
    cache = Cache(k, v, lengths, None, None, table)
    if not isinstance(q, Tensor) or q.dim() < 3 or not cache.suits(q, cu_seqlens_q):
        return None
    cache.step(q, None, None, Rotation(), cu_seqlens_q, options=options)
    return cache.attend(q, cu_seqlens_q, window, options)


@dataclass
class Cache:
    """The caller's tensors, by FlashAttention-2's names."""

    k: Tensor
    v: Tensor
    cache_seqlens: Any
    cache_batch_idx: Tensor | None
    cache_leftpad: Tensor | None
    block_table: Tensor | None

    def step(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        rotation: Rotation,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k_new: Tensor | None = None,
        *,
        options: dict[str, Any],
    ) -> Tensor:
        """Rotates, appends `k` and `v`, and returns the queries. `cache_seqlens` then counts the new keys.

        `options` are those of the attention that follows. If it would refuse them, nothing is appended.
        """
        if not isinstance(q, Tensor):
            raise TypeError(f"q must be a tensor, got {torch.typename(q)}")
        Sequences.check("q", q, cu_seqlens_q, None)
        batch = _batch_of(q, cu_seqlens_q)
        self._check(q, batch)
        appends = k is not None or v is not None
        if appends:
            self._check_new(k, v, cu_seqlens_k_new, batch)
            self._rehearse(q, batch, options)
        if rotation.cos is not None or rotation.sin is not None:
            if not appends:
                raise ValueError("rotary_cos and rotary_sin need new keys, k and v")
            check_tables(rotation.cos, rotation.sin, q)
            if rotation.starts is not None:
                _check_ints("rotary_seqlens", rotation.starts, 1, batch, q.device)

        old = self.capacity if self.cache_seqlens is None else self.cache_seqlens
        known = None  # the new length, if the host knows it
        if not isinstance(old, Tensor) and (k is None or cu_seqlens_k_new is None):
            known = old + (0 if k is None else k.shape[1])
            if old < 0 or known > self.capacity:
                raise ValueError(
                    "cache_seqlens must not be negative, and with the new keys must fit into the cache; it "
                    f"is {old}, and the cache holds {self.capacity}"
                )
        if self.cache_leftpad is not None:
            _check_padding(self.cache_leftpad, old if appends else None)
        self.cache_seqlens = known
        if appends or known is None or not self._has_plain_rows():
            tables = self._per_sequence(old, batch), self.cache_batch_idx, self.block_table
            q, lengths = step_cache(
                (q, k, v), (cu_seqlens_q, cu_seqlens_k_new), (self.k, self.v), tables, rotation
            )
            if known is None:
                self.cache_seqlens = lengths
        return q

    def suits(self, q: Tensor, cu_seqlens_q: Tensor | None) -> bool:
        """Whether `attend` is the better way for these queries. The other is `as_sequences`."""
        if max(self.k.shape[3], self.v.shape[3]) > _WIDEST_HEAD:
            return False
        batch, tokens = _batch_of(q, cu_seqlens_q), q.shape[:-2].numel()
        if self._has_plain_rows():
            return not self._is_dense() and tokens <= _FEW_QUERIES * batch
        return (
            tokens <= max(_FEW_QUERIES, _ROWS_WORTH_A_COPY * self.k.shape[2] // max(q.shape[-2], 1)) * batch
        )

    def attend(
        self, q: Tensor, cu_seqlens_q: Tensor | None, window: tuple[Any, Any], options: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """After `step`. The options are those of `flash_attn_func`."""
        return cached_attention(
            *(q, self.k, self.v),
            cache_seqlens=self._per_sequence(self.cache_seqlens, _batch_of(q, cu_seqlens_q)),
            cache_leftpad=self.cache_leftpad,
            cache_batch_idx=self.cache_batch_idx,
            block_table=self.block_table,
            cu_seqlens_q=cu_seqlens_q,
            window_size=window,
            **{name: x for name, x in options.items() if name not in ("deterministic", "return_lse")},
        )

    def as_sequences(self, q: Tensor, cu_seqlens_q: Tensor | None) -> tuple[dict[str, Tensor], tuple]:
        """After `step`: the tensors for the kernels of training, and their packing."""
        k, v, offsets, used = self._read(self.cache_seqlens, _batch_of(q, cu_seqlens_q))
        return {"q": q, "k": k, "v": v}, (cu_seqlens_q, None, offsets, used)

    def _has_plain_rows(self) -> bool:
        return self.block_table is None and self.cache_batch_idx is None

    def _is_dense(self) -> bool:
        return not isinstance(self.cache_seqlens, Tensor) and self.cache_leftpad is None

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.block_table is None else self.block_table.shape[1])

    def _per_sequence(self, lengths: Any, batch: int) -> Tensor:
        if isinstance(lengths, Tensor):
            return lengths
        return torch.full((batch,), lengths, dtype=torch.int32, device=self.k.device)

    def _check(self, q: Tensor, batch: int) -> None:
        _check_caches(self.k, self.v)
        if q.device != self.k.device or q.device != self.v.device:
            raise ValueError(f"q is on {q.device}, but the caches on {self.k.device} and {self.v.device}")
        if not torch.is_autocast_enabled(q.device.type) and not q.dtype == self.k.dtype == self.v.dtype:
            raise TypeError(f"q has dtype {q.dtype}, but the caches have {self.k.dtype} and {self.v.dtype}")
        if q.shape[-1] != self.k.shape[3] or not self.k.shape[2] or q.shape[-2] % self.k.shape[2]:
            raise ValueError(
                f"q has shape {list(q.shape)}, but k_cache has {list(self.k.shape)}; expected both to end in "
                "[heads, head size], with one head size, and with the cache's heads dividing those of q"
            )
        if q.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise TypeError(f"q has dtype {q.dtype}; expected bfloat16, float16 or, on the CPU, float32")
        for name, rows in (("cache_batch_idx", self.cache_batch_idx), ("cache_leftpad", self.cache_leftpad)):
            if rows is not None:
                _check_ints(name, rows, 1, batch, q.device)
        if self.block_table is not None:
            count = batch if self.cache_batch_idx is None else None
            _check_ints("block_table (or page_table)", self.block_table, 2, count, q.device)
        if not (self.cache_seqlens is None or isinstance(self.cache_seqlens, (int, Integral, torch.SymInt))):
            _check_ints("cache_seqlens", self.cache_seqlens, 1, batch, q.device)
        if self._has_plain_rows() and self.k.shape[0] < batch:
            raise ValueError(f"q has {batch} sequences, but the cache only {self.k.shape[0]}")

    def _check_new(self, k: Any, v: Any, offsets: Tensor | None, batch: int) -> None:
        if not (isinstance(k, Tensor) and isinstance(v, Tensor)) or self.cache_seqlens is None:
            raise ValueError("to append to the cache, pass the tensors k and v, and cache_seqlens")
        Sequences.check("k", k, offsets, None)
        for name, tensor, cache in (("k", k, self.k), ("v", v, self.v)):
            if tensor.shape != (*k.shape[:-2], *cache.shape[2:]) or _batch_of(k, offsets) != batch:
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}; expected {batch} sequences of new tokens, with "
                    f"heads of {list(cache.shape[2:])}"
                )
            if tensor.dtype != cache.dtype or tensor.device != cache.device:
                raise TypeError(
                    f"{name} is {tensor.dtype} on {tensor.device}; expected the cache's {cache.dtype} on "
                    f"{cache.device}"
                )

    def _rehearse(self, q: Tensor, batch: int, options: dict[str, Any]) -> None:
        """Has the library check a call without tokens. An ordinary step cannot fail, and saves that time."""
        numbers = options["softmax_scale"], options["softcap"]
        if (
            all(not number or 1e-30 < abs(number) < 1e38 for number in numbers)
            and options.get("alibi_slopes") is None
            and (q.dtype != torch.float32 or q.is_cpu)
        ):
            return
        q, k, v = (x.new_empty(batch, 0, *x.shape[-2:]) for x in (q, self.k, self.v))
        flash_attn_func(q, k, v, **options)

    def _read(self, lengths: Any, batch: int) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        k, v, rows = self.k, self.v, self.cache_batch_idx
        if self.block_table is not None:
            k, v = _gather(self.block_table if rows is None else self.block_table[rows], k, v)
        elif rows is None and batch != k.shape[0]:
            k, v = k[:batch], v[:batch]
        is_dense = self._is_dense()
        if is_dense and lengths != k.shape[1]:
            k, v = k[:, :lengths], v[:, :lengths]
        if rows is not None and self.block_table is None:  # Offsets can neither go back nor name a row twice.
            k, v = k[rows], v[rows]
        if is_dense:
            return k, v, None, None
        used = self._per_sequence(lengths, batch)
        if self.cache_leftpad is None:
            return k, v, None, used
        skipped = self.cache_leftpad.clamp(0, k.shape[1])
        offsets = Sequences.of("k", k, None, None).offsets + pad(skipped, (0, 1))
        return k.flatten(0, 1), v.flatten(0, 1), offsets, used - skipped
