"""The scripts in examples/distributed, through their real launchers, against one CPU process."""

import re
import runpy
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import processes
import pytest
import torch
from distributed.ranks import QUIET_AND_LOCAL

EXAMPLES = processes.ROOT / "examples/distributed"


@pytest.fixture(scope="module")
def expected():
    task = runpy.run_path(EXAMPLES / "task.py")
    with torch.random.fork_rng([]):
        losses = [loss.item() for loss in task["train"](task["new_model"](), "cpu", 0, 1)]
    return pytest.approx(losses, rel=2e-5)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def losses(launcher, *arguments, **variables):
    environment = processes.environment(**QUIET_AND_LOCAL, **variables)
    run = ["run", "-d", "npu", "--fallback", "error", "--", sys.executable, "-m", launcher]
    done = processes.run_devicehub(*run, *arguments, env=environment)
    return [float(loss) for loss in re.findall(r"loss (\S+) on npu", done.stdout)]


def torchrun(script, port, *options, **variables):
    local = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", port]
    return losses("torch.distributed.run", *local, *options, EXAMPLES / script, **variables)


@pytest.mark.parametrize("script", ["ddp.py", "fsdp.py"])
def test_torchrun_matches_one_process(expected, script):
    assert torchrun(script, free_port(), "--nproc-per-node", 2) == expected


def test_two_hosts_match_one_process(expected):
    """Both use their card 0, which HCCL would refuse on one host."""
    port = free_port()

    def host(number):
        options = ["--nnodes", 2, "--node-rank", number, "--nproc-per-node", 1]
        return torchrun("ddp.py", port, *options, HCCL_IF_IP=f"127.0.0.{number + 1}")

    with ThreadPoolExecutor() as threads:
        first, second = threads.map(host, range(2))
    assert first == expected
    assert second == []


def test_accelerate_launch_matches_one_process(expected, tmp_path):
    options = ["--multi_gpu", "--num_processes", 2, "--main_process_ip", "127.0.0.1"]
    options += ["--main_process_port", free_port(), EXAMPLES / "with_accelerate.py"]
    assert losses("accelerate.commands.launch", *options, HF_HOME=str(tmp_path)) == expected
