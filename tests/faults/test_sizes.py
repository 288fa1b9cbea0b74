"""Tensors at the limits of size and rank."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import devicehub

CALLS = {
    "arithmetic": lambda x: (x + x * 2 - x.abs().sqrt()) / (x.exp() + 1),
    "broadcast": lambda x: x + x.sum(-1, keepdim=True),
    "in place": lambda x: x.clone().mul_(2).clamp_(-1, 1).masked_fill_(x > 0, 3),
    "out": lambda x: torch.sub(x, 1, out=x.new_empty(0)),
    "where": lambda x: torch.where(x > 0, x, 0.5),
    "casts": lambda x: (x.half(), x.long(), x.bool(), x.double()),
    "reversed dimensions": lambda x: x.permute(list(range(x.dim()))[::-1]).contiguous(),
    "reductions": lambda x: (x.sum(), x.mean(0), x.prod(-1), x.norm(), (x > 0).any(), x.var(0)),
    "extremes": lambda x: (x.max(), x.amin(0), x.argmax(-1), *x.max(-1)),
    "scans": lambda x: (x.cumsum(0), x.softmax(-1), x.log_softmax(0)),
    "ordering": lambda x: (*x.sort(-1), x.detach().unique(), x.flip(0)),
    "joining": lambda x: (torch.stack([x, x]), torch.cat([x, x], -1), x.tile(2, 1)),
    "masks": lambda x: (x[x > 0], x.nonzero(), x.masked_select(x < 0)),
    "indices": lambda x: (x.gather(0, torch.zeros_like(x).long()), x.take(x.new_zeros(0).long())),
    "products": lambda x: (x @ x.mT, F.linear(x, x.new_ones(3, x.shape[-1]))),
    "layers": lambda x: (F.layer_norm(x, x.shape[-1:], eps=0.5), F.gelu(x), F.pad(x, (1, 1))),
    "factories": lambda x: (torch.full_like(x, 2), x.new_zeros(x.shape), torch.rand_like(x) < 1),
}
SHAPES = [(), (0,), (3, 0), (0, 3, 2), (2, 1, 2, 1, 2, 3, 1, 2, 2), (2,) * 12]


def outcome(function, x):
    """The results and the gradient, or the kind of error."""
    x = x.clone().requires_grad_(function is not CALLS["out"])
    try:
        results = function(x)
    except (RuntimeError, IndexError) as error:
        return type(error).__name__
    results = results if isinstance(results, tuple) else (results,)
    if differentiable := [result.sum() for result in results if result.requires_grad]:
        sum(differentiable).backward()
    return results, x.grad


@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_empty_scalar_and_high_rank_tensors_give_the_cpus_results(device, name, shape):
    devicehub.use(fallback="allow")
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected, actual = outcome(CALLS[name], x), outcome(CALLS[name], x.to(device))
    if isinstance(expected, str):
        assert actual == expected
    else:
        torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True)


def test_a_tensor_of_more_than_two_billion_elements(device):
    size, marks = 2**31 + 8, [5, 2**31 - 1, 2**31 + 3]
    x = torch.zeros(size, dtype=torch.int8, device=device)
    x[torch.tensor(marks)] = torch.tensor([1, 2, 3], dtype=torch.int8, device=device)
    x[-2:].fill_(-1)
    assert x[2**31 - 2 :].tolist() == [0, 2, 0, 0, 0, 3, 0, 0, -1, -1]
    assert x.argmax().item() == marks[2]
    # aclnnNonzero wants room for an index of every element, 16 GiB, all of which the emulator
    # fills with poison. So npu searches only the part around element 2^31.
    start = 2**31 - 8 if device.type == "npu" else 0
    expected = [at - start for at in (*marks, size - 2, size - 1) if at >= start]
    assert x[start:].nonzero().flatten().tolist() == expected
    assert x.index_select(0, torch.tensor(marks, device=device)).tolist() == [1, 2, 3]
    assert x.view(-1, 8)[-1].tolist() == [0, 0, 0, 3, 0, 0, -1, -1]
    assert x[:: 2**31 + 3].contiguous().tolist() == [0, 3]
    assert x.add(1)[-5:].tolist() == [4, 1, 1, 0, 0]
    host = x.cpu()
    assert host[marks].tolist() == [1, 2, 3]
    host[-1] = 9
    assert x.copy_(host)[-2:].tolist() == [-1, 9]
    del x
    torch.get_device_module(device).empty_cache()


def peak_bytes(reset=False):
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.devices("npu")
@pytest.mark.parametrize(("fill", "deviation"), [("normal_", 1), ("uniform_", 12**-0.5)])
def test_a_random_fill_of_a_large_weight_takes_no_further_memory(device, fill, deviation):
    x = torch.zeros((1 << 24) + 5, dtype=torch.bfloat16, device=device)
    getattr(x[:99], fill)().cpu()
    before = peak_bytes(reset=True)
    getattr(x, fill)()[0].item()
    assert peak_bytes() - before < x.nbytes / 2
    deviations = x[5:].cpu().view(1024, -1).float().std(1)
    assert len(deviations.unique()) > 900 and (deviations / deviation - 1).abs().max() < 0.05


@pytest.mark.devices("npu")
def test_a_product_with_a_large_weight_takes_no_further_memory(device):
    x, weight = (torch.randint(-2, 3, (rows, 512)).half() for rows in (3, 70_001))
    on_device = x.to(device), weight.to(device)
    F.linear(on_device[0], on_device[1][:4096]).cpu()
    before = peak_bytes(reset=True)
    actual = F.linear(*on_device).cpu()
    assert peak_bytes() - before < weight.nbytes / 2
    assert actual.float().equal(F.linear(x.float(), weight.float()))
