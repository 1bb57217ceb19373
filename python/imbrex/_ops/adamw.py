"""Updates a group of parameters by AdamW, in one native call."""

from torch import Tensor

from imbrex._dispatch.operator import operator
from imbrex._dispatch.run import Run


@operator(
    "adamw_(Tensor(a!)[] parameters, Tensor[] gradients, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs,"
    " Tensor(d!)[] max_exp_avg_sqs, Tensor(e!)[] steps, Tensor(f!)[] compensations,"
    " float lr, float beta1, float beta2, float eps, float weight_decay, bool maximize) -> ()",
    "adamw",
    can_be_planned=False,
)
def adamw_(
    run: Run,
    parameters: list[Tensor],
    gradients: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    steps: list[Tensor],
    compensations: list[Tensor],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    maximize: bool,
) -> None:
    """`max_exp_avg_sqs` is empty, except for AMSGrad. Only the 16-bit parameters have `compensations`."""
    run(
        "adamw",
        parameters=parameters,
        gradients=gradients,
        exp_avgs=exp_avgs,
        exp_avg_sqs=exp_avg_sqs,
        max_exp_avg_sqs=max_exp_avg_sqs,
        steps=steps,
        compensations=compensations,
        rate=lr,
        beta1=beta1,
        beta2=beta2,
        epsilon=eps,
        weight_decay=weight_decay,
        maximize=maximize,
    )
