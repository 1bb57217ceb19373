"""Blocks skip the rows that their masks hide, and real positions and all gradients stay stock's."""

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

REAL = torch.arange(17) < torch.tensor([[17], [9], [3]])
skipping = partial(imbrex.optimize, skip_padding=True)


def product_flops(profile):
    return sum(effort.flops for name, effort in profile._efforts.items() if "linear" in name and "backward" not in name)


def of_real(output):
    return output[REAL].sin().sum()


def assert_skips(model, batch, calls=1, **options):
    """The last of so many calls skips rows, and has stock's gradients."""

    def prepare(model):
        skipping(model)
        for _ in range(calls - 1):
            model(**batch)
        return model

    return assert_model(model, batch, "skip_padding", prepare=prepare, **options)


@pytest.mark.parametrize(
    "build", [models.bert, models.gpt2, models.llama, pytest.param(models.t5, marks=pytest.mark.slow)]
)
def test_the_gradients_are_stocks_for_less_work(build):
    model, batch = build()
    whole = assert_model(copy.deepcopy(model), batch, prepare=imbrex.optimize)
    packed = assert_skips(model, batch)
    assert product_flops(packed) < (0.9 if build is models.t5 else 0.75) * product_flops(whole)
    assert "not compiled" not in str(packed)
    assert "padding was computed" not in str(packed)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.filterwarnings("ignore:imbrex. skip_padding=True has no effect")
def test_left_padding_predicts_the_first_token(attention):
    """Under a finite mask, the last padded query attends to all the padding."""
    model, batch = models.llama(attn_implementation=attention)
    batch = {name: value.flip(1) for name, value in batch.items()}
    expected = gradients(copy.deepcopy(model), lambda m: m(**batch).loss)
    with imbrex.profile() as profile:
        got = gradients(skipping(model), lambda m: m(**batch).loss)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
    assert (profile.native["skip_padding"] > 0) == (attention == "sdpa")


def test_a_decoder_as_long_as_its_encoder_keeps_its_own_padding():
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in [("layers", 2), ("ffn_dim", 40)]}
    config = transformers.BartConfig(vocab_size=models.WORDS, d_model=32, dropout=0.0, use_cache=False, **sizes)
    batch = models.padded_text()
    batch |= {"labels": batch["labels"].flip(0), "decoder_attention_mask": batch["attention_mask"].flip(0)}
    assert "padding was computed" not in str(assert_skips(transformers.BartForConditionalGeneration(config), batch))


@pytest.mark.parametrize("checkpoints", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_packed_rows_draw_the_dropout_of_the_padded_tensor(checkpoints):
    def loss(model):
        torch.manual_seed(1)
        return model(**batch).loss

    model, batch = models.bert(dropout=0.3)
    expected = gradients(imbrex.optimize(copy.deepcopy(model)), loss)
    if checkpoints:
        model.activation_checkpointing_enable(checkpoints)
    loss(skipping(model))  # Checkpointing adds a hook, and with hooks the first call only watches.
    with native("skip_padding"):
        torch.testing.assert_close(gradients(model, loss), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_round_a_block(reentrant):
    def loss(model, call):
        torch.manual_seed(1)
        return of_real(call(model, x, None, ~REAL))

    model = skipping(nn.TransformerEncoderLayer(16, 2, 24, 0.3, batch_first=True))
    x = randn(3, 17, 16, requires_grad=True)
    expected = gradients(model, partial(loss, call=nn.Module.__call__))
    with native("skip_padding"):
        got = gradients(model, partial(loss, call=partial(checkpoint, use_reentrant=reentrant)))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("batch_first", [False, True])
def test_stocks_encoder(batch_first):
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=batch_first)
    model, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), randn(3, 17, 16)
    order = (lambda t: t) if batch_first else (lambda t: t.transpose(0, 1).contiguous())
    assert_skips(model, {"src": order(x), "src_key_padding_mask": ~REAL}, loss=lambda out: of_real(order(out)))


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.norm, self.up, self.down = body, nn.LayerNorm(8), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x, flags):
        return self.body(self, x, flags)


def stack(body):
    def run(blocks, x, flags):
        for block in blocks:
            x = block(x, flags)
        return x

    return models.Formula(run, nn.ModuleList(Block(body) for _ in range(2)))


def attend(x, real):
    return x + F.scaled_dot_product_attention(x, x, x, real[:, None])


def plain(block, x, real):
    return x + block.down(F.gelu(block.up(block.norm(attend(x, real)))))


def edits(block, x, real):
    y = block.up(block.norm(attend(x, real)))
    first = block.down(y * 3)
    y[..., :3] *= 2
    y += 1
    return first + block.down(F.relu(y, inplace=True))


def inner_checkpoint(block, x, real):
    return block.down(checkpoint(lambda y: F.gelu(block.up(attend(y, real))), block.norm(x), use_reentrant=False))


def permutes(block, x, real):
    """Its rows have the tokens' shape, but not their order."""
    y = block.up(block.norm(attend(x, real)))
    return block.down(torch.cat([y[:, 5:], y[:, :5]], 1))[:, [*range(12, 17), *range(12)]]


def cosine_attention(block, x, real):
    """A row of zeros would give 0 / 0 here, which no mask removes."""
    y = block.up(x)
    unit = y / y.norm(dim=-1, keepdim=True)
    return x + block.down((3 * unit @ unit.mT).tanh().masked_fill(~real[:, None], -1e9).softmax(-1) @ y)


def true_hides(block, x, real):
    return plain(block, x, ~real)


@pytest.mark.parametrize("body", [plain, edits, inner_checkpoint, permutes, cosine_attention, true_hides])
def test_a_mask_is_known_by_what_it_does(body):
    def loss(model):
        return of_real(model(x, ~REAL if body is true_hides else REAL))

    model, x = stack(body), randn(3, 17, 8)
    expected = gradients(model, loss)
    with native("skip_padding") as profile:
        torch.testing.assert_close(gradients(skipping(model), loss), expected, rtol=1e-4, atol=1e-4)
    assert "padding was computed" not in str(profile)


def convolves(block, x, real):
    return F.conv1d(plain(block, x, real).mT, block.down.weight[:, None, :3], padding=1, groups=8).mT


def gates(block, x, real):
    return x + block.down(block.up(x)) * real[..., None]


def cross_attends(block, x, real):
    memory = block.down.weight.T[:1].expand(3, 17, 8) * torch.arange(17)[:, None]
    return block.norm(x) + F.scaled_dot_product_attention(x, memory, memory, real[:, None])


def averages(block, x, real):
    return plain(block, x, real) - x.mean(1, keepdim=True)


def is_causal(block, x, triangle):
    return block.norm(x + F.scaled_dot_product_attention(x, x, x, triangle))


@pytest.mark.parametrize("body", [convolves, gates, cross_attends, averages, is_causal])
def test_rows_are_computed_if_a_block_mixes_them_or_its_mask_means_something_else(body):
    flags = torch.ones(17, 17, dtype=torch.bool).tril() if body is is_causal else REAL
    model, x = stack(body), randn(len(flags), 17, 8)
    expected = model(x, flags)
    with warnings.catch_warnings(record=True) as caught, imbrex.profile() as profile:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.testing.assert_close(skipping(model)(x, flags), expected, rtol=1e-4, atol=1e-4)
    assert not profile.native["skip_padding"]
    assert ["skip_padding=True has no effect" in str(each.message) for each in caught] == [True]


def test_a_skipped_row_is_a_copy_of_one_of_its_own_sequence():
    result = skipping(stack(plain))(randn(3, 17, 8), REAL)
    assert torch.equal(result[~REAL], result[:, :1].expand(3, 17, 8)[~REAL])


def test_a_gradient_that_breaks_the_promise_is_an_error():
    with pytest.raises(RuntimeError, match="skip_padding"):
        skipping(stack(plain))(randn(3, 17, 8), REAL).sum().backward()


class Injection(torch.autograd.Function):
    """It never looks at its input, and gives all of it a gradient."""

    @staticmethod
    def forward(ctx, x):
        return torch.zeros(())

    @staticmethod
    def backward(ctx, dout):
        return torch.ones(3, 17, 8)


def test_a_gradient_that_enters_between_the_blocks_is_an_error():
    def run(blocks, x, flags):
        for block in blocks:
            x = block(x, flags)
            losses.append(None if losses else Injection.apply(x))
        return x

    losses = []
    skipping(models.Formula(run, nn.ModuleList(Block(plain) for _ in range(3))))(randn(3, 17, 8), REAL)
    with pytest.raises(RuntimeError, match="skip_padding"):
        losses[0].backward()


def by_heads(block, x, real):
    heads = block.up(x).view(*x.shape[:2], 3, 4).transpose(1, 2)
    return x + block.down(
        F.scaled_dot_product_attention(heads, heads, heads, real[:, None, None]).transpose(1, 2).flatten(2)
    )


def scrambles_heads(block, x, real):
    """It forgets to transpose, so its rows have the right shape and hold other tokens."""
    heads = block.up(x).view(*x.shape[:2], 3, 4).transpose(1, 2)
    return x + block.down(
        F.scaled_dot_product_attention(heads, heads, heads, real[:, None, None]).reshape(*x.shape[:2], 12)
    )


def swaps_axes(block, x, real):
    y = by_heads(block, x, real)
    return block.norm(y.transpose(0, 1).reshape(y.shape))


@pytest.mark.parametrize("body", [by_heads, scrambles_heads, swaps_axes])
@pytest.mark.filterwarnings("ignore:imbrex. skip_padding=True has no effect")
def test_what_is_proved_for_a_graph_holds_for_other_sizes_and_masks(body):
    stock = stack(body)
    ours = skipping(copy.deepcopy(stock))
    for lengths in [3, 3, 1], [5, 2, 1, 4, 3], [9, 2], [4, 1, 3, 2], [2, 7, 7]:
        real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        x = randn(*real.shape, 8)
        vars(ours)["_imbrex_options"].model.habits.clear()
        with imbrex.profile() as profile:
            torch.testing.assert_close(ours(x, real)[real], stock(x, real)[real], rtol=1e-4, atol=1e-4)
        assert (profile.native["skip_padding"] > 0 and "padding was computed" not in str(profile)) == (body is by_heads)


def test_an_overflow_is_left_to_the_loss_scaler():
    model = skipping(stack(plain))
    assert gradients(model, lambda m: (m(randn(3, 17, 8), REAL) * REAL[..., None]).sum() * torch.inf).isnan().any()


def test_a_gradient_penalty():
    def penalty(model):
        first = torch.autograd.grad(of_real(model(x, REAL)), list(model.parameters()), create_graph=True)
        return sum(each.square().sum() for each in first) / 1000

    def body(block, x, real):
        y = block.up(block.norm(x))
        return x + block.down((y @ y.mT).masked_fill(~real[:, None], -torch.inf).softmax(-1) @ y)

    model, x = stack(body), randn(3, 17, 8)
    expected = gradients(model, penalty)
    with native("skip_padding"):
        torch.testing.assert_close(gradients(skipping(model), penalty), expected, rtol=1e-3, atol=1e-4)


def test_lora_with_every_option_and_changing_lengths():
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    stock = peft.get_peft_model(models.llama()[0], config)
    ours = skipping(copy.deepcopy(stock), fuse_loss=True)
    ours.activation_checkpointing_enable()
    ours(**models.padded_text())  # Checkpointing adds a hook, and with hooks the first call only watches.
    for length in 17, 12, 23:
        batch = models.padded_text(length)
        with imbrex.profile() as profile:
            got = gradients(ours, lambda m, batch=batch: m(**batch).loss)
        torch.testing.assert_close(got, gradients(stock, lambda m, batch=batch: m(**batch).loss), rtol=1e-4, atol=1e-5)
        assert profile.native["skip_padding"]
        assert profile.native["lora"] == 14
        assert "padding was computed" not in str(profile)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_after_pickling(mode):
    model, batch = models.bert()
    ours = pickle.loads(pickle.dumps(skipping(copy.deepcopy(model)))).eval()
    with mode():
        got, expected = ours(**batch).logits, model.eval()(**batch).logits
    torch.testing.assert_close(got[REAL], expected[REAL])
    assert got.isfinite().all()
    assert not torch.allclose(got[~REAL], expected[~REAL], atol=1e-3)
