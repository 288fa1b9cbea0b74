"""torch_npu's operators for attention in inference."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.attention import attend, infer
from devicehub_npu.fused.common import check, refuse_options, widened

npu = torch.ops.npu
FUSED = "npu_fused_infer_attention_score"
PROMPT, INCRE = "npu_prompt_flash_attention", "npu_incre_flash_attention"
#: npu_prompt_flash_attention's sparse modes from this one are those from 0, in high precision.
PRECISE_MODES = 10


def _optional(names: str, kind: str = "Tensor") -> str:
    return ", ".join(f"{kind}? {name}=None" for name in names.split())


def _zeros(names: str) -> str:
    return ", ".join(f"int {name}=0" for name in names.split())


INPUTS = "Tensor query, Tensor key, Tensor value"
BAND = 'int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH"'
OPTIONS = {
    FUSED: (
        _optional("pse_shift atten_mask"),
        _optional("actual_seq_lengths actual_seq_lengths_kv", "SymInt[]"),
        _optional("dequant_scale1 quant_scale1 dequant_scale2 quant_scale2 quant_offset2"),
        _optional("antiquant_scale antiquant_offset key_antiquant_scale key_antiquant_offset"),
        _optional("value_antiquant_scale value_antiquant_offset block_table query_padding_size"),
        _optional("kv_padding_size key_shared_prefix value_shared_prefix"),
        _optional("actual_shared_prefix_len", "SymInt[]"),
        _optional("query_rope key_rope key_rope_antiquant_scale"),
        f"int num_heads=1, float scale=1., {BAND}",
        _zeros("num_key_value_heads sparse_mode inner_precise block_size antiquant_mode"),
        _zeros("key_antiquant_mode value_antiquant_mode"),
        "bool softmax_lse_flag=False",
    ),
    f"{FUSED}_v2": (
        _optional("query_rope key_rope pse_shift atten_mask"),
        _optional("actual_seq_qlen actual_seq_kvlen", "SymInt[]"),
        _optional("block_table dequant_scale_query dequant_scale_key dequant_offset_key"),
        _optional("dequant_scale_value dequant_offset_value dequant_scale_key_rope"),
        _optional("quant_scale_out quant_offset_out quant_scale_p learnable_sink"),
        f"int num_query_heads=1, int num_key_value_heads=0, float softmax_scale=1., {BAND}",
        _zeros("sparse_mode block_size query_quant_mode key_quant_mode value_quant_mode"),
        "int inner_precise=0, bool return_softmax_lse=False",
        _optional("query_dtype key_dtype value_dtype query_rope_dtype key_rope_dtype", "int"),
        _optional("key_shared_prefix_dtype value_shared_prefix_dtype", "int"),
        _optional("dequant_scale_query_dtype dequant_scale_key_dtype", "int"),
        _optional("dequant_scale_value_dtype dequant_scale_key_rope_dtype out_dtype", "int"),
    ),
    PROMPT: (
        _optional("padding_mask atten_mask pse_shift"),
        _optional("actual_seq_lengths", "int[]"),
        _optional("deq_scale1 quant_scale1 deq_scale2 quant_scale2 quant_offset2"),
        "int num_heads=1, float scale_value=1., int pre_tokens=2147483647, int next_tokens=0",
        'str input_layout="BSH", int num_key_value_heads=0',
        "int[]? actual_seq_lengths_kv=None, int sparse_mode=0",
    ),
    INCRE: (
        _optional("padding_mask atten_mask pse_shift"),
        _optional("actual_seq_lengths", "SymInt[]"),
        _optional("antiquant_scale antiquant_offset block_table dequant_scale1 quant_scale1"),
        _optional("dequant_scale2 quant_scale2 quant_offset2 kv_padding_size"),
        'int num_heads=1, float scale_value=1., str input_layout="BSH"',
        "int num_key_value_heads=0, int block_size=0, int inner_precise=1",
    ),
}
#: Of the operators that only make room for the results.
OUTPUT_OPTIONS = {
    FUSED: (
        'str input_layout="BSH"',
        _optional("quant_scale2 block_table"),
        "int num_heads=1, int num_key_value_heads=0, bool softmax_lse_flag=False",
        _optional("query_rope"),
    ),
    f"{FUSED}_v2": (
        _optional("query_dtype value_dtype", "int"),
        'str input_layout="BSH"',
        _optional("quant_scale_out block_table"),
        "int num_query_heads=1, int num_key_value_heads=0, bool return_softmax_lse=False",
        "Tensor? query_rope=None, int? out_dtype=None",
    ),
}


def request(name: str, *inputs: Tensor, **options: Any) -> tuple[infer.Request, bool]:
    """Also says whether the logsumexp is wanted. The operators name their options differently."""

    def take(*names: str, otherwise: Any = None) -> Any:
        return next((options.pop(each) for each in names if each in options), otherwise)

    both = take("antiquant_scale"), take("antiquant_offset")
    mode_of_both = take("antiquant_mode", otherwise=0)
    scalings = [
        infer.Scaling(
            take(f"{side}_antiquant_scale", f"dequant_scale_{side}"),
            take(f"{side}_antiquant_offset", f"dequant_offset_{side}"),
            take(f"{side}_antiquant_mode", f"{side}_quant_mode", otherwise=0),
        )
        for side in ("key", "value")
    ]
    if scalings[0].scale is None and both[0] is not None:
        scale, offset = ((None, None) if x is None else x.reshape(2, -1) for x in both)
        scalings = [infer.Scaling(scale[side], offset[side], mode_of_both) for side in (0, 1)]
    heads = take("num_heads", "num_query_heads", otherwise=1)
    mode = take("sparse_mode", otherwise=0)
    if name == PROMPT and PRECISE_MODES <= mode <= PRECISE_MODES + attend.BAND_FROM_END:
        mode -= PRECISE_MODES
    key_lengths = take("actual_seq_lengths_kv", "actual_seq_kvlen", "actual_seq_lengths")
    query, key, value = inputs
    found = infer.Request(
        *(name, query, key, value, take("input_layout", otherwise="BSH"), heads),
        key_heads=take("num_key_value_heads") or heads,
        scale=take("scale", "softmax_scale", "scale_value"),
        sparsity=attend.Sparsity(
            mode, take("pre_tokens", otherwise=0), take("next_tokens", otherwise=0)
        ),
        bias=take("pse_shift"),
        mask=take("atten_mask"),
        query_lengths=take("actual_seq_lengths", "actual_seq_qlen"),
        key_lengths=key_lengths,
        table=take("block_table"),
        block_size=take("block_size"),
        ropes=(take("query_rope"), take("key_rope")),
        sinks=take("learnable_sink"),
        scalings=(scalings[0], scalings[1]),
        zeroes_empty_rows=bool(take("inner_precise", otherwise=0) & attend.ZERO_EMPTY_ROWS),
        may_decode=name != PROMPT,
    )
    with_lse = take("softmax_lse_flag", "return_softmax_lse", otherwise=False)
    refuse_options(name, **options)
    if name == INCRE:
        found.check(
            found.layouts in ("BSH", "BSND", "BNSD")
            and query.shape[found.layout.index("S")] == 1
            and key.shape == value.shape,
            "it takes one query a sequence, in layout BSH, BSND or BNSD, and key and value alike",
        )
    return found, with_lse


def _uncomputed(r: infer.Request) -> tuple[Tensor, Tensor]:
    of_out, of_lse = infer.outline(r)
    return r.query.new_empty(of_out), r.query.new_empty(of_lse, dtype=torch.float32)


def _attention(name: str, compute: Callable[[infer.Request], Any]) -> Callable[..., Any]:
    def run(*inputs: Tensor, **options: Any) -> Any:
        found, with_lse = request(name, *inputs, **options)
        out, lse = compute(found)
        return (out, lse if with_lse else lse.new_empty(0)) if name.startswith(FUSED) else out

    return run


def for_parity(name: str) -> Callable[..., Any]:
    """The definition, for the calls whose whole result torch_npu defines."""

    def compute(r: infer.Request) -> tuple[Tensor, Tensor]:
        if (
            r.packed
            and r.query_lengths
            and r.query_lengths[-1] < r.query.shape[r.layout.index("T")]
        ):
            raise NotImplementedError("it leaves the tokens after the last sequence unwritten")
        return infer.compute(r)

    def run(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        if "out" in options:
            raise NotImplementedError("it writes to given tensors")
        return _attention(name, compute)(query, key, value, **options)

    return run


def _forms_for_graphs(name: str, options: str) -> list[VendorOperator]:
    """The overload that writes to given tensors, and what makes those and its workspace."""
    inner = f"{name.removeprefix('npu')}_into"

    def into(query: Tensor, key: Tensor, value: Tensor, *outs: Tensor, **given: Any) -> None:
        found, with_lse = request(name, query, key, value, **given)
        pairs = list(zip(outs, infer.compute(found), strict=True))[: 1 + with_lse]
        for out, result in pairs:
            check(
                name,
                out.shape == result.shape and out.dtype == result.dtype,
                f"out must be {result.dtype} {list(result.shape)}, not {out.dtype} {[*out.shape]}",
            )
        for out, result in pairs:
            out.copy_(result)

    def out(
        query: Tensor, key: Tensor, value: Tensor, *, out: Any, workspace: Any = None, **given: Any
    ) -> Any:
        check(name, len(out) == 2, "out must hold the output and the logsumexp")
        getattr(npu, inner).default(query, key, value, *out, **given)
        return tuple(out)

    def workspace(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
        """It is empty: the plugin gives CANN the workspace that each call needs."""
        return query.new_empty(0)

    def outputs(query: Tensor, value: Tensor, **given: Any) -> Any:
        return _attention(name, _uncomputed)(query, value, value, **given)

    return [
        VendorOperator(
            f"npu::{name}.out({INPUTS}, *, {options}, Tensor? workspace=None, Tensor[] out)"
            " -> (Tensor, Tensor)",
            out,
            composite=True,
        ),
        VendorOperator(
            f"npu::{inner}({INPUTS}, Tensor(a!) out, Tensor(b!) lse, *, {options}) -> ()",
            into,
            fake=lambda *_, **__: None,
        ),
        VendorOperator(
            f"npu::_{name}_get_max_workspace({INPUTS}, *, {options}) -> Tensor",
            workspace,
            composite=True,
        ),
        VendorOperator(
            f"npu::_{name}_infer_output(Tensor query, Tensor value, *,"
            f" {', '.join(OUTPUT_OPTIONS[name])}) -> (Tensor, Tensor)",
            outputs,
            composite=True,
        ),
    ]


def _operators(name: str, options: str) -> list[VendorOperator]:
    fused = name.startswith(FUSED)
    plain = VendorOperator(
        f"npu::{name}({INPUTS}, *, {options}) -> {'(Tensor, Tensor)' if fused else 'Tensor'}",
        _attention(name, infer.compute),
        fake=_attention(name, _uncomputed),
    )
    return [plain, *(_forms_for_graphs(name, options) if fused else ())]


def attention_update(
    lse: Sequence[Tensor], local_out: Sequence[Tensor], update_type: int
) -> tuple[Tensor, Tensor]:
    """Attention to all keys, from attention to parts. One with an infinite logsumexp is empty."""
    name = "npu_attention_update"
    check(name, update_type in (0, 1), "update_type must be 0 or 1")
    check(name, lse and len(lse) == len(local_out), "each part needs an output and a logsumexp")
    given, parts = torch.stack(list(lse)).float(), widened(torch.stack(list(local_out)))
    check(name, parts.dim() == 3 and given.shape == parts.shape[:2], "lse is [N], local_out [N, D]")
    unused = given.isinf()
    sums = given.masked_fill(unused, -math.inf)
    out = (parts * sums.softmax(0)[..., None]).masked_fill(unused[..., None], 0).sum(0)
    return out.to(local_out[0].dtype), sums.logsumexp(0) if update_type else sums.new_empty(0)


def npu_attention_update(
    lse: Sequence[Tensor], local_out: Sequence[Tensor], update_type: int
) -> tuple[Tensor, Tensor | None]:
    out, merged = npu._attention_update(lse, local_out, update_type)
    return out, merged if update_type else None


UPDATE = "(Tensor[] lse, Tensor[] local_out, int update_type) -> (Tensor, Tensor)"
OPERATORS = [
    *(each for name, parts in OPTIONS.items() for each in _operators(name, ", ".join(parts))),
    VendorOperator(f"npu::npu_attention_update{UPDATE}", npu_attention_update, composite=True),
    VendorOperator(f"npu::_attention_update{UPDATE}", attention_update),
]
