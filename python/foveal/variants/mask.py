"""`Mask`: which keys each query sees, planned once for any number of attention calls."""

import dataclasses
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foveal.ops import mask as ops
from foveal.ops._operator import check_count
from foveal.ops._pairs import has_values
from foveal.torch_internals import assert_on_device, mark_length_dynamic
from foveal.variants import mask_pictures
from foveal.variants.tracing import MaskMod, trace_mask
from foveal.variants.tracing_values import OtherDeviceError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from torch.nn.attention.flex_attention import BlockMask

_LONGEST_BLOCK = 2**30  # No sequence is longer.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mask:
    """Which keys each query sees. Build one with a `from_` method, and pass it to `flash_attn_func`.

    Building sorts the tiles of 64 queries by 128 keys into empty, full and partial ones, and stores a bit for
    each pair of the partial ones. One mask then serves any number of calls and layers. It is a snapshot: a
    later change to a tensor that it was built from changes nothing. It can be pickled and copied, and a
    compiled function takes new masks of one shape without recompiling.

    Building waits for the GPU once, to learn how many tiles are partial. With `max_partial_tiles`, which
    every constructor takes, it does not wait, and can be captured in a CUDA graph. That bound costs 2 KiB for
    each tile, over all batches and heads that differ. If it is too low, an assertion fails on the device.

    Example:
        ```python
        import torch, foveal

        document = torch.arange(300) // 100
        mask = foveal.Mask.from_function(
            lambda b, h, q, k: (k <= q) & (document[q] == document[k]), 300, 300, device="cpu"
        )
        print(mask)
        assert mask.to_dense().sum() == 3 * 5050
        ```
    """

    _cells: Tensor
    _bits: Tensor
    # These two have no elements. As sizes of tensors, their numbers can be dynamic in a compiled function.
    _seen_tiles: Tensor
    _shape: Tensor

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling():
            for tensor in (self._bits, self._seen_tiles):
                if type(tensor) is Tensor:
                    mark_length_dynamic(tensor)

    @classmethod
    def from_function(
        cls,
        mask_mod: MaskMod,
        q_len: int,
        k_len: int,
        *,
        batch: int | None = None,
        heads: int | None = None,
        device: torch.device | str | int | None = None,
        max_partial_tiles: int | None = None,
    ) -> "Mask":
        """The mask of a function in the manner of FlexAttention's `mask_mod`.

        Most tiles are decided from the least and the largest values that the function reads in them, without
        evaluating their pairs. New lengths and new captured values compile nothing.

        Args:
            mask_mod: `mask_mod(b, h, q, k)` is True if query `q` of sequence `b` and query head `h` sees key
                `k`. All four are integer tensors that count from 0. It may read captured tensors.
            q_len: The number of queries.
            k_len: The number of keys.
            batch: The number of sequences, or None for one mask that all share. A function that then reads
                `b` sees 0, with a warning that `batch=1` avoids.
            heads: Likewise for the query heads and `h`.
            device: Where the mask lives. By default that is where the captured tensors are or, if there are
                none, on the GPU if there is one.
            max_partial_tiles: A bound that avoids waiting for the GPU; see `Mask`.

        Example:
            ```python
            import torch, foveal

            prefix = torch.tensor([2, 5])
            mask = foveal.Mask.from_function(
                lambda b, h, q, k: (k <= q) | (k < prefix[b]), 8, 8, batch=2, device="cpu"
            )
            assert mask.to_dense()[:, 0, 0].sum(-1).tolist() == [2, 5]
            ```
        """
        shape = _checked_shape(batch, heads, q_len, k_len)
        return cls._plan(shape, max_partial_tiles, _traced(mask_mod, shape, batch, heads, device))

    @classmethod
    def from_ranges(
        cls, starts: Tensor, ends: Tensor, k_len: int, *, max_partial_tiles: int | None = None
    ) -> "Mask":
        """Each query sees the union of n half-open ranges of keys.

        Args:
            starts: int32 or int64, `[Sq, n]` or `[B, Sq, n]`: the first key of each range.
            ends: The same, one past its last key. Ranges are clamped to the keys. They may overlap, and one
                whose end is not above its start is empty.
            k_len: The number of keys.
            max_partial_tiles: A bound that avoids waiting for the GPU; see `Mask`.

        Example:
            ```python
            import torch, foveal

            # Each query sees key 0, and a window that ends at itself.
            q = torch.arange(6, dtype=torch.int32)
            starts = torch.stack([torch.zeros_like(q), q - 1], dim=1)
            ends = torch.stack([torch.ones_like(q), q + 1], dim=1)
            mask = foveal.Mask.from_ranges(starts, ends, 6)
            assert mask.to_dense()[0, 0, 4].tolist() == [True, False, False, True, True, False]
            ```
        """
        for name, tensor in (("starts", starts), ("ends", ends)):
            _check_tensor(name, tensor, (torch.int32, torch.int64), (2, 3), "[Sq, n] or [B, Sq, n]")
        if starts.shape != ends.shape:
            raise ValueError(f"ends has shape {list(ends.shape)}; starts has {list(starts.shape)}")
        if starts.dim() == 2:
            starts, ends = starts[None], ends[None]
        shape = _checked_shape(starts.shape[0], None, starts.shape[1], k_len)
        starts, ends = [x if x.dtype == torch.int32 else x.clamp(0, shape[3]).int() for x in (starts, ends)]
        return cls._plan(shape, max_partial_tiles, {"starts": starts, "ends": ends})

    @classmethod
    def from_blocks(
        cls,
        blocks: Tensor,
        block_size: int | tuple[int, int],
        q_len: int,
        k_len: int,
        *,
        max_partial_tiles: int | None = None,
    ) -> "Mask":
        """A query sees a key if the entry of their block is True.

        Args:
            blocks: bool `[B or 1, H or 1, ceil(q_len / block_size), ceil(k_len / block_size)]`.
            block_size: Any positive integer, or one for the queries and one for the keys. Blocks that are
                multiples of 64 by 128 leave no tile partial.
            q_len: The number of queries. The last block may be shorter than the others.
            k_len: The number of keys.
            max_partial_tiles: A bound that avoids waiting for the GPU; see `Mask`.

        Example:
            ```python
            import torch, foveal

            diagonal = torch.eye(3, dtype=torch.bool)[None, None]
            mask = foveal.Mask.from_blocks(diagonal, 4, 10, 10)
            assert mask.to_dense().sum() == 4 * 4 + 4 * 4 + 2 * 2
            ```
        """
        _check_tensor("blocks", blocks, (torch.bool,), (4,), "[B or 1, H or 1, query blocks, key blocks]")
        shape = _checked_shape(blocks.shape[0], blocks.shape[1], q_len, k_len)
        return cls._plan(shape, max_partial_tiles, _block_rule(blocks, _block_sizes(block_size)))

    @classmethod
    def from_dense(cls, visible: Tensor, *, max_partial_tiles: int | None = None) -> "Mask":
        """The mask of a boolean for each pair. It is the one constructor that must read them all.

        Args:
            visible: bool `[B or 1, H or 1, Sq, Sk]`, True where a query sees a key.
            max_partial_tiles: A bound that avoids waiting for the GPU; see `Mask`.

        Example:
            ```python
            import torch, foveal

            visible = torch.rand(2, 1, 70, 200) < 0.5
            assert torch.equal(foveal.Mask.from_dense(visible).to_dense(), visible)
            ```
        """
        _check_tensor("visible", visible, (torch.bool,), (4,), "[B or 1, H or 1, Sq, Sk]")
        return cls._plan(_checked_shape(*visible.shape), max_partial_tiles, _block_rule(visible, (1, 1)))

    @classmethod
    def from_block_mask(
        cls,
        block_mask: "BlockMask",
        *,
        batch: int | None = None,
        heads: int | None = None,
        max_partial_tiles: int | None = None,
    ) -> "Mask":
        """The pairs that lie in a block of FlexAttention's `BlockMask`, and that its `mask_mod` allows.

        `from_function` gives the same mask sooner than `create_block_mask` and this method do.

        Args:
            block_mask: Its `mask_mod` is applied to all its blocks, the full ones too.
            batch: The number of sequences, if they share the blocks but `mask_mod` depends on `b`.
            heads: Likewise for the query heads and `h`.
            max_partial_tiles: A bound that avoids waiting for the GPU; see `Mask`.

        Example:
            ```python
            import foveal
            from torch.nn.attention.flex_attention import create_block_mask

            causal = create_block_mask(lambda b, h, q, k: k <= q, None, None, 200, 200, device="cpu")
            assert foveal.Mask.from_block_mask(causal).to_dense().sum() == 200 * 201 // 2
            ```
        """
        from torch.nn.attention.flex_attention import BlockMask, noop_mask  # It imports Dynamo.

        if not isinstance(block_mask, BlockMask):
            raise TypeError(f"block_mask must be FlexAttention's BlockMask, got {torch.typename(block_mask)}")
        sizes, (q_len, k_len) = _block_sizes(block_mask.BLOCK_SIZE), block_mask.seq_lengths
        blocks = _blocks_of(block_mask, ops.blocks_in(q_len, sizes[0]), ops.blocks_in(k_len, sizes[1]))
        batch = blocks.shape[0] if batch is None and blocks.shape[0] != 1 else batch
        heads = blocks.shape[1] if heads is None and blocks.shape[1] != 1 else heads
        shape = _checked_shape(batch, heads, q_len, k_len)
        if blocks.shape[0] not in (1, shape[0]) or blocks.shape[1] not in (1, shape[1]):
            raise ValueError(
                f"block_mask has [B, H] = {list(blocks.shape[:2])}; expected 1s or {list(shape[:2])}"
            )
        rule = _block_rule(blocks, sizes)
        if block_mask.mask_mod is not noop_mask:
            rule.update(_traced(block_mask.mask_mod, shape, batch, heads, blocks.device))
        return cls._plan(shape, max_partial_tiles, rule)

    @property
    def shape(self) -> torch.Size:
        """`[B or 1, H or 1, Sq, Sk]`."""
        return self._shape.shape[:4]

    @property
    def device(self) -> torch.device:
        """Where the mask lives. Attention's queries must be there too."""
        return self._cells.device

    @property
    def density(self) -> float:
        """The share of the pairs that are visible, or 0 if there are none. It copies the mask to the host."""
        if 0 in self.shape:
            return 0.0
        queries, keys = self.shape[2:]
        return ops.count_pairs(self.arguments, queries, keys).double().mean().item() / (queries * keys)

    @property
    def arguments(self) -> tuple[Tensor, Tensor, int, int, int]:
        """`mask_cells`, `mask_bits`, `mask_queries`, `mask_keys` and `mask_seen_cells`, as the operators in
        `torch.ops.foveal` take them. What the tensors hold is private to the library."""
        shape = self._shape.shape
        return self._cells, self._bits, shape[2], shape[3], self._seen_tiles.shape[0]

    def check_fits(self, batch: int, heads: int, q_len: int, k_len: int) -> None:
        """Raises `ValueError` unless the mask can serve attention of these sizes."""
        own = self._shape.shape
        fits = (own[0] == 1 or own[0] == batch) and (own[1] == 1 or own[1] == heads)
        if not (fits and own[2] == q_len and own[3] == k_len):
            raise ValueError(
                f"mask has shape {list(self.shape)}; "
                f"expected [B or 1, H or 1, Sq, Sk] = {[batch, heads, q_len, k_len]}"
            )

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Mask":
        """The same mask on another device, without planning it again. It works as `Tensor.to` does."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"a mask moves to a device, got {torch.typename(device)}")
        cells = self._cells.to(device, non_blocking=non_blocking)
        if cells is self._cells:
            return self
        bits = self._bits.to(device, non_blocking=non_blocking)
        return Mask(cells, bits, cells.new_empty(self._seen_tiles.shape), cells.new_empty(self._shape.shape))

    def to_dense(self) -> Tensor:
        """bool `[B or 1, H or 1, Sq, Sk]`, True where a query sees a key."""
        return _viewed(ops.expand(*self.arguments), torch.bool).expand(self.shape).contiguous()

    def plot(self, batch: int = 0, head: int = 0, *, ax: "Axes | None" = None) -> "Figure":
        """Draws the mask of one sequence and head with matplotlib. Visible pairs are dark.

        A pixel of a long mask stands for a block of pairs, and is shaded by the share that are visible.

        Args:
            batch: The sequence.
            head: The query head.
            ax: The axes to draw on. By default they are those of a new figure.

        Returns:
            The figure, which `savefig` writes to a file.

        Example:
            ```python
            import foveal

            mask = foveal.Mask.from_function(lambda b, h, q, k: (q - k).abs() < 99, 900, 900, device="cpu")
            figure = mask.plot()
            ```
        """
        for name, index, size in (("batch", batch, self.shape[0]), ("head", head, self.shape[1])):
            if size != 1 and not 0 <= index < size:
                raise IndexError(f"{name} is {index}, but the mask has shape {list(self.shape)}")
        if not has_values(self._cells) or 0 in self.shape:
            raise ValueError(f"{self} has no values to plot")
        return mask_pictures.plot(self.arguments, batch, head, ax)

    def __repr__(self) -> str:
        summary = f"Mask(shape={list(self.shape)}, device='{self.device}'"
        if not has_values(self._cells) or 0 in self.shape:
            return f"{summary})"
        return f"{summary}, density={self.density:.2%})\n{mask_pictures.describe(self.arguments)}"

    @classmethod
    def _plan(cls, shape: tuple, bound: int | None, rule: dict[str, Any]) -> "Mask":
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # A mask that is cached in validation may then serve training.
                return cls._plan(shape, bound, rule)
        if bound is not None:
            bound = _integer("max_partial_tiles", bound)
            check_count("max_partial_tiles", bound)
        cells, counts = ops.plan_cells(shape[2], shape[3], **rule)
        seen = partial = cells.shape[:3].numel() * ops.blocks_in(shape[3], ops.TILE_KEYS)
        if bound is not None:
            partial = min(partial, bound)
            assert_on_device(counts[1] <= bound, "the mask has more partial tiles than max_partial_tiles")
        elif torch.compiler.is_dynamo_compiling() or has_values(counts):
            _refuse_in_capture(counts)
            seen, partial = counts.tolist()
        # A compiled function would be specialised to sizes of 0 and 1.
        seen, partial = max(seen, 2), max(partial, 2)
        bits = ops.plan_bits(cells, partial, shape[2], shape[3], **rule)
        return Mask(cells, bits, cells.new_empty(seen, 0), cells.new_empty(*shape, 0))


torch.export.register_dataclass(Mask, serialized_type_name="foveal.Mask")
torch.serialization.add_safe_globals([Mask])


def _refuse_in_capture(counts: Tensor) -> None:
    if counts.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("building a Mask waits for the GPU; to capture it, pass max_partial_tiles")


def _integer(name: str, value: Any) -> Any:
    if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
        return value
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {torch.typename(value)}")
    return int(value)


def _checked_shape(batch: Any, heads: Any, q_len: Any, k_len: Any) -> tuple:
    shape = []
    for name, size in (
        ("batch", 1 if batch is None else batch),
        ("heads", 1 if heads is None else heads),
        ("q_len", q_len),
        ("k_len", k_len),
    ):
        shape.append(_integer(name, size))
        check_count(name, shape[-1])
    ops.check_size(1, 1, shape[2], shape[3])
    return tuple(shape)


def _check_tensor(name: str, tensor: Any, dtypes: tuple, ranks: tuple, axes: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {torch.typename(tensor)}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
    if tensor.dim() not in ranks:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {axes}")


def _traced(mask_mod: MaskMod, shape: tuple, batch: Any, heads: Any, device: Any) -> dict[str, Any]:
    nothing = torch.empty(1, 1, 0, dtype=torch.int64, device=device)
    if device is None:
        likeliest = "cuda" if nothing.is_cpu and torch.cuda.is_available() else nothing.device
        try:
            return _traced(mask_mod, shape, batch, heads, likeliest)
        except OtherDeviceError as error:
            return _traced(mask_mod, shape, batch, heads, error.device)
    rule = trace_mask(mask_mod, shape[2], shape[3], batch, heads, nothing.device)._asdict()
    if rule["head_ints"] is None:  # Some tensor must say where the plan goes.
        rule["head_ints"] = nothing
    return rule


def _block_sizes(block_size: Any) -> tuple:
    sizes = block_size if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    sizes = [_integer("block_size", size) for size in sizes]
    if len(sizes) != 2 or sizes[0] < 1 or sizes[1] < 1:
        raise ValueError(f"block_size is {block_size}; expected a positive integer, or two")
    return min(sizes[0], _LONGEST_BLOCK), min(sizes[1], _LONGEST_BLOCK)


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Between bool and uint8. Inductor cannot lower such a view, and fuses the conversion."""
    return tensor.to(dtype) if torch.compiler.is_compiling() else tensor.view(dtype)


def _block_rule(blocks: Tensor, sizes: tuple) -> dict[str, Any]:
    for axis in (0, 1):
        if blocks.stride(axis) == 0 and blocks.shape[axis] > 1:  # What was expanded is planned once.
            blocks = blocks.narrow(axis, 0, 1)
    return {"blocks": _viewed(blocks, torch.uint8), "query_block": sizes[0], "key_block": sizes[1]}


def _blocks_of(block_mask: "BlockMask", rows: int, columns: int) -> Tensor:
    """bool [B or 1, H or 1, rows, columns]: the blocks that either of its lists names."""
    counts = block_mask.kv_num_blocks
    if counts.dim() > 3 or counts.shape[-1] < rows:
        raise ValueError(f"kv_num_blocks has shape {list(counts.shape)}; expected [B, H, {rows}]")
    blocks = counts.new_zeros(*counts.shape, columns + 1, dtype=torch.bool)  # Unused slots name the last.
    lists = (counts, block_mask.kv_indices), (block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    for used, indices in lists:
        if used is not None and indices is not None:
            is_used = torch.arange(indices.shape[-1], device=indices.device) < used[..., None]
            named = indices.long().where(is_used & (indices >= 0), columns).clamp_max(columns)
            blocks.scatter_(-1, named, True)
    return blocks[(None,) * (4 - blocks.dim())][..., :rows, :columns]
