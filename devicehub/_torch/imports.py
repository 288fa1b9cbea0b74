"""Acting on another package's module, whether it is imported before activation or after."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

Execute = Callable[[ModuleType], None]
Wrapper = Callable[[Execute, ModuleType], None]


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.wrappers: dict[str, Wrapper] = {}
        self.searching: set[tuple[int, str]] = set()

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        search = threading.get_ident(), fullname
        if fullname not in self.wrappers or search in self.searching:
            return None
        self.searching.add(search)
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self.searching.remove(search)
        if spec is None or spec.loader is None:
            return spec
        execute, wrapper = spec.loader.exec_module, self.wrappers[fullname]

        def exec_module(module: ModuleType) -> None:
            # One loader may serve many modules, as a zip file's does.
            wrapper(execute, module) if module.__name__ == fullname else execute(module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


_finder = _Finder()


def around_import(name: str, wrapper: Wrapper) -> None:
    """Have ``wrapper(execute, module)`` run the module's code when that is imported."""
    _finder.wrappers[name] = wrapper
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def after_import(name: str, action: Execute) -> None:
    """Call ``action(module)`` now if the module is loaded, and otherwise as soon as it is."""

    earlier = _finder.wrappers.get(name)

    def execute_and_act(execute: Execute, module: ModuleType) -> None:
        earlier(execute, module) if earlier else execute(module)
        action(module)

    if module := sys.modules.get(name):
        action(module)
    else:
        around_import(name, execute_and_act)


def replace_everywhere(old: object, new: object, *names: str) -> None:
    """Replace a function in every module that has it under one of these names."""
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType):
            # Not through vars(), which would load a lazy module.
            namespace = object.__getattribute__(module, "__dict__")
            namespace.update({name: new for name in names if namespace.get(name) is old})
