# Every target sets up what it needs, in .venv/ and build/.
#
#   make demo                 train a small language model; ARGS go to `foveal train`
#   make test                 the C++ and the Python tests, on every back end that is present; ARGS go to pytest
#   make test-long            the Python tests that take too long for that
#   make lint                 clang-format, clang-tidy, ruff, mypy, and the direction of imports and includes
#   make docs                 build the manual into build/site, and fail on a broken link or docstring
#   make format               rewrite the sources as the formatters want them
#   make kernels              compile GPU kernels of each family for Hopper and sm_80, and fail on spills or serialised wgmma
#   make all-kernels          the same for every architecture
#   make cuda-12              `make kernels` with NVRTC 12.8
#   make wheel                a manylinux wheel in build/dist, for ARCH=x86_64 or aarch64; ARGS=test runs the C++ tests too
#   make packages             install the C++ package and the wheel under build/, and run a program on each
#   make oldest-tvm-ffi       compile the bindings against the oldest apache-tvm-ffi that we accept, and run tests on it
#   make newest-pytorch       the Python tests on the newest PyTorch, in an environment of its own; ARGS go to pytest
#   make newest-pytorch-hooks the part of that which CI runs: the tests of what relies on PyTorch's internals
#   make newest-transformers  the tests of the sparse models on the newest transformers, which has all of them
#   make torchtitan           torchtitan's trainer on foveal, in an environment of its own
#   make sanitize             the C++ tests under AddressSanitizer and UBSan
#   make sanitize-threads     the C++ tests under ThreadSanitizer
#   make sanitize-gpu         every GPU kernel under compute-sanitizer; or `make memcheck`, `synccheck` or `racecheck`
#   make simulate             tests of the GPU kernels without a GPU, on a simulator; SIMULATED chooses them
#   make install-matrix       train from the wheel, the sdist and a git URL, on several Pythons and PyTorches
#   make transformers-matrix  the tests that use transformers, on each release that foveal.hf supports
#   make transformers-sweep   every model type of transformers against eager attention; writes the table in the docs
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)
PORTABLE_ARCHS ?= sm_80

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# Packages are installed without bytecode. If Python may not keep it, each process of each test compiles PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE
CXX_FILES = $(shell find bindings cmake examples include kernels src tests/cpp tests/simulator -name '*.[ch]pp' -o -name '*.cuh')
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

# $(call require,HEADER,DEBIAN PACKAGES,FEDORA PACKAGES) installs packages if the compiler cannot find a header.
require = echo | $(CXX) -E -x c++ -include $(1) - >/dev/null 2>&1 || \
	if command -v apt-get >/dev/null; then $(SUDO) apt-get update && $(SUDO) apt-get install -y $(2); \
	else $(SUDO) dnf install -y $(3); fi
# $(call configure,FOLDER) takes further options after it.
configure = $(BIN)/cmake -S . -B $(1) -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python
# Workers share the GPU's memory.
parallel_pytest = $(BIN)/pytest -q --numprocesses $(JOBS) --maxprocesses 4

.PHONY: demo test test-long lint format kernels packages sanitize sanitize-threads sanitize-gpu install-matrix
.PHONY: oldest-tvm-ffi transformers-matrix transformers-sweep memcheck synccheck racecheck library library-with-tests googletest compiler clean
.PHONY: newest-transformers newest-pytorch newest-pytorch-hooks newest-environment
.PHONY: torchtitan cuda-12 wheel all-kernels docs simulate simulator
.NOTPARALLEL:

demo: library
	OMP_WAIT_POLICY=$${OMP_WAIT_POLICY:-PASSIVE} $(BIN)/foveal train $(ARGS)

test: library-with-tests
	$(BUILD)/foveal_tests --gtest_brief=1
	$(parallel_pytest) --dist loadfile -m 'not long' $(ARGS)

test-long: library
	$(parallel_pytest) --dist loadfile -m long $(ARGS)

# clang-tidy cannot read another compiler's precompiled headers, and they would hide a missing #include.
lint: googletest
	$(call configure,$(BUILD)/lint) -DFOVEAL_BUILD_PYTHON=ON -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
	@echo clang-format; $(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=python $(BIN)/lint-imports --no-cache
	$(BIN)/python tests/check_dependencies.py
	$(BIN)/mypy
	@echo clang-tidy; echo $(filter %.cpp,$(CXX_FILES)) | xargs -n 1 -P $(JOBS) $(BIN)/clang-tidy -p $(BUILD)/lint --quiet

docs: $(VENV)/installed
	$(BIN)/mkdocs build --strict --site-dir $(BUILD)/site

format: $(VENV)/installed
	@echo clang-format; $(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# The portable kernels fill all 255 registers, and the assemblers of some architectures spill a few. So do dropout
# and a bias on Hopper.
kernels: export FOVEAL_CACHE_DIR = $(BUILD)/kernel-cache
kernels: library
	$(BIN)/foveal precompile --check --head-dims 64 128 192/128 256 512 $(ARGS)
	$(BIN)/foveal precompile --check --spill-limit 32 --families flash_attention --head-dims 128 \
		--variants mask dropout bias $(ARGS)
	for arch in $(PORTABLE_ARCHS); do $(BIN)/foveal precompile --check --spill-limit 64 --arch $$arch \
		--head-dims 128 256 --latent-dims 576/512 --target-heads 128x576 $(ARGS) || exit; done

all-kernels: PORTABLE_ARCHS = sm_80 sm_86 sm_89 sm_100 sm_120
all-kernels: kernels

cuda-12: SITE = $(abspath $(BUILD))/cuda-12.8
cuda-12: $(VENV)/installed
	test -d $(SITE) || $(BIN)/pip install --quiet --no-deps --target $(SITE) 'nvidia-cuda-nvrtc-cu12==12.8.*'
	$(MAKE) library
	FOVEAL_LIBRARY_DIR=$(SITE)/nvidia/cuda_nvrtc/lib $(MAKE) kernels

wheel:
	BUILD=$(BUILD) JOBS=$(JOBS) tools/manylinux.sh $(or $(ARCH),$(shell uname -m)) $(ARGS)

# Without -S, Python would follow the environment's link to the source tree instead of importing the wheel.
packages: library
	$(BIN)/cmake --install $(BUILD) --prefix $(BUILD)/prefix
	$(BIN)/cmake -S examples/cpp -B $(BUILD)/example -G Ninja -DCMAKE_PREFIX_PATH=$(abspath $(BUILD))/prefix
	$(BIN)/cmake --build $(BUILD)/example
	$(BUILD)/example/packed_attention
	$(BUILD)/example/train_mla
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(BUILD)/wheel .
	PYTHONPATH=$(BUILD)/wheel:$(wildcard $(VENV)/lib/python*/site-packages) $(BIN)/python -S -m foveal info

# The library was built against the newest release's headers, as a wheel is, and has to run on the oldest.
oldest-tvm-ffi: OLDEST = $(shell sed -n 's/.*"apache-tvm-ffi>=\([0-9.]*\),.*/\1/p' pyproject.toml | sort -u)
oldest-tvm-ffi: SITE = $(abspath $(BUILD))/tvm-ffi-$(OLDEST)
oldest-tvm-ffi: library
	test -d $(SITE) || $(BIN)/pip install --quiet --no-deps --target $(SITE) apache-tvm-ffi==$(OLDEST)
	echo bindings/*.cpp | xargs -n 1 -P $(JOBS) $(CXX) -std=c++20 -fsyntax-only -Iinclude -Isrc -isystem $(SITE)/tvm_ffi/include
	PYTHONPATH=$(SITE) $(BIN)/pytest -q tests/python/test_bindings.py tests/python/test_bad_arguments.py

# The release goes into a folder that comes first on the path, so PyTorch is not installed again.
newest-transformers: NEWER = $(shell sed -n 's/^transformers = \["\(.*\)"\]/\1/p' pyproject.toml)
newest-transformers: SITE = $(abspath $(BUILD))/newest-transformers
newest-transformers: library
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(SITE) --upgrade-package transformers '$(NEWER)'
	USE_HUB_KERNELS=0 PYTHONPATH=$(SITE) $(parallel_pytest) -m 'not long' tests/python/test_hf_sparse.py $(ARGS)

# One library serves every PyTorch, so the second environment only imports the source tree.
NEWEST = $(abspath $(BUILD))/newest-pytorch
newest_pytest = PYTHONPATH=$(abspath python) $(NEWEST)/bin/pytest -q --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile
newest_install = $(BIN)/uv pip install --quiet --python $(NEWEST)/bin/python

newest-environment: $(VENV)/installed
	test -x $(NEWEST)/bin/python || $(BIN)/python -m venv --without-pip $(NEWEST)
	$(newest_install) --upgrade-package torch --requirements pyproject.toml pytest pytest-xdist

newest-pytorch: library newest-environment
	$(newest_install) --requirements pyproject.toml --extra transformers peft attn-gym
	$(newest_pytest) $(ARGS)

# It holds huggingface-hub below what the newest transformers needs.
torchtitan: NEWEST = $(abspath $(BUILD))/torchtitan
torchtitan: library newest-environment
	$(newest_install) --requirements pyproject.toml --extra torchtitan
	$(newest_pytest) tests/python/test_torchtitan.py

newest-pytorch-hooks: library newest-environment
	$(newest_pytest) $(addprefix tests/python/test_,torch_internals.py linear.py delay_loops.py)

sanitize: SANITIZERS = address,undefined,float-cast-overflow
sanitize-threads: SANITIZERS = thread
sanitize-threads: export TSAN_OPTIONS = die_after_fork=0
sanitize sanitize-threads: googletest
	$(call configure,$(BUILD)/$@) -DFOVEAL_BUILD_PYTHON=OFF -DCMAKE_BUILD_TYPE=None -DFOVEAL_SANITIZE=$(SANITIZERS)
	$(BIN)/cmake --build $(BUILD)/$@ -j $(JOBS)
	$(BUILD)/$@/foveal_tests --gtest_brief=1

sanitize-gpu: memcheck synccheck racecheck

# Without PyTorch's cache of memory, a tensor ends where its allocation does. The first run compiles the kernels.
# Only C++ reaches dense attention on selected keys without a layer around it.
gpu_sanitizer = compute-sanitizer --tool $@ --kernel-name kns=foveal --error-exitcode 1
memcheck synccheck racecheck: export PYTORCH_NO_CUDA_MEMORY_CACHING = 1
memcheck synccheck: export FOVEAL_NVRTC_FLAGS = -lineinfo
racecheck: export FOVEAL_NVRTC_FLAGS = -lineinfo -DFOVEAL_RACECHECK
racecheck: ARGS = -k 'not test_layer'
memcheck synccheck racecheck: library-with-tests
	$(parallel_pytest) tests/python/test_kernel_families.py
	$(gpu_sanitizer) $(BIN)/python -m pytest -q tests/python/test_kernel_families.py $(ARGS)
	$(gpu_sanitizer) $(BUILD)/foveal_tests --gtest_filter='SelectedKeysTest.*/gpu:MaskTest.*/gpu'

install-matrix: $(VENV)/installed compiler
	tests/install_matrix.sh $(ARGS)

transformers-sweep: library
	$(BIN)/python tests/python/hf_sweep.py $(or $(ARGS),--table docs/reference/transformers-models.md)

transformers-matrix: library
	tests/transformers_matrix.sh $(ARGS)

# Each further variant costs seconds of NVRTC.
SIMULATED ?= tests/python/test_simulator.py tests/python/test_flash_attention.py tests/python/test_alibi.py \
	tests/python/test_variant_schedules.py tests/python/test_variant_properties.py --cases 6 \
	-k 'test_simulator or test_variant or (every_option and (bfloat16-64x64 or 128x128-False or bfloat16-256x256-False)) \
	or test_grouped_heads or test_windows or (test_alibi and test_packed)'
simulate: export FOVEAL_SIM_DIR = $(BUILD)/simulator
simulate: simulator library-with-tests
	$(parallel_pytest) --simulate hopper $(SIMULATED)
	FOVEAL_SIM_ARCH=80 $(parallel_pytest) --simulate portable $(SIMULATED)
	FOVEAL_LIBRARY_DIR=$(FOVEAL_SIM_DIR) FOVEAL_CACHE_DIR=$(FOVEAL_SIM_DIR)/cache \
		$(BUILD)/foveal_tests --gtest_brief=1 --gtest_filter='SelectedKeysTest.*/gpu:MaskTest.Ranges*/gpu'

simulator: library
	$(BIN)/cmake --build $(BUILD) -j $(JOBS) --target foveal_simulator

library: $(VENV)/installed compiler
	$(call configure,$(BUILD)) -DFOVEAL_BUILD_PYTHON=ON -DFOVEAL_BUILD_TESTS=OFF
	$(BIN)/cmake --build $(BUILD) -j $(JOBS)

library-with-tests: googletest
	$(call configure,$(BUILD)) -DFOVEAL_BUILD_PYTHON=ON -DFOVEAL_BUILD_TESTS=ON
	$(BIN)/cmake --build $(BUILD) -j $(JOBS)

googletest: $(VENV)/installed compiler
	@$(call require,gmock/gmock.h,libgmock-dev libgtest-dev,gmock-devel gtest-devel)

compiler:
	@$(call require,cstddef,g++,gcc-c++)

# The package is linked to the source tree, into which CMake builds the library.
# Megatron asks for Python 3.12, so it is not in the extra. Its tests run on 3.11 too.
$(VENV)/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile --editable '.[dev]' --config-settings wheel.cmake=false
	$(BIN)/pip install --no-compile --no-deps --ignore-requires-python megatron-core==0.21.0
	touch $@

clean:
	rm -rf $(BUILD) python/foveal/lib
