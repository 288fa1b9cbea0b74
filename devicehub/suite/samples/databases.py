"""Subjects from torch's OpInfo and ModuleInfo databases. Importing this takes seconds."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from devicehub._torch import opinfo as opinfo_patches
from devicehub._torch.private import common_methods_invocations as opinfo
from devicehub._torch.private import common_modules as moduleinfo
from devicehub._torch.private import pytree
from devicehub.suite.samples.sample import FLOATS, Sample, Subject
from devicehub.verdict import traits
from devicehub.verdict.tensors import tensors_in

FOREACH = (
    *opinfo.foreach_unary_op_db,
    *opinfo.foreach_binary_op_db,
    *opinfo.foreach_pointwise_op_db,
    *opinfo.foreach_reduce_op_db,
    *opinfo.foreach_other_op_db,
)
UFUNCS = {opinfo.UnaryUfuncInfo: 1, opinfo.BinaryUfuncInfo: 2}


def subjects() -> list[Subject]:
    opinfo_patches.leave_seeds_alone()
    return [
        *(operator(entry) for entry in opinfo.op_db),
        *map(_foreach, FOREACH),
        *map(_module, moduleinfo.module_db),
    ]


def _positions(call: Sample, tensors: list[Any]) -> frozenset[int]:
    wanted = set(map(id, tensors_in(tensors)))
    return frozenset(i for i, leaf in enumerate(call.leaves) if id(leaf) in wanted)


def _call(entry: Any, sample: Any) -> Sample:
    call = Sample(
        entry.op,
        (sample.input, *sample.args),
        dict(sample.kwargs),
        name=entry.name,
        broadcasts_input=sample.broadcasts_input,
        differentiable=sample.output_process_fn_grad,
    )
    if entry.name == "tensor_split":
        return replace(call, host=_positions(call, sample.args))
    if entry.is_factory_function or entry.name in ("eye", "scalar_tensor"):
        return replace(call, kwargs={"device": "cpu", **call.kwargs})
    return call


def operator(entry: Any, source: str = "opinfo", **options: Any) -> Subject:
    def samples(dtype: torch.dtype, requires_grad: bool) -> Iterator[Sample]:
        for sample in entry.sample_inputs_func(entry, "cpu", dtype, requires_grad, **options):
            yield _call(entry, sample)

    def errors() -> Iterator[Sample]:
        for error in entry.error_inputs_func(entry, "cpu") if entry.error_inputs_func else ():
            yield _call(entry, error.sample_input)

    aliases = (entry.aten_name, entry.aten_backward_name, entry.name.rpartition(".")[2])
    return Subject(
        entry.full_name,
        source,
        samples,
        entry.supported_dtypes("cpu"),
        entry.supported_backward_dtypes("cpu"),
        errors,
        in_place=entry.inplace_variant,
        has_out=entry.supports_out,
        elementwise=next((n for kind, n in UFUNCS.items() if isinstance(entry, kind)), 0),
        has_values=entry.name not in traits.NO_VALUES,
        aliases={entry.name, entry.name.replace(".", "_"), *filter(None, aliases)},
    )


def _foreach(entry: Any) -> Subject:
    subject = operator(entry, "extra", num_input_tensors=[3], allow_higher_dtype_scalars=True)

    def samples(dtype: torch.dtype, requires_grad: bool) -> Iterator[Sample]:
        for call in subject.samples(dtype, requires_grad):
            kwargs = {k: v for k, v in call.kwargs.items() if k != "disable_fastpath"}
            scalars = kwargs.pop("scalars", None)
            args = call.args if scalars is None else (*call.args, scalars)
            call = replace(call, function=entry.method_variant, args=args, kwargs=kwargs)
            yield replace(call, host=_positions(call, [scalars]))

    return replace(subject, samples=samples, errors=tuple, has_out=False)


def _module(entry: Any) -> Subject:
    def samples(dtype: torch.dtype, requires_grad: bool) -> Iterator[Sample]:
        for training in (True, False) if entry.train_and_eval_differ else (True,):
            for sample in entry.module_inputs_func(entry, "cpu", dtype, requires_grad, training):
                if sample.forward_input is not None:
                    yield _module_call(entry, sample, dtype, requires_grad, training)

    def errors() -> Iterator[Sample]:
        make = entry.module_error_inputs_func
        for error in make(entry, "cpu", torch.float32, False, True) if make else ():
            if error.error_on == moduleinfo.ModuleErrorEnum.FORWARD_ERROR:
                yield _module_call(entry, error.module_error_input, torch.float32, False, True)

    dtypes = {*entry.dtypes, *FLOATS}
    return Subject(entry.name, "module", samples, dtypes, dtypes, errors)


def _module_call(
    entry: Any, sample: Any, dtype: torch.dtype, requires_grad: bool, training: bool
) -> Sample:
    """The parameters and buffers are arguments too, so every check applies to them."""
    given, forward = sample.constructor_input, sample.forward_input
    module = entry.module_cls(*given.args, **given.kwargs).to(dtype).train(training)
    if entry.is_lazy:
        module(*copy.deepcopy(forward.args), **forward.kwargs)
    state = {
        **{k: v.detach().requires_grad_(requires_grad) for k, v in module.named_parameters()},
        **dict(module.named_buffers()),
    }
    call = Sample(_functional(module), tuple(forward.args), {**forward.kwargs, "state": state})
    packed = [arg.batch_sizes for arg in forward.args if isinstance(arg, PackedSequence)]
    return replace(call, host=_positions(call, packed))


def _functional(module: torch.nn.Module) -> Callable[..., Any]:
    def forward(*args: Any, state: dict[str, torch.Tensor], **kwargs: Any) -> Any:
        result = torch.func.functional_call(module, state, args, kwargs, tie_weights=False)
        return pytree.tree_map(
            lambda part: part.data if isinstance(part, PackedSequence) else part,
            result,
            is_leaf=lambda part: isinstance(part, PackedSequence),
        )

    return forward
