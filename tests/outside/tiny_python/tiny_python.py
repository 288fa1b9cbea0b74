"""An outside plugin in Python: memory that the host cannot address, and one kernel."""

import math

import numpy as np

from devicehub.plugin import Allocator, Card, Declined, Device, Kernel, hookimpl


class Memory(Allocator):
    def allocate(self, card, size):
        return bytearray(size)


def array(launch, operand):
    buffer, offset = launch.memory(operand)
    return np.frombuffer(buffer, np.float32, math.prod(operand.shape), offset).reshape(
        operand.shape
    )


def mm(out, left, right):
    import torch

    if out.dtype != torch.float32:
        raise Declined("it takes only float32")
    return lambda launch: np.matmul(
        array(launch, left), array(launch, right), out=array(launch, out)
    )


@hookimpl
def devicehub_device():
    return Device([Card("Tiny", 2**30)])


@hookimpl
def devicehub_allocator():
    return Memory()


@hookimpl
def devicehub_kernels():
    return [Kernel("aten::mm", mm)]
