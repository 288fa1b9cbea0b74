"""Comparing the plugin's kernels with the CPU, in each way that they are launched."""

import torch
from on_device import gradients, moved, tensors
from torch.utils._pytree import tree_leaves

import devicehub


def results_on(device, function, arguments):
    """The results, the first one's gradients and what became of the arguments."""
    arguments = moved(arguments, device)
    results = tree_leaves(function(*arguments))
    found = gradients(results[:1], arguments)
    return [results, found, [tensor.grad for tensor in tensors(arguments)], tensors(arguments)]


def check(natives, function, *arguments, **tolerances):
    """Four runs, since the first, the second and later ones each launch in their own way.

    Returns the routes of all four.
    """
    expected, held = results_on("cpu", function, arguments), []
    with devicehub.routes() as all_routes:
        for _ in range(4):
            with devicehub.routes() as routes:
                held.append(results_on("npu", function, arguments))
            assert set(natives.split()) <= set(routes.native), routes.native
    torch.testing.assert_close(
        held, [expected] * 4, check_device=False, equal_nan=True, **tolerances
    )
    return all_routes


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)
