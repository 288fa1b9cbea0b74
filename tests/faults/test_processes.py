"""Ctrl-C, and the end of a process."""

import signal
import textwrap

import pytest
from processes import run_code, run_on

# Many minutes of work. Only the launches return at once.
ENDLESS = """

    x = torch.zeros(1500, 1500, device=device)
    for _ in range(4000):
        x = x @ x
    event = torch.npu.current_stream().record_event()
"""


@pytest.mark.parametrize(
    "wait",
    ["torch.npu.synchronize()", "event.synchronize()", "x[0, 0].item()", "x.cpu()", "x.nonzero()"],
)
def test_ctrl_c_ends_a_wait_and_the_program(wait):
    # The timer counts this process's own work, so it fires inside the wait under any load.
    press = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        signal.signal(signal.SIGVTALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
    """
    program = textwrap.dedent(ENDLESS) + textwrap.dedent(press) + wait
    done = run_on("npu", program, check=False, timeout=100)
    assert done.stderr.splitlines()[-1] == "KeyboardInterrupt", done.stderr
    assert done.returncode == -signal.SIGINT


def test_work_goes_on_after_an_interrupted_wait():
    code = """
        import signal

        total, x = torch.zeros((), device=device), torch.ones(1000, 1000, device=device)
        total.item()
        for _ in range(100):
            total += (x @ x)[0, 0]
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            total.item()
        assert not torch.npu.current_stream().query()
        assert total.item() == 100_000
    """
    run_on("npu", code)


def test_runs_that_exit_straight_after_a_backward_all_exit_cleanly(everything):
    """Each run is a fork that activates, works and finalises; only ``import torch`` is shared."""
    count = 200 if everything else 24
    done = run_code(f"""
        import os, sys, devicehub, torch

        class Doubles(torch.autograd.Function):
            forward = staticmethod(lambda context, x: 2 * x)
            backward = staticmethod(lambda context, gradient: 2 * gradient)

        for run in range({count}):
            if (pid := os.fork()) == 0:
                device = devicehub.use(("npu", "cpu_ref")[run % 2])
                torch.autograd.set_multithreading_enabled(run % 8 < 4)
                x = torch.ones(8, 8, device=f"{{device}}:{{run // 2 % 2}}", requires_grad=True)
                x.register_hook(lambda gradient: gradient + 1)
                Doubles.apply(x @ x).sum().backward()
                sys.exit()
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    """)
    assert done.stdout.split() == ["0"] * count, done.stderr
