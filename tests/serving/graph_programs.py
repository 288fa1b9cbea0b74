"""Programs that update graphs, for either torch_npu. Each checks itself against the CPU.

Run as a script, it prints each one's error. Those in ``RACES`` are faulty, and need the sanitizer.
"""

import json
import traceback

import torch
import torch_npu
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.testing import assert_close

npu = torch.npu


class Task:
    """A call that is captured behind an external event, as serving programs do."""

    def __init__(self, function, *args, **kwargs):
        stream, self.function, self.event = npu.current_stream(), function, npu.ExternalEvent()
        self.event.wait(stream)
        self.event.reset(stream)
        npu.graph_task_group_begin(stream)
        function(*args, **kwargs)
        self.handle = npu.graph_task_group_end(stream)
        assert isinstance(self.handle, torch_npu._C._NPUTaskGroupHandle)

    def update(self, stream, *args, **kwargs):
        with npu.stream(stream):
            npu.graph_task_update_begin(stream, self.handle)
            self.function(*args, **kwargs)
            npu.graph_task_update_end(stream)
            self.event.record(stream)


def adding(x, y):
    """A graph of (2 x + y) squared, whose addition can be updated."""
    graph, total = npu.NPUGraph(), torch.empty_like(x)
    with npu.graph(graph):
        doubled = x * 2
        task = Task(torch.add, doubled, y, out=total)
        result = total * total
    return graph, task, doubled, total, result


def new_numbers_and_addresses(replay_first):
    x, others = torch.arange(6.0), [torch.randn(6) for _ in range(3)]
    on_card, side = [each.npu() for each in (x, *others)], npu.Stream()
    graph, task, doubled, total, result = adding(*on_card[:2])
    # A call that comes again gets a kept executor, which then has to follow the addresses.
    for index, alpha in [(0, 1), (1, 3), (2, 3), (0, 3), (1, 3), (1, 5)]:
        if replay_first:
            graph.replay()
        task.update(side, doubled, on_card[1 + index], alpha=alpha, out=total)
        if not replay_first:
            graph.replay()
        assert_close(result.cpu(), (2 * x + alpha * others[index]) ** 2)


def update_then_replay():
    new_numbers_and_addresses(replay_first=False)


def replay_then_update():
    new_numbers_and_addresses(replay_first=True)


def an_update_stays_and_spares_other_graphs():
    x, graphs, handles = torch.ones(3).npu(), [npu.NPUGraph(), npu.NPUGraph()], []
    for graph in graphs:
        with npu.graph(graph):
            npu.graph_task_group_begin(npu.current_stream())
            x.mul_(2).add_(1)
            handles.append(npu.graph_task_group_end(npu.current_stream()))
    stream = npu.Stream()
    with npu.stream(stream):
        npu.graph_task_update_begin(stream, handles[0])
        x.mul_(3).add_(2)
        npu.graph_task_update_end(stream)
        for index in (0, 1, 0):
            graphs[index].replay()
        assert x.tolist() == [35] * 3


def a_graph_records_an_external_event():
    x, graph, event, side = torch.ones(3).npu(), npu.NPUGraph(), npu.ExternalEvent(), npu.Stream()
    with npu.graph(graph):
        x.mul_(2)
        event.record()
    with npu.stream(side):
        event.wait()
        event.reset()
        y = x + 1
    graph.replay()
    with npu.stream(side):
        assert y.tolist() == [3] * 3


class Decoder:
    """Two requests and two layers of attention, over a paged cache in which heads are grouped."""

    def __init__(self, version=""):
        self.attend = getattr(torch_npu, f"npu_fused_infer_attention_score{version}")
        self.cache = torch.randn(2, 4, 128, 2 * 16).half()
        self.table = torch.tensor([[2, 0], [1, 3]], dtype=torch.int32)
        self.keys, self.values = (each.npu() for each in self.cache)
        self.query = torch.zeros(2, 4, 16).half().npu()
        names = ["num_heads", "scale", "actual_seq_lengths", "actual_seq_lengths_kv"]
        if version:
            names = ["num_query_heads", "softmax_scale", "actual_seq_qlen", "actual_seq_kvlen"]
        self.lengths = names[-1]
        self.options = dict(zip(names, [4, 0.25, [1, 2], [1, 1]], strict=True))
        self.options |= {"input_layout": "TND", "num_key_value_heads": 2, "block_size": 128}
        self.options["block_table"] = self.table.npu()

    def expected(self, query, lengths):
        rows = []
        for row, blocks, length in zip(query.float(), self.table, lengths, strict=True):
            keys, values = (
                self.cache[:, blocks].view(2, -1, 2, 16)[:, :length].float().transpose(1, 2)
            )
            rows.append(attention(row[:, None], keys, values, enable_gqa=True)[:, 0])
        return torch.stack(rows).half()

    def decode(self, step, result):
        for lengths in ([5, 127], [6, 128], [7, 129], [7, 129], [7, 129], [200, 3]):
            query = torch.randn(2, 4, 16).half()
            self.query.copy_(query)
            step({self.lengths: lengths})
            expected = self.expected(self.expected(query, lengths) * 2, lengths)
            assert_close(result.cpu(), expected, atol=2e-3, rtol=2e-3)


def decoding_by_hand():
    decoder, graph, side, layers = Decoder(), npu.NPUGraph(), npu.Stream(), []
    x, cache, weak = decoder.query, (decoder.keys, decoder.values), torch_npu._C._weak_ref_tensor
    with npu.graph(graph):
        workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace(
            x, *cache, **decoder.options
        )
        for _ in range(2):
            out = [torch.empty_like(x), x.new_empty(1)]
            task = Task(
                decoder.attend.out, x, *cache, workspace=workspace, out=out, **decoder.options
            )
            layers.append((task, weak(x), [*map(weak, out)]))
            x = out[0] * 2

    def step(changes):
        graph.replay()
        for task, query, out in layers:
            options = decoder.options | changes
            task.update(side, query, *cache, workspace=workspace, out=out, **options)

    decoder.decode(step, out[0])


def decoding_with(version):
    decoder, graph = Decoder(version), npu.NPUGraph()
    cache = decoder.keys, decoder.values
    with npu.graph(graph, auto_dispatch_capture=True):
        x = decoder.attend(decoder.query, *cache, **decoder.options)[0] * 2
        out = [torch.empty_like(x), x.new_empty(1)]
        query = f"_npu_fused_infer_attention_score{version}_get_max_workspace"
        workspace = getattr(torch_npu, query)(x, *cache, **decoder.options)
        decoder.attend.out(x, *cache, workspace=workspace, out=out, **decoder.options)

    def step(changes):
        graph.update(cpu_update_input=[changes])
        graph.replay()

    decoder.decode(step, out[0])


def decoding_with_automatic_groups():
    decoding_with("")
    decoding_with("_v2")


@npu.register_npu_graph_handler(["leaky_relu.default", "leaky_relu.out"])
class LeakyRelu(npu.NpuGraphOpHandler):
    UPDATE_SPECS = {"leaky_relu.out": [("arg", 1, "slope")]}  # noqa: RUF012

    @classmethod
    def prepare_capture(cls, func, args, kwargs):
        return torch.ops.aten.leaky_relu.out, args, {"out": torch.empty_like(args[0])}


def a_handler_of_the_programs_own():
    def model(x, first, second):
        return torch.nn.functional.leaky_relu(torch.nn.functional.leaky_relu(x, first) - 1, second)

    x, graph = torch.randn(8), npu.NPUGraph()
    on_card = x.npu()
    with npu.graph(graph, auto_dispatch_capture=True):
        result = model(on_card, 0.5, 0.5)
    for slopes in ([0.25], [2.0, 3.0]):
        graph.update(cpu_update_input=[{"slope": slope} for slope in slopes])
        graph.replay()
        assert_close(result.cpu(), model(x, slopes[0], slopes[-1]))


def a_weak_reference_keeps_no_memory():
    x = torch.arange(12.0).npu().view(3, 4)[1:].t()
    alias = torch_npu._C._weak_ref_tensor(x)
    alias.add_(1)
    assert_close(x.cpu(), torch.arange(1.0, 13).view(3, 4)[1:].t())
    before = npu.memory_allocated()
    del x
    assert npu.memory_allocated() < before


def a_tensor_from_an_address():
    x = torch.arange(12.0).npu()
    storage = torch_npu._C._construct_storage_from_data_pointer(x.data_ptr(), x.device, 48)
    layout = {"dtype": x.dtype, "size": (2, 2), "stride": (1, 4), "storage_offset": 1}
    alias = torch_npu._C._construct_NPU_Tensor_From_Storage_And_Metadata(layout, storage)
    assert alias.data_ptr() == x[1:].data_ptr()
    assert (alias.shape, alias.stride()) == ((2, 2), (1, 4))
    with npu.stream(side := npu.Stream()):
        assert torch_npu._C._npu_getCurrentRawStream(0) == side.npu_stream


def update_without_an_event():
    x, graph, side = torch.ones(3).npu(), npu.NPUGraph(), npu.Stream()
    with npu.graph(graph):
        npu.graph_task_group_begin(npu.current_stream())
        x.mul_(2)
        handle = npu.graph_task_group_end(npu.current_stream())
    with npu.stream(side):
        npu.graph_task_update_begin(side, handle)
        x.mul_(3)
        npu.graph_task_update_end(side)
    graph.replay()


def the_new_argument_is_still_being_written():
    x, side = torch.ones(3).npu(), npu.Stream()
    graph, task, doubled, total, _ = adding(x, x)
    y = x.clone()
    npu.synchronize()
    with npu.stream(npu.Stream()):
        y.mul_(2)
    graph.replay()
    task.update(side, doubled, y, out=total)
    npu.current_stream().synchronize()


SOUND = [
    update_then_replay,
    replay_then_update,
    an_update_stays_and_spares_other_graphs,
    a_graph_records_an_external_event,
    decoding_by_hand,
    decoding_with_automatic_groups,
    a_handler_of_the_programs_own,
    a_weak_reference_keeps_no_memory,
    a_tensor_from_an_address,
]
RACES = [update_without_an_event, the_new_argument_is_still_being_written]

if __name__ == "__main__":
    errors = {}
    torch.manual_seed(0)
    for program in SOUND + RACES:
        try:
            program()
            errors[program.__name__] = ""
        except Exception:
            errors[program.__name__] = traceback.format_exc()
        npu.synchronize()
    alive_at_exit = adding(*[torch.ones(1).npu()] * 2)
    print(json.dumps(errors))
