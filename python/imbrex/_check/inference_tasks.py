"""Runs a model's inference for `check`: generation if it can generate, and otherwise one call, as for an encoder."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from imbrex._check.comparison import call

NEW_TOKENS = 32
_LEAST_SECONDS = 0.05  # A short call is repeated for this long.

Rates = dict[str, float]  # Each key names what is counted for a second, such as "new tokens".


def _tensors_in(value: Any) -> list[Tensor]:
    """Finds the tensors in a batch or an output, also in a mapping that is no dict, such as a tokenizer's result."""
    if isinstance(value, Tensor):
        return [value]
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return [tensor for part in parts for tensor in _tensors_in(part)]


class _Clock:
    """A logits processor that notes when each token's logits arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, _ids: Tensor, scores: Tensor) -> Tensor:
        self.times.append(time.perf_counter())
        return scores


class _Guide:
    """A logits processor that keeps each step's logits, and makes `generate` choose the given tokens.

    Two models that once chose different tokens would go on with different texts, whose logits could not be compared.
    """

    def __init__(self, tokens: list[Tensor]) -> None:
        self.logits: list[Tensor] = []
        self._tokens = iter(tokens)

    def __call__(self, _ids: Tensor, scores: Tensor) -> Tensor:
        self.logits.append(scores.clone())
        if (tokens := next(self._tokens, None)) is None:
            return scores
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, None], 0)


def _centred(logits: Tensor) -> Tensor:
    """Removes each row's mean, which no softmax sees and which would hide an error. Forbidden tokens become zeros."""
    is_allowed = logits != -torch.inf
    mean = logits.where(is_allowed, 0).sum(-1, keepdim=True) / is_allowed.sum(-1, keepdim=True)
    return (logits - mean).where(is_allowed, 0)


class Generation:
    """Decodes greedily for a fixed number of tokens. The first model to give its outputs chooses the text for all."""

    output_name = "logits"

    def __init__(self, batch: Any) -> None:
        if not isinstance(batch, Mapping | Tensor):
            raise TypeError("check: to generate, the batch must be the prompts' tokens or a mapping of arguments")
        arguments: dict[str, Any] = {"inputs": batch} if isinstance(batch, Tensor) else dict(batch)
        arguments.pop("labels", None)
        new_tokens = arguments.setdefault("max_new_tokens", NEW_TOKENS)
        if not isinstance(new_tokens, int) or new_tokens < 2:
            raise ValueError(f"check: max_new_tokens must be at least 2, but is {new_tokens!r}")
        if not (tensors := _tensors_in(arguments)):
            raise ValueError("check: the batch has no prompts to generate from")
        greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "min_new_tokens": new_tokens}
        self._arguments: dict[str, Any] = {"use_cache": True} | arguments | greedy
        self._prompts = arguments.get("input_ids", arguments.get("inputs", tensors[0]))
        self._first_choices: list[Tensor] = []

    def _generate(self, model: Any, processor: _Clock | _Guide) -> None:
        processors = [*(self._arguments.get("logits_processor") or ()), processor]
        model.generate(**self._arguments | {"logits_processor": processors})

    def outputs(self, model: Any) -> tuple[list[Tensor], float | None]:
        """Returns the logits of each step, and the share of the model's own choices that are the first model's."""
        self._generate(model, guide := _Guide(self._first_choices))
        choices = [logits.argmax(-1) for logits in guide.logits]
        self._first_choices = self._first_choices or choices
        is_same = torch.stack(choices) == torch.stack(self._first_choices)
        return [_centred(logits) for logits in guide.logits], float(is_same.double().mean())

    def rates(self, model: Any) -> Rates:
        """Times the prompt until the first logits, and the decoding from there on."""
        start = time.perf_counter()
        self._generate(model, clock := _Clock())
        if len(clock.times) < 2:
            raise ValueError("check: generation stopped after one token, so there is no decoding to time")
        prompts, mask = self._prompts, self._arguments.get("attention_mask")
        if prompts.is_floating_point():
            name, count = "prompts", len(prompts)
        else:
            name, count = "prompt tokens", prompts.numel() if mask is None else int(mask.count_nonzero())
        new_tokens = len(prompts) * (len(clock.times) - 1)
        return {name: count / (clock.times[0] - start), "new tokens": new_tokens / (clock.times[-1] - clock.times[0])}


class Encoding:
    """Calls the model once on the batch."""

    output_name = "outputs"

    def __init__(self, batch: Any) -> None:
        named = batch if isinstance(batch, Mapping) else {}
        self._batch = {name: value for name, value in named.items() if name != "labels"} if named else batch
        if not (tensors := [tensor for tensor in _tensors_in(self._batch) if tensor.dim()]):
            raise ValueError("check: the batch has no tensor of inputs")
        self._mask, self._count = named.get("attention_mask"), len(tensors[0])
        self._unit = "sentences" if "input_ids" in named else "inputs"

    def outputs(self, model: Any) -> tuple[list[Tensor], float | None]:
        """Returns each floating-point output, without its padded positions. An encoder chooses no tokens."""
        with torch.inference_mode():
            found = [tensor for tensor in _tensors_in(call(model, self._batch)) if tensor.is_floating_point()]
        if not found:
            raise ValueError("check: the model returned no floating-point tensor to compare")
        if not isinstance(mask := self._mask, Tensor):
            return found, None
        return [tensor[mask.bool()] if tensor.shape[:-1] == mask.shape else tensor for tensor in found], None

    def rates(self, model: Any) -> Rates:
        start, calls = time.perf_counter(), 0
        with torch.inference_mode():
            while calls == 0 or time.perf_counter() - start < _LEAST_SECONDS:
                call(model, self._batch)
                calls += 1
        return {self._unit: calls * self._count / (time.perf_counter() - start)}
