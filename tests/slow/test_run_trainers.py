"""The real `trl sft` command and a sentence-transformers script train under `imbrex run`, on tiny models."""

import json
import os
import re
import subprocess
import sys
import sysconfig

import models
import pytest
import transformers
from launching import run
from paths import ROOT

STEPS = 4
SETTINGS = f"""--use_cpu --output_dir out --save_strategy no --disable_tqdm true
--max_steps {STEPS} --eval_strategy steps --eval_steps {STEPS}""".split()
FLAGS = "--precision", "int8", "--skip-padding", "--profile"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def write_data(folder, records):
    folder.mkdir()
    for split in "train", "test":
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, records)))


@pytest.fixture
def sft(tmp_path):
    models.save_with_tokenizer(models.llama(vocab_size=258)[0], tmp_path / "model")
    write_data(tmp_path / "data", [{"text": "Why? " * (1 + length % 8)} for length in range(16)])
    adapters = "--use_peft", "--lora_target_modules", "all-linear", "--learning_rate", "1e-2"
    trl = f"{sysconfig.get_path('scripts')}/trl"
    return [trl, "sft", "--model_name_or_path", "model", "--dataset_name", "data", *adapters, *SETTINGS]


@pytest.fixture
def sentences(tmp_path):
    config = transformers.BertConfig(**models.SIZES, vocab_size=258, hidden_dropout_prob=0)
    config.attention_probs_dropout_prob = 0
    models.save_with_tokenizer(transformers.BertModel(config), tmp_path / "model")
    write_data(tmp_path / "data", [{"anchor": f"{n}é" * n, "positive": f"{n} word " * n} for n in range(1, 9)])
    # This rate lowers the loss by about a third. A higher one takes it near zero, where any rounding moves it by much.
    rate = "--learning_rate", "1e-3"
    return [sys.executable, ROOT / "bench/train_sentences.py", "model", "data", *rate, *SETTINGS]


def held_out_loss(done):
    assert done.returncode == 0, done.stderr
    return float(re.search(r"'eval_loss': '?([\d.e-]+)", done.stdout)[1])


@pytest.mark.parametrize("job", ["sft", "sentences"])
def test_it_learns_what_stock_does(job, request):
    command = request.getfixturevalue(job)
    stock, ours = subprocess.run(command, capture_output=True, text=True), run(*FLAGS, *command)
    assert held_out_loss(ours) == pytest.approx(held_out_loss(stock), rel=0.02)
    assert ours.stderr.count("Wall time") == 1
    assert re.search(r"^adamw ", ours.stderr, re.MULTILINE), ours.stderr
    assert re.search(r"^skip_padding", ours.stderr, re.MULTILINE), ours.stderr


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="two ranks need two CPUs")
def test_two_ranks_of_trl_share_the_data(sft):
    done = run("--processes", 2, *FLAGS, *sft)
    assert held_out_loss(done) < 5.55  # An even guess among the 258 tokens has that loss.
    assert re.search(rf"'epoch': '?{STEPS}\b", done.stdout)  # Two batches of 8 are a whole epoch.
    assert "2 processes" in done.stderr
