import atexit
import gc
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import hypothesis
import imbrex
import pytest
import torch
from hypothesis.internal.conjecture import providers
from imbrex._eager import options
from imbrex._runtime.gpu import self_test
from imbrex._runtime.native import is_forced
from marks import EXAMPLES

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=EXAMPLES)
hypothesis.settings.load_profile("seeded")
# It also draws from the constants of whatever modules are loaded, so examples would depend on the order of the tests.
providers.is_local_module_file = lambda path: False

assert torch.__version__.startswith(os.environ.get("IMBREX_TEST_TORCH", "")), "another PyTorch came first on the path"
assert os.environ.get("IMBREX_TARGET") in (None, "", imbrex.target())


def compile_through_ccache(folder):
    """ccache keeps objects from run to run, while all of imbrex.jit's own work is done afresh."""
    kept = subprocess.check_output(["ccache", "--get-config", "cache_dir"], text=True).strip()
    os.environ["CCACHE_DIR"] = kept  # or it would follow XDG_CACHE_HOME
    for variable, usual in ("CXX", "c++"), ("CUDACXX", "nvcc"):
        if compiler := shutil.which(os.environ.get(variable, usual)):
            script = folder / Path(compiler).resolve().name
            command = shlex.join([str(Path(__file__).parent / "support/cached_compiler.sh"), compiler])
            script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            script.chmod(0o755)
            os.environ[variable] = str(script)


# One cache of kernels for a run and all the processes that it starts.
if "IMBREX_TEST_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["IMBREX_TEST_CACHE"] = _cache.name
    if shutil.which("ccache"):
        compile_through_ccache(Path(_cache.name))
os.environ["XDG_CACHE_HOME"] = os.environ["WIN_PD_OVERRIDE_LOCAL_APPDATA"] = os.environ["IMBREX_TEST_CACHE"]
os.environ["TRITON_HOME"] = os.environ["IMBREX_TEST_CACHE"]


def pytest_itemcollected(item):
    if item.path.parent.name in ("slow", "targets", "wheel"):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all of PyTorch and Transformers
    atexit.register(gc.unfreeze)  # Triton reports each of its objects that is left at exit as a leak.


@pytest.fixture(autouse=True)
def _known_state(monkeypatch):
    monkeypatch.setenv("IMBREX_FORCE", "1")
    monkeypatch.setattr(self_test, "is_skipped", True)  # It would start a process for each family on a simulated GPU.
    # That would also trace every model at once. Most tests are about the eager mode, and tracing takes seconds.
    monkeypatch.setattr(options, "is_tracing_forced", lambda: False)
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.fixture
def triton_on_imbrex():
    import triton

    imbrex.triton.enable()
    with imbrex.profile() as profile:
        yield profile
    triton.runtime.driver.set_active(None)


@pytest.fixture
def tracing_at_once(_known_state, monkeypatch):
    """Lets IMBREX_FORCE=1 trace the models that were given no option, as it does for users."""
    monkeypatch.setattr(options, "is_tracing_forced", is_forced)


@pytest.fixture
def default_routing(_known_state, monkeypatch):
    """As users have it: small calls go to stock."""
    monkeypatch.delenv("IMBREX_FORCE")
