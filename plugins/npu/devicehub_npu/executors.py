"""Keeping CANN's executors between calls: the switch, and a check of it on the device at hand.

An executor is CANN's plan for one call. torch_npu never keeps one, so nothing but CANN's source
vouches for how the plugin gives a kept one new addresses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from devicehub.plugin import ActivationError, SmokeCheck, forget_plans
from devicehub_npu import library, runtime

if TYPE_CHECKING:
    import torch

VARIABLE = "DEVICEHUB_KEEP_EXECUTORS"
REMEDY = (
    f'Call devicehub.use("npu", keep_executors=False), or set {VARIABLE}=0, and please report this.'
)
#: The first call is planned, the second is kept, and the rest are given new addresses.
CALLS = 5

_kept: bool | None = None


def configure(keep: bool | None) -> None:
    """None leaves an earlier choice as it is."""
    global _kept
    if keep not in (None, True, False):
        raise ActivationError(f"keep_executors must be True or False, not {keep!r}.")
    if keep is None:
        keep = runtime.switch(VARIABLE) is not False if _kept is None else _kept
    library.keep_executors(keep)
    if _kept not in (None, keep):
        forget_plans()
    _kept = keep


def smoke_checks() -> list[SmokeCheck]:
    import torch

    def hand_written(x: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        return [torch.add(x[0], x[1], alpha=2), torch.cat(x)]

    def generated(x: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        return [*torch._foreach_norm(x), *torch._foreach_mul(x, [2.0, 3.0]), x[0].logit()]

    return [
        SmokeCheck(f"{kind} executors", functools.partial(_rebind, function), REMEDY)
        for kind, function in (("hand-written", hand_written), ("generated", generated))
    ]


def _rebind(function: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]) -> str:
    import torch

    if not _kept:
        return "none is kept"
    inputs = [[torch.rand(4, 8), torch.rand(4, 8)] for _ in range(CALLS)]
    # All of them stay alive, so that every address is new and a write to an old one shows.
    on_device = [[tensor.to("npu") for tensor in each] for each in inputs]
    results = [function(each) for each in on_device]
    expected = [function(each) for each in inputs]
    torch.testing.assert_close(
        [results, on_device], [expected, inputs], check_device=False, rtol=1e-3, atol=1e-3
    )
    return "they follow new addresses"
