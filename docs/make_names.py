"""Rewrites the table of names in torch_npu.md from the stand-in itself and its ``names.py``."""

import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import devicehub

PAGE = Path(__file__).with_name("torch_npu.md")
MODULES = ("torch.npu", "torch_npu", "torch_npu.optim", "torch_npu.profiler", "torch_npu.utils")
HEAD = "| In | Names | Status |\n|---|---|---|\n"


def public_names(module: ModuleType) -> list[str]:
    return getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])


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
