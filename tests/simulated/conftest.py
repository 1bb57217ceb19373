"""These run with IMBREX_TARGET set to a simulator, which tests/python/slow/test_simulators.py sees to."""

import sys
from pathlib import Path

import hypothesis
import pytest
import torch
from imbrex._runtime import measured, self_test

sys.path.append(str(Path(__file__).parents[1] / "python"))

hypothesis.settings.register_profile("few", derandomize=True, database=None, deadline=None, max_examples=12)
hypothesis.settings.load_profile("few")


@pytest.fixture(autouse=True)
def _known_state(monkeypatch, tmp_path):
    monkeypatch.setenv("IMBREX_FORCE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(self_test, "is_skipped", True)
    measured._is_faster.cache_clear()
    torch.manual_seed(0)
