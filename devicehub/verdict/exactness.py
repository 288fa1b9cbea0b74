"""The operators for which rounding excuses nothing, or only a single rounding."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

import torch

from devicehub._torch.private import pytree
from devicehub.verdict import traits


class Exactness(enum.IntEnum):
    #: The CPU's bits, but for which NaN it is.
    BITS = 0
    #: The CPU's values.
    VALUES = 1
    #: Within two units in the last place.
    ONE_OPERATION = 2
    #: What an algorithm of many operations may give.
    ALGORITHM = 3


#: With one of these, an operator of the exact classes does arithmetic too.
ARITHMETIC = ("rounding_mode", "decimals", "reduce", "max_norm")


def exactness_of(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Exactness:
    if any(kwargs.get(key) is not None for key in ARITHMETIC) or kwargs.get("alpha", 1) != 1:
        return Exactness.ALGORITHM
    if name in traits.MOVES:
        return Exactness.BITS
    compares, rounds_once = name in traits.COMPARES, name in traits.ROUNDS_ONCE and len(args) < 3
    if not (compares or rounds_once) or any(map(_is_complex, pytree.tree_leaves(args))):
        return Exactness.ALGORITHM
    return Exactness.VALUES if compares else Exactness.ONE_OPERATION


def _is_complex(value: Any) -> bool:
    return value.is_complex() if isinstance(value, torch.Tensor) else isinstance(value, complex)


def numbers_in(arguments: Any) -> list[float]:
    """The scalar operands, which a device may hold in another precision than the tensors'."""
    return [
        float(leaf)
        for leaf in pytree.tree_leaves(arguments)
        if not _is_complex(leaf)
        and (leaf.dim() == 0 if isinstance(leaf, torch.Tensor) else isinstance(leaf, int | float))
    ]


def wrong_elements(
    exactness: Exactness, got: torch.Tensor, cpu: torch.Tensor, exact: torch.Tensor, leeway: float
) -> torch.Tensor:
    """Which of these flat, real results are wrong. ``leeway`` is what rounding an operand does."""
    agree = (got == cpu) | (got.isnan() & cpu.isnan())
    if exactness == Exactness.BITS:
        agree &= (got.signbit() == cpu.signbit()) | got.isnan()
    limits = torch.finfo(cpu.dtype)
    got, cpu, exact = got.double(), cpu.double(), exact.double()
    if exactness < Exactness.ONE_OPERATION:
        # The CPU itself rounds twice on the way from float64 to half precision.
        nearer = (got - exact).abs() < (cpu - exact).abs()
        return ~(agree | (nearer & ((got - cpu).abs() <= limits.eps * cpu.abs())))
    # An overflow by a last place is a rounding too, but not the largest number for any beyond it.
    saturates = cpu.isinf() & ~(exact.abs() <= limits.max * (1 + 2 * limits.eps))
    for right in (cpu, exact):
        ours, near = (t.clamp(-limits.max, limits.max) for t in (got, right))
        place = limits.eps * near.abs().clamp(min=limits.smallest_normal).log2().floor().exp2()
        agree |= ((ours - near).abs() <= 2 * place + leeway) & (got.isinf() | ~saturates)
    return ~agree
