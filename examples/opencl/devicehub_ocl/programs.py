"""Builds the kernels of kernels.cl, and packs their arguments."""

import functools
import math
import struct
import threading
from collections.abc import Sequence
from pathlib import Path

import pyopencl as cl
import torch

from devicehub.plugin import Declined, Launch

from .runtime import context

#: Each dtype's name in OpenCL C, and how ``struct`` packs it into eight bytes.
TYPES = {
    torch.bool: ("uchar", "?7x"),
    torch.uint8: ("uchar", "B7x"),
    torch.int32: ("int", "i4x"),
    torch.int64: ("long", "q"),
    torch.float32: ("float", "f4x"),
}
MAX_RANK = 8
#: One size for every launch, since some drivers compile a kernel anew for each.
GROUP = 64
#: A buffer and a byte offset, or None and the bits of a number.
Place = tuple[cl.Buffer | None, int]
NOWHERE: Place = (None, 0)
Sizes = Sequence[int]

_pack_starts, _pack_numbers = struct.Struct("4q").pack, struct.Struct("3q").pack
_launching = threading.Lock()  # a kernel's arguments are shared by all threads


def constant(number: float, dtype: torch.dtype) -> Place:
    try:
        return None, struct.unpack("q", struct.pack(TYPES[dtype][1], number))[0]
    except (struct.error, OverflowError, TypeError):
        raise Declined(f"{number} is no {dtype}") from None


@functools.cache
def build(card: int, header: str) -> cl.Kernel:
    source = header + Path(__file__).with_name("kernels.cl").read_text()
    kernel = cl.Program(context(card), source).build("-w").run
    kernel.set_scalar_arg_dtypes([None] * 5 + ["V"])  # or pyopencl guesses, at ten times the cost
    return kernel


@functools.cache
def header_for(kernel: str, takes: torch.dtype, gives: torch.dtype) -> str:
    if lacking := {takes, gives} - TYPES.keys():
        raise Declined(f"it does not take {lacking.pop()}")
    value = "bool" if gives == torch.bool else "OUT"
    macros = [kernel, f"IN {TYPES[takes][0]}", f"OUT {TYPES[gives][0]}", f"VALUE {value}"]
    return "".join(f"#define {macro}\n" for macro in macros)


def pack_layout(shape: Sizes, strides: Sequence[Sizes]) -> list[int]:
    """Merges the dimensions that every operand steps through evenly, which saves divisions."""
    dims: list[list[int]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if dims and dims[-1][1:] == [step * size for step in steps]:
            dims[-1] = [dims[-1][0] * size, *steps]
        elif size != 1:
            dims.append([size, *steps])
    if len(dims) > MAX_RANK:
        raise Declined(f"it takes at most {MAX_RANK} dimensions")
    table = [len(dims)] + [0] * (5 * MAX_RANK)
    for position, dim in enumerate(dims):
        table[1 + position : 1 + len(dim) * MAX_RANK : MAX_RANK] = dim
    return table


class Program:
    """A kernel over a shape: one work item for each element, unless ``items`` says otherwise."""

    def __init__(self, header: str, shape: Sizes, strides: Sequence[Sizes], items: int = 0) -> None:
        items = items or math.prod(shape)
        layout = [items, *pack_layout(shape, strides)]
        self.header, self.layout = header, struct.pack(f"{len(layout)}q", *layout)
        self.grid = (max(1, -(-items // GROUP)) * GROUP,)
        self.can_fault = any(word in header for word in ("fault", "GATHER", "SCATTER"))

    def __call__(self, launch: Launch, *places: Place, numbers: Sizes = (0, 0, 0)) -> None:
        out, a, b, c = (*places, NOWHERE, NOWHERE)[:4]
        stream, kernel = launch.stream, build(launch.card, self.header)
        call = _pack_starts(out[1], a[1], b[1], c[1]) + self.layout + _pack_numbers(*numbers)
        with _launching:
            kernel.set_args(out[0], a[0], b[0], c[0], stream.fault, call)
            stream.latest = cl.enqueue_nd_range_kernel(stream.queue, kernel, self.grid, (GROUP,))
        stream.may_have_faulted |= self.can_fault
