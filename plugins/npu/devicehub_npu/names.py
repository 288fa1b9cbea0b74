"""Which of torch_npu's names the stand-in lacks and why, and which behave otherwise.

The errors for missing names and the table in docs/torch_npu.md are both made from this.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

#: The module, the names in it, and how they differ.
DIFFERENT: list[tuple[str, str, str]] = [
    (
        "torch.npu",
        "config",
        "`allow_internal_format` is on by default, since only an explicit cast packs a tensor",
    ),
    (
        "torch.npu",
        "set_compile_mode set_mm_bmm_format_nd use_compatible_impl",
        "the choice is remembered, but each operator has one implementation, which follows torch",
    ),
    (
        "torch.npu",
        "set_option",
        "the options of CANN's operator compiler, which never runs, have no effect, and those for "
        "debugging raise an error",
    ),
    ("torch.npu", "set_deterministic_level", "it has the levels 0 and 1"),
    (
        "torch.npu",
        "enable_flash_sdp enable_math_sdp sdp_kernel",
        "they really choose between the fused kernel and the plain computation",
    ),
    ("torch.npu", "can_device_access_peer", "no kernel reads another card's memory"),
    ("torch.npu", "Stream", "priorities count, and run from 7 to 0, the default and most urgent"),
    ("torch.npu", "ExternalStream", "the stream must not be destroyed while the program runs"),
    (
        "torch.npu",
        "graph",
        "`auto_dispatch_capture` is a keyword. It [updates](cann.md#updating-a-graph) inference "
        "attention, but not `npu_fusion_attention_v3`",
    ),
    ("torch.npu", "ExternalEvent", "it has only `record`, `wait` and `reset`"),
    ("torch_npu._C", "_weak_ref_tensor", "it keeps a packed tensor alive"),
    (
        "torch_npu.op_plugin.atb._atb_ops",
        "_register_atb_extensions",
        "ATB is never loaded. `_npu_matmul_add_fp32` and its attention are computed without it",
    ),
    (
        "torchair",
        "CompilerConfig get_npu_backend register_replacement",
        "the backend replaces the registered patterns and runs the graph operator by operator, so "
        "it needs `debug.run_eagerly`. There is no `npugraph_ex`",
    ),
    ("torch_npu.profiler", "dynamic_profile", "its functions raise an error"),
    ("torch_npu.profiler.profiler", "analyse", "the traces are complete without it"),
    ("torch.npu", "MemPool", "it takes no allocator of the program's own"),
    ("torch.npu", "get_device_properties", "it lacks the CUDA fields that are always None"),
    (
        "torch.npu.memory",
        "_set_allocator_settings",
        "`expandable_segments` and a few other options have no effect, and a warning says why",
    ),
    (
        "torch_npu._C._distributed_c10d",
        "ProcessGroupHCCL",
        "it has [`Options`](distributed.md#group-options) and `get_hccl_comm_name`, but HCCL "
        "chooses the name, and there is no `get_hccl_comm`",
    ),
    ("torch.npu", "mstx", "it marks ranges on the host, in torch.profiler's trace"),
    (
        "torch.npu.amp",
        "GradScaler",
        "`dynamic` is a keyword, and a step that overflows is skipped even if that is false",
    ),
    (
        "torch_npu",
        "npu_fusion_attention npu_fusion_attention_v3",
        "they lack `prefix`, `sink`, `padding_mask`, `dropout_mask`, `sparse_mode` above 4, and "
        "`pse` with TND. They keep the dropout mask for the backward pass, so the seed and offset "
        "that they return are 0",
    ),
    (
        "torch_npu",
        "npu_fusion_attention_grad npu_fusion_attention_grad_v3",
        "they lack the same, and refuse dropout, whose mask they cannot draw again from a seed. "
        "The gradient of `pse` is None",
    ),
    (
        "torch_npu",
        "npu_fused_infer_attention_score npu_fused_infer_attention_score_v2 "
        "npu_prompt_flash_attention npu_incre_flash_attention",
        "they lack left padding, shared prefixes, tree masks, int8 queries and outputs, int4 "
        "caches, and antiquant modes above 1. They need no `workspace`, and have gradients",
    ),
    (
        "torch_npu",
        "npu_scatter_pa_kv_cache",
        "it does not compress, and a cache in format FRACTAL_NZ is unpacked and packed again",
    ),
    (
        "torch_npu",
        "_npu_paged_attention _npu_paged_attention_mla _npu_reshape_and_cache _npu_flash_attention "
        "_npu_flash_attention_unpad",
        "they run on CANN's inference attention, and not on ATB",
    ),
    ("torch_npu", "npu_cross_entropy_loss", "it refuses the z-loss, which an A2 ignores"),
    (
        "torch_npu",
        "npu_moe_init_routing_v2",
        "it has a gradient. Experts outside the range get rows of zeros",
    ),
    (
        "torch_npu",
        "npu_moe_gating_top_k",
        "it lacks `norm_type` 2 and the lookup by `tid2eid`, and always gives the scores",
    ),
    (
        "torch_npu",
        "npu_kv_rmsnorm_rope_cache npu_kv_rmsnorm_rope_cache_v2",
        "they lack `v`, and refuse the offsets, which an A2 ignores",
    ),
    (
        "torch_npu",
        "npu_apply_rotary_pos_emb",
        "it has the mode interleave, but not quarter",
    ),
    ("torch_npu", "npu_transpose_batchmatmul", "it lacks `scale`, and unpacks a packed weight"),
    (
        "torch_npu",
        "npu_scatter_nd_update npu_scatter_nd_update_",
        "an update with a negative index is left out, which torch_npu does not document",
    ),
    (
        "torch_npu",
        "npu_mm_all_reduce_base npu_mm_reduce_scatter_base",
        "they are not fused and have no gradient. The first lacks int8, and the second `bias`",
    ),
    ("torch_npu", "npu_bert_apply_adam", "it is not in `torch.ops`"),
    (
        "torch_npu",
        "npu_grouped_matmul",
        "it lacks `offset` and `group_list_type=2`, and does not need `group_type`. It has a "
        "gradient for floats, and rows after the last group are zero",
    ),
    (
        "torch_npu",
        "npu_swiglu_quant npu_dequant_swiglu_quant npu_grouped_matmul_swiglu_quant "
        "npu_grouped_matmul_swiglu_quant_v2",
        "rows after the last group are zero",
    ),
    ("torch_npu", "npu_dynamic_block_quant", "it lacks `min_scale`"),
    ("torch_npu", "npu_quantize", "a packed input gives a plain result"),
    (
        "torch_npu",
        "npu_moe_token_permute npu_moe_token_unpermute",
        "they refuse `padded_mode`, which an A2 lacks",
    ),
    ("torch_npu", "npu_apply_adam_w", "it also takes `amsgrad`, and is not in `torch.ops`"),
    ("torch_npu", "testing", "its assertions have the same tolerances, but compare on the CPU"),
    (
        "torch_npu.optim",
        "NpuFusedAdadelta NpuFusedAdam NpuFusedAdamP NpuFusedAdamW NpuFusedBertAdam NpuFusedLamb "
        "NpuFusedRMSprop NpuFusedRMSpropTF NpuFusedSGD",
        "parameters are never joined into one buffer, and may have any floating dtype",
    ),
    (
        "torch_npu.profiler",
        "profile tensorboard_trace_handler _ExperimentalConfig",
        "they use torch.profiler and write Chrome traces. There are no hardware counters, so the "
        "levels have no effect",
    ),
    (
        "torch_npu.utils",
        "npu_combine_tensors",
        "views that were made earlier keep the old memory, and a packed tensor is unpacked",
    ),
    ("torch_npu.utils", "save_async", "the data is copied to the host before it returns"),
    (
        "torch_npu.contrib",
        "transfer_to_npu",
        "TorchScript stays on, and float64 stays float64",
    ),
]

OLD_CHIPS = "it reads the overflow flag of older chips, where an A2 gives infinities instead"
#: The module, the names in it, and why they are missing.
MISSING: list[tuple[str, str, str]] = [
    ("torch.npu", "get_npu_overflow_flag clear_npu_overflow_flag", OLD_CHIPS),
    ("torch_npu", "npu_get_float_status npu_clear_float_status npu_alloc_float_status", OLD_CHIPS),
    ("torch_npu", "npu_scatter_pa_cache", "it needs an Ascend 950; use `npu_scatter_pa_kv_cache`"),
    ("torch_npu", "npu_transpose_quant_batchmatmul", "it needs an Ascend 950"),
    ("torch_npu", "npu_quant_grouped_matmul_dequant", "it needs an Ascend 310P"),
    ("torch_npu", "npu_dynamic_mx_quant", "an A2 or A3 has no MX formats; it needs an Ascend 950"),
    (
        "torch.npu",
        "init_dump set_dump finalize_dump",
        "CANN's dumps are not started; `devicehub parity` records and checks each call",
    ),
    (
        "torch.npu",
        "NPUPluggableAllocator change_current_allocator",
        "formats and handles live in the allocator's own blocks, so it cannot be replaced",
    ),
    ("torch.npu", "set_aoe", "it tunes CANN's operator compiler, which the plugin never runs"),
    (
        "torch.npu",
        "set_device_limit get_device_limit set_stream_limit get_stream_limit reset_stream_limit",
        "the plugin keeps prepared launches, which a change in the number of cores would outdate",
    ),
    (
        "torch.npu",
        "set_task_queue_enable get_task_queue_enable SyncLaunchStream",
        "the plugin launches from the calling thread, and has no task queue",
    ),
    (
        "torch.npu",
        "stop_device restart_device check_uce_in_memory stress_detect set_op_timeout_ms",
        "the plugin does not test or recover a failing card",
    ),
    (
        "torch.npu",
        "super_kernel_scope_begin super_kernel_scope_end",
        "super kernels are made by CANN's compiler, which the plugin never runs",
    ),
    (
        "torch.npu",
        "_launch_host_func _subscribe_report _unsubscribe_report",
        "the plugin runs no host function on a stream",
    ),
    ("torch_npu", "npu_cross_entropy_loss_backward", "autograd gives the loss's gradient"),
    ("torch_npu", "dynamo", "it is torchair's compiler; use `torch.compile`'s default backend"),
    ("torch_npu", "onnx", "it exports torch_npu's operators for Huawei's inference tools"),
    ("torch_npu.contrib", "module function", "they are layers for legacy detection models"),
]


def getattr_for(module: str) -> Callable[[str], NoReturn]:
    """A ``__getattr__`` for the module. Its error is the one that ``hasattr`` expects."""

    def refuse(name: str) -> NoReturn:
        reasons = (why for _, names, why in MISSING if name in names.split())
        raise AttributeError(
            f"devicehub's stand-in for torch_npu does not have {module}.{name}: "
            f"{next(reasons, 'docs/torch_npu.md lists what it has')}."
        )

    return refuse
