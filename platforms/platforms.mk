# Builds and tests for other systems, on Linux for x86-64. The Makefile includes this.
# docs/reference/platforms.md describes it. What it downloads stays in TOOLS.
TOOLS ?= $(CACHE)/platforms
DIST ?= $(BUILD)/dist
HOST := $(TOOLS)/linux-64
export TOOLS
export ZIG_GLOBAL_CACHE_DIR ?= $(TOOLS)/zig

.PHONY: wheels wheel-linux wheel-windows wheel-arm link-macos test-windows test-windows-short test-arm lint-workflow

wheels: wheel-linux wheel-windows wheel-arm

wheel-linux: $(HOST)/ready
	$(call build-wheel,linux)
	$(call make-portable,linux)

# Each build folder has its own script for Zig, which ccache would take for a new compiler.
wheel-windows: export CCACHE_COMPILERCHECK := %compiler% --version
wheel-windows: $(HOST)/ready $(TOOLS)/win-64/python
	_PYTHON_HOST_PLATFORM=win_amd64 $(call build-wheel,windows,--toolchain=cmake/zig.cmake \
	  -DPython_INCLUDE_DIR=$(TOOLS)/win-64/include -DPython_LIBRARY=$(TOOLS)/win-64/libs/python312.lib \
	  -DPython_SABI_LIBRARY=$(TOOLS)/win-64/libs/python3.lib -DSKBUILD_SOSABI=)
	cp $(BUILD)/wheel-windows/*.whl $(DIST)

wheel-arm: $(HOST)/ready $(TOOLS)/linux-aarch64/python
	_PYTHON_HOST_PLATFORM=linux_aarch64 $(call build-wheel,arm,--toolchain=cmake/aarch64.cmake \
	  -DPython_INCLUDE_DIR=$(TOOLS)/linux-aarch64/include/python3.12)
	$(call make-portable,arm)

# Nothing here can run the result, so it makes no wheel.
link-macos: $(HOST)/ready $(TOOLS)/osx-arm64/python
	PATH=$(HOST)/bin:$$PATH cmake -S . -B $(BUILD)/macos -G Ninja --toolchain cmake/zig.cmake -DZIG_TARGET=aarch64-macos \
	  -DIMBREX_PYTHON=ON -DIMBREX_CUDA=OFF -DPython_EXECUTABLE=$(HOST)/bin/python -DSKBUILD_SABI_COMPONENT=Development.SABIModule \
	  -DPython_INCLUDE_DIR=$(TOOLS)/osx-arm64/include/python3.12 -DSKBUILD_SOABI=cpython-312-darwin -DSKBUILD_SOSABI=abi3 \
	  -Dnanobind_DIR="$$($(HOST)/bin/python -m nanobind --cmake_dir)" -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON
	$(HOST)/bin/cmake --build $(BUILD)/macos -j $(JOBS)

WINDOWS_TESTS := tests/ops $(wildcard tests/options/test_quantize*.py) \
  $(patsubst %,tests/options/test_%.py,optimize plans plans_as_stock) $(patsubst %,tests/cli/test_%.py,command resume pictures)

test-windows: test-windows-short
	platforms/wine -m pytest -p no:cacheprovider --basetemp '$(BUILD)/Zoë 犬' -m 'not slow' $(WINDOWS_TESTS)

# The slow tests of that folder compile kernels, and Zig does not start under Wine 8.
test-windows-short: $(BUILD)/installed-under-wine
	platforms/wine -m pytest -p no:cacheprovider --noconftest tests/wheel -m 'not slow'

$(BUILD)/installed-under-wine: wheel-windows $(TOOLS)/win-64/ready
	platforms/wine -m pip install --quiet --no-index --no-deps --force-reinstall --no-warn-script-location $(DIST)/*-win_amd64.whl

# It is one process, since PyTorch takes half a minute to import under qemu.
test-arm: wheel-arm $(TOOLS)/linux-aarch64/ready
	$(call install-for,aarch64-manylinux_2_36,$(ARM_PACKAGES),--no-deps --reinstall $(DIST)/*_aarch64.whl)
	platforms/qemu -m pytest -p no:cacheprovider --noconftest tests/wheel/test_training.py

lint-workflow: $(TOOLS)/actionlint
	$(TOOLS)/actionlint/bin/actionlint .github/workflows/*.yml

# build-wheel NAME, CMAKE_ARGUMENTS
define build-wheel
PATH=$(HOST)/bin:$$PATH $(HOST)/bin/python -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir $(BUILD)/wheel-$(1) . \
  --config-settings=build-dir=$(BUILD)/$(1) $(patsubst %,--config-settings=cmake.args=%,-DIMBREX_CUDA=OFF $(2))
mkdir -p $(DIST)
endef

# auditwheel gives it the tag of the oldest Linux that it can run on.
make-portable = PATH=$(HOST)/bin:$$PATH auditwheel repair --wheel-dir $(DIST) $(BUILD)/wheel-$(1)/*.whl

# install-for PLATFORM, FOLDER, PACKAGES. Unlike pip, uv reads a package's requirements for that platform.
install-for = $(HOST)/bin/uv pip install --quiet --python $(HOST)/bin/python --python-platform $(1) --target $(2) $(3)

apt-install = apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends
conda-create = micromamba create --quiet --yes --override-channels --channel conda-forge --prefix

# Python 3.12 is the first for which one wheel serves all later ones.
$(TOOLS)/%/python:
	rm -rf $(@D)
	CONDA_OVERRIDE_GLIBC=2.28 CONDA_OVERRIDE_OSX=14 $(conda-create) $(@D) --platform $* --no-pyc python=3.12 pip
	touch $@

$(TOOLS)/actionlint:
	$(conda-create) $@ actionlint

$(HOST)/ready: $(HOST)/python
	command -v aarch64-linux-gnu-g++ >/dev/null || { $(apt-install) g++-aarch64-linux-gnu; }
	$(HOST)/bin/python -m pip install --quiet build auditwheel cmake ninja patchelf uv
	$(HOST)/bin/python -c 'import build; print(*build.ProjectBuilder(".").build_system_requires, sep="\n")' >$(@D)/requirements.txt
	$(HOST)/bin/python -m pip install --quiet --requirement $(@D)/requirements.txt '$(ZIG)'
	touch $@

ZIG := ziglang==0.15.*
ARM_PACKAGES := $(TOOLS)/linux-aarch64/lib/python3.12/site-packages

# Wine 8 lacks functions that Python's `_wmi` and `shutil` call, and starts as Windows 7.
$(TOOLS)/win-64/ready: $(TOOLS)/win-64/python $(HOST)/ready
	command -v wine >/dev/null || { $(apt-install) wine wine64; }
	rm -f $(@D)/DLLs/_wmi.pyd
	$(HOST)/bin/python-zig cc -target x86_64-windows-gnu -O2 -shared platforms/random_bytes.c -ladvapi32 -o $(@D)/bcryptprimitives.dll
	$(call install-for,windows,$(@D)/Lib/site-packages,--requirements pyproject.toml --extra train --extra bench \
	  pip accelerate hypothesis pytest timm trl)
	echo 'import _winapi; vars(_winapi).pop("CopyFile2", None)' >$(@D)/Lib/site-packages/wine.pth
	platforms/wine --program winecfg -v win10
	touch $@

# PyTorch crashes unless /proc/cpuinfo describes an Arm core for each of this machine's.
$(TOOLS)/linux-aarch64/ready: $(TOOLS)/linux-aarch64/python $(HOST)/ready
	command -v qemu-aarch64 >/dev/null || { $(apt-install) qemu-user; }
	$(call install-for,aarch64-manylinux_2_36,$(ARM_PACKAGES),--requirements pyproject.toml numpy pytest)
	mkdir -p $(@D)/root/proc
	ln -sfn /usr/aarch64-linux-gnu/lib $(@D)/root/lib
	for core in $$(seq 0 $$(($$(nproc --all) - 1))); do sed "s/NUMBER/$$core/" platforms/cpuinfo.txt; echo; done >$(@D)/root/proc/cpuinfo
	touch $@

.PRECIOUS: $(TOOLS)/%/python
