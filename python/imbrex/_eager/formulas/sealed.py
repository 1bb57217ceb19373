"""Recognises a running function from which no new tensor can get out, so that one may stay unfilled without a promise.

Such a function returns nothing, holds only tensors and numbers, and names nothing but PyTorch's operators, `math` and
other functions that are as plain. It has no way to store a tensor or to hand it to other code. A chunked loss folds
each chunk into its sums with one:

    def fold(logits, maxima, sums):
        sums.add_(torch.exp(logits.float() - maxima.unsqueeze(-1)).sum(-1))
"""

import dis
import math
import re
import sys
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from imbrex._runtime.calls import package_of
from imbrex._runtime.modes import callers_modes

# These instructions compute, branch and call. Any other, such as one of a later Python, rules the function out.
_PLAIN_INSTRUCTION = re.compile(
    r"(LOAD_FAST|STORE_FAST|BINARY_|INPLACE_|UNARY_|POP_JUMP_|JUMP_|ROT_).*"
    r"|LOAD_(CONST|SMALL_INT|GLOBAL|ATTR|METHOD)|CALL(_KW|_METHOD|_FUNCTION|_FUNCTION_KW)?|PRECALL|KW_NAMES|PUSH_NULL"
    r"|COMPARE_OP|IS_OP|TO_BOOL|BUILD_(TUPLE|SLICE)|UNPACK_SEQUENCE|RETURN_(VALUE|CONST)"
    r"|POP_TOP|SWAP|RESUME|NOP|NOT_TAKEN|EXTENDED_ARG"
)
_OTHER_ATTRIBUTES = {"shape", "dtype", "device", "ndim", "float", "half", "bfloat16", "float32", "inf"}
_VALUE_TYPES = {Tensor, torch.nn.Parameter, int, float, bool, str, type(None), torch.dtype, torch.device, torch.Size}


class _Reading(NamedTuple):
    global_names: frozenset[str]
    returns_nothing: bool


def _is_plain_attribute(name: str) -> bool:
    return name in _OTHER_ATTRIBUTES or (not name.startswith("_") and hasattr(torch.ops.aten, name))


def _returns_a_value(before: dis.Instruction, instruction: dis.Instruction) -> bool:
    return instruction.opname == "RETURN_VALUE" and (instruction.is_jump_target or before.opname != "LOAD_CONST")


@lru_cache(maxsize=256)
def _read(code: CodeType) -> _Reading | None:
    """Returns what is left to check when the code runs, or None if it does more than compute."""
    instructions = list(dis.get_instructions(code))
    if not all(_PLAIN_INSTRUCTION.fullmatch(each.opname) for each in instructions):
        return None
    if not all(
        _is_plain_attribute(each.argval) for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")
    ):
        return None
    return _Reading(
        global_names=frozenset(each.argval for each in instructions if each.opname == "LOAD_GLOBAL"),
        returns_nothing=not any(_returns_a_value(*pair) for pair in pairwise(instructions)),
    )


def _only_computes(code: CodeType, names: dict[str, Any], callers: tuple[CodeType, ...] = ()) -> bool:
    """Says whether it is plain, and so is each function that it names."""
    if code in callers or (reading := _read(code)) is None:
        return False
    for value in (names.get(name, ...) for name in reading.global_names):
        if type(value) is FunctionType:
            has_defaults = value.__defaults__ or value.__kwdefaults__
            if has_defaults or not _only_computes(value.__code__, value.__globals__, (*callers, code)):
                return False
        elif value is not torch and value is not math and type(value) not in _VALUE_TYPES:
            return False
    return True


def is_in_sealed_function(own_type: type) -> bool:
    """Says whether such a function has made the current call of PyTorch. It may hold tensors of `own_type` too."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and package_of(frame.f_globals.get("__name__")) in ("imbrex", "torch"):
        frame = frame.f_back
    while frame is not None and _only_computes(frame.f_code, frame.f_globals):
        if (reading := _read(frame.f_code)) is not None and reading.returns_nothing:
            return {*map(type, frame.f_locals.values())} <= {*_VALUE_TYPES, own_type} and not callers_modes()
        frame = frame.f_back
    return False
