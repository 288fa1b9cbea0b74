"""Normalization, rotary embedding and gated activations."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from devicehub.plugin import BackwardCall, VendorOperator
from devicehub_npu.fused.common import widened

Gradients = dict[str, Any]

aten, npu = torch.ops.aten, torch.ops.npu


def _normalized_axes(x: Tensor, gamma: Tensor) -> list[int]:
    if not 0 < gamma.dim() <= x.dim() or x.shape[-gamma.dim() :] != gamma.shape:
        raise RuntimeError(f"gamma {list(gamma.shape)} must be the end of {list(x.shape)}.")
    return list(range(-gamma.dim(), 0))


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    wide = widened(x)
    rstd = (wide.square().mean(_normalized_axes(x, gamma), keepdim=True) + epsilon).rsqrt()
    return (wide * rstd * gamma).to(x.dtype), rstd


def rms_norm_backward(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    unit, scaled = widened(x) * rstd, widened(dy) * gamma
    along = (scaled * unit).mean(_normalized_axes(x, gamma), keepdim=True)
    return ((scaled - unit * along) * rstd).to(x.dtype), (dy * unit).sum_to_size(gamma.shape)


def gemma_rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    return rms_norm(x, widened(gamma) + 1, epsilon)


def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    if x1.shape != x2.shape:
        raise RuntimeError(f"x1 {list(x1.shape)} and x2 {list(x2.shape)} must have one shape.")
    total = widened(x1) + x2
    normalized, rstd = rms_norm(total, gamma, epsilon)
    return normalized.to(x1.dtype), rstd, total.to(x1.dtype)


def _add_rms_norm_gradients(gradients: Any, call: Any, rstd: Tensor) -> Gradients:
    of_normalized, _, of_total = gradients
    of_gamma = None
    if of_normalized is not None:
        # Adding again leaves the caller free to overwrite the sum, as residual streams do.
        total = (call.x1 + call.x2).to(call.x1.dtype)
        through, of_gamma = npu.npu_rms_norm_backward(of_normalized, total, call.gamma, rstd)
        of_total = through if of_total is None else through + of_total
    return {"x1": of_total, "x2": of_total, "gamma": of_gamma}


def add_layer_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, _: bool
) -> tuple[Tensor, ...]:
    """The result, the mean, the reciprocal deviation and, even unasked, the sum."""
    if x1.shape != x2.shape or gamma.shape != beta.shape:
        raise RuntimeError("x1 and x2 must have one shape, and so must gamma and beta.")
    total, dtype = widened(x1) + x2, torch.promote_types(x1.dtype, x2.dtype)
    axes = _normalized_axes(total, gamma)
    mean = total.mean(axes, keepdim=True)
    rstd = ((total - mean).square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return ((total - mean) * rstd * gamma + beta).to(dtype), mean, rstd, total.to(dtype)


def quarter_turn(x: Tensor, mode: str) -> Tensor:
    """Each pair (a, b) becomes (-b, a). Pairs span the two halves, or are neighbours."""
    if mode not in ("half", "interleave"):
        raise RuntimeError(f"rotary_mode must be 'half' or 'interleave', not {mode!r}.")
    if x.dim() == 0 or x.shape[-1] % 2:
        raise RuntimeError(f"The last size of {list(x.shape)} must be even.")
    pairs = x.shape[-1] // 2
    shape, axis = ((2, pairs), -2) if mode == "half" else ((pairs, 2), -1)
    first, second = x.unflatten(-1, shape).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, mode: str, rotate: Tensor | None) -> Tensor:
    wide = widened(x)
    turned = quarter_turn(wide, mode) if rotate is None else wide @ rotate.to(wide.dtype)
    cos, sin = (factor.to(x.dtype).expand_as(x) for factor in (cos, sin))
    return (wide * cos + turned * sin).to(x.dtype)


def rotary_mul_backward(
    grad: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, mode: str
) -> tuple[Tensor, ...]:
    """Without ``x``, the gradients of the two factors are left out."""
    wide, dtype = widened(grad), grad.dtype
    of_x = (wide * cos.to(dtype) - quarter_turn(wide * sin.to(dtype), mode)).to(dtype)
    if x is None:
        return of_x, grad.new_empty(0), grad.new_empty(0)
    of_cos, of_sin = wide * x, wide * quarter_turn(x, mode)
    return of_x, of_cos.sum_to_size(cos.shape).to(dtype), of_sin.sum_to_size(sin.shape).to(dtype)


def _rotary_mul_gradients(gradients: Any, call: Any) -> Gradients:
    if call.rotate is not None:
        return NotImplemented
    found = npu.npu_rotary_mul_backward(gradients[0], call.self, call.r1, call.r2, call.rotary_mode)
    return dict(zip(("self", "r1", "r2"), found, strict=True))


def _halves(x: Tensor, dim: int, gate_first: bool) -> tuple[Tensor, Tensor]:
    """The half that is activated, and the half that it multiplies."""
    if x.size(dim) % 2:
        raise RuntimeError(f"Dimension {dim} of {list(x.shape)} must be even, to be halved.")
    left, right = widened(x).tensor_split(2, dim)
    return (left, right) if gate_first else (right, left)


def swiglu(x: Tensor, dim: int) -> Tensor:
    gate, value = _halves(x, dim, gate_first=True)
    return (functional.silu(gate) * value).to(x.dtype)


def swiglu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    gate, value = _halves(x, dim, gate_first=True)
    halves = [aten.silu_backward(grad * value, gate), grad * functional.silu(gate)]
    return torch.cat(halves, dim).to(x.dtype)


def _approximation(number: int) -> str:
    if number not in (0, 1):
        raise RuntimeError(f"approximate must be 0 (exact) or 1 (tanh), not {number}.")
    return "tanh" if number else "none"


def geglu(x: Tensor, dim: int, approximate: int, activate_left: bool) -> tuple[Tensor, Tensor]:
    gate, value = _halves(x, dim, activate_left)
    gelu = functional.gelu(gate, approximate=_approximation(approximate))
    return (gelu * value).to(x.dtype), gelu.to(x.dtype)


def geglu_grad(
    grad: Tensor, x: Tensor, gelu: Tensor, dim: int, approximate: int, activate_left: bool
) -> Tensor:
    gate, value = _halves(x, dim, activate_left)
    of_gate = aten.gelu_backward(grad * value, gate, approximate=_approximation(approximate))
    halves = [of_gate, widened(grad) * gelu]
    return torch.cat(halves if activate_left else halves[::-1], dim).to(x.dtype)


def npu_dtype_cast(self: Tensor, dtype: torch.dtype) -> Tensor:
    return self.to(dtype, copy=True)


def npu_max(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, indices = self.max(dim, keepdim)
    return values, indices.int()


OPERATORS = [
    VendorOperator(
        "npu::npu_max.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor, Tensor)",
        npu_max,
        composite=True,
    ),
    VendorOperator(
        "npu::npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
        rms_norm,
        side_results=(1,),
        backward_call=BackwardCall(
            "npu::npu_rms_norm_backward", ("grad", "self", "gamma", "result1"), ("self", "gamma")
        ),
    ),
    VendorOperator(
        "npu::npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd)"
        " -> (Tensor, Tensor)",
        rms_norm_backward,
    ),
    VendorOperator(
        "npu::npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06)"
        " -> (Tensor, Tensor)",
        gemma_rms_norm,
        side_results=(1,),
    ),
    VendorOperator(
        "npu::npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)"
        " -> (Tensor, Tensor, Tensor)",
        add_rms_norm,
        _add_rms_norm_gradients,
        saved_results=(1,),
        side_results=(1,),
    ),
    VendorOperator(
        "npu::npu_add_layer_norm(Tensor x1, Tensor x2, Tensor gamma, Tensor beta,"
        " float epsilon=1e-05, bool additional_output=False) -> (Tensor, Tensor, Tensor, Tensor)",
        add_layer_norm,
        side_results=(1, 2),
    ),
    VendorOperator(
        "npu::npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half',"
        " Tensor? rotate=None) -> Tensor",
        rotary_mul,
        _rotary_mul_gradients,
        backward_call=BackwardCall(
            "npu::npu_rotary_mul_backward", ("grad", "None", "r1", "r2", "rotary_mode"), ("self",)
        ),
    ),
    VendorOperator(
        "npu::npu_rotary_mul_backward(Tensor grad, Tensor? self, Tensor r1, Tensor r2,"
        " str rotary_mode='half') -> (Tensor, Tensor, Tensor)",
        rotary_mul_backward,
    ),
    VendorOperator(
        "npu::npu_swiglu(Tensor self, int dim=-1) -> Tensor",
        swiglu,
        backward_call=BackwardCall("npu::npu_swiglu_backward", ("grad", "self", "dim"), ("self",)),
    ),
    VendorOperator(
        "npu::npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
        swiglu_backward,
    ),
    VendorOperator(
        "npu::npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False)"
        " -> (Tensor, Tensor)",
        geglu,
        side_results=(1,),
        backward_call=BackwardCall(
            "npu::npu_geglu_grad",
            ("grad", "self", "result1", "dim", "approximate", "activate_left"),
            ("self",),
        ),
    ),
    VendorOperator(
        "npu::npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, int dim=-1,"
        " int approximate=1, bool activate_left=False) -> Tensor",
        geglu_grad,
    ),
    VendorOperator(
        "npu::npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor",
        npu_dtype_cast,
        composite=True,
    ),
]
