"""Products of small integers, and of floats with weights of small integers."""

import torch
from serving.cases import Case
from serving.quantized import (
    BFLOAT,
    HALF,
    floats,
    integers,
    internal_formats,
    nibbles,
    nz,
    packed,
    saturated,
    scales,
    truncated,
    words,
)

CASES = []
M, K, N = 5, 72, 40
X, WEIGHT, BIAS = integers(M, K), integers(K, N, seed=4), integers(N, most=9999, dtype=torch.int32)


def add(name, call, plain, *arguments):
    CASES.append(Case(name, call, plain, arguments))


def exact(left, right):
    return left.double() @ right.double()


#: The same matrix in each of the ways in which it can lie.
LAYOUTS = {
    "nd": lambda npu, weight: weight,
    "transposed": lambda npu, weight: weight.mT.contiguous().mT,
    "nz": nz,
    "nz_transposed": lambda npu, weight: nz(npu, weight.mT.contiguous()).mT,
}

for name, lay in LAYOUTS.items():
    add(
        f"quant_matmul_by_token_{name}",
        lambda npu, x, w, s, t, b, lay=lay: npu.npu_quant_matmul(
            x, lay(npu, w), s, pertoken_scale=t, bias=b, output_dtype=BFLOAT
        ),
        lambda x, w, s, t, b: (exact(x, w) * s * t[:, None] + b).to(BFLOAT),
        *(X, WEIGHT, scales(N, dtype=BFLOAT), scales(M), floats(N, dtype=BFLOAT)),
    )
    add(
        f"weight_quant_int8_{name}",
        lambda npu, x, w, s, z, b, lay=lay: npu.npu_weight_quant_batchmatmul(
            x, lay(npu, w), s, z, bias=b
        ),
        lambda x, w, s, z, b: (exact(x, (w + z) * s) + b).to(HALF),
        *(floats(M, K, dtype=HALF), WEIGHT, scales(N, dtype=HALF), integers(N, dtype=HALF)),
        floats(N, dtype=HALF),
    )

add(
    "quant_matmul_static",
    lambda npu, x, w, s, b: [
        npu.npu_quant_matmul(x, nz(npu, w), scale, bias=b, output_dtype=dtype)
        for scale, dtype in ((s, BFLOAT), (s, HALF), (npu.npu_trans_quant_param(s), HALF))
    ],
    lambda x, w, s, b: [((exact(x, w) + b) * s).to(dtype) for dtype in (BFLOAT, HALF, HALF)],
    *(X, WEIGHT, scales(N, size=1e-4), BIAS),
)
add(
    "quant_matmul_to_int8",
    lambda npu, x, w, s, z, b: npu.npu_quant_matmul(x, w, s, offset=z, bias=b),
    lambda x, w, s, z, b: saturated((exact(x, w) + b) * truncated(s) + z),
    *(X, WEIGHT, scales(N, size=1e-3), integers(N, most=50, dtype=torch.float32), BIAS),
)
add(
    "quant_matmul_deep_to_int32",  # its sums are beyond the integers of float32
    lambda npu, x, w, s: npu.npu_quant_matmul(x, w, s, output_dtype=torch.int32) % 1000,
    lambda x, w, s: exact(x, w).int() % 1000,
    *(integers(2, 3000, most=3) + 120, integers(3000, 3, most=3) + 120, scales(1)),
)
add(
    "quant_matmul_batches",
    lambda npu, x, w, s, t, b: npu.npu_quant_matmul(
        x, w, s, pertoken_scale=t, bias=b, output_dtype=HALF
    ),
    lambda x, w, s, t, b: ((exact(x, w) + b) * s * t[:, None]).to(HALF),
    *(integers(1, M, K), integers(3, K, N), scales(1), scales(M)),
    integers(3, 1, N, most=9999, dtype=torch.int32),
)
add(
    "quant_matmul_int4",
    lambda npu, x, w, s, t: [
        npu.npu_quant_matmul(
            npu.npu_convert_weight_to_int4pack(x), weight, s, pertoken_scale=t, output_dtype=HALF
        )
        for weight in (
            npu.npu_convert_weight_to_int4pack(w),
            npu.npu_convert_weight_to_int4pack(w.T.contiguous()).T,
        )
    ],
    lambda x, w, s, t: [(exact(x, w) * s * t[:, None]).to(HALF)] * 2,
    *(nibbles(M, K, seed=9), nibbles(K, N), scales(N), scales(M, size=1)),
)

DEEP, BY_GROUP = nibbles(512, 16), truncated(scales(2, 16))
SPREAD = DEEP * BY_GROUP.repeat_interleave(256, 0)
add(
    "quant_matmul_int8_by_int4",
    lambda npu, x, w, s, z, t: npu.npu_quant_matmul(
        x, w, s, offset=z, pertoken_scale=t, output_dtype=HALF, group_sizes=[0, 0, 256]
    ),
    lambda x, w, s, z, t: (exact(x, SPREAD) * t).to(HALF),
    *(integers(3, 512), packed(DEEP), words(BY_GROUP), 8 * SPREAD.sum(0), scales(3, 1)),
)


def int4_weight(npu, weight, transposed, blocked):
    stored = weight.T.contiguous() if transposed else weight
    with internal_formats():
        words = npu.npu_convert_weight_to_int4pack(nz(npu, stored) if blocked else stored)
    return words.T if transposed else words


def add_int4(name, depth, group, transposed=False, blocked=False):
    def call(npu, x, weight, scale, offset, bias):
        if transposed:
            scale, offset = scale.T.contiguous().T, offset.T.contiguous().T
        weight = int4_weight(npu, weight, transposed, blocked)
        return npu.npu_weight_quant_batchmatmul(x, weight, scale, offset, None, None, bias, group)

    def plain(x, weight, scale, offset, bias):
        rows = torch.arange(depth) // (group or depth)
        return (exact(x, (weight + offset[rows]) * scale[rows]) + bias).to(BFLOAT)

    shape = -(-depth // (group or depth)), 128
    factors = scales(*shape, dtype=BFLOAT, size=0.1), nibbles(*shape, seed=8).to(BFLOAT)
    x = floats(M, depth, dtype=BFLOAT)
    add(f"weight_quant_int4_{name}", call, plain, x, nibbles(depth, 128), *factors, floats(128))


add_int4("by_column", 72, 0)
# torch_npu does not see that a weight is transposed if its format pads it.
add_int4("by_column_nz", 128, 0, transposed=True, blocked=True)
add_int4("by_group", 72, 32)
add_int4("by_group_transposed", 96, 32, transposed=True)
add_int4("by_group_nz", 128, 64, blocked=True)
add(
    "weight_quant_to_int8",
    lambda npu, x, w, s, out, z: npu.npu_weight_quant_batchmatmul(x, w, s, None, out, z),
    lambda x, w, s, out, z: saturated(exact(x, w) * s * truncated(out) + z),
    *(integers(M, K, most=3, dtype=HALF), WEIGHT, torch.tensor([0.25], dtype=HALF)),
    *(scales(N, size=0.1), integers(N, most=50, dtype=torch.float32)),
)
