"""Launching from a second thread: when that starts, and that programs cannot tell."""

import os

import pytest
from devicehub_npu import emulate
from processes import ROOT, environment, run_on

START = """
import os, time
from pathlib import Path
from devicehub_npu.faults import failing, live

def launch_threads():
    tasks = Path("/proc/self/task").iterdir()
    return [task for task in tasks if (task / "comm").read_text() == "npu-launch\\n"]

x = torch.ones(4, device=device)
for _ in range(600):
    x + x
"""


def run_after_launches(code, variables=(), **settings):
    env = emulate.environment(**settings) | dict(variables)
    env["PYTHONPATH"] = environment(ROOT / "tests")["PYTHONPATH"]
    return run_on("npu", f"exec({START!r})\nif True:\n {code}", {"fallback": "error"}, env=env)


def run_threaded(code, **settings):
    started = "\n        assert launch_threads()"
    return run_after_launches(started + code, {"TASK_QUEUE_ENABLE": "1"}, **settings)


@pytest.mark.parametrize(
    ("kernels", "variables", "starts"),
    [
        ("costed", {}, len(os.sched_getaffinity(0)) > 1),
        ("costed", {"TASK_QUEUE_ENABLE": "0"}, False),
        ("costed", {"TASK_QUEUE_ENABLE": "2", "ASCEND_LAUNCH_BLOCKING": "1"}, False),
        ("null", {}, False),
    ],
)
def test_it_starts_only_where_launches_are_slow(kernels, variables, starts):
    run_after_launches(f"assert len(launch_threads()) == {starts:d}", variables, kernels=kernels)


def test_it_starts_only_where_a_core_is_free(monkeypatch):
    from devicehub_npu.launch_thread import Policy, policy

    def on(cores, ranks):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        return policy() is Policy.IF_SLOW

    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert [on(8, 4), on(8, 5), on(2, 4), on(1, 1)] == [True, False, True, False]


def test_training_streams_cards_threads_and_graphs_are_right_under_the_sanitizer():
    run_threaded(
        """
        from concurrent.futures import ThreadPoolExecutor

        def train(on, seed=0):
            random = torch.Generator().manual_seed(seed)
            weight = torch.randn(8, 8, generator=random).to(on).requires_grad_()
            places = torch.randint(8, (8, 8), generator=random).to(on)
            optimizer = torch.optim.SGD([weight], lr=0.01, momentum=0.5)
            for _ in range(40):
                optimizer.zero_grad()
                hidden = (weight @ weight.clone()).tanh()
                hidden.scatter_add(0, places, hidden)[hidden > 0].mean().backward()
                optimizer.step()
            return weight.detach().cpu()

        def on_own_stream(card):
            with torch.npu.device(card), torch.npu.stream(torch.npu.Stream()):
                return train(f"npu:{card}", card)

        with ThreadPoolExecutor() as threads:
            found = list(threads.map(on_own_stream, [0, 1, 0]))
        torch.testing.assert_close(found, [train("cpu", card) for card in (0, 1, 0)])

        side, other = torch.npu.Stream(), torch.zeros(4, device="npu:1")
        for _ in range(3000):  # more than the queue holds
            x += 1
            other -= 1
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            assert (x + other.to(device)).tolist() == [1] * 4

        graph = torch.npu.NPUGraph()
        x -= 3000
        with torch.npu.graph(graph):
            x.copy_(x * 2)
        for _ in range(3):
            x += 1
            graph.replay()
        assert x.tolist() == [22] * 4
        """,
        sanitize=1,
    )


def test_a_failed_launch_names_its_operator_at_the_next_wait_for_its_stream():
    run_threaded(
        """
        side = torch.npu.Stream()
        inputs = [torch.full((4,), float(n), device=device) for n in range(9)]
        event = torch.npu.Event()
        waits = [
            torch.npu.synchronize,
            x.cpu,
            x.nonzero,
            lambda: (event.record(), event.synchronize()),
            lambda: (side.wait_stream(torch.npu.current_stream()), side.synchronize()),
        ]
        for fault in ("aclnnNeg", "aclSetTensorAddr"):
            for wait in waits:
                assert [(-each)[0].item() for each in inputs] == [-n for n in range(9)]
                with failing(f"{fault}:1"):
                    lost = -inputs[3]
                    side.synchronize()  # it has nothing to do with that stream
                    named = f"aten::neg failed as it was launched: {fault} .*injected fault"
                    with pytest.raises(RuntimeError, match=named):
                        wait()
                torch.npu.synchronize()
                del lost
                assert (-inputs[3]).tolist() == [-3] * 4
        """,
        order="late",
    )


def test_nothing_leaks_and_the_idle_thread_sleeps():
    run_threaded(
        """
        def work():
            for _ in range(50):
                torch.rand_like(x) + x
            devicehub.plugin.forget_plans()
            x + x
            torch.npu.synchronize()
            return live()

        assert work() == work()

        def wakings():
            status = (launch_threads()[0] / "status").read_text()
            return status.partition("\\nvoluntary_ctxt_switches:")[2].split()[0]

        for _ in range(1000):
            before = wakings()
            time.sleep(0.05)
            if wakings() == before:
                break
        else:
            pytest.fail("it never went to sleep")
        spent = live()
        torch.rand_like(x)  # it wakes for work that nobody waits for
        while live() != spent:
            time.sleep(0.01)
        """
    )


def test_other_code_that_has_a_stream_is_ordered_after_earlier_operators():
    run_threaded(
        """
        import ctypes

        cann, size = ctypes.CDLL("libascendcl.so", os.RTLD_NOLOAD), ctypes.c_size_t(16)
        copies = [torch.empty_like(x) for _ in range(50)]
        stream = ctypes.c_void_p(torch.npu.current_stream().npu_stream)
        for copy in copies:
            x += 1
            to, source = (ctypes.c_void_p(each.data_ptr()) for each in (copy, x))
            assert cann.aclrtMemcpyAsync(to, size, source, size, 3, stream) == 0
        assert [copy[0].item() for copy in copies] == list(range(2, 52))
        """
    )


def test_fork_ctrl_c_and_exit_work_with_launches_still_queued():
    done = run_threaded(
        """
        import signal, threading

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            while True:
                x + x
                torch.npu.synchronize()
        for _ in range(500):
            x + x
        if not (child := os.fork()):
            with pytest.raises(RuntimeError, match="fork"):
                x + x
            raise SystemExit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        for _ in range(500):
            x + x
        """,
        kernels="costed",
    )
    assert done.stderr == ""
