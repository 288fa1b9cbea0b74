"""``watch()`` on plain CPU tensors, over planted kernels. None of this needs the bridge."""

import gc
import json
import sys
import tracemalloc

import processes
import pytest
import torch
from parity.planting import Net, Planted, aten, line_of, run_script, train
from torch.utils.checkpoint import checkpoint

from devicehub.parity import watch


def ignores_strides(op, x, *args):
    return op(x.as_strided(x.shape, x.contiguous().stride()), *args)


def ignores_offset(op, x):
    return op(x.as_strided(x.shape, x.stride(), 0))


def overruns(op, x, value):
    if not x.is_contiguous():
        x.as_strided((1,), (1,), x.storage_offset() + x.shape[-1]).fill_(value)
    return op(x, value)


def forgets_causal(op, query, key, value, *args, **kwargs):
    return op(query, key, value)


def forgets_statistics(op, x, weight, bias, mean, variance, *args):
    return op(x, weight, bias, mean.clone(), variance.clone(), *args)


def clobbers_input(op, x):
    result = op(x)
    x.data.mul_(2)
    return result


def last_of_list_lost(op, targets, sources, weight):
    op(targets, sources, weight)
    targets[-1].data.zero_()


def scaled(op, *args, **kwargs):
    return op(*args, **kwargs) * 1.001


def nan_in_one_place(op, x):
    return op(x).masked_fill(x == x.max(), torch.nan)


FAULTS = {
    "strides": (aten.elu.default, ignores_strides, "functional.elu(", "Net.blocks.0", "forward"),
    "offset": (aten.sigmoid.default, ignores_offset, "torch.sigmoid(", "Net.blocks.0", "forward"),
    "overrun": (aten.fill_.Scalar, overruns, ".fill_(", "Net", "forward"),
    "mask": (
        aten._scaled_dot_product_flash_attention_for_cpu.default,
        forgets_causal,
        "is_causal=True",
        "Net.blocks.0",
        "forward",
    ),
    "statistics": (
        aten.native_batch_norm.default,
        forgets_statistics,
        "self.batch(",
        "Net.batch",
        "forward",
    ),
    "input": (aten.sigmoid.default, clobbers_input, "torch.sigmoid(", "Net.blocks.0", "forward"),
    "nan": (aten.sigmoid.default, nan_in_one_place, "torch.sigmoid(", "Net.blocks.0", "forward"),
    "backward": (aten.sigmoid_backward.default, scaled, "sigmoid(", "Net.blocks.1", "backward"),
    "indices": (aten.embedding_dense_backward.default, scaled, "embed(", "Net.embed", "backward"),
    "list": (aten._foreach_lerp_.Scalar, last_of_list_lost, "optimizer.step(", "", "optimizer"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_traced_and_reproduced(fault, monkeypatch):
    op, kernel, fragment, module, phase = FAULTS[fault]
    with Planted(op, kernel), watch("cpu") as report:
        train(foreach=True)
    assert {divergence.op for divergence in report.divergences} == {op.name()}
    first = report.first_divergence
    site = first.site
    assert (site.line.number, site.module, site.phase) == (line_of(fragment), module, phase)
    assert first.reproduced and len(first.script) < 1800, first.script
    run_script(first.script, monkeypatch)
    with pytest.raises(AssertionError, match="not close"):
        run_script(first.script, monkeypatch, Planted(op, kernel))


def test_a_sound_run_is_checked_whole_and_left_unchanged():
    train(2)
    unwatched = torch.get_rng_state()
    with watch("cpu") as report:
        train(2, fused=True)
    assert torch.equal(torch.get_rng_state(), unwatched)
    assert report.ok and report.checked > 150
    assert {remark.reason for remark in report.unchecked} == {"its result is random"}
    assert report.checked + sum(remark.count for remark in report.unchecked) == report.calls


def test_a_fault_past_a_size_keeps_its_size_and_a_short_script(monkeypatch):
    def wraps(op, x):
        return op(x[torch.arange(len(x)) % 2**16])

    with Planted(aten.tanh.default, wraps), watch("cpu") as report:
        torch.randn(300_000, 4).tanh()
    script = report.first_divergence.script
    assert "75000" in script and len(script) < 1000
    with pytest.raises(AssertionError):
        run_script(script, monkeypatch, Planted(aten.tanh.default, wraps))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_backward_names_the_forward_line(reentrant):
    blocks, x = Net().blocks, torch.randn(2, 5, 24, requires_grad=True)
    with Planted(aten.sigmoid_backward.default, scaled), watch("cpu") as report:
        checkpoint(blocks, x, use_reentrant=reentrant).sum().backward()
    assert report.first_divergence.site.line.number == line_of("torch.sigmoid(")


def test_inference_mode_is_checked_by_the_same_operators():
    model = Net().eval()
    with Planted(aten.convolution.default, scaled), torch.inference_mode(), watch("cpu") as report:
        model(torch.zeros(1, 4, dtype=torch.int64))
    assert [divergence.op for divergence in report.divergences] == ["aten::convolution"]


def test_custom_operators(monkeypatch):
    @torch.library.custom_op("parity_test::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @torch.library.custom_op("parity_test::noise", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(x)

    with Planted(torch.ops.parity_test.double.default, scaled), watch("cpu") as report:
        noise(double(torch.ones(4)))
    assert [divergence.op for divergence in report.divergences] == ["parity_test::double"]
    assert [remark.op for remark in report.unchecked] == ["parity_test::noise"]


def test_dropout_is_judged_by_its_own_mask(monkeypatch):
    def unscaled(op, x, p, train):
        _, kept = op(x, p, train)
        return x * kept, kept

    with watch("cpu") as report:
        torch.native_dropout(torch.ones(100), 0.3, True)
    assert report.ok and not report.unchecked
    with Planted(aten.native_dropout.default, unscaled), watch("cpu") as report:
        torch.native_dropout(torch.ones(100), 0.3, True)
    run_script(report.first_divergence.script, monkeypatch)


def test_either_of_two_writes_to_one_index_may_win():
    def backwards(op, x, indices, values):
        return op(x, [indices[0].flip(0)], values.flip(0))

    with Planted(aten.index_put_.default, backwards), watch("cpu") as report:
        torch.zeros(3)[torch.tensor([1, 1])] = torch.tensor([4.0, 5.0])
    assert report.ok and "repeated" in report.unchecked[0].reason


def test_an_index_out_of_range_must_be_refused(monkeypatch):
    planted = Planted(aten.embedding.default, lambda op, table, at: op(table, at % len(table)))
    with planted, watch("cpu") as report:
        torch.embedding(torch.ones(4, 2), torch.tensor([1, 9]))
    assert report.first_divergence.kind == "accepted"
    run_script(report.first_divergence.script, monkeypatch)
    with pytest.raises(SystemExit):
        run_script(report.first_divergence.script, monkeypatch, planted)


def test_unusual_calls_raise_no_alarm():
    with watch("cpu") as report:
        x = torch.randn(4, 4, dtype=torch.complex64)
        torch.mm(x.conj(), x).imag.sum().item()
        torch.add(torch.ones(3), 1, out=torch.empty(0))
        (torch.eye(3).to_sparse() * 2).to_dense().nonzero()
        torch.ones(0, 3).expand(2, 0, 3).sum(1).equal(torch.zeros(2, 3))
        torch.zeros(100_000)[50_000:50_004].add_(1)
        torch.nn.LSTM(3, 4)(torch.ones(2, 1, 3))[0].sum().backward()
    assert report.ok, str(report)
    assert {remark.reason for remark in report.unchecked} == {"its result is random"}


def test_the_first_nan_and_infinity_are_located():
    with watch("cpu") as report:
        x = torch.zeros(2).masked_fill(torch.tensor([True, False]), -torch.inf).exp()
        (x.log() + 1) * 0
    assert report.ok
    assert (report.first_infinity.op, report.first_nan.op) == ("aten::log", "aten::mul.Tensor")


def test_tolerance_and_precision():
    def verdict(**options):
        with Planted(aten.mm.default, scaled), watch("cpu", **options) as report:
            torch.rand(8, 8) @ torch.rand(8, 8)
        return report.ok

    assert verdict(rtol=0.01) and verdict(precision={"aten::mm": 10})
    assert not (verdict() or verdict(precision={"aten::bmm": 10}))
    with pytest.raises(ValueError, match="mantissa"):
        verdict(precision={"mm": 10})


def test_sampling_checks_every_signature_ever_less_often():
    x, y = torch.ones(3), torch.ones(4)
    with watch("cpu", sample=True) as report:
        for step in range(70):
            x * (step / 2)
        y * 2.0
    assert (report.calls, report.checked) == (71, 4)


def test_memory_does_not_grow_with_steps():
    x = torch.ones(3, requires_grad=True)

    def held_after(steps):
        for _ in range(steps):
            x.sigmoid().sum().backward()
        gc.collect()
        sys._clear_type_cache()  # It keeps up to 4,096 names of attributes alive.
        return tracemalloc.get_traced_memory()[0]

    with Planted(aten.sum.default, scaled), watch("cpu", sample=False) as report:
        held_after(200)
        tracemalloc.start()
        early, late = held_after(1), held_after(200)
        tracemalloc.stop()
    # The plot's points come and go, up to their bound.
    assert late - early < 150_000 and len(report.points) <= 1000
    assert [divergence.count for divergence in report.divergences] == [401]


def test_names_and_source_lines_stay_text(tmp_path, monkeypatch):
    hostile = "<img src=x onerror=alert(1)>[bold]\x1b\nraise SystemError"
    model = torch.nn.Sequential()
    model.add_module(hostile, torch.nn.Sigmoid())
    with Planted(aten.sigmoid.default, scaled), watch("cpu") as report:
        model(torch.ones(2))  # </pre><script>alert(2)</script>
    report.save_html(tmp_path / "report.html")
    report.save_json(tmp_path / "report.json")
    page = (tmp_path / "report.html").read_text()
    assert "<img" not in page and "<script" not in page and "&lt;script&gt;alert(2)" in page
    assert "[bold]" in str(report) and "\x1b" not in str(report)
    saved = json.loads((tmp_path / "report.json").read_text())
    assert not saved["ok"] and saved["divergences"][0]["site"]["module"].endswith(hostile)
    run_script(report.first_divergence.script, monkeypatch)


def test_the_end_of_a_large_input_is_guarded_too():
    def clobbers_last(op, x):
        result = op(x)
        x[-1] += 1
        return result

    x = torch.zeros(700_001)
    with Planted(aten.cos.default, clobbers_last), watch("cpu") as report:
        x.sin().cos().sin_()
    (divergence,) = report.divergences
    assert divergence.output == "self" and "[700000]" in divergence.message


def test_dynamo_is_not_imported_and_never_traces_the_checks():
    processes.run_code("""
        import sys, torch
        from devicehub.parity import watch
        with watch("cpu"):
            torch.ones(2).exp()
        assert "torch._dynamo" not in sys.modules

        traced = []
        compiled = torch.compile(lambda x: x.sin(), backend=lambda g, _: traced.append(g) or g)
        with watch("cpu") as report:
            compiled(torch.ones(2))
        assert report.ok and report.checked == 2, report
        assert all(len(graph.graph.nodes) == 3 for graph in traced)
        assert not torch._dynamo.utils.counters["graph_break"]
    """)


def steps_checked(losses, **options):
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.0)
    with watch("cpu", **options) as report:
        for loss in losses:
            optimizer.zero_grad()
            (weight.mean() * loss).backward()
            optimizer.step()
    assert [step.loss for step in report.steps][:41] == losses[:41]
    return [step.number for step in report.steps if step.error is not None]


def test_a_window_a_period_and_a_spike_choose_the_steps():
    calm = [1.0] * 40
    assert steps_checked(calm, steps=(5, 7)) == [5, 6, 7]
    assert steps_checked(calm, sample=16) == [1, 2, 16, 32]
    assert steps_checked([*calm, 9.0, *calm], sample=True) == [1, 2, 42, 43, 44, 64]
    assert steps_checked([*calm, *[torch.inf] * 9], sample=True) == [1, 2, 42, 43, 44]
    with pytest.raises(ValueError, match="first and a last"):
        steps_checked(calm, steps=(7, 5))
