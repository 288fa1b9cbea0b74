"""Judges all the random numbers of a run together, and draws more where the run had few."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from dataclasses import replace

import torch

from devicehub.parity.calls.call import Call, Effects, unobserved
from devicehub.parity.calls.devices import generator_state
from devicehub.parity.probes.scheduler import Blame
from devicehub.parity.report.findings import Divergence
from devicehub.parity.reproduce.shrinking import crop
from devicehub.verdict import traits
from devicehub.verdict.draws import Draws
from devicehub.verdict.tensors import CPU

#: When the run is over, each operator is called up to this often, for this many values in all.
MOST_CALLS, ENOUGH, SECONDS = 300, 1 << 20, 1.0
NO_SCRIPT = "it shows only over many draws; `devicehub test --op runtime.generator` makes some"


class RunDraws:
    def __init__(self) -> None:
        self._draws: dict[torch.device, Draws] = defaultdict(Draws)
        self._first: dict[str, tuple[Call | None, torch.device, Divergence]] = {}
        self._wrong: dict[str, Divergence] = {}

    def note(
        self,
        call: Call,
        effects: Effects,
        device: torch.device,
        states: tuple[bytes, bytes],
        blame: Blame,
    ) -> None:
        """``states`` are the generator's, before the call and after."""
        operator = call.operator
        if operator.name not in traits.DRAWS_INDEPENDENTLY or operator.name in self._wrong:
            return
        if operator.name not in self._first:
            self._first[operator.name] = crop(call, 4 * ENOUGH), device, blame()
        named = operator.named(*call.arguments([memory.data for memory in call.memories], CPU))
        if fault := self._draws[device].add(operator.name, named, effects.results, states):
            found = replace(blame(), kind="random", output="its draws", message=fault)
            self._wrong[operator.name] = replace(found, no_script=NO_SCRIPT)

    def finish(self) -> list[Divergence]:
        with contextlib.ExitStack() as generators:
            for device in self._draws:
                cards = [] if device.type == "cpu" else [device]
                generators.enter_context(torch.random.fork_rng(cards, device_type=device.type))
            for call, device, blamed in self._first.values():
                # A call that the device refuses shows nothing.
                with contextlib.suppress(RuntimeError):
                    if call:
                        self._draw_more(call, device, blamed)
        return list(self._wrong.values())

    def _draw_more(self, call: Call, device: torch.device, blamed: Divergence) -> None:
        drawn, deadline = 0, time.thread_time() + SECONDS
        for _ in range(MOST_CALLS):
            if (
                call.operator.name in self._wrong
                or drawn >= ENOUGH
                or time.thread_time() > deadline
            ):
                return
            before = generator_state(device, None)
            effects = call.run(device)
            drawn += effects.results[0].numel()
            with unobserved():
                states = before, generator_state(device, None)
                self.note(call, effects, device, states, lambda: blamed)
