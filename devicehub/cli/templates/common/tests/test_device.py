"""Run with ``pytest --devicehub mydevice``. The shared suite covers the operators one by one."""

import copy
from collections.abc import Iterator

import torch
from torch import nn

import devicehub


def test_the_kernels_run_on_the_device(devicehub_device: torch.device) -> None:
    a, b = torch.randn(2, 4, 4)
    with devicehub.routes() as routes:
        result = (a.to(devicehub_device) @ b.to(devicehub_device) + 1).relu()
    torch.testing.assert_close(result.cpu(), (a @ b + 1).relu())
    assert routes.native.keys() >= {"aten::mm", "aten::add.Tensor", "aten::relu"}


def losses(model: nn.Module, device: torch.device) -> Iterator[float]:
    torch.manual_seed(0)
    model = copy.deepcopy(model).to(device)
    inputs, labels = torch.randn(24, 6).to(device), torch.randint(3, (24,)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(15):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        yield loss.item()


def test_a_model_trains_as_on_the_cpu(devicehub_device: torch.device) -> None:
    devicehub.use(fallback="allow")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
    found, expected = (list(losses(model, on)) for on in (devicehub_device, torch.device("cpu")))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert found[-1] < found[0] / 2
