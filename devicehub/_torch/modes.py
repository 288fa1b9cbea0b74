"""A dispatch mode that Dynamo leaves alone."""

from __future__ import annotations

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
