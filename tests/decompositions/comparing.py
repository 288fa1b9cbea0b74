"""Has the suite's runner compare a function on the device with the CPU."""

import warnings
from dataclasses import replace

import torch
from torch.utils._pytree import tree_leaves

from devicehub.suite.run.case import Case, Target
from devicehub.suite.samples.sample import Sample, Subject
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


def outcome_of(device, subject, sample):
    def function(*args, **kwargs):
        """The runner's copies of the operands require no gradients."""
        leaves = zip(tree_leaves((args, kwargs)), sample.leaves, strict=True)
        return sample.run(
            copy.detach().requires_grad_() if getattr(given, "requires_grad", False) else copy
            for copy, given in leaves
        )

    case = Case(Target(device, {}), subject, replace(sample, function=function))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return case.outcome()


def check(device, function, *args, **kwargs):
    outcome = outcome_of(device, Subject("", "extra", None, ()), Sample(function, args, kwargs))
    assert outcome.kind == "values", outcome.message
