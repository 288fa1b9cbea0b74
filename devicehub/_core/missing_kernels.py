"""Which missing kernels cost a program the most, and how to begin each."""

from __future__ import annotations

import atexit
import contextlib
import sys
import textwrap
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from devicehub._core import routing
from devicehub.plugin import ActivationError, Takes

SHOWN = 8
COPY = "aten::copy_"
#: A program that never copies still needs this kernel, which its author would not guess.
COPY_NOTE = (
    f"The core calls {COPY} to make other kernels' operands contiguous, and to broadcast and "
    "promote them. Its kernel needs Takes.STRIDES."
)


@dataclass(frozen=True)
class MissingKernel:
    op: str
    #: In calls that this kernel would have served, with their copies and their work on the card.
    seconds: float
    decomposed: int
    fallback: int
    longest_call: str
    #: Why no kernel took the longest call.
    reason: str
    own_outputs: bool

    def __str__(self) -> str:
        from devicehub._core import signatures

        calls = {"decomposed": self.decomposed, "on the CPU": self.fallback}
        routes = ", ".join(f"{count} {route}" for route, count in calls.items() if count)
        takes = Takes.OWN_OUTPUTS if self.own_outputs else Takes.NOTHING
        details = [
            f"Longest: {self.longest_call}; {self.reason}.",
            str(signatures.schema_of(self.op)),
            signatures.stub(self.op, Takes.STRIDES if self.op == COPY else takes),
        ]
        if self.op == COPY:
            details.insert(1, COPY_NOTE)
        heading = f"{self.op}: {self.seconds * 1e3:.1f} ms, {routes}\n"
        return heading + textwrap.indent("\n".join(details), "    ")


@dataclass
class MissingKernels:
    """Filled in when the block ends."""

    seconds: float = 0.0
    #: The costliest first.
    kernels: list[MissingKernel] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.kernels:
            return "No kernel was missing."
        lost = sum(kernel.seconds for kernel in self.kernels)
        heading = (
            f"Missing kernels: {len(self.kernels)}, whose calls took "
            f"{lost:.3g} s of {self.seconds:.3g} s. The costliest:"
        )
        return "\n\n".join([heading, *map(str, self.kernels[:SHOWN])])


@contextlib.contextmanager
def missing_kernels() -> Iterator[MissingKernels]:
    """Time the calls, on every thread, that are decomposed or run on the CPU.

    The device is waited for before and after each of them, so the block runs slower than usual.
    """
    if (bridge := routing.loaded_bridge()) is None:
        raise ActivationError("No device is active: call devicehub.use() first.")
    from devicehub import decompositions

    decompositions.load()  # or the first call would be charged for it
    report, started = MissingKernels(), time.perf_counter()
    bridge.start_measuring_missing_kernels()
    try:
        yield report
    finally:
        kernels = (MissingKernel(*row) for row in bridge.stop_measuring_missing_kernels())
        report.kernels = sorted(kernels, key=lambda kernel: -kernel.seconds)
        report.seconds = time.perf_counter() - started


def report_at_exit() -> None:
    measuring = contextlib.ExitStack()
    report = measuring.enter_context(missing_kernels())

    @atexit.register
    def finish() -> None:
        from devicehub import _bridge

        measuring.close()
        if _bridge.started():  # or each helper process would report too
            print(report, file=sys.stderr)
