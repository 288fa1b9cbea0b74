"""The checks. Each makes a sample into the call to test, or None if it does not apply.

A changed sample must still have one right answer; ``verdict/traits.py`` says where it would not.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from devicehub._torch.private import pytree
from devicehub.suite.samples import layouts
from devicehub.suite.samples.sample import Sample, Subject
from devicehub.verdict import traits
from devicehub.verdict.exactness import Exactness, exactness_of
from devicehub.verdict.snapshot import mirror
from devicehub.verdict.tensors import is_inexact, is_plain, tensors_in

Layout = Callable[[torch.Tensor], torch.Tensor | None]
Derive = Callable[[Subject, Sample], Sample | None]

MANY_ROWS = 2**16 + 3
MOST_ELEMENTS = 2**20
HIGH_RANK = 9
#: Past what a counter of ten bits holds.
MANY_CALLS = 1100
TIES = (0.0, 0.0, 0.0, 1.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, 2.0, 3.0, -3.0, 6.0)
EXTREMES = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 1e-4, 30.0, -30.0, 1e3, -1e3)


@dataclass(frozen=True)
class Check:
    name: str
    derive: Derive
    #: Which samples it starts from: "forward", "backward" or "errors".
    samples: str = "forward"
    #: It makes inputs of its own size or values, so a few samples say as much as all.
    synthetic: bool = False
    #: It applies to so few samples that even a quick run tries them all.
    every: bool = False


def all_checks(formats: Mapping[str, int]) -> list[Check]:
    return [
        Check("forward", lambda subject, call: call),
        Check("offset", _in(layouts.offset)),
        Check("permuted", _in(layouts.permuted)),
        Check("strided", _in(layouts.strided)),
        Check("channels-last", _in(layouts.channels_last)),
        Check("broadcast", _broadcast),
        *(Check(f"format-{name}", _in(layouts.whole, number)) for name, number in formats.items()),
        Check("out", _out(layouts.offset)),
        Check("out-strided", _out(layouts.strided)),
        Check("out-resized", _out(lambda tensor: tensor.new_empty(0))),
        Check("in-place", _in_place(layouts.offset)),
        Check("in-place-strided", _in_place(layouts.strided)),
        *(
            Check(f"in-place-{name}", _in_place(layouts.between_rows, number), synthetic=True)
            for name, number in formats.items()
        ),
        Check("backward", _backward(), "backward"),
        Check("backward-strided", _backward(layouts.strided, layouts.strided), "backward"),
        Check("backward-broadcast", _backward(None, layouts.broadcast), "backward", True),
        Check("error", lambda subject, call: call, "errors"),
        Check("nan", _nan, synthetic=True),
        Check("extremes", _extremes, synthetic=True),
        Check("scaled", _scaled, synthetic=True),
        Check("ties", _ties, synthetic=True),
        Check("backward-ties", _backward_at_ties, "backward", True),
        Check("tiny", _tiny, synthetic=True),
        Check("subnormal", _subnormal, synthetic=True),
        Check("large-mean", _large_mean, synthetic=True),
        Check("digits", _digits, synthetic=True),
        Check("out-digits", _out_with_digits, synthetic=True),
        Check("empty", _empty, synthetic=True),
        Check("large", _large, synthetic=True),
        Check("high-rank", _high_rank, synthetic=True),
        Check("mixed-dtypes", _mixed_dtypes, synthetic=True),
        Check("host-scalar", _host_scalar, synthetic=True),
        Check("repeated", _repeated),
        Check("repeated-host-indices", _repeated_host_indices, "forward", every=True),
        Check("updated", _updated),
        Check("many-calls", _many_calls, synthetic=True),
        Check("backward-many-calls", _backward_many_times, "backward", True),
        Check("other-card", lambda subject, call: replace(call, card=1)),
        Check("backward-other-card", _backward_on_other_card, "backward", True),
    ]


def _among(subject: Subject, *groups: traits.Trait) -> bool:
    return any(subject.name in group for group in groups)


def _on_cpu(call: Sample) -> Any:
    """The CPU's result, or None if it refuses."""
    try:
        return call.run(mirror(call.leaves))
    except Exception:
        return None


def _in(layout: Layout, format: int | None = None) -> Derive:
    def derive(subject: Subject, call: Sample) -> Sample | None:
        def lay_out(tensor: torch.Tensor) -> torch.Tensor | None:
            is_gapped_index = layout is layouts.strided and not is_inexact(tensor)
            if is_gapped_index and subject.name in traits.NEEDS_DENSE_INTEGERS:
                return None
            new = layout(tensor)
            has_gapped_rows = new is not None and new.stride()[-1:] != (1,)
            return None if has_gapped_rows and subject.name in traits.NEEDS_DENSE_ROWS else new

        return call.with_operands(lay_out, format=format, refusal_binds=False)

    return derive


def _broadcast(subject: Subject, call: Sample) -> Sample | None:
    def spread(tensor: torch.Tensor) -> torch.Tensor | None:
        is_batch = (
            math.prod(tensor.shape[:-2]) > 1 and subject.name not in traits.FLATTENS_TO_A_MATRIX
        )
        if subject.name in traits.NEEDS_SOUND_MATRICES and not is_batch:
            return None
        is_data = is_inexact(tensor) or tensor is call.first or subject.elementwise > 0
        return layouts.broadcast(tensor) if is_data else None

    return call.with_operands(spread, refusal_binds=False)


def _out(layout: Layout) -> Derive:
    def destination(result: torch.Tensor) -> torch.Tensor | None:
        return layout(layouts.guards(result.numel(), result.dtype).view(result.shape))

    def derive(subject: Subject, call: Sample) -> Sample | None:
        result = _on_cpu(call) if subject.has_out else None
        results: list[Any] = list(result) if isinstance(result, tuple | list) else [result]
        if not all(isinstance(each, torch.Tensor) and is_plain(each) for each in results):
            return None
        laid_out = [destination(each) for each in results]
        if all(new is None for new in laid_out):
            return None
        outs = [
            torch.zeros_like(old) if new is None else new
            for old, new in zip(results, laid_out, strict=True)
        ]
        out = outs[0] if isinstance(result, torch.Tensor) else tuple(outs)
        return replace(call, kwargs={**call.kwargs, "out": out}, refusal_binds=False)

    return derive


def _in_place(layout: Layout, format: int | None = None) -> Derive:
    def derive(subject: Subject, call: Sample) -> Sample | None:
        if subject.in_place is None or call.broadcasts_input:
            return None
        written = set(map(id, tensors_in(call.args[0])))
        return call.with_operands(
            lambda tensor: layout(tensor) if id(tensor) in written else None,
            function=subject.in_place,
            format=format,
            refusal_binds=False,
        )

    return derive


def _backward(inputs: Layout | None = None, gradients: Layout | None = None) -> Derive:
    def derive(subject: Subject, call: Sample) -> Sample | None:
        wanted = [i for i, leaf in enumerate(call.leaves) if getattr(leaf, "requires_grad", False)]
        forward = functools.partial(_differentiable_results, call, wanted)
        try:
            results, _ = forward(mirror(call.leaves))
        except Exception:
            return None
        seeds = [_random_like(result) for result in results]
        if gradients:
            laid_out = [gradients(seed) if is_plain(seed) else None for seed in seeds]
            if not inputs and all(new is None for new in laid_out):
                return None
            seeds = [old if new is None else new for old, new in zip(seeds, laid_out, strict=True)]
        given = _in(inputs)(subject, call) if inputs else call
        if given is None or not seeds:
            return None

        def backward(leaves: list[Any], seeds: list[torch.Tensor]) -> Any:
            results, sources = forward(leaves)
            return torch.autograd.grad(
                results, sources, seeds, allow_unused=True, materialize_grads=True
            )

        leaves = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, given.leaves)
        derived = Sample(backward, (leaves, seeds), host=call.host, refusal_binds=False)
        if call.name in traits.SELECTS and len(wanted) == 1:
            return replace(derived, settle=functools.partial(_sum_ties, leaves[wanted[0]]))
        return derived

    return derive


def _differentiable_results(
    call: Sample, wanted: list[int], leaves: list[Any]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    leaves = list(leaves)
    for position in wanted:
        leaves[position] = leaves[position].detach().requires_grad_()
    results = tensors_in(call.differentiable(call.run(leaves)))
    return [each for each in results if each.requires_grad], [leaves[i] for i in wanted]


def _sum_ties(source: torch.Tensor, gradients: tuple[torch.Tensor]) -> torch.Tensor:
    """Any one of several equal elements may be selected, and so get the gradient."""
    (gradient,) = gradients
    values, groups = source.flatten().unique(return_inverse=True)
    totals = torch.zeros(len(values), dtype=torch.float64)
    return totals.index_add_(0, groups, gradient.flatten().double()).to(gradient.dtype)


def _random_like(result: torch.Tensor) -> torch.Tensor:
    if not is_plain(result):
        return result.detach().clone()
    return torch.randn(result.shape, dtype=result.dtype)


def _nan(subject: Subject, call: Sample) -> Sample | None:
    first = call.first
    if first is None or not is_inexact(first) or first.numel() < 2:
        return None
    if subject.elementwise or _among(subject, traits.NEEDS_NUMBERS, traits.NEEDS_SOUND_MATRICES):
        return None
    spoilt = first.contiguous().clone()
    spoilt.view(-1)[first.numel() // 2] = math.nan
    if subject.name in traits.SPREADS_NAN:
        call = replace(call, settle=lambda result: result.isnan().any())
    return call.with_operands(lambda t: spoilt if t is first else None, refusal_binds=False)


def _extremes(subject: Subject, call: Sample) -> Sample | None:
    """Every extreme value, and for two operands every pair of them."""
    operands = list(call.operands.values())
    if not (subject.elementwise and operands and all(t.is_floating_point() for t in operands)):
        return None
    if subject.name in traits.NEEDS_NUMBERS:
        return None
    grid = torch.tensor(EXTREMES).expand(len(EXTREMES), -1)
    return call.with_operands(
        lambda t: (grid if t is operands[0] else grid.T).to(t.dtype).contiguous(),
        refusal_binds=False,
    )


def _scaled(subject: Subject, call: Sample) -> Sample | None:
    """Floats whose exponentials overflow, and integers that need all 64 bits."""
    first = call.first
    if first is None or torch.float32 not in subject.dtypes or subject.name in traits.NEEDS_NUMBERS:
        return None
    if first.dtype == torch.int64 and subject.source != "module":
        factor = 2**33 + 1
    elif first.dtype == torch.float32 and not subject.elementwise:
        factor = 64
    else:
        return None
    return call.with_operands(lambda t: t * factor if t is first else None, refusal_binds=False)


def _with_values(
    subject: Subject, call: Sample, change: Callable[[torch.Tensor], torch.Tensor], every: bool
) -> Sample | None:
    """Changes the first operand, or ``every`` one that is real, if any values will do for them."""
    if call.first is None or not call.first.is_floating_point() or call.first.numel() < 2:
        return None
    if _among(subject, traits.NEEDS_NUMBERS, traits.NEEDS_SOUND_MATRICES):
        return None

    def changed(t: torch.Tensor) -> torch.Tensor | None:
        if not (t.is_floating_point() and (every or t is call.first)):
            return None
        return change(t.detach()).contiguous().requires_grad_(t.requires_grad)

    return call.with_operands(changed, refusal_binds=False)


def _ties(subject: Subject, call: Sample) -> Sample | None:
    """Exact zeros, equal values, halves, and the usual bounds of activations."""
    ties, first = torch.tensor(TIES), call.first

    def tied(tensor: torch.Tensor) -> torch.Tensor:
        if not subject.elementwise:
            return ties[torch.randint(len(ties), tensor.shape)].to(tensor.dtype)
        # As for the extremes, two operands meet in every pair of values.
        grid = ties.expand(len(ties), -1).to(tensor.dtype)
        return grid if first is not None and tensor.is_set_to(first) else grid.T

    return _with_values(subject, call, tied, every=subject.elementwise > 0)


def _backward_at_ties(subject: Subject, call: Sample) -> Sample | None:
    # A gradient follows whichever index was chosen, and a kink is hit exactly only by an input.
    exact = subject.elementwise or _among(subject, traits.COMPARES, traits.KINKED)
    tied = _ties(subject, call) if exact and "pool" not in subject.name else None
    return tied and _backward()(subject, tied)


def _tiny(subject: Subject, call: Sample) -> Sample | None:
    """Values beside which an epsilon is large."""
    return _with_values(subject, call, lambda tensor: tensor * 2.0**-11, every=False)


def _subnormal(subject: Subject, call: Sample) -> Sample | None:
    """Only a single operation has to keep these: an algorithm may flush them to zero."""
    if exactness_of(call.name, call.args, call.kwargs) == Exactness.ALGORITHM:
        return None

    def subnormal(tensor: torch.Tensor) -> torch.Tensor:
        return (tensor.double() * torch.finfo(tensor.dtype).smallest_normal / 16).to(tensor.dtype)

    return _with_values(subject, call, subnormal, "mul" not in call.name and "div" not in call.name)


def _large_mean(subject: Subject, call: Sample) -> Sample | None:
    """A variance from the mean of squares cancels here, and so does a difference."""
    if not _among(subject, traits.CENTRES, traits.ROUNDS_ONCE):
        return None
    every = subject.name in traits.ROUNDS_ONCE
    return _with_values(subject, call, lambda t: t + (100 if t.itemsize < 4 else 4096), every)


def _digits(subject: Subject, call: Sample) -> Sample | None:
    """Enough values, with all their digits in use, for a bias to show. A few rows reach far out."""
    if subject.name in traits.NEEDS_NUMBERS or not subject.elementwise:
        return None
    scales = torch.full((64, 1), 2.0).index_fill(0, torch.arange(4), 8.0)
    return _with_values(
        subject,
        call,
        lambda t: (scales * torch.randn(64, 64, dtype=torch.float64)).to(t.dtype),
        True,
    )


def _out_with_digits(subject: Subject, call: Sample) -> Sample | None:
    """A result that fills whole blocks, which no padding follows."""
    derived = _digits(subject, call)
    return derived and _out(layouts.offset)(subject, derived)


def _with_rows(call: Sample, count: int, **fields: Any) -> Sample | None:
    """Redraw the rows of the first operand, and of the others that have as many."""
    first = call.first
    if first is None or first.dim() == 0 or first.numel() == 0:
        return None
    rows = torch.randint(len(first), (count,))

    def redraw(tensor: torch.Tensor) -> torch.Tensor | None:
        if tensor.shape[:1] != first.shape[:1]:
            return None
        drawn = tensor[rows]
        # Rounding errors of a few repeated values would all lean one way.
        return drawn * (1 - torch.rand_like(drawn) / 64) if drawn.is_floating_point() else drawn

    return call.with_operands(redraw, **fields)


def _empty(subject: Subject, call: Sample) -> Sample | None:
    return None if subject.name in traits.TRUSTS_SHAPES else _with_rows(call, 0)


def _large(subject: Subject, call: Sample) -> Sample | None:
    if subject.source == "module" or _among(
        subject, traits.NEEDS_DISTINCT_INDICES, traits.TRUSTS_SHAPES, traits.QUADRATIC
    ):
        return None
    sizes = []
    for rows in (16, 32):
        small = _with_rows(call, rows)
        if small is None or (result := _on_cpu(small)) is None:
            return None
        sizes.append(max(t.numel() for t in tensors_in((small.leaves, result))))
    growth = sizes[1] - sizes[0]
    if not 0 < growth <= sizes[0] or growth // 16 * MANY_ROWS > MOST_ELEMENTS:
        return None
    return _with_rows(call, MANY_ROWS, refusal_binds=False)


def _high_rank(subject: Subject, call: Sample) -> Sample | None:
    first = call.first
    if (
        first is None
        or first.dim() >= HIGH_RANK
        or _among(subject, traits.NEEDS_DISTINCT_INDICES, traits.TRUSTS_SHAPES)
    ):
        return None
    repeats = (2, *[1] * (HIGH_RANK - 1))
    return call.with_operands(
        lambda t: t.repeat(repeats) if t.dim() == first.dim() else None, refusal_binds=False
    )


def _mixed_dtypes(subject: Subject, call: Sample) -> Sample | None:
    """The first of several float32 operands becomes float16."""
    floats = [t for t in call.operands.values() if t.dtype == torch.float32]
    if len(set(map(id, floats))) < 2:
        return None
    return call.with_operands(lambda t: t.half() if t is floats[0] else None)


def _host_scalar(subject: Subject, call: Sample) -> Sample | None:
    """torch lets an operand of no dimensions stay on the CPU."""
    if subject.elementwise != 2 or len(call.operands) != 2:
        return None
    (_, first), (position, second) = call.operands.items()
    if second.dim() or not first.dim():
        return None
    return replace(call, host=frozenset([position]), refusal_binds=False)


def _repeated(subject: Subject, call: Sample) -> Sample | None:
    """After calls with zeros for its numbers and masks, which many operators refuse or shortcut."""

    def blank(leaf: Any) -> Any:
        is_data = isinstance(leaf, torch.Tensor) and (is_inexact(leaf) or leaf.dtype == torch.bool)
        return torch.zeros_like(leaf) if is_data and is_plain(leaf) else leaf

    args, kwargs = call.arguments(map(blank, call.leaves))
    earlier = replace(call, args=args, kwargs=kwargs)
    return replace(call, earlier=(earlier, earlier, earlier), refusal_binds=False)


def _repeated_host_indices(subject: Subject, call: Sample) -> Sample | None:
    """torch lets indices and masks stay on the CPU."""
    if subject.name not in ("__getitem__", "index_put"):
        return None
    indices = {id(each) for each in tensors_in(call.args[1])}
    host = frozenset(i for i, each in call.operands.items() if id(each) in indices)
    return _repeated(subject, replace(call, host=host)) if host else None


def _updated(subject: Subject, call: Sample) -> Sample | None:
    dense = len(call.operands) == len(tensors_in(call.leaves)) > 0
    return replace(call, updated=True, refusal_binds=False) if dense else None


def _many_calls(subject: Subject, call: Sample) -> Sample | None:
    small = sum(tensor.numel() for tensor in call.operands.values()) <= 1024
    return replace(call, repeats=MANY_CALLS, refusal_binds=False) if small else None


def _backward_many_times(subject: Subject, call: Sample) -> Sample | None:
    derived = _backward()(subject, call) if subject.name in traits.TRAINS else None
    return derived and _many_calls(subject, derived)


def _backward_on_other_card(subject: Subject, call: Sample) -> Sample | None:
    derived = _backward()(subject, call)
    return derived and replace(derived, card=1)
