"""Running one test method for several dtypes and formats."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch


class _Variants:
    attribute: str

    def __init__(self, *args: Any) -> None:
        if not args:
            raise RuntimeError(f"No {self.attribute} given")
        self.args = args

    def __call__(self, fn: Any) -> Any:
        setattr(fn, self.attribute, self.args)
        return fn


class Dtypes(_Variants):
    attribute = "dtypes"

    def __init__(self, *args: torch.dtype) -> None:
        if not all(isinstance(arg, torch.dtype) for arg in args):
            raise RuntimeError(f"Unknown dtype in {args}")
        super().__init__(*args)


class Formats(_Variants):
    attribute = "formats"


def feed_data(func: Any, new_name: str, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    """A test method that calls ``func`` with fixed arguments."""

    def test(self: Any) -> Any:
        return func(self, *args, **kwargs)

    functools.update_wrapper(test, func).__name__ = new_name
    return test


def _parameter_for(axis: str, parameters: list[str]) -> str:
    matches = [parameter for parameter in parameters if axis in parameter]
    if len(matches) != 1:
        raise RuntimeError(f"The test needs exactly one parameter with {axis!r} in its name")
    return matches[0]


def instantiate_tests(arg: type, **kwargs: Any) -> type:
    """Replace each method marked with ``Dtypes`` or ``Formats`` by one for each combination."""
    for name, method in list(vars(arg).items()):
        axes = [axis for axis in ("dtype", "format") if hasattr(method, f"{axis}s")]
        if not axes:
            continue
        parameters = inspect.getfullargspec(method).args
        fixed = {"device": "npu"} if "device" in parameters else {}
        keywords = [_parameter_for(axis, parameters) for axis in axes]
        for values in itertools.product(*(getattr(method, f"{axis}s") for axis in axes)):
            variant = "_".join([name, *(str(value).removeprefix("torch.") for value in values)])
            chosen = dict(zip(keywords, values, strict=True))
            setattr(arg, variant, feed_data(method, variant, **fixed, **chosen))
        delattr(arg, name)
    return arg
