"""Runs a program in a process of its own: torch has room for one plugin, and libraries see it."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import io
import marshal
import os
import pickle
import sys
import types
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import cloudpickle  # type: ignore[import-untyped]

from devicehub._core import activation
from devicehub.isolation import ChildEnded, in_another_process
from devicehub.parity.calls import devices
from devicehub.parity.report import Report
from devicehub.parity.report.findings import ParityError
from devicehub.plugin import ActivationError

if TYPE_CHECKING:
    from devicehub.parity.end_to_end.programs import Program
    from devicehub.parity.run_log import RunLog


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle drops the file's name.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def run_in_worker(
    program: Program, device: str, options: Mapping[str, Any], absent: str = "", **log: Any
) -> tuple[Report, RunLog]:
    """``absent`` names a device that the program may ask for, and is to get the CPU for.

    The other keywords are fields of the run's log.
    """
    environment = {k: v for k, v in os.environ.items() if k != "DEVICEHUB_DEVICE"}
    if device == "cpu":
        environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    plugin = activation.active()
    offered = str(plugin.hooks.devicehub_packages()) if plugin else None
    path = [entry for entry in sys.path if entry != offered]
    work = io.BytesIO()
    try:
        with _unimportable_modules_by_value():
            _Pickler(work).dump((program, dict(options)))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise ParityError(f"The work cannot be sent to another process: {error}") from error
    try:
        run = functools.partial(_run, work.getvalue(), device, absent, log)
        return in_another_process(run, environment=environment, path=path)
    except ChildEnded as ending:
        output = "\n".join(ending.output.splitlines()[-6:])
        raise ParityError(
            f"The run on {device} failed with status {ending.status}:\n{output}"
        ) from None


@contextlib.contextmanager
def _unimportable_modules_by_value() -> Iterator[None]:
    """A module that was loaded straight from a file, as pytest may, cannot be sent by name."""
    from devicehub.parity.calls.sites import owner

    def importable(name: str, file: str) -> bool:
        path: Any = None
        for part in name.split("."):
            spec = importlib.machinery.PathFinder.find_spec(part, path)
            if spec is None:
                return False
            path = list(spec.submodule_search_locations or ())
        return bool(spec and spec.origin == file)

    modules = {
        module
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and os.path.isabs(file)
        and module.__name__ == name != "__main__"
        and owner(file) == "user"
        and not importable(name, file)
    }
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _run(work: bytes, device: str, absent: str, fields: dict[str, Any]) -> tuple[Report, RunLog]:
    try:
        target = devices.open_device(device)
    except (ParityError, ActivationError) as error:
        sys.exit(str(error))
    from devicehub._torch.cpu_baseline import cpu_in_place_of
    from devicehub.parity.run_log import RunLog

    with cpu_in_place_of(absent) if target.type == "cpu" else contextlib.nullcontext():
        program, options = pickle.loads(work)
        log = RunLog(devices.label(target), program.origin, **fields)
        report = program.run(target, options, log)
    if program.failure:
        raise program.failure
    return report, log
