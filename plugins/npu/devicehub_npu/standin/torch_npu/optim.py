"""torch_npu's fused optimizers, as torch's own with ``fused=True``."""

from __future__ import annotations

from typing import Any

import torch
from devicehub_npu import missing_names

__getattr__ = missing_names.getattr_for(__name__)


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)


class NpuFusedAdamW(torch.optim.AdamW, NpuFusedOptimizerBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, fused=True)


class NpuFusedAdam(torch.optim.Adam, NpuFusedOptimizerBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, fused=True)


class NpuFusedSGD(torch.optim.SGD, NpuFusedOptimizerBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, fused=True)
