"""These run with IMBREX_TARGET set to a simulator, which tests/targets/test_simulators.py sees to."""

import pytest
from imbrex._runtime import measured


@pytest.fixture(autouse=True)
def _nothing_measured(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    measured._is_faster.cache_clear()
