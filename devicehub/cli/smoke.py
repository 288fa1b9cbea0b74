"""``devicehub doctor --smoke``: the suite's runtime contract, and training judged by parity."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from devicehub import parity
from devicehub._core import activation
from devicehub.plugin import SmokeCheck
from devicehub.suite import contract
from devicehub.suite.contract.asserts import Inapplicable

#: Starting more interpreters would take most of the time.
TOO_SLOW = "runtime.process"


def checks(name: str) -> Iterator[SmokeCheck]:
    device = torch.device(name)
    if plugin := activation.active():
        yield from plugin.conformance.smoke_checks
    for subject, clauses in contract.SUBJECTS.items():
        if subject != TOO_SLOW:
            yield SmokeCheck(subject, functools.partial(_keep_contract, clauses, device))
    for dtype in ("float32", "float16", "bfloat16"):
        train = functools.partial(_train, device, getattr(torch, dtype))
        yield SmokeCheck(f"training in {dtype}", train)


def _keep_contract(clauses: Mapping[str, Callable[..., None]], device: torch.device) -> str:
    kept = 0
    for name, clause in clauses.items():
        try:
            with contextlib.suppress(Inapplicable):
                clause(device)
                kept += 1
        except Exception as error:
            raise RuntimeError(f"{name}: {error}") from error
    return f"{kept} checks" if kept else "does not apply"


def _train(device: torch.device, dtype: torch.dtype) -> str:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(2),
        nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True),
        nn.Flatten(),
        nn.Linear(128, 10),
    )
    images, labels = torch.randn(4, 3, 8, 8, dtype=dtype), torch.randint(10, (4,))
    with parity.watch(device, scripts=False) as report:
        model.to(device, dtype)
        nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
        torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9).step()
    if wrong := report.first_divergence:
        raise RuntimeError(f"{wrong.op} is wrong: {wrong.message}")
    fallbacks = sorted({remark.op for remark in report.fallbacks})
    return f"{report.checked} calls agree with the CPU" + (
        f"; the CPU stood in for {', '.join(fallbacks)}" if fallbacks else ""
    )
