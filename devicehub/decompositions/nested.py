"""The nested tensors that ``nn.TransformerEncoder`` makes of a padded batch in inference.

Each is a batch of sequences of one width. Its lengths are on the CPU.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.attention import PADDING_MASK, encoder_layer
from devicehub.decompositions.common import positions, require
from devicehub.decompositions.table import decomposes


def _check_mask(x: Tensor, mask: Tensor) -> None:
    require(x.dim() == 3 and mask.dtype == torch.bool and mask.shape == x.shape[:2] and x.numel())


def _present(lengths: Tensor, longest: int) -> Tensor:
    return torch.arange(longest, device=lengths.device) < lengths[:, None]


def _rows(lengths: Tensor, padded: Tensor) -> Tensor:
    """Where each element of the sequences lies in the padded batch, once that is flattened."""
    return _present(lengths, padded.shape[1]).flatten().nonzero()[:, 0].to(padded.device)


def _nest(padded: Tensor, lengths: Tensor) -> Tensor:
    width = padded.shape[2]
    values = padded.flatten(0, 1).index_select(0, _rows(lengths, padded))
    sizes = torch.stack([lengths, torch.full_like(lengths, width)], 1)
    strides = sizes.new_tensor([width, 1]).repeat(len(lengths), 1)
    offsets = (lengths.cumsum(0) - lengths) * width
    return torch._nested_view_from_buffer(values.flatten(), sizes, strides, offsets)


def _lengths(x: Tensor) -> Tensor:
    require(x.is_nested and x.dim() == 3 and x.numel() > 0)
    lengths, widths = x._nested_tensor_size().unbind(1)
    require((widths == widths[0]).all())
    return lengths


@decomposes("_nested_tensor_from_mask_left_aligned")
def is_left_aligned(x: Tensor, mask: Tensor) -> bool:
    _check_mask(x, mask)
    return torch.equal(mask, positions(mask, 1) < mask.sum(1, True))


@decomposes("_nested_tensor_from_mask")
def from_mask(x: Tensor, mask: Tensor, check: bool) -> Tensor:
    _check_mask(x, mask)
    require(not check or is_left_aligned(x, mask))
    # A sequence ends at its first gap.
    return _nest(x, mask.cpu().cumprod(1).sum(1))


@decomposes("to_padded_tensor", sparse=True)
def to_padded(x: Tensor, padding: float, size: list[int] | None) -> Tensor:
    lengths, width = _lengths(x), x.size(2)
    size = size or [len(lengths), int(lengths.max()), width]
    require(len(size) == 3 and size[::2] == [len(lengths), width] and size[1] >= lengths.max())
    values = x.contiguous().values().flatten()[: x.numel()].view(-1, width)
    padded = values.new_full(size, padding)
    padded.flatten(0, 1).index_copy_(0, _rows(lengths, padded), values)
    return padded


@decomposes("_transformer_encoder_layer_fwd", sparse=True)
def nested_encoder_layer(x: Tensor, *args: Any) -> Tensor:
    *options, mask, _ = args
    require(mask is None)
    lengths, padded = _lengths(x), to_padded(x, 0.0, None)
    absent = ~_present(lengths, padded.shape[1])
    return _nest(encoder_layer(padded, *options, absent.to(x.device), PADDING_MASK), lengths)
