"""Gated linear units, and the GELU that is written out."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from devicehub.fx import value
from devicehub_npu.fusion.program import Program
from devicehub_npu.fusion.spellings import is_number, operands, read
from devicehub_npu.fusion.values import alike, is_dense, on_card

npu = torch.ops.npu


def _beside(node: Any, name: str, number: float) -> Any:
    """The other operand of a sum or a product with this number."""
    for x, found in operands(node, name):
        if is_number(found) and math.isclose(found, number, rel_tol=1e-7):
            return x
    return None


def fuse_gelu(program: Program, node: fx.Node) -> None:
    """``0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))``"""
    for half, factor in operands(node, "mul"):
        x, tanh = _beside(half, "mul", 0.5), read(_beside(factor, "add", 1))
        if tanh[0] != "tanh" or not on_card(node, x) or not (is_dense(node) and is_dense(x)):
            continue
        for linear, cubic in operands(_beside(tanh[1], "mul", math.sqrt(2 / math.pi)), "add"):
            fits = linear is x and read(_beside(cubic, "mul", 0.044715)) == ("pow", x, 3)
            if fits and program.can_replace(node, x):
                gelu = program.replace(
                    node, functional.gelu, program.cast(node, x, value(node).dtype)
                )
                gelu.kwargs = {"approximate": "tanh"}
                return


def gate_of_halves(x: Tensor, activation: str, gate_first: bool) -> Tensor:
    if activation == "silu":
        return npu.npu_swiglu(x)
    return npu.npu_geglu(x, -1, int(activation == "tanh"), gate_first)[0]


def gate_of_two(gate: Tensor, other: Tensor, activation: str) -> Tensor:
    # Stacked, they cost no copy. But CANN's GeGLU would give a single row to a single core.
    if activation == "silu":
        return npu.npu_swiglu(torch.stack([gate, other]), 0).squeeze(0)
    return gate_of_halves(torch.cat([gate, other], -1), activation, True)


def fuse_gate(program: Program, node: fx.Node) -> None:
    for activated, other in operands(node, "mul"):
        if (call := read(activated))[0] != "activation":
            continue
        _, gate, activation = call
        if not (on_card(node, gate, other) and alike(node, gate, other) and is_dense(node)):
            continue
        match read(gate), read(other):
            case ("part", x, half), ("part", y, rest) if x is y and is_dense(x):
                halves = {half, rest} == {"first", "second"}
                fits = halves and (half == "first" or activation != "silu")
                if fits and program.can_replace(node, x):
                    program.replace(node, gate_of_halves, x, activation, half == "first")
                    return
            case ("linear", x, _, _), ("linear", y, _, _) if x is y and value(x).dim() < 8:
                gains = activation == "silu" or value(node).requires_grad
                if gains and program.can_replace(node, gate, other):
                    program.replace(node, gate_of_two, gate, other, activation)
                    return
