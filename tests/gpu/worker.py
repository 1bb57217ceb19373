"""Runs the cases of one family as runner.py asks for them, on a GPU or on CPU tensors under a simulator."""

import argparse
import json
import os
import sys
import traceback
from functools import partial
from pathlib import Path

import architecture
import figures
import instructions
import models
import operators
import torch
import users_kernels
from imbrex._runtime.gpu import self_test

FAMILIES = {
    "instructions": instructions.cases,
    "architecture": architecture.cases,
    **{family: partial(operators.cases, family) for family in operators.MORE_CASES},
    "models": models.cases,
    "jit": users_kernels.cases,
    "figures": figures.cases,
    "memcheck": operators.few_cases,
    "racecheck": operators.few_cases,
}


def answer_of(case):
    try:
        torch.manual_seed(0)
        result = case()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return {"result": result} if result else {}
    except Exception as error:  # after anything but a wrong number, the CUDA context may be lost
        return {"error": traceback.format_exc(limit=-3), "is_fatal": not isinstance(error, AssertionError)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("--answers", type=Path, required=True, help="a named pipe")
    parser.add_argument("--inject", action="append", default=[], metavar="CASE=FAULT")
    args = parser.parse_args()
    send = partial(print, file=args.answers.open("w"), flush=True)
    faults = dict(entry.rsplit("=", 1) for entry in args.inject)

    os.environ["IMBREX_FORCE"] = "1"
    self_test.is_skipped = True
    torch.set_num_threads(2)  # the families run side by side
    if isinstance(reason := self_test.architecture(args.device), str):
        return send(json.dumps({"error": reason}))
    cases = dict(FAMILIES[args.family](args.device))
    send(json.dumps({"cases": list(cases)}))
    for name in map(str.strip, sys.stdin):
        print(f"== {args.family}: {name}", flush=True)
        os.environ["IMBREX_SIM_FAULT"] = faults.get(name, "")
        send(json.dumps(answer_of(cases[name])))


if __name__ == "__main__":
    main()
