"""Calls for the entries whose samples, however grown, are unlike any program's, or cannot grow.

Each function gives the arguments at a multiple of the realistic size.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, randint, randn

Arguments = tuple[Any, ...]
CPU = {"device": "cpu"}


def _side(scale: int, side: int, rank: int = 2) -> int:
    return round(side * scale ** (1 / rank))


def _image(scale: int, rank: int = 2) -> Tensor:
    return randn(2 * scale, 16, *[round(4096 ** (1 / rank))] * rank)


def _tokens(scale: int) -> Tensor:
    return randn(256 * scale, 512)


def _places(scale: int, *shape: int) -> Tensor:
    return randint(256 * scale, shape or (256 * scale,))


def _attention(scale: int) -> Arguments:
    return *randn(3, 1, 8, _side(scale, 256), 64), {"is_causal": True}


def _bags(scale: int) -> Arguments:
    starts = torch.arange(0, 2048 * scale, 16)
    return randn(2048 * scale, 64), randint(2048 * scale, (2048 * scale,)), {"offsets": starts}


def _alignment(scale: int) -> Arguments:
    batch = 8 * scale
    scores = randn(256, batch, 64).log_softmax(2)
    return scores, randint(1, 64, (batch, 32)), [256] * batch, [32] * batch


def _pooled(rank: int, scale: int) -> Arguments:
    pool = getattr(torch.nn.functional, f"max_pool{rank}d")
    return *pool(_image(scale, rank), 2, return_indices=True), 2


def _factors(scale: int) -> Arguments:
    return torch.linalg.lu_factor(randn(_side(scale, 120), _side(scale, 120)))


#: A dictionary at the end holds the keyword arguments.
CALLS: dict[str, Callable[[int], Arguments]] = {
    "arange": lambda scale: (0, scale << 17, CPU),
    "linspace": lambda scale: (0, 1, scale << 17, CPU),
    "logspace": lambda scale: (0, 1, scale << 17, CPU),
    "linspace.tensor_overload": lambda scale: (randn(()), randn(()), scale << 17, CPU),
    "logspace.tensor_overload": lambda scale: (randn(()), randn(()), scale << 17, CPU),
    "gather": lambda scale: (_tokens(scale), 0, _places(scale, 256 * scale, 512)),
    "index_select": lambda scale: (_tokens(scale), 0, _places(scale)),
    "index_add": lambda scale: (_tokens(scale), 0, _places(scale), _tokens(scale)),
    "index_put": lambda scale: (_tokens(scale), (torch.randperm(256 * scale),), _tokens(scale)),
    "__getitem__": lambda scale: (_tokens(scale), _places(scale)),
    "repeat_interleave": lambda scale: (randn(scale, 2, 256, 64), 4, 1),
    "lu_unpack": lambda scale: tuple(_factors(scale)),
    "stft": lambda scale: (randn(scale, 1 << 16), 512, 128, {"return_complex": True}),
    "nn.functional.scaled_dot_product_attention": _attention,
    "nn.functional.embedding": lambda scale: (_tokens(scale), _places(scale)),
    "nn.functional.embedding_bag": _bags,
    "nn.functional.ctc_loss": _alignment,
    "nn.functional.cross_entropy": lambda scale: (_tokens(scale), randint(512, (256 * scale,))),
    "nn.functional.linear": lambda scale: (_tokens(scale), randn(256, 512), randn(256)),
    "nn.functional.layer_norm": lambda scale: (_tokens(scale), (512,), randn(512), randn(512)),
    "nn.functional.rms_norm": lambda scale: (_tokens(scale), (512,), randn(512)),
    "nn.functional.group_norm": lambda scale: (_image(scale), 4, randn(16), randn(16)),
    "nn.functional.unfold": lambda scale: (randn(2 * scale, 16, 22, 22), 3, 1, 1),
    "nn.functional.pdist": lambda scale: (randn(_side(scale, 512), 64),),
    "nn.functional.interpolate.nearest": lambda scale: (randn(2 * scale, 16, 32, 32), None, 2),
}
for _rank in (1, 2, 3):
    CALLS[f"nn.functional.max_unpool{_rank}d"] = functools.partial(_pooled, _rank)
    for _name, _rest in {
        "conv": lambda rank: (randn(16, 16, *[3] * rank), randn(16), 1, 1),
        "conv_transpose": lambda rank: (randn(16, 16, *[3] * rank), randn(16), 1, 1),
        "max_pool": lambda rank: (3, 2, 1),
        "avg_pool": lambda rank: (3, 2, 1),
        "adaptive_avg_pool": lambda rank: (7,),
        "adaptive_max_pool": lambda rank: (7,),
    }.items():
        CALLS[f"nn.functional.{_name}{_rank}d"] = lambda scale, rank=_rank, rest=_rest: (
            _image(scale, rank),
            *rest(rank),
        )


def _sequences(kind: type[torch.nn.RNNBase], scale: int) -> Arguments:
    state = randn(1, 16, 128)
    first = (state, state.clone()) if kind is torch.nn.LSTM else state
    weights = [each.detach() for each in kind(128, 128).parameters()]
    return randn(64 * scale, 16, 128), first, weights, True, 1, 0.0, True, False, False


def _masked_attention(scale: int) -> Arguments:
    length = _side(scale, 128)
    mask = torch.zeros(2, 1, length, length).masked_fill(randn(length, length) > 1, -torch.inf)
    return *randn(3, 2, 8, length, 64), mask


#: Calls that OpInfo has no float32 entry for.
OTHERS: dict[str, tuple[Callable[..., Any], Callable[[int], Arguments]]] = {
    "lstm": (torch.lstm, functools.partial(_sequences, torch.nn.LSTM)),
    "gru": (torch.gru, functools.partial(_sequences, torch.nn.GRU)),
    "mm.float64": (torch.mm, lambda scale: (_tokens(scale).double(), randn(512, 64).double())),
    "nn.functional.scaled_dot_product_attention.masked": (
        torch.nn.functional.scaled_dot_product_attention,
        _masked_attention,
    ),
}
CALLS |= {name: make for name, (_, make) in OTHERS.items()}
for _kind, _length in {"": 512, "i": 512, "r": 512, "ir": 257, "h": 257, "ih": 512}.items():
    for _axes in ("", "2", "n"):
        CALLS[f"fft.{_kind}fft{_axes}"] = lambda scale, n=_length: (randn(256 * scale, n),)
