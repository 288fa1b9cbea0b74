"""torch's ways to train on many cards, each against the same training in one CPU process."""

import copy
import runpy

import processes
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from distributed import attention_checks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import (
    allreduce_hook,
    bf16_compress_hook,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.nn.functional import _all_gather_base
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

task = runpy.run_path(processes.ROOT / "examples/distributed/task.py")
# They share these ranks, since starting ranks is what takes the time.
globals().update(each for each in vars(attention_checks).items() if each[0].startswith("check_"))


def trained(model, device="cpu", rank=0, size=1):
    list(task["train"](model, device, rank, size))
    return model


def values(model):
    tensors = model.state_dict().values()
    return [getattr(tensor, "full_tensor", tensor.detach)().cpu() for tensor in tensors]


def sharded(model, mesh, **options):
    for part in [*model, model]:
        fully_shard(part, mesh=mesh, **options)
    return model


def mesh_of(me, *shape):
    names = ("replicas", "shards")[-len(shape) :]
    return DeviceMesh(me.device.type, torch.arange(me.size).view(shape), mesh_dim_names=names)


def assert_trains_as_one_process(me, model, **tolerances):
    actual = values(trained(model, me.device, me.rank, me.size))
    torch.testing.assert_close(actual, values(trained(task["new_model"]())), **tolerances)


def check_ddp(me):
    for options in [{}, {"gradient_as_bucket_view": True, "find_unused_parameters": True}]:
        model = task["new_model"]().to(me.device)
        nn.init.constant_(model[0].bias.detach()[: me.rank], 9)  # rank 0's weights count
        model = DistributedDataParallel(model, bucket_cap_mb=0.004, **options)
        if options:
            model.register_comm_hook(None, allreduce_hook)
        assert_trains_as_one_process(me, model)


def check_fsdp2_replicated_and_sharded(me):
    assert_trains_as_one_process(me, sharded(task["new_model"](), mesh_of(me, 2, -1)))


def check_fsdp2_and_its_checkpoint_on_another_mesh(me):
    model = sharded(task["new_model"](), mesh_of(me, -1))
    assert_trains_as_one_process(me, model)
    checkpoint.save(model.state_dict(), checkpoint_id=me.folder / "checkpoint")
    restored = sharded(task["new_model"](), mesh_of(me, 2, -1))
    checkpoint.load(restored.state_dict(), checkpoint_id=me.folder / "checkpoint")
    torch.testing.assert_close(values(restored), values(model), rtol=0, atol=0)


def check_fsdp2_in_mixed_precision(me):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    torch.manual_seed(0)
    layer, inputs = nn.Linear(8, 6, bias=False), torch.randint(4, (me.size, 8)).float()
    fully_shard(layer, mesh=mesh_of(me, -1), mp_policy=policy)
    outputs = layer(inputs[me.rank, None].to(me.device))
    outputs.sum().backward()
    assert outputs.dtype == torch.bfloat16
    assert torch.equal(layer.weight.grad.full_tensor().cpu(), inputs.mean(0).expand(6, 8))


def check_tensor_parallel(me):
    def new_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))

    expected, inputs = new_model(), torch.randn(5, 8)
    expected(inputs).square().sum().backward()
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(new_model().to(me.device), mesh_of(me, -1), plan)
    model(inputs.to(me.device)).square().sum().backward()
    torch.testing.assert_close(
        [parameter.grad.full_tensor().cpu() for parameter in model.parameters()],
        [parameter.grad for parameter in expected.parameters()],
    )


def check_sync_batch_norm(me):
    """Each rank has another number of samples. torch allows none only in float32."""
    torch.manual_seed(0)
    for affine, dtype, fewest in [
        (True, torch.float32, 0),
        (False, torch.float32, 1),
        (True, torch.bfloat16, 1),
    ]:
        counts = list(range(fewest, fewest + me.size))
        inputs, grads = torch.randn(2, sum(counts), 3, 4, 5) * 2 + 1
        whole = nn.BatchNorm2d(3, affine=affine)
        for parameter in whole.parameters():
            nn.init.normal_(parameter)
        layer = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)).to(me.device)
        batch = inputs.to(dtype, copy=True).requires_grad_()
        own = batch.detach().split(counts)[me.rank].to(me.device).requires_grad_()
        expected, actual = whole(batch), layer(own)
        expected.backward(grads.to(dtype))
        actual.backward(grads.to(dtype).split(counts)[me.rank].to(me.device))

        torch.testing.assert_close(actual.cpu(), expected.split(counts)[me.rank])
        torch.testing.assert_close(values(layer), values(whole))
        if len(own):
            torch.testing.assert_close(own.grad.cpu(), batch.grad.split(counts)[me.rank])
        for ours, theirs in zip(layer.parameters(), whole.parameters(), strict=True):
            grad = ours.grad if len(own) else torch.zeros_like(ours)
            dist.all_reduce(grad)
            torch.testing.assert_close(grad.cpu(), theirs.grad, rtol=1e-5, atol=1e-5)


def check_a_pipeline(me):
    model, (inputs, labels) = task["new_model"](), next(task["batches"]())
    nn.functional.cross_entropy(model(inputs), labels).backward()
    last = me.rank == me.size - 1
    layers = slice(me.rank, None if last else me.rank + 1)
    own = task["new_model"]()[layers].to(me.device)
    stage = PipelineStage(own, me.rank, me.size, me.device)
    schedule = Schedule1F1B(stage, n_microbatches=6, loss_fn=nn.functional.cross_entropy)
    arguments = [inputs.to(me.device)] if me.rank == 0 else []
    schedule.step(*arguments, target=labels.to(me.device) if last else None)
    torch.testing.assert_close(
        [parameter.grad.cpu() for parameter in own.parameters()],
        [parameter.grad for parameter in model[layers].parameters()],
    )


def check_a_group_with_gloo_for_the_cpu(me):
    own = dist.get_default_backend_for_device(me.device)
    group = dist.new_group(backend=f"cpu:gloo,{me.device.type}:{own}")
    for tensor in [torch.ones(2), torch.ones(2).to(me.device)]:
        dist.all_reduce(tensor, group=group)
        assert tensor.tolist() == [me.size] * 2


def check_ddp_in_bfloat16_and_its_times(me):
    layer = nn.Linear(1, 1, bias=False).to(me.device)
    model = DistributedDataParallel(layer)
    model.register_comm_hook(None, bf16_compress_hook)
    for _ in range(3):
        layer.zero_grad()
        model(torch.tensor([[1.001]]).to(me.device)).backward()
    assert layer.weight.grad.item() == 1
    assert "avg_forward_compute_time" in model._get_ddp_logging_data()


def check_gradients_through_gathering(me):
    own = torch.ones(2).to(me.device).requires_grad_()
    whole = _all_gather_base(torch.empty(2 * me.size, device=me.device), own)
    whole.backward(torch.arange(2.0 * me.size).to(me.device))
    assert own.grad.tolist() == [me.size * 2 * me.rank, me.size * (2 * me.rank + 1)]


def check_a_mesh_by_the_devices_name(me):
    mesh = init_device_mesh(me.device.type, (me.size,))
    assert type(mesh.device_type) is str
    assert mesh == fully_shard(nn.Linear(2, 4)).weight.device_mesh


def check_split_groups(me):
    def total(group):
        tensor = torch.tensor([10**me.rank]).to(me.device)
        dist.all_reduce(tensor, group=group)
        return tensor.item()

    dist.group.WORLD.bound_device_id = me.device  # as init_process_group(device_id=...) does
    for _ in range(2):  # torch gives the second the name of the first
        group = dist.split_group(split_ranks=[[0, 2], [1, 3]])
        assert (group.rank(), total(group)) == (me.rank // 2, [101, 1010][me.rank % 2])
        dist.destroy_process_group(group)
    # With a bound device, a mesh splits too.
    assert total(mesh_of(me, 2, 2).get_group("shards")) == [11, 1100][me.rank // 2]
    with pytest.raises(ValueError, match="Rank 7 is not in"):
        dist.split_group(split_ranks=[[0, 7]])
    three = dist.split_group(split_ranks=[[1, 2, 3]])
    assert total(three) == 1110 if me.rank else three is None
    if me.rank:
        two = dist.split_group(three, [[0, 2]])
        assert two is None if me.rank == 2 else total(two) == 1010
    left_out = dist.new_group([0, 1])
    assert me.rank > 1 or total(left_out) == 11
    dist.group.WORLD.bound_device_id = None


def check_work_that_is_pending_at_exit(me):
    """The program ends here, with no destroy_process_group()."""
    if me.rank == 0:
        dist.isend(torch.arange(3).to(me.device), 1)
    elif me.rank == 1:
        arrived = torch.zeros(3, dtype=torch.int64).to(me.device)
        dist.recv(arrived, 0)
        assert arrived.tolist() == [0, 1, 2]
