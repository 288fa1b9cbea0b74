"""cpu_ref with operators of its own."""

import numpy
from devicehub_cpu_ref import devicehub_allocator, devicehub_device  # noqa: F401

from devicehub.plugin import (
    BackwardCall,
    Declined,
    Kernel,
    Takes,
    TorchCpuKernels,
    VendorOperator,
    hookimpl,
)


def scaled_square(x, *, factor):
    return factor * x * x, x.max()


def scaled_square_gradients(gradients, call):
    return {"x": call.x.new_zeros(()).addcmul(gradients[0], call.x, value=2 * call.factor)}


def prepare_scaled_square(x, factor):
    if x.dtype.itemsize != 4:
        raise Declined("it takes float32")

    def array(memory, shape):
        return numpy.ndarray(shape, numpy.float32, *memory)

    def run(launch):
        given = array(launch.memory(x), x.shape)
        array(launch.output(0, x.dtype, x.shape), x.shape)[...] = factor * given * given
        array(launch.output(1, x.dtype, ()), ())[...] = given.max()

    return run


@hookimpl
def devicehub_operators():
    return [
        VendorOperator(
            "acme::scaled_square(Tensor x, *, float factor=2) -> (Tensor, Tensor)",
            scaled_square,
            scaled_square_gradients,
            side_results=(1,),
        ),
        VendorOperator(
            "acme::grow(Tensor x, Tensor rate, float gain=1, Tensor? shift=None) -> Tensor",
            lambda x, rate, gain, shift: gain * (x * rate + (0 if shift is None else shift)).exp(),
            backward_call=BackwardCall("acme::grow_backward", ("grad", "result0", "rate"), ("x",)),
        ),
        VendorOperator(
            "acme::grow_backward(Tensor grad, Tensor grown, Tensor rate) -> Tensor",
            lambda grad, grown, rate: grad * grown * rate,
        ),
        VendorOperator(
            "acme::products(Tensor[] xs, Tensor y) -> Tensor[]", lambda xs, y: [x * y for x in xs]
        ),
    ]


@hookimpl
def devicehub_kernels():
    return [
        Kernel("acme::scaled_square", prepare_scaled_square, Takes.OWN_OUTPUTS),
        TorchCpuKernels(),
    ]
