#!/usr/bin/env bash
# Builds a wheel for every Linux with glibc 2.28 or later, and has auditwheel prove that tag.
#
#   tools/manylinux.sh [ARCH [test]]
#
# ARCH is x86_64 or aarch64, by default this machine's. The compiler and its glibc come from conda-forge, by
# micromamba. Another processor than this machine's needs qemu-user, because the build runs NVRTC.
# With `test`, it also builds and runs the C++ tests, with GoogleTest's sources from $GOOGLETEST.
set -euo pipefail
cd "$(dirname "$0")/.."
arch=${1:-$(uname -m)}
case $arch in
  x86_64) platform=linux-64 ;;
  aarch64) platform=linux-aarch64 ;;
  *) echo "usage: $0 [x86_64|aarch64 [test]]" >&2; exit 2 ;;
esac
need() { command -v "$1" >/dev/null || { echo "$0 needs $1: $2" >&2; exit 1; }; }
tag=manylinux_2_28_$arch
work=$(realpath -m "${BUILD:-build}/$tag")
dist=$(realpath -m "${BUILD:-build}/dist")
export CMAKE_BUILD_PARALLEL_LEVEL=${JOBS:-$(nproc)}
unset PYTHONPATH

compiler=$work/toolchain/bin/$arch-conda-linux-gnu-g++
sysroot=$work/toolchain/$arch-conda-linux-gnu/sysroot
options=(-DCMAKE_CXX_COMPILER="$compiler")
if [[ ! -x $compiler ]]; then
  need micromamba "see its manual, at mamba.readthedocs.io"
  micromamba create --yes --quiet --prefix "$work/toolchain" --channel conda-forge \
    "gxx_impl_$platform=14" "sysroot_$platform=2.28"
  # This compiler would write its own folder into the search path of what it links.
  find "$work/toolchain/lib/gcc" -name specs -exec sed -i 's/%{!static:-rpath [^}]*}//' {} +
fi
emulator=()
if [[ $arch != "$(uname -m)" ]]; then
  need "qemu-$arch" "install qemu-user"
  libgcc=$(realpath "$("$compiler" -print-file-name=libgcc_s.so.1)")
  emulator=("qemu-$arch" -L "$sysroot" -E "LD_LIBRARY_PATH=${libgcc%/*}")
  options+=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR="$arch"
    -DCMAKE_CROSSCOMPILING_EMULATOR="$(IFS=';' && echo "${emulator[*]}")")
fi

# The build's own requirements run here. What it links to, and NVRTC, must be for the target.
[[ -x $work/tools/bin/pip ]] || python3 -m venv "$work/tools"
export PATH=$work/tools/bin:$PATH
mapfile -t requires < <(sed -n '/^requires = \[/,/^]/s/^ *"\(.*\)",$/\1/p' pyproject.toml)
mapfile -t of_target < <(printf '%s\n' "${requires[@]}" | grep -e ^apache-tvm-ffi -e ^nvidia)
pip install --quiet 'auditwheel>=6.4' patchelf cmake ninja $(printf '%s\n' "${requires[@]}" | grep -v ^nvidia)
[[ -d $work/target ]] || pip install --quiet --no-deps --no-compile --only-binary :all: --target "$work/target" \
  --platform "$tag" --platform "manylinux2014_$arch" --platform "manylinux2010_$arch" "${of_target[@]}"

# The oldest systems lack the libstdc++ that C++20 needs.
static=-static-libstdc++
options+=(-DCMAKE_EXE_LINKER_FLAGS="$static" -DCMAKE_MODULE_LINKER_FLAGS="$static -Wl,--allow-shlib-undefined")
wheel_options=("${options[@]}"
  -DFOVEAL_CUDA_INCLUDE_DIR="$work/target/nvidia/cuda_runtime/include"
  -DFOVEAL_NVRTC_INCLUDE_DIR="$work/target/nvidia/cuda_nvrtc/include"
  -DFOVEAL_NVRTC_LIBRARY="$work/target/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
  -DFOVEAL_TVM_FFI_LIBRARY="$work/target/tvm_ffi/lib/libtvm_ffi.so")
settings=(--config-settings build-dir="$work/build")
for option in "${wheel_options[@]}"; do
  option=${option#-D}
  settings+=(--config-settings "cmake.define.$option")
done

rm -rf "$work/untagged" "$work/tagged"
_PYTHON_HOST_PLATFORM=linux-$arch pip wheel --quiet --no-deps --no-build-isolation "${settings[@]}" \
  --wheel-dir "$work/untagged" .
# libtvm_ffi.so belongs to apache-tvm-ffi, which has loaded it by then.
# For another processor than its own, auditwheel takes no tag, and finds the oldest that holds.
((${#emulator[@]})) && wanted=auto || wanted=$tag
auditwheel repair --plat "$wanted" --only-plat --exclude libtvm_ffi.so --wheel-dir "$work/tagged" "$work"/untagged/*.whl
wheel=$(echo "$work"/tagged/*.whl)
[[ $wheel =~ manylinux_2_([0-9]+)_$arch[^/]*$ ]] && ((BASH_REMATCH[1] <= 28)) || { echo "$wheel is not $tag" >&2; exit 1; }
install -D --verbose --mode 644 --target-directory "$dist" "$wheel"

[[ ${2:-} == test ]] || exit 0
cmake -S "${GOOGLETEST:-/usr/src/googletest}" -B "$work/googletest" -G Ninja --log-level=WARNING "${options[@]}" \
  -DCMAKE_INSTALL_PREFIX="$work/googletest/prefix" -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_INSTALL_MESSAGE=NEVER
cmake --build "$work/googletest" --target install
cmake "$work/build" -DFOVEAL_BUILD_TESTS=ON -DGTest_DIR="$work/googletest/prefix/lib/cmake/GTest"
cmake --build "$work/build" --target foveal_tests
# qemu-user crashes when a forked process starts a thread.
forking='ThreadPool.WorksInTheChildOfAFork:*.OneOfManyProcesses*:*.AKilledCompilation*:*.ALongWait*:*.WorksInA*Folder'
"${emulator[@]}" "$work/build/foveal_tests" --gtest_brief=1 ${emulator:+"--gtest_filter=-$forking"}
