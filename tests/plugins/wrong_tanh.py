"""A device whose tanh reads any tensor as if it were contiguous. All else falls back."""

from devicehub_cpu_ref import devicehub_allocator, devicehub_device  # noqa: F401

from devicehub.plugin import Kernel, Takes, hookimpl


@hookimpl
def devicehub_kernels():
    import torch

    def flat(launch, operand):
        buffer, offset = launch.memory(operand)
        count = torch.Size(operand.shape).numel()
        return torch.frombuffer(buffer, dtype=operand.dtype, count=count, offset=offset)

    def prepare(result, x):
        return lambda launch: torch.tanh(flat(launch, x), out=flat(launch, result))

    return [Kernel("aten::tanh", prepare, Takes.STRIDES)]
