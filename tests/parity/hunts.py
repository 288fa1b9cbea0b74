"""Hunts each fault named on the command line, and prints what was found as JSON.

A process can activate one plugin, so each step runs in a fork of one that has imported torch.
"""

import json
import multiprocessing
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch._dynamo
from faulty import FAULTS, model

import devicehub
from devicehub.parity import watch
from devicehub.parity.reproduce import trying


def packed_activation(device):
    weight = devicehub.formats.cast(torch.randn(6, 6).to(device), 1)
    return torch.nn.functional.linear(torch.ones(2, 6, device=device), weight.erf())


def token_offsets(device):
    return torch.full((6,), 2**30).to(device).cumsum(0)


def label_past_the_end(device):
    return torch.randn(2, 5).to(device).gather(1, torch.tensor([[1], [5]]).to(device))


def noisy_training(device):
    network, images = model.example()
    images = images.to(device)
    shifts = torch.empty_like(images).uniform_(-0.1, 0.1)
    noise = torch.empty_like(images).normal_(0, 0.1)
    model.step(network.to(device), images + shifts + noise)


def staged_inference(device):
    """Batches go through one buffer, and their features are finished on a second stream."""
    network, images = model.example()
    network, staged = network.to(device), images.to(device)
    streams = torch.get_device_module(device)
    side = streams.Stream()
    with torch.no_grad():
        brightened = staged + staged
        staged.copy_(images.flip(0))
        brightened.cpu()
        features = network.causal(network.embed(network.stem(brightened).flatten(2).mT))
        side.wait_stream(streams.current_stream())
        with streams.stream(side):
            network.head(features + features)
        side.synchronize()


def positions(device):
    network, images = model.example(nan=True)
    angles = network.to(device).stem(images.to(device))
    real = angles.cos()
    return real, angles.sin()


#: For the faults that the suite's network cannot show.
PROGRAMS = {
    "ignored_format": packed_activation,
    "narrowed_integers": token_offsets,
    "accepted_bad_index": label_past_the_end,
    **dict.fromkeys(["stuck_generator", "skewed_normal"], noisy_training),
    **dict.fromkeys(["missing_stream_wait", "early_download", "hasty_upload"], staged_inference),
    "sound_kernels": noisy_training,
    "sound_streams": staged_inference,
}
#: Only the command survives these, given these options.
FATAL = {"crash": [], "hang": ["--time-limit", "8"]}


def hunt_by_command(name):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(f"from parity import hunts\nhunts.positions({name!r})")
        options = ["-d", name, "--no-end-to-end", "--json", "report.json", *FATAL[name]]
        command = [sys.executable, "-m", "devicehub", "parity", *options, "job.py"]
        assert subprocess.run(command, cwd=folder, stdout=sys.stderr).returncode == 1
        (first,) = json.loads(Path(folder, "report.json").read_text())["divergences"]
        (script,) = Path(folder, "parity-scripts").iterdir()
        source = first["site"]["line"]["source"]
        assert first["kind"] == name
        return {"op": first["op"], "source": source, "script": script.read_text()}


def hunt(name):
    if name in FATAL:
        return hunt_by_command(name)
    device = devicehub.use(name, fallback="allow")
    # The first script is taken on trust, since `passes` tries it without importing torch again.
    trying.fails = lambda script: True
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
    process = multiprocessing.get_context("fork").Process(target=exec, args=(script, {}))
    process.start()
    process.join()
    return process.exitcode == 0


def in_fork(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    found = {name: in_fork(hunt, name) for name in sys.argv[1:]}
    for name, each in found.items():
        if script := each.get("script"):
            sound = "cpu_ref" if FAULTS[name].op else "sound_streams"
            each["passes"] = [passes(script, device) for device in (name, sound)]
    print(json.dumps(found))
