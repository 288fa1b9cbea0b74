"""Work in a child process, where a crash or a hang cannot take this one with it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import pickle
import signal
import struct
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Result = TypeVar("Result")

#: Seconds between two looks at a child.
TICK = 0.1
#: The shared memory starts with the step's number, which is 0 between steps. Its notes follow.
STEP = struct.Struct("Q")
PR_SET_PDEATHSIG = 1
# The path comes first: `python -c` would look in the working directory, which may be a bare clone.
START = "import sys; sys.path[:] = sys.argv[3:]; from devicehub.isolation import _start; _start()"


class ChildEnded(RuntimeError):
    """``status`` is negative for a signal, and None for a child that hung and was killed."""

    def __init__(self, status: int | None, output: str) -> None:
        super().__init__(output.rpartition("\n")[2] or f"its process ended with status {status}")
        self.status, self.output = status, output

    @property
    def how(self) -> str:
        status = self.status or 0
        return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"


def _send(connection: Connection, message: object) -> None:
    # With the connection's own pickler, torch would share a tensor's memory.
    connection.send_bytes(pickle.dumps(message))


class Parent:
    """A child's link to its parent: messages, and notes on the current step that survive it."""

    def __init__(self, connection: Connection, memory: mmap.mmap) -> None:
        self.send, self.receive = functools.partial(_send, connection), connection.recv
        self._memory, self._steps = memory, 0
        # A child that hangs must not outlive its parent.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    def begin_step(self, note: object) -> None:
        self.end_step()
        self._memory.seek(STEP.size)
        pickle.dump(note, self._memory, protocol=5)
        self._steps += 1
        STEP.pack_into(self._memory, 0, self._steps)

    def end_step(self) -> None:
        STEP.pack_into(self._memory, 0, 0)


class Child:
    """Runs ``work(parent)`` in a fork, or in a ``fresh`` interpreter, which exits with its result.

    A step that takes ``limit`` seconds is a hang. ``room`` is the most bytes of a step's note.
    Unless ``shown``, the child's output is kept for the report of its end.
    """

    def __init__(
        self,
        work: Callable[[Parent], int | None],
        *,
        fresh: bool = False,
        shown: bool = False,
        limit: float | None = None,
        room: int = 1 << 14,
        environment: Mapping[str, str] = os.environ,
        path: Sequence[str] | None = None,
    ) -> None:
        from multiprocessing import Pipe

        self._limit, self._seen, self._waited, self._clock = limit, 0, 0.0, time.monotonic()
        self._status: int | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by stop()
        self.connection, theirs = Pipe()
        with tempfile.TemporaryFile() as shared, theirs:
            shared.truncate(room)
            self._memory = mmap.mmap(shared.fileno(), room)
            if fresh:
                ends = theirs.fileno(), shared.fileno()
                folders = map(os.fspath, sys.path if path is None else path)
                command = [sys.executable, "-c", START, *map(str, ends), *folders]
                quiet: list[Any] = [(os.POSIX_SPAWN_DUP2, self._log.fileno(), 2)]
                quiet += [(os.POSIX_SPAWN_OPEN, n, os.devnull, os.O_RDWR, 0) for n in (0, 1)]
                for end in ends:
                    os.set_inheritable(end, True)
                actions = [] if shown else quiet
                self.pid = os.posix_spawn(command[0], command, environment, file_actions=actions)
            elif not (pid := os.fork()):
                self.connection.close()
                self._serve(work, Parent(theirs, self._memory))
            else:
                self.pid = pid
        if fresh:
            self.send(work)

    def _serve(self, work: Callable[[Parent], int | None], parent: Parent) -> NoReturn:
        try:
            for descriptor in (1, 2):
                os.dup2(self._log.fileno(), descriptor)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            os._exit(work(parent) or 0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # If it has just ended, the next look says so.
            _send(self.connection, message)

    def receive(self, timeout: float = TICK) -> Any:
        """The next message, or None if there is none yet. Raises ``ChildEnded``, even for 0."""
        # Its own children may hold the pipe open after it has gone.
        ended = self._wait(os.WNOHANG)
        try:
            if self.connection.poll(0 if ended else timeout):
                return self.connection.recv()
        except (EOFError, OSError):
            ended = self._wait(0)
        if ended or self._hangs():
            status = self._status
            raise ChildEnded(status, self.stop())
        return None

    def messages(self) -> Iterator[Any]:
        """All that it sends until it ends. Raises ``ChildEnded`` unless that is with status 0."""
        try:
            while True:
                if (message := self.receive()) is not None:
                    yield message
        except ChildEnded as ending:
            if ending.status != 0 or self.step is not None:
                raise
        finally:
            self.stop()

    @property
    def step(self) -> Any:
        """The note on the step that it is in, or ended in. None between steps."""
        in_step = STEP.unpack_from(self._memory)[0]
        return pickle.loads(self._memory[STEP.size :]) if in_step else None

    def _hangs(self) -> bool:
        (step,), before, self._clock = STEP.unpack_from(self._memory), self._clock, time.monotonic()
        # The clock runs on while the whole job is suspended, and that must not count.
        waited = self._waited + min(self._clock - before, 2 * TICK)
        self._seen, self._waited = step, waited if step and step == self._seen else 0.0
        return bool(self._limit and self._waited >= self._limit)

    def _wait(self, options: int) -> bool:
        if self._status is None and (found := os.waitpid(self.pid, options))[0]:
            self._status = os.waitstatus_to_exitcode(found[1])
        return self._status is not None

    def stop(self) -> str:
        """End the process, and return the last of its output."""
        if self._log.closed:
            return ""
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)
            self._wait(0)
        self.connection.close()
        with self._log:
            self._log.seek(max(self._log.seek(0, os.SEEK_END) - 4096, 0))
            return self._log.read().decode(errors="replace").strip()


def _start() -> None:
    from multiprocessing.connection import Connection

    pipe, shared = map(int, sys.argv[1:3])
    del sys.argv[1:]
    os.set_inheritable(pipe, False)
    parent = Parent(Connection(pipe), mmap.mmap(shared, 0))
    os.close(shared)
    sys.exit(parent.receive()(parent))


def _answer(function: Callable[[], object], parent: Parent) -> None:
    parent.send([function()])


def in_another_process(
    function: Callable[[], Result],
    *,
    environment: Mapping[str, str] = os.environ,
    path: Sequence[str] | None = None,
) -> Result:
    """Return the result of a module-level function, or raise ``RuntimeError`` with its error.

    It runs in a fresh interpreter, with ``path`` for ``sys.path``. A plugin lists its cards so if
    its driver would start threads, and so spoil a later fork.
    """
    work = functools.partial(_answer, function)
    for (result,) in list(Child(work, fresh=True, environment=environment, path=path).messages()):
        return result
    raise ChildEnded(0, "")
