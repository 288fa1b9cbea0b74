"""The ways to run a function that are not Python's eager mode.

Each takes the function and example tensors, and gives a function to run on other values.
"""

import on_device
import torch
from torch.fx.experimental.proxy_tensor import make_fx


class _Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def trace(function, tensors):
    return torch.jit.trace(_Module(function), tuple(tensors), check_trace=False)


def script(function, tensors):
    """Of Python source that calls torch's operators, which fx writes."""
    module = make_fx(lambda *each: function(*each), _error_on_data_dependent_ops=False)(*tensors)
    for node in module.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            node.target = node.target.overloadpacket
    module.recompile()
    return torch.jit.script(module)


def export(function, tensors):
    return torch.export.export(_Module(function), tuple(tensors)).module()


def _compiled(**options):
    def compile(function, tensors):
        torch.compiler.reset()
        # The CPU only shows whether torch can do it at all, for which Inductor is not needed.
        on_cpu = {"backend": "aot_eager", "dynamic": options.get("dynamic")}
        return torch.compile(function, **(on_cpu if tensors[0].is_cpu else options))

    return compile


MODES = {
    "trace": trace,
    "script": script,
    "export": export,
    "compile": _compiled(),
    "dynamic": _compiled(dynamic=True),
    "reduce-overhead": _compiled(mode="reduce-overhead"),
    "max-autotune": _compiled(mode="max-autotune"),
}
#: TorchScript optimises a function on its second run, and a graph is replayed from its third.
RUNS = 3


def results(function, tensors, sources=None):
    """The outputs, and the gradients of ``sources`` (default: the tensors), on the CPU."""
    outputs = on_device.tensors(function(*tensors))
    outputs += on_device.gradients(outputs, sources or tensors, zeros_if_unused=True)
    return [each.detach().cpu() for each in outputs]
