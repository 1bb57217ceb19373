"""Between two steps, `generate` chooses stock's tokens without stock's slow calls."""

import copy

import imbrex
import models
import pytest
import torch
import transformers

pytestmark = pytest.mark.usefixtures("default_routing")

SLOW_CALLS = {"aten::isin", "aten::multinomial"}


@pytest.fixture
def pair():
    stock = models.gpt2(initializer_range=0.2)[0].eval()
    return stock, imbrex.optimize(copy.deepcopy(stock), compile=False)


def generate(model, **options):
    """Returns the result, and the next random number."""
    torch.manual_seed(5)
    ids = torch.randint(3, models.WORDS, (4, 3))
    settings = {"max_new_tokens": 12, "min_new_tokens": 6, "pad_token_id": 0, "eos_token_id": 1, "use_cache": True}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings | options), torch.rand(1)


@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": [1, 5, 7, 9]},
        {"suppress_tokens": list(range(2, 30))},
        {"do_sample": True},
        {"do_sample": True, "top_k": 0, "top_p": 0.8, "temperature": 1.5, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_a_seed_gives_stocks_tokens(pair, options):
    stock, ours = pair
    torch.testing.assert_close(generate(ours, **options), generate(stock, **options), rtol=0, atol=0)
    assert type(generate(ours, **options)[0]) is torch.Tensor


def test_only_an_optimised_model_is_spared_the_slow_calls(pair):
    def slow_calls(model):
        with torch.autograd.profiler.profile(record_shapes=True) as witness:
            generate(model, do_sample=True)
        return SLOW_CALLS & {e.name for e in witness.function_events if models.WORDS in (e.input_shapes or [[]])[0]}

    stock, ours = pair
    generate(ours, do_sample=True)
    assert slow_calls(stock) == SLOW_CALLS
    assert not slow_calls(ours)


def test_returned_scores_are_ordinary(pair):
    result, _ = generate(pair[1], do_sample=True, output_scores=True, return_dict_in_generate=True)
    assert {type(scores) for scores in result.scores} == {torch.Tensor}


def test_scores_that_are_not_finite_raise_stocks_error(pair):
    spoil = transformers.LogitsProcessorList([lambda input_ids, scores: scores * torch.nan])
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        generate(pair[1], do_sample=True, logits_processor=spoil)
