"""Judges a device's random numbers by all that it draws, over many calls.

Draws whose law is known are brought to mean 0 and variance 1, so that their rate and scale can be
gathered over any mix of calls. They may correlate neither with themselves nor with those of another
call, at any shift. That shows a short period, and a counter that advances too little.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import pad

from devicehub.verdict import traits

#: Of one call.
MOST_VALUES = 1 << 18
#: Chance passes a limit about once in e to this power times, which is 10^15.
SURPRISE = 35.0
#: A call is correlated with the first of the run and with the latest, this many of each.
PARTNERS = 2
MOST_REMEMBERED = 1 << 16


def _limit(count: float, largest: float) -> float:
    """Bernstein's bound on a sum of independent terms of mean 0 and variance 1."""
    return math.sqrt(2 * count * SURPRISE) + largest * SURPRISE * 2 / 3


def _standardised(
    name: str, named: Mapping[str, Any], results: list[Any]
) -> tuple[dict[str, torch.Tensor], float]:
    """Series for the rate and maybe the scale, and the mean that rounding may give them."""
    law = traits.short_name(name).strip("_").removesuffix("_like")
    result = results[0]
    varying = any(isinstance(named.get(key), torch.Tensor) for key in ("mean", "std", "p", "high"))
    if varying or result.is_complex():
        return {}, 0.0
    values = result.flatten()[:MOST_VALUES].double()
    eps = max(torch.finfo(result.dtype).eps if result.is_floating_point() else 0.0, 1e-4)
    if law in ("native_dropout", "bernoulli") and 0 < named.get("p", 0) < 1:
        chance, hits = named["p"], values != 0
        if law == "native_dropout":
            # A device's mask may be in a form of its own, but its zeros show.
            shown = named["input"].flatten()[:MOST_VALUES] != 0
            hits = (~hits).double().where(shown, chance)
        spread = math.sqrt(chance * (1 - chance))
        return {"rate": (hits.double() - chance) / spread}, eps / 2 / spread
    tails: dict[str, torch.Tensor] = {}
    low, high = named.get("from", named.get("low", 0)), named.get("to", named.get("high", 1))
    if law in ("randint", "random") and named.keys() & {"to", "high"} and (high or low) > low + 1:
        if result.is_floating_point() and max(-low, high) * eps > 1:
            return {}, 0.0
        return {
            "mean": (values - (low + high - 1) / 2) / math.sqrt(((high - low) ** 2 - 1) / 12)
        }, 1e-4
    if law in ("rand", "uniform") and high > low:
        uniform, coarse = (values - low) / (high - low), max(abs(low), abs(high)) / (high - low)
    elif law in ("randn", "normal") and (std := named.get("std", 1)) > 0:
        mean = named.get("mean", 0)
        normal = (values - mean) / std
        uniform, coarse = torch.special.ndtr(normal), 1 + abs(mean) / std
        tails = {"weight of the tails": (normal**4 - 6 * normal**2 + 3) / math.sqrt(24)}
    elif law == "exponential":
        uniform, coarse = -torch.expm1(-values * named["lambd"]), 1.0
    else:
        return {}, 0.0
    if eps * coarse > 1 / 16 or float(values.abs().max()) < 1e-3:
        return {}, 0.0
    centred = (uniform - 0.5) * math.sqrt(12)
    return {
        "mean": centred,
        "scale": (centred.square() - 1) / math.sqrt(0.8),
        **tails,
    }, 4 * eps * coarse


def _products(short: torch.Tensor, long: torch.Tensor) -> torch.Tensor:
    """The sum of their products at each shift, from ``1 - len(short)`` upward.

    The long one is taken in blocks, since many small transforms cost far less than one large.
    """
    half = 1 << (len(short) - 1).bit_length()
    blocks = pad(long, (0, -len(long) % half)).view(-1, half)
    spectra = torch.fft.rfft(blocks, 2 * half) * torch.fft.rfft(short.flip(0), 2 * half)
    own, spilled = torch.fft.irfft(spectra, 2 * half).chunk(2, 1)
    return pad(own.flatten(), (0, half)) + pad(spilled.flatten(), (half, 0))


def _correlation(a: torch.Tensor, b: torch.Tensor) -> int | None:
    """A shift at which two series agree more than chance allows."""
    short, long = sorted((a, b), key=len)
    sums = _products(short, long).abs_()
    if a is b:
        sums[: len(a)] = 0
    if not sums.max() > _limit(len(short), float(a.abs().max() * b.abs().max())):
        return None
    return abs(int(sums.argmax()) + 1 - len(short))


class Draws:
    """All of one device's draws so far."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, str], list[float]] = {}
        self._calls: Counter[str] = Counter()
        self._states: set[int] = set()
        self._drawn: set[int] = set()
        self._next_state: bytes | None = None
        self._first: list[torch.Tensor] = []
        self._latest: deque[torch.Tensor] = deque(maxlen=PARTNERS)

    def add(
        self, name: str, named: Mapping[str, Any], results: list[Any], states: tuple[bytes, bytes]
    ) -> str | None:
        """Returns a fault in words. ``states`` are the generator's, before the call and after."""
        if states[0] != self._next_state:
            # Someone has set the generator, so these draws may overlap earlier ones.
            self._first.clear()
            self._latest.clear()
        self._next_state = states[1]
        if (
            results[0].layout != torch.strided
            or not results[0].numel()
            or len(self._states) > MOST_REMEMBERED
        ):
            return None
        # The same state gives the same draws, as in a checkpoint's second forward pass. A kernel
        # that keeps a state of its own shows it only by its values.
        some = results[0].flatten()[:4096].contiguous().view(torch.uint8)
        state = hash(states[0] if states[0] != states[1] else some.numpy().tobytes())
        if state in self._states:
            return None
        self._states.add(state)
        series, rounding = _standardised(name, named, results)
        if not series:
            return None
        self._calls[name] += 1
        for what, values in series.items():
            if fault := self._gather(name, what, values, rounding):
                return fault
        return self._correlate(name, next(iter(series.values())))

    def _gather(self, name: str, what: str, values: torch.Tensor, rounding: float) -> str | None:
        sums = self._sums.setdefault((name, what), [0.0] * 4)
        own = float(values.sum()), len(values), rounding * len(values), float(values.abs().max())
        sums[:] = sums[0] + own[0], sums[1] + own[1], sums[2] + own[2], max(sums[3], own[3])
        for total, count, allowed, largest in (own, sums):
            if not abs(total) <= _limit(count, largest) + allowed:
                return (
                    f"the {what} of its draws is too {'high' if total > 0 else 'low'}, by "
                    f"{abs(total) / math.sqrt(count):.0f} standard errors over {count:.0f} draws"
                )
        return None

    def _correlate(self, name: str, values: torch.Tensor) -> str | None:
        count, spread = len(values), float(values.square().mean().sqrt())
        # Fewer than this could be the same by chance.
        if float(values.abs().clamp(max=1).square().sum()) > 2 * SURPRISE:
            drawn = hash(values[:4096].numpy().tobytes())
            if drawn in self._drawn:
                return "it draws the same values as an earlier call, from another generator state"
            self._drawn.add(drawn)
        # The transforms cost more than the call, so a long run does them for some pairs of calls.
        if count < 64 or not spread or (self._calls[name] > 16 and self._calls[name] % 16 > 1):
            return None
        values = (values - values.mean()).where(values != 0, 0).float()
        if (shift := _correlation(values, values)) is not None:
            return f"its draws correlate with themselves, {shift} values further on"
        for earlier in (*self._latest, *self._first):
            if (shift := _correlation(values, earlier)) is not None:
                return f"its draws correlate with those of an earlier call, at a shift of {shift}"
        (self._first if len(self._first) < PARTNERS else self._latest).append(values)
        return None
