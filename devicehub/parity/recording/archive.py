"""The recording: a zip file of one JSON manifest and raw tensor data, with no code in it."""

from __future__ import annotations

import hashlib
import json
import os
import zipfile
from collections.abc import Iterator
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import torch

from devicehub.parity.calls.call import Call, Placeholder, convert
from devicehub.parity.recording.validation import check_size, validate
from devicehub.parity.report import Report
from devicehub.parity.report.findings import Line, ParityError, Site
from devicehub.parity.reproduce.shrinking import crop
from devicehub.verdict import operators
from devicehub.verdict.snapshot import Memory, View
from devicehub.verdict.tensors import CPU, dtype_name, is_plain

FORMAT = "devicehub parity recording"
VERSION = 1
MANIFEST = "manifest.json"
DEFAULT_LIMIT = 190_000_000
SMALLEST_LIMIT = 100_000
CALLS_PER_SIGNATURE = 3
#: One call may take this part of the room that is left, so that the last operators find some too.
SHARE = 1 / 24
CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
#: An entry's headers in a zip file take less than this.
ENTRY_BYTES = 256


class Recorder:
    """Writes beside the target and renames at the end, so an older recording survives a crash."""

    def __init__(self, path: str | os.PathLike[str], limit: int, report: Report) -> None:
        if limit < SMALLEST_LIMIT:
            raise ParityError(f"A recording needs at least {SMALLEST_LIMIT} bytes, not {limit}.")
        self._path, self._report, self._limit = Path(path), report, limit
        self._partial = self._path.with_name(f"{self._path.name}.{os.getpid()}.partial")
        if self._path.is_dir():
            raise ParityError(f"Cannot record to {path}: it is a folder.")
        try:
            self._zip = zipfile.ZipFile(self._partial, "w")
        except OSError as error:
            raise ParityError(f"Cannot record to {path}: {error.strerror}.") from error
        self._room = limit - 4 * ENTRY_BYTES
        self._calls: list[dict[str, Any]] = []
        self._stored: set[str] = set()
        self._cropped = self._left_out = 0

    def __enter__(self) -> Recorder:
        return self

    def __exit__(self, *exception: object) -> None:
        header = {"format": FORMAT, "version": VERSION, "torch": torch.__version__}
        with self._zip:
            manifest = {**header, "device": self._report.device, "calls": self._calls}
            self._zip.writestr(MANIFEST, json.dumps(manifest))
        if not self._calls:
            self._partial.unlink()
            self._report.notes.append(f"No call was recorded, so {self._path} was not written.")
            return
        self._partial.replace(self._path)
        self._report.notes.append(
            f"Recorded {len(self._calls)} calls in {self._path} "
            f"({self._path.stat().st_size / 1e6:.1f} MB). {self._cropped} were cropped to fit the "
            f"limit, and {self._left_out} signatures could not be kept."
        )

    def add(self, call: Call, results: list[Any], site: Site, repeats: int) -> None:
        share = int(self._room * SHARE)
        spare = self._room > self._limit / 2 and call.size < share / 8
        if repeats > 1 and not (repeats <= CALLS_PER_SIGNATURE and spare):
            return
        random = call.operator.is_random(call.args, call.kwargs)
        if random and call.operator.name != "aten::native_dropout":
            return
        kept = crop(call, share) if all(is_plain(m.data) for m in call.memories) else None
        if kept is None or not _is_readable(kept, results) or not self._write(kept, site):
            self._left_out += repeats == 1
        elif kept is not call:
            self._cropped += 1

    def _write(self, call: Call, site: Site) -> bool:
        data = [memory.data.view(torch.uint8).numpy() for memory in call.memories]
        names = [hashlib.sha256(each.data).hexdigest()[:32] for each in data]
        try:
            entry = {
                "op": call.operator.name,
                "args": convert(call.args, _encode),
                "kwargs": convert(call.kwargs, _encode),
                "memories": [
                    [name, dtype_name(memory.data.dtype), memory.on_host, memory.packing]
                    for name, memory in zip(names, call.memories, strict=True)
                ],
                "site": asdict(site),
            }
        except TypeError:
            return False
        new = {n: d for n, d in zip(names, data, strict=True) if n not in self._stored}
        size = len(json.dumps(entry)) + 2 + sum(d.nbytes + ENTRY_BYTES for d in new.values())
        if size > self._room:
            return False
        for name, each in new.items():
            self._zip.writestr(name, each.data)
        self._room -= size
        self._stored |= new.keys()
        self._calls.append(entry)
        return True


def _is_readable(call: Call, results: list[Any]) -> bool:
    try:
        validate(call, results)
    except (IndexError, ValueError):
        return False
    return True


def _is_constant(value: Any) -> bool:
    # A quantized tensor that is made from bare data has no scale, and crashes torch.
    return isinstance(value, CONSTANTS) and not str(value).startswith("torch.q")


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, View):
        return {"tensor": astuple(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if _is_constant(value):
        return {"torch": str(value).removeprefix("torch.")}
    if value is Placeholder.DEVICE or isinstance(value, torch.device):
        return {"device": "tested" if value is Placeholder.DEVICE else "cpu"}
    raise TypeError(f"{type(value).__name__} cannot be recorded")


def _constant(name: str) -> Any:
    constant = vars(torch).get(name)
    if not _is_constant(constant):
        raise ValueError(f"a recording has no dtype or layout {name!r}")
    return constant


def _integers(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values))


def _decode(value: Any) -> Any:
    match value:
        case list():
            return [_decode(item) for item in value]
        case {"tensor": [memory, shape, strides, offset, conjugate, negative]} if memory >= 0:
            flags = bool(conjugate), bool(negative)
            return View(int(memory), _integers(shape), _integers(strides), int(offset), *flags)
        case {"complex": [real, imaginary]}:
            return complex(real, imaginary)
        case {"torch": name}:
            return _constant(name)
        case {"device": which}:
            return Placeholder.DEVICE if which == "tested" else CPU
        case int() if not -(1 << 63) <= value < 1 << 64:
            raise ValueError("an integer has more than 64 bits")
        case dict():
            raise ValueError(f"{value} is no argument")
    return value


class Recording:
    """A recording opened for reading. Whatever is wrong with it is a ``ParityError``."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path
        try:
            self._file = open(path, "rb")  # noqa: SIM115
        except OSError as error:
            raise ParityError(f"Cannot read {path}: {error.strerror}.") from error
        try:
            self._manifest = self._read_manifest()
        except BaseException:
            self.close()
            raise
        self.device, self.torch = (
            ascii(self._manifest.get(key))[1:-1][:80] for key in ("device", "torch")
        )

    def close(self) -> None:
        self._file.close()

    def _read_manifest(self) -> dict[str, Any]:
        path = self._path
        try:
            self._zip = zipfile.ZipFile(self._file)
            entries = self._zip.infolist()
            # So that nothing unpacks to more than the file's size.
            stored = all(entry.compress_type == zipfile.ZIP_STORED for entry in entries)
            claimed = sum(max(entry.file_size, entry.compress_size) for entry in entries)
            if stored and claimed > os.fstat(self._file.fileno()).st_size:
                raise zipfile.BadZipFile("its entries are larger than it is")
            listed = MANIFEST in self._zip.namelist()
            manifest = json.loads(self._zip.read(MANIFEST)) if listed and stored else None
        except Exception as error:
            raise ParityError(f"{path} is truncated, damaged or not a parity recording.") from error
        if listed and not stored:
            raise ParityError(f"{path} is compressed: replay the file as --record wrote it.")
        if not (isinstance(manifest, dict) and manifest.get("format") == FORMAT):
            raise ParityError(f"{path} is not a parity recording: make one with --record.")
        if manifest.get("version") != VERSION:
            raise ParityError(
                f"{path} has format version {manifest.get('version')!a:.20}, and this devicehub "
                f"reads version {VERSION}: record and replay with the same devicehub."
            )
        return manifest

    def calls(self) -> Iterator[tuple[str, Call | None, Site]]:
        """Each operator's name, its call unless this process lacks the operator, and its site."""
        try:
            if not (isinstance(entries := self._manifest["calls"], list) and entries):
                raise ValueError("it has no calls")
            for entry in entries:
                yield entry["op"], self._call(entry), _site(entry["site"])
        except Exception as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            cause = cause.partition("\n")[0][:200] or "there is no memory for one of its calls"
            raise ParityError(f"{self._path} is damaged: {cause}") from error

    def _call(self, entry: dict[str, Any]) -> Call | None:
        operator = operators.find(entry["op"])
        if operator is None or not entry["kwargs"].keys() <= set(operator.parameters):
            return None
        if not operator.computes or operator.collective or not operator.dispatched:
            raise ValueError(f"{operator.name} is not a computation, and is never recorded")
        names = [name for name, *_ in entry["memories"]]
        check_size(operator, sum(self._zip.getinfo(name).file_size for name in names))
        memories = []
        for name, dtype, on_host, packing in entry["memories"]:
            raw, dtype = bytearray(self._zip.read(name)), _constant(dtype)
            data = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
            packing = packing and (int(packing[0]), _integers(packing[1]))
            memories.append(Memory(data.cpu(), bool(on_host), packing or None))
        kwargs = {name: _decode(value) for name, value in entry["kwargs"].items()}
        call = Call(operator, _decode(list(entry["args"])), kwargs, memories)
        if len({view.memory for _, view in call.views}) != len(memories):
            raise ValueError("a call has data that none of its tensors uses")
        validate(call)
        return call


def _site(fields: dict[str, Any]) -> Site:
    line, library_line = (
        Line(str(each["file"]), int(each["number"]), str(each["source"])) if each else None
        for each in (fields["line"], fields["library_line"])
    )
    return Site(line, library_line, str(fields["module"]), str(fields["phase"]))
