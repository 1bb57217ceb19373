"""The fused AdamW update."""

from typing import Any

from imbrex._dispatch.operator import operator
from imbrex._dispatch.run import Run
from imbrex._runtime.native import native


@operator(
    "adamw_(Tensor(a!)[] parameters, Tensor[] gradients, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs,"
    " Tensor(d!)[] max_exp_avg_sqs, Tensor(e!)[] steps, Tensor(f!)[] compensations,"
    " float lr, float beta1, float beta2, float eps, float weight_decay, bool maximize) -> ()",
    "adamw",
)
def adamw_(run: Run, *args: Any) -> None:
    """`max_exp_avg_sqs` is empty, except for AMSGrad. Only the 16-bit parameters have `compensations`."""
    run(lambda: native.adamw(native.AdamWOptions(*args[7:]), *args[:7]))
