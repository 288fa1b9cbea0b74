"""The primitive kernels, and a compiler that holds each graph to all that the reference promises.

``faults`` maps an operator's name to a function that replaces it in compiled graphs, and
``declines`` has tests of a graph. ``compiled`` lists the graphs that were taken, and ``running``
holds the one that ran last. The one format keeps a tensor's elements in reverse.
"""

import operator

import primitives

from devicehub.plugin import Compiler, Declined, Kernel, Storage, hookimpl

devicehub_device = primitives.devicehub_device
devicehub_allocator = primitives.devicehub_allocator

STRUCTURAL = "view permute expand slice.Tensor slice_scatter _to_copy full arange.start_step"
REVERSED = 7
faults, declines, compiled, running = {}, [], [], []


def names(graph):
    calls = (node.target for node in graph.graph.nodes if node.op == "call_function")
    return [op.name() for op in calls if op is not operator.getitem]


def evaluate(node, args, kwargs):
    import torch

    if node.target is operator.getitem:
        return args[0][args[1]]
    declared = node.target._schema.arguments
    if node.target.name() not in ("aten::full", "aten::_to_copy", "aten::arange.start_step"):
        assert len(args) + len(kwargs) == len(declared), node.format_node()
    if torch.Tag.pointwise in node.target.tags:
        pairs = zip(declared, args, strict=False)
        operands = [
            x for each, x in pairs if str(each.type) == "Tensor" and each.name != "condition"
        ]
        assert len({x.dtype for x in operands}) == 1, node.format_node()
    result = faults.get(node.target.name(), node.target)(*args, **kwargs)
    if torch.is_tensor(result):
        val = node.meta["val"]
        assert (result.dtype, result.shape) == (val.dtype, val.shape), node.format_node()
        return result.contiguous()
    return result


def compile(graph):
    import torch

    assert set(names(graph)) <= set(devicehub_compiler().operators)
    if any(test(graph) for test in declines):
        raise Declined("a test says so")
    compiled.append(graph)
    *nodes, output = graph.graph.nodes

    def at(memory, node):
        val = node.meta["val"]
        if not val.numel():
            return torch.empty(val.shape, dtype=val.dtype, device="cpu")
        flat = torch.frombuffer(memory[0], dtype=val.dtype, count=val.numel(), offset=memory[1])
        return flat.view(val.shape)

    def run(launch, inputs, outputs):
        running[:] = [graph]
        values = {node: at(memory, node) for node, memory in zip(nodes, inputs, strict=False)}
        with torch.device("cpu"):
            for node in nodes[len(inputs) :]:
                values[node] = evaluate(
                    node, *torch.fx.map_arg((node.args, node.kwargs), values.get)
                )
        for memory, node in zip(outputs, output.args[0], strict=True):
            at(memory, node).copy_(values[node])

    return run


@hookimpl
def devicehub_compiler():
    from devicehub.decompositions import PRIMITIVES

    structural = [f"aten::{name}" for name in STRUCTURAL.split()]
    functional = [name for name in PRIMITIVES if "_." not in f"{name}." and "_out" not in name]
    return Compiler(operators=[*structural, *functional], compile=compile)


def repack(out, source):
    def run(launch):
        to, given = (primitives.on_host(launch, each).view(-1) for each in (out, source))
        to.copy_(given.flip(0))

    return run


@hookimpl
def devicehub_storage():
    return Storage({"reversed": REVERSED}, lambda format, dtype, shape: (*shape, 1))


@hookimpl
def devicehub_kernels():
    return [*primitives.devicehub_kernels(), Kernel("devicehub::repack", repack)]
