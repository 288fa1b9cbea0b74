"""Follows a training run's steps, and chooses the ones whose calls are checked.

A step ends when the first optimizer that was seen has stepped. Between checked steps parity leaves
the dispatcher altogether, and notes only the loss and the norm of the gradients.
"""

from __future__ import annotations

import contextlib
import math
import statistics
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from devicehub._torch.modes import before_backward
from devicehub.parity.calls.call import copy_to_cpu, leaves, unobserved
from devicehub.parity.calls.devices import is_capturing, wait_for
from devicehub.parity.report.findings import Step
from devicehub.parity.session import Session
from devicehub.verdict.bias import can_lean

#: ``sample=True`` checks one step in this many, after the first few.
PERIOD, FIRST_STEPS = 64, 2
#: A spike is this many times the largest of the latest steps. So many steps are then checked.
SPIKE, LATEST, AFTER_SPIKE = 2.0, 32, 3
#: The report keeps every second of its steps whenever it has this many.
MOST_STEPS = 2048


class Schedule:
    """With neither a ``period`` nor a ``window``, every step is checked."""

    def __init__(self, period: int, window: tuple[int, int] | None) -> None:
        if period < 0 or (window and not 1 <= window[0] <= window[1]):
            raise ValueError(
                f"steps must be a first and a last step, from 1 on, not {window}"
                if window
                else f"sample must be True or a number of steps, not {period}"
            )
        self.period, self.window = period, window
        self._latest: dict[str, deque[float]] = {}
        self._spike = -math.inf

    def in_window(self, step: int) -> bool:
        return self.window[0] <= step <= self.window[1] if self.window else not self.period

    def planned(self, step: int) -> bool:
        sampled = self.period and (step <= FIRST_STEPS or step % self.period == 0)
        return bool(sampled or self.in_window(step))

    def checks(self, step: int) -> bool:
        return self.planned(step) or step <= self._spike + AFTER_SPIKE

    def note(self, step: Step) -> str | None:
        """Says what has spiked in this step, if the next ones are checked because of it."""
        spiked = None
        for what, value in (("loss", step.loss), ("gradient norm", step.gradient_norm)):
            latest = self._latest.setdefault(what, deque(maxlen=LATEST))
            if value is None:
                continue
            if not math.isfinite(value):
                was_finite = not latest or math.isfinite(latest[-1])
                spiked = spiked or (f"The {what} is {value}" if was_finite else None)
            elif len(latest) >= 8 and abs(value) > SPIKE * max(latest):
                usual = statistics.median(latest)
                spiked = spiked or f"The {what} jumps from about {usual:.3g} to {value:.3g}"
            latest.append(abs(value))
        if spiked and self.period:
            self._spike = step.number
            return spiked
        return None


def is_readable(values: Any) -> bool:
    """Whether the first of them has values, or will have once its device is waited for."""
    first = next(leaves(values), None)
    return not isinstance(first, torch.Tensor) or not (first.is_meta or is_capturing(first.device))


def _norms(tensors: list[Any]) -> list[float]:
    """Of a distributed tensor, only this rank's part counts."""
    with torch.no_grad():
        parts = [t.to_local() if hasattr(t, "to_local") else t for t in tensors]
    for device in {part.device for part in parts}:
        wait_for(device)  # A failure of the program's own kernels is the program's to see.
    # They are only for the report, so a device that cannot give them loses nothing else.
    with contextlib.suppress(RuntimeError), unobserved(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        norms = list(torch._foreach_norm(parts))
        return [float(each) for each in torch.stack([n.to(norms[0].device) for n in norms]).cpu()]
    return []


class Steps:
    """``on_step(step, optimizer)`` hears of each step that ends."""

    def __init__(
        self,
        session: Session,
        schedule: Schedule,
        owner_of: Callable[[], dict[int, str]],
        on_step: Callable[[Step, torch.optim.Optimizer], None],
    ) -> None:
        self._session, self._schedule = session, schedule
        self._owner_of, self._on_step = owner_of, on_step
        self._optimizer: Callable[[], object] = lambda: None
        self._losses: deque[torch.Tensor] = deque(maxlen=1024)
        self._stride = 1

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with (
            before_backward(self._note_loss),
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ):
            yield

    def _note_loss(self, roots: Any) -> None:
        root = next(leaves(roots), None)
        if (
            type(root) is torch.Tensor
            and root.numel() == 1
            and can_lean(root)
            and is_readable(root)
        ):
            with unobserved():
                self._losses.append(root.detach())

    def _is_detailed(self) -> bool:
        """These steps are the same in any two runs, so that their reports can be compared."""
        number, schedule = self._session.step.number, self._schedule
        regular = number.bit_count() == 1 or number % PERIOD == 0 or schedule.window
        return bool(regular) and schedule.checks(number)

    def note_module(self, path: str, output: Any) -> None:
        first, outputs = next(leaves(output), None), self._session.step.outputs
        usable = type(first) is torch.Tensor and can_lean(first)
        if first is not None and usable and self._is_detailed() and path not in outputs:
            with unobserved():
                outputs[path] = float(copy_to_cpu(first.detach()).float().norm())

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._optimizer() is None:
            self._optimizer = weakref.ref(optimizer)
        if self._optimizer() is not optimizer:
            return
        step = self._session.step
        weights = [
            p for group in optimizer.param_groups for p in group["params"] if p.grad is not None
        ]
        if not (weights and is_readable(weights)):
            return
        if norms := _norms([p.grad for p in weights]):
            step.gradient_norm = math.hypot(*norms)
        if norms and self._is_detailed():
            owners = self._owner_of()
            for weight, norm in zip(weights, norms, strict=True):
                name = owners.get(id(weight), "")
                step.gradients[name] = math.hypot(step.gradients.get(name, 0.0), norm)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._optimizer() is not optimizer:
            return
        step, report = self._session.step, self._session.report
        with unobserved():
            step.loss = sum(loss.item() for loss in self._losses) if self._losses else None
        self._losses.clear()
        if spike := self._schedule.note(step):
            report.notes.append(
                f"{spike} at step {step.number}, so the next {AFTER_SPIKE} were checked."
            )
        if spike or step.fault or step.number % self._stride == 0:
            report.steps.append(step)
        if len(report.steps) >= MOST_STEPS:
            self._stride *= 2
            report.steps[:] = [each for each in report.steps if each.number % self._stride == 0]
        self._session.step = Step(step.number + 1)
        self._on_step(step, optimizer)
