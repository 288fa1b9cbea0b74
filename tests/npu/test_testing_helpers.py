"""The stand-in's ``torch_npu.testing`` accepts and rejects what the original does."""

import unittest

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.devices("npu")


def with_errors(size, count, error, dtype=np.float32):
    values = np.ones(size, dtype)
    values[:count] += error
    return np.ones(size, dtype), values


NAN, INF = torch.tensor([torch.nan, 1.0]), torch.tensor([torch.inf, 1.0])
VERDICTS = [
    ("assertRtolEqual", with_errors(10, 10, 9e-5), True),
    ("assertRtolEqual", with_errors(10, 1, 2e-4), False),
    ("assertRtolEqual", with_errors(20001, 2, 1.0), True),
    ("assertRtolEqual", with_errors(20001, 3, 1.0), False),
    ("assertRtolEqual", with_errors(10, 10, 2**-10, np.float16), True),
    ("assertRtolEqual", with_errors(10, 1, 2**-9, np.float16), False),
    ("assertRtolEqual", (np.float32([1e6]), np.float32([1e6 + 50])), True),
    ("assertRtolEqual", (np.float32([1]), np.float64([1])), False),
    ("assertRtolEqual", (np.float32([1]), np.float32([[1]])), False),
    ("assertRtolEqual", (NAN, NAN), True),
    ("assertRtolEqual", (NAN, NAN.flip(0)), False),
    ("assertRtolEqual", ([1, 2.0], [1, 2.1]), False),
    ("assertEqual", (torch.ones(2), torch.ones(2) + 9e-6), True),
    ("assertEqual", (torch.ones(2), torch.ones(2) + 2e-5), False),
    ("assertEqual", (torch.ones(2), torch.ones(2) + 0.1, 0.2), True),
    ("assertEqual", (torch.ones(2), torch.ones(2, dtype=torch.int64)), True),
    ("assertEqual", (NAN, NAN), True),
    ("assertEqual", (INF, INF), False),
    ("assertEqual", (INF, INF, None, "", True), True),
    ("assertEqual", ({"a": [1.0, "b"]}, {"a": [torch.tensor(1.0), "b"]}), True),
    ("assertEqual", ({"a": [1.0]}, {"a": [1.0, 1.0]}), False),
    ("assertEqual", (torch.tensor([True]), torch.tensor([False])), False),
    ("assertNotEqual", (torch.ones(2), torch.ones(2)), False),
    ("assertNotEqual", (torch.ones(2), torch.zeros(2)), True),
]


def test_tolerances(device):
    from torch_npu.testing.testcase import TestCase

    def passes(name, x, y, *options):
        try:
            getattr(TestCase(), name)(x, y.to(device) if torch.is_tensor(y) else y, *options)
        except AssertionError:
            return False
        return True

    assert [case for case in VERDICTS if passes(case[0], *case[1]) != case[2]] == []


def test_decorators_and_tensor_pairs(device):
    import torch_npu
    from torch_npu.testing.common_utils import SupportedDevices, create_dtype_tensor
    from torch_npu.testing.decorator import Dtypes, Formats, instantiate_tests
    from torch_npu.testing.testcase import TestCase

    @instantiate_tests
    class Example(TestCase):
        @Dtypes(torch.float16, torch.float32)
        @Formats(3, 29)
        def test_pair(self, device, dtype, npu_format):
            on_cpu, on_npu = create_dtype_tensor((2, 3), dtype, npu_format)
            assert (on_npu.device.type, on_npu.dtype) == (device, dtype)
            assert torch_npu.get_npu_format(on_npu) == npu_format
            self.assertRtolEqual(on_cpu, on_npu)

        @SupportedDevices(["Ascend910B"])
        def test_on_a2(self):
            assert torch.npu.get_device_name(0).startswith("Ascend910B")

        @SupportedDevices(["Ascend950"])
        def test_elsewhere(self):
            self.fail()

    assert hasattr(Example, "test_pair_float16_29")
    result = unittest.defaultTestLoader.loadTestsFromTestCase(Example).run(unittest.TestResult())
    assert (result.errors, result.failures) == ([], [])
    assert (result.testsRun, len(result.skipped)) == (6, 1)
