"""IMBREX_TARGET and IMBREX_DISABLE choose the target."""

from imbrex._runtime.native import native
from reference import CPU_FLAGS
from subprocesses import python_on


def test_each_target_that_the_processor_has_is_available():
    needs = {"generic": set(), "avx2": {"avx2", "fma", "f16c"}, "neon": {"asimd"}}
    needs["avx512"] = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    assert {name for name, flags in needs.items() if flags <= CPU_FLAGS} <= set(native.available_targets())


def test_a_target_that_cannot_run_lists_those_that_can():
    run = python_on("../abacus", "-m", "imbrex", "info")
    assert run.returncode == 2
    assert run.stderr.strip().endswith("the targets that can run here are: " + ", ".join(native.available_targets()))
    assert "Traceback" not in run.stderr


def test_no_target_runs_when_imbrex_is_disabled():
    """test_switch.py tries each part of imbrex in this state."""
    script = """import imbrex, torch
from imbrex._cli import main
with imbrex.profile() as profile:
    imbrex.optimize(torch.nn.Linear(512, 512))(torch.randn(512, 512)).sum().backward()
print(imbrex.target(), len(profile.native), main(["bench"]))"""
    run = python_on("", "-c", script, IMBREX_DISABLE="1")
    assert run.stdout.split() == ["off", "0", "2"], run.stderr
    assert "since IMBREX_DISABLE is set" in run.stderr
