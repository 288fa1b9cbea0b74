"""What became of one case."""

from __future__ import annotations

from typing import NamedTuple

#: How a case got its result, from best to worst. "view" is a call that needed no kernel.
ROUTES = ("view", "native", "decomposed", "fallback")
#: What a pass rests on.
BASES = ("values", "error", "distribution", "shape")


class Outcome(NamedTuple):
    #: One of ``BASES``, "unjudged" if the CPU has no answer, or else the kind of fault.
    kind: str
    message: str = ""
    route: str = "view"
    #: Why the last call that ran on the CPU did.
    reason: str = ""
    #: Bytes that the call itself moved from the device to the host.
    downloaded: int = 0
    cpu_seconds: float = 0.0
    #: Operators that ran on the CPU, each with the reason.
    fallbacks: tuple[tuple[str, str], ...] = ()

    @property
    def passed(self) -> bool:
        return self.kind in BASES

    @property
    def failed(self) -> bool:
        return not self.passed and self.kind != "unjudged"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
