"""What a plugin must not do to the process around it. This needs a fresh interpreter."""

from __future__ import annotations

import functools

import torch

from devicehub.isolation import ChildEnded, in_another_process
from devicehub.suite.contract.asserts import Violation, clause

PROGRAM = """
import os, sys
import devicehub
from devicehub import registry

registry.status(name)
if "torch" in sys.modules:
    sys.exit("the plugin imports torch before it is activated")

device = devicehub.use(name, fallback="allow")
import torch

module = torch.get_device_module(device)
module.is_available(), module.device_count(), module.get_device_name(0)
if os.fork() == 0:
    os._exit(torch.ones(3, device=device).sum().item() != 3)
if os.wait()[1]:
    sys.exit("the device does not work in a child forked after asking for its name")

# The process then exits with this work still queued.
leaf = torch.ones(64, 64, device=device, requires_grad=True)
(leaf @ leaf).sum().backward()
"""


@clause
def starts_late_forks_and_exits_cleanly(device: torch.device) -> None:
    try:
        in_another_process(functools.partial(exec, PROGRAM, {"name": device.type}))
    except ChildEnded as ending:
        raise Violation(f"status {ending.status}: {ending}") from None
