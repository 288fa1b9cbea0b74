"""Prints the seconds and MiB that activation and a first operator add to ``import torch``."""

import importlib
import json
import time

import torch

from benchmarks.timing import peak_mebibytes

before, start = peak_mebibytes(), time.perf_counter()
x = torch.ones(4, 4, device=importlib.import_module("devicehub").use("npu"))
(x + x).cpu()
print(json.dumps([time.perf_counter() - start, peak_mebibytes() - before]))
