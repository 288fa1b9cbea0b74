"""What the clauses of the contract are written with."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator

import torch

Clause = Callable[[torch.device], None]
#: By module, then by name.
CLAUSES: dict[str, dict[str, Clause]] = collections.defaultdict(dict)


class Violation(Exception):
    pass


class Inapplicable(Exception):
    """The device lacks what the clause is about, such as a second card."""


def clause(function: Clause) -> Clause:
    CLAUSES[function.__module__][function.__name__] = function
    return function


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Violation(otherwise)


def require_equal(actual: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    """Exactly, so clauses compute with small whole numbers, which no device rounds."""
    actual, expected = actual.detach().cpu().to_dense(), expected.detach().cpu().to_dense()
    require(
        (actual.shape, actual.dtype) == (expected.shape, expected.dtype),
        f"{what}: {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}",
    )
    wrong = int((actual != expected).sum())
    require(not wrong, f"{what}: {wrong} of {actual.numel()} values are wrong")


@contextlib.contextmanager
def require_error(kind: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise Violation(f"{what} raised no {kind.__name__}")


def numbers(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randint(-9, 10, shape).to(dtype)


def keep_busy(device: torch.device) -> None:
    """Queue work on the current stream, so that what follows it has to wait."""
    square = torch.zeros(256, 256, device=device)
    for _ in range(12):
        square = square @ square
