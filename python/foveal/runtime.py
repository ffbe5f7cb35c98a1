"""What the library has done so far, what it finds on this machine, and compiling ahead of time."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

from foveal._library import library

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class KernelStats:
    """Counters since the process began, over every back end. An empty call changes none of them.

    Attributes:
        compiled: The GPU kernels that were compiled.
        loaded: The GPU kernels that were read from the cache on disk instead.
        launched: The kernels that were run, on the CPU or a GPU.
        scratch_bytes: All the scratch memory that was ever allocated.
    """

    compiled: int
    loaded: int
    launched: int
    scratch_bytes: int


@dataclass(frozen=True)
class CachedKernel:
    """An entry of the kernel cache: the kernel's name, its architecture (such as "sm_90a") and its size."""

    name: str
    arch: str
    bytes: int


@dataclass(frozen=True)
class DeviceProperties:
    """A GPU, as `info` lists it.

    Attributes:
        name: Its product name.
        compute_capability: Ten times the major version plus the minor one, such as 90 for Hopper.
        multiprocessors: The number of SMs.
        memory_bytes: The size of its memory.
        l2_bytes: The size of its L2 cache.
        max_shared_bytes: The most shared memory that one CTA may take.
    """

    name: str
    compute_capability: int
    multiprocessors: int
    memory_bytes: int
    l2_bytes: int
    max_shared_bytes: int


@dataclass(frozen=True)
class Info:
    """What `info` finds. A version is None if NVRTC, cuBLASLt or a working driver is missing.

    Attributes:
        version: foveal's own.
        nvrtc_version: That of the compiler of the GPU kernels.
        cuda_driver_version: The CUDA version of the driver.
        cache_directory: The folder of the kernel cache.
        cached_kernels: The kernels in it.
        devices: The GPUs.
        cublas_version: That of cuBLASLt.
    """

    version: str
    nvrtc_version: str | None
    cuda_driver_version: str | None
    cache_directory: Path
    cached_kernels: list[CachedKernel]
    devices: list[DeviceProperties]
    cublas_version: str | None = None


@dataclass(frozen=True)
class KernelReport:
    """The result of precompiling one kernel.

    Attributes:
        name: The kernel's name, with its template arguments.
        seconds: How long it took.
        cached: Whether it was in the cache already.
        registers: The registers of a thread at launch.
        spill_bytes: The bytes of registers that ptxas spilled.
        stack_bytes: The size of a thread's stack frame.
        serialized_wgmma: Whether ptxas made asynchronous GEMMs wait for one another.
    """

    name: str
    seconds: float
    cached: bool
    registers: int
    spill_bytes: int
    stack_bytes: int
    serialized_wgmma: bool


def kernel_stats() -> KernelStats:
    """Returns the counters of compilations, launches and scratch memory.

    Example:
        ```python
        import torch, foveal

        before = foveal.kernel_stats()
        foveal.flash_attn_func(*torch.randn(3, 1, 8, 2, 64))
        assert foveal.kernel_stats().launched > before.launched
        ```
    """
    return KernelStats(*library.kernel_stats())


def info() -> Info:
    """Returns the versions, the kernel cache and the GPUs that the library finds.

    Example:
        ```python
        import foveal

        print([gpu.name for gpu in foveal.runtime.info().devices])
        ```
    """
    nvrtc, driver, directory, kernels, devices, cublas = library.info()
    return Info(
        version=library.version(),
        nvrtc_version=nvrtc,
        cuda_driver_version=driver,
        cache_directory=Path(directory),
        cached_kernels=[CachedKernel(*fields) for fields in kernels],
        devices=[DeviceProperties(*fields) for fields in devices],
        cublas_version=cublas,
    )


def set_sm_margin(sms: int) -> int:
    """Makes foveal's persistent kernels leave SMs free, so that NCCL's kernels can start while they run.

    It holds for every later call in the process, backwards included. It changes no forward and no
    deterministic backward. A kernel gets at least one SM, and a CUDA graph keeps the margin of its capture.

    Args:
        sms: How many SMs stay free. At first, none do.

    Returns:
        The margin until now.

    Example:
        ```python
        import foveal

        before = foveal.runtime.set_sm_margin(8)
        assert foveal.runtime.set_sm_margin(before) == 8
        ```
    """
    if isinstance(sms, bool) or not isinstance(sms, Integral):
        raise TypeError(f"sms must be an integer, got {sms!r}")
    return int(library.set_sm_margin(int(sms)))


def gpu_backend(compute_capability: int) -> str:
    """Returns the back end of such a GPU: "hopper", "portable" or "cudnn". FOVEAL_GPU_BACKEND overrides it.

    Args:
        compute_capability: As an integer, such as 90 for 9.0.

    Example:
        ```python
        import foveal

        print(foveal.runtime.gpu_backend(80))  # an A100
        ```
    """
    if not isinstance(compute_capability, Integral):
        raise TypeError(
            f"compute_capability must be an integer, such as 90 for 9.0, got {compute_capability!r}"
        )
    return str(library.gpu_backend(compute_capability))


def precompile_norm_rope(dtype: torch.dtype, arch: str = "sm_90a") -> list[KernelReport]:
    """Caches the small kernels that layers of any size need. It needs no GPU.

    These are the norms, the rotations, the compressors, the per-token tables and context parallelism's merge.
    `dtype` and `arch` are as in `precompile_flash_attention`.

    Example:
        `reports = foveal.runtime.precompile_norm_rope(torch.bfloat16)`
    """
    return [KernelReport(*fields) for fields in library.precompile_norm_rope(dtype, arch)]


def precompile_mask_planning(arch: str = "sm_90a") -> list[KernelReport]:
    """Caches the kernels that build a `Mask` from ranges, blocks or a dense mask. It needs no GPU.

    A mask function compiles two more on its first use. `arch` is as in `precompile_flash_attention`.

    Example:
        `reports = foveal.runtime.precompile_mask_planning("sm_80")`
    """
    return [KernelReport(*fields) for fields in library.precompile_mask_planning(arch)]


def precompile_flash_attention(
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    softcap: bool = False,
    arch: str = "sm_90a",
    *,
    alibi: bool = False,
) -> list[KernelReport]:
    """Caches every kernel that dense and packed attention can launch for such inputs. It needs no GPU.

    Args:
        dtype: torch.bfloat16 or torch.float16.
        head_dim: The head size of the queries and keys.
        value_dim: The head size of the values.
        softcap: Whether the calls have a softcap.
        arch: The architecture to compile for, such as "sm_80".
        alibi: Whether the calls have ALiBi slopes.

    Returns:
        A report on each kernel.

    Example:
        `reports = foveal.runtime.precompile_flash_attention(torch.bfloat16, 128, 128)`
    """
    reports = library.precompile_flash_attention(dtype, head_dim, value_dim, softcap, arch, alibi)
    return [KernelReport(*fields) for fields in reports]


def precompile_variant_attention(
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    arch: str = "sm_90a",
    *,
    mask: bool = False,
    bias: bool = False,
    dropout: bool = False,
    max_logits: bool = False,
) -> list[KernelReport]:
    """Caches the kernels of calls that have exactly these options. It needs no GPU.

    A `score_mod` is compiled at its first call, as is any of these with a softcap or ALiBi.

    Args:
        dtype: torch.bfloat16 or torch.float16.
        head_dim: The head size of the queries and keys.
        value_dim: The head size of the values.
        arch: The architecture to compile for, such as "sm_80".
        mask: Whether the calls have a `Mask`. The same kernels serve every mask.
        bias: Whether they have a bias of this dtype for each pair, with its gradient.
        dropout: Whether they have dropout.
        max_logits: Whether they return their largest logits.

    Returns:
        A report on each kernel.

    Example:
        `reports = foveal.runtime.precompile_variant_attention(torch.bfloat16, 128, 128, mask=True)`
    """
    kind = mask, bias, dropout, max_logits
    return [
        KernelReport(*fields)
        for fields in library.precompile_variant_attention(dtype, head_dim, value_dim, *kind, arch)
    ]


def precompile_selected_attention(
    dtype: torch.dtype, head_dim: int, value_dim: int, arch: str = "sm_90a"
) -> list[KernelReport]:
    """Caches the kernels for the early tokens that a sparse `AbsorbedMLA` expands.

    The arguments are as in `precompile_flash_attention`.

    Example:
        `reports = foveal.runtime.precompile_selected_attention(torch.bfloat16, 192, 128)`
    """
    reports = library.precompile_selected_attention(dtype, head_dim, value_dim, arch)
    return [KernelReport(*fields) for fields in reports]


def precompile_sparse_attention(
    dtype: torch.dtype, head_dim: int, value_dim: int, arch: str = "sm_90a"
) -> list[KernelReport]:
    """Caches the kernels of `sparse_attention`, for any size of block and any number of heads.

    The arguments are as in `precompile_flash_attention`.

    Example:
        `reports = foveal.runtime.precompile_sparse_attention(torch.bfloat16, 128, 128)`
    """
    reports = library.precompile_sparse_attention(dtype, head_dim, value_dim, arch)
    return [KernelReport(*fields) for fields in reports]


def precompile_mla_attention(
    dtype: torch.dtype, key_dim: int, value_dim: int, arch: str = "sm_90a"
) -> list[KernelReport]:
    """Caches the kernels of `mla_attention`, sparse and dense, for any number of heads.

    `key_dim` is the width of `kv`, and `value_dim` is `v_dim`.
    `dtype` and `arch` are as in `precompile_flash_attention`.

    Example:
        `reports = foveal.runtime.precompile_mla_attention(torch.bfloat16, 576, 512)`
    """
    reports = library.precompile_mla_attention(dtype, key_dim, value_dim, arch)
    return [KernelReport(*fields) for fields in reports]


def precompile_indexer(
    dtype: torch.dtype, index_heads: int, index_dim: int, heads: int, key_dim: int, arch: str = "sm_90a"
) -> list[KernelReport]:
    """Caches the kernels of `indexer_topk` and `indexer_loss`.

    `index_heads` and `index_dim` are the number and the width of the indexer's heads, and `heads` and
    `key_dim` those of the attention's. `dtype` and `arch` are as in `precompile_flash_attention`.

    Example:
        `reports = foveal.runtime.precompile_indexer(torch.bfloat16, 64, 128, 128, 576)`
    """
    reports = library.precompile_indexer(dtype, index_heads, index_dim, heads, key_dim, arch)
    return [KernelReport(*fields) for fields in reports]
