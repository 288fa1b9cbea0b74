"""Matrix products: what is added to one joins it, and those of one input go together."""

from __future__ import annotations

import collections
import operator
from typing import Any

import torch
from torch import fx

from devicehub.fx import hints, same, value
from devicehub_npu import settings
from devicehub_npu.fusion.functional import bring_before, calls, emit, is_backward, replace
from devicehub_npu.fusion.program import Program
from devicehub_npu.fusion.spellings import read
from devicehub_npu.fusion.values import alike, is_dense, on_card

aten, npu = torch.ops.aten, torch.ops.npu

LONGEST_ROW = 65535
#: All results of a group exist at once, which a larger one would pay for in memory.
LARGEST_GROUP = 4
_PRODUCTS = aten.mm.default, aten.addmm.default


def share_input_cast(program: Program, node: fx.Node) -> None:
    """Autocast would cast the input again for each linear layer."""
    match read(node):
        case ("linear", x, _, _) if on_card(node, x) and value(node).dtype != value(x).dtype:
            users = [
                user
                for user in sorted(x.users)
                if read(user)[:2] == ("linear", x) and program.in_one_mode([node, user])
            ]
            if len(users) > 1 and program.is_unwritten([x], users):
                cast = program.cast(users[0], x, value(node).dtype)
                for user in users:
                    user.replace_input_with(x, cast)


def _product_behind(node: Any) -> tuple[Any, list[Any]]:
    """The product of which this is the only use, and the sizes in which it is viewed."""
    product, sizes = node, []
    if getattr(node, "target", None) in (aten.view.default, aten._unsafe_view.default):
        product, sizes = node.args
    if getattr(product, "target", None) not in _PRODUCTS or product.kwargs:
        return None, []
    alone = len(node.users) == len(product.users) == 1
    return product if alone and on_card(product) else None, list(sizes)


def fold_additions(graph: fx.Graph) -> None:
    """A bias, or in the backward pass another gradient. A packed weight takes only a bias."""
    backward = is_backward(graph)
    for node in calls(graph, aten.add.Tensor):
        if node.kwargs or not on_card(node, *node.args) or node.args[0] is node.args[1]:
            continue
        for viewed, addend in node.args[::-1], node.args:
            product, sizes = _product_behind(viewed)
            if not product or product.target is not aten.mm.default or not alike(node, viewed):
                continue
            columns, added = value(product).shape[1], value(addend)
            is_bias = added.dtype == value(node).dtype and same(added.shape, [columns])
            is_whole = backward and alike(node, addend) and is_dense(addend)
            fits = is_dense(node) and same(value(node).shape[-1:], [columns])
            if fits and (is_bias or (is_whole and isinstance(columns, int))):
                addend = addend if is_bias else emit(node, aten.view.default, addend, [-1, columns])
                total = emit(node, aten.addmm.default, addend, *product.args)
                replace(node, emit(node, aten.view.default, total, sizes) if sizes else total)
                break


def _kind(node: Any) -> Any:
    """Products of one kind can share a launch. None for one that CANN's grouped product lacks."""
    *bias, x, weight = node.args
    if node.kwargs or not on_card(node, *node.args) or not is_dense(x):
        return None
    if value(x).dtype == torch.float32 and settings.matmul.allow_hf32:
        return None  # it has no such switch
    transposed = is_dense(weight, [1, 0])
    fits = all(1 < size <= LONGEST_ROW for size in hints(value(weight).shape))
    fits &= all(same(value(each).shape, value(node).shape[1:]) for each in bias)
    return (x, node.target, transposed) if fits and (transposed or is_dense(weight)) else None


def _bias(before: fx.Node, bias: Any) -> fx.Node:
    """Beside bfloat16, CANN takes it in float32."""
    if value(bias).dtype != torch.bfloat16:
        return bias
    wide = bias.args[0] if bias.target is aten._to_copy.default else None
    if on_card(wide, dtypes=[torch.float32]) and value(wide).device == value(bias).device:
        return wide  # type: ignore[return-value]
    return emit(before, aten._to_copy.default, bias, dtype=torch.float32)


def _can_join(first: fx.Node, node: fx.Node) -> bool:
    return all(bring_before(each, first) for each in node.all_input_nodes)


def _grouped(group: list[Any], stacked: bool) -> list[fx.Node]:
    first = min(group)
    x, weights = first.args[-2], [node.args[-1] for node in group]
    biases = [_bias(first, bias) for node in group for bias in node.args[:-2]]
    results = emit(first, npu._products.default, x, weights, biases, stacked)
    return [emit(first, operator.getitem, results, i) for i in range(len(value(results)))]


def stack_products(graph: fx.Graph) -> None:
    """The two products of a gated unit are written side by side, where its operator reads them."""
    for node in calls(graph, aten.stack.default):
        parts: Any = node.args[0]
        group, sizes = zip(*map(_product_behind, parts), strict=True)
        if node.args[1:] not in ((), (0,)) or None in group or not is_dense(node):
            continue
        kinds = set(map(_kind, group))
        fits = len(kinds) == 1 < len(group) <= LARGEST_GROUP and None not in kinds
        if fits and alike(*group) and all(_can_join(min(group), each) for each in group):
            (stack,) = _grouped(list(group), stacked=True)
            shape = [len(group), *sizes[0]]
            replace(node, emit(node, aten.view.default, stack, shape) if sizes[0] else stack)


def group_products(graph: fx.Graph) -> None:
    groups: list[list[fx.Node]] = []
    newest: dict[Any, list[fx.Node]] = collections.defaultdict(list)
    for node in calls(graph, *_PRODUCTS):
        if kind := _kind(node):
            group = newest[kind]
            if not 0 < len(group) < LARGEST_GROUP or not _can_join(group[0], node):
                groups.append(group := [])
                newest[kind] = group
            group.append(node)
    for group in groups:
        if len(group) > 1:
            for node, result in zip(group, _grouped(group, stacked=False), strict=True):
                replace(node, result)
