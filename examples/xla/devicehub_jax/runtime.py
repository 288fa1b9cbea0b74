"""Cards, transfers and waits."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from devicehub.plugin import Buffers, Card, Declined

#: A program cannot raise. So each takes its card's status, and passes it on with these bits added.
INDEX, DIVISION = 1, 2
FAULTS = {INDEX: "an index is out of range", DIVISION: "an integer is divided by zero"}
GOOD = np.int32(0)
statuses: dict[int, jax.Array] = {}


def list_cards() -> list[Card]:
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return [
        Card(device.device_kind, (device.memory_stats() or {}).get("bytes_limit", host))
        for device in jax.local_devices()
    ]


@functools.cache
def dtype_of(dtype: Any) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    if not hasattr(jnp, name) or name.endswith(("int1", "int2", "int4")):
        raise Declined(f"JAX has no {name}")
    return np.dtype(getattr(jnp, name))


def wait_for(card: int) -> None:
    status = int(statuses.pop(card, GOOD))
    if faults := [text for bit, text in FAULTS.items() if status & bit]:
        raise RuntimeError(f"In an earlier XLA program, {' and '.join(faults)}.")


class Arrays(Buffers):
    def upload(self, card: int, data: memoryview, dtype: Any) -> jax.Array:
        with jax.enable_x64(True):
            return jax.device_put(np.frombuffer(data, dtype_of(dtype)), jax.local_devices()[card])

    def download(self, buffer: jax.Array) -> np.ndarray:
        wait_for(jax.local_devices().index(buffer.device))
        return np.asarray(buffer).view(np.uint8)


@dataclass
class Stream:
    """A card runs its programs in order, so all of its streams are one."""

    card: int

    def record(self) -> Event:
        """It waits, since JAX has no other way to tell when the work was done."""
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # which the next wait raises
            jax.block_until_ready(statuses.get(self.card))
        return Event(self.card, time.perf_counter())

    def wait(self, event: Event) -> None:
        pass

    def idle(self) -> bool:
        return (status := statuses.get(self.card)) is None or status.is_ready()


@dataclass
class Event:
    card: int
    seconds: float

    def done(self) -> bool:
        return True

    def synchronize(self) -> None:
        wait_for(self.card)

    def milliseconds_since(self, start: Event) -> float:
        return (self.seconds - start.seconds) * 1e3
