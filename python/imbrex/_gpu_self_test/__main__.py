"""Tries one family of kernels. If one fails, the process's last line says why."""

import sys

import torch

from imbrex._gpu_self_test import cases
from imbrex._runtime.gpu import self_test
from imbrex._runtime.precision import matmul_precision


def first_fault(device: torch.device, family: str, dtype: torch.dtype) -> str:
    for case in cases.cases(family):
        try:
            error = cases.error(case, device, dtype)
        except RuntimeError as failure:
            return f"{case.operator} failed: {failure}".splitlines()[0]
        if not error <= cases.tolerance(device, dtype, case.fp8):
            return f"{case.operator} differs from stock by {error:.1e}"
    return ""


if __name__ == "__main__":
    device_name, family_name, dtype_name, precision = sys.argv[1:]
    self_test.is_skipped = True
    with matmul_precision(precision):
        sys.exit(first_fault(torch.device(device_name), family_name, getattr(torch, dtype_name)) or 0)
