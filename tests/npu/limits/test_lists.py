"""The foreach operators, loss scaling and the fused optimizers, at the edges of what CANN takes."""

import ctypes
from ctypes import POINTER, c_char_p, c_size_t, c_uint32, c_void_p

import pytest
import torch
from devicehub_npu import library
from npu.kernel_checks import check

import devicehub

pytestmark = pytest.mark.devices("npu")


class Kernel(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("op", c_char_p))


class KernelTable(ctypes.Structure):
    _fields_ = (
        *(("size", c_size_t), ("version", c_uint32), ("context", c_void_p), ("message", c_void_p)),
        *(("count", c_size_t), ("kernels", POINTER(POINTER(Kernel)))),
    )


def foreach_kernels():
    table = KernelTable.from_address(library.kernel_table())
    names = [kernel.contents.op.decode() for kernel in table.kernels[: table.count]]
    return [name for name in names if name.startswith("aten::_foreach_")]


def members():
    return [torch.rand(shape) / 2 + 0.25 for shape in ((2, 3), (), (5,))]


def test_every_foreach_kernel_follows_its_tensors_to_new_addresses(device):
    """Each run of `check` has new inputs and outputs, and the last two rebind a kept executor."""
    kernels = foreach_kernels()
    assert len(kernels) > 90
    for kernel in kernels:
        name, _, overload = kernel.removeprefix("aten::").partition(".")
        op = getattr(getattr(torch.ops.aten, name), overload or "default")
        numbers = [2, 2, 2] if "addc" in name else [2, 0.5, 3]
        by_type = {"List[Tensor]": members, "List[number]": numbers.copy, "number": lambda: 2}
        required = [each for each in op._schema.arguments if not each.has_default_value()]
        check(kernel, op, *(by_type[str(argument.type)]() for argument in required))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch._foreach_add_(x, x, alpha=2),
        lambda x: torch._foreach_div_(x, 2),
        torch._foreach_zero_,
    ],
)
def test_strided_members_are_updated(device, function):
    check("", lambda x: function([x.t(), x.new_ones(2)]), torch.randn(2, 3))


def test_strided_gradients_are_unscaled(device):
    devicehub.use(device.type, fallback="allow")

    def unscale(gradient, found, scale):
        torch._amp_foreach_non_finite_check_and_unscale_([gradient.t()], found, scale)

    check("", unscale, torch.randn(2, 3), torch.zeros(()), torch.tensor(0.5))


def test_a_flag_of_two_elements_is_refused_as_on_the_cpu(device):
    devicehub.use(device.type, fallback="allow")
    gradient, found, scale = (torch.ones(size, device=device) for size in (3, 2, 1))
    with pytest.raises(RuntimeError, match="1-element"):
        torch._amp_foreach_non_finite_check_and_unscale_([gradient], found, scale)


def test_long_lists_are_split_in_place_too(device):
    check("aten::_foreach_neg_", torch._foreach_neg_, list(torch.randn(101, 2)))
    check("aten::_foreach_zero_", torch._foreach_zero_, list(torch.randn(101, 2)))


@pytest.mark.parametrize("function", [torch._foreach_maximum, torch._foreach_minimum])
def test_an_infinite_bound(device, function):
    check("", function, members(), torch.inf)


def test_a_growth_interval_past_int32(device):
    devicehub.use(device.type, fallback="allow")
    state = torch.tensor(8.0), torch.zeros((), dtype=torch.int32), torch.zeros(())
    check("", lambda *tensors: torch._amp_update_scale_(*tensors, 2, 0.5, 2**40), *state)


def sgd_step(weight, gradient, buffer, dampening=0.0):
    options = {"weight_decay": 0.1, "momentum": 0.9, "lr": 0.1, "dampening": dampening}
    flags = {"nesterov": False, "maximize": False, "is_first_step": False}
    torch._fused_sgd_([weight], [gradient], [buffer], **options, **flags)


def test_sgd_on_matrices_alone(device):
    """These are the calls whose executor CANN repeats."""
    check("", sgd_step, *torch.randn(3, 2, 2))


def test_sgd_with_negative_dampening_is_not_given_to_cann(device):
    check("", lambda *tensors: sgd_step(*tensors, -0.5), *torch.randn(3, 2, 2))
    with devicehub.routes() as routes:
        sgd_step(*(torch.ones(2, device=device) for _ in range(3)), -0.5)
    assert "aten::_fused_sgd_" not in routes.native
