"""The rotary embeddings of inference, and latent attention's cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import check, refuse_options
from devicehub_npu.fused.layers import rms_norm, rotary_mul
from devicehub_npu.fused.quantized.quantization import narrowed

npu = torch.ops.npu

CACHE_MODES = "Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"
#: A packed block holds this many bytes of each of its tokens, then the next so many, and so on.
PIECE_BYTES = 32


def _rotate_start(heads: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    """The factors may cover only the start of each head."""
    size = cos.shape[-1]
    return torch.cat([rotary_mul(heads[..., :size], cos, sin, mode, None), heads[..., size:]], -1)


def _by_sections(factors: Tensor, sections: Sequence[int], interleaved: bool) -> Tensor:
    """Each section's row of positions serves a stretch of the pairs, or every third pair."""
    chosen, start = factors[0].clone(), 0
    for row, size in enumerate(sections):
        pairs = slice(row, 3 * size, 3) if interleaved else slice(start, start + size)
        chosen[..., pairs] = factors[row][..., pairs]
        start += size
    return chosen


def mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cache: Tensor,
    head_size: int,
    *,
    mrope_section: Sequence[int] | None,
    rotary_mode: str | None,
    cache_mode: str | None,
) -> tuple[Tensor, ...]:
    name, mode, interleaved = "npu_mrope", rotary_mode or "half", cache_mode == "interleave"
    known = interleaved or cache_mode in (None, "default")
    check(name, known, "cache_mode must be 'default' or 'interleave'")
    fits = cache.dim() == 2 and 0 < cache.shape[1] <= head_size and cache.shape[1] % 2 == 0
    check(name, fits, "a row of cos_sin_cache has cosines and then sines, for at most a head")
    for x in query, key:
        fits = x.dim() == 2 and x.shape[1] % head_size == 0
        check(name, fits, "query and key must be [tokens, heads * head_size]")
    sections = mrope_section if mrope_section and any(mrope_section) else ()
    rows = (len(sections),) if sections else ()
    fits = positions.shape == (*rows, query.shape[0]) == (*rows, key.shape[0])
    check(name, fits, "positions must be [tokens], or [sections, tokens] with mrope_section")

    factors = cache.index_select(0, positions.flatten())
    factors = factors.view(*positions.shape, 2, cache.shape[1] // 2)
    if sections:
        check(name, 2 * sum(sections) == cache.shape[1], "the sections must add up to the pairs")
        check(name, len(sections) == 3 or not interleaved, "only three sections interleave")
        factors = _by_sections(factors, sections, interleaved)
    both = factors.repeat(1, 1, 2) if mode == "half" else factors.repeat_interleave(2, -1)
    return tuple(
        _rotate_start(x.unflatten(1, (-1, head_size)), both[:, :1], both[:, 1:], mode).flatten(1)
        for x in (query, key)
    )


def _npu_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
) -> None:
    tokens = positions.flatten()
    rows = (x.reshape(tokens.shape[0], -1) for x in (query, key))
    mode = "half" if is_neox_style else "interleave"
    rotated = npu.npu_mrope(tokens, *rows, cos_sin_cache, head_size, rotary_mode=mode)
    for x, values in zip((query, key), rotated, strict=True):
        x.copy_(values.view_as(x))


def rotate_(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, mode: str) -> None:
    fits = cos.shape == sin.shape and cos.shape[-1] <= query.shape[-1] == key.shape[-1]
    check("npu_apply_rotary_pos_emb", fits, "cos and sin must be alike, and fit in every head")
    rotated = [_rotate_start(x, cos, sin, mode) for x in (query, key)]
    query.copy_(rotated[0])
    key.copy_(rotated[1])


def npu_apply_rotary_pos_emb(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: str = "BSND",
    rotary_mode: str = "half",
) -> tuple[Tensor, Tensor]:
    """It works in place. The factors' shape already says which dimension has the heads."""
    name = "npu_apply_rotary_pos_emb"
    check(name, layout in ("BSND", "BSH", "SBND", "BNSD", "TND"), "there is no such layout")
    fits = query.dim() == key.dim() == cos.dim() == (3 if layout == "TND" else 4)
    check(name, fits, "the tensors must have four dimensions, or three in layout TND")
    npu._rotate_(query, key, cos, sin, rotary_mode)
    return query, key


def interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Neighbours are paired, and come out in the two halves."""
    return rotary_mul(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin, "half", None)


def _write_latents(cache: Tensor, rows: Tensor, index: Tensor, mode: str) -> None:
    """Rows of [batch, tokens, size] go to their slots, except to negative ones."""
    name, (batch, tokens, size) = "npu_kv_rmsnorm_rope_cache", rows.shape
    length = cache.shape[2 if mode == "Norm" else 1]
    shape = (batch, 1, length, size) if mode == "Norm" else (cache.shape[0], length, 1, size)
    check(name, cache.shape == shape, f"in mode {mode} a cache must be {list(shape)}")
    check(name, cache.dtype == rows.dtype, "a cache has kv's dtype, or is int8 and has a scale")
    count = -(-tokens // length) if "BLK" in mode else tokens
    check(name, index.numel() == batch * count, f"index must have {batch * count} entries")
    slots = index.reshape(batch, count)
    if "BLK" in mode:
        turns = torch.arange(tokens, device=index.device)
        slots = slots[:, turns // length] // length * length + turns % length
    used = slots >= 0
    slots = slots[used]
    places = (used.nonzero()[:, 0], slots) if mode == "Norm" else (slots // length, slots % length)
    piece = PIECE_BYTES // cache.itemsize if mode.endswith("NZ") else size
    dense = cache.contiguous()
    by_token = dense.view(shape[0], size // piece, length, piece).transpose(1, 2)
    by_token[places] = rows[used].unflatten(1, (size // piece, piece))
    cache.copy_(dense)


def _latents(
    kv: Tensor, gamma: Tensor, cos: Tensor, sin: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    """Each token's rotated part and normalized part, before they are rounded."""
    name = "npu_kv_rmsnorm_rope_cache"
    lacking = "k_rope_offset", "c_kv_offset", "v", "k_cache_dtype", "ckv_cache_dtype"
    refuse_options(name, **{option: options[option] for option in lacking})
    check(name, options["cache_mode"] in CACHE_MODES, f"cache_mode must be among {CACHE_MODES}")
    fits = kv.dim() == 4 and kv.shape[1] == 1 and kv.shape[3] == gamma.numel() + cos.shape[-1]
    check(name, fits, "kv must be [batch, 1, tokens, size], where gamma and cos make up the size")
    normal, turned = kv.float().split([gamma.numel(), cos.shape[-1]], -1)
    return interleave_rope(turned, cos, sin), rms_norm(normal, gamma, options["epsilon"])[0]


def cache_latents(*tensors: Tensor, **options: Any) -> tuple[Tensor, ...]:
    """Without ``is_output_kv`` the parts come back all the same, but as zeros in mode Norm."""
    kv, *_, index, k_cache, ckv_cache = tensors
    parts, mode = _latents(*tensors, **options), options["cache_mode"]
    scales = options["k_rope_scale"], options["c_kv_scale"]
    for cache, part, scale in zip((k_cache, ckv_cache), parts, scales, strict=True):
        rows = part.to(kv.dtype) if scale is None else narrowed(part * scale)
        _write_latents(cache, rows[:, 0], index, mode)
    blank = mode == "Norm" and not options["is_output_kv"]
    return tuple((torch.zeros_like(part) if blank else part).to(kv.dtype) for part in parts)


def _fake_latents(kv: Tensor, *tensors: Tensor, **options: Any) -> tuple[Tensor, ...]:
    return tuple(kv.new_empty(part.shape) for part in _latents(kv, *tensors, **options))


def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    tensors = kv, gamma, cos, sin, index, k_cache, ckv_cache
    return k_cache, ckv_cache, *npu.npu_kv_rmsnorm_rope_cache_v2(*tensors, **options)


_LATENT_INPUTS = "Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index"
_LATENT_OPTIONS = (
    "Tensor? k_rope_scale=None, Tensor? c_kv_scale=None, Tensor? k_rope_offset=None,"
    " Tensor? c_kv_offset=None, Tensor? v=None, float epsilon=1e-5, str cache_mode='Norm',"
    " bool is_output_kv=False"
)

OPERATORS = [
    VendorOperator(
        "npu::npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache,"
        " int head_size, *, int[]? mrope_section=None, str? rotary_mode='half',"
        " str? cache_mode='default') -> (Tensor, Tensor)",
        mrope,
    ),
    VendorOperator(
        "npu::_npu_rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!) key,"
        " int head_size, Tensor cos_sin_cache, bool is_neox_style) -> ()",
        _npu_rotary_embedding,
        composite=True,
    ),
    VendorOperator(
        "npu::npu_apply_rotary_pos_emb(Tensor query, Tensor key, Tensor cos, Tensor sin,"
        " str layout='BSND', str rotary_mode='half') -> (Tensor, Tensor)",
        npu_apply_rotary_pos_emb,
        composite=True,
    ),
    VendorOperator(
        "npu::_rotate_(Tensor(a!) query, Tensor(b!) key, Tensor cos, Tensor sin, str mode) -> ()",
        rotate_,
    ),
    VendorOperator(
        "npu::npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor", interleave_rope
    ),
    VendorOperator(
        f"npu::npu_kv_rmsnorm_rope_cache({_LATENT_INPUTS}, Tensor k_cache, Tensor ckv_cache, *,"
        f" {_LATENT_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)",
        npu_kv_rmsnorm_rope_cache,
        composite=True,
    ),
    VendorOperator(
        f"npu::npu_kv_rmsnorm_rope_cache_v2({_LATENT_INPUTS}, Tensor(a!) k_cache,"
        f" Tensor(b!) ckv_cache, *, {_LATENT_OPTIONS}, int? k_cache_dtype=None,"
        " int? ckv_cache_dtype=None) -> (Tensor, Tensor)",
        cache_latents,
        fake=_fake_latents,
    ),
]
