"""Each way to install, into a new environment outside the checkout. It borrows only the dependencies from this one."""

import json
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from manual import snippets
from subprocesses import run

ROOT = Path(__file__).parents[2]
CPU_ONLY = "--config-setting=cmake.define.IMBREX_CUDA=OFF"
KERNEL = """
import imbrex, torch
double = imbrex.jit("struct K : Map<In<float>, Out<float>> { void operator()(auto x, auto& y) const { y = x + x; } };")
print(imbrex.__file__, imbrex._native.__file__, double(torch.ones(1)).item(), sep="\\n")
"""
BEFORE_EXAMPLE = """
import transformers, torch
sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=300, **sizes))
"""
AFTER_EXAMPLE = """
with imbrex.profile() as profile:
    model(ids := torch.randint(300, (8, 64)), labels=ids).loss.backward()
assert profile.native["linear"]
"""
EXAMPLE = snippets("python")["README.md"][0]


def built(kind, folder):
    run(sys.executable, "-m", "build", f"--{kind}", CPU_ONLY, "--outdir", folder / "dist", ROOT, folder=folder)
    return next((folder / "dist").iterdir())


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_trains_and_compiles_a_kernel(kind, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = f"git+{ROOT.as_uri()}" if kind == "git" else built(kind, tmp_path)
    if kind == "wheel":
        run(sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", tmp_path / "audited", source, folder=tmp_path)
        (source,) = (tmp_path / "audited").iterdir()
        assert "manylinux" in source.name
        assert ("-cp312-abi3-" in source.name) == (sys.version_info >= (3, 12))
        assert {"imbrex/py.typed", "imbrex/_native.pyi"} <= set(zipfile.ZipFile(source).namelist())

    environment = tmp_path / "new environment"
    venv.create(environment, with_pip=True)
    python = environment / "bin/python"
    run(python, "-m", "pip", "install", "--no-deps", CPU_ONLY, source, folder=tmp_path)
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    with monkeypatch.context() as without_compiler:
        without_compiler.setenv("PATH", str(environment / "bin"))
        without_compiler.delenv("CXX", raising=False)
        run(python, "-c", BEFORE_EXAMPLE + EXAMPLE + AFTER_EXAMPLE, folder=tmp_path)
        run(environment / "bin/imbrex", "train", "--epochs", "3", "--json", "report.json", folder=tmp_path)
    assert json.loads((tmp_path / "report.json").read_text())["test_accuracy"] > 0.5
    *files, result = run(python, "-c", KERNEL, folder=tmp_path).splitlines()
    assert all(Path(file).is_relative_to(environment) for file in files)
    assert result == "2.0"
