"""Our definitions, under the schemas of Huawei's own torch_npu, for parity to check that by."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from devicehub_npu.fused import activations, decoding, layers, losses, rotary
from devicehub_npu.fused.attention import attend, delta_rule, inference
from devicehub_npu.fused.attention import training as attention
from devicehub_npu.fused.experts import routing
from devicehub_npu.fused.quantized import quantization

BFLOAT16 = 15  # torch_npu's schemas take a dtype by torch's number for it


def _options(a: dict[str, Any]) -> attend.Options:
    if a["keep_prob"] < 1:
        raise NotImplementedError("its dropout is random")
    shared = "query key value head_num input_layout pse padding_mask atten_mask keep_prob"
    shared += " pre_tockens next_tockens inner_precise prefix actual_seq_qlen actual_seq_kvlen"
    shared += " sparse_mode softmax_layout sink"
    return attention.options_of(
        **{name: a[name] for name in shared.split()},
        scale=a["scale" if "scale" in a else "scale_value"],
    )[0]


def _attend(**a: Any) -> Any:
    out, largest, total = attend.attend(a["query"], a["key"], a["value"], *_options(a))
    # A row without keys has no statistics that two implementations must share.
    has_keys = (largest > torch.finfo(torch.float32).min) & (total > 0)
    return (out, largest, total) if has_keys.all() else (out,)


def _attend_backward(**a: Any) -> Any:
    saved = a["attention_in"], a["softmax_max"], a["softmax_sum"]
    return attend.attend_backward(a["dy"], a["query"], a["key"], a["value"], *saved, *_options(a))


def _loss_options(a: dict[str, Any]) -> list[Any]:
    if a["lse_square_scale_for_zloss"]:
        raise NotImplementedError("it has a z-loss")
    return [
        a[name] for name in ("target", "weight", "reduction", "ignore_index", "label_smoothing")
    ]


def _cross_entropy_backward(**a: Any) -> Any:
    return losses.cross_entropy_backward(a["grad_loss"], a["log_prob"], *_loss_options(a))


def _anti_quant(**a: Any) -> Any:
    if a["x"].dtype not in (torch.int8, torch.int32):
        raise NotImplementedError("its input is not of integers")
    dtype = torch.bfloat16 if a["dst_dtype"] == BFLOAT16 else torch.float16
    return quantization.anti_quant(a["x"], a["scale"], a["offset"], dtype)


def _init_routing(**a: Any) -> Any:
    """Only what torch_npu defines is compared."""
    rows, indices, counts, scales = routing.init_routing(**a)
    first, end = a["active_expert_range"] or (0, a["expert_num"])
    whole = ((first <= a["expert_idx"]) & (a["expert_idx"] < end)).all()
    counted = a["expert_tokens_num_flag"] and a["expert_tokens_num_type"] != routing.PAIRS
    quantized, static = a["quant_mode"] != routing.PLAIN, a["quant_mode"] == routing.STATIC
    return (
        rows if whole and not quantized else None,  # a tie may round either way
        indices if whole or a["row_idx_type"] == 0 else None,
        counts if counted else None,
        scales if whole and not static and (quantized or a["scale"] is not None) else None,
    )


def _rotary_mul_backward(**a: Any) -> Any:
    # The factors get gradients only if they require them, which a copy of them does not show.
    return layers.rotary_mul_backward(*a.values())[:1]


def _add_layer_norm(**a: Any) -> Any:
    # Unless it is asked for, the sum is left unwritten.
    return layers.add_layer_norm(*a.values())[: 4 if a["additional_output"] else 3]


def _in_order(function: Callable[..., Any], count: int | None = None) -> Callable[..., Any]:
    """The first arguments go by position, and any others by name."""

    def run(**arguments: Any) -> Any:
        first = list(arguments)[:count]
        return function(*[arguments.pop(name) for name in first], **arguments)

    return run


DEFINITIONS = {
    **{f"npu::{name}": inference.for_parity(name) for name in inference.OPTIONS},
    **dict.fromkeys(["npu::npu_fusion_attention", "npu::npu_fusion_attention_v3"], _attend),
    "npu::npu_fusion_attention_grad": _attend_backward,
    "npu::npu_fusion_attention_grad_v3": _attend_backward,
    "npu::npu_cross_entropy_loss": lambda **a: losses.cross_entropy(a["input"], *_loss_options(a)),
    "npu::npu_cross_entropy_loss_backward": _cross_entropy_backward,
    "npu::npu_anti_quant": _anti_quant,
    "npu::npu_moe_init_routing_v2": _init_routing,
    "npu::npu_mrope": _in_order(rotary.mrope, 5),
    "npu::npu_interleave_rope": _in_order(rotary.interleave_rope),
    "npu::npu_moe_init_routing": _in_order(routing.route_numbered),
    "npu::npu_moe_compute_expert_tokens": _in_order(routing.expert_ends),
    "npu::npu_moe_finalize_routing": _in_order(routing.finalize),
    "npu::npu_transpose_batchmatmul": _in_order(decoding.transpose_batchmatmul, 2),
    "npu::npu_chunk_gated_delta_rule": _in_order(delta_rule.delta_rule, 3),
    "npu::npu_fast_gelu": _in_order(activations.fast_gelu),
    "npu::npu_fast_gelu_backward": _in_order(activations.fast_gelu_backward),
    "npu::npu_gemma_rms_norm": _in_order(layers.gemma_rms_norm),
    "npu::npu_max": _in_order(layers.npu_max),
    "npu::npu_rms_norm": _in_order(layers.rms_norm),
    "npu::npu_rms_norm_backward": _in_order(layers.rms_norm_backward),
    "npu::npu_add_rms_norm": _in_order(layers.add_rms_norm),
    "npu::npu_add_layer_norm": _add_layer_norm,
    "npu::npu_rotary_mul": _in_order(layers.rotary_mul),
    "npu::npu_rotary_mul_backward": _rotary_mul_backward,
    "npu::npu_swiglu": _in_order(layers.swiglu),
    "npu::npu_swiglu_backward": _in_order(layers.swiglu_backward),
}
