"""Running out of memory, and never doing so by a leak."""

import gc
import itertools
import json
import random

import pytest
import torch
import torch.nn.functional as F
from devicehub_npu import emulate
from devicehub_npu.faults import failing
from processes import ROOT, run_on

MIB = 1 << 20


@pytest.fixture
def module(device):
    module = torch.get_device_module(device)
    gc.collect()
    module.empty_cache()
    yield module
    module.set_per_process_memory_fraction(1.0)


def limit_to(module, more):
    module.set_per_process_memory_fraction(
        (module.memory_reserved() + more) / module.mem_get_info()[1]
    )


def test_the_cache_is_freed_first_and_the_error_gives_the_sizes(device, module):
    kept, stream = torch.arange(10.0).to(device), module.Stream()
    limit_to(module, 100 * MIB)
    with module.stream(stream):
        torch.empty(60 * MIB, dtype=torch.uint8, device=device)
    retries = module.memory_stats()["num_alloc_retries"]
    large = torch.empty(80 * MIB, dtype=torch.uint8, device=device)
    assert module.memory_stats()["num_alloc_retries"] == retries + 1
    sizes = r"allocate 80\.00 MiB.* is free.*Tensors hold \S+ MiB of .*limit"
    with pytest.raises(torch.OutOfMemoryError, match=sizes + r".*aten::add.*uint8\[83886080\]"):
        large + large
    assert (kept + 1).sum().item() == 55


@pytest.mark.devices("npu")
def test_a_card_that_refuses_once_is_asked_again(device, module):
    with failing("allocation:1") as fault:
        assert torch.ones(8 * MIB, device=device).sum().item() == 8 * MIB
    assert fault.hit
    with (
        failing("allocation:1+"),
        pytest.raises(torch.OutOfMemoryError, match=r"float32\[9999999\]"),
    ):
        torch.empty(9_999_999, device=device)


def test_a_step_that_runs_out_at_any_point_leaves_its_tensors_intact(device, module):
    torch.manual_seed(0)
    weights = [torch.randn(600, 600).to(device).requires_grad_() for _ in range(3)]
    x = torch.randn(600, 600).to(device)

    def gradients():
        y = x
        for weight in weights:
            y = F.layer_norm(y @ weight, (600,)).relu().T.double().float()
        return [gradient.cpu() for gradient in torch.autograd.grad(y.square().mean(), weights)]

    expected, before = gradients(), [tensor.cpu() for tensor in (x, *weights)]
    for room in itertools.count():
        module.empty_cache()
        allocated = module.memory_allocated()
        limit_to(module, room * MIB)
        try:
            actual = gradients()
            break
        except torch.OutOfMemoryError:
            pass
        assert module.memory_allocated() == allocated
    assert room > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    torch.testing.assert_close([tensor.cpu() for tensor in (x, *weights)], before, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(4))
def test_random_allocator_sequences_keep_its_invariants(device, module, seed):
    draw, held = random.Random(seed), []
    streams = [module.current_stream(), module.Stream(), module.Stream()]
    before = module.memory_allocated(), module.memory_reserved()
    for _ in range(1500):
        chance = draw.random()
        if held and chance < 0.45:
            held.pop(draw.randrange(len(held)))
        elif held and chance < 0.5:
            draw.choice(held).record_stream(draw.choice(streams))
        elif held and chance < 0.55:
            draw.choice(held).resize_(int(2 ** draw.uniform(0, 22)))
        elif chance < 0.56:
            module.empty_cache()
        else:
            with module.stream(draw.choice(streams)):
                size = int(2 ** draw.uniform(0, 24))
                held.append(torch.empty(size, dtype=torch.uint8, device=device))
        spans = sorted((x.data_ptr(), x.untyped_storage().nbytes()) for x in held)
        assert all(a + size <= b for (a, size), (b, _) in itertools.pairwise(spans))
        assert all(address % 64 == 0 for address, _ in spans)
        needed = sum(size for _, size in spans)
        assert needed <= module.memory_allocated() - before[0] <= module.memory_reserved()
    held.clear()
    module.empty_cache()
    assert (module.memory_allocated(), module.memory_reserved()) == before


LONG_RUN = """
    import json, random
    from devicehub_npu.faults import live
    from faults import training

    model, shapes = training.Model().to(device), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, 10_001):
        optimizer.param_groups[0]["lr"] = 1 / (1000 + step)
        batch, height, width = (shapes.randint(2, most) for most in (64, 12, 12))
        images, labels = torch.zeros(batch, 2, height, width), torch.zeros(batch, dtype=torch.long)
        training.step(model, optimizer, images, labels)
        if step % 5000 == 0:
            resident = int(open("/proc/self/statm").read().split()[1]) * 4096
            now = live()
            print(json.dumps([resident, now.device_bytes, now.descriptors, now.executors]))
"""


def test_ten_thousand_steps_with_varying_shapes_hold_memory_flat():
    """There are thousands of shapes, so that the plan caches fill up and turn over."""
    env = emulate.environment(kernels="null")
    done = run_on("npu", LONG_RUN, {"fallback": "error"}, env=env, cwd=ROOT / "tests")
    halfway, end = map(json.loads, done.stdout.splitlines())
    print(halfway, end)
    for earlier, later in zip(halfway, end, strict=True):
        assert later <= 1.02 * earlier
