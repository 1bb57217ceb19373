"""Turns a `score_mod` of `flex_attention`, which is Python, into a score modifier in the tile language.

The function is run once on single numbers, and the operators that it calls are recorded. Its constants become the
modifier's members, and what it computes from the head alone becomes a table.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from imbrex import _torch_compat as compat
from imbrex._jit.modifier import ScoreModifier
from imbrex._jit.source import Source

_INPUTS = "score", "batch", "head", "query", "key"
_TRAINED = "a tensor that requires a gradient"
_MOST_MEMBERS = 24
_MOST_TABLES = 8  # One formula gets at most so many sets of tables, since each is compiled.
_LARGEST_EXACT = 1 << 22  # A modifier's integers are floats, and this leaves room for a few sums.

_CASTS = "_to_copy", "to", "clone", "alias"
_OF_INTEGERS = {
    **dict.fromkeys(_CASTS, "{0}"),
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "rsub": "{1} - {0}", "neg": "-{0}", "abs": "abs({0})"},
    **{"maximum": "max({0}, {1})", "minimum": "min({0}, {1})", "relu": "where({0} > 0.F, {0}, V(0.F))"},
}
_OF_FLOATS = {
    **_OF_INTEGERS,
    **{name: name + "({0})" for name in ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sqrt", "rsqrt", "erf")},
    **{"mul": "{0} * {1}", "div": "{0} / {1}", "reciprocal": "1.F / {0}", "exp2": "exp({0} * 0.693147181F)"},
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OF_BOOLEANS = {
    f"{family}_{name}": text
    for family in ("logical", "bitwise")
    for name, text in {"and": "{0} && {1}", "or": "{0} || {1}", "not": "!{0}"}.items()
}


class NoModifierError(Exception):
    """Says what the tile language lacks."""


@dataclass(eq=False)
class _Node:
    value: Any  # It is the node's value at the first score.
    reads: frozenset[str] = frozenset()
    operator: Any = None
    args: tuple[Any, ...] = ()
    options: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return str(self.operator.overloadpacket.__name__) if self.operator else ""

    def for_head(self, head: Tensor) -> Any:
        if self.operator is None or not self.reads:
            return head if self.reads else self.value
        args, options = compat.tree_map_only(_Node, lambda node: node.for_head(head), (self.args, self.options))
        return self.operator(*args, **options)


class TensorIndices(TorchFunctionMode):
    """Keeps an index with no dimensions a tensor. PyTorch would read it as a number, which no trace or vmap follows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if indices and all(isinstance(index, Tensor) or type(index) is int for index in indices):
                return torch.ops.aten.index.Tensor(args[0], [torch.as_tensor(index) for index in indices])
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise RuntimeError(f"flex_attention: a score_mod or mask_mod cannot call {func.__name__}")
        return func(*args, **(kwargs or {}))


class _Recorder(compat.DispatchMode):  # type: ignore[misc]
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self._nodes = {
            id(tensor): _Node(tensor, frozenset([name])) for name, tensor in zip(_INPUTS, inputs, strict=True)
        }
        self._trains = torch.is_grad_enabled()

    def node_of(self, tensor: Tensor) -> _Node:
        if id(tensor) in self._nodes:
            return self._nodes[id(tensor)]
        if any(node.reads and node.value.data_ptr() == tensor.data_ptr() for node in self._nodes.values()):
            raise NoModifierError("score_mod makes an alias that autograd does not follow")
        return _Node(tensor, frozenset([_TRAINED] if tensor.requires_grad and self._trains else []))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.is_mutating(func) or torch.Tag.nondeterministic_seeded in func.tags:
            raise NoModifierError(f"score_mod calls {func}")
        result, recorded = (
            func(*args, **(kwargs or {})),
            compat.tree_map_only(Tensor, self.node_of, (args, kwargs or {})),
        )
        reads = frozenset().union(*(leaf.reads for leaf in compat.tree_leaves(recorded) if isinstance(leaf, _Node)))
        if "score" in reads and self._trains and not torch.is_grad_enabled():
            raise NoModifierError("score_mod switches gradients off, or calls an autograd.Function")
        if isinstance(result, Tensor):
            self._nodes[id(result)] = _Node(result, reads, func, *recorded)
        elif reads:
            raise NoModifierError(f"score_mod calls {func}")
        return result


class _Writer:
    """Writes a statement for each node. `V` is the type of the scores."""

    def __init__(self, heads: int) -> None:
        self.lines: list[str] = []
        self.members: dict[str, float] = {}
        self.tables: list[str] = []
        self._heads = heads
        self._names: dict[_Node, str] = {}

    def number(self, node: Any) -> str:
        if not isinstance(node, _Node):
            return self._member(node)
        name = self._name(node)
        return f"where({name}, V(1.F), V(0.F))" if node.value.dtype == torch.bool else name

    def _condition(self, node: Any) -> str:
        if not isinstance(node, _Node) or node.value.dtype != torch.bool:
            raise NoModifierError("score_mod uses the bits of a number")
        return self._name(node)

    def _name(self, node: _Node) -> str:
        if node not in self._names:
            if node.value.dim() > 0 or _TRAINED in node.reads or "batch" in node.reads:
                raise NoModifierError("score_mod reads a row of a tensor, the batch entry, or " + _TRAINED)
            expression = self._expression(node)
            self._names[node] = f"v{len(self.lines)}"
            self.lines.append(f"const auto {self._names[node]} = {expression};")
        return self._names[node]

    def _member(self, value: Any) -> str:
        if len(self.members) == _MOST_MEMBERS:
            raise NoModifierError(f"score_mod has more than {_MOST_MEMBERS} constants")
        name = f"c{len(self.members)}"
        self.members[name] = _exactly(value)
        return f"V({name})"

    def _table(self, node: _Node) -> str:
        values = [_exactly(node.for_head(head).item()) for head in torch.arange(self._heads, dtype=torch.int32)]
        if not all(map(math.isfinite, values)):
            raise NoModifierError("score_mod has a value for each head that is not finite")
        self.tables.append(", ".join(f"{value.hex()}F" for value in values))
        return f"V(table{len(self.tables) - 1}[head])"

    def _expression(self, node: _Node) -> str:
        dtype, name, args = node.value.dtype, node.name, node.args
        if node.reads <= {"head"}:
            number = self._table(node) if node.reads else self._member(node.value.item())
            return f"{number} != 0.F" if dtype == torch.bool else number
        if node.operator is None:
            return next(iter(node.reads))
        if name in _CASTS and (dtype.is_floating_point or not args[0].value.is_floating_point()):
            args = args[:1]
        elif node.options or name in _CASTS:
            raise NoModifierError(f"score_mod calls {name} with options")

        if dtype == torch.bool:
            if name in _COMPARISONS:
                return f"{self.number(args[0])} {_COMPARISONS[name]} {self.number(args[1])}"
            if name in _OF_BOOLEANS:
                return _OF_BOOLEANS[name].format(*map(self._condition, args))
        elif dtype.itemsize >= 4 and not dtype.is_complex:
            text = (_OF_FLOATS if dtype.is_floating_point else _OF_INTEGERS).get(name)
            if name == "where":
                return f"where({self._condition(args[0])}, {self.number(args[1])}, {self.number(args[2])})"
            if text is not None and len(args) == 1 + ("{1}" in text):
                return text.format(*map(self.number, args))
        raise NoModifierError(f"score_mod calls {name} for a {dtype}")


def _exactly(value: Any) -> float:
    if isinstance(value, complex) or (isinstance(value, int) and abs(value) > _LARGEST_EXACT):
        raise NoModifierError(f"score_mod has the constant {value}")
    return float(value)


_modifiers: defaultdict[str, dict[tuple[str, ...], ScoreModifier]] = defaultdict(dict)


class TracedScoreMod:
    def __init__(self, score_mod: Callable[..., Tensor]) -> None:
        inputs = [torch.zeros((), dtype=torch.float32), *(torch.zeros((), dtype=torch.int32) for _ in range(4))]
        recorder = _Recorder(inputs)
        with TensorIndices(), recorder:
            result = score_mod(*inputs)
        if not isinstance(result, Tensor):
            raise TypeError(f"flex_attention: score_mod must return a tensor, but returned {type(result).__name__}")
        self._result = recorder.node_of(result)

    def is_identity(self) -> bool:
        return self._result.operator is None and "score" in self._result.reads

    def only_adds_bias(self) -> bool:
        """Says whether its result is the score plus its result for a score of zero."""

        def is_free(node: Any) -> bool:
            return not isinstance(node, _Node) or "score" not in node.reads

        def is_hidden(node: _Node) -> bool:
            return not node.reads and node.value.dim() == 0 and node.value.item() == -math.inf

        def is_shifted(node: Any) -> bool:
            if is_free(node) or node.operator is None:
                return not is_free(node)
            if node.name == "where":
                return is_free(node.args[0]) and all(is_shifted(arg) or is_hidden(arg) for arg in node.args[1:])
            if node.options or len(node.args) != 2 or node.name not in ("add", "sub"):
                return False
            orders = itertools.permutations(node.args) if node.name == "add" else [node.args]
            return any(is_shifted(first) and is_free(second) for first, second in orders)

        return is_shifted(self._result)

    def modifier(self, heads: int) -> tuple[ScoreModifier, dict[str, float]]:
        """Returns the score modifier, and the values of its members."""
        writer = _Writer(heads)
        result = writer.number(self._result)
        body, tables = "\n".join([*writer.lines, f"return {result};"]), tuple(writer.tables)
        known = _modifiers[body]
        if tables not in known:
            if len(known) == _MOST_TABLES:
                raise NoModifierError("the values that score_mod has for each head keep changing")
            lines = [
                "struct ScoreMod : Scores {",
                *(f"float {name};" for name in writer.members),
                "template <class V>",
                "IMBREX_KERNEL V operator()(V score, Index head, V query, V key) const {",
                *(f"static constexpr float table{number}[] = {{{table}}};" for number, table in enumerate(tables)),
                body,
                "}};",
            ]
            known[tables] = ScoreModifier(Source.find("\n".join(lines), None, (), ()), ())
        return known[tables], writer.members
