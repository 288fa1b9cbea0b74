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

OUTER_STREAMS = "outer streams"


def nesting(meta: dict[str, Any]) -> tuple[int, ...]:
    """The streams whose blocks a node lies in, outermost first, by Dynamo's numbers for them."""
    notes = meta.get("custom", {})
    return (*notes.get(OUTER_STREAMS, ()), notes["stream"]) if "stream" in notes else ()


def are_used(module: fx.GraphModule) -> bool:
    def uses(node: fx.Node) -> bool:
        name = getattr(node.target, "__name__", "")
        return (
            bool(nesting(node.meta))
            or str(node.target).startswith("streams.")
            or name.lower().endswith(("exchangedevice", "set_stream", "set_stream_by_id"))
        )

    return any(map(uses, nested_nodes(module)))


def in_order(module: fx.GraphModule) -> Callable[..., Any]:
    _rewrite(module, ())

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


def _rewrite(module: fx.GraphModule, outer: tuple[int, ...]) -> None:
    """``outer`` has the streams that the caller has entered."""
    graph, entered = module.graph, outer
    contexts: list[fx.Node] = []
    for node in list(graph.nodes):
        if node.op in ("placeholder", "get_attr"):
            continue
        wanted = outer if node.op == "output" else nesting(node.meta) or outer
        with graph.inserting_before(node):
            while contexts and entered != wanted[: len(entered)]:
                graph.call_method("__exit__", (contexts.pop(),))
                entered = entered[:-1]
            contexts += [graph.call_function(_enter, (each,)) for each in wanted[len(entered) :]]
        entered = wanted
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
