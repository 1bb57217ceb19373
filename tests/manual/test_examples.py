"""The examples run, on tiny models in place of the pretrained ones."""

import json
import runpy

import imbrex
import models
import peft
import pytest
import transformers
from models import save_with_tokenizer
from paths import ROOT

EXAMPLES = ROOT / "examples"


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
