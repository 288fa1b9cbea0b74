"""Many threads on few streams and cards."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

THREADS = 8


def train(seed, model, meet=lambda: None):
    device, generator = model[0].weight.device, torch.Generator().manual_seed(seed)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), []
    for step in range(25):
        x = torch.randn(3 + (seed + step) % 7, 16, generator=generator)
        x = x if device.type == "cpu" else x.pin_memory()
        optimizer.zero_grad()
        loss = (model(x.to(device, non_blocking=True)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        if step % 5 == 0:
            meet()
    return torch.stack(losses).cpu(), model[0].weight.detach().cpu()


def test_eight_threads_on_four_streams_and_two_cards_train_as_the_cpu_does(device):
    module, barrier = torch.get_device_module(device), threading.Barrier(THREADS)
    streams = [module.Stream(card) for card in (0, 0, 1, 1)]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 4))
    copies = [copy.deepcopy(model) for _ in range(THREADS)]

    def work(thread):
        def meet():
            barrier.wait(120)
            if thread % 4 == 0:
                module.empty_cache()

        with module.stream(streams[thread % 4]):
            moved = copies[thread].to(device)
            assert moved[0].weight.device.index == thread % 4 // 2
            return train(thread, moved, meet)

    with ThreadPoolExecutor(THREADS) as pool:
        actual = list(pool.map(work, range(THREADS)))
    expected = [train(thread, copy.deepcopy(model)) for thread in range(THREADS)]
    torch.testing.assert_close(actual, expected)


def test_tensors_pass_between_threads_streams_and_cards(device):
    module = torch.get_device_module(device)
    streams = [module.Stream(card) for card in (0, 1, 0, 1)]

    def add_one(hop, handed):
        tensor, ready = handed.result() if handed else (torch.zeros(50_000), None)
        stream = streams[hop % 4]
        with module.stream(stream):
            if ready:
                reader = module.current_stream(tensor.device)
                reader.wait_event(ready)
                tensor.record_stream(reader)
            return tensor.to(stream.device) + 1, stream.record_event()

    with ThreadPoolExecutor(THREADS) as pool:
        chains = [None] * 4
        for hop in range(40):
            chains = [pool.submit(add_one, hop + i, chain) for i, chain in enumerate(chains)]
    for chain in chains:
        tensor, ready = chain.result()
        ready.synchronize()
        assert tensor.cpu().unique().tolist() == [40]
