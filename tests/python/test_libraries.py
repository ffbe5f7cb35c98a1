"""NVRTC and cuBLASLt are found in the layouts of NVIDIA's wheels for CUDA 12 and 13."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from foveal._library import _cuda_folders

PROGRAM = """
import sys, torch
torch.version.cuda = "12.6"
sys.path.append(sys.argv[1])
import foveal
print(foveal.runtime.info().cublas_version)
foveal.runtime.precompile_mask_planning("sm_90a")
"""
# It has every function that foveal imports, and only its versions mean anything.
STAND_IN = """
extern "C" int nvrtcVersion(int* major, int* minor) { *major = 12, *minor = 6; return 0; }
extern "C" unsigned long cublasLtGetVersion() { return 120604; }
"""


@pytest.mark.parametrize(
    ("cuda", "packages"),
    [("13.0", ["cu13"]), ("12.8", ["cuda_nvrtc", "cublas"]), (None, ["cu13", "cuda_nvrtc", "cublas"])],
)
def test_only_the_wheels_of_pytorch_s_own_cuda_are_searched(cuda, packages):
    pytest.importorskip("nvidia")
    assert list(dict.fromkeys(folder.parent.name for folder in _cuda_folders(cuda))) == packages


def test_the_wheels_for_12_come_before_a_loaded_13_and_an_old_nvrtc_is_named(tmp_path):
    runtime = Path(__file__).parents[2] / "src" / "runtime"
    if shutil.which("g++") is None or not runtime.exists():
        pytest.skip("needs g++ and the sources")
    imports = (runtime / "compiler.cpp").read_text() + (runtime / "cublas.hpp").read_text()
    names = [
        line.partition("(")[2][:-2] for line in imports.splitlines() if line.startswith("  FOVEAL_IMPORT")
    ]
    source = STAND_IN + "".join(f'extern "C" void {name}() {{}}\n' for name in names if name not in STAND_IN)
    for file in ("cuda_nvrtc/lib/libnvrtc.so.12", "cublas/lib/libcublasLt.so.12"):
        path = tmp_path / "nvidia" / file
        path.parent.mkdir(parents=True)
        subprocess.run(
            ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", path], input=source.encode(), check=True
        )
    environment = os.environ | {"FOVEAL_CACHE_DIR": str(tmp_path), "FOVEAL_LIBRARY_DIR": ""}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, text=True, env=environment
    )
    assert done.stdout.strip() == "12.6.4"
    assert "foveal needs NVRTC 12.8 or later" in done.stderr and "libnvrtc.so.12 is 12.6" in done.stderr
