"""All the layers and steps of an LSTM as one operator. ``devicehub_npu.recurrent`` calls it.

The arguments are those of ``torch.lstm``, with time first. With ``batch_sizes``, the input is still
padded, and at each step only that many of the leading sequences go on. The others keep their state.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from devicehub.plugin import VendorOperator

aten = torch.ops.aten
#: The gates that admit, propose, keep and emit, and then the hidden state, the cell and its tanh.
SAVED = 7
HIDDEN = 4


def _is_live(batch_sizes: Tensor | None, state: Tensor) -> Tensor | None:
    if batch_sizes is None:
        return None
    return (torch.arange(state.shape[1], device=state.device) < batch_sizes[:, None])[..., None]


def _if_live(live: Tensor | None, time: int, value: Tensor, otherwise: Any) -> Tensor:
    return value if live is None else torch.where(live[time], value, otherwise)


def _times(count: int, reverse: bool) -> range:
    return range(count)[:: -1 if reverse else 1]


def _run(
    x: Tensor, hidden: Tensor, cell: Tensor, own: Sequence[Tensor], live: Any, reverse: bool
) -> list[tuple[Tensor, ...]]:
    """One direction of one layer: what is saved at each time."""
    from_input = functional.linear(x, own[0], own[2] + own[3] if own[2:] else None).unbind()
    steps: list[tuple[Tensor, ...]] = []
    for time in _times(len(x), reverse):
        sums = from_input[time].addmm(hidden, own[1].T)
        admit, keep, _, emit = sums.sigmoid().chunk(4, 1)
        proposal = sums.chunk(4, 1)[2].tanh()
        cell = _if_live(live, time, (keep * cell).addcmul(admit, proposal), cell)
        squashed = cell.tanh()
        hidden = _if_live(live, time, emit * squashed, hidden)
        steps.append((admit, proposal, keep, emit, hidden, cell, squashed))
    return steps[::-1] if reverse else steps


def lstm(
    x: Tensor,
    hidden: Tensor,
    cell: Tensor,
    weights: list[Tensor],
    batch_sizes: Tensor | None,
    bidirectional: bool,
    saves: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the last state, and if it ``saves``, what the gradient needs."""
    live = _is_live(batch_sizes, hidden)
    directions, each = 1 + bidirectional, len(weights) // len(hidden)
    saved, last = [], []
    for first in range(0, len(hidden), directions):
        outputs = []
        for run in range(first, first + directions):
            own = weights[run * each : (run + 1) * each]
            steps = _run(x, hidden[run], cell[run], own, live, run > first)
            last.append(steps[0 if run > first else -1])
            outputs.append(torch.stack([step[HIDDEN] for step in steps]))
            if saves:
                saved.append(torch.stack([*map(torch.stack, zip(*steps, strict=True))]))
        x = torch.cat(outputs, 2) if live is None else torch.cat(outputs, 2).where(live, 0)
    hidden, cell = (torch.stack([step[part] for step in last]) for part in (HIDDEN, HIDDEN + 1))
    kept = torch.stack(saved) if saves else x.new_empty(0)
    return x, hidden, cell, kept


def _before(states: Tensor, first: Tensor, reverse: bool) -> Tensor:
    return torch.cat([states[1:], first[None]] if reverse else [first[None], states[:-1]])


def _run_backward(
    gradients: Sequence[Tensor],
    saved: Tensor,
    first_cell: Tensor,
    weight: Tensor,
    live: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the sums behind the gates, and of the first state."""
    of_output, of_hidden, of_cell = gradients
    admit, proposal, keep, emit, _, cells, squashed = saved
    slopes = [
        aten.sigmoid_backward(proposal, admit),
        aten.sigmoid_backward(_before(cells, first_cell, reverse), keep),
        aten.tanh_backward(admit, proposal),
        aten.sigmoid_backward(squashed, emit),
    ]
    of_sums, to_cell = torch.cat(slopes, 2), aten.tanh_backward(emit, squashed)
    steps = []
    for time in _times(len(of_sums), not reverse):
        total = of_hidden + of_output[time]
        inner = of_cell.addcmul(total, to_cell[time])
        steps.append(_if_live(live, time, of_sums[time] * torch.cat([inner] * 3 + [total], 1), 0))
        of_hidden = _if_live(live, time, steps[-1] @ weight, of_hidden)
        of_cell = _if_live(live, time, inner * keep[time], of_cell)
    return torch.stack(steps if reverse else steps[::-1]), of_hidden, of_cell


def lstm_backward(
    of_output: Tensor | None,
    of_hidden: Tensor | None,
    of_cell: Tensor | None,
    x: Tensor,
    hidden: Tensor,
    cell: Tensor,
    weights: list[Tensor],
    batch_sizes: Tensor | None,
    bidirectional: bool,
    saved: Tensor,
) -> list[Tensor]:
    """The gradients of the input, of the two parts of the first state, and of each weight."""
    live = _is_live(batch_sizes, hidden)
    directions, each = 1 + bidirectional, len(weights) // len(hidden)
    width = directions * hidden.shape[2]
    above = x.new_zeros(*x.shape[:2], width) if of_output is None else of_output
    of_last = [torch.zeros_like(cell) if given is None else given for given in (of_hidden, of_cell)]
    found = {}
    for first in reversed(range(0, len(hidden), directions)):
        given = torch.cat(saved[first - directions : first, HIDDEN].unbind(), 2) if first else x
        below = torch.zeros_like(given)
        for run, part in enumerate(above.chunk(directions, 2), first):
            gradients, reverse = (part, of_last[0][run], of_last[1][run]), run > first
            of_sums, *of_first = _run_backward(
                gradients, saved[run], cell[run], weights[run * each + 1], live, reverse
            )
            below = below + of_sums @ weights[run * each]
            sources = given, _before(saved[run, HIDDEN], hidden[run], reverse)
            of_weights = [of_sums.flatten(0, 1).T @ source.flatten(0, 1) for source in sources]
            found[run] = [*of_first, *of_weights, *(of_sums.sum((0, 1)) for _ in range(each - 2))]
        above = below
    runs = [found[run] for run in range(len(hidden))]
    of_state = [torch.stack([run[part] for run in runs]) for part in (0, 1)]
    return [above, *of_state, *(g for run in runs for g in run[2:])]


def _shapes(*arguments: Any) -> tuple[Tensor, ...]:
    x, hidden, _, _, _, bidirectional, saves = arguments
    runs, batch, width = hidden.shape
    saved = (runs, SAVED, x.shape[0], batch, width) if saves else (0,)
    output = (*x.shape[:2], width * (1 + bidirectional))
    return tuple(x.new_empty(shape) for shape in (output, hidden.shape, hidden.shape, saved))


def _gradients(gradients: Any, call: Any, saved: Tensor) -> Any:
    if not call.saves:
        return NotImplemented
    x, hidden, cell, *weights = torch.ops.npu._lstm_backward(
        *gradients[:3],
        *(call.x, call.hidden, call.cell, call.weights, call.batch_sizes),
        *(call.bidirectional, saved),
    )
    return {"x": x, "hidden": hidden, "cell": cell, "weights": weights}


_ARGUMENTS = (
    "Tensor x, Tensor hidden, Tensor cell, Tensor[] weights, Tensor? batch_sizes,"
    " bool bidirectional"
)
OPERATORS = [
    VendorOperator(
        f"npu::_lstm({_ARGUMENTS}, bool saves) -> (Tensor, Tensor, Tensor, Tensor)",
        lstm,
        _gradients,
        saved_results=(3,),
        side_results=(3,),
        fake=_shapes,
    ),
    VendorOperator(
        "npu::_lstm_backward(Tensor? of_output, Tensor? of_hidden, Tensor? of_cell,"
        f" {_ARGUMENTS}, Tensor saved) -> Tensor[]",
        lstm_backward,
    ),
]
