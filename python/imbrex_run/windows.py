"""Waits for the program on Windows, which cannot replace a process by another."""

import ctypes
import shutil
import signal
import struct
import subprocess
import sys

assert sys.platform == "win32"

_SET_QUOTA_AND_TERMINATE = 0x0101  # A job needs these rights over a process.
_EXTENDED_LIMITS = 9
_KILL_ON_JOB_CLOSE, _SILENT_BREAKAWAY_OK = 0x2000, 0x1000  # The second leaves the program's own children alone.


def _end_with_this_process(pid: int) -> None:
    """Puts a process into a job, which Windows kills as it closes this one's handles."""
    kernel = ctypes.windll.kernel32
    job = kernel.CreateJobObjectW(None, None)
    # This is a JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are set.
    limits = struct.pack("16xI124x", _KILL_ON_JOB_CLOSE | _SILENT_BREAKAWAY_OK)
    kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, len(limits))
    kernel.AssignProcessToJobObject(job, kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))


def call(command: list[str]) -> int:
    """Returns the command's exit status, as the signed number that `sys.exit` takes."""
    signal.signal(signal.SIGINT, lambda *_: None)  # The command gets Ctrl-C too, and decides what it means.
    process = subprocess.Popen([shutil.which(command[0]) or command[0], *command[1:]])
    _end_with_this_process(process.pid)
    return ctypes.c_int32(process.wait()).value
