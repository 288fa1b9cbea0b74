"""PyPI's torchvision, which vLLM imports, needs CUDA's libraries for its compiled operators."""

from typing import Any

import torch


def patch(extension: Any) -> None:
    """Its import fails unless these two are declared. A call still gets torchvision's own error."""
    if not extension._has_ops():
        for name in ("nms", "qnms"):
            schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            torch.library.define(f"torchvision::{name}", schema)
