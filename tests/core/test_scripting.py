"""Calls that come from TorchScript, which passes lists of its own and records what it sees."""

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


def put(x, index, values):
    x[index] = values
    return x


def take(x, index):
    return x[:, index] + x[index, index].sum()


def test_assignment_in_a_script_a_trace_and_eager_mode_after_them(device):
    def operands():
        return torch.arange(4.0, device=device), *(
            torch.tensor([n], device=device) for n in (1, 7.0)
        )

    for function in (
        torch.jit.script(put),
        torch.jit.trace(put, operands(), check_trace=False),
        put,
    ):
        for _ in range(3):
            assert function(*operands()).tolist() == [0, 7, 2, 3]


def test_indexing_in_a_script(device):
    x, index = torch.randn(4, 4), torch.tensor([3, 2])
    assert_close(torch.jit.script(take)(x.to(device), index.to(device)).cpu(), take(x, index))


@pytest.mark.parametrize("kind", [torch.nn.Conv1d, torch.nn.Conv3d, torch.nn.ConvTranspose2d])
def test_a_trace_holds_the_cpus_operators(device, kind):
    model = torch.nn.Sequential(kind(2, 4, 1), torch.nn.ReLU())
    first, second = torch.randn(2, 1, 2, *[3] * (model[0].weight.dim() - 2))

    def traced(where):
        module = torch.jit.trace(model.to(where), first.to(where), check_trace=False)
        return [node.kind() for node in module.inlined_graph.nodes()], module(
            second.to(where)
        ).cpu()

    (expected_nodes, expected), (nodes, result) = traced("cpu"), traced(device)
    assert nodes == expected_nodes  # an ONNX export translates these
    assert_close(result, expected)
