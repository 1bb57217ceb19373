"""Fast Transformer training operators for PyTorch."""

# ruff: noqa: E402
from imbrex_run.command import run_if_asked_of_module as _run_if_asked_of_module

_run_if_asked_of_module()  # `python -m imbrex run` leaves here, before PyTorch is imported.

from imbrex import _libraries, functional, optim, triton
from imbrex._automatic import disable, enable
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

_libraries.connect_when_imported()

__all__ = [
    "CompileError",
    "QuantizationConfig",
    "check",
    "differentiable",
    "disable",
    "empty_cache",
    "enable",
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
