"""A sound device that is not the CPU: it sums one term at a time from the far end, and gives
convolutions 10 bits of their float32 inputs, as HF32 does. It declares that precision."""

from devicehub_cpu_ref import devicehub_allocator, devicehub_device  # noqa: F401

from devicehub.plugin import Conformance, Decomposition, hookimpl


@hookimpl
def devicehub_conformance():
    return Conformance(precision={"aten::convolution": 10, "aten::convolution_backward": 10})


@hookimpl
def devicehub_kernels():
    import torch

    aten = torch.ops.aten

    def total(terms):
        result = torch.zeros(terms.shape[:-1])
        for term in reversed(terms.unbind(-1)):
            result += term
        return result

    def product(a, b):
        return total(a.unsqueeze(-2) * b.mT.unsqueeze(-3))

    def addmm(bias, a, b, beta=1, alpha=1):
        return alpha * product(a, b) + beta * bias

    def reduce(x, dims, keepdim=False, dtype=None):
        dims = [dim % x.dim() for dim in dims or range(x.dim())]
        terms = x.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
        return total(terms).reshape(x.sum(dims, keepdim).shape)

    def mean(x, *args, **kwargs):
        result = reduce(x, *args, **kwargs)
        return result * (result.numel() / x.numel())

    def softmax(x, dim, half_to_float):
        powers = (x - x.amax(dim, True)).exp()
        return powers * reduce(powers, [dim], True).reciprocal()

    def layer_norm(x, shape, weight, bias, eps):
        centre = mean(x, [-1], True)
        scale = (mean((x - centre).square(), [-1], True) + eps).rsqrt()
        return (x - centre) * scale * weight + bias, centre, scale

    def ten_bits(x):
        return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    def convolution(x, weight, *rest):
        return aten.convolution(ten_bits(x), ten_bits(weight), *rest)

    def convolution_backward(gradient, x, weight, *rest):
        return aten.convolution_backward(ten_bits(gradient), ten_bits(x), ten_bits(weight), *rest)

    def in_float32(function):
        def kernel(*args, **kwargs):
            first = args[0]
            if not first.is_floating_point() or first.dim() == 0 or first.numel() == 0:
                return NotImplemented
            wide = [a.cpu().float() if isinstance(a, torch.Tensor) else a for a in args]
            return torch.utils._pytree.tree_map_only(
                torch.Tensor,
                lambda result: result.to(first.dtype).to(first.device),
                function(*wide, **kwargs),
            )

        return kernel

    functions = {
        "aten::mm": product,
        "aten::bmm": product,
        "aten::addmm": addmm,
        "aten::sum.dim_IntList": reduce,
        "aten::mean.dim": mean,
        "aten::_softmax": softmax,
        "aten::native_layer_norm": layer_norm,
        "aten::convolution": convolution,
        "aten::convolution_backward": convolution_backward,
    }
    return [Decomposition(op, in_float32(function)) for op, function in functions.items()]
