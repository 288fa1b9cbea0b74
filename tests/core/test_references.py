"""The core borrows a call's tensors. Whichever way the call ends, their owners must be the same."""

import contextlib
import sys

import pytest
import torch

import devicehub

CALLS = {
    "kernel": lambda a, b: a + b,
    "in place": lambda a, b: a.add_(b),
    "out": lambda a, b: torch.add(a, a, out=b),
    "resized out": lambda a, b: torch.add(a, b, out=a.new_empty(0)),
    "one tensor twice": lambda a, b: a * a,
    "no elements": lambda a, b: a.index_select(0, a.new_empty(0, dtype=torch.long)),
    "cast": lambda a, b: a.copy_(b.half()),
    "list": lambda a, b: torch.cat([a, b]),
    "lists in place": lambda a, b: torch._foreach_add_([a, b], [a, b]),
    "decomposed": lambda a, b: torch._foreach_add_([a, b], [b, a]),
    "several results": lambda a, b: torch.native_layer_norm(a, (4,), b, None, 1e-5),
    "on the CPU": lambda a, b: a.add_(a[:1].expand(4)),
    "bad shape": lambda a, b: torch.cat([a, b[None]]),
    "bad device": lambda a, b: a + b.cpu(),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_neither_keeps_nor_drops_a_reference(device, name):
    devicehub.use(device.type, fallback="allow")
    before = torch.accelerator.memory_allocated()
    operands = [torch.ones(4, device=device) for _ in range(2)]

    def owners():
        return [(sys.getrefcount(each), each._use_count()) for each in operands]

    expected = owners()
    for _ in range(4):
        with contextlib.suppress(RuntimeError):
            CALLS[name](*operands)
        assert owners() == expected
    operands.clear()
    assert torch.accelerator.memory_allocated() <= before
