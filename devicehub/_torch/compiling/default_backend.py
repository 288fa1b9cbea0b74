"""Takes the place of Inductor, which can generate no code for a plugin device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devicehub import _bridge
from devicehub._torch import private
from devicehub._torch.compiling import backend, block_masks, prepared, streams
from devicehub._torch.compiling.replay import Replayed, nested_nodes
from devicehub._torch.fx import has_memory_budget, schemas


def disable(device_type: str, refuse: Callable[..., Any]) -> None:
    """A backend that the user names still works."""
    torch.compile = functools.wraps(torch.compile)(functools.partial(torch.compile, backend=refuse))


def install(device_type: str, _: object) -> None:
    """Patches the default backend: torch has no interface to choose another for one device."""
    inductor = torch._TorchCompileInductorWrapper.__call__

    @functools.wraps(inductor)
    def compile(self: Any, graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        tensors = list(_tensors(graph))
        devices = {tensor.device.type for _, tensor in tensors}
        if device_type in devices:
            block_masks.mark_as_compiled(graph)
        if (device_type in devices or devices <= {"cpu"}) and streams.are_used(graph):
            return streams.in_order(graph)
        if device_type not in devices:
            return inductor(self, graph, inputs, **options)
        private.require("torch.compile")
        from torch._inductor import config

        replays = self.config.get("triton.cudagraphs", config.triton.cudagraphs)
        if backend.compiler.fuse:
            backend.compiler.fuse(graph)
            graph.recompile()
        if replays and _bridge.can_capture():
            # AOTAutograd gives a forward and a backward that mutate nothing, which makes it safe.
            return _through_aot_autograd(Replayed, graph, inputs)
        # Some of Dynamo's operators, a checkpoint among them, get their gradients only there.
        trains = any(node.op != "placeholder" and tensor.requires_grad for node, tensor in tensors)
        # A functional graph would copy a whole cache to write one row of it.
        rewritten = backend.compiler.rewrite and not _writes_inputs(graph)
        if trains or rewritten or backend.compiler.compile:
            return _through_aot_autograd(prepared.from_aot_autograd, graph, inputs)
        return prepared.from_dynamo(graph)

    torch._TorchCompileInductorWrapper.__call__ = compile  # type: ignore[method-assign, assignment]


def _tensors(graph: torch.fx.GraphModule) -> Iterator[tuple[torch.fx.Node, torch.Tensor]]:
    for node in nested_nodes(graph):
        for value in torch.utils._pytree.tree_leaves(node.meta.get("example_value")):
            if isinstance(value, torch.Tensor):
                yield node, value


def _writes_inputs(graph: torch.fx.GraphModule) -> bool:
    return any(
        (node.op == "placeholder" and not tensor.is_inference() and tensor._version > 0)
        for node, tensor in _tensors(graph)
    ) or any(_is_mutating_vendor_operator(node.target) for node in graph.graph.nodes)


def _is_mutating_vendor_operator(target: Any) -> bool:
    """These do not count their writes in a tensor's version."""
    return any(
        each.is_mutable and not each.name.startswith("aten::") for each in schemas(target)[:1]
    )


def _through_aot_autograd(
    runner: Callable[[torch.fx.GraphModule], Any], graph: torch.fx.GraphModule, inputs: list[Any]
) -> Callable[..., Any]:
    from torch._dynamo.backends.common import aot_autograd

    options = {}
    # Without a budget, and with nothing fused, recomputing only costs time.
    if has_memory_budget(nested_nodes(graph)):
        options["partition_fn"] = private.min_cut_rematerialization_partition

    def compile(module: torch.fx.GraphModule, _: object) -> Any:
        if backend.compiler.rewrite:
            backend.compiler.rewrite(module)
            module.recompile()
        if backend.compiler.compile:
            from devicehub._torch.compiling.offloading import Offloaded

            return Offloaded(module, runner)
        return runner(module)

    return aot_autograd(fw_compiler=compile, **options)(graph, inputs)
