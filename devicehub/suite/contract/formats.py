"""The plugin's formats change no value, and views of them stay views."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from devicehub import formats
from devicehub._core import activation
from devicehub.suite.contract.asserts import Inapplicable, clause, numbers, require, require_equal

SHAPES = ((19, 35), (3, 17, 33), (2, 18, 3, 5), (17, 3, 2, 2), (2, 18, 2, 3, 4))


def packed_tensors(device: torch.device) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """A description, values on the CPU, and the same in each format that takes them."""
    plugin = activation.active()
    if plugin is None or not plugin.formats:
        raise Inapplicable
    dtypes = (torch.float32, torch.float16)
    for name, shape, dtype in itertools.product(plugin.formats, SHAPES, dtypes):
        values = numbers(*shape, dtype=dtype)
        packed = formats.cast(values.to(device), plugin.formats[name])
        if formats.packing(packed):
            yield f"{name} {list(shape)} {dtype}", values, packed


@clause
def casts_keep_values(device: torch.device) -> None:
    for what, values, packed in packed_tensors(device):
        require_equal(packed, values, what)
        require_equal(packed.clone(), values, f"a clone of {what}")
        base = formats.cast(packed, None)
        require(formats.packing(base) is None, f"{what} did not leave its format")
        require_equal(base, values, f"{what} cast back")


@clause
def views_read_and_write_through(device: torch.device) -> None:
    for what, values, packed in packed_tensors(device):
        view, cpu_view = (t.transpose(0, -1)[1::2] for t in (packed, values))
        require_equal(view + view, cpu_view + cpu_view, f"a view of {what}")
        view += 1
        cpu_view += 1
        require_equal(packed, values, f"{what} after a write to a view")
        packed[-1] = values[0]
        values[-1] = values[0]
        require_equal(view, cpu_view, f"a view after an upload into {what}")


@clause
def padding_never_shows(device: torch.device) -> None:
    for what, values, packed in packed_tensors(device):
        packed += 1
        require_equal(packed.sum(dtype=torch.float32), (values + 1).float().sum(), f"sum of {what}")
