"""ATB, Huawei's library of transformer operators, which vllm-ascend loads and warms up."""

from typing import Any

import torch

from devicehub_shims import lacking


def _npu_matmul_add_fp32(x: torch.Tensor, weight: torch.Tensor, C: torch.Tensor) -> None:
    halves = (torch.float16, torch.bfloat16)
    if x.dtype not in halves or weight.dtype != x.dtype or C.dtype != torch.float32:
        raise RuntimeError(
            "_npu_matmul_add_fp32 adds a product of float16 or bfloat16 to float32, "
            f"not of {x.dtype} and {weight.dtype} to {C.dtype} (emulated)"
        )
    C.addmm_(x.float().T, weight.float())


def patch(operators: Any) -> None:
    """torch_npu takes its ATB functions from this module afterwards."""
    if getattr(operators, "NNAL_EX", None) is None:
        return
    operators._register_atb_extensions = lambda: None
    for name in (*operators.API_LIST, *operators.ATB_API_LIST):
        setattr(operators, name, lacking(f"ATB's {name}"))
    operators._npu_matmul_add_fp32 = _npu_matmul_add_fp32
