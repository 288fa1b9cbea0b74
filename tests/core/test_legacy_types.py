"""Typed storages, and the default tensor type."""

import pytest
import torch
from on_device import saved
from processes import run_on


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize("kind", ["Float", "BFloat16", "Long", "Bool", "ComplexFloat"])
def test_typed_storages(device, kind):
    ours, cpus = (getattr(x, f"{kind}Storage") for x in (torch.get_device_module(device), torch))
    storage, name = ours([1, 0, 1]), f"torch.{device.type}.{kind}Storage"
    assert (storage.tolist(), storage.dtype, storage.type()) == ([1, 0, 1], cpus.dtype, name)
    assert (ours(5).size(), ours().device.type) == (5, device.type)
    for other in (cpus([1, 0, 1]).to(device=device), torch.load(saved(storage)), storage.clone()):
        assert isinstance(other, ours) and not isinstance(other, cpus)
        assert other.tolist() == [1, 0, 1]
    assert not isinstance(storage.cpu(), ours) and not isinstance(storage.int(), ours)
    assert torch.ones(1, dtype=cpus.dtype, device=device).storage_type() is ours
    with pytest.raises(RuntimeError, match="Not available"):
        ours.from_buffer(bytes(8), "native")


def test_the_default_tensor_type():
    code = """
        def made():
            tensors = torch.ones(2), torch.tensor([1.5]), torch.Tensor(2, 3), torch.Tensor([1, 2])
            assert tensors[2].shape == (2, 3) and tensors[3].tolist() == [1, 2]
            return {x.type() for x in (*tensors, torch.nn.Linear(1, 1).weight)}

        torch.set_default_tensor_type("torch.npu.HalfTensor")
        assert made() == {"torch.npu.HalfTensor"} and torch.Storage is torch.npu.HalfStorage
        assert torch.arange(2).type() == "torch.npu.LongTensor"
        assert torch.ones(1, device="cpu").is_cpu and torch.FloatTensor(1).is_cpu
        with pytest.raises(TypeError, match="only floating-point"):
            torch.set_default_tensor_type(torch.npu.IntTensor)
        torch.set_default_dtype(torch.float32)
        assert made() == {"torch.npu.FloatTensor"}
        torch.set_default_tensor_type(torch.DoubleTensor)
        assert made() == {"torch.DoubleTensor"} and torch.Storage is torch.DoubleStorage
    """
    run_on("npu", code)
