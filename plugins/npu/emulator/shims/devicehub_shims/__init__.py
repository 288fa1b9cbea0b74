"""What Ascend software needs beyond CANN's C interface. docs/serving.md lists each piece."""

from collections.abc import Callable
from typing import NoReturn


def lacking(name: str) -> Callable[..., NoReturn]:
    """A function that can be imported, and never gives a result."""

    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise NotImplementedError(f"the emulator lacks {name} (emulated)")

    return refuse


def lacking_names(module: str) -> Callable[[str], Callable[..., NoReturn]]:
    """The `__getattr__` of a module in which every other public name is such a function."""

    def find(name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return lacking(f"{module}.{name}")

    return find
