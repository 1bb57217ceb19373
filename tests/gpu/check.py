"""`make gpu-check`: builds for this machine's GPU, tests and times it, and writes one report. It needs no network."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
ALLOWED_SECONDS = 470


class Check:
    def __init__(self, folder):
        self.folder, self.site, self.build_folder = folder, folder / "site", folder / "cmake"
        self.deadline = time.monotonic() + ALLOWED_SECONDS

    def run(self, *command, **settings):
        settings = os.environ | {"PYTHONPATH": str(self.site), "XDG_CACHE_HOME": str(self.folder)} | settings
        left = max(1, self.deadline - time.monotonic())
        done = subprocess.run(list(map(str, command)), env=settings, capture_output=True, text=True, timeout=left)
        if done.returncode != 0:
            raise RuntimeError((done.stdout + done.stderr)[-20000:])
        return done.stdout

    def build(self):
        shutil.rmtree(self.site, ignore_errors=True)
        options = "--no-build-isolation", "--no-deps", "--no-index", "--target", self.site
        settings = f"build-dir={self.build_folder}", "cmake.define.IMBREX_PROBES=ON"
        self.run(
            sys.executable,
            "-m",
            "pip",
            "install",
            *options,
            *(f"--config-settings={s}" for s in settings),
            HERE.parents[1],
        )
        return self.run(sys.executable, "-m", "imbrex", "info").splitlines()

    def instructions(self):
        real, simulated = (
            dict(line.split(":") for line in self.run(self.build_folder / "tests/gpu" / name).splitlines())
            for name in ("probe", "probe_simulated")
        )
        if wrong := {name: (words, simulated[name]) for name, words in real.items() if words != simulated[name]}:
            raise RuntimeError(f"the GPU and the simulator differ: {wrong}")
        return list(real)

    def operators(self):
        return json.loads(self.run(sys.executable, HERE / "operators.py", "cuda:0"))

    def figures(self):
        return json.loads(self.run(sys.executable, HERE / "figures.py", "cuda:0"))

    def benchmark(self, *options):
        file = self.folder / "bench.json"
        self.run(sys.executable, "-m", "imbrex", "bench", "--device", "cuda", "--json", file, *options)
        return json.loads(file.read_text())

    def quick_benchmark(self):
        return self.benchmark("--quick")

    def sanitizer(self):
        tool = shutil.which("compute-sanitizer", path=os.pathsep.join([os.environ["PATH"], "/usr/local/cuda/bin"]))
        if tool is None:
            raise RuntimeError("compute-sanitizer is not installed")
        # Without PyTorch's cache, the end of each tensor is the end of an allocation.
        command = (
            "--error-exitcode=1",
            "--kernel-name=kns=imbrex",
            sys.executable,
            HERE / "operators.py",
            "cuda:0",
            "--few",
        )
        return {
            kind: self.run(tool, f"--tool={kind}", *command, PYTORCH_NO_CUDA_MEMORY_CACHING="1").splitlines()[-1]
            for kind in ("memcheck", "racecheck")
        }

    def beside_triton(self):
        return self.benchmark("--only", "linear 8192", "layer_norm", "softmax")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the build")
    parser.add_argument("report", type=Path)
    args = parser.parse_args()
    check, report = Check(args.folder.resolve()), {}
    args.report.parent.mkdir(parents=True, exist_ok=True)
    for step in (
        check.build,
        check.instructions,
        check.operators,
        check.figures,
        check.quick_benchmark,
        check.sanitizer,
        check.beside_triton,
    ):
        start = time.monotonic()
        try:
            outcome = {"passed": True, "result": step()}
        except (OSError, RuntimeError, subprocess.TimeoutExpired) as error:
            outcome = {"passed": False, "error": str(error)}
        report[step.__name__] = outcome | {"seconds": round(time.monotonic() - start)}
        args.report.write_text(json.dumps(report, indent=2) + "\n")
        print(f"{step.__name__}:", "passed" if outcome["passed"] else f"FAILED\n{outcome['error'][-2000:]}", flush=True)
        if not report["build"]["passed"]:
            break
    print(f"The report is {args.report}")
    sys.exit(not all(outcome["passed"] for outcome in report.values()))


if __name__ == "__main__":
    main()
