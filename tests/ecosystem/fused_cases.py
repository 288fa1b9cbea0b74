"""Calls of the fused operators, in a form that the stand-in and the genuine torch_npu both run."""

from typing import NamedTuple

import torch
from on_device import gradients, moved, tensors
from torch.utils._pytree import tree_map_only


class Case(NamedTuple):
    function: str
    args: tuple
    kwargs: dict
    #: torch_npu has no gradient for some operators.
    genuine_backward: bool = True
    #: How many of the leading results torch_npu defines, if not all.
    defined: int | None = None


def cases(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)

    def fixed(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    def free(*shape):
        return fixed(*shape).requires_grad_()

    def case(function, *args, genuine_backward=True, defined=None, **kwargs):
        return Case(function, args, kwargs, genuine_backward, defined)

    def attention(layout, heads=4, key_heads=4, rows=5, columns=7, width=8, **options):
        def tensor(length, count, size):
            shapes = {
                "BSH": (2, length, count * size),
                "SBH": (length, 2, count * size),
                "BSND": (2, length, count, size),
                "BNSD": (2, count, length, size),
                "TND": (length, count, size),
            }
            return free(*shapes[layout])

        query, key = tensor(rows, heads, 8), tensor(columns, key_heads, 8)
        value = tensor(columns, key_heads, width)
        return case("npu_fusion_attention", query, key, value, heads, layout, scale=0.3, **options)

    def grouped(*args, **kwargs):
        return case("npu_grouped_matmul", *args, genuine_backward=False, **kwargs)

    def loss(*args, **kwargs):
        return case("npu_cross_entropy_loss", free(5, 7), *args, defined=2, **kwargs)

    def routing(**kwargs):
        options = {"expert_num": 5, "expert_tokens_num_flag": True, **kwargs}
        options["active_expert_range"] = [0, 5]
        return case(
            "npu_moe_init_routing_v2", free(5, 8), experts, genuine_backward=False, **options
        )

    def dequantized(x, columns, **kwargs):
        scale = fixed(columns).to(torch.promote_types(dtype, torch.float32))
        return case("npu_anti_quant", x, scale, offset=scale.flip(0), **kwargs)

    causal = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    scattered = fixed(2, 1, 5, 7) > 0.3
    scattered[..., 0] = False
    one_row_empty = scattered.clone().index_fill_(2, torch.tensor(3), True)
    packed = {"rows": 9, "columns": 12, "actual_seq_qlen": (2, 9), "actual_seq_kvlen": (4, 12)}
    experts = torch.tensor([[2, 0], [1, 2], [0, 3], [2, 1], [0, 2]], dtype=torch.int32)
    places = experts.flatten().argsort(stable=True).argsort().int()
    ends = torch.tensor([2, 2, 7])
    labels, weights = torch.tensor([6, 0, 3, 3, 1]), torch.linspace(0.1, 1, 7)
    words = torch.randint(-(2**31), 2**31, (3, 2), generator=generator).int()
    rotary = "npu_rotary_mul"
    by_rows = {"split_item": 2, "group_type": 0}
    return {
        "rms_norm": case("npu_rms_norm", free(2, 3, 16), free(16), epsilon=0.1),
        "rms_norm_of_two_dimensions": case("npu_rms_norm", free(2, 3, 16), free(3, 16)),
        "rms_norm_transposed": case("npu_rms_norm", fixed(16, 3).T.requires_grad_(), free(16)),
        "add_rms_norm": case(
            "npu_add_rms_norm", free(3, 16), free(3, 16), free(16), 0.1, genuine_backward=False
        ),
        "add_layer_norm": case(
            "npu_add_layer_norm",
            *(fixed(3, 16), fixed(3, 16), fixed(16), fixed(16), 0.1, True),
            genuine_backward=False,
        ),
        "rotary": case(rotary, free(2, 3, 5, 16), fixed(1, 1, 5, 16), fixed(1, 1, 5, 16)),
        "rotary_learned": case(rotary, free(2, 5, 3, 8), free(2, 5, 1, 8), free(2, 5, 1, 8)),
        "rotary_interleaved": case(
            rotary, free(2, 5, 3, 8), free(1, 5, 1, 8), free(1, 5, 1, 8), "interleave"
        ),
        "rotary_packed": case(rotary, free(5, 3, 8), fixed(5, 1, 8), fixed(5, 1, 8)),
        "swiglu": case("npu_swiglu", free(3, 16)),
        "swiglu_on_the_first_dimension": case("npu_swiglu", free(4, 3), dim=0),
        "geglu": case("npu_geglu", free(2, 3, 16)),
        "geglu_exact_on_the_left": case("npu_geglu", free(4, 6), 0, 0, True),
        **{
            f"attention_{layout}": attention(layout, key_heads=2, width=4, atten_mask=scattered)
            for layout in ("BSH", "SBH", "BSND", "BNSD")
        },
        "attention_unmasked": attention("BSND"),
        "attention_with_bias": attention("BNSD", pse=fixed(1, 4, 5, 7)),
        "attention_whole_mask": attention("BNSD", atten_mask=scattered[0, 0], sparse_mode=1),
        "attention_empty_row": attention("BNSD", atten_mask=one_row_empty, inner_precise=2),
        "attention_causal_from_start": attention("BSND", atten_mask=causal, sparse_mode=2),
        "attention_causal_from_end": attention("BSND", atten_mask=causal, sparse_mode=3),
        "attention_band": attention(
            "BSND", atten_mask=causal, sparse_mode=4, pre_tockens=2, next_tockens=1
        ),
        "attention_packed": attention("TND", key_heads=1, **packed),
        "attention_packed_causal": attention("TND", atten_mask=causal, sparse_mode=3, **packed),
        "permute": case("npu_moe_token_permute", free(5, 8), experts),
        "permute_one_expert": case("npu_moe_token_permute", free(5, 8), experts[:, 0].long()),
        "permute_dropping": case("npu_moe_token_permute", free(5, 8), experts, num_out_tokens=7),
        "unpermute": case("npu_moe_token_unpermute", free(10, 8), places),
        "unpermute_weighted": case("npu_moe_token_unpermute", free(10, 8), places, free(5, 2)),
        "unpermute_dropped": case("npu_moe_token_unpermute", free(7, 8), places, free(5, 2)),
        "grouped": grouped([free(7, 8)], [free(3, 8, 4)], group_list=ends, **by_rows),
        "grouped_by_sizes": grouped(
            [free(7, 8)],
            [fixed(3, 4, 8).mT.requires_grad_()],
            bias=[free(3, 4)],
            group_list=torch.tensor([2, 0, 5]),
            group_list_type=1,
            **by_rows,
        ),
        "grouped_weight_list": grouped(
            [free(7, 8)],
            [free(8, 4), free(8, 4)],
            bias=[free(4), free(4)],
            group_list=[3, 7],
            **by_rows,
        ),
        "grouped_split": grouped(
            [free(7, 8)], [free(8, 4), free(8, 6)], group_list=[3, 7], split_item=1, group_type=0
        ),
        "grouped_pairs": grouped([free(2, 8), free(3, 5)], [free(8, 4), free(5, 6)], group_type=-1),
        "grouped_by_depth": grouped(
            [fixed(7, 8).T], [fixed(7, 4)], group_list=ends, split_item=3, group_type=2
        ),
        "attention_by_token": attention("TND", softmax_layout="TND", **packed),
        "attention_v3": attention("BSH", atten_mask=scattered)._replace(
            function="npu_fusion_attention_v3", defined=4
        ),
        "loss": loss(labels),
        "loss_of_each_row": loss(labels, weights, "none", 3),
        "loss_summed": loss(labels.where(labels != 3, -100), reduction="sum"),
        "routing": routing(expert_tokens_num_type=1, active_num=0, defined=3),
        "routing_scaled": routing(scale=weights[:5], row_idx_type=1, active_num=7),
        "anti_quant": dequantized(words.view(torch.int8), 8),
        "anti_quant_of_4_bits": dequantized(words, 16, dst_dtype=torch.bfloat16),
        "max": case("npu_max", free(3, 4, 5), 1, True),
        "dtype_cast": case("npu_dtype_cast", free(3, 4), torch.float16),
    }


def run(torch_npu, case, device, backward=True, dtype=None):
    """The results and then the gradients, on the CPU."""
    given = case.args, case.kwargs
    if dtype:
        given = tree_map_only(
            torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, given
        )
    args, kwargs = moved(given, device, backward)
    results = tensors(getattr(torch_npu, case.function)(*args, **kwargs))[: case.defined]
    results += gradients(results[:1] if "attention" in case.function else results, (args, kwargs))
    return [tensor.detach().cpu() for tensor in results]


def adam_w_step(torch_npu, device):
    var, m, v, grad = torch.rand(4, 6, generator=torch.Generator().manual_seed(0)).unbind()
    state = tuple(tensor.clone().to(device) for tensor in (var, m, v))
    numbers = 0.9**3, 0.99**3, 0.1, 0.2, 0.9, 0.99, 1e-2
    torch_npu.npu_apply_adam_w(*numbers, grad.to(device), None, False, True, out=state)
    return [tensor.cpu() for tensor in state]


def bert_adam_steps(torch_npu, device):
    var, m, v, grad = torch.rand(4, 6, generator=torch.Generator().manual_seed(0)).to(device)
    state = var.clone(), m.clone(), v.clone()
    for mode in ((), (0.05, 1)):
        torch_npu.npu_bert_apply_adam(0.1, 0.9, 0.99, 1e-2, grad, 1, 3, 0.2, *mode, out=state)
    return [tensor.cpu() for tensor in state]


def train_with_fused_adam_w(torch_npu, device):
    weight = torch.linspace(-1, 1, 6).to(device).requires_grad_()
    optimizer = torch_npu.optim.NpuFusedAdamW([weight], lr=0.1, weight_decay=0.3)
    for _ in range(3):
        optimizer.zero_grad()
        (weight - 0.3).square().sum().backward()
        optimizer.step()
    return weight.detach().cpu()


def nz_linear(torch_npu, device):
    x, weight, bias = (
        (torch.arange(torch.Size(shape).numel()) % 5).view(shape).half().to(device)
        for shape in [(5, 17), (33, 17), (33,)]
    )
    weight = torch_npu.npu_format_cast(weight, 29)
    return [(x @ weight.T).cpu(), torch.addmm(bias, x, weight.T).cpu()]
