"""The manual's Python runs, and its C++ is the source's."""

import importlib
import re
import runpy

import imbrex
import models
import peft
import pytest
from manual import save_stand_ins, snippets
from marks import slow
from paths import ROOT

PYTHON = snippets("python")
SLOW = "README.md", "docs/guide/fine-tuning.md", "docs/guide/tile-language.md"  # They train or compile for ten seconds.


@pytest.mark.filterwarnings("ignore:imbrex's FP8 has no effect")
@pytest.mark.parametrize("page", [slow(page) if page in SLOW else page for page in PYTHON])
def test_the_python_runs(page, tmp_path, monkeypatch, request):
    """A page's snippets follow each other. They are given a `model`, a `batch` and trained adapters in `out`."""
    monkeypatch.chdir(tmp_path)
    save_stand_ins(code := "".join(PYTHON[page]))
    if "AutoPeftModel" in code:
        models.save_with_tokenizer(base := models.llama(vocab_size=258)[0], "base")
        adapted = peft.get_peft_model(type(base).from_pretrained("base"), peft.LoraConfig(task_type="CAUSAL_LM"))
        models.save_with_tokenizer(adapted, "out")
    if "triton" in code:
        request.getfixturevalue("triton_on_imbrex")  # The fixture switches it off again.
    for module, name in re.findall(r"^(modeling_(?:\w+))\.(\w+) =", code, re.M):
        path = f"transformers.models.{module.removeprefix('modeling_')}.{module}"
        monkeypatch.setattr(f"{path}.{name}", getattr(importlib.import_module(path), name))
    model, batch = models.llama()
    (tmp_path / "snippets.py").write_text(code)  # Triton reads a kernel's source from its file.
    with imbrex.profile() as profile:
        runpy.run_path("snippets.py", {"imbrex": imbrex, "model": imbrex.optimize(model), "batch": batch})
    assert profile.native or "imbrex" not in code
    assert (tmp_path / "my-model/model.safetensors").exists() == ("my-model" in code)


def test_the_cpp_is_from_a_kernel():
    sources = "".join(path.read_text() for path in (ROOT / "include/imbrex/kernels").glob("*.h"))
    assert [block for blocks in snippets("cpp").values() for block in blocks if block not in sources] == []
