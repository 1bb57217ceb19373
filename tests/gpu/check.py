"""`make gpu-check`: builds for this machine's GPU, and tests and times it. It needs no network, and no `make`.

python tests/gpu/check.py REPORT_FOLDER
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path

from runner import Report, Runner

ROOT = Path(__file__).resolve().parents[2]
ALLOWED_SECONDS = 470
# A GPU machine's image often lacks these, or has old ones. They take a few megabytes.
SMALL_PACKAGES = "filelock", "platformdirs", "scikit-build-core", "nanobind", "apache-tvm-ffi"

# Its import hook would come before the path, and so before this build.
PAST_AN_EDITABLE_INSTALL = "import sys\nsys.meta_path[:] = [f for f in sys.meta_path if 'imbrex' not in f.__module__]\n"

# The families of a phase run at the same time, for at most so many seconds. Timings have the GPU to themselves.
PHASES = [
    (("instructions", "architecture", "vector", "gemm", "fp8", "attention", "models", "jit"), 150),
    (("figures",), 100),
    (("memcheck", "racecheck"), ALLOWED_SECONDS),
]
NEED_A_GPU = {"instructions", "figures", "memcheck", "racecheck"}


def missing_packages(site):
    installed = {found.name.lower().replace("_", "-") for found in metadata.distributions(path=[str(site), *sys.path])}
    return [name for name in ("torch", *SMALL_PACKAGES) if name not in installed]


def advice_on(missing):
    """Names all the small packages too, since the build would otherwise find an old one only on the next visit."""
    version, names = f"{sys.version_info.major}.{sys.version_info.minor}", dict.fromkeys([*missing, *SMALL_PACKAGES])
    download = f"pip download --no-deps --only-binary=:all: --python-version {version} -d FOLDER {' '.join(names)}"
    return f"This machine lacks {', '.join(missing)}. Install them, or give --wheels the result of `{download}`"


def build(folder, wheels, report, deadline):
    """Returns the settings with which a process finds the result, or None."""
    site, log = folder / "site", report.folder / "build.log"
    shutil.rmtree(site, ignore_errors=True)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": path, "XDG_CACHE_HOME": str(folder), "IMBREX_PROBES": str(folder / "cmake/tests/gpu")}
    options = f"build-dir={folder / 'cmake'}", "cmake.define.IMBREX_PROBES=ON"

    def install(*what):
        command = sys.executable, "-m", "pip", "install", "-v", "--no-deps", "--no-index", "--target", site, *what
        with log.open("a") as output:
            limit = deadline - time.monotonic()
            subprocess.run(command, env=os.environ | settings, stdout=output, stderr=output, timeout=limit, check=True)

    start = report.start("build", "imbrex")
    log.write_text("")
    try:
        if wheels:
            install(*wheels.glob("*.whl"))
        if missing := missing_packages(site):
            raise LookupError(advice_on(missing))
        install(
            "--no-build-isolation", "--check-build-dependencies", *(f"--config-settings={o}" for o in options), ROOT
        )
    except (LookupError, subprocess.SubprocessError) as error:
        report.add("build", "imbrex", start, {"error": f"{error}\n{log.read_text(errors='replace')[-4000:]}"})
        return None
    (site / "sitecustomize.py").write_text(PAST_AN_EDITABLE_INSTALL)
    report.add("build", "imbrex", start, {})
    return settings


def runner_of(family, args, settings, report):
    command = [sys.executable, Path(__file__).with_name("worker.py"), family, "cpu" if args.simulator else "cuda:0"]
    command += [f"--inject={fault}" for fault in args.inject]
    if family.endswith("check"):
        tool = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        command = [tool, f"--tool={family}", "--error-exitcode=1", "--kernel-name=kns=imbrex", *command]
        # Without PyTorch's cache, the end of each tensor is the end of an allocation.
        settings = settings | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return Runner(family, command, os.environ | settings, report, args.case_seconds)


def interrupt(runners, number, _frame):
    """A hung worker would keep the GPU. The report is whole already."""
    for runner in runners:
        runner.stop()
    os._exit(128 + number)


def main():
    families = [family for phase, _ in PHASES for family in phase]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="gets report.json and the logs, which grow as the check goes")
    parser.add_argument("--build", type=Path, default=ROOT / "build/gpu", help="the folder to build in")
    parser.add_argument("--wheels", type=Path, help="a folder of packages that this machine lacks")
    parser.add_argument("--only", nargs="+", choices=families, default=families, metavar="FAMILY")
    parser.add_argument("--case-seconds", type=float, default=120, help="after which a case counts as hung")
    parser.add_argument("--simulator", metavar="TARGET", help="checks the installed imbrex on this, such as sim-sm90")
    parser.add_argument("--inject", action="append", default=[], metavar="CASE=FAULT", help="crash, hang or wrong")
    args = parser.parse_args()

    if args.inject and not (args.simulator and all(re.search("=(crash|hang|wrong)$", entry) for entry in args.inject)):
        parser.error("--inject needs --simulator, and takes CASE=crash, CASE=hang or CASE=wrong")
    try:
        deadline, report = time.monotonic() + ALLOWED_SECONDS, Report(args.folder)
    except OSError as error:
        parser.error(str(error))
    chosen = set(args.only) - (NEED_A_GPU if args.simulator else set())
    settings = (
        {"IMBREX_TARGET": args.simulator}
        if args.simulator
        else build(args.build.resolve(), args.wheels, report, deadline)
    )
    for phase, seconds in PHASES if settings else []:
        runners = [runner_of(family, args, settings, report) for family in phase if family in chosen]
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, partial(interrupt, runners))
        end = deadline if args.simulator else min(deadline, time.monotonic() + seconds)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for running in [pool.submit(runner.run, end) for runner in runners]:
                running.result()
    has_passed = report.finish()
    if unknown := {entry.rpartition("=")[0] for entry in args.inject} - report.names():
        sys.exit(f"There is no case named {', '.join(unknown)}")
    sys.exit(1 if not has_passed else 0 if report.names() else "These families have no case for this target")


if __name__ == "__main__":
    main()
