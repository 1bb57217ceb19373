"""Fast Transformer training operators for PyTorch."""

from imbrex import functional, optim
from imbrex._check import check
from imbrex._fp8 import fp8
from imbrex._jit import jit
from imbrex._jit.diagnostics import CompileError
from imbrex._jit.differentiable import differentiable
from imbrex._optimize import optimize, restore
from imbrex._pool import empty_cache
from imbrex._profile import profile
from imbrex._runtime import target

__all__ = [
    "CompileError",
    "check",
    "differentiable",
    "empty_cache",
    "fp8",
    "functional",
    "jit",
    "optim",
    "optimize",
    "profile",
    "restore",
    "target",
]
