"""Damages a recording at random, and replays it under a cap on memory and time.

Each case must end in a report or a ``ParityError``. Prints those that do not, and the totals.
"""

import argparse
import collections
import copy
import io
import json
import mmap
import os
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
import zipfile
from pathlib import Path

import torch

from devicehub.parity import ParityError, replay, watch

MORE_MEMORY = 1 << 30
CPU_SECONDS = 5
ODD_VALUES = [
    *(None, True, "", "x", "\ud800", "\0", "cpu", "float64", "int64", "qint8", "strided", [], {}),
    *(0, 1, -1, 2, 7, 1 << 16, (1 << 31) - 1, 1 << 33, 1 << 62, -(1 << 63), 1 << 64, 10**400),
    *(0.5, 1e308, float("nan"), float("inf"), [[]], [1 << 20] * 2, [1] * 100, {"tensor": 0}),
    *({"torch": name} for name in ("bool", "complex64", "sparse_coo", "channels_last", "bits8")),
    *({"device": "tested"}, {"complex": [1, "i"]}, {"tensor": [0, [1 << 20] * 2, [0, 0], 0, 0, 0]}),
]
OUTCOMES = ["replayed", "refused", "failed"]


def record(path):
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(2, 2, 3, padding=1), torch.nn.BatchNorm2d(2), torch.nn.MaxPool2d(2)]
    model, table = torch.nn.Sequential(*layers), torch.randn(5, 32, requires_grad=True)
    with watch("cpu", record=path):
        x = model(torch.embedding(table, torch.arange(4)).view(4, 2, 4, 4)).flatten(2)
        x = torch.nn.functional.scaled_dot_product_attention(*[x[None]] * 3)[0].flatten(1)
        x = torch.cat([x, x.t()[:4, :4] @ torch.ones(4, 2)], 1).sort().values
        torch.nn.functional.cross_entropy(x, torch.tensor([0, 1, 2, 3])).backward()
        torch.optim.Adam(model.parameters(), foreach=True).step()
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def places(node):
    for key, item in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(item, dict | list):
            yield from places(item)


def damaged(entries, chance):
    manifest = json.loads(entries["manifest.json"])
    names = [call["op"] for call in manifest["calls"]]
    (call,) = manifest["calls"] = [chance.choice(manifest["calls"])]
    entries = {memory[0]: entries[memory[0]] for memory in call["memories"]}
    kind = chance.choice(["file", "data", "operator", "header", "call", "call", "call", "call"])
    if kind == "operator":
        call["op"] = chance.choice(names)
    elif kind == "data" and entries:
        name = chance.choice(list(entries))
        entries[name] = chance.randbytes(max(len(entries[name]) + chance.choice([0, 0, -1, 8]), 0))
    for _ in range(chance.randint(1, 3) if kind in ("header", "call") else 0):
        spots = list(places(manifest if kind == "header" else call))
        (node, key), (other, other_key) = chance.choice(spots), chance.choice(spots)
        if chance.random() < 0.1:
            del node[key]
        else:
            value = other[other_key] if chance.random() < 0.2 else chance.choice(ODD_VALUES)
            node[key] = copy.deepcopy(value)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in {**entries, "manifest.json": json.dumps(manifest)}.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    data = bytearray(file.getvalue())
    for _ in range(chance.randint(1, 4) if kind == "file" else 0):
        # Most of a zip file's structure is at its end.
        start = chance.randrange(chance.choice([0, max(len(data) - 200, 0)]), len(data))
        patch = chance.choice([chance.randbytes(1), b"\xff" * 4, bytes(4), b""])
        data[start : start + (len(patch) or 9)] = patch
    return data, f"{kind}: {call}"


def run_cases(entries, path, first, outcomes, seed):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (used + MORE_MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for case in range(first, len(outcomes)):
        data, change = damaged(entries, random.Random(f"{seed} {case}"))
        path.write_bytes(data)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            str(replay(path, "cpu")).encode()
            outcome = "replayed"
        except ParityError:
            outcome = "refused"
        except Exception:
            outcome = "failed"
            print(f"case {case}, {change!a}\n{traceback.format_exc(-3)!a}", flush=True)
        outcomes[case] = 1 + OUTCOMES.index(outcome)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=int)
    parser.add_argument("--seed", default="0")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    outcomes = mmap.mmap(-1, args.cases)
    with tempfile.TemporaryDirectory() as folder:
        entries = record(path := Path(folder, "calls.zip"))
        assert replay(path, "cpu").ok
        while (first := outcomes.find(b"\0", 0)) >= 0:
            if os.fork() == 0:
                try:
                    run_cases(entries, path, first, outcomes, args.seed)
                finally:
                    os._exit(0)
            status = os.waitstatus_to_exitcode(os.wait()[1])
            if (case := outcomes.find(b"\0", 0)) >= 0:
                _, change = damaged(entries, random.Random(f"{args.seed} {case}"))
                print(f"case {case}, {change!a}\nended with status {status}", flush=True)
                outcomes[case] = 1 + OUTCOMES.index("failed")
    totals = collections.Counter(OUTCOMES[outcome - 1] for outcome in outcomes[:])
    print(json.dumps(totals))
    return int("failed" in totals)


if __name__ == "__main__":
    sys.exit(main())
