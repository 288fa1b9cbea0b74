"""One process for each backend and mode under test, so that their runs can be interleaved."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from devicehub_npu import emulate

ROOT = Path(__file__).parent.parent
WITNESS = ROOT / ".witness"
# Huawei's wheel with TASK_QUEUE_ENABLE=n is Qn, and +c adds CANN's cache of executors.
TORCH_NPU = [f"Q{queue}{cache}" for cache in ("+c", "") for queue in range(3)]


def _environment(name: str, kernels: str) -> dict[str, str]:
    if name in ("cpu", "cpu_ref"):
        return dict(os.environ)
    if name == "npu":
        return emulate.environment(kernels=kernels)
    variables = emulate.environment(kernels=kernels, cache="on" if "+c" in name else "off")
    return {**variables, "PYTHONPATH": str(WITNESS), "TASK_QUEUE_ENABLE": name[1]}


class Client:
    def __init__(self, name: str, kernels: str, takes_turns: bool = True) -> None:
        self.kernels, self.takes_turns = kernels, takes_turns
        self.connection, theirs = Pipe()
        self.process = subprocess.Popen(
            [sys.executable, "-W", "ignore", "-m", __name__, name, str(theirs.fileno())],
            cwd=ROOT,
            env=_environment(name, kernels),
            pass_fds=[theirs.fileno()],
            stdout=subprocess.DEVNULL,
        )
        theirs.close()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """``function(device, *arguments)``, in the client's process."""
        self.process.send_signal(signal.SIGCONT)
        self.connection.send((function, arguments))
        result = self.connection.recv()
        if self.takes_turns:
            # torch_npu's threads keep polling while it is idle, and would slow the next client.
            self.process.send_signal(signal.SIGSTOP)
        return result


@contextlib.contextmanager
def started(
    names: list[str], kernels: str, takes_turns: bool = True
) -> Iterator[dict[str, Client]]:
    clients = {name: Client(name, kernels, takes_turns) for name in names}
    try:
        for client in clients.values():
            client.call(str)
        yield clients
    finally:
        for client in clients.values():
            client.process.send_signal(signal.SIGCONT)
            client.connection.close()
            client.process.wait()


def activate(name: str) -> str:
    if name in TORCH_NPU:
        torch = importlib.import_module("torch")
        importlib.import_module("torch_npu")
        torch.autograd.set_multithreading_enabled(False)  # as devicehub does, and quicker
        return "npu"
    if name != "cpu":
        importlib.import_module("devicehub").use(name, fallback="error")
    return name


def _serve(name: str, descriptor: str) -> None:
    device, connection = activate(name), Connection(int(descriptor))
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            connection.send(function(device, *arguments))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
