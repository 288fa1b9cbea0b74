"""Decorators for tests that need several cards."""

import unittest
from collections.abc import Callable
from typing import Any

import torch


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[Any], Any]:
    cards = torch.get_device_module("npu").device_count()
    return unittest.skipIf(cards < npu_number_needed, f"needs {npu_number_needed} cards")
