"""Runs jobs in forked workers, which inherit torch's databases. A crash or hang costs one case."""

from __future__ import annotations

import collections
import contextlib
import mmap
import multiprocessing.connection
import os
import signal
import tempfile
import time
import traceback
import warnings
from collections.abc import Generator, Mapping, Sequence
from typing import NoReturn

import torch

from devicehub.suite.report.outcome import Outcome, describe
from devicehub.suite.run.case import Target
from devicehub.suite.run.jobs import Job

#: After this many crashes and hangs, the rest of a job is given up, and that is reported.
MOST_DEATHS = 5
NAME_BYTES = 512
#: A worker's last message for a job: go on, or replace it, as its device has stopped working.
FINISHED, BROKEN = "finished", "broken"


class _Worker:
    def __init__(
        self, jobs: Sequence[Job], device: torch.device, precision: Mapping[str, int]
    ) -> None:
        #: The first byte says whether the device is at work; the current case's name follows.
        self.slate = mmap.mmap(-1, 1 + NAME_BYTES)
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by stop()
        self.connection, theirs = multiprocessing.connection.Pipe()
        self.job, self.heard = -1, 0.0
        self.pid = os.fork()
        if self.pid == 0:
            self.connection.close()
            self.connection = theirs
            self._serve(jobs, Target(device, precision, self._on_device))
        theirs.close()

    def _on_device(self, at_work: bool) -> None:
        self.slate[0] = at_work

    def _begin(self, case: str) -> None:
        self.slate[:] = b"\0" + case.encode().ljust(NAME_BYTES)

    def _serve(self, jobs: Sequence[Job], target: Target) -> NoReturn:
        try:
            for descriptor in (1, 2):
                os.dup2(self.log.fileno(), descriptor)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            warnings.simplefilter("ignore")
            # The route of a call is known by thread.
            torch.autograd.set_multithreading_enabled(False)
            while True:
                index, done = self.connection.recv()
                self.connection.send(self._work(jobs[index], target, done))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _work(self, job: Job, target: Target, done: set[str]) -> str:
        self._begin(f"{job.name}/start/0")
        clock = time.process_time()
        try:
            for case, outcome in job.run(target, self._begin, done):
                works = outcome.kind == "values" or _works(target.device)
                before, clock = clock, time.process_time()
                self.connection.send((case, outcome._replace(cpu_seconds=clock - before)))
                if not works:
                    return BROKEN
        except Exception as error:
            self.connection.send((self.case, Outcome("exception", describe(error))))
            return FINISHED if _works(target.device) else BROKEN
        return FINISHED

    @property
    def case(self) -> str:
        return self.slate[1:].decode().strip()

    def start(self, job: int, done: set[str]) -> None:
        self.job, self.heard = job, time.monotonic()
        self.connection.send((job, done))

    def stop(self) -> str:
        """End the process, and say how it ended."""
        os.kill(self.pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.connection.close()
        with self.log:
            self.log.seek(max(self.log.seek(0, os.SEEK_END) - 300, 0))
            last_words = " ".join(self.log.read().decode(errors="replace").split())
        ending = signal.strsignal(-status) if status < 0 else f"Exit status {status}"
        return f"{ending}. {last_words}".strip()


def _works(device: torch.device) -> bool:
    """A failure on a card can leave every later call failing."""
    try:
        torch.accelerator.synchronize()
        torch.empty(1, device=device).cpu()
    except Exception:
        return False
    return True


class Pool:
    def __init__(
        self,
        jobs: Sequence[Job],
        device: torch.device,
        precision: Mapping[str, int],
        timeout: float,
    ) -> None:
        self.jobs, self.device, self.precision, self.timeout = jobs, device, precision, timeout
        self.waiting = collections.deque(range(len(jobs)))
        self.done: dict[int, set[str]] = collections.defaultdict(set)
        self.deaths: collections.Counter[int] = collections.Counter()
        self.workers: list[_Worker] = []
        self.finished = 0

    def run(self, workers: int) -> Generator[tuple[Job, str, Outcome], None, None]:
        try:
            while self.waiting or self.workers:
                while self.waiting and len(self.workers) < workers:
                    self.workers.append(_Worker(self.jobs, self.device, self.precision))
                    self._employ(self.workers[-1])
                ready = multiprocessing.connection.wait([w.connection for w in self.workers], 1.0)
                for worker in list(self.workers):
                    job = self.jobs[worker.job]
                    for case, outcome in self._attend(worker, worker.connection in ready):
                        yield job, case, outcome
        finally:
            for worker in self.workers:
                worker.stop()

    def _employ(self, worker: _Worker) -> None:
        if self.waiting:
            job = self.waiting.popleft()
            # If it has just died, the next read says so.
            with contextlib.suppress(OSError):
                worker.start(job, self.done[job])
        else:
            self._dismiss(worker)

    def _dismiss(self, worker: _Worker) -> str:
        self.workers.remove(worker)
        return worker.stop()

    def _attend(self, worker: _Worker, has_spoken: bool) -> list[tuple[str, Outcome]]:
        if not has_spoken:
            return self._bury(worker, "hang") if self._is_overdue(worker) else []
        try:
            message = worker.connection.recv()
        except (EOFError, OSError):
            return self._bury(worker, "crash")
        worker.heard = time.monotonic()
        if message == FINISHED:
            self.finished += 1
            del self.done[worker.job]
            self._employ(worker)
        elif message == BROKEN:
            self._dismiss(worker)
            self.waiting.appendleft(worker.job)
        else:
            self.done[worker.job].add(message[0])
            return [message]
        return []

    def _is_overdue(self, worker: _Worker) -> bool:
        return time.monotonic() - worker.heard > self.timeout and not worker.connection.poll()

    def _bury(self, worker: _Worker, kind: str) -> list[tuple[str, Outcome]]:
        ending, job = self._dismiss(worker), worker.job
        case = worker.case or f"{self.jobs[job].name}/start/0"
        message = ending if kind == "crash" else f"no result in {self.timeout:g} s"
        if not worker.slate[0]:
            message = f"before the device's turn: {message}"
        outcomes = [(case, Outcome(kind, message))]
        self.deaths[job] += 1
        if self.deaths[job] < MOST_DEATHS and case not in self.done[job]:
            self.done[job].add(case)
            self.waiting.appendleft(job)
        else:
            self.finished += 1
            given_up = Outcome(
                kind, f"the rest was given up after {self.deaths[job]} such failures"
            )
            outcomes.append((f"{self.jobs[job].name}/rest/0", given_up))
        return outcomes
