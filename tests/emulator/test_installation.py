"""The version files and npu-smi, which libraries read before they touch a card."""

import os
import platform
import re
import subprocess
from pathlib import Path

import processes
import pytest
from devicehub_npu import emulate, runtime
from witness import evidence

LAUNCHERS = {"run": ["run", "-d", "npu"], "emulate": ["emulate"]}
INFO = f"{platform.machine()}-linux/ascend_toolkit_install.info"


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    for name in ("ASCEND_HOME_PATH", "ASCEND_OPP_PATH", "LD_LIBRARY_PATH", "DEVICEHUB_EMULATE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DEVICEHUB_EMULATOR", "")
    monkeypatch.setenv("PATH", os.pathsep.join(emulate.path_without_tools()))
    monkeypatch.setattr(runtime, "DEFAULT_HOMES", (tmp_path / "cann",))
    monkeypatch.setattr(runtime, "DRIVER_NODE", tmp_path / "driver")


def npu_smi(line, **settings):
    environment = emulate.environment(**{"cards": 3, "memory": 5 << 30} | settings)
    command = ["npu-smi", *line.split()]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def values(line, name):
    return re.findall(rf"^\s+{re.escape(name)} +: (.*)", npu_smi(line).stdout, re.M)


@pytest.mark.parametrize("launcher", LAUNCHERS.values(), ids=LAUNCHERS)
def test_a_command_that_is_not_python_finds_both(launcher):
    environment = processes.environment(DEVICEHUB_EMULATOR="cann=9.0,cards=5,cann=8.5")
    script = f'npu-smi info -l && cat "$ASCEND_HOME_PATH/{INFO}" "$ASCEND_OPP_PATH/version.info"'
    shown = processes.run_devicehub(*launcher, "--", "sh", "-c", script, env=environment).stdout
    assert re.search(r"Total Count +: 5\n.*\nversion=8.5.0\n.*\nVersion=8.5.0\n", shown, re.S)


@pytest.mark.parametrize(
    ("settings", "release"),
    [("", "9.1"), ("cann=9.0", "9.0"), ("cann=8.5,trace=a,,cann=9.0", "8.5")],
)
def test_the_home_holds_one_release(settings, release):
    """DeepSpeed takes the first such file that it finds, and torch_npu the last."""
    (info,) = Path(emulate.home_variables(settings)["ASCEND_HOME_PATH"]).rglob("ascend_*.info")
    assert re.findall(".*version.*", info.read_text()) == [f"version={release}.0"]


def test_use_supplies_both_and_a_child_is_emulated_too():
    processes.run_code("""
        import os, subprocess, sys
        from devicehub_npu import runtime

        runtime.load(None)
        assert os.path.isdir(os.environ["ASCEND_HOME_PATH"])
        subprocess.run(["npu-smi", "info"], check=True)
        code = "from devicehub_npu import runtime; print(runtime.status_in_this_process().summary)"
        assert b"emulated" in subprocess.check_output([sys.executable, "-c", code])
    """)


def test_what_a_parent_supplied_counts_for_nothing(monkeypatch, tmp_path):
    for name, value in runtime.environment().items():
        monkeypatch.setenv(name, value)
    assert runtime.choose(None) == (emulate.installation() / "lib64", True, False)
    with pytest.raises(runtime.Unusable, match="no CANN and no Ascend card"):
        runtime.choose(False)

    monkeypatch.setenv("DEVICEHUB_EMULATOR", "cann=9.0")
    again = runtime.environment()
    assert again["ASCEND_HOME_PATH"].endswith("9.0")
    assert again["PATH"] == os.environ["PATH"]

    (tmp_path / "cann/share/info").mkdir(parents=True)
    assert runtime.choose(None) == (tmp_path / "cann/lib64", False, True)
    runtime._point_at(tmp_path / "cann/lib64")
    assert os.environ["ASCEND_HOME_PATH"] == str(tmp_path / "cann")


@pytest.mark.parametrize("named", [True, False])
def test_a_real_installation_stays_in_view(monkeypatch, tmp_path, named):
    (tmp_path / "cann").mkdir()
    if named:
        monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    assert runtime.environment() == {}
    monkeypatch.setenv("DEVICEHUB_EMULATE", "1")
    assert runtime.environment() == {"PATH": os.environ["PATH"] + os.pathsep + emulate.tools()}


def test_a_driver_without_cann_gets_nothing(tmp_path):
    (tmp_path / "driver").touch()
    assert runtime.environment() == {}


def test_npu_smi_shows_the_settings():
    cards = re.findall(r"^\| (\d+) +(\w+) +\| OK .*\n.* / (\d+) +\|", npu_smi("info").stdout, re.M)
    assert cards == [(card, "910B3", "5120") for card in "012"]
    assert values("info -l", "NPU ID") == ["0", "1", "2"]
    assert npu_smi("info -m").stdout.splitlines()[-1].split() == ["2", "0", "2", "Ascend", "910B3"]
    assert values("info -t memory -i 2", "HBM Capacity(MB)") == ["5120"]
    assert values("info -t usages -i 2 -c 0", "HBM Capacity(MB)") == ["5120"]
    assert values("info -i 1 -t health", "Health") == ["OK"]
    # vllm-ascend tells an A2 by the name's being in the chip's answer alone.
    assert values("info -t board -i 0", "Chip Name") == []
    assert values("info -t board -i 0 -c 0", "Chip Name") == ["910B3"]

    *links, cpus = npu_smi("info -t topo").stdout.splitlines()[2].split()
    assert links == ["NPU1", "HCCS", "X", "HCCS"]
    ranges = [map(int, part.split("-")) for part in cpus.split(",")]
    assert {cpu for low, high in ranges for cpu in range(low, high + 1)} == os.sched_getaffinity(0)


@pytest.mark.parametrize(
    ("line", "settings", "message"),
    [
        ("", {}, "answers only"),
        ("set -t reset -i 0 -c 0", {}, "answers only"),
        ("info watch", {}, "answers only"),
        ("info -t power -i 0", {}, "answers only"),
        ("info -t board", {}, "answers only"),
        ("info -t board -i", {}, "answers only"),
        ("info -t board -i 3", {}, "no card 3"),
        ("info -t board -i 0 -c 1", {}, "only chip 0"),
        ("info", {"cards": 0}, "no card"),
        ("info", {"cards": "many"}, "DEVICEHUB_EMULATOR has 'cards=many'"),
    ],
)
def test_npu_smi_refuses_the_rest(line, settings, message):
    done = npu_smi(line, **settings)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr


@evidence.needs_wheel
def test_the_wheel_sees_one_machine_and_broadcasts_to_its_cards():
    code = """
import torch, torch_npu
from torch_npu.utils import get_cann_version as version
print(torch.version.cann, version(), version("DRIVER"), torch.npu.get_device_name())
for step in range(3):
    sent = torch.arange(5.0).npu(2) + step
    copies = torch.nn.parallel.comm.broadcast(sent, [2, 0, 1])
    assert [copy.device.index for copy in copies] == [2, 0, 1]
    assert all(copy.tolist() == sent.tolist() for copy in copies)
model, x = torch.nn.Linear(4, 2), torch.randn(6, 4)
expected = model(x)
torch.testing.assert_close(torch.nn.DataParallel(model.npu(0))(x.npu(0)).cpu(), expected)
"""
    done = evidence.emulate("-c", code, options=["--cann", "9.0", "--cards", 3, "--sanitize"])
    (driver,) = values("info -t board -i 1", "Software Version")
    assert done.stdout.split() == ["9.0.0", "9.0.0", driver, "Ascend910B3"]


@pytest.mark.parametrize(
    ("torch", "wheel", "build", "warning"),
    [
        (None, "2.14.0", "cuda", "aborts on import beside a CUDA build"),
        (None, "2.14.0", "cpu", ""),
        (None, "2.13.0", "cuda", ""),
        (None, "2.14.0", "v11", "another pybind11"),
        (None, "2.14.0", "v12", ""),
        ("2.8.0", "2.8.0", "cpu", "but torch 2.8.0 is installed"),
    ],
)
def test_emulate_names_what_will_stop_the_wheel(tmp_path, torch, wheel, build, warning):
    built_for = (processes.ROOT / "devicehub/built_for_torch.txt").read_text()
    for name, version in {"torch": torch or f"{built_for}.0", "torch_npu": wheel}.items():
        (info := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (tmp_path / name / "lib").mkdir(parents=True)
    (tmp_path / "torch_npu/lib/libtorch_npu.so").write_text("__pybind11_internals_v12_system")
    if build == "cuda":
        (tmp_path / "torch/lib/libc10_cuda.so").touch()
    elif build != "cpu":
        (tmp_path / "conda.so").write_text(f"__pybind11_internals_{build}_system")
        (tmp_path / "torch/lib/libtorch_python.so").symlink_to(tmp_path / "conda.so")
    done = processes.run_devicehub("emulate", "--", "true", env=processes.environment(tmp_path))
    assert warning in done.stderr
    assert bool(done.stderr) == bool(warning)
