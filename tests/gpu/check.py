"""`make gpu-check`: builds for this machine's GPU, and tests and times it. It needs no network, and no `make`.

python tests/gpu/check.py REPORT_FOLDER
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runner import Report, Runner

ROOT = Path(__file__).resolve().parents[2]
ALLOWED_SECONDS = 470

# The families of a phase run at the same time, for at most so many seconds. Timings have the GPU to themselves.
PHASES = [
    (("instructions", "architecture", "vector", "gemm", "fp8", "attention", "models", "jit"), 150),
    (("figures",), 100),
    (("memcheck", "racecheck"), ALLOWED_SECONDS),
]
NEED_A_GPU = {"instructions", "figures", "memcheck", "racecheck"}


def build(folder, report, deadline):
    """Returns the settings with which a process finds the result, or None."""
    site, log = folder / "site", report.folder / "build.log"
    shutil.rmtree(site, ignore_errors=True)
    command = [sys.executable, "-m", "pip", "install", "-v", "--no-build-isolation", "--no-deps", "--no-index"]
    command += [f"--config-settings=build-dir={folder / 'cmake'}", "--config-settings=cmake.define.IMBREX_PROBES=ON"]
    start = report.start("build", "imbrex")
    try:
        with log.open("w") as output:
            limit = deadline - time.monotonic()
            subprocess.run([*command, "--target", site, ROOT], stdout=output, stderr=output, timeout=limit, check=True)
    except subprocess.SubprocessError as error:
        report.add("build", "imbrex", start, {"error": f"{error}\n{log.read_text(errors='replace')[-4000:]}"})
        return None
    report.add("build", "imbrex", start, {})
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "XDG_CACHE_HOME": str(folder), "IMBREX_PROBES": str(folder / "cmake/tests/gpu")}


def runner_of(family, args, settings, report):
    command = [sys.executable, Path(__file__).with_name("worker.py"), family, "cpu" if args.simulator else "cuda:0"]
    command += [f"--inject={fault}" for fault in args.inject]
    if family.endswith("check"):
        tool = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        command = [tool, f"--tool={family}", "--error-exitcode=1", "--kernel-name=kns=imbrex", *command]
        # Without PyTorch's cache, the end of each tensor is the end of an allocation.
        settings = settings | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return Runner(family, command, os.environ | settings, report, args.case_seconds)


def main():
    families = [family for phase, _ in PHASES for family in phase]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="gets report.json and the logs, which grow as the check goes")
    parser.add_argument("--build", type=Path, default=ROOT / "build/gpu", help="the folder to build in")
    parser.add_argument("--only", nargs="+", choices=families, default=families, metavar="FAMILY")
    parser.add_argument("--case-seconds", type=float, default=60, help="after which a case counts as hung")
    parser.add_argument("--simulator", metavar="TARGET", help="checks the installed imbrex on this, such as sim-sm90")
    parser.add_argument("--inject", action="append", default=[], metavar="CASE=FAULT", help="crash, hang or wrong")
    args = parser.parse_args()

    deadline, report = time.monotonic() + ALLOWED_SECONDS, Report(args.folder)
    chosen = set(args.only) - (NEED_A_GPU if args.simulator else set())
    settings = {"IMBREX_TARGET": args.simulator} if args.simulator else build(args.build.resolve(), report, deadline)
    for phase, seconds in PHASES if settings else []:
        runners = [runner_of(family, args, settings, report) for family in phase if family in chosen]
        end = deadline if args.simulator else min(deadline, time.monotonic() + seconds)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for running in [pool.submit(runner.run, end) for runner in runners]:
                running.result()
    sys.exit(not report.finish())


if __name__ == "__main__":
    main()
