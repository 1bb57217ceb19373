"""`imbrex.check` and the command of that name."""

import re

import imbrex
import models
import pytest
import torch
import transformers as hf
from imbrex._check.comparison import Comparison
from imbrex._cli import main
from imbrex._cli.check import advice, job, training
from imbrex._cli.check.batches import Batches
from imbrex._eager.options import options_of
from imbrex._ops import activation
from marks import slow
from torch import nn


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    """Each measurement of memory would collect the whole test run's garbage."""
    monkeypatch.setattr("imbrex._check.memory._release_free_memory", lambda: None)


@pytest.fixture
def wrong_kernel(monkeypatch):
    right = activation.activate
    monkeypatch.setattr(activation, "activate", lambda *args: right(*args) * 1.05)


@pytest.fixture
def no_options(monkeypatch):
    """Tracing the blocks would take most of a test's time."""
    monkeypatch.setattr(training, "options_that_apply", lambda *_: [{}])


@pytest.fixture
def no_optimiser(monkeypatch):
    monkeypatch.setattr(job, "_update_seconds", lambda _: 0)


def job_of(model, batch):
    return job.Job(model, Batches(typical=batch, longest=batch), precision=None)


def test_the_report():
    model, batch = models.bert(dropout=0.1)
    state = torch.get_rng_state()
    report = imbrex.check(model, batch)
    assert report.agrees
    assert 0 < report.gradient_error < 1e-5
    assert report.padding == pytest.approx(1 - (17 + 9 + 3) / (3 * 17))
    assert report.amdahl_bound > report.stock_seconds / report.seconds
    assert report.profile.native["dropout"] > 0
    assert all(word in str(report) for word in ["gradient error", "step time", "peak memory", "padding", "Amdahl"])
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("highest", 1e-3), ("high", 0.02), ("int8", 0.25), ("bf16", 0.05)]
)
def test_each_precision_has_its_tolerance(precision, tolerance):
    model, x = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256)), torch.randn(256, 256)
    report = imbrex.check(model, x, lambda y: (y - x).square().mean(), precision=precision)
    assert report.agrees
    assert report.tolerance == tolerance
    assert precision != "bf16" or report.gradient_error > 1e-3


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="highest, high, bf16, int8"):
        imbrex.check(models.mlp(), torch.randn(4, 12), precision="int7")


def test_a_model_of_ones_own_shows_what_fell_back():
    model = nn.Sequential(models.mlp(), nn.SiLU(inplace=True))
    report = imbrex.check(model, torch.randn(4, 12), loss=torch.sum)
    assert report.agrees
    assert "silu x 1: no kernel in place" in str(report)


def test_a_model_with_no_loss_is_refused():
    with pytest.raises(ValueError, match="the model returned no loss"):
        imbrex.check(models.mlp(), torch.randn(4, 12))


@pytest.mark.parametrize("build", [models.vit, models.bert, slow(models.gpt2), slow(models.t5)])
@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.base_model], ids=["whole", "no head"])
def test_the_command_on_a_folder(build, part, tmp_path, capsys, no_options):
    part(build()[0]).save_pretrained(tmp_path)
    assert main(["check", str(tmp_path), "--length", "20"]) == 0
    out = capsys.readouterr().out
    assert "the results agree" in out
    assert "an estimate for 1,000 samples in batches of 4" in out


@pytest.mark.filterwarnings("error:.*checkpointing_(en|dis)able")  # Transformers warns of the name that it will drop.
def test_the_command_with_adapters_and_checkpoints(tmp_path, capsys, monkeypatch, no_options):
    trained = []
    monkeypatch.setattr(training, "Job", lambda model, *rest: trained.append(model) or job.Job(model, *rest))
    models.llama()[0].save_pretrained(tmp_path)
    assert main(["check", str(tmp_path), "--length", "20", "--lora", "4", "--checkpointing", "--loss", "own"]) == 0
    assert "the results agree" in capsys.readouterr().out
    assert trained[0].model.layers[0].gradient_checkpointing
    assert all(("lora" in name) == parameter.requires_grad for name, parameter in trained[0].named_parameters())


@pytest.mark.slow
def test_the_command_gives_the_fastest_line_that_agrees(tmp_path, capsys, monkeypatch, no_optimiser):
    def seconds(self, model):
        real(self, model)
        options = options_of(model)
        whole = 4 if options is None else 1 if options.precision == "int8" else 2 if options.fuses_loss else 3
        return whole if model.model.layers[0].gradient_checkpointing else whole / 1.25

    real = Comparison.seconds
    monkeypatch.setattr(Comparison, "seconds", seconds)
    monkeypatch.setattr(advice, "_has_int8", lambda: True)
    models.llama()[0].save_pretrained(tmp_path)
    assert main(["check", str(tmp_path), "--length", "20", "--lora", "4", "--checkpointing"]) == 0
    out = capsys.readouterr().out
    told, _, estimate = out.partition("\n\nThis is an estimate")
    assert [line.strip() for line in told.splitlines()[-4:]] == [
        "For 2.00x, add this line:",
        "model = imbrex.optimize(model, compile=True, skip_padding=True, fuse_loss=True)",
        "Or, with no edit:",
        "imbrex run --skip-padding --fuse-loss train.py",
    ]
    assert 'fuse_loss=True, precision="int8")' in out
    assert "imbrex run --skip-padding --fuse-loss --precision int8 train.py" in out
    assert all(name in out for name in ("lora", "chunked_log_prob", "For 4.00x"))
    assert re.findall(r"([\d.]+) min", estimate) == ["16.7", "8.3", "4.2", "6.7"]  # An epoch has 250 steps.
    assert "Turning checkpointing off would fit, and gains 1.25x" in estimate


def test_an_option_that_fails_is_left_out_of_the_later_ones(monkeypatch):
    model, batch = models.bert()
    del batch["labels"]
    monkeypatch.setattr(job, "loss_of", lambda output, mask: output[0][..., 0].mean())
    found = advice.advise(
        job_of(model.base_model, batch), [{}, {"skip_padding": True}, {"compile": True}], lambda: None
    )
    assert "skip_padding" in found.trials[1].refusal  # the loss reads padded positions
    assert found.trials[2].options == {"compile": True}
    assert "skip_padding" not in str(found).rpartition("\n\n")[2]


def test_int8_is_not_advised_where_it_loses_to_stock(monkeypatch):
    def seconds(self, model):
        options = options_of(model)
        return 2 if options is None else 3 if options.precision == "int8" else 4

    monkeypatch.setattr(Comparison, "seconds", seconds)
    told = str(advice.advise(job_of(*models.bert()), [{}, {"precision": "int8"}], lambda: None))
    assert "gains nothing" in told
    assert "model = " not in told


def test_the_command_takes_a_users_texts_up_to_the_models_limit(tmp_path, capsys, no_options):
    config = hf.GPT2Config(vocab_size=384, n_embd=32, n_layer=1, n_head=2, n_positions=22)
    for part in hf.GPT2ForSequenceClassification(config), hf.ByT5Tokenizer():
        part.save_pretrained(tmp_path)
    (tmp_path / "a.txt").write_text("one two\n" + "word " * 50)
    assert main(["check", str(tmp_path), "--texts", str(tmp_path / "a.txt")]) == 0
    out = capsys.readouterr().out
    assert "1 of 2 texts were cut to 20 tokens" in out
    assert "an estimate for 2 samples" in out
    assert "input_ids [4, 20]" in out


SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


@pytest.mark.parametrize(
    "build",
    [
        lambda: hf.CLIPModel(hf.CLIPConfig(text_config=SMALL, vision_config=SMALL | {"image_size": 64})),
        lambda: hf.XLNetLMHeadModel(hf.XLNetConfig(vocab_size=301, d_model=64, n_layer=1, n_head=4, d_inner=64)),
        lambda: hf.BertForMultipleChoice(hf.BertConfig(vocab_size=301, **SMALL)),
        lambda: hf.GPT2ForSequenceClassification(hf.GPT2Config(vocab_size=301, n_embd=32, n_layer=1, n_head=2)),
    ],
    ids=["CLIP", "XLNet", "multiple choice", "no padding token"],
)
def test_the_command_makes_up_other_kinds_of_batch(build, tmp_path, no_options):
    build().save_pretrained(tmp_path)
    assert main(["check", str(tmp_path), "--length", "20"]) == 0


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), "memory ran out. Try a smaller --batch"),
        (lambda: bytearray(2**60), "memory ran out"),
        (lambda: [][0], "failed (list index out of range)"),
    ],
)
def test_a_step_that_fails_gets_a_message(fail, message, tmp_path, capsys, monkeypatch):
    models.bert()[0].save_pretrained(tmp_path)
    monkeypatch.setattr(nn.Embedding, "forward", lambda *args: fail())
    assert main(["check", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("wrong_kernel")
@pytest.mark.parametrize("tries_options", [False, slow(True)])
def test_the_command_fails_if_the_results_disagree(tries_options, tmp_path, capsys, request):
    if not tries_options:
        request.getfixturevalue("no_options")
    models.bert()[0].save_pretrained(tmp_path)
    assert main(["check", str(tmp_path)]) == 1
    assert "THE RESULTS DISAGREE" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "message"), [("missing", "is not a folder"), ("", "cannot be loaded")])
def test_the_command_names_a_model_that_it_cannot_load(name, message, tmp_path, capsys):
    assert main(["check", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err


def test_the_command_knows_a_folder_of_adapters(tmp_path, capsys):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert main(["check", str(tmp_path)]) == 2
    assert "base model" in capsys.readouterr().err


def test_a_model_on_another_device_is_refused():
    with pytest.raises(ValueError, match="must be on the CPU"):
        imbrex.check(torch.nn.Linear(2, 1, device="meta"), torch.ones(2))


def test_a_batch_with_no_finite_loss_is_refused():
    with pytest.raises(ValueError, match="stock's own loss on this batch is nan"):
        imbrex.check(nn.Linear(4, 4), torch.ones(0, 4), loss=torch.mean)


def test_the_callers_model_keeps_its_options_and_gradients():
    model = imbrex.optimize(nn.Linear(4, 4)).eval()
    model.weight.grad = gradient = torch.ones(4, 4)
    imbrex.check(model, torch.ones(2, 4), loss=torch.sum)
    assert (model.weight.grad is gradient, model.training, options_of(model) is None) == (True, False, False)


def test_a_model_is_checked_in_its_own_precision():
    model = imbrex.optimize(nn.Linear(64, 64), precision="int8")
    report = imbrex.check(model, torch.randn(64, 64), loss=lambda output: output.square().mean())
    assert report.agrees
    assert report.gradient_error > 1e-3
