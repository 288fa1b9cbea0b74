"""The shims that `devicehub emulate` supplies. `make vllm` tries them on the real libraries."""

import sys
import textwrap

import processes
import pytest
from devicehub_npu import emulate
from witness import evidence


def run(code, *paths, before=(), after=(), **variables):
    command = [*before, "emulate", "--", *after, sys.executable, "-c", textwrap.dedent(code)]
    return processes.run_devicehub(*command, env=processes.environment(*paths, **variables))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_a_program_loads_none_that_it_does_not_import():
    code = """
        import importlib.util, sys
        assert not [name for name in sys.modules if name.startswith(("devicehub", "acl"))]
        assert not [folder for folder in sys.path if "emulated_cann" in folder]
        assert importlib.util.find_spec("acl") and not importlib.util.find_spec("fla_npu")
    """
    run(code)
    processes.run_code("import importlib.util; assert not importlib.util.find_spec('acl')")


RUN = [sys.executable, "-m", "devicehub", "run", "-d", "cpu_ref", "--"]


@pytest.mark.parametrize(
    "nesting",
    [{}, {"after": RUN}, {"before": [*RUN[3:], *RUN[:3]]}, {"before": ["emulate", "--", *RUN[:3]]}],
    ids=["alone", "around run", "inside run", "twice"],
)
def test_other_start_up_hooks_run_once_and_a_spawned_child_has_all(nesting, tmp_path):
    look = """
import os, sys, acl
def look():
    finders = [getattr(each, "__name__", type(each).__name__) for each in sys.meta_path]
    print(sys.mine, finders.count("_Patcher"), "_Finder" in finders, flush=True)
"""
    mine = "import sys; sys.mine = getattr(sys, 'mine', 0) + 1"
    code = """
        import multiprocessing, looking
        looking.look()
        multiprocessing.get_context("spawn").Process(target=looking.look).start()
    """
    done = run(code, write(tmp_path, {"sitecustomize.py": mine, "looking.py": look}), **nesting)
    assert done.stdout == f"1 1 {'cpu_ref' in str(nesting)}\n" * 2, done.stderr


def test_an_installed_package_wins(tmp_path):
    files = {"acl.py": "real = 1", "fla_npu/__init__.py": "real = 1", "vllm_ascend.py": ""}
    code = f"""
        import sys
        sys.path.append({str(write(tmp_path, files))!r})
        import vllm_ascend, acl, fla_npu
        assert acl.real and fla_npu.real
    """
    run(code)


def test_one_that_computes_nothing_raises(tmp_path):
    code = """
        import vllm_ascend
        from acl.rt import memset_async
        from fla_npu.ops.ascendc import recurrent_kda
        for function in (memset_async, recurrent_kda):
            try:
                function(1, scale=2)
            except NotImplementedError as error:
                print(error)
    """
    assert run(code, write(tmp_path, {"vllm_ascend.py": ""})).stdout.splitlines() == [
        "the emulator lacks acl.rt.memset_async (emulated)",
        "the emulator lacks fla_npu.ops.ascendc.recurrent_kda (emulated)",
    ]


@pytest.mark.parametrize(
    ("backend", "variables", "interprets"),
    [("ascend", {}, True), ("nvidia", {}, False), ("ascend", {"TRITON_INTERPRET": "0"}, False)],
)
def test_only_ascends_triton_is_made_to_interpret(backend, variables, interprets, tmp_path):
    knobs = "class Runtime: interpret = False\nruntime = Runtime()"
    files = {"__init__.py": "", "knobs.py": knobs, f"backends/{backend}/__init__.py": ""}
    write(tmp_path / "triton", files)
    code = "from triton import knobs; print(knobs.runtime.interpret)"
    assert run(code, tmp_path, **variables).stdout == f"{interprets}\n"


def test_the_users_path_is_kept(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "first::/other/emulated_cann/python:last")
    assert emulate.environment()["PYTHONPATH"] == f"{emulate.installation()}/python:first::last"


WITH_THE_WHEEL = """
import ctypes, faulthandler, pytest, torch, torch_npu
from torch_npu.op_plugin.atb._atb_ops import _register_atb_extensions
faulthandler.dump_traceback_later(300, exit=True)

_register_atb_extensions()
x, weight, total = torch.rand(2, 4).half(), torch.rand(2, 3).half(), torch.ones(4, 3).npu()
torch_npu._npu_matmul_add_fp32(x.npu(), weight.npu(), total)
torch.testing.assert_close(total.cpu(), 1 + x.float().T @ weight.float())
for operator in (torch_npu._npu_paged_attention, torch_npu.atb.npu_ring_mla):
    with pytest.raises(NotImplementedError, match="the emulator lacks ATB's"):
        operator(total)

import acl
copy = torch.empty(4, 3)
assert acl.rt.memcpy(copy.data_ptr(), 48, total.data_ptr(), 48, 2) == 0
assert copy.equal(total.cpu())
assert acl.rt.memcpy(copy.data_ptr(), 4, total.data_ptr(), 48, 2) != 0

from devicehub_shims.host_kernels import launch, reach
number, graph = torch.ones(1).npu(), torch.npu.NPUGraph()
def triple(address=number.data_ptr()):
    ctypes.c_float.from_address(reach(address, 4, True)).value *= 3
with torch.npu.graph(graph):
    launch("triple", triple)
    number += 1
graph.replay()
# A full queue makes the launch thread run the replayed kernel, while this thread waits for it.
for _ in range(4200):
    number += 1
launch("triple", triple)
assert number.item() == 3 * 4204
with pytest.raises(RuntimeError, match="(?s)stray failed on its stream.*not memory of card 0"):
    launch("stray", lambda: triple(copy.data_ptr()))
"""


@evidence.needs_wheel
def test_atb_acl_and_python_kernels_work_with_the_wheel():
    evidence.emulate("-c", WITH_THE_WHEEL, options=["--sanitize"])
