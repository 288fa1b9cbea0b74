"""The choice of experts, beside loops over the tokens."""

import torch
from serving.cases import Case
from witness.program import values


def best(scores, among, count):
    return sorted(among, key=lambda place: -scores[place])[:count]


def gating(name, x, k, bias=None, **options):
    def call(torch_npu, x, bias):
        results = torch_npu.npu_moe_gating_top_k(x, k, bias=bias, **options)
        return results[: 2 + options.get("out_flag", False)]

    def plain(x, bias):
        sigmoid, summed = options.get("norm_type", 0), 1 + options.get("group_select_mode", 0)
        scores = x.float().sigmoid() if sigmoid else x.float().softmax(1)
        groups = torch.arange(x.shape[1]).view(options.get("group_count", 1), -1).tolist()
        chosen = []
        for row in scores if bias is None else scores + bias:
            worth = [row[best(row, group, summed)].sum() for group in groups]
            kept = sorted(best(worth, range(len(groups)), options.get("k_group", 1)))
            chosen.append(best(row, [expert for i in kept for expert in groups[i]], k))
        weights = scores.gather(1, torch.tensor(chosen))
        if sigmoid or options.get("renorm"):
            weights /= weights.sum(1, keepdim=True) + options.get("eps", 0)
        weights *= options.get("routed_scaling_factor", 1)
        results = weights.to(x.dtype), torch.tensor(chosen, dtype=torch.int32), scores
        return results[: 2 + options.get("out_flag", False)]

    return Case(f"moe_gating_top_k.{name}", call, plain, (x, bias))


def softmax_gating(name, x, finished, k):
    def plain(x, finished):
        scores, shape = x.float().softmax(-1).flatten(0, -2), (*x.shape[:-1], k)
        chosen = torch.tensor([best(row, range(len(row)), k) for row in scores])
        weights = scores.gather(1, chosen).to(x.dtype)
        if finished is not None:
            chosen[finished.flatten()] = x.shape[-1]
        numbers = torch.arange(len(scores))[:, None] + len(scores) * torch.arange(k)
        return [each.view(shape) for each in (weights, chosen.int(), numbers.int())]

    def call(torch_npu, x, finished):
        return torch_npu.npu_moe_gating_top_k_softmax(x, finished, k)

    return Case(f"moe_gating_top_k_softmax.{name}", call, plain, (x, finished))


LOGITS, BIAS = values(5, 16).detach(), values(16, seed=1).detach() / 4

CASES = [
    softmax_gating("ties", LOGITS.round().half(), None, 3),
    softmax_gating("finished", values(2, 3, 8).detach(), values(2, 3) > 0, 2),
    gating("softmax", LOGITS, 2, group_select_mode=1),
    gating("renormalized", LOGITS, 2, group_select_mode=1, renorm=1),
    gating("ties", LOGITS.round().bfloat16(), 3, routed_scaling_factor=8.0),
    gating("best_of_groups", values(16, 5).detach().T, 3, group_count=4, k_group=2, out_flag=True),
    gating(
        "sums_of_groups",
        *(LOGITS.half(), 4, BIAS.half()),
        **dict(group_count=4, k_group=2, group_select_mode=1, norm_type=1),
        **dict(routed_scaling_factor=2.5, eps=0.5, out_flag=True),
    ),
]
