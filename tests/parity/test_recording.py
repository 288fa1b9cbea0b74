"""Recording on one device and replaying on another."""

import json
import zipfile

import processes
import pytest
import torch
from parity.planting import Planted, aten, line_of, train

import devicehub
from devicehub.parity import ParityError, replay, watch

BROADCAST = {"tensor": [0, [2**16, 2**16], [0, 0], 0, False, False]}


@pytest.fixture
def recording(tmp_path):
    with watch("cpu", record=tmp_path / "calls.zip"):
        torch.arange(6.0).view(2, 3).t().exp()
    return tmp_path / "calls.zip"


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(entries["manifest.json"])
    change(manifest)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in {**entries, "manifest.json": json.dumps(manifest)}.items():
            archive.writestr(name, data)
    return path


def test_replay_finds_a_fault_at_the_recorded_line(tmp_path):
    with watch("cpu", record=tmp_path / "calls.zip", sample=True):
        train()
    assert replay(tmp_path / "calls.zip", "cpu").ok
    with Planted(aten.elu_backward.default, lambda op, *args: op(*args) * 1.01):
        (divergence,) = replay(tmp_path / "calls.zip", "cpu").divergences
    assert divergence.site.line.number == line_of("functional.elu(")
    assert divergence.site.phase == "backward" and divergence.reproduced


@pytest.mark.devices("cpu_ref", "npu")
@pytest.mark.parametrize("to_device", [True, False])
def test_a_training_step_replays_in_both_directions(device, to_device, tmp_path):
    devicehub.use(device.type, fallback="allow")
    source, target = ("cpu", device) if to_device else (device, "cpu")
    with watch(source, record=tmp_path / "calls.zip", sample=True):
        train(device=source)
    report = replay(tmp_path / "calls.zip", target)
    assert report.ok and report.checked > 50 and not report.unchecked, str(report)


def test_a_few_calls_of_each_signature_are_kept(tmp_path):
    x = torch.ones(3)
    with watch("cpu", record=tmp_path / "calls.zip"):
        for _ in range(20):
            x = x.sin()
    assert replay(tmp_path / "calls.zip", "cpu").calls == 3


def test_large_calls_are_cropped_to_the_limit(tmp_path):
    table, tokens = torch.randn(5000, 96, requires_grad=True), torch.randint(5000, (200,))
    with watch("cpu", record=tmp_path / "calls.zip", record_limit=300_000) as report:
        logits = torch.embedding(table, tokens) @ table.t()
        torch.nn.functional.cross_entropy(logits, tokens).backward()
    assert (tmp_path / "calls.zip").stat().st_size < 300_000
    replayed = replay(tmp_path / "calls.zip", "cpu")
    assert replayed.ok and replayed.checked == report.checked


def test_a_run_that_records_nothing_keeps_the_older_file(recording):
    before = recording.read_bytes()
    with pytest.raises(KeyError), watch("cpu", record=recording):
        raise KeyError
    assert recording.read_bytes() == before and list(recording.parent.iterdir()) == [recording]


def test_truncated_damaged_and_foreign_files_are_refused(recording):
    whole = recording.read_bytes()
    values = torch.arange(6.0).numpy().tobytes()
    for data, complaint in [
        (whole[: len(whole) // 2], "truncated"),
        (b"", "not a parity recording"),
        (whole.replace(values, values[::-1]), "damaged"),
    ]:
        recording.write_bytes(data)
        with pytest.raises(ParityError, match=complaint):
            replay(recording, "cpu")
    torch.save(torch.nn.Linear(1, 1), recording)
    with pytest.raises(ParityError, match="not a parity recording"):
        replay(recording, "cpu")
    with pytest.raises(ParityError, match="No such file"):
        replay(recording.with_name("missing"), "cpu")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda manifest: manifest.update(version=2), "format version 2"),
        (lambda manifest: manifest["calls"][1].update(op="aten::from_file"), "not a computation"),
        (lambda manifest: manifest["calls"][1].update(args=[{"torch": "load"}]), "no dtype"),
        (lambda manifest: manifest["calls"][1]["args"][0]["tensor"].__setitem__(3, 9), "bounds"),
        (lambda manifest: manifest.pop("calls"), "damaged: 'calls' is missing"),
        (lambda manifest: manifest["calls"][0].update(args=[2**64]), "more than 64 bits"),
        (lambda manifest: manifest["calls"][0].update(kwargs={"layout": -1}), "-1 is no layout"),
        (lambda manifest: manifest["calls"][0].update(args=[2**31]), "arange.* limit of 4 GiB"),
        (lambda manifest: manifest["calls"][1].update(args=[BROADCAST]), "exp.* limit of 4 GiB"),
    ],
)
def test_an_edited_manifest_is_refused(recording, change, complaint):
    with pytest.raises(ParityError, match=complaint):
        replay(rewritten(recording, change), "cpu")


def test_a_recording_that_was_zipped_again_is_named(recording):
    with zipfile.ZipFile(recording) as archive:
        manifest = archive.read("manifest.json")
    with zipfile.ZipFile(recording, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", manifest)
    with pytest.raises(ParityError, match="is compressed"):
        replay(recording, "cpu")


def test_wild_indices_from_a_faulty_forward_pass_reach_no_cpu_kernel(tmp_path):
    def wild(op, *args):
        values, indices = op(*args)
        return values, indices + 2**40

    x = torch.randn(1, 1, 4, 4, requires_grad=True)
    with (
        Planted(aten.max_pool2d_with_indices.default, wild),
        Planted(aten.max_pool2d_with_indices_backward.default, lambda op, g, x, *_: x * 0),
        watch("cpu", record=tmp_path / "calls.zip") as report,
    ):
        torch.nn.functional.max_pool2d(x, 2).sum().backward()
    assert report.first_divergence.op == "aten::max_pool2d_with_indices"
    assert replay(tmp_path / "calls.zip", "cpu").ok


def test_random_damage_ends_in_a_report_or_a_clear_error():
    totals = json.loads(processes.run(processes.ROOT / "tests/parity/fuzzing.py", 800).stdout)
    assert totals["refused"] > 400 and totals["replayed"] > 100


def test_an_operator_that_is_missing_here_is_listed(recording):
    rewritten(recording, lambda manifest: manifest["calls"][1].update(op="vendor::exp"))
    assert [remark.op for remark in replay(recording, "cpu").unchecked] == ["vendor::exp"]
