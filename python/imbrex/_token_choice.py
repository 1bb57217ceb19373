"""Speeds up two calls that Transformers' `generate` makes between the steps of an optimised model.

PyTorch runs `isin` and `multinomial` over the vocabulary one element at a time, which takes a tenth of a small model's
time for a token. Here other calls of stock's give the same results, so a seed still gives stock's tokens.
"""

from collections.abc import Callable
from functools import cache, partial, reduce, wraps
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._eager.options import options_of
from imbrex._runtime.modes import OwnMode
from imbrex._runtime.native import native
from imbrex._runtime.steps import pushing

_MOST_COMPARISONS = 8


def _are_tokens(value: Any) -> bool:
    return type(value) is Tensor and value.dtype == torch.int64 and value.is_cpu


class _ComparingMode(OwnMode):
    """Turns a search for a few tokens, such as those that end a text, into a comparison with each."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_search = func is torch.isin and not kwargs and len(args) == 2 and all(map(_are_tokens, args))
        if is_search and 0 < args[1].numel() <= _MOST_COMPARISONS and args[0].is_contiguous():
            return reduce(torch.logical_or, map(args[0].eq, args[1].flatten().tolist()))
        return func(*args, **kwargs) if kwargs else func(*args)


def _draw(probabilities: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Gives each token an exponential waiting time at the rate of its probability, and returns the first to come."""
    uniform = torch.rand(probabilities.shape, dtype=torch.float64, device="cpu", generator=generator)
    return (probabilities / uniform.neg_().log1p_().float().neg_()).argmax(-1, keepdim=True)


@cache
def _draws_as_stock_does() -> bool:
    """Says whether this PyTorch's `multinomial` makes the same use of the generator."""
    probabilities = torch.full((16, 256), 1 / 256, dtype=torch.float32, device="cpu")
    ours, stocks = (torch.Generator("cpu").manual_seed(0) for _ in range(2))
    are_same = _draw(probabilities, ours).equal(torch.multinomial(probabilities, 1, generator=stocks))
    return are_same and ours.get_state().equal(stocks.get_state())


def _are_probabilities(values: Tensor) -> bool:
    """Says whether `_draw` can take them. Stock raises its own error for the others."""
    if not (values.is_cpu and values.dtype == torch.float32 and values.is_contiguous() and values.dim() == 2):
        return False
    return values.numel() > 0 and values.min().item() >= 0 and all(0 < each <= 1 for each in values.amax(-1).tolist())


class _Scores(Tensor):
    """Marks the scores on their way through `softmax` to `multinomial`. Any other call gives an ordinary tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with compat.without_overrides():
            if func is torch.multinomial and kwargs == {"num_samples": 1} and _are_probabilities(args[0]):
                return _draw(args[0])
            result = func(*args, **kwargs or {})
            return result.as_subclass(cls) if func is F.softmax else result


def _process(processors: Callable[..., Any], marks: bool, /, *args: Any, **kwargs: Any) -> Any:
    scores = native.call_between([pushing(_ComparingMode())], processors, args, kwargs)
    return scores.as_subclass(_Scores) if marks and type(scores) is Tensor else scores


def connect(generation: ModuleType) -> None:
    """Wraps the loop that chooses one token after another. Other models pass through unchanged."""
    own = generation.GenerationMixin._sample

    @wraps(own)
    def sample(model: Any, *args: Any, **kwargs: Any) -> Any:
        processors, config = kwargs.get("logits_processor"), kwargs.get("generation_config")
        is_ours = not torch.compiler.is_compiling() and options_of(model) is not None and not compat.mode_count()
        if is_ours and processors is not None and config is not None:
            marks = config.do_sample and not config.output_scores and _draws_as_stock_does()
            kwargs["logits_processor"] = partial(_process, processors, marks)
        return own(model, *args, **kwargs)

    generation.GenerationMixin._sample = sample
