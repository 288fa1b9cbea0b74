import copy
import gc

import pytest
import torch
from on_device import captured
from torch.testing import assert_close

import devicehub

pytestmark = pytest.mark.devices("npu")


def test_capture_runs_nothing_and_each_replay_reads_the_inputs_anew(device):
    x, calls = torch.ones(4, device=device), torch.zeros((), device=device)
    graph, y = captured(lambda: (calls.add_(1), torch.where(x > 2, x * 2, 0.5).clone())[1])
    assert calls.item() == 0
    for value, expected in ((3, 6), (1, 0.5)):
        x.fill_(value)
        graph.replay()
        assert y.tolist() == [expected] * 4
    assert calls.item() == 2


def test_a_whole_training_step(device):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1).to(device)
    x = torch.randn(5, 2, 16).to(device)

    def trainer():
        model = copy.deepcopy(layer)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, capturable=True)

        def step():
            optimizer.zero_grad()
            loss = model(x)[..., 0].square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        torch.manual_seed(1)
        step()
        return step

    eager = trainer()
    expected = [eager().item() for _ in range(4)]
    step = trainer()
    graph, loss = captured(step)
    assert_close([(graph.replay(), loss.item())[1] for _ in range(4)], expected)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x, g: torch.rand(50, device=x.device, generator=g),
        lambda x, g: torch.randn(50, device=x.device, generator=g),
        lambda x, g: torch.randint(1000, (50,), device=x.device, generator=g),
        lambda x, g: torch.multinomial(x, 20, generator=g),
        lambda x, g: x.clone().exponential_(generator=g),
    ],
)
def test_replays_continue_the_generators_sequence(device, draw):
    x, generator = torch.ones(50, device=device), torch.Generator(device)
    graph, pair = captured(lambda: [draw(x, generator), draw(x, generator)])
    generator.manual_seed(3)
    expected = [draw(x, generator).tolist() for _ in range(5)]
    generator.manual_seed(3)
    got = []
    for _ in range(2):
        graph.replay()
        got += [sample.tolist() for sample in pair]
    assert [*got, draw(x, generator).tolist()] == expected


def test_bernoulli_differs_on_each_replay(device):
    graph, bits = captured(lambda: torch.empty(4000, device=device).bernoulli_(0.25))
    first, second = ((graph.replay(), bits.cpu())[1] for _ in range(2))
    assert not torch.equal(first, second) and 900 < first.sum() < 1100


def test_a_graphs_memory_is_its_own_until_it_goes(device):
    x = torch.ones(100_000, device=device)
    gc.collect()
    torch.npu.empty_cache()
    reserved = torch.npu.memory_reserved()
    side = torch.npu.Stream()
    graph, y = captured(lambda: (x * 2) + 1, stream=side)
    torch.npu.empty_cache()
    with torch.npu.stream(side):
        others = [torch.zeros_like(x) for _ in range(4)]
        graph.replay()
        assert y.max().item() == 3 and not any(other.any() for other in others)
    del graph, y, others
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == reserved


def test_graphs_can_share_a_pool(device):
    x = torch.ones(2**22, device=device)
    first, a = captured(lambda: (x * 2).sum())
    reserved = torch.npu.memory_reserved()
    second, b = captured(lambda: (x * a).max(), pool=first.pool())
    assert torch.npu.memory_reserved() == reserved
    first.replay(), second.replay()
    assert b.item() == 2**23


def test_a_side_stream_joins_through_events(device):
    x, side = torch.ones(8, device=device), torch.npu.Stream()

    def forked():
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            assert torch.npu.is_current_stream_capturing()
            doubled = x * 2
        torch.npu.current_stream().wait_stream(side)
        doubled.record_stream(torch.npu.current_stream())
        return doubled + x

    graph, y = captured(forked, stream=torch.npu.Stream())
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [6] * 8 and not torch.npu.is_current_stream_capturing()


@pytest.mark.parametrize(
    "illegal",
    [
        lambda x: x.sum().item(),
        lambda x: x.copy_(torch.ones(4)),
        lambda x: x.nonzero(),
        lambda x: torch.linalg.eig(x.view(2, 2)),
        lambda x: torch.npu.synchronize(),
    ],
)
def test_what_cannot_be_captured_says_so_and_the_device_goes_on(device, illegal):
    devicehub.use(fallback="allow")
    x = torch.ones(4, device=device)
    with pytest.raises(RuntimeError, match="cannot be captured"):
        captured(lambda: illegal(x))
    assert (x + x).tolist() == [2] * 4


def test_misuse_is_named(device):
    graph = torch.npu.NPUGraph()
    with pytest.raises(RuntimeError, match="no finished capture"):
        graph.replay()
    with pytest.raises(RuntimeError, match="default stream"):
        graph.capture_begin()


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="this torch lacks it")
def test_the_accelerators_graph(device):
    x, graph = torch.ones(3, device=device), torch.accelerator.Graph()
    with torch.Stream(device), graph:
        y = x + 1
    x.fill_(4)
    graph.replay()
    assert y.tolist() == [5] * 3


@pytest.mark.devices("cpu_ref")
def test_a_device_without_graphs_says_so(device):
    with pytest.raises(NotImplementedError, match="cpu_ref cannot capture"):
        torch.cpu_ref.Graph().capture_begin()


def test_a_side_stream_may_record_an_event_after_it_has_joined_back(device):
    x, graph, side = torch.ones(2, device=device), torch.npu.NPUGraph(), torch.npu.Stream()
    with torch.npu.graph(graph):
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            x.mul_(3)
        torch.npu.current_stream().wait_stream(side)
        side.record_event()
    graph.replay()
    assert x.tolist() == [3, 3]
