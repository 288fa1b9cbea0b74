"""The fused LSTM and GRU cells, which torch asks of every accelerator and has only for CUDA."""

from __future__ import annotations

import torch
from torch import Tensor

from devicehub.decompositions.machinery.table import decomposes


def _plus(tensor: Tensor, other: Tensor | None) -> Tensor:
    return tensor if other is None else tensor + other


@decomposes("_thnn_fused_lstm_cell")
def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _plus(input_gates, input_bias) + _plus(hidden_gates, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    admit, keep, candidate, emit = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()
    cell = keep * cell + admit * candidate
    return emit * cell.tanh(), cell, torch.cat([admit, keep, candidate, emit], 1)


@decomposes("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    of_hidden: Tensor | None,
    of_cell: Tensor | None,
    before: Tensor,
    after: Tensor,
    gates: Tensor,
    has_bias: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    admit, keep, candidate, emit = gates.chunk(4, 1)
    squashed = after.tanh()
    of_hidden = torch.zeros_like(after) if of_hidden is None else of_hidden
    total = _plus(of_hidden * emit * (1 - squashed * squashed), of_cell)
    of_gates = torch.cat(
        [
            total * candidate * admit * (1 - admit),
            total * before * keep * (1 - keep),
            total * admit * (1 - candidate * candidate),
            of_hidden * squashed * emit * (1 - emit),
        ],
        1,
    )
    return of_gates, total * keep, of_gates.sum(0) if has_bias else None


def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _plus(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _plus(hidden_gates, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (hidden - new), new
