"""Programs made from the suite's OpInfo samples: forward, backward and in place."""

import dataclasses
import random

import numpy as np
import torch
from witness.program import Program

from devicehub.suite.samples import databases

FEW = 3
# They read a storage as it lies, or they are not operators of a device.
LEFT_OUT = ("jiterator", "as_strided", "sparse", "to_sparse")


def spread(samples, every):
    """A few of the samples, from all over the list; those with elements come first."""
    numbered = list(enumerate(samples))
    if every:
        return numbered
    numbered = [
        (number, sample)
        for number, sample in numbered
        if not torch.is_tensor(sample.args[0]) or sample.args[0].numel() > 1
    ] or numbered
    return numbered[:: -max(1, len(numbered) // FEW)][:FEW]


def program(name, sample, backward=False):
    def call(device, *leaves):
        return sample.run(
            sample.leaves[at] if at in sample.host else device if is_cpu(leaf) else leaf
            for at, leaf in enumerate(leaves)
        )

    return Program(name, call, tuple(sample.leaves), backward, may_be_random=True)


def is_cpu(leaf):
    return isinstance(leaf, str | torch.device) and str(leaf) == "cpu"


def generate(wanted, dtype, every):
    for subject in databases.subjects():
        name = subject.name
        if subject.source != "opinfo" or not subject.has_values:
            continue
        # An operator on integers alone gets its turn beside float32.
        chosen = torch.int32 if dtype == torch.float32 and dtype not in subject.dtypes else dtype
        if name.startswith(LEFT_OUT) or not wanted(name) or chosen not in subject.dtypes:
            continue
        backward = bool(subject.backward_dtypes) and chosen.is_floating_point
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)  # both clients must get the same samples
        for number, sample in spread(subject.samples(chosen, backward), every):
            yield program(f"{name}/{number}", sample, backward)
            if subject.in_place and not sample.broadcasts_input:
                in_place = dataclasses.replace(sample, function=subject.in_place)
                yield program(f"{name}_/{number}", in_place)
