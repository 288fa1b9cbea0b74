"""RMS normalization that is written out, and the residual sum before a normalization."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from devicehub.fx import same, value
from devicehub_npu.fusion.functional import bring_before, calls, emit, replace
from devicehub_npu.fusion.program import Program
from devicehub_npu.fusion.spellings import (
    is_number,
    only_user,
    operands,
    read,
    source,
    uncast,
    with_casts,
)
from devicehub_npu.fusion.values import alike, is_dense, on_card, order_of_rows, permuted

aten, npu = torch.ops.aten, torch.ops.npu


def rms_norm(
    x: Tensor, gamma: Tensor | None, epsilon: float, dtype: torch.dtype, order: list[int]
) -> Tensor:
    x = permuted(x.to(torch.promote_types(x.dtype, dtype)), order)
    if gamma is None:
        gamma = x.new_ones(x.shape[-1])
    elif gamma.dtype != x.dtype:
        gamma = gamma.float()
    return permuted(npu.npu_rms_norm(x, gamma, float(epsilon))[0], order, back=True).to(dtype)


def _epsilon(root: Any, x: fx.Node, exponent: float) -> Any:
    """That of ``(mean(x ** 2) + epsilon) ** exponent``, if the node is this."""
    if (call := read(uncast(root)))[::2] != ("pow", exponent):
        return None
    for mean, epsilon in operands(uncast(call[1]), "add"):
        match read(uncast(mean)):
            case ("mean", squares, -1, True):
                call = read(uncast(squares))
                if (call[0], *map(source, call[1:])) in (("pow", x, 2), ("mul", x, x)):
                    return epsilon
    return None


def _normalized(node: fx.Node) -> Iterator[tuple[Any, Any, Any]]:
    """The input, the weight if there is one, and epsilon."""
    match read(node):
        case ("rms_norm", x, gamma, epsilon):
            yield source(x), gamma, epsilon
        case ("div", x, divisor):
            yield source(x), None, _epsilon(divisor, source(x), 0.5)
    for x, factor in operands(node, "mul"):
        yield source(x), None, _epsilon(factor, source(x), -0.5)


def fuse_rms_norm(program: Program, node: fx.Node) -> None:
    for x, gamma, epsilon in _normalized(node):
        known = (is_number(epsilon) and epsilon >= 0) or isinstance(value(epsilon), torch.SymFloat)
        if not (known and on_card(node, x) and value(x).dim()):
            continue
        ends = [(root, gamma) for root in with_casts(node)]
        scaled: Any = only_user(ends[-1][0])
        for unit, weight in operands(scaled, "mul"):
            if unit is ends[-1][0] and gamma is None and weight is not None:
                ends += [(root, weight) for root in with_casts(scaled)]
        for root, weight in reversed(ends):
            weight = source(weight)
            fits = weight is None or (
                on_card(root, weight) and same(value(weight).shape, value(x).shape[-1:])
            )
            order = fits and order_of_rows(root)
            if order and program.can_replace(root, x, weight):
                program.replace(root, rms_norm, x, weight, epsilon, value(root).dtype, order)
                return


def _with_residual(node: Any) -> tuple[Any, ...] | None:
    """The operator that also adds, and its arguments after the two terms."""
    total = node.args[0]
    first, second = map(value, total.args)
    if node.target is npu.npu_rms_norm.default:
        fits = first.dtype == second.dtype == value(node.args[1]).dtype
        return (npu.npu_add_rms_norm.default, *node.args[1:]) if fits else None
    _, _, gamma, beta, epsilon = node.args
    fits = on_card(gamma, beta) and alike(gamma, beta) and value(node)[1].dtype == torch.float32
    if not fits or value(total).dtype not in (first.dtype, second.dtype):
        return None
    fits = value(gamma).dtype in (torch.float32, value(total).dtype) and is_dense(value(node)[0])
    return (npu.npu_add_layer_norm.default, gamma, beta, epsilon, True) if fits else None


def fuse_residuals(graph: fx.Graph) -> None:
    """The sum is a further result, so the backward pass stays as it is."""
    for node in calls(graph, npu.npu_rms_norm.default, aten.native_layer_norm.default):
        total: Any = node.args[0]
        if total.target is not aten.add.Tensor or total.kwargs or not on_card(total, *total.args):
            continue
        if not (same(*(value(term).shape for term in total.args)) and is_dense(total)):
            continue
        first, found = min(total.users), _with_residual(node)
        if found and all(bring_before(each, first) for each in node.all_input_nodes):
            fused = emit(first, found[0], *total.args, *found[1:])
            replace(total, emit(first, operator.getitem, fused, len(value(fused)) - 1))
            replace(node, fused)
