"""The ``devicehub`` command."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import sys
from collections.abc import Sequence

from devicehub import registry
from devicehub.plugin import ActivationError

# Each offers add_command(commands), and imports torch only once its command runs.
COMMAND_MODULES = (
    "devicehub.doctor",
    "devicehub.launcher",
    "devicehub.parity.command",
    "devicehub.scaffold",
    "devicehub.suite.command",
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="devicehub", description="Plugin devices for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMAND_MODULES:
        importlib.import_module(module).add_command(commands)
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
