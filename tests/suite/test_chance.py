"""Random results are judged by their distribution: no alarm over the draw, one over the law."""

import pytest
import torch
import torch.nn.functional as F

from devicehub.verdict.distributions import DRAWS, distribution_fault

VALUES = torch.linspace(1, 9, 400).view(4, 4, 5, 5)
LAWS = {
    "normal": lambda: torch.randn(400),
    "shifted": lambda: torch.randn(400) + 0.5,
    "wide": lambda: 2 * torch.randn(400),
    "cauchy": lambda: torch.empty(400).cauchy_(),
    "number": lambda: torch.rand(()),
    "rare": lambda: torch.rand(3) < 0.02,
    "dropout": lambda: F.dropout(VALUES, 0.2),
    "inverted dropout": lambda: F.dropout(VALUES, 0.8),
    "unscaled dropout": lambda: F.dropout(VALUES, 0.2) * 0.8,
    "channel dropout": lambda: F.dropout2d(VALUES),
    "with NaN": lambda: torch.randn(400).index_fill(0, torch.tensor(0), torch.nan),
}


def fault(ours, cpu):
    return distribution_fault(*([LAWS[law]() for _ in range(DRAWS)] for law in (ours, cpu)))


@pytest.mark.parametrize("law", LAWS)
def test_the_same_law_raises_no_alarm(law):
    torch.manual_seed(0)
    assert not any(fault(law, law) for _ in range(30))


@pytest.mark.parametrize(
    ("ours", "cpu"),
    [
        ("shifted", "normal"),
        ("wide", "normal"),
        ("cauchy", "normal"),
        ("with NaN", "normal"),
        ("inverted dropout", "dropout"),
        ("unscaled dropout", "dropout"),
    ],
)
def test_another_law_does(ours, cpu):
    torch.manual_seed(0)
    assert all(fault(ours, cpu) for _ in range(5))
