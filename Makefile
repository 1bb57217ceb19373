# `make demo` and `make test` set up the environment that they need. VENV moves it.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
NVCC ?= nvcc
GXX7 ?= g++-7

export PATH := $(abspath $(VENV))/bin:$(PATH)
BIN := $(abspath $(VENV))/bin

CXX_FILES := $(shell find include src python/binding tests bench -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
PACKAGE_FILES := $(filter-out tests/% bench/%,$(CXX_FILES)) CMakeLists.txt pyproject.toml

.PHONY: demo test test-cpp test-python test-pretrained test-neon bench-cpp sanitize portability lint format

demo: $(BUILD)/installed-train
	$(BIN)/imbrex train --compare

test: test-cpp test-python

test-python: $(BUILD)/installed-test
	$(BIN)/python -m pytest

test-pretrained: $(BUILD)/installed-test
	$(BIN)/python -m pytest -rP tests/pretrained

test-cpp: $(BUILD)/installed-test
	$(call run-cpp-tests,$(BUILD)/cpp)

sanitize: $(BUILD)/installed-test
	$(call run-cpp-tests,$(BUILD)/sanitize,-DIMBREX_SANITIZE=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-Og -g1')

test-neon: $(BUILD)/installed-test
	$(call run-cpp-tests,$(BUILD)/neon,--toolchain cmake/aarch64.cmake)

bench-cpp: $(BUILD)/installed-test
	$(BIN)/cmake -S . -B $(BUILD)/bench -G Ninja -DIMBREX_BENCHMARKS=ON
	$(BIN)/cmake --build $(BUILD)/bench -j $(JOBS)
	$(BUILD)/bench/bench/kernels --benchmark_enable_random_interleaving --benchmark_repetitions=5 \
	  --benchmark_display_aggregates_only

portability:
	mkdir -p $(BUILD)
	$(NVCC) -std=c++17 -Iinclude -arch=sm_80 -fmad=false -Werror all-warnings -c tests/portability/cuda.cu -o $(BUILD)/cuda.o
	$(GXX7) -std=c++17 -Iinclude -Wall -Wextra -Werror -Wno-unused-but-set-parameter -c tests/portability/gcc7.cpp -o $(BUILD)/gcc7.o

lint: $(BUILD)/installed-test
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/cmake -S . -B $(BUILD)/lint -G Ninja -DIMBREX_TESTS=ON -DIMBREX_BENCHMARKS=ON -DIMBREX_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python \
	  -Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
	printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy -p $(BUILD)/lint --quiet \
	  --extra-arg=-Wno-unused-command-line-argument

format: $(BUILD)/installed-test
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format .

define run-cpp-tests
$(BIN)/cmake -S . -B $(1) -G Ninja -DIMBREX_TESTS=ON $(2)
$(BIN)/cmake --build $(1) -j $(JOBS)
$(BIN)/ctest --test-dir $(1) -j $(JOBS) --output-on-failure
endef

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# Python files are used where they lie, so only a change to the rest installs the package again.
$(BUILD)/installed-%: $(PACKAGE_FILES) $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable '.[$*]' --config-settings=build-dir=$(BUILD)/package
	mkdir -p $(BUILD) && touch $@
