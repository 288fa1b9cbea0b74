"""Whether the plugin may launch from a second thread. ``csrc/launch_queue.cpp`` has the thread."""

from __future__ import annotations

import enum
import os

from devicehub_npu import emulate, library, runtime


class Policy(enum.IntEnum):
    NEVER = 0
    IF_SLOW = 1
    ALWAYS = 2


def _has_free_core() -> bool:
    if runtime.is_emulated() and emulate.computes():
        return False  # the host's cores are the card's
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    cores = len(os.sched_getaffinity(0))
    # Ranks that are bound to cores share none of those.
    sharing = int(ranks) if ranks.isdecimal() and cores == os.cpu_count() else 1
    return cores >= 2 * sharing


def policy() -> Policy:
    queue = os.environ.get("TASK_QUEUE_ENABLE")
    if queue == "0" or os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1":
        return Policy.NEVER
    if queue in ("1", "2"):
        return Policy.ALWAYS
    return Policy.IF_SLOW if _has_free_core() else Policy.NEVER


def configure() -> None:
    library.set_launch_policy(policy())
