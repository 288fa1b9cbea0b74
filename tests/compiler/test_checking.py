"""Parity and the suite on compiled work. Only the compiler is ever at fault, never a kernel."""

import inspect
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from on_device import moved
from torch import nn

from devicehub import parity

pytestmark = [pytest.mark.devices("graphed"), pytest.mark.usefixtures("graphed")]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project = nn.Embedding(9, 16), nn.Linear(16, 48)
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 9)

    def forward(self, tokens):
        x = self.embed(tokens)
        query, key, value = self.project(self.norm(x)).chunk(3, -1)
        x = x + F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = F.gelu(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def line_of(text):
    lines, first = inspect.getsourcelines(Block)
    return first + next(at for at, line in enumerate(lines) if text in line)


def watched(device, dtype=torch.float32):
    torch.manual_seed(0)
    model, tokens = Block().to(device, dtype), torch.randint(9, (2, 5)).to(device)
    compiled = torch.compile(model)
    with parity.watch() as report:
        for _ in range(2):
            compiled(tokens).backward()
    return report


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_parity_finds_nothing_in_a_sound_compiler(device, dtype):
    report = watched(device, dtype)
    assert report.ok and not report.unchecked, str(report)
    assert sum(point.op == "devicehub::compiled" for point in report.points) == 4


def test_parity_names_a_miscompiled_operator_and_its_line(device, graphed):
    def slightly_off(x):
        return x.erf() * 1.001

    graphed.faults["aten::erf"] = slightly_off
    (wrong,) = (report := watched(device)).divergences
    assert (wrong.op, wrong.route) == ("aten::erf", "compiled")
    assert "as a part of aten::gelu" in str(report)
    assert f"test_checking.py:{line_of('F.gelu')}" in str(report)


def test_parity_names_a_fault_that_only_fusion_causes(device, graphed):
    def wrong_after_a_product(x):
        fused = "aten::mul.Tensor" in graphed.names(graphed.running[-1])
        return x.exp() + fused / 8

    graphed.faults["aten::exp"] = wrong_after_a_product
    function = torch.compile(lambda x: ((x * x).exp() + x).sqrt())
    with parity.watch() as report:
        function(torch.rand(8).to(device))
    assert [each.op for each in report.divergences] == ["aten::exp"]
    assert "but not alone" in str(report)


def test_parity_finds_a_fault_that_only_later_values_show(device, graphed):
    graphed.faults["aten::sin"] = lambda x: x.clamp(max=50).sin()
    function, x = torch.compile(lambda x: x.sin() * 2), torch.rand(8)
    with parity.watch() as report:
        for given in moved([x, x + 99], device):
            function(given)
    assert [each.op for each in report.divergences] == ["aten::sin"]


def test_compare_checks_the_compiled_run(device, graphed):
    x = torch.rand(8)
    assert parity.compare(F.gelu, x, compiled=True).ok
    graphed.faults["aten::erf"] = torch.tanh
    assert parity.compare(F.gelu, x, end_to_end=False).ok
    report = parity.compare(F.gelu, x, compiled=True)
    assert not report.ok and report.first_divergence.op == "aten::erf"


def test_parity_reports_a_program_that_goes_wrong_only_when_it_runs_again(device, graphed):
    calls = Counter()

    def stale(x):
        calls[graphed.running[-1]] += 1
        return x.exp() * (1 if calls[graphed.running[-1]] < 3 else 1.001)

    graphed.faults["aten::exp"] = stale
    function, x = torch.compile(lambda x: x.exp() + x), torch.rand(8).to(device)
    with parity.watch() as report:
        for _ in range(4):
            function(x)
    assert [(each.op, each.count) for each in report.divergences] == [("devicehub::compiled", 2)]
