"""Turns a selection into jobs."""

from __future__ import annotations

import contextlib
import difflib
import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch

from devicehub import _bridge
from devicehub._core.activation import ActivePlugin
from devicehub._torch.private import TorchDispatchMode
from devicehub.suite import contract
from devicehub.suite.run.jobs import CONTRACT, ContractJob, Job, SubjectJob
from devicehub.suite.samples import cuda_calls, databases, extras
from devicehub.suite.samples.checks import Check, all_checks
from devicehub.suite.samples.sample import Subject
from devicehub.suite.selection import DTYPES, Selection, UsageError, matcher
from devicehub.verdict.tensors import dtype_name

TRACED_SAMPLES = 6


def jobs_for(plugin: ActivePlugin, selection: Selection) -> list[Job]:
    subjects = [*databases.subjects(), *extras.subjects(), *cuda_calls.subjects()]
    checks = all_checks(plugin.formats)
    clauses = [ContractJob(*each, selection) for each in contract.SUBJECTS.items()]
    known = [*(check.name for check in checks), CONTRACT]
    for pattern in selection.checks:
        if not any(map(matcher([pattern]).match, known)):
            raise UsageError(f"No check is named {pattern}; there are {', '.join(known)}.")

    names = [*(subject.name for subject in subjects), *(job.subject for job in clauses)]
    chosen = set() if selection.subjects else set(names)
    for wanted in selection.subjects:
        chosen |= _find(wanted, names, subjects, checks)

    declared = plugin.conformance.dtypes
    if declared is None:  # The core makes up for a missing int64.
        declared = [getattr(torch, name) for name in DTYPES]
        declared = [
            each for each in declared if each == torch.int64 or not _bridge.is_missing(each)
        ]
    offered = [dtype_name(dtype) for dtype in declared]
    if lacking := [dtype for dtype in selection.dtypes if dtype not in offered]:
        raise UsageError(f"{plugin.name} declares only {', '.join(offered)}, not {lacking[0]}.")
    dtypes = [getattr(torch, d) for d in selection.dtypes or DTYPES if d in offered]
    checks = [check for check in checks if selection.has_check(check.name)]

    jobs: list[Job] = []
    if selection.has_check(CONTRACT) and not selection.dtypes:
        jobs += [job for job in clauses if job.subject in chosen]
    for subject in subjects:
        if subject.name in chosen and checks:
            jobs += [SubjectJob(subject, d, checks, selection) for d in _dtypes(subject, dtypes)]
    return [job for job in jobs if selection.reaches(job.name)]


def _dtypes(subject: Subject, dtypes: Sequence[torch.dtype]) -> list[torch.dtype]:
    """An operator is also tried in dtypes that the CPU refuses, if it runs there at all."""
    tries_others = subject.source == "opinfo" and torch.float32 in subject.dtypes
    return [dtype for dtype in dtypes if tries_others or dtype in subject.dtypes]


def _find(
    wanted: str, names: Collection[str], subjects: Sequence[Subject], checks: Sequence[Check]
) -> set[str]:
    # As a program or docs/operators.md writes it. A few subjects do start with "torch.".
    short = re.sub(r"^F\.", "nn.functional.", wanted.removeprefix("torch."))
    found = set(filter(matcher([wanted, short]).match, names))
    bare = wanted.removeprefix("aten::").partition(".")[0] if "::" in wanted else short
    if "::" in wanted or not found:
        spellings = {bare, bare.removesuffix("_")}
        found = {each.name for each in subjects if spellings & {each.name, *each.aliases}}
    if not found and "::" in wanted and hasattr(torch.ops.aten, bare):
        found = {subject.name for subject in subjects if bare in _operators(subject, checks)}
    if not found:
        close = difflib.get_close_matches(bare, names, n=3)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise UsageError(f"Nothing in the suite is named {wanted}, or calls it.{hint}")
    return found


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def _operators(subject: Subject, checks: Sequence[Check]) -> set[str]:
    """The operators that a few of its samples call on the CPU, forward and backward."""
    tracer = _Tracer()
    backward = torch.float32 in subject.backward_dtypes
    check = next(check for check in checks if check.name == "backward")
    with contextlib.suppress(Exception):
        for sample in itertools.islice(subject.samples(torch.float32, backward), TRACED_SAMPLES):
            call = (backward and check.derive(subject, sample)) or sample
            with contextlib.suppress(Exception), tracer:
                call.run(call.leaves)
    return tracer.names
