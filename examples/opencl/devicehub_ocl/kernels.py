"""The primitive kernels, from which devicehub makes the other operators."""

from functools import partial
from typing import Any

import torch

from devicehub.plugin import Declined, Kernel, Launch, Operand, Run, Takes

from .programs import Program, Sizes, constant, header_for

#: How many elements one work item reduces. Longer rows take several passes.
CHUNK = 128
MAXIMUM = "a != a || a > b ? a : b"
FUNCTIONS = ("floor", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "erfc")
#: Each operator in OpenCL C, for floats and for integers. Its arguments are a, b and c.
IN_C = {
    "add.Tensor": ("a + c * b",) * 2,
    "mul.Tensor": ("a * b",) * 2,
    "maximum": (MAXIMUM,) * 2,
    "eq.Tensor": ("a == b",) * 2,
    "lt.Tensor": ("a < b",) * 2,
    "fmod.Tensor": ("fmod(a, b)", "truncated_remainder(a, b, fault)"),
    "floor_divide": (None, "floor_divide(a, b, fault)"),
    "bitwise_and.Tensor": (None, "a & b"),
    "div.Tensor": ("a / b", None),
    "pow.Tensor_Tensor": ("pow(a, b)", None),
    "atan2": ("atan2(a, b)", None),
    **{name: (f"{name}(a)", None) for name in FUNCTIONS},
}


def elementwise(kernel: str, dtype: torch.dtype, out: Operand, *inputs: Operand | float) -> Run:
    header, still = header_for(kernel, dtype, out.dtype), (0,) * len(out.shape)
    operands = [x if isinstance(x, Operand) else constant(x, dtype) for x in (out, *inputs)]
    program = Program(header, out.shape, [getattr(x, "strides", still) for x in operands])

    def run(launch: Launch, numbers: Sizes = (0, 0, 0)) -> None:
        places = [x if type(x) is tuple else launch.memory(x) for x in operands]
        program(launch, *places, numbers=numbers)

    return run


def pointwise(formulas: tuple[str | None, ...], out: Operand, *inputs: Operand | float) -> Run:
    dtype = next((x.dtype for x in inputs if isinstance(x, Operand)), out.dtype)
    if (formula := formulas[not dtype.is_floating_point]) is None:
        raise Declined(f"it does not take {dtype}")
    return elementwise(f"POINTWISE {formula}", dtype, out, *inputs)


def copy(out: Operand, self: Operand, source: Operand, non_blocking: bool = False) -> Run:
    return elementwise("POINTWISE a", source.dtype, out, source)


def fill(out: Operand, self: Operand, value: float) -> Run:
    whole = isinstance(value, float) and value.is_integer() and not out.dtype.is_floating_point
    return elementwise("POINTWISE a", out.dtype, out, int(value) if whole else value)


def where(out: Operand, condition: Operand, a: Operand, b: Operand) -> Run:
    return elementwise("WHERE", out.dtype, out, a, b, condition)


def arange(out: Operand, start: float, end: float, step: float) -> Run:
    return pointwise(("fma(i, b, a)", "a + i * b"), out, start, step)


def uniform(out: Operand, self: Operand, low: float, high: float, generator: None) -> Run:
    if not 0 <= high - low <= torch.finfo(torch.float32).max:
        raise Declined("its bounds are no range")
    draw = pointwise(("uniform(a, b, number[0], number[1] + i)", None), out, low, high)

    def run(launch: Launch) -> None:
        seed, offset = launch.random(out.numel)
        draw(launch, (seed - 2**63, offset, 0))

    return run


def reduce(formula: str, out: Operand, a: Operand, dims: Sizes | None, *_: Any) -> Run:
    if not a.numel:
        return fill(out, out, 0)  # a sum, since the maximum of nothing is an error
    if a.dtype != out.dtype and out.dtype not in (torch.int64, torch.float32):
        raise Declined(f"it does not convert to {out.dtype}")
    reduced = {dim % max(len(a.shape), 1) for dim in dims or range(len(a.shape))}
    order = sorted(range(len(a.shape)), key=reduced.__contains__)
    shape, strides = [a.shape[dim] for dim in order], [a.strides[dim] for dim in order]
    rows, length, dtype, passes = out.numel, a.numel // out.numel, a.dtype, []
    while length > 1 or not passes:
        header, chunks = header_for(f"REDUCE {formula}", dtype, out.dtype), -(-length // CHUNK)
        passes.append((Program(header, shape, [strides] * 2, rows * chunks), length, chunks))
        shape, strides, length, dtype = [rows * chunks], [1], chunks, out.dtype

    def run(launch: Launch) -> None:
        source = launch.memory(a)
        for program, length, chunks in passes:
            to = launch.scratch(rows * chunks * 8) if chunks > 1 else launch.memory(out)
            program(launch, to, source, numbers=(length, chunks, CHUNK))
            source = to

    return run


def replaced(strides: Sizes, dim: int, stride: int = 0) -> list[int]:
    return [stride if position == dim else each for position, each in enumerate(strides)]


def moved_last(values: Sizes, dim: int) -> list[int]:
    return [*values[:dim], *values[dim + 1 :], *values[dim : dim + 1]]


def along(operand: Operand, dim: int) -> Sizes:
    """The dimension counted from the front, its size and its stride."""
    shape, strides = operand.shape or (1,), operand.strides or (0,)
    return dim % len(shape), shape[dim], strides[dim]


def bmm(out: Operand, a: Operand, b: Operand) -> Run:
    strides = [out.strides, replaced(a.strides, 2), replaced(b.strides, 1)]
    program = Program(header_for("BMM", a.dtype, out.dtype), out.shape, strides)
    numbers = (a.shape[2], a.strides[2], b.strides[1])
    return lambda launch: program(launch, *map(launch.memory, (out, a, b)), numbers=numbers)


def index_strides(index: Operand, *strides: Sizes) -> list[Sizes]:
    if index.dtype != torch.int64:
        raise Declined("it takes only int64 indices")
    # torch lets a tensor of no dimensions stand for one of one.
    return [(each or (0,))[: len(index.shape)] for each in (*strides, index.strides)]


def gather(out: Operand, a: Operand, dim: int, index: Operand, sparse_grad: bool) -> Run:
    dim, limit, step = along(a, dim)
    strides = index_strides(index, out.strides, replaced(a.strides, dim))
    program = Program(header_for("GATHER", a.dtype, a.dtype), index.shape, strides)
    numbers = (limit, step, 0)
    return lambda launch: program(launch, *map(launch.memory, (out, a, index)), numbers=numbers)


def scatter(formula: str, out: Operand, a: Operand, dim: int, index: Operand, src: Operand) -> Run:
    begin = copy(out, out, a)
    if not index.numel:
        return begin
    dim, limit, step = along(out, dim)
    _, length, _ = along(index, dim)
    strides = index_strides(index, replaced(out.strides, dim), src.strides)
    header = header_for(f"SCATTER {formula}", a.dtype, a.dtype)
    shape, *strides = (moved_last(each, dim) for each in (index.shape, *strides))
    program = Program(header, shape, strides, index.numel // length)

    def run(launch: Launch) -> None:
        if launch.memory(out) != launch.memory(a):
            begin(launch)
        program(launch, *map(launch.memory, (out, src, index)), numbers=(limit, step, length))

    return run


def sort(out: Operand, indices: Operand, a: Operand, stable: bool, dim: int, down: bool) -> Run:
    dim, length, _ = along(a, dim)
    layouts = (a.shape, out.strides, a.strides, a.strides, indices.strides)
    shape, *strides = (moved_last(each, dim) for each in layouts)
    merge = Program(header_for("MERGE", a.dtype, a.dtype), shape, strides)
    last = max(0, (length - 1).bit_length() - 1)

    def run(launch: Launch) -> None:
        values, keys = launch.memory(out), launch.memory(a)
        order, spare = launch.scratch(a.numel * 8), launch.scratch(a.numel * 8)
        for level in range(last + 1):
            merged = launch.memory(indices) if level == last else spare
            merge(launch, values, keys, order, merged, numbers=(length, 1 << level, down))
            order, spare = merged, order

    return run


STRIDES, SCALARS, IN_PLACE = Takes.STRIDES, Takes.HOST_SCALARS, Takes.IN_PLACE
KERNELS = [
    *(Kernel(f"aten::{op}", partial(pointwise, c), STRIDES | SCALARS) for op, c in IN_C.items()),
    Kernel("aten::copy_", copy, STRIDES),
    Kernel("aten::fill_.Scalar", fill, STRIDES),
    Kernel("aten::where.self", where, STRIDES),
    Kernel("aten::arange.start_out", arange),
    Kernel("aten::uniform_", uniform, STRIDES),
    Kernel("aten::sum.dim_IntList", partial(reduce, "a + b")),
    Kernel("aten::amax", partial(reduce, MAXIMUM)),
    Kernel("aten::bmm", bmm, STRIDES),
    Kernel("aten::gather", gather, STRIDES),
    Kernel("aten::scatter.src", partial(scatter, "b"), STRIDES | IN_PLACE),
    Kernel("aten::scatter_add", partial(scatter, "a + b"), STRIDES | IN_PLACE),
    Kernel("aten::sort.stable", sort, STRIDES),
]
