"""Streams and events."""

from __future__ import annotations

import torch

from devicehub.suite.contract.asserts import clause, keep_busy, numbers, require, require_equal


@clause
def a_stream_keeps_its_order(device: torch.device) -> None:
    module, values = torch.get_device_module(device), numbers(1000)
    stream, before = module.Stream(), module.current_stream()
    with module.stream(stream):
        require(module.current_stream() == stream, "the stream did not become current")
        total = values.to(device)
        for step in range(12):
            total = total + total + step
            values = values + values + step
        require_equal(total, values, "a chain of sums")
    require(module.current_stream() == before, "the earlier stream was not restored")


@clause
def waiting_orders_two_streams(device: torch.device) -> None:
    module = torch.get_device_module(device)
    for how in ("wait_event", "wait_stream"):
        values = numbers(1000)
        tensor = values.to(device)
        producer, consumer = module.Stream(), module.Stream()
        module.synchronize()
        with module.stream(producer):
            keep_busy(device)
            tensor.add_(tensor)
        getattr(consumer, how)(producer.record_event() if how == "wait_event" else producer)
        with module.stream(consumer):
            require_equal(tensor + tensor, 4 * values, f"a result after {how}")
        module.synchronize()


@clause
def streams_of_each_priority_work(device: torch.device) -> None:
    module, values = torch.get_device_module(device), numbers(1000)
    least, greatest = module.Stream.priority_range()
    for asked, due in ((least + 1, least), (greatest - 1, greatest)):
        stream = module.Stream(priority=asked)
        require(stream.priority == due, f"priority {asked} became {stream.priority}, not {due}")
        with module.stream(stream):
            tensor = values.to(device)
            require_equal(tensor + tensor, 2 * values, f"a sum at priority {due}")


@clause
def synchronizing_finishes_the_work(device: torch.device) -> None:
    module = torch.get_device_module(device)
    for how in ("stream", "event", "device"):
        values = numbers(1000)
        tensor, stream = values.to(device), module.Stream()
        module.synchronize()
        with module.stream(stream):
            keep_busy(device)
            tensor.add_(tensor)
        event = stream.record_event()
        {"stream": stream, "event": event, "device": module}[how].synchronize()
        require(event.query(), f"an event is not done after synchronizing the {how}")
        require_equal(tensor, 2 * values, f"a result after synchronizing the {how}")
        module.synchronize()


@clause
def a_finished_event_means_finished_work(device: torch.device) -> None:
    module, values = torch.get_device_module(device), numbers(1000)
    tensor, stream = values.to(device), module.Stream()
    module.synchronize()
    with module.stream(stream):
        keep_busy(device)
        tensor.add_(tensor)
    if stream.record_event().query():
        require_equal(tensor, 2 * values, "a result whose event was done")
    module.synchronize()
    require(stream.query(), "an idle stream says that it is busy")
    require(module.Event().query(), "an event that was never recorded is not done")


@clause
def events_tell_the_time(device: torch.device) -> None:
    module = torch.get_device_module(device)
    start, middle, end = (module.Event(enable_timing=True) for _ in range(3))
    for event in (start, middle, end):
        keep_busy(device)
        event.record()
    end.synchronize()
    part, whole = start.elapsed_time(middle), start.elapsed_time(end)
    require(0 < part < whole, f"a part took {part} ms, and the whole {whole} ms")


@clause
def memory_in_use_on_another_stream_is_not_reused(device: torch.device) -> None:
    module, values = torch.get_device_module(device), numbers(1 << 16)
    tensor, other = values.to(device), module.Stream()
    module.synchronize()
    with module.stream(other):
        keep_busy(device)
        doubled = tensor + tensor
    tensor.record_stream(other)
    del tensor
    successors = [torch.zeros(1 << 16).to(device) for _ in range(4)]
    module.synchronize()
    require_equal(doubled, 2 * values, "a result whose input was freed")
    del successors
