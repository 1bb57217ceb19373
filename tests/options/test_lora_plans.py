"""In the plans of a block with adapters, the layers on one input are one step, and the results are the eager mode's."""

import copy

import imbrex
import models
import peft
import pytest
import torch
from imbrex._graph.plan.program import Program
from marks import slow
from reference import gradients


@pytest.fixture
def plans(monkeypatch):
    """Collects the steps of each plan that is built."""
    found, build = [], Program.__init__

    def collecting(self, name, plan, steps, *others):
        found.append(steps)
        build(self, name, plan, steps, *others)

    torch.compiler.reset()
    monkeypatch.setattr(Program, "__init__", collecting)
    return found


def calls_of(operator, steps):
    return [step.arguments for step in steps if getattr(step, "operator", None) == operator]


@pytest.mark.parametrize(
    ("targets", "dropout", "bits", "expected"),
    [
        ("all-linear", 0.0, None, [3, 1, 2, 1]),
        slow(["q_proj", "v_proj"], 0.2, None, [3]),
        slow(["q_proj", "v_proj"], 0.0, 4, [3, 2, 1]),
        slow("all-linear", 0.2, 8, [3, 1, 2, 1]),
    ],
)
def test_layers_on_one_input_are_one_step(plans, targets, dropout, bits, expected):
    def loss(model):
        torch.manual_seed(1)
        return model(**batch).loss

    model, batch = models.llama()
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, lora_dropout=dropout)
    model = peft.get_peft_model(imbrex.quantize(model, bits) if bits else model, config).train()
    model.gradient_checkpointing_enable()
    eager = gradients(imbrex.optimize(copy.deepcopy(model), compile=False), loss)
    traced = gradients(imbrex.optimize(model, compile=True, skip_padding=False), loss)
    torch.testing.assert_close(traced, eager, rtol=1e-4, atol=1e-6)

    forward = next(steps for steps in plans if calls_of("frozen_layers", steps))
    assert [len(call["weights"]) for call in calls_of("frozen_layers", forward)] == expected
    backward = [call for steps in plans for call in calls_of("frozen_layers_backward", steps)]
    assert [len(call["weights"]) for call in backward[: len(expected)]] == expected[::-1]
    if targets == "all-linear":  # The recomputation needs the last adapter's hidden values, and not the layer's result.
        assert any(call["outs"] == [None] for steps in plans for call in calls_of("frozen_layers", steps))
