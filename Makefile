# `make demo` and `make test` set up the environment that they need. VENV moves it.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
NVCC ?= nvcc
NVCC12 ?= $(NVCC)
GXX7 ?= g++-7
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/imbrex
REPORT ?= $(BUILD)/gpu-check
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

# Otherwise pip and CMake call the compiler by different names, and ccache builds each target twice.
ifeq ($(origin CXX),default)
CXX := c++
endif
export CXX
export PATH := $(abspath $(VENV))/bin:$(PATH)
BIN := $(abspath $(VENV))/bin

CXX_FILES := $(shell find include src sim python/binding tests bench examples -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
PACKAGE_FILES := $(filter-out tests/% bench/% examples/%,$(CXX_FILES)) CMakeLists.txt sim/CMakeLists.txt $(wildcard cmake/*) pyproject.toml

# The workers' idle threads must not spin. Most of the time goes to Python, on one thread.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal --durations 15
CTEST := $(BIN)/ctest -j $(JOBS) --output-on-failure --no-tests=error

# One build serves every PyTorch, so the oldest only has to come first on the path.
OLDEST := $(abspath $(VENV))/torch-2.11
ON_OLDEST := PYTHONPATH=$(OLDEST) IMBREX_TEST_TORCH=2.11
INTERNALS := $(wildcard $(patsubst %,tests/*/test_%.py,valid_pytorch optimize compile pool fuse_loss autograd optim private_names padding_reads padding_extensions faithful_tracing plans plans_as_stock))

STRICT_CUDA := -G Ninja -DIMBREX_PROBES=ON -DCMAKE_CUDA_COMPILER_LAUNCHER=$(CURDIR)/cmake/strict_nvcc.sh
NO_SPILLS := -Xptxas=-warn-spills;-Werror=all-warnings

.PHONY: demo figures install-test test test-all build-cpp test-cpp test-cpp-slow test-package test-python test-python-slow \
  test-integration test-pretrained test-newcomer test-threads test-large test-install test-oldest test-oldest-internals \
  test-oldest-triton test-clang test-neon test-cuda gpu-check bench-cpp sanitize portability lint format

# The demo trains on the lines of LICENSE, since those are real text that every clone has.
demo: $(BUILD)/installed-train
	$(BIN)/imbrex check $(DEMO_MODEL) --lora --texts LICENSE --batch 16
	$(BIN)/imbrex check $(DEMO_MODEL) --inference --batch 1

figures: $(BUILD)/installed-test $(VENV)/rivals
	$(BIN)/python bench/figures.py --cpu-name "$$CPU_NAME"

# This covers the machine's own target, and has to stay within five minutes on two cores.
test: test-cpp test-python

# This adds what is marked `slow`: the simulators, the other targets, Liger, several processes and the longest cases.
test-all: test test-cpp-slow test-package test-python-slow test-oldest-triton

install-test: $(BUILD)/installed-test

# The folders are left out as well as the marker, since their imports take seconds.
test-python: $(BUILD)/installed-test
	$(PYTEST) -m 'not slow' --ignore tests/slow --ignore tests/targets

test-python-slow: $(BUILD)/installed-test
	$(PYTEST) -m slow

# These slow tests cover what `make test` does not touch. The other slow ones are further cases of its features.
test-integration: $(BUILD)/installed-test
	$(PYTEST) -m slow tests/manual tests/slow tests/targets

test-pretrained: $(BUILD)/installed-test
	$(BIN)/python -m pytest -rP tests/standalone/test_pretrained.py

test-newcomer: $(BUILD)/installed-test $(VENV)/rivals
	$(BIN)/python -m pytest tests/standalone/test_newcomer.py

build-cpp: $(BUILD)/installed-test
	$(call build-cpp-tests,$(BUILD)/cpp,-DIMBREX_SIMULATORS=ON)

test-cpp: build-cpp
	$(CTEST) --test-dir $(BUILD)/cpp --label-exclude slow

test-cpp-slow: build-cpp
	$(CTEST) --test-dir $(BUILD)/cpp --label-regex slow

# A copy of the examples, outside the tree, against the installed package.
test-package: build-cpp
	outside=$$(mktemp -d) && trap 'rm -rf "$$outside"' EXIT && cp -r examples "$$outside" && \
	  $(BIN)/cmake --install $(BUILD)/cpp --prefix "$$outside/prefix" >/dev/null && cd "$$outside" && \
	  $(BIN)/cmake -S examples/cpp -B build -G Ninja -DCMAKE_PREFIX_PATH="$$outside/prefix" && \
	  $(BIN)/cmake --build build && build/train_vit && build/own_kernel

sanitize: $(BUILD)/installed-test
	$(call run-cpp-tests,$(BUILD)/sanitize,-DIMBREX_SANITIZE=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-Og -g1')

# Without a random layout of addresses, which ThreadSanitizer cannot always cope with.
test-threads: $(BUILD)/installed-test
	$(BIN)/cmake -S . -B $(BUILD)/threads -G Ninja -DIMBREX_CUDA=OFF -DIMBREX_TESTS=ON -DIMBREX_SANITIZE_THREADS=ON \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1'
	$(BIN)/cmake --build $(BUILD)/threads -j $(JOBS) --target imbrex-generic ops_test
	$$(setarch -R true && echo setarch -R) $(BUILD)/threads/tests/cpp/ops_test

test-large: $(BUILD)/installed-test
	$(BIN)/python -m pytest tests/standalone/test_large.py

test-install: $(BUILD)/installed-test
	$(BIN)/python -m pytest --durations 0 tests/standalone/test_install.py

# Everything in Python, on the oldest PyTorch that imbrex takes.
test-oldest: $(BUILD)/installed-test $(OLDEST)
	$(ON_OLDEST) $(PYTEST)

# Only what leans on PyTorch's internals, less its longest cases.
test-oldest-internals: $(BUILD)/installed-test $(OLDEST)
	$(ON_OLDEST) $(PYTEST) $(INTERNALS) -k 'not a_large_vocabulary and not (changing_lengths and gpt2) and not t5 and not bart'

# The environment has the newest Triton, and the oldest PyTorch brings the oldest.
test-oldest-triton: $(BUILD)/installed-test $(OLDEST)
	test -d $(OLDEST)/triton-3.6.*
	$(ON_OLDEST) $(PYTEST) tests/kernels/test_triton*.py

test-clang: $(BUILD)/installed-test
	$(call run-cpp-tests,$(BUILD)/clang,-DCMAKE_CXX_COMPILER=clang++ -DCMAKE_CXX_FLAGS=-Werror)

test-neon: $(BUILD)/installed-test
	$(call run-cpp-tests,$(BUILD)/neon,--toolchain cmake/aarch64.cmake)

# Needs nvcc and no GPU. One PTX serves three of the architectures, and a spill is an error. Volta needs CUDA 12's
# nvcc, with its cuobjdump and nvdisasm.
test-cuda: $(BUILD)/installed-test $(VENV)/cutlass
	$(BIN)/cmake -S . -B $(BUILD)/cuda $(STRICT_CUDA) -DIMBREX_TESTS=ON -DCMAKE_CUDA_COMPILER=$(NVCC) \
	  -DIMBREX_CUTLASS=$(abspath $(VENV))/cutlass/cutlass_library/source/include \
	  -DCMAKE_CUDA_ARCHITECTURES='75-real;90a-real;100a-real' \
	  -DIMBREX_CUDA_OPTIONS='-gencode=arch=compute_80,code=[sm_80,sm_89,sm_120];$(NO_SPILLS)'
	$(BIN)/cmake --build $(BUILD)/cuda -j $(JOBS) --target imbrex-cuda probe probe_simulated occupancy cute_test
	$(BIN)/cmake -S . -B $(BUILD)/volta $(STRICT_CUDA) -DCMAKE_CUDA_COMPILER=$(NVCC12) -DCMAKE_CUDA_ARCHITECTURES=70-real \
	  -DIMBREX_CUDA_OPTIONS='-Wno-deprecated-gpu-targets;$(NO_SPILLS)'
	$(BIN)/cmake --build $(BUILD)/volta -j $(JOBS) --target imbrex-cuda probe
	$(BUILD)/cuda/tests/gpu/probe_simulated >/dev/null
	$(BUILD)/cuda/tests/cpp/cute_test
	$(BIN)/python tests/gpu/budgets.py $(BUILD)/cuda $(BUILD)/volta "$$(dirname "$$(command -v $(NVCC12))")"

gpu-check:
	$(PYTHON) tests/gpu/check.py $(REPORT) --build $(BUILD)/gpu $(WHEELS:%=--wheels %)

bench-cpp: $(BUILD)/installed-test
	$(BIN)/cmake -S . -B $(BUILD)/bench -G Ninja -DIMBREX_CUDA=OFF -DIMBREX_BENCHMARKS=ON
	$(BIN)/cmake --build $(BUILD)/bench -j $(JOBS)
	$(BUILD)/bench/bench/kernels --benchmark_enable_random_interleaving --benchmark_repetitions=5 \
	  --benchmark_display_aggregates_only

# With the GCC 7 that Sunway's compiler is, against the simulator's headers.
portability: $(BUILD)/installed-test
	$(BIN)/cmake -S . -B $(BUILD)/gcc7 -G Ninja -DIMBREX_SUNWAY=ON -DCMAKE_CXX_COMPILER=$(GXX7) -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_FLAGS='-O1 -Werror'
	$(BIN)/cmake --build $(BUILD)/gcc7 -j $(JOBS)
	$(BUILD)/gcc7/train_vit
	printf '#include "%s"\n' examples/tutorials/*.h | $(GXX7) -std=c++17 -fconcepts -fsyntax-only -Iinclude -xc++ -

lint: $(BUILD)/installed-test
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy --cache-dir $(CACHE)/mypy
	$(BIN)/cmake -S . -B $(BUILD)/lint -G Ninja -DIMBREX_CUDA=OFF -DIMBREX_SIMULATORS=ON -DIMBREX_PROBES=ON \
	  -DIMBREX_TESTS=ON -DIMBREX_BENCHMARKS=ON -DIMBREX_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python \
	  -Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
	$(BIN)/python cmake/cached_tidy.py --build $(BUILD)/lint --cache $(CACHE)/clang-tidy --jobs $(JOBS) \
	  $(filter %.cpp,$(CXX_FILES))

format: $(BUILD)/installed-test
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format .

define build-cpp-tests
$(BIN)/cmake -S . -B $(1) -G Ninja -DIMBREX_CUDA=OFF -DIMBREX_TESTS=ON $(2)
$(BIN)/cmake --build $(1) -j $(JOBS)
endef

define run-cpp-tests
$(call build-cpp-tests,$(1),$(2))
$(CTEST) --test-dir $(1)
endef

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# Only its headers are wanted.
$(VENV)/cutlass: | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --no-deps --target $@ nvidia-cutlass==4.2.0.0

# This compiles llama.cpp for the machine's CPU.
$(VENV)/rivals: | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet gguf llama-cpp-python onnxruntime sentencepiece
	touch $@

$(OLDEST): | $(VENV)/pyvenv.cfg
	rm -rf $@.partial
	$(BIN)/python -m pip install --quiet --no-compile --target $@.partial 'torch==2.11.*' 'torchvision==0.26.*'
	mv $@.partial $@

# Python files are used where they lie, so only a change to the rest installs the package again. An isolated build
# would find nanobind in a new folder each time, and miss ccache.
$(BUILD)/installed-%: $(PACKAGE_FILES) $(VENV)/pyvenv.cfg
	mkdir -p $(BUILD)
	$(BIN)/python -m pip install --quiet build cmake ninja
	$(BIN)/python -c 'import build; print(*build.ProjectBuilder(".").build_system_requires, sep="\n")' \
	  >$(BUILD)/requirements.txt
	$(BIN)/python -m pip install --quiet --requirement $(BUILD)/requirements.txt
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable '.[$*]' \
	  --config-settings=build-dir=$(BUILD)/package --config-settings=cmake.define.IMBREX_CUDA=OFF \
	  --config-settings=cmake.define.IMBREX_SIMULATORS=$(if $(filter test,$*),ON,OFF)
	rm -f $(BUILD)/installed-train $(BUILD)/installed-test # Each replaces the other.
	touch $@

include platforms/platforms.mk
