"""Random programs, captured and replayed, against eager mode. What cannot be captured raises."""

import random
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from on_device import captured
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from devicehub import formats

pytestmark = pytest.mark.devices("npu")
FRACTAL_NZ = 29
SIZE = 16


def recomputed_gradient(x):
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        y = checkpoint(lambda t: F.dropout(t) * t, x, use_reentrant=False)
        return torch.autograd.grad(y.sum(), x)[0] + y.detach()


def forked_draw(x):
    with torch.random.fork_rng([0], device_type="npu"):
        return x + torch.rand_like(x)


def on_a_side_stream(x, joins=True):
    side, current = torch.npu.Stream(), torch.npu.current_stream()
    if joins:
        side.wait_stream(current)
    elif not torch.npu.is_current_stream_capturing():
        current.synchronize()
    with torch.npu.stream(side):
        y = x * 2
    if joins:
        current.wait_stream(side)
    else:
        side.synchronize()
    y.record_stream(current), x.record_stream(side)
    return y


def stepped(optimizer, x):
    (parameter,) = optimizer.param_groups[0]["params"]
    parameter.grad = x.clone()
    optimizer.step()
    return parameter.detach().clone()


#: Each gives the next ``x``. ``state`` and ``packed`` outlive the calls.
CAPTURABLE = [
    "x + state",
    "x.sin()",
    "x @ packed / 4",
    "x.T.contiguous()",
    "x.softmax(0)",
    "state.add_(x / 8) + 0",
    "F.dropout(x)",
    "x + torch.randn_like(x)",
    "x * torch.empty_like(x).bernoulli_(0.8) + torch.bernoulli(torch.full_like(x, 0.3))",
    "x + torch.rand(SIZE, device='npu', generator=own)",
    "recomputed_gradient(x)",
    "forked_draw(x)",
    "on_a_side_stream(x)",
    "formats.cast(x, FRACTAL_NZ)",
    "formats.cast_(x.clone(), FRACTAL_NZ)",
    "x.clone().resize_(SIZE * 9, SIZE)[:SIZE]",
    "stepped(momentum, x)",
    "stepped(capturable, x)",
    "x + (x > 0).long().histc(SIZE, 0, 3)",
]
#: A replay of one of these would differ from running it again.
DOUBTFUL = [
    "(torch.manual_seed(3), torch.rand_like(x))[1]",
    "(torch.npu.set_rng_state(saved), torch.rand_like(x))[1]",
    "x + torch.rand(SIZE, device='npu', generator=own.manual_seed(1))",
    "stepped(adam, x)",
    "stepped(adagrad, x)",
    "stepped(unstepped, x)",
    "(other.add_(1), x)[1]",
    "x.to('npu:1').to(x)",
    "on_a_side_stream(state, False) + x",
    "x + other.sum().item()",
    "x + x.sum().item()",
    "x + formats.cast_(state, FRACTAL_NZ)",
]
BETWEEN_REPLAYS = [
    "state.mul_(0.5)",
    "torch.manual_seed(5)",
    "torch.rand(3, device='npu')",
    "torch.npu.empty_cache()",
    "[torch.full((SIZE, SIZE), 9.0, device='npu') for _ in range(4)]",
]
#: After one of these the graph's addresses are out of date.
MOVES = [
    "formats.cast_(state, FRACTAL_NZ)",
    "formats.cast_(packed, None)",
    "x.resize_(SIZE * 9, SIZE).resize_(SIZE, SIZE)",
]


def variables():
    torch.manual_seed(0)

    def fresh():
        return torch.randn(SIZE, SIZE).npu()

    def optimizer(kind, warm=True, **options):
        made = kind([torch.nn.Parameter(fresh())], 0.1, **options)
        if warm:
            stepped(made, fresh())
        return made

    return {
        **globals(),
        **{"x": fresh(), "state": fresh(), "packed": formats.cast(fresh(), FRACTAL_NZ)},
        "other": torch.zeros(2, device="npu:1"),
        "own": torch.Generator("npu").manual_seed(7),
        "saved": torch.npu.get_rng_state(),
        "momentum": optimizer(torch.optim.SGD, momentum=0.9),
        "unstepped": optimizer(torch.optim.SGD, False, momentum=0.9),
        "capturable": optimizer(torch.optim.Adam, capturable=True),
        "adam": optimizer(torch.optim.Adam),
        "adagrad": optimizer(torch.optim.Adagrad, lr_decay=0.5),
    }


def outcomes(statements, between, replayed):
    names = variables()

    def program():
        x = names["x"]
        for statement in statements:
            x = eval(statement, {**names, "x": x})
        return x

    if replayed:
        graph, result = captured(program)
    seen = []
    for statement in between:
        seen.append((graph.replay(), result)[1].cpu() if replayed else program().cpu())
        eval(statement, names)
    return seen, names["state"].cpu(), names["other"].cpu(), torch.rand(3, device="npu").cpu()


def test_replays_equal_eager_runs_or_are_refused(device):
    warnings.simplefilter("ignore")
    refused = 0
    for seed in range(150):
        draw = random.Random(seed)
        statements = draw.choices(CAPTURABLE, k=4)
        between = draw.choices(BETWEEN_REPLAYS, k=3)
        if seed % 3 == 1:
            statements.insert(draw.randrange(5), DOUBTFUL[seed // 3 % len(DOUBTFUL)])
        elif seed % 6 == 2:
            between[0] = draw.choice(MOVES)
        expected = outcomes(statements, between, False)
        try:
            actual = outcomes(statements, between, True)
        except RuntimeError as error:
            assert seed % 3 == 1 or seed % 6 == 2, (statements, error)
            assert "cannot be captured" in str(error) or "capture the graph again" in str(error)
            refused += 1
            continue
        assert_close(actual, expected, msg=lambda text, ran=(statements, between): f"{ran}: {text}")
    assert refused >= 50


def test_a_graph_keeps_its_inputs_alive(device):
    x = torch.ones(SIZE, device=device)
    graph, y = captured(x.neg)
    del x
    others = [torch.full((SIZE,), 9.0, device=device) for _ in range(9)]
    graph.replay()
    assert y.tolist() == [-1] * SIZE and others


@pytest.mark.parametrize(
    "move", [lambda y: y.resize_(4096), lambda y: formats.cast_(y, FRACTAL_NZ)]
)
def test_a_replay_into_an_output_that_has_moved_is_refused(device, move):
    graph, y = captured(torch.ones(SIZE, SIZE, device=device).neg)
    move(y)
    with pytest.raises(RuntimeError, match="has moved since the capture"):
        graph.replay()


def test_autocast_keeps_no_cast_across_the_ends_of_a_capture(device):
    layer, x = torch.nn.Linear(4, 4).to(device), torch.ones(2, 4, device=device)
    with torch.autocast("npu"):
        before = layer(x)
        graph, y = captured(lambda: layer(x))
        assert_close(layer(x), before)
    layer.weight.detach().mul_(2)
    graph.replay()
    with torch.autocast("npu"):
        assert_close(y, layer(x))


def test_a_state_from_a_capture_means_nothing_outside_it(device):
    _, state = captured(torch.npu.get_rng_state)
    with pytest.raises(RuntimeError, match="saved during a graph's capture"):
        torch.npu.set_rng_state(state)


# Graphs that torch.compile captures behind the program's back.


def offloaded(y):
    side = torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        host = y.to("cpu", non_blocking=True)
    y.record_stream(side)
    return host


def emptied(y):
    host = y.cpu()
    y.untyped_storage().resize_(0)
    return host


KEEPS = [
    lambda y: y,
    lambda y: y.cpu(),
    lambda y: y[0],
    offloaded,
    emptied,
    torch.from_dlpack,
    lambda y: y.resize_(4096)[: SIZE * SIZE].cpu(),
    lambda y: formats.cast_(y, FRACTAL_NZ).cpu(),
    lambda y: y.add_(1).cpu(),
]


@pytest.mark.parametrize("first", range(len(KEEPS)))
def test_whatever_becomes_of_replayed_outputs(device, first):
    def run(compile):
        torch.compiler.reset()
        draw, x, weight = random.Random(first), *torch.ones(2, SIZE, SIZE, device=device)
        weight = weight.clone()
        function, kept = compile(lambda t: t * 2 + weight), []
        for step in range(16):
            keep = KEEPS[first] if step < 8 else draw.choice(KEEPS)
            kept.append(keep(function(x.fill_(step))))
            if step >= 8:
                formats.cast_(
                    weight.add_(torch.eye(SIZE, device=device)), draw.choice([None, FRACTAL_NZ])
                )
        torch.npu.synchronize()
        return [each.cpu() for each in kept]

    assert_close(run(lambda f: torch.compile(f, mode="reduce-overhead")), run(lambda f: f))


def test_replayed_outputs_that_are_views_of_each_other_stay_so(device):
    function = torch.compile(lambda x: ((y := x * 2), y[1:]), mode="reduce-overhead")
    kept = [function(torch.ones(3, device=device)) for _ in range(5)]
    for whole, part in kept:
        part.zero_()
        assert whole.tolist() == [2, 0, 0]


@pytest.mark.parametrize("mutates", [False, True])
def test_an_operator_that_is_tagged_unsafe_is_never_replayed(device, mutates):
    calls = []
    with torch.library._scoped_library("unsafe", "DEF") as library:
        schema = "count(Tensor(a!) x) -> ()" if mutates else "count(Tensor x) -> Tensor"
        library.define(schema, tags=[torch.Tag.cudagraph_unsafe])

        def count(x):
            calls.append(None)
            return (x.add_(len(calls)), None)[1] if mutates else x + len(calls)

        library.impl("count", count, "PrivateUse1")
        library.impl("count", lambda x: None if mutates else x.clone(), "Meta")

        def function(x):
            y = x * 2
            return y if torch.ops.unsafe.count(y) is None else torch.ops.unsafe.count(y) * 0 + y

        compiled, x = torch.compile(function, mode="reduce-overhead"), torch.zeros(1, device=device)
        with pytest.warns(UserWarning, match="cudagraph_unsafe"):
            compiled(x)
        for _ in range(4):
            before = len(calls)
            compiled(x)
            assert len(calls) > before
        torch.compiler.reset()


def test_other_threads_work_on_during_a_hidden_capture(device):
    """The capture is held open, in an operator of our own, until the other thread is through."""
    results = []

    def meanwhile():
        for _ in range(40):  # every stream of the pool
            with torch.npu.stream(torch.npu.Stream()):
                results.append(torch.ones(2, device=device).sum().item())
        torch.npu.synchronize()
        torch.manual_seed(0)
        results.append("done")

    with torch.library._scoped_library("hidden", "DEF") as library:
        library.define("pause(Tensor x) -> Tensor")

        def pause(x):
            if torch.npu.is_current_stream_capturing():
                thread = threading.Thread(target=meanwhile)
                thread.start(), thread.join()
            return x + 1

        library.impl("pause", pause, "PrivateUse1")
        library.impl("pause", torch.clone, "Meta")
        compiled = torch.compile(lambda x: torch.ops.hidden.pause(x), mode="reduce-overhead")
        x = torch.zeros(1, device=device)
        assert [compiled(x.fill_(n)).item() for n in range(4)] == [1, 2, 3, 4]
        torch.compiler.reset()
    assert results == [2] * 40 + ["done"]
