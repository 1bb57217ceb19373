"""Runs attention with a user's score modifier, whose derivative the compiler works out."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from imbrex._dispatch.operator import Operator, operator
from imbrex._dispatch.run import Run
from imbrex._jit import registry
from imbrex._jit.arguments import check_arguments
from imbrex._jit.comparison import Comparison, compare
from imbrex._jit.kernel import Kernel
from imbrex._ops.attention import NAME, PROBLEM, Problem, attend, attend_backward, backward_schema, pair, scale_of
from imbrex._ops.dropout import draw_seed

MODIFIER = "str modifier, str keywords, Scalar[] values"


def problem_and_modifier(run: Run, arguments: Sequence[Any]) -> tuple[Problem, Any]:
    """Reads the arguments that PROBLEM and MODIFIER declare. An empty key stands for no modifier."""
    *others, key, keywords, values = arguments
    problem = Problem(*others)
    if not key:
        return problem, None
    kernel = registry.registered(key)
    build = kernel._admit(kernel._builds_for(problem.query.device, tuple(keywords.split()))[0], (), strict=True)
    return problem, build.module.bind(values) if run.has_data else None


@operator(f"modified_attention({PROBLEM}, {MODIFIER}) -> (Tensor, Tensor)", NAME, can_be_planned=False)
def _attention(run: Run, *arguments: Any) -> tuple[Tensor, Tensor]:
    return attend(run, *problem_and_modifier(run, arguments))


def backward_of(name: str, counts_as: str) -> Operator:
    """Registers the backward operator of one that takes a modifier."""

    @operator(backward_schema(name, f"{PROBLEM}, {MODIFIER}"), counts_as, can_be_planned=False)
    def backward(run: Run, dout: Tensor, out: Tensor, statistics: Tensor, mask_wanted: bool, *arguments: Any) -> Any:
        return attend_backward(run, dout, out, statistics, mask_wanted, *problem_and_modifier(run, arguments))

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
        return _attention(query, key, value, attn_mask, seed, None, *options, *self.as_arguments(members))[0]

    def as_arguments(self, members: dict[str, float]) -> tuple[str, str, list[float]]:
        """Returns the arguments that MODIFIER declares."""
        return self._key, " ".join(members), list(members.values())

    def check(self, formula: Callable[..., Any], /, *inputs: Tensor, **keywords: Any) -> Comparison:
        """Compares results and gradients with those of `formula(*inputs)` in float64, and raises AssertionError."""
        return compare(lambda *tensors: self(*tensors, **keywords), formula, inputs, gradients=True)
