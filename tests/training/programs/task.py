"""The models and data that the programs here train. As a script, it trains one in one CPU process.

The programs are what a user would write for an Ascend machine, and use nothing of this project.
"""

import json
import os
import sys

import torch
import torch.distributed as dist

STEPS, BATCH, LENGTH, WORDS = 6, 4, 16, 64
# Adam would hide a gradient that is wrong by a factor, were its epsilon not this large.
ADAM = {"lr": 0.05, "eps": 0.01, "weight_decay": 0.01}


def new_model(kind):
    import transformers

    torch.manual_seed(0)
    sizes = {
        "vocab_size": WORDS,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "use_cache": False,
    }
    if kind == "dense":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **experts))


def batches(rank=0, ranks=1):
    """This rank's share of each batch. Each row counts upwards, so there is something to learn."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        first = torch.randint(WORDS, (BATCH, 1), generator=generator)
        yield ((first + torch.arange(LENGTH)) % WORDS)[rank::ranks].contiguous()


def join():
    """Returns this rank's card."""
    import torch_npu  # noqa: F401

    device = torch.device("npu", int(os.environ["LOCAL_RANK"]))
    torch.npu.set_device(device)
    dist.init_process_group("hccl")
    return device


def report(loss, model):
    """Records the mean loss of all ranks, and what this one holds, in the folder $REPORTS."""
    loss, rank = loss.detach().clone(), 0
    if dist.is_initialized():
        dist.all_reduce(loss)
        loss, rank = loss / dist.get_world_size(), dist.get_rank()
    held = [each.to_local() if hasattr(each, "to_local") else each for each in model.parameters()]
    line = {
        "loss": loss.item(),
        "devices": sorted({str(tensor.device) for tensor in [loss, *held]}),
        "weights": sum(tensor.numel() for tensor in held),
        "torch_npu": getattr(sys.modules.get("torch_npu"), "__file__", None),
    }
    with open(os.path.join(os.environ["REPORTS"], f"{rank}.jsonl"), "a") as file:
        print(json.dumps(line), file=file)


def train(model, device, rank=0, ranks=1, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM, **options)
    for words in batches(rank, ranks):
        words = words.to(device)
        loss = model(words, labels=words).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        report(loss, model)


if __name__ == "__main__":
    train(new_model(sys.argv[1]), "cpu")
