"""The estimate with which `imbrex check` ends, and the checking of a few layers in place of a large model."""

import imbrex
import models
import pytest
import torch
import transformers as hf
from imbrex._check.comparison import Comparison
from imbrex._cli import main
from imbrex._cli.check import depth, job, training, trl_loss
from imbrex._cli.check.batches import batches_for
from imbrex._cli.check.costs import Cost, Costs
from imbrex._cli.check.estimate import Estimate
from imbrex._cli.check.loading import Source
from imbrex._graph.structure import repeated_blocks
from imbrex._runtime.native import native
from marks import slow

GB = 10**9
DEEP = models.SIZES | {"num_hidden_layers": 6, "vocab_size": models.WORDS, "num_key_value_heads": 2}
# Its first five layers are dense, and the last has experts.
LATE_EXPERTS = {
    "mlp_only_layers": [0, 1, 2, 3, 4],
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
}
BUILDS = {
    "Llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DEEP)),
    "GPT-2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=83, n_embd=32, n_layer=6, n_head=2)),
    "Gemma 3": lambda: hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**DEEP, head_dim=8)),
    "BERT": lambda: hf.BertForMaskedLM(hf.BertConfig(**DEEP)),
    "ViT": lambda: hf.ViTForImageClassification(hf.ViTConfig(**DEEP, image_size=24, patch_size=6)),
}


def source_of(model, folder):
    model.save_pretrained(folder)
    return Source(str(folder))


def costs(*, on, off):
    """Takes the gigabytes with and without checkpointing."""
    return Costs(Cost(3, job.Memory(on * GB, packed=0)), None, Cost(2, job.Memory(off * GB, packed=0)))


def told(full_width, four_bits=None, **changes):
    settings = {"samples": 1001, "batch": 10, "free_bytes": 16 * GB, "base_bytes": GB, "checkpointing": True}
    settings |= {"setting": "activation_checkpointing", "trains_all": False, "stock": Cost(90, job.Memory(40 * GB, 0))}
    return " ".join(str(Estimate(**settings | changes, full_width=full_width, four_bits=four_bits)).split())


@pytest.mark.parametrize(
    ("full_width", "four_bits", "words"),
    [
        (costs(on=4, off=8), None, "stock 90.00 s 2.5 h 41.0 GB does not fit imbrex 3.00 s 5.0 min 5.0 GB without"),
        (costs(on=4, off=8), None, "off would fit, and gains 1.50x. TRL turns it on by default, so pass activation_"),
        (costs(on=4, off=20), None, "Keep checkpointing on, since the job needs 21.0 GB"),
        (costs(on=4, off=14.5), None, "15.5 GB too tight Keep checkpointing on"),
        (costs(on=30, off=40), costs(on=7, off=12), "4 bits is what makes it fit"),
        (costs(on=30, off=40), costs(on=7, off=12), "(bits=4) Turning checkpointing off would fit"),
        (costs(on=30, off=40), costs(on=7, off=17), "(bits=4) Keep checkpointing on"),
        (costs(on=99, off=120), costs(on=20, off=40), "The job does not fit. Try a smaller --batch"),
    ],
)
def test_what_the_estimate_says(full_width, four_bits, words):
    assert words in told(full_width, four_bits)


def test_a_job_with_no_checkpoints_is_told_if_it_needs_them():
    assert "Turn checkpointing on, since the job needs 21.0 GB" in told(costs(on=20, off=4), checkpointing=False)


def test_packed_weights_take_only_spare_memory():
    assert "5.0 min 12.2 GB" in told(Costs(Cost(3, job.Memory(10 * GB, packed=20 * GB)), None, None))


@pytest.mark.parametrize("name", BUILDS)
def test_a_few_layers_give_the_whole_jobs_time_and_weights(name, tmp_path, monkeypatch):
    """A made-up clock gives a second to each block, and ten to an output layer."""

    def seconds(self, model):
        real(self, model)
        return len(list(repeated_blocks(model))) + 10 * (model.get_output_embeddings() is not None)

    real, source = Comparison.seconds, source_of(whole := BUILDS[name](), tmp_path)
    monkeypatch.setattr(Comparison, "seconds", seconds)
    monkeypatch.setattr(job, "_update_seconds", lambda _: 0)
    monkeypatch.setattr(job, "peak_growth", lambda *_, **__: 0)
    monkeypatch.setattr(job, "bytes_at_rest", lambda: 0)
    batches = batches_for(source.skeleton, "", count=2, length=12, texts=None)
    short, expected = source.load(layers=2), whole.state_dict()
    assert len(list(repeated_blocks(short))) == 2
    assert all(torch.equal(value, expected[key]) for key, value in short.state_dict().items())
    found = job.Job(short, batches, None, job.Shortfall.of(source.shorter_skeleton(2), source.skeleton))
    assert found.seconds(found.variant({})) == pytest.approx(6 if name == "ViT" else 16)
    outside_blocks = short.num_parameters() - (whole.num_parameters() - short.num_parameters()) / 2
    missing_gradients = (whole.num_parameters() - outside_blocks) * 4 / 6
    assert found.memory(found.stock).needed == pytest.approx(4 * (3 * whole.num_parameters() + missing_gradients))


def test_the_layers_that_are_loaded_follow_the_free_memory(tmp_path):
    source = source_of(BUILDS["Llama"](), tmp_path)
    demand = depth.Demand({"input_ids": torch.zeros(2, 8).long()}, trains_all=True, uses_trl=False)
    for layers, expected in (6, None), (5, 4), (3, 3), (1, 1):
        needed = demand.most_bytes(source.shorter_skeleton(layers) or source.skeleton)
        assert depth.layers_to_load(source, demand, free_bytes=int(needed * 1.35), wanted=None) == expected


def test_each_kind_of_block_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(depth, "MOST_WEIGHTS_WHOLE", 0)
    config = hf.Qwen3MoeConfig(**DEEP | {"num_hidden_layers": 9}, **LATE_EXPERTS)
    demand = depth.Demand({"input_ids": torch.zeros(2, 8).long()}, trains_all=False, uses_trl=False)
    assert depth.layers_to_load(source_of(hf.Qwen3MoeForCausalLM(config), tmp_path), demand, GB, wanted=None) == 6


@pytest.mark.parametrize(
    ("flags", "free_bytes", "message"),
    [
        ([], 1000, "Even to check it takes"),
        (["--inference"], 1000, "--inference loads all"),
        (["--layers", "2"], GB, "cannot be cut to 2 layers"),
        (["--loss", "trl"], GB, "is for a causal language model"),
    ],
)
def test_what_cannot_be_checked_is_refused_unread(flags, free_bytes, message, tmp_path, capsys, monkeypatch):
    hf.AlbertConfig(**DEEP, architectures=["AlbertForMaskedLM"]).save_pretrained(tmp_path)  # Its layers share weights.
    monkeypatch.setattr(native, "free_memory_bytes", lambda: free_bytes)
    assert main(["check", str(tmp_path), *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("config", "kind"), [(hf.LlamaConfig, hf.LlamaForCausalLM), (hf.BertConfig, hf.BertModel)])
def test_a_configuration_may_name_no_class(config, kind, tmp_path):
    config(**DEEP).save_pretrained(tmp_path)
    assert type(Source(str(tmp_path)).skeleton) is kind


def test_without_trl_a_model_keeps_its_own_loss(monkeypatch):
    monkeypatch.setattr(trl_loss, "find_spec", lambda _: None)
    assert not trl_loss.is_chosen(models.llama()[0], loss=None)
    with pytest.raises(Exception, match="needs a recent TRL"):
        trl_loss.is_chosen(models.llama()[0], loss="trl")


@pytest.mark.parametrize(
    "build",
    [
        slow(
            lambda: hf.T5ForConditionalGeneration(
                hf.T5Config(vocab_size=83, d_model=32, d_ff=56, decoder_start_token_id=0)
            )
        ),
        slow(lambda: imbrex.quantize(BUILDS["Llama"]())),
    ],
    ids=["T5", "quantised"],
)
def test_the_command_on_a_few_layers(build, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(training, "options_that_apply", lambda *_: [{}])
    build().save_pretrained(tmp_path)
    assert main(["check", str(tmp_path), "--layers", "2", "--length", "12", "--lora", "--samples", "50"]) == 0
    out = capsys.readouterr().out
    assert all(words in out for words in ("Only 2 of its 6 layers", "an estimate for 50 samples", "with checkpointing"))


@pytest.mark.slow
def test_a_model_that_fits_only_in_four_bits(tmp_path, capsys, monkeypatch):
    """The folder has only the first layers of this model's 3.7 GB."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**DEEP | sizes)).bfloat16()
    model.config.num_hidden_layers = 240
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(native, "free_memory_bytes", lambda: 2 * GB)
    monkeypatch.setattr(training, "options_that_apply", lambda *_: [{}])
    assert main(["check", str(tmp_path), "--lora", "4", "--checkpointing", "--length", "12", "--loss", "own"]) == 0
    out = capsys.readouterr().out
    assert "Only 4 of its 240 layers are loaded" in out
    assert "Loading in 4 bits is what makes it fit" in out
