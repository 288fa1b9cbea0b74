"""Smooth functions as Chebyshev series, fitted at first use to the CPU's float64 values."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_NODES = 64


class Series:
    """``function`` between ``low`` and ``high``, in as many terms as a dtype's precision needs."""

    def __init__(self, function: Callable[[Tensor], Tensor], low: float, high: float) -> None:
        self.function, self.middle, self.radius = function, (low + high) / 2, (high - low) / 2

    @functools.cached_property
    def _coefficients(self) -> list[float]:
        def sample(nodes: np.ndarray) -> np.ndarray:
            return self.function(torch.from_numpy(nodes * self.radius + self.middle)).numpy()

        return list(np.polynomial.chebyshev.chebinterpolate(sample, _NODES - 1).tolist())

    def __call__(self, x: Tensor) -> Tensor:
        terms = self._coefficients
        # Below 2**-50 the coefficients are the noise of the samples.
        negligible = max(torch.finfo(x.dtype).eps / 16, 2.0**-50) * max(map(abs, terms))
        last = max(index for index, term in enumerate(terms) if abs(term) > negligible)
        doubled = (x - self.middle) * (2 / self.radius)
        later, current = torch.zeros_like(x), torch.zeros_like(x)
        for term in terms[last:0:-1]:
            later, current = current, (doubled * current).sub_(later).add_(term)
        return (doubled * current * 0.5).sub_(later).add_(terms[0])
