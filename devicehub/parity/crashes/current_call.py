"""The call that the device is running, noted in shared memory that outlives a crash."""

from __future__ import annotations

import contextlib
import pickle
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from devicehub.isolation import Parent
from devicehub.parity.calls import devices
from devicehub.parity.report import Report
from devicehub.parity.report.findings import Divergence, Site
from devicehub.parity.reproduce.trying import LIMIT, fails

if TYPE_CHECKING:
    import torch

    from devicehub.parity.calls.call import Call

#: Bytes of one call's inputs that are kept. Its script has random numbers for the rest.
MOST_DATA = 8 << 20
ROOM = 2 * MOST_DATA
MOST_EARLIER_DIVERGENCES = 8

#: Set in a supervised process.
parent: Parent | None = None
_lock = threading.Lock()


@contextlib.contextmanager
def running(
    op: str, call: Call | None, device: torch.device, site: Site, report: Report
) -> Iterator[None]:
    """``call`` is None if the inputs were not copied."""
    if parent is None:
        yield
        return
    earlier = report.divergences[:MOST_EARLIER_DIVERGENCES]
    so_far = devices.label(device), report.calls + 1, report.checked, earlier, report.reference
    note = op, site, device.type, devices.is_plugin(device), so_far
    with _lock:
        try:
            parent.begin_step((*note, call and _packed(call)))
        except (pickle.PicklingError, TypeError, ValueError, RuntimeError):
            parent.begin_step((*note, None))
    try:
        yield
    finally:
        parent.end_step()


def _packed(call: Call) -> Any:
    import torch

    from devicehub.parity.calls.call import unobserved

    room, memories = MOST_DATA, []
    with unobserved():
        for each in call.memories:
            data, raw = each.data, None
            if data.nbytes <= room:
                room -= data.nbytes
                raw = pickle.PickleBuffer(data.view(torch.uint8).numpy())  # type: ignore[arg-type]
            memories.append((raw, data.numel(), data.dtype, each.on_host, each.packing))
    return call.args, call.kwargs, memories


def _unpacked(op: str, args: Any, kwargs: Any, packed: list[Any]) -> Call | None:
    import torch

    from devicehub.parity.calls.call import Call
    from devicehub.verdict.operators import find
    from devicehub.verdict.snapshot import Memory

    memories = []
    for raw, count, dtype, on_host, packing in packed:
        kept = Memory(torch.empty(count, dtype=dtype), on_host, packing)
        if raw:
            kept = replace(kept, data=torch.frombuffer(bytearray(raw), dtype=dtype))
        elif count:
            kept = replace(kept, recipe=f"torch.rand({count}).to({dtype})")
        memories.append(kept)
    operator = find(op)
    return Call(operator, args, kwargs, memories) if operator else None


def last_report(note: Any, kind: str, message: str, seconds: float) -> Report:
    """The report of a process that ended within a call. Its script allows the call ``seconds``."""
    from devicehub.parity.probes import definitions
    from devicehub.parity.reproduce.scripts import write_probe_script

    op, site, device, plugin, (label, calls, checked, earlier, reference), packed = note
    last = Divergence(op, label, calls, site, kind, "the call", message, route="unfinished")
    last.no_script = "its inputs or operator could not be kept"
    for each in earlier:
        each.no_script = "the program ended before one could be made"
    report = Report(label, calls, checked, [*earlier, last], reference=reference)
    if packed and (call := _unpacked(op, *packed)):
        last.inputs = call.inputs()
        script = write_probe_script(call, definitions.returns, last, device, plugin, seconds)
        if script and fails(script, by_ending=True, limit=seconds + LIMIT):
            last.script = script
        elif script:
            last.no_script = "made alone in a new process, the call returns"
    report.notes.append("The program ended there, so this report lists only divergences.")
    return report
