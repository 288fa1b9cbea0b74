"""A device whose few NumPy kernels record what the core shows them."""

import numpy as np
from opaque import devicehub_allocator, devicehub_device  # noqa: F401

from devicehub.plugin import Declined, Decomposition, Kernel, Storage, Takes, hookimpl

prepared = []
REVERSED = 7


def array(launch, operand):
    if not hasattr(operand, "slot"):
        return operand
    buffer, offset = launch.memory(operand)
    dtype = np.dtype(str(operand.dtype).removeprefix("torch."))
    return np.ndarray(
        operand.shape, dtype, buffer, offset, [s * dtype.itemsize for s in operand.strides]
    )


def kernel(op, compute, takes=Takes.NOTHING):
    def prepare(out, *arguments):
        prepared.append((op, out, *arguments))
        if out.dtype.is_complex or getattr(arguments[-1], "format", None):
            raise Declined("it takes nothing so exotic")

        def run(launch):
            array(launch, out)[...] = compute(*(array(launch, value) for value in arguments))

        return run

    return Kernel(op, prepare, takes)


def cumsum(out, source, dim, dtype):
    def run(launch):
        # Wrong if the core lets the output alias the input.
        array(launch, out)[...] = 0
        array(launch, out)[...] = np.cumsum(array(launch, source), dim)

    return run


def masked_select(source, mask):
    def run(launch):
        chosen = array(launch, source)[array(launch, mask)]
        buffer, offset = launch.output(0, source.dtype, source.shape)
        np.ndarray(chosen.shape, chosen.dtype, buffer, offset)[...] = chosen
        launch.output(0, source.dtype, chosen.shape)

    return run


def repack(out, source):
    return lambda launch: np.copyto(
        array(launch, out).reshape(-1), array(launch, source).reshape(-1)[::-1]
    )


def lay_out(format, dtype, shape):
    if not shape:
        raise Declined("a number has no order")
    return (*shape, 2)


def late_refusal(out, source):
    def run(launch):
        raise Declined("it changed its mind")

    return run


def broken(source):
    raise ZeroDivisionError("a slip in the kernel")


@hookimpl
def devicehub_storage():
    return Storage({"reversed": REVERSED}, lay_out)


@hookimpl
def devicehub_kernels():
    raw = Takes.STRIDES | Takes.BROADCAST | Takes.HOST_SCALARS | Takes.FORMATS
    return [
        kernel("aten::add.Tensor", lambda a, b, alpha: a + alpha * b),
        kernel("aten::mul.Tensor", lambda a, b: a.astype(np.float64) * b, raw),
        kernel("aten::copy_", lambda to, source, non_blocking: source, Takes.STRIDES),
        kernel("aten::tan", broken),
        Kernel("aten::cumsum", cumsum),
        Kernel("aten::masked_select", masked_select, Takes.OWN_OUTPUTS),
        Kernel("aten::erf", late_refusal),
        Kernel("devicehub::repack", repack),
        Decomposition("aten::neg", lambda x: x * -1),
        Decomposition("aten::cos", lambda x: (x + np.pi / 2).sin()),
    ]
