"""Choosing between a CANN installation and the emulator, and loading the choice."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NamedTuple

from devicehub.isolation import in_another_process
from devicehub.plugin import ActivationError, Status
from devicehub_npu import emulate as emulator
from devicehub_npu import library

DEFAULT_HOMES = (Path("/usr/local/Ascend/cann"), Path("/usr/local/Ascend/ascend-toolkit/latest"))
DRIVER_NODE = Path("/dev/davinci_manager")
DRIVER_LIBRARY = "libascend_hal.so"
RUNTIME_LIBRARIES = ("libascendcl.so", "libacl_rt.so")

INSTALL_CANN = "Install CANN 8.5 or later with its operator package, and source its set_env.sh"
INSTALL_DRIVER = (
    "Install the Ascend driver and firmware (in a container, pass the /dev/davinci* devices and "
    "/usr/local/Ascend/driver through)"
)
FIND_DRIVER = "Add /usr/local/Ascend/driver/lib64/driver to LD_LIBRARY_PATH"
CHECK_DRIVER = "Check the driver with `npu-smi info`, and ASCEND_RT_VISIBLE_DEVICES"
FOR_A_CARD = "For a card, install its driver and CANN 8.5 or later, and source its set_env.sh."
BUILD_ALL = "Install devicehub again without -DDEVICEHUB_EMULATOR=ONLY in CMAKE_ARGS."
OR_EMULATE = "or pass emulate=True (DEVICEHUB_EMULATE=1) to use the emulator."


class Unusable(ActivationError):
    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"The npu device cannot start: {cause}. {remedy}")
        self.cause = cause
        self.remedy = remedy


class Runtime(NamedTuple):
    libraries: Path
    emulated: bool
    asked_for: bool = True


_loaded: Runtime | None = None


def _users_own(variable: str) -> str:
    """What an emulated parent supplied says nothing about this machine."""
    folder = os.environ.get(variable, "")
    return "" if emulator.is_supplied(folder) else folder


def find_cann() -> Path | None:
    """The ``lib64`` of the installation that the environment points to, sound or not."""
    if home := _users_own("ASCEND_HOME_PATH"):
        return Path(home, "lib64")
    searched = [Path(path) for path in os.environ.get("LD_LIBRARY_PATH", "").split(":") if path]
    for folder in searched:
        if any((folder / name).exists() for name in RUNTIME_LIBRARIES):
            return folder
    return next((home / "lib64" for home in DEFAULT_HOMES if home.exists()), None)


def switch(variable: str) -> bool | None:
    value = os.environ.get(variable, "")
    answers = {"": None, "1": True, "true": True, "0": False, "false": False}
    if value.lower() not in answers:
        raise Unusable(f"{variable} is {value!r}", "Set it to 1 or 0, or unset it.")
    return answers[value.lower()]


def _emulator(*, asked_for: bool) -> Runtime:
    try:
        return Runtime(emulator.installation() / "lib64", emulated=True, asked_for=asked_for)
    except RuntimeError as error:
        raise Unusable("there is no emulator", str(error)) from None


def _is_emulator(libraries: Path) -> bool:
    """The environment may point at the emulator, or at links to it."""
    package = Path(__file__).resolve().parent
    return any((libraries / name).resolve().is_relative_to(package) for name in RUNTIME_LIBRARIES)


def choose(emulate: bool | None) -> Runtime:
    """A sign of CANN or of a card rules the emulator out, so that it never hides a broken one."""
    if emulate is None:
        emulate = switch("DEVICEHUB_EMULATE")
    if emulate is False and emulator.is_in_place():
        raise Unusable("`devicehub emulate` has taken CANN's place", "Run without it.")
    if emulate or emulator.is_in_place():
        return _emulator(asked_for=True)
    if libraries := find_cann():
        return Runtime(libraries, emulated=_is_emulator(libraries))
    if DRIVER_NODE.exists():
        raise Unusable("there is an Ascend driver, but no CANN", f"{INSTALL_CANN}, {OR_EMULATE}")
    if emulate is False:
        raise Unusable("there is no CANN and no Ascend card", f"{INSTALL_CANN}, {OR_EMULATE}")
    return _emulator(asked_for=False)


def _driver_fault(runtime: Runtime, cause: str, remedy: str) -> Unusable:
    if not (runtime.emulated or DRIVER_NODE.exists()):
        cause, remedy = f"there is CANN, but no Ascend driver ({cause})", INSTALL_DRIVER
    return Unusable(cause, f"{remedy}, {OR_EMULATE}")


def _point_at(libraries: Path) -> None:
    """CANN finds its version and its kernels only through the variables that set_env.sh exports."""
    # lib64 lies in the installation's folder, or in one below it that is named for the processor.
    for home in libraries.parents[:2]:
        if (home / "share/info").is_dir():
            for variable, folder in {
                "ASCEND_HOME_PATH": home,
                "ASCEND_OPP_PATH": home / "opp",
            }.items():
                os.environ[variable] = _users_own(variable) or str(folder)
            return


def _supplied(runtime: Runtime) -> dict[str, str]:
    """The emulator's version files and npu-smi, where they hide nothing of a real installation."""
    if not runtime.emulated or emulator.is_in_place():
        return {}
    variables = {"PATH": os.pathsep.join([*emulator.path_without_tools(), emulator.tools()])}
    found = find_cann()
    if not (_users_own("ASCEND_HOME_PATH") or (found and not _is_emulator(found))):
        home = emulator.home_variables(os.environ.get(emulator.SETTINGS_VARIABLE, ""))
        variables |= {name: _users_own(name) or folder for name, folder in home.items()}
    return variables


def environment() -> dict[str, str]:
    """For `devicehub run`, whose command may look for CANN before it imports torch, or never."""
    try:
        return _supplied(choose(None))
    except Unusable:
        return {}  # The command reports this, if it uses the device.


def _open(runtime: Runtime) -> int:
    """Returns the number of cards."""
    if not library.PATH.exists():
        raise Unusable("this build has only `devicehub emulate`", BUILD_ALL)
    _point_at(runtime.libraries)
    try:
        library.load(runtime.libraries)
    except library.CannError as error:
        if DRIVER_LIBRARY in str(error):
            raise _driver_fault(runtime, str(error), FIND_DRIVER) from None
        raise Unusable(str(error), f"{INSTALL_CANN}, {OR_EMULATE}") from None
    try:
        cards = library.card_count()
    except library.CannError as error:
        raise _driver_fault(runtime, str(error), CHECK_DRIVER) from None
    # A scheduler may hide every card from a worker, which must still be able to import torch.
    if cards == 0 and "ASCEND_RT_VISIBLE_DEVICES" not in os.environ:
        raise _driver_fault(runtime, "CANN finds no card", CHECK_DRIVER)
    return cards


def load(emulate: bool | None) -> None:
    global _loaded
    if emulate not in (None, True, False):
        raise ActivationError(f"emulate must be True, False or None, not {emulate!r}.")
    if _loaded is None:
        runtime = choose(emulate)
        _open(runtime)
        os.environ.update(_supplied(runtime))
        _loaded = runtime
    elif emulate not in (None, _loaded.emulated):
        raise ActivationError(
            f"emulate={emulate} comes too late: pass it to the first use(), or set "
            "DEVICEHUB_EMULATE before the program starts."
        )


def is_emulated() -> bool:
    return bool(_loaded and _loaded.emulated)


def announce() -> None:
    if _loaded and not _loaded.asked_for:
        print("devicehub: no CANN or Ascend card was found; npu is emulated.", file=sys.stderr)


def _describe(runtime: Runtime) -> Status:
    cards = library.card_count() if _loaded else _open(runtime)
    if cards == 0:
        return Status(False, "ASCEND_RT_VISIBLE_DEVICES shows no card", CHECK_DRIVER)
    place = "emulated" if runtime.emulated else f"in {runtime.libraries.parent}"
    summary = f"{cards} card{'s' * (cards != 1)}, CANN {library.cann_version()}, {place}"
    remedy = "" if runtime.asked_for else f"There is no CANN and no Ascend driver. {FOR_A_CARD}"
    return Status(True, summary, remedy, emulated=runtime.emulated)


def status_in_this_process() -> Status:
    try:
        return _describe(_loaded or choose(None))
    except Unusable as error:
        return Status(False, error.cause, error.remedy)


def status() -> Status:
    """A library cannot be unloaded, so until one is chosen for good, a child process looks."""
    try:
        return status_in_this_process() if _loaded else in_another_process(status_in_this_process)
    except RuntimeError as error:
        return Status(False, f"loading CANN fails: {error}", f"{INSTALL_CANN}, {OR_EMULATE}")
