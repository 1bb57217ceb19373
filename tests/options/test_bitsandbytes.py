"""The 4-bit layers of bitsandbytes run on imbrex's kernels under `optimize`, and give their own library's values."""

import copy

import bitsandbytes
import imbrex
import models
import peft
import pytest
import torch
import transformers
from bitsandbytes.functional import _convert_weight_packed_for_cpu
from imbrex import _torch_compat
from reference import both_ways, gradients, native
from test_lora_plans import calls_of, plans  # noqa: F401
from torch import randn


def four_bit_layer(inputs=96, outputs=64, block_size=64, **options):
    layer = bitsandbytes.nn.Linear4bit(inputs, outputs, **{"quant_type": "nf4"} | options)
    layer.weight.blocksize = block_size
    return layer.to("cpu")


def assert_close(got, expected, allowed=1e-5):
    for ours, stock in zip(got, expected, strict=True):
        assert ours.dtype == stock.dtype
        assert (ours.float() - stock.float()).norm() <= allowed * stock.float().norm()


@pytest.mark.parametrize(
    "options",
    [
        {"compress_statistics": False, "block_size": 32},
        {"inputs": 640, "outputs": 70},
        {"inputs": 256, "quant_type": "fp4", "block_size": 128, "bias": False},
        {"inputs": 128, "quant_storage": torch.bfloat16},
        {"block_size": 1024},
    ],
)
@pytest.mark.parametrize("rows", [1, 40])
def test_a_layer_has_its_own_values(options, rows):
    layer = four_bit_layer(**options)
    x = randn(2, rows, layer.in_features)
    expected = both_ways(layer, [x])
    with native("linear") as profile:
        assert_close(both_ways(imbrex.optimize(layer), [x]), expected)
    assert not profile.native["dequantize"] + profile.native["matmul"]
    with imbrex.profile() as profile:
        assert_close(both_ways(imbrex.restore(layer), [x]), expected, allowed=0)
    assert not profile.native["linear"]


@pytest.mark.parametrize("has_autocast", [False, True])
@pytest.mark.parametrize("compute_type", [None, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_any_mixture_of_types(dtype, compute_type, has_autocast):
    def call(layer):
        return both_ways(torch.autocast("cpu", enabled=has_autocast)(layer.__call__), [x])

    layer, x = four_bit_layer(128, compute_dtype=compute_type), randn(20, 128).to(dtype)
    with native("linear"):
        got = call(imbrex.optimize(copy.deepcopy(layer)))
    assert_close(got, call(layer), allowed=1e-2)


@pytest.mark.skipif(_torch_compat.redispatch is None, reason="this PyTorch cannot look into an operator")
def test_a_layer_of_odd_size_is_widened_for_our_products():
    layer, x = four_bit_layer(48, 64), randn(20, 48)
    expected = both_ways(layer, [x])
    with imbrex.profile() as profile:
        assert_close(both_ways(imbrex.optimize(layer), [x]), expected)
    assert profile.native["linear"] == profile.fallback["linear"] == 1
    assert "matmul (backward)" in str(profile)


def test_inference_leaves_the_weight_as_it_is():
    layer, x = four_bit_layer(128), randn(3, 128)
    expected, before = layer(x), copy.deepcopy(layer.state_dict())
    with torch.inference_mode():
        assert_close([imbrex.optimize(layer).eval()(x)], [expected])
    assert not hasattr(layer.weight.quant_state, "packing_format_for_cpu")
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("is_optimized_first", [False, True])
@pytest.mark.parametrize("options", [{"compress_statistics": False}, {"quant_storage": torch.bfloat16}])
def test_a_weight_that_was_repacked_for_inference(options, is_optimized_first):
    layer, x = four_bit_layer(128, **options), randn(3, 128)
    expected, codes = both_ways(layer, [x]), layer.weight.data.clone()
    if is_optimized_first:
        imbrex.optimize(layer)
    with torch.inference_mode():
        layer.weight.data, _ = _convert_weight_packed_for_cpu(layer.weight.data, layer.weight.quant_state)
    with native("linear"):
        got = both_ways(layer if is_optimized_first else imbrex.optimize(layer), [x])
    assert_close(got, expected, allowed=4e-3)  # Repacking has rounded the scales to bfloat16.
    assert torch.equal(layer.weight.view(torch.uint8), codes.view(torch.uint8))
    assert_close(both_ways(imbrex.restore(layer), [x]), got)


def loaded_in_four_bits(folder, build=models.llama, **options):
    model, batch = build(hidden_size=64, intermediate_size=128)
    model.save_pretrained(folder)
    options = {f"bnb_4bit_{name}": value for name, value in options.items()}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    return type(model).from_pretrained(folder, quantization_config=config, device_map="cpu"), batch


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "has_autocast", "dropout"),
    [
        ({"use_double_quant": True}, False, 0.0),
        ({"quant_storage": torch.float32}, False, 0.2),
        ({"compute_dtype": torch.bfloat16}, True, 0.0),
    ],
)
def test_lora_runs_in_plans(plans, tmp_path, options, has_autocast, dropout):  # noqa: F811
    def loss(model):
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=has_autocast):
            return model(**batch).loss

    model, batch = loaded_in_four_bits(tmp_path, **options)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_dropout=dropout)
    model, allowed = peft.get_peft_model(model, config).train(), 3e-2 if has_autocast else 1e-4
    model.gradient_checkpointing_enable()
    stock = gradients(model, loss)
    with native("linear"):
        eager = gradients(imbrex.optimize(model, compile=False), loss)
    if not dropout:  # Stock draws other masks.
        assert_close([eager], [stock], allowed)
    imbrex.optimize(model, compile=True, skip_padding=True)
    with native("linear", "lora", "skip_padding") as profile:
        for _ in range(2):  # The first call only watches the padding.
            assert_close([gradients(model, loss)], [eager], allowed)
    assert "operator by operator" not in str(profile)
    forward = next(steps for steps in plans if calls_of("frozen_layers", steps))
    assert [call["formats"] for call in calls_of("frozen_layers", forward)] == [("nf4",) * n for n in (3, 1, 2, 1)]


@pytest.mark.slow
def test_generation_runs_in_plans_and_follows_new_weights(default_routing, tmp_path):
    def logits(model):
        settings = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(batch["input_ids"][:1], use_cache=True, **settings).logits

    model, batch = loaded_in_four_bits(tmp_path, use_double_quant=True)
    stock = copy.deepcopy(model).train()  # In `eval()`, bitsandbytes may compute in bfloat16.
    imbrex.optimize(model, compile=True)
    for _ in range(2):
        assert_close(logits(model), logits(stock))
        for each in model, stock:
            weight = each.model.layers[1].mlp.down_proj.weight
            weight.data, weight.quant_state.offset = weight.data.flip(0), 2 * weight.quant_state.offset
    with native("linear") as profile:
        logits(model)
    assert "not compiled" not in str(profile)
    assert "operator by operator" not in str(profile)


@pytest.mark.slow
def test_a_layer_after_the_blocks_does_not_read_the_padding(tmp_path):
    model, batch = loaded_in_four_bits(tmp_path)
    model.lm_head = four_bit_layer(64, models.WORDS)
    stock = gradients(model.train(), lambda m: m(**batch).loss)
    imbrex.optimize(model, skip_padding=True)
    for _ in range(2):
        with native("linear", "skip_padding"):
            assert_close([gradients(model, lambda m: m(**batch).loss)], [stock], allowed=1e-4)
