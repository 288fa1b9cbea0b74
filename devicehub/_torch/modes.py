"""The ways by which parity sees what a program does."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devicehub._torch import private

SHORTCUT = "Starting parity without importing Dynamo"


class UntracedMode(private.TorchDispatchMode):
    """torch's own way imports Dynamo, which takes as long as importing torch."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return bool(private.problem(SHORTCUT))

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not private.problem(SHORTCUT):
            never = private.FrameExecStrategy(private.FrameAction.SKIP, private.FrameAction.SKIP)
            private.set_code_exec_strategy(cls.__torch_dispatch__.__code__, never)


@contextlib.contextmanager
def before_backward(listener: Callable[[Any], None]) -> Iterator[None]:
    """Tell ``listener`` what each backward pass starts from. torch has no hook for that."""
    backward = torch.autograd.backward

    @functools.wraps(backward)
    def announced(tensors: Any, *args: Any, **kwargs: Any) -> None:
        listener(tensors)
        backward(tensors, *args, **kwargs)

    torch.autograd.backward = announced
    try:
        yield
    finally:
        torch.autograd.backward = backward
