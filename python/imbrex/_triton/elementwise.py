"""Lowers each element-wise operation to C++. The IR's integers have no sign, and are held as signed ones."""

import re
from collections.abc import Callable
from functools import partial

from imbrex._triton import libdevice
from imbrex._triton.expression import Expr, bitcast, call, compare, convert, infix, integer, real, where, zero
from imbrex._triton.ir import Operation, bytes_of, is_float, unsupported

Lowering = Callable[..., Expr]  # It takes the operation and its operands.

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_INFINITIES = {"f32": 0x7F800000, "f64": 0x7FF << 52}


def _signed(x: Expr) -> Expr:
    return infix("-", integer(0), convert(x, "i32")) if x.type == "bool" else x


def _unsigned(x: Expr) -> Expr:
    return convert(x, f"u{8 * bytes_of(x.type)}")


def _wide(x: Expr) -> Expr:
    """Widens a narrow float. Such floats are computed as float, and rounded after each operation."""
    return convert(x, "f32") if is_float(x.type) and x.type != "f64" else x


def _apply(function: str, *args: Expr) -> Expr:
    return call(function, args[0].type, *args) if function.startswith("tl::") else infix(function, *args)


def _computed(function: str, read: Callable[[Expr], Expr]) -> Lowering:
    return lambda operation, *args: convert(_apply(function, *map(read, args)), operation.result.type)


def _guarded(function: str, symbol: str, read: Callable[[Expr], Expr]) -> Lowering:
    """Lowers a division or a shift to `function`, which takes any operand, or to `symbol` for a safe constant."""

    def lower(operation: Operation, a: Expr, b: Expr) -> Expr:
        is_safe = b.integer is not None and b.integer > 0 and (symbol in "/%" or b.integer < 8 * bytes_of(a.type))
        return _computed(symbol if is_safe else function, read)(operation, a, b)

    return lower


def _cast(read: Callable[[Expr], Expr] = lambda x: x) -> Lowering:
    return lambda operation, x: convert(read(x), operation.result.type)


def _constant(operation: Operation) -> Expr:
    type, literal = operation.result.type, re.findall(r"^(?:dense<)?([^ >]*)", operation.text)[0]
    if literal.startswith(("[", '"')):
        raise unsupported("a constant block whose elements differ", operation.place)
    if not is_float(type):
        return integer({"true": 1, "false": 0}.get(literal) or int(literal.replace("false", "0")), type)
    if not literal.startswith("0x"):
        return real(float(literal), type)
    is_negative, magnitude = divmod(int(literal, 16), 1 << 8 * bytes_of(type) - 1)
    if magnitude == _INFINITIES.get(type):
        return real(float("-inf" if is_negative else "inf"), type)
    return bitcast(integer(int(literal, 16), f"u{8 * bytes_of(type)}"), type)


def _compare_integers(operation: Operation, a: Expr, b: Expr) -> Expr:
    predicate = operation.keywords[0]
    read = _unsigned if predicate.startswith("u") else _signed
    return compare(_COMPARISONS[predicate[-2:]], read(a), read(b))


def _compare_floats(operation: Operation, a: Expr, b: Expr) -> Expr:
    """Lowers a comparison of floats.

    A NaN makes a predicate false if it begins with "o", and true if it begins with "u". In C++ it makes only != true.
    """
    predicate, a, b = operation.keywords[0], _wide(a), _wide(b)
    if predicate in ("true", "false"):
        return integer(predicate == "true", "bool")
    if predicate == "une":
        return compare("!=", a, b)
    relation = {"ord": "rd", "uno": "rd"}.get(predicate) or predicate[1:]
    relation = _OPPOSITES.get(relation, relation) if predicate.startswith("u") else relation
    if relation == "rd":
        ordered = infix("&", compare("==", a, a), compare("==", b, b))
    elif relation == "ne":
        ordered = infix("|", compare("<", a, b), compare(">", a, b))
    else:
        ordered = compare(_COMPARISONS[relation], a, b)
    return call("!", "bool", ordered) if predicate.startswith("u") else ordered


def _to_unsigned(operation: Operation, x: Expr) -> Expr:
    return convert(convert(x, f"u{8 * bytes_of(operation.result.type)}"), operation.result.type)


def _between_floats(operation: Operation, x: Expr) -> Expr:
    type = operation.result.type
    return call(f"tl::toward_zero<{type}>", type, x) if operation.attribute("rounding") == "rtz" else convert(x, type)


def _clamp(operation: Operation, *args: Expr) -> Expr:
    x, low, high = map(_wide, args)
    suffix = "_or_nan" if operation.attribute("propagateNan") == "all" else ""
    return convert(_apply(f"tl::minimum{suffix}", _apply(f"tl::maximum{suffix}", x, low), high), operation.result.type)


def _negate(operation: Operation, x: Expr) -> Expr:
    return convert(call("tl::negate", _wide(x).type, _wide(x)), x.type)


def _of_grid(function: str, operation: Operation) -> Expr:
    return call(function, "i32", integer("xyz".index(operation.keywords[0])))


_FUNCTIONS = "ceil", "cos", "erf", "exp", "exp2", "floor", "fma", "log", "log2", "rsqrt", "sin", "sqrt"
_OF_FLOATS = {f"math.{name}": f"tl::{name}" for name in _FUNCTIONS} | {
    "arith.addf": "+",
    "arith.subf": "-",
    "arith.mulf": "*",
    "arith.divf": "/",
    "arith.remf": "tl::fmod",
    "arith.maxnumf": "tl::maximum",
    "arith.minnumf": "tl::minimum",
    "arith.maximumf": "tl::maximum_or_nan",
    "arith.minimumf": "tl::minimum_or_nan",
    "math.absf": "tl::abs",
    "tt.approx_divf": "/",
    "tt.precise_divf": "/",
    "tt.precise_sqrt": "tl::sqrt",
}

LOWERINGS: dict[str, Lowering] = {name: _computed(function, _wide) for name, function in _OF_FLOATS.items()} | {
    "arith.constant": _constant,
    "ub.poison": lambda operation: zero(operation.result.type),
    "tt.get_program_id": partial(_of_grid, "program.id"),
    "tt.get_num_programs": partial(_of_grid, "program.count"),
    "arith.addi": _computed("+", _signed),
    "arith.subi": _computed("-", _signed),
    "arith.muli": _computed("*", _signed),
    "arith.andi": lambda _, a, b: infix("&", a, b),
    "arith.ori": lambda _, a, b: infix("|", a, b),
    "arith.xori": lambda _, a, b: infix("^", a, b),
    "arith.divsi": _guarded("tl::divide", "/", _signed),
    "arith.divui": _guarded("tl::divide", "/", _unsigned),
    "arith.remsi": _guarded("tl::modulo", "%", _signed),
    "arith.remui": _guarded("tl::modulo", "%", _unsigned),
    "arith.shli": _guarded("tl::shift_left", "<<", _unsigned),
    "arith.shrsi": _guarded("tl::shift_right", ">>", _signed),
    "arith.shrui": _guarded("tl::shift_right", ">>", _unsigned),
    "arith.maxsi": _computed("tl::maximum", _signed),
    "arith.maxui": _computed("tl::maximum", _unsigned),
    "arith.minsi": _computed("tl::minimum", _signed),
    "arith.minui": _computed("tl::minimum", _unsigned),
    "math.absi": _computed("tl::abs", _signed),
    "tt.mulhiui": _computed("tl::mulhi", _unsigned),
    "arith.negf": _negate,
    "tt.clampf": _clamp,
    "arith.cmpi": _compare_integers,
    "arith.cmpf": _compare_floats,
    "arith.select": lambda _, condition, yes, no: where(condition, yes, no),
    "tt.addptr": lambda _, pointer, offset: infix("+", pointer, offset),
    "imbrex.convert": _cast(),
    "imbrex.upper_half": lambda _, x: call("tl::upper_half", "bf16", x),
    "imbrex.from_e8m0": lambda _, x: call("tl::from_e8m0", "f32", convert(_unsigned(x), "u32")),
    "arith.extf": _cast(),
    "arith.truncf": _cast(),
    "arith.trunci": _cast(),
    "arith.extsi": _cast(_signed),
    "arith.extui": _cast(lambda x: x if x.type == "bool" else _unsigned(x)),
    "arith.sitofp": _cast(_signed),
    "arith.uitofp": _cast(_unsigned),
    "arith.fptosi": _cast(),
    "arith.fptoui": _to_unsigned,
    "tt.fp_to_fp": _between_floats,
    "tt.extern_elementwise": libdevice.lower,
}
for _name in "arith.bitcast", "tt.bitcast", "tt.ptr_to_int", "tt.int_to_ptr":
    LOWERINGS[_name] = lambda operation, x: bitcast(x, operation.result.type)

# These are rough counts of vector instructions, by the start of a function's name. Any other function takes one.
_COSTS = {"tl::exp": 12, "tl::log": 20, "tl::sin": 24, "tl::cos": 24, "tl::erf": 36, "tl::tanh": 28, "tl::sqrt": 8}
_COSTS |= {"tl::rsqrt": 16, "tl::divide": 16, "tl::modulo": 16, "tl::mulhi": 4, "tl::fmod": 100, "std::": 100}


def cost(expr: Expr) -> int:
    """Estimates the vector instructions of an expression's outermost operation."""
    if not isinstance(expr.op, str) or not expr.args:
        return 0
    if expr.op == "/" and is_float(expr.type):
        return 8
    return next((count for start, count in _COSTS.items() if expr.op.startswith(start)), 1)
