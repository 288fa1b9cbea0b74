"""Smooth functions as Chebyshev series, fitted at first use to the CPU's float64 values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from devicehub.decompositions.machinery.common import require

_DEGREE = 63
_NEGLIGIBLE = 2.0**-27


class Series:
    """``function`` between ``low`` and ``high``, to the precision of float32."""

    def __init__(self, function: Callable[[Tensor], Tensor], low: float, high: float) -> None:
        self.function, self.middle, self.radius = function, (low + high) / 2, (high - low) / 2

    @functools.cached_property
    def _coefficients(self) -> list[float]:
        def sample(nodes: Any) -> Any:
            return self.function(torch.from_numpy(nodes * self.radius + self.middle)).numpy()

        terms = chebyshev.chebinterpolate(sample, _DEGREE)
        return list(chebyshev.chebtrim(terms, _NEGLIGIBLE * abs(terms).max()).tolist())

    def __call__(self, x: Tensor) -> Tensor:
        require(x.dtype == torch.float32)
        terms = self._coefficients
        doubled = (x - self.middle) * (2 / self.radius)
        later, current = torch.zeros_like(x), torch.zeros_like(x)
        for term in terms[:0:-1]:
            later, current = current, (term - later).addcmul_(doubled, current)
        return (terms[0] - later).addcmul_(doubled, current, value=0.5)
