"""Checks that torch makes only inside a pointwise operator's CPU kernel."""

import itertools

import pytest
import torch

import devicehub

pytestmark = pytest.mark.devices("npu", "primitives")
UNTAGGED = ("complex", "floor_divide", "hardswish", "hardtanh_backward", "polar", "rsub")


def pointwise_operators():
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(
            name, "CPU"
        ):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if torch.Tag.pointwise in op.tags or packet in UNTAGGED:
                yield op


def outcome(op, where, dtype, out=None, **numbers):
    """The error of a call on ones, or None."""
    values = {}
    for argument in op._schema.arguments:
        if "Tensor" in str(argument.type):
            own = out if argument.is_out else torch.bool if argument.name == "condition" else dtype
            values[argument.name] = torch.ones(2, dtype=own).to(where)
        elif "number" in str(argument.type) or not argument.has_default_value():
            values[argument.name] = None if "str" in str(argument.type) else 1
    try:
        op(**values | numbers)
    except RuntimeError as error:
        return str(error)
    return None


def check_refusals(device, calls, least):
    devicehub.use(fallback="allow")
    refused = 0
    for op, dtype, changes in calls:
        if outcome(op, "cpu", dtype, out=dtype) is None:
            expected = outcome(op, "cpu", dtype, **changes)
            assert outcome(op, device, dtype, **changes) == expected, (op, dtype, changes)
            refused += expected is not None
    assert refused >= least


def test_a_destination_of_another_dtype(device):
    pairs = [(torch.float32, torch.float64), (torch.int32, torch.int64)]
    calls = (
        (op, dtype, {"out": out})
        for op, (dtype, out) in itertools.product(pointwise_operators(), pairs)
        if op._schema.arguments[-1].is_out
    )
    check_refusals(device, calls, least=30)


def test_a_number_outside_the_dtype(device):
    numbers = [(torch.int8, 300), (torch.uint8, -300), (torch.int32, 2**40)]
    numbers += [(torch.float16, 1e6), (torch.float32, 1e39)]
    calls = (
        (op, dtype, {argument.name: number, "out": dtype})
        for op, (dtype, number) in itertools.product(pointwise_operators(), numbers)
        for argument in op._schema.arguments
        if "number" in str(argument.type)
    )
    check_refusals(device, calls, least=100)


@pytest.mark.parametrize(
    "invalid",
    [
        lambda x: torch._foreach_clamp_max([x], 300),
        lambda x: torch._foreach_clamp_min_([x], [-300]),
        lambda x: torch._foreach_add_([x], [x], alpha=300),
        lambda x: torch.complex(x.float(), x.float(), out=x.to(torch.complex128)),
        lambda x: x.to(torch.complex64).abs_(),
    ],
)
def test_lists_and_complex_numbers(device, invalid):
    devicehub.use(fallback="allow")
    for where in ("cpu", device):
        with pytest.raises(RuntimeError, match=r"overflow|ComplexDouble|In-place abs"):
            invalid(torch.ones(2, dtype=torch.int8, device=where))


def test_what_the_cpu_takes_stays_on_the_device(device):
    x = torch.tensor([1, -2], dtype=torch.int32, device=device)
    assert torch.lt(x, 2**31 - 1, out=torch.empty_like(x)).tolist() == [1, 1]
    assert x.clamp(max=1e10).tolist() == [1, -2]
    assert x.half().clamp(max=torch.inf).tolist() == [1, -2]
