"""Picks the calls that rely on chance or on the order of work, and probes them after the run."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from devicehub.parity.calls import devices
from devicehub.parity.calls.call import Call, leaves, unobserved
from devicehub.parity.calls.check import require_valid
from devicehub.parity.probes import definitions
from devicehub.parity.report.findings import Divergence, Site
from devicehub.parity.reproduce.scripts import write_probe_script
from devicehub.parity.reproduce.shrinking import crop, on_random_numbers
from devicehub.verdict import traits
from devicehub.verdict.tensors import is_plain

#: Describes the call, for a fault that may yet be found in it.
Blame = Callable[[], Divergence]
Probe = Callable[[Any, Any], str | None]

#: Of each kind of fault. Each holds on to at most ``LARGEST`` bytes until the end of the run.
MOST_EXPERIMENTS = 16
LARGEST = 8 << 20
#: How many calls back work is taken to be unfinished.
RECENT = 8


@dataclass(frozen=True)
class _Experiment:
    """If a probe of ``call`` fails, then ``blamed`` is completed and reported."""

    probes: tuple[Probe, ...]
    call: Call
    device: torch.device
    blamed: Divergence


@dataclass(frozen=True)
class _Work:
    call: Call
    site: Site
    stream: Any
    read: set[StorageWeakRef]
    written: set[StorageWeakRef]


class Prober:
    def __init__(self) -> None:
        self._experiments: dict[str, dict[object, _Experiment]] = {"random": {}, "order": {}}
        self._recent: deque[_Work] = deque(maxlen=RECENT)

    def _wanted(self, kind: str, key: object) -> bool:
        return (
            key not in self._experiments[kind] and len(self._experiments[kind]) < MOST_EXPERIMENTS
        )

    def note_random(self, call: Call, device: torch.device, blame: Blame) -> None:
        family, dtypes = call.operator.family, [memory.data.dtype for memory in call.memories]
        wide = all(dtype.itemsize > 2 for dtype in dtypes)
        if not (
            family in traits.DRAWS_INDEPENDENTLY or (wide and family in traits.DRAWS_FROM_A_LAW)
        ):
            return
        key = (call.operator.name, blame().site.line, call.kwargs.get("dtype"), *dtypes)
        if self._wanted("random", key) and (part := crop(call, LARGEST)):
            blamed = replace(blame(), kind="random", output="its draws")
            probes = (
                definitions.draws_anew,
                definitions.draws_as_the_cpu,
                definitions.follows_the_generator,
            )
            self._experiments["random"][key] = _Experiment(probes, part, device, blamed)

    def note_order(
        self,
        call: Call,
        device: torch.device,
        stream: Any,
        site: Site,
        route: str,
        blame: Blame,
        given: list[Any],
        result: Any,
    ) -> None:
        """Checking has waited for the device. Note what it had to get right without that."""
        if stream is None:
            return
        results = list(leaves(result))
        read, written = _storages(given, device), _storages(results, device)
        uploads = call.operator.family == "aten::copy_" and given[1].is_cpu
        downloads = route == "fallback" or (result is not None and not written)
        for work in self._recent:
            follows = read & work.written
            overwrites = written & (work.read | work.written)
            probe: Probe
            if work.stream != stream and (follows or overwrites):
                probe = definitions.stream_waits
            elif uploads and overwrites:
                probe = definitions.upload_waits
            elif downloads and follows:
                probe = definitions.download_waits
            else:
                continue
            if self._wanted("order", key := (probe, work.call.operator.name)):
                subject = f"its order after {work.call.operator.name} at {work.site}"
                blamed = replace(blame(), kind="order", output=subject)
                self._experiments["order"][key] = _Experiment((probe,), work.call, device, blamed)
        # The transfers of a fallback have already waited.
        queued = route != "fallback" and _storages(results[:1], device)
        if queued and call.operator.builtin and call.size <= LARGEST:
            self._recent.append(_Work(call, site, stream, read, written))

    def finish(self, known: list[Divergence]) -> Iterator[Divergence]:
        """Each fault once, at the first line that met it."""
        self._recent.clear()
        settled: set[object] = {divergence.op for divergence in known}
        for kind, experiments in self._experiments.items():
            for experiment in experiments.values():
                subject = experiment.call.operator.name if kind == "random" else experiment.probes
                if settled.isdisjoint({subject, experiment.call.operator.name}) and _finds_fault(
                    experiment
                ):
                    settled.add(subject)
                    yield experiment.blamed
            experiments.clear()


def _storages(values: list[Any], device: torch.device) -> set[StorageWeakRef]:
    tensors = (v for v in values if isinstance(v, torch.Tensor) and v.device.type == device.type)
    return {StorageWeakRef(t.untyped_storage()) for t in tensors if is_plain(t) and t.numel()}


def _finds_fault(experiment: _Experiment) -> bool:
    blamed, device, call = experiment.blamed, experiment.device, experiment.call
    for probe in experiment.probes:
        if fault := _fault(probe, call, device):
            # Inputs that have a recipe make a shorter script.
            if same := _fault(probe, plainer := on_random_numbers(call), device):
                call, fault = plainer, same
            blamed.message = fault
            with unobserved():
                plugin = devices.is_plugin(device)
                blamed.script = write_probe_script(call, probe, blamed, device.type, plugin)
            return True
    return False


def _fault(probe: Probe, call: Call, device: torch.device) -> str | None:
    cards = [] if device.type == "cpu" else [device]
    # A call that either side refuses shows nothing.
    with contextlib.suppress(Exception), torch.random.fork_rng(cards, device_type=device.type):
        with unobserved():
            require_valid(call)
        return probe(functools.partial(_prepare, call), device)
    return None


def _prepare(call: Call, device: torch.device | str) -> Callable[[], Any]:
    target = torch.device(device)
    args, kwargs = call.arguments(call.upload(target), target)
    return lambda: next(leaves(call.operator.overload(*args, **kwargs)))
