"""Accelerate finds the cards and HCCL by itself. It prints the same losses as `python task.py`.

Usage: devicehub run -d npu -- \
           accelerate launch --multi_gpu --num_processes 2 examples/distributed/with_accelerate.py
"""

import task
from accelerate import Accelerator

accelerator = Accelerator()
model = accelerator.prepare(task.new_model())

for loss in task.train(
    model, accelerator.device, accelerator.process_index, accelerator.num_processes
):
    mean = accelerator.gather(loss).mean()
    if accelerator.is_main_process:
        task.report(mean)
accelerator.end_training()
