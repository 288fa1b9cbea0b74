import pytest
import torch
from processes import environment_with_test_plugins, run_devicehub

import devicehub
from devicehub._core import signatures
from devicehub.plugin import Kernel, Takes


def from_stub(missing):
    definition, entry = (line.strip() for line in str(missing).splitlines()[-2:])
    names = {"Kernel": Kernel, "Takes": Takes}
    exec(definition, names)
    kernel = eval(entry, names)
    signatures.check(kernel)
    return kernel


@pytest.mark.devices("mistaken")
def test_kernels_are_ranked_by_time_and_not_by_calls(device):
    devicehub.use(fallback="allow")
    x = torch.ones(3, 2).to(device)
    x.erf(), x.exp(), x.nonzero()
    with devicehub.missing_kernels() as missing:
        for _ in range(5):
            x.exp(), x.clone().exp_(), torch.exp(x, out=x.clone())
        x.sigmoid(), x.erf(), x.nonzero(), x.sum(0)
        with pytest.raises(RuntimeError):
            x.dot(x)
    x.log()

    found = {kernel.op: kernel for kernel in missing.kernels}
    assert {op: (each.decomposed, each.fallback) for op, each in found.items()} == {
        "aten::sigmoid": (1, 0),
        "aten::exp": (0, 15),
        "aten::erf": (0, 1),
        "aten::nonzero": (0, 1),
    }
    # Its decomposition sleeps for that long.
    assert 0.2 <= found["aten::sigmoid"].seconds <= missing.seconds
    assert missing.kernels == sorted(found.values(), key=lambda each: -each.seconds)
    assert "aten::erf(float32[3, 2]); its kernel declined: it is shy" in str(missing)

    for op, takes in {"aten::exp": Takes.NOTHING, "aten::nonzero": Takes.OWN_OUTPUTS}.items():
        kernel = from_stub(found[op])
        assert (kernel.op, kernel.takes) == (op, takes)


@pytest.mark.devices("mistaken")
def test_the_copies_around_a_kernel_ask_for_one_that_takes_strides(device):
    devicehub.use(fallback="allow")
    x = torch.ones(3, 2).to(device)
    with devicehub.missing_kernels() as missing:
        x.T.sum(0)
    (copy,) = missing.kernels
    assert "other kernels' operands contiguous" in str(copy)
    kernel = from_stub(copy)
    assert (kernel.op, kernel.takes) == ("aten::copy_", Takes.STRIDES)


@pytest.mark.devices("mistaken")
@pytest.mark.parametrize(
    ("other", "shown"), [(1.5, "1.5"), (3, "3"), (torch.tensor(1.5).double(), "float64[]")]
)
def test_a_number_is_shown_as_one(device, other, shown):
    devicehub.use(fallback="allow")
    x = torch.ones(3, 2).to(device)
    with devicehub.missing_kernels() as missing:
        x * other
    assert missing.kernels[0].longest_call == f"aten::mul.Tensor(float32[3, 2], {shown})"


@pytest.mark.devices("primitives")
def test_a_decomposition_is_charged_for_the_operators_in_it(device):
    x = torch.ones(3, 2, device=device, requires_grad=True)
    with devicehub.missing_kernels() as missing:
        x.softmax(1).backward(x)
    assert {each.op for each in missing.kernels} == {
        "aten::_softmax",
        "aten::_softmax_backward_data",
    }
    with devicehub.missing_kernels() as missing:
        x.exp()
    assert str(missing) == "No kernel was missing."


@pytest.mark.parametrize("start", ["", "import devicehub; devicehub.use('opaque');"])
def test_run_reports_at_exit(tmp_path, start):
    script = tmp_path / "script.py"
    script.write_text(start + "import torch; x = torch.eye(2).to('opaque'); x @ x")
    done = run_devicehub(
        "run", "-d", "opaque", "--missing-kernels", script, env=environment_with_test_plugins()
    )
    assert done.stderr.count("def mm(out, self, mat2)") == 1
