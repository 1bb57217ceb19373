"""The examples, on tiny models in place of the pretrained ones."""

import runpy
from pathlib import Path

import imbrex
import models
import peft
import transformers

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
