"""The models that vLLM serves in the check, and what they give on the CPU in float32."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 16
#: The longest takes two steps of 128 tokens, and two blocks of the cache.
PROMPT_LENGTHS = (5, 7, 158)
TINY = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 256,
}
EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}


class Reference(NamedTuple):
    folder: Path
    model: torch.nn.Module
    prompts: list[list[int]]
    tokens: list[list[int]]
    logprobs: list[list[float]]


@torch.inference_mode()
def greedy(model, prompts):
    """For prompts of one length: the tokens, their log-probabilities, and their least lead."""
    ids, cache, steps = torch.as_tensor(prompts), None, []
    options = {"output_router_logits": True} if hasattr(model.config, "num_experts") else {}
    decided = torch.ones(len(ids), dtype=torch.bool)
    for _ in range(NEW_TOKENS):
        output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1, **options)
        for scores in output.get("router_logits", ()):
            # Near a tie between experts, float16 may rightly take the other one.
            last = scores.view(*ids.shape, -1)[:, -1].topk(EXPERTS["num_experts_per_tok"] + 1)
            decided &= last.values[:, -2] - last.values[:, -1] > 0.01
        steps.append(output.logits[:, -1].log_softmax(-1).topk(2))
        ids, cache = steps[-1].indices[:, :1], output.past_key_values
    values, indices = (torch.stack(part, 1) for part in zip(*steps, strict=True))
    return indices[..., 0], values[..., 0], (values[..., 0] - values[..., 1]).amin(1) * decided


def reference(folder, model, candidates):
    """Of each length's candidates, takes the prompt that is furthest from a tie between tokens."""
    chosen = []
    for prompts in candidates:
        tokens, logprobs, leads = greedy(model, prompts)
        best = leads.argmax()
        chosen.append([part[best].tolist() for part in (prompts, tokens, logprobs)])
    return Reference(folder, model, *map(list, zip(*chosen, strict=True)))


def smollm2(_folder):
    folder = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    texts = [
        "The capital of France is",
        "To boil an egg, you first",
        " ".join(f"Room {number} is on floor {number // 10}." for number in range(11, 40)),
    ]
    encode = transformers.AutoTokenizer.from_pretrained(folder).encode
    prompts = [torch.tensor([encode(t)[:n]]) for t, n in zip(texts, PROMPT_LENGTHS, strict=True)]
    return reference(Path(folder), model, prompts)


def tiny(config):
    """With its usual small weights, such a model would repeat its input whatever its layers did."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            # Larger queries make attention sharp enough for a few lost tokens to matter.
            weight.uniform_(0.8, 1.6).mul_(1.25 if "q_norm" in name else 1)
        else:
            weight.normal_(std=0.5 if "embed" in name else weight.shape[-1] ** -0.5)
        weight.copy_(weight.bfloat16().half())  # exact in each dtype that vLLM loads it in
    return model


def random_prompts():
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(256, (128, length), generator=generator) for length in PROMPT_LENGTHS]


def saved(folder, model):
    model.save_pretrained(folder)
    return reference(folder, model, random_prompts())


def qwen3(folder):
    return saved(folder, tiny(transformers.Qwen3Config(**TINY)))


def qwen3_moe(folder):
    return saved(folder, tiny(transformers.Qwen3MoeConfig(**TINY, **EXPERTS)))


class Int8Linear(torch.nn.Module):
    """W8A8: weights with a scale for each output, times inputs with one for each token, or with a
    fixed scale and offset."""

    def __init__(self, weight, fixed=None):
        super().__init__()
        self.scale = (weight.abs().amax(1) / 127).bfloat16().float()
        self.integers = (weight / self.scale[:, None]).round().clamp(-128, 127)
        self.fixed = fixed

    def forward(self, x):
        scale, offset = self.fixed or (x.abs().amax(-1, keepdim=True) / 127, 0)
        integers = (x / scale + offset).round().clamp(-128, 127)
        return (integers - offset) @ self.integers.T * scale * self.scale

    def checkpoint(self):
        """As Huawei's ModelSlim stores it for float16, or without a fixed scale for bfloat16."""
        tensors = {
            "weight": self.integers.to(torch.int8),
            "weight_scale": self.scale[:, None],
            "weight_offset": torch.zeros_like(self.scale[:, None]),
        }
        if not self.fixed:
            return tensors
        scale, offset = self.fixed
        return tensors | {
            "input_scale": torch.tensor([scale]),
            "input_offset": torch.tensor([offset], dtype=torch.int8),
            "quant_bias": (-offset * self.integers.sum(1)).int(),
            "deq_scale": (scale * self.scale).view(torch.int32).long(),
        }


def quantized(folder, kind, fixed):
    model = tiny(transformers.Qwen3Config(**TINY, architectures=["Qwen3ForCausalLM"]))
    tensors = model.state_dict()
    kinds = dict.fromkeys(tensors, "FLOAT")
    for name, module in list(model.named_modules()):
        if name.endswith("_proj"):
            model.set_submodule(name, layer := Int8Linear(module.weight, fixed))
            stored = {f"{name}.{key}": value for key, value in layer.checkpoint().items()}
            tensors, kinds = tensors | stored, kinds | dict.fromkeys(stored, kind)
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    (folder / "quant_model_description.json").write_text(json.dumps(kinds))
    return reference(folder, model, random_prompts())


def qwen3_w8a8(folder):
    return quantized(folder, "W8A8", fixed=(1 / 32, 3))


def qwen3_w8a8_dynamic(folder):
    return quantized(folder, "W8A8_DYNAMIC", fixed=None)
