"""Watches a process that ``devicehub parity -- COMMAND`` has started, directly or not."""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
from pathlib import Path

from devicehub.parity.ranks.log import RankLog
from devicehub.parity.watching import watch


def watch_until_exit(folder: Path) -> None:
    """The folder has the keywords of ``watch``, and gets this process's findings."""
    device, options = pickle.loads((folder / "options").read_bytes())
    watching, log, process = contextlib.ExitStack(), RankLog(folder), os.getpid()
    report = watching.enter_context(watch(device, rank=log, **options))

    @atexit.register
    def finish() -> None:
        if os.getpid() == process:
            log.save(report, finished=False)
            watching.close()
            log.save(report, finished=True)
