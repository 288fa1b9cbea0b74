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


FUSED = """
import sys, torch, torch_npu
from torch.utils._python_dispatch import TorchDispatchMode
from devicehub import parity

class Wrong(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace == "npu" and self.on:
            (result[0] if isinstance(result, tuple) else result).mul_(1.02)
        return result

def step(dtype):
    x, gamma = (torch.randn(n).to("npu", dtype).requires_grad_() for n in ((2, 16, 4, 64), 64))
    angles = torch.randn(1, 16, 1, 64).to("npu", dtype)
    x = torch_npu.npu_rotary_mul(torch_npu.npu_rms_norm(x, gamma)[0], angles.cos(), angles.sin())
    x = torch_npu.npu_fusion_attention(x, x, x, 4, "BSND", scale=0.1)[0].transpose(1, 2)
    x = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    torch_npu.npu_swiglu(x).float().square().sum().backward()

for Wrong.on, dtype in ((False, torch.float32), (False, torch.bfloat16), (True, torch.float32)):
    with Wrong(), parity.watch(scripts=False) as report:
        step(dtype)
    print(*sorted(each.op for each in report.divergences + report.unchecked))
"""


def test_its_fused_operators_are_checked_against_our_definitions(tmp_path):
    (tmp_path / "fused.py").write_text(FUSED)
    done = run_devicehub(
        "emulate", "--", sys.executable, tmp_path / "fused.py", env=environment(WITNESS)
    )
    *sound, wrong = done.stdout.splitlines()[-3:]
    assert sound == ["", ""]
    names = "fusion_attention fusion_attention_grad fusion_attention_grad_v3 fusion_attention_v3 "
    names += "rms_norm rms_norm_backward rotary_mul rotary_mul_backward swiglu swiglu_backward"
    assert set(wrong.split()) == {f"npu::npu_{name}" for name in names.split()}
