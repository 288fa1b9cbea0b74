"""`devicehub emulate`: run a command with the emulator in CANN's place. Imports no torch."""

import argparse
import mmap
import os
import re
import sys
from importlib import metadata
from pathlib import Path

import devicehub

SETTINGS_VARIABLE = "DEVICEHUB_EMULATOR"

_ROOT = Path(__file__).resolve().parent / "emulated_cann"
#: As in the emulator's faults.cpp, which the command line does not load. A test compares them.
FAULT_KINDS = ("call", "allocation", "copy", "launch", "sync", "release", "kernel", "card")
_RELEASES = ("8.5", "9.0", "9.1")
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def installation() -> Path:
    """The root of the emulated CANN, which has its libraries in lib64/."""
    if not (_ROOT / "lib64" / "libascendcl.so").is_file():
        raise RuntimeError(
            "This devicehub was built without the CANN emulator: "
            "install it again without -DDEVICEHUB_EMULATOR=OFF in CMAKE_ARGS."
        )
    return _ROOT


def is_in_place() -> bool:
    """Whether this process runs under `devicehub emulate`."""
    return os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)[0] == str(_ROOT / "lib64")


def is_supplied(folder: str) -> bool:
    """Whether a variable's folder is this emulator's, or that of another copy of devicehub."""
    return _ROOT.name in Path(folder).parts[-3:]


def _setting(settings: str, name: str) -> str | None:
    pairs = (each.partition("=")[::2] for each in re.findall(r"(?:[^,]|,,)+", settings))
    return dict(pairs).get(name)


def computes() -> bool:
    """Whether the emulator's kernels are real ones in this process."""
    return _setting(os.environ.get(SETTINGS_VARIABLE, ""), "kernels") in (None, "real")


def home_variables(settings: str) -> dict[str, str]:
    """What CANN's set_env.sh exports, for the release that the settings pose as."""
    release = _setting(settings, "cann")
    home = installation() / (release if release and release in _RELEASES else _RELEASES[-1])
    return {"ASCEND_HOME_PATH": str(home), "ASCEND_OPP_PATH": str(home / "opp")}


def tools() -> str:
    """The folder of npu-smi."""
    return str(installation() / "bin")


def path_without_tools() -> list[str]:
    return [folder for folder in os.get_exec_path() if not is_supplied(folder)]


def environment(**settings: object) -> dict[str, str]:
    """This process's environment, for a child that is to find the emulator as its CANN.

    The settings are those of `devicehub emulate`, and follow any that are set already.
    """
    variables = dict(os.environ)
    # Through this, torch_npu would mix a real installation's operators with our runtime.
    variables.pop("ASCEND_CUSTOM_OPP_PATH", None)
    variables["PATH"] = os.pathsep.join([tools(), *path_without_tools()])
    search = [str(installation() / "lib64"), variables.get("LD_LIBRARY_PATH")]
    variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, search))
    # An empty entry of a path that is set means the working directory.
    modules = variables["PYTHONPATH"].split(os.pathsep) if variables.get("PYTHONPATH") else []
    others = [folder for folder in modules if not is_supplied(folder)]
    variables["PYTHONPATH"] = os.pathsep.join([str(installation() / "python"), *others])
    given = [
        f"{name}={value}".replace(",", ",,")
        for name, value in settings.items()
        if value is not None
    ]
    variables[SETTINGS_VARIABLE] = ",".join(
        filter(None, [variables.get(SETTINGS_VARIABLE), *given])
    )
    return variables | home_variables(variables[SETTINGS_VARIABLE])


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?", text.lower())
    size = int(float(match[1]) * _UNITS[match[2]]) if match else 0
    if not 0 < size <= 64 * _UNITS["t"]:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size up to 64T, such as 512M or 32G")
    return size


def _seed(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) >= 1 << 32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number below 2**32")
    return int(text)


def _fault(text: str) -> str:
    if not re.fullmatch(rf"({'|'.join(FAULT_KINDS)}|(acl|Hccl)\w+):[1-9]\d{{0,17}}\+?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not KIND:N, such as allocation:3")
    return text


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "run any command with the emulator in CANN's place"
    parser = commands.add_parser("emulate", help=summary, description=summary)
    parser.add_argument(
        "--cards", type=int, choices=range(17), metavar="N", help="0 to 16 (default: 2)"
    )
    parser.add_argument("--memory", type=_size, metavar="SIZE", help="of each card (default: 32G)")
    parser.add_argument(
        "--kernels",
        choices=["real", "null", "costed"],
        help="null computes nothing; costed also spends a card's host time (default: real)",
    )
    parser.add_argument("--cann", choices=_RELEASES, help="the release to pose as (default: 9.1)")
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="write a JSON line for each CANN call"
    )
    parser.add_argument(
        "--sanitize",
        action="store_true",
        help="delay streams at random, and make races, use after free and overruns errors",
    )
    parser.add_argument(
        "--seed", type=_seed, metavar="N", help="of the delays under --sanitize (default: 0)"
    )
    parser.add_argument(
        "--fail",
        type=_fault,
        metavar="KIND:N",
        help=f"make the Nth of a kind fail, or with N+ all from the Nth: {', '.join(FAULT_KINDS)}, "
        "or a CANN function's name",
    )
    parser.add_argument("program", nargs="+", metavar="COMMAND", help="put -- before it")
    parser.set_defaults(main=main)


def _pybind11_abi(library: Path) -> bytes | None:
    if not library.is_file():
        return None
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        match = re.search(rb"__pybind11_internals_v\d+", content)
        return match and match[0]


def _obstacle() -> str | None:
    """Why torch_npu will fail in this Python, where its own message would not say."""
    try:
        torch, wheel = metadata.distribution("torch"), metadata.distribution("torch_npu")
        built_for = Path(devicehub.__file__).with_name("built_for_torch.txt").read_text()
    except (metadata.PackageNotFoundError, FileNotFoundError):
        return None
    if not torch.version.startswith(f"{built_for}."):
        return (
            f"the emulator was built for torch {built_for}, but torch {torch.version} "
            "is installed. Build devicehub again: docs/install.md says how."
        )
    libraries = Path(str(torch.locate_file("torch/lib")))
    if wheel.version.startswith("2.14.") and (libraries / "libc10_cuda.so").exists():
        return (
            f"torch_npu {wheel.version} aborts on import beside a CUDA build of torch, since both "
            "register the allocator setting pinned_reserve_segment_size_mb. "
            "Install PyTorch's own CPU build."
        )
    # Only conda-forge's torch has links here. Reading the libraries takes too long to do for all.
    if (bindings := libraries / "libtorch_python.so").is_symlink():
        theirs = _pybind11_abi(Path(str(wheel.locate_file("torch_npu/lib/libtorch_npu.so"))))
        if theirs not in (None, _pybind11_abi(bindings)):
            return (
                f"torch_npu {wheel.version} crashes on import beside this build of torch, which "
                "was made with another pybind11. Install PyTorch's own CPU build."
            )
    return None


def main(args: argparse.Namespace) -> int:
    """Becomes the command, so that its signals and exit status are the caller's."""
    if args.sanitize and args.kernels in ("null", "costed"):
        print("devicehub emulate: --sanitize needs --kernels real", file=sys.stderr)
        return 2
    try:
        variables = environment(
            cards=args.cards,
            memory=args.memory,
            kernels=args.kernels,
            cann=args.cann,
            trace=args.trace and args.trace.resolve(),
            sanitize=1 if args.sanitize else None,
            seed=args.seed,
            fail=args.fail,
        )
        if args.trace:
            args.trace.write_bytes(b"")
    except (OSError, RuntimeError) as error:
        print(f"devicehub emulate: {error}", file=sys.stderr)
        return 1
    # No error, since the command may be another Python, or none.
    if obstacle := _obstacle():
        print(f"devicehub emulate: warning: {obstacle}", file=sys.stderr, flush=True)
    try:
        os.execvpe(args.program[0], args.program, variables)
    except OSError as error:
        print(f"devicehub emulate: cannot run {args.program[0]}: {error.strerror}", file=sys.stderr)
        return 127
