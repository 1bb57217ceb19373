"""Experts' stacked weights are quantised, multiplied as blocks, adapted, and read from MXFP4 checkpoints."""

import copy
import json
import pickle

import imbrex
import models
import peft
import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from imbrex._quantize.weight import QuantizedWeight
from marks import slow
from models import widened
from reference import gradients, native
from torch import nn, randn
from torch.testing import assert_close
from transformers.models.jetmoe.modeling_jetmoe import JetMoeParallelExperts
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

pytestmark = pytest.mark.filterwarnings("ignore:imbrex. (a quantised layer that is written to|the experts stay)")

STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def stacks_of(model):
    return [weight for weight in model.parameters() if weight.dim() == 3]


def are_blocks(weights):
    return len(weights) > 0 and all(isinstance(weight, QuantizedWeight) and weight.has_blocks() for weight in weights)


def assert_gradients_from_blocks(model, batch, *operators, **options):
    """Compares with float64 on the rounded weights, and checks that no weight is widened."""
    exact = widened(model).double()
    exact.set_experts_implementation("eager")
    expected = gradients(exact, lambda m: m(**batch).loss)
    if options:
        imbrex.optimize(model, **options)
    with native(*operators) as profile:
        got = gradients(model, lambda m: m(**batch).loss)
    assert (got - expected).norm() < 1e-4 * expected.norm()
    assert not profile.native["dequantize"]
    assert are_blocks(stacks_of(model))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("build", [models.mixtral, models.gpt_oss])
def test_each_implementation_reads_the_blocks(build, implementation):
    model, batch = build(experts_implementation=implementation)
    count = model.num_parameters()
    assert imbrex.quantize(model).num_parameters() == count
    assert_gradients_from_blocks(model, batch, "linear" if implementation == "eager" else "grouped_mm")


@pytest.mark.slow
@pytest.mark.parametrize("build", [models.mixtral, models.gpt_oss])
def test_a_traced_block_reads_the_blocks(build):
    model, batch = build()
    assert_gradients_from_blocks(imbrex.quantize(model, bits=8), batch, "grouped_mm", compile=True)


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("build", [models.mixtral, models.gpt_oss])
def test_adapters_on_experts_leave_them_quantised(build, is_checkpointed):
    model, batch = build()
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], target_parameters=STACKS, init_lora_weights=False)
    model = peft.get_peft_model(imbrex.quantize(model), config).train()
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    assert_gradients_from_blocks(model, batch, "grouped_mm", compile=False)
    expected = model(**batch).logits
    assert_close(model.merge_and_unload()(**batch).logits, expected)


class Experts(nn.Module):
    def __init__(self, shape, is_transposed):
        super().__init__()
        self.num_experts, self.is_transposed, self.stack = shape[0], is_transposed, nn.Parameter(randn(shape))


def low_rank(stack, x):
    left, right = (x.mean() * randn(shape, dtype=x.dtype) for shape in ((3, stack.shape[1], 2), (3, 2, stack.shape[2])))
    return torch.baddbmm(stack, left, right, alpha=0.5)


def edited(stack, x):
    view = (total := low_rank(stack, x)).transpose(1, 2)
    total.mul_(2)
    return view


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, tensor: tensor * 2)


VIEWS = [
    lambda stack, x: stack,
    lambda stack, x: stack[1],
    lambda stack, x: stack[torch.tensor(2)],
    lambda stack, x: stack[1:],
    lambda stack, x: stack[::2],
    lambda stack, x: stack[torch.tensor([2, -3, 2, 1])],
    lambda stack, x: stack[torch.tensor([True, False, True])],
    lambda stack, x: stack[:, 1:],
    lambda stack, x: stack[2, :, 1:],
    lambda stack, x: stack[:, 0],
    lambda stack, x: stack[:1].expand(3, -1, -1),
    lambda stack, x: stack.flatten(0, 1)[1 : 1 + stack.shape[1]],
    low_rank,
    lambda stack, x: low_rank(stack.mT, x),
    lambda stack, x: Doubled.apply(low_rank(stack, x)),
    edited,
]


@pytest.mark.parametrize("view", VIEWS)
@given(st.sampled_from([2, 32, 40]), st.sampled_from([2, 32, 40]), st.booleans(), st.booleans(), st.booleans())
def test_a_product_with_any_view(view, height, width, is_transposed, is_swapped, is_first):
    def result_and_gradient(stack):
        torch.manual_seed(0)
        seed = randn(4, 5, 120).requires_grad_()
        weight = view(stack, seed).mT if is_swapped else view(stack, seed)
        x = seed[: len(weight)] if weight.dim() == 3 else seed[0]
        result = weight @ x[..., : weight.shape[-1]].mT if is_first else x[..., : weight.shape[-2]] @ weight
        return result, *torch.autograd.grad(result, seed, randn(result.shape))

    stack = imbrex.quantize(Experts((3, height, width), is_transposed)).stack
    assert_close(result_and_gradient(stack), result_and_gradient(stack.clone()), rtol=1e-4, atol=1e-4)
    assert are_blocks([stack])


def test_experts_that_do_not_say_which_way_round_they_are():
    config = transformers.Llama4TextConfig(hidden_size=32, intermediate_size=40, num_local_experts=3)
    for experts, args in (Llama4TextExperts(config), ()), (JetMoeParallelExperts(3, 32, 40), ([1, 2, 3],)):
        for stack in experts.parameters():
            nn.init.normal_(stack, std=0.1)
        x, stock = randn(6, 32), widened(imbrex.quantize(experts))
        with native() as profile:
            assert_close(experts(x, *args), stock(x, *args))
        assert are_blocks(stacks_of(experts))
        assert not profile.native["dequantize"]


def test_other_parameters_of_three_axes_stay():
    model = imbrex.quantize(nn.Sequential(nn.Conv1d(8, 8, 3), nn.Linear(8, 8)))
    assert [isinstance(layer.weight, QuantizedWeight) for layer in model] == [False, True]


def test_a_write_to_one_stack_leaves_the_other():
    model, batch = models.gpt_oss()
    stock = widened(imbrex.quantize(model))
    for each in model, stock:
        each.model.layers[0].mlp.experts.down_proj[1].mul_(30)
    assert are_blocks([model.model.layers[0].mlp.experts.gate_up_proj])
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_close(each(**batch).logits, stock(**batch).logits)
        assert_close(each.state_dict(), stock.state_dict())


def test_a_square_stack_is_not_read_the_other_way_round():
    state = imbrex.quantize(Experts((3, 32, 32), is_transposed=True)).state_dict()
    assert state["stack_format"].tolist() == [2, 4, 32, 32, 1, 3]
    with pytest.raises(RuntimeError, match="swapped"):
        imbrex.quantize(Experts((3, 32, 32), is_transposed=False)).load_state_dict(state)


@pytest.fixture
def published(tmp_path):
    """Writes a checkpoint in the form that gpt-oss is published in, and returns its folder."""
    model = models.gpt_oss()[0]
    model.config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    model.config.save_pretrained(tmp_path / "published")
    state = model.state_dict()
    for name in [name for name, entry in state.items() if entry.dim() == 3]:
        experts, inputs, outputs = state.pop(name).shape
        state[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        state[f"{name}_scales"] = torch.randint(119, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
    safetensors.torch.save_file(state, tmp_path / "published/model.safetensors", {"format": "pt"})
    return tmp_path / "published"


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def load_as_stock_does(folder):
    return load(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))


def entries_in(folder):
    return safetensors.torch.load((folder / "model.safetensors").read_bytes())


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm", slow("traced")])
def test_mxfp4_is_read_as_it_is(implementation, published):
    options = {"compile": True} if implementation == "traced" else {}
    model = load(published, experts_implementation="grouped_mm" if options else implementation)
    stock = load_as_stock_does(published)
    assert {type(weight) for weight in stock.parameters()} == {nn.Parameter}
    assert_close(widened(model).state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert_gradients_from_blocks(model, models.padded_text(), **options)


def test_training_that_would_miss_the_mxfp4_experts_is_refused(published):
    def step(model):
        model(**models.padded_text()).loss.backward()
        torch.optim.SGD(model.parameters()).step()

    with pytest.raises(RuntimeError, match=r"Mxfp4Config\(dequantize=True\)"):
        step(load(published))
    step(load_as_stock_does(published))
    step(peft.get_peft_model(load(published), peft.LoraConfig(target_modules=["q_proj"])))


def test_mxfp4_is_saved_as_it_was_published(published, tmp_path):
    copy.deepcopy(load(published)).save_pretrained(tmp_path)
    assert_close(entries_in(tmp_path), entries_in(published), rtol=0, atol=0)
    assert_close(load_as_stock_does(tmp_path).state_dict(), load_as_stock_does(published).state_dict(), rtol=0, atol=0)
    model = load(tmp_path)
    assert not model.load_state_dict(entries_in(published)).missing_keys
    assert are_blocks(stacks_of(model))


def test_the_other_layers_are_rounded_beside_mxfp4(published, tmp_path):
    model = load(published, quantization_config=imbrex.QuantizationConfig(bits=8, output_layer=True))
    model.save_pretrained(tmp_path)
    assert {"lm_head.weight_format", "model.layers.0.mlp.experts.down_proj_scales"} < entries_in(tmp_path).keys()
    for other in load(tmp_path), imbrex.quantize(load(published), bits=8, output_layer=True):
        assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_merge_keeps_the_mxfp4_that_it_does_not_touch(published, tmp_path):
    model, batch = load(published, quantization_config=imbrex.QuantizationConfig()), models.padded_text()
    targets = {"target_modules": ["q_proj"], "target_parameters": ["1.mlp.experts.down_proj"]}
    model = peft.get_peft_model(model, peft.LoraConfig(**targets, init_lora_weights=False))
    expected = model(**batch).logits
    model.merge_and_unload().save_pretrained(tmp_path)
    options = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert [name for name in options["modules_to_not_convert"] if "experts" in name] == ["model.layers.1.mlp.experts"]
    assert {name.split(".")[2] for name in entries_in(tmp_path) if name.endswith("_blocks")} == {"0"}
    for again in load(tmp_path), load_as_stock_does(tmp_path):
        assert_close(again(**batch).logits, expected)


@pytest.mark.parametrize("change", [lambda scales: None, lambda scales: scales[1:], torch.Tensor.float])
def test_damaged_mxfp4_is_refused(change, published):
    state, name = entries_in(published), "model.layers.0.mlp.experts.down_proj_scales"
    if (scales := change(state.pop(name))) is not None:
        state[name] = scales
    safetensors.torch.save_file(state, published / "model.safetensors")
    with pytest.raises(RuntimeError, match="down_proj cannot be loaded"):
        load(published)
