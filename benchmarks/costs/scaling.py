"""Grows one of an entry's tiny samples to a realistic size, and to a multiple of that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from devicehub.suite.samples.sample import Sample, Subject
from devicehub.verdict import traits
from devicehub.verdict.tensors import tensors_in

#: Elements in a call's largest tensor: the activations of 256 tokens of width 512.
REALISTIC = 1 << 17
#: Factorizations take cubic time, and the device's own take at most 128 columns.
REALISTIC_MATRICES = 120 * 120
SAMPLES_READ, SAMPLES_TRIED = 60, 4

#: Whether an axis of an operand grows, given the call's first operand.
Rule = Callable[[Tensor, int, Tensor], bool]
RULES: dict[str, Rule] = {
    "every axis": lambda x, axis, first: True,
    "the first operand": lambda x, axis, first: x.shape == first.shape,
    "the leading axis": lambda x, axis, first: axis == 0 and x.shape[:1] == first.shape[:1],
}


def _redrawn(x: Tensor, shape: list[int], sound: bool) -> Tensor:
    """Floats are drawn from the sample's range. Indices and masks repeat the sample's own."""
    if x.is_complex():
        return torch.complex(_redrawn(x.real, shape, sound), _redrawn(x.imag, shape, False))
    if not x.is_floating_point():
        for axis, size in enumerate(shape):
            x = x.index_select(axis, torch.arange(size) % x.shape[axis])
        return x
    low, high = x.nan_to_num(0, 0, 0).aminmax()
    values = torch.rand(shape, dtype=x.dtype).mul_(high - low).add_(low)
    if sound and len(shape) >= 2 and shape[-1] == shape[-2]:
        small = torch.rand_like(values) / (4 * shape[-1])
        return small + small.mT + torch.eye(shape[-1])
    return values


def _grown(call: Sample, rule: Rule, with_numbers: bool, factor: float) -> Sample:
    """``with_numbers`` also grows each whole number that is the extent of an axis that grew."""
    sound = call.name in traits.NEEDS_SOUND_MATRICES
    extents: set[int] = set()

    def operand(x: Tensor) -> Tensor:
        shape = list(x.shape)
        for axis, size in enumerate(x.shape):
            if size > 1 and rule(x, axis, call.first):
                extents.add(size)
                shape[axis] = round(size * factor)
        return x if shape == list(x.shape) else _redrawn(x, shape, sound)

    def number(leaf: Any) -> Any:
        if isinstance(leaf, torch.Size):
            return torch.Size(map(number, leaf))
        grows = type(leaf) is int and (leaf in extents if call.operands else leaf > 1)
        return round(leaf * factor) if with_numbers and grows else leaf

    leaves = [operand(x) if i in call.operands else x for i, x in enumerate(call.leaves)]
    args, kwargs = call.arguments(map(number, leaves))
    return replace(call, args=args, kwargs=kwargs)


def _size(call: Sample) -> int:
    """Runs it on the CPU, which raises if the call is invalid."""
    leaves = [x.clone() if isinstance(x, Tensor) else x for x in call.leaves]
    return max(x.numel() for x in tensors_in([leaves, call.run(leaves)]))


def _candidates(subject: Subject) -> list[Sample]:
    """The largest first, since a sample's small axes are those that cannot grow."""

    def order(call: Sample) -> tuple[int, int]:
        if call.first is None:
            return 0, sum(type(leaf) is int and leaf > 1 for leaf in call.leaves)
        return min(x.numel() > 0 for x in call.operands.values()), call.first.numel()

    calls = itertools.islice(subject.samples(torch.float32, False), SAMPLES_READ)
    return sorted(calls, key=order, reverse=True)[:SAMPLES_TRIED]


def scaled(subject: Subject, growth: int) -> Iterator[tuple[str, Sample, Sample]]:
    """Each way to grow a sample that the CPU accepts: the rule, and the two calls."""
    for call, (name, rule), with_numbers in itertools.product(
        _candidates(subject), RULES.items(), (False, True)
    ):
        target = REALISTIC_MATRICES if call.name in traits.NEEDS_SOUND_MATRICES else REALISTIC
        try:
            twice, four_times = (_size(_grown(call, rule, with_numbers, n)) for n in (2, 4))
            if (power := math.log2(four_times / twice)) < 0.9:
                continue
            # A whole factor keeps an extent divisible by a window or a number of groups.
            factor = max(math.floor(2 * (target / twice) ** (1 / power)), 1)
            factors = factor, max(round(factor * growth ** (1 / power)), factor + 1)
            calls = [_grown(call, rule, with_numbers, each) for each in factors]
            _size(calls[0])
        except Exception:
            continue
        yield name, *calls
