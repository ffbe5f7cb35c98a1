"""A kernel that keeps some SMs to itself, as NCCL's kernels do while they overlap with attention."""

import ctypes
import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

START_SECONDS = 5.0

# Each CTA asks for all the shared memory of an SM, so no other CTA can run beside it. The flags are in pinned
# host memory: the host reads and writes them without waiting for any stream.
SOURCE = r"""
__device__ unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void hold(volatile int* release, volatile int* running, unsigned long long limit) {
  const unsigned long long start = nanoseconds();
  running[blockIdx.x] = 1;
  __threadfence_system();
  while (*release == 0 && nanoseconds() - start < limit) __nanosleep(100000);
  running[blockIdx.x] = 0;
}
"""


@contextmanager
def holding(sms: int, device: torch.device, limit_seconds: float) -> Iterator[None]:
    """Holds `sms` SMs from another stream, and raises unless they were held throughout the block.

    The kernel ends by itself after `limit_seconds`. Until then, anything that waits for the whole device
    waits for it too, so the block must synchronise only its own stream.
    """
    torch.cuda.synchronize(device)
    release, running = (torch.zeros(size, dtype=torch.int32, pin_memory=True) for size in (1, sms))
    stream = torch.cuda.Stream(device)
    _launch(stream, release, running, limit_seconds)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not running.all():
            if time.monotonic() > deadline:
                raise RuntimeError(f"the kernel that should hold {sms} SMs got only {int(running.sum())}")
            time.sleep(1e-3)
        yield
        if not running.all():
            raise RuntimeError(
                f"the kernel that held {sms} SMs reached its limit of {limit_seconds:.1f} s before the calls "
                "ended, so one of them waits for the whole device or needs every SM"
            )
    finally:
        release.fill_(1)
        stream.synchronize()


def pause(seconds: float, device: torch.device) -> None:
    """Keeps the current stream waiting, so that the host can queue work ahead of the GPU."""
    release, running = torch.zeros(2, 1, dtype=torch.int32, device=device)
    _launch(torch.cuda.current_stream(device), release, running, seconds)


def _launch(stream: torch.cuda.Stream, release: torch.Tensor, running: torch.Tensor, seconds: float) -> None:
    """There is a CTA for each flag of `running`."""
    from cuda.bindings import driver

    kernel, shared_bytes = _load(stream.device.index)
    values = (release.data_ptr(), running.data_ptr(), int(seconds * 1e9))
    arguments = values, (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_ulonglong)
    grid, block = (len(running), 1, 1), (1, 1, 1)
    _result(driver.cuLaunchKernel(kernel, *grid, *block, shared_bytes, stream.cuda_stream, arguments, 0))


def compile_holder(compute_capability: int) -> bytes:
    """The kernel's cubin. It needs no GPU."""
    from cuda.bindings import nvrtc

    program = _result(nvrtc.nvrtcCreateProgram(SOURCE.encode(), b"hold.cu", 0, [], []))
    try:
        _result(nvrtc.nvrtcCompileProgram(program, 1, [f"-arch=sm_{compute_capability}".encode()]))
        cubin = bytearray(_result(nvrtc.nvrtcGetCUBINSize(program)))
        _result(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(cubin)


@functools.cache
def _load(index: int) -> tuple[Any, int]:
    """The kernel, and the most shared memory that one of its CTAs can have."""
    from cuda.bindings import driver

    gpu: Any = torch.cuda.get_device_properties(index)
    module = _result(driver.cuModuleLoadData(compile_holder(10 * gpu.major + gpu.minor)))
    kernel = _result(driver.cuModuleGetFunction(module, b"hold"))
    shared_bytes = gpu.shared_memory_per_block_optin
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _result(driver.cuFuncSetAttribute(kernel, attribute, shared_bytes))
    return kernel, shared_bytes


def _result(returned: tuple[Any, ...]) -> Any:
    """CUDA's bindings return a status, and then the result if there is one."""
    status, *results = returned
    if status != 0:
        raise RuntimeError(f"the kernel that holds SMs failed with {status.name}")
    return results[0] if results else None
