"""An adapter of zeros changes no bit. In a narrow format, one changed bit grows to the format's whole error."""

from contextlib import nullcontext

import imbrex
import peft
import pytest
import torch
import transformers
from imbrex._graph.rules import replacements
from imbrex._ops.quantized import quantized_linear
from imbrex._ops.quantized_format import to_blocks
from torch import nn, randn

# Each has the precision, the weights' type, and whether autocast is on.
FORMATS = {
    "int8": ("int8", torch.float32, False),
    "int8 and autocast": ("int8", torch.float32, True),
    "int8 and bf16": ("int8", torch.bfloat16, False),
    "autocast": (None, torch.float32, True),
    "bf16": (None, torch.bfloat16, False),
    "high and fp16": ("high", torch.float16, False),
}


@pytest.mark.parametrize("is_forced", [False, True], ids=["default", "forced"])  # Forced, any CPU rounds to 8 bits.
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 70, 50), (9, 900, 40), (60, 64, 8), (300, 600, 310)])
def test_the_fused_adapter_leaves_its_layers_bits(monkeypatch, is_forced, bits, format, tokens, inputs, outputs):
    monkeypatch.setenv("IMBREX_FORCE", str(int(is_forced)))
    precision, dtype, autocasts = FORMATS[format]
    weight, bias = randn(outputs, inputs).to(dtype), randn(outputs).to(dtype)
    down, up = randn(4, inputs, requires_grad=True), torch.zeros(outputs, 4, requires_grad=True)
    weight = to_blocks(weight, bits) if bits else weight
    with (
        imbrex.precision(precision) if precision else nullcontext(),
        torch.autocast("cpu", torch.bfloat16, enabled=autocasts),
    ):
        for x in (
            randn(tokens, inputs).to(dtype),
            randn(inputs, tokens).to(dtype).T,
            randn(tokens, inputs, 2).to(dtype)[..., 0],
        ):
            alone = quantized_linear(x, weight, inputs, bias) if bits else imbrex.functional.linear(x, weight, bias)
            for result_type in alone.dtype, torch.float32:  # PEFT keeps an adapter in float32, and rounds the sum.
                adapted = replacements.lora(x, None, down, up, 2.0, weight, bias, result_type)
                assert torch.equal(adapted.to(alone.dtype), alone)


class Block(nn.Module):
    """Without adapters, its layers are fused with each other and with their activations."""

    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.up, self.down = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        return self.down(nn.functional.gelu(self.up(self.query(x) * self.key(x))))


def prepared(model, format, bits, compile):
    precision, dtype, _ = FORMATS[format]
    names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and name != "lm_head"]
    model = peft.get_peft_model(model.to(dtype), peft.LoraConfig(r=8, target_modules=names))
    torch.compiler.reset()
    return imbrex.optimize(imbrex.quantize(model, bits) if bits else model, precision=precision, compile=compile)


def assert_same_bits(model, call, format):
    """Compares the policy with the reference as DPO computes them, and returns the profile of the first."""
    with torch.autocast("cpu", torch.bfloat16, enabled=FORMATS[format][2]):
        with imbrex.profile() as profile:
            policy = call()
        with torch.no_grad(), model.disable_adapter():
            assert torch.equal(policy, call())
    return profile


@pytest.mark.usefixtures("default_routing")
@pytest.mark.parametrize(
    ("format", "bits", "compile"),
    [
        *((format, bits, False) for format in FORMATS for bits in (None, 4)),
        *((format, None, True) for format in ("int8", "autocast", "bf16")),
        ("int8 and bf16", 4, True),
    ],
)
def test_layers_that_are_too_small_to_pay_for_a_call(format, bits, compile):
    model = prepared(nn.Sequential(Block(96), Block(96)), format, bits, compile)
    x = randn(100, 96).to(FORMATS[format][1])
    assert ("lora" in assert_same_bits(model, lambda: model(x), format).native) == compile


@pytest.mark.parametrize(
    ("format", "bits"), [pytest.param("int8", None, marks=pytest.mark.slow), ("int8 and autocast", 4)]
)
def test_a_language_model(format, bits):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=200, use_cache=False))
    model, ids = prepared(model, format, bits, compile=True), torch.randint(200, (4, 30))
    assert "lora" in assert_same_bits(model, lambda: model(ids).logits, format).native


def test_a_fused_loss_gives_each_token_the_log_probability_of_the_plain_output_layer():
    """DPO's policy goes through the first, and its reference through the second."""
    model = torch.nn.Sequential(torch.nn.Linear(128, 3000))
    imbrex.optimize(model, precision="int8", fuse_loss=model[0])
    x, ids = 3 * torch.randn(4, 200, 128), torch.randint(3000, (4, 200, 1))
    policy = model(x).log_softmax(-1).gather(-1, ids)
    with torch.no_grad():
        torch.testing.assert_close(policy, model(x).log_softmax(-1).gather(-1, ids), rtol=0, atol=1e-3)
