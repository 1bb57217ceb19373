"""`imbrex.check(..., inference=True)` and `imbrex check --inference`."""

import imbrex
import models
import peft
import pytest
import torch
import transformers as hf
from imbrex._check import inference_tasks
from imbrex._check.inference_tasks import Generation
from imbrex._cli import main
from imbrex._cli.check.batches import inference_batch_for
from imbrex._eager.options import options_of
from imbrex._ops import activation
from marks import slow
from torch import nn


@pytest.fixture
def untraced(monkeypatch):
    """Tracing the blocks would take most of a test's time."""
    monkeypatch.setattr("imbrex._check.inference.repeated_blocks", lambda _: iter(()))


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    monkeypatch.setattr(inference_tasks, "_LEAST_SECONDS", 0)
    monkeypatch.setattr("imbrex._cli.check.batches.NEW_TOKENS", 4)


def prompts(**more):
    is_real = torch.arange(7).flip(0) < torch.tensor([[7], [3]])
    return {
        "input_ids": torch.randint(3, models.WORDS, (2, 7)),
        "attention_mask": is_real.long(),
        "max_new_tokens": 4,
    } | more


@pytest.mark.usefixtures("untraced")
def test_the_report_of_generation():
    model, batch = models.llama()[0].train(), prompts()
    state = torch.get_rng_state()
    report = imbrex.check(model, batch, inference=True)
    assert report.agrees
    assert 0 < report.error < 1e-5
    assert report.same_tokens == 1
    assert list(report.rates) == list(report.stock_rates) == ["prompt tokens", "new tokens"]
    assert report.profile.native["linear"] == 4 * 15
    assert all(words in str(report) for words in ("logit error", "100.0% are stock's", "new tokens"))
    assert model.training
    assert options_of(model) is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.usefixtures("untraced")
def test_a_quantised_model_with_adapters_is_checked_in_its_own_precision():
    adapters = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    model = imbrex.optimize(peft.get_peft_model(imbrex.quantize(models.llama()[0]), adapters), precision="int8")
    report = imbrex.check(model, prompts(), inference=True)
    assert report.agrees
    assert report.options == {"precision": "int8"}
    assert options_of(model).precision == "int8"


def test_a_model_that_would_choose_other_tokens_is_led_along_the_first_ones():
    (first, _), (second, _), batch = models.llama(), models.llama(tie_word_embeddings=False), prompts()
    task = Generation(batch)
    assert task.outputs(first.eval())[1] == 1
    logits, same_tokens = task.outputs(second.eval())
    assert same_tokens < 0.5
    text = first.generate(**batch, min_new_tokens=4, do_sample=False)[:1]
    expected = second(text).logits[0, 6:-1]
    difference = (torch.stack(logits)[:, 0] - expected)[:, 3:]  # The end-of-text token is forbidden.
    assert difference.std(-1).max() < 1e-5 < expected.std(-1).min()


def test_the_rates_count_real_tokens_and_leave_the_prompt_out_of_decoding(monkeypatch):
    model, task, clock = models.llama()[0].eval(), Generation(prompts()), iter([0, 5, 6, 7, 8])
    monkeypatch.setattr(inference_tasks, "time", type("Clock", (), {"perf_counter": lambda: next(clock)}))
    assert task.rates(model) == {"prompt tokens": 10 / 5, "new tokens": 6 / 3}


@pytest.mark.usefixtures("untraced")
def test_the_report_of_an_encoder():
    model, batch = models.bert(dropout=0.1)
    report = imbrex.check(model.base_model.requires_grad_(False), batch, inference=True)
    assert 0 < report.error < 1e-5
    assert report.same_tokens is None
    assert list(report.rates) == ["sentences"]


@pytest.mark.usefixtures("untraced")
def test_an_encoder_may_take_and_return_a_tokenizers_mapping():
    """A SentenceTransformer does."""
    model = models.Formula(lambda mlp, features: hf.BatchEncoding({"embedding": mlp(features["x"])}), models.mlp())
    report = imbrex.check(model, (hf.BatchEncoding({"x": torch.randn(4, 12)}),), inference=True)
    assert 0 < report.error < 1e-5


@pytest.mark.parametrize(("precision", "least_error"), [("high", 0), ("int8", 1e-3), ("bf16", 1e-3)])
def test_each_precision_is_compared_with_float32(precision, least_error):
    report = imbrex.check(nn.Linear(256, 256), torch.randn(256, 256), precision=precision, inference=True)
    assert least_error < report.error < report.tolerance


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: (models.mlp(), torch.randn(4, 12), torch.sum), "takes no loss"),
        (lambda: (models.mlp(), torch.full((4, 12), torch.nan)), "stock's own outputs"),
        (lambda: (models.mlp(), {}), "no tensor of inputs"),
        (lambda: (models.Formula(torch.argmax), torch.ones(3)), "no floating-point tensor"),
        (lambda: (nn.Linear(2, 1, device="meta"), torch.ones(2)), "must be on the CPU"),
        (lambda: (models.llama()[0], prompts(max_new_tokens=1)), "must be at least 2"),
        (lambda: (models.llama()[0], {}), "no prompts"),
        (lambda: (models.llama()[0], "Hello"), "the prompts' tokens or a mapping"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        imbrex.check(*arguments(), inference=True)


def whisper():
    sizes = {"d_model": 32, "vocab_size": 83, "num_mel_bins": 8, "max_source_positions": 10, "pad_token_id": 0}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1, "begin_suppress_tokens": None}
    for part in "encoder", "decoder":
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 48}
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**sizes)), None


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize(
    ("build", "rate"),
    [
        (models.llama, "new tokens/s"),
        (models.bert, "sentences/s"),
        slow(models.t5, "new tokens/s"),
        slow(whisper, " prompts/s"),
        slow(models.vit, "inputs/s"),
    ],
)
def test_the_command(build, rate, tmp_path, capsys):
    build()[0].save_pretrained(tmp_path)
    assert main(["check", str(tmp_path), "--inference", "--length", "12"]) == 0
    out = capsys.readouterr().out
    assert all(words in out for words in ("the results agree", rate, '+ precision="int8"'))


@pytest.mark.slow
def test_the_command_ends_with_the_line_for_traced_decoding(tmp_path, capsys, monkeypatch):
    def rates(self, model):
        options = options_of(model)
        return real(self, model) | {"new tokens": 1 if options is None else 4 if options.precision == "int8" else 2}

    real = Generation.rates
    monkeypatch.setattr(Generation, "rates", rates)
    models.llama()[0].save_pretrained(tmp_path)
    assert main(["check", str(tmp_path), "--inference", "--length", "12", "--lora", "4"]) == 0
    *_, int8_promise, int8_line, _, promise, line = capsys.readouterr().out.splitlines()
    assert int8_promise.startswith("For 4.00x in decoding, if an error of")
    assert int8_line.strip() == 'model = imbrex.optimize(model, compile=True, precision="int8")'
    assert promise == "For 2.00x in decoding, add this line:"
    assert line.strip() == "model = imbrex.optimize(model, compile=True)"


def test_made_up_prompts_are_padded_on_the_left_and_leave_room():
    batch = inference_batch_for(models.gpt2(n_positions=22)[0], "", count=3, length=128, texts=None)
    assert batch["input_ids"].shape[1] + batch["max_new_tokens"] == 20
    assert batch["attention_mask"][:, -1].all()
    assert not batch["attention_mask"][-1, 0]


@pytest.mark.usefixtures("untraced")
def test_the_command_fails_if_the_logits_disagree(tmp_path, capsys, monkeypatch):
    right = activation.activate
    monkeypatch.setattr(activation, "activate", lambda *args: right(*args) * 1.5)
    models.llama()[0].save_pretrained(tmp_path)
    assert main(["check", str(tmp_path), "--inference", "--length", "12"]) == 1
    out = capsys.readouterr().out
    assert "THE RESULTS DISAGREE" in out
    assert "model = " not in out


@pytest.mark.parametrize("words", ["--checkpointing", "--layers 2", "--samples 9", "--loss own"])
def test_the_command_refuses_the_flags_for_training(words, capsys):
    assert main(["check", "any", "--inference", *words.split()]) == 2
    assert f"{words.split()[0]} is for training" in capsys.readouterr().err
