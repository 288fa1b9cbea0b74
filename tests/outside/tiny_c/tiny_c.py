"""An outside plugin in C: the hooks only point at its tables."""

from importlib.util import find_spec

from devicehub.plugin import Native, hookimpl

LIBRARY = find_spec("tiny_c_tables").origin


@hookimpl
def devicehub_device():
    return Native.load(LIBRARY, "device")


@hookimpl
def devicehub_allocator():
    return Native.load(LIBRARY, "allocator")


@hookimpl
def devicehub_kernels():
    return [Native.load(LIBRARY, "kernels")]
