"""Counts the launches of Hugging Face models on npu, eager and compiled, in the emulator's trace.

A launch is a call of an aclnn operator's second phase, or a copy or fill of the runtime's. The
forward pass gives the logits, without gradients and without a cache. The step has the loss, its
backward pass and AdamW's update, which is not compiled, with the model's own dropout.
"""

import argparse
import collections
import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

LAUNCH = re.compile(r'"call":"(aclnn\w+(?<!GetWorkspaceSize)|aclrtMem(?:cpy|set)\w*)"')
SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
DECODER = {"num_key_value_heads": 2, "head_dim": 16, "use_cache": False}
CHOICES = {
    "model": ["qwen3", "llama", "bert"],
    "precision": ["float32", "bfloat16", "autocast"],
    "attention": ["sdpa", "eager"],
    "mask": ["none", "padded"],
}


def count(layers, model, precision, attention, mask):
    """For the forward pass and the step, the launches by name: eager, and then compiled."""
    import torch
    import transformers

    bert = model == "bert"
    sizes = SIZES | {"num_hidden_layers": layers} | ({} if bert else DECODER)
    auto = transformers.AutoModelForMaskedLM if bert else transformers.AutoModelForCausalLM
    module = auto.from_config(
        transformers.AutoConfig.for_model(model, **sizes),
        attn_implementation=attention,
        dtype=torch.bfloat16 if precision == "bfloat16" else torch.float32,
    ).npu()
    optimizer = torch.optim.AdamW(module.parameters())
    inputs = {"input_ids": torch.randint(4, 128, (2, 16)).npu()}
    if mask == "padded":
        inputs["attention_mask"] = (torch.arange(16) < torch.tensor([[16], [11]])).long().npu()
    autocast = torch.autocast("npu", torch.bfloat16, enabled=precision == "autocast")

    def forward(function):
        module.eval()
        with torch.no_grad(), autocast:
            function(**inputs)

    def step(function):
        module.train()
        with autocast:
            loss = function(**inputs, labels=inputs["input_ids"]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def launches(work, function):
        work(function)
        with open(re.search(r"trace=([^,]+)", os.environ["DEVICEHUB_EMULATOR"])[1]) as trace:
            trace.seek(0, os.SEEK_END)
            work(function)
            return collections.Counter(LAUNCH.findall(trace.read()))

    torch.compiler.reset()
    both = module, torch.compile(module, fullgraph=True)
    return {work.__name__: [launches(work, each) for each in both] for work in (forward, step)}


def measure(layers, cases):
    """Yields ``count`` of each case, from a process whose emulator writes a trace."""
    from devicehub_npu import emulate

    with tempfile.TemporaryDirectory() as folder:
        env = emulate.environment(trace=Path(folder, "trace"))
        command = [sys.executable, "-m", "devicehub", "run", "-d", "npu", "--fallback", "error"]
        command += [__file__, "--layers", str(layers), "--cases", json.dumps(cases)]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as child:
            yield from map(json.loads, child.stdout)
        assert child.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in CHOICES.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--names", action="store_true", help="list the compiled launches too")
    parser.add_argument("--cases", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.cases:
        for case in args.cases:
            with contextlib.redirect_stdout(sys.stderr):
                found = count(args.layers, *case)
            print(json.dumps(found), flush=True)
        return
    cases = list(itertools.product(*(getattr(args, name) for name in CHOICES)))
    for case, found in zip(cases, measure(args.layers, cases), strict=True):
        totals = [[sum(each.values()) for each in pair] for pair in found.values()]
        cells = [f"{after} of {before} ({after / before:.2f})" for before, after in totals]
        print("|", " | ".join([*case, *cells]), "|", flush=True)
        if args.names:
            print(*(compiled for _, compiled in found.values()), sep="\n")


if __name__ == "__main__":
    main()
