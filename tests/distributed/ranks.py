"""Runs a module's checks on several ranks at once, since starting them is what takes the time.

A check is a function named ``check_...`` that takes a ``Rank``. As a script, this forks the ranks
from one import of torch, and each writes the outcome of every check to a file.
"""

import importlib
import json
import os
import signal
import sys
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import processes
from witness import evidence

PASSED = "passed"
# Gloo would otherwise take the address of the host's name.
QUIET_AND_LOCAL = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@dataclass
class Rank:
    rank: int
    size: int
    device: object
    backend: str
    folder: Path


def checks_of(module):
    return [name for name in vars(module) if name.startswith("check_")]


class Launch:
    """The plugin "torch_npu" is Huawei's own; the backend "default" leaves the choice to torch."""

    def __init__(self, module, names, tmp_path_factory, plugin, size, backend="default"):
        folder = tmp_path_factory.mktemp("ranks")
        environment = processes.environment_with_test_plugins(
            **QUIET_AND_LOCAL, TORCH_DEVICE_BACKEND_AUTOLOAD="0"
        )
        paths = [processes.ROOT / "tests", environment["PYTHONPATH"]]
        if plugin == "torch_npu":
            paths.append(evidence.WHEEL)
        environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        command = [sys.executable, "-m", __name__, module, folder, plugin, backend, size, *names]
        emulate = ["emulate", "--sanitize", "--cards", size, "--"]
        done = processes.run_devicehub(*emulate, *command, env=environment)
        self.plugin = plugin
        self.stderr = done.stderr
        self.statuses = [int(status) for status in done.stdout.splitlines()[-1].split()]
        files = [folder / f"{rank}.json" for rank in range(size)]
        self.outcomes = [json.loads(file.read_text()) if file.exists() else {} for file in files]

    def assert_passed(self, name, killed=None):
        """Every rank must also have ended well, but for the one that the last check kills."""
        for rank, outcomes in enumerate(self.outcomes):
            if rank != killed or name in outcomes:
                outcome = outcomes.get(name, f"not reached:\n{self.stderr}")
                assert outcome == PASSED, f"rank {rank}: {outcome}"
        expected = [-signal.SIGKILL * (rank == killed) for rank in range(len(self.outcomes))]
        assert self.statuses == expected, self.stderr


def serve(module, names, folder, plugin, backend, rank, size):
    import torch
    import torch.distributed as dist

    import devicehub

    if plugin != "torch_npu":
        devicehub.use(plugin, fallback="allow" if plugin == "opaque" else "error")
    kind = torch.accelerator.current_accelerator().type
    device = torch.device(kind, rank % torch.accelerator.device_count())
    torch.get_device_module(kind).set_device(device)
    dist.init_process_group(
        None if backend == "default" else backend,
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=60),
    )
    # torch 2.13 renames two collectives, and 2.9 has only the old names.
    warnings.filterwarnings("ignore", r".*_tensor` is deprecated")
    outcomes = {}
    for name in names:
        try:
            getattr(module, name)(Rank(rank, size, device, backend, Path(folder)))
            outcomes[name] = PASSED
        except BaseException:  # pytest's failures are not Exceptions
            outcomes[name] = traceback.format_exc()
        Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
        if outcomes[name] != PASSED:
            # The ranks are out of step, and each later check would wait for its timeout.
            print(outcomes[name], file=sys.stderr, flush=True)
            os._exit(1)


def main(module, folder, plugin, backend, size, *names):
    module = importlib.import_module(module)
    if plugin == "torch_npu":
        importlib.import_module("torch_npu")
    children = []
    for rank in range(int(size)):
        # Not multiprocessing, whose children skip the interpreter's exit.
        if not (child := os.fork()):
            return serve(module, names, folder, plugin, backend, rank, int(size))
        children.append(child)
    print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children))


if __name__ == "__main__":
    main(*sys.argv[1:])
