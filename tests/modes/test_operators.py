"""torch's operator samples in each mode, against eager mode on the same device."""

import functools
import warnings
import zlib

import torch
from modes.modes import MODES, RUNS, results
from on_device import moved

import devicehub

#: CI takes one entry in so many, and always these.
ONE_IN = {"trace": 1, "script": 3, "export": 12, "compile": 16, "reduce-overhead": 16}
ALWAYS = ("__getitem__", "index_put", "nn.functional.conv2d", "nn.functional.conv_transpose1d")


@functools.cache
def samples():
    from devicehub.suite.samples import databases
    from devicehub.verdict.tensors import is_plain, tensors_in

    found = []
    for subject in databases.subjects():
        if subject.source == "opinfo" and subject.has_values and torch.float32 in subject.dtypes:
            torch.default_generator.manual_seed(0)
            calls = subject.samples(torch.float32, torch.float32 in subject.backward_dtypes)
            calls = [call for call in calls if call.first is not None and not call.host]
            calls = [call for call in calls if all(map(is_plain, tensors_in(call.leaves)))]
            calls = [call for call in calls if 1 < call.first.numel() < 2000]
            chosen = calls if subject.name in ALWAYS[:2] else calls[len(calls) // 2 :][:1]
            found += [(subject.name, call) for call in chosen]
    return found


def run_on(device, call, mode):
    """The results in the mode and in eager mode, for other values than the mode has seen."""

    def tensors(scale):
        operands = call.operands.values()
        return moved([x * scale if x.is_floating_point() else x for x in operands], device)

    leaves = [device if isinstance(x, str) and x == "cpu" else x for x in call.leaves]
    spec = torch.utils._pytree.tree_structure(call.arguments(leaves))
    places, op = list(call.operands), call.function

    def function(*given):
        filled = list(leaves)
        for place, tensor in zip(places, given, strict=True):
            filled[place] = tensor
        args, kwargs = torch.utils._pytree.tree_unflatten(filled, spec)
        return op(*args, **kwargs)

    def seeded(function, scale):
        torch.manual_seed(0)
        return results(function, tensors(scale))

    made = MODES[mode](function, tensors(1))
    for _ in range(RUNS):
        seeded(made, 1)
    return seeded(made, 0.75), seeded(function, 0.75)


def fault(device, call, mode):
    try:
        actual, expected = run_on(device, call, mode)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


def pytest_generate_tests(metafunc):
    """A share is the entries whose number leaves this remainder, of so many."""
    if metafunc.config.getoption("--everything"):
        shares = [(mode, remainder, 10) for mode in MODES for remainder in range(10)]
    else:
        shares = [(mode, 0, ONE_IN.get(mode, 50)) for mode in MODES]
    metafunc.parametrize(("mode", "remainder", "one_in"), shares)


def test_operators_give_their_eager_results(device, mode, remainder, one_in):
    devicehub.use(fallback="allow")
    warnings.simplefilter("ignore")
    always = ALWAYS if remainder == 0 and mode in ONE_IN else ()
    chosen = [
        (name, call)
        for name, call in samples()
        if zlib.crc32(f"{name} {mode}".encode()) % one_in == remainder or name in always
    ]
    failed = [(name, call, found) for name, call in chosen if (found := fault(device, call, mode))]
    # torch itself cannot trace some operators, or makes constants of their values.
    ours = [f"{name}: {found}" for name, call, found in failed if not fault("cpu", call, mode)]
    print(f"{len(chosen) - len(failed)} of {len(chosen)} match")
    assert not ours, "\n".join(ours)
    assert len(failed) < len(chosen) / 4
