"""Checks calls as they come, live or from a recording, and keeps the report."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from devicehub._core import routing
from devicehub._torch import private
from devicehub.parity.calls import devices
from devicehub.parity.calls.call import Call, Effects, leaves, unobserved
from devicehub.parity.calls.check import Finding, Standard, Uncheckable, check, require_valid
from devicehub.parity.calls.downloads import blocks
from devicehub.parity.probes.scheduler import Prober
from devicehub.parity.report import Report
from devicehub.parity.report.findings import Divergence, Point, Remark, Site
from devicehub.parity.reproduce.scripts import write_script
from devicehub.parity.reproduce.shrinking import shrink
from devicehub.registry import DEFAULT_REFERENCE
from devicehub.verdict import Tolerance
from devicehub.verdict.judging import working_bits
from devicehub.verdict.operators import Operator
from devicehub.verdict.reference import find_reference
from devicehub.verdict.tensors import is_plain

#: Each script holds on to a call's inputs until the end of the run.
MOST_SCRIPTS = 8


class Session:
    def __init__(
        self,
        rtol: float | None = None,
        atol: float | None = None,
        precision: Mapping[str, int] | None = None,
        reference: str = DEFAULT_REFERENCE,
    ) -> None:
        given = rtol is not None or atol is not None
        self._standard = Standard(reference, Tolerance(rtol or 0.0, atol or 0.0) if given else None)
        self._precision = dict(precision or {})
        for name, bits in self._precision.items():
            if "::" not in name or not (isinstance(bits, int) and 1 <= bits <= 23):
                raise ValueError(
                    'precision maps operators to 1 to 23 mantissa bits, as in {"aten::mm": 10}, '
                    f"not {name!r} to {bits!r}"
                )
        private.require("The judge", "Parity")
        find_reference(reference)
        self.report = Report(reference=reference)
        self.prober = Prober()
        #: Whether any result has differed from the CPU's in a single bit.
        self.rounded = False
        self.fewest_bits = 23
        self._declared = functools.cache(devices.declared_precision)
        self._remarks: dict[tuple[int, str, str, object], Remark] = {}
        self._divergences: dict[tuple[str, object, str], Divergence] = {}
        self._to_reproduce: list[tuple[Divergence, Call, Finding, torch.device, Standard]] = []

    def remark(self, remarks: list[Remark], op: str, reason: str, site: Site) -> None:
        key = (id(remarks), op, reason, site.line)
        if key in self._remarks:
            self._remarks[key].count += 1
        elif len(remarks) < 1000:
            self._remarks[key] = Remark(op, reason, site)
            remarks.append(self._remarks[key])

    def count(self, operator: Operator, device: torch.device, site: Site) -> str:
        """Note a call that has just been made, and return its route."""
        self.report.calls += 1
        self.report.device = self.report.device or devices.label(device)
        route, reason = routing.last_route() or devices.registered_route(operator, device)
        if route == "fallback":
            self.remark(self.report.fallbacks, operator.name, reason, site)
        return route

    def check(
        self, call: Call, effects: Effects, device: torch.device, site: Site, route: str
    ) -> None:
        report, operator = self.report, call.operator
        self._note_first_nan_or_infinity(call, effects, site)
        self.prober.note_random(call, device, site, route, report.calls)
        precision = {**self._declared(device), **self._precision}
        bits = working_bits(precision, [operator.name])
        bits = bits or devices.switched_bits(device, operator.family)
        self.fewest_bits = min(self.fewest_bits, bits or 23)
        standard = replace(self._standard, bits=bits)
        try:
            finding = check(call, effects, standard)
            if not finding.verdict.ok and self._may_be_misled(call, site):
                raise Uncheckable("what its forward call saved may be wrong")
        except Uncheckable as reason:
            self.remark(report.unchecked, operator.name, str(reason), site)
            return
        verdict = finding.verdict
        report.checked += 1
        self.rounded |= verdict.kind != "same"
        report.plot(Point(report.calls, operator.name, verdict.error, not verdict.ok, site))
        if verdict.ok:
            return
        key = (operator.name, site.line, site.phase)
        if key in self._divergences:
            self._divergences[key].count += 1
            return
        self._divergences[key] = divergence = Divergence(
            op=operator.name,
            device=devices.label(device),
            index=report.calls,
            site=site,
            kind=verdict.kind,
            output=finding.subject,
            message=verdict.message,
            error=verdict.error,
            cpu_error=verdict.cpu_error,
            route=route,
            inputs=call.inputs(),
        )
        report.divergences.append(divergence)
        new = all(earlier.op != operator.name for earlier, *_ in self._to_reproduce)
        if new and len(self._to_reproduce) < MOST_SCRIPTS:
            self._to_reproduce.append((divergence, call, finding, device, standard))

    def _may_be_misled(self, call: Call, site: Site) -> bool:
        """The reference computes saved values afresh, where the device has to trust them."""
        trusts = call.operator.trusts_forward and not call.portable and site.phase == "backward"
        return trusts and any(d.site.phase == "forward" for d in self.report.divergences)

    def _note_first_nan_or_infinity(self, call: Call, effects: Effects, site: Site) -> None:
        report = self.report
        views = call.views
        results = effects.results[: call.operator.public_results]
        if results and results[0] is None:
            results += [v.of(effects.buffers) for name, v in views if call.operator.writes(name)]
        made = {kind for kind in _oddities(results) if not getattr(report, f"first_{kind}")}
        if made:
            before = [memory.data for memory in call.memories]
            given = [view.of(before) for _, view in views]
            for kind in made - _oddities([*given, *leaves([call.args, *call.kwargs.values()])]):
                reason = f"call {report.calls} made it from inputs that had none"
                setattr(report, f"first_{kind}", Remark(call.operator.name, reason, site))

    def finish(self) -> None:
        """Probe and shrink calls. That runs kernels, so it waits until the user's code is done."""
        divergences = self.report.divergences
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            divergences += list(self.prober.finish(divergences))
        divergences.sort(key=lambda divergence: divergence.index)
        while self._to_reproduce:
            divergence, call, finding, device, standard = self._to_reproduce.pop()
            fails = functools.partial(
                self._fails, device, standard, finding.verdict.kind == "accepted"
            )
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                smallest = shrink(call, fails)
            divergence.reproduced = smallest is not None
            with unobserved():
                divergence.script = write_script(*(smallest or (call, finding)), divergence, device)
        blocks.release()

    def _fails(
        self, device: torch.device, standard: Standard, invalid: bool, call: Call
    ) -> Finding | None:
        try:
            if not invalid:
                with unobserved():
                    require_valid(call)
            effects = call.run(device)
            with unobserved():
                finding = check(call, effects, standard)
        except Exception:
            # Most of what the shrinker tries is no valid call at all.
            return None
        same_kind = invalid == (finding.verdict.kind == "accepted")
        return finding if same_kind and not finding.verdict.ok else None


def _oddities(values: list[Any]) -> set[str]:
    found = set()
    for value in values:
        if isinstance(value, torch.Tensor):
            if not (value.is_floating_point() and is_plain(value) and value.element_size() > 1):
                continue
            # A sum is the cheapest look. It can overflow, so it only says when to look closer.
            if not math.isfinite(value.sum()):
                found |= {"nan"} if value.isnan().any() else set()
                found |= {"infinity"} if value.isinf().any() else set()
        elif isinstance(value, float) and not math.isfinite(value):
            found.add("nan" if math.isnan(value) else "infinity")
    return found
