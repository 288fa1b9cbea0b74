"""Triton kernels under `devicehub emulate --sanitize`, as a maintainer's tests would run them."""

import pytest
import torch
import torch_npu  # noqa: F401
import triton
import triton.language as tl

N = 64


@triton.jit
def double(source, target, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(target + at, tl.load(source + at) * 2)


def test_a_graph_replays_a_kernel_between_operators():
    """It comes first, so that a first launch is captured too."""
    x, graph = torch.zeros(2 * N, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        doubled = torch.empty_like(x)
        double[lambda options: (x.numel() // options["N"],)](x + 1, doubled, N=N)
        result = doubled + 1
    for value in (3, 4):
        x.fill_(value)
        graph.replay()
        assert result.tolist() == [2 * value + 3] * 2 * N


@triton.jit
def arithmetic(left, right, out, N: tl.constexpr):
    at = tl.arange(0, N)
    x, y = tl.load(left + at), tl.load(right + at)
    tl.store(out + at, x * y - x)
    tl.store(out + N + at, tl.where((x < y) & (at < 40), x, -1.5))
    tl.store(out + 2 * N + at, x.to(tl.float32) / 3)
    tl.store(out + 3 * N + at, at * 7)
    tl.store(out + 4 * N + at, tl.sum(x) + tl.max(y))
    tl.store(out + 5 * N + at, tl.abs(x) + tl.sum((x > y).to(tl.int32)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_arithmetic_is_torchs(dtype):
    x, y = torch.randn(2, N, generator=torch.Generator().manual_seed(0)).to(dtype)
    out, at = torch.empty(6, N, dtype=dtype, device="npu"), torch.arange(N)
    arithmetic[(1,)](x.npu(), y.npu(), out, N)
    expected = [
        x * y - x,
        torch.where((x < y) & (at < 40), x, -1.5),
        x.float() / 3,
        at * 7,
        (x.sum() + y.max()).expand(N),
        x.abs() + (x > y).sum(),
    ]
    torch.testing.assert_close(out.cpu(), torch.stack([row.to(dtype) for row in expected]))


@triton.jit
def count_through(table, rows):
    for row in range(rows):
        tl.atomic_add(tl.load(table + row).to(tl.pointer_type(tl.int32)), row + 1)


def test_a_kernel_follows_addresses_in_a_tensor():
    counts = [torch.zeros(1, dtype=torch.int32, device="npu") for _ in range(2)]
    count_through[(3,)](torch.tensor([count.data_ptr() for count in counts]).npu(), 2)
    assert [count.item() for count in counts] == [3, 6]


def test_memory_that_is_not_the_cards_is_refused():
    x = torch.ones(N, device="npu")
    with pytest.raises(RuntimeError, match="is not memory of card 0"):
        double[(1,)](torch.ones(N), x, N)
    with pytest.raises(RuntimeError, match="no live allocation"):
        count_through[(1,)](torch.tensor([x.data_ptr() + (1 << 50)]).npu(), 1)


def test_the_sanitizer_finds_a_kernels_race():
    x, y = torch.ones(2, N, device="npu")
    torch.npu.synchronize()
    with torch.npu.stream(side := torch.npu.Stream()):
        double[(1,)](x, y, N)
    with pytest.raises(RuntimeError, match=r"race: double on stream \d+ reads .* double on"):
        double[(1,)](y, x, N)
    torch.npu.current_stream().wait_stream(side)
    double[(1,)](y, x, N)
    assert x.tolist() == [4] * N


def test_tensors_of_the_cpu_are_still_interpreted():
    x, y = torch.ones(2, N)
    double[(1,)](x, y, N)
    assert y.tolist() == [2] * N
