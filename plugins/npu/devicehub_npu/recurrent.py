"""LSTMs and GRUs over whole sequences. torch's own code launches several operators for each step.

CANN runs an LSTM in one launch. It has no such operator for a GRU or for projections, so those
multiply the whole input at once, and only the state in each step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

State = Sequence[Tensor]
#: From a direction's input and weights: what each step takes, and the step.
Cell = Callable[[Tensor, Sequence[Tensor]], tuple[list[Tensor], Callable[..., State]]]

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_library = torch.library.Library("aten", "IMPL")


class Call(NamedTuple):
    """The arguments of ``torch.lstm`` and ``torch.gru``, in either form."""

    x: Tensor
    batch_sizes: Tensor | None
    state: State
    weights: Sequence[Tensor]
    biased: bool
    layers: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        return [self.x, *self.state, *self.weights]

    @property
    def drops(self) -> bool:
        return self.training and self.dropout != 0 and self.layers > 1

    def cast(self, dtype: torch.dtype) -> Call:
        state, weights = ([each.to(dtype) for each in part] for part in (self.state, self.weights))
        return self._replace(x=self.x.to(dtype), state=state, weights=weights)

    def layer(self, index: int, x: Tensor) -> Call:
        directions, each = 1 + self.bidirectional, len(self.weights) // self.layers
        return self._replace(
            x=functional.dropout(x, self.dropout) if index and self.drops else x,
            state=[part.narrow(0, index * directions, directions) for part in self.state],
            weights=self.weights[index * each : (index + 1) * each],
            layers=1,
        )


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _by_layers(run: Callable[[Call], State], call: Call) -> State:
    x, states = call.x, []
    for index in range(call.layers):
        x, *state = run(call.layer(index, x))
        states.append(state)
    return x, *map(_joined, zip(*states, strict=True))


def _in_one_launch(call: Call) -> State:
    saves = torch.is_grad_enabled() and any(each.requires_grad for each in call.tensors)
    options = call.batch_sizes, call.bidirectional, saves
    return torch.ops.npu._lstm(call.x, *call.state, call.weights, *options)[:3]


def _whole_lstm(call: Call) -> State:
    """CANN takes packed sequences with their padding, and has no dropout."""
    run = functools.partial(_by_layers, _in_one_launch) if call.drops else _in_one_launch
    if (sizes := call.batch_sizes) is None:
        return run(call)
    is_live = torch.arange(call.state[0].shape[1], device="cpu") < sizes[:, None]
    uploaded = torch.cat([sizes, is_live.flatten().nonzero()[:, 0]]).to(call.x.device)
    sizes, places = uploaded.tensor_split([len(sizes)])
    padded = call.x.new_zeros(is_live.numel(), call.x.shape[1]).index_copy(0, places, call.x)
    output, *state = run(call._replace(x=padded.unflatten(0, is_live.shape), batch_sizes=sizes))
    return output.flatten(0, 1).index_select(0, places), *state


def _gru_cell(x: Tensor, weights: Sequence[Tensor]) -> tuple[list[Tensor], Callable[..., State]]:
    of_input, of_hidden, *biases = weights
    parts = [2 * of_hidden.shape[1], of_hidden.shape[1]]
    for_gates, for_new = functional.linear(x, of_input, *biases[:1]).split(parts, 1)
    # The reset gate scales the state's share of the new value, so the input's stays apart.
    addends = functional.pad(for_gates, (0, parts[1]))

    def step(addend: Tensor, from_input: Tensor, hidden: Tensor) -> State:
        gates, from_hidden = addend.addmm(hidden, of_hidden.T).split(parts, 1)
        reset, update = gates.sigmoid().chunk(2, 1)
        return [from_input.addcmul(reset, from_hidden).tanh().lerp(hidden, update)]

    return [addends + biases[1] if biases else addends, for_new], step


def _projecting_cell(
    x: Tensor, weights: Sequence[Tensor]
) -> tuple[list[Tensor], Callable[..., State]]:
    of_input, of_hidden, *biases, projection = weights

    def step(from_input: Tensor, hidden: Tensor, cell: Tensor) -> State:
        sums = from_input, hidden.mm(of_hidden.T)
        hidden, cell, _ = torch.ops.aten._thnn_fused_lstm_cell(*sums, cell, *biases)
        return hidden.mm(projection.T), cell

    return [x.mm(of_input.T)], step


def _run(step: Callable[..., State], inputs: Sequence[State], first: State) -> tuple[Any, State]:
    """Each step takes the leading rows of the state, as many as its input has."""

    def merged(rows: State, whole: State) -> State:
        if len(rows[0]) == len(whole[0]):
            return rows
        return [torch.cat([new, old[len(new) :]]) for new, old in zip(rows, whole, strict=True)]

    outputs, state, whole = [], first, first
    for given in inputs:
        if len(given[0]) != len(state[0]):
            whole = merged(state, whole)
            state = [part[: len(given[0])] for part in whole]
        state = step(*given, *state)
        outputs.append(state[0])
    return outputs, merged(state, whole)


def _layer_in_steps(cell: Cell, call: Call) -> State:
    if call.batch_sizes is None:
        rows, sizes = call.x.flatten(0, 1), [call.x.shape[1]] * len(call.x)
    else:
        rows, sizes = call.x, call.batch_sizes.tolist()
    outputs, states, each = [], [], len(call.weights) // (1 + call.bidirectional)
    for index, order in enumerate([1, -1][: 1 + call.bidirectional]):
        prepared, step = cell(rows, call.weights[index * each : (index + 1) * each])
        inputs = list(zip(*(part.split(sizes) for part in prepared), strict=True))
        hiddens, last = _run(step, inputs[::order], [part[index] for part in call.state])
        outputs.append(torch.cat(hiddens[::order]))
        states.append(last)
    output = _joined(outputs, 1)
    if call.batch_sizes is None:
        output = output.unflatten(0, call.x.shape[:2])
    return output, *map(torch.stack, zip(*states, strict=True))


def _is_usual(call: Call, gates: int) -> bool:
    """Otherwise torch's own code takes the call, and raises its own errors."""
    x, sizes, runs = call.x, call.batch_sizes, call.layers * (1 + call.bidirectional)
    if not all(type(each) in (Tensor, torch.nn.Parameter) for each in call.tensors):
        return False
    if any(each.device != x.device or each.dtype not in _DTYPES for each in call.tensors):
        return False
    if x.dim() != (3 if sizes is None else 2) or not all(map(Tensor.numel, call.tensors)):
        return False
    if sizes is None:
        batch = x.shape[not call.batch_first]
    elif sizes.is_cpu and sizes.dim() == 1 and sizes.dtype == torch.int64:
        counts = sizes.tolist()
        if sum(counts) != len(x) or counts != sorted(counts, reverse=True) or counts[-1] < 1:
            return False
        batch = counts[0]
    else:
        return False
    if len(call.state) != gates - 2 or not 0 <= call.dropout <= 1:
        return False
    if any(part.shape[:-1] != (runs, batch) for part in call.state):
        return False
    shown, inner = call.state[0].shape[2], call.state[-1].shape[2]
    shapes: list[tuple[int, ...]] = []
    for run in range(runs):
        width = x.shape[-1] if run <= call.bidirectional else shown * (1 + call.bidirectional)
        shapes += [(gates * inner, width), (gates * inner, shown)]
        shapes += [(gates * inner,)] * (2 * call.biased) + [(shown, inner)] * (shown != inner)
    return [each.shape for each in call.weights] == shapes


def _compute(name: str, call: Call) -> State | None:
    if not _is_usual(call, 4 if name == "lstm" else 3):
        return None
    autocast = torch.is_autocast_enabled("npu")
    dtype = torch.get_autocast_dtype("npu") if autocast else call.x.dtype
    if not autocast and any(each.dtype != dtype for each in call.tensors):
        return None
    if call.batch_first:
        call = call._replace(x=call.x.transpose(0, 1))
    with torch._C._DisableAutocast():
        if name == "gru" or call.state[0].shape != call.state[1].shape:
            # Each operator of a step would round half precision again.
            cell = _gru_cell if name == "gru" else _projecting_cell
            results = _by_layers(functools.partial(_layer_in_steps, cell), call.cast(torch.float32))
        elif call.batch_sizes is not None and torch.npu.is_current_stream_capturing():  # type: ignore[attr-defined]
            return None  # a capture allows no upload
        else:
            results = _whole_lstm(call.cast(torch.float32 if dtype == torch.bfloat16 else dtype))
        output, *state = (each.to(dtype) for each in results)
    return output.transpose(0, 1) if call.batch_first else output, *state


def _kernel(name: str, overload: str, *arguments: Any) -> Any:
    x, *rest = arguments
    batch_sizes = rest.pop(0) if overload == "data" else None
    state, *options = rest
    results = _compute(name, Call(x, batch_sizes, [state] if name == "gru" else state, *options))
    if results is not None:
        return results
    op = getattr(getattr(torch.ops.aten, name), overload)
    if type(x) is not Tensor:
        return op.decompose(*arguments)  # which prefers the form that torch has for tracing
    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *arguments)


def install() -> None:
    for name in ("lstm", "gru"):
        for overload in ("input", "data"):
            for key in ("PrivateUse1", "AutogradPrivateUse1"):
                _library.impl(f"{name}.{overload}", functools.partial(_kernel, name, overload), key)
