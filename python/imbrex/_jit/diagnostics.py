"""Turns a compiler's pages of output into a few lines that point at the author's own."""

import math
import re
from collections.abc import Iterator

from imbrex._jit.scratch_folder import ScratchFolder
from imbrex._jit.source import Source

_MOST_ERRORS = 3
_LONGEST_MESSAGE = 240

# This matches a place as GCC and Clang write it, or as nvcc does.
_PLACE = re.compile(r"^(?:\./)?(?P<file>[^\s].*?)(?::(?P<line>\d+)(?::\d+)?|\((?P<nvcc_line>\d+)\)):\s+(?P<rest>.*)")
_NVCC_CONTEXT = re.compile(r"at line (?P<line>\d+) of (?:\./)?(?P<file>.*)")
_ERROR = re.compile(
    r"(?:fatal |catastrophic )?error: (?:static assertion failed(?: with|:| due to requirement '.*':?)? )?(.*)"
)

# These match what the compilers say of a name that does not exist, and of a C function that is given an element or a
# row.
_UNDECLARED = re.compile(
    r"not declared|undeclared identifier|is undefined|no arguments to|not a member of|no member named"
)
_UNFIT = re.compile(r"cannot convert .* to '(double|float)'|no matching function|no instance of|no suitable conversion")
_CALL = re.compile(r"(?<![\w.>])(std::|::)?(\w+)\s*\(")
FUNCTIONS = "abs clamp cos erf exp expm1 floor fma log log1p max min pow rsqrt sigmoid sin sqrt tanh where".split()  # noqa: SIM905
_OF_C = {*dir(math), "exp2", "exp10", "cbrt", "fmax", "fmin", "round", "rint", "nearbyint", "signbit", "tgamma"}

Place = tuple[str, int]


class CompileError(RuntimeError):
    """A kernel could not be compiled. `output` is all that the compiler said."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


def _errors(output: str) -> Iterator[tuple[Place | None, str]]:
    """Yields each error with the nearest line of the author's. GCC names that before the error, and others after it."""
    place: Place | None = None
    message = None
    for line in output.splitlines():
        found = _PLACE.match(line) or _NVCC_CONTEXT.search(line)
        error = _ERROR.match(found["rest"]) if found and "rest" in found.groupdict() else None
        if message is not None and (error or ": In " in line):
            yield place, message
            place, message = None if ": In " in line else place, None
        is_aside = "warning" in line or "note: candidate" in line
        if found and found["file"].startswith(("near/", "include")) and (error or (place is None and not is_aside)):
            place = found["file"], int(found["line"] or found.groupdict()["nvcc_line"])
        if error:
            message = error[1]
    if message is not None:
        yield place, message


def explain(source: Source, output: str, folder: ScratchFolder) -> CompileError:
    def shown(file: str) -> str:
        return str(folder.true_path(file)) if file.partition("/")[0] in folder.links else "<source>"

    errors = list(_errors(folder.with_short_names(output)))
    # What follows a failed assertion of ours is its consequence.
    asserted = next((i for i, (_, message) in enumerate(errors) if _is_asserted(message, output)), _MOST_ERRORS)
    lines = [f"{source.name} does not compile:"]
    for place, message in list(dict.fromkeys(errors[: asserted + 1]))[:_MOST_ERRORS]:
        file, number = place or _declaration(source)
        text = folder.true_path(file).read_text("utf-8-sig", errors="replace").split("\n")[number - 1 : number]
        cause = _unknown_function(message, "".join(text))
        message = cause or message
        lines += [f"{shown(file)}:{number}: error: {message[:_LONGEST_MESSAGE]}", *(f"    {t.strip()}" for t in text)]
        if cause:  # The errors that follow this one are its consequences too.
            break
    return CompileError("\n".join(lines if errors else [*lines, output[-2000:]]), output)


def _unknown_function(message: str, line: str) -> str | None:
    """Returns a plain message if the author's line calls a function that the language lacks, or else None."""
    for scope, name in _CALL.findall(line):
        plain = name if name in _OF_C else name.removesuffix("f")
        is_of_c = _UNFIT.search(message) and (plain in _OF_C or scope) and (scope or name not in FUNCTIONS)
        if is_of_c and plain in FUNCTIONS:
            return f"{scope}{name} takes only single numbers: write {plain}"
        if is_of_c or (_UNDECLARED.search(message) and re.search(rf"['\"]{name}['\"]", message)):
            return f"the tile language has no function {scope}{name}. Its mathematics: {', '.join(FUNCTIONS)}"
    return None


def _is_asserted(message: str, output: str) -> bool:
    return any("static assertion" in line and line.endswith(message) for line in output.splitlines())


def _declaration(source: Source) -> Place:
    found = re.search(rf"\b(struct|class)\s+{source.name.split('::')[-1]}\b", source.text)
    line = source.text.count("\n", 0, found.start() if found else 0) + 1
    return "near/" + (source.path.name if source.path else "source"), line
