"""What a plugin imports. The C side of the same interface is ``include/devicehub/plugin.h``."""

from __future__ import annotations

import ctypes
import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import pluggy

from devicehub._torch.imports import after_import as after_import

if TYPE_CHECKING:
    import os
    from collections.abc import Collection, Mapping, Sequence
    from pathlib import Path

    import torch

hookimpl = pluggy.HookimplMarker("devicehub")


class ActivationError(RuntimeError):
    """A plugin cannot be activated. The message gives the cause and the remedy."""


class Declined(Exception):
    """Raised with a reason, before any side effect, to send a call down another route."""


@dataclass(frozen=True)
class Status:
    """Whether a plugin can run here, for ``devicehub list`` and ``devicehub doctor``."""

    available: bool
    summary: str
    remedy: str = ""
    emulated: bool = False


@dataclass(frozen=True)
class Native:
    """The address of one of the tables in ``plugin.h``."""

    address: int

    @classmethod
    def load(cls, library: str | os.PathLike[str], table: str) -> Native:
        """The table that a shared library exports as a variable named ``table``."""
        return cls(ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(str(library)), table)))


@dataclass(frozen=True)
class Card:
    name: str
    total_memory: int
    #: 16 bytes, which are the same in every process.
    uuid: bytes = b""
    #: Further attributes of ``get_device_properties()``, under CUDA's names where it has them.
    properties: Mapping[str, int] = field(default_factory=dict, hash=False)


class Event(Protocol):
    def done(self) -> bool: ...
    def synchronize(self) -> None: ...
    def milliseconds_since(self, start: Any) -> float: ...


class Stream(Protocol):
    def record(self) -> Event:
        """Return an event that is done once all work queued so far is."""

    def wait(self, event: Any) -> None:
        """Make later work wait for an event of the same card."""

    def idle(self) -> bool:
        """Whether all work queued so far is done. It must not wait."""


@dataclass(frozen=True)
class Device:
    """``new_stream(card)`` is left out by a device that finishes its work before returning."""

    cards: Sequence[Card]
    new_stream: Callable[..., Stream] | None = None
    #: The least and the most urgent. Any but 0 comes as ``new_stream(card, priority)``.
    priority_range: tuple[int, int] = (0, 0)


class Allocator(ABC):
    """Raw memory. A buffer is any object; it is freed when the core drops it.

    Copies come after the stream's earlier work, and the host side is done with on return.
    """

    #: Buffers support the buffer protocol, and the CPU may use them while the card is idle.
    host_addressable = False

    @abstractmethod
    def allocate(self, card: int, size: int) -> Any:
        """Return a buffer of ``size`` bytes, or raise ``MemoryError``."""

    def upload(self, buffer: Any, offset: int, data: memoryview, stream: Any) -> None:
        """Write ``data`` at a byte offset. The default suits a writable Python buffer."""
        memoryview(buffer).cast("B")[offset : offset + len(data)] = data

    def download(self, buffer: Any, offset: int, data: memoryview, stream: Any) -> None:
        """Fill ``data`` from a byte offset. The default suits a Python buffer."""
        data[:] = memoryview(buffer).cast("B")[offset : offset + len(data)]

    def copy(
        self, to: Any, to_offset: int, source: Any, source_offset: int, size: int, stream: Any
    ) -> None:
        """Copy within one card. The default passes through the host."""
        data = memoryview(bytearray(size))
        self.download(source, source_offset, data, stream)
        self.upload(to, to_offset, data, stream)

    def share(self, card: int, buffer: Any) -> bytes:
        """Return the key by which other processes open a buffer: the same one each time."""
        raise Declined("the plugin has no way to")

    def open_shared(self, card: int, key: bytes, size: int) -> Any:
        """Return a buffer on another process's memory. It is closed when the core drops it."""
        raise NotImplementedError("An allocator that has share needs open_shared too.")


class Buffers(ABC):
    """In place of an allocator: typed, immutable buffers, one for each storage.

    A buffer is any object that stands for a one-dimensional array. The core drops it as soon as no
    storage holds it. All other work goes through ``Compiler.compile``; see docs/buffers.md.
    """

    @abstractmethod
    def upload(self, card: int, data: memoryview, dtype: torch.dtype) -> Any:
        """Return a buffer with these bytes, which never change, or raise ``Declined``."""

    @abstractmethod
    def download(self, buffer: Any) -> Any:
        """Wait for the buffer, and return its bytes in any object that ``memoryview`` takes."""


@dataclass(frozen=True)
class Storage:
    """A plugin's formats by name, and their shapes in memory.

    ``lay_out`` is a ``dh_storage_api``, or a function of format, dtype and shape that returns the
    storage's shape (None if the format is only a label) or raises ``Declined``. Data moves into
    and out of a format through the kernel ``devicehub::repack``.
    """

    formats: Mapping[str, int]
    lay_out: Native | Callable[[int, torch.dtype, tuple[int, ...]], Sequence[int] | None]


class Takes(enum.IntFlag):
    """What a kernel copes with by itself; ``plugin.h`` explains each."""

    NOTHING = 0
    STRIDES = 1
    BROADCAST = 2
    HOST_SCALARS = 4
    FORMATS = 8
    IN_PLACE = 16
    OWN_OUTPUTS = 32


@dataclass(frozen=True, slots=True)
class Operand:
    """A tensor as ``prepare`` sees it. Strides and offset count elements."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    format: int | None
    slot: int = field(repr=False)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Launch(Protocol):
    """One run of a plan. Memory is a buffer from the allocator and a byte offset into it."""

    card: int
    stream: Any

    def memory(self, operand: Operand) -> tuple[Any, int]:
        """Where the operand's first element is."""

    def scratch(self, size: int) -> tuple[Any, int]: ...
    def random(self, increment: int) -> tuple[int, int]:
        """The generator's seed and offset; the offset then advances."""

    def output(self, index: int, dtype: torch.dtype, shape: Sequence[int]) -> tuple[Any, int]:
        """With ``Takes.OWN_OUTPUTS``: allocate the next output, or shrink an earlier one."""


Run = Callable[[Launch], Any]


@dataclass(frozen=True)
class Kernel:
    """``prepare(*outputs, *arguments)`` returns ``run(launch)`` or raises ``Declined``.

    What ``run`` returns is the result of an operator that returns a bool or a number.
    """

    op: str
    prepare: Callable[..., Run]
    takes: Takes = Takes.NOTHING
    #: As in ``dh_kernel``, such as ``"self other alpha"``: activation fails if torch has others.
    arguments: str | None = None


@dataclass(frozen=True)
class Decomposition:
    """An operator written in other torch operators, for calls that no kernel takes.

    ``function`` gets the schema's arguments, and may return ``NotImplemented``.
    """

    op: str
    function: Callable[..., Any]


@dataclass(frozen=True)
class BackwardCall:
    """A backward that is one call of another of the plugin's operators. It runs without Python."""

    operator: str
    #: For each of that operator's arguments: the name of one of the forward call's, ``"grad"`` for
    #: the first result's gradient, ``"result0"`` or the like, or ``"None"``.
    arguments: tuple[str, ...]
    #: The forward call's arguments whose gradients its results are.
    gives: tuple[str, ...]


@dataclass(frozen=True)
class VendorOperator:
    """An operator that torch lacks, such as ``"acme::gate(Tensor x, int dim=-1) -> Tensor"``.

    ``definition`` is plain PyTorch and gets every argument of the schema. It is the reference, the
    CPU kernel, the route of calls that no kernel takes, and the fake-tensor rule. Results are
    contiguous. A kernel for the operator makes its own outputs (``Takes.OWN_OUTPUTS``).
    """

    schema: str
    definition: Callable[..., Any]
    #: ``backward(gradients, arguments, *saved_results)`` returns gradients by argument name. An
    #: unused result's gradient is None, and the arguments are attributes. Without it, when it
    #: returns ``NotImplemented``, and for higher derivatives, the definition is differentiated.
    backward: Callable[..., Mapping[str, Any]] | None = None
    #: Positions of the results that ``backward`` needs, and of those that have no gradient.
    saved_results: tuple[int, ...] = ()
    side_results: tuple[int, ...] = ()
    #: The fake-tensor rule, where the definition reads values.
    fake: Callable[..., Any] | None = None
    #: The definition always runs, and the operators that it calls give the gradient.
    composite: bool = False
    random: bool = False
    #: It serves a call if it gives every gradient that is needed, and names every tensor that is
    #: passed. ``backward`` or the definition serves the others.
    backward_call: BackwardCall | None = None


@dataclass(frozen=True)
class Compiler:
    """What ``torch.compile`` does with the device's graphs. Each part is optional."""

    #: Changes Dynamo's graph in place, before autograd. What it puts in brings its own gradient.
    fuse: Callable[[torch.fx.GraphModule], None] | None = None
    #: Changes a functional graph of ATen operators in place: a forward, or a backward.
    rewrite: Callable[[torch.fx.GraphModule], None] | None = None
    #: The operators that ``compile`` takes, by names such as ``"aten::add.Tensor"``.
    operators: Collection[str] = ()
    #: Gets a graph of immutable values in only those operators, and raises ``Declined`` or returns
    #: ``run(launch, inputs, outputs)``. Each of those is contiguous memory, as from ``launch``.
    compile: Callable[[torch.fx.GraphModule], Callable[..., Any]] | None = None


class TorchCpuKernels:
    """Declares torch's CPU kernels the device's own. Any host memory must be valid on it."""


@dataclass(frozen=True)
class Collectives:
    """A communication library: its ``torch.distributed`` name, and a ``dh_collectives_api``."""

    backend: str
    table: Native


@dataclass(frozen=True)
class SmokeCheck:
    """One line of ``devicehub doctor --smoke``."""

    subject: str
    #: Returns what it did, or raises.
    run: Callable[[], str]
    #: What the report advises if the check fails, hangs or ends its process.
    remedy: str = ""


@dataclass(frozen=True)
class Conformance:
    """What the shared suite and the parity tool hold the device to."""

    #: The dtypes to test; None for all that the suite knows.
    dtypes: Sequence[torch.dtype] | None = None
    #: Mantissa bits that float32 inputs keep, by operator, where that is fewer than 23.
    precision: Mapping[str, int] = field(default_factory=dict)
    #: The file of expected failures, each with its cause.
    expected_failures: Path | None = None
    #: Called before the suite's first case. A simulated device turns on its strictest mode here.
    before_suite: Callable[[], None] | None = None
    #: The plugin's own, which ``doctor --smoke`` runs before the checks that every device gets.
    smoke_checks: Sequence[SmokeCheck] = ()
    #: For "matmul" or "conv": the bits that the vendor's switch leaves now, or None for all 23.
    current_precision: Callable[[str], int | None] | None = None
    #: Each new shape costs a compilation, so the suite's default is its brief run.
    compiles_each_shape: bool = False


def forget_plans() -> None:
    """Make every kernel prepare afresh. Call it after changing a setting that kernels read."""
    from devicehub import _bridge

    _bridge.forget_plans()


def check_plans(checking: bool = True) -> None:
    """For tests: prepare each call again that has a kept plan, and raise if the two differ."""
    from devicehub import _bridge

    _bridge.check_plans(checking)


def block_launches(blocking: bool = True) -> None:
    """Wait for every kernel and copy, so that a fault is raised by the call that caused it."""
    from devicehub import _bridge

    _bridge.block_launches(blocking)
