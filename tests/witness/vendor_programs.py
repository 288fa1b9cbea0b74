"""Programs for torch_npu's own operators. On the CPU, each runs a plain definition instead."""

import contextlib
import functools
import itertools
import math

import torch
import torch.nn.functional as F
import torch_npu
from serving.cases import every_case
from witness.program import Program, values

PROGRAMS = []
NZ = 29


def add(name, vendor, plain, *arguments, backward=True):
    def function(device, *given):
        return (plain if device == "cpu" else vendor)(*given)

    PROGRAMS.append(Program(f"npu.{name}", function, arguments, backward))


def rms_norm(x, gamma):
    return F.rms_norm(x, gamma.shape, gamma, 1e-6)


X, Y, GAMMA = values(2, 3, 8), values(2, 3, 8, seed=1), values(8)
add("rms_norm", lambda *a: torch_npu.npu_rms_norm(*a)[0], rms_norm, X, GAMMA)
add(
    "add_rms_norm",
    lambda *a: torch_npu.npu_add_rms_norm(*a)[::2],
    lambda x, y, gamma: (rms_norm(x + y, gamma), x + y),
    *(X, Y, GAMMA),
    backward=False,
)
add(
    "add_layer_norm",
    lambda *a: torch_npu.npu_add_layer_norm(*a, 0.1, True),
    lambda x, y, *a: (*torch.native_layer_norm(x + y, [8], *a, 0.1), x + y),
    *(X, Y, GAMMA, values(8, seed=1)),
    backward=False,
)
add("swiglu", lambda x: torch_npu.npu_swiglu(x), lambda x: F.silu(x[..., :4]) * x[..., 4:], X)
add(
    "geglu",
    lambda x: torch_npu.npu_geglu(x)[0],
    lambda x: x[..., :4] * F.gelu(x[..., 4:], approximate="tanh"),
    X,
)
add("fast_gelu", lambda x: torch_npu.npu_fast_gelu(x), lambda x: x * (1.702 * x).sigmoid(), X)


add(
    "dtype_cast",
    lambda x: torch_npu.npu_dtype_cast(x, torch.int32),
    torch.Tensor.int,
    X.detach() * 5,
)


def adam_w(weight, mean, square, gradient):
    state = weight, mean, square
    torch_npu.npu_apply_adam_w(
        0.9, 0.99, 0.1, 0.2, 0.9, 0.99, 1e-8, gradient, None, False, True, out=state
    )
    return state


def adam_w_plainly(weight, mean, square, gradient):
    options = {"lr": 0.1, "weight_decay": 0.2, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8}
    lists = [weight], [gradient], [mean], [square], [], [torch.tensor(2.0)]
    torch._fused_adamw_(*lists, amsgrad=False, maximize=True, **options)
    return weight, mean, square


add("apply_adam_w", adam_w, adam_w_plainly, X, Y, Y * Y, X + Y, backward=False)


def rotary(x, cos, sin, mode):
    if mode == "half":
        return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


for mode in ("half", "interleave"):
    angles = values(1, 1, 3, 8), values(1, 1, 3, 8, seed=1)
    add(
        f"rotary.{mode}",
        lambda *a: torch_npu.npu_rotary_mul(*a),
        rotary,
        values(2, 2, 3, 8),
        *angles,
        mode,
    )


def route(tokens, experts, weights):
    permuted, places = torch_npu.npu_moe_token_permute(tokens, experts)
    return permuted, torch_npu.npu_moe_token_unpermute(permuted * 2, places, weights)


def route_plainly(tokens, experts, weights):
    order = experts.flatten().argsort(stable=True)
    return tokens[order // 2], tokens * 2 * weights.sum(1, keepdim=True)


EXPERTS = torch.tensor([[2, 0], [1, 2], [0, 3], [1, 0]])
add("moe", route, route_plainly, values(4, 8), EXPERTS, values(4, 2))


def init_routing(x, experts, smoothing):
    """Experts 1 and 2 have four of the choices."""
    rows, places, counts, scales = torch_npu.npu_moe_init_routing_v2(
        *(x, experts.int()),
        scale=smoothing,
        expert_num=4,
        active_expert_range=[1, 3],
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        quant_mode=1,
    )
    return rows[:4], scales[:4], places, counts


def init_routing_plainly(x, experts, smoothing):
    rows = x[[1, 3, 0, 1]] * smoothing[[0, 0, 1, 1]]
    scales = rows.abs().amax(1) / 127
    places = torch.tensor([2, -1, 0, 3, -1, -1, 1, -1])
    return (rows / scales[:, None]).round().char(), scales, places, torch.tensor([2, 2])


add(
    "init_routing",
    init_routing,
    init_routing_plainly,
    values(4, 8),
    EXPERTS,
    values(2, 8),
    backward=False,
)
add(
    "anti_quant",
    lambda x, scale: torch_npu.npu_anti_quant(x, scale, offset=scale * 2),
    lambda x, scale: ((x + scale * 2) * scale).half(),
    *(EXPERTS.char() - 2, values(2)),
    backward=False,
)

for reduction, smoothing in itertools.product(("none", "mean", "sum"), (0.0, 0.2)):
    add(
        f"cross_entropy.{reduction}.{smoothing}",
        lambda *a: torch_npu.npu_cross_entropy_loss(*a)[0],
        lambda x, target, weight, reduction, ignored, smoothing: F.cross_entropy(
            x, target, weight, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing
        ).flatten(),
        *(values(4, 5), EXPERTS[:, 0], values(5).detach().sigmoid(), reduction, 0, smoothing),
    )


@contextlib.contextmanager
def private_formats():
    torch.npu.config.allow_internal_format = True
    try:
        yield
    finally:
        torch.npu.config.allow_internal_format = False


def cast(x, format):
    with private_formats():
        packed = torch_npu.npu_format_cast(x, format)
    assert torch_npu.get_npu_format(packed) == format
    return packed


for format, shape in [
    (3, (2, 19, 3, 4)),
    (4, (18, 19, 3, 2)),
    (NZ, (18, 35)),
    (NZ, (2, 3, 5, 17)),
    (32, (2, 17, 2, 3, 4)),
    (33, (3, 17, 2, 3, 4)),
]:
    add(
        f"format_cast.{format}.{len(shape)}",
        cast,
        lambda x, _: x,
        values(*shape),
        format,
        backward=False,
    )


def with_packed_weight(function):
    def call(*arguments):
        with private_formats():
            return function(*arguments[:-1], cast(arguments[-1], NZ))

    return call


for name, function, shapes in [
    ("matmul", torch.matmul, [(3, 20), (20, 18)]),
    ("linear", lambda x, bias, weight: F.linear(x, weight, bias), [(3, 20), (18,), (18, 20)]),
]:
    halves = [values(*shape).half() for shape in shapes]
    add(f"packed.{name}", with_packed_weight(function), function, *halves, backward=False)


def grouped(x, weight, ends):
    options = {"group_list": ends, "split_item": 2, "group_type": 0}
    return torch_npu.npu_grouped_matmul([x], [weight], **options)[0]


def grouped_plainly(x, weight, ends):
    return torch.cat([rows @ w for rows, w in zip(x.tensor_split(ends[:-1]), weight, strict=True)])


GROUPS = values(7, 16).half(), values(3, 16, 32).half(), torch.tensor([2, 2, 7])
add("grouped_matmul", grouped, grouped_plainly, *GROUPS, backward=False)
add(
    "grouped_matmul.packed",
    lambda x, w, ends: grouped(x, cast(w, NZ), ends),
    grouped_plainly,
    *GROUPS,
    backward=False,
)
add(
    "grouped_matmul.lists",
    lambda xs, weights: torch_npu.npu_grouped_matmul(xs, weights, group_type=-1),
    lambda xs, weights: list(map(torch.mm, xs, weights)),
    *([values(2, 4), values(3, 5)], [values(4, 6), values(5, 2)]),
    backward=False,
)
add(
    "grouped_matmul.lists_into_one",
    lambda xs, weights: torch_npu.npu_grouped_matmul(xs, weights, split_item=2, group_type=0),
    lambda xs, weights: [torch.cat(list(map(torch.mm, xs, weights)))],
    *([values(2, 4), values(2, 4, seed=1)], [values(4, 6), values(4, 6, seed=1)]),
    backward=False,
)

# Attention. Each layout is given by the way to reach it from BNSD.
LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
    "TND": lambda x: x.transpose(1, 2).flatten(0, 1),
}
QKV = values(2, 4, 5, 8), values(2, 2, 7, 8, seed=1), values(2, 2, 7, 8, seed=2)
AHEAD = torch.arange(7) - torch.arange(5)[:, None]
# By sparse mode: the places that may be attended to.
ALLOWED = {0: AHEAD % 3 != 1, 2: AHEAD <= 0, 3: AHEAD <= 2, 4: (AHEAD <= 3) & (AHEAD >= 0)}


def attend(layout, mode, q, k, v, **options):
    mask = ~ALLOWED[0] if mode == 0 else torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    if layout == "TND":
        options |= {"actual_seq_qlen": [5, 10], "actual_seq_kvlen": [7, 14]}
    if mode == 4:
        options |= {"pre_tockens": 2, "next_tockens": 1}
    return torch_npu.npu_fusion_attention(
        *(LAYOUTS[layout](x).contiguous() for x in (q, k, v)),
        *(4, layout),
        atten_mask=mask.to(q.device),
        scale=1 / math.sqrt(8),
        sparse_mode=mode,
        **options,
    )[0]


def attend_plainly(layout, mode, q, k, v):
    return LAYOUTS[layout](F.scaled_dot_product_attention(q, k, v, ALLOWED[mode], enable_gqa=True))


for layout, mode in itertools.product(LAYOUTS, ALLOWED):
    add(f"attention.{layout}.{mode}", attend, attend_plainly, layout, mode, *QKV)
add(
    "attention.TND.stats",
    lambda *a: attend(*a, softmax_layout="TND"),
    attend_plainly,
    "TND",
    3,
    *QKV,
)


def attend_with_bias(kind, q, k, v, bias):
    options = {"pse": bias, "pse_type": kind, "scale": 0.5}
    return torch.ops.npu.npu_fusion_attention_v2(q, k, v, 4, "BNSD", **options)[0]


def attend_with_bias_plainly(kind, q, k, v, bias):
    return F.scaled_dot_product_attention(q, k, v, bias * 0.5**kind, scale=0.5, enable_gqa=True)


for kind in (0, 1):
    bias = values(2, 4, 5, 7).detach()
    add(f"attention.bias.{kind}", attend_with_bias, attend_with_bias_plainly, kind, *QKV, bias)


def ring_gradients(grad, q, k, v):
    """As ring attention does: a call for each block of keys, with statistics merged over all."""
    blocks = list(zip(k.split(4), v.split(4), strict=True))
    shared = {"head_num": 4, "input_layout": "TND", "softmax_layout": "TND", "actual_seq_qlen": [5]}
    parts = [
        torch_npu.npu_fusion_attention(q, *kv, scale=0.5, actual_seq_kvlen=[len(kv[0])], **shared)
        for kv in blocks
    ]
    totals = torch.stack([part[1] + part[2].log() for part in parts])
    out = (torch.stack([part[0] for part in parts]) * totals.softmax(0)[..., :1]).sum(0)
    merged = totals.logsumexp(0)
    shared |= {"attention_in": out, "softmax_max": merged, "softmax_sum": torch.ones_like(merged)}
    found = [
        torch_npu.npu_fusion_attention_grad(
            q, *kv, grad, scale_value=0.5, actual_seq_kvlen=[len(kv[0])], **shared
        )[:3]
        for kv in blocks
    ]
    of_q, of_k, of_v = zip(*found, strict=True)
    return out, sum(of_q), torch.cat(of_k), torch.cat(of_v)


def ring_gradients_plainly(grad, *qkv):
    heads_first = [x.requires_grad_().transpose(0, 1) for x in qkv]
    out = F.scaled_dot_product_attention(*heads_first, scale=0.5, enable_gqa=True).transpose(0, 1)
    return out, *torch.autograd.grad(out, qkv, grad)


RING = values(5, 4, 8, seed=3), values(5, 4, 8), values(7, 2, 8, seed=1), values(7, 2, 8, seed=2)
add("attention.ring", ring_gradients, ring_gradients_plainly, *RING, backward=False)


def lstm_cell(x, hidden, cell, of_input, of_hidden, *biases):
    weights = of_input.t(), of_hidden.t()
    return torch.ops.npu.npu_lstm_cell(x, *weights, hidden, cell, *biases)[1:3]


add(
    "lstm_cell",
    lstm_cell,
    lambda x, hidden, cell, *weights: torch.lstm_cell(x, (hidden, cell), *weights),
    *(values(2, 3), values(2, 4), values(2, 4, seed=1), values(16, 3), values(16, 4)),
    *(values(16), values(16, seed=1)),
)

for case in every_case():
    call = functools.partial(case.call, torch_npu)
    add(case.name, call, case.plain, *case.arguments, backward=False)
