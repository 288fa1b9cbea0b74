"""The plugin ``graphed``, with sound kernels and a compiler whose erf is 0.1% too large."""

import graphed
from graphed import devicehub_allocator, devicehub_device, devicehub_kernels  # noqa: F401

from devicehub.plugin import hookimpl


@hookimpl
def devicehub_compiler():
    graphed.faults["aten::erf"] = lambda x: x.erf() * 1.001
    return graphed.devicehub_compiler()
