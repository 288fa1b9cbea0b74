"""The operators for quantized numbers, where their cases do not reach."""

import pytest
import torch
from serving import grouped_cases as groups
from serving.quantized import BFLOAT, HALF, by_rows, floats, integers, nibbles, nz, packed, scales
from torch.testing import assert_close

import devicehub
from devicehub.verdict import mirror

pytestmark = pytest.mark.devices("npu")

X, ROW = floats(4, 64, dtype=BFLOAT), scales(64, dtype=BFLOAT, size=1)
NUMBERS, WEIGHT, SCALE = integers(4, 64), integers(64, 32), scales(32)


@pytest.fixture
def npu(device):
    import torch_npu

    return torch_npu


def linear(npu, x, weight, scale):
    numbers, by_token = npu.npu_dynamic_quant(x)
    return npu.npu_quant_matmul(
        numbers, weight, scale, pertoken_scale=by_token, output_dtype=BFLOAT
    )


def plain_linear(x):
    numbers, by_token = by_rows(x.float())
    return (numbers.float() @ WEIGHT.float() * SCALE * by_token[:, None]).to(BFLOAT)


def test_a_linear_layer_replays_and_compiles(device, npu):
    x, weight, scale = X.to(device), nz(npu, WEIGHT.to(device)), SCALE.to(device)
    compiled = torch.compile(
        lambda x: linear(npu, x, weight, scale), backend="aot_eager", fullgraph=True
    )
    assert_close(compiled(x).cpu(), plain_linear(X))
    graph = torch.npu.NPUGraph()
    with torch.inference_mode(), torch.npu.graph(graph):
        y = linear(npu, x, weight, scale)
    x.copy_(X.flip(0) * 3)
    graph.replay()
    assert_close(y.cpu(), plain_linear(X.flip(0) * 3))


def test_packed_weights_are_read_as_they_lie(device, npu):
    x, floating, sizes = mirror((groups.X, groups.X.half(), groups.SIZES), device)
    scale, tokens = mirror((scales(3, 64), groups.TOKENS), device)
    stack, halves = (nz(npu, groups.WEIGHT.to(device, dtype)) for dtype in (torch.int8, HALF))
    matrix, turned = nz(npu, stack[0].clone()), nz(npu, stack[0].T.contiguous()).T
    words = npu.npu_convert_weight_to_int4pack(nz(npu, groups.SMALL[0].to(device)))
    by_group = scales(4, 64, dtype=HALF).to(device)
    with devicehub.routes() as routes:
        for weight in (matrix, turned):
            linear(npu, floating, weight, scale[0])
            npu.npu_weight_quant_batchmatmul(floating, weight, by_group[0])
        npu.npu_weight_quant_batchmatmul(floating, words, by_group, antiquant_group_size=128)
        groups.product(npu, sizes, x, stack, HALF, scale=scale, per_token_scale=tokens)
        groups.product(npu, sizes, floating, halves, HALF)
        npu.npu_grouped_matmul_swiglu_quant(x, stack, sizes.cumsum(0), scale, tokens)
    assert npu.get_npu_format(words) == npu.Format.FRACTAL_NZ
    assert "devicehub::repack" not in routes.native and not routes.decomposed


@pytest.mark.parametrize("view", [lambda w: w[:, :16], lambda w: w[:, 16:], lambda w: w[:, :1]])
def test_a_part_of_a_packed_weight_is_unpacked(device, npu, view):
    weight, scale = view(nz(npu, WEIGHT.to(device))), view(SCALE[None])[0].to(device)
    assert_close(linear(npu, X.to(device), weight, scale).cpu(), view(plain_linear(X)))


def test_a_norm_takes_strided_factors(device, npu):
    def result(on):
        x, table, scale, offset = mirror((X, X.T.contiguous(), ROW[:1] / 20, NUMBERS[0, :1]), on)
        return npu.npu_rms_norm_quant(x, table[:, 0], table[:, 1], scale, offset)

    assert_close(result(device).cpu(), result("cpu"))


def test_no_tokens_give_no_rows(device, npu):
    assert linear(npu, *mirror((X[:0], WEIGHT, SCALE), device)).shape == (0, 32)


def test_a_row_of_zeros_stays_zero(device, npu):
    numbers, scale = npu.npu_dynamic_quant(torch.zeros(2, 8, dtype=HALF, device=device))
    assert not numbers.any() and not scale.any()


def test_rows_after_the_last_group_are_zero(device, npu):
    def results(on):
        x, weight, sums = mirror((groups.X, groups.WEIGHT, integers(5, 64, dtype=torch.int32)), on)
        sizes, scale, tokens = mirror((torch.tensor([2, 0, 1]), scales(3, 64), scales(5)), on)
        grouping = {"group_index": sizes, "quant_mode": 1}
        return [
            *groups.product(npu, sizes, x, weight, HALF, scale=scale, per_token_scale=tokens),
            *npu.npu_grouped_matmul_swiglu_quant_v2(
                x, [nz(npu, weight)], [scale], tokens, sizes, group_list_type=1
            ),
            *npu.npu_dequant_swiglu_quant(sums, weight_scale=scale, **grouping),
            *npu.npu_swiglu_quant(
                sums / 99, smooth_scales=scale[:, :32], group_list_type=1, **grouping
            ),
        ]

    with devicehub.routes() as routes:
        actual = [each.cpu() for each in results(device)]
    assert not [op for op in routes.decomposed if op.startswith("npu::")]
    assert all(each[:3].any() and not each[3:].any() for each in actual)
    assert_close(actual, results("cpu"))


def test_separate_inputs_get_separate_products(device, npu):
    inputs, weights = (
        [floats(2, 3, 64, dtype=HALF), floats(1, 16, dtype=HALF)],
        [WEIGHT, WEIGHT[:16, :8]],
    )
    factors = [SCALE.half(), SCALE[:8].half()]
    x, weight, scale = mirror((inputs, weights, factors), device)
    actual = npu.npu_grouped_matmul(x, weight, antiquant_scale=scale, antiquant_offset=scale)
    expected = [
        (x.float() @ ((w + s) * s).float()).half()
        for x, w, s in zip(inputs, weights, factors, strict=True)
    ]
    assert_close([each.cpu() for each in actual], expected)


def test_groups_can_come_back_apart(device, npu):
    x, weight, sizes = mirror((groups.X, groups.WEIGHT, groups.SIZES), device)
    options = {"group_list": sizes, "group_list_type": 1, "output_dtype": torch.int32}
    actual = [each.cpu() for each in npu.npu_grouped_matmul([x], [weight], **options)]
    assert_close(actual, list(groups.exact(groups.X, groups.WEIGHT).int().split([2, 0, 3])))


def test_blocks_in_five_dimensions_are_the_same_stack(device, npu):
    x, weight, *others = mirror(
        (groups.X, groups.WEIGHT, groups.SIZES.cumsum(0), scales(3, 64), scales(5)), device
    )
    blocks = weight.view(3, 32, 16, 2, 32).permute(0, 3, 1, 2, 4).contiguous()
    first, *rest = (
        npu.npu_grouped_matmul_swiglu_quant(x, each, *others)[0]
        for each in (nz(npu, weight), nz(npu, weight).view(blocks.shape), blocks)
    )
    assert all(map(first.equal, rest))


def test_views_of_int4_reach_their_kernels(device, npu):
    def results(on):
        x, weight = mirror((packed(groups.SMALL_X), packed(groups.SMALL)), on)
        scale, factors = mirror((groups.words(groups.BY_GROUP[1:]), scales(32, 2, size=1)), on)
        sizes, tokens = mirror((torch.tensor([1, 3]), scales(4)), on)
        x, weight = x[1:], weight[1:]
        return [
            *groups.product(npu, sizes, x, weight, HALF, scale=scale, per_token_scale=tokens),
            *npu.npu_grouped_matmul_swiglu_quant_v2(
                x, [weight], [scale[:, 0]], tokens, sizes.cumsum(0), smooth_scale=factors.T
            ),
        ]

    with devicehub.routes() as routes:
        actual = [each.cpu() for each in results(device)]
    assert not [op for op in routes.decomposed if op.startswith("npu::")]
    assert_close(actual, results("cpu"))


def test_a_packed_stack_of_float32_is_unpacked(device, npu):
    x, weight, sizes = mirror((groups.X.float(), groups.WEIGHT.float(), groups.SIZES), device)
    (actual,) = groups.product(npu, sizes, x, nz(npu, weight), None)
    assert_close(actual.cpu(), groups.exact(groups.X, groups.WEIGHT).float())


STACK = {"group_list": torch.tensor([4]), "split_item": 2}
INVALID = [
    ("dynamic_quant", [X[0]], {}, "2 dimensions"),
    ("dynamic_quant", [X], {"quant_mode": "pertensor"}, "Ascend 950"),
    ("dynamic_quant", [X], {"dst_type": torch.float8_e4m3fn}, "int8, or to int4"),
    ("dynamic_quant", [X], {"smooth_scales": ROW[:1]}, "as long as a row"),
    ("dynamic_quant", [X[:, :12]], {"dst_type": torch.quint4x2}, "multiples of 8"),
    ("quantize", [X, ROW, None, torch.qint8, 0], {}, "along axis 0"),
    ("quantize", [X, ROW, ROW[:1], torch.qint8], {}, "shape of scales"),
    ("quant_matmul", [NUMBERS, WEIGHT.T, SCALE], {}, "differ in length"),
    ("quant_matmul", [X, WEIGHT, SCALE], {}, "int8 or int4"),
    ("quant_matmul", [NUMBERS, WEIGHT, SCALE[:2]], {}, "1 entry, or 32"),
    ("quant_matmul", [NUMBERS, WEIGHT, SCALE], {"pertoken_scale": SCALE[:4]}, "floating-point"),
    ("quant_matmul", [NUMBERS, WEIGHT, SCALE], {"offset": SCALE, "output_dtype": HALF}, "offset"),
    ("quant_matmul", [NUMBERS, WEIGHT, SCALE], {"y_scale": SCALE}, "option y_scale"),
    ("quant_matmul", [NUMBERS, packed(nibbles(64, 32)), SCALE], {}, "with an offset"),
    ("weight_quant_batchmatmul", [X, WEIGHT, ROW[:32]], {"antiquant_group_size": 64}, "below 64"),
    ("weight_quant_batchmatmul", [X, WEIGHT, ROW[:32]], {"antiquant_group_size": 32}, "each group"),
    ("convert_weight_to_int4pack", [WEIGHT], {}, "must be int32"),
    ("add_rms_norm_quant", [X, X, ROW, ROW[:2], None], {}, "gamma's shape"),
    ("add_rms_norm_dynamic_quant", [X, X, ROW], {"smooth_scale2": ROW}, "output_mask"),
    ("rms_norm_quant", [X, ROW, ROW, ROW, NUMBERS[0]], {}, "one entry"),
    ("swiglu_quant", [X], {}, "need smooth_scales"),
    ("dequant_swiglu_quant", [X], {"weight_scale": ROW}, "only an int32 x"),
    ("dynamic_block_quant", [X], {"row_block_size": 128}, "Ascend 950"),
    ("kronecker_quant", [X.view(4, 8, 8), X[:, :4], X[:, :4]], {}, r"\[M, M\]"),
    ("grouped_matmul", [[], []], {}, "empty list"),
    ("grouped_matmul", [[NUMBERS], [WEIGHT[None]]], STACK, "needs one"),
    ("grouped_matmul", [[NUMBERS], [WEIGHT[None]]], {**STACK, "scale": [SCALE]}, "bias and scales"),
    ("grouped_matmul", [[X], [WEIGHT[None]]], STACK, "takes antiquant_scale"),
    ("grouped_matmul", [[X], [X.T[None]]], {**STACK, "act_type": 1}, "int8 or int4"),
]


@pytest.mark.parametrize(("name", "args", "kwargs", "message"), INVALID)
def test_an_invalid_call_says_what_is_wrong(device, npu, name, args, kwargs, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(npu, f"npu_{name}")(*mirror(args, device), **mirror(kwargs, device))
