"""``torch.<device>`` beyond the runtime's own tests, and the stand-in's names."""

import re

import pytest
import torch
from processes import ROOT, environment, run_code, run_devicehub
from torch.utils.checkpoint import checkpoint


@pytest.fixture
def module(device):
    return torch.get_device_module(device)


def test_legacy_tensor_types(device, module):
    made = module.LongTensor([1, 2])
    assert (made.tolist(), made.dtype, made.device.type) == ([1, 2], torch.int64, device.type)
    assert module.FloatTensor(2, 3, device=1).shape == (2, 3)
    assert module.FloatTensor(2, device=1).device.index == 1
    assert isinstance(made, module.LongTensor)
    assert not isinstance(made, module.IntTensor) and not isinstance(made.cpu(), module.LongTensor)
    assert isinstance(torch.ones(2).type(module.HalfTensor), module.HalfTensor)


def test_a_stream_context_can_be_entered_again(device, module):
    side = module.Stream(1, priority=-1)
    context = module.stream(side)
    for _ in range(2):
        with context, context, module.stream(None):
            assert (module.current_device(), module.current_stream()) == (1, side)
        assert module.current_device() == 0
        assert module.current_stream(1) == module.default_stream(1)


def test_memory_reports_agree(device, module):
    kept = torch.empty(3 << 20, dtype=torch.uint8, device=device)
    allocated = module.memory_allocated()
    assert allocated >= kept.nbytes
    assert module.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["current"] == allocated
    assert re.search(rf"Allocated memory.*? {allocated / 2**20:.2f} ", module.memory_summary())
    assert "large" not in module.memory_summary(abbreviated=True)


def test_the_memory_fraction_can_be_read_back(device, module):
    module.set_per_process_memory_fraction(0.5, 1)
    fractions = [module.get_per_process_memory_fraction(card) for card in range(2)]
    module.set_per_process_memory_fraction(1.0, 1)
    assert fractions == [1, 0.5]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_repeats_the_dropout(device, reentrant):
    x = torch.ones(256, device=device, requires_grad=True)
    dropped = checkpoint(torch.nn.Dropout(), x, use_reentrant=reentrant)
    dropped.sum().backward()
    assert x.grad.equal(dropped)


def test_peer_access_checks_its_cards(device, module):
    assert not module.can_device_access_peer(0, 1)
    with pytest.raises(RuntimeError):
        module.can_device_access_peer(0, 50)


@pytest.mark.devices("npu")
def test_submodules_import_under_both_names(device):
    from torch.npu.amp import GradScaler
    from torch_npu.npu.amp import autocast

    assert (GradScaler, autocast) == (torch.npu.amp.GradScaler, torch.npu.amp.autocast)


def test_ascends_variables_choose_cards_and_make_launches_block():
    done = run_devicehub(
        *("run", "-d", "npu", "--", "python", "-c"),
        "import torch\n"
        "print(torch.npu.device_count(), torch.version.cann[0].isdigit())\n"
        "torch.ones(3).npu().index_select(0, torch.tensor([7]).npu())\n"
        "print('not reached')",
        env=environment(ASCEND_RT_VISIBLE_DEVICES="1", ASCEND_LAUNCH_BLOCKING="1"),
        check=False,
    )
    assert done.stdout == "1 True\n"
    assert "in aten::index_select" in done.stderr


def test_a_program_written_for_cuda_runs(tmp_path):
    script = ROOT / "examples" / "written_for_cuda.py"
    output = run_devicehub("run", "-d", "npu", "--fallback", "error", script, tmp_path).stdout
    first, _, last = map(float, re.findall(r"on npu:0: loss (\S+)", output))
    assert last < first / 2
    assert "[npu] aten::" in output and (tmp_path / "model.pt").exists()


def test_every_way_to_name_cuda_means_the_device():
    run_code(
        """
        import io, devicehub
        devicehub.use("cpu_ref")
        import torch

        with torch.device("cpu"):
            torch.ones(1)
        devicehub.alias_cuda("gloo")
        from torch.cuda.amp import autocast

        x, file = torch.ones(2, 2), io.BytesIO()
        torch.save(x, file)
        torch.cuda.set_device("cuda:1")
        with torch.device("cuda"):
            in_context = torch.zeros(1)
        made = [
            in_context,
            x.cuda(),
            x.cuda(torch.device("cuda", 1)),
            x.to("cuda", torch.half),
            x.to(device=torch.device("cuda:1")),
            x.type("torch.cuda.IntTensor"),
            x.type(torch.cuda.IntTensor),
            x.new_zeros(2, device="cuda"),
            torch.ones_like(x, device="cuda"),
            torch.tensor([1], device="cuda"),
            torch.rand(2, device="cuda", generator=torch.Generator("cuda")),
            torch.load(io.BytesIO(file.getvalue()), map_location="cuda:1"),
            torch.load(io.BytesIO(file.getvalue()), map_location={"cpu": "cuda:1"}),
            torch.load(io.BytesIO(file.getvalue()), map_location=lambda storage, _: storage.cuda()),
            torch.serialization.default_restore_location(x.untyped_storage(), "cuda:1"),
            torch.nn.Linear(1, 1).cuda().weight,
            torch.nn.Linear(1, 1).to("cuda").weight,
            torch.nn.Linear(1, 1, device="cuda").weight,
        ]
        assert {str(tensor.device) for tensor in made} == {"cpu_ref:1"}, made
        assert made[0].is_cuda and not x.is_cuda and x.to("cpu") is x
        assert isinstance(torch.default_generator, torch.Generator)
        for context in (autocast(), torch.autocast(device_type="cuda")):
            with context:
                assert (made[1] @ made[1]).dtype == torch.half
        assert torch.cuda.memory_allocated("cuda:1") > 0
        assert torch.jit.CompilationUnit("def f(): return torch.ones(2)\\n").f().sum() == 2
        torch.manual_seed(1)

        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
        assert torch.distributed.get_backend() == "gloo"
        """,
        env=environment(GLOO_SOCKET_IFNAME="lo"),
    )
