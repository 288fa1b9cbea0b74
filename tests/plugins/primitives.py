"""A device with opaque memory and only the primitive kernels, so that all else is decomposed.

Each kernel takes no more dtypes than ``PRIMITIVES`` asks of it, apart from other widths.
"""

import math

from devicehub.plugin import Allocator, Card, Declined, Device, Kernel, Operand, Takes, hookimpl

MEMORY = 2**32
MOVING = {"copy_", "fill_", "where", "gather", "scatter"}
INTEGER = {"floor_divide", "bitwise_and"}
REAL = {"arange", "add", "mul", "maximum", "fmod", "eq", "lt", "sum", "amax", "sort", "scatter_add"}


class Memory(Allocator):
    def allocate(self, card, size):
        if size > MEMORY:
            raise MemoryError
        return bytearray(b"\xff") * size


def on_host(launch, value):
    import torch

    if not isinstance(value, Operand):
        return value
    if math.prod(value.shape) == 0:
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    buffer, offset = launch.memory(value)
    span = 1 + sum((n - 1) * step for n, step in zip(value.shape, value.strides, strict=True))
    flat = torch.frombuffer(buffer, dtype=value.dtype, count=span, offset=offset)
    return flat.as_strided(value.shape, value.strides)


def takes_dtype(name, dtype):
    import torch

    if name in INTEGER:
        return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
    if name == "uniform_":
        return dtype in (torch.float32, torch.float64)
    return name in MOVING or dtype.is_floating_point or (name in REAL and not dtype.is_complex)


def kernel(op):
    import torch

    name, _, overload = op.removeprefix("aten::").partition(".")
    function = getattr(getattr(torch.ops.aten, name), overload or "default")
    schema = function._schema

    def prepare(*values):
        outputs, arguments = values[: len(schema.returns)], values[len(schema.returns) :]
        for operand in values if name in ("eq", "lt", "sum") else outputs:
            if isinstance(operand, Operand) and not takes_dtype(name, operand.dtype):
                raise Declined(f"it does not take {operand.dtype}")

        def run(launch):
            results = [on_host(launch, output) for output in outputs]
            given = dict(zip((each.name for each in schema.arguments), arguments, strict=False))
            given = {key: on_host(launch, value) for key, value in given.items()}
            if name == "arange":
                given["out"] = results[0]
            if name == "sum":
                given["dtype"] = results[0].dtype
            if name == "uniform_":
                seed = hash(launch.random(1)) % 2**63
                given["generator"] = torch.Generator().manual_seed(seed)
            positional = [given.pop(each.name) for each in schema.arguments if not each.kwarg_only]
            computed = function(*positional, **given)
            if not schema.is_mutable:
                parts = computed if isinstance(computed, tuple) else [computed]
                for result, part in zip(results, parts, strict=True):
                    result.copy_(part)

        return run

    return Kernel(op, prepare, Takes.STRIDES)


@hookimpl
def devicehub_device():
    return Device([Card("Primitives", MEMORY)] * 2)


@hookimpl
def devicehub_allocator():
    return Memory()


@hookimpl
def devicehub_kernels():
    from devicehub.decompositions import PRIMITIVES

    return [kernel(op) for op in PRIMITIVES]
