"""cpu_ref with one kernel mutated. Set ``mutation`` before the plugin is activated."""

import itertools
import mmap
from dataclasses import dataclass

from devicehub_cpu_ref import devicehub_allocator, devicehub_device  # noqa: F401

from devicehub.plugin import Declined, Kernel, Operand, Takes, TorchCpuKernels, hookimpl

KINDS = ("rounding", "scale", "epsilon", "argument", "element", "nth-call")
NTH = 500
#: What a kernel that ignores an argument does in effect, where the schema has no default.
IGNORED = {"padding_idx": -1, "ignore_index": -100}


@dataclass(frozen=True)
class Mutation:
    op: str
    dtype: str
    kind: str
    #: For the kind "argument", the one that is ignored.
    argument: str = ""

    def __str__(self):
        return f"{self.op} {self.dtype} {self.kind} {self.argument}".strip()


mutation = None
#: Shared with forks: whether the mutation has changed a result.
changed = mmap.mmap(-1, 1)
calls = 0


def truncated(exact, dtype):
    import torch

    rounded = exact.to(dtype)
    return rounded.where(rounded.abs() <= exact.abs(), rounded.nextafter(torch.zeros_like(rounded)))


def mutated(op, named, results, first):
    """What the kernel gives in place of ``results``, of which ``first`` is the first real one."""
    import torch

    def run(arguments):
        return list(torch.utils._pytree.tree_leaves(op(**arguments), lambda x: x is None))

    right, kind, results = results[first], mutation.kind, list(results)
    if kind == "epsilon" and "eps" not in named:
        name = "other" if "other" in named else "self"
        return run({**named, name: named[name] + 1e-6})
    if kind == "epsilon":
        return run({**named, "eps": named["eps"] * 10})
    if kind == "argument":
        defaults = {a.name: a.default_value for a in op._schema.arguments} | IGNORED
        if torch.is_tensor(given := named[mutation.argument]):
            defaults[mutation.argument] = torch.full_like(given, mutation.argument == "weight")
        return run({**named, mutation.argument: defaults[mutation.argument]})
    if kind in ("rounding", "scale"):
        floats = {k: v for k, v in named.items() if torch.is_tensor(v) and v.is_floating_point()}
        exact = run(named | {name: value.double() for name, value in floats.items()})[first]
        scaled = kind == "scale"
        results[first] = exact * 1.001 if scaled else truncated(exact, right.dtype)
    elif kind == "element" or calls == NTH:
        wrong = right.flatten().clone()
        size = wrong.float().nan_to_num(0, 0, 0).square().mean().sqrt()
        middle = slice(len(wrong) // 2, len(wrong) // 2 + 1 if kind == "element" else None)
        wrong[middle] += (size.maximum(wrong[middle].abs()) / 4).to(wrong.dtype)
        results[first] = wrong.view(right.shape)
    return results


def prepare(*operands):
    import torch
    from faulty.kernels import tensor_at

    packet, _, overload = mutation.op.removeprefix("aten::").partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    count = len(op._schema.returns)
    real = [
        i
        for i, each in enumerate(operands[:count])
        if isinstance(each, Operand) and each.dtype.is_floating_point
    ]
    if not real or operands[real[0]].dtype != getattr(torch, mutation.dtype):
        raise Declined("it is not the mutated dtype")

    def run(launch):
        global calls
        calls += 1
        values = [
            [tensor_at(launch, x) for x in each]
            if isinstance(each, list | tuple)
            else tensor_at(launch, each)
            for each in operands
        ]
        named = dict(zip((a.name for a in op._schema.arguments), values[count:], strict=True))
        # The mutation is computed first, from inputs that an in-place call has yet to overwrite.
        copies = lambda: torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, named)  # noqa: E731
        right = list(torch.utils._pytree.tree_leaves(op(**copies()), lambda x: x is None))
        wrong = (
            mutated(op, copies() if op._schema.is_mutable else named, right, real[0])
            if right[real[0]].numel()
            else right
        )
        for out, good, bad in itertools.zip_longest(values[:count], right, wrong):
            if out is not None and good is not None:
                out.copy_(good if bad is None else bad)
                changed[0] |= not torch.allclose(out, good.to(out.dtype), 0, 0, equal_nan=True)

    return run


@hookimpl
def devicehub_kernels():
    if mutation.op == "aten::copy_":
        # With torch's CPU kernels, the core would do its casts itself.
        return [Kernel(mutation.op, prepare, Takes.STRIDES)]
    return [Kernel(mutation.op, prepare), TorchCpuKernels()]
