"""A compiler on a device whose tables are in C, with real streams, captures and formats."""

from processes import run_code

# Its programs queue npu's own kernels, on tensors that they make from the addresses.
PROGRAM = """
import devicehub, devicehub_npu
from devicehub.plugin import Compiler, hookimpl

runs = []

def compile(graph):
    *nodes, output = graph.graph.nodes

    def at(memory, node):
        val = node.meta["val"]
        storage = torch._C._construct_storage_from_data_pointer(memory[1], device, val.nbytes)
        return torch.empty(0, dtype=val.dtype, device=device).set_(storage, 0, val.shape)

    def run(launch, inputs, outputs):
        runs.append(graph)
        for memory, node, result in zip(outputs, output.args[0], graph(*map(at, inputs, nodes))):
            at(memory, node).copy_(result)

    return run

operators = [f"aten::{name}" for name in ("mm", "tanh", "add.Tensor", "mul.Tensor", "permute")]
devicehub_npu.devicehub_compiler = hookimpl(lambda: Compiler(operators=operators, compile=compile))
devicehub.use("npu", fallback="error")
import torch

def function(x, weight):
    return (x @ weight).tanh().cos() * x

device, weight = torch.device("npu:0"), torch.randn(32, 32) / 8
packed = devicehub.formats.cast(weight.to(device), 29)
compiled = torch.compile(function, mode="reduce-overhead")
for _ in range(6):
    runs.clear()
    x = torch.randn(4, 32)
    result = compiled(x.to(device), packed).cpu()
    torch.testing.assert_close(result, function(x, weight))
    print(len(runs), end=" ")
"""


def test_programs_get_addresses_of_unpacked_inputs_and_are_replayed():
    counts = run_code(PROGRAM).stdout.split()
    assert (counts[0], counts[-1]) == ("2", "0")
