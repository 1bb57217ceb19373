"""With `fuse_loss`, the logits are never held, and no later use of them sees wrong values."""

import copy
from functools import partial

import imbrex
import models
import pytest
import torch
import torch.nn.functional as F
from imbrex._tools.resident import peak_growth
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
    ],
    ids=["backward", "in place", "optimiser"],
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
    if growth is None:
        pytest.skip("this system does not show resident memory")
    assert growth < 400e6  # the logits alone are 614 MB
