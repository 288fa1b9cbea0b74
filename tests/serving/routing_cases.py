"""Routing tokens to experts and back, beside loops over the choices."""

import itertools

import torch
from serving.cases import Case
from serving.rotary_cases import data

X = data(5, 8)
EXPERTS = torch.tensor([[2, 0], [1, 2], [0, 4], [2, 1], [0, 2]], dtype=torch.int32)


def ints(numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def routing(name, x, capacity=None, quant_mode=-1, scale=None, offset=None):
    """All five experts take part, and are counted, as in vllm-ascend."""
    scaled = quant_mode == 1 or (quant_mode == -1 and scale is not None)
    options = {"drop_pad_mode": 1, "expert_capacity": capacity} if capacity else {"active_num": 10}
    options |= {"expert_num": 5, "active_expert_range": [0, 5], "quant_mode": quant_mode}
    options |= {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True}

    def call(torch_npu, x, experts, scale, offset):
        results = torch_npu.npu_moe_init_routing_v2(
            x, experts, scale=scale, offset=offset, **options
        )
        return results[: 3 + scaled]

    def row_and_scale(token, expert):
        if quant_mode == 0:
            return (x[token] * scale + offset).round().clamp(-128, 127).char(), 0
        if quant_mode == 1:
            row = x[token] * scale[expert]
            return (row / (step := row.abs().max() / 127)).round().char(), step
        return x[token], 0 if scale is None else scale[token]

    def plain(_, experts, *__):
        pairs, places, counts = [], [-1] * experts.numel(), []
        for expert in range(5):
            choices = (experts.flatten() == expert).nonzero().flatten().tolist()
            counts.append(len(choices))
            for choice in choices[:capacity]:
                places[choice] = len(pairs)
                pairs.append(row_and_scale(choice // 2, expert))
            pairs += [(torch.zeros_like(pairs[0][0]), 0)] * ((capacity or 0) - len(choices))
        rows, scales = zip(*pairs, strict=True)
        rows = torch.stack(rows).view(5, capacity, -1) if capacity else torch.stack(rows)
        return (rows, ints(places), torch.tensor(counts), torch.tensor(scales))[: 3 + scaled]

    return Case(f"moe_init_routing_v2.{name}", call, plain, (x, EXPERTS, scale, offset))


def numbered_plainly(x, numbers, experts):
    choices = sorted(itertools.product(range(5), range(2)), key=lambda choice: experts[choice])
    order = [numbers[choice].item() for choice in choices]
    rows = x[[token for token, _ in choices[:6]]]
    return rows, ints([order.index(i) for i in range(10)]), experts.flatten().sort().values


def finalizing(name, mode, rows, places, skips=(None, None), bias=None, scales=None):
    def call(torch_npu, *tensors):
        return torch_npu.npu_moe_finalize_routing(*tensors, mode)

    def plain(rows, skip1, skip2, bias, scales, places, experts):
        k = 1 if scales is None else 2
        out = torch.zeros(len(places) // k, 8)
        out += sum(skip for skip in (skip1, skip2) if skip is not None)
        for token, choice in itertools.product(range(len(out)), range(k)):
            place = places[choice * len(out) + token if mode < 2 else token * k + choice]
            row = rows.view(-1, 8)[place].float() if place >= 0 else 0
            row += 0 if bias is None else bias[experts[token, choice]]
            out[token] += row * (1 if scales is None else scales[token, choice])
        return out.to(rows.dtype)

    arguments = rows, *skips, bias, scales, ints(places), None if bias is None else EXPERTS
    return Case(f"moe_finalize_routing.{name}", call, plain, arguments)


PLACES, DROPPED = [7, 2, 9, 0, 4, 1, 8, 3, 6, 5], [7, -1, 14, 0, 4, 1, -1, 3, 12, 5]
SKIPS, BIAS, SCALES = (X, data(5, 8, seed=1)), data(5, 8, seed=2), data(2, 5, seed=3).T

CASES = [
    routing("counts", X.half()),
    routing("static", X, quant_mode=0, scale=torch.tensor([70.0]), offset=torch.tensor([-3.0])),
    routing("capacity", X.bfloat16(), 3, scale=data(5, seed=1)),
    routing("capacity_dynamic", X, 2, 1, data(5, 8, seed=1)),
    Case(
        "moe_init_routing",
        lambda torch_npu, *tensors: torch_npu.npu_moe_init_routing(*tensors, 3),
        numbered_plainly,
        (X.half(), ints(range(10)).view(2, 5).T, EXPERTS),
    ),
    Case(
        "moe_compute_expert_tokens",
        lambda torch_npu, experts: torch_npu.npu_moe_compute_expert_tokens(experts, 6),
        lambda experts: ints([0, 2, 2, 5, 6, 6]),
        (ints([1, 1, 3, 3, 3, 4]),),
    ),
    finalizing("by_choices", 0, data(10, 8), PLACES, SKIPS, BIAS, SCALES),
    finalizing("dropped", 1, data(5, 3, 8), DROPPED, (X, None), BIAS, SCALES),
    finalizing("by_tokens", 2, data(10, 8).bfloat16(), PLACES, scales=SCALES),
    finalizing("unscaled", 3, data(5, 3, 8).half(), DROPPED),
]
