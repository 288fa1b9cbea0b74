"""The plugin ``narrowed`` with typed buffers, which are tensors on the CPU."""

import graphed
import narrowed

from devicehub.plugin import Buffers, Compiler, hookimpl

devicehub_device = narrowed.devicehub_device
devicehub_missing_dtypes = narrowed.devicehub_missing_dtypes


class Tensors(Buffers):
    def upload(self, card, data, dtype):
        import torch

        assert dtype not in devicehub_missing_dtypes()
        return torch.frombuffer(data, dtype=dtype)

    def download(self, buffer):
        import torch

        return buffer.view(torch.uint8).numpy()


def compile(graph):
    import torch

    *nodes, output = graph.graph.nodes
    for val in torch.utils._pytree.tree_leaves([node.meta["val"] for node in nodes]):
        assert getattr(val, "dtype", None) not in devicehub_missing_dtypes(), (
            val.dtype,
            str(graph.graph),
        )

    def run(*inputs):
        values = dict(zip(nodes, inputs, strict=False))
        with torch.device("cpu"):
            for node in nodes[len(inputs) :]:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.get)
                x = node.target(*args, **kwargs)
                values[node] = (
                    x.to(node.meta["val"].dtype).contiguous() if torch.is_tensor(x) else x
                )
        return [values[node].clone() for node in output.args[0]]

    return run


@hookimpl
def devicehub_allocator():
    return Tensors()


@hookimpl
def devicehub_compiler():
    operators = {*graphed.devicehub_compiler().operators, "aten::view.dtype", "aten::scatter.src"}
    return Compiler(operators=sorted(operators), compile=compile)
