"""The ``devicehub`` command."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Sequence

from devicehub import registry
from devicehub.cli import doctor, new, parity, run, test
from devicehub.plugin import ActivationError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="devicehub", description="Plugin devices for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # Each imports torch only once its command runs.
    for module in (doctor, run, parity, new, test):
        module.add_command(commands)
    for name in registry.installed():
        # `doctor` reports a broken plugin; it must not take the other commands with it.
        with contextlib.suppress(ActivationError), registry.blaming(name, "devicehub_commands"):
            registry.load(name).devicehub_commands(commands=commands)
    args = parser.parse_args(argv)
    try:
        return int(args.main(args))
    except ActivationError as error:
        print(f"devicehub: {error}", file=sys.stderr)
        return 2
