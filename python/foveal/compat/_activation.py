"""Puts foveal behind PyTorch's own attention functions. See docs/guides/pytorch.md.

`aten.scaled_dot_product_attention` gets a kernel that runs before PyTorch chooses a back end, so it also
serves what PyTorch's FlashAttention does not take, such as masks. The operators of that back end get kernels
too, for what calls them directly: `varlen_attn`, `CausalBias`, nested tensors and DTensors.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention

from foveal.compat._sdpa import scaled_dot_product_attention
from foveal.compat.flash_attn import _passes
from foveal.torch_internals import (
    ATEN_FLASH_OPERATORS,
    disable_compile,
    forget_dispatch,
    is_exporting,
    is_ordinary,
    is_transformed,
)

_NAME = "foveal"
_CACHE_TAG = "+foveal"
_WIDEST_HEAD = 512
_DTYPES = {"CPU": (torch.bfloat16, torch.float16, torch.float32), "CUDA": (torch.bfloat16, torch.float16)}
_SDPA = torch.ops.aten.scaled_dot_product_attention.default

_replaced: list[str] = []  # the implementation that was active before, if there was one
_reported: set[str] = set()


def activate() -> None:
    """Makes PyTorch's `scaled_dot_product_attention` and `varlen_attn` run on foveal, in the whole process.

    Call it before the first call of a compiled function. A second call changes nothing. What foveal cannot
    run, such as float32 on a GPU, goes on to PyTorch with one warning. `sdpa_kernel` still selects PyTorch's
    other back ends: foveal takes the place of `SDPBackend.FLASH_ATTENTION`, and comes first.

    Example:
        ```python
        import torch, foveal

        foveal.activate()
        layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        launched = foveal.kernel_stats().launched
        layer(torch.randn(2, 16, 64)).sum().backward()
        assert foveal.kernel_stats().launched > launched
        foveal.deactivate()
        ```
    """
    current = attention.current_flash_attention_impl()
    if current != _NAME:
        _replaced[:] = [] if current is None else [current]
        attention.activate_flash_attention_impl(_NAME)


def deactivate() -> None:
    """Undoes `activate`, if foveal is active. Do not call it between a forward and its backward.

    `activate` has an example.
    """
    if attention.current_flash_attention_impl() == _NAME:
        attention.restore_flash_attention_impl()
        if _replaced:
            attention.activate_flash_attention_impl(_replaced.pop())


class _Activation:
    """The handle that PyTorch's registry holds while foveal is active."""

    def __init__(self) -> None:
        library = torch.library.Library("aten", "IMPL")
        kernels: list[Any] = [flash_forward, flash_backward, sdpa_flash_forward, sdpa_flash_backward]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for device in _DTYPES:
                for key in (device, f"Autograd{device}"):
                    library.impl(_SDPA, disable_compile(_sdpa), key)
                for name, kernel in zip(ATEN_FLASH_OPERATORS, kernels, strict=True):
                    library.impl(name, disable_compile(kernel), device)
        self.library: Any = library
        forget_dispatch(_SDPA)
        # Where PyTorch still chooses, as for a DTensor, it prefers cuDNN on Hopper. A new order of priority
        # would not last: PyTorch sets that order itself, at its first call on a GPU.
        self.had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        # The same function now compiles to other operators, so it must not share an entry of the disk cache.
        torch.compiler.config.cache_key_tag += _CACHE_TAG

    def remove(self) -> None:
        self.library = None  # Its kernels go with it.
        forget_dispatch(_SDPA)
        torch.backends.cuda.enable_cudnn_sdp(self.had_cudnn)
        torch.compiler.config.cache_key_tag = torch.compiler.config.cache_key_tag.replace(_CACHE_TAG, "")


attention.register_flash_attention_impl(_NAME, register_fn=_Activation)


def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *more: Any, **named: Any
) -> Tensor:
    arguments: tuple = query, key, value, attn_mask, *more
    is_for_pytorch = (
        not torch.backends.cuda.flash_sdp_enabled()
        or is_exporting()  # An exported graph keeps PyTorch's operator, and runs where foveal is missing too.
        or not all(is_ordinary(tensor) for tensor in arguments[:4] if tensor is not None)
    )
    if not is_for_pytorch:
        reason = _obstacle(query, value)
        if reason is None:
            return scaled_dot_product_attention(*arguments, **named)
        if reason not in _reported:
            _reported.add(reason)
            warnings.warn(f"foveal leaves scaled_dot_product_attention to PyTorch {reason}", stacklevel=1)
    return _SDPA.decompose(*arguments, **named)


def _obstacle(query: Tensor, value: Tensor) -> str | None:
    if query.dtype not in _DTYPES["CUDA" if query.is_cuda else "CPU"]:
        return f"for {query.dtype} on {query.device.type}; use bfloat16, float16 or autocast"
    if not all(1 <= size <= _WIDEST_HEAD for size in (*query.shape[-1:], *value.shape[-1:])):
        return f"for head sizes outside 1 to {_WIDEST_HEAD}"
    if query.is_cuda and _is_before_ampere(query.device.index):
        return "on GPUs before Ampere"
    return "under torch.func and forward-mode AD" if is_transformed() else None


@functools.cache
def _is_before_ampere(index: int) -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability(index)[0] < 8


def flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    """On [B, S, H, D] or [T, H, D]. The last two arguments come from releases after PyTorch 2.11."""
    options = dropout_p, scale, is_causal, window_size_left, window_size_right, 0.0, alibi_slopes
    if cum_seq_q is not None and cum_seq_k is not None:
        out, lse, _, seed = _passes.varlen_forward(
            *(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, *options, return_debug_mask),
            block_table=block_table,
            seqused_k=seqused_k,
        )
    elif all(tensor is None for tensor in (cum_seq_q, cum_seq_k, seqused_k, block_table)):
        out, lse, _, seed = _passes.forward(query, key, value, *options, return_debug_mask)
    else:
        raise ValueError("packed sequences, seqused_k and block_table need both cum_seq_q and cum_seq_k")
    unused = seed.new_empty((), dtype=torch.uint64)
    return _laid_out_like(query, out), lse, seed.view(torch.uint64), unused, query.new_empty(0)


def flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    grads = torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
    tensors = grad_out, query, key, value, out, logsumexp, *grads, cum_seq_q, cum_seq_k
    options = dropout_p, scale, is_causal, window_size_left, window_size_right, 0.0, None
    _passes.varlen_backward(*tensors, max_q, max_k, *options, False, rng_state)
    return grads


def sdpa_flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple:
    """On [B, H, S, D]. In this operator `is_causal` aligns the last query to the last key."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    lengths: tuple[int, int] = q.shape[1], k.shape[1]
    options: tuple = dropout_p, is_causal, return_debug_mask
    out, lse, *rest = flash_forward(q, k, v, None, None, *lengths, *options, scale=scale)
    return _laid_out_like(query, out.transpose(1, 2)), lse, None, None, *lengths, *rest


def sdpa_flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    *options: Any,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """`options` are those of `flash_backward`, from `max_q` on."""
    dout, q, k, v, out = (tensor.transpose(1, 2) for tensor in (grad_out, query, key, value, out))
    grads = flash_backward(dout, q, k, v, out, logsumexp, None, None, *options, scale=scale)
    inputs = query, key, value
    return tuple(_laid_out_like(x, grad.transpose(1, 2)) for x, grad in zip(inputs, grads, strict=True))


def _laid_out_like(model: Tensor, result: Tensor) -> Tensor:
    """Compiled code expects the strides that the operator's meta kernel gives: those of `empty_like`."""
    if result.shape != model.shape or result.stride() == model.stride():
        return result
    promised = torch.empty_like(model)
    strides = zip(result.shape, promised.stride(), result.stride(), strict=True)
    return result if all(size == 1 or a == b for size, a, b in strides) else promised.copy_(result)
