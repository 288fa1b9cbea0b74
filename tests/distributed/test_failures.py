"""A rank that dies, stalls or disagrees gives the others an error, and never a wrong value."""

import os
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # DDP imports it; here that happens once for both ranks
import torch.distributed as dist
from distributed import ranks

SHORT = timedelta(seconds=2)
# Far above SHORT, so that a busy machine passes, and far below the default group's timeout.
PATIENCE_SECONDS = 30


def fails_in_time(call, message):
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=message):
        call()
    assert time.monotonic() - start < PATIENCE_SECONDS


def total(me, group=None):
    tensor = torch.ones(3).to(me.device)
    dist.all_reduce(tensor, group=group)
    return (tensor + 0).tolist()


def connected_group(me, timeout=SHORT):
    group = dist.new_group(timeout=timeout)
    dist.barrier()
    assert total(me, group) == [me.size] * 3
    return group


def check_a_rank_that_never_comes(me):
    group = dist.new_group(timeout=SHORT)
    if me.rank == 0:
        fails_in_time(lambda: total(me, group), "Not all of 2 ranks")
    dist.barrier()


def check_a_rank_that_stalls(me):
    group = connected_group(me)
    if me.rank == 0:
        fails_in_time(lambda: total(me, group), "Timed out")
        fails_in_time(lambda: total(me, group), "Timed out|timeout")
    assert total(me) == [me.size] * 3
    dist.destroy_process_group(group)


def check_an_aborted_group_does_not_wait(me):
    group = connected_group(me, timedelta(seconds=2 * PATIENCE_SECONDS))
    start = time.monotonic()
    if me.rank == 0:
        dist.all_reduce(torch.ones(3).to(me.device), group=group, async_op=True)
        group.abort()
        fails_in_time(lambda: total(me, group), "aborted")
    dist.barrier()
    assert time.monotonic() - start < PATIENCE_SECONDS


def check_a_rank_that_is_killed(me):
    groups = [connected_group(me, timedelta(minutes=10)) for _ in range(4)]
    awaited, polled, chained, paired = groups
    tensor = torch.ones(3).to(me.device)
    (dist.send if me.rank else dist.recv)(tensor, 1 - me.rank, paired)
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Linear(3, 3).to(me.device), process_group=chained
    )
    dist.barrier()
    if me.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)

    def wait_and_synchronize():
        dist.all_reduce(tensor, group=awaited, async_op=True).wait()
        torch.accelerator.current_stream().synchronize()

    def poll():
        dist.all_reduce(tensor, group=polled)
        event = torch.accelerator.current_stream().record_event()
        while not event.query():
            pass

    def receive():
        dist.recv(tensor, 1, paired)
        tensor.cpu()

    def train():
        model(tensor).sum().backward()
        model.module.weight.grad.cpu()

    for call in [lambda: total(me), wait_and_synchronize, poll, receive, train, dist.barrier]:
        fails_in_time(call, "closed by peer|reset by peer|Broken pipe")
    # The card still works, so that a program can save its state.
    assert torch.ones(2).to(me.device).sum().item() == 2


CHECKS = ranks.checks_of(sys.modules[__name__])


@pytest.fixture(scope="module", params=["npu", "cpu_ref"])
def launch(request, tmp_path_factory):
    module = "distributed.test_failures"
    return ranks.Launch(module, CHECKS, tmp_path_factory, request.param, size=2)


@pytest.mark.parametrize("check", CHECKS)
def test_the_other_rank_gets_an_error(launch, check):
    launch.assert_passed(check, killed=1)
