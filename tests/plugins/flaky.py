"""A device with few kernels, and faults that a program turns on by adding their names to ``on``.

Its other calls are decomposed or run on the CPU. Processes start with those in ``FLAKY_FAULTS``.
"""

import collections
import os

from devicehub_cpu_ref import devicehub_allocator, devicehub_device  # noqa: F401

from devicehub.plugin import hookimpl

on = set(os.environ.get("FLAKY_FAULTS", "").split())
calls = collections.Counter()
#: The memory of the latest result of ``tanh``.
latest = []
libraries = []


@hookimpl
def devicehub_kernels():
    import primitives
    from faulty.kernels import kernel

    def exp(out, x):
        calls["exp"] += 1
        late = "late" in on and calls["exp"] > 20
        out.copy_(x.exp() * (1.01 if "exp" in on or late or ("context" in on and latest) else 1))

    def tanh(out, x):
        latest[:] = [out.copy_(x.tanh())]

    def erf(out, x):
        out.copy_(x.erf())
        if "trample" in on:
            latest[0].flatten()[3] = 9

    own = [kernel(f"aten::{each.__name__}", each) for each in (exp, tanh, erf)]
    return [*own, *primitives.devicehub_kernels()]


@hookimpl
def devicehub_activated():
    """With "dropped", an all-reduce leaves this rank's share out."""
    import torch

    op = torch.ops.c10d.allreduce_.default
    sound = torch.library.get_kernel(op, "PrivateUse1")

    def all_reduce(keys, tensors, *rest):
        if "dropped" in on:
            tensors[0].zero_()
        return sound.call_boxed(keys, tensors, *rest)

    libraries.append(torch.library.Library("c10d", "IMPL"))
    libraries[0].impl(op, all_reduce, "PrivateUse1", with_keyset=True)
