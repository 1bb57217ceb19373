import os
import tempfile

import hypothesis
import pytest
import torch
from hypothesis.internal.conjecture import providers

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=120)
hypothesis.settings.load_profile("seeded")
# It also draws from the constants of whatever modules are loaded, so examples would depend on the order of the tests.
providers.is_local_module_file = lambda path: False

# One cache of kernels for a run and all the processes that it starts.
if "IMBREX_TEST_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["IMBREX_TEST_CACHE"] = _cache.name
os.environ["XDG_CACHE_HOME"] = os.environ["IMBREX_TEST_CACHE"]


@pytest.fixture(autouse=True)
def _known_state(monkeypatch):
    monkeypatch.setenv("IMBREX_FORCE", "1")
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    torch.backends.mkldnn.matmul.fp32_precision = "none"
