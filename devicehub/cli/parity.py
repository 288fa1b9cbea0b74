"""``devicehub parity``: check a whole program, or a recording of one."""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import functools
import os
import pickle
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from devicehub import registry
from devicehub._core import activation
from devicehub.cli.run import hooked_environment
from devicehub.parity.calls import devices
from devicehub.parity.crashes.supervisor import passing_signals_to, supervise
from devicehub.parity.report import Report
from devicehub.parity.report.findings import ParityError
from devicehub.plugin import ActivationError

RIGHT, WRONG, INCOMPLETE = 0, 1, 2


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "parity",
        help="name the first wrong operator in a program",
        usage="%(prog)s [-d NAME] [OPTIONS] (script.py [ARGS] | -m module [ARGS] | -- COMMAND | "
        "--replay FILE | --diff FILE FILE)",
        epilog="The exit status is 0 if all is right, 1 for a divergence, and 2 if the program "
        "failed or nothing could be checked.",
    )
    add = parser.add_argument
    add(
        "-d",
        "--device",
        default=os.environ.get("DEVICEHUB_DEVICE"),
        metavar="NAME",
        help=f"a plugin or a torch device; {devices.NOT_A_PLUGIN}NAME skips a plugin of that name "
        "(default: whichever device the program uses)",
    )
    add("--sample", action="store_true", help="check one step in 64, and those after a spike")
    add("--sample-every", type=_positive, dest="sample", metavar="N", help="or one step in N")
    add("--steps", type=_window, metavar="A:B", help="check steps A to B, counted from 1")
    add("--rtol", type=_not_negative, help="with --atol, replaces the automatic judgement")
    add("--atol", type=_not_negative)
    add(
        "--precision",
        type=_precision,
        action="append",
        metavar="OP=BITS",
        help="mantissa bits that the device keeps of float32 inputs, as in aten::mm=10",
    )
    add(
        "--reference",
        default=registry.DEFAULT_REFERENCE,
        metavar="NAME",
        help="the plugin that supplies the reference (default: %(default)s)",
    )
    add(
        "--no-end-to-end",
        dest="end_to_end",
        action="store_false",
        help="do not also run the program on the CPU",
    )
    add(
        "--time-limit",
        type=_not_negative,
        metavar="SECONDS",
        help="report a call that takes longer as a hang, and end the program (default: 0, none)",
    )
    add("--record", type=_writable, metavar="FILE", help="keep a few calls of each signature")
    add("--record-limit", type=_not_negative, metavar="MB", help="its size limit (default: 190)")
    add("--replay", type=Path, metavar="FILE", help="check the device on a recording")
    add("--diff", type=Path, nargs=2, metavar="FILE", help="compare two reports from --json")
    add("--json", type=_writable, metavar="FILE", help="also write the report as JSON")
    add("--html", type=_writable, metavar="FILE", help="also write the report as one page")
    add(
        "--scripts",
        type=Path,
        default=Path("parity-scripts"),
        metavar="FOLDER",
        help="where reproducing scripts go (default: %(default)s)",
    )
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    add("program", nargs=argparse.REMAINDER, help="a script, or -- and a command")
    parser.set_defaults(main=lambda args: _main(parser, args))


def _not_negative(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a number of 0 or more")
    return float(text)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a number of 1 or more")
    return int(text)


def _window(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+):(\d+)", text)) or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a first and a last step, as in 700:710")
    return int(match[1]), int(match[2])


def _precision(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(\w+::[\w.]+)=([1-9]|1\d|2[0-3])", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not an operator and 1 to 23 bits")
    return match[1], int(match[2])


def _writable(text: str) -> Path:
    """Checked before the run, and absolute because the program may change directory."""
    path = Path(text).absolute()
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(f"cannot write the file {text}")
    return path


def _main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    program = [*(args.module or ()), *args.program]
    if bool(program) + bool(args.replay) + bool(args.diff) != 1 or program == ["--"]:
        parser.error("give a script, -m and a module, -- and a command, --replay or --diff")
    args.scripts = args.scripts.absolute()
    if args.diff or (program[:1] == ["--"] and not args.module):
        if program and (args.record or args.time_limit or not args.device):
            parser.error("a command needs -d, and does not go with --record or --time-limit")
        with _explaining_errors():
            return _diff(args) if args.diff else _check_command(args, program[1:])
        return INCOMPLETE
    if args.replay and (args.record or not args.device):
        parser.error("--replay needs -d, and does not go with --record")
    if program and not args.module and not os.path.exists(program[0]):
        parser.error(f"there is no script {program[0]}")
    del args.main  # The rest goes to another process.
    with _explaining_errors():
        ending = supervise(functools.partial(_check, args, program), args.time_limit)
        return ending if isinstance(ending, int) else _publish(args, ending, None)
    return INCOMPLETE


def _diff(args: argparse.Namespace) -> int:
    from devicehub.parity.report.diffing import print_difference

    return WRONG if print_difference(args.diff[0], args.diff[1], args.rtol) else RIGHT


def _check_command(args: argparse.Namespace, command: list[str]) -> int:
    name = devices.device_type(args.device)
    is_plugin = not args.device.startswith(devices.NOT_A_PLUGIN) and name in registry.installed()
    registry.load(args.reference)
    with tempfile.TemporaryDirectory(prefix="devicehub-parity-") as folder:
        options = _options(args) | {"sample": args.sample, "steps": args.steps}
        Path(folder, "options").write_bytes(pickle.dumps((name, options)))
        variables = {"DEVICEHUB_PARITY": folder, "DEVICEHUB_DEVICE": name if is_plugin else ""}
        with (
            subprocess.Popen(command, env=hooked_environment(**variables)) as child,
            passing_signals_to(child.pid),
        ):
            child.wait()
        with activation.no_other_backends():
            from devicehub.parity.ranks.joining import join

        report = join(Path(folder))
    if child.returncode:
        report.notes.append(f"The command ended with status {child.returncode}.")
    return _publish(args, report, bool(child.returncode))


def _options(args: argparse.Namespace) -> dict[str, Any]:
    precision = dict(args.precision or ())
    return {
        "rtol": args.rtol,
        "atol": args.atol,
        "precision": precision,
        "reference": args.reference,
    }


def _check(args: argparse.Namespace, program: list[str]) -> int:
    faulthandler.enable()
    with _explaining_errors():
        return _publish(args, *_run(args, program))
    return INCOMPLETE


@contextlib.contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except (ParityError, ActivationError, OSError) as error:
        print(f"devicehub: {error}", file=sys.stderr)


def _publish(args: argparse.Namespace, report: Report, failure: object) -> int:
    from devicehub.parity.report.rendering import print_report

    if args.json:
        report.save_json(args.json)
    if args.html:
        report.save_html(args.html)
    print_report(report)
    for divergence in report.divergences:
        if divergence.script:
            path = _save_script(args.scripts, divergence.op, divergence.script)
            print(f"To reproduce {divergence.op}: python {os.path.relpath(path)}")
    if not report.ok:
        return WRONG
    return INCOMPLETE if failure or not report.checked else RIGHT


def _run(args: argparse.Namespace, program: list[str]) -> tuple[Report, BaseException | None]:
    options = _options(args)
    if args.replay:
        from devicehub.parity.replaying import replay

        return replay(args.replay, args.device, **options), None
    device = devices.open_device(args.device) if args.device else None
    if device and devices.is_plugin(device):
        os.environ["DEVICEHUB_DEVICE"] = device.type
    from devicehub.parity.comparing import run_here
    from devicehub.parity.end_to_end.programs import ScriptProgram

    options |= {"sample": args.sample, "steps": args.steps, "record": args.record}
    if args.record_limit is not None:
        options["record_limit"] = int(args.record_limit * 1e6)
    job = ScriptProgram(program, is_module=bool(args.module))
    end_to_end = args.end_to_end and not (device and device.type == "cpu")
    report = run_here(job, device, options, end_to_end)
    if job.failure:
        traceback.print_exception(job.failure)
        report.notes.append(f"The program stopped early, with {job.failure!r}.")
    return report, job.failure


def _save_script(folder: Path, op: str, script: str) -> Path:
    """Never over a different file: the user may have edited an earlier script."""
    folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"\W+", "_", op)
    path, number = folder / f"{stem}.py", 1
    while path.exists() and path.read_bytes() != script.encode():
        number += 1
        path = folder / f"{stem}-{number}.py"
    path.write_text(script, "utf-8")
    return path
