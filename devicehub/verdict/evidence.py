"""Further runs of a call, in other precisions and on nudged inputs, for the judge to weigh."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from devicehub._torch import private
from devicehub._torch.private import pytree
from devicehub.verdict.exactness import Exactness, exactness_of
from devicehub.verdict.reference import find_reference
from devicehub.verdict.snapshot import mirror, take_apart
from devicehub.verdict.tensors import at_least_single, is_inexact, is_plain, tensors_in
from devicehub.verdict.ties import settle_ties

NUDGE = 2.0**-30
#: Up to this many bytes of results on nudged inputs are kept, since each output may ask for them.
KEPT_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 8


def dense_leaves(result: Any) -> list[Any]:
    def dense(leaf: Any) -> Any:
        if isinstance(leaf, float | complex):
            dtype = torch.float64 if isinstance(leaf, float) else torch.complex128
            return torch.tensor(leaf, dtype=dtype, device="cpu")
        if not isinstance(leaf, torch.Tensor):
            return leaf
        leaf = leaf.detach()
        if private.is_zerotensor(leaf):
            return torch.zeros(leaf.shape, dtype=leaf.dtype, device="cpu")
        if leaf.is_quantized:
            return leaf.dequantize()
        if leaf.is_nested:
            return torch.cat([part.flatten() for part in leaf.unbind()])
        return leaf if leaf.layout == torch.strided else leaf.to_dense()

    return [dense(leaf) for leaf in pytree.tree_leaves(result)]


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous() if is_plain(tensor) and 0 in tensor.stride() else tensor


def largest(values: torch.Tensor) -> float:
    """The largest finite magnitude."""
    return float(values.abs().nan_to_num(0.0, 0.0, 0.0).max()) if values.numel() else 0.0


@dataclass
class Evidence:
    """A call, and its runs on the reference, each made only when first needed."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    name: str
    reference: str
    kept: dict[tuple[int, float | None], list[Any]] = field(default_factory=dict, init=False)
    kept_bytes: int = field(default=0, init=False)

    def settle(self, leaves: list[Any]) -> list[Any]:
        return settle_ties(self.name, self.args, self.kwargs, leaves)

    def longest_sum(self, output: torch.Tensor) -> int:
        inputs = tensors_in((self.args, self.kwargs))
        return max([1, *(n for t in inputs for n in (*t.shape, t.numel() // output.numel()))])

    @functools.cached_property
    def exactness(self) -> Exactness:
        return exactness_of(self.name, self.args, self.kwargs)

    @functools.cached_property
    def largest_input(self) -> float:
        inputs = filter(is_inexact, dense_leaves(tensors_in((self.args, self.kwargs))))
        return max(map(largest, inputs), default=0.0)

    @functools.cached_property
    def exact(self) -> list[Any]:
        return self._on_reference(self.function)

    @functools.cached_property
    def coarsest(self) -> torch.finfo:
        """The limits of the least precise input."""
        inputs = filter(is_inexact, tensors_in((self.args, self.kwargs)))
        limits = [torch.finfo(tensor.dtype) for tensor in inputs]
        return max(limits, key=lambda each: each.eps, default=torch.finfo(torch.float64))

    @functools.cached_property
    def narrowed(self) -> list[Any]:
        """The CPU's results in single precision."""
        singles = {torch.float64: torch.float32, torch.complex128: torch.complex64}
        args, kwargs = mirror((self.args, self.kwargs), "cpu", lambda d: singles.get(d, d))
        return self._attempt(lambda: self.function(*args, **kwargs))

    def nudged(self, seed: int) -> list[Any]:
        """The reference's results for inputs that are off by about ``NUDGE``."""
        function = functools.partial(self._with_noise, seed, NUDGE)
        return self._once((seed, None), lambda: self._on_reference(function))

    def shaken(self, seed: int, size: float) -> list[Any]:
        """The CPU's results, in float32 or wider, for inputs that are off by about ``size``."""

        def run() -> list[Any]:
            args, kwargs = mirror((self.args, self.kwargs), "cpu", at_least_single)
            return self._attempt(lambda: self._with_noise(seed, size, *args, **kwargs))

        return self._once((seed, size), run)

    def _once(self, key: tuple[int, float | None], run: Callable[[], list[Any]]) -> list[Any]:
        if key in self.kept:
            return self.kept[key]
        results = run()
        size = sum(tensor.nbytes for tensor in tensors_in(results))
        # A lone result is asked for once. A run that has failed has none.
        if len(results) != 1 and self.kept_bytes + size <= KEPT_BYTES:
            self.kept[key] = results
            self.kept_bytes += size
        return results

    def _with_noise(self, seed: int, size: float, /, *args: Any, **kwargs: Any) -> Any:
        random = torch.Generator().manual_seed(seed)
        draw = functools.partial(torch.randn, generator=random, dtype=torch.float32, device="cpu")
        # Elements that share one stored number would otherwise move as one, and hide cancellation.
        args, kwargs = pytree.tree_map_only(torch.Tensor, _unexpanded, (args, kwargs))
        for memory in take_apart(filter(is_inexact, filter(is_plain, tensors_in((args, kwargs)))))[
            0
        ]:
            flat = memory.data
            flat.addcmul_(flat.nan_to_num(0.0, 0.0, 0.0), draw(flat.shape), value=size)

        def nudge(number: float) -> float:
            # Devices hold a number such as Adam's 0.999 in float32, whatever the tensors' dtype.
            if float(torch.tensor(number, dtype=torch.float32, device="cpu")) == number:
                return number
            return number * (1 + float(draw(())) * size * min(2.0**-23 / self.coarsest.eps, 1))

        args, kwargs = pytree.tree_map_only(float, nudge, (args, kwargs))
        return self.function(*args, **kwargs)

    def _on_reference(self, function: Callable[..., Any]) -> list[Any]:
        reference = find_reference(self.reference)
        return self._attempt(lambda: reference(function, self.args, self.kwargs))

    def _attempt(self, run: Callable[[], Any]) -> list[Any]:
        try:
            return self.settle(dense_leaves(run()))
        except (RuntimeError, TypeError, ValueError, IndexError):
            # Some kernels lack float64, and a nudge can leave a function's domain.
            return []
