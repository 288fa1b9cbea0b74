"""Checks calls as they come, live or from a recording, and keeps the report."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from devicehub._core import routing
from devicehub._torch import private
from devicehub._torch.compiling import programs
from devicehub.parity.calls import devices
from devicehub.parity.calls.blame import WrongCall, wrong_kernel
from devicehub.parity.calls.call import Call, Effects, leaves
from devicehub.parity.calls.check import Standard, Uncheckable, check
from devicehub.parity.calls.compiled import CompiledCall, WrongNode
from devicehub.parity.calls.downloads import blocks
from devicehub.parity.calls.history import History, may_be_written_unseen
from devicehub.parity.calls.sites import traced_from
from devicehub.parity.faults import Faults
from devicehub.parity.probes.run_draws import RunDraws
from devicehub.parity.probes.scheduler import Blame, Prober
from devicehub.parity.probes.small_errors import SmallErrors, Suspect
from devicehub.parity.report import Report
from devicehub.parity.report.findings import Divergence, Point, Remark, Site, Step
from devicehub.registry import DEFAULT_REFERENCE
from devicehub.verdict import Tolerance, Verdict, traits
from devicehub.verdict.judging import working_bits
from devicehub.verdict.operators import Operator
from devicehub.verdict.reference import find_reference
from devicehub.verdict.tensors import identical, is_plain


def _family(op: str) -> str:
    return op.partition(".")[0].removesuffix("_")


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
        self.prober, self.history, self.draws = Prober(), History(), RunDraws()
        #: The step that the program is in.
        self.step = Step(1)
        self.fewest_bits = 23
        self._declared = functools.cache(devices.declared_precision)
        self._remarks: dict[tuple[int, str, str, object], Remark] = {}
        #: For each compiled program that has been seen, the faults in it.
        self._programs: dict[int, list[Divergence]] = {}
        self._faults, self._small_errors = Faults(self.report.divergences), SmallErrors()

    def remark(self, remarks: list[Remark], op: str, reason: str, site: Site) -> None:
        key = (id(remarks), op, reason, site.line)
        if key in self._remarks:
            self._remarks[key].count += 1
        elif len(remarks) < 1000:
            self._remarks[key] = Remark(op, reason, site, step=self.step.number)
            remarks.append(self._remarks[key])

    def count(self, operator: Operator, device: torch.device, site: Site) -> str:
        """Note a call that has just been made, and return its route."""
        self.report.calls += 1
        self.report.device = self.report.device or devices.label(device)
        route, reason = routing.last_route() or devices.registered_route(operator, device)
        if route == "fallback":
            self.remark(self.report.fallbacks, operator.name, reason, site)
        return route

    def blame(self, call: Call, device: torch.device, site: Site, route: str) -> Blame:
        """Describes the call that was last counted, on demand, since few calls need that."""
        place = call.operator.name, devices.label(device), self.report.calls, site
        step = self.step.number
        return lambda: Divergence(*place, route=route, inputs=call.inputs(), step=step)

    def _standard_for(self, operator: Operator, device: torch.device) -> Standard:
        bits = working_bits({**self._declared(device), **self._precision}, [operator.name])
        bits = bits or devices.switched_bits(device, operator.family)
        self.fewest_bits = min(self.fewest_bits, bits or 23)
        return replace(self._standard, bits=bits)

    def check(
        self, call: Call, effects: Effects, device: torch.device, site: Site, route: str
    ) -> None:
        report, operator, blame = self.report, call.operator, self.blame(call, device, site, route)
        self._note_first_nan_or_infinity(call, effects, site)
        if operator.name == programs.NAME:
            return self._check_compiled(call, effects, device, site, blame)
        self.prober.note_random(call, device, blame)
        known = self._faults.of(operator.name)
        standard = self._standard_for(operator, device)
        try:
            finding = check(call, effects, replace(standard, known_wrong=bool(known)))
            if not finding.verdict.ok and self._may_be_misled(call, site):
                raise Uncheckable("what its forward call saved may be wrong")
        except Uncheckable as reason:
            self.remark(report.unchecked, operator.name, str(reason), site)
            return
        self._note_verdict(operator.name, finding.verdict, site)
        if finding.verdict.ok:
            if finding.comparison and not known:
                suspect = Suspect(call, device, standard, route, blame)
                self._small_errors.note(suspect, finding.comparison)
        elif known:
            self._faults.repeat(known, operator.name, site)
        else:
            self._add_fault(blame(), WrongCall(call, finding, device, standard))

    def _note_verdict(self, op: str, verdict: Verdict, site: Site) -> None:
        self.report.checked += 1
        self.report.plot(Point(self.report.calls, op, verdict.error, not verdict.ok, site))
        self.step.error = max(self.step.error or 0.0, verdict.error)
        self.step.fault |= not verdict.ok

    def _check_compiled(
        self, call: Call, effects: Effects, device: torch.device, site: Site, blame: Blame
    ) -> None:
        """A graph's rounding can hide a small fault, so a new graph's nodes are checked too."""
        compiled, number = CompiledCall(call, device, self._standard_for), call.args[1]
        is_new, causes = number not in self._programs, self._programs.setdefault(number, [])
        try:
            if is_new:
                self._blame_nodes(compiled.wrong_alone(), causes, blame)
            finding = compiled.check(effects)
            if not (finding.verdict.ok or is_new):
                for cause in causes:
                    self._faults.repeat(cause, cause.op, site)
            if not (finding.verdict.ok or causes):
                wrong = [*compiled.wrong_alone()] or [*filter(None, [compiled.wrong_together()])]
                self._blame_nodes(wrong, causes, blame)
            if not (finding.verdict.ok or causes):
                causes.append(self._faults.add_compiled(blame(), finding, "compiled as a whole"))
        except Uncheckable as reason:
            return self.remark(self.report.unchecked, programs.NAME, str(reason), site)
        self._note_verdict(programs.NAME, finding.verdict, site)

    def _blame_nodes(
        self, nodes: Iterable[WrongNode], causes: list[Divergence], blame: Blame
    ) -> None:
        for wrong in nodes:
            found = replace(blame(), op=wrong.op, inputs=wrong.call.inputs() if wrong.call else [])
            found.site, self.step.fault = traced_from(found.site, wrong.place), True
            if cause := self._faults.of(wrong.op):
                self._faults.repeat(cause, wrong.op, found.site)
            cause = cause or self._faults.add_compiled(found, wrong.finding, wrong.context)
            causes += [cause] * (cause not in causes)

    def _add_fault(self, divergence: Divergence, wrong: WrongCall) -> None:
        """A decomposition is only as right as the kernels in it, so one of those gets the blame."""
        outer = divergence.op
        # The core counts no decomposition where torch's own composite calls the kernels.
        decomposed = divergence.route == "decomposed" or wrong.call.operator.composite_key
        if (
            decomposed
            and devices.is_plugin(wrong.device)
            and (inner := wrong_kernel(wrong, self._standard_for))
            # torch may serve an operator through its ``out=`` form, which is the same kernel.
            and _family(inner.call.operator.name) != _family(outer)
        ):
            wrong = inner
            divergence = replace(
                divergence, op=wrong.call.operator.name, route="native", inside=outer
            )
        if known := self._faults.of(divergence.op):
            self._faults.repeat(known, outer, divergence.site)
        else:
            self._faults.add(divergence, wrong)

    def check_inputs(
        self, call: Call, live: list[torch.Tensor], device: torch.device, site: Site
    ) -> None:
        """Before a call: its inputs must be as the calls that wrote them left them."""
        operator = call.operator
        # What is only written over may have been freed and allocated again, as FSDP does.
        overwrites = operator.has_out or not operator.builtin or operator.name in traits.MOVES
        unread = call.writable if overwrites else set()
        for position, (tensor, memory) in enumerate(zip(live, call.memories, strict=True)):
            if (
                position in unread
                or memory.on_host
                or not (change := self.history.change(tensor, memory.data))
            ):
                continue
            op, name = call.operator.name, next(n for n, v in call.views if v.memory == position)
            if may_be_written_unseen(change, devices.is_plugin(device)):
                self.remark(self.report.unchecked, op, f"{name} was written outside any call", site)
                continue
            causes = [self._faults.of(each.op) for each in change.suspects]
            if known := next(filter(None, [*causes, self._faults.of("changed")]), None):
                self._faults.repeat(known, known.op, site)
                continue
            suspects = "; ".join(map(str, change.suspects)) or "no call came between"
            message = f"it has changed since {change.write} wrote it. Suspects: {suspects}"
            blamed = replace(
                self.blame(call, device, site, "native")(), kind="changed", output=name
            )
            blamed.index, blamed.message = blamed.index + 1, message
            blamed.no_script = "the fault depends on where the program's tensors lay in memory"
            if change.suspects:
                first = change.suspects[0]
                blamed = replace(blamed, op=first.op, site=first.site, index=first.index, inputs=[])
                blamed.output = f"{name} of {op} at {site}"
            self._faults.add(blamed)
            self.step.fault = True

    def trusted(self, call: Call, live: list[torch.Tensor], repeats: int) -> set[int]:
        """The inputs that need no second download: a change would show when they are next read.

        Now and then they get one all the same, since only that gives the fault a script.
        """
        if repeats % 16 == 1 or not call.operator.builtin:
            return set()
        return {i for i, tensor in enumerate(live) if self.history.is_known(tensor)} - call.writable

    def note_writes(
        self, call: Call, live: list[torch.Tensor], result: Any, effects: Effects, site: Site
    ) -> None:
        written = [
            (live[position], after)
            for position, (memory, after) in enumerate(
                zip(call.memories, effects.buffers, strict=True)
            )
            if position in call.writable or (is_plain(after) and not identical(memory.data, after))
        ]
        for tensor, after in [*written, *zip(leaves(result), effects.fresh, strict=True)]:
            if after is not None:
                self.history.note(tensor, after, self.report.calls, call.operator.name, site)

    def _may_be_misled(self, call: Call, site: Site) -> bool:
        """The reference computes saved values afresh, where the device has to trust them."""
        trusts = call.operator.trusts_forward and not call.portable and site.phase == "backward"
        kind = "attention" if "attention" in call.operator.name else "batch_norm"
        # Its own forward call may be wrong, or another may have written over what that saved.
        forward = (each for each in self.report.divergences if each.site.phase == "forward")
        return trusts and any(kind in d.op or not d.output.startswith("result") for d in forward)

    def _note_first_nan_or_infinity(self, call: Call, effects: Effects, site: Site) -> None:
        report = self.report
        views = call.views
        results = effects.results[: 1 if call.operator.definition else call.operator.public_results]
        if results and results[0] is None:
            results += [v.of(effects.buffers) for name, v in views if call.operator.writes(name)]
        made = {kind for kind in _oddities(results) if not getattr(report, f"first_{kind}")}
        if made:
            before = [memory.data for memory in call.memories]
            given = [view.of(before) for _, view in views]
            for kind in made - _oddities([*given, *leaves([call.args, *call.kwargs.values()])]):
                reason = f"call {report.calls} made it from inputs that had none"
                setattr(
                    report,
                    f"first_{kind}",
                    Remark(call.operator.name, reason, site, step=self.step.number),
                )

    def finish(self, scripts: bool = True) -> None:
        """Probe and shrink calls. That runs kernels, so it waits until the user's code is done."""
        faults = self._faults
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for divergence in list(self.prober.finish(faults.divergences)):
                faults.add(divergence)
            for divergence in self.draws.finish():
                if not faults.of(divergence.op):
                    faults.add(divergence)
            for suspect, call, finding in self._small_errors.finish(lambda op: bool(faults.of(op))):
                self._add_fault(
                    suspect.blame(), WrongCall(call, finding, suspect.device, suspect.standard)
                )
            faults.finish(self.report.calls, scripts)
        blocks.release()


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
