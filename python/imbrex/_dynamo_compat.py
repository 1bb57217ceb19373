"""Holds the private names of Dynamo that tracing a block needs. If one is missing, blocks run untraced."""

import logging
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from imbrex import _torch_compat as compat

# Each entry has guards and code.
dynamo_entries = compat.optional("torch._C:_dynamo.eval_frame._debug_get_cache_entry_list")
_enable_record_function = compat.optional("torch._C:_autograd._enable_record_function")

# These packages ask `is_compiling` only to choose between forms that do the same.
_ALIKE_WHEN_COMPILED = "torch", "imbrex", "transformers", "kernels"


def trace_draws_in_python() -> bool:
    """Says, in a back end, whether the traced code draws from Python's own random generators."""
    output = compat.traced_frame().output
    variables = output.side_effects.id_to_variable.values()
    return bool(output.random_calls) or any(type(each).__name__ == "RandomVariable" for each in variables)


def trace_has_side_effects() -> bool:
    """Says, in a back end, whether the traced code changes a Python object that was there before it ran.

    An attribute that it sets and then puts back, as a context manager does, is no change.
    """
    effects, absent = compat.traced_frame().output.side_effects, object()

    def is_put_back(variable: Any) -> bool:
        stores, owner = effects.store_attr_mutations.get(variable), getattr(variable, "value", absent)
        return bool(stores) and all(
            stored.is_python_constant() and stored.as_python_constant() is getattr(owner, name, absent)
            for name, stored in stores.items()
        )

    changed = filter(effects.is_modified, effects.id_to_variable.values())
    old = (variable for variable in changed if not type(variable.mutation_type).__name__.endswith("New"))
    return bool(effects.tensor_hooks) or not all(map(is_put_back, old))


def trace_ties_numbers_to_sizes(inputs: Sequence[Any]) -> bool:
    """Says, in a back end, whether a variable that is no size may be a fake input, or in a guard with a size."""
    try:
        output = compat.traced_frame().output
        numbers = [each.fake for each in output.tracked_fakes if not isinstance(each.fake, Tensor)]
        tied = [guard.expr for guard in output.shape_env.guards if len(guard.expr.free_symbols) > 1]
        tied += [each.node.expr for each in inputs if isinstance(each, torch.SymInt)]
        return any(number.node.expr.free_symbols & each.free_symbols for number in numbers for each in tied)
    except AttributeError:
        return True


def example_value(node: Any) -> Any:
    """Returns the fake tensor, or the symbolic number, that Dynamo found for a node of its graph."""
    return node.meta.get("example_value")


# One graph serves many modules, so it has to notice a hook on any of them. A checkpoint in it repeats its part of the
# graph, so Python's side effects there happen once. DDP needs no graph to be split, since a block is small.
_BLOCK_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    "optimize_ddp": False,
}
_FOR_TRACING = (
    *("config.patch", "config.recompile_limit", "maybe_mark_dynamic", "source.ConstantSource"),
    *("convert_frame.compile_lock", "variables.torch.tracing_state_functions", "output_graph.OutputGraph.current_tx"),
)


@cache
def can_trace() -> bool:
    """Says whether Dynamo has all that tracing blocks needs. This imports it."""
    names = [f"torch._dynamo:{name}" for name in (*_FOR_TRACING, *(f"config.{each}" for each in _BLOCK_SETTINGS))]
    found = [
        dynamo_entries,
        _enable_record_function,
        compat.python_dispatcher,
        compat.empty_on_cpu,
        compat.without_autocast,
        compat.FakeTensorMode,
        compat.run_backward_pass,
        *map(compat.optional, names),
    ]
    return all(each is not None for each in found)


@contextmanager
def unreported() -> Iterator[None]:
    """Keeps calls on fake tensors out of PyTorch's profiler and its log. They compute nothing, and may well fail."""
    logger, is_profiled = logging.getLogger("torch._subclasses.fake_tensor"), compat.is_profiler_on()
    was_disabled, logger.disabled = logger.disabled, True
    try:
        if is_profiled:
            _enable_record_function(False)
        yield
    finally:
        logger.disabled = was_disabled
        if is_profiled:
            _enable_record_function(True)


def block_settings(most_graphs: int) -> Any:
    """Returns a context in which Dynamo is set up for blocks."""
    return torch._dynamo.config.patch({**_BLOCK_SETTINGS, "recompile_limit": most_graphs})


def _is_asked_by_user() -> bool:
    """Says whether the traced code that asks if it is being compiled, maybe through a predicate, is unknown to us."""
    frame = compat.traced_frame().output.current_tx
    while str(frame.f_globals.get("__name__")).partition(".")[0] in _ALIKE_WHEN_COMPILED:
        if not frame.f_code.co_name.startswith("is_") or frame.parent is None:
            return False
        frame = frame.parent
    return True


def _with_eager_answers(answers: Callable[[], dict[Any, Any]]) -> dict[Any, Any]:
    """Has `is_compiling` and its like say no to a model's own code, so that the trace does what an eager call does."""
    if compat.traced_frame() is None or not _is_asked_by_user():
        return answers()
    return {question: False if answer is True else answer for question, answer in answers().items()}


def _with_guard(look_up: Callable[..., Any], variable: Any, frame: Any, name: str) -> Any:
    """Guards a constant that is read as `SomeClass.name`. PyTorch 2.11 would not notice when that changes."""
    dynamo: Any = torch._dynamo
    result = look_up(variable, frame, name)
    if variable.source is not None:
        checks = dynamo.guards.GuardBuilder
        by_kind = {"ConstantVariable": checks.CONSTANT_MATCH, "EnumVariable": checks.ID_MATCH}
        if check := by_kind.get(type(result).__name__):
            dynamo.guards.install_guard(dynamo.source.AttrSource(variable.source, name).make_guard(check))
    return result


@contextmanager
def like_eager() -> Iterator[None]:
    """Mends two ways in which Dynamo departs from an eager call. Its lock keeps them from other threads' traces."""
    dynamo: Any = torch._dynamo
    functions, classes = dynamo.variables.torch, dynamo.variables.UserDefinedClassVariable
    with dynamo.convert_frame.compile_lock, ExitStack() as patches:
        answers = partial(_with_eager_answers, functions.tracing_state_functions)
        patches.enter_context(patch.object(functions, "tracing_state_functions", answers))
        if torch.__version__ < "2.12":
            look_up = classes.var_getattr
            patches.enter_context(patch.object(classes, "var_getattr", lambda *args: _with_guard(look_up, *args)))
        yield


def with_variable_numbers(pattern: str) -> Any:
    """Returns a context in which Dynamo makes a variable of each int whose source matches."""
    config: Any = torch.compiler.config
    return config.patch(dynamic_sources=",".join(filter(None, (config.dynamic_sources, pattern))))


def mark_as_changing(tensor: Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def source_named(name: str) -> Any:
    """Returns what a symbolic size needs as its origin."""
    return torch._dynamo.source.ConstantSource(name)


def with_cheap_sizes(names: dict[str, Any]) -> dict[str, Any]:
    """Returns the globals of Dynamo's bytecode, for a run outside Dynamo. It need not hide each `size` call there."""
    if (helpers := names.get(name := "__import_torch_dot__dynamo_dot_utils")) is None:
        return names
    return names | {name: types.SimpleNamespace(**vars(helpers) | {"call_size": Tensor.size})}


def guarded_sources(manager: Any) -> Iterator[str]:
    """Gives what a tree of guards reads, each as an expression in the dicts L and G of locals and globals."""
    pairs: Any = getattr(manager, "get_key_value_managers", dict)().values()
    for child in (*manager.get_child_managers(), *(each for pair in pairs for each in pair if each is not None)):
        yield child.get_source()
        yield from guarded_sources(child)


def graph_name_in(code: types.CodeType) -> str:
    """Returns the global name by which Dynamo's bytecode calls its graph."""
    return next(name for name in code.co_names if name.startswith("__compiled_fn"))
