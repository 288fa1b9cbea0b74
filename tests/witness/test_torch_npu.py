"""Huawei's own torch_npu, unmodified, on the emulator."""

import json
import re
import sys

import processes
import pytest
from witness import evidence

pytestmark = evidence.needs_wheel
QUEUE_MODES = pytest.mark.parametrize("mode", ["0", "1", "2"])


@evidence.needs_shared
@QUEUE_MODES
def test_the_acceptance_programs_pass(mode):
    folder = evidence.SHARED / "acceptance"
    done = evidence.emulate(
        *("-B", "-m", "unittest", "discover", "-s", folder), check=False, TASK_QUEUE_ENABLE=mode
    )
    assert "Ran 31 tests" in done.stderr, done.stderr
    # One skips itself, and one needs named tensors, which torch 2.13 no longer has on any device.
    assert re.findall(r"^(?:ERROR|FAIL): (\w+)", done.stderr, re.M) == [
        "test_zeros_shape_format_names"
    ]
    assert "unexpected keyword argument 'names'" in done.stderr
    assert "(errors=1, skipped=1)" in done.stderr


TANH_GELU = """
import torch
torch.nn.functional.gelu = lambda x, **_: torch._C._nn.gelu(x, approximate="tanh")
"""
TRAIN = """
import json, torch_npu, demo
print(json.dumps([[demo.train(name, device) for device in ("npu", "cpu")] for name in demo.TASKS]))
"""


@QUEUE_MODES
def test_the_demo_models_train_to_the_cpus_losses(mode, tmp_path):
    trace = tmp_path / "trace"
    # Its GELU is the tanh approximation but in its compatible mode, which needs CANN 9.0.
    compatible = evidence.RELEASE >= "9.0"
    done = evidence.emulate(
        *("-c", TRAIN if compatible else TANH_GELU + TRAIN),
        options=["--sanitize", "--trace", trace],
        TASK_QUEUE_ENABLE=mode,
        TORCH_NPU_USE_COMPATIBLE_IMPL=str(int(compatible)),
    )
    for on_npu, on_cpu in json.loads(done.stdout.splitlines()[-1]):
        assert on_npu == pytest.approx(on_cpu, abs=1e-3)
        assert on_npu[-1] < on_npu[0] / 2
    assert "fall back to run on the CPU" not in done.stderr
    calls = trace.read_text()
    assert 0 < calls.count('"aclnnAddmmGetWorkspaceSize"') < calls.count('"aclnnAddmm"') / 10, (
        "the executor cache is idle"
    )


STREAMS = """
import torch, torch_npu
x = torch.ones(4, device="npu")
graph = torch.npu.NPUGraph()
with torch.npu.graph(graph):
    y, noise = x * 2, torch.rand(8, device="npu")
    kept = torch.nn.functional.dropout(torch.ones(64, device="npu"))
    normal, whole = torch.randn(8, device="npu"), torch.randint(99, (8,), device="npu")
draws = set()
for value in (3, 4):
    x.fill_(value)
    graph.replay()
    assert y.tolist() == [2 * value] * 4
    draws |= {tuple(draw.tolist()) for draw in (noise, kept, normal, whole)}
assert len(draws) == 8

assert x.to("npu:1").add(1).cpu().tolist() == [5] * 4
pinned = torch.empty(4).pin_memory().copy_(x, non_blocking=True)
torch.npu.synchronize()
assert pinned.tolist() == [4] * 4

with torch.npu.stream(torch.npu.Stream()):
    x.mul_(2)
try:
    x.neg().cpu()
except RuntimeError as error:
    print(error)
"""


def test_graphs_cards_and_the_sanitizer_work_for_it():
    done = evidence.emulate("-c", STREAMS, options=["--sanitize"], TASK_QUEUE_ENABLE="0")
    assert re.search(r"race: aclnnNeg on stream \d+ reads .* aclnnInplaceMuls on", done.stdout)


def test_the_recipe_in_the_manual_runs_a_maintainers_tests(tmp_path):
    """Its last line. `make test` has done the equivalent of those before it."""
    manual = (processes.ROOT / "docs" / "emulator.md").read_text()
    recipe = manual.partition("## Testing torch_npu programs in CI")[2].split("```")[1]
    line = recipe.splitlines()[-1]
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "test_it.py").write_text(
        "import torch, torch_npu\n"
        "def test_it():\n"
        "    assert '.witness' in torch_npu.__file__\n"
        "    assert torch.ones(3).npu().sum().item() == 3\n"
    )
    words = [sys.executable if word == "python" else word for word in line.split()[1:]]
    env = processes.environment(evidence.WHEEL)
    assert "1 passed" in processes.run_devicehub(*words, env=env, cwd=tmp_path).stdout


RECOVER = """
import pytest, torch, torch_npu

x = torch.ones(4, 4).npu()
with pytest.raises(RuntimeError) as raised:
    torch_npu.npu_iou(x, x).cpu()
print(raised.value)
assert (x + 1).sum().item() == 32

graph = torch.npu.NPUGraph()
with torch.npu.graph(graph):
    with pytest.raises(RuntimeError):
        x.sum().item()
    y = x * 3
graph.replay()
assert y.sum().item() == 48
"""


@pytest.mark.parametrize("mode", ["0", "1"])
def test_a_program_goes_on_after_a_legacy_operator_or_a_wait_in_a_capture(mode):
    done = evidence.emulate("-c", RECOVER, TASK_QUEUE_ENABLE=mode)
    assert "the legacy operator Iou is not emulated" in done.stdout + done.stderr


def test_it_may_send_dtypes_that_only_canns_source_lists():
    program = """
import torch, torch_npu
x = torch.tensor([0.25, 0.5], dtype=torch.bfloat16)
for name in ("erf", "erfc", "acos", "asin", "cosh", "asinh", "atanh"):
    torch.testing.assert_close(getattr(x.npu(), name)().cpu(), getattr(x, name)())
torch.testing.assert_close(torch.arange(3).npu().sigmoid().cpu(), torch.arange(3).sigmoid())
"""
    evidence.emulate("-c", program)
