"""What users stored with the first release still works. The tests of the docs run its pages too."""

import pytest
import torch
from authoring.conftest import installation  # noqa: F401
from processes import run
from released.store import model

import devicehub


@pytest.mark.devices("npu")
def test_its_checkpoint_resumes(device, released):
    state = torch.load(released / "stored" / "checkpoint.pt")
    network = model().to(device).eval()
    network.load_state_dict(state["model"])
    optimizer = torch.optim.AdamW(network.parameters())
    optimizer.load_state_dict(state["optimizer"])
    assert len(optimizer.state) == 6 and state["model"]["4.weight"].device.type == "npu"
    torch.testing.assert_close(network(state["images"].to(device)).cpu(), state["output"])
    torch.npu.set_rng_state(state["generator"])
    assert torch.rand(8, device=device).cpu().equal(state["draws"])


def test_its_recording_replays(device, released):
    devicehub.use(device.type, fallback="allow")
    report = devicehub.parity.replay(
        released / "stored" / "recording.zip", device, precision={"aten::convolution": 10}
    )
    assert report.ok and report.checked == 36 and not report.unchecked, str(report)


def test_its_reproducing_script_runs(released):
    run(released / "stored" / "reproducer.py", "cpu_ref")


@pytest.mark.parametrize(
    ("name", "folder"),
    [("old_python", "stored/old_python"), ("old_c", "stored/old_c"), ("ocl", "examples/opencl")],
)
def test_its_plugins_install_and_pass(installation, released, name, folder):  # noqa: F811
    installation.run("-m", "pip", "install", "--no-deps", released / folder)
    assert (
        "agree with the CPU"
        in installation.run("-m", "devicehub", "doctor", "--smoke", "-d", name).stdout
    )
    if name != "ocl":
        tests = installation.run("-m", "pytest", "--devicehub", name, released / folder)
        assert "2 passed" in tests.stdout
