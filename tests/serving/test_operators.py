"""What holds for every serving operator: its kernel, its definition and its fake-tensor rule."""

import pytest
import torch
from on_device import tensors
from serving.cases import every_case
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only
from witness.program import assert_same

import devicehub
from devicehub.verdict import mirror

pytestmark = [
    pytest.mark.devices("npu"),
    pytest.mark.parametrize("case", every_case(), ids=lambda case: case.name),
]


def results(case, device):
    import torch_npu

    return tensors(case.call(torch_npu, *mirror(case.arguments, device)))


def assert_plain(case, actual):
    expected = tensors(case.plain(*mirror(case.arguments, "cpu")))
    assert [each.dtype for each in actual] == [each.dtype for each in expected]
    assert_same([each.cpu() for each in actual], expected)


def test_the_kernel_gives_the_plain_result(device, case):
    for _ in range(3):  # the later calls use a kept executor
        with devicehub.routes() as routes:
            assert_plain(case, results(case, device))
        assert not [op for op in routes.decomposed if op.startswith("npu::")]


def test_the_definition_gives_the_plain_result(device, case):
    assert_plain(case, results(case, "cpu"))


def test_fake_tensors_get_the_shapes_and_dtypes(device, case):
    import torch_npu

    def outline(found):
        return [(each.shape, each.dtype, each.device) for each in tensors(found)]

    real = mirror(case.arguments, device)
    with FakeTensorMode() as mode:
        fake = case.call(torch_npu, *tree_map_only(torch.Tensor, mode.from_tensor, real))
    assert outline(fake) == outline(results(case, device))
