"""Makes the functions that run one graph as plans: whole, in segments, or in an option's version."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch.fx import GraphModule

from imbrex import _torch_compat as compat
from imbrex._graph.compile_graph import Lowered, is_transformed, parts_of, runner
from imbrex._graph.lowering import has_plain_checkpoint
from imbrex._graph.plan.planned import Planned
from imbrex._graph.plan.segments import Segment, in_turn, segments_of
from imbrex._graph.plan.symbols import Labels, labels_of
from imbrex._graph.rules.nodes import example
from imbrex._runtime import counters
from imbrex._runtime.calls import package_of

_KNOWN_HOMES = "torch", "imbrex", "builtins", "math", "operator", "_operator"
_NEED_REAL_MEMORY = "as_strided", "storage_offset", "data_ptr"

# Dynamo's calls with private names set some state of PyTorch's. A recording that stops half way can put these back.
_KNOWN_SETTINGS = "_set_grad_enabled", "_enter_autocast", "_exit_autocast", "_log_api_usage_once"


def why_not_recordable(module: GraphModule) -> str:
    """Looks for calls whose effect a recording on fake tensors would miss or spoil."""
    for part in parts_of(module):
        if not has_plain_checkpoint(part) or is_transformed(part.graph):
            return "it has a transform, or a checkpoint with a context of its own"
        for node in part.graph.nodes:
            if not node.op.startswith("call"):
                continue
            name = str(getattr(node.target, "__name__", node.target))
            home = package_of(getattr(node.target, "__module__", None) or "torch")
            is_opaque = node.op == "call_module" or home not in _KNOWN_HOMES or compat.is_foreign_operator(node.target)
            is_setting = home == "torch" and name.startswith("_") and example(node) is None
            if is_opaque or name.startswith(_NEED_REAL_MEMORY) or (is_setting and name not in _KNOWN_SETTINGS):
                return f"it calls {node.target if compat.is_foreign_operator(node.target) else name}"
    return ""


class Planner:
    """Serves one graph. `side_results` has the places of the results that only go into a KV cache."""

    def __init__(self, name: str, side_results: Collection[int]) -> None:
        self._name, self._side_results = name, side_results
        self._made: list[Planned] = []

    def why_no_plans(self) -> str:
        """Says why some part of the graph has had to run operator by operator."""
        return next((planned.why_not for planned in self._made if planned.why_not), "")

    def plan(self, module: GraphModule, run_graph: Callable[..., Any], labels: Sequence[Labels]) -> Planned:
        """Returns the plans of a function that runs `module`, and that returns what the graph does."""
        return self._new(module, run_graph, labels, self._side_results)

    def plan_in_segments(self, lowered: Lowered) -> Callable[..., Any]:
        module = lowered.module
        if not (segments := segments_of(module, self._side_results)):
            labels = [labels_of(example(node)) for node in module.graph.find_nodes(op="placeholder")]
            return self.plan(module, runner(*lowered), labels)
        results: Any = module.graph.output_node().args[0]
        main = {node for place, node in enumerate(results) if place not in self._side_results}
        functions = [self._of_segment(each, main, lowered.left * (each is segments[0])) for each in segments]
        return in_turn(module, segments, functions)

    def _of_segment(self, segment: Segment, main: Collection[Any], left: list[tuple[str, str]]) -> Callable[..., Any]:
        run = runner(segment.module, left)
        if not segment.operator:
            labels = [labels_of(example(node)) for node in segment.inputs]
            return self._new(
                segment.module, run, labels, {at for at, node in enumerate(segment.outputs) if node not in main}
            )

        def run_between_plans(*inputs: Any) -> Any:
            counters.record_note(f"The plan of {self._name} was cut by {segment.operator}")
            return run(*inputs)

        return run_between_plans

    def _new(
        self,
        module: GraphModule,
        run_graph: Callable[..., Any],
        labels: Sequence[Labels],
        side_results: Collection[int],
    ) -> Planned:
        self._made.append(Planned(self._name, run_graph, labels, side_results, why_not=why_not_recordable(module)))
        return self._made[-1]
