"""The runtime contract: what a device owes a program besides right operators."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from devicehub._core import routing
from devicehub.suite.contract import (
    allocator,
    cards,
    copies,
    formats,
    generator,
    process,
    saving,
    sparse,
    streams,
)
from devicehub.suite.contract.asserts import CLAUSES, Inapplicable, Violation
from devicehub.suite.report.outcome import Outcome, describe
from devicehub.suite.run.case import Target
from devicehub.suite.run.jobs import seed
from devicehub.suite.selection import NO_DTYPE, Selection

CHECK = "contract"
PARTS = (allocator, cards, copies, formats, generator, process, saving, sparse, streams)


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
            case = f"{self.name}/{CHECK}/{name}"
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


def jobs(selection: Selection) -> list[ContractJob]:
    names = [part.__name__ for part in PARTS]
    return [ContractJob(f"runtime.{n.rpartition('.')[2]}", CLAUSES[n], selection) for n in names]
