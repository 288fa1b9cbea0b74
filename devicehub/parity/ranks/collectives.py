"""Holds what each rank received from a collective against what the ranks sent."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy
import torch

from devicehub.parity.ranks.log import Collective, Piece
from devicehub.parity.report.findings import Divergence, Findings, Remark

REDUCTIONS: dict[str, Callable[..., Any]] = {
    "SUM": numpy.sum,
    "AVG": numpy.mean,
    "PRODUCT": numpy.prod,
    "MIN": numpy.min,
    "MAX": numpy.max,
}
NO_SCRIPT = "it takes several processes"


def _for(pieces: list[Piece], member: int) -> Piece:
    return pieces[member if len(pieces) > 1 else 0]


def _reduces_to(got: Piece, terms: list[Piece], reduction: str) -> bool:
    """Each addition may round, in the tensors' own dtype."""
    values = numpy.stack([term.values for term in terms])
    if not got.dtype.is_floating_point:
        wrapped = torch.from_numpy(REDUCTIONS[reduction](values, 0)).to(got.dtype)
        return bool((got.values == wrapped.long().numpy()).all())
    limits = torch.finfo(got.dtype)
    with numpy.errstate(all="ignore"):
        exact, size = (REDUCTIONS[reduction](each, 0) for each in (values, abs(values)))
        rounds = reduction not in ("MIN", "MAX")
        allowed = rounds * len(terms) * limits.eps * (size + limits.smallest_normal)
        return bool(
            ((abs(got.values - exact) <= allowed) | ~(abs(values).sum(0) < limits.max)).all()
        )


def _wrong_receipt(receiver: Collective, group: list[Collective]) -> str | None:
    """What is wrong with what one rank received. ``group`` has every rank's part, in order."""
    root, member = receiver.root, receiver.member
    if receiver.reduction:
        if root not in (None, member):
            return None
        (got,), terms = receiver.received, [_for(each.sent, member) for each in group]
        reduces_to = functools.partial(_reduces_to, got, reduction=receiver.reduction)
        if {term.count for term in terms} != {got.count}:
            return f"the ranks sent different numbers of values: {[term.count for term in terms]}"
        if not reduces_to(terms):
            left_out = [
                f", but that without rank {rank}'s"
                for position, rank in enumerate(receiver.ranks)
                if len(terms) > 1 and reduces_to(terms[:position] + terms[position + 1 :])
            ]
            return (
                f"it is not the {receiver.reduction} of what the ranks sent{''.join(left_out[:1])}"
            )
        if "allreduce" in receiver.op and got.checksum != group[0].received[0].checksum:
            return f"it differs from what rank {receiver.ranks[0]} received"
        return None
    senders = [group[root]] if root is not None and "gather" not in receiver.op else group
    for got, sender in zip(receiver.received, senders, strict=False):
        if got.checksum != _for(sender.sent, member).checksum:
            return f"it is not what rank {sender.ranks[sender.member]} sent"
    return None


def _obstacle(group: list[Collective]) -> str | None:
    first = group[0]
    if [part.member for part in group] != list(range(len(first.ranks))):
        return "some rank did not check it, was killed, or is on another machine"
    whole_average = first.reduction == "AVG" and not first.sent[0].dtype.is_floating_point
    if whole_average or first.reduction not in (None, *REDUCTIONS):
        return f"its reduction is {first.reduction}"
    return None


def check_collectives(parts: list[Collective], report: Findings) -> None:
    """Reports each wrong collective, at the first rank that received something wrong."""
    groups: dict[object, list[Collective]] = defaultdict(list)
    for part in parts:
        groups[part.key, part.op].append(part)
    for group in groups.values():
        group.sort(key=lambda part: part.member)
        first = group[0]
        if obstacle := _obstacle(group):
            calls = len(group) * first.starts_a_call
            report.checked -= calls
            report.unchecked.append(Remark(first.op, obstacle, first.site, calls))
            continue
        for part in group:
            if message := _wrong_receipt(part, group):
                place = part.op, report.device, part.index, part.site
                found = Divergence(*place, "collective", "what it received", message)
                found.step, found.rank = part.step, part.ranks[part.member]
                found.no_script = NO_SCRIPT
                report.divergences.append(found)
                break
