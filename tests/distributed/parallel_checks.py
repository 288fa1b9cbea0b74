"""torch's ways to train on many cards, each against the same training in one CPU process."""

import runpy

import processes
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

task = runpy.run_path(processes.ROOT / "examples/distributed/task.py")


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


def check_a_group_with_gloo_for_the_cpu(me):
    own = dist.get_default_backend_for_device(me.device)
    group = dist.new_group(backend=f"cpu:gloo,{me.device.type}:{own}")
    for tensor in [torch.ones(2), torch.ones(2).to(me.device)]:
        dist.all_reduce(tensor, group=group)
        assert tensor.tolist() == [me.size] * 2
