"""One call as one compiled graph: views of whole buffers, the work, and whole buffers again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from devicehub._core.buffers import views
from devicehub._core.buffers.cells import Cell, Place, lock
from devicehub._core.buffers.views import View, dtype_of
from devicehub._torch import private
from devicehub._torch.compiling.values import Values, missing_dtype
from devicehub.plugin import Buffers, Declined

#: A program with this many variants takes its offsets as inputs, so that a loop over the rows of a
#: tensor stops compiling.
_MOST_FIXED_VARIANTS = 4

#: From nodes for the views that are read, and for the numbers, to those for the written views.
Recipe = Callable[[Values, list[Node], list[Node]], Sequence[Node]]


class Runtime(NamedTuple):
    buffers: Buffers
    compile: Callable[[GraphModule], Callable[..., Sequence[Any]]]


class State(NamedTuple):
    """What a variant knows of where one view lies. A call makes plain tuples, which are faster."""

    #: The cell's number within the call.
    cell: int
    #: That of the cell's buffer. None if it has none, or if the view replaces all of it.
    dtype: torch.dtype | None
    size: int
    donates: bool
    #: In bytes, or None if it is an input.
    offset: int | None


class Variant(NamedTuple):
    function: Callable[..., Sequence[Any]]
    #: Positions among the call's buffers, then its numbers, then its offsets.
    inputs: list[int]
    #: For each result, the cell's number and its new dtype.
    outputs: list[tuple[int, torch.dtype]]


class Program:
    """It is compiled once for each *variant*: what its views' cells hold, and where they lie."""

    def __init__(
        self,
        runtime: Runtime,
        recipe: Recipe,
        reads: Sequence[View],
        writes: Sequence[View],
        numbers: Sequence[type] = (),
    ) -> None:
        self.runtime, self.recipe, self.numbers = runtime, recipe, numbers
        self.reads = reads
        #: An empty view has no cell, so what follows leaves those out.
        self.present = [view.numel > 0 for view in (*reads, *writes)]
        self.views = [view for view in (*reads, *writes) if view.numel]
        self.first_write = sum(self.present[: len(reads)])
        #: The size of a cell that each view would overwrite whole.
        self.covers = [0] * self.first_write
        self.covers += [view.nbytes * (view.span == view.numel) for view in writes if view.numel]
        #: In place of one that the plugin has declined, its reason.
        self.variants: dict[tuple[Any, ...], Variant | str] = {}

    def run(self, card: int, places: Sequence[Place], numbers: Sequence[Any] = ()) -> None:
        """``places`` has one for each view that is read, and then for each that is written."""
        places = list(itertools.compress(places, self.present))
        written = {cell for cell, _ in places[self.first_write :]}
        if not written:
            return
        with lock:
            cells: dict[Cell, int] = {}
            states: list[Any] = []
            for (cell, offset), view, covers in zip(places, self.views, self.covers, strict=True):
                number = cells.setdefault(cell, len(cells))
                if covers == cell.size:
                    states.append((number, None, covers, False, 0))
                    continue
                if cell.staged is not None:
                    cell.settle(self.runtime.buffers, view.dtype)
                donates = not cell.shared and cell in written
                states.append((number, cell.dtype, cell.size, donates, offset))
            given = [cell.buffer for cell in cells]
            given += numbers
            if len(self.variants) >= _MOST_FIXED_VARIANTS and (card, *states) not in self.variants:
                given += self._loosen(states)
            variant = self._variant(card, states)
            results = variant.function(*[given[position] for position in variant.inputs])
            by_number = list(cells)
            for (number, dtype), result in zip(variant.outputs, results, strict=True):
                by_number[number].hold(result, dtype)

    def compile_for_own_cells(self, card: int) -> None:
        """Compile the variant in which each view fills a cell, or raise ``Declined``."""
        states = [
            State(number, None if covers else view.dtype, view.nbytes, False, 0)
            for number, (view, covers) in enumerate(zip(self.views, self.covers, strict=True))
        ]
        if any(self.covers):
            with lock:
                self._variant(card, states)

    def _loosen(self, states: list[Any]) -> list[int]:
        """Take the offsets out of the states, and return them in elements."""
        offsets = []
        for position, view in enumerate(self.views):
            state, size = State(*states[position]), view.dtype.itemsize
            if state.dtype == view.dtype and state.offset and state.offset % size == 0:
                offsets.append(state.offset // size)
                states[position] = state._replace(offset=None)
        return offsets

    def _variant(self, card: int, states: Sequence[Any]) -> Variant:
        key = (card, *states)
        if (variant := self.variants.get(key)) is None:
            try:
                with private.disable_current_modes(), private.DisableTorchFunction():
                    variant = self._compile(card, [State(*each) for each in states])
            except Declined as refusal:
                variant = str(refusal)
            self.variants[key] = variant
        if isinstance(variant, str):
            raise Declined(variant)
        return variant

    def _compile(self, card: int, states: Sequence[State]) -> Variant:
        values = Values()
        graph = values.graph
        inputs = _Inputs(values, states, self.numbers)

        def read(position: int, view: View) -> Node:
            flat = inputs.flats.get(states[position].cell) if view.numel else None
            if flat is None:  # it is empty, or has never been written
                return values.full(view.shape, 0, view.dtype)
            return views.read(values, flat, view, inputs.offsets[position])

        positions = itertools.accumulate(self.present, initial=0)
        operands = list(map(read, positions, self.reads))
        results = self.recipe(values, operands, inputs.numbers)
        filled = itertools.compress(results, self.present[len(self.reads) :])
        written: dict[int, Node] = {}
        for position, x in enumerate(filled, self.first_write):
            view, state = self.views[position], states[position]
            flat = written.get(state.cell, inputs.flats.get(state.cell))
            if flat is None or self.covers[position] == state.size:
                dtype = torch.uint8 if state.size % view.dtype.itemsize else view.dtype
                flat = values.full([state.size // dtype.itemsize], 0, dtype)
            written[state.cell] = views.write(values, flat, view, inputs.offsets[position], x)

        graph.output(list(written.values()))
        for node in reversed(graph.nodes):
            if not node.users and node.op != "output":
                graph.erase_node(node)
            elif missing := missing_dtype(node):
                raise Declined(f"it needs {missing}")
        for state in states:
            if state.donates and state.dtype == dtype_of(written[state.cell]):
                inputs.flats[state.cell].meta["donated"] = True
        module = GraphModule({}, graph)
        module.meta["card"] = card
        return Variant(
            self.runtime.compile(module),
            [inputs.positions[node] for node in graph.nodes if node.op == "placeholder"],
            [(cell, dtype_of(node)) for cell, node in written.items()],
        )


class _Inputs:
    """A variant's placeholders, and the position of each among what a call can give."""

    def __init__(self, values: Values, states: Sequence[State], numbers: Sequence[type]) -> None:
        self.positions: dict[Node, int] = {}
        later = itertools.count(1 + max(state.cell for state in states))

        def add(position: int, number: Any = None) -> Node:
            node = values.graph.placeholder(f"input_{position}")
            node.meta["val"], self.positions[node] = number, position
            return node

        held = {state.cell: (state.size, state.dtype) for state in states if state.dtype}
        self.flats = {
            cell: values.typed(add(cell), [size // dtype.itemsize], dtype)
            for cell, (size, dtype) in held.items()
        }
        self.numbers = [add(next(later), kind()) for kind in numbers]
        self.offsets = [add(next(later), 0) if s.offset is None else s.offset for s in states]
