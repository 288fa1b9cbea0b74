"""Graphs for decoding: the same programs on both torch_npus, and the stand-in's own guards."""

import functools
import gc
import json
import re
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from witness import evidence

on_npu = pytest.mark.devices("npu")


@pytest.fixture
def programs(device):
    from serving import graph_programs

    return graph_programs


@pytest.mark.parametrize("genuine", [False, pytest.param(True, marks=evidence.needs_wheel)])
def test_the_sanitizer_passes_the_sound_programs_and_finds_the_races(genuine):
    launcher = [] if genuine else ["-m", "devicehub", "run", "-d", "npu", "--fallback", "error"]
    program = Path(__file__).with_name("graph_programs.py")
    done = evidence.emulate(*launcher, program, options=["--sanitize"], genuine=genuine)
    errors = json.loads(done.stdout.splitlines()[-1])
    races = re.findall(r"^sanitizer: race: (.*)", done.stderr, re.M)
    assert errors.pop("update_without_an_event")
    assert errors.pop("the_new_argument_is_still_being_written")
    assert len(errors) > 5
    assert "Exception ignored" not in done.stderr
    assert not any(errors.values()), "\n".join(errors.values())
    assert re.search(r"in a graph .* reads .* a task group's update .* writes", races[0])
    assert re.search(r"aclnnAdd in a graph .* reads .* aclnn\w*Muls .* writes", races[1])


@on_npu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_programs_in_the_late_order(device, programs, mode):
    torch.manual_seed(0)
    for program in programs.SOUND:
        with mode():
            program()


@on_npu
def test_updates_under_the_profiler(device, programs):
    with torch.profiler.profile() as profile:
        programs.replay_then_update()
    assert any(event.name == "aten::add" for event in profile.events())


@on_npu
def test_the_temporaries_of_an_update_last_as_long_as_its_graph(device, programs):
    x, side, graph = torch.ones(64, device=device), torch.npu.Stream(), torch.npu.NPUGraph()

    def scale(factor):
        x.mul_(x * factor)

    with torch.npu.graph(graph):
        task = programs.Task(scale, 2)
    task.update(side, 3)
    with torch.npu.stream(side):
        bystanders = [torch.zeros_like(x) for _ in range(100)]
    torch.npu.synchronize()
    graph.replay()
    assert x.tolist() == [3] * 64
    assert not torch.stack(bystanders).any()
    gc.collect()
    before = torch.npu.memory_reserved()
    del graph
    assert torch.npu.memory_reserved() < before
    with pytest.raises(RuntimeError, match="reset or deleted"):
        task.update(side, 3)


@on_npu
def test_a_capture_that_fails_in_a_group_leaves_the_stream_usable(device, programs):
    with pytest.raises(ZeroDivisionError), torch.npu.graph(torch.npu.NPUGraph()):
        programs.Task(lambda: 1 / 0)
    with pytest.raises(RuntimeError, match="has not ended"), torch.npu.graph(torch.npu.NPUGraph()):
        torch.npu.graph_task_group_begin(torch.npu.current_stream())
    programs.update_then_replay()


@on_npu
def test_misuses_are_refused(device, programs):
    npu, x, side = torch.npu, torch.ones(3, device=device), torch.npu.Stream()
    graph, task, *_ = programs.adding(x, x)
    raises = functools.partial(pytest.raises, (RuntimeError, TypeError))
    with raises(match="captures an NPUGraph"):
        npu.graph_task_group_begin(side)
    with raises(match="No task group"):
        npu.graph_task_group_end(side)
    with raises(match="graph_task_group_end returned"):
        npu.graph_task_update_begin(side, 1)
    with raises(match="stream of npu"):
        npu.graph_task_update_end(None)
    with raises(match="begun no update"):
        npu.graph_task_update_end(side)
    npu.graph_task_update_begin(side, task.handle)
    with raises(match="only 0 of"):
        npu.graph_task_update_end(side)
    with raises(match="once for each wait"):
        task.event.wait()
    with raises(match="cannot be used on npu:1"):
        task.event.record(npu.Stream(1))
    with raises(match="auto_dispatch_capture=True"):
        graph.update([{}])
    graph.reset()
    with raises(match="reset or deleted"):
        task.update(side, x, x, out=x)
    with npu.graph(graph, auto_dispatch_capture=True):
        y = torch.nn.functional.leaky_relu(-x, 0.5)
    with raises(match="1 calls to update"):
        graph.update([{}, {}])
    with raises(match="negative_slope"):
        graph.update([{"slope": "steep"}])
    graph.update([{"slope": 2}])
    graph.replay()
    assert_close(y, -2 * x)


@on_npu
def test_a_compiled_step_is_updated_and_a_misspelt_length_is_noticed(device, programs):
    torch.manual_seed(0)
    decoder, graph = programs.Decoder(), torch.npu.NPUGraph()

    @torch.compile(fullgraph=True)
    def model(x):
        x = decoder.attend(x, decoder.keys, decoder.values, **decoder.options)[0] * 2
        return decoder.attend(x, decoder.keys, decoder.values, **decoder.options)[0]

    model(decoder.query)
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        result = model(decoder.query)
    decoder.decode(lambda changes: (graph.replay(), graph.update([changes])), result)
    with pytest.warns(UserWarning, match="actual_seq_kvlen"):
        graph.update([{"actual_seq_kvlen": [1, 1]}])


@on_npu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_atbs_paged_attention_is_updated(device, programs, mode):
    torch.manual_seed(0)
    decoder, graph = programs.Decoder(), torch.npu.NPUGraph()
    cache = [each.unflatten(-1, (2, 16)) for each in (decoder.keys, decoder.values)]
    x, table = decoder.query, decoder.options["block_table"]

    def step(changes):
        graph.update([{"context_lens": torch.tensor(*changes.values())}])
        graph.replay()

    with mode():
        with torch.npu.graph(graph, auto_dispatch_capture=True):
            for _ in range(2):
                out, lengths = torch.empty_like(x), torch.tensor([1, 1])
                torch.ops.atb._npu_paged_attention(x, *cache, 2, 4, 0.25, table, lengths, out)
                x = out * 2
        decoder.decode(step, out)


@on_npu
def test_a_stream_can_be_told_to_wait(device):
    x, event, side = torch.ones(3, device=device), torch.npu.ExternalEvent(), torch.npu.Stream()
    side.wait_event(side.record_event())
    side.wait_event(event)
    with torch.npu.stream(side):
        y = x + 1
    x.mul_(2)
    assert torch.npu.current_stream().record_event(event) is event
    side.synchronize()
    assert y.tolist() == [3] * 3
