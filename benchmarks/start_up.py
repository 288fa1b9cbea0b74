"""Prints the seconds and MiB that activation and a first operator add to ``import torch``."""

import importlib
import json
import resource
import time

import torch


def resident_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


start, before = time.perf_counter(), resident_mebibytes()
x = torch.ones(4, 4, device=importlib.import_module("devicehub").use("npu"))
(x + x).cpu()
print(json.dumps([time.perf_counter() - start, resident_mebibytes() - before]))
