"""Compares every transformers architecture on a device with a process that has only the CPU.

Each is a tiny model, whose outputs and gradients are compared with no fallback allowed. With
--compile it is compiled as one graph, and the judge also holds it to the device's eager results.
"""

import argparse
import collections
import functools
import gc
import importlib
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

SECONDS = 300
#: Of a tensor's norm. A tensor that cancels to nothing is held to this share of the largest.
TOLERANCE, CANCELLED = 1e-3, 1e-3
KNOWN = Path(__file__).with_name("known.txt")
NOT_CAPTURED = "Dynamo does not capture it"


def drawn_on_cpu(draw):
    """A few models draw noise even in evaluation, and both sides need the same."""

    def there(*args, device=None, **options):
        like = args[0] if args and isinstance(args[0], torch.Tensor) else None
        args = args if like is None else (torch.empty(like.shape, dtype=like.dtype), *args[1:])
        target = device or getattr(like, "device", torch.get_default_device())
        return draw(*args, **options, device="cpu").to(target)

    return there


def results(model, inputs, device, compiled=False):
    """The floating-point outputs, and the gradients of a sum of them with random weights."""
    torch.default_generator.manual_seed(0)
    model.to(device)
    function = torch.compile(model, fullgraph=True) if compiled else model
    output = function(**{name: value.to(device) for name, value in inputs.items()})
    outputs = {
        f"output {pytree.keystr(path)}": value
        for path, value in pytree.tree_flatten_with_path(output)[0]
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    }
    weights = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randn, generator=weights, dtype=torch.float32)
    sum(
        (value.nan_to_num(0, 0, 0) * draw(value.shape).to(device)).sum()
        for value in outputs.values()
    ).backward()
    gradients = {f"gradient of {name}": each.grad for name, each in model.named_parameters()}
    return [
        {name: value.detach().cpu().to_dense() for name, value in part.items() if value is not None}
        for part in (outputs, gradients)
    ]


def difference(actual, expected):
    """The first tensor that differs by more than rounding, in words, or None."""
    for got, wanted in zip(actual, expected, strict=True):
        if got.keys() != wanted.keys():
            return f"only one side has {min(got.keys() ^ wanted.keys())}"
        norms = {name: each.nan_to_num(0, 0, 0).double().norm() for name, each in wanted.items()}
        for name, tensor in wanted.items():
            if got[name].shape != tensor.shape:
                return f"{name} has the shape {list(got[name].shape)}"
            same = (got[name] == tensor) | (got[name].isnan() & tensor.isnan())
            error = (got[name].double() - tensor).masked_fill(same, 0).norm()
            scale = max(norms[name], CANCELLED * max(norms.values()))
            if not error <= TOLERANCE * scale:
                return f"{name} is off by {error / scale:.2g} of its norm"
    return None


def record(name, folder, _):
    import tiny

    for shrinking in range(len(tiny.SHRINKINGS)):
        try:
            expected = results(*tiny.build(name, shrinking), "cpu")
        except Exception:
            continue
        if all(each.isfinite().all() for each in expected[1].values()):
            return torch.save((shrinking, expected), folder / f"{name}.pt")
    return None


def beyond_rounding(actual, eager, build):
    """The judge's complaint, or None. Its reference is the model on the CPU in float64."""
    from devicehub import verdict

    def state(model):
        return [*model.parameters(), *model.buffers()]

    def on_cpu(values, inputs):
        model, _ = build()  # anew, since one may keep a tensor from its last call
        for tensor, value in zip(state(model), values, strict=True):
            tensor.data = value
        found = results(model, inputs, "cpu")
        if any(each.isnan().any() for each in found[1].values()):
            raise ValueError("its mask overflows in float64, so the judge has no reference")
        return found

    model, inputs = build()
    arguments = [x.detach() for x in state(model)], inputs
    found = verdict.judge(actual, on_cpu, arguments, expected=eager)
    names = [name for part in actual for name in part]
    return None if found.ok else f"{names[found.output]} is not eager's: {found.message}"


def compiled_difference(build, device, expected, log):
    import devicehub

    try:
        with devicehub.routes() as routes:
            actual = results(*build(), device, compiled=True)
    except (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError) as error:
        return f"{NOT_CAPTURED}: {str(error).splitlines()[0][:200]}"
    with devicehub.routes() as eager_routes:
        eager = results(*build(), device)
    # Where eager has no gradient, AOTAutograd may give zeros.
    actual[1] = {name: x for name, x in actual[1].items() if name in eager[1] or x.any()}
    fused = set(routes.native) - set(eager_routes.native)
    log.write_text(" ".join(name for name in fused if not name.startswith("aten::")))
    return difference(actual, expected) or beyond_rounding(actual, eager, build)


def compare(name, folder, device, compiled=False):
    import tiny

    shrinking, expected = torch.load(folder / f"{name}.pt")
    build = functools.partial(tiny.build, name, shrinking)
    try:
        if compiled:
            verdict = compiled_difference(build, device, expected, folder / f"{name}.fused")
        else:
            verdict = difference(results(*build(), device), expected)
    except Exception as error:
        verdict = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    (folder / f"{name}.txt").write_text(verdict or "matches")


def load_compiler():
    """Once, before the forks. A backward pass would start threads, which no fork has."""
    import tiny

    for name in ("devicehub.verdict", "torch._inductor.compile_fx"):
        importlib.import_module(name)
    # Dynamo reads the source of each file that it meets, and most are the same for all models.
    model, inputs = tiny.build("llama", 0)
    with torch.no_grad():
        torch.compile(model, backend="aot_eager")(**inputs)
    torch.compiler.reset()


def in_children(task, names, folder, device):
    """One process each, so that a crash or a hang costs one architecture."""
    import tiny
    from transformers import modeling_utils, processing_utils  # noqa: F401  once, before the forks

    tiny.transformers.logging.set_verbosity(tiny.transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    for name in ("rand", "randn", "rand_like", "randn_like"):
        setattr(torch, name, drawn_on_cpu(getattr(torch, name)))
    gc.freeze()
    gc.set_threshold(100_000)  # tracing makes millions of objects, and little garbage
    context = multiprocessing.get_context("fork")
    waiting, running = collections.deque(names or tiny.names()), []
    while waiting or running:
        while waiting and len(running) < len(os.sched_getaffinity(0)):
            running.append(context.Process(target=task, args=(waiting.popleft(), folder, device)))
            running[-1].start()
        if not multiprocessing.connection.wait([each.sentinel for each in running], SECONDS):
            running[0].kill()
        running = [each for each in running if each.is_alive()]


def known_causes():
    """By architecture: the start of its verdict, and then the cause."""
    lines = [line for line in KNOWN.read_text().splitlines() if line and line[0] != "#"]
    return {name: rest for name, *rest in (line.split(" | ") for line in lines)}


def sweep(device, names, folder, compiled=False):
    """Each architecture's verdict, for those that run on the CPU."""
    stage = [__file__, "--folder", folder, "--stage"]
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, *stage, "record", *names], env=env, check=True)
    names = sorted(file.stem for file in folder.glob("*.pt"))
    for name in names:
        (folder / f"{name}.txt").write_text("its process crashed or hung")
    launcher = [sys.executable, "-m", "devicehub", "run", "-d", device, "--fallback", "error"]
    options = ["-d", device, *["--compile"] * compiled]
    subprocess.run([*launcher, *stage, "compare", *options, *names], env=env, check=True)
    return {name: (folder / f"{name}.txt").read_text() for name in names}


def fused_operators(folder):
    """For each operator that only compiled models call, how many architectures do."""
    return collections.Counter(
        name for file in folder.glob("*.fused") for name in file.read_text().split()
    )


def report(verdicts):
    known, unexplained = known_causes(), 0
    if left_out := [name for name in verdicts if verdicts[name].startswith(NOT_CAPTURED)]:
        print(f"Dynamo does not capture {len(left_out)} as one graph:", *left_out)
    verdicts = {name: verdict for name, verdict in verdicts.items() if name not in left_out}
    for name, verdict in verdicts.items():
        symptom, cause = known.get(name, ("matches", None))
        if not verdict.startswith(symptom):
            unexplained += 1
            print(f"FAILED {name}: {verdict}" + (f", but {KNOWN.name} lists it" if cause else ""))
        elif cause:
            print(f"known  {name}: {cause}")
    matching = list(verdicts.values()).count("matches")
    print(f"{matching} of {len(verdicts)} architectures match; {unexplained} are unexplained.")
    return unexplained


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, such as swin (default: all)")
    parser.add_argument("-d", "--device", default="npu")
    parser.add_argument("--compile", action="store_true", help="compile each model")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--stage", choices=["record", "compare"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stage:
        torch.set_num_threads(1)
        if args.compile:
            load_compiler()
        task = (
            record if args.stage == "record" else functools.partial(compare, compiled=args.compile)
        )
        return in_children(task, args.names, args.folder, args.device)
    with tempfile.TemporaryDirectory() as folder:
        verdicts = sweep(args.device, args.names, Path(folder), args.compile)
        for name, count in sorted(fused_operators(Path(folder)).items()):
            print(f"{count:4} call {name}")
    for name in set(args.names) - verdicts.keys():
        verdicts[name] = "no tiny model of it runs on the CPU"
    return bool(report(verdicts))


if __name__ == "__main__":
    sys.exit(main())
