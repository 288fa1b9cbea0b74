"""Writes a call out as a script that fails where the call is wrong and passes where it is right."""

from __future__ import annotations

import base64
import functools
import inspect
import keyword
import math
import re
import textwrap
import zlib
from collections.abc import Callable
from typing import Any

import torch

from devicehub._torch import private
from devicehub.parity.calls import devices
from devicehub.parity.calls.call import Call, Placeholder
from devicehub.parity.calls.check import Finding
from devicehub.parity.report.findings import Divergence
from devicehub.parity.reproduce.shrinking import READABLE
from devicehub.verdict import portable
from devicehub.verdict.bias import signed_errors
from devicehub.verdict.snapshot import Memory, View
from devicehub.verdict.tensors import is_plain

#: A call that cannot be shrunk below this many bytes gets no script.
LARGEST = 64 << 20

PLUGIN_START = """import devicehub

if DEVICE in devicehub.registry.installed():
    devicehub.use(DEVICE)
"""
UNPACK = """def unpack(text, dtype):
    import base64, zlib

    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=dtype)
"""
MUST_REFUSE = """try:
    run(DEVICE)
except (IndexError, RuntimeError):
    pass
else:
    sys.exit(f"{DEVICE} accepted a call that the CPU refuses")"""


def write_script(
    call: Call, finding: Finding, divergence: Divergence, device: torch.device, repeats: int = 1
) -> str | None:
    """With ``repeats``, the script makes the call that often, for a fault that comes only later."""
    if not _fits(call):
        return None
    names, body = _tensors(call)
    statements, helpers = _call(call, names, finding)
    remarks = [f"{finding.subject}: {finding.verdict.message}"]
    ending = _assertion(finding)
    if finding.verdict.kind == "bias":
        helpers.append(_source(signed_errors))
    if repeats > 1:
        remarks.append("The first such call is right, so the script repeats it.")
        ending = f"for _ in range({repeats}):\n{textwrap.indent(ending, '    ')}"
    header = _header(divergence, remarks, device.type, devices.is_plugin(device))
    return _joined(header, helpers, "run", body + statements, ending)


def write_probe_script(
    call: Call,
    probe: Callable[..., Any],
    divergence: Divergence,
    device: str,
    is_plugin: bool,
    *more: float,
) -> str | None:
    """A script that runs one of ``probes`` on the call, with ``more`` as its last arguments."""
    if not _fits(call):
        return None
    names, body = _tensors(call)
    first = "[0]" if _returns_several(call) else ""
    body.append(f"return lambda: {_direct(call, names)}{first}")
    header = _header(divergence, [f"{divergence.output}: {divergence.message}"], device, is_plugin)
    arguments = ", ".join(["prepare", "DEVICE", *map(repr, more)])
    ending = f"if fault := {probe.__name__}({arguments}):\n    sys.exit(fault)"
    return _joined(header, list(map(_source, _with_helpers(probe))), "prepare", body, ending)


def _with_helpers(probe: Callable[..., Any]) -> list[Callable[..., Any]]:
    called = re.findall(r"(?<![\w.])(\w+)\(", inspect.getsource(probe))
    helpers = [probe.__globals__[name] for name in called if name in probe.__globals__]
    needed = [each for helper in helpers if helper is not probe for each in _with_helpers(helper)]
    return list(dict.fromkeys([*needed, probe]))


def _fits(call: Call) -> bool:
    stored = [memory.data for memory in call.memories if not memory.recipe]
    if any(t.is_nested or t.is_quantized for t in stored):
        return False
    return sum(t.numel() * t.element_size() for t in stored) <= LARGEST


def _header(divergence: Divergence, remarks: list[str], device: str, is_plugin: bool) -> str:
    comments = [
        f"{divergence.op} is wrong on {divergence.device}, called from {divergence.site}.",
        *remarks,
        "To try another device, give its name as the argument.",
    ]
    lines = [
        # Nothing from a file name or a recording may end the comment, or name an encoding.
        "#!/usr/bin/env python3",
        "import sys",
        "",
        *("# " + "".join(c if c.isprintable() else " " for c in line) for line in comments),
        f"DEVICE = sys.argv[1] if len(sys.argv) > 1 else {device!r}",
        "",
        (PLUGIN_START + "\n" if is_plugin else "") + "import torch\n",
    ]
    return "\n".join(lines)


def _joined(header: str, helpers: list[str], name: str, body: list[str], ending: str) -> str:
    if any("unpack(" in line for line in body):
        helpers = [*helpers, UNPACK]
    function = f"def {name}(device):\n" + "".join(f"    {line}\n" for line in body)
    return "\n\n".join([header, *helpers, function, ending + "\n"])


def _number(value: Any, dtype: torch.dtype | None = None) -> str:
    if isinstance(value, complex):
        return f"complex({_number(value.real)}, {_number(value.imag)})"
    if not isinstance(value, float):
        return repr(value)
    if not math.isfinite(value):
        return f'float("{value}")'
    for digits in range(1, 10) if dtype else ():
        short = float(f"{value:.{digits}g}")
        if torch.tensor(short, dtype=dtype).item() == value:
            return repr(short)
    return repr(value)


def _values(data: torch.Tensor) -> str:
    if data.numel() <= READABLE:
        values = ", ".join(_number(value, data.dtype) for value in data.tolist())
        return f"torch.tensor([{values}], dtype={data.dtype})"
    packed = base64.b64encode(zlib.compress(data.view(torch.uint8).numpy().tobytes()))
    return f"unpack({packed.decode()!r}, {data.dtype})"


def _memory(memory: Memory) -> str:
    data, move = memory.data, "" if memory.on_host else ".to(device)"
    if is_plain(data):
        return (memory.recipe or _values(data)) + move
    dense = f"{_values(data.to_dense().flatten())}.view({list(data.shape)})"
    blocked = data.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocks = f", blocksize={tuple(data.values().shape[1:3])}" if blocked else ""
    return f"{dense}.to_sparse(layout={data.layout}{blocks}){move}"


def _tensors(call: Call) -> tuple[dict[View, str], list[str]]:
    """A variable for each tensor argument, and the lines that make them."""
    names: dict[View, str] = {}
    parameters = call.operator.parameters
    for name, view in call.views:
        name = re.sub(r"\W", "", re.sub(r"^self\b", "x", name) if "x" not in parameters else name)
        taken = keyword.iskeyword(name) or name in ("device", "result", "torch", "unpack", "float")
        names.setdefault(view, f"{name}_" if taken else name)
    lines = []
    for position, memory in enumerate(call.memories):
        inside = [view for view in names if view.memory == position]
        source = _memory(memory)
        view = inside[0]
        whole = view.contiguous and torch.Size(view.shape).numel() == memory.data.numel()
        if len(inside) == 1 and whole and not (memory.packing or view.conjugate or view.negative):
            reshape = len(view.shape) != 1 and view.strides is not None
            lines.append(f"{names[view]} = {source}{f'.view({list(view.shape)})' * reshape}")
            continue
        lines.append(f"memory{position} = {source}")
        if memory.packing:
            number, shape = memory.packing
            lines.append(f"if device == DEVICE == {_packer()!r}:")
            cast = f"devicehub.formats.cast(memory{position}.view({list(shape)}), {number})"
            lines.append(f"    memory{position} = {cast}")
        for view in inside:
            flags = ".conj()" * view.conjugate + "._neg_view()" * view.negative
            place = f"{list(view.shape)}, {list(view.strides or ())}, {view.offset}"
            lines.append(f"{names[view]} = memory{position}.as_strided({place}){flags}")
    return names, lines


def _packer() -> str:
    return str(private.get_privateuse1_backend_name())


def _show(names: dict[View, str], value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_show(names, item) for item in value)}]"
    if isinstance(value, View):
        return names[value]
    if isinstance(value, torch.device):
        return repr(str(value))
    return "device" if value is Placeholder.DEVICE else _number(value)


def _direct(call: Call, names: dict[View, str]) -> str:
    arguments = [_show(names, value) for value in call.args]
    arguments += [f"{name}={_show(names, value)}" for name, value in call.kwargs.items()]
    return f"torch.ops.{call.operator.overload}({', '.join(arguments)})"


def _returns_several(call: Call) -> bool:
    returns = private.schema(call.operator.overload).returns
    return len(returns) > 1 or any(isinstance(each.type, torch.ListType) for each in returns)


def _call(call: Call, names: dict[View, str], finding: Finding) -> tuple[list[str], list[str]]:
    """The lines that make the call and return what was wrong, and the functions that they need."""
    operator, show, direct = call.operator, functools.partial(_show, names), _direct(call, names)
    helpers = []
    lines = [f"result = {direct}"]
    named = operator.named(call.args, call.kwargs)
    keywords = [f"{name}={show(value)}" for name, value in named.items()]
    if operator.definition:
        helpers.append("from devicehub.verdict import definition\n")
        indirect = f"definition({operator.family!r})({', '.join(keywords)})"
        lines = [f'result = {indirect} if device == "cpu" else {direct}']
    elif operator.portable and (call.portable or not _cpu_can(call)):
        helpers.append(_source(operator.portable))
        indirect = f"{operator.portable.__name__}({', '.join(keywords)})"
        choice = "" if call.portable else f' if device == "cpu" else {direct}'
        lines = [f"result = {indirect}{choice}"]

    kind, _, position = finding.subject.partition(" ")
    if operator.name == "aten::native_dropout" and kind == "result":
        helpers.append(_source(portable.refill_dropout))
        wrong = f"refill_dropout(*result, {show(named['input'])}, {show(named['p'])})"
    elif kind == "result" and position:
        wrong = f"result[{position}]" if _returns_several(call) else "result"
        if not isinstance(finding.expected, torch.Tensor):
            wrong = f"torch.tensor({wrong})"
    elif kind == "memory" and position:
        wrong = f"memory{position}"
    elif finding.verdict.kind == "accepted":
        wrong = "torch.utils._pytree.tree_leaves(result)[0]"
    else:
        wrong = names[dict(call.views)[finding.subject]]
    return [*lines, f"return {wrong}.cpu()"], helpers


def _cpu_can(call: Call) -> bool:
    widens = call.operator.named(call.args, call.kwargs).get("half_to_float")
    return call.operator.has_kernel("CPU") and not widens


def _source(function: Callable[..., Any]) -> str:
    return re.sub(r": Any| -> Any|  # type:.*", "", inspect.getsource(function))


def _assertion(finding: Finding) -> str:
    """A comparison whose tolerance is well above rounding and well below the fault."""
    if finding.verdict.kind == "accepted":
        return MUST_REFUSE
    if finding.verdict.kind == "bias":
        (row,), size = finding.verdict.element, finding.verdict.error
        return (
            f'bias = signed_errors(run(DEVICE), run("cpu"))[{row}].nanmean()\n'
            f"assert not bias {'<' if size < 0 else '>'} {size / 2:.2g}, "
            f'f"the mean error is {{bias:.2g}}"'
        )
    got, expected, tolerance = finding.got, finding.expected, ""
    comparable = finding.verdict.kind in ("value", "nan", "infinity")
    if comparable and isinstance(got, torch.Tensor) and is_plain(got) and got.is_floating_point():
        gap = (got.double() - expected.double()).abs().nan_to_num(0.0, 0.0)
        size = expected.double().abs().nan_to_num(0.0, 0.0)
        rtol, atol = 4 * torch.finfo(got.dtype).eps, float(size.max()) / 20
        if finding.verdict.kind == "value":
            rtol = rtol if (gap > 2 * rtol * size).any() else 0.0
            atol = min(atol, float((gap - rtol * size).max()) / 2)
        tolerance = f", rtol={rtol:.2g}, atol={atol:.2g}"
    return f'torch.testing.assert_close(run(DEVICE), run("cpu"){tolerance}, equal_nan=True)'
