"""Memory and events that processes share. The other process is a fresh interpreter."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

import devicehub
from devicehub.isolation import Child, ChildEnded, Parent
from devicehub.suite.contract.asserts import (
    Inapplicable,
    Violation,
    clause,
    keep_busy,
    numbers,
    require,
    require_equal,
)


def _serve(name: str, parent: Parent) -> None:
    module = torch.get_device_module(devicehub.use(name, fallback="allow"))
    names = {"torch": torch, "module": module}
    while code := parent.receive():
        names["given"] = pickle.loads(parent.receive())
        exec(code, names)
        parent.send([names.pop("answer", None)])


@contextlib.contextmanager
def other_process(device: torch.device) -> Iterator[Callable[..., Any]]:
    """Gives ``run(code, given)``, which sends as a queue does and returns the code's ``answer``."""
    child = Child(functools.partial(_serve, device.type), fresh=True)
    answers = child.messages()

    def run(code: str, given: object = None) -> Any:
        child.send(code)
        child.send(bytes(ForkingPickler.dumps(given)))
        try:
            return next(answers)[0]
        except ChildEnded as ending:
            raise Violation(f"the other process ended: {ending}") from None

    try:
        yield run
    finally:
        child.stop()


def _handle(tensor: torch.Tensor) -> Any:
    try:
        return reductions.reduce_tensor(tensor)
    except RuntimeError as error:
        if "cannot be shared between processes" not in str(error):
            raise
        raise Inapplicable("the plugin cannot share memory") from None


@clause
def a_handle_is_an_alias_that_outlives_its_tensor(device: torch.device) -> None:
    module, values = torch.get_device_module(device), [numbers(1000) for _ in range(3)]
    tensors = [each.to(device) for each in values]  # most likely in one segment
    handles = [_handle(tensor) for tensor in tensors[:2]]
    require_equal(torch.stack(tensors), torch.stack(values), "tensors after sharing")
    with other_process(device) as run:
        read = "answer = torch.stack([first.cpu(), second.cpu()])"
        got = run(f"first, second = (rebuild(*rest) for rebuild, rest in given); {read}", handles)
        require_equal(got, torch.stack(values[:2]), "what the receiver read")

        tensors[0].add_(tensors[0])
        module.synchronize()
        require_equal(run(read)[0], 2 * values[0], "what the receiver read after a write")
        run("first.copy_(second); del first; module.synchronize()")
        require_equal(tensors[0], values[1], "what the receiver wrote")
        require_equal(tensors[2], values[2], "a neighbour of the shared tensors")

        del tensors
        module.empty_cache()
        successors = [torch.zeros(1000).to(device) for _ in range(4)]
        require_equal(run("answer = second.cpu()"), values[1], "a tensor that its sender dropped")
        before = module.memory_allocated()
        run("del second")
        module.ipc_collect()
        require(module.memory_allocated() < before, "ipc_collect freed nothing")
        del successors
        module.empty_cache()

        # A new segment may well have the old one's address, and must not have its key.
        got = run("answer = given.cpu()", values[2].to(device))
        require_equal(got, values[2], "a tensor that was shared after others were freed")


@clause
def a_shared_event_orders_two_processes(device: torch.device) -> None:
    module, values = torch.get_device_module(device), numbers(1000)
    tensor = values.to(device)
    handle = _handle(tensor)
    try:
        event = module.Event(interprocess=True)
    except NotImplementedError:
        raise Inapplicable("the plugin cannot share events") from None
    with other_process(device) as run:
        run("(rebuild, rest), event = given; tensor = rebuild(*rest)", (handle, event))
        keep_busy(device)
        tensor.add_(tensor)
        event.record()
        got = run("event.wait(); answer = tensor.cpu(); tensor.add_(tensor); event.record()")
        require_equal(got, 2 * values, "what the receiver read after its wait")
        event.synchronize()
        require_equal(tensor, 4 * values, "what the sender read after its wait")
        run("del tensor, event, given")
