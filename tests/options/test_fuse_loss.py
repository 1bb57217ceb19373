"""With `fuse_loss`, the logits are never held, and no later use of them sees wrong values."""

import copy
from functools import partial

import imbrex
import models
import pytest
import torch
import torch.nn.functional as F
import transformers
from imbrex._check.memory import peak_growth
from reference import assert_model, gradients, native
from torch import nn

FUSED = partial(imbrex.optimize, fuse_loss=True)


@pytest.mark.parametrize("build", [models.bert, models.gpt2, models.llama, models.t5])
def test_the_gradients_are_stocks(build):
    assert "cross_entropy" not in assert_model(*build(), "linear_cross_entropy", prepare=FUSED).native


def test_an_output_layer_can_be_named():
    x, target = torch.randn(9, 12), torch.randint(5, (9,))
    fused = partial(assert_model, loss=lambda logits: F.cross_entropy(logits, target))
    fused(models.mlp(), {"input": x}, "linear_cross_entropy", prepare=lambda m: imbrex.optimize(m, fuse_loss=m[-1]))


@pytest.mark.parametrize("choice", [True, nn.Linear(2, 2)])
def test_an_output_layer_that_cannot_be_found_is_refused(choice):
    with pytest.raises(ValueError, match="fuse_loss needs the model's linear output layer"):
        imbrex.optimize(models.mlp(), fuse_loss=choice)


@pytest.mark.parametrize(
    "use",
    [
        lambda logits: logits.logsumexp(-1).square().mean(),
        lambda logits: logits[:, :-1].reshape(-1)[::3].sum(),
        lambda logits: logits[..., :5].sum(),
        lambda logits: torch.cat([logits, logits]).max(),
        lambda logits: logits.view(-1, models.WORDS).mul_(2).sum() + logits.square().sum(),
        lambda logits: F.cross_entropy(logits.mT, torch.ones(3, 17, dtype=torch.int64)),
        lambda logits: logits.detach().numpy().sum().item() + torch.tensor(logits.tolist()).sum(),
    ],
)
def test_a_use_before_backward_computes_them(use):
    def loss(model):
        output = model(**batch)
        return output.loss + use(output.logits)

    model, batch = models.llama()
    expected = gradients(copy.deepcopy(model), loss)
    torch.testing.assert_close(gradients(FUSED(model), loss), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, loss: loss.backward(),
        lambda model, loss: nn.init.zeros_(model.lm_head.weight),
        lambda model, loss: torch.optim.SGD(model.parameters(), fused=True).step(),
        lambda model, loss: setattr(model.lm_head.weight, "data", model.lm_head.weight.data * 2),
    ],
    ids=["backward", "in place", "optimiser", "new data"],
)
def test_a_use_after_the_weights_may_have_changed_is_an_error(change):
    model, batch = models.llama()
    output = FUSED(model)(**batch)
    change(model, output.loss)
    assert output.logits.shape == (3, 17, models.WORDS)
    with pytest.raises(RuntimeError, match="These logits were never computed"):
        output.logits.argmax(-1)


def test_evaluation_gets_ordinary_logits():
    model, batch = models.llama()
    assert type(FUSED(model).eval()(**batch).logits) is torch.Tensor
    with torch.no_grad():
        assert type(model.train()(**batch).logits) is torch.Tensor


def test_a_large_vocabulary_needs_little_memory():
    model, ids = FUSED(models.llama(vocab_size=150_000)[0]), torch.randint(150_000, (1, 1024))
    with native("linear_cross_entropy"):
        growth = peak_growth(lambda: model(ids, labels=ids).loss.backward())
    assert growth < 400e6  # the logits alone are 614 MB


def by_rows(logits, labels):
    return torch.stack([row.log_softmax(-1).gather(-1, at[:, None]) for row, at in zip(logits, labels, strict=True)])


def by_logsumexp(logits, labels):
    sums = torch.stack([torch.logsumexp(row, dim=-1) for row in logits])
    return torch.gather(logits, dim=-1, index=labels[..., None])[..., 0] - sums


LOSSES = {
    "cross-entropy": lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
    "smoothed": lambda logits, labels: transformers.trainer_pt_utils.LabelSmoother()({"logits": logits}, labels, True),
    "by rows": lambda logits, labels: (by_rows(logits, labels.abs() % 5)[..., 0] * (labels >= 0)).exp().sum(),
    "by logsumexp": lambda logits, labels: (by_logsumexp(logits, labels.abs() % 5) * (labels >= 0)).exp().sum(),
}
FORMS = {
    "plain": lambda logits: logits,
    "scaled": lambda logits: 3 * logits / 0.7,
    "capped": lambda logits: torch.tanh(logits / 0.3) * -2.0 / 0.7,
    "biased": lambda logits: torch.linspace(-1, 2, 5).to(logits.dtype) + logits * -2 + torch.arange(5.0)[None] % 2,
    "biased and capped": lambda logits: torch.tanh(logits + torch.linspace(-1, 2, 5)) * 3,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("loss", LOSSES)
def test_trainers_losses_never_compute_the_logits(loss, form):
    model, labels = models.mlp(), torch.randint(5, (3, 8)).index_fill(1, torch.tensor([2, 7]), -100)
    profile = assert_model(
        model,
        {"input": torch.randn(3, 8, 12)},
        "linear_cross_entropy",
        prepare=partial(imbrex.optimize, fuse_loss=model[-1]),
        loss=lambda logits: LOSSES[loss](FORMS[form](logits), labels),
    )
    assert profile.native["linear"] == 1


class Double(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: x * 2)


@pytest.mark.filterwarnings("ignore:imbrex")
@pytest.mark.parametrize("use", [lambda t: t.cos().sum(), lambda t: Double.apply(t).cos().sum()])
def test_another_use_of_capped_log_probabilities_computes_them(use):
    model = models.mlp()
    prepare, loss = partial(imbrex.optimize, fuse_loss=model[-1]), lambda z: use(-FORMS["capped"](z).log_softmax(-1))
    assert_model(model, {"input": torch.randn(3, 8, 12)}, prepare=prepare, loss=loss)


class Biased(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.head, self.added = nn.Linear(12, 5, bias=False), nn.Parameter(torch.randn(shape))

    def forward(self, input):
        return self.head(input) + self.added


def fuse_head(model):
    return imbrex.optimize(model, fuse_loss=model.head)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loss", LOSSES)
def test_an_added_bias_gets_its_gradient(loss):
    loss = partial(LOSSES[loss], labels=torch.randint(5, (3, 8)))
    assert_model(Biased((1, 5)), {"input": torch.randn(3, 8, 12)}, "linear_cross_entropy", prepare=fuse_head, loss=loss)


@pytest.mark.filterwarnings("ignore:imbrex")
@pytest.mark.parametrize("shape", [(5,), (8, 5), (8, 1), (), (1, 1, 1, 5)])
@pytest.mark.parametrize("use", [lambda t: t.cos().sum(), lambda t: Double.apply(t).cos().sum()])
def test_other_sums_and_other_uses_compute_the_logits(shape, use):
    assert_model(Biased(shape), {"input": torch.randn(3, 8, 12)}, prepare=fuse_head, loss=use)


@pytest.mark.filterwarnings("error::UserWarning")
def test_barts_bias_is_fused():
    sizes = {
        f"{part}_{size}": 2 for part in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
    }
    model = transformers.BartForConditionalGeneration(
        transformers.BartConfig(vocab_size=50, d_model=8, dropout=0.0, **sizes)
    )
    model.final_logits_bias.normal_()
    batch = {"input_ids": torch.randint(3, 50, (2, 7)), "labels": torch.randint(3, 50, (2, 5))}
    expected = gradients(copy.deepcopy(model), lambda m: m(**batch).loss)
    with native("linear_cross_entropy"):
        torch.testing.assert_close(gradients(FUSED(model), lambda m: m(**batch).loss), expected)


@pytest.mark.parametrize("loss", [LOSSES["cross-entropy"], by_logsumexp])
def test_an_added_bias_is_read_at_once_and_not_rounded_under_autocast(loss):
    model, x, labels = Biased(5), torch.randn(3, 8, 12), torch.randint(1, 5, (3, 8))
    model.added.data = torch.tensor([-torch.inf, 1000.0, 1001.0, 1002.0, 1003.0])
    with torch.autocast("cpu"):
        expected, logits = loss(model(x), labels), fuse_head(model)(x)
        nn.init.zeros_(model.added)
        with native("linear_cross_entropy"):
            torch.testing.assert_close(loss(logits, labels), expected, rtol=0, atol=0.02)


@pytest.mark.filterwarnings("ignore:imbrex")
def test_a_bias_after_a_vanishing_scale_stays_finite():
    def loss(logits):
        for _ in range(9):
            logits = logits * 1e-5
        return LOSSES["cross-entropy"](logits + torch.arange(5.0), labels)

    model, x, labels = Biased(5), torch.randn(3, 8, 12), torch.randint(5, (3, 8))
    expected = loss(model(x))
    torch.testing.assert_close(loss(fuse_head(model)(x)), expected)
