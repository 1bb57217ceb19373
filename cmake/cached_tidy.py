"""Runs clang-tidy on each source, unless it has passed there with the same inputs.

The inputs are the program, its configuration, the compile commands and the bytes of every file that clang read. The
preprocessor's output would not do, since it lacks macros and NOLINT comments. Paths are relative to the checkout, so
that one checkout's results serve the next.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path.cwd()
OPTIONS = "--quiet", "--extra-arg=-Wno-unused-command-line-argument", "--extra-arg=-H"
INCLUDED = re.compile(r"^\.+ (.*)\n", re.MULTILINE)  # what -H prints
KEPT_SECONDS = 30 * 24 * 3600


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).replace(str(ROOT), "").encode()).hexdigest()[:32]


@cache
def file_digest(name: str) -> str | None:
    path = ROOT / name
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


class Tidy:
    def __init__(self, program: str, build: Path, folder: Path) -> None:
        self.program, self.build, self.folder = program, build, folder
        self.version = subprocess.check_output([program, "--version"], text=True)
        self.commands = json.loads((build / "compile_commands.json").read_text())

    def key(self, source: str) -> str:
        path = ROOT / source
        own = [entry for entry in self.commands if Path(entry["file"]) == path]
        configuration = [file_digest(str(folder / ".clang-tidy")) for folder in Path(source).parents]
        # A source without a command borrows another's.
        return digest([self.version, OPTIONS, configuration, own or self.commands, source, file_digest(source)])

    def check(self, source: str) -> str:
        """Returns "cached", "passed" or "failed"."""
        key = self.key(source)
        for record in self.folder.glob(f"{key}-*.json"):
            if all(file_digest(name) == known for name, known in json.loads(record.read_text()).items()):
                record.touch()
                return "cached"
        start = time.time()
        run = subprocess.run([self.program, "-p", self.build, *OPTIONS, source], capture_output=True, text=True)
        if run.returncode != 0:
            print(run.stdout + INCLUDED.sub("", run.stderr), end="", flush=True)
            return "failed"
        self.remember(key, {(self.build / name).resolve() for name in INCLUDED.findall(run.stderr)}, start)
        return "passed"

    def remember(self, key: str, headers: set[Path], start: float) -> None:
        # clang may have read an earlier state of a file that was saved while it ran.
        if not all(path.is_file() and path.stat().st_mtime < start for path in headers):
            return
        names = sorted(str(path.relative_to(ROOT) if path.is_relative_to(ROOT) else path) for path in headers)
        digests = {name: file_digest.__wrapped__(name) for name in names}
        partial = self.folder / f"{key}.{os.getpid()}.partial"
        partial.write_text(json.dumps(digests))
        partial.replace(self.folder / f"{key}-{digest(digests)}.json")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="clang-tidy")
    parser.add_argument("--build", type=Path, required=True, help="the folder of compile_commands.json")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("sources", nargs="+", help="relative to the working directory, which is the checkout's root")
    args = parser.parse_args()

    args.cache.mkdir(parents=True, exist_ok=True)
    for record in args.cache.glob("*.json"):
        if record.stat().st_mtime < time.time() - KEPT_SECONDS:
            record.unlink(missing_ok=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        outcomes = list(pool.map(Tidy(args.program, args.build, args.cache).check, args.sources))
    print("clang-tidy:", ", ".join(f"{outcomes.count(kind)} {kind}" for kind in ("cached", "passed", "failed")))
    return int("failed" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
