"""Attention, written out or as ``scaled_dot_product_attention``, with or without repeated keys."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from devicehub.fx import has_memory_budget, is_plain, same, value
from devicehub_npu.fused.attention.attend import Options
from devicehub_npu.fused.attention.training import ALL_TOKENS
from devicehub_npu.fusion import masks
from devicehub_npu.fusion.program import Program
from devicehub_npu.fusion.spellings import is_number, name_of, only_user, read, source, uncast
from devicehub_npu.fusion.values import agree, is_dense, on_card, permuted

npu = torch.ops.npu

MOST_HEADS, LARGEST_HEAD = 256, 768
#: No score makes up for a fill below this.
FORBIDDING = -1e9
#: With a scale in this range, a bias of ``masks.ABSORBING`` neither overflows nor ceases to absorb.
SCALES = 1e-6, 1e6
BY_POSITION = [0, 2, 1, 3]


class _SpoiledByBlindRows(torch.autograd.Function):
    """The values. A row of weights that is NaN makes the whole gradient of its head NaN."""

    @staticmethod
    def forward(context: Any, value: Tensor, blind: Tensor) -> Tensor:
        context.save_for_backward(blind)
        return value.view_as(value)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        (blind,) = context.saved_tensors
        heads = 1 if same(blind.shape[1], 1) else grad.shape[1]
        spoiled = blind.reshape(blind.shape[0], heads, -1, 1).any(2, keepdim=True)
        return grad.masked_fill(spoiled, math.nan), None


def attention(
    query: Tensor, key: Tensor, value: Tensor, masking: masks.Masking, dropout: float, layout: str
) -> Tensor:
    """The result has its dimensions in the usual order, and lies in memory as the layout says."""
    if query.dim() == 3:
        query, key, value = (x.unsqueeze(1) for x in (query, key, value))
        return attention(query, key, value, masking, dropout, layout).squeeze(1)
    if masking.of_queries is not None:
        query = (query * masking.of_queries).to(query.dtype)
    count, bits = math.prod(query.shape[:3]) * key.shape[2], None
    if dropout:
        bits = npu._dropout_mask(query.detach(), count, 1 - dropout)
    options = Options(
        *(masking.bias, masking.discard, bits, [], [], query.shape[1], layout, masking.scale),
        *(1 - dropout, ALL_TOKENS, masking.after, masking.inner_precise, masking.sparse_mode),
        by_token=False,
    )
    if masking.undefined is not None:
        value = _SpoiledByBlindRows.apply(value, masking.undefined)
    order = BY_POSITION if layout == "BSND" else sorted(BY_POSITION)
    result = npu._attend(*(permuted(x, order) for x in (query, key, value)), *options)[0]
    if masking.undefined is not None:
        result = result.masked_fill(permuted(masking.undefined, order), math.nan)
    return permuted(result, order, back=True)


def _unrepeated(node: Any) -> Any:
    """The heads of which the node has each several times in a row."""
    match read(node := source(node)):
        case ("repeat", x, int(), -3) if value(x).dim() == 4:
            return source(x)
        case ("reshape", wide) if read(wide)[0] == "expand" and value(wide).dim() == 5:
            batch, heads, repeats, *rest = value(wide).shape
            single = read(wide)[1]
            if (call := read(single))[0] == "reshape" and (
                same(value(call[1]).shape, [batch, heads, *rest])
                and same(value(single).shape, [batch, heads, 1, *rest])
                and same(value(node).shape, [batch, heads * repeats, *rest])
            ):
                return source(call[1])
    return node


def _keys_and_values(key: Any, values: Any) -> tuple[Any, Any]:
    fewer = _unrepeated(key), _unrepeated(values)
    return fewer if agree(*(value(x).shape[:-1] for x in fewer)) else (source(key), source(values))


def _kernel_takes(query: Any, key: Any, values: Any) -> bool:
    """The number and the size of the heads are arguments, so they must be the same in each call."""
    q, k, v = (value(x).shape for x in (query, key, values))
    if not (len(q) == len(k) in (3, 4) and agree(k[:-1], v[:-1]) and agree(q[:1], k[:1])):
        return False
    heads, key_heads = (q[1], k[1]) if len(q) == 4 else (1, 1)
    fixed = all(isinstance(size, int) for size in (heads, key_heads, q[-1], v[-1]))
    return (
        fixed and heads <= MOST_HEADS and heads % key_heads == 0 and v[-1] <= q[-1] <= LARGEST_HEAD
    )


def _replace(
    program: Program,
    node: fx.Node,
    tensors: list[Any],
    masking: tuple[Any, ...],
    dropout: float,
    factors: list[tuple[Any, Any]],
) -> None:
    """``masking`` has a function of ``masks``, and its arguments after the query and the key."""
    inputs = *tensors, *masking[2:], *(factor for _, factor in factors)
    dtype = value(node).dtype
    # Most models join the heads at once, which needs no copy if they lie by position.
    moved: Any = only_user(node)
    joined = only_user(moved) if read(moved) == ("permute", node, (-4, -2, -3, -1)) else None
    is_joined = (
        joined and read(joined) in (("cast", moved), ("reshape", moved)) and is_dense(joined)
    )
    if is_joined and program.can_replace(joined, *inputs):  # type: ignore[arg-type]
        layout = "BSND"
    elif not program.can_replace(node, *inputs):
        return
    elif is_dense(node):
        layout = "BNSD"
    elif value(node).dim() == 4 and is_dense(node, BY_POSITION):
        layout = "BSND"
    else:
        return
    query, key, values = (program.cast(node, x, dtype) for x in tensors)
    identity = value(query).shape, value(query).device, value(key).shape[-2], dtype, masking[1:]
    prepared = program.shared(node, identity, masking[0], query, key, *masking[1:])
    for apply, factor in factors:
        query = program.call(node, apply, query, factor)
    program.replace(node, attention, query, key, values, prepared, dropout, layout)


def _is_torchs_choice(program: Program, node: fx.Node) -> bool:
    """The program chooses among torch's kernels, or a memory budget weighs torch's operator."""
    return (
        not torch.backends.cuda.flash_sdp_enabled()
        or program.chooses_attention
        or has_memory_budget([node])
    )


def fuse_built_in(program: Program, node: fx.Node) -> None:
    """torch's operator costs launches for its mask and its logsumexp, in each layer."""
    if (call := read(node))[0] != "attention" or not on_card(node, *call[1:4]):
        return
    _, query, key, values, mask, dropout, causal, scale = call
    tensors = [source(query), *_keys_and_values(key, values)]
    if not _kernel_takes(*tensors) or _is_torchs_choice(program, node):
        return
    if mask is not None and (causal or not on_card(mask, dtypes=[torch.bool])):
        # Only torch's operator has its rounding for a row whose bias is the lowest number.
        fewer = not same(value(key).shape, value(tensors[1]).shape)
        if fewer and program.can_replace(node, query, *tensors[1:], mask):
            pair = (program.cast(node, x, value(query).dtype) for x in tensors[1:])
            attend = functional.scaled_dot_product_attention
            kept = program.replace(node, attend, query, *pair, mask, dropout, causal)
            kept.kwargs = {"scale": scale, "enable_gqa": True}
        return
    # torch's operator would fix symbolic numbers too.
    scale = value(query).shape[-1] ** -0.5 if scale is None else float(value(scale))
    dropout = float(value(dropout))
    if isinstance(causal, bool) and scale > 0 and 0 <= dropout < 1:
        kind = masks.causal if causal else masks.unmasked
        masking = (kind, scale) if mask is None else (masks.allowed, scale, mask)
        _replace(program, node, tensors, masking, dropout, [])


def _constant(program: Program, node: Any) -> Any:
    if name_of(node) and node.args and program.is_unwritten([node], [node]):
        numbers = {"zeros": 0, "tensor": node.args[0], "full": node.args[-1]}
        node = numbers.get(name_of(node))
    return node if is_number(node) else math.nan


def _is_zero_or_lowest(program: Program, mask: Any) -> bool:
    """As transformers builds it."""
    while read(mask)[0] in ("reshape", "expand") or name_of(mask) == "getitem":
        if not program.is_unwritten([mask], [mask]):
            return False
        mask = mask.args[0]
    if (call := read(mask))[0] != "where" or mask.op != "call_function":
        return False
    numbers = [_constant(program, each) for each in call[2:]]
    lowest = torch.finfo(value(mask).dtype).min
    fits = all(number == 0 or lowest <= number <= masks.ABSORBING for number in numbers)
    return fits and program.is_unwritten([mask], [mask])


def _scaled_product(node: Any) -> tuple[Any, float, list[tuple[Any, Any]]]:
    """The product or None, the number that scales it, and the scalings that are no constants."""
    scale, factors = 1.0, []
    while (call := read(node := uncast(node)))[0] in ("mul", "div"):
        name, node, factor = call
        if name == "mul" and not (is_plain(node) and value(node).dim()):
            node, factor = factor, node
        if is_number(factor) and factor:
            scale = scale * factor if name == "mul" else scale / factor
        elif isinstance(value(factor), torch.SymFloat) or (
            on_card(factor) and not value(factor).dim()
        ):
            factors.append((operator.mul if name == "mul" else operator.truediv, factor))
        else:
            break
    return node if call[0] == "matmul" and on_card(node) else None, scale, factors


def _masked_product(program: Program, node: Any) -> tuple[Any, tuple[Any, ...], list[Any]]:
    """The product or None, its masking, and the scalings that are no constants."""
    match read(node):
        case ("add", first, second):
            for scores, mask in (first, second), (second, first):
                product, scale, factors = _scaled_product(scores)
                if not product or not on_card(mask) or value(mask).requires_grad:
                    continue
                dtype = value(product).dtype
                if dtype != torch.float16 and _is_zero_or_lowest(program, mask):
                    return product, (masks.zero_or_lowest, scale, mask), factors
                if dtype in (torch.float32, value(mask).dtype):  # a bias must not be rounded
                    return product, (masks.added, scale, mask), factors
        case ("masked_fill", scores, mask, float() | int() as fill):
            product, scale, factors = _scaled_product(scores)
            forbids = product and fill <= max(FORBIDDING, torch.finfo(value(node).dtype).min)
            if forbids and on_card(mask, dtypes=[torch.bool]):
                return product, (masks.filled, scale, mask, fill == -math.inf), factors
    product, scale, factors = _scaled_product(node)
    return product, (masks.unmasked, scale), factors


def fuse_written_out(program: Program, node: fx.Node) -> None:
    if (call := read(node))[0] != "matmul" or not on_card(node, *call[1:]):
        return
    weights, values, dropout = read(uncast(call[1])), call[2], 0.0
    if weights[0] == "dropout":
        weights, dropout = read(uncast(weights[1])), value(weights[2])
    if weights[::2] != ("softmax", -1) or not on_card(weights[1]):
        return
    product, masking, factors = _masked_product(program, uncast(weights[1]))
    if not product or not same(value(product).shape, value(weights[1]).shape):
        return
    _, query, transposed = read(product)
    match read(source(transposed)):
        case ("permute", key, (-4, -3, -1, -2) | (-3, -1, -2)) if on_card(query, key):
            tensors = [source(query), *_keys_and_values(key, values)]
            fits = value(product).dtype == value(node).dtype and _kernel_takes(*tensors)
            fits = fits and same(value(node).shape[:-1], value(query).shape[:-1])
            if fits and SCALES[0] <= masking[1] <= SCALES[1] and 0 < 1 - float(dropout) <= 1:
                _replace(program, node, tensors, masking, float(dropout), factors)
