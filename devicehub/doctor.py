"""``devicehub list`` and ``devicehub doctor``."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import metadata

from devicehub import activation, registry


@dataclass(frozen=True)
class Trial:
    """The outcome of really starting a plugin."""

    cards: list[str] = field(default_factory=list)
    problem: str = ""


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    commands.add_parser("list", help="show the plugins and their devices").set_defaults(main=_list)
    doctor = commands.add_parser("doctor", help="say why a plugin cannot start, and the remedy")
    doctor.add_argument("-d", "--device", metavar="NAME", help="check this plugin alone")
    doctor.set_defaults(main=_doctor)


def _try(plugin: registry.PluginInfo) -> Trial:
    """Each plugin needs a process of its own, which also contains a crash."""
    if not plugin.available:
        return Trial(problem=f"{plugin.status.summary} {plugin.status.remedy}".strip())
    command = [sys.executable, "-m", __name__, plugin.name]
    try:
        run = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    except subprocess.TimeoutExpired as error:
        return Trial(problem=f"It did not start within {error.timeout:.0f} seconds.")
    if run.returncode:
        cause = run.stderr.strip().splitlines()[-1:] or [f"It died with status {run.returncode}."]
        return Trial(problem=cause[0])
    return Trial(cards=json.loads(run.stdout.splitlines()[-1]))


def _trials(only: str | None = None) -> list[tuple[registry.PluginInfo, Trial]]:
    if only is not None and only not in registry.installed():
        registry.load(only)
    plugins = [plugin for plugin in registry.plugins() if only in (None, plugin.name)]
    with ThreadPoolExecutor() as pool:
        return list(zip(plugins, pool.map(_try, plugins), strict=True))


def _summary(plugin: registry.PluginInfo) -> str:
    summary = plugin.status.summary
    unsaid = plugin.status.emulated and "emulated" not in summary
    return f"{summary} (emulated)" if unsaid else summary


def _list(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.table import Table

    table = Table("Plugin", "Package", "Status", "Devices", box=None)
    for plugin, trial in _trials():
        state = "cannot start: see `devicehub doctor`" if trial.problem else _summary(plugin)
        table.add_row(plugin.name, plugin.distribution, state, "\n".join(trial.cards))
    Console(markup=False).print(table)
    return 0


def _doctor(args: argparse.Namespace) -> int:
    version = metadata.version("torch")
    if mismatch := activation.torch_mismatch(version):
        print(f"FAIL torch: {mismatch}")
        return 1
    print(f"ok   torch: {version}")
    trials = _trials(args.device)
    for plugin, trial in trials:
        if trial.problem:
            print(f"FAIL {plugin.name}: {trial.problem}")
        else:
            print(f"ok   {plugin.name}: {_summary(plugin)}; {', '.join(trial.cards)}")
    return int(any(trial.problem for _, trial in trials))


def _start_every_card(name: str) -> list[str]:
    activation.use(name, fallback="allow")
    import torch

    module = getattr(torch, name)
    if not module.device_count():
        sys.exit("It reports no card.")
    cards = []
    for card in range(module.device_count()):
        sent = torch.arange(64.0)
        if not torch.equal(sent.to(f"{name}:{card}").cpu(), sent):
            sys.exit(f"Data came back changed from {name}:{card}.")
        cards.append(f"{name}:{card} {module.get_device_name(card)}")
    return cards


if __name__ == "__main__":
    try:
        print(json.dumps(_start_every_card(sys.argv[1])))
    except RuntimeError as error:
        sys.exit(" ".join(str(error).split()))
