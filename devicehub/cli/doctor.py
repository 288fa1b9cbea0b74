"""``devicehub list`` and ``devicehub doctor``."""

from __future__ import annotations

import argparse
import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata

from devicehub import registry
from devicehub._core import activation
from devicehub.isolation import Child, ChildEnded, Parent

PATIENCE = 120


@dataclass(frozen=True)
class Diagnosis:
    step: str
    ok: bool
    text: str


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    commands.add_parser("list", help="show the plugins and their devices").set_defaults(main=_list)
    doctor = commands.add_parser("doctor", help="say why a plugin cannot start, and the remedy")
    doctor.add_argument("-d", "--device", metavar="NAME", help="check this plugin alone")
    doctor.add_argument(
        "--smoke", action="store_true", help="also check a little of everything against the CPU"
    )
    doctor.set_defaults(main=_doctor)


def _list(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.table import Table

    torch = _check_torch()
    table = Table("Plugin", "Package", "Status", "Devices", box=None)
    for plugin in registry.plugins():
        start = next(_try(plugin, smoke=False)) if torch.ok else torch
        state = _summary(plugin) if start.ok else "cannot start: see `devicehub doctor`"
        table.add_row(plugin.name, plugin.distribution, state, start.text if start.ok else "")
    Console(markup=False).print(table)
    return 0


def _doctor(args: argparse.Namespace) -> int:
    if args.device is not None and args.device not in registry.installed():
        registry.load(args.device)
    failed = False
    for diagnosis in _examine(args.device, args.smoke):
        print(
            f"{'ok  ' if diagnosis.ok else 'FAIL'} {diagnosis.step}: {diagnosis.text}", flush=True
        )
        failed |= not diagnosis.ok
    # Last, since it imports parts of torch that a plugin's process should not inherit.
    for problem in _disabled() if _check_torch().ok else ():
        print(f"warn torch: {problem}")
    for rival in metadata.entry_points(group="torch.backends"):
        if rival.name != "devicehub" and rival.dist:
            print(
                f"warn {rival.name}: {rival.dist.name} {rival.dist.version} is installed. `import "
                "torch` loads it, and it takes PyTorch's one plugin device slot. Call "
                "devicehub.use() before `import torch`, or start programs with `devicehub run`, or "
                f"`pip uninstall {rival.dist.name}`."
            )
    return int(failed)


def _examine(only: str | None, smoke: bool) -> Iterator[Diagnosis]:
    yield (torch := _check_torch())
    for plugin in registry.plugins() if torch.ok else ():
        if only not in (None, plugin.name):
            continue
        diagnoses = _try(plugin, smoke)
        start = next(diagnoses)
        if start.ok:
            cards = ", ".join(start.text.splitlines())
            text = f"{_summary(plugin)}; {cards}. {plugin.status.remedy}".strip()
            start = Diagnosis(plugin.name, True, text)
        yield start
        yield from diagnoses


def _check_torch() -> Diagnosis:
    """Imports it too, once for all the plugins."""
    try:
        with activation.no_other_backends():
            version = importlib.import_module("torch").__version__
    except Exception as error:
        built_for = activation.BUILT_FOR.read_text()
        remedy = f"`pip install --force-reinstall 'torch=={built_for}.*'`"
        return Diagnosis("torch", False, f"It cannot be imported ({_one_line(error)}): {remedy}.")
    mismatch = activation.torch_mismatch(version)
    return Diagnosis("torch", not mismatch, mismatch or version)


def _summary(plugin: registry.PluginInfo) -> str:
    summary = plugin.status.summary
    unsaid = plugin.status.emulated and "emulated" not in summary
    return f"{summary} (emulated)" if unsaid else summary


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _try(plugin: registry.PluginInfo, smoke: bool) -> Iterator[Diagnosis]:
    """Each plugin needs a process of its own, which also contains a crash or a hang."""
    if not plugin.available:
        cause = f"{plugin.status.summary.rstrip('.')}. {plugin.status.remedy}"
        yield Diagnosis(plugin.name, False, cause.strip())
        return
    child = Child(functools.partial(_take_steps, plugin.name, smoke), limit=PATIENCE)
    try:
        yield from child.messages()
    except ChildEnded as ending:
        step, remedy = child.step or (plugin.name, "")
        hung = f"It did not finish within {PATIENCE} seconds."
        cause = hung if ending.status is None else f"It ended the process: {ending.how}."
        yield Diagnosis(step, False, f"{cause} {remedy}".strip())


def _take_steps(name: str, smoke: bool, parent: Parent) -> None:
    def take(step: str, check: Callable[[], str], remedy: str = "") -> bool:
        parent.begin_step((step, remedy))
        try:
            diagnosis = Diagnosis(step, True, check())
        except Exception as error:
            diagnosis = Diagnosis(step, False, f"{_one_line(error)} {remedy}".strip())
        parent.send(diagnosis)
        return diagnosis.ok

    if take(name, lambda: _start_every_card(name)) and smoke:
        if not (problem := _disabled("The judge", "Parity")):
            from devicehub.cli.smoke import checks

            for check in checks(name):
                take(f"{name} {check.subject}", check.run, check.remedy)
        else:
            parent.send(Diagnosis(f"{name} smoke checks", False, problem[0]))
    parent.end_step()


def _disabled(*features: str) -> list[str]:
    """Why each of these features is disabled, or each of all, if it is."""
    from devicehub._torch import private

    return list(filter(None, map(private.problem, features or private.NEEDS)))


def _start_every_card(name: str) -> str:
    activation.use(name, fallback="allow")
    import torch

    module = getattr(torch, name)
    if not module.device_count():
        raise RuntimeError("It reports no card.")
    cards = []
    for card in range(module.device_count()):
        sent = torch.arange(64.0)
        if not torch.equal(sent.to(f"{name}:{card}").cpu(), sent):
            raise RuntimeError(f"Data came back changed from {name}:{card}.")
        cards.append(f"{name}:{card} {module.get_device_name(card)}")
    return "\n".join(cards)
