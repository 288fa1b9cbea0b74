"""Has the plugin's compiler compute a single call, so that the suite and parity can judge it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from devicehub._torch.compiling import lowering, programs
from devicehub._torch.device_module import cards
from devicehub._torch.modes import UntracedMode
from devicehub.plugin import Declined


def run_compiled(function: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
    """``function`` must not write to its arguments. It may raise ``Declined``."""
    leaves, outline = tree_flatten((args, kwargs))
    places = [i for i, each in enumerate(leaves) if isinstance(each, Tensor) and not each.is_cpu]
    inputs = [leaves[place] for place in places] or [torch.empty(0, device=device)]
    if any(each.layout != torch.strided or each.is_nested for each in inputs):
        raise Declined("it takes a sparse or nested tensor")
    returned = []

    def call(*tensors: Tensor) -> Any:
        given = dict(zip(places, tensors, strict=False))
        args, kwargs = tree_unflatten([given.get(*each) for each in enumerate(leaves)], outline)
        returned.append(function(*args, **kwargs))
        return returned[0]

    with cards.device(device):
        graph = lowering.lowered_graph(call, inputs)
    program = lowering.program_of(graph, graph)
    results = iter(torch.ops.devicehub.compiled(inputs, program.number))
    return tree_map_only(Tensor, lambda _: next(results), returned[0])


class CompilingEachCall(UntracedMode):
    """What the compiler cannot take runs eagerly."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.count = device, 0

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if lowering.computes_new_tensors(op, args, kwargs) and op.name() != programs.NAME:
            try:
                results = run_compiled(op, self.device, args, kwargs)
            except Declined:
                return op(*args, **kwargs)
            self.count += 1
            return results
        return op(*args, **kwargs)
