"""FlashAttention-2's `bert_padding`: from a padded batch to packed sequences, and back.

Example:
    ```python
    import torch
    from foveal.compat.flash_attn import bert_padding

    hidden, mask = torch.randn(2, 4, 8), torch.tensor([[1, 1, 1, 0], [1, 1, 0, 0]])
    tokens, indices, cu_seqlens, longest, seqused = bert_padding.unpad_input(hidden, mask)
    assert cu_seqlens.tolist() == [0, 3, 5]
    assert torch.equal(bert_padding.index_first_axis(hidden.flatten(0, 1), indices), tokens)
    assert torch.equal(bert_padding.pad_input(tokens, indices, 2, 4), hidden * mask[..., None])

    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])  # two sequences in the first row
    cu_seqlens = bert_padding.unpad_input_for_concatenated_sequences(hidden, lengths)[2]
    assert cu_seqlens.tolist() == [0, 1, 3, 7]
    ```
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows `indices` of `input`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows `indices` of `input`, and `input` itself."""
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, but for `values` in the rows `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy_(0, indices.long(), values)


def _unpad(hidden_states: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if is_kept.dim() != 2 or is_kept.shape != hidden_states.shape[:2]:
        raise ValueError(f"the mask is {list(is_kept.shape)}; expected {list(hidden_states.shape[:2])}")
    indices = is_kept.flatten().nonzero()[:, 0]
    offsets = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(pad(lengths, (1, 0)).max())
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, offsets, longest


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens that either mask marks. It waits for the GPU.

    Args:
        hidden_states: [B, S, ...].
        attention_mask: [B, S], which is not 0 at real tokens.
        unused_mask: [B, S], which is not 0 at further tokens that keep their place but are not used.

    Returns:
        The tokens [T, ...], their indices among all B·S, `cu_seqlens`, the longest length, and `seqused`,
        which counts the tokens of `attention_mask` alone.
    """
    is_used = attention_mask.bool()
    is_kept = is_used if unused_mask is None else is_used | unused_mask.bool()
    return *_unpad(hidden_states, is_kept, is_kept.sum(-1)), is_used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input` without `seqused`, for rows of several sequences, whose lengths each row lists.

    Args:
        hidden_states: [B, S, ...].
        attention_mask_in_length: [B, S], the lengths of each row's sequences, and then zeros.
    """
    lengths = attention_mask_in_length
    is_kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpad(hidden_states, is_kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, and returns [batch, seqlen, ...] with zeros as padding.

    Args:
        hidden_states: [T, ...], the packed tokens.
        indices: [T], as `unpad_input` returns them.
        batch, seqlen: The sizes of the padded batch.
    """
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
