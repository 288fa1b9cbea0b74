"""``torch.compile`` on a plugin device, for which Inductor can generate no code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from devicehub import _bridge


def install(device_type: str) -> None:
    """Patches the default backend: torch has no interface to choose another for one device."""
    inductor = torch._TorchCompileInductorWrapper.__call__

    @functools.wraps(inductor)
    def compile(self: Any, graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        if not _touches(graph, device_type):
            return inductor(self, graph, inputs, **options)
        if self.config.get("triton.cudagraphs") and _bridge.can_capture():
            return _with_replay(graph, inputs)
        return graph.forward

    torch._TorchCompileInductorWrapper.__call__ = compile  # type: ignore[method-assign, assignment]


def _touches(graph: torch.fx.GraphModule, device_type: str) -> bool:
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    return any(
        isinstance(value, torch.Tensor) and value.device.type == device_type
        for value in torch.utils._pytree.tree_leaves(values)
    )


def _with_replay(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    from torch._dynamo.backends.common import aot_autograd

    from devicehub.compiling.replay import Replayed

    # AOTAutograd gives a forward and a backward that mutate nothing, which makes replay safe.
    return aot_autograd(fw_compiler=lambda module, _: Replayed(module))(graph, inputs)
