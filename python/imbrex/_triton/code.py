"""Lays out C++ text: its lines, scopes, names and expressions."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from imbrex._triton.expression import Expr, nodes
from imbrex._triton.scratch import Buffer, Scratch

_RESERVED = set(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield
    compl concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast
    else enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not
    not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename typeof union unsigned using virtual void volatile while xor xor_eq char8_t char16_t char32_t wchar_t
    errno stdin stdout stderr math_errhandling program std tl
    i8 i16 i32 i64 u8 u16 u32 u64 f16 bf16 f32 f64 f8e4m3fn f8e5m2 f8e4m3fnuz f8e5m2fnuz""".split()  # noqa: SIM905
)
_ARITHMETIC = {"*": 2, "/": 2, "%": 2, "+": 1, "-": 1}  # The numbers are precedences.
_INFIX = {*_ARITHMETIC, "&", "|", "^", "<<", ">>", "<", "<=", ">", ">=", "==", "!="}
_WIDTH = 116
_LONGEST_PART = 80  # A part of an expression with more characters than this gets a line of its own.


def string_literal(text: str) -> str:
    plain = re.sub(rb'[^ -~]|["\\?]', lambda byte: b"\\%03o" % byte[0][0], text.encode(errors="replace"))
    return f'"{plain.decode()}"'


def _needs_brackets(child: Expr, parent: str, is_left: bool) -> bool:
    if not (isinstance(child.op, str) and child.op in _INFIX and child.args):
        return False
    if child.op in _ARITHMETIC and parent in _ARITHMETIC:
        return _ARITHMETIC[child.op] + is_left <= _ARITHMETIC[parent]
    return child.op not in _ARITHMETIC or parent in ("&", "|", "^", "<<", ">>")


class Code:
    def __init__(self) -> None:
        self.scratch = Scratch()
        self._lines: list[tuple[int, str | Buffer]] = []  # A buffer's line is written last, when its offset is known.
        self._scopes: list[set[str]] = [set()]
        self._labels = itertools.count(1)

    def __str__(self) -> str:
        return "".join(f"{'  ' * depth}{line}".rstrip() + "\n" for depth, line in self._lines)

    def line(self, text: str | Buffer) -> None:
        self._lines.append((0 if str(text).startswith("#") else len(self._scopes) - 1, text))

    def comment(self, text: str) -> None:
        """Writes a comment.

        It removes line breaks, which would end it, and a last backslash, which would continue it.
        """
        if self._lines and not str(self._lines[-1][1]).endswith("{"):
            self.line("")
        self.line("// " + re.sub(r"[^ -~]", "?", text).rstrip("\\ "))

    @contextmanager
    def scope(self, opening: str = "", closing: str = "}", names: Sequence[str] = ()) -> Iterator[None]:
        """Opens a C++ scope. `names` are the variables that `opening` declares."""
        if opening == "else":
            opening = f"{self._lines.pop()[1]} else"
        self.line(f"{opening} {{".lstrip())
        self._scopes.append(set(names))
        yield
        self._scopes.pop()
        self.line(closing)

    def free_names(self, hints: Sequence[str]) -> list[str]:
        """Returns names that hide none in scope. Only short ones keep their capitals, since others might be macros."""
        names: list[str] = []
        for hint in hints:
            stem = re.sub(r"[\W_]+", "_", hint, flags=re.ASCII).lstrip("_0123456789").rstrip("_") or "t"
            stem = stem if len(stem) < 3 else stem.lower()
            numbered = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            names.append(next(n for n in numbered if not any(n in s for s in (_RESERVED, names, *self._scopes))))
        return names

    def name(self, hint: str) -> str:
        (name,) = self.free_names([hint])
        self._scopes[-1].add(name)
        return name

    def call(self, function: str, arguments: Sequence[str]) -> None:
        """Writes a call as a statement, on as many lines as it needs."""
        line = f"{function}({arguments[0]}"
        for argument in arguments[1:]:
            if 2 * len(self._scopes) + len(line) + len(argument) > _WIDTH:
                self.line(f"{line},")
                line = " " * (len(function) + 1) + argument
            else:
                line += f", {argument}"
        self.line(f"{line});")

    def label(self) -> str:
        return f"join_{next(self._labels)}"

    def part(self, buffer: Buffer, index: Sequence[Expr]) -> str:
        """Returns the text for the row or the matrix of a buffer that its leading indices choose."""
        self.scratch.use(buffer)
        return buffer.name + "".join(f"[{text}]" for text in self.texts(*index))

    def buffer(self, hint: str, type: str, shape: tuple[int, ...]) -> Buffer:
        buffer = self.scratch.add(self.name(hint or "block"), type, shape)
        self.line(buffer)
        return buffer

    def constant(self, hint: str, type: str, text: str) -> Expr:
        name = self.name(hint)
        self.line(f"{type} const {name} = {text};" if type.endswith("*") else f"const {type} {name} = {text};")
        return Expr(name, type)

    def texts(self, *roots: Expr) -> list[str]:
        """Returns each expression's text. It first declares the parts that are shared, long, or Python variables."""
        parts = list(nodes(roots))
        uses = Counter([*roots, *(arg for part in parts for arg in part.args)])
        texts: dict[Expr, str] = {}
        declared: set[Expr] = set()
        for part in parts:
            args = [texts[arg] for arg in part.args]
            if isinstance(part.op, Buffer):
                self.scratch.use(part.op)
                texts[part] = (part.op.pointer or part.op.name) + "".join(f"[{arg}]" for arg in args)
                continue
            if args and part.op in _INFIX:
                for side, arg in enumerate(part.args):
                    if arg not in declared and _needs_brackets(arg, part.op, side == 0):
                        args[side] = f"({args[side]})"
                texts[part] = f" {part.op} ".join(args)
            else:
                texts[part] = f"{part.op}({', '.join(args)})" if args else part.op
            is_long = len(texts[part]) > _LONGEST_PART
            if args and (uses[part] > 1 or (part not in roots and (part.name or is_long))):
                texts[part] = str(self.constant(part.name, part.type, texts[part]).op)
                declared.add(part)
        return [texts[root] for root in roots]

    def text(self, expr: Expr) -> str:
        return self.texts(expr)[0]

    def inline_last(self) -> str | None:
        """Takes back the lambda that has just been declared, if it is one short statement, and returns it."""
        (_, first), (_, body), _ = self._lines[-3:]
        found = re.fullmatch(r"const auto (\w+) = (\[&\].*\{)", str(first))
        if not found or len(str(body)) > _LONGEST_PART:
            return None
        del self._lines[-3:]
        self._scopes[-1].remove(found[1])
        return f"{found[2]} {body} }}"
