"""torch_npu's options, and its other names for torch's switches and for those in ``settings``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.backends.cuda import (
    enable_flash_sdp,
    enable_math_sdp,
    enable_mem_efficient_sdp,
    flash_sdp_enabled,
    math_sdp_enabled,
    mem_efficient_sdp_enabled,
)

from devicehub_npu import settings

__all__ = [
    "aclnn",
    "are_compatible_impl_enabled",
    "enable_flash_sdp",
    "enable_math_sdp",
    "enable_mem_efficient_sdp",
    "flash_sdp_enabled",
    "get_mm_bmm_format_nd",
    "is_jit_compile_false",
    "math_sdp_enabled",
    "mem_efficient_sdp_enabled",
    "preferred_linalg_library",
    "sdp_kernel",
    "set_compile_mode",
    "set_mm_bmm_format_nd",
    "set_option",
    "use_compatible_impl",
]


class _Choices:
    """These choose between torch_npu's implementations of an operator, where the plugin has one."""

    jit_compile, format_nd, compatible = False, True, False


#: For each option that is "enable" or "disable": what holds it, and under which name.
SWITCHES = {
    "ALLOW_MATMUL_HF32": (settings.matmul, "allow_hf32"),
    "ALLOW_CONV_HF32": (settings.conv, "allow_hf32"),
    "ALLOW_INTERNAL_FORMAT": (settings.config, "allow_internal_format"),
    "jitCompile": (_Choices, "jit_compile"),
    "MM_BMM_ND_ENABLE": (_Choices, "format_nd"),
}
#: These tune CANN's operator compiler, which never runs, or permit a loss of precision.
WITHOUT_EFFECT = (
    *("ACL_OP_COMPILER_CACHE_MODE", "ACL_OP_COMPILER_CACHE_DIR", "NPU_FUZZY_COMPILE_BLACKLIST"),
    *("ACL_PRECISION_MODE", "ACL_OP_SELECT_IMPL_MODE", "ACL_OPTYPELIST_FOR_IMPLMODE"),
    "ACL_AICORE_NUM",
)


def set_option(option: dict[str, Any]) -> None:
    if not isinstance(option, dict):
        raise TypeError(f"set_option takes a dict, not {type(option).__name__}.")
    for name, value in option.items():
        if name not in (*SWITCHES, *WITHOUT_EFFECT):
            known = ", ".join((*SWITCHES, *WITHOUT_EFFECT))
            raise ValueError(f"The stand-in for torch_npu has no option {name!r}. It has {known}.")
        if name in SWITCHES and value not in ("enable", "disable"):
            raise ValueError(f'{name} must be "enable" or "disable", not {value!r}.')
    for name in option.keys() & SWITCHES.keys():
        setattr(*SWITCHES[name], option[name] == "enable")


def set_compile_mode(jit_compile: bool = False) -> None:
    _Choices.jit_compile = bool(jit_compile)


def is_jit_compile_false() -> bool:
    return not _Choices.jit_compile


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    _Choices.format_nd = bool(is_nd)


def get_mm_bmm_format_nd() -> bool:
    return _Choices.format_nd


def use_compatible_impl(is_enable: bool) -> None:
    _Choices.compatible = bool(is_enable)


def are_compatible_impl_enabled() -> bool:
    return _Choices.compatible


def preferred_linalg_library(backend: Any = None) -> Any:
    """CANN is the only library, so the answer is always torch's default."""
    return type(torch.backends.cuda.preferred_linalg_library()).Default


@contextlib.contextmanager
def sdp_kernel(
    enable_flash: bool = True, enable_math: bool = True, enable_mem_efficient: bool = True
) -> Iterator[None]:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    wanted = {
        SDPBackend.FLASH_ATTENTION: enable_flash,
        SDPBackend.MATH: enable_math,
        SDPBackend.EFFICIENT_ATTENTION: enable_mem_efficient,
    }
    with sdpa_kernel([backend for backend, enabled in wanted.items() if enabled]):
        yield


class _Aclnn:
    """The counterpart of ``torch.backends.cudnn``: another name for the switch of convolutions."""

    __slots__ = ()

    @property
    def allow_hf32(self) -> bool:
        return settings.conv.allow_hf32

    @allow_hf32.setter
    def allow_hf32(self, allowed: bool) -> None:
        settings.conv.allow_hf32 = allowed

    @contextlib.contextmanager
    def flags(self, allow_hf32: bool = True) -> Iterator[None]:
        before, self.allow_hf32 = self.allow_hf32, allow_hf32
        try:
            yield
        finally:
            self.allow_hf32 = before


aclnn = _Aclnn()
