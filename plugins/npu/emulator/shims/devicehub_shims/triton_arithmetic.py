"""Mends where Triton's interpreter computes otherwise than a compiled kernel.

It holds bfloat16 as integers, which it would add and compare as such, and it labels the result of
a comparison with its operands' type.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)


def _bfloat16_bits(values: Any) -> Any:
    """Rounds to the nearest, and ties to even."""
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


def patch(interpreter: Any) -> None:
    tl, Handle, Builder = interpreter.tl, interpreter.TensorHandle, interpreter.InterpreterBuilder

    def is_bfloat16(value: Any) -> bool:
        return isinstance(value, Handle) and value.dtype.scalar == tl.bfloat16

    def widen(value: Any) -> Any:
        if not is_bfloat16(value):
            return value
        return Handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(value: Any) -> Any:
        return Handle(_bfloat16_bits(value.data), tl.bfloat16)

    def in_float32(operation: Callable[..., Any], typed_as: int) -> Callable[..., Any]:
        def compute(builder: Any, *args: Any) -> Any:
            result = operation(builder, *map(widen, args))
            if any(args[-1] is comparison for comparison in _COMPARISONS):
                return Handle(result.data.astype(bool), tl.int1)
            return narrow(result) if is_bfloat16(args[typed_as]) else result

        return compute

    operations = {"unary_op": 0, "binary_op": 0, "ternary_op": 2, "create_fma": 2, "create_dot": 2}
    for name, typed_as in operations.items():
        setattr(Builder, name, in_float32(getattr(Builder, name), typed_as))

    cast = Builder.cast_impl

    def cast_impl(builder: Any, value: Any, to: Any) -> Any:
        if to.scalar == tl.bfloat16:
            return narrow(widen(value))
        return cast(builder, widen(value), to)

    Builder.cast_impl = cast_impl
    Builder.get_bf16 = lambda builder, value: narrow(builder.get_fp32(value))

    # It would spend two fifths of its time on checks for overflow, and then ignore their answers.
    shared = interpreter.interpreter_builder
    shared.options = dataclasses.replace(shared.options, sanitize_overflow=shared.options.debug)

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        # A loop's bound is an array of one element, of which NumPy 2.4 no longer makes an int.
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index

    apply = interpreter.ReduceScanOpInterface.apply

    def retyped(tensor: Any, convert: Callable[[Any], Any]) -> Any:
        handle = convert(tensor.handle)
        shape = tensor.type.is_block() and tensor.type.shape
        return tl.tensor(handle, tl.block_type(handle.dtype, shape) if shape else handle.dtype)

    def reduce_or_scan(operation: Any, inputs: Any) -> Any:
        if not isinstance(inputs, tuple) or not any(is_bfloat16(x.handle) for x in inputs):
            return apply(operation, inputs)
        results = apply(operation, tuple(retyped(x, widen) for x in inputs))
        return tuple(
            retyped(result, narrow) if is_bfloat16(x.handle) else result
            for x, result in zip(inputs, results, strict=True)
        )

    interpreter.ReduceScanOpInterface.apply = reduce_or_scan
