"""Each instruction on the GPU and in the simulator, which must give the same bits."""

import os
import subprocess
from functools import partial
from pathlib import Path


def probe(program, argument):
    run = subprocess.run([Path(os.environ["IMBREX_PROBES"], program), argument], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


def agrees(name):
    real, simulated = (probe(program, name).split() for program in ("probe", "probe_simulated"))
    wrong = [(number, *words) for number, words in enumerate(zip(real, simulated, strict=True)) if words[0] != words[1]]
    assert not wrong, f"{len(wrong)} words differ. The first, with the GPU's and the simulator's: {wrong[:16]}"


def cases(device):
    return [(name, partial(agrees, name)) for name in probe("probe", "--list").splitlines()]
