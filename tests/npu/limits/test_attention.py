"""Attention and the fused operators, at the limits of what an A2 takes."""

import pytest
import torch
from npu.kernel_checks import check, leaf
from torch.nn import functional as F

pytestmark = pytest.mark.devices("npu")

npu = torch.ops.npu
FLASH = "aten::_scaled_dot_product_flash_attention_for_cpu"
FUSED = "npu::_attend npu::_attend_backward"
GROUPED = "npu::_matmul_by_rows npu::_matmul_by_depth"
CAUSAL = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
HALF = {"atol": 1e-2, "rtol": 1e-2}


@pytest.fixture(autouse=True)
def prepared(device):
    import torch_npu  # noqa: F401

    torch.default_generator.manual_seed(0)


def fused(layout, **options):
    def attend(query, key, value, pse=None, mask=None):
        heads = query.shape[1]
        return npu.npu_fusion_attention(
            query, key, value, heads, layout, pse, None, mask, **options
        )

    return attend


def test_masked_attention_in_half_precision_has_a_kernel_for_its_gradient():
    inputs = [leaf(2, 2, 5, 8, dtype=torch.float16) for _ in range(3)]
    mask = torch.ones(5, 5, dtype=torch.bool).tril(1)
    check(f"{FLASH} {FLASH}_backward", F.scaled_dot_product_attention, *inputs, mask, **HALF)


@pytest.mark.parametrize(
    ("dtype", "shape"), [(torch.float16, (2, 3, 5, 5)), (torch.float32, (1, 3, 1, 5))]
)
def test_fused_attention_with_a_bias_has_a_kernel_for_its_gradient(dtype, shape):
    inputs = [leaf(2, 3, 5, 8, dtype=dtype) for _ in range(3)]
    tolerances = HALF if dtype == torch.float16 else {}
    check(FUSED, fused("BNSD", scale=0.3), *inputs, torch.randn(shape).to(dtype), **tolerances)


@pytest.mark.parametrize("size", [9, 20])
def test_packed_sequences_use_the_corner_of_a_larger_mask(size):
    attend = fused("TND", actual_seq_qlen=[4, 9], actual_seq_kvlen=[4, 9])
    check(FUSED, attend, *(leaf(9, 2, 8) for _ in range(3)), None, CAUSAL[:size, :size])


def test_tokens_outside_every_sequence_are_zero_though_heads_are_padded():
    attend = fused("TND", actual_seq_qlen=[2, 4, 4, 7], actual_seq_kvlen=[3, 3, 5, 8], scale=0.1)
    check(FUSED, attend, leaf(9, 2, 100), leaf(9, 2, 100), leaf(9, 2, 100))


def test_too_many_packed_sequences_never_reach_cann():
    ends = [1] + [2] * 2048
    attend = fused("TND", actual_seq_qlen=ends, actual_seq_kvlen=ends)
    x = torch.randn(2, 1, 8)
    torch.testing.assert_close(attend(*[x.to("npu")] * 3)[0].cpu(), x)


@pytest.mark.parametrize(
    "options",
    [
        {"sparse_mode": 3},
        {"sparse_mode": 4, "pre_tockens": 2, "next_tockens": 1},
        {"sparse_mode": 0, "pre_tockens": 1},
    ],
)
def test_queries_that_the_sparse_mode_gives_no_key_are_zero(options):
    mask = CAUSAL if options["sparse_mode"] else ~CAUSAL[:6, :3].new_ones(6, 3).triu(-1)
    attend, inputs = fused("BNSD", **options), (leaf(1, 2, 6, 8), *(leaf(1, 2, 3, 8),) * 2)
    check(FUSED, attend, *inputs, None, mask)
    assert not attend(*inputs, None, mask)[0].any(-1).all()


@pytest.mark.parametrize(
    ("shape", "factors"),
    [((2, 3, 4, 8), (1, 1, 1, 8)), ((4, 2, 3, 8), (4, 1, 3, 8)), ((5, 4, 2, 16), (1, 1, 2, 16))],
)
def test_rotary_embedding_that_cann_leaves_out(shape, factors):
    check("", npu.npu_rotary_mul, leaf(*shape), leaf(*factors), leaf(*factors))


@pytest.mark.parametrize(
    ("weight", "ends"), [((3, 8, 4), [2, 2, 7]), ((8, 4), [7]), ((3, 1, 1), [2, 2, 7])]
)
def test_grouped_products_and_their_gradients_have_kernels(weight, ends):
    def product(x, weight, bias):
        options = {"group_list": ends, "split_item": 2, "group_type": 0}
        return npu.npu_grouped_matmul([x], [weight], bias=[bias], **options)[0]

    *groups, depth, width = weight
    routes = check(GROUPED, product, leaf(7, depth), leaf(*weight), leaf(*groups, width))
    assert not set(GROUPED.split()) & set(routes.decomposed)


def test_the_gradient_of_swiglu_reads_a_strided_input():
    check("npu::npu_swiglu_backward", lambda x: npu.npu_swiglu(x.T), leaf(6, 4))
