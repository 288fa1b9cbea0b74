"""torch_npu's names: beside the genuine package, and where the stand-in differs from it."""

import importlib
import os
import pkgutil
import runpy
from pathlib import Path

import pytest
import torch
from processes import ROOT, run_devicehub
from torch.testing import assert_close
from witness import evidence

on_npu = pytest.mark.devices("npu")


@evidence.needs_wheel
def test_they_give_what_the_genuine_ones_give(tmp_path):
    program = Path(__file__).with_name("name_cases.py")
    evidence.emulate(program, tmp_path / "genuine.pt")
    run_devicehub("run", "-d", "npu", "--fallback", "error", program, tmp_path / "ours.pt")
    genuine, ours = (torch.load(tmp_path / f"{side}.pt") for side in ("genuine", "ours"))
    assert len(genuine) > 20
    assert not [each for each in (*genuine.values(), *ours.values()) if isinstance(each, str)]
    for name, expected in genuine.items():
        if isinstance(expected[0], torch.Tensor):
            assert_close({name: ours[name]}, {name: expected})
        else:
            assert ours[name] == expected, name


@on_npu
def test_the_table_is_current_and_true(device):
    from devicehub_npu.names import DIFFERENT, MISSING

    table = runpy.run_path(str(ROOT / "docs" / "make_names.py"))["table"]()
    assert table in (ROOT / "docs" / "torch_npu.md").read_text(), "run docs/make_names.py"
    for module, names, _ in DIFFERENT:
        # Importing that one would change this process.
        for name in set(names.split()) - {"transfer_to_npu"}:
            pkgutil.resolve_name(f"{module}:{name}")
    for module, names, why in MISSING:
        for name in names.split():
            with pytest.raises(AttributeError, match="does not have") as raised:
                getattr(importlib.import_module(module), name)
            assert why in str(raised.value)


@on_npu
def test_a_bad_option_changes_nothing(device):
    for bad in ({"ACL_OP_DEBUG_LEVEL": 1}, {"ALLOW_CONV_HF32": True}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            torch.npu.set_option({"ALLOW_MATMUL_HF32": "enable", **bad})
        assert not torch.npu.matmul.allow_hf32


@on_npu
def test_a_later_step_does_not_reach_a_file_that_is_still_being_saved(device, tmp_path):
    from torch_npu.utils import save_async

    weight = torch.zeros(1 << 18, device=device)
    for step in range(3):
        save_async(weight, tmp_path / f"{step % 2}.pt")
        weight += 1
    with pytest.raises(FileNotFoundError):
        save_async(weight, tmp_path / "no folder" / "x.pt")
    assert [torch.load(tmp_path / f"{n}.pt").unique().tolist() for n in (0, 1)] == [[2], [1]]


@on_npu
def test_a_static_scale_still_skips_a_step_that_overflows(device):
    weight = torch.ones(2, device=device, requires_grad=True)
    scaler = torch.npu.amp.GradScaler(init_scale=4.0, dynamic=False)
    scaler.scale(weight.sum() / 0).backward()
    scaler.step(torch.optim.SGD([weight], lr=1))
    scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([1, 1], 4)


@on_npu
def test_lamb_divides_by_the_norm_of_all_gradients(device):
    """The genuine one fails with this option."""
    from torch_npu.optim import NpuFusedLamb

    weights = torch.ones(2, 2, 1, device=device)
    for pair, scale, option in zip(weights, (1, 0.2), (True, False), strict=True):
        groups = [{"params": [weight]} for weight in pair]
        for group, grad in zip(groups, (3, 4), strict=True):
            group["params"][0].grad = torch.full((1,), grad * float(scale), device=device)
        NpuFusedLamb(groups, lr=1, eps=1, adam=True, use_global_grad_norm=option).step()
    assert_close(weights[0], weights[1])
    assert weights.max() < 0.95


@on_npu
def test_a_thread_is_bound_to_cores(device):
    from torch_npu.utils import reset_thread_affinity, set_thread_affinity

    cores = os.sched_getaffinity(0)
    set_thread_affinity([max(cores)] * 2)
    assert os.sched_getaffinity(0) == {max(cores)}
    reset_thread_affinity()
    assert os.sched_getaffinity(0) == cores


def test_more_of_cudas_names_are_the_cards():
    program = """
import torch, torch.distributed as dist
from torch_npu.contrib import transfer_to_npu

class Mine(torch.Event):
    pass

event = torch.Event("cuda:0")
event.record()
assert event.device.type == "npu" and isinstance(torch.npu.Event(), torch.Event)
assert isinstance(Mine("cuda"), Mine) and not isinstance(event, Mine)
assert torch.cuda.memory._snapshot is torch.npu.memory._snapshot

@torch.compile(fullgraph=True)
def square(x):
    with torch.cuda.amp.autocast():
        return x @ x

assert square(torch.ones(2, 2).cuda()).dtype == torch.float16
assert isinstance(dist.ProcessGroupNCCL.Options(), torch.npu.ProcessGroup.Options)
assert torch.cuda.amp.grad_scaler.GradScaler is torch.npu.amp.GradScaler
"""
    run_devicehub("run", "-d", "npu", "--", "python", "-c", program)


@pytest.mark.parametrize(
    ("variable", "value", "reserved", "warning"),
    [
        ("PYTORCH_NPU_ALLOC_CONF", "page_size:1g,segment_size_mb:64", 64, "page_size:1g has no"),
        ("PYTORCH_NPU_ALLOC_CONF", "segment_size_mb:64,later:1", 20, "is ignored"),
        ("PYTORCH_NO_NPU_MEMORY_CACHING", "1", 0, ""),
    ],
)
def test_the_allocator_follows_variables_that_are_set_after_the_import(
    variable, value, reserved, warning
):
    program = f"""
import os, torch
os.environ["{variable}"] = "{value}"
torch.empty(1 << 20, device="npu")
print(torch.npu.memory_reserved() >> 20)
"""
    done = run_devicehub("run", "-d", "npu", "--", "python", "-c", program)
    assert int(done.stdout) == reserved and warning in done.stderr


@on_npu
def test_a_handle_names_the_function_that_opens_it(device):
    from torch.multiprocessing.reductions import reduce_tensor
    from torch_npu.multiprocessing.reductions import rebuild_npu_tensor

    weight = torch.zeros(3, device=device)
    function, handle = reduce_tensor(weight)
    assert function is rebuild_npu_tensor
    rebuild_npu_tensor(*handle).add_(1)
    assert weight.tolist() == [1, 1, 1]
