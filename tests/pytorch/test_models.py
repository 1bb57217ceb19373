"""Real architectures, under the tools that people train them with."""

import copy
from functools import partial

import imbrex
import models
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from marks import slow
from reference import ATTENTION, assert_model, gradients, native
from torch import nn, randn


def compiled_in_place(model):
    torch.compiler.reset()
    model.compile(backend="imbrex")
    return model


@pytest.fixture(params=[imbrex.optimize, slow(compiled_in_place)])
def prepare(request):
    return request.param


@pytest.mark.parametrize(
    ("build", "operators"),
    [
        (models.vit, ["layer_norm", "gelu", "add", ATTENTION]),
        (models.bert, ["embedding", "layer_norm", "gelu", ATTENTION]),
        (models.gpt2, ["embedding", "layer_norm", ATTENTION]),
        (models.llama, ["embedding", "silu", ATTENTION]),
        (models.t5, ["embedding"]),
        (partial(models.llama, attn_implementation="eager"), []),
    ],
    ids=["vit", "bert", "gpt2", "llama", "t5", "llama with plain attention"],
)
def test_hugging_face(build, operators, prepare):
    assert_model(*build(), "linear", "cross_entropy", *operators, prepare=prepare)


def test_timm(prepare):
    assert_model(*models.timm_vit(), "linear", ATTENTION, prepare=prepare, loss=lambda y: y.square().sum())


def test_torch_nn_transformer(prepare):
    batch = {"src": randn(9, 2, 16), "tgt": randn(6, 2, 16), "tgt_mask": torch.ones(6, 6, dtype=torch.bool).triu(1)}
    batch["tgt_is_causal"] = True  # or it reads the mask, and Dynamo gives up on the whole of torch.nn
    model = nn.Transformer(16, 2, 1, 1, 24, dropout=0.0, activation="gelu", batch_first=False, norm_first=True)
    assert_model(model, batch, "linear", "gelu", ATTENTION, prepare=prepare, loss=lambda y: y[..., 0].sum())


def test_multihead_attention_that_returns_its_weights(prepare):
    batch = {"query": randn(2, 5, 16), "key": randn(2, 7, 8), "value": randn(2, 7, 8), "attn_mask": randn(5, 7)}
    model = nn.MultiheadAttention(16, 2, kdim=8, vdim=8, batch_first=True)
    operators = "linear", "matmul", "softmax"
    assert_model(model, batch, *operators, prepare=prepare, loss=lambda y: y[0].square().sum() + y[1].square().sum())


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(randn(6, 6)), nn.Parameter(randn(6))

    def forward(self, x):
        flat = torch.addmm(self.bias, x.flatten(0, 1), self.weight).mm(self.weight).view_as(x)
        return torch.baddbmm(self.bias, torch.bmm(flat, x.mT), x @ self.weight, alpha=0.5)


def test_each_spelling_of_a_product(prepare):
    profile = assert_model(Products(), {"x": randn(2, 5, 6)}, "linear", "matmul", prepare=prepare, loss=torch.sum)
    assert profile.native["matmul"] == 4


def test_hooks_see_and_change_what_they_would():
    def gradients_with_hooks(model):
        seen, layer = [], model.model.layers[0].mlp
        layer.up_proj.register_forward_pre_hook(lambda _, args: args[0].sin())
        layer.register_forward_hook(lambda _, args, out: out * 2)
        layer.act_fn.register_full_backward_hook(lambda _, dinput, dout: seen.append(dinput[0]))
        return gradients(model, lambda m: m(**batch).loss), seen

    model, batch = models.llama()
    torch.testing.assert_close(gradients_with_hooks(imbrex.optimize(copy.deepcopy(model))), gradients_with_hooks(model))


def test_gradients_accumulate_into_tied_weights(prepare):
    def accumulated(model):
        for batch in batches:
            model(**batch).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    model, batches = models.llama(vocab_size=3000)[0], [models.padded_text() for _ in range(3)]
    expected = accumulated(copy.deepcopy(model))
    torch.testing.assert_close(accumulated(prepare(model)), expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("adapters_first", [False, True])
def test_lora(adapters_first):
    def with_adapters(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))

    model, batch = models.llama()
    expected = gradients(with_adapters(copy.deepcopy(model)), lambda m: m(**batch).loss)
    ours = imbrex.optimize(with_adapters(model)) if adapters_first else with_adapters(imbrex.optimize(model))
    with native("linear") as profile:
        torch.testing.assert_close(gradients(ours, lambda m: m(**batch).loss), expected)
    assert profile.native["linear"] == 2 * 7 * 3 + 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks_again(prepare, reentrant):
    def seeded_gradients(model):
        torch.manual_seed(2)
        with native("dropout", ATTENTION):
            return gradients(prepare(model), lambda m: m(**batch).loss)

    model, batch = models.bert(dropout=0.3)
    expected = seeded_gradients(copy.deepcopy(model))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(seeded_gradients(model), expected)


def test_generate_and_save_pretrained(tmp_path):
    model, batch = models.gpt2()
    generate = partial(model.eval().generate, batch["input_ids"][:1], max_new_tokens=6, num_beams=2, use_cache=True)
    expected = generate()
    imbrex.optimize(model).save_pretrained(tmp_path)
    with native("linear", ATTENTION):
        assert torch.equal(generate(), expected)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))


@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["whole", "lora"])
@pytest.mark.parametrize("fuse_loss", [slow(False), True])
def test_trainer(adapt, fuse_loss, tmp_path):
    """Its batches hold different numbers of tokens, so the loss must honour `num_items_in_batch`."""

    def train(model):
        settings = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, learning_rate=1e-3, **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        return [trainer.train().training_loss, trainer.evaluate()["eval_loss"]]

    model, batch = models.llama()
    rows = [{name: values[row % 3] for name, values in batch.items()} for row in range(12)]
    expected = train(adapt(copy.deepcopy(model)))
    with native("linear") as profile:
        assert train(imbrex.optimize(adapt(model), fuse_loss=fuse_loss)) == pytest.approx(expected, rel=1e-5)
    assert profile.native["linear_cross_entropy"] == (6 if fuse_loss else 0)


@pytest.mark.parametrize("backend", ["imbrex", slow("aot_eager")])
def test_an_optimised_model_can_be_compiled(backend):
    def optimised_and_compiled(model):
        torch.compiler.reset()
        return torch.compile(imbrex.optimize(model), backend=backend)

    operators = ["linear", ATTENTION, *["rms_norm"] * (backend == "imbrex")]
    assert_model(*models.llama(), *operators, prepare=optimised_and_compiled)


def test_inference_with_torch_nn_layers_keeps_its_values():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, activation=F.gelu, batch_first=True), 2).eval()
    x, padding = randn(2, 7, 16), torch.arange(7) >= torch.tensor([[7], [4]])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        torch.testing.assert_close(
            imbrex.optimize(model)(x, src_key_padding_mask=padding)[~padding], expected[~padding]
        )
