"""Operators that the plugin's kernels bring into use, for the calls that they decline."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from devicehub.plugin import Decomposition


def rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    rstd: Tensor,
    weight: Tensor | None,
    mask: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    """A kernel for the forward makes autograd call this, which has no CPU kernel."""
    normalized = x * rstd
    scaled = grad.to(normalized.dtype) * (1 if weight is None else weight)
    along_itself = (scaled * normalized).mean(list(range(-len(shape), 0)), True)
    of_input = ((scaled - normalized * along_itself) * rstd).to(x.dtype) if mask[0] else None
    if weight is None or not mask[1]:
        return of_input, None
    return of_input, (grad * normalized).sum_to_size(shape).to(weight.dtype)


ALL = [Decomposition("aten::_fused_rms_norm_backward", rms_norm_backward)]
