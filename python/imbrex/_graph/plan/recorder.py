"""Notes what each operator would launch, while a graph and its backward pass run on fake tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import SymBool, SymFloat, Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from imbrex import _torch_compat as compat
from imbrex._dispatch.operator import OPERATORS, Operator
from imbrex._dispatch.run import Run
from imbrex._graph.plan.foreign import foreign_call, results_in
from imbrex._graph.plan.steps import (
    Buffer,
    ForeignStep,
    KeepStep,
    NativeStep,
    NoPlan,
    Origin,
    Step,
    View,
    written_by_step,
)
from imbrex._graph.plan.stock_operators import LOWERINGS
from imbrex._ops.dropout import SEED_LIMIT
from imbrex._ops.write_cache import write_cache_
from imbrex._runtime.calls import map_tensors, tensors_in
from imbrex._runtime.modes import PlanRecorder

_RESIZING = "aten::resize_", "aten::resize_as_", "aten::set_"


class _RecordingRun(Run):
    """Stands in for the `Run` that an operator allocates and launches with."""

    has_data = False

    def __init__(self, recorder: "Recorder", dtype: torch.dtype, precision: str, origin: Origin | None) -> None:
        super().__init__(dtype, precision)
        self._recorder, self._origin = recorder, origin

    def empty(
        self,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        is_gradient: bool = False,
    ) -> Tensor:
        return self._recorder.empty(shape, strides, dtype or self.dtype)

    def constant(self, value: Any, dtype: torch.dtype) -> Tensor:
        with compat.without_fake_tensors():
            return torch.full((), value, dtype=dtype, device="cpu")

    def __call__(self, operator: str, /, **arguments: Any) -> None:
        views = map_tensors(self._recorder.view_of, _with_fixed_floats(arguments))
        self._recorder.add(NativeStep(operator, self.precision, views, self._origin))


def _with_fixed_floats(arguments: Any) -> Any:
    """Only integers are variables in a plan. A float that depends on a size ties the plan to that size."""
    return map_tensors(guard_scalar, arguments, kind=SymFloat | SymBool)  # type: ignore[arg-type]


class Recorder(PlanRecorder):
    """A dispatch mode that turns calls into `steps`. Tensors that share a fake storage are views of one buffer."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.constants: dict[Buffer, Tensor] = {}  # These are real tensors, which the plan is given at each call.
        self.kept_for_backward: set[Buffer] = set()
        self._buffers: dict[Any, Buffer] = {}
        self._seeds: list[Tensor] = []
        self._next_seed = 0
        self._foreign_draws = 0

    def new_buffer(self, tensor: Tensor, is_input: bool = False) -> Buffer:
        buffer = Buffer(tensor.dtype, tuple(tensor.shape), tensor.stride(), is_input)
        self._buffers[tensor.untyped_storage()] = buffer
        return buffer

    def empty(self, shape: Sequence[Any], strides: Sequence[Any] | None, dtype: torch.dtype) -> Tensor:
        if strides is None:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        else:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        self.new_buffer(tensor)
        return tensor

    def view_of(self, tensor: Tensor) -> View:
        if tensor.layout != torch.strided or not tensor.is_cpu or tensor.is_neg() or tensor.is_conj():
            raise NoPlan("it makes a tensor that is sparse, conjugated or on another device")
        if (buffer := self._buffers.get(tensor.untyped_storage())) is None:
            if type(tensor) is not Tensor or tensor.requires_grad or tensor.storage_offset() != 0:
                raise NoPlan("it uses a tensor that is no input of its graph")
            buffer = self.new_buffer(tensor, is_input=True)
            self.constants[buffer] = tensor
        return View(buffer, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())

    def add(self, step: Step) -> None:
        writes_cache = isinstance(step, NativeStep) and step.origin and step.origin.operator is write_cache_
        if not writes_cache and any(buffer.is_input for buffer in written_by_step(step)):
            raise NoPlan("it changes one of its inputs or buffers in place")
        self.steps.append(step)

    def keep(self, tensors: Any) -> None:
        self.kept_for_backward.update(self.view_of(tensor).buffer for tensor in tensors_in(tensors))

    def keep_input(self, input: Tensor, weights: Sequence[Tensor], precision: str) -> Tensor:
        kept = torch.empty(2, dtype=torch.uint8, device="cpu")  # Its size is not known, and nothing asks for it.
        buffer = self._buffers[kept.untyped_storage()]
        buffer.is_kept_input = True
        self.add(KeepStep(self.view_of(input), list(map(self.view_of, weights)), precision, buffer))
        return kept

    def draws_so_far(self) -> tuple[int, int]:
        return self._next_seed, self._foreign_draws

    def draw_again(self, start: tuple[int, int], end: tuple[int, int]) -> None:
        if start[1] != end[1]:
            raise NoPlan("a checkpoint in it draws random numbers with stock's operators")
        self._next_seed = start[0]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":  # It asks for a device, from C++ code that no exception may pass through.
            return func(*args)
        operator = OPERATORS.get(func)
        if operator is not None and operator.can_be_planned:
            return self._call_ours(operator, args)
        if func is torch.ops.aten.randint.default and args[0] == SEED_LIMIT and not args[1]:
            return self._seed(args, kwargs)
        return self._call_stock(func, args, kwargs or {})

    def _call_ours(self, operator: Operator, args: Any) -> Any:
        first, origin = tensors_in(args)[0], Origin(operator, (*operator.own_arguments(args),))
        run = _RecordingRun(self, first.dtype, operator.precision_of(args, first.device), origin)
        outputs = operator.function(run, *origin.arguments)
        origin.outputs = outputs
        return outputs

    def _seed(self, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Returns a new seed, or in a recomputation the one that the forward pass had."""
        if self._next_seed == len(self._seeds):
            draws = self._foreign_draws
            self._seeds.append(seed := self._call_stock(torch.ops.aten.randint.default, args, kwargs))
            step = self.steps[-1]
            assert isinstance(step, ForeignStep)
            step.seed, self._foreign_draws = self.view_of(seed).buffer, draws
            self.keep(seed)
        self._next_seed += 1
        return self._seeds[self._next_seed - 1].detach()

    def _call_stock(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        outputs = func(*args, **kwargs)
        schema, operands, results = compat.schema_of(func), tensors_in((args, kwargs)), results_in(outputs)
        if schema.name in _RESIZING or compat.is_foreign_operator(func):
            raise NoPlan(f"it calls {func}")
        storages = {operand.untyped_storage() for operand in operands}
        fresh = [None if result is None or result.untyped_storage() in storages else result for result in results]
        # A view makes no new tensor, and neither does a question for a size or a device.
        is_free = all(result is None for result in fresh) and bool(schema.returns) and not schema.is_mutable
        if is_free or torch.Tag.inplace_view in func.tags:
            return outputs
        for result in fresh:
            if result is not None:
                self.new_buffer(result)
        lowering = LOWERINGS.get(func)
        run = _RecordingRun(self, torch.float32, "highest", None)
        if lowering is None or not lowering(run, outputs, *args, **kwargs):
            self._add_foreign(func, _with_fixed_floats(args), _with_fixed_floats(kwargs), fresh)
        return outputs

    def _add_foreign(self, func: Any, args: Any, kwargs: dict[str, Any], fresh: list[Tensor | None]) -> None:
        parameters = compat.schema_of(func).arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        changed = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
        if given.get("training", "update" in str(func)) and "backward" not in str(func):
            changed += [given.get("running_mean"), given.get("running_var")]  # A batch norm's schema hides this.
        function, values = foreign_call(func, args, kwargs, fresh)
        written = [self.view_of(tensor).buffer for tensor in tensors_in((changed, fresh))]
        draws = torch.Tag.nondeterministic_seeded in func.tags
        self._foreign_draws += draws
        self.add(ForeignStep(str(func.overloadpacket), function, map_tensors(self.view_of, values), written, draws))
