"""Parity without devicehub's backend: Huawei's own torch_npu, on the emulator."""

import json
import sys

import pytest
from processes import ROOT, environment, run_devicehub

WITNESS = ROOT / ".witness"
pytestmark = pytest.mark.skipif(not WITNESS.exists(), reason="`make test` installs torch_npu")

PROGRAM = """
import torch
import torch_npu
from torch import nn

model = nn.Sequential(
    nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Linear(3, 6), nn.GELU()
).npu()
optimizer = torch.optim.AdamW(model.parameters())
loss = model(torch.randn(2, 3, 8, 8).npu()).square().mean()
loss.backward()
optimizer.step()
torch.special.airy_ai(loss.detach())
"""


def test_the_approximate_gelu_is_found_and_nothing_else(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)

    command = ["-m", "devicehub", "parity", "-d", "torch:npu", "--json", "r.json", "train.py"]
    options = {"env": environment(WITNESS), "cwd": tmp_path, "check": False}
    done = run_devicehub("emulate", "--", sys.executable, *command, **options)
    assert done.returncode == 1, done.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert [each["op"] for each in report["divergences"]] == ["aten::gelu", "aten::gelu_backward"]
    assert report["device"] == "npu (emulated)"
    assert report["divergences"][0]["site"]["module"] == "Sequential.4"
    assert [each["op"] for each in report["fallbacks"]] == ["aten::special_airy_ai"]
    assert len(report["end_to_end"]["modules"]) == 6
    assert "devicehub" not in (tmp_path / "parity-scripts/aten_gelu.py").read_text()
