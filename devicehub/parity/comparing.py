"""``compare()``: a function or module on a device, call by call and end to end."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from devicehub._core import activation
from devicehub.parity.calls.devices import bits_now, device_type, label
from devicehub.parity.end_to_end.drift import compare_runs
from devicehub.parity.end_to_end.programs import FunctionProgram, Program
from devicehub.parity.end_to_end.workers import run_in_worker
from devicehub.parity.report import Report
from devicehub.parity.report.findings import ParityError
from devicehub.parity.run_log import RunLog
from devicehub.registry import DEFAULT_REFERENCE


def compare(
    function: Callable[..., Any],
    /,
    *args: Any,
    devices: Sequence[torch.device | str] | None = None,
    backward: bool = False,
    end_to_end: bool = True,
    compiled: bool | Mapping[str, Any] = False,
    sample: bool | int = False,
    rtol: float | None = None,
    atol: float | None = None,
    precision: Mapping[str, int] | None = None,
    reference: str = DEFAULT_REFERENCE,
    record: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> Report:
    """Run ``function(*args, **kwargs)`` on the active device, and check it against the reference.

    Tensors and modules, ``function`` among them, are given on the CPU and copied to the device.
    With ``devices=(baseline, other)`` each of the two runs in a worker process. ``backward`` adds a
    backward pass from the result. ``compiled``, which is True or the keywords of ``torch.compile``,
    holds the compiled function to the eager one, in place of a run on the CPU. The other keywords
    are those of ``watch``.
    """
    if not callable(function):
        raise TypeError(f"compare() needs a function or a module, not {type(function).__name__}.")
    program = FunctionProgram(function, args, kwargs, backward)
    options: dict[str, Any] = {"sample": sample, "rtol": rtol, "atol": atol, "precision": precision}
    options["reference"] = reference
    if compiled is not False:
        if devices is not None:
            raise ValueError("compiled compares two runs on the active device, so drop devices.")
        compiling = {} if compiled is True else compiled
        return _against_compiled(program, {**options, "record": record}, compiling)
    if devices is None:
        return run_here(program, _active_device(), {**options, "record": record}, end_to_end)
    if isinstance(devices, str) or len(devices) != 2:
        raise ValueError(f'devices must be a pair such as ("cpu", "cuda"), not {devices!r}.')
    first, second = map(str, devices)
    earlier, baseline = run_in_worker(program, first, options, device_type(second))
    noisy = _noisy_run(program, first, options, device_type(second), {}) if end_to_end else None
    report, run = run_in_worker(program, second, {**options, "record": record}, device_type(first))
    if end_to_end:
        report.end_to_end = compare_runs(run, baseline, noisy)
    return _joined(earlier, report)


def _noisy_run(
    program: Program, device: str, options: Mapping[str, Any], absent: str, bits: Mapping[str, int]
) -> RunLog | None:
    """None if the program does not survive the noise, as when it asserts an exact value."""
    log = {"noise": {**bits, **(options.get("precision") or {})}, "is_baseline": True}
    with contextlib.suppress(ParityError):
        return run_in_worker(program, device, _schedule(options), absent, **log)[1]
    return None


def _schedule(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in ("sample", "steps") if key in options}


def _against_compiled(
    program: FunctionProgram, options: Mapping[str, Any], compiling: Mapping[str, Any]
) -> Report:
    """The eager run is checked call by call, and the compiled one is held to its results."""
    device = _active_device()
    module, name = torch.get_device_module(device), label(device)
    eager = RunLog(f"{name}, eager", shares_draws=False)
    noisy = RunLog(name, noise=bits_now(device), shares_draws=False)
    compiled, state = RunLog(f"{name}, compiled"), module.get_rng_state()
    report = program.run(device, options, eager)
    module.set_rng_state(state)
    program.run(device, {}, noisy)
    module.set_rng_state(state)
    results, checked = program.run_compiled(device, compiling, {**options, "record": None})
    compiled.note_results("", results)
    compiled.lines = eager.lines
    if checked.calls:
        report = replace(_joined(report, checked), device=checked.device)
    report.end_to_end = compare_runs(compiled, eager, noisy)
    return report


def _active_device() -> torch.device:
    plugin = activation.active()
    device = torch.device(plugin.name) if plugin else torch.accelerator.current_accelerator(True)
    if device is None:
        raise ParityError(
            "There is no device to compare: call devicehub.use() first, or pass devices=(a, b)."
        )
    return device


def run_here(
    program: Program, device: torch.device | None, options: Mapping[str, Any], end_to_end: bool
) -> Report:
    """Check the program in this process, beside a run on the CPU in a clean one.

    The CPU goes first, so that any files that the program writes are left as the device wrote them.
    """
    baseline = noisy = problem = None
    if end_to_end:
        absent = device or torch.accelerator.current_accelerator()
        name, bits = (absent.type, bits_now(absent)) if absent else ("", {})
        try:
            _, baseline = run_in_worker(program, "cpu", _schedule(options), name, is_baseline=True)
            noisy = _noisy_run(program, "cpu", options, name, bits)
        except ParityError as error:
            baseline, problem = None, f"Not compared end to end. {error}"
    log = RunLog(label(device) if device else "the device", program.origin) if baseline else None
    report = program.run(device, options, log)
    if problem:
        report.notes.append(problem)
    elif log and baseline and not program.failure:
        report.end_to_end = compare_runs(log, baseline, noisy)
    return report


def _joined(first: Report, second: Report) -> Report:
    """Both devices' findings, with the second's calls numbered on from the first's."""
    if not first.calls:
        return second
    for divergence in second.divergences:
        divergence.index += first.calls
    for point in second.points:
        first.plot(replace(point, index=point.index + first.calls))
    return replace(
        first,
        device=" and ".join(filter(None, (first.device, second.device))),
        calls=first.calls + second.calls,
        checked=first.checked + second.checked,
        divergences=first.divergences + second.divergences,
        fallbacks=first.fallbacks + second.fallbacks,
        unchecked=first.unchecked + second.unchecked,
        first_nan=first.first_nan or second.first_nan,
        first_infinity=first.first_infinity or second.first_infinity,
        end_to_end=second.end_to_end,
        steps=second.steps,
        notes=first.notes + second.notes,
    )
