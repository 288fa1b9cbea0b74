"""Graph capture, as ``torch.cuda`` has it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from devicehub import _bridge
from devicehub.device_module import streams
from devicehub.device_module.cards import current_device, synchronize

__all__ = ["Graph", "graph", "graph_pool_handle", "is_current_stream_capturing"]

Pool = tuple[int, int]

# One for each card: a pool's memory is reused only on the stream that first had it.
_capture_streams: dict[int, torch.Stream] = {}


class Graph:
    """Work that is captured once and replayed on the same memory.

    The device module also has it under CUDA's kind of name, such as ``NPUGraph``.
    """

    def __init__(self) -> None:
        self._graph = _bridge.Graph()

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        """In every mode, what cannot be captured is an error on the captured streams alone."""
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise ValueError(f"There is no capture_error_mode {capture_error_mode!r}.")
        self._graph.begin(pool[1] if pool else 0)

    def capture_end(self) -> None:
        self._graph.end()

    def replay(self) -> None:
        self._graph.replay()

    def reset(self) -> None:
        self._graph.reset()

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
    card = current_device()
    if stream is None:
        if card not in _capture_streams:
            _capture_streams[card] = streams.Stream()
        stream = _capture_streams[card]
    synchronize()
    with streams.stream(stream):
        graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):  # it would hide the cause
                graph.reset()
            raise
        graph.capture_end()
