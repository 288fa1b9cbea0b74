"""A job is one subject in one dtype. This goes through its cases, inside a worker."""

from __future__ import annotations

import functools
import itertools
import random
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy
import torch

from devicehub._core import routing
from devicehub.suite.contract.asserts import Inapplicable, Violation
from devicehub.suite.report.outcome import Outcome, describe
from devicehub.suite.run.case import Biases, Case, Target
from devicehub.suite.samples.checks import Check
from devicehub.suite.samples.sample import Sample, Subject
from devicehub.suite.selection import EVERY, NO_DTYPE, Selection
from devicehub.verdict import traits
from devicehub.verdict.tensors import HALVES, dtype_name

#: Stands for the check in the name of a clause's case.
CONTRACT = "contract"
#: A check gives up on a subject after this many samples that the CPU refuses to be tested on.
MOST_MISSES = 24
#: What even a quick run tries once, as float32 cannot show it: narrow sums, narrow rounding and
#: narrow integers.
ALWAYS = {
    *itertools.product(HALVES, ("backward", "subnormal", "large-mean", "digits")),
    (torch.float16, "large"),
    (torch.int64, "scaled"),
}


class Job(Protocol):
    @property
    def name(self) -> str:
        """``subject/dtype``."""

    @property
    def source(self) -> str: ...

    def run(
        self, target: Target, begin: Callable[[str], None], done: Collection[str]
    ) -> Iterator[tuple[str, Outcome]]:
        """Sample ``begin`` before each case. Those in ``done`` ran in a worker that has died."""


def seed(name: str) -> int:
    """Values depend on names alone, so that a case is the same in every run."""
    number = zlib.crc32(name.encode())
    torch.default_generator.manual_seed(number)
    return number


@dataclass(frozen=True)
class SubjectJob:
    subject: Subject
    dtype: torch.dtype
    checks: Sequence[Check]
    selection: Selection

    @property
    def name(self) -> str:
        return f"{self.subject.name}/{dtype_name(self.dtype)}"

    @property
    def source(self) -> str:
        return self.subject.source

    def run(
        self, target: Target, begin: Callable[[str], None], done: Collection[str]
    ) -> Iterator[tuple[str, Outcome]]:
        samples = functools.cache(self._samples)
        explained: set[tuple[str, str]] = set()
        biases = Biases()
        for check in self.checks:
            quota, misses = self._quota(check), 0
            if not quota or not self.selection.reaches(f"{self.name}/{check.name}"):
                continue
            begin(f"{self.name}/{check.name}/samples")
            for index, sample in samples(check.samples):
                case = f"{self.name}/{check.name}/{index}"
                if not quota or (misses >= MOST_MISSES and quota < MOST_MISSES):
                    break
                if case in done:
                    quota -= 1
                    continue
                if not self.selection.reaches(case) or self._is_too_big(check, sample):
                    continue
                begin(case)
                seed(case)
                if (call := check.derive(self.subject, sample)) is None:
                    continue
                if self.selection.compiled:
                    call = replace(call, compiled=True)
                tried = Case(target, self.subject, call, biases)
                if (outcome := tried.outcome()) is None:
                    misses += 1
                    continue
                computed_on_cpu = outcome.route == "fallback" and outcome.kind != "error"
                if computed_on_cpu and (check.samples, outcome.reason) not in explained:
                    explained.add((check.samples, outcome.reason))
                    outcome = outcome._replace(fallbacks=tuple(tried.routes().reasons.items()))
                quota -= 1
                yield case, outcome

    def _is_too_big(self, check: Check, sample: Sample) -> bool:
        if check.name in ("forward", "backward", "error"):
            return False
        return sum(t.numel() for t in sample.operands.values()) > self.selection.quotas.elements

    def _quota(self, check: Check) -> int:
        quotas, other = self.selection.quotas, self.dtype != torch.float32
        unchanged = check.name in ("forward", "backward", "error")
        if other and not quotas.keeps(self.name):
            return 0
        if not unchanged and not quotas.keeps(f"{self.name}/{check.name}"):
            return 0
        if self.subject.fixed:
            if check.name == "backward":
                return quotas.backward[0] * (self.dtype in self.subject.backward_dtypes)
            return quotas.forward[0] * (check.name in ("forward", "strided", "other-card"))
        if check.samples == "errors":
            return 0 if other else quotas.errors
        if self.dtype not in self.subject.dtypes:
            # The device is to refuse it too, or else be right.
            return int(check.name == "forward")
        if check.samples == "backward" and self.dtype not in self.subject.backward_dtypes:
            return 0
        if self.subject.thorough and quotas.thinning == 1 and check.name in ("forward", "backward"):
            quota = EVERY
        elif (
            self.dtype in HALVES
            and self.subject.name in traits.TRAINS
            and check.name in ("forward", "backward")
        ):
            quota = max(getattr(quotas, check.name))
        elif check.every:
            quota = 0 if other else EVERY
        elif check.synthetic:
            quota = quotas.synthetic[other]
        else:
            quota = getattr(quotas, check.name, quotas.variant)[other]
        if check.name.endswith("many-calls") and self.subject.name in traits.TRAINS:
            # Its samples may go to different kernels.
            return max(quota, 3 if self.dtype in (torch.float32, *HALVES) else 0)
        return quota or int((self.dtype, check.name) in ALWAYS)

    def _samples(self, kind: str) -> list[tuple[int, Sample]]:
        """In the order in which to choose them: at random, but trivial ones last."""
        number = seed(f"{self.name}/{kind}")
        random.seed(number)
        numpy.random.seed(number)
        limit = (
            None
            if self.dtype == torch.float32 or self.subject.thorough
            else self.selection.quotas.generated
        )
        supported = self.dtype in self.subject.dtypes
        samples: list[Sample] = []
        try:
            if kind == "errors":
                samples += self.subject.errors()
            else:
                generated = self.subject.samples(self.dtype, kind == "backward")
                samples += itertools.islice(generated, limit if supported else 8)
        except Exception:
            # Generators compute on the CPU too, and the CPU lacks some dtypes.
            if supported and self.dtype == torch.float32:
                raise
        numbered = list(enumerate(samples))
        random.Random(number).shuffle(numbered)
        return sorted(numbered, key=lambda each: _is_trivial(each[1]))


def _is_trivial(call: Sample) -> bool:
    return call.first is not None and call.first.numel() < 2


@dataclass(frozen=True)
class ContractJob:
    subject: str
    clauses: Mapping[str, Callable[..., None]]
    selection: Selection
    source: str = "runtime"

    @property
    def name(self) -> str:
        return f"{self.subject}/{NO_DTYPE}"

    def run(
        self, target: Target, begin: Callable[[str], None], done: Collection[str]
    ) -> Iterator[tuple[str, Outcome]]:
        for name, clause in self.clauses.items():
            case = f"{self.name}/{CONTRACT}/{name}"
            if case in done or not self.selection.reaches(case):
                continue
            begin(case)
            seed(case)
            target.on_device(True)
            outcome = Outcome("values")
            with routing.routes() as routes:
                try:
                    clause(target.device)
                except Inapplicable:
                    continue
                except Violation as violation:
                    outcome = Outcome("contract", str(violation))
                except Exception as error:
                    outcome = Outcome("exception", describe(error))
            taken = [route for route in routing.ROUTES if getattr(routes, route)]
            fallbacks = tuple(routes.reasons.items())
            yield case, outcome._replace(route=["view", *taken][-1], fallbacks=fallbacks)
