"""Runs a family's cases in a worker process, so that a crash or a hang costs only the case that it happens in."""

import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

START_SECONDS = 90  # for a worker to import PyTorch


class Report:
    """The file is whole after each case, and names the cases that were still running."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.log = folder, folder / "workers.log"
        self.log.write_text("")
        self._families, self._lock = {}, threading.Lock()

    def start(self, family, case):
        self._record(family, case, {"outcome": "running"}, "...")
        return time.monotonic()

    def add(self, family, case, start, answer):
        outcome, seconds = "failed" if "error" in answer else "passed", round(time.monotonic() - start, 1)
        details = answer.get("error") or answer.get("result") or ""
        self._record(family, case, {"outcome": outcome, "seconds": seconds} | answer, f"{outcome} {details}".strip())

    def skip(self, family, case):
        self._record(family, case, {"outcome": "not run"}, "not run, for lack of time")

    def names(self):
        return {name for cases in self._families.values() for name in cases} - {"start", "exit", "imbrex"}

    def finish(self):
        """Returns whether every case passed."""
        cases = [
            (f"{family}: {name}", case) for family, found in self._families.items() for name, case in found.items()
        ]
        others = [f"{name} ({case['outcome']})" for name, case in cases if case["outcome"] != "passed"]
        print(f"\n{len(cases) - len(others)} of {len(cases)} cases passed.", *others, sep="\n")
        print(f"The report is {self.folder / 'report.json'}")
        return not others

    def _record(self, family, case, entry, line):
        with self._lock:
            self._families.setdefault(family, {})[case] = entry
            (draft := self.folder / "report.partial").write_text(json.dumps(self._families, indent=2) + "\n")
            draft.replace(self.folder / "report.json")
            print(f"{family}: {case}: {line}", flush=True)


class Runner:
    """A worker first sends its cases' names. It is then sent one at a time, and answers each with a line of JSON."""

    def __init__(self, family, command, environment, report, case_seconds):
        self._family, self._command, self._environment = family, command, environment
        self._report, self._case_seconds, self._worker = report, case_seconds, None

    def run(self, deadline):
        self._pipe = Path(tempfile.mkdtemp(), "answers")  # not its output, which kernels and sanitizers print to
        os.mkfifo(self._pipe)
        try:
            for case in self._start(deadline):
                if time.monotonic() >= deadline or not (self._worker or self._start(deadline)):
                    self._report.skip(self._family, case)
                    continue
                start = self._report.start(self._family, case)
                answer = self._ask(case, min(deadline, start + self._case_seconds))
                if answer.pop("is_fatal", False):
                    self._kill()
                self._report.add(self._family, case, start, answer)
            self._await_exit()
        finally:
            self._kill()
            shutil.rmtree(self._pipe.parent)

    def _start(self, deadline):
        start = self._report.start(self._family, "start")
        try:
            self._answers = os.open(self._pipe, os.O_RDWR)
            with self._report.log.open("a") as log:
                self._worker = subprocess.Popen(
                    [*self._command, f"--answers={self._pipe}"],
                    stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0,
                    env=self._environment, start_new_session=True,
                )  # fmt: skip
            answer = self._ask(None, min(deadline, start + START_SECONDS))
        except OSError as error:
            answer = {"error": str(error)}
        cases = answer.pop("cases", [])
        self._report.add(self._family, "start", start, answer)
        return cases

    def _ask(self, case, deadline):
        with suppress(BrokenPipeError):
            self._worker.stdin.write(f"{case}\n".encode() if case else b"")
        line = b""
        while not line.endswith(b"\n"):
            has_ended = self._worker.poll() is not None
            if select.select([self._answers], [], [], 0.1)[0]:
                line += os.read(self._answers, 1 << 16)
            elif has_ended:
                return {"error": f"its process ended with status {self._kill()}: see {self._report.log.name}"}
            elif time.monotonic() > deadline:
                self._kill()
                return {"error": "it did not end in time"}
        return json.loads(line)

    def _await_exit(self):
        """A sanitizer gives its verdict only here."""
        if self._worker:
            start = self._report.start(self._family, "exit")
            self._worker.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                self._worker.wait(30)
            status = self._kill()
            error = {"error": f"its status is {status}: see {self._report.log.name}"}
            self._report.add(self._family, "exit", start, error if status != 0 else {})

    def stop(self):
        """From any thread."""
        if worker := self._worker:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)

    def _kill(self):
        """With all that it started. Returns its status, or None if the driver does not let it go."""
        if not (worker := self._worker):
            return None
        self.stop()
        self._worker = None
        os.close(self._answers)
        with suppress(subprocess.TimeoutExpired):
            worker.wait(3)
        return worker.returncode
