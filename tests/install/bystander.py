"""What a program that never asks for a device can see, which installing must not change."""

import json
import subprocess
import tempfile
from pathlib import Path

TEST = """
import importlib.util, json, os, re, sys, warnings
import torch

# By the package that a library lies in: the folders above that may be called anything.
OURS = re.compile(r".*/(devicehub/[^/]*|devicehub_npu/(emulated_cann/lib64/)?[^/]*)[.]so")

def test_it(request):
    mapped = {line.rstrip().partition("/")[2] for line in open("/proc/self/maps")}
    seen = {
        "slot": torch._C._get_privateuse1_backend_name(),
        "accelerator": str(torch.accelerator.current_accelerator()),
        "names": [sorted(vars(each)) for each in (torch, torch.Tensor, torch.nn.Module)],
        "operators": sorted(torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1")),
        "torch_npu": importlib.util.find_spec("torch_npu") is not None,
        "libraries": sorted(filter(OURS.fullmatch, mapped)),
        "variables": sorted(os.environ),
        "finders": [type(finder).__name__ for finder in sys.meta_path],
        "path": sys.path[2:],
        "warnings": len(warnings.filters),
        "fixtures": request.fixturenames,
    }
    json.dump(seen, open("seen.json", "w"))
"""

# Options that other projects define, and a plugin could collide with.
CONFTEST = """
def pytest_addoption(parser):
    for option in ("--device", "--fallback", "--backend"):
        parser.addoption(option)
"""


def observe(python, *options, env=None):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(TEST)
        Path(folder, "conftest.py").write_text(CONFTEST)
        command = [python, "-m", "pytest", "-q", "--device", "cpu", *options]
        done = subprocess.run(
            command, cwd=folder, env=env, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stdout + done.stderr
        output = done.stdout.rpartition(" in ")[0] + done.stderr
        return {**json.loads(Path(folder, "seen.json").read_text()), "output": output}
