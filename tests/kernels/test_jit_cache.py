import os
import shlex
import signal
import subprocess
import sys
import time

import imbrex
import pytest
import torch

SOURCE = '#include "value.h"\nstruct Fill : Map<Out<float>> { void operator()(auto& y) const { y = VALUE; } };\n'
CALL = "import imbrex, sys; print(imbrex.jit(sys.argv[1])(out=(1,)).item())"


@pytest.fixture
def source(tmp_path, monkeypatch):
    """In a folder whose name a shell would run. The compiler leaves a line in `runs` each time."""
    folder = tmp_path / "ünï $(touch hit) `touch hit`; 'a' \"b\" #1"
    folder.mkdir()
    (folder / "value.h").write_text("#define VALUE 1.F\n")
    (folder / 'my $x "fill".h').write_bytes(b"\xef\xbb\xbf" + SOURCE.replace("\n", "\r\n").encode())
    compiler = tmp_path / "compiler"
    usual = shlex.quote(os.environ.get("CXX", "c++"))  # It goes through ccache, which saves seconds for each run.
    compiler.write_text(f'#!/bin/sh\necho >> "$(dirname "$0")/runs"\nexec {usual} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    monkeypatch.chdir(tmp_path)
    yield folder / 'my $x "fill".h'
    assert not list(tmp_path.rglob("hit"))


def runs(source):
    log = source.parents[1] / "runs"
    return len(log.read_text()) if log.exists() else 0


def value(source, **options):
    return imbrex.jit(source, **options)(out=(1,)).item()


def test_what_the_cache_is_keyed_on(source):
    assert (value(source), value(source), runs(source)) == (1, 1, 1)
    source.with_name("value.h").write_text("#ifndef VALUE\n#define VALUE 2.F\n#endif\n")
    assert (value(source), runs(source)) == (2, 2)
    assert (value(source, flags=["-DVALUE=3.F"]), runs(source)) == (3, 3)
    source.write_text(SOURCE.replace("= VALUE", "= VALUE + 2"))
    assert (value(source), runs(source)) == (4, 4)
    os.utime(os.environ["CXX"], (0, 0))
    assert (value(source), value(source), runs(source)) == (4, 4, 5)


@pytest.mark.slow
def test_a_compiler_behind_a_launcher(source, monkeypatch):
    monkeypatch.setenv("CXX", "env ./compiler '-DUNUSED=a b'")
    assert (value(source), value(source), runs(source)) == (1, 1, 1)
    os.utime("compiler", (0, 0))
    assert (value(source), runs(source)) == (1, 2)


def test_an_error_names_the_file(source):
    source.with_name("value.h").write_text("\nint wrong = ;\n#define VALUE 1.F\n")
    with pytest.raises(imbrex.CompileError) as error:
        value(source)
    assert f"{source.with_name('value.h')}:2: error: " in str(error.value)


@pytest.mark.slow
def test_ranks_compile_once_after_one_is_killed_and_damage_is_mended(source, monkeypatch):
    def start():
        return subprocess.Popen([sys.executable, "-c", CALL, source], stdout=subprocess.PIPE, start_new_session=True)

    monkeypatch.setenv("CCACHE_DISABLE", "1")  # The compiler has to run long enough to be killed.
    with start() as victim:
        while runs(source) == 0 and victim.poll() is None:
            time.sleep(0.01)
        os.killpg(victim.pid, signal.SIGKILL)
    assert [rank.communicate()[0].strip() for rank in [start() for _ in range(3)]] == [b"1.0"] * 3
    assert runs(source) == 2
    next(source.parent.rglob("*.so")).write_bytes(b"\x7fELF")
    assert (value(source), runs(source)) == (1, 3)


def test_a_cache_that_cannot_be_written(source, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))
    with pytest.warns(UserWarning, match="cannot keep compiled kernels"):
        assert torch.equal(imbrex.jit(source)(out=(2,)), torch.ones(2))
