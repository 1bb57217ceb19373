"""Fast Transformer training operators for PyTorch."""

from imbrex import functional, optim
from imbrex._check import check
from imbrex._optimize import optimize, restore
from imbrex._pool import empty_cache
from imbrex._profile import profile
from imbrex._runtime import target

__all__ = ["check", "empty_cache", "functional", "optim", "optimize", "profile", "restore", "target"]
