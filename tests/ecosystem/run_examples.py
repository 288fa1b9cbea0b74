"""Runs the Hugging Face examples in one interpreter: ``run_examples.py cpu|npu FOLDER``.

The CPU run first makes the tiny models, and ends by activating npu far too late.
"""

import json
import runpy
import sys
from pathlib import Path

import accelerate
import torch
import transformers

import devicehub

EXAMPLES = Path(__file__).parents[2] / "examples" / "huggingface"
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the film book long song very short play was great dull"


def make_models(folder):
    vocabulary = {word: number for number, word in enumerate([*WORDS.split(), "lovely", "awful"])}
    tokenizer = transformers.DistilBertTokenizer(vocab=vocabulary)
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    common = {"vocab_size": len(vocabulary), "initializer_range": 0.2}
    bert = {**common, "dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2}
    no_dropout = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
    gpt = {**common, "n_embd": 32, "n_layer": 4, "n_head": 2, "n_positions": 16}
    torch.manual_seed(0)
    models = {
        "bert": transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**bert)),
        "steady_bert": transformers.DistilBertForMaskedLM(
            transformers.DistilBertConfig(**bert, **no_dropout)
        ),
        "gpt": transformers.GPT2LMHeadModel(
            transformers.GPT2Config(**gpt, bos_token_id=2, eos_token_id=None, pad_token_id=0)
        ),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def example(name, *arguments):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    with devicehub.routes() as routes:
        result = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](*map(str, arguments))
    return {**result, "native": sorted(routes.native)}


def activate_late(folder):
    from transformers.integrations import npu_flash_attention

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.Accelerator()
    try:
        devicehub.use("npu")
    except devicehub.ActivationError as error:
        refusal = str(error)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    devicehub.use("npu")
    ones = torch.ones(1, 4, 2, 8, device="npu")
    attended = npu_flash_attention.npu_flash_attn_func(ones, ones, ones, causal=True)
    return {
        "refusal": refusal,
        "fine_tune": example("fine_tune", folder / "steady_bert"),
        "attention": attended.mean().item(),
    }


def main(device, folder):
    if device == "cpu":
        make_models(folder)
    results = {
        "fine_tune": example("fine_tune", folder / "steady_bert"),
        "lora": example("lora", folder / "gpt"),
        "fill_mask": example("fill_mask", folder / "bert", device),
        "device_map": example("device_map", folder / "gpt"),
        "accelerate_loop": example("accelerate_loop"),
        "diffusion": example("diffusion"),
    }
    if device == "cpu":
        results["late"] = activate_late(folder)
    else:
        results["with_dropout"] = example("fine_tune", folder / "bert")
    (folder / f"{device}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
