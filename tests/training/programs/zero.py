"""DeepSpeed's ZeRO, at the stage that the argument gives."""

import sys

import deepspeed
import task
import torch.distributed as dist

deepspeed.init_distributed()
rank, ranks = dist.get_rank(), dist.get_world_size()
model = task.new_model("dense")
config = {
    "train_batch_size": task.BATCH,
    "optimizer": {"type": "AdamW", "params": task.ADAM},
    "gradient_clipping": 0,
    "zero_optimization": {"stage": int(sys.argv[1]), "stage3_param_persistence_threshold": 0},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
for words in task.batches(rank, ranks):
    words = words.to(engine.device)
    loss = engine(words, labels=words).loss
    engine.backward(loss)
    engine.step()
    task.report(loss, model)
dist.destroy_process_group()
