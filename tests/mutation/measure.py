"""Measures the judge: the share of mutated kernels that parity and the quick suite catch.

``python tests/mutation/measure.py [N]`` tries every Nth mutation, and fails below the goals.
"""

import contextlib
import functools
import io
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import mutant
import processes
import torch
import torch.nn.functional as F
from mutant import Mutation
from torch import nn

import devicehub
from devicehub import cli
from devicehub.suite.samples import databases  # noqa: F401 - imported once, for all the forks

GOALS = {"parity": 0.95, "suite": 0.90}
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
#: The kernels of the model's training: subjects of the suite that call each, and the arguments that
#: it may ignore. The whole quick run has these subjects and more, so it catches at least as much.
KERNELS = {
    "add.Tensor": ("add", "alpha"),
    "sub.Tensor": ("sub", "alpha"),
    "mul.Tensor": ("mul", ""),
    "div.Tensor": ("div.no_rounding_mode", ""),
    "sqrt": ("sqrt", ""),
    "rsqrt": ("rsqrt", ""),
    "exp": ("exp", ""),
    "log": ("log", ""),
    "tanh": ("tanh", ""),
    "tanh_backward": ("tanh", ""),
    "sigmoid": ("sigmoid", ""),
    "silu": ("nn.functional.silu", ""),
    "silu_backward": ("nn.functional.silu", ""),
    "gelu": ("nn.functional.gelu", "approximate"),
    "gelu_backward": ("nn.functional.gelu", "approximate"),
    "threshold_backward": ("nn.functional.relu", ""),
    "lerp.Scalar": ("lerp", ""),
    "addcdiv": ("addcdiv", "value"),
    "addcmul": ("addcmul", "value"),
    "copy_": ("to", ""),
    "cat": ("cat", ""),
    "index_select": ("index_select", ""),
    "embedding_dense_backward": ("nn.functional.embedding", "padding_idx"),
    "sum.dim_IntList": ("sum", ""),
    "mean.dim": ("mean", ""),
    "mm": ("mm", ""),
    "bmm": ("bmm", ""),
    "addmm": ("addmm", ""),
    "convolution": ("nn.functional.conv1d", "bias"),
    "convolution_backward": ("nn.functional.conv1d", ""),
    "_softmax": ("softmax", ""),
    "_softmax_backward_data": ("softmax", ""),
    "_log_softmax": ("log_softmax", ""),
    "nll_loss_forward": ("nn.functional.nll_loss", "ignore_index"),
    "nll_loss_backward": ("nn.functional.nll_loss", "ignore_index"),
    "native_layer_norm": ("nn.functional.layer_norm", "weight bias"),
    "native_layer_norm_backward": ("nn.functional.layer_norm", "weight"),
    "native_group_norm": ("nn.functional.group_norm", "weight bias"),
    ATTENTION: ("nn.functional.scaled_dot_product_attention", "is_causal scale"),
}
WITH_EPSILON = ("div.Tensor", "sqrt", "rsqrt", "log", "native_layer_norm", "native_group_norm")


class Model(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Embedding(40, width, padding_idx=0)
        self.conv, self.groups = nn.Conv1d(width, width, 3, padding=1), nn.GroupNorm(4, width)
        self.norm, self.project = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.up, self.head = nn.Linear(width, 2 * width), nn.Linear(2 * width, 40)

    def forward(self, tokens, offsets):
        x = self.embed(tokens) + offsets.to(self.embed.weight.dtype)
        x = x + self.groups(self.conv(x.mT)).relu().mT
        query, key, value = self.project(self.norm(x)).unsqueeze(1).chunk(3, -1)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=0.25)
        x = torch.add(x, mixed.squeeze(1), alpha=0.5)
        x = x + (x @ x.mT / 32).softmax(-1) @ x.tanh()
        x = torch.sub(x, x.mean(-1, True), alpha=0.9)
        x = x * (x.square().mean(-1, True) + 1e-3).rsqrt()
        gate, up = self.up(x).chunk(2, -1)
        smooth = (x.exp() + 1).log() * up.sigmoid()
        logits = self.head(
            torch.cat([F.silu(gate) * up, F.gelu(smooth - 1, approximate="tanh")], -1)
        )
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), ignore_index=1)


def mutations():
    for dtype in ("float32", "float16", "bfloat16"):
        for name, (_, arguments) in KERNELS.items():
            kinds = [kind for kind in mutant.KINDS if kind not in ("epsilon", "argument")]
            kinds += ["epsilon"] * (name in WITH_EPSILON)
            yield from (Mutation(f"aten::{name}", dtype, kind) for kind in kinds)
            yield from (
                Mutation(f"aten::{name}", dtype, "argument", each) for each in arguments.split()
            )


def parity_catches(mutation):
    """None if the mutation changes no result of the training."""
    device = devicehub.use("mutant", fallback="allow")
    torch.manual_seed(0)
    model = Model().to(device, getattr(torch, mutation.dtype))
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4, foreach=False)

    def step():
        before = mutant.calls
        optimizer.zero_grad()
        offsets = torch.randn(16, 32, dtype=torch.float64) / 4
        model(torch.randint(40, (4, 16)).to(device), offsets.to(device)).backward()
        optimizer.step()
        return mutant.calls - before

    each = step()
    while mutation.kind == "nth-call" and each and mutant.calls + 2 * each < mutant.NTH:
        each = step()
    mutant.changed[0] = False
    with devicehub.parity.watch(scripts=False) as report:
        for _ in range(4):
            step()
        changed = mutant.changed[0]
    return not report.ok if changed else None


def suite_catches(mutation):
    subject = KERNELS[mutation.op.removeprefix("aten::")][0]
    for subjects in (subject, "training.*"):
        # A cast's case is named after the dtype that it starts from.
        dtypes = {mutation.dtype, *["float64"] * (subject == "to")}
        command = ["test", "-d", "mutant", "-q", "-j1", "--dtype", *dtypes, "--op", subjects]
        if in_fork(functools.partial(cli.main, command)) == 1:
            return True
    return False


def in_fork(function):
    """A process can activate only one plugin."""
    results = multiprocessing.SimpleQueue()
    if not (pid := os.fork()):
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                results.put(function())
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.waitpid(pid, 0)
    assert not results.empty(), f"{mutant.mutation} ended its process"
    return results.get()


def main(chosen):
    torch.set_num_threads(1)
    folder = tempfile.TemporaryDirectory()
    processes.declare_plugins(folder.name, mutant="mutant")
    sys.path.append(folder.name)
    tried, caught = Counter(), {tool: Counter() for tool in GOALS}
    for mutation in chosen:
        mutant.mutation = mutation
        if (by_parity := in_fork(functools.partial(parity_catches, mutation))) is None:
            continue
        tried.update([mutation.kind, "all"])
        for tool, found in (("parity", by_parity), ("suite", suite_catches(mutation))):
            caught[tool].update([mutation.kind, "all"] * found)
            if not found:
                print(f"{tool} misses {mutation}", flush=True)
    print("| Kind | Mutations | Caught by parity | Caught by the quick suite |\n|---|---|---|---|")
    for kind in filter(tried.get, (*mutant.KINDS, "all")):
        shares = [f"{caught[tool][kind] / tried[kind]:.1%}" for tool in GOALS]
        print(f"| {kind} | {tried[kind]} | {' | '.join(shares)} |")
    return any(caught[tool]["all"] < goal * tried["all"] for tool, goal in GOALS.items())


if __name__ == "__main__":
    sys.exit(main(list(mutations())[:: int(sys.argv[1]) if sys.argv[1:] else 1]))
