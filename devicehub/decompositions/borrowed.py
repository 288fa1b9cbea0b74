"""The operators for which torch's own decomposition is used.

Each is looked up at its first call, so one that a release of torch lacks merely falls back. torch's
accept dtypes that the CPU refuses, so a list names the dtypes that it is for.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from devicehub._torch import private
from devicehub.decompositions.machinery.common import (
    FLOATS,
    FULL_FLOATS,
    INEXACT,
    ORDERED,
    overload,
    require,
)
from devicehub.decompositions.machinery.table import decomposes, promoting

#: By the dtypes that the operands may have in common, and whether integers become floats first.
_POINTWISE = {
    (FLOATS, False): """
        elu_backward frac hardshrink hardsigmoid leaky_relu_backward logaddexp logaddexp2
        mish_backward
    """,
    (FLOATS, True): "sinc special_entr special_xlog1py xlogy.Tensor",
    (FULL_FLOATS, False): "polar",
    (FULL_FLOATS, True): "special_log_ndtr",
    (INEXACT, False): "lerp.Tensor",
}
#: By the dtypes that the first argument may have. With None, any that the core's checks pass.
_OTHERS = {
    FLOATS: """
        binary_cross_entropy_backward glu glu_backward leaky_relu log_sigmoid_forward
        _prelu_kernel _prelu_kernel_backward
    """,
    INEXACT: "renorm std.correction std_mean.correction",
    ORDERED: "isposinf nansum",
    None: """
        aminmax batch_norm_backward _fused_rms_norm_backward narrow_copy pixel_shuffle
        pixel_unshuffle rsub.Tensor
    """,
}
BORROWED = " ".join([*_POINTWISE.values(), *_OTHERS.values()]).split()

Promotion = tuple[frozenset[torch.dtype], bool]


@functools.cache
def _look_up(name: str, promotion: Promotion | None) -> Callable[..., Any]:
    function: Callable[..., Any] = private.decomposition_table.get(overload(name))
    require(function)
    if promotion is None:
        return function
    arguments = private.schema(overload(name)).arguments
    places = [i for i, each in enumerate(arguments) if str(each.type) == "Tensor"]
    return promoting(function, places, *promotion)


def _call(name: str, promotion: Promotion | None, *args: Any, **kwargs: Any) -> Any:
    return _look_up(name, promotion)(*args, **kwargs)


for _promotion, _names in _POINTWISE.items():
    for _name in _names.split():
        decomposes(_name)(functools.partial(_call, _name, _promotion))
for _dtypes, _names in _OTHERS.items():
    for _name in _names.split():
        decomposes(_name, dtypes=_dtypes)(functools.partial(_call, _name, None))
