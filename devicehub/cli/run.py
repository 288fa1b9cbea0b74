"""``devicehub run``: an unchanged program, and its children, with a device active."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import get_args

from devicehub import registry
from devicehub._core import routing


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "run",
        help="run an unchanged program on a device",
        usage="%(prog)s -d NAME [OPTIONS] (script.py | -m module | -- COMMAND) [ARGS]",
    )
    default = os.environ.get("DEVICEHUB_DEVICE")
    parser.add_argument("-d", "--device", default=default, required=not default, metavar="NAME")
    parser.add_argument(
        "--fallback",
        choices=get_args(routing.Policy),
        help="what happens when an operator has to run on the CPU (default: warn)",
    )
    parser.add_argument(
        "--missing-kernels",
        action="store_true",
        help="at exit, report the missing kernels that cost the most, and their signatures",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="a script, or -- and a command")
    parser.set_defaults(main=lambda args: _run(parser, args))


def hooked_environment(**variables: str) -> dict[str, str]:
    """An environment in which every Python process runs ``startup_hook`` first."""
    hook = str(Path(__file__).with_name("startup_hook"))
    paths = [p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p and p != hook]
    return {**os.environ, **variables, "PYTHONPATH": os.pathsep.join([hook, *paths])}


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    hooks = registry.load(args.device)
    if args.module:
        command = [sys.executable, "-m", *args.module, *args.program]
    elif args.program[:1] == ["--"]:
        command = args.program[1:]
    else:
        command = args.program and [sys.executable, *args.program]
    if not command:
        parser.error("give a script, -m and a module, or -- and a command")
    with registry.blaming(args.device, "devicehub_environment"):
        environment = hooked_environment(**hooks.devicehub_environment() or {})
    environment["DEVICEHUB_DEVICE"] = args.device
    if args.fallback:
        environment["DEVICEHUB_FALLBACK"] = args.fallback
    if args.missing_kernels:
        environment["DEVICEHUB_MISSING_KERNELS"] = "1"
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"devicehub: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
