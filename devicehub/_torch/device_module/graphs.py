"""Graph capture, as ``torch.cuda`` has it."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from devicehub import _bridge
from devicehub._torch.device_module import memory, streams
from devicehub._torch.device_module.cards import card_index, current_device, synchronize

__all__ = ["Graph", "graph", "graph_pool_handle", "is_current_stream_capturing"]

Pool = tuple[int, int]

# Hidden captures share a stream, and the program cannot know to keep them apart.
_hidden_lock = threading.Lock()
#: How much state each optimizer had when its step began, during a capture.
_states_before: dict[int, int] = {}


class Graph:
    """Work that is captured once and replayed on the same memory.

    The device module also has it under CUDA's kind of name, such as ``NPUGraph``.
    """

    def __init__(self) -> None:
        self._graph = _bridge.Graph()

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        """In every mode, other threads may go on working on other streams."""
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise ValueError(f"There is no capture_error_mode {capture_error_mode!r}.")
        self._graph.begin(pool[1] if pool else 0)

    def capture_end(self) -> None:
        self._graph.end()

    def replay(self) -> None:
        self._graph.replay()

    def reset(self) -> None:
        self._graph.reset()

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Only checks it: a graph takes up each generator state that its capture draws from."""
        card_index(generator.device)

    def pool(self) -> Pool:
        return 0, self._graph.pool()


def graph_pool_handle() -> Pool:
    """A pool for graphs to share, if they are always replayed in the order of their capture."""
    return 0, _bridge.new_graph_pool()


def is_current_stream_capturing() -> bool:
    return _bridge.capturing()


@contextlib.contextmanager
def graph(
    graph: Graph,
    pool: Pool | None = None,
    stream: torch.Stream | None = None,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    """Capture the block's work into ``graph``, without running it."""
    synchronize()
    memory.empty_cache()  # as on CUDA: a capture can neither use nor free what is cached
    with _capturing(graph, stream or _capture_stream(hidden=False), pool, capture_error_mode):
        yield


@contextlib.contextmanager
def hidden_capture(graph: Graph, pool: Pool) -> Iterator[None]:
    """A capture that disturbs no other thread. The caller sees to its tensors' addresses."""
    streams.current_stream().synchronize()
    with _hidden_lock, _capturing(graph, _capture_stream(hidden=True), pool):
        yield


def _capture_stream(*, hidden: bool) -> torch.Stream:
    return streams.with_id(current_device(), _bridge.capture_stream(hidden))


@contextlib.contextmanager
def _capturing(graph: Graph, stream: torch.Stream, *options: Any) -> Iterator[None]:
    with streams.stream(stream):
        graph.capture_begin(*options)
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):  # it would hide the cause
                graph.reset()
            raise
        graph.capture_end()


def guard_optimizers() -> None:
    """torch refuses to capture a step that replays would get wrong, but only on CUDA and XPU."""
    register_optimizer_step_pre_hook(_check_capturable)
    register_optimizer_step_post_hook(_check_no_new_state)


def _is_captured() -> bool:
    return not torch.compiler.is_compiling() and _bridge.thread_is_capturing()


def _state_count(optimizer: torch.optim.Optimizer) -> int:
    return sum(map(len, optimizer.state.values()))


def _check_capturable(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not _is_captured():
        return
    steps = [state["step"] for state in optimizer.state.values() if "step" in state]
    if any(not isinstance(step, torch.Tensor) or step.is_cpu for step in steps):
        raise RuntimeError(
            f"A step of this {type(optimizer).__name__} cannot be captured into a graph: it counts "
            "its steps on the host. Make it with capturable=True, where it has that option."
        )
    _states_before[id(optimizer)] = _state_count(optimizer)


def _check_no_new_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if _is_captured() and _state_count(optimizer) > _states_before.pop(id(optimizer), math.inf):
        raise RuntimeError(
            f"The first step of this {type(optimizer).__name__} cannot be captured into a graph: "
            "each replay would start its state afresh. Take one step before the capture."
        )
