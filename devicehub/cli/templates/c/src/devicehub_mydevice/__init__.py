"""The hooks of mydevice, which point at the tables in its C library."""

from importlib.resources import files
from pathlib import Path

from devicehub.plugin import Conformance, Native, hookimpl

# In an editable install the library is not beside this file.
LIBRARY = str(files(__name__) / "libmydevice.so")


@hookimpl
def devicehub_device() -> Native:
    return Native.load(LIBRARY, "mydevice_device_api")


@hookimpl
def devicehub_allocator() -> Native:
    return Native.load(LIBRARY, "mydevice_allocator_api")


@hookimpl
def devicehub_kernels() -> list[Native]:
    return [Native.load(LIBRARY, "mydevice_kernel_api")]


@hookimpl
def devicehub_conformance() -> Conformance:
    return Conformance(expected_failures=Path(__file__).with_name("expected_failures.txt"))
