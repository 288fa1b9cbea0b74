"""Subjects for the calls that CUDA takes and the CPU refuses, which every device must take.

Each sample has two forms: the call itself, and what gives its answer on the CPU.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from devicehub._torch.private import pytree
from devicehub.suite.samples import databases
from devicehub.suite.samples.sample import FLOATS, Sample, Subject
from devicehub.verdict.tensors import HALVES, cast, dtype_name, tensors_in

aten = torch.ops.aten
#: What stands in on the CPU for a dtype that it lacks.
WIDER = {
    **dict.fromkeys(HALVES, torch.float32),
    **dict.fromkeys((torch.bool, torch.int64), torch.float64),
    torch.complex32: torch.complex64,
}
Function = Callable[..., Any]
Make = Callable[..., Tensor]


def subjects() -> list[Subject]:
    return [
        *(subject for entry in databases.opinfo.op_db for subject in _further_dtypes(entry)),
        _subject("nansum.complex", _complex_sums, [torch.complex64]),
        _subject("products.out_dtype", _products, [torch.float32, *HALVES], backward=False),
        _subject("softmax.half_to_float", _softmaxes, [torch.float16]),
        _subject("depthwise", _depthwise, FLOATS, backward=False),
        _subject("dropout", _dropouts, FLOATS, backward=False),
        _subject("attention", _attention, [torch.float32, *HALVES]),
        _subject("int4", _int4_products, [torch.float32, torch.bfloat16], backward=False),
    ]


def _either(on_device: Function, on_cpu: Function) -> Function:
    def function(*args: Any, **kwargs: Any) -> Any:
        return (on_cpu if tensors_in(args)[0].is_cpu else on_device)(*args, **kwargs)

    return function


def _widened(function: Function, dtype: torch.dtype) -> Function:
    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        narrow = tensors_in(args)[0].dtype == dtype  # and not the reference's float64
        args, kwargs = cast((args, kwargs), dtype, WIDER[dtype])
        result = function(*args, **kwargs)
        if not narrow:
            return result
        return cast(cast(result, WIDER[dtype], dtype), torch.float32, dtype.to_real())

    return _either(function, on_cpu)


def _as_pairs(tree: Any) -> Any:
    """Little can be done with complex32, so it is compared as pairs of float16."""
    return pytree.tree_map_only(
        Tensor, lambda x: torch.view_as_real(x.resolve_conj()) if x.is_complex() else x, tree
    )


def _with_complex_half(call: Sample) -> Sample:
    places = {i for i, leaf in enumerate(call.leaves) if getattr(leaf, "dtype", 0) == torch.chalf}

    def run(widen: bool, leaves: list[Any]) -> Any:
        narrow = widen and tensors_in(leaves)[0].dtype == torch.float16
        if narrow:
            # What is written in real operators runs on the CPU too, with its own rounding.
            with contextlib.suppress(RuntimeError):
                return run(False, leaves)
        leaves = cast(leaves, torch.float16, torch.float32) if narrow else list(leaves)
        for place in places:
            leaves[place] = torch.view_as_complex(leaves[place].contiguous())
        result = _as_pairs(call.run(leaves))
        return cast(result, torch.float32, torch.float16) if narrow else result

    forms = (functools.partial(run, widen) for widen in (False, True))
    return Sample(_either(*forms), (_as_pairs(call.leaves),), refusal_binds=False)


def _further_dtypes(entry: Any) -> Iterator[Subject]:
    """From torch's own record of each operator's dtypes on CUDA."""
    plain = databases.operator(entry)
    if torch.float32 not in plain.dtypes:
        return
    further = WIDER.keys() & entry.supported_dtypes("cuda") - set(plain.dtypes)

    def samples(dtype: torch.dtype, _: torch.dtype, requires_grad: bool) -> Iterator[Sample]:
        for call in plain.samples(dtype, requires_grad):
            if dtype == torch.complex32 or entry.name.startswith("fft."):
                if not requires_grad and call.kwargs.get("dtype") is None:
                    yield _with_complex_half(call)
            elif dtype == torch.bool:
                yield replace(call, function=_either(call.function, _on_bytes(call.function)))
            else:
                yield replace(call, function=_widened(call.function, dtype))

    for dtype in sorted(further, key=str):
        listed = [dtype.to_real()]
        # An elementwise derivative is torch's own formula, which overflows in a narrow dtype.
        has_kernel = dtype in entry.supported_backward_dtypes("cuda") and not plain.elementwise
        backward = listed if has_kernel else []
        name = f"cuda.{plain.name}.{dtype_name(dtype)}"
        yield Subject(
            name, "extra", functools.partial(samples, dtype), listed, backward, fixed=True
        )


def _on_bytes(function: Function) -> Function:
    def on_cpu(x: Tensor) -> Tensor:
        result = function(x.byte())
        return result.bool() if result.dtype == torch.uint8 else result

    return on_cpu


def _subject(
    name: str, calls: Callable[[Make], Iterator[Sample]], dtypes: Any, backward: bool = True
) -> Subject:
    def samples(dtype: torch.dtype, requires_grad: bool) -> Iterator[Sample]:
        return calls(lambda *shape: torch.randn(shape, dtype=dtype, requires_grad=requires_grad))

    return Subject(f"cuda.{name}", "extra", samples, dtypes, dtypes if backward else (), fixed=True)


def _complex_sums(make: Make) -> Iterator[Sample]:
    def on_cpu(x: Tensor, *args: Any) -> Tensor:
        return x.masked_fill(x.isnan(), 0).sum(*args)

    x = make(5, 7).masked_fill(torch.eye(5, 7, dtype=torch.bool), math.nan)
    for args in ((), (1,), (0, True)):
        yield Sample(_either(torch.nansum, on_cpu), (x, *args))
    yield Sample(_either(torch.nanmean, lambda x: on_cpu(x) / (~x.isnan()).sum()), (x,))


def _at_least_float32(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALVES else x


def _in_float32(function: Function) -> Function:
    return lambda *args, **kwargs: function(
        *pytree.tree_map_only(Tensor, _at_least_float32, args), **kwargs
    )


def _products(make: Make) -> Iterator[Sample]:
    if not hasattr(aten.mm, "dtype"):
        return
    for op, batch, options in (
        (torch.mm, (), {}),
        (torch.bmm, (3,), {}),
        (torch.addmm, (), {"beta": 0.5, "alpha": 2}),
        (torch.baddbmm, (3,), {"beta": 0.5}),
    ):
        operands = make(*batch, 5, 6), make(*batch, 5, 33), make(*batch, 33, 6)
        function = _either(functools.partial(op, out_dtype=torch.float32), _in_float32(op))
        yield Sample(function, operands[0 if options else 1 :], options)


def _softmaxes(make: Make) -> Iterator[Sample]:
    for raw, plain in ((torch._softmax, torch.softmax), (torch._log_softmax, torch.log_softmax)):
        on_device = functools.partial(raw, half_to_float=True)
        yield Sample(_either(on_device, _in_float32(plain)), (make(4, 9),), {"dim": 1})


def _depthwise(make: Make) -> Iterator[Sample]:
    def sample(raw: Function, plain: Function, rank: int) -> Sample:
        steps = [2] * rank, [1] * rank, [1] * rank
        function = _either(
            lambda x, weight, bias: raw(x, weight, [3] * rank, bias, *steps),
            lambda x, weight, bias: plain(x, weight, bias, *steps, x.shape[1]),
        )
        return Sample(function, (make(2, 3, *[5] * rank), make(6, 1, *[3] * rank), make(6)))

    yield sample(aten._conv_depthwise2d, F.conv2d, 2)
    yield sample(aten.conv_depthwise3d, F.conv3d, 3)


def _dropouts(make: Make) -> Iterator[Sample]:
    def on_cpu(x: Tensor, keep: float) -> tuple[Tensor, Tensor]:
        result, mask = torch.native_dropout(x, 1 - keep, True)
        return result, mask.byte()

    yield Sample(_either(torch._fused_dropout, on_cpu), (make(16, 33), 0.75))
    scale = _either(torch._masked_scale, lambda x, mask, scale: x * mask * scale)
    yield Sample(scale, (make(4, 5), torch.randint(2, (4, 5), dtype=torch.uint8), 4.0))


def _attention(make: Make) -> Iterator[Sample]:
    def flash(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
        return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, causal)[0]

    def from_the_end(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
        rows, columns = query.shape[-2], key.shape[-2]
        allowed = torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows)
        return F.scaled_dot_product_attention(query, key, value, allowed if causal else None)

    def efficient(*tensors: Any, causal: bool) -> Tensor:
        return aten._scaled_dot_product_efficient_attention(*tensors, True, 0.0, causal)[0]

    def from_the_start(*tensors: Any, causal: bool) -> Tensor:
        return aten.scaled_dot_product_attention(*tensors, 0.0, causal)

    for rows, causal in itertools.product((5, 9), (False, True)):
        query, key = make(2, 3, rows, 8), make(2, 3, 9, 8)
        yield Sample(_either(flash, from_the_end), (query, key, make(2, 3, 9, 8), causal))
        tensors = query, key, make(2, 3, 9, rows + 3), None if causal else make(2, 3, rows, 9)
        yield Sample(_either(efficient, from_the_start), tensors, {"causal": causal})


def _int4_products(make: Make) -> Iterator[Sample]:
    group = 32

    def on_device(x: Tensor, numbers: Tensor, scales_and_zeros: Tensor) -> Tensor:
        pairs = (numbers[:, ::2] * 16 + numbers[:, 1::2]).byte()
        packed = torch._convert_weight_to_int4pack(pairs, 2)
        return torch._weight_int4pack_mm(x, packed, group, scales_and_zeros)

    def on_cpu(x: Tensor, numbers: Tensor, scales_and_zeros: Tensor) -> Tensor:
        scales, zeros = scales_and_zeros.repeat_interleave(group, 0).unbind(2)
        return x @ ((numbers.T - 8) * scales + zeros)

    operands = make(3, 64), torch.randint(16, (16, 64)), make(64 // group, 16, 2)
    yield Sample(_either(on_device, on_cpu), operands)
