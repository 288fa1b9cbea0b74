"""The grouped matrix product with small integers, alone and before SwiGLU."""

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
    nz,
    packed,
    saturated,
    scales,
    truncated,
    words,
)

CASES = []
E, M, K, N = 3, 5, 512, 64
SIZES, GROUP = torch.tensor([2, 0, 3]), torch.tensor([0, 0, 2, 2, 2])
X, WEIGHT, SMALL_X, SMALL = (
    integers(M, K),
    integers(E, K, N, seed=4),
    nibbles(M, K),
    nibbles(E, K, N),
)
BIAS, TOKENS = integers(E, N, most=99999, dtype=torch.int32), scales(M)
BY_GROUP = truncated(scales(E, 2, N, size=0.1))
SPREAD = SMALL * BY_GROUP.repeat_interleave(256, 1)


def add(name, call, plain, *arguments):
    CASES.append(Case(f"grouped_{name}", call, plain, (SIZES, *arguments)))


def exact(x, weights):
    return torch.einsum("mk,mkn->mn", x.double(), weights[GROUP].double())


def product(npu, sizes, x, weight, dtype, act_type=0, **factors):
    lists = {name: [factor] for name, factor in factors.items()}
    options = {"split_item": 2, "group_type": 0, "group_list_type": 1, "act_type": act_type}
    return npu.npu_grouped_matmul(
        [x], [weight], group_list=sizes, output_dtype=dtype, **options, **lists
    )


def int4_nz(npu, pairs):
    """As vllm-ascend makes it."""
    return nz(npu, pairs).view(torch.int32)


add(
    "int8_by_token_nz",
    lambda npu, g, x, w, s, t: product(npu, g, x, nz(npu, w), BFLOAT, scale=s, per_token_scale=t),
    lambda g, x, w, s, t: (exact(x, w) * s[GROUP] * t[:, None]).to(BFLOAT),
    *(X, WEIGHT, scales(E, N, dtype=BFLOAT), TOKENS),
)
add(
    "int8_activations",
    lambda npu, g, x, w, s, t, b: [
        product(npu, g, x, w.mT.contiguous().mT, HALF, kind, scale=s, per_token_scale=t, bias=b)
        for kind in (1, 2, 4, 5)
    ],
    lambda g, x, w, s, t, b: [
        activation((exact(x, w) + b[GROUP]) * s[GROUP] * t[:, None]).to(HALF)
        for activation in (F.relu, F.gelu, lambda y: F.silu(1.702 * y) / 1.702, F.silu)
    ],
    *(X, WEIGHT, scales(E, N, size=1e-3), TOKENS, BIAS),
)
add(
    "int8_to_integers",
    lambda npu, g, x, w, s, b: [
        product(npu, g, x, nz(npu, w), torch.int32),
        product(npu, g, x, w, None, scale=s, bias=b),
    ],
    lambda g, x, w, s, b: [
        exact(x, w).int(),
        saturated((exact(x, w) + b[GROUP]) * truncated(scales(E, N, size=5e-4))[GROUP]),
    ],
    *(X, WEIGHT, words(scales(E, N, size=5e-4)), BIAS),
)
add(
    "int8_by_int4_nz",
    lambda npu, g, x, w, s, t, b: product(
        npu, g, x, int4_nz(npu, w), BFLOAT, scale=s, per_token_scale=t, bias=b
    ),
    lambda g, x, w, s, t, b: (exact(x, SPREAD) * t[:, None]).to(BFLOAT),
    *(X, packed(SMALL).view(torch.int8), words(BY_GROUP), TOKENS, 8 * SPREAD.sum(1)),
)
add(
    "int4",
    lambda npu, g, x, w, s, t: product(npu, g, x, w, HALF, scale=s, per_token_scale=t),
    lambda g, x, w, s, t: (exact(SMALL_X, SPREAD) * t[:, None]).to(HALF),
    *(packed(SMALL_X), packed(SMALL), words(BY_GROUP), TOKENS),
)
add(
    "weight_only_int4",
    lambda npu, g, x, w, s, z, b: product(
        npu, g, x, w, None, antiquant_scale=s, antiquant_offset=z, bias=b
    ),
    lambda g, x, w, s, z, b: (
        exact(x, (SMALL + z.repeat_interleave(128, 1)) * s.repeat_interleave(128, 1)) + b[GROUP]
    ).to(BFLOAT),
    *(floats(M, K, dtype=BFLOAT), packed(SMALL), scales(E, 4, N, dtype=BFLOAT)),
    *(nibbles(E, 4, N).to(BFLOAT), floats(E, N)),
)
add(
    "weight_only_list",
    lambda npu, g, x, w, s, z: npu.npu_grouped_matmul(
        [x],
        list(w),
        antiquant_scale=list(s),
        antiquant_offset=list(z),
        group_list=g.cumsum(0),
        split_item=2,
        group_type=0,
    ),
    lambda g, x, w, s, z: exact(x, (w + z[:, None]) * s[:, None]).to(HALF),
    *(floats(M, K, dtype=HALF), WEIGHT, scales(E, N, dtype=HALF), integers(E, N, dtype=HALF)),
)


def gated(y, smoothing=1):
    gate, value = y.chunk(2, -1)
    return by_rows(F.silu(gate) * value * smoothing)


add(
    "swiglu_quant",
    lambda npu, g, x, w, s, t: [
        npu.npu_grouped_matmul_swiglu_quant(x, nz(npu, w), g.cumsum(0), s, t)[:2],
        npu.npu_grouped_matmul_swiglu_quant_v2(x, [nz(npu, w)], [s], t, g, group_list_type=1),
    ],
    lambda g, x, w, s, t: [gated(exact(x, w) * s[GROUP] * t[:, None])] * 2,
    *(X, WEIGHT, scales(E, N), TOKENS),
)
add(
    "swiglu_quant_int8_by_int4",
    lambda npu, g, x, w, s, t, b: npu.npu_grouped_matmul_swiglu_quant_v2(
        x, [int4_nz(npu, w)], [s], t, g.cumsum(0), weight_assist_matrix=[b], dequant_mode=1
    ),
    lambda g, x, w, s, t, b: gated(exact(x, SPREAD) * t[:, None]),
    *(X, packed(SMALL).view(torch.int8), words(BY_GROUP), TOKENS, 8 * SPREAD.sum(1)),
)
add(
    "swiglu_quant_int4",
    lambda npu, g, x, w, s, t, f: npu.npu_grouped_matmul_swiglu_quant_v2(
        x, [w], [s], t, g.cumsum(0), smooth_scale=f
    ),
    lambda g, x, w, s, t, f: gated(
        exact(SMALL_X, SMALL) * BY_GROUP[GROUP, 0] * t[:, None], f[GROUP]
    ),
    *(packed(SMALL_X), packed(SMALL), words(BY_GROUP[:, 0]), TOKENS, scales(E, N // 2, size=1)),
)
