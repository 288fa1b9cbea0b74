"""Holds what one call did on the device against what it does on the CPU."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from devicehub._torch import private
from devicehub.parity.calls.call import Call, Effects, leaves, tensor_arguments
from devicehub.parity.calls.downloads import download
from devicehub.verdict import Tolerance, Verdict, judge, portable, traits
from devicehub.verdict.operators import Operator
from devicehub.verdict.reference import find_reference
from devicehub.verdict.snapshot import View, mirror, stray_writes
from devicehub.verdict.tensors import CPU, at_least_single, identical, is_inexact, is_plain

RANDOM = "its result is random"


class Uncheckable(Exception):
    """The CPU cannot say what is right; the message says why."""


@dataclass(frozen=True)
class Finding:
    """A verdict and its subject: ``"result 0"``, an argument's name, or ``"memory 0"``."""

    verdict: Verdict
    subject: str = ""
    got: Any = field(default=None, repr=False)
    expected: Any = field(default=None, repr=False)
    #: For a call that is right: all that was compared.
    comparison: Comparison | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Comparison:
    """The device's values and the CPU's, which ``function(*args, **kwargs)`` gives."""

    subjects: list[str]
    got: list[Any]
    expected: list[Any]
    function: Callable[..., list[Any]]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Standard:
    """What a call is held to. These are keywords of ``judge``."""

    reference: str
    tolerance: Tolerance | None
    bits: int | None = None
    known_wrong: bool = False


def check(call: Call, effects: Effects, standard: Standard) -> Finding:
    operator = call.operator
    before = [memory.data for memory in call.memories]
    written = _written(call, before, effects)
    if stray := _stray_write(call, before, effects, written):
        return stray
    if operator.is_random(call.args, call.kwargs):
        return _check_random(call, effects, standard)
    try:
        both = compare(call, effects, standard, written)
    except IndexError as error:
        return Finding(Verdict("accepted", f"the CPU refuses this call: {error}"), "the call")
    terms = operator.longest_sum(operator.named(both.args, both.kwargs))
    given = both.got, both.function, both.args, both.kwargs
    verdict = judge(
        *given, name=operator.name, terms=terms, expected=both.expected, **vars(standard)
    )
    if verdict.ok:
        return Finding(verdict, comparison=both)
    if _writes_race(call):
        raise Uncheckable("an index is repeated, and any of its values may win")
    at = verdict.output
    return Finding(verdict, both.subjects[at], both.got[at], both.expected[at])


def compare(
    call: Call, effects: Effects, standard: Standard, written: list[int] | None = None
) -> Comparison:
    """Raises ``IndexError`` if the CPU refuses an index that the device took."""
    operator, before = call.operator, [memory.data for memory in call.memories]
    written = _written(call, before, effects) if written is None else written
    views = call.views
    args, kwargs = call.arguments(before, CPU)
    named = operator.named(args, kwargs)
    if operator.family == "aten::native_dropout_backward" and named["mask"].dtype != torch.bool:
        raise Uncheckable("its mask is in a form of the device's own")
    returned = [] if _returns_its_arguments(operator) else effects.results
    unwanted = operator.unwanted_results(named, returned)
    public = [p for p in range(len(returned))[: operator.public_results] if p not in unwanted]
    subjects = [f"result {p}" for p in public] + [views[p][0] for p in written]
    got = [returned[p] for p in public]
    got += [effects.resized.get(views[p][0], views[p][1].of(effects.buffers)) for p in written]

    def function(*args: Any, **kwargs: Any) -> list[Any]:
        results = list(leaves(_on_cpu(operator, args, kwargs)))
        tensors = tensor_arguments(operator, args, kwargs)
        chosen = [results[p] if p < len(results) else None for p in public]
        return chosen + [tensors[p] for p in written]

    expected = _expect(call, function, {views[p][1].memory for p in written}, got, standard)
    if operator.definition:
        got = [None if right is None else value for value, right in zip(got, expected, strict=True)]
    if operator.family.endswith("_backward"):
        sums = operator.family == "aten::matmul_backward"
        got = [_as_autograd_takes_it(*pair, sums) for pair in zip(got, expected, strict=True)]
    if operator.name in traits.FREE_STATISTICS:
        got[1:], expected[1:] = _in_common_dtype(got[1:], expected[1:])
    return Comparison(subjects, got, expected, function, tuple(args), kwargs)


def require_valid(call: Call) -> None:
    """Raise unless the CPU takes the call. A device may crash on one that it does not take."""
    args, kwargs = call.arguments([memory.data for memory in call.memories], CPU)
    with torch.random.fork_rng(devices=[]):
        try:
            _on_cpu(call.operator, *mirror((args, kwargs)))
        except RuntimeError:
            _on_cpu(call.operator, *mirror((args, kwargs), CPU, at_least_single))


def _returns_its_arguments(operator: Operator) -> bool:
    return all(result.alias_info for result in private.schema(operator.overload).returns)


def _written(call: Call, before: Sequence[torch.Tensor], effects: Effects) -> list[int]:
    """Positions of the tensor arguments that the call may write, or did."""
    views = call.views
    declared = [call.operator.writes(name) for name, _ in views]
    open_memories = {view.memory for (_, view), may in zip(views, declared, strict=True) if may}
    return [
        position
        for position, (_, view) in enumerate(views)
        if declared[position]
        or (
            view.memory not in open_memories
            and view.strides is not None
            and not identical(before[view.memory], effects.buffers[view.memory])
            and not identical(view.of(before), view.of(effects.buffers))
        )
    ]


def _stray_write(
    call: Call, before: Sequence[torch.Tensor], effects: Effects, written: list[int]
) -> Finding | None:
    """A change to memory that is no element of a written argument."""
    views = call.views
    in_memory: list[list[tuple[str, View]]] = [[] for _ in before]
    written_in_memory: list[list[View]] = [[] for _ in before]
    for name, view in views:
        in_memory[view.memory].append((name, view))
    for _, view in map(views.__getitem__, written):
        written_in_memory[view.memory].append(view)
    for position, (old, new, inside, targets) in enumerate(
        zip(before, effects.buffers, in_memory, written_in_memory, strict=True)
    ):
        resized = any(name in effects.resized for name, _ in inside)
        covered = any(_covers(view, old) for view in targets or [v for _, v in inside])
        if (
            is_plain(old)
            and not (resized or covered)
            and (count := stray_writes(old, new, targets))
        ):
            message = f"{count} elements outside {inside[0][0]}, in its storage, were overwritten"
            return Finding(Verdict("overrun", message, 1.0), f"memory {position}", new, old)
    return None


def _covers(view: View, buffer: torch.Tensor) -> bool:
    return torch.Size(view.shape).numel() == buffer.numel() and 0 not in (view.strides or ())


def _on_cpu(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    check_pool_indices(operator, operator.named(args, kwargs))
    if form := operator.portable or operator.definition:
        return form(**operator.named(args, kwargs))
    try:
        return operator.overload(*args, **kwargs)
    except NotImplementedError:
        if operator.has_kernel("CPU") or operator.overload not in private.decomposition_table:
            raise
        return private.decomposition_table[operator.overload](*args, **kwargs)


def _expect(
    call: Call,
    function: Callable[..., list[Any]],
    written: set[int],
    got: list[Any],
    standard: Standard,
) -> list[Any]:
    """The CPU's results in the call's own dtypes, or else the reference's, rounded to them."""
    before = [memory.data for memory in call.memories]
    buffers = [download(data) if p in written else data for p, data in enumerate(before)]
    args, kwargs = call.arguments(buffers, CPU)
    # torch's own operators say when they are random; anybody else's is found out.
    state = None if call.operator.builtin else torch.get_rng_state()
    try:
        return function(*args, **kwargs)
    except IndexError:
        raise
    except Exception as error:
        refusal = str(error).partition("\n")[0][:200]
        if re.search(r"index .*out of (bounds|range)", refusal):
            raise IndexError(refusal) from None
    finally:
        if state is not None and not torch.equal(state, torch.get_rng_state()):
            torch.set_rng_state(state)
            raise Uncheckable(RANDOM)
    if "from the 'CPU' backend" in refusal:
        raise Uncheckable("it has no CPU kernel")
    args, kwargs = call.arguments(before, CPU)
    try:
        exact = find_reference(standard.reference)(function, tuple(args), kwargs)
    except Exception:
        raise Uncheckable(f"the CPU refuses it: {refusal}") from None
    return [
        right.to(value.dtype) if is_inexact(value) and is_inexact(right) else right
        for value, right in zip(got, exact, strict=True)
    ]


def _as_autograd_takes_it(gradient: Any, expected: Any, sums: bool) -> Any:
    """Autograd narrows a gradient to its input's dtype, and sums it over what was broadcast."""
    if not (is_inexact(gradient) and is_inexact(expected)):
        return gradient
    if sums:
        with contextlib.suppress(RuntimeError):  # A shape that does not fit is the judge's to tell.
            gradient = gradient.sum_to_size(expected.shape)
    wider = gradient.is_floating_point() and gradient.dtype.itemsize > expected.dtype.itemsize
    return gradient.to(expected.dtype) if wider else gradient


def _in_common_dtype(got: list[Any], expected: list[Any]) -> tuple[list[Any], list[Any]]:
    got, expected = list(got), list(expected)
    for position, pair in enumerate(zip(got, expected, strict=True)):
        if all(map(is_inexact, pair)):
            coarser = min((tensor.dtype for tensor in pair), key=lambda dtype: dtype.itemsize)
            got[position], expected[position] = (tensor.to(coarser) for tensor in pair)
    return got, expected


def _check_random(call: Call, effects: Effects, standard: Standard) -> Finding:
    """Of the random operators, only dropout tells what it drew."""
    if call.operator.name != "aten::native_dropout":
        raise Uncheckable(RANDOM)
    (x, p, *_), _ = call.arguments([memory.data for memory in call.memories], CPU)
    result, kept = effects.results
    if kept.dtype != torch.bool or kept.shape != result.shape or result.shape != x.shape or p == 1:
        raise Uncheckable(RANDOM)
    got = portable.refill_dropout(result, kept, x, p)
    verdict = judge(got, lambda x: x / (1 - p), (x,), name="div", terms=1, **vars(standard))
    return Finding(verdict, "result 0", got, x / (1 - p))


def _writes_race(call: Call) -> bool:
    operator = call.operator
    source = traits.RACING_WRITES.get(operator.name)
    named = operator.named(*call.arguments([memory.data for memory in call.memories], CPU))
    if source not in named or named.get("accumulate") or named.get("reduce") or operator.has_out:
        return False
    hits = torch.zeros(named["self"].shape, dtype=torch.int64)
    if "indices" in named:
        hits.index_put_(named["indices"], torch.ones((), dtype=torch.int64), accumulate=True)
    elif source == "src":
        hits.scatter_add_(named["dim"], named["index"], torch.ones_like(named["index"]))
    else:
        return bool(named["index"].unique().numel() < named["index"].numel())
    return bool(hits.max() > 1)


def check_pool_indices(operator: Operator, named: Mapping[str, Any]) -> None:
    """torch's CPU kernels write wherever these point."""
    pool = "indices" in named and re.search(r"max_pool([23])d\w*_backward", operator.family)
    if pool:
        indices, plane = named["indices"], math.prod(named["self"].shape[-int(pool[1]) :])
        if indices.dtype == torch.int64 and ((indices < -1) | (indices >= plane)).any():
            raise IndexError(f"an index is out of bounds for a plane of {plane} elements")
