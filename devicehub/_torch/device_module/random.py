"""Each card's default generator."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from devicehub import _bridge
from devicehub._torch.device_module.cards import (
    DeviceLike,
    card_index,
    device_count,
    run_queued_calls,
)

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


class DefaultGenerators:
    """A sequence that does not count the cards until it is used."""

    def __len__(self) -> int:
        return device_count()

    def __getitem__(self, card: int) -> torch.Generator:
        return _generator(range(len(self))[card])


def _generator(device: DeviceLike = None) -> torch.Generator:
    run_queued_calls()  # they may set its state
    return _bridge.default_generator(card_index(device))


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    _generator(device).set_state(new_state.cpu().contiguous())


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(card) for card in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for card, state in enumerate(new_states):
        set_rng_state(state, card)


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    run_queued_calls()
    _bridge.seed_all(int(seed) % 2**64)


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()
