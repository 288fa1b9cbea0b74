"""The course of one whole run, for comparison with another."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from devicehub._torch import private
from devicehub.parity.calls.call import Call, copy_to_cpu, leaves, unobserved
from devicehub.parity.report.findings import Line, Site, Step
from devicehub.verdict import traits
from devicehub.verdict.bias import can_lean
from devicehub.verdict.exactness import Exactness, exactness_of
from devicehub.verdict.judging import working_bits
from devicehub.verdict.operators import Operator
from devicehub.verdict.tensors import CPU

LOSS = "the loss"
MOST_LINES = 100_000
MOST_MODULE_CALLS = 2000
MODULE_VALUES = 1024
RESULT_VALUES = 1 << 16
#: Of float32 and float64 results, in roundings. Half precision is computed wider, and gets one.
NOISE = 4
MOST_STATES = 1024


@dataclass(frozen=True)
class Excerpt:
    """Values spread over a tensor. ``limit`` says why another run's must differ from them."""

    name: str
    shape: tuple[int, ...]
    values: torch.Tensor
    step: int
    limit: str | None


class Stop(BaseException):
    """Ends a run that is only a baseline, once the other run's log would end."""


@dataclass
class RunLog:
    device: str
    origin: tuple[str, int] | None = None
    #: To measure what rounding does to a run: noise is added to its results, of the usual size or
    #: of so many bits by operator or by precision switch.
    noise: Mapping[str, int] | None = None
    #: Whether the program is run only for this log.
    is_baseline: bool = False
    shares_draws: bool = True
    lines: list[Line] = field(default_factory=list)
    #: Modules' outputs and the steps' losses, in order.
    modules: list[Excerpt] = field(default_factory=list)
    results: list[Excerpt] = field(default_factory=list)
    #: The coarsest roundoff that the run has used.
    roundoff: float = 2.0**-24
    #: Why later values cannot be compared with another run's.
    limit: str | None = None
    step: int = 1
    closed: bool = False
    shared: bool = False
    _cpu_states: dict[int, torch.Tensor] = field(default_factory=dict)
    _noise_source: torch.Generator | None = None

    def note_call(self, operator: Operator, values: list[Any], site: Site) -> None:
        line = site.library_line or site.line
        computes = site.phase == "forward" and operator.family not in traits.TRANSFER
        if line and computes and len(self.lines) < MOST_LINES and self.lines[-1:] != [line]:
            self.lines.append(line)
        for value in values:
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                self.roundoff = max(self.roundoff, torch.finfo(value.dtype).eps / 2)

    def add_noise(self, operator: Operator, args: Any, kwargs: Any, result: Any) -> None:
        """As much as another device's rounding would. The exact operators round alike on all."""
        exactness = exactness_of(operator.name, args, kwargs)
        tensors = any(isinstance(each, torch.Tensor) for each in leaves(args))
        if self.noise is None or exactness != Exactness.ALGORITHM or not tensors:
            return
        bits = working_bits(
            self.noise, [operator.name, traits.PRECISION_SWITCH.get(operator.name) or ""]
        )
        self._noise_source = self._noise_source or torch.Generator().manual_seed(0)
        fresh = not operator.written - {"running_mean", "running_var"}
        for tensor in filter(can_lean, leaves(result) if fresh else ()):
            size = torch.finfo(tensor.dtype).eps / 2 * (NOISE if tensor.itemsize > 2 else 1)
            size = max(size, 2.0 ** -(bits + 1)) if bits and tensor.itemsize == 4 else size
            noise = torch.randn(
                tensor.shape, generator=self._noise_source, dtype=torch.float32, device="cpu"
            )
            with unobserved(), contextlib.suppress(RuntimeError):
                tensor.copy_(tensor.cpu() * (1 + noise.double() * size))

    def share_draws(self, call: Call | None, state: bytes | None, result: Any, where: str) -> None:
        """Replace what the device drew by what a run on the CPU draws at this point.

        ``state`` is that of the device's default generator before the call, if the call used it.
        """
        first = next(leaves(result))
        nothing = isinstance(first, torch.Tensor) and not first.numel()
        if nothing or (self.limit and hash(state) not in self._cpu_states):
            return
        shareable = call and state and call.operator.name in traits.DRAWS_AS_ON_THE_CPU
        now = torch.get_rng_state()
        # A program that sets the device's generator back relies on getting the same draws again.
        then = self._cpu_states.setdefault(hash(state), now) if shareable else now
        if len(self._cpu_states) > MOST_STATES:
            del self._cpu_states[next(iter(self._cpu_states))]
        try:
            torch.set_rng_state(then)
            drawn = call.run(CPU).results if call and shareable else None
        except RuntimeError:
            drawn = None
        pairs = list(zip(leaves(result), drawn or (), strict=False))
        if fits := drawn and all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs):
            self.shared = True
            for ours, theirs in pairs:
                ours.copy_(theirs)
        if not (fits and then.equal(now)):
            torch.set_rng_state(now)
            self.limit = self.limit or f"{where} draws the device's own random numbers"

    def note_step(self, step: Step, goes_on: bool) -> None:
        if step.loss is not None and len(self.modules) < 2 * MOST_MODULE_CALLS:
            self.modules.append(self._sample(LOSS, torch.tensor(step.loss, device="cpu"), 1))
        self.step += 1
        if not goes_on:
            self.closed = True
            if self.is_baseline:
                raise Stop

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cpu_states": {}, "_noise_source": None}

    def note_module(self, path: str, output: Any) -> None:
        if len(self.modules) < MOST_MODULE_CALLS and private.current_autograd_node() is None:
            for _, tensor in itertools.islice(_tensors("", output), 1):
                self.modules.append(self._sample(path, tensor, MODULE_VALUES))

    def note_results(self, name: str, results: Any) -> None:
        if self.closed:
            return
        found = itertools.islice(_tensors(name, results), MOST_MODULE_CALLS)
        self.results += [self._sample(path, tensor, RESULT_VALUES) for path, tensor in found]

    def _sample(self, name: str, tensor: torch.Tensor, count: int) -> Excerpt:
        with unobserved():
            values = copy_to_cpu(tensor.detach()).to_dense().flatten()
            if values.numel() > count:
                random = torch.Generator().manual_seed(0)
                values = values[torch.randint(values.numel(), (count,), generator=random)]
            values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
            return Excerpt(name, tuple(tensor.shape), values.clone(), self.step, self.limit)


def _tensors(name: str, value: Any, depth: int = 0) -> Any:
    """The tensors and floats in a result, each with a name."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        if not (value.is_meta or value.is_nested or value.is_quantized):
            yield name, value
    elif isinstance(value, float):
        yield name, torch.tensor(value, dtype=torch.float64, device="cpu")
    elif isinstance(value, torch.nn.Module):
        yield from _tensors(name, dict(value.named_parameters()), depth)
    elif depth < 4 and isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(f"{name}.{key}" if name else str(key), item, depth + 1)
