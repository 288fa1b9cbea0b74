"""Repeated work, copies that change nothing, and casts that can go together."""

from __future__ import annotations

import collections
import operator
from typing import Any

import torch
from torch import fx

from devicehub.fx import same, schemas, value
from devicehub_npu.fusion.functional import calls, emit, is_pure, replace
from devicehub_npu.fusion.values import alike, is_dense, on_card

aten, npu = torch.ops.aten, torch.ops.npu

#: As many as one launch takes. Casting more weights ahead of their use would only cost memory.
CASTS_TOGETHER = 24
#: They give a number, and keep nothing of their tensor.
_READERS = aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default
_BY_ONE = aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar, aten.pow.Tensor_Scalar


def _owner(node: Any) -> fx.Node:
    """The node that made the memory of this one."""
    while is_pure(node) and (
        node.target in (operator.getitem, aten._unsafe_view.default, aten.unsafe_split.Tensor)
        or any(result.alias_info for result in schemas(node.target)[0].returns)
    ):
        node = node.args[0]
    return node


def _is_view(node: fx.Node) -> bool:
    return _owner(node) is not node


def _is_cast(node: Any) -> bool:
    return (
        node.target is aten._to_copy.default
        and on_card(node, node.args[0])
        and value(node).device == value(node.args[0]).device
    )


def _same_layout(first: Any, second: Any) -> bool:
    a, b = value(first), value(second)
    steps = zip(a.shape, a.stride(), b.stride(), strict=True)
    return same(a.storage_offset(), b.storage_offset()) and all(
        same(size, 1) or same(*strides) for size, *strides in steps
    )


def _only_widens(node: Any) -> bool:
    return (
        _is_cast(node) and value(node).dtype == torch.float32 and _same_layout(node, node.args[0])
    )


def _copied(node: Any) -> Any:
    """The tensor of which the node makes an exact copy, if it does."""
    by_one = node.target in _BY_ONE and node.args[1] == 1
    if not (by_one or _is_cast(node) or node.target is aten.clone.default):
        return None
    x = node.args[0]
    plain = on_card(node, x) and not value(x).is_neg()
    return x if plain and alike(node, x) and _same_layout(node, x) else None


def remove_repeated_work(graph: fx.Graph) -> None:
    """The caller may write any input or output, so no two of them come to share memory."""
    outside = [node for node in graph.nodes if not is_pure(node) and node.target not in _READERS]
    visible = {_owner(each) for node in outside for each in (node, *node.all_input_nodes)}
    seen: dict[str, fx.Node] = {}
    for node in filter(is_pure, graph.nodes):
        if _is_cast(node) and _only_widens(wide := node.args[0]):
            node.update_arg(0, wide.args[0])
        words = repr((node.target, node.args, node.kwargs))  # which tells 0.0 from -0.0 and 0
        earlier = _copied(node) or seen.setdefault(words, node)
        if earlier is node:
            continue
        if _is_view(node):  # each result stays a tensor of its own
            node.replace_all_uses_with(earlier, lambda user: user.op != "output")
        elif node not in visible:
            node.replace_all_uses_with(earlier)
        elif not _is_view(earlier) and earlier not in visible:
            visible.add(earlier)
            node.replace_all_uses_with(earlier)
    for node in reversed(graph.nodes):
        if is_pure(node) and not node.users:
            graph.erase_node(node)


def group_casts(graph: fx.Graph) -> None:
    """Of inputs: the weights under autocast, and vectors such as biases."""
    kinds = collections.defaultdict(list)
    for node in filter(_is_cast, calls(graph, aten._to_copy.default)):
        x: Any = node.args[0]
        before, after = value(x).dtype, value(node).dtype
        widens_vector = after == torch.float32 != before and value(x).dim() == 1
        fits = x.op == "placeholder" and is_dense(x) and is_dense(node)
        if fits and (before == torch.float32 != after or widens_vector):
            kinds[value(x).device, before, after].append(node)
    for (_, _, dtype), nodes in kinds.items():
        for start in range(0, len(nodes) - 1, CASTS_TOGETHER):
            group = nodes[start : start + CASTS_TOGETHER]
            casts = emit(group[0], npu._casts.default, [node.args[0] for node in group], dtype)
            items = [emit(group[0], operator.getitem, casts, i) for i in range(len(group))]
            for node, item in zip(group, items, strict=True):
                replace(node, item)
