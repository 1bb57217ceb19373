"""Files that earlier releases stored still open. Each folder of released/ is named after the commit that wrote it."""

import pickle
import shutil
from pathlib import Path

import imbrex
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from imbrex._cli import main
from imbrex._cli.train.run_folder import STATE

STORED = Path(__file__).parent / "released/de3cfa0"
WITH_QUANTIZATION = Path(__file__).parent / "released/65ecbbe"


def test_an_interrupted_run_resumes(tmp_path):
    def classifier():
        return transformers.AutoModelForImageClassification.from_pretrained(run).classifier.weight.clone()

    run = shutil.copytree(STORED / "run", tmp_path / "run")
    before = classifier()
    assert main(["train", "--resume", str(run)]) == 0
    assert 0 < (classifier() - before).norm() < before.norm() / 2


@pytest.mark.parametrize("count", [4, 4096, 36_000])
def test_a_zeroed_tail_is_found_without_a_checksum(tmp_path, capsys, count):
    state = shutil.copytree(STORED / "run", tmp_path / "run") / STATE
    state.write_bytes(state.read_bytes()[:-count] + bytes(count))
    assert main(["train", "--resume", str(state.parent)]) == 2
    assert "is damaged" in capsys.readouterr().err


def test_a_pickled_kernel():
    twice, x = pickle.loads((STORED / "kernel.pickle").read_bytes()), torch.arange(3.0)
    assert twice(x).tolist() == [0, 2, 4]


def test_a_pickled_optimised_model():
    model = torch.load(STORED / "optimized_model.pt", weights_only=False)
    x, target = torch.randn(7, 8), torch.arange(7) % 5
    with imbrex.profile() as profile:
        loss = F.cross_entropy(model(x), target)
    assert profile.native["linear_cross_entropy"]
    torch.testing.assert_close(loss, F.cross_entropy(imbrex.restore(model)(x), target))


def test_an_optimisers_state():
    stored = torch.load(STORED / "adamw_bf16.pt")
    parameter = torch.nn.Parameter(stored["parameter"])
    optimizer = imbrex.optim.AdamW([parameter])
    optimizer.load_state_dict(stored["state"])
    parameter.grad = stored["gradient"]
    optimizer.step()
    assert torch.equal(parameter.detach(), stored["next"])


@pytest.mark.parametrize("name", ["optimized_model.pt", "quantized_model.pt"])
def test_a_pickled_model_with_options_or_quantised_layers(name):
    stored = torch.load(WITH_QUANTIZATION / name, weights_only=False)
    for model in stored["model"], pickle.loads(pickle.dumps(stored["model"])):
        with imbrex.profile() as profile:
            output = model(stored["input"])
        assert profile.native["linear"]
        torch.testing.assert_close(output, stored["output"], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("way", ["load_state_dict", "from_pretrained", "with a QuantizationConfig"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_folder_whose_configuration_does_not_say_so(bits, way):
    folder = WITH_QUANTIZATION / f"llama_{bits}_bits"
    state = safetensors.torch.load_file(folder / "model.safetensors")
    if way == "load_state_dict":
        model = imbrex.quantize(transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder)), bits)
        model.load_state_dict(state)
    else:
        config = None if way == "from_pretrained" else imbrex.QuantizationConfig()
        model = transformers.LlamaForCausalLM.from_pretrained(folder, quantization_config=config)
    torch.testing.assert_close(model.eval()(torch.arange(9)[None]).logits, torch.load(folder / "logits.pt"))
    torch.testing.assert_close({name: model.state_dict()[name] for name in state}, state, rtol=0, atol=0)


def test_muons_state():
    stored = torch.load(WITH_QUANTIZATION / "muon.pt")
    parameter = torch.nn.Parameter(stored["parameter"].clone())
    optimizer = imbrex.optim.Muon([parameter])
    optimizer.load_state_dict(stored["state"])
    parameter.grad = stored["gradient"]
    optimizer.step()
    assert (parameter - stored["next"]).norm() < 0.05 * (stored["next"] - stored["parameter"]).norm()
