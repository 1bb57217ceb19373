"""Says how each operator passes marks on. An operator with no rule here reads every marked element that it is given.

A rule takes the flow and then the operator's own arguments, before the operator runs. It may mark too much, which only
costs speed, but never too little.
"""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex import functional
from imbrex._ops.quantized import linear_in_type
from imbrex._padding import attention_rules, shape_rules
from imbrex._padding.flow import Flow, Marks, Rule
from imbrex._padding.marks import DIFFERS, HIDDEN, ZERO, Read, flagged, highest, no_marks, only_differing
from imbrex._runtime.calls import tensors_in

_FEW = 1 << 20  # A mask of up to this many elements is always worth a look.


def _elementwise(flow: Flow, *args: Any, **options: Any) -> Tensor:
    tensors = tensors_in((args, options))
    marks = {id(each): each for each in map(flow.shadows.read, tensors) if highest(each)}.values()
    joined, rank = only_differing(reduce(operator.or_, marks or [no_marks(0)])), max(map(Tensor.dim, tensors))
    return joined if joined.dim() == rank else joined[(None,) * (rank - joined.dim())]


def _may_hide(marks: Tensor, mask: Any) -> bool:
    """Says whether a mask could single out marked elements, and is small enough to look at."""
    if not isinstance(mask, Tensor):
        return False
    share_an_axis = any(min(sizes) > 1 for sizes in zip(marks.shape[::-1], mask.shape[::-1], strict=False))
    return share_an_axis and (mask.numel() <= _FEW or marks.shape[-1] > 1 or mask.shape[-1] == 1)


def _add(flow: Flow, input: Any, other: Any, **options: Any) -> Marks:
    marks = _elementwise(flow, input, other, options)
    # Only scores are marked by column, and only they can be hidden.
    if options or marks.dim() < 2 or marks.shape[-1] == 1:
        return marks
    for term in input, other:
        values = flow.values(term) if _may_hide(marks, term) else None
        marks = marks | (flow.marks(term) & HIDDEN if values is None else flagged(values <= flow.hiding, HIDDEN))
    return marks


def mul(flow: Flow, input: Any, other: Any) -> Marks:
    marks = of_product = _elementwise(flow, input, other)
    for factor in input, other:
        may_look = _may_hide(of_product, factor) or _is_spread(of_product, factor)
        if highest(flow.marks(factor)) >= ZERO or (may_look and not getattr(factor, "requires_grad", True)):
            marks = torch.where(flow.zeros(factor, may_look), ZERO, marks)
    return marks


def _is_spread(marks: Tensor, factor: Any) -> bool:
    """Says whether a factor has as many axes as the product, as a mask that was expanded for pooling does."""
    return isinstance(factor, Tensor) and factor.dim() == marks.dim() > 2 and factor.shape[:-1] == marks.shape[:-1]


def _marks_of_choice(flow: Flow, value: Any) -> Tensor:
    if isinstance(value, Tensor) and (value.dim() or value.requires_grad or (values := flow.values(value)) is None):
        return flow.marks(value)
    number = float(values if isinstance(value, Tensor) else value)  # type: ignore[arg-type]
    return no_marks(0) | (ZERO if number == 0 else HIDDEN if number <= flow.hiding else 0)


def _where(flow: Flow, condition: Tensor, input: Any, other: Any) -> Marks:
    marks = _elementwise(flow, condition, input, other)
    if not _may_hide(marks, condition) or (flags := flow.values(condition)) is None:
        return marks
    return torch.where(flags.bool(), _marks_of_choice(flow, input), _marks_of_choice(flow, other))


def _where_called(flow: Flow, first: Tensor, second: Any, other: Any, *, is_method: bool) -> Marks:
    return _where(flow, second, first, other) if is_method else _where(flow, first, second, other)


def _masked_fill(flow: Flow, input: Tensor, mask: Tensor, value: Any) -> Marks:
    return _where(flow, mask, value, input)


def _dropout(flow: Flow, input: Tensor, *_: Any, **__: Any) -> Marks:
    return marks if highest(marks := flow.marks(input)) <= DIFFERS else marks & (DIFFERS | ZERO)


def _copy(flow: Flow, input: Tensor, src: Any, *_: Any, **__: Any) -> Marks:
    return _elementwise(flow, src) if isinstance(src, Tensor) else flow.marks(src)


def _along(flow: Flow, input: Tensor, *args: Any, place: int = 0, **options: Any) -> Marks:
    """The call mixes elements along the axes `dim`, and may drop them. `dim` is at `place` after the input."""
    flow.require_exact(args, options)
    dim = options.get("dim", args[place] if len(args) > place else None)
    axes = [dim] if type(dim) is int else dim if isinstance(dim, tuple | list) else []
    marks = only_differing(flow.marks(input)).amax(axes, keepdim=True)
    return lambda result: marks if result.dim() == input.dim() else marks.squeeze(axes) if axes else marks.squeeze()


def _extreme(flow: Flow, input: Tensor, *args: Any, **options: Any) -> Marks:
    is_of_two = isinstance(options.get("other", next(iter(args), None)), Tensor)
    return _elementwise(flow, input, args, options) if is_of_two else _along(flow, input, *args, **options)


def norm(flow: Flow, input: Tensor, normalized_shape: Sequence[int], *args: Any, **options: Any) -> Marks:
    return _along(flow, input, list(range(-len(normalized_shape), 0)), args, options)


def by_rows(places: Sequence[int], flow: Flow, *args: Any, **options: Any) -> Marks:
    """The call computes each row from the same row of the arguments at `places`."""
    flow.require_exact([arg for place, arg in enumerate(args) if place not in places], options)
    marks = _elementwise(flow, *[args[place] for place in places])
    return marks if marks.shape[-1] == 1 else marks.amax(-1, keepdim=True)


def linear(flow: Flow, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Marks:
    if weight.dim() != 2:
        raise Read
    return by_rows([0], flow, input, weight, bias)


def _labelled(flow: Flow, rows: Tensor, target: Tensor, ignore_index: int) -> Marks:
    """Gives the marks of a loss. A row whose label is ignored ends there."""
    if target.is_floating_point() or (labels := flow.values(target)) is None:
        raise Read
    marks = flagged(rows & (labels != ignore_index), DIFFERS)
    return lambda result: marks if result.dim() else marks.amax()


def _loss(
    flow: Flow,
    input: Tensor,
    target: Tensor,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    *_: Any,
    **__: Any,
) -> Marks:
    flow.require_exact(weight)
    return _labelled(flow, flow.differs(input).any(min(1, input.dim() - 1)), target, ignore_index)


def _linear_loss(flow: Flow, x: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Marks:
    flow.require_exact(weight, options)
    return _labelled(flow, flow.differs(x).any(-1), target, options.get("ignore_index", -100))


ELEMENT_BY_ELEMENT = _elementwise, _add, mul, _dropout  # These rules leave each mark where it is, or end it.

ACTIVATIONS = "gelu silu relu relu6 leaky_relu elu mish softplus tanh sigmoid logsigmoid hardtanh hardswish"
ARITHMETIC = "sub div truediv neg pow square sqrt rsqrt reciprocal exp expm1 log log1p erf abs sin cos clamp clip"
ARITHMETIC += " clamp_min clamp_max maximum minimum addcmul lerp nan_to_num"
_LOGIC = "eq ne lt le gt ge and or and_ or_ invert logical_and logical_or logical_not isnan isinf isfinite"
CONVERSIONS = "to float double half bfloat16 type type_as contiguous clone"
REDUCTIONS = "sum mean var std amax amin"

# These work on each element alone, so they also come in place and with their operands swapped.
_ELEMENTWISE: dict[str, Rule] = {
    f"{ACTIVATIONS} {ARITHMETIC} {_LOGIC} rsub": _elementwise,
    "add": _add,
    "mul multiply": mul,
    "masked_fill": _masked_fill,
    "dropout": _dropout,
    "copy": _copy,
}
_OTHERS: dict[str, Rule] = {
    f"{CONVERSIONS} cpu long int bool": shape_rules.converted,
    "zeros_like ones_like empty_like rand_like randn_like new_zeros new_ones new_empty": shape_rules.described,
    "transpose swapaxes permute movedim t expand narrow select split chunk tensor_split detach": shape_rules.viewed,
    "view reshape flatten unflatten squeeze unsqueeze": shape_rules.reshaped,
    "view_as reshape_as": shape_rules.reshaped_as,
    "getitem": shape_rules.indexed,
    "setitem": shape_rules.assigned,
    "index_select": shape_rules.selected,
    "gather": shape_rules.gathered,
    "cat concat concatenate": shape_rules.concatenated,
    "stack": shape_rules.stacked,
    "unbind": shape_rules.unbound,
    "repeat_interleave": shape_rules.repeated,
    f"{REDUCTIONS} logsumexp log_softmax cumsum argmax argmin any all var_mean glu": _along,
    "norm normalize topk": partial(_along, place=1),
    "max min": _extreme,
    "layer_norm rms_norm": norm,
    "linear": linear,
    "cross_entropy nll_loss": _loss,
    "softmax": attention_rules.softmax,
    "matmul mm bmm": attention_rules.matmul,
    "addmm baddbmm": attention_rules.added_matmul,
    "scaled_dot_product_attention": attention_rules.attention,
    "multi_head_attention_forward": attention_rules.multi_head_attention,
}


def _by_function(table: dict[str, Rule], spellings: Sequence[str]) -> dict[Any, Rule]:
    """Finds the functions that each name stands for. Another library's function of that name has no rule."""
    return {
        function: rule
        for names, rule in table.items()
        for name in names.split()
        for home in (torch, Tensor, F, compat.stock_functions, operator, functional)
        for spelling in spellings
        if callable(function := getattr(home, spelling.format(name), None)) and not isinstance(function, type)
    }


RULES: dict[Any, Rule] = {
    **_by_function(_ELEMENTWISE, ["{}", "{}_", "__{}__", "__r{}__", "__i{}__"]),
    **_by_function(_OTHERS, ["{}", "__{}__"]),
    **{getattr(Tensor, name).__get__: shape_rules.viewed for name in ("T", "mT", "data")},
    torch.where: partial(_where_called, is_method=False),
    Tensor.where: partial(_where_called, is_method=True),
    torch.linalg.norm: partial(_along, place=1),
    torch.linalg.vector_norm: partial(_along, place=1),
    functional.linear_cross_entropy: _linear_loss,
    linear_in_type: partial(by_rows, [0]),
    Tensor.expand_as: lambda flow, input, other: shape_rules.viewed(flow, input),
}
# These are Python's own conversions to a number, which read it.
for conversion in (Tensor.__bool__, Tensor.__int__, Tensor.__float__):
    del RULES[conversion]
