"""Calls a function in a fresh interpreter. multiprocessing would import the user's script again."""

from __future__ import annotations

import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

# What the function or a driver prints goes to stderr, and so stays out of the result.
CHILD = """
import os, pickle, sys
with os.fdopen(os.dup(1), "wb") as result:
    os.dup2(2, 1)
    sys.path[:] = pickle.load(sys.stdin.buffer)
    pickle.dump(pickle.load(sys.stdin.buffer)(), result)
"""


def in_another_process(function: Callable[[], Result]) -> Result:
    """Return the result of a module-level function, or raise ``RuntimeError`` with its error.

    For listing cards with a driver that would start threads, and so spoil a later fork.
    """
    done = subprocess.run(
        [sys.executable, "-c", CHILD],
        input=pickle.dumps(sys.path) + pickle.dumps(function),
        capture_output=True,
        check=False,
    )
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(last_words or f"its process ended with status {done.returncode}")
    return pickle.loads(done.stdout)
