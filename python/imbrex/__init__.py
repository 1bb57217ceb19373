"""Fast Transformer training operators for PyTorch."""

from imbrex import functional, optim, triton
from imbrex._check.report import check
from imbrex._jit import jit
from imbrex._jit.diagnostics import CompileError
from imbrex._jit.differentiable import differentiable
from imbrex._optimize import optimize, restore
from imbrex._profile.report import profile
from imbrex._quantize import QuantizationConfig, quantize
from imbrex._runtime.pool import empty_cache
from imbrex._runtime.precision import fp8, precision
from imbrex._runtime.target import target

__all__ = [
    "CompileError",
    "QuantizationConfig",
    "check",
    "differentiable",
    "empty_cache",
    "fp8",
    "functional",
    "jit",
    "optim",
    "optimize",
    "precision",
    "profile",
    "quantize",
    "restore",
    "target",
    "triton",
]
