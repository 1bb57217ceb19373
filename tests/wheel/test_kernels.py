"""Users' kernels on a machine with no compiler but Zig's, whose C++ runtime is not the library's."""

import os
import subprocess
import sys

import imbrex
import pytest
import torch
from imbrex._jit import toolchain, zig

pytestmark = pytest.mark.slow

SCALE = """
#include "factor.h"
struct Scale : Map<In<float>, Out<float>> {
  int times = 1;
  void operator()(auto x, auto& y) const { y = x * (factor * times); }
};
"""
TRITON = """
import imbrex, torch, triton, triton.language as tl
imbrex._jit.toolchain._system_has_compiler = lambda: False
imbrex.triton.enable()

@triton.jit
def square(x, y):
    at = tl.reshape(tl.arange(0, 1024), (32, 32))
    tl.device_assert(tl.load(x) >= 0, "it is negative")
    tl.store(y + at, tl.dot(tl.load(x + at), tl.load(x + at)))

x, y = torch.randint(9, (32, 32)).bfloat16(), torch.empty(32, 32)
square[(1,)](x, y, debug=True)
assert torch.equal(y, x.float() @ x.float())
square[(1,)](x - 9, y, debug=True)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "_system_has_compiler", lambda: False)
    (folder := tmp_path / "Zoë's 犬 kernels").mkdir()
    (folder / "scale.h").write_text(SCALE)
    return folder


def test_a_kernel_runs_follows_its_header_and_raises(folder):
    x = torch.randn(300, 500)
    for factor in 2, 3:
        (folder / "factor.h").write_text(f"constexpr float factor = {factor};")
        scale = imbrex.jit(folder / "scale.h")
        assert torch.equal(scale(x, times=2), x * (2 * factor))
    with pytest.raises(RuntimeError, match="times must be a whole number"):
        scale(x, times=0.5)


def test_a_compilers_error_names_the_authors_line(folder):
    (folder / "factor.h").write_text("")
    with pytest.raises(imbrex.CompileError, match=r"kernels.scale\.h:5: error: .*factor"):
        imbrex.jit(folder / "scale.h").compile()


def test_only_the_first_compilation_is_announced(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(tmp_path))
    for count in 1, 0:
        with zig.running(["-mavx2"]):
            assert capsys.readouterr().err.count("a minute or two") == count


@pytest.mark.parametrize("target", ["", "checked"])
def test_a_triton_kernel_runs_and_fails(target, tmp_path):
    pytest.importorskip("triton")
    (script := tmp_path / "square.py").write_text(TRITON)
    done = subprocess.run([sys.executable, script], env=os.environ | {"IMBREX_TARGET": target}, capture_output=True)
    assert b"assertion failed: it is negative, in program (0, 0, 0) of square" in done.stderr.splitlines()[-1]
    assert b"square[(1,)](x - 9" in done.stderr
