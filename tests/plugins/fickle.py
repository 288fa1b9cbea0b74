"""A device whose kernels change their minds: after a draw, or after a few calls."""

import itertools

from opaque import devicehub_allocator, devicehub_device  # noqa: F401

from devicehub.plugin import Declined, Decomposition, Kernel, hookimpl

_calls = itertools.count()


def draw_and_decline(*_):
    def run(launch):
        launch.random(4)
        raise Declined("it has thought better of it")

    return run


def draw_and_need_the_cpu(x, *_, **options):
    return x.copy_(x.new_empty(x.shape).exponential_().erfinv())


def only_at_first(*_):
    if next(_calls) > 2:
        raise Declined("it has had enough")
    return lambda launch: None


def draw_only(*_):
    return lambda launch: launch.random(4) and None


@hookimpl
def devicehub_kernels():
    return [
        Kernel("aten::uniform_", draw_and_decline),
        Kernel("aten::exponential_", draw_only),
        Decomposition("aten::normal_", draw_and_need_the_cpu),
        Kernel("aten::neg", only_at_first),
    ]
