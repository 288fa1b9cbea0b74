import copy
import pickle

import pytest
import safetensors.torch
import torch
from ecosystem import checkpoint_cases
from on_device import saved
from processes import ROOT, environment, run_code


def contents(device):
    if device.type != "npu":
        return checkpoint_cases.contents(device)
    import torch_npu

    return checkpoint_cases.contents(device, lambda tensor: torch_npu.npu_format_cast(tensor, 29))


@pytest.mark.parametrize(
    "options", [{"weights_only": True}, {"weights_only": False}, {"mmap": True}]
)
def test_tensors_come_back_on_their_card(device, tmp_path, options):
    torch.save(contents(torch.device(device.type, 1)), tmp_path / "file")
    loaded = torch.load(tmp_path / "file", **options)
    assert loaded["whole"].device.index == 1
    checkpoint_cases.check(loaded, device.type)


def test_the_older_file_format_works(device):
    file = saved(contents(device), _use_new_zipfile_serialization=False)
    checkpoint_cases.check(torch.load(file), device.type)


def test_map_location_moves_tensors_either_way(device, tmp_path):
    first, second = (f"{device.type}:{card}" for card in range(2))
    torch.save(contents(device), tmp_path / "device")
    torch.save(contents(torch.device("cpu")), tmp_path / "cpu")
    for file, location, expected in [
        ("device", "cpu", "cpu"),
        ("device", {first: second}, second),
        ("device", lambda storage, tag: storage, "cpu"),
        ("cpu", device, first),
        ("cpu", second, second),
        ("cpu", lambda storage, tag: getattr(storage, device.type)(1), second),
    ]:
        loaded = torch.load(tmp_path / file, map_location=location)
        assert loaded["whole"].device == torch.device(expected)
        checkpoint_cases.check(loaded, torch.device(expected).type)
    with pytest.raises(RuntimeError, match="device_count"):
        torch.load(tmp_path / "device", map_location=f"{device.type}:50")


def test_saving_waits_for_queued_work(device):
    total = torch.zeros(1000, device=device)
    for _ in range(50):
        total += 1
    assert torch.load(saved(total), map_location="cpu").eq(50).all()


def test_deepcopy_keeps_views_and_leaves_the_original(device):
    original = contents(device)
    checkpoint_cases.check(copy.deepcopy(original), device.type)
    checkpoint_cases.check(original, device.type)


def test_pickle_keeps_values_and_devices(device):
    original = contents(device)
    torch.testing.assert_close(pickle.loads(pickle.dumps(original)), original, rtol=0, atol=0)


def test_safetensors_writes_and_reads(device, tmp_path):
    tensors = {name: tensor.detach() for name, tensor in contents(device).items() if name != "view"}
    safetensors.torch.save_file(tensors, tmp_path / "file")
    # safetensors knows a fixed list of device names.
    place = "npu:0" if device.type == "npu" else "cpu"
    loaded = safetensors.torch.load_file(tmp_path / "file", device=place)
    torch.testing.assert_close(loaded, {name: t.to(place) for name, t in tensors.items()})


def test_training_resumes_exactly(device):
    def start():
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout()).to(device)
        return model, torch.optim.AdamW(model.parameters())

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.randn(3, 4, device=device)).square().sum().backward()
        optimizer.step()
        return model[0].weight.cpu()

    module = torch.get_device_module(device)
    unbroken, resumed = start(), start()
    step(*unbroken)
    file = saved([*(part.state_dict() for part in unbroken), module.get_rng_state()])
    expected = step(*unbroken)
    *states, random_state = torch.load(file, map_location=device)
    for part, state in zip(resumed, states, strict=True):
        part.load_state_dict(state)
    module.set_rng_state(random_state)
    assert step(*resumed).equal(expected)


def test_plain_pytorch_opens_the_files(device, tmp_path):
    torch.save(contents(device), tmp_path / "file")
    run_code(
        f"""
        import sys
        sys.modules["devicehub"] = sys.modules["torch_npu"] = None  # importing either now fails
        import torch
        from ecosystem import checkpoint_cases
        for mmap in (False, True):
            loaded = torch.load({str(tmp_path / "file")!r}, map_location="cpu", mmap=mmap)
            checkpoint_cases.check(loaded, "cpu")
        """,
        env=environment(ROOT / "tests", TORCH_DEVICE_BACKEND_AUTOLOAD="0"),
    )
