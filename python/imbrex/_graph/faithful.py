"""Decides whether a block's graph does all that the block does, and nothing else.

Dynamo reads Python's code and does not run it, so it can be wrong: it looks through a cache, for one. Each new graph is
therefore tried beside the untraced block. That runs the block more than once, so `why_not_repeatable` first turns down
the graphs whose runs would leave a mark, and those that could differ in their gradients alone.
"""

import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from imbrex import _dynamo_compat as dynamo_compat
from imbrex import _torch_compat as compat
from imbrex._eager.replay import Ambient, call_unsaved
from imbrex._graph.compile_graph import parts_of
from imbrex._graph.failures import FAILURES
from imbrex._graph.lowering import is_checkpoint
from imbrex._graph.rules.nodes import example, function_of, is_number, is_tensor, name_of, storage_key, written_storages
from imbrex._ops.write_cache import write_cache_
from imbrex._runtime import counters
from imbrex._runtime.calls import DESCRIBING, tensors_in
from imbrex._runtime.modes import OwnMode, below_observer
from imbrex._runtime.native import PARAMETER_TYPES, native
from imbrex._runtime.precision import allows_high_precision
from imbrex._runtime.steps import pushing, setting

# The largest relative differences that are put down to rounding.
_IN_FLOAT32, _IN_NARROW_FORMATS = 1e-3, 0.1

_LOOKING = Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.item, Tensor.tolist, Tensor.equal, torch.equal


def why_not_repeatable(module: GraphModule, inputs: Sequence[Any]) -> str:
    """Looks at a graph as Dynamo hands it to a back end. It raises an error to make the tracing itself fail."""
    try:
        if dynamo_compat.trace_draws_in_python():  # Dynamo's code would draw before the graph could refuse to run.
            raise NotImplementedError("it draws from Python's own random generator")
        if dynamo_compat.trace_has_side_effects():
            return "it changes Python objects, as a KV cache or a hook that keeps a result does"
    except AttributeError:
        return "this release of PyTorch does not show what a trace changes"
    for value in inputs:
        if not is_number(value) and type(value) not in (Tensor, *PARAMETER_TYPES):
            return f"it computes with a {type(value).__name__}"
    nodes = [node for part in parts_of(module) for node in part.graph.nodes]
    written = {storage for node in nodes for storage in written_storages(node)}
    recorded = {storage_key(example(node)) for node in nodes if is_tensor(node) and example(node).requires_grad}
    for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        is_trained = isinstance(value, nn.Parameter) or (is_tensor(node) and storage_key(example(node)) in recorded)
        is_replaced = any(getattr(function_of(user), "__name__", "") == "set_" for user in node.users)
        if is_replaced or (is_trained and storage_key(example(node)) in written):
            return "it changes its input or a parameter in place"
    for node in nodes:
        if isinstance(node.target, compat.HigherOrderOperator) and not is_checkpoint(node):
            return f"it calls {node.target.__name__}, whose traced form may have other derivatives"
    return ""


def writes_inputs(module: GraphModule) -> bool:
    """Says whether a graph changes one of its inputs in place, other than by adding tokens to a KV cache."""
    nodes = [node for part in parts_of(module) for node in part.graph.nodes if node.target is not write_cache_.op]
    written = {storage for node in nodes for storage in written_storages(node)}
    inputs = filter(is_tensor, module.graph.find_nodes(op="placeholder"))
    return any(storage_key(example(node)) in written for node in inputs)


class _Touched(OwnMode):
    """Notes the tensors whose values go into a call, and whether Python looks at a result of floats."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors = WeakIdKeyDictionary()
        self.looks_at_values = False
        self._from_floats = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **kwargs or {})
        # Dynamo traces this mode if the block calls compiled code, and could not follow the rest.
        if not torch.compiler.is_dynamo_compiling() and func not in DESCRIBING:
            with compat.without_overrides():
                operands = tensors_in((args, kwargs))
                for tensor in operands:
                    self.tensors[tensor] = True
                if any(tensor.is_floating_point() or tensor in self._from_floats for tensor in operands):
                    self.looks_at_values |= func in _LOOKING
                    for tensor in tensors_in(results):
                        self._from_floats[tensor] = True
        return results


class _State:
    """What a trial may change: the random generators, and inputs such as a batch norm's running statistics."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._gpus = {value.device for value in inputs if isinstance(value, Tensor) and value.is_cuda}
        self._numpy = sys.modules.get("numpy.random")
        self._of_torch, self._of_python = self.generators(), random.getstate()
        self._of_numpy = self._numpy and self._numpy.get_state()
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        changeable = [each for each in tensors if type(each) is Tensor or (each.dim() == 1 and not each.requires_grad)]
        self._copies = [(value.data, value.detach().clone()) for value in changeable]

    def generators(self) -> list[Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._gpus)]

    def restore(self) -> None:
        torch.set_rng_state(self._of_torch[0])
        for state, gpu in zip(self._of_torch[1:], self._gpus, strict=True):
            torch.cuda.set_rng_state(state, gpu)
        random.setstate(self._of_python)
        if self._numpy:
            self._numpy.set_state(self._of_numpy)
        for tensor, copy in self._copies:
            if not ((tensor == copy) | (copy != copy)).all():
                with torch.inference_mode(tensor.is_inference()):
                    tensor.copy_(copy)


def _differ(traced: Any, untraced: Any, tolerance: float) -> bool:
    if not isinstance(untraced, Tensor) or not isinstance(traced, Tensor):
        return type(traced) is not type(untraced)
    if any(getattr(traced, name) != getattr(untraced, name) for name in ("shape", "dtype", "requires_grad")):
        return True
    if not untraced.is_floating_point():
        return not traced.equal(untraced)
    got, expected = (tensor.detach().float().nan_to_num(0, 0, 0) for tensor in (traced, untraced))
    return bool(got.sub_(expected).norm() > tolerance * expected.norm())


def _tolerance(inputs: Sequence[Any]) -> float:
    floats = [value for value in inputs if isinstance(value, Tensor) and value.is_floating_point()]
    is_narrow = any(value.itemsize < 4 or allows_high_precision(value.device) for value in floats)
    return _IN_NARROW_FORMATS if is_narrow or compat.is_any_autocast_enabled() else _IN_FLOAT32


def why_unfaithful(
    traced: Callable[[], Any], untraced: Callable[[], Any], inputs: Sequence[Any], module: GraphModule
) -> str:
    """Runs a block both ways, and leaves no mark. `inputs` are those of its graph, which is `module`."""
    has_item = any(name_of(node) == "item" for part in parts_of(module) for node in part.graph.nodes)
    with compat.without_overrides():
        state, ambient = _State(inputs), Ambient()

    def trial(call: Callable[[], Any], *modes: OwnMode) -> list[Any]:
        steps = [setting(counters.thread, "is_muted", True), *below_observer()[0], *map(pushing, modes)]
        try:
            return [
                *compat.tree_leaves(native.call_between(steps, call_unsaved, (partial(ambient.call, call),), {})),
                *state.generators(),
            ]
        finally:
            with compat.without_overrides():
                state.restore()

    first, second = _Touched(), _Touched()
    try:
        trial(untraced, first)
    except NotImplementedError as error:
        return str(error)
    expected = trial(untraced, second)
    try:
        got = trial(traced)
    except FAILURES as error:
        return f"its graph raised {type(error).__name__}, and the block did not"
    with compat.without_overrides():
        # What both runs used was there before the second, so the graph has to get it as an input.
        given = set(map(id, inputs))
        if any(type(t) is Tensor and t in second.tensors and id(t) not in given for t in list(first.tensors)):
            return "it uses a tensor that its graph would make anew, as one from a cache"
        if second.looks_at_values and not has_item:
            return "it looks at its values, but not when it is traced"
        tolerance = _tolerance(inputs)
        if len(got) != len(expected) or any(_differ(*pair, tolerance) for pair in zip(got, expected, strict=True)):
            return "its graph gave other results, or drew other random numbers"
    return ""
