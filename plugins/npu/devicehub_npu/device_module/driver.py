"""Questions about the chip and the installation, put straight to CANN's runtime."""

from __future__ import annotations

import ctypes
import os
import re
from types import SimpleNamespace
from typing import Any

import torch

__all__ = ["get_cann_version", "get_device_capability", "get_soc_version", "npurt", "utilization"]

#: In the order of CANN's enumeration.
PACKAGES = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL", "DRIVER")
#: torch_npu numbers the chips of a family in this order, from the family's own number.
CHIPS = {
    220: "910B1 910B2 910B2C 910B3 910B4 910B4-1",
    250: "910_9391 910_9392 910_9381 910_9382 910_9372 910_9362 910_9363",
}
INVALID_PARAMETER = 100000


def _call(name: str, *arguments: Any) -> int:
    # By its bare name, this is the library that the plugin has loaded.
    return ctypes.CDLL("libascendcl.so", os.RTLD_NOLOAD)[name](*arguments)


def get_cann_version(module: str = "CANN") -> str:
    """The version of one of ``PACKAGES``, or "" if it is not installed."""
    version = ctypes.create_string_buffer(512)  # a struct that begins with the text
    known = module in PACKAGES and not _call(
        "aclsysGetCANNVersion", PACKAGES.index(module), version
    )
    return version.value.decode() if known else ""


def _ordered(version: str) -> list[tuple[int, int]]:
    """In one release, trials (T) come before candidates (RC), and those before plain numbers."""
    ranks = {"alpha": -2, "beta": -1, "t": 0, "rc": 1, "": 2}
    parts = re.findall(r"(alpha|beta|t|rc|)\.?(\d+)", version.lower())
    return ([(ranks[kind], int(number)) for kind, number in parts] + [(2, 0)] * 4)[:4]


def is_at_least(version: str, module: str = "CANN") -> bool:
    if not re.match(r"\d+\.\d+", version):
        raise ValueError(f"{version!r} is not a version of CANN, such as 8.5.0 or 8.3.RC1.")
    installed = get_cann_version(module)
    return bool(installed) and _ordered(installed) >= _ordered(version)


def get_soc_version() -> int:
    """torch_npu's number for the chip: 220 to 225 for an A2, and from 250 for an A3."""
    name = torch.get_device_module("npu").get_device_name().removeprefix("Ascend")
    for first, chips in CHIPS.items():
        if name in chips.split():
            return first + chips.split().index(name)
    raise RuntimeError(f"The number of the chip Ascend{name} is not known: it is no A2 or A3.")


def get_device_capability(device: Any = None) -> tuple[int, int] | None:
    """Ascend has no compute capability. As in torch_npu, the environment may pretend one."""
    pretended = re.fullmatch(r"(\d+)\.(\d+)", os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", ""))
    return (int(pretended[1]), int(pretended[2])) if pretended else None


def utilization(device: Any = None) -> int:
    """How busy the card is, in percent: the mean of its matrix and vector units."""
    npu = torch.get_device_module("npu")
    with npu.device(device):
        card = npu.current_device()
    rates = (ctypes.c_int32 * 6)()  # four rates and a null pointer
    if status := _call("aclrtGetDeviceUtilizationRate", card, rates):
        raise RuntimeError(f"aclrtGetDeviceUtilizationRate failed with {status}.")
    measured = [rate for rate in rates[:2] if rate >= 0]
    return sum(measured) // max(len(measured), 1)


def _on_address(name: str, address: int, *arguments: Any) -> int:
    torch.get_device_module("npu").mem_get_info()  # gives this thread the card's context
    return _call(name, ctypes.c_void_p(address), *arguments) if address else INVALID_PARAMETER


def npurt() -> SimpleNamespace:
    """The runtime's own functions, like ``torch.cuda.cudart``. They return its status."""
    return SimpleNamespace(
        npuHostRegister=lambda address, size, flags: _on_address(
            "aclrtHostRegisterV2", address, ctypes.c_uint64(size), flags
        ),
        npuHostUnregister=lambda address: _on_address("aclrtHostUnregister", address),
        npuStreamCreate=lambda address: _on_address("aclrtCreateStream", address),
        npuStreamDestroy=lambda stream: _on_address("aclrtDestroyStream", stream),
    )
