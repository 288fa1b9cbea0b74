"""A ``TestCase`` whose comparisons accept tensors on any device."""

from __future__ import annotations

import math
import os
import random
import unittest
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from .common_utils import is_iterable, set_npu_device

# What torch_npu adds to the denominator of a relative error.
_FLOOR = 1e-9
_FLOOR_FLOAT16 = 6e-8
_COMPARABLE = "bool uint8 int8 uint16 int16 int32 int64 float16 float32 float64".split()  # noqa: SIM905


def run_tests() -> None:
    unittest.main()


def _outliers(x: Any, y: Any, tolerance: float, floor: float) -> int:
    """The smaller of two counts: elements past the absolute tolerance, and past the relative."""
    with np.errstate(all="ignore"):
        error = np.where(np.isnan(x), 0, np.abs(y - x))
        relative = error / (np.maximum(np.abs(x), np.abs(y)) + floor)
    return min(int(np.sum(~(measure <= tolerance))) for measure in (error, relative))


def _largest_error(x: torch.Tensor, y: torch.Tensor, skipped: torch.Tensor) -> float:
    if x.dtype == torch.bool:
        return float((x != y).any())
    difference = (x - y).masked_fill(skipped, 0)
    if x.is_floating_point() or x.is_complex():
        return difference.abs().max().item()
    return (torch.maximum(x, y).long() - torch.minimum(x, y).long()).max().item()


class TestCase(unittest.TestCase):
    precision = 1e-5
    exact_dtype = False
    maxDiff = None
    npu_device: str

    def __init__(self, method_name: str = "runTest", methodName: str | None = None) -> None:
        super().__init__(methodName or method_name)

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", "666"))
        torch.manual_seed(seed)
        random.seed(seed)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """The tolerance is also the share of elements that may exceed it."""
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            for left, right in zip(x, y, strict=False):
                self.assertRtolEqual(left, right, prec, prec16, auto_trans_dtype, message)
            return
        if isinstance(x, Sequence) and torch.is_tensor(y):
            x = torch.as_tensor(x, dtype=y.dtype)
        if isinstance(y, Sequence) and torch.is_tensor(x):
            y = torch.as_tensor(y, dtype=x.dtype)
        if torch.is_tensor(x) and torch.is_tensor(y):
            x, y = x.detach().cpu(), y.detach().cpu()
            if auto_trans_dtype:
                x = x.to(y.dtype)
            if x.dtype == y.dtype == torch.bfloat16:
                super().assertEqual(x.shape, y.shape, message)
                self.assertTrue(torch.allclose(x, y, rtol=prec16, atol=prec16), message)
                return
        x, y = np.asarray(x), np.asarray(y)
        super().assertEqual(x.shape, y.shape, message)
        super().assertEqual(x.dtype, y.dtype, message)
        self.assertIn(x.dtype.name, _COMPARABLE, "this dtype has no tolerance")
        if x.dtype == np.bool_:
            self.assertTrue(np.array_equal(x, y), message or "the values differ")
            return
        self.assertTrue(np.array_equal(np.isnan(x), np.isnan(y)), message or "the NaNs differ")
        tolerance, floor = (prec16, _FLOOR_FLOAT16) if x.dtype == np.float16 else (prec, _FLOOR)
        if (count := _outliers(x, y, tolerance, floor)) > x.size * tolerance:
            self.fail(message or f"{count} of {x.size} values differ by more than {tolerance}")

    def _tolerance(self, prec: Any, message: str) -> tuple[float, str]:
        if isinstance(prec, str) and not message:
            prec, message = None, prec
        return self.precision if prec is None else prec, message

    def assertEqual(
        self,
        x: Any,
        y: Any,
        prec: Any = None,
        message: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Numbers and tensors may differ by ``prec``, also inside containers."""
        prec, message = self._tolerance(prec, message)

        def each(lefts: Iterable[Any], rights: Iterable[Any]) -> None:
            for left, right in zip(lefts, rights, strict=True):
                self.assertEqual(left, right, prec, message, allow_inf, exact_dtype)

        def both(kinds: Any) -> bool:
            return isinstance(x, kinds) and isinstance(y, kinds)

        if any(isinstance(value, Number | np.bool_) for value in (x, y)):
            x, y = (v.item() if isinstance(v, torch.Tensor | np.bool_) else v for v in (x, y))
            if math.inf in (abs(x), abs(y)):
                self.assertTrue(allow_inf, f"expected finite numbers, not {x} and {y}")
                super().assertEqual(x, y, message)
            else:
                self.assertLessEqual(abs(x - y), prec, message)
        elif both(torch.Tensor):
            if self.exact_dtype if exact_dtype is None else exact_dtype:
                super().assertEqual(x.dtype, y.dtype, message)
            super().assertEqual((x.is_sparse, x.is_quantized), (y.is_sparse, y.is_quantized))
            if x.is_sparse:
                x, y = x.cpu().coalesce(), y.cpu().coalesce()
                each((x.indices(), x.values()), (y.indices(), y.values()))
            elif x.is_quantized:
                super().assertEqual((x.dtype, x.qscheme()), (y.dtype, y.qscheme()), message)
                each((x.int_repr(), x.dequantize()), (y.int_repr(), y.dequantize()))
            else:
                self._assert_dense_equal(x, y, prec, message, allow_inf)
        elif both(OrderedDict):
            each([list(x.items())], [list(y.items())])
        elif both(dict):
            super().assertEqual(x.keys(), y.keys(), message)
            each(x.values(), (y[key] for key in x))
        elif is_iterable(x) and is_iterable(y) and not both(str | bytes | set):
            super().assertEqual(len(x), len(y), message)
            each(x, y)
        else:
            super().assertEqual(x, y, message)

    def _assert_dense_equal(
        self, x: torch.Tensor, y: torch.Tensor, prec: float, message: str, allow_inf: bool
    ) -> None:
        super().assertEqual(x.shape, y.shape, message)
        if x.numel() == 0:
            return
        if x.is_cpu and x.dtype in (torch.float16, torch.bfloat16):
            x = x.float()
        # On the CPU, so that the device does not judge itself.
        x, y = x.detach().cpu(), y.detach().cpu().to(x.dtype)
        skipped = x.isnan()
        self.assertTrue(torch.equal(skipped, y.isnan()), message or "the NaNs differ")
        if allow_inf:
            self.assertTrue(torch.equal(x.isinf(), y.isinf()), message or "the infinities differ")
            skipped |= x.isinf() & (x == y)
        self.assertLessEqual(_largest_error(x, y, skipped), prec, message)

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: str = "",
        delta: float | None = None,
        allow_inf: bool = False,
    ) -> None:
        self.assertEqual(x, y, 10**-places if places else delta, msg, allow_inf)

    def assertNotEqual(self, x: Any, y: Any, prec: Any = None, message: str = "") -> None:
        prec, message = self._tolerance(prec, message)
        if torch.is_tensor(x) and torch.is_tensor(y):
            x, y = x.detach().cpu(), y.detach().cpu().to(x.dtype)
            if x.shape == y.shape and torch.equal(x.isnan(), y.isnan()):
                self.assertGreater(x.numel(), 0, message)
                self.assertGreaterEqual(_largest_error(x, y, x.isnan()), prec, message)
        else:
            super().assertNotEqual(x, y, message)

    def assertTensorsSlowEqual(self, x: Any, y: Any, prec: Any = None, message: str = "") -> None:
        self.assertEqual(x, y, prec, message, exact_dtype=True)

    def assertExpectedInline(self, actual: str, expect: str, skip: int = 0) -> None:
        self.assertMultiLineEqual(expect, actual)

    def assertObjectIn(self, obj: Any, iterable: Iterable[Any]) -> None:
        self.assertTrue(any(obj is item for item in iterable), "the object is not in the iterable")

    def _warnings_from(self, call_fn: Callable[[], Any]) -> list[warnings.WarningMessage]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            call_fn()
        return caught

    def assertWarns(self, call_fn: Callable[[], Any], msg: str = "") -> None:  # type: ignore[override]
        self.assertTrue(self._warnings_from(call_fn), msg)

    def assertNotWarn(self, call_fn: Callable[[], Any], msg: str = "") -> None:
        self.assertFalse(self._warnings_from(call_fn), msg)
