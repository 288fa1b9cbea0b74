"""Programs made from torch's own operator samples: forward, backward and in place."""

import torch
from torch.testing._internal import common_methods_invocations as database
from witness.program import Program, assert_same, assert_same_shapes

FEW = 3

RANDOM = {
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal"),
    *("rand_like", "randint", "randint_like", "randn", "randn_like", "uniform"),
}

# Their results are not defined by their arguments, or they are not operators of a device.
LEFT_OUT = ("empty", "new_empty", "jiterator", "resize", "as_strided", "sparse", "to_sparse")


def is_random(name):
    inside = ("dropout", "rrelu", "fractional_max_pool", "lowrank", "multi_head_attention")
    return name.split(".")[0] in RANDOM or any(word in name for word in inside)


def spread(samples, every):
    """A few of the samples, from all over the list; those with elements come first."""
    if every:
        return list(enumerate(samples))
    numbered = [
        (number, sample)
        for number, sample in enumerate(samples)
        if not isinstance(sample.input, torch.Tensor) or sample.input.numel() > 1
    ] or list(enumerate(samples))
    return numbered[:: -max(1, len(numbered) // FEW)][:FEW]


def calling(function):
    def call(device, first, rest, keywords):
        if "device" in keywords:
            keywords = {**keywords, "device": device}
        return function(first, *rest, **keywords)

    return call


def generate(wanted, dtype, every):
    for info in database.op_db:
        name = info.full_name
        supported = info.supported_dtypes("cpu")
        if name.startswith(LEFT_OUT) or not wanted(name):
            continue
        # An operator on integers alone gets its turn beside float32.
        chosen = torch.int32 if dtype == torch.float32 and dtype not in supported else dtype
        if chosen not in supported:
            continue
        differentiable = info.supports_autograd and chosen.is_floating_point
        torch.manual_seed(0)
        samples = list(info.sample_inputs("cpu", chosen, requires_grad=differentiable))
        for number, sample in spread(samples, every):
            random = is_random(name) or sample.kwargs.get("dropout_p", 0) > 0
            check = assert_same_shapes if random else assert_same
            arguments = (sample.input, sample.args, sample.kwargs)
            yield Program(f"{name}/{number}", calling(info.op), arguments, differentiable, check)
            if info.inplace_variant and not sample.broadcasts_input:
                function = calling(info.inplace_variant)
                yield Program(f"{name}_/{number}", function, arguments, check=check)
