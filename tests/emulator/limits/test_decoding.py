"""What an A2 refuses of sampling, rotary embedding, gating and routing.

Each function gives a call that is accepted, and each refusal changes one thing in it.
"""

import pytest
from emulator import client
from emulator.client import Tensor, bfloats, check_refusal, longs


def halves(*shape, **view):
    return Tensor(shape, "float16", **view)


def ints(*shape):
    return Tensor(shape, "int32")


def filtering(p="float32", k=2):
    p, k = p and Tensor([2], p), k and ints(k)
    return "aclnnApplyTopKTopP", Tensor([2, 8]), p, k, Tensor([2, 8])


def cached_rotary(head=128, turned=64, positions=(2,), sections=None, interleaved=0, **view):
    inputs = longs(*positions), halves(2, head, **view), halves(2, head), halves(4, turned)
    options = sections, head, True, interleaved
    return "aclnnRopeWithSinCosCacheV2", *inputs, *options, halves(2, head), halves(2, head)


def rotary_in_place(head=64, batch=2, layout=1, mode=b"half"):
    query, key, factor = Tensor([2, 3, 2, head]), Tensor([2, 3, 1, head]), (batch, 3, 1, head)
    return "aclnnApplyRotaryPosEmbV2", query, key, Tensor(factor), Tensor(factor), layout, mode


def interleaved_rotary(head=64, heads=1):
    x, factor = (2, 3, 4, head), (2, heads, 4, head)
    return "aclnnInterleaveRope", halves(*x), halves(*factor), halves(*factor), halves(*x)


def latents(mode=b"PA", size=512, indices=2, factors=2, stored="float16", scale=0, offset=0):
    factor, outer = (1, 1, factors, 64), (1, 1, 32) if mode == b"Norm" else (1, 32, 1)
    inputs = halves(1, 1, 2, size + 64), halves(size), halves(*factor), halves(*factor)
    caches = Tensor([*outer, 64], stored), halves(*outer, size)
    scale, offset = (Tensor([64]) if given else None for given in (scale, offset))
    options = scale, None, offset, None, 1e-5, mode, True
    outputs = halves(1, 1, 2, 64), halves(1, 1, 2, size)
    return "aclnnKvRmsNormRopeCache", *inputs, longs(indices), *caches, *options, *outputs


def gating(experts=8, k=2, kept=1, groups=2, by_two=1, norm=1):
    options = k, kept, groups, by_two, 0, norm, True, 1, 0
    outputs = Tensor([3, k]), ints(3, k), Tensor([3, experts])
    return "aclnnMoeGatingTopK", Tensor([3, experts]), None, *options, *outputs


def softmax_gating(k=2, flags=3):
    inputs = Tensor([3, 2000]), Tensor([flags], "bool")
    return "aclnnMoeGatingTopKSoftmax", *inputs, k, Tensor([3, k]), ints(3, k), ints(3, k)


def padded_routing(capacity=2, span=4, offset=True):
    inputs = Tensor([3, 8]), ints(3, 2), Tensor([1]), Tensor([1]) if offset else None
    options = -1, capacity, 4, 1, 1, True, 0, (0, span), 0
    outputs = Tensor([4, capacity, 8], "int8"), ints(6), longs(span), Tensor([4 * capacity])
    return "aclnnMoeInitRoutingV3", *inputs, *options, *outputs


def numbered_routing(active=2):
    outputs = Tensor([4, 8]), ints(6), ints(6)
    return "aclnnMoeInitRouting", Tensor([3, 8]), ints(3, 2), ints(3, 2), active, *outputs


def expert_ends(count=4):
    return "aclnnMoeComputeExpertTokens", ints(6), count, ints(count)


def finalizing(mode=0, scales="float16", experts=True):
    weights = halves(4, 8), Tensor([3, 2], scales), ints(3, 2) if experts else None
    inputs = halves(6, 8), ints(6), None, None
    return "aclnnMoeFinalizeRoutingV2", *inputs, *weights, mode, halves(3, 8)


def products(order=(0, 1, 2), parts=2, bias=None):
    inputs = Tensor([4, 3, 16]), Tensor([4, 16, 16]), bias and Tensor(bias), None
    orders = (0, 1, 2), order, (1, 0, 2)
    return "aclnnTransposeBatchMatMul", *inputs, *orders, 0, parts, Tensor([2, 3, 32])


def clipping(dim=1):
    return "aclnnClippedSwiglu", Tensor([3, 4]), None, dim, 1, 7, 1, True, Tensor([3, 2])


def scattering(columns=3, depth=1):
    return "aclnnScatterNdUpdate", Tensor([4, 3]), ints(2, depth), Tensor([2, columns])


def delta_rule(heads=4, size=8, state="bfloat16"):
    key, value, states = (3, 2, size), (3, heads, 8), (1, heads, 8, size)
    inputs = *(bfloats(*shape) for shape in (key, key, value, value[:2])), Tensor(states, state)
    return "aclnnChunkGatedDeltaRule", *inputs, ints(1), None, 1, bfloats(*value), bfloats(*states)


SECTIONS = {"turned": 128, "positions": (4, 2), "sections": [16] * 4}
REFUSED = [
    (delta_rule, {"heads": 3}, "as many value heads"),
    (delta_rule, {"size": 256}, "up to 128"),
    (delta_rule, {"state": "float32"}, "dtype among"),
    (filtering, {"p": None, "k": None}, "p, k or both"),
    (filtering, {"p": "float16"}, "differ in dtype"),
    (filtering, {"k": 3}, r"shape \[2\]"),
    (cached_rotary, {"head": 80}, "multiples of 32"),
    (cached_rotary, {"turned": 16}, "multiples of 32"),
    (cached_rotary, {"positions": (3, 2)}, "a position for each token"),
    (cached_rotary, {"positions": (3, 2), "sections": (16, 8, 8)}, "no sections"),
    (cached_rotary, {**SECTIONS, "interleaved": 1}, "no sections"),
    (cached_rotary, {"strides": (1, 2)}, "each row must be contiguous"),
    (rotary_in_place, {"head": 32}, "128 elements"),
    (rotary_in_place, {"batch": 1}, "does not have the tokens"),
    (rotary_in_place, {"layout": 3}, "no layout"),
    (rotary_in_place, {"mode": b"interleave"}, "by halves all the same"),
    (interleaved_rotary, {"head": 128}, "heads of 64"),
    (interleaved_rotary, {"heads": 3}, "share the factors"),
    (latents, {"size": 256}, r"512 \+ 64"),
    (latents, {"indices": 3}, "2 indices"),
    (latents, {"mode": b"PA_BLK_NZ"}, "1 indices"),
    (latents, {"mode": b"paged"}, "for Norm"),
    (latents, {"mode": b"PA_NZ", "factors": 1}, "factors for each token"),
    (latents, {"stored": "int8"}, "dtypes differ"),
    (latents, {"stored": "int8", "scale": 1, "mode": b"Norm"}, "only a paged cache"),
    (latents, {"stored": "int8", "scale": 1, "offset": 1}, "ignore the offsets"),
    (gating, {"norm": 2}, "0 or 1"),
    (gating, {"groups": 3}, "equal groups"),
    (gating, {"k": 5}, "k = 5"),
    (gating, {"groups": 8, "k": 1}, "do not suit this mode"),
    (gating, {"experts": 256, "groups": 128}, "multiples of 32"),
    (softmax_gating, {"k": 1025}, "1 to 1024"),
    (softmax_gating, {"flags": 2}, r"shape \[3\]"),
    (padded_routing, {"capacity": 4}, "capacity of 1 to 3"),
    (padded_routing, {"span": 2}, "all the experts"),
    (padded_routing, {"offset": False}, "a scale and an offset"),
    (numbered_routing, {"active": 3}, r"shape \[6, 8\]"),
    (expert_ends, {"count": 2049}, "1 to 2048"),
    (finalizing, {"mode": 1}, "do not suit mode 1"),
    (finalizing, {"scales": "float32"}, "differ in dtype"),
    (finalizing, {"experts": False}, "each token's experts"),
    (products, {"order": (0, 2, 1)}, "does not permute"),
    (products, {"parts": 3}, "no 3 parts"),
    (products, {"bias": [16]}, "no bias"),
    (clipping, {"dim": 0}, "cannot be halved"),
    (scattering, {"columns": 1}, r"shape \[2, 3\]"),
    (scattering, {"depth": 3}, "cannot hold indices"),
]


@pytest.mark.parametrize(("call", "change", "message"), REFUSED)
def test_it_refuses(call, change, message):
    client.Plan(*call())
    check_refusal(message, *call(**change))


def test_a_k_outside_the_row_is_a_fault():
    code = """
        start()
        inputs = Tensor.of([[1, 2]]), None, Tensor.of([3], "int32")
        launch("aclnnApplyTopKTopP", *inputs, out := Tensor([1, 2]))
        out.read()
    """
    assert "each k must be from 1 to 2" in client.in_fresh_process(code, check=False).stderr
