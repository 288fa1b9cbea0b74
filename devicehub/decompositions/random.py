"""Random operators."""

from __future__ import annotations

import torch
from torch import Tensor

from devicehub.decompositions.table import decomposes


@decomposes("native_dropout")
def dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or p == 0:
        return input, torch.ones_like(input, dtype=torch.bool)
    mask = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p)
    return input * mask * (0.0 if p == 1 else 1 / (1 - p)), mask
