"""Which route calls take: the plugin's kernel, a decomposition or the CPU."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Literal, cast, get_args

from devicehub.plugin import ActivationError

Policy = Literal["warn", "error", "allow"]
ROUTES = ("native", "decomposed", "fallback")


class FallbackError(RuntimeError):
    """An operator would have run on the CPU, under ``fallback="error"``."""


class FallbackWarning(UserWarning):
    """An operator ran on the CPU."""


def loaded_bridge() -> ModuleType | None:
    """The bridge if a plugin has loaded it. Without one, no call takes any route."""
    return sys.modules.get("devicehub._bridge")


def check_policy(policy: str) -> Policy:
    if policy not in get_args(Policy):
        raise ActivationError(f"fallback must be one of {get_args(Policy)}, not {policy!r}.")
    return cast(Policy, policy)


def set_policy(policy: Policy) -> None:
    from devicehub import _bridge

    _bridge.set_fallback_policy(policy, _refuse if policy == "error" else _warn)


def _refuse(op: str, reason: str) -> None:
    raise FallbackError(
        f'{op} would run on the CPU, because {reason}. Use fallback="warn" to allow that.'
    )


def _warn(op: str, reason: str) -> None:
    import torch

    ours = tuple(
        os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__))
    )
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"{op} runs on the CPU, because {reason}.", FallbackWarning, stacklevel=level)


def last_route() -> tuple[str, str] | None:
    """The worst route taken on this thread since the last time of asking, and the reason."""
    bridge = loaded_bridge()
    taken = bridge and bridge.take_worst_route()
    return (ROUTES[taken[0]], taken[1]) if taken else None


def _totals() -> dict[str, tuple[list[int], str]]:
    bridge = loaded_bridge()
    return bridge.route_totals() if bridge else {}


class Routes:
    """Calls by operator, such as ``"aten::add.Tensor"``. Views and transfers are not counted."""

    def __init__(self) -> None:
        self._start = _totals()
        self._end: dict[str, tuple[list[int], str]] | None = None

    def _now(self) -> dict[str, tuple[list[int], str]]:
        return _totals() if self._end is None else self._end

    def _count(self, route: str) -> Counter[str]:
        def column(totals: dict[str, tuple[list[int], str]]) -> Counter[str]:
            return Counter({op: counts[ROUTES.index(route)] for op, (counts, _) in totals.items()})

        return column(self._now()) - column(self._start)

    @property
    def native(self) -> Counter[str]:
        return self._count("native")

    @property
    def decomposed(self) -> Counter[str]:
        """The operators that a decomposition calls are counted too, under their own routes."""
        return self._count("decomposed")

    @property
    def fallback(self) -> Counter[str]:
        return self._count("fallback")

    @property
    def reasons(self) -> dict[str, str]:
        """Why each operator in ``fallback`` last ran on the CPU."""
        now = self._now()
        return {op: now[op][1] for op in self.fallback}

    def __str__(self) -> str:
        return ", ".join(f"{self._count(route).total()} {route}" for route in ROUTES)


@contextlib.contextmanager
def routes() -> Iterator[Routes]:
    """Count the calls made inside the block on every thread, autograd's too."""
    counted = Routes()
    try:
        yield counted
    finally:
        counted._end = _totals()
