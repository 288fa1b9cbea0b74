"""Random operators made of uniform numbers have the CPU's distributions."""

import math

import pytest
import torch

pytestmark = pytest.mark.devices("primitives")

COUNT = 20_000
#: Two samples of one distribution are further apart than this once in a million times.
KOLMOGOROV_SMIRNOV = math.sqrt(math.log(2e6) / COUNT)


def weights(x):
    return torch.tensor([1.0, 0, 3, 0.5, 0, 2], device=x.device)


SAMPLERS = {
    "uniform_half": lambda x: x.half().uniform_(-2, 3),
    "uniform_complex": lambda x: x.cfloat().uniform_(1, 2).imag,
    "normal": lambda x: x.normal_(1, 2),
    "normal_complex": lambda x: x.cfloat().normal_().imag,
    "normal_tensors": lambda x: torch.normal(x + 1, x + 3),
    "log_normal": lambda x: x.log_normal_(0.5, 2),
    "exponential": lambda x: x.exponential_(3),
    "cauchy": lambda x: x.cauchy_(1, 2),
    "geometric": lambda x: x.geometric_(0.2),
    "bernoulli": lambda x: x.bool().bernoulli_(0.3),
    "bernoulli_tensor": lambda x: (x + 0.7).bernoulli(),
    "random_between": lambda x: x.long().random_(-3, 9),
    "random_int64": lambda x: x.long().random_(),
    "random_float": lambda x: x.random_(),
    "random_bool": lambda x: x.bool().random_(),
    "randperm": lambda x: torch.randperm(COUNT + 1, device=x.device).diff(),
    "multinomial": lambda x: weights(x).multinomial(COUNT, True),
    "multinomial_once": lambda x: weights(x).expand(COUNT, -1).multinomial(1)[:, 0],
    "multinomial_second": lambda x: weights(x).expand(COUNT, -1).multinomial(3)[:, 1],
    "dropout": lambda x: torch.nn.functional.dropout(x + 1, 0.75),
    "rrelu": lambda x: torch.nn.functional.rrelu(x - 1, training=True),
    "rrelu_in_place": lambda x: torch.nn.functional.rrelu(x - 1, training=True, inplace=True),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_distribution_and_seed(device, name):
    def draw(where, seed):
        torch.manual_seed(seed)
        return SAMPLERS[name](torch.zeros(COUNT, device=where)).cpu()

    drawn, expected = draw(device, 1), draw("cpu", 1)
    assert (drawn.dtype, drawn.shape) == (expected.dtype, expected.shape)
    assert drawn.equal(draw(device, 1))
    assert not drawn.equal(draw(device, 2))
    ours, theirs = (each.double().sort().values for each in (drawn, expected))
    points = torch.cat([ours, theirs])
    gaps = torch.searchsorted(ours, points) - torch.searchsorted(theirs, points)
    assert gaps.abs().max() / COUNT < KOLMOGOROV_SMIRNOV


def test_a_weight_of_zero_is_never_drawn(device):
    weights = torch.rand(1000, device=device)
    weights[::2] = 0
    assert (weights.multinomial(COUNT, True) % 2).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: (-x).multinomial(1),
        lambda x: (x * 0).multinomial(2, True),
        lambda x: (x * 2).bernoulli(),
        lambda x: torch.normal(x, -x),
        lambda x: x.exponential_(0),
        lambda x: x.byte().random_(0, 300),
    ],
)
def test_invalid_parameters_get_the_cpus_error(device, call):
    with pytest.raises(RuntimeError) as on_cpu:
        call(torch.ones(3))
    with pytest.raises(RuntimeError) as on_device:
        call(torch.ones(3, device=device))
    assert str(on_device.value) == str(on_cpu.value)
