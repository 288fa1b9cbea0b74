"""Finds the kernel at fault inside a decomposition whose result is wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from devicehub._core import routing
from devicehub._torch.modes import UntracedMode
from devicehub.parity.calls.call import Call, Effects, capture, observed, unobserved
from devicehub.parity.calls.check import Finding, Standard, Uncheckable, check
from devicehub.parity.calls.devices import wait_for
from devicehub.verdict.operators import Operator, describe

#: Calls inside one decomposition that are looked at, and decompositions inside each other.
MOST_CALLS, MOST_LEVELS = 2000, 4

StandardFor = Callable[[Operator, torch.device], Standard]


@dataclass(frozen=True)
class WrongCall:
    call: Call
    finding: Finding
    device: torch.device
    standard: Standard


class _Inside(UntracedMode):
    """Checks calls until one is wrong."""

    def __init__(self, device: torch.device, standard_for: StandardFor) -> None:
        super().__init__()
        self._device, self._standard_for, self._left = device, standard_for, MOST_CALLS
        self.wrong: WrongCall | None = None
        self.route = ""

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        with observed(), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs, device = describe(func), kwargs or {}, self._device
        if operator.composite:
            with self:
                return operator.run_composite(args, kwargs)
        self._left -= 1
        if self.wrong or self._left < 0 or not operator.computes:
            return func(*args, **kwargs)
        wait_for(device)
        with unobserved():
            call, live = capture(operator, args, kwargs, device)
        routing.last_route()
        result = func(*args, **kwargs)
        route, _ = routing.last_route() or ("decomposed", "")
        standard = self._standard_for(operator, device)
        with contextlib.suppress(Uncheckable), unobserved():
            finding = check(call, Effects.fetch(call, live, args, kwargs, result), standard)
            if not (finding.verdict.ok or self.wrong):
                self.wrong, self.route = WrongCall(call, finding, device, standard), route
        return result


def wrong_kernel(wrong: WrongCall, standard_for: StandardFor) -> WrongCall | None:
    """Makes a decomposed call again, and returns the first call of a kernel in it that is wrong."""
    from devicehub import decompositions

    for _ in range(MOST_LEVELS):
        call, device, inside = wrong.call, wrong.device, _Inside(wrong.device, standard_for)
        before, decompositions.observer = decompositions.observer, inside.observing
        with contextlib.suppress(RuntimeError):
            try:
                call.run(device)
            finally:
                decompositions.observer = before
            # torch writes some operators in others itself, in C++.
            if not inside.wrong and call.operator.composite_key:
                args, kwargs = call.arguments(call.upload(device), device)
                with inside.observing():
                    call.operator.run_composite(args, kwargs)
        if not inside.wrong or inside.route == "native":
            return inside.wrong
        wrong = inside.wrong
    return None
