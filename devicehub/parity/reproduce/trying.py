"""Runs a script as its user will, so that only one that fails is offered."""

from __future__ import annotations

import functools
import os

from devicehub.isolation import Child, ChildEnded, Parent

#: Seconds for a script, start-up included.
LIMIT = 120.0
#: A script of a process that was started in these ways must run as one that is not.
LAUNCH_VARIABLES = ("DEVICEHUB_PARITY", "DEVICEHUB_DEVICE")


def _run(script: str, parent: Parent) -> None:
    parent.begin_step("the script")
    try:
        exec(compile(script, "script.py", "exec"), {"__name__": "__main__"})
    except (AssertionError, SystemExit):
        parent.send("failed")
    parent.end_step()


def fails(script: str, by_ending: bool = False, limit: float = LIMIT) -> bool:
    """Whether its own check fails in a new process, or ``by_ending``, whether it ends that."""
    environment = {k: v for k, v in os.environ.items() if k not in LAUNCH_VARIABLES}
    child = Child(functools.partial(_run, script), fresh=True, limit=limit, environment=environment)
    try:
        return bool(list(child.messages()))
    except ChildEnded as ending:
        return by_ending and "Traceback" not in ending.output
