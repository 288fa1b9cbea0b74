"""Runs the command's work in a child process, to report a call that crashes or never returns."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
from collections.abc import Callable, Iterator

from devicehub.isolation import Child, ChildEnded, Parent
from devicehub.parity.crashes import current_call
from devicehub.parity.report import Report
from devicehub.parity.report.findings import ParityError

#: What a crash's script allows the call, if no limit was given.
SCRIPT_SECONDS = 600.0
#: Any other signal was sent from outside, and is no fault of the device.
CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)


def supervise(work: Callable[[], int], limit: float | None) -> int | Report:
    """The work's own exit status, or else a report of the call in which it ended."""
    supervised = functools.partial(_work, work)
    child = Child(supervised, fresh=True, shown=True, limit=limit, room=current_call.ROOM)
    try:
        with passing_signals_to(child.pid):
            list(child.messages())
        return 0
    except ChildEnded as ending:
        return _explain(ending, child.step, limit)


@contextlib.contextmanager
def passing_signals_to(child: int) -> Iterator[None]:
    # The terminal itself sends Ctrl-C to both processes.
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    terminate = signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, terminate)


def _work(work: Callable[[], int], parent: Parent) -> int:
    current_call.parent = parent
    return work()


def _explain(ending: ChildEnded, note: object, limit: float | None) -> int | Report:
    status, seconds = ending.status, limit or SCRIPT_SECONDS
    how = f"the signal {ending.how!r}" if status and status < 0 else f"status {status}"
    if note and status is None:
        return current_call.last_report(note, "hang", f"it did not return in {limit:g} s", seconds)
    if note and status is not None and (status >= 0 or -status in CRASHES):
        return current_call.last_report(note, "crash", f"it ended the process with {how}", seconds)
    if status is None or status < 0:
        raise ParityError(f"The program was ended by {how}. No call is known to be the cause.")
    return status
