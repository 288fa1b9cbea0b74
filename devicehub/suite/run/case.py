"""Runs one call on the CPU and on the device, and says whether the device was right."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from devicehub import _bridge
from devicehub._core import routing
from devicehub._torch.private import pytree
from devicehub.registry import DEFAULT_REFERENCE
from devicehub.suite.report.outcome import Outcome, describe
from devicehub.suite.run.placement import Placement
from devicehub.suite.samples.sample import Sample, Subject
from devicehub.verdict import Verdict, bias, distributions, judge, traits
from devicehub.verdict.evidence import dense_leaves
from devicehub.verdict.judging import working_bits
from devicehub.verdict.reference import find_reference
from devicehub.verdict.tensors import CPU, HALVES, cast, identical, is_plain, tensors_in

#: Kernels, in a call that is worth many repeats.
FEW = 6
#: How the CPU says that a call is valid, but that nobody wrote its kernel for the dtype.
NO_KERNEL = re.compile(
    r"not implemented (for|on)|[Uu]nsupported dtype|[Ll]ow precision dtypes|Half|BFloat16"
    r"|on CPU does not support"
)


@dataclass(frozen=True)
class Target:
    device: torch.device
    precision: Mapping[str, int]
    #: Told whenever the device starts or stops being at work, so a crash gets the right blame.
    on_device: Callable[[bool], None] = lambda at_work: None
    reference: str = DEFAULT_REFERENCE


@dataclass
class Biases:
    """The signed errors of one subject in one dtype, for each result."""

    tallies: dict[object, bias.Tally] = field(default_factory=lambda: defaultdict(bias.Tally))
    #: How many more suspicions may be looked into. Each takes up to ``bias.RUNS`` runs.
    patience: int = 6


def _download(tree: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), tree)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return dense_leaves(tensors_in(tree))


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and identical(a, b)


class Case:
    def __init__(
        self, target: Target, subject: Subject, call: Sample, biases: Biases | None = None
    ) -> None:
        self.target, self.subject, self.call, self.biases = target, subject, call, biases
        self.route, self.reason, self.downloaded = "view", "", 0
        #: Whether the device returned from the call, so that an error came from its queue.
        self.returned = False
        self.mutates = False

    def outcome(self) -> Outcome | None:
        """None if the call turns out to test nothing."""
        self.target.on_device(True)
        if self.call.card >= torch.accelerator.device_count():
            return None
        try:
            placed = Placement(self.call, self.target.device)
        except Exception as error:
            return Outcome("exception", f"copying the operands: {describe(error)}")
        if self.call.format is not None and not placed.packed:
            return None

        self.target.on_device(False)
        cpu = Placement(self.call, CPU)
        state = torch.default_generator.get_state()
        expected, refusal = None, None
        try:
            expected = cpu.run()
        except Exception as error:
            refusal = error
        is_random = not torch.equal(state, torch.default_generator.get_state())
        written, overrun = cpu.writes()
        if overrun or any(0 in self.call.leaves[i].stride() for i in written if not refusal):
            unsound = Outcome("unjudged", "the CPU writes outside a tensor, or to a broadcast one")
            return unsound if self.call.refusal_binds else None
        if refusal and not self.call.refusal_binds:
            return None

        self.target.on_device(True)
        try:
            if refusal:
                found = self._judge_refusal(placed, refusal)
            else:
                found = self._judge_result(placed, cpu, expected, written, is_random)
        except Exception as error:
            found = Outcome("exception", describe(error))
        if self.call.compiled and not (placed.compiling.count or found.kind == "exception"):
            return None  # The compiler had no part in it.
        return found._replace(route=self.route, reason=self.reason, downloaded=self.downloaded)

    def routes(self) -> routing.Routes:
        """Runs the call again, since counting by operator costs more than most calls do."""
        placed = Placement(self.call, self.target.device)
        with routing.routes() as routes, contextlib.suppress(Exception):
            placed.run()
        return routes

    def _run_earlier_calls(self) -> str:
        """Returns the route that the call takes when nothing has come before it."""
        _bridge.forget_plans()
        self._run(Placement(self.call, self.target.device))
        _bridge.forget_plans()
        for earlier in self.call.earlier:
            with contextlib.suppress(Exception):
                Placement(earlier, self.target.device).run()
            with contextlib.suppress(Exception):
                torch.accelerator.synchronize()
        return self.route

    def _run(self, placed: Placement) -> Any:
        routing.last_route()
        before = _bridge.downloaded_bytes()
        try:
            result = placed.run()
        finally:
            self.route, self.reason = routing.last_route() or ("view", "")
            self.downloaded = _bridge.downloaded_bytes() - before
        self.returned = True
        return result

    def _judged(self, result: Any, leaves: list[Any], written: list[int]) -> Any:
        """What is compared, on the CPU: the result, and the operands that were written to."""
        result, operands = _download((result, [leaves[position] for position in written]))
        return self.call.settle(result), operands

    def _judge_refusal(self, placed: Placement, refusal: Exception) -> Outcome:
        try:
            actual = _download(self._run(placed))
            torch.accelerator.synchronize(self.call.card)
        except Exception as error:
            kind = RuntimeError if isinstance(refusal, RuntimeError) else type(refusal)
            if isinstance(error, kind) or self.returned:
                return Outcome("error")
            return Outcome("wrong-error", f"{describe(error)}; the CPU gives {describe(refusal)}")
        if not NO_KERNEL.search(str(refusal)):
            return Outcome("accepted", f"no error; the CPU gives {describe(refusal)}")
        return self._judge_widened(actual) or Outcome("unjudged", describe(refusal))

    def _judge_widened(self, actual: Any) -> Outcome | None:
        """The CPU lacks a half-precision kernel, so its float32 one stands in."""
        dtypes = {tensor.dtype for tensor in self.call.operands.values()} & set(HALVES)
        if len(dtypes) != 1 or any(t.is_complex() for t in tensors_in(actual)):
            return None
        (half,) = dtypes

        def widened(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = cast((args, kwargs), half, torch.float32)
            return cast(self.call.function(*args, **kwargs), torch.float32, half)

        try:
            expected = Placement(replace(self.call, function=widened), CPU).run()
        except Exception:
            return None
        return self._judge_values(actual, expected, widened)

    def _judge_result(
        self,
        placed: Placement,
        cpu: Placement,
        expected: Any,
        cpu_written: set[int],
        is_random: bool,
    ) -> Outcome:
        device = self.target.device
        first_route = self._run_earlier_calls() if self.call.earlier else None
        if self.call.updated:
            placed.run_on_nearby_values()
        if is_random:
            torch.get_device_module(device).manual_seed_all(torch.initial_seed())
        result = self._run(placed)
        if first_route not in (None, self.route):
            return Outcome("history", f"its route was {first_route} with no calls before it")
        device_written, overrun = placed.writes()
        self.mutates = bool(device_written)
        if overrun:
            return Outcome("overrun", "it wrote outside a tensor")

        # An operand that is also the result is judged once.
        returned = set(map(id, tensors_in(expected)))
        written = [
            i for i in sorted(cpu_written | device_written) if id(cpu.leaves[i]) not in returned
        ]
        actual = self._judged(result, placed.leaves, written)
        expected_all = self._judged(expected, cpu.leaves, written)

        def function(*args: Any, **kwargs: Any) -> Any:
            leaves = pytree.tree_leaves((args, kwargs))
            return self._judged(self.call.function(*args, **kwargs), leaves, written)

        if self.subject.has_values and not is_random:
            outcome = self._judge_values(actual, expected_all, function)
            if outcome.passed and self.route != "fallback":
                later = self._judge_repeats(written, actual, expected_all, function)
                outcome = (
                    later or self._judge_bias(written, actual, expected_all, function) or outcome
                )
        else:
            outcome = self._judge_shapes(actual, expected_all)
            if outcome.passed and self.subject.has_values:
                outcome = self._judge_draws(written)
        if outcome.failed:
            return (not is_random and self._contradiction(expected_all, function)) or outcome

        results, card = tensors_in(result), torch.device(device.type, self.call.card)
        if strays := [each.device for each in results if each.device != card]:
            return Outcome("device", f"a result is on {strays[0]}")
        if self.call.name and placed.aliases(results) != cpu.aliases(tensors_in(expected)):
            return Outcome("alias", "a result is a view on one side and a copy on the other")
        return outcome

    def _judge_repeats(
        self, written: list[int], first: Any, expected: Any, function: Callable[..., Any]
    ) -> Outcome | None:
        """Only a call of few kernels is repeated; each kernel has a subject of its own."""
        if not self.call.repeats or self.route != "native" or self.routes().native.total() > FEW:
            return None
        placed, known = Placement(self.call, self.target.device), _tensors(first)
        for number in range(2, self.call.repeats + 2):
            if self.mutates:
                placed = Placement(self.call, self.target.device)
            result = placed.run()
            lone = isinstance(result, torch.Tensor) and is_plain(result) and not self.mutates
            if lone and _same(result.to(CPU, copy=True), known[0]):
                continue
            actual = self._judged(result, placed.leaves, written)
            if not all(map(_same, _tensors(actual), known)):
                outcome = self._judge_values(actual, expected, function)
                if outcome.failed:
                    return outcome._replace(message=f"at call {number}, {outcome.message}")
        return None

    def _judge_bias(
        self, written: list[int], actual: Any, expected: Any, function: Callable[..., Any]
    ) -> Outcome | None:
        call, biases = self.call, self.biases
        if not (biases and biases.patience and any(map(bias.can_lean, call.operands.values()))):
            return None
        if call.name in traits.UP_TO_SIGN:
            return None
        routes = functools.cache(self.routes)
        for position, pair in enumerate(zip(_tensors(actual), _tensors(expected), strict=True)):
            if not bias.can_lean(pair[1]) or identical(*pair):
                continue
            kernels = routes().native
            alone = kernels.total() == 1 and call.name in traits.ROUNDS_ONCE
            arithmetic = not alone and any(op in traits.ROUNDS_ONCE for op in kernels)
            bits = working_bits(self.target.precision, kernels)
            composed = arithmetic or self.route == "decomposed"
            allowed = bias.allowed_bias(
                pair[1].dtype, call.name, call.args, call.kwargs, bits, composed
            )
            # A sample is too small to be sure of anything, so little is enough for a closer look.
            if not biases.tallies[call.name, position].add(*pair, allowed, composed, sure=1.5):
                continue
            biases.patience -= 1
            run = functools.partial(self._run_redrawn, written, function, position)
            with contextlib.suppress(RuntimeError, ValueError, IndexError):
                if found := bias.confirm(run, allowed, 8 if composed else pair[1].numel()):
                    return Outcome("bias", f"result {position}: {found}")
        return None

    def _run_redrawn(
        self, written: list[int], function: Callable[..., Any], position: int, seed: int
    ) -> list[torch.Tensor]:
        seeds = itertools.count(seed << 8)
        call = self.call.with_operands(lambda t: bias.redrawn(t, next(seeds)))
        call = call or self.call
        places = Placement(call, self.target.device), Placement(call, CPU)
        results = [self._judged(placed.run(), placed.leaves, written) for placed in places]
        results.append(find_reference(self.target.reference)(function, call.args, call.kwargs))
        return [_tensors(each)[position] for each in results]

    def _contradiction(self, expected: Any, function: Callable[..., Any]) -> Outcome | None:
        """A few of the CPU's own kernels misread an expanded operand, which leaves no answer."""
        dense = self.call.with_operands(lambda t: t.contiguous() if 0 in t.stride() else None)
        if dense is None or self.call.refusal_binds or "as_strided" in self.call.name:
            return None
        if judge(expected, function, dense.args, dense.kwargs, name=self.call.name).ok:
            return None
        return Outcome("unjudged", "the CPU's answer depends on the strides")

    def _judge_values(self, actual: Any, expected: Any, function: Callable[..., Any]) -> Outcome:
        def verdict(bits: int | None) -> Verdict:
            return judge(
                actual,
                function,
                self.call.args,
                self.call.kwargs,
                name=self.call.name,
                bits=bits,
                terms=1 if self.subject.elementwise and self.call.name else None,
                expected=expected,
                reference=self.target.reference,
            )

        found = verdict(None)
        if not found.ok and self.target.precision:
            routes = self.routes()
            if bits := working_bits(self.target.precision, routes.native):
                found = verdict(bits)
        if found.ok:
            return Outcome("values")
        kind = "wrong-shape" if found.kind == "shape" else found.kind
        return Outcome(kind, f"result {found.output}: {found.message}")

    def _judge_shapes(self, actual: Any, expected: Any) -> Outcome:
        got, cpu = (
            [(list(tensor.shape), tensor.dtype) for tensor in tensors_in(tree)]
            for tree in (actual, expected)
        )
        return Outcome("shape") if got == cpu else Outcome("wrong-shape", f"{got}, not {cpu}")

    def _judge_draws(self, written: list[int]) -> Outcome:
        def draws(device: torch.device) -> list[list[torch.Tensor]]:
            runs = []
            for _ in range(distributions.DRAWS):
                placed = Placement(self.call, device)
                results = self._judged(placed.run(), placed.leaves, written)
                runs.append(tensors_in(results))
            return [list(results) for results in zip(*runs, strict=True)]

        for position, pair in enumerate(zip(draws(self.target.device), draws(CPU), strict=True)):
            if fault := distributions.distribution_fault(*pair):
                return Outcome("not-random", f"result {position}: {fault}")
        return Outcome("distribution")
