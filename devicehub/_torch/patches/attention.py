"""Fused attention on a plugin is the CPU's operator, which torch's tables leave out."""

from __future__ import annotations

import functools
import math
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from devicehub._torch import imports, private

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement

aten = torch.ops.aten
FORWARD = aten._scaled_dot_product_flash_attention_for_cpu
BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward
BATCH, HEADS, SEQUENCE = range(3)


def install(_: str) -> None:
    imports.after_import("torch.utils.flop_counter", _count_flops)


def _count_flops(counter: ModuleType) -> None:
    """As CUDA's are counted. The runtime estimators read the same table."""

    def widened(query: Any, *others: Any) -> list[Any]:
        """Older formulas refuse keys and values with fewer heads than the queries."""
        return [query, *((*query[:SEQUENCE], *other[SEQUENCE:]) for other in others)]

    def forward(*shapes: Any, **_: Any) -> int:
        return counter.sdpa_flop_count(*widened(*shapes[:3]))

    def backward(grad: Any, *shapes: Any, **_: Any) -> int:
        return counter.sdpa_backward_flop_count(grad, *widened(*shapes[:3]))

    for op, formula in ((FORWARD, forward), (BACKWARD, backward)):
        if op not in counter.flop_registry:
            counter.register_flop_formula(op)(formula)


def keep_results(_: str, partitioners: ModuleType) -> None:
    """Within a memory budget, costly operators are the last to be computed again."""
    torchs = partitioners.get_default_op_list

    def with_attention() -> Any:
        kinds = torchs()
        kinds.compute_intensive_ops.add(FORWARD)
        return kinds

    vars(partitioners)["get_default_op_list"] = with_attention


def shard(_: str, dtensor: ModuleType) -> None:
    """A rule of ``register_sharding`` could not reshard the mask, which is a keyword argument."""
    for op in (FORWARD, BACKWARD):
        dtensor.DTensor._op_dispatcher._custom_op_handlers[op.default] = _attend_on_shards


def _attend_on_shards(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    dispatcher = DTensor._op_dispatcher
    # This refuses plain tensors, unless they are taken as replicated.
    mesh = dispatcher.unwrap_to_op_info(op, args, kwargs).compute_mesh
    # Context parallelism shows itself by its handler for CUDA's operator.
    ring = dispatcher._custom_op_handlers.get(aten._scaled_dot_product_flash_attention.default)
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    tensors: dict[str, Any] = {
        name: x if isinstance(x, DTensor) else DTensor.from_local(x, mesh)
        for name, x in given.items()
        if isinstance(x, torch.Tensor)
    }
    placements = _placements([tensors[name] for name in ("query", "key", "value")], bool(ring))

    run = op
    if rings := [i for i, each in enumerate(placements) if each.is_shard(SEQUENCE)]:
        if "attn_mask" in tensors or len(rings) > 1:
            raise NotImplementedError("Context parallelism takes one mesh dimension and no mask.")
        run = functools.partial(_in_ring, sys.modules[ring.__module__], mesh.get_group(*rings), op)
    with torch.no_grad():
        for name, x in tensors.items():
            # A mask stays whole along the dimensions that it is broadcast in.
            whole = [d for d in (BATCH, HEADS) if x.dim() < 4 or x.shape[d] == 1]
            whole = whole if name == "attn_mask" else []
            wanted = [Replicate() if any(map(p.is_shard, whole)) else p for p in placements]
            given[name] = x.detach().redistribute(mesh, wanted).to_local()
        return tuple(DTensor.from_local(result, mesh, placements) for result in run(**given))


def _placements(inputs: list[DTensor], in_ring: bool) -> list[Placement]:
    """Keeps each sharding by batch or by heads that leaves all ranks equal parts."""
    from torch.distributed.tensor import Replicate, Shard

    mesh = inputs[0].device_mesh
    left = {dim: math.gcd(*(x.shape[dim] for x in inputs)) for dim in (BATCH, HEADS)}
    chosen: list[Placement] = []
    for ranks, *held in zip(mesh.shape, *(x.placements for x in inputs), strict=True):
        dims = [each.dim for each in held if type(each) is Shard]
        if in_ring and SEQUENCE in dims:
            chosen.append(Shard(SEQUENCE))
        elif even := [dim for dim in dims if dim in left and left[dim] % ranks == 0]:
            left[even[0]] //= ranks
            chosen.append(Shard(even[0]))
        else:
            chosen.append(Replicate())
    return chosen


def _in_ring(torchs: ModuleType, group: Any, op: Any, /, **given: Any) -> Any:
    private.require("Context parallelism")
    if op is FORWARD.default:
        return torchs._templated_ring_attention(group, SEQUENCE, op, **given)
    backward = torchs._templated_ring_attention_backward
    return backward(group, SEQUENCE, op, grad_out_name="grad_out", **given)
