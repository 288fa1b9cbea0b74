"""``watch()``: a dispatch mode that copies each call off the device and has it examined."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from devicehub._core import routing
from devicehub._torch import private
from devicehub._torch.compiling import backend, programs
from devicehub._torch.modes import UntracedMode
from devicehub.parity.calls import devices
from devicehub.parity.calls.call import Effects, capture, leaves, unobserved
from devicehub.parity.calls.sites import Locator
from devicehub.parity.crashes import current_call
from devicehub.parity.ranks.log import RankLog
from devicehub.parity.recording.archive import DEFAULT_LIMIT, Recorder
from devicehub.parity.report import Report
from devicehub.parity.report.findings import Site, Step
from devicehub.parity.run_log import RunLog
from devicehub.parity.session import Session
from devicehub.parity.steps import PERIOD, Schedule, Steps, is_readable
from devicehub.registry import DEFAULT_REFERENCE
from devicehub.verdict import traits
from devicehub.verdict.operators import Operator, describe
from devicehub.verdict.tensors import is_plain

MOST_SIGNATURES = 1 << 16
#: Watching this finds no call, and leaves only the log.
NO_DEVICE = "none"


@contextlib.contextmanager
def watch(
    device: torch.device | str | None = None,
    *,
    sample: bool | int = False,
    steps: tuple[int, int] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    precision: Mapping[str, int] | None = None,
    reference: str = DEFAULT_REFERENCE,
    record: str | os.PathLike[str] | None = None,
    record_limit: int = DEFAULT_LIMIT,
    log: RunLog | None = None,
    rank: RankLog | None = None,
    checking: bool = True,
    scripts: bool = True,
) -> Iterator[Report]:
    """Check each call that the block makes on ``device``: by default, on any but the CPU.

    ``sample`` checks only one training step in 64, or in so many, and ``steps`` those from a first
    to a last. ``rtol`` and ``atol`` replace the automatic judgement. ``precision`` maps operators
    to the mantissa bits that the device keeps of float32 inputs. ``reference`` names the plugin
    that supplies the reference. ``record`` names a file for ``replay``, of at most
    ``record_limit`` bytes. The report is complete when the block ends.

    The last four keywords are for devicehub's own use: to compare whole runs and ranks, and to do
    without the faults' scripts, each of which is tried in a new process.
    """
    session = Session(rtol, atol, precision, reference)
    schedule = Schedule(PERIOD if sample is True else int(sample), steps)
    watched = None if device is None else devices.device_type(str(device))
    with contextlib.ExitStack() as stack:
        stack.callback(session.finish, scripts)
        recorder = None
        if record is not None:
            recorder = stack.enter_context(Recorder(record, record_limit, session.report))
        watcher = _Watcher(
            watched if checking else NO_DEVICE, session, schedule, recorder, log, rank
        )
        stack.enter_context(watcher.steps.following())
        stack.callback(watcher.attached.close)
        watcher.begin_step()
        yield session.report


class _Watcher(UntracedMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise ``torch.compile`` leaves a function as it is while any mode is active."""
        return backend.compiler.compile is not None

    def __init__(
        self,
        watched: str | None,
        session: Session,
        schedule: Schedule,
        recorder: Recorder | None,
        log: RunLog | None,
        rank: RankLog | None,
    ) -> None:
        super().__init__()
        self._watched, self._session, self._schedule = watched, session, schedule
        self._recorder, self._log, self._rank = recorder, log, rank
        self._locator = Locator(self._note_module, log.origin if log else None)
        self.steps = Steps(session, schedule, self._locator.owners, self._end_step)
        #: Holds the mode and the hooks on modules, for as long as steps are checked.
        self.attached = contextlib.ExitStack()
        self._is_attached = self._checking = False
        self._below = private.get_current_dispatch_mode()
        self._seen: Counter[int] = Counter()
        self._process, self._thread = os.getpid(), threading.get_ident()
        # Autograd runs each card's part of the backward pass on a thread of its own.
        self._lock = threading.RLock()

    def _note_module(self, path: str, output: Any) -> None:
        if not is_readable(output):
            return
        if self._log:
            self._log.note_module(path, output)
        self.steps.note_module(path, output)

    def _end_step(self, step: Step, optimizer: torch.optim.Optimizer) -> None:
        if os.getpid() != self._process:
            return
        if self._rank and self._checking and is_readable(optimizer.param_groups[0]["params"]):
            self._rank.note_weights(step.number, optimizer, self._session.report)
        if log := self._log:
            log.note_step(step, goes_on=self._schedule.planned(step.number + 1))
            self._log = None if log.closed else log
        self.begin_step()

    def begin_step(self) -> None:
        was_checking, number = self._checking, self._session.step.number
        self._checking = self._schedule.checks(number)
        if self._checking and not was_checking:
            self._session.history.clear()
            self._locator.resume()
        # A spike is one rank's own, but all of them start a planned stretch of steps together.
        together = self._schedule.planned(number) and not self._schedule.planned(number - 1)
        if self._rank and (together or not was_checking):
            self._rank.resume(number)
        wanted = self._checking or self._log is not None
        # A mode can only come and go at the top of its own thread's stack.
        if threading.get_ident() != self._thread or wanted == self._is_attached:
            return
        if wanted and private.get_current_dispatch_mode() is self._below:
            self._is_attached = True
            self.attached.enter_context(self._locator.following_modules())
            self.attached.enter_context(self)
        elif not wanted and private.get_current_dispatch_mode() is self:
            self.attached.close()
            self._is_attached = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if private.get_dispatch_mode(private.TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)  # Nothing is computed, as when DTensor works out a shape.
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass goes first, and its own calls come back here.
        if os.getpid() != self._process or not (self._checking or self._log):
            return func(*args, **kwargs)
        session, log = self._session, self._log
        site = self._locator.locate(args)
        if not isinstance(func, private.OpOverload):
            session.remark(session.report.unchecked, func.name(), "it takes a function", site)
            session.history.clear()
            return func(*args, **kwargs)

        operator = describe(func)
        values = list(leaves((args, *kwargs.values())))
        device = self._device_of(values)
        if device and devices.is_capturing(device):
            session.remark(session.report.unchecked, operator.name, "it is captured", site)
            return func(*args, **kwargs)
        key = devices.dispatch_key(device.type) if device else "CPU"
        # Autograd would have taken a composite apart, but inference mode skips autograd.
        wraps = self._rank and operator.name in traits.WRAPS_A_COLLECTIVE
        if (operator.composite or wraps) and not operator.has_kernel(key):
            with self:
                return operator.run_composite(args, kwargs)
        if device and operator.collective:
            return self._run_collective(operator, args, kwargs, values, device, site)
        if not operator.computes:
            return func(*args, **kwargs)
        if log:
            log.note_call(operator, values, site)
        result = (
            self._run(operator, args, kwargs, values, device, site)
            if device
            else func(*args, **kwargs)
        )
        if log and log.noise is not None and not operator.is_random(args, kwargs):
            log.add_noise(operator, args, kwargs, result)
        return result

    def _run_collective(
        self,
        operator: Operator,
        args: Any,
        kwargs: Any,
        values: list[Any],
        device: torch.device,
        site: Site,
    ) -> Any:
        session, reason = self._session, "it involves other processes"
        if self._rank and self._checking:
            result, reason = self._rank.run(operator, args, kwargs, site, session)
        else:
            result = operator.overload(*args, **kwargs)
        with self._lock:
            session.history.forget([*values, *leaves(result)], for_good=True)
            if operator.computes or not reason:
                session.count(operator, device, site)
                session.report.checked += not reason
            if operator.computes and reason:
                session.remark(session.report.unchecked, operator.name, reason, site)
        return result

    def _run(
        self,
        operator: Operator,
        args: Any,
        kwargs: Any,
        values: list[Any],
        device: torch.device,
        site: Site,
    ) -> Any:
        session, log, report = self._session, self._log, self._session.report
        obstacle, repeats = _obstacle(values), self._repeats(operator, values)
        is_random = operator.is_random(args, kwargs)
        # Until a first step has ended, there may be no steps to sample, so calls are sampled.
        thinned = session.step.number == 1 and not self._schedule.in_window(1)
        due = self._checking and (
            not thinned or repeats in (1, 8) or repeats % self._schedule.period == 0
        )
        generator = next((v for v in values if isinstance(v, torch.Generator)), None)
        call = state = stream = None
        if (due or (log and is_random)) and not obstacle:
            # A download should wait by itself. If it did not, a sound kernel would be blamed.
            if stream := devices.current_stream(device):
                stream.synchronize()
            with self._guard(operator, site), self._lock:
                call, live = capture(operator, args, kwargs, device)
                state = devices.generator_state(device, generator) if is_random else None
                session.check_inputs(call, live, device, site)
        routing.last_route()
        # A compiled program exists only in this process.
        repeatable = None if operator.name == programs.NAME else call
        with current_call.running(operator.name, repeatable, device, site, report):
            result = operator.overload(*args, **kwargs)
            if call and stream:
                stream.synchronize()
        with self._lock:
            route = session.count(operator, device, site)
            if obstacle:
                session.remark(report.unchecked, operator.name, obstacle, site)
            session.history.forget([] if call and due else values)
            if call and due:
                with self._guard(operator, site):
                    effects = Effects.fetch(
                        call, live, args, kwargs, result, session.trusted(call, live, repeats)
                    )
                    session.note_writes(call, live, result, effects, site)
                    blame = session.blame(call, device, site, route)
                    if state:
                        states = state, devices.generator_state(device, generator)
                        session.draws.note(call, effects, device, states, blame)
                    session.check(call, effects, device, site, route)
                    session.prober.note_order(
                        call, device, stream, site, route, blame, values, result
                    )
                    if self._recorder and repeatable:
                        self._recorder.add(call, effects.results, site, repeats)
            if log:
                log.roundoff = max(log.roundoff, 2.0 ** -(session.fewest_bits + 1))
            if log and log.shares_draws and is_random and device.type != "cpu":
                with self._guard(operator, site):
                    session.history.forget(leaves(result))
                    by_default = not generator and state != devices.generator_state(device, None)
                    where = f"{operator.name} at {site}"
                    log.share_draws(call, state if by_default else None, result, where)
        return result

    @contextlib.contextmanager
    def _guard(self, operator: Operator, site: Site) -> Iterator[None]:
        """Whatever parity cannot cope with costs one call's check, and never the program.

        The device is waited for outside, so that a kernel's failure still reaches the program.
        """
        try:
            with unobserved():
                yield
        except Exception as error:
            reason = f"checking it raised {type(error).__name__}: {error}".partition("\n")[0][:200]
            self._session.remark(self._session.report.unchecked, operator.name, reason, site)
            self._session.history.clear()

    def _device_of(self, values: list[Any]) -> torch.device | None:
        """The watched device, if the call has to do with it."""
        places = [v.device if isinstance(v, torch.Tensor) else v for v in values]
        places = [place for place in places if isinstance(place, torch.device)]
        kinds = [place.type for place in places]
        if "meta" in kinds:
            return None
        for place, kind in zip(places, kinds, strict=True):
            if kind == self._watched or (self._watched is None and kind != "cpu"):
                return place
        return None

    def _repeats(self, operator: Operator, values: list[Any]) -> int:
        if len(self._seen) >= MOST_SIGNATURES:
            self._seen.clear()
        signature = hash((operator.name, *map(_trait, values)))
        self._seen[signature] += 1
        return self._seen[signature]


def _trait(value: Any) -> object:
    """What a kernel may branch on. Floats are left out, since optimizers change them each step."""
    if isinstance(value, torch.Tensor):
        if not is_plain(value):
            return value.dtype, value.layout
        return value.dtype, value.shape, value.stride(), bool(value.storage_offset()), value.is_cpu
    return value if isinstance(value, int | str | torch.dtype) else type(value)


def _obstacle(values: list[Any]) -> str | None:
    for value in values:
        if isinstance(value, torch.ScriptObject):
            return "it takes an object that cannot be copied"
        if isinstance(value, torch.Tensor) and (private.is_zerotensor(value) or value.is_mkldnn):
            return "it takes a tensor that has no storage"
    return None
