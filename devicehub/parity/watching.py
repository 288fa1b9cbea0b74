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
from devicehub._torch.modes import UntracedMode
from devicehub.parity.calls import devices
from devicehub.parity.calls.call import Effects, capture, leaves, unobserved
from devicehub.parity.calls.sites import Locator
from devicehub.parity.crashes import current_call
from devicehub.parity.recording.archive import DEFAULT_LIMIT, Recorder
from devicehub.parity.report import Report
from devicehub.parity.run_log import RunLog
from devicehub.parity.session import Session
from devicehub.registry import DEFAULT_REFERENCE
from devicehub.verdict.operators import Operator, describe
from devicehub.verdict.tensors import is_plain

MOST_SIGNATURES = 1 << 16


@contextlib.contextmanager
def watch(
    device: torch.device | str | None = None,
    *,
    sample: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    precision: Mapping[str, int] | None = None,
    reference: str = DEFAULT_REFERENCE,
    record: str | os.PathLike[str] | None = None,
    record_limit: int = DEFAULT_LIMIT,
    log: RunLog | None = None,
) -> Iterator[Report]:
    """Check each call that the block makes on ``device``: by default, on any but the CPU.

    ``sample`` checks only the 1st, 8th, 64th... call of each signature. ``rtol`` and ``atol``
    replace the automatic judgement. ``precision`` maps operators to the mantissa bits that the
    device keeps of float32 inputs. ``reference`` names the plugin that supplies the reference.
    ``record`` names a file for ``replay``, of at most ``record_limit`` bytes. ``log`` also notes
    the run's course, for a comparison end to end. The report is complete when the block ends.
    """
    session = Session(rtol, atol, precision, reference)
    locator = Locator(log.note_module, log.origin) if log else Locator()
    watched = None if device is None else devices.device_type(str(device))
    with contextlib.ExitStack() as stack:
        stack.callback(session.finish)
        recorder = None
        if record is not None:
            recorder = stack.enter_context(Recorder(record, record_limit, session.report))
        stack.enter_context(locator.following_modules())
        stack.enter_context(_Watcher(watched, sample, session, locator, recorder, log))
        yield session.report


class _Watcher(UntracedMode):
    supports_higher_order_operators = True

    def __init__(
        self,
        watched: str | None,
        sample: bool,
        session: Session,
        locator: Locator,
        recorder: Recorder | None,
        log: RunLog | None,
    ) -> None:
        super().__init__()
        self._watched, self._sample, self._session = watched, sample, session
        self._locator, self._recorder, self._log = locator, recorder, log
        self._seen: Counter[int] = Counter()
        self._process = os.getpid()
        # Autograd runs each card's part of the backward pass on a thread of its own.
        self._lock = threading.RLock()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass goes first, and its own calls come back here.
        if os.getpid() != self._process:
            return func(*args, **kwargs)
        session, report = self._session, self._session.report
        site = self._locator.locate(args)
        if not isinstance(func, private.OpOverload):
            session.remark(report.unchecked, func.name(), "it takes a function", site)
            return func(*args, **kwargs)

        operator = describe(func)
        values = list(leaves((args, *kwargs.values())))
        device = self._device_of(values)
        key = devices.dispatch_key(device.type) if device else "CPU"
        if operator.composite and not operator.has_kernel(key):
            # Autograd would have taken it apart, but inference mode skips autograd.
            with self:
                return private.op_dk(
                    func, torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs
                )
        if not operator.computes:
            return func(*args, **kwargs)
        if self._log:
            self._log.note_call(operator, args, kwargs, values, site)
        if device is None:
            return func(*args, **kwargs)

        obstacle = _obstacle(operator, values)
        repeats = self._repeats(operator, values) if self._sample or self._recorder else 1
        due = not self._sample or (repeats.bit_count() == 1 and repeats.bit_length() % 3 == 1)
        call = None
        if due and not obstacle:
            with unobserved():
                call, live = capture(operator, args, kwargs, device)
        routing.last_route()
        with current_call.running(operator.name, call, device, site, report):
            result = func(*args, **kwargs)
            if call:
                devices.wait_for(device)
        with self._lock:
            route = session.count(operator, device, site)
            if obstacle:
                session.remark(report.unchecked, operator.name, obstacle, site)
            elif call:
                with unobserved():
                    effects = Effects.fetch(call, live, args, kwargs, result)
                    session.check(call, effects, device, site, route)
                    session.prober.note_order(
                        call, device, site, route, report.calls, values, result
                    )
                    if self._recorder:
                        self._recorder.add(call, effects.results, site, repeats)
            if self._log:
                self._log.note_checks(session)
        return result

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


def _obstacle(operator: Operator, values: list[Any]) -> str | None:
    if operator.collective:
        return "it involves other processes"
    for value in values:
        if isinstance(value, torch.ScriptObject):
            return "it takes an object that cannot be copied"
        if isinstance(value, torch.Tensor) and (private.is_zerotensor(value) or value.is_mkldnn):
            return "it takes a tensor that has no storage"
    return None
