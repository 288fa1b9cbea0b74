"""Runs the command's work in a child process, to report a call that crashes or never returns."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import pickle
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator

from devicehub.parity.children import python_calling
from devicehub.parity.crashes import current_call
from devicehub.parity.report import Report
from devicehub.parity.report.findings import ParityError

TICK = 0.1
#: What a crash's script allows the call, if no limit was given.
SCRIPT_SECONDS = 600.0
#: Any other signal was sent from outside, and is no fault of the device.
CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
PR_SET_PDEATHSIG = 1


def supervise(work: Callable[[], int], limit: float | None) -> int | Report:
    """The work's own exit status, or else a report of the call in which it ended."""
    with tempfile.TemporaryFile() as file:
        file.truncate(current_call.SIZE)
        os.set_inheritable(file.fileno(), True)
        shared = mmap.mmap(file.fileno(), current_call.SIZE)
        shared.seek(current_call.NUMBER.size)
        pickle.dump(work, shared)
        command = python_calling(main, file.fileno())
        with subprocess.Popen(command, close_fds=False) as child, _passing_signals_to(child):
            if hangs := _hangs(child, shared, limit):
                child.kill()
    status, in_call = child.returncode, current_call.number(shared)
    if limit and hangs and in_call:
        return current_call.last_report(shared, "hang", f"it did not return in {limit:g} s", limit)
    how = f"the signal {signal.strsignal(-status)!r}" if status < 0 else f"status {status}"
    if in_call and (status >= 0 or -status in CRASHES):
        message = f"it ended the process with {how}"
        return current_call.last_report(shared, "crash", message, limit or SCRIPT_SECONDS)
    if status < 0:
        raise ParityError(f"The program was ended by {how}. No call is known to be the cause.")
    return status


def _hangs(child: subprocess.Popen[bytes], shared: mmap.mmap, limit: float | None) -> bool:
    """Counts ticks, where a clock would run on while the job is suspended."""
    seen = ticks = 0
    while not (limit and seen and ticks * TICK >= limit):
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(TICK if limit else None)
            return False
        now = current_call.number(shared)
        seen, ticks = now, ticks + 1 if now == seen else 0
    return True


@contextlib.contextmanager
def _passing_signals_to(child: subprocess.Popen[bytes]) -> Iterator[None]:
    # The terminal itself sends Ctrl-C to both processes.
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    terminate = signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, terminate)


def main(descriptor: int) -> int:
    # A program that hangs must not outlive its supervisor.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    current_call.memory = mmap.mmap(descriptor, current_call.SIZE)
    os.close(descriptor)
    current_call.memory.seek(current_call.NUMBER.size)
    return int(pickle.load(current_call.memory)())
