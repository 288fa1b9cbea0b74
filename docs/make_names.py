"""Rewrites the table of names in torch_npu.md from the stand-in itself and its ``names.py``."""

import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import devicehub

PAGE = Path(__file__).with_name("torch_npu.md")
MODULES = (
    *("torch.npu", "torch.npu.amp", "torch_npu"),
    *(f"torch_npu.{name}" for name in ("optim", "profiler", "utils")),
)
HEAD = "| In | Names | Status |\n|---|---|---|\n"


def public_names(module: ModuleType) -> list[str]:
    """Without what the module has only imported for itself."""
    if module.__name__ == "torch.npu":
        return [name for name in vars(module) if name[0] != "_"]
    own = (name for name, value in vars(module).items() if callable(value) and name[0] != "_")
    ours = ("devicehub", "torch_npu")
    defined = [name for name in own if getattr(module, name).__module__.startswith(ours)]
    return defined if module.__name__.endswith("amp") else module.__all__


def rows() -> Iterator[tuple[str, list[str], str]]:
    from devicehub_npu.names import DIFFERENT, MISSING

    for module in MODULES:
        different = {name for of, names, _ in DIFFERENT if of == module for name in names.split()}
        names = {*public_names(importlib.import_module(module))} - different
        if names:
            yield module, sorted(names, key=lambda name: (name.lower(), name)), "supported"
    for status, listed in (("different", DIFFERENT), ("missing", MISSING)):
        yield from ((module, names.split(), f"{status}: {why}") for module, names, why in listed)


def table() -> str:
    return HEAD + "".join(
        f"| `{module}` | {' '.join(f'`{name}`' for name in names)} | {status} |\n"
        for module, names, status in rows()
    )


if __name__ == "__main__":
    devicehub.use("npu")
    PAGE.write_text(re.sub(rf"{re.escape(HEAD)}(\|.*\n)*", lambda _: table(), PAGE.read_text()))
