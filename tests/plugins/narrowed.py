"""The plugin ``graphed`` with no dtype of 64 bits and no bfloat16. Being shown one is an error."""

import dataclasses

import graphed

from devicehub.plugin import Operand, hookimpl

devicehub_device = graphed.devicehub_device
devicehub_allocator = graphed.devicehub_allocator
devicehub_compiler = graphed.devicehub_compiler


@hookimpl
def devicehub_missing_dtypes():
    import torch

    return [torch.int64, torch.float64, torch.complex128, torch.bfloat16]


@hookimpl
def devicehub_kernels():
    def guarded(kernel):
        def prepare(*values):
            dtypes = {
                each.dtype if isinstance(each, Operand) else each
                for each in values
                if each.__hash__
            }
            assert dtypes.isdisjoint(devicehub_missing_dtypes()), (kernel.op, values)
            return kernel.prepare(*values)

        return dataclasses.replace(kernel, prepare=prepare)

    return [guarded(kernel) for kernel in graphed.devicehub_kernels()]
