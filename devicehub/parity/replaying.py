"""``replay()``: a recording's calls, made on another device and examined there."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from devicehub._core import routing
from devicehub.parity.calls import devices
from devicehub.parity.crashes import current_call
from devicehub.registry import DEFAULT_REFERENCE

if TYPE_CHECKING:
    import torch

    from devicehub.parity.calls.call import Call
    from devicehub.parity.report import Report


def replay(
    path: str | os.PathLike[str],
    device: torch.device | str,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    precision: Mapping[str, int] | None = None,
    reference: str = DEFAULT_REFERENCE,
) -> Report:
    """Check ``device`` on the calls that ``watch(record=path)`` kept; sites are the recording's."""
    target = devices.open_device(str(device))
    from devicehub.parity.calls.call import unobserved
    from devicehub.parity.recording.archive import Recording
    from devicehub.parity.session import Session

    session = Session(rtol, atol, precision, reference)
    report = session.report
    report.device = devices.label(target)
    with contextlib.closing(Recording(path)) as recording:
        report.notes.append(f"Recorded on {recording.device}, with torch {recording.torch}.")
        for name, recorded, site in recording.calls():
            if recorded is None:
                session.remark(report.unchecked, name, "this process lacks the operator", site)
                continue
            call = _for_another_device(recorded, recording.device.partition(" ")[0] == target.type)
            routing.last_route()
            try:
                with current_call.running(name, call, target, site, report):
                    effects = call.run(target)
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                reason = str(error).partition("\n")[0].partition(". ")[0][:200]
                session.remark(report.unchecked, name, f"the device refuses it: {reason}", site)
                continue
            route = session.count(call.operator, target, site)
            with unobserved():
                session.check(call, effects, target, site, route)
    session.finish()
    return report


def _for_another_device(call: Call, same_kind: bool) -> Call:
    """Formats, and what forward operators save, mean something only on the recording's device."""
    if same_kind:
        return call
    memories = [replace(memory, packing=None) for memory in call.memories]
    return replace(call, memories=memories, portable=call.operator.portable is not None)
