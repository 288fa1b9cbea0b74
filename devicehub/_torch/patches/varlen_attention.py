"""Kernels for ``torch.nn.attention.varlen``, which has only CUDA's: one fused call a sequence."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from devicehub._torch.patches.attention import BACKWARD, FORWARD


def install(device_type: str, _: object) -> None:
    kernels = {
        "_varlen_attn": _forward,
        "_varlen_attn_out": _into,
        "_varlen_attn_backward": _backward,
    }
    for name, kernel in kernels.items():
        if op := getattr(torch.ops.torch_attn, name, None):
            torch.library.register_kernel(op.default, device_type, _by_name(op.default, kernel))


def _by_name(op: Any, kernel: Any) -> Any:
    """Each release of torch adds arguments."""
    names = [each.name for each in op._schema.arguments]
    return lambda *args, **kwargs: kernel(**dict(zip(names, args, strict=False)), **kwargs)


def _spans(starts: Tensor) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise(starts.tolist()))


def _batch(tokens: Tensor) -> Tensor:
    """From tokens by heads to the fused operator's batch of one, heads by tokens."""
    return tokens.transpose(0, 1)[None]


def _options(query: Tensor, key: Tensor, given: dict[str, Any]) -> dict[str, Any]:
    """As in flash attention, the last query stands at the last key."""
    left, right = given.get("window_size") or (-1, -1)
    right = 0 if given.get("is_causal") else right
    is_causal, mask = (left, right) == (-1, 0) and len(query) == len(key), None
    if not is_causal and max(left, right) >= 0:
        rows = torch.arange(len(key) - len(query), len(key), device=query.device)
        ahead = torch.arange(len(key), device=query.device) - rows[:, None]
        outside = (ahead > right) & (right >= 0) | (ahead < -left) & (left >= 0)
        mask = query.new_zeros(outside.shape).masked_fill(outside, -math.inf)
    return {"dropout_p": 0, "is_causal": is_causal, "attn_mask": mask, "scale": given.get("scale")}


def _sequences(tokens: Tensor, given: dict[str, Any]) -> list[Tensor]:
    """Of keys or values, which may lie in the pages of a cache."""
    if (table := given.get("block_table")) is not None:
        sequences = [tokens[pages.clamp(0, len(tokens) - 1)].flatten(0, 1) for pages in table]
    else:
        sequences = [tokens[span] for span in _spans(given["cu_seq_k"])]
    if (used := given.get("seqused_k")) is None:
        return sequences
    return [each[:length] for each, length in zip(sequences, used.tolist(), strict=True)]


def _into(out: Tensor, query: Tensor, key: Tensor, value: Tensor, **given: Any) -> Tensor:
    totals = query.new_zeros(query.shape[1], len(query), dtype=torch.float32)
    out.zero_()
    parts = _spans(given["cu_seq_q"]), _sequences(key, given), _sequences(value, given)
    for rows, keys, values in zip(*parts, strict=True):
        if len(queries := query[rows]) and len(keys):
            inputs = map(_batch, (queries, keys, values))
            result, total = FORWARD(*inputs, **_options(queries, keys, given))
            _batch(out[rows]).copy_(result)
            totals[:, rows] = total[0]
    return totals


def _forward(query: Tensor, **given: Any) -> tuple[Tensor, Tensor, Tensor]:
    totals = _into(out := torch.empty_like(query), query, **given)
    return out, totals, query.new_zeros(2, dtype=torch.int64).view(torch.uint64)


def _backward(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> tuple[Tensor, ...]:
    grads = tuple(map(torch.zeros_like, (query, key, value)))
    for rows, columns in zip(_spans(given["cu_seq_q"]), _spans(given["cu_seq_k"]), strict=True):
        if len(queries := query[rows]) and len(keys := key[columns]):
            inputs = given["grad_out"][rows], queries, keys, value[columns], given["out"][rows]
            totals = given["lse"][None, :, rows]
            found = BACKWARD(*map(_batch, inputs), totals, **_options(queries, keys, given))
            for grad, span, part in zip(grads, (rows, columns, columns), found, strict=True):
                _batch(grad[span]).copy_(part)
    return grads
