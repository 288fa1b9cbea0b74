"""A patch to torchao, whose int4 weights give wrong results on an NPU.

It means its zero points to be subtracted, and gives them to an operator that adds them. Only that
call is mended, so the stored weights keep torchao's meaning.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch

from devicehub.plugin import after_import

MODULE = "torchao.quantization.quantize_.workflows.int4.int4_plain_int32_tensor"


def patch_on_import() -> None:
    after_import(MODULE, patch)


def patch(module: ModuleType) -> None:
    product = getattr(module, "_linear_npu", None)
    if product is None:
        return

    @functools.cache
    def has_wrong_sign(device: torch.device) -> bool:
        """By trial, since a later torchao may mend it in the quantizer or in the product."""
        weight = (torch.arange(16 * 64, device=device) % 16).view(16, 64).half()
        quantized = module.Int4PlainInt32Tensor.from_hp(weight, [1, 32])
        # No weight is negative, but with the wrong sign each comes out 16 too low.
        return bool(product(torch.ones_like(weight), quantized, None).sum() < 0)

    @torch.compiler.assume_constant_result
    def must_negate(device: torch.device) -> bool:
        return has_wrong_sign(device)

    @functools.wraps(product)
    def mended(x: torch.Tensor, weight: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if must_negate(x.device):
            names, attributes = weight.__tensor_flatten__()
            parts = {name: getattr(weight, name) for name in names}
            parts["zero_point"] = -weight.zero_point
            weight = weight.__tensor_unflatten__(parts, attributes, weight.shape, None)
        return product(x, weight, *args, **kwargs)

    vars(module)["_linear_npu"] = mended
