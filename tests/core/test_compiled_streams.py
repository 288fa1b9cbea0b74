"""Streams, events and device guards under ``torch.compile``."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

SEEN = []


@torch.library.custom_op("tests::note_stream", mutates_args=())
def note_stream(x: torch.Tensor) -> torch.Tensor:
    SEEN.append(torch.accelerator.current_stream())
    return x.clone()


note_stream.register_fake(torch.empty_like)
note_stream.register_autograd(lambda _, grad: grad)


@pytest.fixture
def cards(device):
    torch.compiler.reset()
    SEEN.clear()
    return torch.get_device_module(device)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_work_runs_on_the_streams_that_the_program_names(device, cards, mode):
    given, main = cards.Stream(), cards.current_stream()

    def function(x):
        own, done = cards.Stream(), cards.Event()
        own.wait_stream(cards.current_stream())
        with cards.stream(own):
            y = note_stream(x * 2)
            given.wait_event(own.record_event())
            with given:
                z = note_stream(y.sin())
                done.record()
            with cards.stream(None):
                note_stream(y)
        done.wait()
        z.record_stream(cards.current_stream())
        return note_stream(z + x), own

    compiled = torch.compile(function, fullgraph=True, mode=mode)
    for step in range(3):
        SEEN.clear()
        x = torch.arange(4.0) + step
        leaf = x.to(device).requires_grad_()
        result, own = compiled(leaf)
        assert [each.stream_id for each in SEEN] == [s.stream_id for s in (own, given, own, main)]
        assert cards.current_stream() == main
        result.sum().backward()
        assert_close([result.cpu(), leaf.grad.cpu()], [(x * 2).sin() + x, 2 * (x * 2).cos() + 1])
        cards.synchronize()


def test_it_follows_work_from_outside_on_a_side_stream(device, cards):
    side, done = cards.Stream(), cards.Event()

    @torch.compile(fullgraph=True)
    def double(x):
        with cards.stream(side):
            x.mul_(2)
        side.synchronize()

    with cards.stream(side):
        x = torch.ones(3, device=device) + 1
    double(x)
    assert x.tolist() == [4] * 3
    torch.compile(lambda: done.record(side), fullgraph=True)()
    done.synchronize()


def test_a_guard_chooses_the_card(device, cards):
    @torch.compile(fullgraph=True)
    def function(x):
        with cards.stream(side):
            with cards.device(f"{device.type}:1"):
                made = note_stream(torch.ones(2, device=device))
            note_stream(x)
        with cards.device(cards.device_count() - 1), cards.stream(side):
            note_stream(x)
        cards.synchronize()
        return made, x * 2 + cards.current_device(), cards.is_available()

    side, x = cards.Stream(), torch.ones(2).to(device).requires_grad_()
    made, doubled, available = function(x)
    assert (made.device.index, doubled.tolist(), available) == (1, [2, 2], True)
    assert [(s.device.index, s.stream_id) for s in SEEN] == [(1, 0), *[(0, side.stream_id)] * 2]
    assert cards.current_device() == 0


def test_an_outer_block_still_holds_for_its_own_card(device, cards):
    @torch.compile(fullgraph=True)
    def function(x):
        with cards.stream(far), near, cards.device(1):
            note_stream(x)
        with near, cards.device(1):
            return note_stream(x)

    far, near = cards.Stream(1), cards.Stream(0)
    function(torch.ones(1).to(device))
    assert [(s.device.index, s.stream_id) for s in SEEN] == [(1, far.stream_id), (1, 0)]
    assert cards.current_stream(1) == cards.default_stream(1)


def test_a_stream_that_is_set_stays_set(device, cards):
    @torch.compile(fullgraph=True)
    def function(x):
        cards.set_stream(side)
        return note_stream(x), cards.current_stream()

    side, main = cards.Stream(), cards.current_stream()
    with cards.stream(main):
        assert function(torch.ones(1).to(device))[1] == side == cards.current_stream()
        torch.compile(lambda: cards.set_stream(main))()
        assert cards.current_stream() == main
    assert [each.stream_id for each in SEEN] == [side.stream_id]


def test_another_cards_current_stream_is_its_own(device, cards):
    @torch.compile(fullgraph=True)
    def function(x):
        with cards.device(1):
            found = [cards.current_stream(), cards.Stream()]
        return x + 1, *found, cards.current_stream(1), cards.default_stream()

    side = cards.Stream(1)
    with cards.stream(side), cards.device(0):
        _, current, new, asked, own = function(torch.ones(1).to(device))
    assert current == asked == side
    assert (new.device.index, own) == (1, cards.default_stream(0))


def test_a_graph_break_or_an_error_leaves_the_right_stream(device, cards):
    side, main = cards.Stream(), cards.current_stream()

    @torch.compile
    def function(x, index):
        with cards.stream(side):
            y = note_stream(x)
            torch._dynamo.graph_break()
            return note_stream(y).cpu()[index]

    x = torch.ones(2).to(device)
    assert function(x, torch.tensor([1])).tolist() == [1]
    with pytest.raises(IndexError):
        function(x, torch.tensor([5]))
    assert [each.stream_id for each in SEEN] == [side.stream_id] * 4
    assert cards.current_stream() == main


def test_a_checkpoint_beside_streams_draws_the_same_again(device, cards):
    def function(x):
        side.wait_stream(cards.current_stream())
        with cards.stream(side):
            y = checkpoint(
                lambda x: torch.dropout(note_stream(x), 0.5, True), x, use_reentrant=False
            )
        cards.current_stream().wait_stream(side)
        return y

    side, x = cards.Stream(), torch.ones(64).to(device).requires_grad_()
    y = torch.compile(function, fullgraph=True)(x)
    y.sum().backward()
    assert_close(x.grad.cpu(), y.cpu())
    assert [each.stream_id for each in SEEN] == [side.stream_id] * 2
