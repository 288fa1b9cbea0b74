"""Profiles that are started from outside a running program. The stand-in has none."""

from typing import Any, NoReturn

from devicehub_npu import names

__getattr__ = names.getattr_for(__name__)


def init(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "devicehub's stand-in for torch_npu cannot start a profile from a file or from msMonitor: "
        "use torch_npu.profiler.profile."
    )


start = step = init
