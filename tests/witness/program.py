"""A small computation that runs on any device, and the way to judge its results."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from on_device import gradients
from torch.utils._pytree import tree_leaves, tree_map_only

from devicehub.verdict import mirror

TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}


def values(*shape, seed=0):
    """Fixed random numbers, which get a gradient in a program that asks for `backward`."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).requires_grad_()


def assert_same(actual, expected):
    """Values must agree. Dtypes need not: torch_npu gives some indices as int32.

    The error numbers every wrong result, so that a known failure of one excuses no other.
    """
    assert len(actual) == len(expected)
    errors = {}
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        tolerance = TOLERANCES.get(getattr(theirs, "dtype", None), 2e-4)
        try:
            torch.testing.assert_close(
                ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True, check_dtype=False
            )
        except AssertionError as error:
            errors[number] = str(error)
    assert not errors, f"wrong results {list(errors)} of {len(actual)}: {' '.join(errors.values())}"


def assert_same_shapes(actual, expected):
    """For random results. Unwritten memory would show as NaN."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert not ours.isnan().any() or theirs.isnan().any()


def on_cpu(value):
    if not isinstance(value, torch.Tensor):
        return value
    return (value if value.layout == torch.strided else value.to_dense()).detach().cpu()


@dataclass
class Program:
    name: str
    function: Callable
    arguments: tuple = ()
    backward: bool = False
    #: If it then draws from the generator, only the shapes of its results can be compared.
    may_be_random: bool = False

    def run(self, device):
        """The results, and with `backward` the gradients too, as a flat list on the CPU."""

        torch.manual_seed(0)
        arguments = mirror(self.arguments, device)
        if not self.backward:
            arguments = tree_map_only(torch.Tensor, torch.detach, arguments)
        results = tree_leaves(self.function(device, *arguments))
        if self.backward:
            results += gradients(results, arguments, zeros_if_unused=True)
        return [on_cpu(result) for result in results]
