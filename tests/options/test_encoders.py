"""Inference with an encoder: what its plans leave out, and when the whole model becomes one plan."""

import copy

import imbrex
import models
import pytest
import torch
import transformers
from imbrex._graph import readiness
from imbrex._graph.plan.planned import Planned
from imbrex._graph.plan.program import Program
from marks import slow
from torch import nn


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.inference_mode():
        yield


@pytest.mark.usefixtures("tracing_at_once")
@pytest.mark.parametrize("precision", ["highest", slow("int8")])
def test_a_plan_stores_nothing_for_a_backward_pass(precision, monkeypatch):
    with torch.inference_mode(False):
        model, batch = models.bert()
    model, plans, run = imbrex.optimize(model.eval(), precision=precision, skip_padding=False), [], Program.run
    monkeypatch.setattr(Program, "run", lambda self, *args: plans.append(str(self.plan)) or run(self, *args))
    got = model(**batch).logits
    monkeypatch.setattr(Planned, "__call__", lambda planned, *inputs: planned._run_graph(*inputs))
    assert torch.equal(got, model(**batch).logits)
    assert ") -> activated=" in plans[-1].replace(" at int8", "")
    assert "add_norm" in plans[-1]
    assert "total=" not in plans[-1]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 16)
        self.blocks = nn.Sequential(*(Block() for _ in range(2)))

    def forward(self, ids):
        return self.blocks(self.words(ids))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        return x + self.layer(x)


class Pooling(nn.Module):
    """It takes a tokeniser's result, as a SentenceTransformer does."""

    def __init__(self):
        super().__init__()
        self.encoder = Encoder()

    def forward(self, features):
        return self.encoder(features["ids"]).mean(1)


@pytest.mark.usefixtures("default_routing")
class TestWholeModels:
    @pytest.fixture(autouse=True)
    def _soon(self, monkeypatch):
        monkeypatch.setattr(readiness, "CALLS_BEFORE_WHOLE", 2)

    @staticmethod
    def pair(build):
        with torch.inference_mode(False):
            stock = build().eval()
            return imbrex.optimize(copy.deepcopy(stock)), stock

    @staticmethod
    def profile_of(ours, stock, input):
        with imbrex.profile() as profile:
            got = ours(input)
        torch.testing.assert_close(got, stock(input))
        return str(profile)

    def test_a_root_that_takes_a_tokenisers_result_leaves_the_trace_to_its_encoder(self):
        ours, stock = self.pair(Pooling)
        for length in 5, 9, 7, 12:
            profile = self.profile_of(ours, stock, transformers.BatchEncoding({"ids": torch.randint(50, (1, length))}))
        assert "Encoder ran as a plan" in profile

    def test_each_call_is_judged_by_its_own_size(self, monkeypatch):
        work_of_a_token = 16 * 17
        monkeypatch.setattr(readiness, "_MOST_WORK_OF_SMALL_BLOCK", 40 * work_of_a_token)
        monkeypatch.setattr(readiness, "_MOST_WORK_IN_INFERENCE", 400 * work_of_a_token)
        ours, stock = self.pair(Encoder)

        def is_whole(sequences):
            return "Encoder ran as a plan" in self.profile_of(ours, stock, torch.randint(50, (sequences, 10)))

        assert [is_whole(sequences) for sequences in (2, 3, 2, 3, 50)] == [False, False, True, True, False]
        assert [is_whole(sequences) for sequences in (20, 30, 20)] == [False, False, True]


@pytest.mark.usefixtures("default_routing")
@pytest.mark.parametrize("is_returned", [slow(True), slow(False)])
def test_a_large_batch_keeps_its_blocks_if_they_skip_padding(is_returned, monkeypatch):
    monkeypatch.setattr(readiness, "CALLS_BEFORE_WHOLE", 4)
    monkeypatch.setattr(readiness, "ENOUGH_CALLS", 1)
    monkeypatch.setattr(readiness, "_MOST_WORK_OF_SMALL_BLOCK", 0)
    with torch.inference_mode(False):
        config = transformers.BertConfig(**models.SIZES, vocab_size=models.WORDS)
        stock = (transformers.BertModel if is_returned else transformers.BertForSequenceClassification)(config).eval()
        ours = imbrex.optimize(copy.deepcopy(stock))
    batch = {"input_ids": torch.randint(models.WORDS, (3, 20)), "attention_mask": torch.ones(3, 20).long().tril(10)}
    for _ in range(7):
        with imbrex.profile() as profile:
            got = ours(**batch)[0]
    torch.testing.assert_close(got, stock(**batch)[0])
    assert ("BertModel ran as a plan" if is_returned else "skip_padding") in str(profile)
