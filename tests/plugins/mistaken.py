"""A device with opaque memory and a few kernels, some of them wrong."""

import time

from opaque import devicehub_allocator, devicehub_device  # noqa: F401

from devicehub.plugin import Declined, Decomposition, Kernel, hookimpl

#: What the kernels have been given.
seen = []


def raises_while_preparing(out, self):
    raise LookupError("in prepare")


def raises_while_running(*values):
    def failing_run(launch):
        raise LookupError("in run")

    return failing_run


def keeps_what_it_gets(out, self, dim, keepdim, dtype):
    return lambda launch: seen.append((self, dtype, launch))


def declines(out, self):
    raise Declined("it is shy")


def slow_sigmoid(self):
    time.sleep(0.2)
    return self.clone()


@hookimpl
def devicehub_kernels():
    return [
        Kernel("aten::sin", raises_while_preparing),
        Kernel("aten::tanh_backward", raises_while_running),
        Kernel("aten::bmm", raises_while_running),
        Kernel("aten::cos", lambda out, self: None),
        Kernel("aten::sum.dim_IntList", keeps_what_it_gets),
        Kernel("aten::erf", declines),
        Decomposition("aten::sigmoid", slow_sigmoid),
    ]
