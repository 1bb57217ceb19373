"""Attention with a user's score modifier, whose derivative the compiler works out."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from imbrex._dispatch.operator import Operator, operator
from imbrex._dispatch.run import Run
from imbrex._jit import registry
from imbrex._jit.arguments import check_arguments
from imbrex._jit.comparison import Comparison, compare
from imbrex._jit.kernel import Kernel
from imbrex._ops.attention import NAME, PROBLEM, attention, attention_backward, backward_schema, pair, scale_of
from imbrex._ops.dropout import draw_seed

MODIFIER = "str modifier, str keywords, Scalar[] values"


def with_modifier(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The modifier itself, in place of the last three arguments. An empty key stands for none."""
    *others, key, keywords, values = args
    if not key:
        return tuple(others)
    kernel = registry.registered(key)
    build = kernel._admit(kernel._builds_for(args[0].device, tuple(keywords.split()))[0], (), strict=True)
    return *others, lambda: build.module.bind(values)


@operator(f"modified_attention({PROBLEM}, {MODIFIER}) -> (Tensor, Tensor)", NAME)
def _attention(run: Run, *args: Any) -> Any:
    return attention.function(run, *with_modifier(args))


def backward_of(name: str, counts_as: str) -> Operator:
    """Registers the backward operator of one that takes a modifier."""

    @operator(backward_schema(name, f"{PROBLEM}, {MODIFIER}"), counts_as)
    def backward(run: Run, *args: Any) -> Any:
        return attention_backward.function(run, *with_modifier(args))

    return backward


pair(_attention, backward_of("modified_attention", NAME))


class ScoreModifier(Kernel):
    """Call it as `scaled_dot_product_attention`, with its members by keyword."""

    def __call__(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
        **members: float,
    ) -> Any:
        tensors = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
        if len(self._sizes) > 1:
            raise TypeError("a score modifier has no tile sizes to choose from")
        check_arguments(self._source.name, tensors, None, None, members)
        seed = draw_seed(query.device) if dropout_p > 0 else None
        options = scale_of(query, scale), is_causal, enable_gqa, dropout_p
        return _attention(query, key, value, attn_mask, seed, *options, *self.as_arguments(members))[0]

    def as_arguments(self, members: dict[str, float]) -> tuple[str, str, list[float]]:
        """For an operator whose schema ends with MODIFIER."""
        return self._key, " ".join(members), list(members.values())

    def check(self, formula: Callable[..., Any], /, *inputs: Tensor, **keywords: Any) -> Comparison:
        """Compares results and gradients with those of `formula(*inputs)` in float64, and raises AssertionError."""
        return compare(lambda *tensors: self(*tensors, **keywords), formula, inputs, gradients=True)
