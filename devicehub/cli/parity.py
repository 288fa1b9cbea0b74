"""``devicehub parity``: check a whole program, or a recording of one."""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import functools
import os
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from devicehub import registry
from devicehub.parity.calls import devices
from devicehub.parity.crashes.supervisor import supervise
from devicehub.parity.report import Report
from devicehub.parity.report.findings import ParityError
from devicehub.plugin import ActivationError

RIGHT, WRONG, INCOMPLETE = 0, 1, 2


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "parity",
        help="name the first wrong operator in a program",
        usage="%(prog)s [-d NAME] [OPTIONS] (script.py [ARGS] | -m module [ARGS] | --replay FILE)",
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
    add("--sample", action="store_true", help="check ever fewer calls of a repeated signature")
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
    add("program", nargs=argparse.REMAINDER, help="a script and its arguments")
    parser.set_defaults(main=lambda args: _main(parser, args))


def _not_negative(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a number of 0 or more")
    return float(text)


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
    if bool(program) == bool(args.replay):
        parser.error("give a script, -m and a module, or --replay and a file")
    if args.replay and (args.record or not args.device):
        parser.error("--replay needs -d, and does not go with --record")
    if program and not args.module and not os.path.exists(program[0]):
        parser.error(f"there is no script {program[0]}")
    del args.main  # The rest goes to another process.
    args.scripts = args.scripts.absolute()
    with _explaining_errors():
        ending = supervise(functools.partial(_check, args, program), args.time_limit)
        return ending if isinstance(ending, int) else _publish(args, ending, None)
    return INCOMPLETE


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


def _publish(args: argparse.Namespace, report: Report, failure: BaseException | None) -> int:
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
    options = {"rtol": args.rtol, "atol": args.atol, "precision": dict(args.precision or ())}
    options["reference"] = args.reference
    if args.replay:
        from devicehub.parity.replaying import replay

        return replay(args.replay, args.device, **options), None
    device = devices.open_device(args.device) if args.device else None
    if device and devices.is_plugin(device):
        os.environ["DEVICEHUB_DEVICE"] = device.type
    from devicehub.parity.comparing import run_here
    from devicehub.parity.end_to_end.programs import ScriptProgram

    options |= {"sample": args.sample, "record": args.record}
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
