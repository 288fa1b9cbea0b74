"""A call for any overload, made from the calls that torch's samples make of its relatives."""

import collections
import contextlib
import itertools
import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from devicehub.suite.samples import databases, extras, layouts
from devicehub.suite.samples.checks import all_checks
from devicehub.verdict.snapshot import mirror
from devicehub.verdict.tensors import is_plain, tensors_in

KEPT = 3


def overload_named(name):
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def family(op):
    """An operator and its in-place twin."""
    return re.sub(r"^__i|^_*(?=.*__$)|_+$", "", op.overloadpacket.__name__)


def copied(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), tree)


def by_name(op, args, kwargs):
    return {**dict(zip((each.name for each in op._schema.arguments), args, strict=False)), **kwargs}


class Recorder(TorchDispatchMode):
    """Keeps a few calls of each overload, on the CPU, with their results."""

    def __init__(self):
        super().__init__()
        self.calls = collections.defaultdict(list)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, tensors = kwargs or {}, tensors_in((args, kwargs))
        kept = self.calls[op]
        wanted = len(kept) < KEPT and all(is_plain(each) and each.numel() for each in tensors)
        wanted = wanted and (not tensors or 3 < max(each.numel() for each in tensors) < 4000)
        given = wanted and copied(by_name(op, args, kwargs))
        result = op(*args, **kwargs)
        if wanted and all(map(is_plain, tensors_in(result))):
            kept.append((given, copied(result)))
        return result

    def families(self):
        families = collections.defaultdict(list)
        for op, calls in self.calls.items():
            families[family(op)] += [(op, *call) for call in calls]
        return families


def record_torchs_samples():
    recorder = Recorder()
    backward = next(check for check in all_checks({}) if check.name == "backward")
    for subject in (*databases.subjects(), *extras.subjects()):
        dtype = torch.float32 if torch.float32 in subject.dtypes else torch.int64
        differentiable = dtype in subject.backward_dtypes
        torch.default_generator.manual_seed(0)
        with contextlib.suppress(Exception):
            samples = list(itertools.islice(subject.samples(dtype, differentiable), 40))
            for sample in samples[:: len(samples) // 6 + 1]:
                call = (differentiable and backward.derive(subject, sample)) or sample
                with contextlib.suppress(Exception), recorder:
                    call.run(call.leaves)
    return recorder.families()


def _as(kind, value):
    """A tensor as a number or the reverse, where an overload wants the other."""
    kind = kind.removeprefix("Optional[").removesuffix("]") if kind.startswith("Opt") else kind
    if kind.startswith("List[") and isinstance(value, list | tuple):
        return [_as(kind[5:-1], item) for item in value]
    if kind in ("number", "float") and isinstance(value, torch.Tensor):
        return value.flatten()[-1].item()
    if kind == "Tensor" and isinstance(value, int | float | complex):
        return torch.tensor(value)
    return value


def _arguments(op, given, result):
    """Keyword arguments for ``op``, whose destinations are still empty."""
    arguments, results = {}, [result] if not isinstance(result, tuple) else list(result)
    inputs = [each for each in op._schema.arguments if not each.is_out]
    spare = [name for name in given if name not in {each.name for each in op._schema.arguments}]
    for each in inputs:
        if each.name in given:
            arguments[each.name] = _as(str(each.type), given[each.name])
        elif not each.has_default_value():
            arguments[each.name] = _as(str(each.type), given[spare.pop(0)] if spare else None)
    for each, like in zip(op._schema.arguments[len(inputs) :], results, strict=False):
        arguments[each.name] = tree_map_only(torch.Tensor, lambda x: x.new_empty(0), like)
    return arguments


def _ordered(op, arguments):
    declared = op._schema.arguments
    positional = [each for each in declared if not each.kwarg_only]
    args = tuple(arguments.get(each.name, each.default_value) for each in positional)
    return args, {
        each.name: arguments[each.name] for each in declared[len(args) :] if each.name in arguments
    }


def _reshaped(result):
    """As many elements in another shape, with gaps: some operators resize it and some do not."""
    shape = [1, result.numel()] if result.dim() == 1 else [result.numel()]
    return layouts.strided(result.new_zeros(shape))


def _variations(op, arguments, results):
    yield arguments
    outs = [each.name for each in op._schema.arguments if each.is_out]
    written = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    source = {**arguments, **dict(zip(outs, results, strict=False))}
    for lay_out, names in ((layouts.strided, written), (_reshaped, outs)):

        def change(tensor, lay_out=lay_out):
            new = lay_out(tensor)
            return tensor if new is None else new

        if names:
            changed = {
                name: tree_map_only(torch.Tensor, change, source.get(name)) for name in names
            }
            yield {**arguments, **changed}
    if written and isinstance(first := arguments[written[0]], list) and not outs:
        # Each list holds its first item again and again.
        lists = {n: v for n, v in arguments.items() if isinstance(v, list) and len(v) == len(first)}
        yield {**arguments, **{name: items[:1] * len(first) for name, items in lists.items()}}


def _has_cpu_kernel(op):
    keys = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return any(has(op.name(), key) for key in keys)


def _functional_of(op):
    inputs = [str(each.type) for each in op._schema.arguments if not each.is_out]
    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        if other != op and [str(each.type) for each in other._schema.arguments] == inputs:
            return other
    return op


def _as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def _answer(op, arguments):
    """What the overload is to compute. It raises for arguments that the CPU refuses."""
    source = _functional_of(op) if any(each.is_out for each in op._schema.arguments) else op
    args, kwargs = _ordered(source, copied(arguments))
    return _as_tuple(source(*args, **kwargs))


def _cpu_is_sound(op, args, kwargs, results):
    """Many of the CPU's internal ``out=`` kernels trust the layout that they are given."""
    is_random = torch.Tag.nondeterministic_seeded in op.tags

    def same(a, b):
        if a.numel() != b.numel():
            return False
        return is_random or torch.allclose(a.flatten(), b.flatten(), 1e-4, 1e-5, True)

    if not _has_cpu_kernel(_functional_of(op)) and _functional_of(op) != op:
        return False
    try:
        own_args, own_kwargs = mirror((args, kwargs))
        given = tensors_in(op(*own_args, **own_kwargs))
    except RuntimeError:
        return True  # the call is no case
    return all(itertools.starmap(same, zip(given, tensors_in(results), strict=False)))


def _by_definition(op, device):
    """On the CPU, ``out=`` as torch defines it: the results, copied in after any resize.

    Where the CPU has no kernel they are the device's own, which a written case has compared.
    """
    functional = _functional_of(op)
    there = "cpu" if _has_cpu_kernel(functional) else device

    def function(*args, **kwargs):
        if there != "cpu":
            torch.get_device_module(device).manual_seed(0)
        names = [each.name for each in op._schema.arguments if each.is_out]
        if not tensors_in(kwargs[names[0]])[0].is_cpu:
            return op(*args, **kwargs)
        outs, moved = [kwargs.pop(name) for name in names], mirror(args, there)
        results = tensors_in(functional(*moved, **kwargs))
        for out, result in zip(tensors_in((outs, args)), results + tensors_in(moved), strict=True):
            if out.shape != result.shape or not out.equal(result.cpu()):
                (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
        return tuple(outs) if len(outs) > 1 else outs[0]

    return function


def calls_of(op, known, device):
    """Functions and their arguments: from the overload's own calls first, then from relatives'."""
    found, has_out = 0, any(each.is_out for each in op._schema.arguments)
    for source, given, result in sorted(known, key=lambda call: call[0] != op):
        try:
            arguments = _arguments(op, given, result)
            if _has_cpu_kernel(_functional_of(op) if has_out else op):
                results = _answer(op, arguments)
            elif has_out and source == _functional_of(op):
                results = _as_tuple(result)
            else:
                continue
        except (RuntimeError, TypeError, IndexError, ValueError):
            continue
        sound = True
        for variation in _variations(op, arguments, results):
            args, kwargs = _ordered(op, variation)
            sound = sound and (not has_out or _cpu_is_sound(op, args, kwargs, results))
            yield op if sound else _by_definition(op, device), args, kwargs
        if (found := found + 1) == KEPT:
            return
