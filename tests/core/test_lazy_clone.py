"""``_lazy_clone`` copies at the first write, and no sooner."""

import pytest
import torch
from torch.nn import functional

import devicehub
from devicehub import formats

#: Earlier releases let no device make the copy itself, so there it is made at once.
LAZY = torch.__version__ >= "2.13"
is_lazy = torch._C._is_cow_tensor

WRITES = {
    "kernel": lambda x: x.add_(1),
    "view": lambda x: x[1:, ::2].mul_(2),
    "out": lambda x: torch.neg(x + 1, out=x),
    "list": lambda x: torch._foreach_add_([x[0], x[2]], 1),
    "upload": lambda x: x.copy_(torch.ones(4, 4)),
    "copy": lambda x: x[0].copy_(x[1]),
    "index": lambda x: x.index_put_((torch.tensor([1], device=x.device),), x[0] * 0),
    "decomposition": lambda x: x.logit_(0.1),
    "fallback": lambda x: x.digamma_().nan_to_num_(0, 0, 0),
    "undeclared": lambda x: functional.batch_norm(x * 2, x[0], x[1], training=True),
    "storage": lambda x: x.untyped_storage().fill_(0),
    "storage slice": lambda x: x.untyped_storage()[0:8].fill_(0),
    "dlpack": lambda x: torch.from_dlpack(x).zero_(),
    "resize": lambda x: x.resize_(5, 4).fill_(3).resize_(4, 4),
}


@pytest.mark.parametrize("written", [0, 1], ids=["original", "clone"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_reaches_only_its_own_tensor(device, write, written):
    devicehub.use(device.type, fallback="allow")
    values = torch.arange(1.0, 17).view(4, 4)
    x = values.to(f"{device}:1")
    pair = [x, torch._lazy_clone(x)]
    expected = values.clone()
    for tensor in (expected, pair[written]):
        WRITES[write](tensor)
    torch.testing.assert_close(pair[written].cpu(), expected)
    assert pair[1 - written].cpu().equal(values) and not expected.equal(values)
    assert not is_lazy(pair[written]) and is_lazy(pair[1 - written]) == LAZY


@pytest.mark.skipif(not LAZY, reason="this torch has no hook for copy-on-write")
def test_reads_copy_nothing_and_the_last_owner_keeps_the_memory(device):
    devicehub.use(device.type, fallback="allow")
    module, x = torch.get_device_module(device), torch.rand(64, 64).to(device)
    address, before = x.data_ptr(), module.memory_allocated()
    clones = [torch._lazy_clone(x) for _ in range(2)]
    for y in clones:
        y + x, y @ y, y.cpu(), y[0, 0].item(), y.digamma(), y.clone(), y.t().sum()
    assert all(map(is_lazy, [x, *clones])) and module.memory_allocated() == before
    assert x.data_ptr() != address and x.equal(y)
    del clones
    assert y.add_(1).data_ptr() == address and y.equal(x + 1)
    del y
    assert module.memory_allocated() == before


def test_the_last_owner_waits_for_a_copy_on_another_stream(device):
    x = torch.ones(8, device=device)
    y = torch._lazy_clone(x)
    torch.accelerator.synchronize()
    with torch.Stream(device):
        y.add_(1)
    assert x.zero_().tolist() == [0] * 8
    torch.accelerator.synchronize()
    assert y.tolist() == [2] * 8


def test_an_exported_tensor_is_copied_at_once(device):
    x = torch.ones(3, device=device)
    alias, y = torch.from_dlpack(x), torch._lazy_clone(x)
    alias.zero_()
    assert (x.tolist(), y.tolist()) == ([0] * 3, [1] * 3)


@pytest.mark.devices("npu")
def test_a_format_survives_the_copy(device):
    values = torch.randn(17, 33).half()
    x = formats.cast(values.to(device), 29)
    y = torch._lazy_clone(x)
    x[0].zero_()
    assert formats.packing(x).format == 29 and y.cpu().equal(values)
    assert x.cpu().equal(values.index_fill(0, torch.tensor(0), 0))


@pytest.mark.devices("npu")
def test_replays_write_no_clone(device):
    x, step = torch.zeros(3, device=device), torch.ones(3, device=device)
    before, steps = torch._lazy_clone(x), torch._lazy_clone(step)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = x.add_(step) * 2
    graph.replay()
    between, kept = torch._lazy_clone(x), torch._lazy_clone(result)
    step.fill_(10)
    graph.replay()
    found = [each[0].item() for each in (before, between, x, kept, result, steps)]
    assert found == [0, 1, 11, 2, 22, 1]
