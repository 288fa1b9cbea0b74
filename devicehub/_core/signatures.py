"""From an operator's schema to the parameters that its kernel gets."""

from __future__ import annotations

import difflib
import inspect
import keyword

import torch

from devicehub._torch import private
from devicehub.plugin import Kernel, Takes


def schema_of(op: str) -> torch.FunctionSchema:
    name, _, overload = op.partition(".")
    try:
        return private.dispatch_find_schema_or_throw(name, overload).schema()
    except RuntimeError:
        known = private.dispatch_get_all_op_names()
        qualified = name if "::" in name else f"aten::{name}"
        overloads = sorted(each for each in known if each.partition(".")[0] == qualified)
        close = overloads or difflib.get_close_matches(op, known, n=3)
        hint = (
            f"the nearest are {', '.join(close)}" if close else "names look like aten::add.Tensor"
        )
        raise RuntimeError(f"this torch has no operator {op}; {hint}") from None


def _inputs(op: str) -> list[torch.Argument]:
    return [each for each in schema_of(op).arguments if not each.is_out]


def _is_written(argument: torch.Argument) -> bool:
    return bool(argument.alias_info and argument.alias_info.is_write)


def _output_count(op: str) -> int:
    schema = schema_of(op)
    written = list(filter(_is_written, schema.arguments))
    if not all(map(_is_written, schema.returns)):
        return len(schema.returns)
    return sum(each.is_out for each in written) or len(written)


def dtype_arguments(op: str) -> list[int]:
    if op.startswith("devicehub::"):
        return []  # the core defines these only as it binds the plugin
    kinds = (str(each.real_type) for each in _inputs(op))
    return [position for position, kind in enumerate(kinds) if "ScalarType" in kind]


def parameters(op: str, takes: Takes) -> list[str]:
    count = 0 if takes & Takes.OWN_OUTPUTS else _output_count(op)
    outputs = ["out"] if count == 1 else [f"out{i}" for i in range(count)]
    names = (each.name for each in _inputs(op))
    return outputs + [name + "_" * (keyword.iskeyword(name) or name in outputs) for name in names]


def stub(op: str, takes: Takes) -> str:
    """The lines that begin a kernel."""
    function = op.partition("::")[2].replace(".", "_").lower()
    arguments = " ".join(each.name for each in _inputs(op))
    flags = " | ".join(f"Takes.{flag.name}" for flag in Takes if flag & takes)
    return (
        f"def {function}({', '.join(parameters(op, takes))}): ...\n"
        f'Kernel("{op}", {function}{flags and ", " + flags}, arguments="{arguments}")'
    )


def check(kernel: Kernel) -> None:
    """Raise unless the kernel can be called as this torch's schema requires."""
    wanted = parameters(kernel.op, kernel.takes)
    try:
        inspect.signature(kernel.prepare).bind(*wanted)
    except ValueError:
        pass  # a compiled function may have no signature
    except TypeError as error:
        raise RuntimeError(
            f"the kernel for {kernel.op} cannot be called ({error}); this torch has "
            f"{schema_of(kernel.op)}, so give it the parameters ({', '.join(wanted)})"
        ) from None
