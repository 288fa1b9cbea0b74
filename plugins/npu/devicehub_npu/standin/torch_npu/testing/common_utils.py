"""Making pairs of CPU and npu tensors, and skipping tests by chip or CANN release."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import unittest
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from devicehub_npu.device_module import driver
from devicehub_npu.formats import npu_format_cast

Pair = tuple[torch.Tensor, torch.Tensor]
NO_FORMAT = -1


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', 0)}"


def set_npu_device() -> str:
    device = get_npu_device()
    torch.get_device_module("npu").set_device(device)
    return device


@contextlib.contextmanager
def freeze_rng_state() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        yield


def iter_indices(tensor: torch.Tensor) -> Iterable[Any]:
    ranges = [range(size) for size in tensor.shape] or [range(0)]
    return ranges[0] if len(ranges) == 1 else itertools.product(*ranges)


def is_iterable(obj: Any) -> bool:
    with contextlib.suppress(TypeError):
        return iter(obj) is not None
    return False


def _pair(values: Any, npu_format: int, device: Any) -> Pair:
    on_cpu = torch.from_numpy(values)
    on_npu = on_cpu.to(device or get_npu_device())
    return on_cpu, on_npu if npu_format == NO_FORMAT else npu_format_cast(on_npu, npu_format)


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Any = None
) -> Pair:
    """The same uniform values on the CPU and the npu. ``item`` is a NumPy dtype, format, shape."""
    dtype, npu_format, shape = item[:3]
    return _pair(np.random.uniform(minValue, maxValue, shape).astype(dtype), npu_format, device)


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = NO_FORMAT,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: Any = None,
) -> Pair:
    """Any dtype but bool, float16 and float32 gives int32. Only floats get the format."""
    floats = {torch.float16: np.float16, torch.float32: np.float32}
    values: Any
    if dtype in floats:
        values = np.random.uniform(min_value, max_value, shape).astype(floats[dtype])
    elif dtype == torch.bool:
        values = np.random.randint(0, 2, shape).astype(bool)
    else:
        values = np.random.randint(min_value, max_value + 1, shape).astype(np.int32)
    if no_zero:
        values[values == 0] = 1
    return _pair(values, npu_format if dtype in floats else NO_FORMAT, device)


def test_2args_broadcast(fn: Callable[..., torch.Tensor]) -> list[list[Any]]:
    """The CPU's and the npu's results for two pairs of shapes that broadcast."""
    results = []
    for other_shape in ((1, 1, 1), (4, 5)):
        pairs = [
            create_common_tensor((np.float32, NO_FORMAT, shape), 0, 1)
            for shape in ((2, 3, 4, 5), other_shape)
        ]
        results.append([fn(*operands).cpu().numpy() for operands in zip(*pairs, strict=True)])
    return results


class _SkipUnless:
    """Decides when the test runs, so that collecting tests does not touch the device."""

    def obstacle(self) -> str | None:
        raise NotImplementedError

    def __call__(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fn)
        def test(*args: Any, **kwargs: Any) -> Any:
            if obstacle := self.obstacle():
                raise unittest.SkipTest(obstacle)
            return fn(*args, **kwargs)

        return test


class SupportedDevices(_SkipUnless):
    """Takes chip families, such as ``Ascend910B`` and ``Ascend910_93``."""

    def __init__(self, supported_devices: list[str]) -> None:
        self.supported_devices = supported_devices

    def obstacle(self) -> str | None:
        chip = torch.get_device_module("npu").get_device_name(0)
        match = re.match(r"Ascend910_..|Ascend950|.{0,10}", chip)
        family = match[0] if match else chip
        # Some tests give one name as a string, in which `in` looks for a substring.
        if family in self.supported_devices:
            return None
        return f"runs on {self.supported_devices}, not on {family}"


class SkipIfNotGteCANNVersion(_SkipUnless):
    def __init__(self, base_version: str, module: str = "CANN") -> None:
        self.base_version, self.module = base_version, module

    def obstacle(self) -> str | None:
        if driver.is_at_least(self.base_version, self.module):
            return None
        return f"needs CANN {self.base_version}, not {driver.get_cann_version(self.module)}"


class SkipIfNoLapack(_SkipUnless):
    def obstacle(self) -> str | None:
        return None if torch._C.has_lapack else "torch was built without LAPACK"
