"""That the code for this chip was built, and that its own kernels take the calls which they are for."""

import os
import tempfile
from functools import partial
from pathlib import Path

import operators
import torch
from imbrex._gpu_self_test.cases import Case
from imbrex._runtime.gpu.self_test import architecture

LINEAR = Case("linear", [[136, 72], [264, 72], [264]])
HEADS = Case(operators.ATTENTION, [[2, 140, 64]] * 3, {"is_causal": True})
GEMMS = {70: "VoltaAtom", 75: "TuringAtom", 90: "HopperGemmKernel", 100: "BlackwellGemmKernel"}


def is_built_for(device):
    major, minor = torch.cuda.get_device_capability(device)
    assert architecture(device) == 10 * major + minor, f"the code is for sm_{architecture(device)}"
    return f"{torch.cuda.get_device_name(device)}, sm_{major}{minor}, PyTorch {torch.__version__}"


def runs_on(case, marks, wanted, log, device):
    """Of the kernels with one of these marks in their names, exactly the wanted ones ran."""
    log.write_text("")
    operators.agrees(case, "fp16", device)
    launched = [name for name in log.read_text().splitlines() if any(mark in name for mark in marks)]
    assert len(launched) == len(wanted), launched
    assert all(part in name for part, name in zip(wanted, launched, strict=True)), launched
    return ", ".join(wanted)


def cases(device):
    log = Path(tempfile.mkdtemp(), "launches")
    os.environ["IMBREX_LAUNCH_LOG"] = str(log)
    if device.type == "cuda":
        yield "build", partial(is_built_for, device)
    chip = architecture(device)
    yield "gemm", partial(runs_on, LINEAR, ["GemmKernel"], [GEMMS.get(chip, "HalfAtom")] * 3, log, device)
    if chip >= 80:
        wanted = ["HopperAttentionKernel", "HopperAttentionBackwardKernel"] if chip == 90 else ["MainLoop"] * 3
        yield "attention", partial(runs_on, HEADS, ["HopperAttention", "MainLoop"], wanted, log, device)
