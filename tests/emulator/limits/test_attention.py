"""What phase one of attention and of the fused operators refuses."""

import pytest
from emulator.client import CannError, Plan, Tensor, in_fresh_process

ALL = 2**31 - 1


def attention(version="Score", layout="BNSD", q=(2, 4, 5, 8), k=(2, 2, 7, 8), **given):
    def half(shape):
        return shape and Tensor(shape, "float16")

    v, ends, mask = given.get("v", k), given.get("ends", ()), given.get("mask")
    out, stats = half((*q[:-1], v[-1])), Tensor((*q[:-1], given.get("copies", 8)))
    masks = half(given.get("bias")), given.get("bits"), None, mask and Tensor(mask, "bool")
    newer = version.endswith("V2")
    options = (
        *(None, *ends, *[None] * (2 * newer), 1, given.get("keep", 1)),
        *(*given.get("band", (ALL, ALL)), q[1], layout.encode(), 0, given.get("mode", 0)),
        *[given.get("bias_type", 1)] * newer,
    )
    if "Grad" in version:
        results = half(q), half(k), half(v), half((0,))
        rest = out, *masks, stats, stats, None, out, *options, *results
    else:
        rest = *masks, *options, stats, stats, None, out
    return Plan(f"aclnnFlashAttention{version}", half(q), half(k), half(v), *rest)


def packed(version="VarLenScore", ends=([2, 9], [4, 9]), **given):
    return attention(version, "TND", (9, 2, 8), (9, 2, 8), ends=ends, **given)


def rotary(x, factor, mode=0):
    Plan("aclnnRotaryPositionEmbedding", Tensor(x), Tensor(factor), Tensor(factor), mode, Tensor(x))


def rotary_gradient(x, factor):
    x, factor = Tensor(x), Tensor(factor)
    Plan("aclnnRotaryPositionEmbeddingGrad", x, factor, factor, x, 0, x, factor, factor)


def permute(choices, padded=False):
    results = Tensor([2 * choices, 4]), Tensor([2 * choices], "int32")
    Plan("aclnnMoeTokenPermute", Tensor([2, 4]), Tensor([2, choices], "int32"), 0, padded, *results)


def grouped(x, weight, kind=0, bias=None):
    lists = [Tensor(x)], [Tensor(weight)], bias, *[None] * 5, Tensor([1], "int64"), *[None] * 3
    Plan("aclnnGroupedMatmulV5", *lists, 2, kind, 0, 0, None, [Tensor([1])], None, None)


COMPRESSED = (2048, 2048)
REFUSALS = [
    ("161001.*a mask of shape", lambda: attention(mask=(2, 1, 1, 7))),
    ("161001.*a mask of shape", lambda: attention("ScoreGrad", mask=(1, 4, 5, 7))),
    ("161001.*a mask of shape", lambda: packed(mask=(8, 8))),
    ("161001.*2048 by 2048", lambda: attention(mask=(5, 7), mode=2)),
    ("161001.*2048 by 2048", lambda: attention(mask=(1, 1, *COMPRESSED), mode=3)),
    ("161001.*no key", lambda: attention(mask=(5, 7), band=(1, -2))),
    ("161001.*none of 5 keys", lambda: packed(mask=COMPRESSED, mode=3)),
    (
        "161001.*too narrow",
        lambda: packed("UnpaddingScoreGrad", ([9], [9]), mask=COMPRESSED, mode=4, band=(0, 0)),
    ),
    ("161001.*a bias of shape", lambda: attention(bias=(2, 1, 5, 7))),
    ("161001.*a bias of shape", lambda: attention("ScoreGrad", bias=(1, 4, 1, 7))),
    (r"161001.*argument \d+ must be", lambda: attention("ScoreGradV2", bias=(2, 4, 5, 7))),
    (r"161001.*argument \d+ must be", lambda: attention(copies=1)),
    ("161001.*pseType must be 1", lambda: attention("ScoreV2", bias_type=0)),
    ("161001.*keepProb", lambda: attention(keep=0)),
    ("161001.*a bit for each", lambda: attention(keep=0.5, bits=Tensor([34], "uint8"))),
    ("161001.*do not divide", lambda: attention(k=(2, 3, 7, 8))),
    ("161001.*batch size", lambda: attention(k=(1, 2, 7, 8))),
    ("161001.*must end within", lambda: packed(ends=([10], [9]))),
    ("161002.*at most 768", lambda: attention(q=(1, 1, 1, 769), k=(1, 1, 1, 769))),
    ("161002.*value no more", lambda: attention(v=(2, 2, 7, 16))),
    ("161002.*no layout", lambda: attention("VarLenScore", ends=([5], [7]))),
    ("507899.*2048 sequences", lambda: packed(ends=([9] * 2049,) * 2)),
    ("507899.*single row", lambda: rotary((2, 3, 4, 8), (1, 1, 1, 8))),
    ("561002.*do not suit", lambda: rotary((2, 3, 4, 8), (1, 3, 4, 8))),
    ("561002.*do not suit", lambda: rotary((2, 3, 4, 8), (2, 3, 1, 8), mode=1)),
    ("561002.*do not suit", lambda: rotary_gradient((4, 2, 3, 8), (4, 1, 3, 8))),
    ("561002.*up to 896", lambda: rotary((1, 1, 1, 898), (1, 1, 1, 898))),
    ("561002.*halved", lambda: Plan("aclnnSwiGlu", Tensor([3]), 0, Tensor([1]))),
    ("161002.*not suit", lambda: Plan("aclnnGeGluV3", Tensor([4]), 0, 0, 0, *[Tensor([4])] * 2)),
    ("561002.*padded", lambda: permute(2, padded=True)),
    ("561002.*512 choices", lambda: permute(513)),
    ("161002.*one stack", lambda: grouped((2, 3), (3, 4))),
    ("161002.*transposed", lambda: grouped((1, 3), (3, 4), kind=2)),
    ("161002.*65535", lambda: grouped((1, 2), (1, 2, 65536))),
    ("161002.*a bias", lambda: grouped((2, 3), (1, 3, 4), bias=[Tensor([1, 4], "float16")])),
]


@pytest.mark.parametrize(("cause", "plan"), REFUSALS)
def test_phase_one_refuses_and_says_why(cause, plan):
    with pytest.raises(CannError, match=cause):
        plan()


def test_the_first_release_takes_less():
    code = """
        import pytest
        start()
        x, factor = Tensor([5, 4, 2, 16]), Tensor([1, 1, 2, 16])
        with pytest.raises(CannError, match="561002.*do not suit"):
            Plan("aclnnRotaryPositionEmbedding", x, factor, factor, 0, x)
        strided = Tensor([2, 4], strides=[1, 2])
        with pytest.raises(CannError, match="must be contiguous"):
            Plan("aclnnSwiGluGrad", Tensor([2, 2]), strided, 1, Tensor([2, 4]))
    """
    in_fresh_process(code, "cann=8.5")
