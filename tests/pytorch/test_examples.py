"""The examples and the manual's snippets, on tiny models in place of the pretrained ones."""

import importlib
import json
import re
import runpy
from pathlib import Path

import imbrex
import models
import peft
import pytest
import transformers
from marks import slow
from models import save_with_tokenizer
from paths import PAGES

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(monkeypatch, name, *args):
    monkeypatch.setattr("sys.argv", [name, *map(str, args)])
    with imbrex.profile() as profile:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return profile.native


def test_finetune_vit(tmp_path, monkeypatch, capsys):
    models.vit()[0].save_pretrained(tmp_path)
    assert run(monkeypatch, "finetune_vit.py", "--model", tmp_path, "--steps", 3)["adamw"] == 3
    assert "accuracy on 100 other images" in capsys.readouterr().out


def test_lora_trainer(tmp_path, monkeypatch):
    model, tokenizer = models.llama(vocab_size=384)[0], transformers.ByT5Tokenizer()
    for part in model, tokenizer:
        part.save_pretrained(tmp_path)
    calls = run(monkeypatch, "lora_trainer.py", "--model", tmp_path, "--steps", 2, "--out", tmp_path / "out")
    assert calls["linear_cross_entropy"] == 2
    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "out")
    assert all(parameter.any() for name, parameter in adapted.named_parameters() if "lora_B" in name)


def test_trl_sft(tmp_path, monkeypatch):
    save_with_tokenizer(model := models.llama(vocab_size=258)[0], tmp_path)
    chats = [{"messages": [{"role": "user", "content": "Why? " * length}]} for length in range(1, 9)]
    (tmp_path / "chats").write_text("\n".join(map(json.dumps, chats)))
    arguments = "--model", tmp_path, "--chats", tmp_path / "chats", "--bits", 4, "--steps", 2, "--out", tmp_path / "out"
    calls = run(monkeypatch, "trl_sft.py", *arguments)
    assert calls["lora"] == 28
    assert calls["skip_padding"]
    assert calls["matmul"] == 2
    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "out")
    assert all(parameter.any() for name, parameter in adapted.named_parameters() if "lora_B" in name)


@pytest.mark.slow
def test_trl_grpo(tmp_path, monkeypatch):
    save_with_tokenizer(model := models.llama(vocab_size=258)[0], tmp_path)
    calls = run(monkeypatch, "trl_grpo.py", "--model", tmp_path, "--steps", 2, "--out", tmp_path / "out")
    assert calls["scaled_dot_product_attention"] > 2 * 64  # Generation runs on imbrex too.
    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "out")
    assert all(parameter.any() for name, parameter in adapted.named_parameters() if "lora_B" in name)


def test_sentence_embeddings(tmp_path, monkeypatch):
    save_with_tokenizer(transformers.BertModel(transformers.BertConfig(**models.SIZES, vocab_size=258)), tmp_path)
    (tmp_path / "pairs").write_text(
        "a,b\nNA,12\n" + "".join(f"{'é' * n},{'word ' * n}\n" for n in range(1, 9)), "utf-8"
    )
    arguments = "--model", tmp_path, "--pairs", tmp_path / "pairs", "--steps", 2, "--out", tmp_path / "out"
    assert run(monkeypatch, "sentence_embeddings.py", *arguments)["skip_padding"]
    assert (tmp_path / "out/model.safetensors").exists()


@pytest.mark.slow
def test_triton_attention(triton_on_imbrex, capsys):
    runpy.run_path(str(EXAMPLES / "tutorials/triton_attention.py"), run_name="__main__")
    assert "agree with float64" in capsys.readouterr().out


SNIPPETS = {page.name: found for page in PAGES if (found := re.findall(r"```python\n(.*?)```", page.read_text(), re.S))}
SLOW_PAGES = "fine-tuning.md", "tile-language.md"  # Their snippets trace blocks or compile kernels for ten seconds.


@pytest.mark.filterwarnings("ignore:imbrex's FP8 has no effect")
@pytest.mark.parametrize("page", [slow(page) if page in SLOW_PAGES else page for page in SNIPPETS])
def test_the_snippets_run(page, tmp_path, monkeypatch, request):
    """A page's snippets follow each other. They are given a `model` and a `batch`."""
    monkeypatch.chdir(tmp_path)
    code = "".join(SNIPPETS[page])
    if "from_pretrained" in code or "SentenceTransformer(" in code:  # a folder of that name comes before the hub
        save_with_tokenizer(models.llama(vocab_size=258)[0], "HuggingFaceTB/SmolLM2-135M-Instruct")
        encoder = transformers.BertModel(transformers.BertConfig(**models.SIZES, vocab_size=258))
        save_with_tokenizer(encoder, "sentence-transformers/all-MiniLM-L6-v2")
    if "triton" in code:
        request.getfixturevalue("triton_on_imbrex")  # which undoes it
    for module, name in re.findall(r"^(modeling_(?:\w+))\.(\w+) =", code, re.M):
        path = f"transformers.models.{module.removeprefix('modeling_')}.{module}"
        monkeypatch.setattr(f"{path}.{name}", getattr(importlib.import_module(path), name))
    model, batch = models.llama()
    (tmp_path / "snippets.py").write_text(code)  # Triton reads a kernel's source from its file
    runpy.run_path("snippets.py", {"imbrex": imbrex, "model": model, "batch": batch})
