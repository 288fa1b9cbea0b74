"""Patches to transformers and diffusers, which compute something else once ``torch_npu`` exists.

They do so on the CPU too. They would not see it but for our stand-in, so keeping their results
right falls to us.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from devicehub.plugin import after_import


def patch_on_import() -> None:
    # It would turn an additive attention bias into a boolean mask.
    after_import(
        "transformers.integrations.sdpa_attention",
        lambda module: vars(module).update(_is_torch_npu_available=False),
    )
    after_import("transformers.integrations.npu_flash_attention", _complete_flash_attention)
    # GEGLU would use the tanh approximation, and RMSNorm would round its input or its result.
    for name in ("diffusers.models.activations", "diffusers.models.normalization"):
        after_import(name, lambda module: vars(module).update(is_torch_npu_available=lambda: False))


def _complete_flash_attention(module: ModuleType) -> None:
    from devicehub_npu.fused.attention.training import npu_fusion_attention

    # It imports this name only if there is an NPU while it loads.
    vars(module).setdefault("npu_fusion_attention", npu_fusion_attention)
    for name in ("npu_flash_attn_func", "npu_flash_attn_varlen_func"):
        vars(module)[name] = _with_windows(module, getattr(module, name))


def _with_windows(module: ModuleType, attend: Callable[..., Any]) -> Callable[..., Any]:
    """transformers drops a sliding window, and attention sinks, unless the signature has them."""
    from devicehub_npu.fused.attention.training import (
        ALL_TOKENS,
        BAND_FROM_END,
        npu_fusion_attention,
    )

    signature = inspect.signature(attend)
    if "window_size" in signature.parameters:
        return attend

    @functools.wraps(attend)
    def windowed(*args: Any, window_size: Any = (-1, -1), s_aux: Any = None, **kwargs: Any) -> Any:
        if s_aux is not None:
            raise NotImplementedError(
                'npu has no attention sinks: use attn_implementation="eager".'
            )
        if max(window_size) < 0:
            return attend(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        q, k, v = given["q"], given["k"], given["v"]
        before, after = (ALL_TOKENS if side < 0 else side for side in window_size)
        packed = "cu_seqlens_q" in given
        return npu_fusion_attention(
            *(q, k, v, q.shape[-2], "TND" if packed else "BSND"),
            atten_mask=module.get_attn_mask_npu(q.device),
            scale=given.get("softmax_scale") or q.shape[-1] ** -0.5,
            keep_prob=1 - given.get("dropout_p", 0),
            pre_tockens=before,
            next_tockens=0 if given.get("causal") else after,
            actual_seq_qlen=given["cu_seqlens_q"][1:].tolist() if packed else None,
            actual_seq_kvlen=given["cu_seqlens_k"][1:].tolist() if packed else None,
            sparse_mode=BAND_FROM_END,
        )[0]

    *named, rest = signature.parameters.values()
    added = [
        inspect.Parameter(n, rest.KEYWORD_ONLY, default=None) for n in ("window_size", "s_aux")
    ]
    vars(windowed)["__signature__"] = signature.replace(parameters=[*named, *added, rest])
    return windowed
