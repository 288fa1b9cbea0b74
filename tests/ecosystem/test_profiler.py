import json

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function


def by_name(profiler):
    return {row.key: row for row in profiler.key_averages()}


def test_each_operator_gets_its_own_device_time(device):
    large = torch.ones(384, 384, device=device, requires_grad=True)
    with profile() as profiler, record_function("step"):
        torch.nn.functional.linear(large, large).sum().backward()
    rows = by_name(profiler)
    kernels = rows[f"[{device.type}] aten::mm"]
    assert kernels.count == rows["aten::mm"].count == 3
    assert rows["aten::mm"].self_device_time_total == pytest.approx(kernels.device_time_total)
    assert rows["aten::linear"].self_device_time_total == 0
    assert 0 < rows["aten::linear"].device_time_total < kernels.device_time_total
    assert rows["step"].device_time_total >= rows["aten::linear"].device_time_total
    assert f"Self {device.type.upper()}" in profiler.key_averages().table()


def test_the_trace_has_a_lane_for_each_card_and_stream(device, tmp_path):
    module = torch.get_device_module(device)
    side = module.Stream(1)
    with profile() as profiler:
        torch.ones(4).to(device).neg().exp()
        with module.stream(side):
            torch.ones(4, device=device)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    work = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy")]
    assert [(event["name"].split("] ")[1], event["pid"], event["tid"]) for event in work] == [
        ("copy to the card", 0, 0),
        ("aten::neg", 0, 0),
        ("aten::exp", 0, 0),
        ("aten::fill_.Scalar", 1, side.stream_id),
    ]
    launch = next(event for event in events if event["name"] == "aten::exp")
    assert work[2]["args"]["External id"] == launch["args"]["External id"]
    assert launch["ts"] <= work[2]["ts"] + 50 < launch["ts"] + 5e6  # the two clocks are tied
    labels = [event["args"]["labels"] for event in events if event["name"] == "process_labels"]
    assert f"{device.type}:1" in labels


def test_a_profile_of_the_cpu_alone_leaves_the_device_out(device):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        torch.ones(4, device=device).neg()
    assert "aten::neg" in by_name(profiler)
    assert not [name for name in by_name(profiler) if name.startswith("[")]


def test_a_schedule_records_only_its_active_steps(device):
    counts, x = [], torch.ones(4, device=device)

    def ready(profiler):
        counts.append(by_name(profiler)[f"[{device.type}] aten::neg"].count)

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=2)
    with profile(schedule=schedule, on_trace_ready=ready) as profiler:
        for _ in range(9):
            x.neg()
            profiler.step()
    assert counts == [2, 2]


def test_a_long_profile_loses_nothing(device):
    x = torch.ones(4, device=device)
    with profile(activities=[ProfilerActivity.PrivateUse1]) as profiler:
        for _ in range(4200):
            x.neg_()
    assert by_name(profiler)[f"[{device.type}] aten::neg_"].count == 4200


def test_the_autograd_profiler_has_device_time_too(device):
    x = torch.ones(384, 384, device=device)
    with torch.autograd.profiler.profile(use_device=device.type) as profiler:
        x.mm(x)
    assert by_name(profiler)["aten::mm"].device_time_total > 0


def test_memory_is_attributed_to_operators(device):
    x = torch.ones(1 << 18, device=device)
    with profile(profile_memory=True) as profiler:
        kept = x.neg()
    assert kept.nbytes <= by_name(profiler)["aten::neg"].device_memory_usage < 2 * kept.nbytes


@pytest.mark.devices("npu")
def test_torch_npus_profiler_calls_write_a_trace(device, tmp_path):
    from torch_npu import profiler

    config = profiler._ExperimentalConfig(
        profiler_level=profiler.ProfilerLevel.Level1,
        aic_metrics=profiler.AiCMetrics.PipeUtilization,
        export_type=[profiler.ExportType.Text],
    )
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=0, warmup=1, active=1, repeat=1, skip_first=1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path), analyse_flag=False),
        record_shapes=True,
        experimental_config=config,
    ) as running:
        for _ in range(3):
            marked = torch.npu.mstx.range_start("marked", torch.npu.current_stream())
            torch.ones(4, device=device).neg()
            torch.npu.mstx.range_end(marked)
            running.step()
    (trace,) = tmp_path.iterdir()
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert (names.count("[npu] aten::neg"), names.count("marked")) == (1, 1)
