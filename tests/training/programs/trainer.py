"""Lightning, which chooses the device and starts the second rank itself."""

import lightning
import task
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = task.new_model("dense")

    def train_dataloader(self):
        shares = list(task.batches(self.global_rank, self.trainer.world_size))
        return torch.utils.data.DataLoader(shares, batch_size=None)

    def training_step(self, words):
        loss = self.model(words, labels=words).loss
        task.report(loss, self.model)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), **task.ADAM)


trainer = lightning.Trainer(
    accelerator="auto", devices=2, max_epochs=1, use_distributed_sampler=False, barebones=True
)
trainer.fit(Module())
