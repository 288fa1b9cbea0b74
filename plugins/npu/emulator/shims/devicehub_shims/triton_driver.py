"""Turns triton-ascend to its interpreter, since nothing here can run what its compiler makes."""

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

_CUBE_CORES, _VECTOR_CORES = 0, 1


def _cores(_utils: object) -> tuple[int, int]:
    def count(kind: int) -> int:
        answer = ctypes.c_int64()
        if ctypes.CDLL("libascendcl.so").aclGetDeviceCapability(0, kind, ctypes.byref(answer)):
            raise RuntimeError("Triton finds no card (emulated)")
        return answer.value

    return count(_CUBE_CORES), count(_VECTOR_CORES)


def _chip(_utils: object) -> str:
    name = ctypes.CDLL("libascendcl.so").aclrtGetSocName
    name.restype = ctypes.c_char_p
    return str(name().decode())


def patch(module: Any) -> None:
    """Takes each of three modules as it is imported. Any other Triton is left alone."""
    folder = Path(sys.modules["triton"].__path__[0])
    if not (folder / "backends" / "ascend").is_dir() or os.getenv("TRITON_INTERPRET") == "0":
        return
    if module.__name__ == "triton.knobs":
        # As a plain attribute it stays out of the environment, where other Tritons would find it.
        vars(module.runtime)["interpret"] = True
    elif module.__name__ == "triton.backends.ascend.driver":
        # It would look for CANN's compiler, and build a library against CANN's headers.
        module.NPUDriver.is_active = classmethod(lambda _: True)
        module.NPUUtils.__init__ = lambda _: None
        module.NPUUtils.get_arch = _chip
        # Its own asks torch, which starts a card, and vLLM asks before it forks its engine.
        module.NPUUtils.get_device_core = _cores
    else:
        from devicehub_shims import triton_arithmetic, triton_launch

        triton_arithmetic.patch(module)
        triton_launch.patch(module)
