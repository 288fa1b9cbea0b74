"""The CPU time, launches and peak memory of one call on one device."""

from __future__ import annotations

import ctypes
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from devicehub_npu import faults
from torch import Tensor

from devicehub._core import routing
from devicehub.suite.samples.sample import Sample
from devicehub.verdict.tensors import tensors_in

#: The best run counts, of as many as fit in this time, within these bounds.
SECONDS, FEWEST, MOST = 0.03, 3, 12
#: No further run starts after this time.
SLOW = 0.1
#: Bytes of the heap that are touched beforehand.
HEAP = 1 << 29


class Cost(NamedTuple):
    seconds: float
    mebibytes: float
    launches: int
    route: str


class Work(NamedTuple):
    run: Callable[[], object]
    #: Of the tensors that exist before it runs.
    given_bytes: int


def keep_freed_memory() -> None:
    """Or the time of a large temporary would be that of its page faults, now and then."""
    trim_threshold, mmap_max = -1, -4
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, (1 << 31) - 1)
    mallopt(mmap_max, 0)
    torch.ones(HEAP, dtype=torch.uint8)


def _placed(call: Sample, device: str) -> list[Any]:
    def place(position: int, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to("cpu" if position in call.host else device, copy=True)
        return device if isinstance(leaf, str | torch.device) and str(leaf) == "cpu" else leaf

    return [place(position, leaf) for position, leaf in enumerate(call.leaves)]


def forward(call: Sample, device: str) -> Work:
    args, kwargs = call.arguments(_placed(call, device))
    return Work(lambda: call.function(*args, **kwargs), _bytes((args, kwargs)))


def backward(call: Sample, device: str) -> Work:
    """For all operands of floats, or else for the first."""
    leaves = _placed(call, device)
    floats = [x for x in tensors_in(leaves) if x.is_floating_point()]
    try:
        inputs = [x.requires_grad_() for x in floats]
        results = call.run(leaves)
    except RuntimeError:
        inputs = [x.requires_grad_(x is floats[0]) for x in floats][:1]
        results = call.run(leaves)
    outputs = [y for y in tensors_in(call.differentiable(results)) if y.requires_grad]
    seeds = [torch.ones_like(y) for y in outputs]
    options = {"retain_graph": True, "allow_unused": True}
    given = _bytes((leaves, outputs, seeds))
    return Work(lambda: torch.autograd.grad(outputs, inputs, seeds, **options), given)


def _bytes(tree: object) -> int:
    storages = {x.untyped_storage() for x in tensors_in(tree) if x.layout == torch.strided}
    return sum(each.nbytes() for each in storages)


def _peak_bytes(run: Callable[[], object]) -> int:
    """Of the card's tensors and of the host's, among which are the emulator's temporaries."""
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    on_host = (each for each in events if each.device_type() == torch.autograd.DeviceType.CPU)
    changes = (each.nbytes() for each in on_host if each.name() == "[memory]")
    return max(itertools.accumulate(changes, initial=0)) + torch.npu.max_memory_allocated() - before


def cost(work: Work) -> Cost:
    def timed() -> float:
        start = time.process_time()
        work.run()
        torch.npu.synchronize()
        return time.process_time() - start

    torch.npu.synchronize()
    routing.last_route()
    launches = faults.launches()
    peak = _peak_bytes(timed)  # which also loads what is loaded on first use
    launches, (route, _) = faults.launches() - launches, routing.last_route() or ("view", "")
    times = [timed()]
    while len(times) < (MOST if sum(times) < SECONDS else FEWEST) and sum(times) < SLOW:
        times.append(timed())
    return Cost(min(times), (peak + work.given_bytes) / 2**20, launches, route)
