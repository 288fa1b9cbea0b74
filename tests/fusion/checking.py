"""Holds a compiled function on npu to the eager one, by the judge's rounding."""

import pytest
import torch
from on_device import gradients, moved, tensors
from torch.utils._pytree import tree_map_only

import devicehub
from devicehub import verdict

FLOATS = torch.float32, torch.float16, torch.bfloat16
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=["float32", "float16", "bfloat16"])


def free(*shape, dtype=torch.float32, seed=0):
    """Random numbers that need a gradient."""
    generator = torch.Generator().manual_seed(hash((shape, seed)) % 2**32)
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_()


def several(count, *shape, dtype=torch.float32):
    return [free(*shape, dtype=dtype, seed=seed) for seed in range(count)]


def outcome(function, args, device):
    """The results, the gradients, and the arguments as the call leaves them."""
    args = moved(args, device)
    results = function(*args)
    found = results, gradients(results, args, zeros_if_unused=True), tensors(args)
    layouts = [x.contiguous().stride() == x.stride() for x in tensors(results)]
    return tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), found), layouts


def compare(compiled, function, *args, bits=None):
    """How often the compiled function called each operator. Under autocast, give its ``bits``."""
    eager = outcome(function, args, "npu")
    with devicehub.routes() as routes:
        actual = outcome(compiled, args, "npu")

    def on_cpu(*values):
        pairs = zip(tensors(values), tensors(args), strict=True)
        for value, given in pairs:
            value.requires_grad_(given.requires_grad)
        return outcome(function, values, "cpu")

    plain = moved(args, "cpu", backward=False)
    found = verdict.judge(actual, on_cpu, plain, expected=eager, bits=bits)
    assert found.ok, f"result {found.output}: {found.message}"
    return {name.partition("::")[2]: count for name, count in routes.native.items()}


def calls(function, *args, **options):
    torch.compiler.reset()
    return compare(torch.compile(function, fullgraph=True), function, *args, **options)


def fused(function, *args, **options):
    """The operators of CANN's own among those calls."""
    names = calls(function, *args, **options)
    return {name for name in names if hasattr(torch.ops.npu, name)}
