"""Matrix products that are summed over the ranks of a group, for tensor parallelism.

CANN overlaps the product with the collective. Here one follows the other.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import check, refuse_options


def _group_named(operator: str, hcom: str) -> Any:
    device = torch.device("npu")
    for group in dist.distributed_c10d._world.pg_map:
        backend: Any = group._get_backend(device) if device in group._device_types else None
        if hcom and backend and backend.communicator_name(False) == hcom:
            return group
    raise RuntimeError(f"{operator}: no process group's get_hccl_comm_name gives {hcom!r}.")


def _refuse_gradient(product: Tensor) -> None:
    """Autograd would differentiate the definition, and overlook the collective in it."""
    if product.requires_grad:
        raise NotImplementedError("A product that is summed over ranks has no gradient.")


def _all_reduce_product(x1: Tensor, x2: Tensor, hcom: str, **options: Any) -> Tensor:
    name = "npu_mm_all_reduce_base"
    check(name, options.pop("reduce_op") == "sum", "reduce_op must be 'sum'")
    addends = [each for key in ("bias", "x3") if (each := options.pop(key)) is not None]
    del options["comm_mode"]  # it chooses the cores that communicate, not the result
    refuse_options(name, **options)
    check(name, x1.is_floating_point() and x2.dim() == 2, "x1 and the matrix x2 must be floats")
    return sum(addends, x1 @ x2).to(x1.dtype)


def mm_all_reduce(x1: Tensor, x2: Tensor, hcom: str, **options: Any) -> Tensor:
    """As in torch_npu, every rank's bias and x3 are in the sum."""
    product = _all_reduce_product(x1, x2, hcom, **options)
    _refuse_gradient(product)
    dist.all_reduce(product, group=_group_named("npu_mm_all_reduce_base", hcom))
    return product


def _scatter_product(x: Tensor, x2: Tensor, world_size: int, options: dict[str, Any]) -> Tensor:
    name, by_row, by_column = "npu_mm_reduce_scatter_base", options["x1_scale"], options["x2_scale"]
    check(name, options["reduce_op"] == "sum", "reduce_op must be 'sum'")
    refuse_options(name, bias=options["bias"], comm_turn=options["comm_turn"])
    fits = x.dim() == x2.dim() == 2 and world_size > 0 and x.shape[0] % world_size == 0
    check(name, fits, "it takes matrices, and world_size must divide the rows")
    if by_column is None:
        check(name, x.is_floating_point() and by_row is None, "quantization needs x2_scale")
        return x @ x2
    dtype = options["output_dtype"] or torch.bfloat16
    return torch.ops.npu.npu_quant_matmul(
        x,
        x2,
        by_column.flatten(),
        pertoken_scale=None if by_row is None else by_row.flatten(),
        output_dtype=dtype if by_column.is_floating_point() else torch.float16,
    )


def _empty_share(x: Tensor, x2: Tensor, hcom: str, world_size: int, **options: Any) -> Tensor:
    product = _scatter_product(x, x2, world_size, options)
    return product.new_empty(x.shape[0] // world_size, x2.shape[1])


def mm_reduce_scatter(x: Tensor, x2: Tensor, hcom: str, world_size: int, **options: Any) -> Tensor:
    name = "npu_mm_reduce_scatter_base"
    group = _group_named(name, hcom)
    check(name, group.size() == world_size, f"the group has {group.size()} ranks")
    product = _scatter_product(x, x2, world_size, options)
    _refuse_gradient(product)
    share = product.new_empty(x.shape[0] // world_size, x2.shape[1])
    dist.reduce_scatter_tensor(share, product, group=group)
    return share


OPERATORS = [
    VendorOperator(
        "npu::npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op='sum',"
        " Tensor? bias=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None,"
        " Tensor? x3=None, Tensor? dequant_scale=None, Tensor? pertoken_scale=None,"
        " Tensor? comm_quant_scale_1=None, Tensor? comm_quant_scale_2=None,"
        " int antiquant_group_size=0, int comm_turn=0, str? comm_mode=None) -> Tensor",
        mm_all_reduce,
        fake=_all_reduce_product,
    ),
    VendorOperator(
        "npu::npu_mm_reduce_scatter_base(Tensor self, Tensor x2, str hcom, int world_size, *,"
        " str reduce_op='sum', Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None,"
        " int comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None) -> Tensor",
        mm_reduce_scatter,
        fake=_empty_share,
    ),
]
