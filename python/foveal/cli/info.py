"""`foveal info`."""

import argparse
import os
import platform
import re
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from foveal.cli.common import count, format_bytes

SUMMARY = "show versions, GPUs and the kernel cache, and how to mend what is missing"

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_OPTIONAL = {"transformers": "foveal.hf", "megatron-core": "foveal.megatron"}
_OLDEST_CUDA = (12, 8)
_NEW_DRIVER = (
    "install NVIDIA's driver 580 or later and reboot; on Ubuntu, `sudo apt install nvidia-driver-580`"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kernels", action="store_true", help="list the cached kernels too")


def run(arguments: argparse.Namespace) -> int:
    import torch

    from foveal import runtime

    info = runtime.info()
    lines = [
        ("foveal", info.version),
        ("Python", platform.python_version()),
        ("PyTorch", torch.__version__),
        *((name, _optional_package(name, user)) for name, user in _OPTIONAL.items()),
        ("NVRTC", info.nvrtc_version or "not found"),
        ("cuBLASLt", info.cublas_version or "not found"),
        ("CUDA driver", info.cuda_driver_version or "not found"),
        ("CPU", f"{platform.machine()}, {count(torch.get_num_threads(), 'thread')}"),
    ]
    for index, gpu in enumerate(info.devices):
        size = f"{gpu.multiprocessors} multiprocessors, {format_bytes(gpu.memory_bytes)}"
        capability = gpu.compute_capability
        kind = f"{runtime.gpu_backend(capability)} back end" if capability >= 80 else "too old"
        lines.append((f"GPU {index}", f"{gpu.name}, sm_{capability}, {size}, {kind}"))
    if not info.devices:
        lines.append(("GPU", "none"))

    kernels = sorted(info.cached_kernels, key=lambda kernel: (kernel.arch, kernel.name))
    held = [f"{count(n, 'kernel')} for {arch}" for arch, n in Counter(k.arch for k in kernels).items()]
    total = format_bytes(sum(kernel.bytes for kernel in kernels))
    lines.append(
        ("Kernel cache", f"{info.cache_directory} ({', '.join([*held, total]) if held else 'empty'})")
    )
    if arguments.kernels:
        lines += [
            ("", f"{kernel.arch}  {format_bytes(kernel.bytes):>10}  {kernel.name}") for kernel in kernels
        ]
    for problem, remedy in _problems(info, torch.version.cuda):
        lines += [("Problem", problem), ("  to mend it", remedy)]

    for label, value in lines:
        print(f"{label:14}{value}")
    return 0


def _optional_package(name: str, user: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return f'not installed; for {user}, `pip install "{_requirement(name)}"`'


def _requirement(name: str) -> str:
    """With the versions that foveal declares, unless it runs from a checkout."""
    try:
        declared = metadata.requires("foveal") or []
    except metadata.PackageNotFoundError:
        declared = []
    return next((each.partition(";")[0].strip() for each in declared if re.match(f"{name}[<>]", each)), name)


def _problems(info: Any, torch_cuda: str | None) -> Iterator[tuple[str, str]]:
    """What would stop or slow a GPU call or `foveal precompile`, each with its remedy."""
    has_gpu = bool(info.devices) or _has_nvidia_card()
    if has_gpu and not info.devices:
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            hidden = os.environ["CUDA_VISIBLE_DEVICES"]
            yield f"CUDA_VISIBLE_DEVICES is {hidden!r}, and no GPU is visible", "`unset CUDA_VISIBLE_DEVICES`"
        else:
            in_container = "; start a container with `docker run --gpus all`"
            yield "this machine has an NVIDIA GPU, but no driver answers", _NEW_DRIVER + in_container
    driver = info.cuda_driver_version
    if driver is not None and _release(driver) < _OLDEST_CUDA:
        yield f"the driver is for CUDA {driver}, and foveal needs 12.8 or later", _NEW_DRIVER
    needs_12 = driver is not None and _OLDEST_CUDA <= _release(driver) < (13, 0)
    reinstall = f'`pip install --force-reinstall "{_requirement("torch")}"`'
    if needs_12:
        reinstall = reinstall[:-1] + " --index-url https://download.pytorch.org/whl/cu128`"
    if info.devices and all(gpu.compute_capability < 80 for gpu in info.devices):
        yield "foveal needs a GPU of compute capability 8.0 (Ampere) or later", "use such a GPU, or the CPU"
    if has_gpu and (torch_cuda is None or _release(torch_cuda) < _OLDEST_CUDA):
        built = "without CUDA" if torch_cuda is None else f"for CUDA {torch_cuda}"
        yield f"PyTorch was built {built}, and foveal needs a build for CUDA 12.8 or later", reinstall
    elif needs_12 and torch_cuda is not None and _release(torch_cuda) >= (13, 0):
        problem = f"PyTorch was built for CUDA {torch_cuda}, and the driver is for {driver}"
        yield problem, f"{reinstall}, or {_NEW_DRIVER}"
    else:
        yield from _problems_of_libraries(info, torch_cuda, needs_12)
    folder = info.cache_directory.absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        problem = f"{nearest} is no writable folder, so each process compiles what the cache lacks"
        yield problem, "`export FOVEAL_CACHE_DIR=FOLDER`, with a folder of your own"


def _problems_of_libraries(info: Any, torch_cuda: str | None, needs_12: bool) -> Iterator[tuple[str, str]]:
    """Those that a suitable PyTorch has not mended."""
    is_12 = needs_12 or (torch_cuda or "").startswith("12.")
    release = torch_cuda or ("12.8" if is_12 else "13.0")
    nvrtc = f'`pip install "nvidia-cuda-nvrtc{"-cu12" if is_12 else ""}=={max(release, "12.8")}.*"`'
    if info.nvrtc_version is None:
        yield "NVRTC 12.8 or later, which compiles the GPU kernels, is missing", nvrtc
    elif needs_12 and _release(info.nvrtc_version) >= (13, 0):
        yield f"the driver cannot load what NVRTC {info.nvrtc_version} compiles", nvrtc
    if info.devices and info.cublas_version is None:
        problem = "cuBLASLt, on which the layers' matrix products run, is missing"
        yield problem, f'`pip install "{"nvidia-cublas-cu12" if is_12 else "nvidia-cublas==13.*"}"`'
    if _lacks_cudnn(info):
        problem = "cuDNN 9.19 or later is missing, so dense attention runs on the slower portable kernels"
        yield problem, f'`pip install "nvidia-cudnn-cu{12 if is_12 else 13}>=9.19,<10"`'


def _lacks_cudnn(info: Any) -> bool:
    from foveal import runtime

    kinds = {gpu.compute_capability for gpu in info.devices} & {100, 103}
    is_default = not os.environ.get("FOVEAL_GPU_BACKEND")
    return is_default and any(runtime.gpu_backend(kind) != "cudnn" for kind in kinds)


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


def _has_nvidia_card() -> bool:
    """It needs no driver. A display controller has the class 03."""
    try:
        kinds = [
            [(card / name).read_text() for name in ("vendor", "class")] for card in _PCI_DEVICES.iterdir()
        ]
    except OSError:
        return False
    return any(vendor.startswith("0x10de") and kind.startswith("0x03") for vendor, kind in kinds)
