"""Refuses calls that would end the process: by their size, or in a kernel that trusts them."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from devicehub.parity.calls.call import Call, leaves
from devicehub.parity.calls.check import check_pool_indices
from devicehub.verdict import portable
from devicehub.verdict.operators import Operator
from devicehub.verdict.tensors import CPU

#: Of one recorded call: its data, its tensors with nothing shared or broadcast, or its results.
MOST_BYTES = 4 << 30
META = torch.device("meta")


def check_size(operator: Operator, size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"a call of {operator.name} is past the limit of {MOST_BYTES >> 30} GiB")


def validate(call: Call, results: list[Any] | None = None) -> None:
    """Raises unless a recording may hold the call. Its results are foreseen unless given."""
    operator = call.operator
    # This refuses a tensor that reaches outside its data.
    named = operator.named(*call.arguments([memory.data for memory in call.memories], CPU))
    check_size(operator, max(call.size, _bytes(list(named.values()))))
    check_pool_indices(operator, named)
    if operator.portable is portable.attention and not _attention_shapes_agree(named):
        raise ValueError("the shapes of a query, key and value do not agree")
    if {"input", "running_mean"} <= named.keys() and not _channels_agree(named):
        raise ValueError("a normalization's statistics do not have one value for each channel")
    for name, value in named.items() if operator.builtin else ():
        # torch would take any number for a member of these enumerations.
        given = name in call.kwargs or name in operator.parameters[: len(call.args)]
        if given and name.endswith(("dtype", "layout", "memory_format")) and isinstance(value, int):
            raise ValueError(f"{value} is no {name}")
    check_size(operator, _bytes(results or _foreseen_results(call)))


def _foreseen_results(call: Call) -> Any:
    """None where their size depends on the data, or torch refuses the call."""
    if not (call.memories or "device" in call.operator.parameters):
        return None
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        args, kwargs = call.arguments([memory.data.to(META) for memory in call.memories], META)
        if "device" in call.operator.parameters:
            kwargs["device"] = META
        return call.operator.overload(*args, **kwargs)
    return None


def _bytes(values: Any) -> int:
    tensors = (leaf for leaf in leaves(values) if isinstance(leaf, torch.Tensor))
    return sum(math.prod(tensor.shape) * tensor.element_size() for tensor in tensors)


def _attention_shapes_agree(named: Mapping[str, Any]) -> bool:
    query, key, value = (named[name].shape for name in ("query", "key", "value"))
    shared_heads = query[:-3] == key[:-3] and 0 < key[-3] <= query[-3]
    return bool(shared_heads and key[:-1] == value[:-1] and key[-1] == query[-1])


def _channels_agree(named: Mapping[str, Any]) -> bool:
    tensors = [named.get(name) for name in ("weight", "bias", "running_mean", "running_var")]
    return all(t is None or t.numel() == named["input"].shape[1] for t in tensors)
