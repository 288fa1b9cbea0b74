"""What phase one of inference attention and of the paged cache refuses."""

import pytest
from emulator.client import CannError, Plan, Tensor

ALL = 2**31 - 1
COMPRESSED = (2048, 2048)
PAGED = {"k": (3, 16, 32), "table": (2, 2), "block": 16, "lengths": ([2, 5], [20, 7])}
PADDED = {"layout": "BNSD", "q": (2, 4, 5, 16), "k": (2, 2, 7, 16), "lengths": (None, None)}
LATENT = {"q": (5, 4, 512), "k": (9, 1, 512), "key_heads": 1, "ropes": ((5, 4, 64), (9, 1, 64))}
INT8 = PADDED | {"q": (2, 4, 1, 32), "k": (2, 2, 7, 32), "stored": "int8", "scales": (2, 2, 32)}


def attention(layout="TND", q=(5, 4, 16), k=(9, 2, 16), dtype="float16", **given):
    def tensor(name, dtype=dtype):
        return given.get(name) and Tensor(given[name], dtype)

    stored, v, ropes = given.get("stored", dtype), given.get("v", k), given.get("ropes", ())
    return Plan(
        "aclnnFusedInferAttentionScoreV4",
        *(Tensor(q, dtype), [Tensor(k, stored)], [Tensor(v, stored)]),
        *(tensor("bias"), tensor("mask", "int8"), *given.get("lengths", ([2, 5], [4, 9]))),
        *(*[None] * 5, tensor("scales"), None, tensor("table", "int32")),
        *(tensor("padding", "int64"), *[None] * 8),
        *([Tensor(shape, dtype) for shape in ropes] or [None, None]),
        *(None, None, tensor("sinks"), 4, 1.0, *given.get("band", (ALL, ALL)), layout.encode()),
        *(given.get("key_heads", 2), given.get("mode", 0), given.get("precision", 0)),
        *(given.get("block", 0), 0, "lse" in given, 0, 0, 0),
        *(Tensor(given.get("out", q), dtype), tensor("lse", "float32")),
    )


def scatter(cache=(3, 16, 2, 16), tokens=(4, 2, 16), slots=4, mode=b"Norm", dtype="float16"):
    key, cache = Tensor(tokens, dtype), Tensor(cache, dtype)
    slots = Tensor([slots], "int32")
    Plan("aclnnScatterPaKvCache", key, cache, slots, key, cache, *[None] * 3, mode, *[None] * 3)


def gather(lengths=2, out=(9, 2, 16), index="int32"):
    cache, out = Tensor((3, 16, 2, 16), "float16"), Tensor(out, "float16")
    places = Tensor((2, 2), index), Tensor([lengths], index)
    Plan("aclnnGatherPaKvCache", cache, cache, *places, out, out, None, b"Norm", False)


def update(width=8, kind=0):
    out = Tensor((3, width))
    Plan("aclnnAttentionUpdate", [Tensor([3])], [out], kind, out, None)


def indexer(head=128, count=4, mode=3):
    query, key = Tensor((1, 2, 8, head), "float16"), Tensor((1, 9, 1, head), "float16")
    options = b"BSND", b"BSND", count, mode, 2**63 - 1, 2**63 - 1, False
    results = Tensor((1, 2, 1, count), "int32"), None
    Plan("aclnnLightningIndexer", query, key, Tensor((1, 2, 8)), *[None] * 3, *options, *results)


def sparse(heads=2, run=1, kind=2):
    q, k, *ropes = (Tensor((1, 3, n, d), "float16") for d in (512, 64) for n in (heads, 1))
    options = 1.0, run, b"BSND", b"BSND", 3, 2**63 - 1, 2**63 - 1, kind, False
    indices = Tensor((1, 3, 1, 2), "int32")
    Plan(
        "aclnnSparseFlashAttention", q, k, k, indices, *[None] * 3, *ropes, *options, q, None, None
    )


def sparse_paged(blocks=2, table=1):
    q, q_rope = (Tensor((1, 1, 2, d), "float16") for d in (512, 64))
    k, k_rope = (Tensor((blocks, 16, 1, d), "float16") for d in (512, 64))
    indices, table, lengths = (Tensor(s, "int32") for s in ((1, 1, 1, 2), (1, table), [1]))
    inputs = q, k, k, indices, table, None, lengths, q_rope, k_rope
    options = 1.0, 1, b"BSND", b"PA_BSND", 3, 2**63 - 1, 2**63 - 1, 2, False
    Plan("aclnnSparseFlashAttention", *inputs, *options, q, None, None)


REFUSALS = [
    ("161002.*dtype among", lambda: attention(dtype="float32")),
    ("561002.*no layout SBH", lambda: attention("SBH")),
    ("561002.*must divide", lambda: attention(key_heads=3)),
    ("561002.*wrong shape", lambda: attention(out=(4, 4, 16))),
    ("561002.*softmaxLse", lambda: attention(lse=(4, 5, 1))),
    ("561002.*ends of the queries", lambda: attention(lengths=(None, [9]))),
    ("561002.*cannot end at 6", lambda: attention(lengths=([2, 6], [4, 9]))),
    ("561002.*cannot end at 3", lambda: attention(lengths=([2, 5], [4, 3]))),
    ("561002.*number of sequences", lambda: attention(lengths=([2, 5], [9]))),
    ("561002.*needs a mask", lambda: attention(mode=3)),
    ("561002.*2048 by 2048", lambda: attention(mode=3, mask=(5, 9))),
    ("561002.*needs sparse mode 3 or 4", lambda: attention(mask=COMPRESSED)),
    ("561002.*no key", lambda: attention(mode=4, mask=COMPRESSED, band=(1, -2))),
    ("561002.*no kernel takes heads of size 16", lambda: attention(precision=1)),
    ("561002.*no kernel takes", lambda: attention(mode=2, mask=COMPRESSED)),
    (
        "561002.*no kernel takes",
        lambda: attention(**PADDED | {"q": (2, 4, 5, 8), "k": (2, 2, 7, 8)}),
    ),
    ("561002.*do not have 32", lambda: attention(**PAGED | {"block": 32})),
    ("561002.*multiple of 16", lambda: attention(**PAGED | {"block": 8, "k": (3, 8, 32)})),
    ("561002.*cannot end at 20", lambda: attention(**PAGED | {"table": (2, 1)})),
    ("561002.*a row for each", lambda: attention(**PAGED | {"table": (1, 2)})),
    ("561002.*a mask of shape", lambda: attention(**PADDED, mask=(2, 4, 5, 7))),
    ("561002.*a bias of shape", lambda: attention(**PADDED, bias=(2, 1, 5, 7))),
    (
        "561002.*a mask of shape",
        lambda: attention(**PADDED | {"q": (2, 4, 1, 16)}, mode=3, mask=COMPRESSED),
    ),
    ("561002.*of size 64", lambda: attention(**LATENT | {"ropes": ((5, 4, 32), (9, 1, 32))})),
    ("561002.*sink for each", lambda: attention(sinks=[2])),
    ("561002.*comes with scales", lambda: attention(**INT8 | {"scales": None})),
    ("561002.*single or by channel", lambda: attention(**INT8 | {"scales": (2, 32)})),
    ("int8 query is not emulated", lambda: attention(**PADDED, dtype="int8")),
    (
        "int4 cache is not emulated",
        lambda: attention(**INT8 | {"k": (2, 2, 7, 4), "stored": "int32"}),
    ),
    ("left padding is not emulated", lambda: attention(**PADDED, padding=[1])),
    ("161002.*dtype among", lambda: scatter(dtype="float32")),
    ("561103.*need a cache of shape", lambda: scatter(cache=(3, 2, 16, 16))),
    ("561103.*need a cache of shape", lambda: scatter(mode=b"PA_NZ")),
    ("561103.*slot for each", lambda: scatter(slots=3)),
    ("561103.*more tokens", lambda: scatter(tokens=(49, 2, 16), slots=49)),
    ("161002.*dtype among", lambda: gather(index="int64")),
    ("161002.*must have shape", lambda: gather(lengths=3)),
    ("161002.*3 dimensions", lambda: gather(out=(9, 32))),
    ("161002.*multiple of 8", lambda: update(width=12)),
    ("161002.*updateType", lambda: update(kind=1)),
    ("561002.*size 128", lambda: indexer(head=64)),
    ("561002.*sparseCount", lambda: indexer(count=2049)),
    ("561002.*modes 0 and 3", lambda: indexer(mode=2)),
    ("561002.*powers of two", lambda: sparse(heads=3)),
    ("561002.*attentionMode 2", lambda: sparse(kind=0)),
    ("561002.*cache is empty", lambda: sparse_paged(blocks=0)),
    ("561002.*table is empty", lambda: sparse_paged(table=0)),
]


@pytest.mark.parametrize(("message", "call"), REFUSALS)
def test_refusals(message, call):
    with pytest.raises(CannError, match=message):
        call()


def test_the_calls_that_those_vary_are_taken():
    for options in ({}, PAGED, PADDED, LATENT, INT8, {"sinks": [4], "lse": (5, 4, 1)}):
        attention(**options)
    for call in (scatter, gather, update, indexer, sparse, sparse_paged):
        call()
