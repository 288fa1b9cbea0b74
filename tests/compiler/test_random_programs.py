"""Random compiled programs of views and writes. Values are small whole numbers, and so exact."""

import random

import pytest
import torch
from faults.test_random_programs import random_view
from on_device import moved
from torch.testing import assert_close

import devicehub

NEW = ["x + 1", "x.clone()", "x.contiguous()", "x.sum(-1)", "x.flip(-1)", "x * y.amax()", "x.int()"]
NEW += ["torch.cat([x, x])", "x.reshape(-1)", "x.cumsum(0)", "x.sort().values", "x.clamp(-9, 9)"]
WRITES = ["x.add_(1)", "x.neg_()", "x.zero_()", "x.copy_(x.flip(0))", "x.masked_fill_(x > 3, 1)"]


def random_function(draw, inputs):
    """Its source. A statement that the CPU refuses is left out."""
    values, lines = moved(inputs, "cpu"), []
    while len(lines) < 10:
        at, other = len(values) - 1 - draw.randrange(min(len(values), 4)), draw.randrange(2)
        x, y = values[at], values[other]
        code = draw.choice([random_view(draw, x), draw.choice(NEW), draw.choice(WRITES)])
        if code in WRITES and 0 in x.stride():
            continue
        try:
            values.append(eval(code, {"torch": torch, "x": x, "y": y}))
        except (RuntimeError, IndexError):
            continue
        lines.append(f"    x, y = v[{at}], v[{other}]; v.append({code})\n")
    return f"def function(*v):\n    v = list(v)\n{''.join(lines)}    return v[2:]\n"


@pytest.mark.devices("graphed")
def test_random_programs_agree_with_the_cpu(device, graphed, request):
    def has_product(graph):
        return "aten::mul.Tensor" in graphed.names(graph)

    for seed in range(60 if request.config.getoption("--everything") else 4):
        draw, names = random.Random(seed), {"torch": torch}
        inputs = [torch.arange(24.0).view(2, 3, 4), torch.arange(12).view(3, 4).T]
        exec(source := random_function(draw, inputs), names)
        torch.compiler.reset()
        graphed.declines[:] = [has_product] * (seed % 2)
        given = moved(inputs, device)
        with devicehub.routes() as routes:
            actual = torch.compile(names["function"], dynamic=seed % 5 == 0)(*given), given
        expected = names["function"](*inputs), inputs
        assert_close(moved(actual, "cpu"), expected, rtol=0, atol=0, msg=source)
        assert routes.native["devicehub::compiled"], source
