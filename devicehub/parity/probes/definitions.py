"""Experiments on a call, for what no single result shows. Each returns a fault in words, or None.

``prepare(device)`` puts fresh inputs there, and returns a function that makes the call and gives
its first result. Scripts quote these functions, so they use only torch and each other.
"""

from typing import Any

import torch

from devicehub.verdict.distributions import cdf_fault


def draw(prepare: Any, device: Any) -> Any:
    return prepare(device)().to("cpu", copy=True)


def draws_anew(prepare: Any, device: Any) -> Any:
    # Whatever the distribution, chance does both of these less than once in 10^13 times.
    first = draw(prepare, device)
    if all(draw(prepare, device).equal(first) for _ in range(48)) and not any(
        draw(prepare, "cpu").equal(draw(prepare, "cpu")) for _ in range(24)
    ):
        return "successive calls draw the same values, although nothing reset the generator"
    return None


def follows_the_generator(prepare: Any, device: Any) -> Any:
    module = torch if torch.device(device).type == "cpu" else torch.get_device_module(device)
    card = [] if module is torch else [torch.device(device)]
    states = torch.get_rng_state(), module.get_rng_state(*card)
    first = draw(prepare, device)
    torch.set_rng_state(states[0])
    module.set_rng_state(states[1], *card)
    if not torch.allclose(draw(prepare, device), first, rtol=0, atol=0, equal_nan=True):
        return "it draws other values after the generator's state is restored, as checkpoints do"
    return None


def many_draws(prepare: Any, device: Any) -> Any:
    import time

    draws, deadline = [draw(prepare, device)], time.thread_time() + 1
    while len(draws) < min(1024, 2**16 / draws[0].numel()) and time.thread_time() < deadline:
        draws.append(draw(prepare, device))
    values = torch.stack(draws)
    return (torch.view_as_real(values) if values.is_complex() else values).flatten()[: 2**18]


def draws_as_the_cpu(prepare: Any, device: Any) -> Any:
    return cdf_fault(many_draws(prepare, device), many_draws(prepare, "cpu"))


def unfinished_results(prepare: Any, device: Any) -> Any:
    call, stream = prepare(device), torch.get_device_module(device).current_stream(device)
    for _ in range(2):
        stream.synchronize()
        results = [call() for _ in range(8)]
        yield results[-1], stream
        stream.synchronize()
        for result in results:  # Reused memory must not hold the right answer already.
            result.copy_(result.cpu() == 0)
        del results, result


def ends_as(result: Any, stream: Any, values: Any) -> Any:
    stream.synchronize()
    return torch.allclose(result.cpu(), values, rtol=0, atol=0, equal_nan=True)


def download_waits(prepare: Any, device: Any) -> Any:
    for result, stream in unfinished_results(prepare, device):
        if not ends_as(result, stream, result.cpu()):
            return "a download does not wait for the stream's earlier work"
    return None


def upload_waits(prepare: Any, device: Any) -> Any:
    for result, stream in unfinished_results(prepare, device):
        values = torch.full(result.shape, 7, device="cpu").to(result.dtype)
        if not ends_as(result.copy_(values), stream, values):
            return "an upload overtakes the stream's earlier work"
    return None


def stream_waits(prepare: Any, device: Any) -> Any:
    module = torch.get_device_module(device)
    other = module.Stream(device)
    for result, stream in unfinished_results(prepare, device):
        other.wait_stream(stream)
        with module.stream(other):
            copy = result.clone()
        other.synchronize()
        if not ends_as(result, stream, copy.cpu()):
            return "a stream that was told to wait for another does not"
    return None


def returns(prepare: Any, device: Any, seconds: Any) -> Any:
    import faulthandler

    call = prepare(device)
    faulthandler.dump_traceback_later(seconds, exit=True)
    call()
    torch.get_device_module(device).synchronize()
    faulthandler.cancel_dump_traceback_later()
