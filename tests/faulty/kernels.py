"""One wrong kernel for each fault. They work on CPU tensors that lie over the device's memory."""

import ctypes
import math
import os
import time

import torch
import torch.nn.functional as F

from devicehub.plugin import Declined, Kernel, Operand, Takes
from faulty import FAULTS

aten = torch.ops.aten
KERNELS = {}


def tensor_at(launch, operand):
    """Its storage starts where the device tensor's does, so a kernel can read the wrong part."""
    if not isinstance(operand, Operand):
        return operand
    if 0 in operand.shape:
        return torch.empty(operand.shape, dtype=operand.dtype)
    buffer, offset = launch.memory(operand)
    base = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    size = operand.dtype.itemsize
    reach = sum(n * max(step, 1) for n, step in zip(operand.shape, operand.strides, strict=True))
    count = operand.offset + reach + math.prod(operand.shape) + 8
    span = (ctypes.c_char * (count * size)).from_address(base + offset - operand.offset * size)
    memory = torch.frombuffer(span, dtype=operand.dtype)
    return memory.as_strided(operand.shape, operand.strides, operand.offset)


def kernel(op, compute, takes=Takes.NOTHING, integers=False):
    def prepare(*operands):
        dtype = operands[0].dtype
        if not (dtype == torch.int64 if integers else dtype.is_floating_point):
            raise Declined(f"it does not take {dtype}")
        return lambda launch: compute(*(tensor_at(launch, operand) for operand in operands))

    return Kernel(op, prepare, takes)


def wrong(takes=Takes.NOTHING, integers=False):
    def register(compute):
        op = FAULTS[compute.__name__].op
        KERNELS[compute.__name__] = kernel(op, compute, takes, integers)

    return register


def for_plugin(name):
    def repack(out, source):
        return lambda launch: tensor_at(launch, out).copy_(
            tensor_at(launch, source).flatten().flip(0).view(source.shape)
        )

    if name == "sound_kernels":
        own = kernel("aten::tanh", lambda out, x: out.copy_(x.tanh()), Takes.STRIDES)
    else:
        own = KERNELS[name]
    return [own, Kernel("devicehub::repack", repack)]


def as_contiguous(x):
    return x.as_strided((x.numel(),), (1,)).view(x.shape)


@wrong(Takes.STRIDES)
def ignored_stride(out, x, *arguments):
    out.copy_(aten.elu(as_contiguous(x), *arguments))


@wrong(Takes.STRIDES)
def ignored_offset(out, x):
    out.copy_(x.as_strided(x.shape, x.stride(), 0).tanh())


@wrong(Takes.STRIDES)
def ignored_broadcast(out, a, b):
    def stepped(x):
        return x.as_strided(x.shape, [step or 1 for step in x.stride()])

    out.copy_(torch.maximum(stepped(a), stepped(b)))


@wrong(Takes.STRIDES)
def ignored_channels_last(out, x, *arguments):
    if x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last):
        x = as_contiguous(x)
    out.copy_(aten.convolution(x, *arguments))


@wrong()
def ignored_alpha(out, a, b, alpha):
    out.copy_(a - b)


@wrong(Takes.FORMATS)
def ignored_format(out, x):
    out.copy_(x.erf())


@wrong(Takes.STRIDES)
def lost_strided_write(out, x, a, b, value):
    in_place = out.data_ptr() == x.data_ptr()
    (out.contiguous() if in_place else out).copy_(torch.addcdiv(x, a, b, value=value))


@wrong(Takes.STRIDES)
def overrun(out, x):
    """It writes whole vectors of eight elements."""
    result = x.sigmoid()
    if out.is_contiguous():
        out.as_strided((math.ceil(out.numel() / 8) * 8,), (1,)).fill_(0.5)
    out.copy_(result)


@wrong()
def clobbered_input(out, x, dim, half_to_float):
    out.copy_(x.sub_(x.amax(dim, keepdim=True)).log_softmax(dim))


@wrong()
def half_accumulation(out, a, b):
    if out.dtype.itemsize > 2:
        out.copy_(a @ b)
        return
    out.zero_()
    for column, row in zip(a.T, b, strict=True):
        out += torch.outer(column, row)


@wrong()
def truncated_mantissa(out, bias, a, b, beta, alpha):
    if out.dtype == torch.float32:
        a, b = ((x.view(torch.int32) & ~0x1FFF).view(torch.float32) for x in (a, b))
    out.copy_(torch.addmm(bias, a, b, beta=beta, alpha=alpha))


@wrong()
def narrowed_double(out, x):
    out.copy_(x.float().exp())


@wrong(integers=True)
def narrowed_integers(out, x, dim, dtype):
    out.copy_(x.long().cumsum(dim).int())


@wrong()
def swallowed_nan(out, x):
    out.copy_(torch.where(x > 0, x, 0))


@wrong()
def unstable_softmax(out, x, dim, half_to_float):
    powers = x.to(torch.promote_types(x.dtype, torch.float32)).exp()
    out.copy_(powers / powers.sum(dim, keepdim=True))


@wrong()
def row_limit(out, x):
    """Its row counter has 16 bits."""
    rows = x.reshape(-1, x.shape[-1] if x.dim() > 1 else 1)
    out.copy_(F.silu(rows[torch.arange(len(rows)) % 2**16]).view(x.shape))


@wrong()
def unbiased_variance(out, mean, scale, x, shape, weight, bias, eps):
    variance, centre = torch.var_mean(x.double(), list(range(-len(shape), 0)), keepdim=True)
    mean.copy_(centre)
    scale.copy_((variance + eps).rsqrt())
    normal = (x - centre) * (variance + eps).rsqrt()
    out.copy_(normal * (1 if weight is None else weight) + (0 if bias is None else bias))


def attend(outputs, query, key, value, dropout, causal, mask, scale):
    results = aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout, causal, attn_mask=mask, scale=scale
    )
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)


@wrong()
def lost_causal_flag(out, sums, query, key, value, dropout, causal, mask, scale):
    attend((out, sums), query, key, value, dropout, False, mask, scale)


@wrong()
def ignored_broadcast_mask(out, sums, query, key, value, dropout, causal, mask, scale):
    if mask is not None and mask.shape[:-1] != query.shape[:-1]:
        mask = None
    attend((out, sums), query, key, value, dropout, causal, mask, scale)


@wrong()
def wrong_gradient(out, gradient, x, approximate):
    out.copy_(aten.gelu_backward(gradient, x, approximate="tanh"))


@wrong()
def accepted_bad_index(out, x, dim, index, sparse_grad):
    last = x.shape[dim] - 1 if x.dim() else 0
    out.copy_(x.gather(dim, index.clamp(0, last)))


@wrong()
def stuck_generator(out, x, low, high, generator):
    out.uniform_(low, high, generator=torch.Generator().manual_seed(0))


def skewed_normal(out, x, mean, deviation, generator):
    """Its mean and variance are right, but it is uniform."""

    def run(launch):
        random = torch.Generator().manual_seed(sum(launch.random(math.prod(out.shape))) % 2**32)
        reach = deviation * math.sqrt(3)
        tensor_at(launch, out).uniform_(mean - reach, mean + reach, generator=random)

    return run


KERNELS["skewed_normal"] = Kernel("aten::normal_", skewed_normal)


@wrong()
def crash(out, x):
    if x.isnan().any():
        os.abort()
    out.copy_(x.cos())


@wrong()
def hang(out, x):
    while x.dtype == torch.float32 and x.isnan().any():
        time.sleep(1)
    out.copy_(x.sin())
