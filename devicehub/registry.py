"""Finds installed plugins, and loads one at a time so that a broken one cannot hurt another."""

from __future__ import annotations

import contextlib
import difflib
import functools
import importlib
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from types import ModuleType, SimpleNamespace
from typing import Any

import pluggy

from devicehub import hookspecs
from devicehub.plugin import ActivationError, Status

HOOKS = [name for name in vars(hookspecs) if name.startswith("devicehub_")]
REQUIRED_HOOKS = ("devicehub_device", "devicehub_allocator")
#: The plugin whose ``devicehub_reference`` judges devices, unless the user chooses another.
DEFAULT_REFERENCE = "cpu_ref"


@dataclass(frozen=True)
class PluginInfo:
    name: str
    distribution: str
    status: Status

    @property
    def available(self) -> bool:
        return self.status.available


@functools.cache
def _scan(path: tuple[str, ...]) -> metadata.EntryPoints:
    """It reads every installed package, so it is done once for each ``sys.path``."""
    return metadata.entry_points(group="devicehub")


def _entry_points() -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in _scan(tuple(sys.path))}


def installed() -> list[str]:
    """The names of all installed plugins; loads none."""
    return sorted(_entry_points())


def _suggestion(word: str, choices: list[str]) -> str:
    return "".join(f" Did you mean {c!r}?" for c in difflib.get_close_matches(word, choices, n=1))


@contextlib.contextmanager
def blaming(name: str, step: str) -> Iterator[None]:
    """Turn a plugin's own exception into an error that names the plugin and what it was doing."""
    try:
        yield
    except ActivationError:
        raise
    except Exception as error:
        raise ActivationError(
            f"The plugin {name!r} is broken: {step} raised {type(error).__name__}: {error}. "
            "Reinstall or fix its package."
        ) from error


@contextlib.contextmanager
def _without_torch(name: str) -> Iterator[None]:
    """Importing torch would activate a device, or another backend, in the middle of loading."""
    loader = threading.get_ident()

    def find_spec(module: str, *_: object) -> None:
        if module == "torch" and threading.get_ident() == loader:
            raise ActivationError(
                f"The plugin {name!r} imports torch as it loads: move that import, or that of the "
                "module with the kernels, into the hooks that need it."
            )

    guard: Any = SimpleNamespace(find_spec=find_spec)
    sys.meta_path.insert(0, guard)
    try:
        yield
    finally:
        sys.meta_path.remove(guard)


def _refuse_bare_folder(name: str, module: ModuleType) -> None:
    """Python looks in ``sys.path`` before it asks an editable install, and takes any folder."""
    if hasattr(module, "__path__") and not getattr(module, "__file__", None):
        raise ActivationError(
            f"The plugin {name!r} has no hooks, because Python imported the folder "
            f"{', '.join(module.__path__)} as {module.__name__!r}: with no __init__.py, it is an "
            "empty namespace package. If it hides the plugin's module, rename the folder or run "
            "from elsewhere."
        )


@functools.cache
def load(name: str) -> pluggy.HookRelay:
    """The hooks of one plugin, checked but not called."""
    if name not in _entry_points():
        _scan.cache_clear()  # it may have been installed since, as in a notebook
    entries = _entry_points()
    if name not in entries:
        raise ActivationError(
            f"No plugin is named {name!r}; installed are: {', '.join(sorted(entries))}."
            f"{_suggestion(str(name), list(entries))} Use one of these, or install its package."
        )
    rivals = {entry.value for entry in _scan(tuple(sys.path)).select(name=name)}
    if len(rivals) > 1:
        raise ActivationError(
            f"Several plugins are named {name!r} ({', '.join(sorted(rivals))}): uninstall one."
        )
    manager = pluggy.PluginManager("devicehub")
    manager.add_hookspecs(hookspecs)
    with blaming(name, f"loading {entries[name].value}"), _without_torch(name):
        module = importlib.import_module(entries[name].module)
        _refuse_bare_folder(name, module)
        plugin = entries[name].load()
        manager.register(plugin, name)

    implemented = [hook for hook, caller in vars(manager.hook).items() if caller.get_hookimpls()]
    for hook in implemented:
        if hook not in HOOKS:
            raise ActivationError(
                f"The plugin {name!r} implements {hook}, which is not a hook."
                f"{_suggestion(hook, HOOKS)} devicehub.hookspecs lists them all."
            )
    for hook in HOOKS:
        if hook not in implemented and hasattr(plugin, hook):
            raise ActivationError(
                f"The plugin {name!r} defines {hook}, which would never be called: mark it with "
                "@devicehub.plugin.hookimpl."
            )
    for hook in REQUIRED_HOOKS:
        if hook not in implemented:
            raise ActivationError(
                f"The plugin {name!r} lacks the hook {hook}: define it in {module!r}, marked with "
                "@devicehub.plugin.hookimpl."
            )
    return manager.hook


def status(name: str) -> Status:
    try:
        with blaming(name, "devicehub_status"):
            return load(name).devicehub_status() or Status(True, "installed")
    except ActivationError as error:
        return Status(False, str(error))


def plugins() -> list[PluginInfo]:
    """What is installed and whether it can run here. Activates nothing."""
    return [
        PluginInfo(
            name, f"{entry.dist.name} {entry.dist.version}" if entry.dist else "", status(name)
        )
        for name, entry in sorted(_entry_points().items())
    ]
