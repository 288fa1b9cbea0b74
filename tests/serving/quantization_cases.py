"""Between floats and small integers, alone and after a norm or a gate."""

import torch
import torch.nn.functional as F
from serving.cases import Case
from serving.quantized import (
    BFLOAT,
    HALF,
    by_rows,
    floats,
    integers,
    nibbles,
    packed,
    saturated,
    scales,
    words,
)

CASES = []


def add(name, call, plain, *arguments):
    CASES.append(Case(name, call, plain, arguments))


add(
    "dynamic_quant",
    lambda npu, x: npu.npu_dynamic_quant(x[:, 1:, ::2]),
    lambda x: by_rows(x[:, 1:, ::2].float()),
    floats(2, 4, 48, dtype=BFLOAT),
)
add(
    "dynamic_quant_int4",
    lambda npu, x, s: npu.npu_dynamic_quant(x, smooth_scales=s, dst_type=torch.quint4x2),
    lambda x, s: by_rows(x.float() * s, 7),
    *(floats(3, 16, dtype=HALF), scales(16, dtype=HALF, size=1)),
)
add(
    "dynamic_quant_groups",
    lambda npu, x, s, ends: npu.npu_dynamic_quant(x, smooth_scales=s, group_index=ends),
    lambda x, s, ends: by_rows(x.float() * s[[0, 0, 2, 2, 2, 3]].view(2, 3, 8)),
    *(floats(2, 3, 8, dtype=HALF), scales(4, 8, dtype=HALF, size=1)),
    torch.tensor([2, 2, 5, 6], dtype=torch.int32),
)


def asymmetric(x):
    least, most = x.float().aminmax(dim=-1, keepdim=True)
    scale = (most - least) / 255
    offset = 127 - most / scale
    return saturated(x / scale + offset), scale[:, 0], offset[:, 0]


add(
    "dynamic_quant_asymmetric",
    lambda npu, x: npu.npu_dynamic_quant_asymmetric(x),
    asymmetric,
    floats(3, 20, dtype=HALF),
)
add(
    "quantize_by_product",
    lambda npu, x, s, z: npu.npu_quantize(x, s, z, torch.qint8, -1, False),
    lambda x, s, z: saturated(x.float() * s + z),
    *(floats(5, 24, dtype=BFLOAT), scales(24, dtype=BFLOAT, size=90), integers(24, dtype=BFLOAT)),
)
add(
    "quantize_columns_to_int4",
    lambda npu, x, s: npu.npu_quantize(x, s, None, torch.quint4x2, -2, False),
    lambda x, s: saturated(x * s[:, None], 7),
    *(floats(2, 3, 16), scales(3, size=5)),
)
add(
    "quantize_by_division",
    lambda npu, x, s, z: [npu.npu_quantize(x, s, z, to, 1) for to in (torch.qint8, torch.quint8)],
    lambda x, s, z: [
        (x / s[:, None] + z[:, None]).round().clamp(*limits).to(to)
        for to, limits in ((torch.int8, (-128, 127)), (torch.uint8, (0, 255)))
    ],
    *(floats(2, 3, 5), scales(3), integers(3, most=20, dtype=torch.int32)),
)
add(
    "trans_quant_param",
    lambda npu, s, z: [npu.npu_trans_quant_param(s, z), npu.npu_trans_quant_param(s, None, 1)],
    lambda s, z: [
        words(s) + torch.tensor([0, 3, 511, 255, 256, 2]) * 2**37,
        words(s * (2**13 + 1) - (s * (2**13 + 1) - s)),  # Veltkamp's rounding to 11 bits
    ],
    *(floats(6), torch.tensor([0, 2.6, -1, 900, -900, 2.5])),
)
add(
    "convert_weight_to_int4pack",
    lambda npu, weight: npu.npu_convert_weight_to_int4pack(weight),
    packed,
    nibbles(5, 24),
)


def normed(x1, x2, gamma, beta=0):
    total = x1.double() + x2
    y = total / (total.square().mean(-1, keepdim=True) + 1e-3).sqrt() * gamma + beta
    return y, total.to(x1.dtype)


def norm_inputs(dtype):
    shapes = (2, 3, 40), (2, 3, 40), (40,), (40,)
    return [floats(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def norm_quant(x1, x2, gamma, beta, scale, zero):
    y, total = normed(x1, x2, gamma, beta)
    return saturated(y / scale + zero), total


def call_norm_quant(npu, x1, x2, gamma, beta, scale, zero):
    return npu.npu_add_rms_norm_quant(x1, x2, gamma, scale, zero, beta, epsilon=1e-3)[::2]


add(
    "add_rms_norm_quant",
    call_norm_quant,
    norm_quant,
    *(*norm_inputs(BFLOAT), scales(40, dtype=BFLOAT), floats(40, dtype=BFLOAT)),
)
add(
    "add_rms_norm_quant_one_scale",
    call_norm_quant,
    norm_quant,
    *(*norm_inputs(HALF), scales(1), torch.tensor([5], dtype=torch.int32)),
)


def norm_quant_twice(x1, x2, gamma, scale, scale2, zero2):
    y, total = normed(x1, x2, gamma)
    return saturated(y * scale), saturated(y * scale2 + zero2), total


add(
    "add_rms_norm_quant_twice",
    lambda npu, x1, x2, gamma, scale, scale2, zero2: npu.npu_add_rms_norm_quant(
        x1, x2, gamma, scale, None, None, scale2, zero2, epsilon=1e-3, div_mode=False
    ),
    norm_quant_twice,
    *(*norm_inputs(HALF)[:3], scales(40, size=30), scales(40, size=9, seed=5)),
    integers(40, most=9, dtype=torch.int32),
)


def call_norm_dynamic_quant(npu, x1, x2, gamma, beta):
    y, _, total, scale, _ = npu.npu_add_rms_norm_dynamic_quant(
        x1, x2, gamma, beta=beta, epsilon=1e-3, output_mask=[True, False]
    )
    return y, scale * 127, total


def norm_dynamic_quant(*inputs):
    y, total = normed(*inputs)
    return by_rows(y)[0], y.abs().amax(-1).float(), total


def norm_dynamic_quant_twice(x1, x2, gamma, factors):
    y, total = normed(x1, x2, gamma)
    (y1, scale1), (y2, scale2) = by_rows(y, 7), by_rows(y * factors, 7)
    return y1, y2, total, scale1, scale2


add("add_rms_norm_dynamic_quant", call_norm_dynamic_quant, norm_dynamic_quant, *norm_inputs(BFLOAT))
add(
    "add_rms_norm_dynamic_quant_twice",
    lambda npu, x1, x2, gamma, factors: npu.npu_add_rms_norm_dynamic_quant(
        *(x1, x2, gamma),
        smooth_scale2=factors,
        epsilon=1e-3,
        output_mask=[True, True],
        y_dtype=torch.quint4x2,
    ),
    norm_dynamic_quant_twice,
    *norm_inputs(HALF),
)
add(
    "rms_norm_quant",
    lambda npu, x, _, *factors: npu.npu_rms_norm_quant(x, *factors, 1e-3),
    lambda x, _, gamma, beta, s, z: saturated(normed(x, 0, gamma, beta)[0] / s + z),
    *(*norm_inputs(HALF), scales(1, dtype=HALF), torch.tensor([-9], dtype=torch.int8)),
)


def by_blocks(x):
    numbers, scales = zip(*map(by_rows, x.float().split(128, -1)), strict=True)
    return torch.cat(numbers, -1), torch.stack(scales, -1)


def kronecker(x, left, right):
    y = x.double().flatten(1) @ torch.kron(left.T.double().contiguous(), right.double())
    scale = y.abs().amax(1) * 0.75 / 7
    return saturated(y / scale[:, None], 7).view(3, 5, 2), scale.float()


add(
    "dynamic_block_quant",
    lambda npu, x: npu.npu_dynamic_block_quant(x),
    by_blocks,
    floats(2, 3, 200, dtype=HALF),
)
add(
    "kronecker_quant",
    lambda npu, *matrices: npu.npu_kronecker_quant(*matrices, 0.75),
    kronecker,
    *(floats(3, 5, 16, dtype=HALF), floats(5, 5, dtype=HALF), floats(16, 16, dtype=HALF)),
)

SIZES = torch.tensor([2, 0, 3])
GROUP = torch.tensor([0, 0, 2, 2, 2])


def gated(y, left):
    first, second = y.double().chunk(2, -1)
    return F.silu(first) * second if left else first * F.silu(second)


def swiglu_dynamic(x, factors, ends):
    numbers, scale = by_rows(gated(x, False) * factors[GROUP])
    return numbers, 1 / scale


add(
    "swiglu_quant_dynamic",
    lambda npu, x, s, ends: npu.npu_swiglu_quant(
        x, smooth_scales=s, group_index=ends, quant_mode=1
    ),
    swiglu_dynamic,
    *(floats(5, 48, dtype=BFLOAT), scales(3, 24, size=1), SIZES.cumsum(0).int()),
)
add(
    "swiglu_quant_static_int4",
    lambda npu, x, s, z, sizes: npu.npu_swiglu_quant(
        x,
        smooth_scales=s,
        offsets=z,
        group_index=sizes,
        activate_left=True,
        group_list_type=1,
        dst_type=torch.quint4x2,
    )[0],
    lambda x, s, z, _: saturated(gated(x, True) * s[GROUP, None] + z[GROUP, None], 7).view(
        torch.int8
    ),
    *(floats(5, 48), scales(3, size=5), floats(3), SIZES.int()),
)

SUMS = integers(5, 64, most=9999, dtype=torch.int32)


def clamped(x, weight_scale, by_token, factors, _):
    y = x.double() * weight_scale[GROUP] * by_token[:, None]
    gate, value = y[:, ::2].clamp(max=3), y[:, 1::2].clamp(-3, 3)
    return by_rows(gate * (1.5 * gate).sigmoid() * (value + 0.5) * factors[GROUP])


def add_dequant(name, plain, **options):
    def call(npu, x, weight_scale, by_token, factors, sizes):
        tables = {"weight_scale": weight_scale, "quant_scale": factors, "group_index": sizes}
        return npu.npu_dequant_swiglu_quant(
            x, activation_scale=by_token, activate_left=True, quant_mode=1, **tables, **options
        )

    add(name, call, plain, SUMS, scales(3, 64), scales(5, size=0.1), scales(3, 32, size=1), SIZES)


add_dequant(
    "dequant_swiglu_quant",
    lambda x, w, t, s, _: by_rows(gated(x.double() * w[GROUP] * t[:, None], True) * s[GROUP]),
)
add_dequant(
    "dequant_swiglu_quant_clamped",
    clamped,
    swiglu_mode=1,
    clamp_limit=3,
    glu_alpha=1.5,
    glu_bias=0.5,
)
add(
    "dequant_swiglu_quant_static",
    lambda npu, x, w, b, s, z: npu.npu_dequant_swiglu_quant(
        x, weight_scale=w, bias=b, quant_scale=s, quant_offset=z
    )[0],
    lambda x, w, b, s, z: saturated(gated((x + b).double() * w, False) / s + z),
    *(SUMS, scales(64, size=3e-4), SUMS[0].flip(0), scales(1, size=0.1), floats(1)),
)
