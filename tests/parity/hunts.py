"""Hunts each fault named on the command line, and prints what was found as JSON.

A process can activate one plugin, so each step runs in a fork of one that has imported torch.
"""

import json
import multiprocessing
import sys

import torch
import torch._dynamo
from faulty import FAULTS, model

import devicehub
from devicehub.parity import watch


def packed_activation(device):
    weight = devicehub.formats.cast(torch.randn(6, 6).to(device), 1)
    return torch.nn.functional.linear(torch.ones(2, 6, device=device), weight.erf())


def token_offsets(device):
    return torch.full((6,), 2**30).to(device).cumsum(0)


def label_past_the_end(device):
    return torch.randn(2, 5).to(device).gather(1, torch.tensor([[1], [5]]).to(device))


#: For the faults that the suite's network cannot show.
PROGRAMS = {
    "ignored_format": packed_activation,
    "narrowed_integers": token_offsets,
    "accepted_bad_index": label_past_the_end,
}


def hunt(name):
    device = devicehub.use(name)
    with watch() as report:
        if name in PROGRAMS:
            PROGRAMS[name](device)
        else:
            network, images = model.example(**FAULTS[name].example)
            model.step(network.to(device), images.to(device))
    first = report.first_divergence
    if first is None:
        return {"op": None}
    return {"op": first.op, "source": first.site.line.source, "script": first.script}


def passes(script, device):
    sys.argv = ["script", device]
    try:
        exec(script, {})
    except (AssertionError, SystemExit):
        return False
    return True


def in_fork(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


if __name__ == "__main__":
    found = {name: in_fork(hunt, name) for name in sys.argv[1:]}
    for name, each in found.items():
        if script := each.get("script"):
            each["passes"] = [in_fork(passes, script, device) for device in (name, "cpu_ref")]
    print(json.dumps(found))
