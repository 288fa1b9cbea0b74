"""Hugging Face's models, with random weights and inputs so small that the host sets the pace."""

from __future__ import annotations

import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.timing import Time, timed

Step = Callable[[], object]
NEW_TOKENS = 16
SIZES = {
    **{"vocab_size": 1000, "hidden_size": 128, "intermediate_size": 256},
    **{"num_hidden_layers": 4, "num_attention_heads": 4},
}
DECODER = {**SIZES, "num_key_value_heads": 2, "head_dim": 32}
JOBS = [
    *(f"Qwen3 {job}" for job in ("training", "forward", "generate")),
    *(f"Qwen3-MoE {job}" for job in ("training", "generate")),
    *(f"{model} {job}" for model in ("BERT", "ResNet-50") for job in ("training", "forward")),
]


def _model(name: str) -> tuple[Any, dict[str, Tensor]]:
    import transformers as hf

    torch.manual_seed(0)
    if name == "ResNet-50":
        images = {"pixel_values": torch.randn(2, 3, 64, 64), "labels": torch.tensor([0, 1])}
        return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)), images
    tokens = dict.fromkeys(("input_ids", "labels"), torch.randint(1000, (2, 16)))
    if name == "BERT":
        return hf.BertForMaskedLM(hf.BertConfig(**SIZES)).bfloat16(), tokens
    if name == "Qwen3":
        return hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER)).bfloat16(), tokens
    # The other ways of running experts have shapes that depend on values.
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
    config = hf.Qwen3MoeConfig(**DECODER, **experts, moe_intermediate_size=64)
    return hf.Qwen3MoeForCausalLM(config).bfloat16(), tokens


def _step(device: str, job: str, compiled: bool) -> Step:
    name, kind = job.split()
    model, inputs = _model(name)
    model.to(device).train(kind == "training")
    inputs = {key: value.to(device) for key, value in inputs.items()}
    if compiled:
        model.forward = torch.compile(model.forward)
    if kind != "training":
        del inputs["labels"]
        if kind == "forward":
            return torch.no_grad()(lambda: model(**inputs))
        return lambda: model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    optimizer = torch.optim.AdamW(model.parameters())

    def train() -> None:
        model(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return train


class _Branches:
    """Null kernels leave nonsense in tensors. So each branch on one still waits for the device, but
    then goes the way that it went on the CPU, under every backend."""

    def __init__(self, on_cpu: Step) -> None:
        taken: dict[object, list[bool]] = defaultdict(list)
        self.run(on_cpu, lambda place, value: taken[place].append(value) or value)
        self.answers = {place: itertools.cycle(values) for place, values in taken.items()}

    def run(self, step: Step, answer: Callable[[object, bool], bool] | None = None) -> None:
        def branch(tensor: Tensor) -> bool:
            caller, value = sys._getframe(1), torch._C.TensorBase.__bool__(tensor)
            place = caller.f_code, caller.f_lineno
            if answer:
                return answer(place, value)
            return value if tensor.is_cpu else next(self.answers[place])

        torch.Tensor.__bool__ = branch
        try:
            step()
        finally:
            del torch.Tensor.__bool__


@functools.cache
def _warm(device: str, job: str, compiled: bool) -> Step:
    step = _step(device, job, compiled)
    if job.endswith("generate"):
        step = functools.partial(_Branches(_step("cpu", job, False)).run, step)
    for _ in range(5):
        step()
    return step


def _time(device: str, job: str, compiled: bool) -> Time:
    """Of several steps in a row, since the first finds another client's data in the caches."""
    step, count = _warm(device, job, compiled), 1 if job.endswith("generate") else 4
    return timed(device, lambda: [step() for _ in range(count)], count)


def eager(device: str, job: str) -> Time:
    return _time(device, job, False)


def compiled(device: str, job: str) -> Time:
    """With ``torch.compile``'s default arguments. The optimizer and ``generate`` stay eager."""
    return _time(device, job, True)
