"""Compiled ``flex_attention`` visits only the blocks that its ``BlockMask`` lists.

On a plugin it runs torch's unfused form, which reads the mask's function and ignores the blocks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import DispatchKey, Tensor, fx

from devicehub._torch.compiling.replay import nested_nodes

#: Among the kernel's options, which reach the backward pass too.
COMPILED = "DEVICEHUB_COMPILED"
#: Where each operator has the block mask. The scale and the options follow it.
POSITIONS = {"flex_attention": 4, "flex_attention_backward": 9}


def mark_as_compiled(module: fx.GraphModule) -> None:
    for node in nested_nodes(module):
        if node.target is torch.ops.higher_order.flex_attention:
            _register()
            at = POSITIONS["flex_attention"] + 2
            node.update_arg(at, {**node.args[at], COMPILED: True})  # type: ignore[dict-item]
            node.graph.owning_module.recompile()  # type: ignore[union-attr]


@functools.cache
def _register() -> None:
    for name, position in POSITIONS.items():
        operator = getattr(torch.ops.higher_order, name)
        unfused = operator.py_kernels[DispatchKey.CompositeExplicitAutograd]
        operator.py_impl(DispatchKey.PrivateUse1)(functools.partial(_attend, unfused, position))


def _attend(unfused: Callable[..., Any], at: int, *args: Any) -> Any:
    mask = _with_blocks(args[at]) if COMPILED in args[at + 2] else args[at]
    return unfused(*args[:at], mask, *args[at + 1 :])


def _with_blocks(mask: tuple[Any, ...]) -> tuple[Any, ...]:
    _, keys, counts, indices, full_counts, full_indices, *_, height, width, function = mask
    if height >= 2**30:  # torch's one block for a call without a mask
        return mask
    columns = -(-keys // width)
    partial = _listed(counts, indices, columns)
    full = None if full_counts is None else _listed(full_counts, full_indices, columns)

    def allows(batch: Tensor, head: Tensor, query: Tensor, key: Tensor, *others: Any) -> Tensor:
        block = batch % len(partial), head % partial.shape[1], query // height, key // width
        allowed = partial[block] & function(batch, head, query, key, *others)
        return allowed if full is None else allowed | full[block]

    return *mask[:-1], allows


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """For each block, whether it is among the first ``counts`` indices of its row."""
    counted = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    listed = indices.new_zeros(*counts.shape, columns + 1)
    return listed.scatter(-1, indices.long().where(counted, columns).clamp(0, columns), 1).bool()
