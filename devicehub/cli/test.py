"""``devicehub test``."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from devicehub import registry
from devicehub._core import activation
from devicehub.suite.report.results import Report
from devicehub.suite.selection import DTYPES, Selection, UsageError

MOST_DEFAULT_WORKERS = 8
INTERRUPTED = 130


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "test",
        help="run the shared suite on a device",
        description="Test a device against the CPU. The status is 1 if any case fails.",
    )
    parser.set_defaults(main=main)
    parser.add_argument("-d", "--device", metavar="NAME", help="default: $DEVICEHUB_DEVICE")
    extent = parser.add_mutually_exclusive_group()
    for sampling, meaning in (
        ("brief", "a part of the quick run; the default if the device compiles each new shape"),
        ("quick", "a few samples for each check; otherwise the default"),
        ("full", "every sample, and in float32 every check of every sample"),
        ("exhaustive", "every check of every sample in every dtype; meant for use with --op"),
    ):
        extent.add_argument(
            f"--{sampling}", action="store_const", const=sampling, dest="sampling", help=meaning
        )

    def narrow(option: str, meaning: str, metavar: str, **more: Any) -> None:
        parser.add_argument(
            option, nargs="+", action="extend", default=[], metavar=metavar, help=meaning, **more
        )

    narrow("--op", "such as aten::mm, nn.functional.gelu, nn.LSTM or 'runtime.*'", "NAME")
    narrow("--dtype", ", ".join(DTYPES), "DTYPE", choices=DTYPES)
    narrow("--check", "such as forward, error or 'out*'", "CHECK")
    narrow("--case", "exactly these cases, as a failure names them", "CASE")
    parser.add_argument(
        "--compiled", action="store_true", help="test the plugin's compiler, and not its kernels"
    )
    parser.add_argument("--failed", type=Path, metavar="FILE", help="the failures in a --json file")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report here")
    parser.add_argument("-q", "--quiet", action="store_true", help="leave out the table")
    parser.add_argument(
        "-j",
        "--workers",
        type=int,
        default=min(len(os.sched_getaffinity(0)), MOST_DEFAULT_WORKERS),
        metavar="N",
        help="processes (default: %(default)s)",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=60.0,
        metavar="SECONDS",
        help="when a case counts as hung (default: %(default)g)",
    )
    parser.add_argument(
        "--reference",
        default=registry.DEFAULT_REFERENCE,
        metavar="NAME",
        help="the plugin that supplies the reference (default: %(default)s)",
    )
    parser.add_argument(
        "--require-hardware",
        action="store_true",
        help="refuse an emulated device, and write a report to send to the plugin's authors",
    )


def main(args: argparse.Namespace) -> int:
    try:
        return _test(args)
    except UsageError as error:
        print(f"devicehub: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED


def _selection(args: argparse.Namespace) -> Selection:
    if wrong := [case for case in args.case if case.count("/") != 3]:
        raise UsageError(f"The case {wrong[0]} is not named subject/dtype/check/sample.")
    cases = set(args.case)
    if args.failed:
        cases |= {failure.case for failure in Report.load(args.failed).unexpected}
        if not cases:
            raise UsageError(f"{args.failed} holds no failures.")
    dtypes = tuple(dict.fromkeys(args.dtype))
    chosen = tuple(args.op), dtypes, tuple(args.check), frozenset(cases) or None
    return Selection(args.sampling or "quick", *chosen, compiled=args.compiled)


def _test(args: argparse.Namespace) -> int:
    from rich.console import Console

    from devicehub.suite.report import rendering

    if not (args.workers > 0 and args.timeout > 0):
        raise UsageError("--workers and --timeout must be more than 0.")
    selection, file = _selection(args), args.json
    name = args.device or os.environ.get("DEVICEHUB_DEVICE")
    if args.require_hardware and name:
        if (status := registry.status(name)).emulated:
            raise UsageError(f"--require-hardware: {name} is emulated here ({status.summary}).")
        file = file or Path(f"devicehub-{name}-report.json")
    if file and (file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK)):
        raise UsageError(f"Cannot write the report to {file}.")

    activation.use(name, fallback="allow")
    plugin = activation.active()
    assert plugin is not None
    from devicehub.suite.run.runner import run

    if not args.sampling:
        selection = selection.by_default(plugin.conformance.compiles_each_shape)
    report = run(plugin, selection, args.reference, args.workers, args.timeout)
    if file:
        report.save(file)
    console = Console(width=None if sys.stdout.isatty() else 200)
    if not args.quiet:
        rendering.print_table(report, console)
    rendering.print_failures(report, console)
    print(*rendering.summary(report), sep="\n")
    if args.require_hardware:
        print(f"Please send {file} to the plugin's authors, whether or not anything failed.")
    return INTERRUPTED if report.interrupted else int(bool(report.unexpected))
