"""A few LoRA steps with PEFT.

devicehub run -d npu examples/huggingface/lora.py [MODEL]
"""

import sys

import peft
import torch
import transformers


def main(name: str = "distilbert/distilgpt2") -> dict:
    torch.manual_seed(0)
    device = peft.utils.infer_device()
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    model = peft.get_peft_model(model, config).to(device).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer("the film was very long", return_tensors="pt").input_ids.to(device)

    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    losses = []
    for _ in range(3):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return {"device": loss.device.type, "losses": losses}


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
