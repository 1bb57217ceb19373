"""Quantised weights: their format, their products, and the models that have them."""

import copy
import pickle
from pathlib import Path

import imbrex
import models
import peft
import pytest
import safetensors.torch
import strategies
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from imbrex._ops.quantized import quantized_linear
from imbrex._ops.quantized_format import stock_dequantize, to_blocks
from imbrex._quantize.weight import QuantizedWeight
from imbrex._runtime import matrix_units, measured
from marks import slow
from models import widened
from reference import assert_same_function, both_ways, gradients, native
from torch import nn, randn

pytestmark = pytest.mark.filterwarnings("ignore:imbrex. a quantised layer that is written to")

STORED = Path(__file__).parent / "stored/quantized_format_1.safetensors"


def with_adapters(model, **options):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(("bits", "error"), [(4, 0.077), (8, 0.0056)])
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_the_error_of_gaussian_weights(bits, error, size):
    weight = randn(64, 1000)
    rounded = stock_dequantize(to_blocks(weight * size, bits), 1000) / size
    assert (rounded - weight).norm() < error * weight.norm()
    assert not stock_dequantize(to_blocks(torch.zeros(3, 40), bits), 40).any()


@given(st.data(), strategies.batches, strategies.ragged, strategies.positive, strategies.positive, st.booleans())
def test_products_are_those_of_the_rounded_weight(data, batch, rows, inputs, outputs, has_bias):
    blocks = to_blocks(data.draw(strategies.tensors((outputs, inputs))), data.draw(st.sampled_from([4, 8])))
    weight = stock_dequantize(blocks, inputs)
    assert torch.equal(torch.ops.imbrex.dequantize(blocks, inputs, torch.float32, None, ""), weight)
    args = data.draw(strategies.tensors((*batch, rows, inputs))), randn(outputs) if has_bias else None
    with native("linear"):
        assert_same_function(
            lambda x, bias: quantized_linear(x, blocks, inputs, bias),
            lambda x, bias: F.linear(x, weight.to(x.dtype), bias),
            args,
            scale=inputs**0.5,
        )


@pytest.mark.parametrize("rows", [7, 50])
def test_a_weight_of_several_panels(rows):
    blocks = to_blocks(randn(1400, 1100), 4)
    weight = stock_dequantize(blocks, 1100)
    ours, stock = lambda x, b: quantized_linear(x, blocks, 1100, b), lambda x, b: F.linear(x, weight.to(x.dtype), b)
    assert_same_function(ours, stock, (randn(rows, 1100), randn(1400)))


@pytest.mark.parametrize(("first", "compiled"), [("adapters", False), ("quantize", False), ("quantize", True)])
@pytest.mark.parametrize("build", [models.llama, slow(models.gpt2), slow(models.t5)])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_has_the_gradients_of_the_rounded_model(build, first, compiled):
    model, batch = build()
    model = imbrex.quantize(with_adapters(model)) if first == "adapters" else with_adapters(imbrex.quantize(model))
    weights = [weight for name, weight in model.named_parameters() if name.endswith("base_layer.weight")]
    assert all(isinstance(weight, QuantizedWeight) for weight in weights)
    expected = gradients(widened(model), lambda m: m(**batch).loss)
    imbrex.optimize(model, skip_padding=compiled)
    with native("linear", *["lora", "skip_padding"] * compiled) as profile:
        got = gradients(model, lambda m: m(**batch).loss)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
    assert not profile.native["dequantize"]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["autocast", "bfloat16", "widened afterwards"])
def test_16_bits(kind, compiled):
    def loss(model):
        with torch.autocast("cpu", enabled=kind == "autocast"):
            return model(**batch).loss

    model, batch = models.llama()
    model = with_adapters(imbrex.quantize(model if kind == "autocast" else model.bfloat16(), bits=8))
    expected = gradients(widened(model).float(), lambda m: m(**batch).loss)
    imbrex.optimize(model.float() if kind == "widened afterwards" else model, compile=compiled)
    with native("linear", *["lora"] * compiled):
        assert (gradients(model, loss) - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("build", [models.llama, models.gpt2])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_merging_gives_an_ordinary_model(build, safe, tmp_path):
    model, batch = build()
    model = imbrex.quantize(peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)))  # on a few layers
    expected, merged = model(**batch).logits, model.merge_and_unload(safe_merge=safe)
    torch.testing.assert_close(merged(**batch).logits, expected, rtol=1e-4, atol=1e-5)
    merged.save_pretrained(tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(reloaded(**batch).logits, expected, rtol=1e-4, atol=1e-5)


@pytest.fixture
def amx(default_routing, monkeypatch, tmp_path):
    monkeypatch.setattr(measured, "path", lambda: tmp_path / "measured.json")
    monkeypatch.setattr(matrix_units, "_is_amx_refused", lambda: False)
    monkeypatch.setattr(matrix_units, "MATRIX_UNITS", {torch.bfloat16: "AMX"})


@pytest.mark.parametrize(("rows", "precision", "is_stocks"), [(40, None, True), (4, None, False), (40, "int8", False)])
def test_bfloat16_stays_on_stocks_matrix_unit(amx, rows, precision, is_stocks):
    model, x, saved = imbrex.quantize(small()[:1].bfloat16()), randn(rows, 40).bfloat16(), []
    expected = both_ways(widened(model), [x])
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.dtype), lambda _: None):
        model(x.requires_grad_())
    with imbrex.profile() as profile:
        got = both_ways(imbrex.optimize(model, precision=precision), [x])
    assert (profile.fallback["linear"], profile.native["linear"]) == (is_stocks, not is_stocks)
    assert saved == [torch.uint8]
    torch.testing.assert_close(got, expected, rtol=0.05 * (not is_stocks), atol=0.05 * (not is_stocks))


def test_traced_adapters_leave_it_there_too(amx):
    def loss(model):
        with torch.autocast("cpu"):
            return model(**batch).loss

    model, batch = models.llama(hidden_size=128)
    model = with_adapters(imbrex.quantize(model))
    expected = gradients(widened(model), loss)
    imbrex.optimize(model, compile=True)
    with imbrex.profile() as profile:
        assert (gradients(model, loss) - expected).norm() < 0.03 * expected.norm()
    assert "not compiled" not in str(profile)
    assert not profile.native["linear"]
    assert profile.native["dequantize"] == 14


def test_another_compiler_reads_the_blocks():
    model, x = imbrex.quantize(small()), randn(5, 40)
    with native("linear"):
        torch.testing.assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


def test_a_traced_block_follows_its_weights():
    model, batch = models.gpt2()
    model = imbrex.optimize(imbrex.quantize(model), compile=True)
    for change in (
        lambda: None,
        lambda: model.load_state_dict(imbrex.quantize(models.gpt2()[0]).state_dict()),
        lambda: model.transformer.h[1].mlp.c_proj.weight.mul_(30),
    ):
        change()
        torch.testing.assert_close(model(**batch).loss, imbrex.restore(widened(model))(**batch).loss)


def test_a_layer_that_is_to_be_trained_is_refused():
    model, batch = models.llama()
    model = peft.get_peft_model(imbrex.quantize(model), peft.LoraConfig(modules_to_save=["mlp"]))
    with pytest.raises(RuntimeError, match="quantise afterwards"):
        model(**batch)


def test_int8_products():
    model, x = imbrex.quantize(nn.Sequential(nn.Linear(300, 200), nn.Linear(200, 70))), randn(90, 300)
    exact = both_ways(model, [x])
    for got, expected in zip(both_ways(imbrex.optimize(model, precision="int8"), [x]), exact, strict=True):
        assert 1e-3 < (got - expected).norm() / expected.norm() < 0.03


def test_heads_adapters_and_trained_layers_stay_as_they_are():
    model = with_adapters(models.bert()[0]).requires_grad_(False)
    model.base_model.model.bert.encoder.layer[0].output.dense.base_layer.requires_grad_()
    taken = [name for name, weight in imbrex.quantize(model).named_parameters() if isinstance(weight, QuantizedWeight)]
    assert len(taken) == 11
    assert all(".layer." in name and name.endswith("base_layer.weight") for name in taken)


def test_decoding_and_copies():
    model, ids = imbrex.optimize(imbrex.quantize(models.llama()[0])).eval(), torch.randint(models.WORDS, (1, 5))
    expected = widened(model).generate(ids, max_new_tokens=6, do_sample=False)
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        with native("linear"):
            assert torch.equal(each.generate(ids, max_new_tokens=6, do_sample=False), expected)


def small():
    return nn.Sequential(nn.Linear(40, 6), nn.Linear(6, 3, bias=False))


def test_a_stored_state_opens():
    state = safetensors.torch.load_file(STORED)
    x, expected, model = state.pop("input"), state.pop("output"), imbrex.quantize(small())
    model.load_state_dict(state)
    torch.testing.assert_close(model(x), expected)
    torch.testing.assert_close({name: model.state_dict()[name] for name in state}, state, rtol=0, atol=0)


def test_a_full_width_state_is_rounded_as_it_loads():
    source, model = small(), imbrex.quantize(small())
    model.load_state_dict(source.state_dict())
    torch.testing.assert_close(model.state_dict(), imbrex.quantize(source).state_dict(), rtol=0, atol=0)


def test_a_rounded_state_is_not_rounded_again():
    source, model, x = imbrex.quantize(small()), imbrex.quantize(small()), randn(3, 40)
    model.load_state_dict(widened(source).state_dict())
    assert torch.equal(model(x), source(x))


def test_an_ordinary_model_refuses_a_quantised_state():
    with pytest.raises(RuntimeError, match="size mismatch"):
        small().load_state_dict(imbrex.quantize(small()).state_dict(), strict=False)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("0.weight_format", lambda t: t + torch.tensor([2, 0, 0, 0]), "Upgrade"),
        ("0.weight_format", lambda t: t + torch.tensor([0, 0, 0, 1]), "outputs and inputs"),
        ("0.weight_blocks", lambda t: t[..., 1:], "damaged"),
    ],
)
def test_a_wrong_state_is_refused(name, change, message):
    model = imbrex.quantize(small())
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(model.state_dict() | {name: change(model.state_dict()[name])})


def test_bad_input_changes_nothing():
    model = small()
    with pytest.raises(ValueError, match="bits must be 4 or 8"):
        imbrex.quantize(model, bits=3)
    with pytest.raises(ValueError, match="bits must be 4 or 8"):
        imbrex.QuantizationConfig(bits=4.0)
    model[1].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="weight of 1 holds an infinity or NaN"):
        imbrex.quantize(model)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
