"""The CPU route, on copies of opaque memory and on aliases of host memory."""

import pytest
import torch
from torch.testing import assert_close

import devicehub

pytestmark = pytest.mark.devices("opaque", "cpu_ref")


def running_statistics(x):
    mean, variance = x.new_zeros(4), x.new_ones(4)
    return torch.nn.functional.batch_norm(x, mean, variance, training=True), mean, variance


def recurrent(cell):
    def run(x):
        torch.manual_seed(0)
        layer = cell(4, 5).to(x.device)
        layer(x)[0].sum().backward()
        return [parameter.grad for parameter in layer.parameters()]

    return run


def padded_inference(x):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    padding = torch.tensor([[False, False, True], [False] * 3], device=x.device)
    with torch.no_grad():
        encoder = torch.nn.TransformerEncoder(layer, 1).eval().to(x.device)
        return encoder(torch.stack([x, -x]), src_key_padding_mask=padding)


PROGRAMS = {
    "nested": lambda x: torch.nested.as_nested_tensor([x, x[:1]]).relu_().sin().to_padded_tensor(0),
    "padded_inference": padded_inference,
    "empty_out": lambda x: torch.sin(x, out=x.new_empty(0)),
    "strided_out": lambda x: torch.sin(x[0, :3], out=x[:, 3]),
    "several_outs": lambda x: torch.sort(x, dim=0, out=(x.new_empty(0), x.new_empty(0).long()))[:],
    "offset": lambda x: x[2:].erf_(),
    "expanded_destination": lambda x: x[0, :1].expand(5).fill_(3),
    "list": lambda x: torch._foreach_mul_([x[0], x[2]], 2)[0],
    "optional_list": lambda x: x[:, torch.tensor([3, 0], device=x.device)],
    "mask": lambda x: x.index_put_((x > 0,), x.new_tensor(5.0)),
    "conjugate": lambda x: torch.view_as_complex(x.view(3, 2, 2)).conj() @ x[:2].cfloat(),
    "device_argument": lambda x: torch.tril_indices(3, 3, device=x.device),
    "channels_last": lambda x: (
        x.view(1, 3, 2, 2).contiguous(memory_format=torch.channels_last).relu()
    ),
    "running_statistics": running_statistics,
    "lstm": recurrent(torch.nn.LSTM),
    "gru": recurrent(torch.nn.GRU),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_results_and_mutations_are_the_cpus(device, program):
    devicehub.use(fallback="allow")
    x = torch.linspace(-2, 3, 12).reshape(3, 4)
    on_device = x.to(device)
    result, expected = program(on_device), program(x)
    assert_close(result, expected, check_device=False)
    assert_close(on_device.cpu(), x)
    if isinstance(result, torch.Tensor):
        assert (result.device.type, result.stride()) == (device.type, expected.stride())


def test_a_custom_cpu_operator_keeps_its_view_and_its_mutation(device):
    devicehub.use(fallback="allow")
    with torch.library._scoped_library("fallback_test", "DEF") as library:
        library.define("tail(Tensor(a) x, Tensor(b!) count) -> Tensor(a)")
        library.impl("tail", lambda x, count: (count.add_(1), x[1:])[1], "CPU")
        x, count = torch.arange(40.0).to(device), torch.zeros(1).to(device)
        torch.ops.fallback_test.tail(x[37:], count).zero_()
    assert (x[36:].tolist(), count.item()) == ([36, 37, 0, 0], 1)


def test_only_a_plugins_own_kernels_count_as_native(device):
    devicehub.use(fallback="allow")
    x = torch.ones(2).to(device)
    with devicehub.routes() as routes:
        x.exp()
    taken, other = (routes.native, routes.fallback)[:: 1 if device.type == "cpu_ref" else -1]
    assert (taken, other) == ({"aten::exp": 1}, {})
