"""`devicehub doctor` names each cause with its remedy, and first contact works as documented."""

# ruff: noqa: F811

import json
import re

import pytest
from npu.test_installations import EMULATED, compile_library, home, override_runtime  # noqa: F401
from processes import ROOT, declare_plugins, environment, run, run_devicehub


def doctor(*arguments, **options):
    done = run_devicehub("doctor", *arguments, check=False, **options)
    assert "Traceback" not in done.stdout + done.stderr
    assert done.returncode == ("FAIL" in done.stdout)
    return done.stdout


@pytest.fixture
def hollow_torch(tmp_path):
    """Enough of one for the checks that come before a plugin starts, in a tenth of the time."""
    version = (ROOT / "devicehub" / "built_for_torch.txt").read_text()
    (tmp_path / "torch.py").write_text(f"__version__ = '{version}.0'")
    return tmp_path


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("__version__ = '2.8.0'", r"built for torch 2\.\d+ but torch 2\.8\.0 .*pip install"),
        ("import torch._C", r"cannot be imported \(No module named .*pip install .*torch==2"),
        ("raise OSError('libcudnn.so.9: no such file')", r"libcudnn.*pip install"),
    ],
)
def test_a_wrong_torch(tmp_path, source, line):
    (tmp_path / "torch.py").write_text(source)
    assert re.match(f"FAIL torch: .*{line}", doctor(env=environment(tmp_path)))


def with_driver(folder):
    (folder / "sitecustomize.py").write_text(
        "import pathlib, devicehub_npu.runtime as r; r.DRIVER_NODE = pathlib.Path('/')"
    )


def old_cann(home, folder):
    override_runtime(home, "int aclsysGetCANNVersion(int p, long* v) { *v = 0x312e38; return 0; }")


def cann_that_finds_no_card(home, folder):
    override_runtime(home, "int aclrtGetDeviceCount(unsigned* count) { return 507899; }")


def cann_that_needs_the_drivers_library(home, folder):
    compile_library(folder / "libascend_hal.so", "")
    (runtime := home / "lib64" / "libascendcl.so").unlink()
    compile_library(runtime, "", f"-L{folder}", "-Wl,--no-as-needed", "-lascend_hal")


def empty_cann(home, folder):
    (home / "lib64" / "libascendcl.so").unlink()


@pytest.mark.parametrize(
    ("prepare", "driver", "line"),
    [
        (empty_cann, True, "cannot be loaded.*Install CANN 8.5"),
        (old_cann, True, "CANN 8.1 is older than 8.5. Install CANN 8.5"),
        (cann_that_finds_no_card, False, "no Ascend driver.*507899.*Install the Ascend driver"),
        (cann_that_finds_no_card, True, "507899.*npu-smi info"),
        (cann_that_needs_the_drivers_library, False, "no Ascend driver.*Install the Ascend driver"),
        (cann_that_needs_the_drivers_library, True, "libascend_hal.*LD_LIBRARY_PATH"),
    ],
)
def test_a_broken_cann_or_driver(home, hollow_torch, prepare, driver, line):
    prepare(home, hollow_torch)
    if driver:
        with_driver(hollow_torch)
    assert re.search(f"FAIL npu: .*{line}", doctor("-d", "npu", env=environment(hollow_torch)))


def test_a_driver_with_no_cann(hollow_torch):
    with_driver(hollow_torch)
    report = doctor("-d", "npu", env=environment(hollow_torch))
    assert "FAIL npu: there is an Ascend driver, but no CANN. Install CANN" in report


def test_smoke_beside_the_genuine_torch_npu_and_in_a_clone_with_nothing_built(tmp_path):
    (tmp_path / "devicehub").mkdir()
    (tmp_path / "devicehub" / "__init__.py").write_text("raise ImportError('not built')")
    (tmp_path / "bin").mkdir()
    (command := tmp_path / "bin" / "command.py").write_text(
        "from devicehub.cli import main; raise SystemExit(main())"
    )
    env = environment(ROOT / ".witness")
    report = run(command, "doctor", "-d", "npu", "--smoke", env=env, cwd=tmp_path).stdout
    assert re.search("ok   npu: .*emulated.*no CANN and no Ascend driver. For a card", report)
    assert re.search(r"ok   npu training in bfloat16: \d\d+ calls agree with the CPU\n", report)
    assert re.search(r"warn torch_npu: torch.npu 2\.13.*devicehub run.*pip uninstall", report)


def test_smoke_names_the_step_that_fails_and_the_one_that_crashes(tmp_path):
    (tmp_path / "shaky.py").write_text(
        "import os\n"
        "from devicehub.plugin import Kernel, hookimpl\n"
        "from opaque import devicehub_allocator, devicehub_device\n"
        "def wrong(out, x): return lambda launch: None\n"
        "def crash(out, x): return wrong(out, x) if out.dtype.itemsize == 4 else os.abort()\n"
        "devicehub_kernels = hookimpl(lambda: [Kernel('aten::relu', crash)])\n"
    )
    declare_plugins(tmp_path, shaky="shaky")
    report = doctor("-d", "shaky", "--smoke", env=environment(tmp_path, ROOT / "tests" / "plugins"))
    assert "FAIL shaky training in float32: aten::relu is wrong" in report
    assert "FAIL shaky training in float16: It ended the process: Aborted" in report


def test_the_hardware_run_refuses_the_emulator_and_reports_on_anything_else(home):
    command = ["test", "-d", "npu", "--require-hardware", "--op", "runtime.copies", "-j", 1]
    refused = run_devicehub(*command, cwd=home, check=False)
    assert refused.returncode == 2 and "npu is emulated here" in refused.stderr
    assert not list(home.glob("*.json"))

    # A runtime library of another origin, which only passes for a card.
    override_runtime(home, "")
    (home / "lib64" / "libopapi.so").symlink_to(EMULATED / "libopapi.so")
    assert "Please send devicehub-npu-report.json" in run_devicehub(*command, cwd=home).stdout
    assert "CANN 9.1.0" in json.loads((home / "devicehub-npu-report.json").read_text())["status"]


@pytest.mark.parametrize(
    ("body", "symptom"),
    [("return 0;", "not close"), ("__builtin_trap();", "It ended the process")],
    ids=["ignored", "crashing"],
)
def test_smoke_names_the_way_round_a_rebind_that_fails(home, body, symptom):
    (home / "lib64/libopapi.so").symlink_to(EMULATED / "libopapi.so")
    (library := home / "lib64/libnnopbase.so").unlink()
    linking = [str(EMULATED / "libopapi.so"), f"-Wl,-rpath,{EMULATED}"]
    source = f"int aclSetTensorAddr(void) {{ {body} }}"
    compile_library(library, source, "-Wl,--no-as-needed", *linking)
    report = doctor("-d", "npu", "--smoke")
    assert re.search(f"FAIL npu hand-written executors: .*{symptom}.*keep_executors=False", report)
    if "trap" in body:
        plain = environment(DEVICEHUB_KEEP_EXECUTORS="0")
        assert run_devicehub("doctor", "-d", "npu", "--smoke", env=plain).returncode == 0
