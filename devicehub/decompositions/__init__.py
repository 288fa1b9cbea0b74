"""Decompositions: operators written in other operators, for calls that no kernel takes.

Running one is an attempt: it is abandoned, and the call goes to the CPU whole, at the first
operator in it that would fall back. So it must write to its arguments last. It gets the schema's
arguments, returns ``NotImplemented`` or raises ``Declined`` for a call that it does not cover, and
leaves result dtypes, strides and aliasing to the core. Where the core has a shape rule for the
operator, the call has already passed it.

An operator's decomposition is not entered again while it runs, so each is written in simpler
operators, and all of them end in ``PRIMITIVES``.

``borrowed`` lists the operators that use torch's own decomposition. The other files here each hold
a family of operators that is written by hand, which is done for three reasons:

- Ordinary training or generation calls it. torch's decompositions import sympy and Dynamo at their
  first call, which takes about a second, and many cost more for each call after that.
- torch has none, or defines the operator by itself: its ``tan`` ends in ``prims.tan``, which calls
  ``tan``.
- torch's would lose an extreme value, an error, a dtype, a memory format or a generator, read
  values from the device, or take twice as many launches.

``cuda`` has the operators and dtypes that only CUDA has, and ``machinery`` the decorators that
register a decomposition and the helpers that it is written with.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

from devicehub._torch import private
from devicehub.decompositions.cuda.registration import install
from devicehub.decompositions.machinery.table import CUDA, DENSE, SPARSE
from devicehub.plugin import Declined, Decomposition

__all__ = ["PRIMITIVES", "find", "install", "load", "set_plugins_own"]

#: With these kernels every decomposition of the core stays on the device, which is enough to train
#: transformers and convolutional networks. They need float32, int64 and bool, and only real
#: numbers, except where a comment says otherwise. Other dtypes work as far as the kernels do.
PRIMITIVES = (
    "aten::copy_",  # between any strides and any two dtypes; it must declare Takes.STRIDES
    "aten::fill_.Scalar",
    "aten::arange.start_out",
    "aten::uniform_",  # float32 only
    "aten::add.Tensor",  # on bool, "or"
    "aten::mul.Tensor",  # on bool, "and"
    "aten::maximum",
    "aten::fmod.Tensor",
    "aten::floor_divide",  # integers only
    "aten::bitwise_and.Tensor",  # integers only
    "aten::eq.Tensor",
    "aten::lt.Tensor",
    "aten::where.self",
    # From here to bmm, floating point only.
    "aten::div.Tensor",
    "aten::pow.Tensor_Tensor",
    "aten::atan2",
    "aten::floor",
    "aten::sqrt",
    "aten::exp",
    "aten::expm1",
    "aten::log",
    "aten::log1p",
    "aten::sin",
    "aten::cos",
    "aten::tanh",
    "aten::erf",
    "aten::erfc",
    "aten::bmm",
    "aten::sum.dim_IntList",
    "aten::amax",
    "aten::sort.stable",
    # Every bad index that a program passes arrives at one of these three as one out of range.
    "aten::gather",
    "aten::scatter.src",
    "aten::scatter_add",
)

_plugins_own: list[Decomposition] = []


#: Entered around each decomposition. Parity puts a mode here, to see the calls inside one.
observer: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def set_plugins_own(decompositions: Iterable[Decomposition]) -> None:
    _plugins_own[:] = decompositions


@functools.cache
def load() -> None:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)


def find(op: str, table: str) -> Callable[..., Any] | None:
    """The plugin's decompositions of ``op`` and then the core's, as one function."""
    load()
    candidates = {"dense": DENSE, "sparse": SPARSE, "cuda": CUDA}[table].get(op, [])
    if table == "dense":
        candidates = [own.function for own in _plugins_own if own.op == op] + candidates

    def decompose(*args: Any, **kwargs: Any) -> Any:
        with private.DisableTorchFunction(), observer():
            for candidate in candidates:
                try:
                    result = candidate(*args, **kwargs)
                except Declined:
                    continue
                if result is not NotImplemented:
                    return result
        return NotImplemented

    return decompose if candidates else None
