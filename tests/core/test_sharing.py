"""Tensors and events that processes share. The suite's contract has the usual cases."""

import contextlib
import functools
import os
import pickle
import signal
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import processes
import pytest
import torch
from torch.multiprocessing import reductions
from witness import evidence

from devicehub import formats

PROGRAM = Path(__file__).with_name("handing_over.py")
_open = contextlib.ExitStack()


def other_process(device):
    from devicehub.suite.contract import sharing

    return sharing.other_process(device)


@functools.cache
def receiver(device):
    return _open.enter_context(other_process(device))


@pytest.fixture
def run(device):
    """Runs code in another process, which the tests share."""
    yield receiver(device)
    receiver(device)("x = y = given = None")
    torch.get_device_module(device).ipc_collect()


def error_of(run, code, given):
    return run(f"try: {code}\nexcept RuntimeError as error: answer = str(error)", given)


def test_weights_are_handed_over_and_later_writes_arrive():
    done = processes.run_devicehub("run", "-d", "npu", "--fallback", "error", PROGRAM)
    assert "the writes arrived" in done.stdout
    assert "is ending while others" not in done.stderr


@evidence.needs_wheel
def test_the_genuine_wheel_hands_them_over_on_the_emulator():
    assert "the writes arrived" in evidence.emulate(PROGRAM).stdout


def test_views_arrive_as_views_of_one_storage(device, run):
    x = torch.arange(12.0).to(f"{device}:1").view(3, 4)
    run("x = given", torch.nn.Parameter(x[1:, ::2]))
    run("y = given[0](*given[1])", reductions.reduce_tensor(x.t()[1].view(torch.int32)))
    assert run("answer = type(x), x.device, x.stride(), x.tolist(), y.dtype") == (
        torch.nn.Parameter,
        x.device,
        (4, 2),
        [[4, 6], [8, 10]],
        torch.int32,
    )
    assert run("answer = x.untyped_storage() is y.untyped_storage()")
    run("y.zero_(); module.synchronize(1)")
    assert x[:, 1].tolist() == [0, 0, 0]
    assert "not resizable" in error_of(run, "y.resize_(100)", None)
    assert "only its owner" in error_of(
        run, "torch.multiprocessing.reductions.reduce_tensor(y)", None
    )


def test_empty_and_sparse_tensors(device, run):
    assert run("answer = given.shape", torch.zeros(0, 3, device=device)) == (0, 3)
    sparse = torch.eye(2).to_sparse().to(device)
    run("x = given", sparse)
    sparse._values().mul_(3)
    torch.accelerator.synchronize()
    assert run("answer = x.cpu().to_dense().tolist()") == [[3, 0], [0, 3]]


def test_pending_work_is_done_before_a_handle_leaves(device, run):
    with torch.Stream(device):
        x = torch.full((5,), 3.0, device=device) * 2
    assert run("answer = given.tolist()", x) == [6] * 5


def test_a_receiver_finishes_its_work_before_it_lets_go(device, run):
    x = torch.ones(5, device=device)
    run("with module.stream(module.Stream()): y = given * 2\ngiven = None", x)
    del x
    successors = [torch.zeros(5).to(device) for _ in range(8)]
    assert run("module.synchronize(); answer = y.tolist()") == [2] * 5
    del successors


@pytest.mark.devices("npu")
def test_a_packed_tensor_keeps_its_format_in_both(device, run):
    values = torch.randn(17, 33).half()
    x = formats.cast(values.to(device), 29)
    seen = run("from devicehub import formats; x = given; answer = formats.packing(x)", x)
    assert seen == formats.packing(x) is not None
    run("x[3].zero_(); module.synchronize()")
    assert x.cpu().equal(values.index_fill(0, torch.tensor(3), 0))
    with pytest.raises(RuntimeError, match="share this tensor in its format"):
        torch.from_dlpack(x)
    with pytest.warns(UserWarning, match="its address is shared"):
        formats.cast_(x, None)


def test_memory_is_kept_for_every_handle_and_then_freed(device, run):
    module = torch.get_device_module(device)
    before = module.memory_allocated()
    x = torch.ones(1000, device=device)
    first, second = (reductions.reduce_tensor(x) for _ in range(2))
    read = "answer = given[0](*given[1]).sum().item()"
    del x
    for handle in (first, first, second):
        module.ipc_collect()
        assert module.memory_allocated() > before
        assert run(read, handle) == 1000
    module.empty_cache()
    assert module.memory_allocated() == before
    assert "has since freed the tensor" in error_of(run, read, first)

    x = torch.ones(1000, device=device)
    run("given = None", x)
    del x
    assert module.memory_allocated() == before


def test_sending_in_a_loop_does_not_pile_memory_up(device, run):
    module = torch.get_device_module(device)
    before = module.memory_reserved()
    for step in range(12):
        x = torch.full((3 << 20,), float(step), device=device)
        assert run("x = given; answer = x[-1].item()", x) == step
    assert module.memory_reserved() - before <= 5 * x.nbytes


def test_a_killed_receiver_lets_go_and_a_dead_sender_is_named(device, run):
    module = torch.get_device_module(device)
    before = module.memory_allocated()
    with other_process(device) as doomed:
        code = "import os; x, y = given, given + 1; from torch.multiprocessing import reductions"
        process, handle = doomed(
            f"{code}; answer = os.getpid(), reductions.reduce_tensor(y)", torch.ones(9).to(device)
        )
        module.ipc_collect()
        assert module.memory_allocated() > before
        os.kill(process, signal.SIGKILL)
        os.waitid(os.P_PID, process, os.WEXITED | os.WNOWAIT)
        module.ipc_collect()
        assert module.memory_allocated() == before
    with pytest.raises(RuntimeError, match=f"process {process}, which has ended"):
        handle[0](*handle[1])


def test_a_lazy_clone_does_not_see_another_processs_writes(device, run):
    x = torch.ones(4, device=device)
    earlier = torch._lazy_clone(x)
    run("x = given", x)
    later = torch._lazy_clone(x)
    torch.accelerator.synchronize()
    run("x.zero_(); module.synchronize()")
    assert (x.tolist(), earlier.tolist(), later.tolist()) == ([0] * 4, [1] * 4, [1] * 4)


def test_bad_handles_are_refused(device, run):
    x = torch.ones(4, device=device)
    rebuild, arguments = reductions.reduce_tensor(x)
    with pytest.raises(RuntimeError, match="not the handle of a tensor"):
        rebuild(*arguments[:7], b"nonsense", *arguments[8:])
    run("x = given[0](*given[1])", (rebuild, arguments))
    elsewhere = rebuild, (*arguments[:6], 1, *arguments[7:])
    assert "already open on" in error_of(run, "given[0](*given[1])", elsewhere)
    with pytest.raises(RuntimeError, match="non-leaf"):
        reductions.reduce_tensor(x.clone().requires_grad_() * 2)
    with pytest.raises(RuntimeError, match="came from DLPack"):
        ForkingPickler.dumps(torch.from_dlpack(x))
    with pytest.raises(ValueError, match="not the handle of an event"):
        torch.get_device_module(device).Event.from_ipc_handle(device, b"nonsense")


def test_a_handle_opens_in_its_own_process_after_the_tensor_has_gone(device):
    sent = ForkingPickler.dumps(torch.arange(3.0).to(device))
    torch.get_device_module(device).empty_cache()
    assert pickle.loads(sent).tolist() == [0, 1, 2]


def test_a_forked_child_shares_only_what_was_sent():
    code = """
        import os
        from torch.multiprocessing.reductions import reduce_tensor

        sent, kept = (torch.empty(4, device=device).fill_(1) for _ in range(2))
        rebuild, arguments = reduce_tensor(sent)
        if os.fork() == 0:
            rebuild(*arguments).add_(1), kept.add_(1)
            os._exit(0)
        assert os.wait()[1] == 0
        assert (sent.tolist(), kept.tolist()) == ([2] * 4, [1] * 4)
    """
    processes.run_on("cpu_ref", code)


@pytest.mark.devices("cpu_ref")
def test_shared_tensors_take_no_file_descriptor_each(device, run):
    count = "import os; answer = len(os.listdir('/proc/self/fd'))"
    before = len(os.listdir("/proc/self/fd")) + run(count)
    run("x = given", [torch.ones(1).to(device) for _ in range(50)])
    assert len(os.listdir("/proc/self/fd")) + run(count) <= before + 2


@pytest.mark.devices("ranked")
def test_the_suite_finds_a_plugin_that_shares_a_copy(device):
    from devicehub.suite.contract import asserts, sharing

    with pytest.raises(asserts.Violation, match="what the receiver read after a write"):
        sharing.a_handle_is_an_alias_that_outlives_its_tensor(device)
