"""Loads the C++ library."""

import importlib.util
import os
import resource
from pathlib import Path

try:
    import torch
except (ImportError, OSError, MemoryError) as error:
    _address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if _address_space == resource.RLIM_INFINITY or isinstance(error, ModuleNotFoundError):
        raise
    raise ImportError(
        f"PyTorch did not load ({error}). Its libraries take several GiB of address space, and `ulimit -v` "
        f"allows {_address_space / 2**30:.1f}; raise that limit, and cap memory with `ulimit -d` or a cgroup"
    ) from None

# tvm_ffi asks PyTorch whether there is a GPU. The usual way to answer starts CUDA, after which no forked
# child could use it.
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
_was_set = _ASK_NVML in os.environ
os.environ.setdefault(_ASK_NVML, "1")
import tvm_ffi  # noqa: E402

if not _was_set:
    del os.environ[_ASK_NVML]


class CompileError(RuntimeError):
    """A GPU kernel did not compile. The message holds the compiler's log."""


def _cuda_folders(torch_cuda: str | None) -> list[Path]:
    """Where NVIDIA's wheels keep NVRTC and cuBLASLt. Those of PyTorch's own CUDA suit the driver."""
    layouts = {"13": ["cu13"], "12": ["cuda_nvrtc", "cublas"]}
    packages = layouts.get((torch_cuda or "").partition(".")[0], layouts["13"] + layouts["12"])
    nvidia = importlib.util.find_spec("nvidia")
    roots = (nvidia and nvidia.submodule_search_locations) or ()
    return [Path(root, package, "lib") for package in packages for root in roots]


def _load() -> tvm_ffi.Module:
    path = Path(__file__).parent / "lib" / "libfoveal_ffi.so"
    if not path.exists():
        raise ImportError(f"foveal's library is not built: {path} is missing. Run `pip install .` first.")
    tvm_ffi.register_error("foveal.CompileError", CompileError)
    tvm_ffi.register_error("foveal.OutOfMemoryError", torch.OutOfMemoryError)
    module = tvm_ffi.load_module(path)

    for folder in _cuda_folders(torch.version.cuda):
        module.add_library_directory(str(folder))
    return module


library = _load()
