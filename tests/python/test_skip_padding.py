"""With `skip_padding`, real positions and all gradients are stock's, and the padding is not computed."""

import copy
import pickle
import warnings
from functools import partial

import imbrex
import models
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from reference import assert_model, gradients, native
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
REAL = torch.arange(17) < torch.tensor([[17], [9], [3]])


def skipping(compiled=False, **options):
    return partial(imbrex.optimize, skip_padding=True, compile=compiled, **options)


def product_flops(profile):
    return sum(effort.flops for name, effort in profile._efforts.items() if "linear" in name and "backward" not in name)


def of_real(output):
    return output[REAL].sin().sum()


@both_ways
@pytest.mark.parametrize("build", [models.bert, models.gpt2, models.llama, models.t5])
def test_the_gradients_are_stocks_for_less_work(build, compiled):
    model, batch = build()
    whole = assert_model(copy.deepcopy(model), batch, prepare=imbrex.optimize)
    packed = assert_model(model, batch, "skip_padding", prepare=skipping(compiled))
    assert product_flops(packed) < (0.9 if build is models.t5 else 0.75) * product_flops(whole)
    assert "not compiled" not in str(packed)


@pytest.mark.parametrize(("attention", "compiled"), [("sdpa", False), ("sdpa", True), ("eager", False)])
def test_left_padding_predicts_the_first_token(attention, compiled):
    model, batch = models.llama(attn_implementation=attention)
    batch = {name: value.flip(1) for name, value in batch.items()}
    expected = gradients(copy.deepcopy(model), lambda m: m(**batch).loss)
    with imbrex.profile() as profile:
        got = gradients(skipping(compiled)(model), lambda m: m(**batch).loss)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
    assert (profile.native["skip_padding"] > 0) == (attention == "sdpa")


def test_a_decoder_as_long_as_its_encoder_keeps_its_own_padding():
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in [("layers", 2), ("ffn_dim", 40)]}
    config = transformers.BartConfig(vocab_size=models.WORDS, d_model=32, dropout=0.0, use_cache=False, **sizes)
    batch = models.padded_text()
    batch |= {"labels": batch["labels"].flip(0), "decoder_attention_mask": batch["attention_mask"].flip(0)}
    assert_model(transformers.BartForConditionalGeneration(config), batch, "skip_padding", prepare=skipping())


@both_ways
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_dropout(reentrant, compiled):
    def loss(model):
        torch.manual_seed(1)
        return model(**batch).loss

    model, batch = models.bert(dropout=0.3)
    expected = gradients(skipping(True)(copy.deepcopy(model)), loss)
    skipping(compiled)(model).gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss(model)  # which shows that the blocks have checkpoints inside them, and so have to be traced
    torch.testing.assert_close(gradients(model, loss), expected)


@both_ways
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_round_a_block(reentrant, compiled):
    def loss(model, call):
        torch.manual_seed(1)
        return of_real(call(model, x, None, ~REAL))

    model = skipping(compiled)(nn.TransformerEncoderLayer(16, 2, 24, 0.3, batch_first=True))
    x = randn(3, 17, 16, requires_grad=True)
    expected = gradients(model, partial(loss, call=nn.Module.__call__))
    with native("skip_padding"):
        got = gradients(model, partial(loss, call=partial(checkpoint, use_reentrant=reentrant)))
    torch.testing.assert_close(got, expected)


@both_ways
@pytest.mark.parametrize("batch_first", [False, True])
def test_stocks_encoder(batch_first, compiled):
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=batch_first)
    model, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), randn(3, 17, 16)
    order = (lambda t: t) if batch_first else (lambda t: t.transpose(0, 1).contiguous())
    batch = {"src": order(x), "src_key_padding_mask": ~REAL}
    assert_model(model, batch, "skip_padding", prepare=skipping(compiled), loss=lambda out: of_real(order(out)))


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.norm, self.up, self.down = body, nn.LayerNorm(8), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x, hidden):
        return self.body(self, x, hidden)


class Stack(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.blocks = nn.ModuleList(Block(body) for _ in range(2))

    def forward(self, x, attention_mask):
        for block in self.blocks:
            x = block(x, attention_mask[:, None, None] == 0)
        return x


def plain(block, x, hidden):
    return x + block.down(F.gelu(block.up(block.norm(x))))


def edits(block, x, hidden):
    y = block.up(block.norm(x))
    first = block.down(y * 3)
    y[..., :3] *= 2
    y += 1
    return first + block.down(F.relu(y, inplace=True))


def inner_checkpoint(reentrant, block, x, hidden):
    return block.down(checkpoint(lambda y: F.gelu(block.up(y)), block.norm(x), use_reentrant=reentrant))


def permutes(block, x, hidden):
    """Its rows have the tokens' shape, but not their order."""
    return block.down(block.up(block.norm(x).flip(1))).flip(1)


def attends(block, x, hidden):
    y = block.norm(x)[:, None]
    return x + block.down(block.up(F.scaled_dot_product_attention(y, y, y, ~hidden)[:, 0]))


@both_ways
@pytest.mark.parametrize(
    "body", [plain, edits, permutes, attends, partial(inner_checkpoint, False), partial(inner_checkpoint, True)]
)
@pytest.mark.filterwarnings("ignore:imbrex. compile=True leaves")
def test_blocks_whose_mask_has_another_name(body, compiled):
    batch = {"x": randn(3, 17, 8), "attention_mask": REAL}
    assert_model(Stack(body), batch, "skip_padding", prepare=skipping(compiled), loss=of_real)


def test_a_hook_gets_the_whole_gradient_of_what_it_keeps():
    def gradient(model):
        kept = []
        model.blocks[0].norm.register_forward_hook(lambda module, args, out: kept.append(out))
        return torch.autograd.grad(of_real(model(x, REAL)), kept)

    model, x = Stack(plain), randn(3, 17, 8)
    torch.testing.assert_close(gradient(skipping()(copy.deepcopy(model))), gradient(model))


@both_ways
def test_a_gradient_at_the_padding_is_an_error(compiled):
    model, batch = models.llama()
    with pytest.raises(RuntimeError, match="skip_padding"):
        skipping(compiled)(model)(**batch | {"labels": batch["input_ids"]}).loss.backward()


def test_an_overflow_is_left_to_the_loss_scaler():
    model = skipping()(Stack(plain))
    assert gradients(model, lambda m: (m(randn(3, 17, 8), REAL) * REAL[..., None]).sum() * torch.inf).isnan().any()


def test_lora_with_every_option_and_changing_lengths():
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    stock = peft.get_peft_model(models.llama()[0], config)
    ours = skipping(True, fuse_loss=True)(copy.deepcopy(stock))
    ours.gradient_checkpointing_enable()
    for length in 17, 12, 23:
        batch = models.padded_text(length)
        with imbrex.profile() as profile:
            got = gradients(ours, lambda m, batch=batch: m(**batch).loss)
        torch.testing.assert_close(got, gradients(stock, lambda m, batch=batch: m(**batch).loss), rtol=1e-4, atol=1e-5)
        assert profile.native["skip_padding"]
        assert profile.native["lora"] == 14


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_after_pickling(mode):
    model, batch = models.bert()
    ours = pickle.loads(pickle.dumps(skipping()(copy.deepcopy(model)))).eval()
    with mode():
        got, expected = ours(**batch).logits, model.eval()(**batch).logits
    torch.testing.assert_close(got[REAL], expected[REAL])
    assert got.isfinite().all()
    assert not torch.allclose(got[~REAL], expected[~REAL], atol=1e-3)


def test_it_says_once_why_it_cannot_act():
    with pytest.warns(UserWarning, match="no ModuleList"):
        skipping()(models.mlp())
    with pytest.warns(UserWarning, match="convolutions"):
        skipping()(transformers.ConvBertModel(transformers.ConvBertConfig(**models.SIZES, embedding_size=32)))
    model = skipping()(Stack(plain))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model(randn(3, 20, 8), REAL)
    assert ["no block gets its tokens" in str(each.message) for each in caught] == [True]


def test_experts_of_limited_capacity_compute_the_padding():
    sizes = {"d_model": 16, "d_ff": 16, "num_layers": 2, "num_sparse_encoder_layers": 2, "vocab_size": 9}
    with pytest.warns(UserWarning, match="limited capacity"):
        skipping()(transformers.SwitchTransformersEncoderModel(transformers.SwitchTransformersConfig(**sizes)))


def test_a_blocks_only_mask_may_be_another_sequences():
    class CrossAttention(nn.Linear):
        def forward(self, latents, memory, attention_mask):
            return F.scaled_dot_product_attention(super().forward(latents), memory, memory, attention_mask[:, None])

    model, arguments = CrossAttention(8, 8), (*randn(2, 3, 17, 8), REAL)
    expected = model(*arguments)
    torch.testing.assert_close(skipping()(model)(*arguments), expected)
