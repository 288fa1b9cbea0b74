"""Keeps the faults of a run, one for each cause, and gives each a script that was seen to fail."""

from __future__ import annotations

import functools
from dataclasses import replace

from devicehub.parity.calls.blame import WrongCall
from devicehub.parity.calls.call import Call, unobserved
from devicehub.parity.calls.check import Finding, check, require_valid
from devicehub.parity.report.findings import Divergence, Site
from devicehub.parity.reproduce import trying
from devicehub.parity.reproduce.scripts import write_script
from devicehub.parity.reproduce.shrinking import shrink

#: Each script holds on to a call's inputs until the end of the run.
MOST_SCRIPTS = 8
MOST_SITES = 20
#: Of one call in a script, for a fault that comes only after earlier calls.
MOST_REPEATS = 20_000


def cause(op: str) -> str:
    """An operator's overloads and its in-place form are taken to share a kernel."""
    return op.partition(".")[0].removesuffix("_")


def _with_finding(divergence: Divergence, finding: Finding) -> Divergence:
    verdict = finding.verdict
    divergence = replace(divergence, kind=verdict.kind, output=finding.subject)
    divergence.message, divergence.error = verdict.message, abs(verdict.error)
    divergence.cpu_error = verdict.cpu_error
    return divergence


class Faults:
    def __init__(self, divergences: list[Divergence]) -> None:
        self.divergences = divergences
        self._by_cause: dict[str, Divergence] = {}
        self._wrong_calls: list[tuple[Divergence, WrongCall]] = []

    def of(self, op: str) -> Divergence | None:
        return self._by_cause.get(cause(op))

    def repeat(self, divergence: Divergence, op: str, site: Site) -> None:
        """A call of ``op`` has gone wrong by a cause that is known."""
        self._by_cause[cause(op)] = divergence
        divergence.count += 1
        sites = divergence.other_sites
        lines = {(each.line, each.phase) for each in (divergence.site, *sites)}
        if len(sites) < MOST_SITES and (site.line, site.phase) not in lines:
            sites.append(site)

    def add(self, divergence: Divergence, wrong: WrongCall | None = None) -> Divergence:
        if wrong:
            divergence = replace(
                _with_finding(divergence, wrong.finding), inputs=wrong.call.inputs()
            )
            if len(self._wrong_calls) < MOST_SCRIPTS:
                self._wrong_calls.append((divergence, wrong))
            else:
                divergence.no_script = f"only the first {MOST_SCRIPTS} faults get one"
        self.divergences.append(divergence)
        for op in filter(None, (divergence.op, divergence.inside)):
            # Any operator may come upon a changed tensor, or be the step that comes too early.
            key = divergence.kind if divergence.kind in ("changed", "order") else cause(op)
            self._by_cause.setdefault(key, divergence)
        return divergence

    def add_compiled(self, divergence: Divergence, finding: Finding, context: str) -> Divergence:
        divergence = _with_finding(divergence, finding)
        divergence.route, divergence.output = "compiled", f"{divergence.output} ({context})"
        divergence.no_script = "a script would call the kernel, and not the compiler"
        return self.add(divergence)

    def finish(self, calls: int, scripts: bool) -> None:
        """Shrinking runs kernels, so it waits until the user's code is done."""
        for divergence in self.divergences:
            if not scripts:
                divergence.script, divergence.no_script = None, "none was asked for"
            elif divergence.script and not trying.fails(divergence.script):
                divergence.script = None
                divergence.no_script = "the probe failed here, but not in a new process"
        while scripts and self._wrong_calls:
            _reproduce(*self._wrong_calls.pop(), calls)
        self.divergences.sort(key=lambda divergence: divergence.index)


def _reproduce(divergence: Divergence, wrong: WrongCall, calls: int) -> None:
    whole = wrong.call, wrong.finding
    # No part of these would show the same thing.
    tied = wrong.call.operator.trusts_forward and not wrong.call.operator.portable
    smallest = (
        whole
        if tied or wrong.finding.verdict.kind == "bias"
        else shrink(wrong.call, functools.partial(_fails, wrong))
    )
    repeats = min(2 * calls, MOST_REPEATS, (4 << 30) // max(wrong.call.size, 1))
    attempts = [(smallest, 1), (smallest is not whole and whole, 1), (smallest or whole, repeats)]
    divergence.no_script = "its inputs are too large, or of a kind that cannot be written out"
    for shown, count in attempts:
        with unobserved():
            script = shown and write_script(*shown, divergence, wrong.device, count)
        # On the CPU only a mode of this process can be at fault, and no other process has that.
        if script and (bool(smallest) if wrong.device.type == "cpu" else trying.fails(script)):
            divergence.script, divergence.no_script = script, ""
            return
        if script:
            divergence.no_script = (
                f"in a new process the call is right, even {count} times in a row, so the fault "
                "depends on other calls, on timing or on the process"
            )


def _fails(wrong: WrongCall, call: Call) -> Finding | None:
    invalid = wrong.finding.verdict.kind == "accepted"
    try:
        if not invalid:
            with unobserved():
                require_valid(call)
        effects = call.run(wrong.device)
        with unobserved():
            finding = check(call, effects, wrong.standard)
    except Exception:
        # Most of what the shrinker tries is no valid call at all.
        return None
    same_kind = invalid == (finding.verdict.kind == "accepted")
    return finding if same_kind and not finding.verdict.ok else None
