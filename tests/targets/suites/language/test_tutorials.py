import runpy

import pytest
from paths import TUTORIALS


@pytest.mark.parametrize("source", sorted(TUTORIALS.glob("*.h")), ids=lambda path: path.stem)
def test_tutorial(source, monkeypatch, capsys):
    monkeypatch.syspath_prepend(source.parent)
    runpy.run_path(str(source.with_suffix(".py")), run_name="__main__")
    printed = capsys.readouterr().out
    assert "errors against float64" in printed
    assert "of the speed of" in printed or "not timed" in printed
