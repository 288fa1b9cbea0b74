"""Lightning's Trainer and Fabric on two ranks, against the same training in plain torch on the CPU.

``lightning`` is imported before the plugin is activated, and the older packages after.
"""

import importlib
import os
import pickle

import lightning
import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)
STEPS = 4
HALVES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def new_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.8, momentum=0.9)


def batches(rank=0, size=1):
    return torch.randn(8, 6, generator=torch.Generator().manual_seed(1))[None, rank::size]


def loss_of(outputs):
    """Small enough that the scaler's first gradients fit float16."""
    return (outputs.float() - 1).square().mean() / 8


def assert_losses(actual, precision="32-true"):
    layers, losses = new_layers(), []
    optimizer = new_optimizer(layers)
    for _ in range(STEPS):
        optimizer.zero_grad()
        losses.append(loss_of(layers(batches()[0])))
        losses[-1].backward()
        optimizer.step()
    epsilon = torch.finfo(HALVES.get(precision, torch.float32)).eps
    assert actual == pytest.approx([loss.item() for loss in losses], abs=epsilon)


def fit(me, package=lightning, epochs=STEPS, checkpoint=None, **options):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = new_layers()

        def training_step(self, batch):
            outputs = self.layers(batch)
            assert outputs.device == me.device
            assert outputs.dtype == HALVES.get(options.get("precision"), torch.float32)
            losses.append(self.trainer.strategy.reduce(loss_of(outputs.detach())).item())
            return loss_of(outputs)

        def configure_optimizers(self):
            return new_optimizer(self)

    losses = []
    trainer = package.Trainer(max_epochs=epochs, **QUIET, **options)
    data = list(batches(trainer.global_rank, trainer.world_size))
    trainer.fit(Model(), torch.utils.data.DataLoader(data, None, sampler=[0]), ckpt_path=checkpoint)
    return trainer, losses


def assert_fabric_trains(me, package=lightning, precision="32-true", **options):
    fabric = package.Fabric(precision=precision, **options)
    fabric.launch()
    model, losses = fabric.setup_module(new_layers()), []
    optimizer = fabric.setup_optimizers(new_optimizer(model))
    model.module[0].register_forward_hook(lambda *call: kinds.add((call[2].device, call[2].dtype)))
    kinds = set()
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(model(fabric.to_device(batches(fabric.global_rank, fabric.world_size)[0])))
        fabric.backward(loss)
        optimizer.step()
        losses.append(fabric.all_reduce(loss.detach()).item())
    assert kinds == {(me.device, HALVES.get(precision, torch.float32))}
    assert_losses(losses, precision)


def check_one_card(me):
    assert_losses(fit(me, devices=[me.rank])[1])
    assert_fabric_trains(me, devices=f"{me.rank},", precision="bf16-mixed")
    trainer, losses = fit(me, accelerator=me.device.type, devices=[me.rank], precision="16-mixed")
    assert_losses(losses, "16-mixed")
    assert trainer.precision_plugin.scaler.state_dict()["_growth_tracker"] > 0
    assert pickle.loads(pickle.dumps(trainer.accelerator)).name() == me.device.type
    assert trainer.accelerator.get_device_stats(me.device)["allocated_bytes.all.peak"] > 0


def check_the_older_packages(me):
    if me.rank:
        assert_losses(fit(me, importlib.import_module("pytorch_lightning"), devices=[1])[1])
    else:
        assert_fabric_trains(me, importlib.import_module("lightning_fabric"), devices=1)


def check_the_choice_of_devices(me):
    assert lightning.Trainer(accelerator="cpu", **QUIET).strategy.root_device.type == "cpu"
    assert lightning.Trainer(**QUIET).device_ids == [0, 1]
    for wrong in [3, [0, 0], "2,", -2]:
        with pytest.raises(ValueError, match="cards, of which there are 2"):
            lightning.Fabric(devices=wrong)


def check_the_sanity_check_leaves_the_generator_alone(me):
    with lightning.pytorch.utilities.seed.isolate_rng():
        drawn = torch.rand(3, device=me.device)
    assert torch.equal(drawn, torch.rand(3, device=me.device))


def check_ddp_resumes_and_takes_a_hook(me):
    def hook(calls, bucket):
        calls.append(bucket.index())
        return allreduce_hook(None, bucket)

    os.environ |= {"LOCAL_RANK": str(me.rank), "MASTER_PORT": "1"}  # the ranks have met already
    trainer, first = fit(me, epochs=2)
    trainer.save_checkpoint(me.folder / "half.ckpt")
    calls = []
    strategy = lightning.pytorch.strategies.DDPStrategy(ddp_comm_state=calls, ddp_comm_hook=hook)
    assert_losses(first + fit(me, checkpoint=me.folder / "half.ckpt", strategy=strategy)[1])
    assert len(calls) == 2
    assert_fabric_trains(me)


def check_fsdp(me):
    assert_losses(fit(me, strategy="fsdp", precision="16-mixed")[1], "16-mixed")
    assert_fabric_trains(me, strategy="fsdp")
