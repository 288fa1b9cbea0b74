"""Runs jobs in forked workers, which inherit torch's databases. A crash or hang costs one case."""

from __future__ import annotations

import collections
import multiprocessing.connection
import time
import warnings
from collections.abc import Generator, Sequence
from dataclasses import replace

import torch

from devicehub.isolation import TICK, Child, ChildEnded, Parent
from devicehub.suite.report.outcome import Outcome, describe
from devicehub.suite.run.case import Target
from devicehub.suite.run.jobs import Job

#: After this many crashes and hangs, the rest of a job is given up, and that is reported.
MOST_DEATHS = 5
#: A worker's last message for a job: go on, or replace it, as its device has stopped working.
FINISHED, BROKEN = "finished", "broken"


class _Worker:
    """Each of its steps is noted as the case's name, and whether the device is at work."""

    def __init__(self, jobs: Sequence[Job], target: Target, parent: Parent) -> None:
        self.jobs, self.parent, self.case = jobs, parent, ""
        self.target = replace(target, on_device=lambda on: parent.begin_step((self.case, on)))

    def serve(self) -> None:
        warnings.simplefilter("ignore")
        # The route of a call is known by thread.
        torch.autograd.set_multithreading_enabled(False)
        while True:
            index, done = self.parent.receive()
            state = self._work(self.jobs[index], done)
            self.parent.end_step()
            self.parent.send(state)

    def _begin(self, case: str) -> None:
        self.case = case
        self.target.on_device(False)

    def _work(self, job: Job, done: set[str]) -> str:
        self._begin(f"{job.name}/start/0")
        clock = time.process_time()
        try:
            for case, outcome in job.run(self.target, self._begin, done):
                works = outcome.kind == "values" or _works(self.target.device)
                before, clock = clock, time.process_time()
                self.parent.send((case, outcome._replace(cpu_seconds=clock - before)))
                if not works:
                    return BROKEN
        except Exception as error:
            self.parent.send((self.case, Outcome("exception", describe(error))))
            return FINISHED if _works(self.target.device) else BROKEN
        return FINISHED


def _works(device: torch.device) -> bool:
    """A failure on a card can leave every later call failing."""
    try:
        torch.accelerator.synchronize()
        torch.empty(1, device=device).cpu()
    except Exception:
        return False
    return True


class Pool:
    def __init__(self, jobs: Sequence[Job], target: Target, timeout: float) -> None:
        self.jobs, self.target, self.timeout = jobs, target, timeout
        self.waiting = collections.deque(range(len(jobs)))
        self.done: dict[int, set[str]] = collections.defaultdict(set)
        self.deaths: collections.Counter[int] = collections.Counter()
        #: Each worker's job.
        self.workers: dict[Child, int] = {}
        self.finished = 0

    def run(self, workers: int) -> Generator[tuple[Job, str, Outcome], None, None]:
        def serve(parent: Parent) -> None:
            _Worker(self.jobs, self.target, parent).serve()

        try:
            while self.waiting or self.workers:
                while self.waiting and len(self.workers) < workers:
                    self._assign(Child(serve, limit=self.timeout))
                multiprocessing.connection.wait([each.connection for each in self.workers], TICK)
                for worker, job in list(self.workers.items()):
                    for case, outcome in self._hear_from(worker, job):
                        yield self.jobs[job], case, outcome
        finally:
            for worker in self.workers:
                worker.stop()

    def _assign(self, worker: Child) -> None:
        self.workers[worker] = job = self.waiting.popleft()
        worker.send((job, self.done[job]))

    def _hear_from(self, worker: Child, job: int) -> list[tuple[str, Outcome]]:
        try:
            message = worker.receive(0)
        except ChildEnded as ending:
            del self.workers[worker]
            return self._report_death(job, worker.step, ending)
        if message == FINISHED:
            self.finished += 1
            del self.done[job]
            self._assign(worker) if self.waiting else self._dismiss(worker)
        elif message == BROKEN:
            self._dismiss(worker)
            self.waiting.appendleft(job)
        elif message:
            self.done[job].add(message[0])
            return [message]
        return []

    def _dismiss(self, worker: Child) -> None:
        del self.workers[worker]
        worker.stop()

    def _report_death(
        self, job: int, step: tuple[str, bool] | None, ending: ChildEnded
    ) -> list[tuple[str, Outcome]]:
        case, on_device = step or (f"{self.jobs[job].name}/start/0", False)
        output = " ".join(ending.output[-300:].split())
        kind, message = "crash", f"{ending.how.capitalize()}. {output}".strip()
        if ending.status is None:
            kind, message = "hang", f"no result in {self.timeout:g} s"
        outcomes = [(case, Outcome(kind, "before the device's turn: " * (not on_device) + message))]
        self.deaths[job] += 1
        if self.deaths[job] < MOST_DEATHS and case not in self.done[job]:
            self.done[job].add(case)
            self.waiting.appendleft(job)
        else:
            self.finished += 1
            given_up = f"the rest was given up after {self.deaths[job]} such failures"
            outcomes.append((f"{self.jobs[job].name}/rest/0", Outcome(kind, given_up)))
        return outcomes
