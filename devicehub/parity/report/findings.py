"""What a parity run found, as plain data."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

#: The plot keeps the worst call of each stretch, so a long run needs no more points than this.
MOST_POINTS = 1000


class ParityError(RuntimeError):
    """A comparison could not be made. The message gives the cause."""


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    source: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    @property
    def short(self) -> str:
        """Relative to the working directory, or to where packages are installed."""
        return str(self).rpartition("site-packages" + os.sep)[2].removeprefix(os.getcwd() + os.sep)


@dataclass(frozen=True)
class Site:
    """Where a call came from. In the backward pass, that is where the forward call came from.

    ``line`` is the innermost line of the user's own code. ``library_line`` is the line of an
    installed package other than torch, such as transformers, that lies between it and the call.
    """

    line: Line | None = None
    library_line: Line | None = None
    module: str = ""
    phase: str = "forward"

    def __str__(self) -> str:
        phase = "" if self.phase == "forward" else f" ({self.phase})"
        module = f" in {self.module}" if self.module else ""
        return f"{self.line.short if self.line else 'an unknown line'}{module}{phase}"


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    offset: int

    def __str__(self) -> str:
        strides = "" if self.strides is None else f" strides {list(self.strides)}"
        offset = f" offset {self.offset}" if self.offset else ""
        return f"{self.name}: {self.dtype} {list(self.shape)}{strides}{offset}"


@dataclass
class Divergence:
    """The first wrong call of one kernel. ``count`` and ``other_sites`` take in the later ones.

    ``error`` and ``cpu_error`` are the device's and the CPU's largest errors against float64, over
    the largest magnitude. ``index`` counts the device's calls. ``kind`` is a verdict's, or else
    "bias", "random", "changed", "order", "collective", "replicas", "crash" or "hang".
    """

    op: str
    device: str
    index: int
    site: Site
    kind: str = ""
    output: str = ""
    message: str = ""
    error: float = 0.0
    cpu_error: float = 0.0
    route: str = "native"
    inputs: list[TensorInfo] = field(default_factory=list)
    count: int = 1
    #: A program that was seen to fail, or else the reason why there is none.
    script: str | None = None
    no_script: str = ""
    #: The operator whose decomposition made the call, if the program did not make it itself.
    inside: str = ""
    other_sites: list[Site] = field(default_factory=list)
    step: int = 1
    rank: int | None = None

    @property
    def reproduced(self) -> bool:
        return self.script is not None

    @property
    def place(self) -> str:
        return self.device + ("" if self.rank is None else f", rank {self.rank}")


@dataclass
class Remark:
    """Something about the calls of one operator that is not a fault."""

    op: str
    reason: str
    site: Site
    count: int = 1
    step: int = 1
    rank: int | None = None


@dataclass(frozen=True)
class Point:
    index: int
    op: str
    error: float
    fault: bool
    site: Site


@dataclass
class Step:
    """One step of the optimizer, and all that came before it. They are numbered from 1."""

    number: int
    loss: float | None = None
    gradient_norm: float | None = None
    #: The largest error of its calls; None if they were not checked.
    error: float | None = None
    fault: bool = False
    #: For some checked steps, norms by module: of its first output, and of its gradients.
    outputs: dict[str, float] = field(default_factory=dict)
    gradients: dict[str, float] = field(default_factory=dict)
    rank: int | None = None


@dataclass(frozen=True)
class Drift:
    """The distance between two runs' values, relative to their size; 1 if shapes differ."""

    name: str
    distance: float


@dataclass
class EndToEnd:
    """A whole run beside the baseline's.

    ``suspect`` is where they part by more than rounding explains. ``limit`` says why later values
    could not be compared.
    """

    baseline: str
    results: list[Drift] = field(default_factory=list)
    modules: list[Drift] = field(default_factory=list)
    losses: list[Drift] = field(default_factory=list)
    different_paths: str | None = None
    suspect: Drift | None = None
    limit: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class Findings:
    device: str = ""
    calls: int = 0
    checked: int = 0
    divergences: list[Divergence] = field(default_factory=list)
    fallbacks: list[Remark] = field(default_factory=list)
    unchecked: list[Remark] = field(default_factory=list)
    first_nan: Remark | None = None
    first_infinity: Remark | None = None
    end_to_end: EndToEnd | None = None
    #: The plugin whose reference the calls were judged against.
    reference: str = ""
    notes: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list, repr=False)
    points: list[Point] = field(default_factory=list, repr=False)
    calls_per_point: int = field(default=1, repr=False)

    @property
    def ok(self) -> bool:
        return not self.divergences and not (self.end_to_end and self.end_to_end.suspect)

    @property
    def first_divergence(self) -> Divergence | None:
        return self.divergences[0] if self.divergences else None

    def plot(self, point: Point) -> None:
        self._keep_worse(point)
        while len(self.points) > MOST_POINTS:
            self.calls_per_point *= 2
            earlier, self.points = self.points, []
            for each in earlier:
                self._keep_worse(each)

    def _keep_worse(self, point: Point) -> None:
        width = self.calls_per_point
        if self.points and self.points[-1].index // width == point.index // width:
            point = max(self.points.pop(), point, key=lambda each: (each.fault, each.error))
        self.points.append(point)
