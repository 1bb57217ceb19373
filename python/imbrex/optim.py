"""Provides optimisers that stand in for stock's, and share their `state_dict`."""

import inspect
from collections.abc import Callable, Sequence
from itertools import chain, compress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw as stock_adamw

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import FLOATS, can_bypass_dispatcher, unsupported_reason
from imbrex._ops.adamw import adamw_
from imbrex._ops.muon import orthogonalise_
from imbrex._runtime import pool
from imbrex._runtime.counters import record_fallback
from imbrex._runtime.matrix_units import stock_has_unit, why_left_to_stock
from imbrex._runtime.native import is_forced
from imbrex._runtime.precision import current_precision
from imbrex._runtime.target import is_gpu

__all__ = ["AdamW", "Muon"]

_MOST_IN_A_BATCH = 1 << 24  # Muon holds so many elements of updates at once, or one larger matrix.
_STOCK_OPTIONS = "lr", "eps", "weight_decay", "amsgrad", "maximize", "foreach", "fused", "capturable", "differentiable"
_stock_adam: Any = getattr(compat.adam_module, "adam", None)


def _evaluate(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


def _stock_step(stock: type[torch.optim.Optimizer], optimizer: Any, closure: Callable[[], Any] | None) -> Any:
    """Hands a whole step to stock. It goes past stock's wrappers, which would run the step's hooks a second time."""
    record_fallback(stock.__name__.lower(), "this PyTorch lacks a private name that imbrex's step needs")
    with torch.set_grad_enabled(optimizer.defaults.get("differentiable", False)):
        return inspect.unwrap(stock.step)(optimizer, closure)


def _step_unsupported_reason(step: Tensor) -> str:
    if not step.is_cpu:
        return "the step count is on the GPU"
    return "" if step.dtype == torch.float32 else "the step count is not float32"


def _why_stock_is_faster(parameter: Tensor) -> str:
    """Stock has no compensation, so it is no rival for a 16-bit parameter."""
    if parameter.dtype != torch.float32 or is_forced():
        return ""
    return why_left_to_stock(parameter.device, "adamw", torch.float32)


def _why_left_to_stock(
    parameter: Tensor,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: Tensor,
    dtypes: Sequence[torch.dtype],
) -> str:
    """Returns why stock has to update this parameter, or ""."""
    return (
        _why_stock_is_faster(parameter)
        or unsupported_reason(parameter, gradient, exp_avg)
        or unsupported_reason(exp_avg_sq)
        or _step_unsupported_reason(step)
        or ("" if parameter.dtype in dtypes else "a 16-bit parameter needs the state of imbrex.optim.AdamW")
    )


class _Columns(NamedTuple):
    """Holds AdamW's tensors, with a row for each parameter. Only AMSGrad fills `max_exp_avg_sqs`."""

    parameters: list[Tensor]
    gradients: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    max_exp_avg_sqs: list[Tensor]
    steps: list[Tensor]

    def where(self, taken: Sequence[object]) -> "_Columns":
        return _Columns(*(list(compress(column, taken)) for column in self))


def _are_ordinary(columns: _Columns, dtypes: Sequence[torch.dtype]) -> bool:
    """Checks the usual case for all the parameters at once, since a check for each would outlast a small update."""
    dtype = attrgetter("dtype")
    return (
        not torch.compiler.is_dynamo_compiling()
        and can_bypass_dispatcher((*columns.parameters, *columns.gradients))
        and set(map(type, chain(*columns))) <= {Tensor, torch.nn.Parameter}
        and all(map(attrgetter("is_cpu"), columns.steps))
        and set(map(dtype, columns.parameters)).issubset(dtypes)
        and set(map(dtype, columns.exp_avg_sqs)).issubset(FLOATS)
        and set(map(dtype, columns.steps)) == {torch.float32}
    )


def _why_step_has_no_kernel(settings: dict[str, Any]) -> str:
    if settings.get("differentiable") or settings.get("capturable"):
        return "no kernel for a differentiable or capturable step"
    return "a GradScaler is in use" if settings.get("found_inf") is not None else ""


def _update_where_possible(
    columns: _Columns, settings: dict[str, Any], compensation_of: Callable[[Tensor], Tensor] | None
) -> tuple[_Columns, _Columns]:
    """Takes AdamW's step on the rows that the kernel can take. Returns those, and the rows that are left for stock.

    `settings` are the arguments of stock's function. A 16-bit parameter needs `compensation_of`.
    """

    def update(operator: Callable[..., None], rows: _Columns) -> None:
        halves = [parameter for parameter in rows.parameters if parameter.dtype != torch.float32]
        compensations = [*map(compensation_of, halves)] if compensation_of else []
        numbers = (float(settings[name]) for name in ("lr", "beta1", "beta2", "eps", "weight_decay"))
        operator(*rows, compensations, *numbers, settings["maximize"])

    dtypes = FLOATS if compensation_of else (torch.float32,)
    group_reason = _why_step_has_no_kernel(settings)
    if not group_reason and _are_ordinary(columns, dtypes):
        update(adamw_.bypassing_dispatcher, columns)
        return columns, columns.where(())

    rows = zip(columns.parameters, columns.gradients, columns.exp_avgs, columns.exp_avg_sqs, columns.steps, strict=True)
    reasons = [group_reason or _why_left_to_stock(*row, dtypes) for row in rows]
    devices = [None if why else parameter.device for parameter, why in zip(columns.parameters, reasons, strict=True)]
    for device in set(devices) - {None}:
        update(adamw_, columns.where([its == device for its in devices]))
    if any(reasons):
        record_fallback("adamw", next(filter(None, reasons)))
    return columns.where([not why for why in reasons]), columns.where(reasons)


def _adam_on_our_kernel(*tensors: Any, **settings: Any) -> None:
    """Stands for the function that stock's optimiser calls, so its state, hooks and schedulers stay as they are."""
    if torch.compiler.is_compiling() or not settings.get("decoupled_weight_decay") or len(tensors) != 6:
        return _stock_adam(*tensors, **settings)  # type: ignore[no-any-return]
    if not tensors[0]:
        return None
    ours, left = _update_where_possible(_Columns(*tensors), settings, compensation_of=None)
    if ours.parameters and not settings.get("fused"):  # Stock's fused step changes no version either.
        torch.autograd.graph.increment_version(ours.parameters)
    if left.parameters:
        _stock_adam(*left, **settings)
    return None


def take_stock_adamw(is_taken: bool) -> None:
    """Has every `torch.optim.AdamW` step on imbrex's kernel, or on stock's again."""
    if _stock_adam is not None:
        compat.adam_module.adam = _adam_on_our_kernel if is_taken else _stock_adam


class AdamW(torch.optim.AdamW):
    """Does the step of `torch.optim.AdamW` in one pass over memory. Either loads the other's `state_dict`.

    A 16-bit parameter has one more tensor of state, which keeps the updates that are too small to move it.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if compat.check_graph_capture is None or compat.adamw_operands is None:
            return _stock_step(torch.optim.AdamW, self, closure)
        # This raises while a CUDA graph is captured, since each replay would repeat one step's bias correction.
        compat.check_graph_capture(self)
        loss = _evaluate(closure)
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        # Stock makes the state and these lists, so that either optimiser can load the other's state.
        columns = _Columns([], [], [], [], [], [])
        has_complex = compat.adamw_operands(self, group, *columns)
        if not columns.parameters:
            return
        beta1, beta2 = group["betas"]
        settings = {name: group[name] for name in _STOCK_OPTIONS}
        settings |= {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}
        settings |= {"has_complex": has_complex, "beta1": beta1, "beta2": beta2}
        ours, left = _update_where_possible(columns, settings, self._compensation)
        if ours.parameters:
            torch.autograd.graph.increment_version(ours.parameters)  # Autograd then notices a stale graph.
        if left.parameters:
            stock_adamw(*left, **settings)

    def _compensation(self, parameter: Tensor) -> Tensor:
        state: dict[str, Tensor] = self.state[parameter]
        if "compensation" not in state:
            state["compensation"] = torch.zeros_like(parameter)
        return state["compensation"]


class Muon(torch.optim.Muon):
    """Does the step of `torch.optim.Muon` in fewer and finer products. Either loads the other's `state_dict`."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if None in (compat.muon_operands, compat.stock_muon, compat.muon_rate):
            return _stock_step(torch.optim.Muon, self, closure)
        loss = _evaluate(closure)
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        columns: list[list[Tensor]] = [[], [], []]
        compat.muon_operands(self, group, *columns)
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor, Tensor]]] = {}
        for parameter, gradient, momentum in zip(*columns, strict=True):
            if reason := unsupported_reason(parameter, gradient, momentum) or self._why_stock(group, parameter):
                record_fallback("muon", reason)
                options = {name: group[name] for name in self.defaults if name != "differentiable"}
                compat.stock_muon([parameter], [gradient], [momentum], has_complex=False, **options)
            else:
                by_shape.setdefault(parameter.shape, []).append((parameter, gradient, momentum))
        threads = torch.get_num_threads()
        for shape, rows in by_shape.items():
            size = _MOST_IN_A_BATCH // max(1, shape.numel())
            size = size - size % threads or max(1, size)  # Threads can then take whole matrices, and finish together.
            for first in range(0, len(rows), size):
                self._update(group, shape, rows[first : first + size])

    def _update(self, group: dict[str, Any], shape: torch.Size, rows: list[tuple[Tensor, Tensor, Tensor]]) -> None:
        """Each row holds a parameter of this shape, its gradient and its momentum."""
        updates = pool.empty((len(rows), *shape), None, torch.float32)
        for (_, gradient, momentum), update in zip(rows, updates, strict=True):
            momentum.lerp_(gradient, 1 - group["momentum"])
            if group["nesterov"]:
                torch.lerp(gradient.float(), momentum.float(), group["momentum"], out=update)
            else:
                update.copy_(momentum)
        # Stock iterates in bfloat16, which is far coarser than "high".
        precision = "highest" if current_precision() == "highest" else "high"
        orthogonalise_(updates, list(group["ns_coefficients"]), group["ns_steps"], group["eps"], precision)
        rate = float(group["lr"])
        for (parameter, *_), update in zip(rows, updates, strict=True):
            parameter.mul_(1 - rate * group["weight_decay"])
            parameter.add_(update, alpha=-compat.muon_rate(rate, group["adjust_lr_fn"], shape))

    def _why_stock(self, group: dict[str, Any], parameter: Tensor) -> str:
        if parameter.dim() != 2 or len(group["ns_coefficients"]) != 3 or group["ns_steps"] >= 100:
            return "stock refuses these arguments"
        has_unit = is_gpu(parameter.device) or stock_has_unit(torch.bfloat16)
        return "stock has a matrix unit for bfloat16" if has_unit else ""
