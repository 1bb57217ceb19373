"""Is what torchrun starts for each rank. It pins itself to its cores and its memory, and becomes the program."""

import ctypes
import json
import os
import platform
import signal
import sys

from imbrex_run import environment, gate, program
from imbrex_run.placement import Place

# The C library has no function for this system call, and libnuma is often not installed.
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "loongarch64": 237, "ppc64le": 261, "s390x": 270}
_MPOL_BIND = 2
_PR_SET_PDEATHSIG = 1

_libc = ctypes.CDLL(None)


def _end_with(launcher: int) -> None:
    """Has Linux kill this rank if the launcher is killed, which then cannot do that itself."""
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != launcher:
        sys.exit(1)


def _bind_memory(nodes: list[int]) -> None:
    """Binds it where that is allowed. Containers often forbid it, and Linux then takes the nearest memory anyway."""
    if nodes and (call := _SET_MEMPOLICY.get(platform.machine())):
        mask = (ctypes.c_uint64 * (max(nodes) // 64 + 1))()
        for node in nodes:
            mask[node // 64] |= 1 << node % 64
        _libc.syscall(ctypes.c_long(call), ctypes.c_long(_MPOL_BIND), mask, ctypes.c_ulong(64 * len(mask) + 1))


def _pin(place: Place) -> None:
    os.sched_setaffinity(0, place.cpus)
    _bind_memory(place.nodes)
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(place.threads)
    for name in "GOMP_CPU_AFFINITY", "OMP_PLACES":  # A list of CPUs would put every rank's threads on the same ones.
        if any(map(str.isdigit, os.environ.get(name, ""))):
            del os.environ[name]


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A rank that only waits has no traceback to show.
    plan, rank = json.loads(os.environ.pop(environment.RANKS)), int(os.environ["LOCAL_RANK"])
    _end_with(plan["launcher"])
    _pin(Place(*plan["places"][rank]))
    if rank == 0:
        gate.go_first()
        if os.environ["WORLD_SIZE"] == "1" or os.environ["LOCAL_WORLD_SIZE"] == "1":
            gate.let_others_start()
    if rank == 0 or gate.wait():
        program.replace_by(plan["command"])


if __name__ == "__main__":
    main()
