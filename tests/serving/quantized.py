"""Inputs for the quantized operators, and their plain arithmetic."""

import contextlib

import torch
from torch._subclasses import FakeTensor

HALF, BFLOAT = torch.float16, torch.bfloat16


def floats(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def scales(*shape, dtype=torch.float32, size=0.01, seed=1):
    """Positive, and different enough that a wrong one shows."""
    return ((floats(*shape, seed=seed).abs() + 0.25) * size).to(dtype)


def integers(*shape, most=127, dtype=torch.int8, seed=2):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-most - 1, most + 1, shape, generator=generator).to(dtype)


def nibbles(*shape, seed=3):
    return integers(*shape, most=7, dtype=torch.int32, seed=seed)


def packed(numbers):
    """Eight neighbours in a row as one int32."""
    words = sum((numbers[..., i::8].long() % 16) * 16**i for i in range(8))
    return torch.where(words < 2**31, words, words - 2**32).int()


def saturated(values, most=127):
    numbers = values.round().clamp(-most - 1, most)
    return numbers.to(torch.int8) if most == 127 else packed(numbers)


def by_rows(rows, most=127):
    scale = rows.abs().amax(-1) / most
    return saturated(rows / scale[..., None], most), scale.float()


def truncated(scale):
    """The 19 bits of a float32 that the matrix unit takes."""
    return (scale.view(torch.int32) & ~0x1FFF).view(torch.float32)


def words(scale):
    return truncated(scale).view(torch.int32).long() % 2**32 + 2**46


@contextlib.contextmanager
def internal_formats():
    # torch_npu's setting cannot be read, and is off by default.
    before = getattr(torch.npu.config, "allow_internal_format", False)
    torch.npu.config.allow_internal_format = True
    try:
        yield
    finally:
        torch.npu.config.allow_internal_format = before


def nz(torch_npu, weight):
    """In FRACTAL_NZ, where the tensor can have a format."""
    if weight.device.type != "npu" or isinstance(weight, FakeTensor):
        return weight
    with internal_formats():
        return torch_npu.npu_format_cast(weight, 29)
