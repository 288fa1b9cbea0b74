"""Comparing the plugin's kernels with the CPU, in each way that they are launched."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import devicehub


def results_on(device, function, arguments):
    """The results, the gradients and what became of the arguments."""
    arguments = tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad),
        arguments,
    )
    results = tree_leaves(function(*arguments))
    if results and torch.is_tensor(results[0]) and results[0].requires_grad:
        weights = torch.arange(results[0].numel()).cos().reshape(results[0].shape)
        results[0].backward(weights.to(results[0]))
    tensors = [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]
    return [results, [tensor.grad for tensor in tensors], tensors]


def check(natives, function, *arguments, **tolerances):
    """Four runs, since the first, the second and later ones each launch in their own way."""
    expected = results_on("cpu", function, arguments)
    held = []
    for _ in range(4):
        with devicehub.routes() as routes:
            held.append(results_on("npu", function, arguments))
        assert set(natives.split()) <= set(routes.native), routes.native
    for actual in held:
        torch.testing.assert_close(
            actual, expected, check_device=False, equal_nan=True, **tolerances
        )


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)
