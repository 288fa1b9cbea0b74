"""Our definitions, under the schemas of Huawei's own torch_npu, for parity to check that by."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from devicehub_npu.fused import attention, layers


def _options(a: dict[str, Any]) -> attention.Options:
    if a["keep_prob"] < 1:
        raise NotImplementedError("its dropout is random")
    shared: tuple[str, ...] = (
        "head_num",
        "input_layout",
        "pse",
        "padding_mask",
        "atten_mask",
        "pre_tockens",
    )
    shared += ("next_tockens", "inner_precise", "prefix", "sparse_mode", "softmax_layout", "sink")
    # The later schemas give the sequences' ends as tensors.
    ends = [a[name] for name in ("actual_seq_qlen", "actual_seq_kvlen")]
    query_ends, key_ends = (each.tolist() if isinstance(each, Tensor) else each for each in ends)
    return attention.options_of(
        *(a["query"], a["key"], a["value"]),
        **{name: a[name] for name in shared},
        scale=a["scale" if "scale" in a else "scale_value"],
        keep_prob=1.0,
        actual_seq_qlen=query_ends,
        actual_seq_kvlen=key_ends,
    )[0]


def _attend(**a: Any) -> Any:
    return attention.attend(a["query"], a["key"], a["value"], *_options(a))[:1]


def _attend_backward(**a: Any) -> Any:
    # Where one weight is nearly 1, the rounding of the saved result decides the gradient.
    saved = a["attention_in"], a["softmax_max"], a["softmax_sum"]
    return attention.attend_backward(
        a["dy"], a["query"], a["key"], a["value"], *saved, *_options(a), uses_out=True
    )


def _rotary_mul_backward(**a: Any) -> Any:
    # The factors get gradients only if they require them, which a copy of them does not show.
    return layers.rotary_mul_backward(*a.values())[:1]


def _in_order(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda **arguments: function(*arguments.values())


DEFINITIONS = {
    **dict.fromkeys(["npu::npu_fusion_attention", "npu::npu_fusion_attention_v3"], _attend),
    "npu::npu_fusion_attention_grad": _attend_backward,
    "npu::npu_fusion_attention_grad_v3": _attend_backward,
    "npu::npu_rms_norm": _in_order(layers.rms_norm),
    "npu::npu_rms_norm_backward": _in_order(layers.rms_norm_backward),
    "npu::npu_add_rms_norm": _in_order(layers.add_rms_norm),
    "npu::npu_rotary_mul": _in_order(layers.rotary_mul),
    "npu::npu_rotary_mul_backward": _rotary_mul_backward,
    "npu::npu_swiglu": _in_order(layers.swiglu),
    "npu::npu_swiglu_backward": _in_order(layers.swiglu_backward),
}
