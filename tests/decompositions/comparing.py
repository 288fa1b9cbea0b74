"""Runs a function on the device and has the result judged against the CPU's."""

import warnings

import torch

from devicehub._core.routing import FallbackError
from devicehub.verdict import judge
from devicehub.verdict.snapshot import mirror
from devicehub.verdict.tensors import tensors_in


def with_gradients(function):
    """Also return the inputs' gradients, for an upstream gradient that varies but is not random."""

    def run(*args, **kwargs):
        result = function(*args, **kwargs)
        inputs = [each for each in tensors_in((args, kwargs)) if each.requires_grad]
        outputs = [each for each in tensors_in(result) if each.requires_grad]
        if not outputs:
            return result
        upstream = [
            (torch.arange(each.numel()) ** 3 % 23 / 8 - 1.3125).view(each.shape).to(each)
            for each in outputs
        ]
        return result, torch.autograd.grad(outputs, inputs, upstream, allow_unused=True)

    return run


def fault(device, function, *args, name="", kwargs=None):
    """What the device gets wrong, or None. It has to refuse what the CPU refuses."""

    def run_on(where):
        own_args, own_kwargs = mirror((args, kwargs or {}), where)
        if "device" in own_kwargs:
            own_kwargs["device"] = where
        return function(*own_args, **own_kwargs)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expected = run_on("cpu")
        except Exception as refusal:
            try:
                run_on(device)
            except FallbackError:
                raise
            except Exception:
                return None
            return f"it accepts what the CPU refuses: {refusal}"
        actual = mirror(run_on(device))
        verdict = judge(actual, function, args, kwargs, name=name, expected=expected)
    return None if verdict.ok else f"result {verdict.output}: {verdict.message}"


def check(device, function, *args, **kwargs):
    assert fault(device, function, *args, kwargs=kwargs) is None
