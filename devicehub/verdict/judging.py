"""The one judge of a result, for the parity tool and the shared suite.

An element is right if it is close to the CPU's in the same dtype, or as close to the float64
reference as rounding explains. The evidence is gathered cheapest first, and only while some element
is still in doubt: the CPU's result, then the CPU's own error against the reference, then how far
the reference moves when its inputs are nudged, which shows cancellation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from devicehub.registry import DEFAULT_REFERENCE
from devicehub.verdict.evidence import Evidence, dense_leaves
from devicehub.verdict.rounding import Output, Tolerance, Verdict
from devicehub.verdict.snapshot import mirror
from devicehub.verdict.tensors import identical


def working_bits(precision: Mapping[str, int], operators: Iterable[str]) -> int | None:
    """The fewest mantissa bits declared for any of the operators, by any of its names."""
    names = set(operators)
    names |= {name.partition(".")[0] for name in names}
    names |= {name.removesuffix("_") for name in names}
    return min((precision[name] for name in names & precision.keys()), default=None)


def judge(
    actual: Any,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    name: str = "",
    bits: int | None = None,
    tolerance: Tolerance | None = None,
    terms: int | None = None,
    expected: Any = None,
    reference: str = DEFAULT_REFERENCE,
    known_wrong: bool = False,
) -> Verdict:
    """Judge what a device returned for ``function(*args, **kwargs)``.

    ``actual`` and the arguments are on the CPU, and are left unchanged. To have a mutated input
    judged, let ``function`` return it. ``name`` ("aten::topk" or "topk") tells where ties may fall
    either way. ``bits`` is the mantissa that float32 inputs keep on the device. ``terms`` is the
    length of the longest sum behind an element, by default guessed from the shapes. ``expected`` is
    the CPU's result, if the caller has it. ``reference`` names the plugin that supplies the
    reference. ``known_wrong`` says that the kernel has been found wrong before, so that many
    doubtful elements need no further evidence. Whatever the CPU raises is passed on.
    """
    evidence = Evidence(function, args, dict(kwargs or {}), name, reference)
    if expected is None:
        cpu_args, cpu_kwargs = mirror((evidence.args, evidence.kwargs))
        expected = function(*cpu_args, **cpu_kwargs)
    actual_leaves, cpu_leaves = dense_leaves(actual), dense_leaves(expected)
    if len(actual_leaves) != len(cpu_leaves):
        return Verdict("structure", f"{len(actual_leaves)} results, not {len(cpu_leaves)}")
    for output, (got, cpu) in enumerate(zip(actual_leaves, cpu_leaves, strict=True)):
        if fault := _compare_metadata(got, cpu):
            return replace(fault, output=output)

    worst = Verdict()
    pairs = zip(evidence.settle(actual_leaves), evidence.settle(cpu_leaves), strict=True)
    for output, (got, cpu) in enumerate(pairs):
        if isinstance(cpu, torch.Tensor) and not identical(got, cpu):
            length = terms or evidence.longest_sum(cpu)
            verdict = Output(evidence, output, got, cpu, length, bits, tolerance).judge(known_wrong)
            if not verdict.ok:
                return verdict
            worst = max(verdict, worst, key=lambda each: each.error)
    return worst


def _compare_metadata(got: Any, cpu: Any) -> Verdict | None:
    if isinstance(got, torch.Tensor) != isinstance(cpu, torch.Tensor):
        return Verdict("structure", f"a {type(got).__name__}, not a {type(cpu).__name__}")
    if not isinstance(cpu, torch.Tensor):
        return None if got == cpu else Verdict("value", f"{got!r}, not {cpu!r}", error=1.0)
    if got.shape != cpu.shape:
        return Verdict("shape", f"shape {list(got.shape)}, not {list(cpu.shape)}")
    if got.dtype != cpu.dtype:
        return Verdict("dtype", f"dtype {got.dtype}, not {cpu.dtype}")
    return None
