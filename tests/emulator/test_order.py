"""By default a card's work runs in the order of its launches, whatever its streams."""

import processes
import pytest

PROGRAM = """
    import devicehub, torch

    device = devicehub.use("npu")
    {before}
    x, side = torch.ones(4, device=device), torch.npu.Stream()
    torch.npu.synchronize()
    with torch.npu.stream(side):
        x.mul_(2)
    print(x.neg()[0].item(), end=" ")  # with no wait for the side stream
    with torch.npu.stream(side):
        x.mul_(2)
    print(x[0].item())
"""


@pytest.mark.parametrize(
    ("settings", "before", "printed"),
    [
        ("", "", "-2.0 4.0\n"),
        ("order=late", "", "-1.0 1.0\n"),
        ("", "devicehub.registry.load('npu').devicehub_conformance().before_suite()", "-1.0 1.0\n"),
    ],
    ids=["default", "late", "in the suite"],
)
def test_a_missing_wait_shows_only_in_the_late_order(settings, before, printed):
    env = processes.environment(DEVICEHUB_EMULATOR=settings)
    assert processes.run_code(PROGRAM.format(before=before), env=env).stdout == printed


def test_in_launch_order_any_wait_reports_a_fault():
    code = """
        import devicehub, pytest, torch

        x = torch.ones(4, device=devicehub.use("npu"))
        with torch.npu.stream(torch.npu.Stream()):
            y = x.neg()
        with pytest.raises(torch.AcceleratorError, match="aclnnNeg failed"):
            y.cpu()
    """
    processes.run_code(code, env=processes.environment(DEVICEHUB_EMULATOR="fail=kernel:2"))


def test_a_collective_that_waits_for_another_rank_holds_up_no_other_stream(tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text(
        """
import torch, torch.distributed as dist
from datetime import timedelta

dist.init_process_group("hccl", timeout=timedelta(seconds=60))
rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
torch.npu.set_device(rank)
x = torch.ones(4, device="npu")
dist.all_reduce(x)
if rank == 1:
    store.wait(["rank 0 has gone on"])
work = dist.all_reduce(x, async_op=True)
if rank == 0:
    assert torch.ones(2, device="npu").sum().item() == 2
    store.set("rank 0 has gone on", "")
work.wait()
assert x.tolist() == [4] * 4
dist.destroy_process_group()
"""
    )
    torchrun = [processes.sys.executable, "-m", "torch.distributed.run", "--standalone"]
    env = processes.environment(DEVICEHUB_EMULATOR="")
    processes.run_devicehub(
        "run", "-d", "npu", "--", *torchrun, "--nproc-per-node=2", script, env=env
    )
