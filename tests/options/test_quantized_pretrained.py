"""Quantised models go through `save_pretrained`, `from_pretrained` and the trainers whole."""

import copy
import json
import pickle
import subprocess
import sys

import imbrex
import models
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:imbrex. a quantised layer that is written to")


def with_joined_weights():
    """Its checkpoints have one weight where the model has two."""
    config = transformers.Dinov2Config(**models.SIZES, image_size=28, use_swiglu_ffn=True)
    return transformers.Dinov2ForImageClassification(config), {"pixel_values": torch.randn(2, 3, 28, 28)}


FAMILIES = [
    models.llama,
    models.gpt2,
    models.bert,
    models.t5,
    models.vit,
    models.mixtral,
    models.gpt_oss,
    with_joined_weights,
]


def assert_same_model(got, expected, batch):
    assert_close(got.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert_close(got.eval()(**batch).logits, expected.eval()(**batch).logits)


def saved_config(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def is_saved_as_blocks(folder):
    return any(name.endswith("weight_blocks") for name in safetensors.torch.load_file(folder / "model.safetensors"))


@pytest.mark.parametrize("build", FAMILIES)
def test_a_saved_model_comes_back(build, tmp_path):
    model, batch = build()
    loaded = imbrex.quantize(model, bits=8)
    for folder in tmp_path / "first", tmp_path / "again":
        loaded.save_pretrained(folder, max_shard_size="10KB")
        loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
        assert saved_config(folder) == {"quant_method": "imbrex", "bits": 8}
        assert not any(report.values())
        assert_same_model(loaded, model, batch)


@pytest.mark.parametrize("build", FAMILIES)
def test_a_config_quantises_while_loading(build, tmp_path):
    model, batch = build()
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=imbrex.QuantizationConfig(bits=4))
    assert_same_model(loaded, imbrex.quantize(model, bits=4), batch)
    again = tmp_path / "again" if sys.platform == "win32" else tmp_path  # Windows cannot replace a mapped file.
    loaded.save_pretrained(again)
    assert_same_model(type(model).from_pretrained(again), model, batch)


def test_parts_that_were_quantised_alone(tmp_path):
    model, batch = models.llama()
    imbrex.quantize(model.model.layers[0].mlp, bits=4)
    imbrex.quantize(model.model.layers[1].self_attn, bits=8)
    model.save_pretrained(tmp_path)
    assert_same_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), model, batch)


def test_another_head_type_or_configuration(tmp_path):
    model, batch = models.llama(pad_token_id=0)
    imbrex.quantize(model).save_pretrained(tmp_path)
    for kind in transformers.AutoModel, transformers.AutoModelForSequenceClassification:
        assert_close(kind.from_pretrained(tmp_path).base_model.state_dict(), model.model.state_dict(), rtol=0, atol=0)
    assert_same_model(type(model).from_pretrained(tmp_path, config=model.config), model, batch)
    assert_same_model(type(model).from_pretrained(tmp_path, device_map="cpu"), model, batch)
    assert_same_model(type(model).from_pretrained(tmp_path, dtype="float16").float(), model.half().float(), batch)


def test_a_loaded_model_is_like_any_quantised_one(tmp_path):
    model, batch = models.llama()
    imbrex.quantize(model).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert b"imbrex._quantize.quantizer" not in pickle.dumps(loaded)
    assert loaded.num_parameters(only_trainable=True) == model.num_parameters(only_trainable=True)
    assert_same_model(copy.deepcopy(loaded), model, batch)


def test_an_ordinary_model_does_not_inherit_the_entry(tmp_path):
    imbrex.quantize(models.llama()[0]).save_pretrained(tmp_path)
    transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(tmp_path)).save_pretrained(tmp_path)
    assert saved_config(tmp_path) is None


@pytest.mark.parametrize(
    "change",
    [
        lambda state, name: state[f"{name}_format"].add_(torch.tensor([2, 0, 0, 0])),
        lambda state, name: state.pop(f"{name}_blocks"),
        lambda state, name: state.pop(f"{name}_format"),
        lambda state, name: state.update({f"{name}_blocks": state[f"{name}_blocks"][1:]}),
    ],
)
def test_a_damaged_folder_is_refused(change, tmp_path):
    imbrex.quantize(models.llama()[0]).save_pretrained(tmp_path)
    state = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    change(state, "model.layers.0.mlp.up_proj.weight")
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path, ignore_mismatched_sizes=True)


@pytest.mark.parametrize(
    "targets", [{"target_modules": ["q_proj"]}, {"target_modules": [], "target_parameters": ["experts.down_proj"]}]
)
def test_a_merged_model_is_saved_at_full_width(targets, tmp_path):
    model, batch = models.mixtral()
    imbrex.quantize(model).save_pretrained(tmp_path)
    model = peft.get_peft_model(
        type(model).from_pretrained(tmp_path), peft.LoraConfig(init_lora_weights=False, **targets)
    )
    expected = model(**batch).logits
    model.merge_and_unload().save_pretrained(tmp_path)
    assert saved_config(tmp_path) is None
    assert not is_saved_as_blocks(tmp_path)
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(**batch).logits, expected)


@pytest.mark.parametrize("has_adapters", [False, True])
def test_a_trainer_reloads_its_best_checkpoint_and_resumes(has_adapters, tmp_path):
    def train(resume=None, **options):
        model = copy.deepcopy(start)
        steps = {"max_steps": 3, "save_steps": 1, "eval_steps": 1, "eval_strategy": "steps", "learning_rate": 1e-2}
        arguments = transformers.TrainingArguments(
            tmp_path / "run", use_cpu=True, disable_tqdm=True, **steps, **options
        )
        transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows).train(resume)
        return model

    start, batch = models.llama()
    start, rows = imbrex.quantize(start), [{name: batch[name][row] for name in batch} for row in range(3)]
    start = peft.get_peft_model(start, peft.LoraConfig(task_type="CAUSAL_LM")) if has_adapters else start
    last, first = train(), tmp_path / "run/checkpoint-1"
    assert_same_model(train(resume=str(first)), last, batch)
    best = train(load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True)
    if has_adapters:
        assert_same_model(best, peft.PeftModel.from_pretrained(start.unload(), first), batch)
    else:
        assert_same_model(best, type(start).from_pretrained(first), batch)


def test_a_checkpoint_is_reloaded_through_a_second_model(tmp_path):
    """The trainer of sentence-transformers does this to get its best checkpoint into the live model."""
    model = imbrex.quantize(models.bert()[0].bert)
    expected = copy.deepcopy(model.state_dict())
    model.save_pretrained(tmp_path)
    model.load_state_dict(transformers.BertModel.from_pretrained(tmp_path, add_pooling_layer=False).state_dict())
    assert_close(model.state_dict(), expected, rtol=0, atol=0)


LOAD = """
import transformers, torch
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], ignore_mismatched_sizes=True)
torch.testing.assert_close(model(torch.arange(9)[None]).logits, torch.load(sys.argv[1] + "/logits.pt"))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "error"),
    [
        ("import imbrex; assert not {'transformers', 'peft'} & sys.modules.keys()", ""),
        ("from transformers import PreTrainedModel; import imbrex", ""),
        ("import os; os.environ['IMBREX_DISABLE'] = '1'; import imbrex", ""),
        ("sys.modules['imbrex'] = None", "Put `import imbrex` before"),
    ],
)
def test_a_new_process_loads_it_or_raises(start, error, tmp_path):
    model = imbrex.quantize(models.gpt_oss(tie_word_embeddings=True)[0], embeddings=True).eval()
    model.save_pretrained(tmp_path)
    torch.save(model(torch.arange(9)[None]).logits, tmp_path / "logits.pt")
    done = subprocess.run(
        [sys.executable, "-c", f"import sys; {start}{LOAD}", tmp_path], capture_output=True, text=True
    )
    assert bool(done.returncode) == bool(error), done.stderr
    assert error in done.stderr
