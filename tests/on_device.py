"""Steps that many tests take with a device's tensors."""

import contextlib
import io

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from devicehub.plugin import check_plans


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def moved(tree, device, backward=True):
    """With each tensor copied to a leaf of its own, which needs a gradient if the tensor does."""

    def move(x):
        return x.detach().to(device, copy=True).requires_grad_(backward and x.requires_grad)

    return tree_map_only(torch.Tensor, move, tree)


def gradients(outputs, inputs, zeros_if_unused=False):
    """Of the inputs that require one, for a sum of the outputs with a weight for each element."""
    outputs = [x for x in tensors(outputs) if x.requires_grad and x.layout == torch.strided]
    inputs = [x for x in tensors(inputs) if x.requires_grad]
    if not (outputs and inputs):
        return []
    weights = [
        torch.arange(x.numel()).cos().view(x.shape).to(x.dtype).to(x.device) for x in outputs
    ]
    found = torch.autograd.grad(outputs, inputs, weights, allow_unused=True)
    return [
        torch.zeros(x.shape, dtype=x.dtype) if each is None and zeros_if_unused else each
        for x, each in zip(inputs, found, strict=True)
    ]


def saved(value, **options):
    """A file to give ``torch.load``."""
    torch.save(value, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


def captured(function, **options):
    """A graph of the function's work on npu, and its result."""
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        return graph, function()


@contextlib.contextmanager
def checked_plans():
    """Each kept plan is compared with a new one before it is used."""
    check_plans()
    try:
        yield
    finally:
        check_plans(False)
