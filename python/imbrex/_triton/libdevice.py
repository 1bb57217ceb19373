"""Provides libdevice. Kernels get Triton's own module for CUDA, and each of its symbols becomes a call of C++."""

import re
from functools import cache
from types import ModuleType

from triton.language.extra import cuda

from imbrex._triton.expression import Expr, bitcast, call, convert
from imbrex._triton.ir import Operation, bytes_of, is_float, unsupported

# These functions are in math.h, where they are vectorised, or in libdevice.h.
_OURS = set(
    """abs ceil cos erf exp exp2 expm1 floor fma fmod log log1p log2 rsqrt sin sqrt tanh
    add brev byte_perm clz cospi cyl_bessel_i0 cyl_bessel_i1 div double2hiint double2loint erfcinv erfcx erfinv exp10
    ffs hadd hiloint2double j0 j1 jn mul mul24 mulhi norm normcdf normcdfinv popc rcbrt rcp rhadd rnorm sad saturate
    sinpi sub y0 y1 yn""".split()  # noqa: SIM905
)
_OF_THE_STANDARD = set(
    """acos acosh asin asinh atan atan2 atanh cbrt copysign cosh erfc fdim hypot ilogb isfinite isinf isnan ldexp lgamma
    llrint llround log10 logb nearbyint nextafter pow remainder rint round scalbn signbit sinh tan tgamma
    trunc""".split()  # noqa: SIM905
)
_SYNONYMS = {"fdivide": "div", "finite": "isfinite", "mul64hi": "mulhi", "powi": "pow", "rhypot": "rnorm"}
_SYNONYMS |= {f"{prefix}norm{count}d": f"{prefix}norm" for prefix in ("", "r") for count in (3, 4)}
_ROUNDINGS = {"rn": "FE_TONEAREST", "rz": "FE_TOWARDZERO", "rd": "FE_DOWNWARD", "ru": "FE_UPWARD"}
_TO_WHOLE = {"rn": "std::rint", "rz": "std::trunc", "rd": "std::floor", "ru": "std::ceil"}


@cache
def module() -> ModuleType:
    ours = ModuleType(__name__)
    vars(ours).update({name: item for name, item in vars(cuda.libdevice).items() if not name.startswith("__")})
    vars(ours).setdefault("fast_tanhf", cuda.libdevice.tanh)
    return ours


def _function(stem: str) -> str | None:
    """Finds a symbol's C++ function. The symbol has letters before or after that name, which give its types."""
    for pattern in "(.*)", "(.*)(?:f|d|ll)", "(?:f|d|u|ll)(.*)", "f(.*)f":
        if found := re.fullmatch(pattern, stem):
            name = _SYNONYMS.get(found[1], found[1])
            if name in _OURS or name in _OF_THE_STANDARD:
                return f"tl::{name}" if name in _OURS else f"std::{name}"
    return None


def _unsigned(type: str) -> str:
    return f"u{8 * bytes_of(type)}"


def lower(operation: Operation, *args: Expr) -> Expr:
    symbol, type = operation.strings[-1], operation.result.type
    stem, rounding = re.findall(r"^(?:__nv_)?(?:fast_)?(.*?)(?:_(r[nzdu]))?$", symbol)[0]
    if "_as_" in stem:
        return bitcast(args[0], type)
    if stem.startswith("u"):
        args = tuple(convert(arg, _unsigned(arg.type)) for arg in args)
    if rounding and re.fullmatch(r"[a-z]+2[a-z]+", stem):
        if not is_float(type):
            whole = call(_TO_WHOLE[rounding], args[0].type, *args)
            return convert(convert(whole, _unsigned(type) if "2u" in stem else type), type)
        function: str | None = f"tl::to<{type}>"
    else:
        function = _function(stem) if symbol.startswith("__nv_") else None
    if function is None:
        raise unsupported(f"the external function {symbol}", operation.place)
    if rounding not in ("", "rn"):
        direction, operator = (
            Expr(_ROUNDINGS[rounding], "i32"),
            Expr(f"[](auto... x) {{ return {function}(x...); }}", ""),
        )
        return call("tl::rounding", type, direction, operator, *args)
    keeps_type = is_float(type) and all(arg.type == type for arg in args)
    return call(function, type, *args) if keeps_type else call(type, type, call(function, type, *args))
