"""What an A2 refuses, overwrites and does not repeat, among indexing and reductions."""

from witness import evidence

GATHER_BACKWARD = """
import torch, torch_npu

def gradient(device):
    x = torch.arange(24.0).reshape(2, 3, 4).to(device).requires_grad_()
    index = torch.tensor([[[0, 3], [1, 1], [2, 0]]]).to(device).expand(2, 3, 2)
    weights = torch.arange(12.0).reshape(2, 2, 3).to(device)
    x.gather(-1, index).transpose(1, 2).backward(weights)
    return x.grad.cpu()

assert torch.equal(gradient("npu"), gradient("cpu"))
"""


@evidence.needs_wheel
def test_torch_npu_scatters_a_strided_gradient_by_an_expanded_index():
    evidence.emulate("-c", GATHER_BACKWARD)
