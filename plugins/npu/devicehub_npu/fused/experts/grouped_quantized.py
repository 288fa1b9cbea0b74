"""The grouped matrix product with weights of small integers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import check, widened
from devicehub_npu.fused.experts.groups import each_group, slices_of
from devicehub_npu.fused.quantized import products
from devicehub_npu.fused.quantized.quantization import NUMBERS_IN_WORD, unpacked

npu = torch.ops.npu

NAME = "npu_grouped_matmul"
ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    0: lambda y: y,
    1: F.relu,
    2: functools.partial(F.gelu, approximate="tanh"),
    4: lambda y: y * (1.702 * y).sigmoid(),
    5: F.silu,
}


class Factors(NamedTuple):
    """For a float x, the scale and offset are the weight's. Each list is as the weight's is."""

    weight: list[Tensor]
    bias: list[Tensor]
    scale: list[Tensor]
    offset: list[Tensor]
    by_token: Tensor | None


def checked_factors(
    x: Tensor,
    weight: Sequence[Tensor],
    bias: list[Tensor],
    scale: Sequence[Tensor] | None,
    antiquant_scale: Sequence[Tensor] | None,
    antiquant_offset: Sequence[Tensor] | None,
    per_token_scale: Sequence[Tensor] | None,
) -> Factors:
    if x.is_floating_point():
        fits = antiquant_scale and not scale and not per_token_scale
        check(NAME, fits, "a float x takes antiquant_scale, and no scale or per_token_scale")
        scale = antiquant_scale
    else:
        fits = not antiquant_scale and not antiquant_offset
        check(NAME, fits, "an integer x takes no antiquant_scale or antiquant_offset")
        if x.dtype != weight[0].dtype:
            check(NAME, x.dtype == torch.int8 and bias, "only int8 with a bias multiplies int4")
    check(NAME, len(per_token_scale or ()) <= 1, "per_token_scale must hold one tensor")
    by_token = per_token_scale[0] if per_token_scale else None
    return Factors(list(weight), bias, list(scale or ()), list(antiquant_offset or ()), by_token)


def by_rows(
    x: Tensor,
    factors: Factors,
    groups: Tensor,
    are_sizes: bool,
    activation: int,
    dtype: torch.dtype,
) -> Tensor:
    floats = dtype.is_floating_point
    check(NAME, floats or dtype in products.INTEGERS, "output_dtype must be a float, int8 or int32")
    check(NAME, activation in ACTIVATIONS, "act_type must be 0, 1, 2, 4 or 5")
    fits = bool(factors.scale) != (dtype == torch.int32)
    check(NAME, fits, "an int32 result takes no scale, and every other needs one")
    if not floats:
        fits = x.dtype == factors.weight[0].dtype and not activation and factors.by_token is None
        check(NAME, fits, "an integer result takes x and weight alike, and no activation or tokens")
    return npu._quantized_by_rows(x, *factors, groups, are_sizes, activation, dtype)


def one_by_one(
    inputs: Sequence[Tensor], factors: Factors, activation: int, dtype: torch.dtype
) -> list[Tensor]:
    check(NAME, factors.by_token is None, "per_token_scale takes one x, and a group_list")
    results = []
    for x, members in zip(inputs, _members(factors, len(inputs)), strict=True):
        rows = x.flatten(0, -2)
        weight, bias, scale, offset = ([] if each is None else [each] for each in members)
        size = torch.full((1,), rows.shape[0], device=x.device)
        y = by_rows(rows, Factors(weight, bias, scale, offset, None), size, True, activation, dtype)
        results.append(y.unflatten(0, x.shape[:-1]))
    return results


def _members(factors: Factors, count: int) -> list[tuple[Any, ...]]:
    """For each group its weight, bias, scale and offset."""
    stacked = factors.weight[0].dim() == 3
    lists: list[Any] = [each_group(each, 0) if stacked else each for each in factors[:4]]
    fits = len(lists[0]) == count and all(len(each) in (0, count) for each in lists)
    check(NAME, fits, f"each of the {count} groups needs one weight, and bias and scales if any")
    return list(zip(*(each or [None] * count for each in lists), strict=True))


def _product(x: Tensor, members: tuple[Any, ...], by_token: Any, dtype: torch.dtype) -> Tensor:
    weight, bias, scale, offset = members
    left = unpacked(x)
    right = products.weight_numbers(NAME, weight, left.shape[-1])
    (k, n), size = right.shape, 0
    if scale is not None and scale.dim() == 2:
        check(
            NAME, len(scale) and k % len(scale) == 0, f"the groups of scales must divide {k} rows"
        )
        size = k // len(scale)
    fits = (scale is None or scale.shape[size > 0 :] == (n,)) and (
        bias is None or bias.shape == (n,)
    )
    check(NAME, fits, f"a group's bias and scales must have {n} columns")
    check(
        NAME, offset is None or offset.shape == scale.shape, "offsets must have the scales' shape"
    )
    if x.is_floating_point():
        y = widened(x) @ products.dequantized(right, scale, offset, size).to(widened(x).dtype)
        return y if bias is None else y + bias
    check(NAME, not size or dtype.is_floating_point, "scales by group need a float result")
    bias, correction = (bias, None) if x.dtype == weight.dtype else (None, bias)
    scaling = products.Scaling(scale, None, bias, by_token, correction, size)
    return products.scaled_product(left, right, scaling, dtype)


def each_product(
    x: Tensor, factors: Factors, groups: Tensor, are_sizes: bool, dtype: torch.dtype
) -> list[Tensor]:
    slices = slices_of(groups, are_sizes, len(x))
    tokens = factors.by_token
    fits = tokens is None or tokens.shape in ((len(x),), (len(x), 1))
    check(NAME, fits, "the scales by token must have an entry for each row")
    return [
        _product(x[rows], members, None if tokens is None else tokens[rows], dtype)
        for rows, members in zip(slices, _members(factors, len(slices)), strict=True)
    ]


def padded(parts: Sequence[Tensor], rows: int) -> Tensor:
    """Rows after the last group give zeros."""
    rest = rows - sum(map(len, parts))
    return torch.cat([*parts, parts[0].new_zeros(rest, *parts[0].shape[1:])])


def quantized_by_rows(x: Tensor, *arguments: Any) -> Tensor:
    *factors, groups, are_sizes, activation, dtype = arguments
    results = each_product(x, Factors(*factors), groups, are_sizes, dtype)
    return padded([ACTIVATIONS[activation](y).to(dtype) for y in results], len(x))


def depth_of(x: Tensor) -> int:
    return x.shape[-1] * (NUMBERS_IN_WORD if x.dtype == torch.int32 else 1)


def columns_of(x: Tensor, weight: Tensor) -> int:
    along_rows = weight.dtype == torch.int32 and weight.shape[-2] == depth_of(x)
    return weight.shape[-1] * (NUMBERS_IN_WORD if along_rows else 1)


OPERATORS = [
    VendorOperator(
        "npu::_quantized_by_rows(Tensor x, Tensor[] weight, Tensor[] bias, Tensor[] scale,"
        " Tensor[] offset, Tensor? by_token, Tensor groups, bool are_sizes, int activation,"
        " ScalarType dtype) -> Tensor",
        quantized_by_rows,
        fake=lambda x, weight, *others: x.new_empty(
            x.shape[0], columns_of(x, weight[0]), dtype=others[-1]
        ),
    ),
]
