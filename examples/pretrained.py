"""Runs pretrained Hugging Face models on a device with no CPU fallback, and judges the results.

Usage: python examples/pretrained.py [-d DEVICE] [MODEL ...]

Each model runs forward and backward, and language models also generate, in float32 and under
autocast. The reference is the CPU in float64. Every output and gradient may be at most ``SLACK``
times as far from it as the CPU itself is in the same precision. In half precision that is the
worst of three CPU runs with weights nudged by far less than they are rounded, since one run can be
lucky.

Where the CPU's own error is so large that this allows more than ``MOST_ALLOWED`` of a tensor's
norm, passing says little, and the tensor is counted as unjudged.
"""

import argparse
import copy
import math
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import Tensor, nn

import devicehub

MODELS = {
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
    "distilbert/distilbert-base-uncased": "AutoModelForMaskedLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "microsoft/resnet-50": "AutoModelForImageClassification",
    "openai/whisper-tiny": "AutoModelForSpeechSeq2Seq",
}
PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)
SLACK = 4
MOST_ALLOWED = 0.25
NEW_TOKENS = 6
#: As in training, this keeps float16 gradients from vanishing.
LOSS_SCALE = 64

Inputs = dict[str, Tensor]


def load(name: str) -> tuple[nn.Module, Inputs]:
    import transformers

    model = getattr(transformers, MODELS[name]).from_pretrained(name, dtype=torch.float32)
    random = torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        image = torch.randn(1, 3, 224, 224, generator=random)
        return model, {"pixel_values": image, "labels": torch.tensor([281])}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = tokenizer("The capital of France is Paris, and that of Italy is", return_tensors="pt")
    inputs = {key: text[key] for key in ("input_ids", "attention_mask")}
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.randn(1, 80, 3000, generator=random) / 4}
    return model, {**inputs, "labels": text["input_ids"]}


@contextmanager
def placed(
    model: nn.Module, inputs: Inputs, device: str, precision: torch.dtype
) -> Iterator[tuple[Any, Inputs]]:
    """Copies of both on the device, under autocast if the precision is half."""
    dtype = torch.promote_types(precision, torch.float32)
    moved = {
        key: each.to(device, dtype if each.is_floating_point() else each.dtype)
        for key, each in inputs.items()
    }
    with torch.autocast(device, precision if precision != dtype else None, precision != dtype):
        yield copy.deepcopy(model).to(device, dtype), moved


def generates(model: Any) -> bool:
    return hasattr(model, "generate") and model.can_generate()


def generate(model: Any, inputs: Inputs, **options: Any) -> Any:
    prompt = {key: each for key, each in inputs.items() if key != "labels"}
    return model.eval().generate(
        **prompt, max_new_tokens=NEW_TOKENS, return_dict_in_generate=True, **options
    )


def run(model: nn.Module, inputs: Inputs, device: str, precision: torch.dtype) -> dict[str, Tensor]:
    """Outputs, gradients and buffers by name, on the CPU."""
    with placed(model, inputs, device, precision) as (model, inputs):
        output = model(**inputs)
        results = {"logits": output.logits, "loss": output.loss}
        if generates(model):
            # The same tokens are forced on every device, so that each step's logits compare.
            forced = generate(
                model,
                inputs,
                do_sample=False,
                prefix_allowed_tokens_fn=lambda _, tokens: [40 + len(tokens)],
                output_logits=True,
            )
            results["generated logits"] = torch.stack(forced.logits)
    (output.loss * LOSS_SCALE).backward()
    results |= {f"gradient of {n}": p.grad for n, p in model.named_parameters() if p.requires_grad}
    results |= {name: each for name, each in model.named_buffers() if "running" in name}
    return {name: each.detach().cpu() for name, each in results.items() if each is not None}


def distance(result: Tensor, reference: Tensor) -> float:
    return float(torch.linalg.vector_norm(result.double() - reference).nan_to_num(math.inf))


def roundings(model: nn.Module, precision: torch.dtype) -> Iterator[nn.Module]:
    """The model, and for half precision two copies that differ by far less than its rounding.

    That makes activations round the other way here and there, which alone moves the CPU's error in
    a gradient of t5-small by a factor of five. So one run is no measure of it.
    """
    yield model
    for seed in range(0 if precision == torch.float32 else 2):
        random, nudged = torch.Generator().manual_seed(seed), copy.deepcopy(model)
        for parameter in nudged.parameters():
            noise = torch.randn(parameter.shape, generator=random)
            parameter.data *= 1 + noise * (torch.finfo(precision).eps / 64)
        yield nudged


def baseline(model: nn.Module, inputs: Inputs) -> dict[Any, Any]:
    """The reference, the CPU's distances from it in each precision, and its greedy tokens.

    Call this where no NPU is active: transformers then changes attention masks, even the CPU's.
    """
    reference = run(model, inputs, "cpu", torch.float64)
    known: dict[Any, Any] = {"reference": reference}
    for precision in PRECISIONS:
        errors = known[precision] = dict.fromkeys(reference, 0.0)
        for variant in roundings(model, precision):
            results = run(variant, inputs, "cpu", precision)
            for name, exact in reference.items():
                errors[name] = max(errors[name], distance(results[name], exact))
    if generates(model):
        known["greedy"] = generate(copy.deepcopy(model), inputs, do_sample=False).sequences
    return known


def cpu_errors(known: dict[Any, Any], precision: torch.dtype) -> dict[str, float]:
    """The CPU can be lucky with a small tensor, so its error counts as at least its usual one."""
    sizes = {name: float(each.norm()) for name, each in known["reference"].items()}
    relative = sorted(known[precision][name] / size for name, size in sizes.items() if size)
    usual = relative[len(relative) // 2]
    return {name: max(known[precision][name], usual * size) for name, size in sizes.items()}


def unjudged(known: dict[Any, Any], precision: torch.dtype) -> list[str]:
    """The tensors that could be far off, or all zeros, and still pass."""
    return [
        name
        for name, error in cpu_errors(known, precision).items()
        if SLACK * error > MOST_ALLOWED * known["reference"][name].norm()
    ]


def worst(
    results: dict[str, Tensor], known: dict[Any, Any], precision: torch.dtype
) -> tuple[float, str]:
    """The largest error as a multiple of the CPU's, and where it is."""

    def multiple(name: str, cpu_error: float) -> float:
        error = distance(results[name], known["reference"][name])
        return error / cpu_error if cpu_error else math.inf if error else 0.0

    return max((multiple(*each), each[0]) for each in cpu_errors(known, precision).items())


def generation_faults(
    model: nn.Module, inputs: Inputs, device: str, precision: torch.dtype, greedy: Tensor
) -> list[str]:
    """In half precision a near tie may go either way, so only float32 must repeat the CPU."""

    def sample(seed: int) -> Any:
        torch.manual_seed(seed)
        settings = {"temperature": 2.0, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.2}
        return generate(model, inputs, do_sample=True, output_scores=True, **settings)

    with placed(model, inputs, device, precision) as (model, inputs):
        own = generate(model, inputs, do_sample=False).sequences.cpu()
        first, again, other = sample(0), sample(0), sample(1)
    scores = torch.stack(first.scores, 1).cpu()
    drawn = first.sequences[:, -scores.shape[1] :, None].cpu()
    # A row that has ended is padded.
    ends = torch.isin(drawn, torch.tensor(model.generation_config.eos_token_id))
    ended = ends.cumsum(1) > ends
    checks = {
        "greedy tokens differ from the CPU's": precision != torch.float32 or own.equal(greedy),
        "a token was drawn that had no chance": (scores.gather(2, drawn).isfinite() | ended).all(),
        "one seed gives two samples": first.sequences.equal(again.sequences),
        "two seeds give one sample": not first.sequences.equal(other.sequences),
    }
    return [fault for fault, holds in checks.items() if not holds]


def save_baseline(name: str, file: Path) -> None:
    torch.save(baseline(*load(name)), file)


def judge(name: str, device: str, file: Path) -> Iterator[tuple[torch.dtype, list[str], str]]:
    """For each precision: the faults, and how closely the results were held."""
    known = torch.load(file, mmap=True)
    model, inputs = load(name)
    for precision in PRECISIONS:
        results = run(model, inputs, device, precision)
        multiple, where = worst(results, known, precision)
        faults = [f"{where} is wrong"] if multiple > SLACK else []
        if "greedy" in known:
            faults += generation_faults(model, inputs, device, precision, known["greedy"])
        closeness = f"with at most {multiple:.2f} times the CPU's error"
        if count := len(unjudged(known, precision)):
            closeness += (
                f"; {count} of {len(results)} tensors are unjudged, as the CPU is far off too"
            )
        yield precision, faults, closeness


def main() -> int:
    parser = argparse.ArgumentParser(description="Judge pretrained models on a device.")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}")
    parser.add_argument("-d", "--device", default="npu")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(MODELS)}")
    # Started first, since a later process would inherit the NPU.
    clean_process = multiprocessing.get_context("spawn").Pool(1)
    device = devicehub.use(arguments.device, fallback="error").type
    (plugin,) = (plugin for plugin in devicehub.plugins() if plugin.name == device)
    label = f"{device} (emulated)" if plugin.status.emulated else device
    console, failed = Console(soft_wrap=True), False
    for name in arguments.models or MODELS:
        with console.status(name), tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "baseline.pt")
            clean_process.apply(save_baseline, (name, file))
            for precision, faults, closeness in judge(name, device, file):
                verdict = "; ".join(faults) or "ok"
                console.print(f"{name} on {label} in {precision}: {verdict}, {closeness}")
                failed |= bool(faults)
    clean_process.terminate()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
