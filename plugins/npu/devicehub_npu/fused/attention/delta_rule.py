"""Linear attention by the gated delta rule, as in the prefill of Qwen3-Next."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import check, widened

NAME = "npu_chunk_gated_delta_rule"


def _empty_results(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> tuple[Tensor, ...]:
    for name in ("beta", "initial_state", "actual_seq_lengths", "scale"):
        check(NAME, given[name] is not None, f"it needs {name}")
    fits = key.dim() == value.dim() == 3 and query.shape == key.shape
    check(NAME, fits, "query and key must be alike, and all three be [tokens, heads, size]")
    tokens, heads, size = value.shape
    fits = key.shape[0] == tokens and key.shape[1] > 0 and heads % key.shape[1] == 0
    check(NAME, fits, "value needs the tokens of key, and a multiple of its heads")
    for gate in given["beta"], given["g"]:
        fits = gate is None or gate.shape == (tokens, heads)
        check(NAME, fits, "beta and g must be [tokens, value heads]")
    state = given["initial_state"]
    fits = state.shape == (*given["actual_seq_lengths"].shape, heads, size, key.shape[2])
    check(NAME, fits, "initial_state must be [sequences, value heads, value size, key size]")
    return value.new_empty(value.shape), state.new_empty(state.shape)


def delta_rule(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> tuple[Tensor, ...]:
    """Each token decays the state, and moves what that holds for its key towards its value."""
    out, states = _empty_results(query, key, value, **given)
    bounds = [0, *given["actual_seq_lengths"].cumsum(0).tolist()]
    fits = bounds == sorted(bounds) and bounds[-1] == value.shape[0]
    check(NAME, fits, "actual_seq_lengths must add up to the tokens")
    q, k, v = (
        widened(x).repeat_interleave(value.shape[1] // x.shape[1], 1)[..., None]
        for x in (query, key, value)
    )
    beta = widened(given["beta"])[..., None, None]
    decay = torch.ones_like(beta) if given["g"] is None else given["g"].exp()[..., None, None]
    for sequence, (start, end) in enumerate(itertools.pairwise(bounds)):
        state = widened(given["initial_state"][sequence])
        for t in range(start, end):
            state = decay[t] * state
            state = state + beta[t] * (v[t] - state @ k[t]) @ k[t].mT
            out[t] = (state @ q[t])[..., 0] * given["scale"]
        states[sequence] = state
    return out, states


OPERATORS = [
    VendorOperator(
        f"npu::{NAME}(Tensor query, Tensor key, Tensor value, *, Tensor? beta=None,"
        " Tensor? initial_state=None, Tensor? actual_seq_lengths=None, float? scale=None,"
        " Tensor? g=None) -> (Tensor, Tensor)",
        delta_rule,
        fake=_empty_results,
    ),
]
