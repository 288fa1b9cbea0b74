"""Changes to torch's OpInfo database, for the suite's process alone."""

from __future__ import annotations

import sys

import torch


def hide_cuda() -> None:
    """The database would start CUDA, which forked workers cannot survive, and add its samples."""
    torch.cuda.is_available = lambda: False


def leave_seeds_alone() -> None:
    """The entries reseed around each random call, which would hide that it is random."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.testing._internal.") and "wrapper_set_seed" in vars(module):
            vars(module)["wrapper_set_seed"] = lambda op, *args, **kwargs: op(*args, **kwargs)
