"""Probes for errors that stay within rounding in the program's own calls.

One is a bias. The other is a wrong epsilon, which matters only when the values are small.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from devicehub.parity.calls import devices
from devicehub.parity.calls.call import Call, unobserved
from devicehub.parity.calls.check import Comparison, Finding, Standard, check, compare
from devicehub.parity.report.findings import Divergence
from devicehub.parity.reproduce.shrinking import crop, on_random_numbers
from devicehub.verdict import Verdict, bias, traits
from devicehub.verdict.reference import find_reference
from devicehub.verdict.tensors import identical

#: Suspicions of each operator, and the bytes of each that are kept until the end of the run.
MOST_SUSPICIONS = 3
LARGEST = 1 << 18


@dataclass(frozen=True)
class Suspect:
    """A call to probe. If the probe fails, what ``blame`` gives is completed and reported."""

    call: Call
    device: torch.device
    standard: Standard
    route: str
    blame: Callable[[], Divergence]
    #: The result that seemed biased, and the bias that it may have; None to try small values.
    subject: str | None = None
    allowed: float = 0.0


def _is_composed(suspect: Suspect) -> bool:
    """Of other arithmetic. torch's own composites of a product or a copy only pass it on."""
    operator, decomposed = suspect.call.operator, suspect.route == "decomposed"
    if operator.name in traits.PRECISION_SWITCH or operator.name in traits.MOVES:
        return decomposed and devices.is_plugin(suspect.device)
    return decomposed or operator.is_composed


class SmallErrors:
    def __init__(self) -> None:
        self._tallies: dict[object, bias.Tally] = defaultdict(bias.Tally)
        self._suspects: dict[object, list[Suspect]] = defaultdict(list)

    def note(self, suspect: Suspect, both: Comparison) -> None:
        """Gather the signed errors of a call that was judged right."""
        operator, route = suspect.call.operator, suspect.route
        tied = operator.trusts_forward and not operator.portable
        if operator.name in traits.UP_TO_SIGN:
            return
        if route == "fallback" or suspect.standard.tolerance or tied:
            return
        if "eps" in operator.parameters and not self._suspects[operator.name]:
            self._keep(operator.name, suspect)
        for subject, got, cpu in zip(both.subjects, both.got, both.expected, strict=True):
            if not bias.can_lean(cpu):
                continue
            key = operator.name, subject.partition("[")[0], cpu.dtype
            if len(self._suspects[key]) >= MOST_SUSPICIONS or identical(got, cpu):
                continue
            composed, bits = _is_composed(suspect), suspect.standard.bits
            allowed = bias.allowed_bias(
                cpu.dtype, operator.name, both.args, both.kwargs, bits, composed
            )
            # A small result can make nothing sure, and costs little to look into.
            sure = min(cpu.numel() / 32, bias.SUSPICIOUS)
            if self._tallies[key].add(got, cpu, allowed, composed, sure):
                del self._tallies[key]
                self._keep(
                    key, replace(suspect, subject=subject.partition("[")[0], allowed=allowed)
                )

    def _keep(self, key: object, suspect: Suspect) -> None:
        call = crop(suspect.call, LARGEST) or crop(suspect.call, 64 * LARGEST)
        if call and all(call.inputs() != kept.call.inputs() for kept in self._suspects[key]):
            # What a forward call saved would not fit other inputs.
            call = replace(call, portable=call.operator.trusts_forward)
            blamed = suspect.blame()  # The function holds on to the whole call.
            self._suspects[key].append(replace(suspect, call=call, blame=lambda: blamed))

    def finish(self, blamed: Callable[[str], bool]) -> Iterator[tuple[Suspect, Call, Finding]]:
        """The wrong suspects of operators not yet ``blamed``, each with a call to show it."""
        for suspect in (each for kept in self._suspects.values() for each in kept):
            probe, found = _probe_bias if suspect.subject else _probe_small_values, None
            # A call that either side refuses shows nothing.
            with contextlib.suppress(Exception):
                found = None if blamed(suspect.call.operator.name) else probe(suspect)
            if found:
                yield suspect, *found
        self._suspects.clear()


def _redrawn(call: Call, seed: int) -> Call:
    with unobserved():
        data = [bias.redrawn(m.data, (seed << 8) + i) for i, m in enumerate(call.memories)]
    memories = [
        replace(m, data=new, recipe=None) for m, new in zip(call.memories, data, strict=True)
    ]
    return replace(call, memories=memories)


def _results(suspect: Suspect, call: Call) -> tuple[str, list[torch.Tensor]]:
    """The suspect result's name, and the device's, the CPU's and the reference's values of it."""
    effects = call.run(suspect.device)
    with unobserved():
        both = compare(call, effects, suspect.standard)
        exact = find_reference(suspect.standard.reference)(both.function, both.args, both.kwargs)
    at = [each.partition("[")[0] for each in both.subjects].index(str(suspect.subject))
    return both.subjects[at], [both.got[at], both.expected[at], exact[at]]


def _probe_bias(suspect: Suspect) -> tuple[Call, Finding] | None:
    if not any(bias.can_lean(memory.data) for memory in suspect.call.memories):
        return None
    redrawn = functools.partial(_redrawn, suspect.call)
    elements = _results(suspect, suspect.call)[1][0].numel()
    found = bias.confirm(
        lambda seed: _results(suspect, redrawn(seed))[1], suspect.allowed, elements
    )
    if not found:
        return None
    # Inputs that have a recipe make a shorter script.
    for call in (on_random_numbers(suspect.call), redrawn(found.seed)):
        subject, (got, cpu, _) = _results(suspect, call)
        if float(bias.signed_errors(got, cpu)[found.row].nanmean()) / found.size > 0.75:
            break
    verdict = Verdict("bias", str(found), found.size, element=(found.row,))
    return call, Finding(verdict, subject, got, cpu)


def _probe_small_values(suspect: Suspect) -> tuple[Call, Finding] | None:
    call = suspect.call
    named = call.operator.named(call.args, call.kwargs)
    view, memories = named.get("input") or call.views[0][1], list(call.memories)
    with unobserved():
        data = memories[view.memory].data
        small = (data.double() * named["eps"] ** 0.5 / data.double().std()).to(data.dtype)
    memories[view.memory] = replace(memories[view.memory], data=small, recipe=None)
    call = replace(call, memories=memories)
    effects = call.run(suspect.device)
    with unobserved():
        finding = check(call, effects, suspect.standard)
    if finding.verdict.ok or not small.isfinite().all():
        return None
    message = f"on values small enough for its epsilon to matter, {finding.verdict.message}"
    return call, replace(finding, verdict=replace(finding.verdict, message=message))
