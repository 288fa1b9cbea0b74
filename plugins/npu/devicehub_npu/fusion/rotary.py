"""The rotary embedding: ``x * cos + quarter_turn(x) * sin``."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx

from devicehub.fx import hints, same, value
from devicehub_npu.fusion.program import Program
from devicehub_npu.fusion.spellings import operands, read, source, with_casts
from devicehub_npu.fusion.values import on_card, order_of_rows, permuted

HEAD_SIZE_LIMIT, BROADCAST_LIMIT = 896, 1000


def rotary(
    x: Tensor, cos: Tensor, sin: Tensor, mode: str, dtype: torch.dtype, order: list[int]
) -> Tensor:
    tensors = (each[(None,) * (x.dim() - each.dim())] for each in (x.to(cos.dtype), cos, sin))
    rotated = torch.ops.npu.npu_rotary_mul(*(permuted(each, order) for each in tensors), mode)
    return permuted(rotated, order, back=True).to(dtype)


def in_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def _turned(node: Any) -> tuple[Any, str]:
    """The tensor whose pairs (a, b) the node has as (-b, a), and how they are paired."""
    joined, mode, parts = read(node), "half", ("cat", "second", "first")
    if joined[0] == "reshape":
        joined, mode, parts = read(joined[1]), "interleave", ("stack", "odd", "even")
    if len(joined) != 4 or joined[:2] != (parts[0], -1) or read(joined[2])[0] != "neg":
        return None, ""
    match read(read(joined[2])[1]), read(joined[3]):
        case ("part", x, second), ("part", y, first) if x is y and (second, first) == parts[1:]:
            return source(x) if same(value(node).shape, value(x).shape) else None, mode
    return None, ""


def _kernel_takes(x: Tensor, cos: Tensor, mode: str, order: list[int], learned: bool) -> bool:
    """CANN has only the broadcasts that the layouts of attention need."""

    def as_given(tensor: Tensor) -> list[int]:
        sizes = [1] * (x.dim() - tensor.dim()) + hints(tensor.shape)
        return [1] * (4 - x.dim()) + [sizes[dim] for dim in order]

    (*sizes, head), (*own, _) = as_given(x), as_given(cos)
    kept = [(1, 0, 0), (0, 1, 0), (0, 0, 1)]
    if mode == "half":
        kept += [(1, 1, 1), (1, 1, 0)] + [(1, 0, 1)] * (sizes[0] < sizes[2])
    repeats = [size // factor for size, factor in zip(sizes, own, strict=True)]
    most = math.prod(repeats) if learned or mode != "half" else max(repeats)
    shapes = [[size**keep for size, keep in zip(sizes, each, strict=True)] for each in kept]
    return head < HEAD_SIZE_LIMIT and most < BROADCAST_LIMIT and own in shapes


def fuse_rotary(program: Program, node: fx.Node) -> None:
    for straight, crossed in operands(node, "add"):
        for turned, sin in operands(crossed, "mul"):
            x, mode = _turned(source(turned))
            for same_x, cos in operands(straight, "mul") if x else ():
                if source(same_x) is x and on_card(node, x, cos, sin):
                    return _replace(program, node, x, source(cos), source(sin), mode)
    return None


def _replace(program: Program, node: fx.Node, x: Any, cos: Any, sin: Any, mode: str) -> None:
    shape, factors = value(x).shape, value(cos).shape
    whole = same(value(node).shape, shape) and same(factors[-1:], shape[-1:])
    if not (whole and len(shape) <= 4 and same(factors, value(sin).shape)):
        return
    learned = value(cos).requires_grad or value(sin).requires_grad
    for root in reversed(with_casts(node)):
        order, dtype = order_of_rows(root), value(root).dtype
        fits = order and _kernel_takes(value(x), value(cos), mode, order, learned)
        if fits and program.can_replace(root, x, cos, sin):
            working = torch.promote_types(value(x).dtype, dtype)
            cos, sin = (
                program.cast(root, each, working)
                if learned
                else program.shared(root, (each, working), in_dtype, each, working)
                for each in (cos, sin)
            )
            program.replace(root, rotary, x, cos, sin, mode, dtype, order)
            return
