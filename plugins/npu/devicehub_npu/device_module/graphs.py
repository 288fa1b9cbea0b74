"""The core's graphs, with torch_npu's additions for decoding."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from devicehub_npu.device_module import graph_handlers, task_groups

__all__ = ["Graph", "NPUGraph", "graph"]

_npu: Any = torch.get_device_module("npu")
_plain_graph = _npu.graph
#: By the graph's id, so that the garbage collector frees no scratch while a replay still runs.
_captures: dict[int, task_groups.Capture] = {}


class NPUGraph(_npu.Graph):
    """Work that is captured once and replayed on the same memory."""

    auto_dispatch_capture = False
    _calls: graph_handlers.UpdatableCalls | None = None

    def capture_begin(
        self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global"
    ) -> None:
        super().capture_begin(pool, capture_error_mode)
        _captures[id(self)] = task_groups.Capture(self.pool())

    def capture_end(self) -> None:
        if self._end_groups():
            self.reset()
            raise RuntimeError("A task group of this capture has not ended.")
        try:
            super().capture_end()
        except torch.AcceleratorError:
            self.reset()
            raise

    def reset(self) -> None:
        self._end_groups()
        super().reset()
        self._calls = None
        if capture := _captures.pop(id(self), None):
            capture.release()

    def update(self, cpu_update_input: Sequence[Mapping[str, Any]]) -> None:
        """Gives the captured attention calls new arguments: one set for all, or one for each."""
        if self._calls is None:
            raise RuntimeError(
                "This graph does not support update: capture it with auto_dispatch_capture=True."
            )
        self._calls.update(cpu_update_input)

    def _end_groups(self) -> bool:
        return id(self) in _captures and _captures[id(self)].end()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting() and (capture := _captures.pop(id(self), None)):
            capture.end()
            self.__dict__.clear()  # waits for its replays
            capture.release()


Graph = NPUGraph


@contextlib.contextmanager
def graph(
    graph: NPUGraph,
    pool: tuple[int, int] | None = None,
    stream: torch.Stream | None = None,
    capture_error_mode: str = "global",
    *,
    auto_dispatch_capture: bool = False,
) -> Iterator[None]:
    """Capture the block's work into ``graph``, without running it.

    With ``auto_dispatch_capture``, each replay waits for a call of the graph's ``update``.
    """
    with _plain_graph(graph, pool, stream, capture_error_mode), contextlib.ExitStack() as modes:
        graph.auto_dispatch_capture = auto_dispatch_capture
        if auto_dispatch_capture:
            graph._calls = modes.enter_context(graph_handlers.UpdatableCalls())
        yield
