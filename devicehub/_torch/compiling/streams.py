"""Runs a traced graph that uses streams, events or device guards, in the program's own order.

Dynamo only notes each node's stream, for Inductor to act on. AOTAutograd would drop the guards, and
move writes to inputs past the events that announce them, so such a graph stays away from it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from devicehub._torch.compiling.replay import nested_nodes
from devicehub._torch.device_module import streams


def _stream_of(node: fx.Node) -> int | None:
    return node.meta.get("custom", {}).get("stream")


def are_used(module: fx.GraphModule) -> bool:
    def uses(node: fx.Node) -> bool:
        name = getattr(node.target, "__name__", "")
        return (
            _stream_of(node) is not None
            or str(node.target).startswith("streams.")
            or name.lower().endswith(("exchangedevice", "set_stream", "set_stream_by_id"))
        )

    return any(map(uses, nested_nodes(module)))


def in_order(module: fx.GraphModule) -> Callable[..., Any]:
    _rewrite(module, None)

    def run(*inputs: Any) -> Any:
        before = streams.current_stream()
        try:
            return module.forward(*inputs)
        except BaseException:
            streams.set_stream(before)
            raise

    return run


def _enter(index: int) -> streams.StreamContext:
    stream = torch._dynamo.graph_bytecode_inputs.get_external_object_by_index(index)
    context = streams.StreamContext(stream)
    context.__enter__()
    return context


def _rewrite(module: fx.GraphModule, outer: int | None) -> None:
    """``outer`` is the stream that the graph is called on."""
    graph, current, context = module.graph, outer, None
    for node in list(graph.nodes):
        if node.op in ("placeholder", "get_attr"):
            continue
        wanted = outer if node.op == "output" else _stream_of(node)
        if wanted != current:
            with graph.inserting_before(node):
                if context:
                    graph.call_method("__exit__", (context,))
                enters = wanted not in (outer, None)
                context = graph.call_function(_enter, (wanted,)) if enters else None
            current = wanted
        names = [str(each.target) for each in node.all_input_nodes if each.op == "get_attr"]
        for part in (getattr(module, name, None) for name in names):
            if isinstance(part, fx.GraphModule):
                _rewrite(part, wanted)
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            node.target = _checkpoint
    module.recompile()


def _checkpoint(part: fx.GraphModule, *inputs: Any, **options: Any) -> Any:
    """torch's operator leaves it to AOTAutograd to compute the part again."""
    options["context_fn"] = part.meta.get("_checkpoint_context_fn", noop_context_fn)
    options["use_reentrant"] = False
    return checkpoint(part, *inputs, **options)
