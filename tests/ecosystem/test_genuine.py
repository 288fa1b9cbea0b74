"""Fused operators and checkpoints beside the genuine torch_npu, run once on the emulator."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from ecosystem import checkpoint_cases, fused_cases
from torch.testing import assert_close
from witness import evidence

pytestmark = [pytest.mark.devices("npu"), evidence.needs_wheel]


@functools.cache
def exchange():
    import torch_npu

    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    ours = checkpoint_cases.contents("npu", lambda tensor: torch_npu.npu_format_cast(tensor, 29))
    torch.save(ours, folder / "ours.pt")
    evidence.emulate(Path(__file__).with_name("run_genuine.py"), folder)
    return folder, torch.load(folder / "results.pt")


def genuine(name):
    result = exchange()[1][name]
    assert not isinstance(result, str), result
    return result


@pytest.mark.parametrize("name", fused_cases.cases())
def test_fused_operators_give_the_same(device, name):
    import torch_npu

    case = fused_cases.cases()[name]
    ours = fused_cases.run(torch_npu, case, device, backward=case.genuine_backward)
    assert_close(ours, genuine(name))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("adam_w", fused_cases.adam_w_step),
        ("bert_adam", fused_cases.bert_adam_steps),
        ("optimizer", fused_cases.train_with_fused_adam_w),
        ("nz_linear", fused_cases.nz_linear),
    ],
)
def test_updates_and_packed_weights_give_the_same(device, name, function):
    import torch_npu

    assert_close(function(torch_npu, device), genuine(name))


def test_it_opens_our_files(device):
    assert genuine("opened") == [True, True]


@pytest.mark.parametrize("mmap", [False, True])
def test_we_open_its_files(device, mmap):
    checkpoint_cases.check(torch.load(exchange()[0] / "theirs.pt", mmap=mmap), "npu")
