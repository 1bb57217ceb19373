"""Finds the autograd.Functions whose forward pass is running, so that something can be left for their backward pass.

A reentrant checkpoint is such a Function, whether it is PyTorch's or another library's. Its context is the very node
that autograd will run, on whichever thread, so what is stored on it lives exactly as long as it is needed.
"""

import sys
from types import CodeType
from typing import Any

import torch

from imbrex import _torch_compat as compat


def has_function_begun() -> bool:
    """Says whether a Function's forward pass has begun since an optimised module was last entered.

    PyTorch turns forward-mode differentiation off inside a Function, and such an entry turns it on again.
    """
    return not compat.is_forward_ad_enabled() and not torch.is_inference_mode_enabled()


def open_functions(since: CodeType | None = None) -> list[Any]:
    """Returns the contexts of the running Functions, from the innermost back to the latest call of `since`.

    A Function with a `setup_context` has no context in its forward pass, and is not found.
    """
    found, frame = [], sys._getframe()
    while frame.f_back is not None and (code := frame.f_code) is not since:
        if code.co_name == "forward" and code.co_argcount and (first := code.co_varnames[0]) != "self":
            context = frame.f_locals.get(first)
            if isinstance(context, compat.PythonNode):
                found.append(context)
        frame = frame.f_back
    return found
